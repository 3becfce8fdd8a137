"""Where each row's real tokens lie in a padded batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from intervene.errors import SiteError, suggest
from intervene.indexing import Selector, resolve
from intervene.readings import Bools, Ints

Spans = Mapping[str, Selector]


def positions(token: Selector | str | None, length: int, spans: Spans, who: str) -> Sequence[int]:
    """The positions that `token` selects in one row of `length` tokens, called `who` in errors."""
    what = "token"
    if isinstance(token, str):
        if token not in spans:
            hint = suggest(token, spans) if spans else "Name it with iv.Batch(inputs, spans=...)."
            raise SiteError(f"{who} has no span {token!r}. {hint}")
        what, token = f"span {token!r}:", spans[token]
    try:
        return resolve(token, length)
    except IndexError as error:
        raise SiteError(f"{what} {error} for {who}, which has {length} tokens.") from None


@dataclass(frozen=True)
class Layout:
    """The rows and tokens of one batch.

    Attributes:
        size: The number of rows.
        length: The padded length, if known.
        columns: For each row, the column of each token that a site can select. `None` if there is
            no mask, and so no padding.
        spans: Each row's spans, if any row has one.
        problem: Why the padding cannot be known, if so.
    """

    size: int
    length: int | None = None
    columns: Sequence[Sequence[int]] | None = None
    spans: Sequence[Spans] | None = None
    problem: str | None = None

    @property
    def is_padded(self) -> bool:
        """Whether any column is not a token."""
        return any(len(row) != self.length for row in self.columns or ())

    def select(
        self, token: Selector | str | None, length: int, rows: Bools | None
    ) -> tuple[Ints, Ints]:
        """The columns `[size, slots]` and counts `[size]` of `token` in an activation.

        Rows outside `rows` get a count of 0. Filler slots repeat a column, so that whatever is
        computed from them is finite.
        """
        if self.problem and token is not None:
            raise SiteError(f"tokens cannot be counted, because {self.problem}.")
        known = self.columns
        if self.length not in (None, length):
            if token is not None or self.is_padded:
                raise SiteError(
                    f"the activation has {length} positions on its second axis, but the input has "
                    f"{self.length} tokens, so tokens cannot be told apart there."
                )
            known = None
        picked: list[list[int]] = []
        for row in range(self.size):
            if rows is not None and not rows[row]:
                picked.append([])
                continue
            columns = range(length) if known is None else known[row]
            spans = self.spans[row] if self.spans else {}
            picked.append([columns[p] for p in positions(token, len(columns), spans, f"row {row}")])
        counts = np.array([len(row) for row in picked])
        slots = max(1, counts.max())
        return np.array([row + (row[:1] or [0]) * (slots - len(row)) for row in picked]), counts


@dataclass(frozen=True)
class Inputs:
    """The arguments of one forward pass, with their layout."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    layout: Layout


def layout_from_mask(size: int, mask: Any, spans: Sequence[Spans] | None) -> Layout:
    """The layout that an `attention_mask` (or `None`) describes."""
    if mask is None:
        return Layout(size, spans=spans)
    if isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == size:
        values = mask.detach().cpu().float().numpy()
        if ((values == 0) | (values == 1)).all():
            return Layout(size, mask.shape[1], [row.nonzero()[0].tolist() for row in values], spans)
    problem = "attention_mask is not a [batch, tokens] tensor of zeros and ones"
    return Layout(size, spans=spans, problem=problem)
