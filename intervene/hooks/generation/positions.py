"""Which positions of a growing sequence a site selects, and where they lie in a step's tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from intervene.errors import SiteError
from intervene.inputs import Layout
from intervene.inputs.layout import positions
from intervene.utils.activations import Bools, Ints
from intervene.utils.indexing import Ends, New, Token, from_start

_NO_STOP = 2**40  # the stop of a slice that has none
_NOT_YET = [_NO_STOP]  # stands for the token after some text, until that has been written
STEP_SPAN = "the selected tokens"  # the span that names a step's selected tokens in its layout


@dataclass(frozen=True)
class StepSelection:
    """The tokens that a site selects at one step: in the whole prompt, or in one new token.

    Attributes:
        layout: The layout of the step's tokens, in which the span `STEP_SPAN` is the selected ones.
        rows: Which rows select any token.
        slots: `[rows, tokens]`: each token's index among all that its row selects, over all steps.
        counts: How many tokens each row selects.
    """

    layout: Layout
    rows: Bools
    slots: Ints
    counts: Ints


class SelectedPositions:
    """The positions that `token` selects in each of `rows`, in a prompt and the tokens after it.

    A position counts a row's own tokens. A column counts padding too.
    """

    def __init__(self, token: Token, prompt: Layout, rows: Bools | None) -> None:
        self._prompt = prompt
        self._awaited = token.after if isinstance(token, New) else None
        self._width = prompt.length or 0
        self._columns = prompt.columns or [range(self._width)] * prompt.size
        self.positions: list[Sequence[int]] = [
            _select(token, len(columns), prompt, row) if rows is None or rows[row] else ()
            for row, columns in enumerate(self._columns)
        ]

    def await_text(self, texts: Callable[[], list[str]], count: int) -> None:
        """For `New(after=...)`: select the next token of each row that has just written that text.

        Args:
            texts: Gives what each row has written so far, in `count` tokens.
        """
        waiting = [row for row, picked in enumerate(self.positions) if picked == _NOT_YET]
        if self._awaited is None or not waiting:
            return
        written = texts()
        if len(written) != len(self.positions):
            raise SiteError("after= follows one text for each prompt. Use no beams or copies.")
        for row in waiting:
            if self._awaited in written[row]:
                self.positions[row] = [len(self._columns[row]) + count]

    @cached_property
    def extends_past_prompt(self) -> bool:
        """Whether any position lies past the prompt."""
        for picked, columns in zip(self.positions, self._columns, strict=True):
            if picked:
                # `max` would go through all of a range that has no stop.
                last = picked[-1] if isinstance(picked, range) else max(picked)
                if last >= len(columns):
                    return True
        return False

    def columns(self, row: int, stop: int) -> list[int]:
        """The selected columns of `row` that come before column `stop`."""
        picked = self.positions[row]
        prompt = self._columns[row]
        if isinstance(picked, range):
            end = len(prompt) + max(0, stop - self._width)
            picked = range(picked.start, min(picked.stop, end), picked.step)
        columns = []
        for position in picked:
            if position < len(prompt):
                columns.append(prompt[position])
            else:
                columns.append(self._width + position - len(prompt))
        return [column for column in columns if column < stop]

    def mask(self, start: int, stop: int) -> Bools:
        """`[rows, columns]`: which of the columns from `start` to before `stop` are selected."""
        mask = np.zeros((len(self.positions), stop), dtype=bool)
        for row in range(len(mask)):
            mask[row, self.columns(row, stop)] = True
        return mask[:, start:]

    def columns_of_any_row(self, stop: int) -> set[int]:
        """The columns before `stop` that some row selects."""
        return {column for row in range(len(self.positions)) for column in self.columns(row, stop)}

    def at_step(self, step: int) -> StepSelection:
        """The selection in the prompt if `step` is 0, or else in the `step`-th new token."""
        spans, slots = [], []
        for picked, columns in zip(self.positions, self._columns, strict=True):
            in_step = [len(columns) + step - 1] if step else range(len(columns))
            chosen = sorted(
                (picked.index(position), position) for position in in_step if position in picked
            )
            slots.append([slot for slot, _ in chosen])
            spans.append({STEP_SPAN: [0 if step else position for _, position in chosen]})
        counts = np.array([len(row) for row in slots])
        padded = np.array([row + [0] * (max(1, counts.max()) - len(row)) for row in slots])
        layout = Layout(len(slots), 1) if step else self._prompt
        return StepSelection(replace(layout, spans=spans, decoder=None), counts > 0, padded, counts)

    def is_finite(self, row: int) -> bool:
        """Whether the selection of `row` has an end."""
        picked = self.positions[row]
        return not isinstance(picked, range) or picked.stop != _NO_STOP

    def unreached(self, seen: set[int], new_counts: Sequence[int] | None = None) -> list[int]:
        """The rows in which a listed position, or all of a slice, is not in the columns `seen`.

        Args:
            new_counts: How many tokens each row wrote, if those after its end are not to count.
        """
        rows, stop = [], max(seen, default=-1) + 1
        for row, picked in enumerate(self.positions):
            end = stop if new_counts is None else min(stop, self._width + new_counts[row] - 1)
            reached = sum(column in seen for column in self.columns(row, end))
            needed = min(1, len(picked)) if isinstance(picked, range) else len(picked)
            if reached < needed:
                rows.append(row)
        return rows


def _select(token: Token, length: int, prompt: Layout, row: int) -> Sequence[int]:
    """The positions of `token` in a row whose prompt has `length` tokens. They may lie past it."""
    if isinstance(token, New):
        if token.after is not None:
            return _NOT_YET
        return range(length, _NO_STOP) if token.index is None else [length + token.index]
    if isinstance(token, str | Ends):
        return list(positions(token, length, prompt.spans_of(row), f"row {row}"))

    def absolute(position: int) -> int:
        try:
            return from_start(position, length)
        except IndexError:
            raise SiteError(
                f"token {position} is out of range for row {row}, of {length} tokens."
            ) from None

    token = slice(None) if token is None else token
    if isinstance(token, slice):
        stop = _NO_STOP if token.stop is None else absolute(token.stop)
        selected = range(absolute(token.start or 0), stop, token.step or 1)
        if not selected:
            raise SiteError(f"token {token} selects nothing in row {row}, of {length} tokens.")
        return selected
    listed = [absolute(position) for position in ([token] if isinstance(token, int) else token)]
    if len(set(listed)) < len(listed):
        raise SiteError(f"token {token} selects the same position twice in row {row}.")
    return listed
