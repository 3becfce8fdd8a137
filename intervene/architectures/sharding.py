"""Models whose weights are divided among processes, by tensor parallelism or FSDP2.

Every process runs every pass, so all of them must make the same choices. Under tensor parallelism,
an activation between two divided layers is divided too, and a site there means the whole of it.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, distributed, nn

from intervene.errors import InputError, SiteError

# From an activation to the places of some of its tokens, counted over all rows.
Tokens = Callable[[Tensor], Tensor]
_DRAWS_ALIKE: ContextVar[bool] = ContextVar("intervene_draws_alike", default=False)


def is_distributed() -> bool:
    """Whether this process is one of a group. If not, no model is sharded."""
    return distributed.is_available() and distributed.is_initialized()


def is_shard(tensor: object) -> bool:
    """Whether it is a DTensor. That class is slow to import, and most processes never need it."""
    return type(tensor).__name__ == "DTensor"


def whole_tensor(tensor: Any) -> Tensor:
    """`tensor`, gathered if it is sharded. All of its processes must then ask."""
    whole: Tensor = tensor.full_tensor() if is_shard(tensor) else tensor
    return whole


def combined_sums(weight: Any, sums: Tensor, kept_axes: range) -> Tensor:
    """The sums of a whole weight over all axes but `kept_axes`, from those of this process's part.

    All of its processes must ask. The weight itself is never gathered.
    """
    if not is_shard(weight):
        return sums
    from torch.distributed.tensor import DTensor, Partial

    placements = []
    for placement in weight.placements:
        if hasattr(placement, "dim"):
            axis = placement.dim % weight.ndim
            is_kept = axis in kept_axes
            placement = _along(placement, axis - kept_axes.start) if is_kept else Partial()
        placements.append(placement)
    like = torch.empty([weight.shape[axis] for axis in kept_axes], device="meta")
    own = sums.long().view([weight.to_local().shape[axis] for axis in kept_axes])
    form: dict[str, Any] = {"shape": like.shape, "stride": like.stride(), "run_check": False}
    whole = DTensor.from_local(own, weight.device_mesh, placements, **form).full_tensor()
    return whole.flatten().to(sums.dtype)


def own_part(tensor: Any) -> Tensor:
    """What this process holds of `tensor`."""
    part: Tensor = tensor.to_local() if is_shard(tensor) else tensor
    return part


def whole_bytes(module: nn.Module) -> int:
    """The size of a module's weights, wherever they are."""
    return sum(weight.numel() * weight.element_size() for weight in module.parameters())


def shard_group(net: nn.Module) -> Any:
    """The group of processes that hold the parts of `net`, or `None` if this one holds it all."""
    if not is_distributed():
        return None
    weights: list[Any] = [weight for weight in net.parameters() if is_shard(weight)]
    meshes = {weight.device_mesh for weight in weights}
    ranks = {rank for mesh in meshes for rank in mesh.mesh.flatten().tolist()}
    if len(ranks) < 2:
        return None
    lines = [mesh for mesh in meshes if mesh.ndim == 1 and mesh.size() == len(ranks)]
    return lines[0].get_group() if lines else distributed.group.WORLD


def is_tensor_parallel(net: nn.Module) -> bool:
    """Whether the processes divide the work of each layer, and not only its storage."""
    return is_distributed() and any(map(_divides_input, net.modules()))


def is_fsdp(net: nn.Module) -> bool:
    """Whether FSDP2 gathers some of its weights for each pass."""
    return is_distributed() and any(hasattr(module, "_get_fsdp_state") for module in net.modules())


def class_of(module: nn.Module) -> type:
    """That of `module`, or the one that it had before FSDP2 put it in a subclass."""
    kind = type(module)
    return kind.__bases__[-1] if hasattr(kind, "_get_fsdp_state") else kind


def from_shards(net: nn.Module, value: Any) -> list[Any]:
    """The `value` of each process that holds a part of `net`, or of this one if it holds all."""
    group = shard_group(net)
    return [value] if group is None else from_each(group, value)


def from_each(group: Any, value: Any) -> list[Any]:
    """The `value` of every process of `group`."""
    values = [value] * distributed.get_world_size(group)
    distributed.all_gather_object(values, value, group=group)
    return values


def require_no_pipeline(net: nn.Module) -> None:
    """Raise if this process has only some of the layers, with stand-ins for the others."""
    if any(type(module).__name__ == "PipelineIdentityLayer" for module in net.modules()):
        raise InputError(
            "This model is one stage of a pipeline, so this process has only some of its layers. "
            "Load it with tp_plan='auto', shard it with FSDP2, or spread it over one process's "
            "devices with device_map='auto'."
        )


@contextlib.contextmanager
def drawing_alike(net: nn.Module, *, only_if_split: bool = False) -> Iterator[None]:
    """Within the block, the processes of a sharded model draw the first one's random numbers.

    Args:
        only_if_split: Whether to leave FSDP2 alone, as in a user's own training, where each
            process has its own batch and dropout.
    """
    group = None if _DRAWS_ALIKE.get() else shard_group(net)
    if group is None or (only_if_split and not is_tensor_parallel(net)):
        yield
        return
    cards = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    mine = torch.get_rng_state(), [torch.cuda.get_rng_state(card) for card in cards]
    on_host, on_cards = from_each(group, mine)[0]
    token = _DRAWS_ALIKE.set(True)
    try:
        # The first process's draws count as its own, so that its next call draws others.
        with torch.random.fork_rng(cards, enabled=distributed.get_rank(group) > 0):
            torch.set_rng_state(on_host)
            for card, state in zip(cards, on_cards, strict=False):
                torch.cuda.set_rng_state(state, card)
            yield
    finally:
        _DRAWS_ALIKE.reset(token)


def on_whole(
    module: nn.Module,
    side: str,
    change: Callable[[Tensor], Tensor],
    tokens: Tokens | None,
    *,
    gathers: bool,
) -> Any:
    """`change`, for an activation at `side` of `module` of which a process may hold only a part.

    Args:
        tokens: Gives those that `change` reads or writes. No others are then gathered.
        gathers: Whether `change` needs more than this process's columns.
    """
    weight: Any = getattr(module, "weight", None)
    is_divided = is_shard(weight) and weight.ndim == 2 and not isinstance(module, nn.Embedding)
    axis = 1 if side == "input" else 0
    # A lone key head is whole in every process, but each has only a part of its gradient.
    is_held_twice = side == "output" and hasattr(module, "_unit_mesh")

    def changed(part: Tensor) -> Tensor:
        if is_shard(part):
            return _on_full(change, part)
        if gathers and is_divided and (is_held_twice or part.shape[-1] != weight.shape[axis]):
            return _on_gathered(weight, axis, change, tokens, part)
        return change(part)

    return changed


def require_gatherable(parent: nn.Module, module: nn.Module, side: str) -> None:
    """Raise if a process holds only a part of this activation, and no weight says which part."""
    if side in ("weights", "mask"):
        is_inside = any(map(_divides_input, module.children()))
    else:
        has_own_shard = is_shard(getattr(module, "weight", None))
        is_inside = not has_own_shard and any(map(_divides_input, parent.children()))
    if is_inside:
        raise SiteError(
            "under tensor parallelism, each process computes only a part of this activation. "
            "Choose a site at a linear layer, such as query_output, head_output or mlp_activation."
        )


def reshard(net: nn.Module) -> None:
    """Undo any gathering by FSDP2, which leaves its outermost module's weights whole."""
    if is_distributed():
        for module in net.modules():
            if hasattr(module, "_get_fsdp_state"):
                module.reshard()  # type: ignore[operator]


def _divides_input(module: nn.Module) -> bool:
    """Whether `module` takes a part of its input in each process. FSDP2 divides no layer so."""
    weight: Any = getattr(module, "weight", None)
    if not (is_shard(weight) and isinstance(module, nn.Linear)):
        return False
    return any(getattr(placement, "dim", None) in (1, -1) for placement in weight.placements)


def _on_full(change: Callable[[Tensor], Tensor], part: Any) -> Tensor:
    """Change an activation that knows its own placement. A pending sum stays summed."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh = part.device_mesh
    changed = DTensor.from_local(change(part.full_tensor()), mesh, [Replicate()] * mesh.ndim)
    placements = [Replicate() if x.is_partial() else x for x in part.placements]
    return changed.redistribute(placements=placements)


def _on_gathered(
    weight: Any, axis: int, change: Callable[[Tensor], Tensor], tokens: Tokens | None, part: Tensor
) -> Tensor:
    """Sum the parts into the whole, change that, and give back this process's columns of it.

    A sum serves parts that are uneven, interleaved or held twice, as a concatenation would not.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, distribute_tensor

    mesh, width = weight.device_mesh, weight.shape[axis]
    placements, copies = [], 1
    for dimension, placement in enumerate(weight.placements):
        is_cut = getattr(placement, "dim", None) in (axis, axis - 2)
        placements.append(_along(placement, 0) if is_cut else Replicate())
        copies *= 1 if is_cut else mesh.size(dimension)
    every = torch.arange(width, device=part.device)
    columns = distribute_tensor(every, mesh, placements, src_data_rank=None).to_local()
    summed, shared = [Partial()] * mesh.ndim, [Replicate()] * mesh.ndim

    spread = part.new_zeros(*part.shape[:-1], width).index_copy(-1, columns, part / copies)
    by_token = spread.view(-1, width)
    used = torch.arange(len(by_token), device=part.device)
    if tokens and part.ndim == 3:
        used = tokens(spread).unique()
    gathered = DTensor.from_local(by_token[used], mesh, summed, run_check=False).full_tensor()
    whole = by_token.index_copy(0, used, gathered).view_as(spread)
    changed = change(whole)
    if changed is whole:
        return part
    # Each process finds the gradient of its own columns, and the edit needs that of all.
    changed = DTensor.from_local(changed.reshape(-1, width)[used], mesh, shared, run_check=False)
    own = changed.to_local(grad_placements=summed).index_select(-1, columns)
    return part.reshape(len(by_token), -1).index_copy(0, used, own).view_as(part)


def _along(placement: Any, axis: int) -> Any:
    """The same kind of division, along another axis."""
    if hasattr(placement, "split_factor"):
        return type(placement)(axis, split_factor=placement.split_factor)
    return type(placement)(axis)
