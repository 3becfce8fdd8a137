"""The processes that hold the parts of one model must make the same edits."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from intervene.architectures.sharding import from_shards, shard_group
from intervene.errors import InputError
from intervene.interventions.bases.basis import split
from intervene.interventions.edit import Edit

_SAMPLED = 32  # values of each tensor


def require_alike(net: nn.Module, edits: Iterable[Edit]) -> None:
    """Raise in every process of a sharded model if their edits hold other values."""
    if shard_group(net) is None:
        return
    edits = list(edits)
    first, *others = from_shards(net, [_sample(edit) for edit in edits])
    for samples in others:
        if len(samples) != len(first):
            raise InputError("The processes that share this model were given other edits.")
        for edit, expected, sample in zip(edits, first, samples, strict=True):
            if sample.shape != expected.shape or not sample.allclose(expected, 1e-3, 1e-4, True):
                raise InputError(
                    f"The edit at {edit.site} has other values in each process that holds a shard "
                    "of this model. Give its random parts a seed, as in iv.Rotation(..., seed=0), "
                    "or load it from a save."
                )


def _sample(edit: Edit) -> Tensor:
    flat = [tensor.detach().flatten() for tensor in _tensors(edit)]
    some = [values[:: max(1, len(values) // _SAMPLED)].float().cpu() for values in flat]
    return torch.cat([torch.zeros(0), *some])


def _tensors(edit: Edit) -> Iterator[Tensor]:
    parts = [value for name, value in vars(edit).items() if name != "subspace"]
    for part in (*parts, split(edit.subspace)[0]):
        if isinstance(part, Tensor):
            yield part
        elif isinstance(part, nn.Module):
            yield from part.parameters()
            yield from part.buffers()
