"""Where each row's real tokens lie in a padded batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from torch import Tensor

from intervene.errors import SiteError, suggest
from intervene.inputs.arguments import TOKEN_INPUTS, has_token_inputs
from intervene.inputs.images.patches import Units
from intervene.inputs.images.regions import names_an_image, region
from intervene.inputs.row_keys import RowKey, row_keys
from intervene.utils.activations import Bools, Ints
from intervene.utils.indexing import Ends, New, Selector, Token, from_start, resolve

Spans = Mapping[str, Selector]
# Which sequence lies along an activation's token axis: the input's ("main"), the decoder's, or one
# that no attention mask covers ("unmasked"), such as an image's patches. A recurrent layer's
# "state" has no such axis.
Stream = Literal["main", "decoder", "unmasked", "state"]


def positions(
    token: Token, length: int, spans: Spans, who: str, prompt: int | None = None
) -> Sequence[int]:
    """The positions that `token` selects in one row of `length` tokens, called `who` in errors.

    If only the first `prompt` tokens are the prompt, negative positions count from its end.
    """
    what = "token"
    if isinstance(token, New):
        raise SiteError(
            f"iv.{token} selects generated tokens, and nothing is generated here. Use generate, or "
            "on a dataset an iv.Judge as the only kind of metric. To edit the tokens of a given "
            "answer too, use token=slice(-1, None)."
        )
    if isinstance(token, str):
        span, _, end = token.rpartition(":")
        if token not in spans and span and end in ("first", "last"):
            in_span = positions(span, length, spans, who, prompt)
            return [min(in_span) if end == "first" else max(in_span)]
        if token not in spans and (in_region := region(token, spans, who)):
            return resolve(in_region, length)
        if token not in spans:
            hint = suggest(token, spans) if spans else "Name it with iv.Batch(inputs, spans=...)."
            if names_an_image(token) and not spans:
                hint = "No image was found in it."
            elif span in spans:
                hint = f"Its ends are '{span}:first' and '{span}:last'."
            raise SiteError(f"{who} has no span {token!r}. {hint}")
        what = f"span {token!r}:"
        token = spans[token]
    try:
        if prompt is None or prompt == length:
            return resolve(token, length)
        if isinstance(token, Ends):
            return resolve(token, prompt)
        return resolve(_absolute(token, prompt), length)
    except IndexError as error:
        in_prompt = "" if prompt in (None, length) else f", {prompt} of them in its prompt"
        raise SiteError(
            f"{what} {error} for {who}, which has {length} tokens{in_prompt}."
        ) from None


def _absolute(token: Selector | None, prompt: int) -> Selector | None:
    """`token`, with each position that counts back from the end of a prompt made absolute."""
    if token is None:
        return None
    if isinstance(token, int):
        return from_start(token, prompt)
    if isinstance(token, slice):
        start = None if token.start is None else from_start(token.start, prompt)
        stop = None if token.stop is None else from_start(token.stop, prompt)
        return slice(start, stop, token.step)
    return [from_start(position, prompt) for position in token]


def is_open_ended(token: Token) -> bool:
    """Whether `token` goes on to whatever follows the prompt."""
    return token is None or (isinstance(token, slice) and token.stop is None)


@dataclass(frozen=True)
class Layout:
    """The rows and tokens of one batch.

    Attributes:
        size: The number of rows.
        length: The padded length, if known.
        columns: For each row, the column of each token that a site can select. `None` if there is
            no mask, and so no padding.
        spans: Each row's spans, if any row has one.
        problem: The reason why real tokens cannot be told from padding, if they cannot.
        decoder: The layout of the decoder's tokens, if they are not the input's.
        answers: For each row, the number of teacher-forced tokens that follow its `columns`.
        prompts: For each row, how many of its `columns` are the prompt, if a user's labels say so.
        given: What tells one row from another: the tokens, or else every tensor of the input.
        images: What each row gives the vision tower, if there are images beside tokens.
    """

    size: int
    length: int | None = None
    columns: Sequence[Sequence[int]] | None = None
    spans: Sequence[Spans] | None = None
    problem: str | None = None
    decoder: "Layout | None" = None
    answers: Sequence[int] | None = None
    prompts: Sequence[int] | None = None
    given: Sequence[Tensor] = field(default=(), compare=False, repr=False)
    images: Sequence[Units] | None = None

    def of(self, stream: Stream) -> "Layout":
        """The layout of `stream`."""
        if stream in ("unmasked", "state"):
            return Layout(self.size)
        if stream == "decoder" and self.decoder is not None:
            return self.decoder
        return self

    def spans_of(self, row: int) -> Spans:
        """The spans of one row."""
        return self.spans[row] if self.spans else {}

    @property
    def is_padded(self) -> bool:
        """Whether any column is not a token."""
        return any(len(row) != self.length for row in self.columns or ())

    def cached_among(self, keys: int) -> int:
        """How many of the `keys` of an attention come from a cache, before this batch's columns."""
        has_cache = any(row and row[0] < 0 for row in self.columns or ())
        return keys - (self.length or 0) if has_cache else 0

    def mask(self) -> Bools:
        """`[size, length]`: which columns are among `columns`."""
        mask = np.full((self.size, self.length or 0), self.columns is None)
        for row, columns in enumerate(self.columns or ()):
            mask[row, columns] = True
        return mask

    def row_keys(self) -> list[RowKey]:
        """A key for each row, which depends on its prompt alone."""
        columns = self.without_answers().columns

        def prompt(tensor: Tensor, row: int) -> Tensor:
            if columns and tensor.shape[1:2] == (self.length,):
                return tensor[row, list(columns[row])]
            return tensor[row]

        return row_keys([prompt(tensor, row) for tensor in self.given] for row in range(self.size))

    def without_answers(self) -> "Layout":
        """This layout, with no way to select a token of an answer."""
        decoder = None if self.decoder is None else self.decoder.without_answers()
        columns = self.columns
        if self.prompts is not None:
            rows = columns or [range(self.length or 0)] * self.size
            columns = [row[:count] for row, count in zip(rows, self.prompts, strict=True)]
        return replace(self, columns=columns, decoder=decoder, answers=None, prompts=None)

    @property
    def longest(self) -> int:
        """The number of tokens in the longest row, or 0 if that is not known."""
        return max(map(len, self.columns)) if self.columns else self.length or 0

    def select(
        self, token: Token, length: int, rows: Bools | None, with_answers: bool = False
    ) -> tuple[Ints, Ints]:
        """The columns `[size, slots]` and counts `[size]` of `token` in an activation.

        Rows outside `rows` get a count of 0. Padding slots repeat a column, so that whatever is
        computed from them is finite. With `with_answers`, a selection that has no end runs on into
        the answer, as it does in `generate`.
        """
        if self.problem and token is not None:
            raise SiteError(f"tokens cannot be counted, because {self.problem}.")
        real_columns = self.columns
        if self.length not in (None, length):
            if token is not None or self.is_padded:
                raise SiteError(
                    f"the activation has {length} positions on its second axis, but the input has "
                    f"{self.length} tokens, so tokens cannot be told apart there."
                )
            real_columns = None
        picked: list[list[int]] = []
        for row in range(self.size):
            if rows is not None and not rows[row]:
                picked.append([])
                continue
            columns = range(length) if real_columns is None else real_columns[row]
            count = len(columns)
            prompt = self.prompts[row] if self.prompts else None
            selected = positions(token, count, self.spans_of(row), f"row {row}", prompt)
            row_columns = [columns[position] for position in selected]
            runs_on = with_answers and is_open_ended(token)
            if runs_on and self.answers and isinstance(selected, range):
                step = selected.step
                in_answer = range(selected[-1] + step, count + self.answers[row], step)
                row_columns += [columns[-1] + 1 + position - count for position in in_answer]
            picked.append(row_columns)
        counts = np.array([len(row_columns) for row_columns in picked])
        slots = max(1, counts.max())
        for row_columns in picked:
            filler = row_columns[0] if row_columns else 0
            row_columns += [filler] * (slots - len(row_columns))
        return np.array(picked), counts


@dataclass(frozen=True)
class Inputs:
    """The arguments of one forward pass, with their layout.

    Attributes:
        are_tokens: Whether the input is token ids or their embeddings, and not other tensors.
    """

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    layout: Layout
    are_tokens: bool = True


def layout_of(size: int, named: Mapping[str, Any], spans: Sequence[Spans] | None) -> Layout:
    """The layout that a model's arguments describe."""
    layout = replace(_from_mask(size, named, "", spans), given=_identifying_tensors(size, named))
    if any(_holds_tokens(named.get(name)) for name in ("cache", "past_key_values")):
        layout = replace(layout, problem="a cache holds earlier tokens. Use model.generate")
    labels = named.get("labels")
    if has_token_inputs(named, "decoder_"):
        return replace(layout, decoder=_from_mask(size, named, "decoder_", None))
    if isinstance(labels, Tensor) and labels.ndim == 2:
        # An encoder-decoder shifts its labels to make the decoder's input.
        mask = named.get("decoder_attention_mask")
        if mask is None:
            mask = (labels != -100).flip(1).cumsum(1).flip(1) > 0
        return replace(layout, decoder=_from_mask(size, {"attention_mask": mask}, "", None))
    return layout


def _identifying_tensors(size: int, named: Mapping[str, Any]) -> list[Tensor]:
    by_row = {
        name: value
        for name, value in named.items()
        if isinstance(value, Tensor) and value.shape[:1] == (size,) and name != "labels"
    }
    tokens = [by_row[name] for name in TOKEN_INPUTS if name in by_row]
    return tokens[:1] or list(by_row.values())


def with_prompts(layout: Layout, labels: object, start: int = 0) -> Layout:
    """`layout`, with the prompts that the leading -100 of `labels` mark.

    Args:
        start: For a decoder's layout, the number of tokens that it starts from. Its labels are
            then one token ahead of its input.
    """
    if not isinstance(labels, Tensor) or labels.shape != (layout.size, layout.length):
        return layout
    prompts = []
    for row, is_answer in enumerate((labels != -100).cpu().numpy()):
        is_answer = is_answer[layout.columns[row]] if layout.columns else is_answer
        first = int(is_answer.argmax()) if is_answer.any() else len(is_answer)
        if start:
            count = max(start, first + 1)
        elif first == 0:
            count = len(is_answer)  # If the first token has a label, the whole row is the prompt.
        else:
            count = first
        prompts.append(min(count, len(is_answer)))
    return replace(layout, prompts=prompts)


def is_packed(layout: Layout, position_ids: object) -> bool:
    """Whether positions start again within a row, which then holds several texts."""
    if not isinstance(position_ids, Tensor) or position_ids.shape != (layout.size, layout.length):
        return False
    rows = zip(position_ids.cpu().numpy(), layout.mask(), strict=True)
    return any((np.diff(row[is_token]) < 0).any() for row, is_token in rows)


def positions_from(mask: Tensor) -> Tensor:
    """The `position_ids` that count each row's tokens and skip its padding."""
    return (mask.long().cumsum(1) - 1).clamp(min=0)


def _from_mask(
    size: int, named: Mapping[str, Any], prefix: str, spans: Sequence[Spans] | None
) -> Layout:
    mask = named.get(f"{prefix}attention_mask")
    if mask is None:
        ids = named.get(f"{prefix}input_ids")
        length = ids.shape[1] if isinstance(ids, Tensor) and ids.ndim == 2 else None
        return Layout(size, length, spans=spans)
    if isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == size:
        values = mask.detach().cpu().float().numpy()
        if ((values == 0) | (values == 1)).all():
            return Layout(size, mask.shape[1], [row.nonzero()[0].tolist() for row in values], spans)
    problem = f"{prefix}attention_mask is not a [batch, tokens] tensor of zeros and ones"
    return Layout(size, spans=spans, problem=problem)


def _holds_tokens(cache: Any) -> bool:
    return hasattr(cache, "get_seq_length") and cache.get_seq_length() > 0
