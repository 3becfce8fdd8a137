"""Rows of token ids, and padding them into a batch."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from intervene.inputs.images.rows import RowImages
from intervene.inputs.layout import Layout, Spans
from intervene.utils.activations import Ints, length_mask, on_device
from intervene.utils.indexing import hashable

# A field that tells images apart wherever tokens are compared. The model is not given it.
MARKS = "image marks"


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
    images: RowImages | None = field(default=None, compare=False)

    def __len__(self) -> int:
        return len(self.fields["input_ids"])

    @cached_property
    def tokens(self) -> Hashable:
        """A key that is equal for rows that the model cannot tell apart."""
        return tuple(sorted(self.fields.items())), self.answer

    @property
    def content(self) -> tuple[int, ...]:
        """The prompt's ids, with a negative number for each token of an image, by its pixels."""
        ids = self.fields["input_ids"][: self.length]
        if self.images is None:
            return ids
        return tuple(-mark or token for token, mark in zip(ids, self.fields[MARKS], strict=False))

    def prompt(self) -> "TokenRow":
        """This row without any teacher-forced answer."""
        fields = {name: values[: self.length] for name, values in self.fields.items()}
        return replace(self, fields=fields, answer=())

    def key(self) -> Hashable:
        """A key that is equal for rows that are the same input, spans included."""
        return self.tokens, self.length, spans_key(self.spans)

    def followed_by(self, ids: Sequence[int], token_type: int | None = None) -> "TokenRow":
        """This row with more tokens, which no site selects, by default of the last one's type."""
        fields = {}
        for name, values in self.fields.items():
            if name == "input_ids":
                added = list(ids)
            elif name == "position_ids":
                added = list(range(values[-1] + 1, values[-1] + 1 + len(ids)))
            elif name == "token_type_ids" and token_type is not None:
                added = [token_type] * len(ids)
            elif self.images and self.images.end == len(self):
                added = [0] * len(ids)  # they are text, unlike the last token
            else:
                added = [values[-1]] * len(ids)
            fields[name] = (*values, *added)
        return replace(self, fields=fields, answer=())


def with_common_fields(rows: Sequence[TokenRow]) -> list[TokenRow]:
    """`rows`, of which those without images have zeros for what only the others have."""
    names = dict.fromkeys(name for row in rows if row.images for name in row.fields)
    return [
        row
        if row.fields.keys() >= names.keys()
        else replace(row, fields={**dict.fromkeys(names, (0,) * len(row)), **row.fields})
        for row in rows
    ]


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
        if name == MARKS:
            continue
        arrays[name] = np.full(mask.shape, pad_id if name == "input_ids" else 0, dtype=np.int64)
        arrays[name][mask] = [value for row, start in pairs for value in row.fields[name][start:]]
    columns = [range(-start, row.length - start) for row, start in pairs]
    if left:
        columns = [range(mask.shape[1] - row.length, mask.shape[1]) for row in rows]
    spans = [row.spans for row in rows]
    answers = [len(row) - row.length for row in rows]
    ids = torch.from_numpy(arrays["input_ids"])
    if any(row.images for row in rows):
        contents = [row.content + row.fields["input_ids"][row.length :] for row in rows]
        ids = ids.clone()
        kept = [x for row, start in zip(contents, first_tokens, strict=True) for x in row[start:]]
        ids.numpy()[mask] = kept
    layout = Layout(len(rows), mask.shape[1], columns, spans, answers=answers, given=[ids])
    return {name: on_device(array, device) for name, array in arrays.items()}, layout
