"""Training one intervention."""

import copy
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

from torch import Tensor

from intervene.architectures.network import Network, Wrapper
from intervene.data.encoding import rereadable
from intervene.data.examples import Example
from intervene.errors import InputError, SiteError
from intervene.execution.config import ExecutionConfig
from intervene.execution.distributed import find_processes
from intervene.execution.executor import Executor
from intervene.execution.storage.fingerprint import of_weights
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Boundless
from intervene.interventions.edit import Edit
from intervene.interventions.intervention import Intervention, variable_of
from intervene.training.checkpoint import TrainingDirectory
from intervene.training.config import TrainConfig, TrainOptions
from intervene.training.result import Fit, TrainingRun
from intervene.training.state import TrainState
from intervene.training.trainer import Trainer
from intervene.utils.indexing import whole_number
from intervene.utils.warn import warn

_LEAST_TRAVEL = 3  # times that the boundary of a Boundless could cross its whole range


def fit_intervention(
    network: Network,
    start: Intervention,
    train: Iterable[Example],
    options: TrainOptions,
    *,
    seed: int,
    config: TrainConfig,
    execution: ExecutionConfig,
    weights: Sequence[Tensor] = (),
) -> Fit:
    """Train a copy of `start`, and with it any `weights` of the model.

    If the batches of `execution` are smaller than the steps of `config`, gradients accumulate.
    """
    seed = whole_number(seed, "seed")
    if config.patience is not None and start._has_soft_form:
        raise InputError(
            "A Boundless or a Mask settles only in its last epoch. Leave patience out."
        )
    splits = training_splits(train, options.get("validation"))
    processes = find_processes(network, options.get("distributed", True) and not weights)
    execution = replace(execution, progress=execution.progress and processes.rank == 0)
    out = options.get("out")
    directory = None if out is None else TrainingDirectory(out, processes)

    def after_epoch(state: TrainState) -> None:
        _require_gradients(state)
        if directory:
            directory.save(state)

    with Executor.open(
        network,
        splits,
        [start.locations],
        execution,
        config.scored,
        freeze=not weights,
        processes=processes,
    ) as executor:
        if any(isinstance(basis, Boundless) for basis in start._distinct_bases):
            examples = len(executor.data.splits["train"])
            config = _long_enough(config, examples, may_add_epochs=options.get("epochs") is None)
        trainer = Trainer(executor, config, rows_at_once=execution.batch_size)
        trainer.require_sources()
        trained = copy.deepcopy(start).to(network.collator.device)
        trained._made_for = network.architecture.identity
        if processes.size > 1:
            facts = {"alignment": repr(start), "seed": seed, "weights": of_weights(network.net)}
            processes.require_same(facts | config.describe(executor.data))
            # A start with no seed differs from process to process.
            parameters = {name: x.cpu() for name, x in trained.state_dict().items()}
            trained.load_state_dict(processes.gather(parameters)[0])
        can_repeat = isinstance(trained, Alignment) and not weights
        repeatable = cast(Alignment, copy.deepcopy(trained)) if can_repeat else None
        state = TrainState(trained, seed, config, weights)
        if directory:
            directory.resume(trainer, state)
        with executor.training():
            trainer.train([state], after_epoch=after_epoch)
            run = TrainingRun(splits, executor, repeatable, seed, config)
            return Fit._of(state, executor.plan, run)


def _long_enough(config: TrainConfig, examples: int, *, may_add_epochs: bool) -> TrainConfig:
    """`config`, with enough epochs for the sizes of a Boundless to settle if it may have more."""
    needed = math.ceil(
        round(_LEAST_TRAVEL / config.mean_lr / math.ceil(examples / config.batch_size), 6)
    )
    if config.epochs >= needed:
        return config
    if may_add_epochs:
        return replace(config, epochs=needed)
    warn(
        f"With epochs={config.epochs}, the sizes of a Boundless are only upper bounds: they need "
        f"{needed} epochs to settle. Leave epochs out to train for that long."
    )
    return config


def training_splits(
    train: Iterable[Example], validation: Iterable[Example] | None
) -> dict[str, Iterable[Example]]:
    """The examples to train and validate on, in a form that can be read again."""
    given = {"train": train} if validation is None else {"train": train, "validation": validation}
    return {name: rereadable(examples, name) for name, examples in given.items()}


def require_alignment(alignment: object, model: Wrapper | None = None) -> Alignment:
    """Raise unless `alignment` is one, and suits `model` if that is given."""
    if not isinstance(alignment, Alignment):
        raise InputError(
            f"alignment must be an iv.Alignment, such as fit.alignment, not "
            f"{type(alignment).__name__}."
        )
    if model is not None:
        alignment._require_compatible(model)
    return alignment


def _require_gradients(state: TrainState) -> None:
    """After the first epoch, raise if no parameter had a gradient, and warn if only some did."""
    if len(state.history) > 1:
        return
    if not any(state.moved):
        raise SiteError(_no_gradient(state.intervention.edits))
    # An edit with a layer that starts at zero has at first no gradient in the layers before it.
    moved, stuck = dict(zip(state.parameters, state.moved, strict=True)), []
    for edit in state.intervention.edits:
        flags = {moved.get(parameter) for parameter in Intervention([edit]).parameters()}
        if False in flags and True not in flags:
            stuck.append(edit)
    if stuck:
        warn(_no_gradient(stuck))


def _no_gradient(edits: Sequence[Edit]) -> str:
    sites = ", ".join(map(repr, dict.fromkeys(edit.site for edit in edits)))
    cause = "That cannot reach the labelled output"
    if any(map(variable_of, edits)):
        cause = (
            "Either that cannot reach the labelled output, or every source equals its base there"
        )
    return f"The loss has no gradient at {sites}. {cause}. Choose another layer or token."
