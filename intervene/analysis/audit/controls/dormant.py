"""Patching the parts of a subspace that the next linear layer can and cannot see.

A direction can read a feature in the layer's null space, and write it to a direction that the layer
sees but that never varies. The swap then works by a path that the model does not use (Makelov et
al., 2023).
"""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from intervene.analysis.audit.audit_set import (
    NOT_LINEAR,
    AuditSet,
    Scores,
    Unavailable,
    subspaces_of,
)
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

_NOTHING = 1e-5  # of the largest singular value


def parts(audited: AuditSet) -> tuple[Scores, Scores, dict[Location, Coordinates]]:
    """The scores with the row-space parts and with the null-space parts, and each row-space part.

    At a site that has no known null space, the whole subspace counts as read.
    """
    seen, reasons = {}, []
    for site in audited.alignment:
        try:
            seen[site] = _row_space(audited, site)
        except Unavailable as reason:
            reasons.append(reason)
    if not seen:
        raise reasons[0]
    row_spaces: dict[Location, Coordinates] = {}
    null_spaces: dict[Location, Coordinates] = {}
    inside, total, whole = 0.0, 0, subspaces_of(audited.alignment)
    for location in whole:
        columns = audited.alignment[location.site]._columns(location.variable)
        if columns is not None and (rows := seen.get(location.site)) is not None:
            columns = columns.to(rows)
            visible = rows @ (rows.T @ columns)
            row_spaces[location] = _by_length(visible)
            null_spaces[location] = Projection(leading(columns - visible, 1e-3))
            inside, total = inside + float(visible.square().sum()), total + columns.shape[1]
    row, null = audited.scores([swaps(whole | row_spaces), swaps(null_spaces)])
    share = inside / max(total, 1)
    return (
        Scores(row, details={"share": share}),
        Scores(null, details={"share": 1 - share}),
        row_spaces,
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


def _row_space(audited: AuditSet, site: Site) -> Tensor:
    """Orthonormal columns for all that the model reads at `site`."""
    if audited.alignment[site]._is_nonlinear:
        raise Unavailable(NOT_LINEAR)
    point = audited.network.architecture.locate(site)
    swapped = np.any([audited.swaps[name] for name in audited.alignment[site]], axis=0)
    examples = audited.test[swapped][:2]
    if site.across == "concat":
        raise Unavailable("they are not defined across concatenated tokens")
    if not len(examples) or not (weights := _readers(audited, site, examples)):
        raise Unavailable("the operation after the site is not a linear layer")
    matrix = torch.cat(
        [at_least_float32(weight.detach()).to(weights[0].device) for weight in weights]
    )
    matrix = matrix[:, list(point.view.columns or range(matrix.shape[1]))]
    matrix = matrix[:, list(resolve(site.dims, matrix.shape[1]))]
    directions, lengths, _ = torch.linalg.svd(matrix.T, full_matrices=False)
    rows: Tensor = directions[:, lengths > _NOTHING * lengths[0]]
    if rows.shape[1] == len(rows):
        raise Unavailable("the linear layer after the site has no null space")

    # A linear layer alone would be blind to a long push along the null space.
    push = torch.randn(len(rows), generator=torch.Generator().manual_seed(0)).to(rows)
    push = nn.functional.normalize(push - rows @ (rows.T @ push), dim=0)
    edit = Apply(site, lambda x: torch.addcmul(x, push.to(x), x.norm(dim=-1, keepdim=True)))
    pushed = audited.executor.logits(examples, OnPrompts([edit]))
    unedited = audited.executor.logits(examples)
    if mismatch(pushed, unedited, audited.network.net):
        raise Unavailable("more than linear layers read the site")
    return rows


def _readers(audited: AuditSet, site: Site, examples: Ints) -> list[Tensor]:
    """The `[outputs, inputs]` weights of the linear layers that are given the site's tensor."""
    marked: list[Tensor] = []
    found: list[Tensor] = []

    def mark(x: Tensor) -> Tensor:
        marked.append(x.clone())
        return marked[0]

    def note(module: Any, args: tuple[Any, ...]) -> None:
        if (
            marked
            and args
            and args[0].data_ptr() == marked[0].data_ptr()
            and not marked[0]._version
        ):
            weight = module.weight if isinstance(module, nn.Linear) else module.weight.T
            if weight.is_floating_point() and weight.shape[1] == marked[0].shape[-1]:
                found.append(weight)

    network, inputs = audited.network, audited.data.table.batch(audited.data.bases[examples])
    with contextlib.ExitStack() as stack:
        for module in network.net.modules():
            if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":
                stack.enter_context(module.register_forward_pre_hook(note))
        forward(network.net, inputs, [Hook(network.architecture.locate(site), mark)])
    return [] if any(weight.is_meta for weight in found) else found
