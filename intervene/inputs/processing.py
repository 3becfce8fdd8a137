"""Rows of tokens with images, from a processor or from what one has made."""

import difflib
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from intervene.errors import InputError
from intervene.inputs.conversations import Chat, placeholder
from intervene.inputs.images import patches
from intervene.inputs.images.patches import PATCH_GRIDS, PIXELS, Tensors, is_of_images
from intervene.inputs.images.reading import GivenImage, digest_of, opened_for
from intervene.inputs.images.regions import IMAGE
from intervene.inputs.images.rows import Pixels, RowImages
from intervene.inputs.tokens import MARKS, TokenRow

_REMEMBERED = 10_000  # rows, which hold no pixels


def with_images(
    row: TokenRow,
    image_token: int,
    tensors: Tensors,
    whole: Pixels | None = None,
    parts: Sequence[tuple[Pixels, Tensors, int]] = (),
) -> TokenRow:
    """`row` with the images that `tensors` describe, and their spans.

    Args:
        whole: How to get `tensors` again. By default they are kept.
        parts: The same for each image, with its own tensors and its number of tokens.
    """
    ids = np.array(row.fields["input_ids"])
    tokens = np.flatnonzero(ids == image_token)
    if not len(tokens):
        raise InputError(f"it has an image, but no image token ({image_token}) to hold it.")
    if not tensors[PIXELS].isfinite().all():
        raise InputError("its image holds NaN or infinite values.")
    spans, units = patches.places_of(tensors, tokens, [part[1:] for part in parts])
    whole = whole or Pixels.of(tensors)
    marks = np.where(ids == image_token, whole.mark, 0)
    for number, (pixels, _, _) in enumerate(parts):
        marks[list(spans[f"{IMAGE}{number}"])] = pixels.mark
    sizes = {name: x for name, x in tensors.items() if not name.startswith("pixel_")}
    images = RowImages(
        whole, [x for x, _, _ in parts] or [whole], sizes, units, int(tokens[-1]) + 1
    )
    fields = {**row.fields, MARKS: tuple(marks.tolist())}
    return replace(row, fields=fields, spans={**spans, **row.spans}, images=images)


def as_one_row(fields: Mapping[str, Tensor], takes_tiles: bool) -> tuple[Tensors, Tensors]:
    """The tensors with an entry for each token, and those of the images, of a user's one input.

    It may be a processor's batch of one row, or have had its first axis taken off.
    """
    of_images = {name: value for name, value in fields.items() if is_of_images(name)}
    of_tokens = {name: value for name, value in fields.items() if name not in of_images}
    if fields["input_ids"].ndim == 2 and len(fields["input_ids"]) == 1:
        return {name: value[0] for name, value in of_tokens.items()}, of_images
    if PATCH_GRIDS in of_images:
        return of_tokens, of_images | {PATCH_GRIDS: of_images[PATCH_GRIDS].reshape(-1, 3)}
    tiled = takes_tiles or ("image_sizes" in of_images and of_images["image_sizes"].ndim == 1)
    if PIXELS in of_images and of_images[PIXELS].ndim < (5 if tiled else 4):
        of_images = {name: value[None] for name, value in of_images.items()}
    return of_tokens, of_images


class ChatProcessor:
    """Turns rendered conversations into rows, by a Hugging Face processor."""

    def __init__(self, processor: Any, image_token: int) -> None:
        self._processor = processor
        self._image_token = image_token
        self._rows: dict[tuple[str, ...], TokenRow] = {}

    def row(self, chat: Chat, as_text: TokenRow) -> TokenRow:
        """The row of `chat`. `as_text` is what the tokenizer alone makes of it, with the spans."""
        settings = repr(self._processor.image_processor)  # a user may change these between calls
        digests = [_digest(settings, digest_of(image)) for image in chat.images]
        key = (str(chat), *digests)
        if key not in self._rows:
            if len(self._rows) >= _REMEMBERED:
                self._rows.clear()
            self._rows[key] = self._processed(chat, digests)
        row = self._rows[key]
        if row.images:  # the images from which the row was first made may have changed since
            whole, each = self._pixels(chat, digests)
            row = replace(row, images=replace(row.images, whole=whole, parts=each))
        return replace(row, spans={**row.spans, **_moved_spans(as_text, row)})

    def _processed(self, chat: Chat, digests: Sequence[str]) -> TokenRow:
        of_tokens, tensors = _run(self._processor, str(chat), chat.images)
        fields = {name: tuple(values.tolist()) for name, values in of_tokens.items()}
        row = TokenRow(fields, len(fields["input_ids"]), {})
        if not chat.images:
            return row
        whole, each = self._pixels(chat, digests)
        parts = [(whole, tensors, fields["input_ids"].count(self._image_token))]
        if len(each) > 1:
            parts = []
            for pixels, image in zip(each, chat.images, strict=True):
                alone, own = _run(self._processor, placeholder(self._processor), [image])
                parts.append((pixels, own, int((alone["input_ids"] == self._image_token).sum())))
        return with_images(row, self._image_token, tensors, whole, parts)

    def _pixels(self, chat: Chat, digests: Sequence[str]) -> tuple[Pixels, list[Pixels]]:
        """How to load all the images of `chat`, and each alone."""
        processor, alone = self._processor, placeholder(self._processor)
        load_all = partial(_image_tensors, processor, str(chat), chat.images)
        if len(digests) == 1:
            whole = Pixels(digests[0], load_all, chat.images[0])
            return whole, [whole]
        each = [
            Pixels(digest, partial(_image_tensors, processor, alone, [image]), image)
            for digest, image in zip(digests, chat.images, strict=True)
        ]
        return Pixels(_digest(*digests), load_all), each


def _run(processor: Any, text: str, images: Sequence[GivenImage]) -> tuple[Tensors, Tensors]:
    """What `as_one_row` gives for the processor's output."""
    start = getattr(processor.tokenizer, "bos_token", None)
    options = {"add_special_tokens": False} if start and text.startswith(start) else {}
    pictures = [[opened_for(processor, image) for image in images]] if images else None
    output = processor(text=[text], images=pictures, return_tensors="pt", **options)
    unused = ("attention_mask", "labels")
    fields = {name: x for name, x in output.items() if isinstance(x, Tensor) and name not in unused}
    return as_one_row(fields, takes_tiles=False)


def _image_tensors(processor: Any, text: str, images: Sequence[GivenImage]) -> Tensors:
    return _run(processor, text, images)[1]


def _digest(*parts: str) -> str:
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


def _moved_spans(as_text: TokenRow, row: TokenRow) -> dict[str, Any]:
    """The spans that were found in the text, among the tokens that the processor has added to."""
    if not as_text.spans:
        return {}
    before, after = as_text.fields["input_ids"], row.fields["input_ids"]
    blocks = difflib.SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks()
    moved = {old + step: new + step for old, new, size in blocks for step in range(size)}
    spans = {}
    for name, tokens in as_text.spans.items():
        if not (isinstance(tokens, tuple) and moved.keys() >= set(tokens)):
            raise InputError(f"the span {name!r} overlaps an image. Use token='image' for that.")
        spans[name] = tuple(moved[token] for token in tokens)
    return spans
