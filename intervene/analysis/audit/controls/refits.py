"""The controls that fit again, with the fit's own method, examples and budget."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from intervene.analysis.audit.audit_set import NOT_LINEAR, AuditSet, Unavailable, once_per_audit
from intervene.analysis.audit.controls.arbitrary_labels import draw_arbitrary_labels
from intervene.analysis.audit.controls.divergence import divergence
from intervene.analysis.audit.controls.relabelling import (
    NewLabels,
    Relabelling,
    ShuffledLabels,
    keeps_inputs,
    shuffled_values,
)
from intervene.analysis.audit.controls.simple import SEED_OFFSET, with_new_bases
from intervene.analysis.audit.controls.untrained import untrained_copy
from intervene.analysis.audit.scores import DetailedScores, Scores, extreme_mean
from intervene.analysis.sweeps.cell import Cell
from intervene.architectures.network import Network
from intervene.data.examples import Example
from intervene.data.values import info_in_words
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Basis, Coordinates, Mask, Rotation
from intervene.interventions.bases.coordinates import project
from intervene.interventions.bases.rotation import q_factor
from intervene.interventions.intervention import Intervention
from intervene.methods import METHODS
from intervene.methods.base import Method
from intervene.methods.training_values import training_values
from intervene.metrics import METRICS
from intervene.training.config import TrainConfig
from intervene.training.result import TrainingRun
from intervene.training.state import TrainState
from intervene.training.trainer import Trainer

_OTHER_SEEDS = 2
Splits = Mapping[str, Iterable[Example]]


def method_of(run: TrainingRun) -> Method | None:
    """The method that can repeat `run`, if any can."""
    return METHODS.get(run.method or ("" if run.start is None else "das"))


def mean(audited: AuditSet) -> Scores:
    """The training examples' difference of means, at the same sites and of no higher rank."""
    executor = _training_executor(audited)
    bases = {}
    for site, basis in audited.alignment.items():
        sizes = {variable: max(1, size) for variable, size in basis.sizes.items()}
        for variable, size in sizes.items():
            _require_values(executor, variable, size)
        bases[site] = METHODS["mean"].build(executor, site, sizes, audited.seed)[site]
    means = Alignment(bases).to(audited.network.collator.device)

    details = {}
    # Between n values there are only n - 1 directions, which may be fewer than were learned.
    if _rank(means) != _rank(audited.alignment):
        details["rank"] = float(_rank(means))
    with contextlib.suppress(Unavailable):
        ratios = [divergence(audited, site, basis) for site, basis in means.items()]
        details["divergence"] = max(ratios)
    return Scores(audited.scores([means])[0], details=details)


def shuffled_labels(audited: AuditSet) -> Scores:
    """The same fit and test, with the labels of each part dealt out at random."""
    _require_labels(audited)
    run, method = audited.run, _method(audited)
    random = np.random.default_rng(SEED_OFFSET + audited.seed)
    relabelling = ShuffledLabels(random)
    details = {}
    if method.trains or method.uses_labels:
        # Its history is compared with the audit's scores, so it needs the audit's metric.
        config = replace(run.config, metric=audited.metric, isolation=None)
        with _relabelled(audited, _training_executor(audited), run.splits, relabelling) as training:
            state = _fit_as_before(audited, training, config, "shuffled labels")
        refit = state.intervention
        key = "train_iia" if audited.metric.facts.is_accuracy else "train_value"
        details[key] = state.history[-1]["value"]
    else:
        training = shuffled_values(_training_executor(audited), method, random)
        refit = _build(audited, training, run.seed)
    with _relabelled(audited, audited.executor, {"test": audited.examples}, relabelling) as testing:
        values = testing.score([refit], audited.test, audited.metric)[0, 0]
    return Scores(values, details=details)


def arbitrary_labels(audited: AuditSet) -> Scores:
    """The same fit and test, on labels that the model has no reason to give."""
    with_refit, with_no_swap = _scores_on_arbitrary_labels(audited)
    return Scores(with_refit, details={"none": Scores(with_no_swap).mean})


def no_swap_on_arbitrary_labels(audited: AuditSet) -> Tensor:
    """`Evidence.arbitrary_none`: the unedited model against those labels."""
    return _scores_on_arbitrary_labels(audited)[1]


@once_per_audit
def _scores_on_arbitrary_labels(audited: AuditSet) -> Tensor:
    """`[2, examples]`: the test scores of the refit, and of no swap."""
    _require_labels(audited)
    run, test = audited.run, {"test": audited.examples}
    random = np.random.default_rng(SEED_OFFSET + audited.seed)
    labels = draw_arbitrary_labels(audited, run.executor.data, {**run.splits, **test}, random)
    relabelling = NewLabels(labels)
    # Any other method sees only the classes, which are as they were.
    refit: Intervention = audited.alignment
    try:
        if _method(audited).trains or _method(audited).uses_labels:
            executor = _training_executor(audited)
            with _relabelled(audited, executor, run.splits, relabelling) as training:
                state = _fit_as_before(audited, training, run.config, "arbitrary labels")
            refit = state.intervention
        with _relabelled(audited, audited.executor, test, relabelling) as testing:
            return testing.score([refit, Intervention()], audited.test, audited.metric)[0]
    except InputError as error:
        raise Unavailable(f"the fit cannot take them: {str(error).rstrip('.')}") from error


def random_model(audited: AuditSet) -> Scores:
    """The test score of the same fit in a model that has never been trained."""
    run, method = audited.run, _method(audited)
    if audited.metric.readout.reads_examples:
        raise Unavailable("an untrained model writes no text to judge")
    untrained = untrained_copy(audited.network, audited.seed)
    collator = audited.network.collator
    network = Network(untrained, collator.tokenizer, collator.chat_options)
    metrics = [audited.metric]
    if audited.has_classes:
        metrics.append(METRICS["accuracy"])
    with _open(audited, network, {**run.splits, "test": audited.examples}) as executor:
        if method.trains:
            refit = _fit_as_before(audited, executor, run.config, "random model").intervention
        else:
            refit = _build(audited, executor, run.seed)
        by_metric = executor.score([refit], executor.data.splits["test"], *metrics)[:, 0]
    return DetailedScores(by_metric[0], accuracy=by_metric[1] if audited.has_classes else None)


def complement(audited: AuditSet) -> Scores:
    """DAS outside the learned subspaces, whatever method found those."""
    (seed,) = _complement_start(audited)
    return Scores(_fits_from_new_starts(audited)[seed].scores)


def other_seeds(audited: AuditSet) -> Scores:
    """The mean over the same fit from some other seeds."""
    scores = torch.stack([refit.scores for refit in _fits_from_other_seeds(audited)])
    return Scores(scores.mean(0), details=extreme_mean(scores, is_highest=audited.sign < 0))


def angles_to_other_seeds(audited: AuditSet) -> dict[str, list[float]]:
    """For each subspace, the principal angles in degrees to the seed that lies furthest from it."""
    learned, refits = audited.alignment, _fits_from_other_seeds(audited)
    by_subspace = {}
    for site, basis in learned.items():
        for variable in basis:
            bases = [refit.alignment[site] for refit in refits]
            by_seed = _principal_angles(basis, bases, variable)
            if by_seed:
                name = f"{variable} at {site}" if len(learned.sites) > 1 else variable
                by_subspace[name] = max(by_seed)
    return by_subspace


def _principal_angles(learned: Basis, refits: Sequence[Basis], variable: str) -> list[list[float]]:
    """The angles in degrees from `learned` to each of `refits` that has a linear subspace."""
    columns = learned._columns(variable)
    if columns is None or not columns.numel():
        return []
    angles = []
    for refit in refits:
        refit_columns = refit._columns(variable)
        if refit_columns is not None and refit_columns.numel():
            cosines = torch.linalg.svdvals(columns.cpu().double().T @ refit_columns.cpu().double())
            angles.append(cosines.clamp(max=1).acos().rad2deg().tolist())
    return angles


@dataclass(frozen=True)
class _Refit:
    """A finished refit, with its score for each test example."""

    alignment: Alignment
    scores: Tensor


def _fits_from_other_seeds(audited: AuditSet) -> list[_Refit]:
    return [_fits_from_new_starts(audited)[seed] for seed in _other_starts(audited)]


@once_per_audit
def _fits_from_new_starts(audited: AuditSet) -> dict[int, _Refit]:
    """The refits of `other_seeds` and `complement` by their seeds. They share their passes."""
    other_starts = _starts_if_they_run(audited, "other_seeds", _other_starts)
    complement_start = _starts_if_they_run(audited, "complement", _complement_start)
    alignments = other_starts | complement_start
    to_train = alignments if other_starts and _method(audited).trains else complement_start
    if to_train:
        states = _train(_training_executor(audited), to_train, audited.run.config, "refitting")
        for state in states:
            alignments[state.seed] = cast(Alignment, state.intervention)
    scores = audited.scores(list(alignments.values()))
    return {
        seed: _Refit(alignment, values)
        for (seed, alignment), values in zip(alignments.items(), scores, strict=True)
    }


def _starts_if_they_run(
    audited: AuditSet, control: str, starts_of: Callable[[AuditSet], dict[int, Alignment]]
) -> dict[int, Alignment]:
    """The starts of `control`, or none if it is switched off or does not apply."""
    if control not in audited.refits:
        return {}
    try:
        return starts_of(audited)
    except Unavailable:
        return {}


@once_per_audit
def _complement_start(audited: AuditSet) -> dict[int, Alignment]:
    """A start that cannot use the learned subspaces, under the fit's own seed."""
    start = with_new_bases(audited.alignment, _basis_outside, SEED_OFFSET + audited.seed)
    return {audited.run.seed: start}


@once_per_audit
def _other_starts(audited: AuditSet) -> dict[int, Alignment]:
    """What the method begins from with each of some other seeds."""

    def reinitialised(basis: Basis, seed: int) -> Basis:
        return basis._reinitialised(seed)

    run = audited.run
    seeds = range(run.seed + 1, run.seed + 1 + _OTHER_SEEDS)
    if run.start is not None:
        return {
            seed: with_new_bases(run.start, reinitialised, 2 * SEED_OFFSET + 1000 * seed)
            for seed in seeds
        }
    method = _method(audited)
    if not method.draws_at_random:
        raise Unavailable(f"the method {method.name} draws nothing at random")
    return {seed: _build(audited, _training_executor(audited), seed) for seed in seeds}


def _basis_outside(basis: Basis, seed: int) -> Basis:
    """A basis of the same sizes that cannot use what `basis` does."""
    if isinstance(basis, Mask):
        taken_units = [unit for units in basis.units.values() for unit in units]
        mask = basis._reinitialised(seed)
        mask.excluded[taken_units, 1:] = True
        return mask
    columns = basis._columns(None)
    if columns is None:
        raise Unavailable(NOT_LINEAR)
    if 2 * columns.shape[1] > basis.width:
        raise Unavailable("the subspaces take more than half of the site")
    return _Outside(columns, basis.sizes, seed)


class _Outside(Basis):
    """A rotation whose columns stay orthogonal to the orthonormal columns `taken`."""

    taken: Tensor
    _is_kept_short = True

    def __init__(self, taken: Tensor, sizes: dict[str, int], seed: int) -> None:
        super().__init__(len(taken), sizes)
        self._sizes = sizes
        self.register_buffer("taken", taken)
        self.weight = nn.Parameter(Rotation(self.width, sizes, seed=seed).weight.data.to(taken))

    def _bind(self) -> Mapping[str | None, Coordinates]:
        free = self.weight - self.taken @ (self.taken.T @ self.weight)
        return project(q_factor(free), self._consecutive_slices(self.sizes))


def _method(audited: AuditSet) -> Method:
    """The fit's own method."""
    method = method_of(audited.run)
    if method is None:
        raise Unavailable("a fit that trained the model itself cannot be repeated")
    return method


def _require_labels(audited: AuditSet) -> None:
    if audited.metric.ignores_labels:
        raise Unavailable(f"{audited.metric.name} does not depend on the labels")
    if audited.metric.readout.reads_examples:
        raise Unavailable("a judge reads the text, and cannot be given other labels")


def _require_values(executor: Executor, variable: str, rank: int) -> None:
    """Raise unless the training examples tell the values of `variable`."""
    info = info_in_words(variable)
    try:
        values = training_values(executor, variable)
    except InputError:
        raise Unavailable(
            f"it needs two values or more of {variable!r}, from {info} in each training example"
        ) from None
    if values.are_labels and values.classes.max() > rank:
        raise Unavailable(
            f"the {values.classes.max() + 1} labels may not be the values of {variable!r}, so "
            f"give each training example {info}"
        )


def _rank(alignment: Alignment) -> int:
    return sum(sum(basis.sizes.values()) for _, basis in alignment.items())


def _training_config(audited: AuditSet) -> ExecutionConfig:
    """The audit's run options, with the fit's batch size."""
    return replace(audited.executor.config, batch_size=audited.run.config.batch_size)


@once_per_audit
def _training_executor(audited: AuditSet) -> Executor:
    """An executor for the training examples. It has the fit's cache, if that has been kept."""
    run, config, readout = audited.run, _training_config(audited), audited.metric.readout
    # The fit must have encoded the base labels, if the audit's metric scores those.
    has_same_readout = any(metric.readout == readout for metric in run.config.scored)
    has_all_labels = has_same_readout or not readout.scores_base_labels
    locations = audited.alignment.locations
    if config.replay and has_all_labels and run.executor.still_serves(audited.network, locations):
        return run.executor.with_data(run.executor.data, config, run.splits)
    # It can be used after its block, because the audit keeps the model frozen.
    with _open(audited, audited.network, run.splits) as executor:
        return executor


def _open(
    audited: AuditSet, network: Network, splits: Splits
) -> contextlib.AbstractContextManager[Executor]:
    """A new executor for a refit in `network`."""
    config = _training_config(audited)
    if network is not audited.network:  # a user's `iv.Cache` belongs to the audited model
        config = replace(config, cache=None)
    metrics = [*audited.run.config.scored, audited.metric]
    return Executor.open(network, splits, [audited.alignment.locations], config, metrics)


@contextlib.contextmanager
def _relabelled(
    audited: AuditSet, executor: Executor, splits: Splits, relabelling: Relabelling
) -> Iterator[Executor]:
    """An executor for `splits` with other labels. It keeps the cache of `executor` if it can."""
    if keeps_inputs(executor.data):
        yield executor.with_data(relabelling.of_data(executor.data, splits), executor.config)
    else:
        changed = {name: relabelling.of_examples(part, name) for name, part in splits.items()}
        with _open(audited, executor.network, changed) as new_executor:
            yield new_executor


def _build(
    audited: AuditSet, executor: Executor, seed: int, config: TrainConfig | None = None
) -> Alignment:
    """What the method gives with no training, as a sweep's cell asks it."""
    alignment, method = audited.alignment, _method(audited)
    sizes = {}
    for variable in alignment.variables:
        sizes[variable] = max(basis.sizes.get(variable, 0) for _, basis in alignment.items())
    loss = (config or audited.run.config).checked_loss(executor.data)
    method = method.for_sites(executor, alignment.sites, max(sizes.values()), loss)
    variables_at = {site: list(basis.sizes) for site, basis in alignment.items()}
    cell = Cell(alignment.sites, method, sizes, seed, variables_at)
    return cell.build(method, executor).to(executor.network.collator.device)


def _fit_as_before(
    audited: AuditSet, executor: Executor, config: TrainConfig, title: str
) -> TrainState:
    """Fit with the run's seed, and from its start unless that was made from the true labels."""
    run, method = audited.run, _method(audited)
    if method.uses_labels:
        start = _build(audited, executor, run.seed, config)
    else:
        start = copy.deepcopy(cast(Alignment, run.start)).to(executor.network.collator.device)
    state = TrainState(start, run.seed, config, trains=method.trains)
    Trainer(executor, config).train([state], title)
    return state


def _train(
    executor: Executor, starts: Mapping[int, Alignment], config: TrainConfig, title: str
) -> list[TrainState]:
    """A copy of each seed's start, trained."""
    device = executor.network.collator.device
    states = [
        TrainState(copy.deepcopy(start).to(device), seed, config) for seed, start in starts.items()
    ]
    Trainer(executor, config).train(states, title)
    return states
