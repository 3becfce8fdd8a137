"""Tokenising text, finding spans in it, and decoding new tokens."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from intervene.errors import Argument, InputError, PythonOnly
from intervene.inputs.batch import Characters, Occurrence, is_search
from intervene.inputs.conversations import Chat
from intervene.inputs.tokens import TokenRow
from intervene.utils.warn import warn

Text = str | tuple[str, str]


def is_text(value: Any) -> bool:
    """Whether `value` is one string or one sentence pair."""
    if isinstance(value, tuple):
        return len(value) == 2 and all(isinstance(part, str) for part in value)
    return isinstance(value, str)


def tokenise(
    tokenizer: Any,
    texts: Sequence[Text],
    spans: Sequence[Mapping[str, Any]],
    who: Callable[[int], str],
    *,
    is_prompt: bool = False,
) -> list[TokenRow]:
    """Tokenise each text on its own, with no padding or truncation.

    Args:
        who: Names a text in errors.
        is_prompt: Whether the model continues the text, which must then get no end token.
    """
    if tokenizer is None:
        raise InputError("Text needs a tokenizer: iv.IntervenableModel(net, tokenizer=tok).")
    distinct = list(dict.fromkeys(texts))
    has_pairs = any(isinstance(text, tuple) for text in distinct)
    if has_pairs and not getattr(tokenizer, "sep_token", None):
        warn(
            "A tuple of two strings is one sentence pair, and this tokenizer has no separator to "
            "put between them. In Python, two rows go in a list."
        )
    row_of = {text: index for index, text in enumerate(distinct)}
    are_chats = [isinstance(text, Chat) for text in texts]
    if any(are_chats) and not all(are_chats):
        raise InputError("Some inputs are conversations and others are not. Use one form for all.")
    options = {"add_special_tokens": False} if any(are_chats) else {}
    if hasattr(tokenizer, "get_special_tokens_mask"):
        options["return_special_tokens_mask"] = True
    encoded = tokenizer(distinct, padding=False, truncation=False, **options)
    names = [name for name in ("input_ids", "token_type_ids") if name in encoded]
    kept = [slice(0, None)] * len(distinct)
    if "special_tokens_mask" in encoded:
        pairs = zip(encoded["input_ids"], encoded["special_tokens_mask"], strict=True)
        kept = [_without_extra_tokens(ids, added, is_prompt) for ids, added in pairs]
    fields = []
    for row, part in enumerate(kept):
        fields.append({name: tuple(encoded[name][row][part]) for name in names})
    rows = []
    for index, (text, row_spans) in enumerate(zip(texts, spans, strict=True)):
        row_spans = {**text.spans, **row_spans} if isinstance(text, Chat) else row_spans
        resolved = dict(row_spans)
        for name, entry in row_spans.items():
            if is_search(entry):
                try:
                    indices = _tokens_of_span(entry, text, encoded, row_of[text])
                except InputError as error:
                    raise InputError(f"Span {name!r} of {who(index)}: ", *error.parts) from None
                resolved[name] = tuple(token - kept[row_of[text]].start for token in indices)
                if not indices:  # a template's slot may hold only white space
                    del resolved[name]
        row_fields = fields[row_of[text]]
        if not row_fields["input_ids"]:
            raise InputError(f"The text of {who(index)} is empty: {text!r} has no tokens.")
        rows.append(TokenRow(row_fields, len(row_fields["input_ids"]), resolved))
    return rows


def _without_extra_tokens(ids: list[int], added: list[int], is_prompt: bool) -> slice:
    """The part of `ids` to run. `added` marks the special tokens that the tokenizer put in.

    Those at either end are left out if the text has them already, as a rendered chat template has
    its start token. Those at the end of a prompt are always left out.
    """
    if 0 not in added or len(added) != len(ids):
        return slice(0, None)
    before, after = added.index(0), added[::-1].index(0)
    stop = len(ids) - after
    starts_twice = ids[:before] == ids[before : 2 * before]
    ends_twice = ids[stop:] == ids[stop - after : stop]
    return slice(before if starts_twice else 0, stop if is_prompt or ends_twice else None)


def continuation(tokenizer: Any, prompt: Sequence[int], new: Sequence[int]) -> str:
    """The text that `new` adds to `prompt`. Decoded alone, it could lose its leading space."""
    prompt = [token for token in prompt if token >= 0]  # some models mark images with negative ids
    before: str = tokenizer.decode(prompt, skip_special_tokens=True)
    whole: str = tokenizer.decode([*prompt, *new], skip_special_tokens=True)
    if whole.startswith(before):
        return whole[len(before) :]
    return str(tokenizer.decode(new, skip_special_tokens=True))  # the prompt ends mid-character


def token_text(tokenizer: Any, token: int) -> str:
    """The text of one token, with any leading space, which it could lose if decoded alone."""
    once, twice = tokenizer.decode([token]), tokenizer.decode([token, token])
    return str(twice[len(once) :] if twice.startswith(once) else once)


def _tokens_of_span(entry: Any, text: Text, encoded: Any, row: int) -> tuple[int, ...]:
    """The token indices in `text` that a substring, a pattern or a pair of those covers."""
    if not getattr(encoded, "encodings", None):
        raise InputError("this tokenizer gives no character offsets. Give token indices instead.")
    sentences = [text] if isinstance(text, str) else list(text)
    encoding = encoded.encodings[row]
    tokens: list[dict[int, tuple[int, int]]] = [{} for _ in sentences]
    offsets = encoding.offsets
    for index, sentence_id in enumerate(encoding.sequence_ids):
        if sentence_id is not None:
            tokens[sentence_id][index] = offsets[index]
    if isinstance(entry, Characters):
        inside = [
            index
            for index, (token_start, token_stop) in tokens[0].items()
            if any(token_start < stop and token_stop > start for start, stop in entry.ranges)
        ]
        return tuple(inside)
    with_offsets = list(zip(sentences, tokens, strict=True))
    if not isinstance(entry, tuple):
        return _only_match(entry, with_offsets)
    if len(entry) != len(with_offsets) or not all(
        part is None or is_search(part) for part in entry
    ):
        raise InputError(
            f"the tuple {entry!r} must hold a substring or None for each sentence of a pair. "
            "Use a list for one entry a row."
        )
    return tuple(
        index
        for part, sentence in zip(entry, with_offsets, strict=True)
        if part is not None
        for index in _only_match(part, [sentence])
    )


def _only_match(
    span: str | re.Pattern[str] | Occurrence,
    sentences: list[tuple[str, dict[int, tuple[int, int]]]],
) -> tuple[int, ...]:
    """The tokens of the one match of `span`. Whole words win over parts of words."""
    search, number = (span.text, span.number) if isinstance(span, Occurrence) else (span, None)
    patterns = [search]
    if isinstance(search, str):
        patterns = [re.escape(search)]
        if search == search.strip():
            patterns.insert(0, rf"(?<!\w){re.escape(search)}(?!\w)")
    shown = " / ".join(repr(sentence) for sentence, _ in sentences)
    for pattern in patterns:
        matches = [
            (match, tokens)
            for sentence, tokens in sentences
            for match in re.finditer(pattern, sentence)
            if match.group()
        ]
        if matches:
            break
    else:
        raise InputError(f"{search!r} is not in {shown}.")
    times = "once" if len(matches) == 1 else f"{len(matches)} times"
    if number is None and len(matches) > 1:
        raise InputError(
            f"{search!r} occurs {times} in {shown}. Say which with a longer text",
            PythonOnly(", an iv.Occurrence, a compiled regular expression or token indices"),
            ". For a file of pairs, give ",
            Argument("occurrence", "last"),
            " or the like.",
        )
    if number is not None and abs(number) > len(matches):
        raise InputError(f"{search!r} occurs {times} in {shown}, so it has no occurrence {number}.")
    if number is None:
        match, tokens = matches[0]
    else:
        match, tokens = matches[number - 1 if number > 0 else number]
    inside = {
        index: (start, stop)
        for index, (start, stop) in tokens.items()
        if start < match.end() and stop > match.start()
    }
    if not inside:
        raise InputError(f"{search!r} covers no token of {shown}.")
    starts, stops = zip(*inside.values(), strict=True)
    covered = match.string[min(starts) : max(stops)]
    if len(covered.strip()) > len(match.group().strip()):
        raise InputError(
            f"{search!r} starts or ends inside a token of {shown}. "
            f"The tokens that hold it spell {covered.strip()!r}: use that."
        )
    return tuple(inside)
