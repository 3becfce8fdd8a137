"""Distributed Alignment Search: training a rotation on counterfactual labels, the model frozen."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Unpack

from intervene.architectures.network import network_of
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Basis, Nested, Rotation
from intervene.methods.random import Random
from intervene.model import IntervenableModel
from intervene.results.calls import recorded
from intervene.training.config import TRAIN_KEYWORDS, TrainConfig, TrainOptions
from intervene.training.fit import fit_intervention, require_alignment
from intervene.training.result import Fit


class DAS(Random):
    """Starts from a random rotation, and trains it."""

    name = "das"
    trains = True


@recorded
def train_das(
    model: IntervenableModel,
    alignment: Alignment,
    train: Iterable[Example],
    *,
    batch_size: int = 32,
    lr: float = 1e-2,
    seed: int = 0,
    natural: bool | float = False,
    cuda_graphs: bool = False,
    **options: Unpack[TrainOptions],
) -> Fit:
    """Learn the subspaces in which a model represents the variables of a causal model.

    Each example swaps the subspaces of some variables from its sources into its base. Training
    turns the subspaces so that the model then gives the example's label. The model runs frozen and
    in evaluation mode, and is as before afterwards.

    Args:
        model: The wrapped model.
        alignment: The sites, and the bases from which training starts. It is not changed.
        train: The examples to train on.
        batch_size: The number of examples in one step.
        lr: The optimizer's learning rate.
        seed: Fixes the order of the examples. The starting point is the alignment's own.
        natural: Whether to keep swapped activations among those that the model computes by itself.
            A number is the weight of the penalty on leaving them, and `True` means 0.005.
        cuda_graphs: Experimental: on a GPU, launch each training pass as one CUDA graph.
        **options: The training options, such as `epochs` and `validation`, and the run options.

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
    execution = replace(
        ExecutionConfig.of(train_das, options, batch_size, TRAIN_KEYWORDS),
        reads_bases=bool(natural),
        cuda_graphs=cuda_graphs,
    )
    require_alignment(alignment, model)
    config = TrainConfig.of(options, batch_size=batch_size, lr=lr, natural=natural)
    if not any(parameter.requires_grad for parameter in alignment.parameters()):
        raise InputError(
            "The alignment has nothing to train. Use iv.Rotation or iv.Mask, or just evaluate it."
        )
    if all(_spans_its_space(basis) for _, basis in alignment.items()):
        raise InputError(
            "The alignment's one subspace is the whole space, so no rotation changes its swap. "
            "Make it smaller, or just evaluate it."
        )
    for _, basis in alignment.items():
        trains = any(parameter.requires_grad for parameter in basis.parameters())
        if natural and trains and not isinstance(basis, Rotation):
            raise InputError(f"natural= trains only an iv.Rotation, and not {basis!r}.")
    return fit_intervention(
        network_of(model), alignment, train, options, seed=seed, config=config, execution=execution
    )


def _spans_its_space(basis: Basis) -> bool:
    turning = basis.inner if isinstance(basis, Nested) else basis
    return isinstance(turning, Rotation) and list(turning.sizes.values()) == [turning.width]
