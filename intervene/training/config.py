"""The options that say how to train, which every training function takes."""

import inspect
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor

from intervene.data.dataset import EncodedDataset
from intervene.data.examples import Example
from intervene.errors import Argument, InputError
from intervene.execution.config import RunOptions
from intervene.execution.storage.fingerprint import describe_examples
from intervene.metrics import (
    AMONG_ANSWERS,
    METRICS,
    Metric,
    MetricLike,
    MetricsLike,
    as_metric,
    as_metrics,
)
from intervene.metrics.isolation import IsolationLoss
from intervene.utils.indexing import whole_number

Optimizer = Callable[..., torch.optim.Optimizer]
EPOCHS = 10  # the default, except for a Boundless
NATURAL_WEIGHT = 0.005  # that of natural=True; docs/results/natural/ says how it was chosen
# The share of the learning rate, from the share of the steps after the warm-up that have passed.
_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


class TrainOptions(RunOptions, total=False):
    """The keywords of every function that trains, beside the run options.

    Attributes:
        epochs: How many times to go through the training examples. The default is 10, or as many
            more as a `Boundless` needs for its sizes to settle.
        schedule: How the learning rate falls after the warm-up: `"constant"` (the default), or to 0
            by `"linear"` or `"cosine"`.
        warmup: The share of all steps over which the learning rate first rises from 0.
        shuffle: Whether each epoch takes the examples in a random order, as by default.
        validation: Examples to score after each epoch. The epoch with the best score on them is
            returned; the lower loss breaks ties. A basis that learns its size keeps the last.
        patience: Stop after this many epochs in a row without a better validation result.
        loss: A differentiable metric by name, an `iv.Metric`, or a function from `(logits, labels)`
            to a scalar. The default is cross-entropy, averaged over the labels' tokens.
        metric: What to score: a name such as `"accuracy"` (the default) or `"log_odds"`, an
            `iv.Metric`, or a function from `(logits, labels)` to one score for each label. In a
            list, the first chooses what is best, and the others are scored on held-out examples.
        isolation: Use the multi-task loss, with this share of its weight on the examples whose
            label stays and the rest on those whose label changes, however many there are of each.
        optimizer: Called as `optimizer(parameters, lr=lr)`. The default is Adam.
        out: A folder in which to save after every epoch. Repeat the call to resume.
        distributed: Whether to share the work among the processes of `torchrun`, as by
            default. All of them must then make the same call, and all get the same result.
    """

    epochs: int | None
    schedule: str
    warmup: float
    shuffle: bool
    validation: Iterable[Example] | None
    patience: int | None
    loss: MetricLike | None
    metric: MetricsLike | None
    isolation: float | None
    optimizer: Optimizer
    out: str | os.PathLike[str] | None
    distributed: bool


TRAIN_KEYWORDS = TrainOptions.__optional_keys__


@dataclass(kw_only=True)
class TrainConfig:
    """How to train. `TrainOptions` describes these, and saved folders hold their names."""

    epochs: int = EPOCHS
    batch_size: int
    lr: float
    patience: int | None = None
    loss: MetricLike | None = None
    metric: MetricsLike | None = None
    optimizer: Optimizer = torch.optim.Adam
    isolation: float | None = None
    schedule: str = "constant"
    warmup: float = 0.0
    shuffle: bool = True
    natural: bool | float = False

    @classmethod
    def of(
        cls, options: TrainOptions, *, batch_size: int, lr: float, natural: bool | float = False
    ) -> Self:
        """The settings that a user means by a training function's arguments."""
        names = {field.name for field in fields(cls)}
        settings: dict[str, Any] = {name: x for name, x in options.items() if name in names}
        if settings.get("epochs") is None:
            settings["epochs"] = EPOCHS
        return cls(batch_size=batch_size, lr=lr, natural=natural, **settings)

    def __post_init__(self) -> None:
        self.epochs = whole_number(self.epochs, "epochs", minimum=1)
        self.batch_size = whole_number(self.batch_size, "batch_size", minimum=1)
        if not isinstance(self.lr, int | float) or not 0 < self.lr < math.inf:
            raise InputError(f"lr must be a positive number, not {self.lr!r}.")
        if self.patience is not None:
            self.patience = whole_number(self.patience, "patience", minimum=1)
        if not isinstance(self.schedule, str) or self.schedule not in _SCHEDULES:
            raise InputError(f"schedule must be one of {[*_SCHEDULES]}, not {self.schedule!r:.60}.")
        if not isinstance(self.warmup, int | float) or not 0 <= self.warmup < 1:
            raise InputError(
                f"warmup is a share of all steps, from 0 to below 1, not {self.warmup!r}."
            )
        if not isinstance(self.natural, int | float) or not 0 <= self.natural < math.inf:
            raise InputError(
                Argument("natural"),
                f" must be True, False or a weight that is not negative, not {self.natural!r:.60}.",
            )
        self.natural = NATURAL_WEIGHT if self.natural is True else float(self.natural)
        if not callable(self.optimizer):
            raise InputError(
                "optimizer must be a class or a function that builds one, such as "
                "torch.optim.AdamW or functools.partial(torch.optim.SGD, momentum=0.9), not a "
                f"{type(self.optimizer).__name__}."
            )
        if any(metric.readout.reads_examples for metric in self.scored):
            raise InputError(
                "A Judge has no gradient, so training cannot use it. Train on examples whose label "
                "is the text that you want, and then give the judge to iv.evaluate. Or choose a "
                "layer and a strength by it, with iv.sweep_steering."
            )
        for metric in self.scored[2:]:
            if metric.name in ("value", "iia", "loss"):
                raise InputError(
                    f"A metric is called {metric.name!r}, as a key of the rows is. Rename it."
                )

    @property
    def scored(self) -> list[Metric]:
        """The loss, the metric that chooses, and any further metrics."""
        return [as_metric(self.loss, "loss"), *as_metrics(self.metric)]

    @property
    def may_choose_among_answers(self) -> bool:
        """Whether accuracy chooses, so that the accuracy among a few answers can stand in."""
        names = [metric.name for metric in self.scored[1:]]
        return self.scored[1] is METRICS["accuracy"] and AMONG_ANSWERS not in names

    def lr_factor(self, step: int, total: int) -> float:
        """The share of the learning rate for a step, counted from 0, as in transformers."""
        if step < (rising := math.ceil(round(self.warmup * total, 6))):
            return step / rising
        return _SCHEDULES[self.schedule]((step - rising) / max(1, total - rising))

    @property
    def mean_lr(self) -> float:
        """The learning rate, averaged over the schedule."""
        return self.lr * _mean_share(self.schedule, self.warmup)

    def checked_loss(self, data: EncodedDataset) -> Metric:
        """The loss. Raises if `data` does not suit these settings."""
        if self.patience is not None and "validation" not in data.splits:
            raise InputError("patience needs validation examples to judge by.")
        loss = as_metric(self.loss, "loss")
        if not loss.is_differentiable:
            raise InputError(
                f"{loss.name} has no gradient, so it can be the metric but not the loss."
            )
        if self.isolation is not None:
            loss = IsolationLoss(loss, self.isolation, data)
        return loss

    def build_optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        """The user's optimizer, provided that it can take one dense gradient a step."""
        built = self.optimizer(parameters, lr=self.lr)
        closure = inspect.signature(built.step).parameters.get("closure")
        needs_closure = closure is not None and closure.default is closure.empty
        if needs_closure or isinstance(built, torch.optim.SparseAdam):
            raise InputError(
                f"{type(built).__name__} needs a closure or sparse gradients, and training gives "
                "it one dense gradient for each batch. Use an optimizer such as Adam, AdamW or SGD."
            )
        return built

    def describe(self, data: EncodedDataset) -> dict[str, Any]:
        """These settings and the examples, as facts of a fingerprint. Saved sweeps hold them."""
        names = {name: _name_of(getattr(self, name)) for name in ("loss", "metric", "optimizer")}
        examples = describe_examples(
            data,
            with_changes=self.isolation is not None,
            with_base_labels=any(
                x.readout.scores_base_labels or _is_custom_class(x) for x in self.scored
            ),
        )
        return vars(self) | examples | names

    def objects(self, data: EncodedDataset) -> dict[str, object]:
        """The settings that `describe` only names, with any `info` that they may read."""
        loss, *metrics = self.scored
        objects: dict[str, object] = {
            "loss": loss,
            "metric": tuple(metrics),
            "optimizer": self.optimizer,
        }
        if any(map(_is_custom_class, self.scored)):
            objects["info"] = [(at, dict(info)) for at, info in data.infos.items()]
        return objects


def _mean_share(schedule: str, warmup: float) -> float:
    """A warm-up averages a half of the rate, and so does either way of falling to 0."""
    return 1 - warmup / 2 if schedule == "constant" else 0.5


def _is_custom_class(metric: Metric) -> bool:
    """Whether it is a user's own subclass, which may read anything of an example."""
    return not hasattr(metric, "function") and metric not in METRICS.values()


def _name_of(function: object) -> Any:
    if isinstance(function, list | tuple):
        return [_name_of(entry) for entry in function]
    if function is None or isinstance(function, str):
        return function
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)
