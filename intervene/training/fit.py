"""Training one intervention, and the result that it gives."""

import copy
import math
import os
import statistics
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, cast

from torch import Tensor

from intervene.architectures.network import Wrapper
from intervene.data.encoding import rereadable
from intervene.data.examples import Example
from intervene.errors import InputError, SiteError
from intervene.execution.distributed import SplitBatches, find_processes
from intervene.execution.executor import Executor
from intervene.execution.planner import Plan
from intervene.execution.storage.fingerprint import of_weights
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Boundless
from intervene.interventions.edit import Edit
from intervene.interventions.intervention import Intervention, variable_of
from intervene.training.config import TrainConfig
from intervene.training.resuming import TrainingDirectory
from intervene.training.state import TrainState
from intervene.training.trainer import Trainer
from intervene.utils.indexing import whole_number

_LEAST_TRAVEL = 3  # times that the boundary of a Boundless could cross its whole range


@dataclass(frozen=True)
class TrainingRun:
    """What a fit remembers of its training, so that an audit can repeat it.

    Attributes:
        splits: The `train` and any `validation` examples.
        executor: What ran them. It may have other splits too, and may still hold its cache.
        start: The alignment before training, or `None` if its training cannot be repeated.
        method: For a cell of a sweep, the name of its method.
    """

    splits: Mapping[str, Iterable[Example]]
    executor: Executor
    start: Alignment | None
    seed: int
    config: TrainConfig
    method: str = ""


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit:
    """A trained alignment or intervention, with the record of its training.

    Attributes:
        alignment: The trained copy, on the model's device. For `train`, see `intervention`.
        history: A row for each epoch: `epoch` (from 1), `loss` and `iia`, both averaged over its
            steps, and with validation data `val_loss` and `val_iia`, measured at its end. Of
            several metrics, `iia` is the first, and each also has `val_` and its name. So does
            `accuracy_among_answers` where it is added, and it then chooses the epoch. A method
            that does not train has one row, for epoch 0. Where a sweep compares DAS with those,
            the last row's `final_loss` and `final_iia` are of the finished fit.
        losses: The loss of every step.
        epoch: The epoch that `alignment` is from: the best on validation data, or else the last.
        plan: The shortcuts that ran.
    """

    alignment: Alignment
    history: list[dict[str, float]] = field(repr=False)
    losses: list[float] = field(repr=False)
    epoch: int
    plan: Plan
    _run: TrainingRun | None = field(default=None, init=False, repr=False)

    @property
    def intervention(self) -> Intervention:
        """The same as `alignment`, by a name that suits whatever was trained."""
        return self.alignment

    @classmethod
    def _of(cls, state: TrainState, plan: Plan, run: TrainingRun) -> Self:
        state.finish()
        fit = cls(
            alignment=cast(Alignment, state.intervention),
            history=state.history,
            losses=state.losses,
            epoch=state.best_epoch,
            plan=plan,
        )
        object.__setattr__(fit, "_run", run)
        return fit

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_run": None}  # it holds the model and the user's functions


def fit_intervention(
    executor: Executor,
    splits: Mapping[str, Iterable[Example]],
    start: Intervention,
    seed: int,
    config: TrainConfig,
    *,
    weights: Sequence[Tensor] = (),
    distributed: bool = False,
    rows_at_once: int | None = None,
    out: str | os.PathLike[str] | None = None,
    may_add_epochs: bool = False,
) -> Fit:
    """Train a copy of `start`, and with it any `weights` of the model.

    Args:
        rows_at_once: The most examples in one backward pass, if that is not a whole step.
        out: The folder to resume from.
        may_add_epochs: Whether the user has left the number of epochs to the library.
    """
    network, data, seed = executor.network, executor.data, whole_number(seed, "seed")
    if any(isinstance(basis, Boundless) for basis in start._distinct_bases):
        config = _long_enough(config, len(data.splits["train"]), may_add_epochs)
    trainer = Trainer(executor, config, rows_at_once)
    trainer.require_sources()
    trained = copy.deepcopy(start).to(network.collator.device)
    trained._made_for = network.architecture.identity
    if (processes := find_processes(network, distributed)).size > 1:
        facts = {"alignment": repr(start), "seed": seed, "weights": of_weights(network.net)}
        processes.require_same(facts | config.describe(data))
        # A start with no seed differs from process to process.
        parameters = {name: x.cpu() for name, x in trained.state_dict().items()}
        trained.load_state_dict(processes.gather(parameters)[0])
        executor.split = SplitBatches(processes, data)
        executor.config.progress &= processes.rank == 0
    again = copy.deepcopy(trained) if isinstance(trained, Alignment) and not weights else None
    run = TrainingRun(splits, executor, again, seed, config)
    state = TrainState(trained, seed, config, weights)
    if directory := None if out is None else TrainingDirectory(out, processes):
        directory.resume(trainer, state)

    def after_epoch(state: TrainState) -> None:
        _require_gradients(state)
        if directory:
            directory.save(state)

    with executor.training():
        trainer.train([state], after_epoch=after_epoch)
        return Fit._of(state, executor.plan, run)


def _long_enough(config: TrainConfig, examples: int, may_add_epochs: bool) -> TrainConfig:
    """`config`, with enough epochs for the sizes of a Boundless to settle if it may have more."""
    mean_rate = config.lr * statistics.fmean(config.lr_factor(at, 1000) for at in range(1000))
    needed = math.ceil(
        round(_LEAST_TRAVEL / mean_rate / math.ceil(examples / config.batch_size), 6)
    )
    if config.epochs >= needed:
        return config
    if may_add_epochs:
        return replace(config, epochs=needed)
    warnings.warn(
        f"With epochs={config.epochs}, the sizes of a Boundless are only upper bounds: they need "
        f"{needed} epochs to settle. Leave epochs out to train for that long.",
        stacklevel=4,
    )
    return config


def training_splits(
    train: Iterable[Example], validation: Iterable[Example] | None
) -> dict[str, Iterable[Example]]:
    """The examples to train and validate on, in a form that can be read again."""
    given = {"train": train} if validation is None else {"train": train, "validation": validation}
    return {name: rereadable(examples, name) for name, examples in given.items()}


def require_alignment(alignment: object, model: Wrapper | None = None) -> None:
    """Raise unless `alignment` is one, and suits `model` if that is given."""
    if not isinstance(alignment, Alignment):
        raise InputError(
            f"alignment must be an iv.Alignment, such as fit.alignment, not "
            f"{type(alignment).__name__}."
        )
    if model is not None:
        alignment._require_compatible(model)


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
        warnings.warn(_no_gradient(stuck), stacklevel=6)


def _no_gradient(edits: Sequence[Edit]) -> str:
    sites = ", ".join(map(repr, dict.fromkeys(edit.site for edit in edits)))
    cause = "That cannot reach the labelled output"
    if any(map(variable_of, edits)):
        cause = (
            "Either that cannot reach the labelled output, or every source equals its base there"
        )
    return f"The loss has no gradient at {sites}. {cause}. Choose another layer or token."
