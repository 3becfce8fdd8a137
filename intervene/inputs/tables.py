"""Tables of distinct unbatched inputs, from which any rows can be batched."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.errors import InputError, error_context
from intervene.inputs.batch import Batch, spans_by_row
from intervene.inputs.collate import Collator, index_spans
from intervene.inputs.image_batches import image_token_of
from intervene.inputs.images.features import IN_USE
from intervene.inputs.images.patches import PIXELS, Tensors
from intervene.inputs.layout import Inputs, Spans
from intervene.inputs.processing import as_one_row, with_images
from intervene.inputs.text import is_text
from intervene.inputs.tokens import TokenRow, spans_key, with_common_fields
from intervene.utils.activations import Ints, on_device

_TOKEN_FIELDS = {
    "input_ids",
    "token_type_ids",
    "mm_token_type_ids",
    "position_ids",
    "attention_mask",
}
Who = Callable[[int], str]  # names the input at an index, for errors


@dataclass
class TokenTable:
    """Rows of token ids, of any lengths."""

    collator: Collator
    rows: list[TokenRow]
    _has_warned: bool = field(default=False, init=False, compare=False)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def image_ends(self) -> Ints:
        """For each row, the position after its last image token, or 0."""
        return np.array([row.images.end if row.images else 0 for row in self.rows])

    def lengths(self, rows: Ints) -> Ints:
        """The number of tokens in each of `rows`."""
        return np.array([len(self.rows[row]) for row in rows], dtype=np.int64)

    def batch(self, rows: Ints, starts: Ints | None = None, **options: Any) -> Inputs:
        """The inputs `rows`, each from its entry of `starts` on, by `Collator.from_tokens`."""
        if not self._has_warned:  # warn here, not on encoding: the file reader refuses such rows
            self._has_warned = True
            self.collator.warn_past_context(max(map(len, self.rows)))
        chosen = [self.rows[row] for row in rows]
        inputs = self.collator.from_tokens(chosen, starts, features=IN_USE.get(), **options)
        if "use_cache" not in self.collator.parameters:
            return inputs
        return Inputs(inputs.args, {**inputs.kwargs, "use_cache": False}, inputs.layout)


@dataclass(frozen=True)
class TensorTable:
    """Inputs of one shape, stacked. Int keys of `columns` are positional arguments."""

    collator: Collator
    columns: dict[int | str, Tensor]
    spans: list[Spans] | None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def lengths(self, rows: Ints) -> Ints:
        """Ones: every row costs the same."""
        return np.ones_like(rows)

    def batch(self, rows: Ints) -> Inputs:
        """The inputs `rows`, on the model's device."""
        device = self.collator.device
        picked = {
            key: column.index_select(0, on_device(rows, column.device)).to(device)
            for key, column in self.columns.items()
        }
        return self.collator.from_tensors(
            tuple(value for key, value in picked.items() if isinstance(key, int)),
            {key: value for key, value in picked.items() if isinstance(key, str)},
            len(rows),
            [self.spans[row] for row in rows] if self.spans else None,
        )


Table = TokenTable | TensorTable


def are_token_ids(collator: Collator, arguments: Set[int | str]) -> bool:
    """Whether tensors at these positions and keywords are token ids and what goes with them."""
    if arguments == {0}:
        return collator.takes_token_ids
    return "input_ids" in arguments and arguments <= _TOKEN_FIELDS


def has_images(table: Table) -> bool:
    """Whether `table` has rows of tokens with images among them."""
    return isinstance(table, TokenTable) and bool(table.image_ends.any())


def token_rows(collator: Collator, items: Sequence[Batch], who: Who) -> list[TokenRow] | None:
    """Unbatched inputs as rows of tokens, or `None` if they are other tensors."""
    texts = [item.inputs for item in items]
    if all(map(is_text, texts)):
        return collator.rows_of(texts, [_spans_of(item) for item in items], who)
    if all(isinstance(row, TokenRow) for row in texts):
        return texts
    arrays, of_images = [], []
    image_token = image_token_of(collator.net)
    for index, item in enumerate(items):
        fields: Mapping[Any, Tensor] = _tensors(item.inputs, who(index))
        images: Tensors = {}
        if image_token is not None and "input_ids" in fields:
            fields, images = as_one_row(fields, "pixel_attention_mask" in collator.parameters)
        of_images.append(images)
        if not are_token_ids(collator, fields.keys()):
            return None
        if 0 in fields:
            fields = {"input_ids": fields[0]}
        shape = fields["input_ids"].shape
        if len(shape) != 1 or any(value.shape != shape for value in fields.values()):
            shapes = {name: list(value.shape) for name, value in fields.items()}
            raise InputError(
                f"{who(index)} must be one unbatched input, with [tokens] values, not {shapes}."
            )
        arrays.append({str(name): np.array(value.tolist()) for name, value in fields.items()})
    unmasked = [row for row in arrays if not row.keys() & {"attention_mask", "position_ids"}]
    masks = collator.inferred_masks([row["input_ids"] for row in unmasked])
    for fields_of_row, mask in zip(unmasked, masks or (), strict=False):
        fields_of_row["attention_mask"] = mask
    rows = []
    for index, (item, row) in enumerate(zip(items, arrays, strict=True)):
        real = row.pop("attention_mask", np.ones_like(row["input_ids"])).astype(bool)
        if not real.any():
            raise InputError(f"{who(index)} has no tokens.")
        kept = {name: tuple(value[real].tolist()) for name, value in row.items()}
        rows.append(TokenRow(kept, int(real.sum()), index_spans([_spans_of(item)])[0]))
        if PIXELS in of_images[index] and image_token is not None:
            with error_context(who(index)):
                rows[-1] = with_images(rows[-1], image_token, of_images[index])
    rows = with_common_fields(rows)
    for index, token_row in enumerate(rows):
        if token_row.fields.keys() != rows[0].fields.keys():
            raise InputError(f"{who(index)} has other keywords than {who(0)}.")
    return rows


def token_table(collator: Collator, rows: Sequence[TokenRow], who: Who) -> tuple[TokenTable, Ints]:
    """The distinct `rows`, and where each of `rows` is among them."""
    collator.require_fit(rows, who)
    first, places = _distinct(row.key() for row in rows)
    return TokenTable(collator, [rows[index] for index in first]), places


def tensor_table(collator: Collator, items: Sequence[Batch], who: Who) -> tuple[TensorTable, Ints]:
    """The distinct `items`, and where each of `items` is among them."""
    rows = [_tensors(item.inputs, who(index)) for index, item in enumerate(items)]
    if getattr(collator.net, "main_input_name", None) == PIXELS:
        rows = [_one_image(row) for row in rows]
    spans: list[Spans] = list(index_spans([_spans_of(item) for item in items]))
    expected = _shapes_and_dtypes(rows[0])
    for index, row in enumerate(rows):
        if _shapes_and_dtypes(row) != expected:
            raise InputError(
                f"{who(index)} is {_shapes_and_dtypes(row)}, but {who(0)} is {expected}. "
                "Inputs other than text and input_ids must have one shape and dtype."
            )
    columns = {key: torch.stack([row[key] for row in rows]) for key in expected}
    for column in columns.values():
        bad = (~column.isfinite()).nonzero()
        if len(bad):
            raise InputError(f"{who(int(bad[0, 0]))} holds NaN or infinite values.")
    flat = [column.cpu().reshape(len(rows), -1).view(torch.uint8) for column in columns.values()]
    raw = torch.cat(flat, dim=1).numpy()
    first, places = _distinct(
        (data.tobytes(), spans_key(row_spans)) for data, row_spans in zip(raw, spans, strict=True)
    )
    kept_spans = [spans[index] for index in first] if any(spans) else None
    return TensorTable(
        collator, {key: column[first] for key, column in columns.items()}, kept_spans
    ), places


def _one_image(row: dict[int | str, Tensor]) -> dict[int | str, Tensor]:
    """`row` without its first axis, if it is a processor's batch of one image."""
    pixels = row.get(PIXELS, row.get(0))
    if pixels is None or pixels.ndim != 4 or len(pixels) != 1:
        return row
    return {key: value[0] for key, value in row.items()}


def _spans_of(item: Batch) -> dict[str, Any]:
    return spans_by_row(item.spans, 1)[0]


def _shapes_and_dtypes(
    row: dict[int | str, Tensor],
) -> dict[int | str, tuple[list[int], torch.dtype]]:
    return {key: (list(value.shape), value.dtype) for key, value in row.items()}


def _tensors(value: Any, who: str) -> dict[int | str, Tensor]:
    if is_text(value):
        raise InputError(f"{who} is text, but other inputs are not. Use one form for all.")
    parts: dict[int | str, Any] = {}
    if isinstance(value, Mapping):
        parts.update(value)
    elif isinstance(value, Tensor | tuple):
        parts.update(enumerate(value if isinstance(value, tuple) else (value,)))
    try:
        if parts:
            return {key: torch.as_tensor(part).detach() for key, part in parts.items()}
    except (TypeError, ValueError, RuntimeError):
        pass
    raise InputError(
        f"{who} must be one unbatched input: a string, a (first, second) pair of strings, a "
        f"tensor, or a tuple or mapping of tensors. It is {value!r:.80}."
    )


def _distinct(keys: Iterable[Hashable]) -> tuple[list[int], Ints]:
    """The first index of each distinct key, and each key's place in that list."""
    seen: dict[Hashable, int] = {}
    first_of_each = [seen.setdefault(key, index) for index, key in enumerate(keys)]
    first = list(seen.values())
    return first, np.searchsorted(first, first_of_each).astype(np.int64)
