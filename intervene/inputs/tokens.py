"""Rows of token ids, and padding them into a batch."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from intervene.inputs.layout import Layout, Spans
from intervene.utils.activations import Ints, length_mask, on_device
from intervene.utils.indexing import hashable


@dataclass(frozen=True)
class TokenRow:
    """One unpadded row.

    Attributes:
        fields: `input_ids`, and any other keyword that has one int a token.
        length: How many tokens a site can select. Later ones are a teacher-forced answer.
        answer: A teacher-forced answer that goes to a decoder instead.
    """

    fields: Mapping[str, tuple[int, ...]]
    length: int
    spans: Spans
    answer: tuple[int, ...] = ()

    def __len__(self) -> int:
        return len(self.fields["input_ids"])

    @cached_property
    def tokens(self) -> Hashable:
        """A key that is equal for rows that the model cannot tell apart."""
        return tuple(sorted(self.fields.items())), self.answer

    def key(self) -> Hashable:
        """A key that is equal for rows that are the same input, spans included."""
        return self.tokens, self.length, spans_key(self.spans)

    def followed_by(self, ids: Sequence[int]) -> "TokenRow":
        """This row with more tokens, which no site selects."""
        fields = {}
        for name, values in self.fields.items():
            if name == "input_ids":
                added = list(ids)
            elif name == "position_ids":
                added = list(range(values[-1] + 1, values[-1] + 1 + len(ids)))
            else:
                added = [values[-1]] * len(ids)
            fields[name] = (*values, *added)
        return TokenRow(fields, self.length, self.spans)


def spans_key(spans: Spans) -> Hashable:
    """A key that is equal for equal spans."""
    return tuple((name, hashable(spans[name])) for name in sorted(spans))


def pad(
    rows: Sequence[TokenRow],
    pad_id: int,
    device: torch.device,
    starts: Ints | None = None,
    *,
    left: bool = False,
    length: int | None = None,
) -> tuple[dict[str, torch.Tensor], Layout]:
    """Keywords for a batch of `rows`, each from its entry of `starts` onward.

    Padding goes on the right, where it shifts no model's positions, unless `left` is set. It goes
    as far as the longest row, or as `length`.
    """
    first_tokens = [0] * len(rows) if starts is None else starts.tolist()
    pairs = list(zip(rows, first_tokens, strict=True))
    counts = np.array([len(row) - start for row, start in pairs])
    mask = length_mask(counts, length or counts.max())
    mask = mask[:, ::-1] if left else mask
    arrays = {"attention_mask": mask.astype(np.int64)}
    for name in rows[0].fields:
        arrays[name] = np.full(mask.shape, pad_id if name == "input_ids" else 0, dtype=np.int64)
        arrays[name][mask] = [value for row, start in pairs for value in row.fields[name][start:]]
    columns = [range(-start, row.length - start) for row, start in pairs]
    if left:
        columns = [range(mask.shape[1] - row.length, mask.shape[1]) for row in rows]
    spans = [row.spans for row in rows]
    answers = [len(row) - row.length for row in rows]
    ids = torch.from_numpy(arrays["input_ids"])
    layout = Layout(len(rows), mask.shape[1], columns, spans, answers=answers, given=[ids])
    return {name: on_device(array, device) for name, array in arrays.items()}, layout
