"""The swaps of many cells at one activation, as one batched operation.

The host works out every index before the pass. The hook then only gathers, multiplies and writes.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from intervene.architectures import HookPoint
from intervene.data.example_batch import ExampleBatch
from intervene.errors import SiteError, error_context
from intervene.execution.batching.edit_rows import EditRows, filled_sources
from intervene.execution.batching.uploads import Indices, Uploads
from intervene.execution.passes.cache import ActivationCache
from intervene.execution.shortcuts.plan import ActivationSlice
from intervene.inputs import Layout
from intervene.interventions.bases import Rotation
from intervene.interventions.bases.basis import BoundBases, bind_all, split
from intervene.interventions.bases.coordinates import Projection, no_autocast
from intervene.interventions.builtin import Swap
from intervene.interventions.edit import Edit
from intervene.utils.activations import Activations, Bools, Ints, length_mask
from intervene.utils.indexing import hashable


def can_stack(cache: ActivationCache, edit_rows: EditRows) -> bool:
    """Whether the edit swaps a whole slice, or a subspace of a `Rotation`, from the examples."""
    edit = edit_rows.edit
    part = cache.plan.slices.get(edit.site)
    is_plain = edit._strength is None and not edit._has_own_forward
    location = edit_rows.location
    if part is None or location.variable is None or location.source_site != edit.site:
        return False
    if not is_plain:
        return False
    basis, _ = split(edit.subspace)
    is_rotated = type(edit) is Swap and type(basis) is Rotation and basis.width == part.size
    return is_rotated or edit.subspace is None


@dataclass(frozen=True)
class StackedSwap:
    """Swaps of one form at one point, in different rows.

    Attributes:
        places: `[edits, most tokens]`: the slice of the flattened activation that each token is.
        targets: Where to write each, if some of `places` are filler: 0 for those, or else its
            place + 1.
        sources: Each reads the source activations of the next few edits, laid out as `places`.
        length: The tokens in each row of the pass.
    """

    point: HookPoint
    part: ActivationSlice
    edits: Sequence[Edit]
    places: Indices
    targets: Indices | None
    sources: Sequence[Callable[[], Tensor]]
    length: int | None

    @property
    def form(self) -> Hashable:
        """Equal for swaps that run the same operations, given indices of the same shapes."""
        return _kind(self.edits[0]), tuple(edit.site for edit in self.edits), self.targets is None

    def directions(self, bound: BoundBases) -> Tensor | None:
        """The subspaces' orthonormal directions `[edits, rank, size]`, unless all is swapped."""
        if self.edits[0].subspace is None:
            return None
        subspaces = bind_all((edit.subspace for edit in self.edits), bound)
        by_edit = [cast(Projection, subspace).columns.T for subspace in subspaces]
        # A single tensor is not stacked or concatenated, because that would launch a kernel.
        return torch.stack(by_edit) if len(by_edit) > 1 else by_edit[0][None]

    def tokens(self, activation: Tensor) -> Tensor:
        """The places of the tokens that are swapped, counted over all rows."""
        return self.places.on(activation.device).flatten() // self.part.count

    def apply(self, directions: Tensor | None, activation: Tensor) -> Tensor:
        """`activation` after the swaps."""
        shape, device = activation.shape, activation.device
        width = self.part.count * self.part.size
        if shape[1:] not in ((self.length, width), (width,)):
            raise SiteError(f"the activation is {list(shape)}, and not [batch, tokens, {width}].")
        flat = activation.reshape(-1, self.part.size)
        places = self.places.on(device)
        base = flat.index_select(0, places.flatten()).view(*places.shape, -1)
        sources = [read().to(device) for read in self.sources]
        source = torch.cat(sources) if len(sources) > 1 else sources[0]
        if directions is None:
            counts = np.full(len(base), base.shape[1])
            swapped = self.edits[0]._features(
                Activations(base, counts, has_tokens=True),
                Activations(source, counts, has_tokens=True),
            )
        else:
            dtype = torch.promote_types(activation.dtype, directions.dtype)
            directions = directions.to(device, dtype)
            with no_autocast(device):
                base = base.to(dtype)
                swapped = torch.baddbmm(base, (source - base) @ directions.mT, directions)
        swapped = swapped.to(activation.dtype).flatten(0, 1)
        if self.targets is None:
            return flat.index_copy(0, places.flatten(), swapped).view(shape)
        # The filler is written to a spare first row, which is then dropped.
        padded = functional.pad(flat, (0, 0, 1, 0))
        padded.index_copy_(0, self.targets.on(device).flatten(), swapped)
        return padded[1:].view(shape)


class _SwappedTokens(NamedTuple):
    """The tokens that one edit swaps, with filler where rows have fewer than others.

    Attributes:
        places: The slice of the flattened activation that each token is.
        in_cache: Where the cache has the source of each.
        is_real: Whether each is a token, and not filler.
    """

    edit: Edit
    places: Ints
    in_cache: Ints
    is_real: Bools


def stack_swaps(
    cache: ActivationCache,
    batch: ExampleBatch,
    layout: Layout,
    edits_by_copy: Sequence[Sequence[EditRows]],
    uploads: Uploads,
) -> list[StackedSwap]:
    """The edits of each copy of `batch`, which all `can_stack`, in an order in which to apply."""
    length = cast(int, layout.length)
    selections: dict[Hashable, tuple[Ints, Ints]] = {}
    # Edits share a stack if they have the same turn and the same form.
    stacks: dict[tuple[int, Hashable], list[_SwappedTokens]] = {}
    for copy, edits in enumerate(edits_by_copy):
        # This has the turn of the latest edit of each row, at each point.
        latest_turns: dict[HookPoint, Ints] = {}
        for edit, location, asked, rows in edits:
            site, variable = location.site, location.variable
            point = cache.workload.points[site]
            part = cache.plan.slices[site]
            store = cache.sources[site]
            sources = filled_sources(batch.data.sources[str(variable)][batch.indices], rows)
            selection_key = hashable(site.token), rows.tobytes()
            with error_context(site):
                if selection_key not in selections:
                    selections[selection_key] = layout.select(site.token, length, rows)
                columns, counts = selections[selection_key]
                Swap._require_equal_counts(counts, store.counts[sources])
            rows_in_pass = copy * len(batch) + asked.nonzero()[0]
            tokens_in_pass = rows_in_pass[:, None] * length + columns[asked]
            swapped = _SwappedTokens(
                edit,
                places=tokens_in_pass.ravel() * part.count + part.place,
                in_cache=store.index_of(sources[asked], slots=columns.shape[1]).ravel(),
                is_real=length_mask(counts[asked], columns.shape[1]).ravel(),
            )
            turns = latest_turns.setdefault(point, np.zeros(len(batch), dtype=np.int64))
            turn = int(turns[asked].max()) + 1
            turns[asked] = turn
            form = point, part.size, _kind(edit)
            stacks.setdefault((turn, form), []).append(swapped)
    by_turn = sorted(stacks, key=lambda key: key[0])
    return [_stacked(cache, stacks[key], length, uploads) for key in by_turn]


def _kind(edit: Edit) -> Hashable:
    """Equal for edits whose arithmetic can run as one batched operation."""
    basis, name = split(edit.subspace)
    if not isinstance(basis, Rotation):
        return type(edit).__name__
    rank = sum(basis.sizes.values()) if name is None else basis.sizes[name]
    return rank, basis.weight.dtype, basis.weight.device


def _stacked(
    cache: ActivationCache, members: Sequence[_SwappedTokens], length: int, uploads: Uploads
) -> StackedSwap:
    """`members` as one swap, with each padded to the most tokens that any has."""
    edits = [member.edit for member in members]
    shape = len(members), max(len(member.places) for member in members)
    places = np.zeros(shape, dtype=np.int64)
    in_cache = np.zeros(shape, dtype=np.int64)
    is_real = np.zeros(shape, dtype=bool)
    for row, member in enumerate(members):
        count = len(member.places)
        places[row, :count] = member.places
        in_cache[row, :count] = member.in_cache
        is_real[row, :count] = member.is_real
    # Neighbouring edits at the same site read the cache together.
    sources = []
    for site, rows in itertools.groupby(range(len(edits)), key=lambda row: edits[row].site):
        sources.append(cache.sources[site].reader(uploads.add(in_cache[list(rows)])))
    targets = None if is_real.all() else uploads.add(np.where(is_real, places + 1, 0))
    point = cache.workload.points[edits[0].site]
    part = cache.plan.slices[edits[0].site]
    return StackedSwap(point, part, edits, uploads.add(places), targets, sources, length)
