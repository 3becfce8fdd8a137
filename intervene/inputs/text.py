"""Tokenising text, and finding spans in it."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from intervene.errors import InputError
from intervene.inputs.batch import is_search
from intervene.inputs.tokens import TokenRow

Text = str | tuple[str, str]


class _Chat(str):
    """A rendered conversation, which already has its special tokens."""


def rendered(tokenizer: Any, value: Any) -> Any:
    """`value`, with a conversation, or each of a list of them, written out by the chat template."""
    if not isinstance(value, list) or not value:
        return value
    if not all(isinstance(turn, Mapping) and "role" in turn for turn in value):
        return [rendered(tokenizer, item) for item in value]
    if not getattr(tokenizer, "chat_template", None):
        raise InputError("A conversation needs a tokenizer that has a chat template.")
    answering = value[-1]["role"] == "assistant"
    return _Chat(
        tokenizer.apply_chat_template(
            value,
            tokenize=False,
            add_generation_prompt=not answering,
            continue_final_message=answering,
        )
    )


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
) -> list[TokenRow]:
    """Tokenise each text on its own, with no padding or truncation. `who` names one in errors."""
    if tokenizer is None:
        raise InputError("Text needs a tokenizer: iv.IntervenableModel(net, tokenizer=tok).")
    distinct = list(dict.fromkeys(texts))
    if any(isinstance(t, tuple) for t in distinct) and not getattr(tokenizer, "sep_token", None):
        warnings.warn(
            "A tuple of two strings is one sentence pair, and this tokenizer has no separator to "
            "put between them. For two rows, use a list.",
            stacklevel=4,
        )
    place = {text: index for index, text in enumerate(distinct)}
    if len(kinds := {isinstance(text, _Chat) for text in texts}) > 1:
        raise InputError("Some inputs are conversations and others are not. Use one form for all.")
    options = {"add_special_tokens": False} if True in kinds else {}
    encoded = tokenizer(distinct, padding=False, truncation=False, **options)
    names = [name for name in ("input_ids", "token_type_ids") if name in encoded]
    fields = [{name: tuple(encoded[name][i]) for name in names} for i in range(len(distinct))]
    rows = []
    for index, (text, given) in enumerate(zip(texts, spans, strict=True)):
        found = dict(given)
        for name, entry in given.items():
            if is_search(entry):
                try:
                    found[name] = _find(entry, text, encoded, place[text])
                except InputError as error:
                    raise InputError(f"Span {name!r} of {who(index)}: {error}") from None
        own = fields[place[text]]
        if not own["input_ids"]:
            raise InputError(f"The text of {who(index)} is empty: {text!r} has no tokens.")
        rows.append(TokenRow(own, len(own["input_ids"]), found))
    return rows


def _find(entry: Any, text: Text, encoded: Any, row: int) -> tuple[int, ...]:
    if not getattr(encoded, "encodings", None):
        raise InputError("this tokenizer gives no character offsets. Give token indices instead.")
    sentences = [text] if isinstance(text, str) else list(text)
    encoding = encoded.encodings[row]
    tokens: list[dict[int, tuple[int, int]]] = [{} for _ in sentences]
    for index, (owner, offset) in enumerate(
        zip(encoding.sequence_ids, encoding.offsets, strict=True)
    ):
        if owner is not None:
            tokens[owner][index] = offset
    both = list(zip(sentences, tokens, strict=True))
    if not isinstance(entry, tuple):
        return _only_match(entry, both)
    if len(entry) != len(both) or not all(part is None or is_search(part) for part in entry):
        raise InputError(
            f"the tuple {entry!r} must hold a substring or None for each sentence of a pair. "
            "Use a list for one entry a row."
        )
    return tuple(
        index
        for part, sentence in zip(entry, both, strict=True)
        if part is not None
        for index in _only_match(part, [sentence])
    )


def _only_match(
    search: str | re.Pattern[str], sentences: list[tuple[str, dict[int, tuple[int, int]]]]
) -> tuple[int, ...]:
    """The tokens of the one match of `search`. Whole words win over parts of words."""
    patterns = [search]
    if isinstance(search, str):
        patterns = [rf"(?<!\w){re.escape(search.strip())}(?!\w)", re.escape(search)]
        patterns = patterns if search == search.strip() else patterns[1:]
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
    if len(matches) > 1:
        raise InputError(
            f"{search!r} occurs {len(matches)} times in {shown}. Say which with a longer "
            "substring, a compiled regular expression or token indices."
        )
    match, tokens = matches[0]
    inside = {i: (a, b) for i, (a, b) in tokens.items() if a < match.end() and b > match.start()}
    if not inside:
        raise InputError(f"{search!r} covers no token of {shown}.")
    covered = match.string[min(inside.values())[0] : max(b for _, b in inside.values())]
    if len(covered.strip()) > len(match.group().strip()):
        raise InputError(
            f"{search!r} starts or ends inside a token of {shown}. "
            f"The tokens that hold it spell {covered.strip()!r}: use that."
        )
    return tuple(inside)
