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
from intervene.execution.batching.edit_rows import EditRows
from intervene.execution.batching.uploads import Indices, Uploads
from intervene.execution.passes.cache import ActivationCache
from intervene.execution.shortcuts.plan import Slice
from intervene.inputs import Layout
from intervene.interventions.bases import Rotation
from intervene.interventions.bases.basis import BoundBases, bind_all, split
from intervene.interventions.bases.coordinates import Projection, no_autocast
from intervene.interventions.builtin import Swap
from intervene.interventions.edit import Edit
from intervene.utils.activations import Activations, Bools, Ints, length_mask
from intervene.utils.indexing import hashable


def can_stack(cache: ActivationCache, own: EditRows) -> bool:
    """Whether the edit swaps a whole slice, or a subspace of a `Rotation`, from the examples."""
    edit, part = own.edit, cache.plan.slices.get(own.edit.site)
    is_plain = edit._strength is None and not edit._has_own_forward
    if part is None or own.location.variable is None or not is_plain:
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
    part: Slice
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
        parts = bind_all((edit.subspace for edit in self.edits), bound)
        each = [cast(Projection, part).columns.T for part in parts]
        return torch.stack(each) if each[1:] else each[0][None]

    def apply(self, directions: Tensor | None, x: Tensor) -> Tensor:
        """The activation `x` after the swaps."""
        if x.shape[1:] not in ((self.length, width := self.part.count * self.part.size), (width,)):
            raise SiteError(f"the activation is {list(x.shape)}, and not [batch, tokens, {width}].")
        flat, places = x.reshape(-1, self.part.size), self.places.on(x.device)
        base = flat.index_select(0, places.flatten()).view(*places.shape, -1)
        sources = [read().to(x.device) for read in self.sources]
        source = torch.cat(sources) if sources[1:] else sources[0]
        if directions is None:
            counts = np.full(len(base), base.shape[1])
            pair = Activations(base, counts, True), Activations(source, counts, True)
            new = self.edits[0]._features(*pair)
        else:
            directions = directions.to(x.device, torch.promote_types(x.dtype, directions.dtype))
            with no_autocast(x.device):
                base = base.to(directions.dtype)
                new = torch.baddbmm(base, (source - base) @ directions.mT, directions)
        new = new.to(x.dtype).flatten(0, 1)
        if self.targets is None:
            return flat.index_copy(0, places.flatten(), new).view(x.shape)
        padded = functional.pad(flat, (0, 0, 1, 0))  # the filler goes to a spare first row
        return padded.index_copy_(0, self.targets.on(x.device).flatten(), new)[1:].view(x.shape)


class _Tokens(NamedTuple):
    """The tokens that one edit swaps, with filler where rows have fewer than others."""

    edit: Edit
    places: Ints
    in_cache: Ints
    is_real: Bools


def stack_swaps(
    cache: ActivationCache,
    batch: ExampleBatch,
    layout: Layout,
    copies: Sequence[Sequence[EditRows]],
    uploads: Uploads,
) -> list[StackedSwap]:
    """The edits of each copy of `batch`, which all `can_stack`, in an order in which to apply."""
    length = cast(int, layout.length)
    selections: dict[Hashable, tuple[Ints, Ints]] = {}
    stacks: dict[tuple[int, Hashable], list[_Tokens]] = {}
    for number, edits in enumerate(copies):
        turns: dict[HookPoint, Ints] = {}  # how many edits each row has had at each point
        for edit, (site, variable), asked, rows in edits:
            point, part, store = (
                cache.workload.points[site],
                cache.plan.slices[site],
                cache.sources[site],
            )
            sources = batch.data.sources[str(variable)][batch.indices]
            sources = np.where(rows, sources, sources[rows.argmax()])
            with error_context(site):
                if (key := (hashable(site.token), rows.tobytes())) not in selections:
                    selections[key] = layout.select(site.token, length, rows)
                columns, counts = selections[key]
                Swap._require_equal_counts(counts, store.counts[sources])
            tokens = (number * len(batch) + asked.nonzero()[0])[:, None] * length + columns[asked]
            found = _Tokens(
                edit,
                tokens.ravel() * part.count + part.place,
                store.index_of(sources[asked], slots=columns.shape[1]).ravel(),
                length_mask(counts[asked], columns.shape[1]).ravel(),
            )
            earlier = turns.setdefault(point, np.zeros(len(batch), dtype=np.int64))
            earlier[asked] = turn = int(earlier[asked].max()) + 1
            stacks.setdefault((turn, (point, part.size, _kind(edit))), []).append(found)
    in_order = sorted(stacks, key=lambda key: key[0])
    return [_stacked(cache, stacks[key], length, uploads) for key in in_order]


def _kind(edit: Edit) -> Hashable:
    basis, name = split(edit.subspace)
    if not isinstance(basis, Rotation):
        return type(edit).__name__
    rank = sum(basis.sizes.values()) if name is None else basis.sizes[name]
    return rank, basis.weight.dtype, basis.weight.device


def _stacked(
    cache: ActivationCache, members: Sequence[_Tokens], length: int, uploads: Uploads
) -> StackedSwap:
    edits = [member.edit for member in members]
    places, in_cache = np.zeros((2, len(edits), max(len(x.places) for x in members)), np.int64)
    is_real = np.zeros(places.shape, dtype=bool)
    for at, member in enumerate(members):
        own = at, slice(len(member.places))
        places[own], in_cache[own], is_real[own] = member.places, member.in_cache, member.is_real
    sources = [
        cache.sources[site].reader(uploads.add(in_cache[list(run)]))
        for site, run in itertools.groupby(range(len(edits)), key=lambda at: edits[at].site)
    ]
    targets = None if is_real.all() else uploads.add((places + 1) * is_real)
    point, part = cache.workload.points[edits[0].site], cache.plan.slices[edits[0].site]
    return StackedSwap(point, part, edits, uploads.add(places), targets, sources, length)
