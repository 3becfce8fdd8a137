"""Interchange intervention training: the loss of DAS, used to change the model."""

from collections.abc import Iterable
from typing import Unpack

import torch

from intervene.architectures.network import network_of
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig
from intervene.interventions.alignment import Alignment
from intervene.model import IntervenableModel
from intervene.results.calls import recorded
from intervene.training.config import TRAIN_KEYWORDS, TrainConfig, TrainOptions
from intervene.training.fit import fit_intervention, require_alignment
from intervene.training.result import Fit


@recorded
def train_iit(
    model: IntervenableModel,
    alignment: Alignment,
    train: Iterable[Example],
    *,
    batch_size: int = 32,
    lr: float = 1e-3,
    seed: int = 0,
    **options: Unpack[TrainOptions],
) -> Fit:
    """Train the model itself, in place, so that each example's swaps give its label.

    This is interchange intervention training. Every weight that requires a gradient trains, through
    the base and the sources alike. Nothing is cached, and dropout is off. Examples with no source
    train the task itself.

    Args:
        model: The wrapped model.
        alignment: Where the model is to hold each variable. A copy of it trains too.
        train: The examples to train on.
        batch_size: The number of examples in one step.
        lr: The optimizer's learning rate.
        seed: Fixes the order of the examples. The starting point is the alignment's own.
        **options: The training and run options, except `patience`, `out` and `distributed`.

    Returns:
        The fit, with a trained copy of the alignment, from the last epoch.
    """
    execution = ExecutionConfig.of(train_iit, options, batch_size, TRAIN_KEYWORDS)
    execution.replay = False  # every step changes what a cache would hold
    for name in ("patience", "out", "distributed"):
        if options.get(name):
            raise InputError(
                f"train_iit cannot take {name}=, since it trains the model's own weights in place "
                "and in one process, and keeps no copy of them."
            )
    require_alignment(alignment, model)
    config = TrainConfig.of(options, batch_size=batch_size, lr=lr)
    network = network_of(model)
    weights = [weight for weight in network.net.parameters() if weight.requires_grad]
    if not weights:
        raise InputError("No weight of the model requires a gradient. Call net.requires_grad_().")
    if any(weight.is_meta for weight in weights):
        raise InputError("Offloaded weights cannot train. Freeze them, or load the model whole.")
    if any(weight.dtype == torch.float16 for weight in weights):
        raise InputError("float16 weights overflow in training. Use float32 or bfloat16.")

    gradients = [weight.grad for weight in weights]
    try:
        fit = fit_intervention(
            network,
            alignment,
            train,
            options,
            seed=seed,
            config=config,
            execution=execution,
            weights=weights,
        )
    finally:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        vars(network.architecture).pop("identity", None)  # its sample of the weights is out of date
    fit.alignment._made_for = network.architecture.identity
    return fit
