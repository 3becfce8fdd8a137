"""Distributed Alignment Search: training a rotation on counterfactual labels, the model frozen."""

from collections.abc import Iterable

import torch

from intervene.architectures.network import network_of
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.execution.storage.budget import Budget
from intervene.execution.storage.shared_cache import Cache
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Basis, Nested, Rotation
from intervene.methods.random import Random
from intervene.metrics import MetricLike, MetricsLike
from intervene.model import IntervenableModel
from intervene.training.config import EPOCHS, Optimizer, TrainConfig
from intervene.training.fit import Fit, fit_intervention, require_alignment, training_splits


class DAS(Random):
    """Starts from a random rotation, and trains it."""

    name, trains = "das", True


def train_das(
    model: IntervenableModel,
    alignment: Alignment,
    train: Iterable[Example],
    *,
    epochs: int | None = None,
    batch_size: int = 32,
    lr: float = 1e-2,
    schedule: str = "constant",
    warmup: float = 0.0,
    shuffle: bool = True,
    seed: int = 0,
    validation: Iterable[Example] | None = None,
    patience: int | None = None,
    loss: MetricLike | None = None,
    metric: MetricsLike | None = None,
    isolation: float | None = None,
    natural: bool | float = False,
    optimizer: Optimizer = torch.optim.Adam,
    replay: bool = True,
    cache: Cache | None = None,
    budget: Budget | None = None,
    cuda_graphs: bool = False,
    distributed: bool = True,
    progress: bool = True,
) -> Fit:
    """Learn the subspaces in which a model represents the variables of a causal model.

    Each example swaps the subspaces of some variables from its sources into its base. Training
    turns the subspaces so that the model then gives the example's label. The model runs frozen and
    in evaluation mode, and is as before afterwards.

    Args:
        model: The wrapped model.
        alignment: The sites, and the bases from which training starts. It is not changed.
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
        validation: Examples to score after each epoch. The epoch with the best score on them is
            returned; the lower loss breaks ties. A basis that learns its size keeps the last.
        patience: Stop after this many epochs in a row without a better validation result.
        loss: A differentiable metric by name, an `iv.Metric`, or a function from `(logits, labels)`
            to a scalar. The default is cross-entropy.
        metric: What to score: a name such as `"accuracy"` (the default) or `"log_odds"`, an
            `iv.Metric`, or a function from `(logits, labels)` to one score for each label. In a
            list, the first chooses what is best, and the others are scored on the held-out
            examples.
        isolation: Use the multi-task loss, with this share of its weight on the examples whose
            label stays and the rest on those whose label changes, however many there are of each.
        natural: Whether to keep swapped activations among those that the model computes by itself.
            A number is the weight of the penalty on leaving them, and `True` means 0.005.
        optimizer: Called as `optimizer(parameters, lr=lr)`.
        replay: Whether to use the shortcuts. `False` runs every input in full at every step.
        cache: Shares the frozen model's work with other calls that are given the same object.
        budget: Limits the room that cached activations take.
        cuda_graphs: Experimental: on a GPU, launch each training pass as one CUDA graph.
        distributed: Under `accelerate launch`, split each batch among the processes. All of them
            must then make this call, with the same arguments, and all get the same fit.
        progress: Whether to show progress bars.

    Returns:
        The fit, with a trained copy of the alignment. Score that on other examples with `evaluate`.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(4, 2, bias=False))
        >>> net[1].weight.data = torch.tensor([[-1.0, 0, 0, 0], [1, 0, 0, 0]])  # the sign of x[0]
        >>> pairs = torch.randn(200, 2, 4, generator=torch.Generator().manual_seed(0))
        >>> examples = [iv.Example(b, {"X": s}, int(s[0] > 0)) for b, s in pairs]
        >>> model, site = iv.IntervenableModel(net), iv.Site.module("0")
        >>> start = iv.Alignment({site: iv.Rotation(4, {"X": 1}, seed=0)})
        >>> fit = iv.train_das(model, start, examples, lr=0.1, progress=False)
        >>> int(fit.alignment[site].matrix.abs().argmax())  # the direction is close to neuron 0
        0
    """
    require_alignment(alignment, model)
    config = TrainConfig(
        EPOCHS if epochs is None else epochs,
        batch_size,
        lr,
        patience,
        loss,
        metric,
        optimizer,
        isolation,
        schedule,
        warmup,
        shuffle,
        natural,
    )
    if not any(parameter.requires_grad for parameter in alignment.parameters()):
        raise InputError(
            "The alignment has nothing to train. Use iv.Rotation or iv.Mask, or just evaluate it."
        )
    if all(_spans_its_space(basis) for _, basis in alignment.items()):
        raise InputError(
            "The alignment's one subspace is the whole space, so no rotation changes its swap. "
            "Make it smaller, or just evaluate it."
        )
    if patience is not None and alignment._has_soft_form:
        raise InputError(
            "A Boundless or a Mask settles only in its last epoch. Leave patience out."
        )
    for _, basis in alignment.items() if natural else ():
        if not isinstance(basis, Rotation) and any(p.requires_grad for p in basis.parameters()):
            raise InputError(f"natural= trains only an iv.Rotation, and not {basis!r}.")
    splits = training_splits(train, validation)
    execution = ExecutionConfig(
        batch_size, replay, progress, cache, budget, cuda_graphs=cuda_graphs
    )
    execution.reads_bases = bool(natural)
    network, groups = network_of(model), [alignment.locations]
    with Executor.open(network, splits, groups, execution, config.scored) as executor:
        return fit_intervention(
            executor,
            splits,
            alignment,
            seed,
            config,
            distributed=distributed,
            may_add_epochs=epochs is None,
        )


def _spans_its_space(basis: Basis) -> bool:
    turning = basis.inner if isinstance(basis, Nested) else basis
    return isinstance(turning, Rotation) and list(turning.sizes.values()) == [turning.width]
