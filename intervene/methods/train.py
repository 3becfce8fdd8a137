"""Training any intervention on a frozen model, such as a ReFT or a steering vector."""

import os
from collections.abc import Iterable

import torch

from intervene.architectures.network import network_of
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.execution.storage.budget import Budget
from intervene.execution.storage.shared_cache import Cache
from intervene.interventions.intervention import Edits, for_a_dataset
from intervene.metrics import MetricLike, MetricsLike
from intervene.model import IntervenableModel
from intervene.training.config import EPOCHS, Optimizer, TrainConfig
from intervene.training.fit import Fit, fit_intervention, training_splits
from intervene.utils.indexing import whole_number


def train(
    model: IntervenableModel,
    intervention: Edits,
    examples: Iterable[Example],
    *,
    epochs: int | None = None,
    batch_size: int = 8,
    accumulation: int = 1,
    lr: float = 4e-3,
    schedule: str = "constant",
    warmup: float = 0.0,
    shuffle: bool = True,
    seed: int = 0,
    validation: Iterable[Example] | None = None,
    patience: int | None = None,
    loss: MetricLike | None = None,
    metric: MetricsLike | None = None,
    optimizer: Optimizer = torch.optim.Adam,
    out: str | os.PathLike[str] | None = None,
    replay: bool = True,
    cache: Cache | None = None,
    budget: Budget | None = None,
    distributed: bool = True,
    progress: bool = True,
) -> Fit:
    """Train an intervention's parameters, so that the edited model gives each example's label.

    The loss covers only the label's tokens. The model runs frozen and in evaluation mode, and is as
    before afterwards. Each edit acts where it will in `generate`: one at `token=None`, or at a
    slice with no stop, also edits the answer's tokens.

    Args:
        model: The wrapped model.
        intervention: An `iv.Intervention`, or its edits. It is not changed.
        examples: Those to train on, such as `iv.Example(prompt, {}, answer)`. They need sources
            only for edits that swap `iv.SourceOf` a variable.
        epochs: How many times to go through `examples`. The default is 10, or as many more as a
            `Boundless` needs for its sizes to settle.
        batch_size: The number of examples that run at once.
        accumulation: The number of such batches in one step. It gives what one large batch would.
        lr: The optimizer's learning rate.
        schedule: How the learning rate falls after the warm-up: `"constant"`, or to 0 by `"linear"`
            or `"cosine"`.
        warmup: The share of all steps over which the learning rate first rises from 0.
        shuffle: Whether each epoch takes the examples in a random order, and not as given.
        seed: Fixes the order of the examples, and any dropout. The start is the edits' own.
        validation: Examples to score after each epoch. The epoch with the best score on them is
            returned; the lower loss breaks ties.
        patience: Stop after this many epochs in a row without a better validation result.
        loss: A differentiable metric by name, an `iv.Metric`, or a function from `(logits, labels)`
            to a scalar. The default is cross-entropy, averaged over the labels' tokens.
        metric: What to score, as for `train_das`. The default is `"accuracy"`: whether every token
            of the label is the model's top one.
        optimizer: Called as `optimizer(parameters, lr=lr)`.
        out: A folder in which each epoch is kept. The same call goes on from the last one there.
        replay: Whether to use the shortcuts. `False` runs every input in full at every step.
        cache: Shares the frozen model's work with other calls that are given the same object.
        budget: Limits the room that cached activations take.
        distributed: Under `accelerate launch`, split each batch among the processes. All of them
            must then make this call, with the same arguments, and all get the same fit.
        progress: Whether to show progress bars.

    Returns:
        The fit, whose `intervention` is a trained copy.

    Example:
        >>> model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))
        >>> steer = iv.Intervention([iv.SteeringVector(iv.Site.module("0"), 3)])
        >>> examples = [iv.Example(x, {}, 2) for x in torch.eye(3)]
        >>> fit = iv.train(model, steer, examples, lr=0.2, progress=False)
        >>> model(torch.eye(3), fit.intervention).output.argmax(1)
        tensor([2, 2, 2])
    """
    start = for_a_dataset(intervention, "intervention")
    start._require_compatible(model)
    if not any(parameter.requires_grad for parameter in start.parameters()):
        raise InputError(
            "The intervention has nothing to train. Use an edit such as iv.LoReFT, or give one a "
            "value that is a torch.nn.Parameter."
        )
    if patience is not None and start._has_soft_form:
        raise InputError(
            "A Boundless or a Mask settles only in its last epoch. Leave patience out."
        )
    execution = ExecutionConfig(batch_size, replay, progress, cache, budget)
    step = execution.batch_size * whole_number(accumulation, "accumulation", minimum=1)
    config = TrainConfig(
        EPOCHS if epochs is None else epochs,
        step,
        lr,
        patience,
        loss,
        metric,
        optimizer,
        None,
        schedule,
        warmup,
        shuffle,
    )
    splits = training_splits(examples, validation)
    network, groups = network_of(model), [start.locations]
    with Executor.open(network, splits, groups, execution, config.scored) as executor:
        return fit_intervention(
            executor,
            splits,
            start,
            seed,
            config,
            distributed=distributed,
            rows_at_once=execution.batch_size,
            out=out,
            may_add_epochs=epochs is None,
        )
