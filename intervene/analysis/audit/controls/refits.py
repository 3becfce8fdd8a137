"""The controls that fit again, with the fit's own method, examples and budget."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from intervene.analysis.audit.audit_set import NOT_LINEAR, AuditSet, Examples, Scores, Unavailable
from intervene.analysis.audit.controls import relabelling
from intervene.analysis.audit.controls.arbitrary_labels import arbitrary_labels
from intervene.analysis.audit.controls.divergence import divergence
from intervene.analysis.audit.controls.simple import SEED_OFFSET, extreme, rebuilt
from intervene.analysis.audit.controls.untrained import untrained_copy
from intervene.analysis.sweeps.cell import Cell
from intervene.architectures.network import Network
from intervene.data.dataset import EncodedDataset
from intervene.data.examples import Example
from intervene.errors import InputError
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


def method_of(run: TrainingRun | None) -> Method | None:
    """The method that can repeat `run`, if any can."""
    if run is not None and run.start is not None:
        return METHODS["das"]
    return None if run is None else METHODS.get(run.method)


class Refitter:
    """Fits as `run` did, and scores on the examples of `audited`, which are `test`."""

    def __init__(self, audited: AuditSet, run: TrainingRun, test: Examples, seed: int) -> None:
        self.audited, self.run, self.test, self.seed = audited, run, test, seed
        self.config = replace(audited.executor.config, batch_size=run.config.batch_size)
        self.locations = audited.alignment.locations

    @property
    def method(self) -> Method:
        """The fit's own."""
        if (method := method_of(self.run)) is None:
            raise Unavailable("a fit that trained the model itself cannot be repeated")
        return method

    @cached_property
    def executor(self) -> Executor:
        """One for the training examples: the fit's own, if its cache has been kept."""
        network, kept = self.audited.network, self.run.executor
        # It must have encoded the base labels, if the audit's metric scores those.
        is_same_metric = self.audited.metric.readout in [x.readout for x in self.run.config.scored]
        is_enough = is_same_metric or not self.audited.metric.readout.scores_base_labels
        if self.config.replay and is_enough and kept.still_serves(network, self.locations):
            return kept.with_data(kept.data, self.config, self.run.splits)
        with self._open(network, self.run.splits) as executor:  # the audit keeps the model frozen
            return executor

    def mean(self) -> Scores:
        """The training examples' difference of means, at the same sites and of no higher rank."""
        audited, bases = self.audited, dict(self.audited.alignment.items())
        for site, basis in audited.alignment.items():
            sizes = {name: max(1, size) for name, size in basis.sizes.items()}
            for name, size in sizes.items():
                _require_values(self.executor, name, size)
            bases[site] = METHODS["mean"].build(self.executor, site, sizes, self.seed)[site]
        means, details = Alignment(bases).to(audited.network.collator.device), {}
        # Between n values there are only n - 1 directions, which may be fewer than were learned.
        if (rank := _rank(means)) != _rank(audited.alignment):
            details["rank"] = float(rank)
        with contextlib.suppress(Unavailable):
            details["divergence"] = max(divergence(audited, *own) for own in means.items())
        return Scores(audited.scores([means])[0], details=details)

    def shuffled_labels(self) -> Scores:
        """The same fit and test, with the labels of each part dealt out at random."""
        random, audited = np.random.default_rng(SEED_OFFSET + self.seed), self.audited
        self._require_labels()
        changes = (
            lambda data, _: relabelling.shuffled_data(data, random),
            lambda examples, _: relabelling.shuffled_examples(examples, random),
        )
        if self.method.trains:
            # Its history is compared with the audit's scores.
            config = replace(self.run.config, metric=audited.metric, isolation=None)
            with self._relabelled(self.executor, self.run.splits, *changes) as training:
                state = self._trained(training, config, "shuffled labels")
            key = "train_iia" if audited.metric.facts.is_accuracy else "train_value"
            refit, details = state.intervention, {key: state.history[-1]["value"]}
        else:
            training = relabelling.shuffled_values(self.executor, self.method, random)
            refit, details = self._built(training, self.run.seed), {}
        with self._relabelled(audited.executor, {"test": self.test}, *changes) as testing:
            return Scores(testing.score([refit], audited.test, audited.metric)[0, 0], None, details)

    def arbitrary_labels(self) -> tuple[Scores, Tensor]:
        """The same fit and test on arbitrary labels, and the scores of no swap on those."""
        random, audited = np.random.default_rng(SEED_OFFSET + self.seed), self.audited
        self._require_labels()
        tested = {"test": self.test}
        new = arbitrary_labels(
            audited, self.run.executor.data, {**self.run.splits, **tested}, random
        )
        every = np.setdiff1d(np.concatenate([*new.values()], axis=1), [-1]).tolist()
        changes = (
            lambda data, names: relabelling.relabelled_data(data, {x: new[x] for x in names}),
            lambda examples, name: relabelling.relabelled_examples(examples, new[name], every),
        )
        # A method that does not train sees only the classes, which are as they were.
        refit: Intervention = audited.alignment
        try:
            if self.method.trains:
                with self._relabelled(self.executor, self.run.splits, *changes) as training:
                    refit = self._trained(
                        training, self.run.config, "arbitrary labels"
                    ).intervention
            with self._relabelled(audited.executor, tested, *changes) as testing:
                (scores,) = testing.score([refit, Intervention()], audited.test, audited.metric)
        except InputError as error:
            raise Unavailable(f"the fit cannot take them: {str(error).rstrip('.')}") from error
        return Scores(scores[0], details={"none": Scores(scores[1]).mean}), scores[1]

    def random_model(self) -> Scores:
        """The test score of the same fit in a model that has never been trained."""
        audited, trains = self.audited, self.method.trains
        trained = audited.network
        network = Network(untrained_copy(trained, self.seed), trained.collator.tokenizer)
        with self._open(network, {**self.run.splits, "test": self.test}) as executor:
            if trains:
                refit = self._trained(executor, self.run.config, "random model").intervention
            else:
                refit = self._built(executor, self.run.seed)
            metrics = [audited.metric, *[METRICS["accuracy"]] * audited.has_classes]
            scores = executor.score([refit], executor.data.splits["test"], *metrics)[:, 0]
        if audited.has_classes:
            audited.accuracy["random_model"] = scores[1]
        return Scores(scores[0])

    def outside(self) -> Alignment:
        """A start that cannot use the learned subspaces. DAS trains it, whatever the method."""
        return rebuilt(
            self.audited.alignment, lambda basis, i: _outside(basis, SEED_OFFSET + self.seed + i)
        )

    def other_starts(self) -> dict[int, Alignment]:
        """What the method begins from with each of some other seeds."""

        def restarted(start: Alignment, seed: int) -> Alignment:
            first = 2 * SEED_OFFSET + 1000 * seed
            return rebuilt(start, lambda basis, i: basis._reinitialised(first + i))

        seeds = range(self.run.seed + 1, self.run.seed + 1 + _OTHER_SEEDS)
        if self.run.start is not None:
            return {seed: restarted(self.run.start, seed) for seed in seeds}
        if self.method.name != "random":
            raise Unavailable(f"the method {self.method.name} draws nothing at random")
        return {seed: self._built(self.executor, seed) for seed in seeds}

    def elsewhere(
        self, outside: Alignment | None, other_starts: Mapping[int, Alignment]
    ) -> tuple[dict[str, Scores], dict[str, list[float]]]:
        """The scores from `outside` and from `other_starts`, and those seeds' principal angles."""
        fits = {**other_starts, **({} if outside is None else {self.run.seed: outside})}
        if not fits:
            return {}, {}
        if starts := {n: x for n, x in fits.items() if x is outside or self.method.trains}:
            for state in _train(self.executor, starts, self.run.config, "refitting"):
                fits[state.seed] = cast(Alignment, state.intervention)
        scores, count = self.audited.scores([*fits.values()]), len(other_starts)
        found = {} if outside is None else {"complement": Scores(scores[-1])}
        if count:
            worst = extreme(scores[:count], is_highest=self.audited.sign < 0)
            found["other_seeds"] = Scores(scores[:count].mean(0), details=worst)
        return found, _angles(self.audited.alignment, [*fits.values()][:count])

    def _require_labels(self) -> None:
        if self.audited.ignores_labels:
            raise Unavailable(f"{self.audited.metric.name} does not depend on the labels")

    def _trained(self, executor: Executor, config: TrainConfig, title: str) -> TrainState:
        return _train(executor, {self.run.seed: cast(Alignment, self.run.start)}, config, title)[0]

    def _built(self, executor: Executor, seed: int) -> Alignment:
        """What a method that does not train gives, as a sweep's cell asks it."""
        alignment = self.audited.alignment
        sizes = {x: max(own.sizes[x] for _, own in alignment.items()) for x in alignment.variables}
        cell = Cell(alignment.sites, self.method, sizes, seed)
        return cell.build(self.method, executor).to(executor.network.collator.device)

    @contextlib.contextmanager
    def _relabelled(
        self,
        executor: Executor,
        splits: Splits,
        of_data: Callable[[EncodedDataset, Iterable[str]], EncodedDataset],
        of_examples: Callable[[Iterable[Example], str], list[Example]],
    ) -> Iterator[Executor]:
        """An executor for `splits` with other labels, on the cache of `executor` if it can be."""
        if relabelling.keeps_inputs(executor.data):
            yield executor.with_data(of_data(executor.data, splits), executor.config)
        else:
            changed = {name: of_examples(own, name) for name, own in splits.items()}
            with self._open(executor.network, changed) as other:
                yield other

    def _open(
        self, network: Network, splits: Splits
    ) -> contextlib.AbstractContextManager[Executor]:
        cache = self.config.cache if network is self.audited.network else None
        config = replace(self.config, cache=cache)
        metrics = [*self.run.config.scored, self.audited.metric]
        return Executor.open(network, splits, [self.locations], config, metrics)


def _rank(alignment: Alignment) -> int:
    return sum(sum(basis.sizes.values()) for _, basis in alignment.items())


def _require_values(executor: Executor, variable: str, rank: int) -> None:
    """Raise unless the training examples tell the values of `variable`."""
    info = f"info={{{variable!r}: the base's value, 'source_{variable}': the source's}}"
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


def _train(
    executor: Executor, starts: Mapping[int, Alignment], config: TrainConfig, title: str
) -> list[TrainState]:
    """A copy of each seed's start, trained."""
    device = executor.network.collator.device
    states = [TrainState(copy.deepcopy(x).to(device), seed, config) for seed, x in starts.items()]
    Trainer(executor, config).train(states, title)
    return states


def _outside(basis: Basis, seed: int) -> Basis:
    """A basis of the same sizes that cannot use what `basis` does."""
    if isinstance(basis, Mask):
        other = basis._reinitialised(seed)
        other.excluded[[unit for units in basis.units.values() for unit in units], 1:] = True
        return other
    if (columns := basis._columns(None)) is None:
        raise Unavailable(NOT_LINEAR)
    if 2 * columns.shape[1] > basis.width:
        raise Unavailable("the subspaces take more than half of the site")
    return _Outside(columns, basis.sizes, seed)


class _Outside(Basis):
    taken: Tensor

    def __init__(self, taken: Tensor, sizes: dict[str, int], seed: int) -> None:
        super().__init__(len(taken), sizes)
        self._sizes = sizes
        self.register_buffer("taken", taken)
        self.weight = nn.Parameter(Rotation(self.width, sizes, seed=seed).weight.data.to(taken))

    def _bind(self) -> Mapping[str | None, Coordinates]:
        free = self.weight - self.taken @ (self.taken.T @ self.weight)
        return project(q_factor(free), self._consecutive_slices(self.sizes))


def _angles(learned: Alignment, others: Sequence[Alignment]) -> dict[str, list[float]]:
    """For each subspace, the principal angles in degrees to the seed that lies furthest from it."""
    found = {}
    for site, basis in learned.items():
        for name in basis:
            ours, angles = basis._columns(name), []
            for theirs in (other[site]._columns(name) for other in others):
                if ours is not None and theirs is not None and ours.numel() and theirs.numel():
                    cosines = torch.linalg.svdvals(ours.cpu().double().T @ theirs.cpu().double())
                    angles.append(cosines.clamp(max=1).acos().rad2deg().tolist())
            if angles:
                found[f"{name} at {site}" if len(learned.sites) > 1 else name] = max(angles)
    return found
