"""Patching the parts of a subspace that the next linear layer can and cannot see.

A direction can read a feature in the layer's null space, and write it to a direction that the layer
sees but that never varies. The swap then works by a path that the model does not use (Makelov et
al., 2023).
"""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from intervene.analysis.audit.audit_set import (
    NOT_LINEAR,
    AuditSet,
    Unavailable,
    once_per_audit,
    subspaces_of,
)
from intervene.analysis.audit.scores import Scores
from intervene.architectures.sharding import whole_tensor
from intervene.hooks.core import Hook, forward
from intervene.interventions.bases import Coordinates
from intervene.interventions.bases.coordinates import Projection, SoftMasked
from intervene.interventions.bases.directions import leading
from intervene.interventions.builtin import Apply
from intervene.interventions.intervention import OnPrompts, swaps
from intervene.sites import Location, Site
from intervene.utils.activations import Ints, at_least_float32
from intervene.utils.indexing import resolve
from intervene.utils.tolerance import mismatch

_NEGLIGIBLE = 1e-5  # a singular value counts as zero below this share of the largest


def row_space(audited: AuditSet) -> Scores:
    """Swaps of the part of each subspace that the next layer reads."""
    return _split_subspaces(audited).row_scores


def null_space(audited: AuditSet) -> Scores:
    """Swaps of the part of each subspace that the next layer cannot read."""
    return _split_subspaces(audited).null_scores


def row_space_parts(audited: AuditSet) -> dict[Location, Coordinates]:
    """The part that the next layer reads, for each subspace that can be split."""
    try:
        return _split_subspaces(audited).row_parts
    except Unavailable:
        return {}


@dataclass(frozen=True)
class _SplitSubspaces:
    row_parts: dict[Location, Coordinates]
    row_scores: Scores
    null_scores: Scores


@once_per_audit
def _split_subspaces(audited: AuditSet) -> _SplitSubspaces:
    """Split each subspace, and score both parts in the same passes.

    At a site that has no known null space, the whole subspace counts as read.
    """
    read_at: dict[Site, Tensor] = {}
    reasons = []
    for site in audited.alignment:
        try:
            read_at[site] = _directions_read(audited, site)
        except Unavailable as reason:
            reasons.append(str(reason))
    if not read_at:
        raise Unavailable(reasons[0])

    subspaces = subspaces_of(audited.alignment)
    row_parts: dict[Location, Coordinates] = {}
    null_parts: dict[Location, Coordinates] = {}
    squared_length_read = 0.0
    dimensions = 0
    for location in subspaces:
        columns = audited.alignment[location.site]._columns(location.variable)
        read = read_at.get(location.site)
        if columns is None or read is None:
            continue
        columns = columns.to(read)
        visible = read @ (read.T @ columns)
        row_parts[location] = _by_length(visible)
        null_parts[location] = Projection(leading(columns - visible, 1e-3))
        squared_length_read += float(visible.square().sum())
        dimensions += columns.shape[1]
    row_values, null_values = audited.scores([swaps(subspaces | row_parts), swaps(null_parts)])
    share = squared_length_read / max(dimensions, 1)
    return _SplitSubspaces(
        row_parts=row_parts,
        row_scores=Scores(row_values, details={"share": share}),
        null_scores=Scores(null_values, details={"share": 1 - share}),
    )


def _by_length(part: Tensor) -> Coordinates:
    """The directions of `part`, each swapped by its squared length over that of the longest.

    A spare dimension may barely touch the row space. Swapping that direction in full would move
    things that the subspace itself leaves alone.
    """
    directions = leading(part, 1e-3)
    squares = (directions.T @ part).square().sum(1)
    if len(squares) < 2:
        return Projection(directions)
    return SoftMasked(Projection(directions), squares / squares[0])


def _directions_read(audited: AuditSet, site: Site) -> Tensor:
    """Orthonormal columns for all that the model reads at `site`."""
    if audited.alignment[site]._is_nonlinear:
        raise Unavailable(NOT_LINEAR)
    point = audited.network.architecture.locate(site)
    swaps_here = np.any([audited.swaps[variable] for variable in audited.alignment[site]], axis=0)
    examples = audited.test[swaps_here][:2]
    if site.across == "concat":
        raise Unavailable("they are not defined across concatenated tokens")
    weights = _weights_that_read(audited, site, examples) if len(examples) else []
    if not weights:
        raise Unavailable("the operation after the site is not a linear layer")
    device = weights[0].device
    matrix = torch.cat([at_least_float32(weight.detach()).to(device) for weight in weights])
    matrix = matrix[:, list(point.view.columns or range(matrix.shape[1]))]
    matrix = matrix[:, list(resolve(site.dims, matrix.shape[1]))]
    directions, lengths, _ = torch.linalg.svd(matrix.T, full_matrices=False)
    read: Tensor = directions[:, lengths > _NEGLIGIBLE * lengths[0]]
    if read.shape[1] == len(read):
        raise Unavailable("the linear layer after the site has no null space")
    if _notices_null_space(audited, site, examples, read):
        raise Unavailable("more than linear layers read the site")
    return read


def _notices_null_space(audited: AuditSet, site: Site, examples: Ints, read: Tensor) -> bool:
    """Whether a long push outside `read` changes the logits. Linear layers alone would miss it."""
    push = torch.randn(len(read), generator=torch.Generator().manual_seed(0)).to(read)
    push = nn.functional.normalize(push - read @ (read.T @ push), dim=0)

    def pushed(activation: Tensor) -> Tensor:
        length = activation.norm(dim=-1, keepdim=True)
        return torch.addcmul(activation, push.to(activation), length)

    edited = audited.executor.logits(examples, OnPrompts([Apply(site, pushed)]))
    unedited = audited.executor.logits(examples)
    return bool(mismatch(edited, unedited, audited.network.net))


def _weights_that_read(audited: AuditSet, site: Site, examples: Ints) -> list[Tensor]:
    """The `[outputs, inputs]` weights of the linear layers that are given the site's tensor."""
    marked: Tensor | None = None
    weights: list[Tensor] = []

    def mark(activation: Tensor) -> Tensor:
        """Replace the site's tensor by a copy, which can be known again by its address."""
        nonlocal marked
        if marked is None:
            marked = activation.clone()
        return marked

    def note_weight(module: Any, args: tuple[Any, ...]) -> None:
        if marked is None or not args or args[0].data_ptr() != marked.data_ptr():
            return
        if marked._version:  # something has changed the tensor in place since the site
            return
        weight = module.weight if isinstance(module, nn.Linear) else module.weight.T
        if weight.is_floating_point() and weight.shape[1] == marked.shape[-1]:
            weights.append(whole_tensor(weight.detach()))

    network = audited.network
    inputs = audited.data.table.batch(audited.data.bases[examples])
    with contextlib.ExitStack() as stack:
        for module in network.net.modules():
            if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":
                stack.enter_context(module.register_forward_pre_hook(note_weight))
        forward(network.net, inputs, [Hook(network.architecture.locate(site), mark)])
    return [] if any(weight.is_meta for weight in weights) else weights
