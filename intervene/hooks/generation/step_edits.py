"""Applying an edit at one step of generation: to the whole prompt, or to one new token."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from intervene.architectures import TensorSpec
from intervene.errors import SiteError
from intervene.hooks.generation.positions import STEP_SPAN, SelectedPositions, StepSelection
from intervene.hooks.run import apply
from intervene.interventions.bases import Coordinates
from intervene.interventions.builtin import Apply, Mean, Swap
from intervene.interventions.edit import Edit
from intervene.utils.activations import Activations, take_tokens


def apply_at_step(
    edit: Edit,
    subspace: Coordinates | None,
    source: Activations | None,
    view: TensorSpec,
    selection: SelectedPositions,
    step: int,
    activation: Tensor,
) -> Tensor:
    """`activation` after `edit`. It is the whole prompt at step 0, and later that step's token."""
    selected = selection.at_step(step)
    if not selected.rows.any():
        return activation
    if selection.extends_past_prompt:
        edit = edit._for_part(selected.slots)
        if isinstance(edit, Swap) and source is not None and edit.site.across == "each":
            source = _source_for_step(source, selected)
    edit = edit._with(site=replace(edit.site, token=STEP_SPAN))
    act = partial(apply, edit, subspace, source, view, selected.layout, selected.rows)
    return for_each_beam(activation, selected.layout.size, act)


def for_each_beam(activation: Tensor, size: int, act: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `act`, which expects `size` rows, to each beam of `activation` in turn.

    `generate` repeats each row in place, for beams and for extra returned sequences.
    """
    if len(activation) == size or len(activation) % size:
        return act(activation)
    copies = activation.unflatten(0, (size, -1)).unbind(1)
    return torch.stack([act(copy) for copy in copies], dim=1).flatten(0, 1)


def _source_for_step(source: Activations, selected: StepSelection) -> Activations:
    """The source tokens that pair with a step's tokens. A source of one token pairs with all."""
    counts = np.broadcast_to(source.counts, selected.counts.shape)
    slots = np.where(counts[:, None] > 1, selected.slots, 0)
    too_short = selected.rows & (slots.max(1) >= counts)
    if too_short.any():
        row = too_short.argmax()
        raise SiteError(
            f"the source of row {row} has only {counts[row]} tokens. "
            "To use one token at every step, name it with source_site=, or use across='mean'."
        )
    return replace(source, values=take_tokens(source.values, slots), counts=selected.counts)


def _needs_all_tokens(edit: Edit) -> bool:
    return edit.site.across == "concat" or (isinstance(edit, Mean) and edit.reference is None)


def require_stepwise(edit: Edit, source: Activations | None, selection: SelectedPositions) -> None:
    """Raise unless `edit` can be applied to the new tokens that it selects, one at a time."""
    if not selection.extends_past_prompt:
        return
    if _needs_all_tokens(edit):
        raise SiteError(
            "this edit needs all of its tokens at once, so in generate they must lie in the prompt."
        )
    if isinstance(edit, Swap) and source is not None and edit.site.across == "each":
        for row, picked in enumerate(selection.positions):
            count = source.counts[row % len(source.counts)]
            if picked and selection.is_finite(row) and count not in (1, len(picked)):
                raise SiteError(
                    f"row {row} selects {len(picked)} tokens in the base and {count} in the source."
                )


def require_one_chunk(edit: Edit, selection: SelectedPositions, chunk: range, width: int) -> None:
    """Raise if `edit` may need prompt tokens outside `chunk`, the columns of this pass."""
    if _needs_all_tokens(edit) or isinstance(edit, Apply):
        wanted = selection.columns_of_any_row(width)
        if wanted & set(chunk) and wanted - set(chunk):
            raise SiteError(
                "this edit may need all of its prompt tokens at once, but they run in separate "
                "passes. Leave prefill_chunk_size out, or select fewer tokens."
            )
