"""Interchange intervention training: the loss of DAS, used to change the model."""

from collections.abc import Iterable

import torch

from intervene.architectures.network import network_of
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.metrics import MetricLike, MetricsLike
from intervene.model import IntervenableModel
from intervene.training.config import EPOCHS, Optimizer, TrainConfig
from intervene.training.fit import Fit, fit_intervention, require_alignment, training_splits


def train_iit(
    model: IntervenableModel,
    alignment: Alignment,
    train: Iterable[Example],
    *,
    epochs: int | None = None,
    batch_size: int = 32,
    lr: float = 1e-3,
    schedule: str = "constant",
    warmup: float = 0.0,
    shuffle: bool = True,
    seed: int = 0,
    validation: Iterable[Example] | None = None,
    loss: MetricLike | None = None,
    metric: MetricsLike | None = None,
    isolation: float | None = None,
    optimizer: Optimizer = torch.optim.Adam,
    progress: bool = True,
) -> Fit:
    """Train the model itself, in place, so that each example's swaps give its label.

    This is interchange intervention training. Every weight that requires a gradient trains, through
    the base and the sources alike. Nothing is cached, and dropout is off. Examples with no source
    train the task itself.

    Args:
        model: The wrapped model.
        alignment: Where the model is to hold each variable. A copy of it trains too.
        train: The examples to train on.
        epochs: How many times to go through `train`. The default is 10, or as many more as a
            `Boundless` needs for its sizes to settle.
        batch_size: The number of examples in one step.
        lr: The optimizer's learning rate.
        schedule: How the learning rate falls after the warm-up: `"constant"`, or to 0 by `"linear"`
            or `"cosine"`.
        warmup: The share of all steps over which the learning rate first rises from 0.
        shuffle: Whether each epoch takes the examples in a random order, and not as given.
        seed: Fixes the order of the examples. The starting point is the alignment's own.
        validation: Examples to score after each epoch.
        loss: A differentiable metric by name, an `iv.Metric`, or a function from `(logits, labels)`
            to a scalar. The default is cross-entropy.
        metric: What to score: a name such as `"accuracy"` (the default) or `"log_odds"`, an
            `iv.Metric`, or a function from `(logits, labels)` to one score for each label. In a
            list, the first chooses what is best, and the others are scored on the held-out
            examples.
        isolation: Use the multi-task loss, with this share of its weight on the examples whose
            label stays and the rest on those whose label changes, however many there are of each.
        optimizer: Called as `optimizer(parameters, lr=lr)`.
        progress: Whether to show progress bars.

    Returns:
        The fit, with a trained copy of the alignment, from the last epoch.
    """
    require_alignment(alignment, model)
    config = TrainConfig(
        EPOCHS if epochs is None else epochs,
        batch_size,
        lr,
        None,
        loss,
        metric,
        optimizer,
        isolation,
        schedule,
        warmup,
        shuffle,
    )
    network = network_of(model)
    weights = [weight for weight in network.net.parameters() if weight.requires_grad]
    if not weights:
        raise InputError("No weight of the model requires a gradient. Call net.requires_grad_().")
    if any(weight.is_meta for weight in weights):
        raise InputError("Offloaded weights cannot train. Freeze them, or load the model whole.")
    if any(weight.dtype == torch.float16 for weight in weights):
        raise InputError("float16 weights overflow in training. Use float32 or bfloat16.")

    splits, execution = (
        training_splits(train, validation),
        ExecutionConfig(batch_size, False, progress),
    )
    gradients = [weight.grad for weight in weights]
    try:
        with Executor.open(
            network, splits, [alignment.locations], execution, config.scored, freeze=False
        ) as executor:
            fit = fit_intervention(
                executor,
                splits,
                alignment,
                seed,
                config,
                weights=weights,
                may_add_epochs=epochs is None,
            )
    finally:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        vars(network.architecture).pop("identity", None)  # its sample of the weights is out of date
    fit.alignment._made_for = network.architecture.identity
    return fit
