"""Telling padding from tokens in ids that come with no attention mask."""

from collections.abc import Sequence, Set

import numpy as np

from intervene.errors import InputError
from intervene.utils.activations import Bools, Ints
from intervene.utils.warn import warn


def inferred_masks(
    rows: Sequence[Ints], pad_ids: Set[int], real_ids: Set[int]
) -> list[Bools] | None:
    """A mask of each row's tokens if any row starts or ends in padding, and otherwise `None`.

    A pad id may be a real token too, if it is among `real_ids` or occurs between other tokens.
    Rows that look padded with such an id are refused.
    """
    ends = {int(token) for row in rows if len(row) for token in (row[0], row[-1])}
    end_pads = ends & pad_ids
    if not end_pads:
        return None
    are_pads = [np.isin(row, list(end_pads)) for row in rows]
    # A row of nothing but that token is not taken for an empty one.
    before = np.array([is_pad.argmin() if len(is_pad) else 0 for is_pad in are_pads])
    after = np.array([is_pad[::-1].argmin() if len(is_pad) else 0 for is_pad in are_pads])
    is_inside = sum(is_pad.sum() for is_pad in are_pads) > before.sum() + after.sum()
    if not is_inside and not end_pads & real_ids:
        warn(
            f"input_ids start or end in the pad token {min(end_pads)} and have no attention_mask, "
            "so it was masked there. Pass a mask to say which tokens are real."
        )
        return [~is_pad for is_pad in are_pads]
    # One such token is usually a text's own start or end, unless it evens out the rows' lengths.
    has_one_length = len({len(row) for row in rows}) == 1
    counts_differ = np.ptp(before) > 0 or np.ptp(after) > 0
    evens_out = has_one_length and counts_differ and not is_inside
    if evens_out or max(before.max(), after.max()) > 1:
        raise InputError(
            f"input_ids start or end in token {min(end_pads)}, which may be padding or a real "
            "token, and they have no attention_mask. Pass one with them: all ones, if nothing is "
            "padding."
        )
    return None
