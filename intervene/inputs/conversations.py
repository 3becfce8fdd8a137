"""Writing a conversation out as text, with the spans of any filled templates in its turns."""

import datetime
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from intervene.errors import Argument, InputError
from intervene.inputs.batch import Batch, Characters
from intervene.inputs.images.reading import GivenImage, is_image_prompt
from intervene.inputs.template import Template

# A chat template gets this for today's date, so that a conversation has the same tokens on any
# day. It is the date that Llama 3.1's template prints.
_CHAT_DATE = datetime.datetime(2024, 7, 26)
# Unicode keeps these two for a program's own use, so no text has them. They enclose a span's name.
_MARK = re.compile("\ufdd0(.*?)\ufdd1")
_NEEDS_PROCESSOR = "An image needs a processor: iv.IntervenableModel(net, processor=processor)."
_SET_BY_US = ("messages", "add_generation_prompt")


class Chat(str):
    """A rendered conversation, which already has its special tokens."""

    spans: Mapping[str, Characters]
    images: Sequence[GivenImage] = ()


def template_reads(tokenizer: Any, option: str) -> bool:
    """Whether the tokenizer's chat template has a variable of that name."""
    templates = getattr(tokenizer, "chat_template", None) or ""
    texts = templates.values() if isinstance(templates, Mapping) else [templates]
    code = " ".join(part for text in texts for part in re.findall(r"\{[{%].*?[%}]\}", text, re.S))
    return option not in _SET_BY_US and option in re.findall(r"\w+", code)


def checked_options(tokenizer: Any, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """A user's `chat_options`. A template would ignore in silence any that it does not read."""
    if not isinstance(options, Mapping | None):
        raise InputError(f"chat_options must be a dict, not {options!r:.60}.")
    for name in options or {}:
        if not template_reads(tokenizer, name):
            raise InputError(
                Argument("chat_options"),
                f" has {name!r}, which is not an option of this tokenizer's chat template.",
            )
    return dict(options or {})


def rendered(
    tokenizer: Any, options: Mapping[str, Any], value: Any, who: str = "the conversation"
) -> Any:
    """`value`, with a conversation, or each of a list of them, written out by the chat template.

    `tokenizer` may be a processor. An image, or an image and a text, is then a conversation too.
    """
    has_processor = hasattr(tokenizer, "image_processor")
    if is_image_prompt(value):
        if not has_processor:
            raise InputError(_NEEDS_PROCESSOR)
        image, text = value if isinstance(value, tuple) else (value, "")
        parts = [{"type": "image", "image": image}, {"type": "text", "text": text}]
        value = [{"role": "user", "content": parts}]
    if not isinstance(value, list) or not value:
        return value
    if not all(isinstance(turn, Mapping) and "role" in turn for turn in value):
        return [rendered(tokenizer, options, item, f"row {row}") for row, item in enumerate(value)]
    images: list[GivenImage] = []
    turns = [_without_images(turn, images, who) for turn in value]
    if images and not has_processor:
        raise InputError(_NEEDS_PROCESSOR)
    if has_processor:
        value = turns
    if not getattr(tokenizer, "chat_template", None) and not (images and len(value) == 1):
        raise InputError("A conversation needs a tokenizer that has a chat template.")
    plain = _with_texts(value, lambda filled: filled.inputs, who)
    marked = _with_texts(value, _marked, who)
    chat = Chat(_written_out(tokenizer, options, plain, who))
    chat.spans, chat.images = {}, images
    if has_processor and any(placeholder(tokenizer) in text for text in _texts_in(plain)):
        raise InputError(
            f"The text of {who} has {placeholder(tokenizer)}. Leave it out: an image brings one."
        )
    if marked != plain:
        # A chat template may trim, move or repeat a turn, so the spans go through it as marks.
        text, chat.spans = _without_marks(_written_out(tokenizer, options, marked, who))
        if text != chat:
            raise InputError(
                f"The chat template rewrites the slots of the template in {who}, so they cannot be "
                "found. Give the turn plain text, and name spans with iv.Batch(conversation, ...)."
            )
    return chat


def placeholder(processor: Any) -> str:
    """What stands for one image in a text."""
    return str(getattr(processor, "boi_token", None) or processor.image_token)


def _texts_in(turns: Sequence[Mapping[str, Any]]) -> list[str]:
    contents = [turn["content"] for turn in turns if isinstance(turn.get("content"), list)]
    parts = [part for content in contents for part in content if isinstance(part, Mapping)]
    return [str(part.get("text", "")) for part in parts]


def _without_images(turn: Mapping[str, Any], images: list[GivenImage], who: str) -> dict[str, Any]:
    """`turn` with its content as a list of parts. Its images are moved to `images`."""
    content = turn.get("content")
    if isinstance(content, str | Batch | Template):
        content = [{"type": "text", "text": content}]
    if not isinstance(content, list):
        return dict(turn)
    parts = []
    for part in content:
        if isinstance(part, Mapping) and part.get("type") == "image":
            given = [part[key] for key in ("image", "path", "url") if part.get(key) is not None]
            if not given:
                raise InputError(
                    f"A turn of {who} lacks its image: {{'type': 'image', 'image': x}}."
                )
            images.append(given[0])
            part = {"type": "image"}
        parts.append(part)
    return {**turn, "content": parts}


def _written_out(tokenizer: Any, options: Mapping[str, Any], turns: list[Any], who: str) -> str:
    if not getattr(tokenizer, "chat_template", None):  # one turn with images, for a base model
        return "".join(part.get("text", placeholder(tokenizer)) for part in turns[0]["content"])
    template = tokenizer.chat_template
    if hasattr(tokenizer, "get_chat_template"):
        template = tokenizer.get_chat_template(tools=options.get("tools"))
    elif isinstance(template, Mapping):
        template = template["default"]
    answering = turns[-1]["role"] == "assistant"
    try:
        text: str = tokenizer.apply_chat_template(
            turns,
            tokenize=False,
            add_generation_prompt=not answering,
            continue_final_message=answering,
            chat_template=_with_fixed_date(template),
            **options,
        )
    except Exception as error:  # a template is a program, and may raise anything
        roles = [turn["role"] for turn in turns]
        raise InputError(
            f"The chat template rejects {who}, whose roles are {roles}: {str(error).rstrip('.')}. "
            "Change its turns to suit tokenizer.chat_template."
        ) from error
    return text


def _with_fixed_date(template: str) -> str:
    """`template`, with the text of `_CHAT_DATE` in place of each call that asks for today's."""

    def fixed_date(call: re.Match[str]) -> str:
        quote, date_format = call.groups()
        return quote + _CHAT_DATE.strftime(date_format) + quote

    return re.sub(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", fixed_date, template)


def _with_texts(value: Any, write: Callable[[Batch], str], who: str) -> Any:
    """Turns, or a part of one, with what `write` gives in place of each filled template."""
    if isinstance(value, Mapping):
        return {key: _with_texts(part, write, who) for key, part in value.items()}
    if isinstance(value, list):
        return [_with_texts(part, write, who) for part in value]
    if isinstance(value, Template):
        raise InputError(f"A turn of {who} holds {value!r}. Call it first, to fill its slots.")
    if not isinstance(value, Batch):
        return value
    if not isinstance(value.inputs, str):
        raise InputError(f"A turn of {who} holds several prompts. Make a conversation for each.")
    if not all(isinstance(span, Characters) for span in value.spans.values()):
        raise InputError(
            f"A turn of {who} is an iv.Batch. Give it plain text or a filled iv.Template, and name "
            "other spans with iv.Batch(conversation, spans=...)."
        )
    return write(value)


def _marked(filled: Batch) -> str:
    """The text of a filled template, with a mark at both ends of each slot."""
    text: str = filled.inputs
    marks = []
    for name, span in filled.spans.items():
        for start, stop in span.ranges:
            marks += [(start, name), (stop, name)]
    for offset, name in sorted(marks, reverse=True):
        text = f"{text[:offset]}\ufdd0{name}\ufdd1{text[offset:]}"
    return text


def _without_marks(marked: str) -> tuple[str, dict[str, Characters]]:
    """The text between the marks, and the spans that they enclose."""
    text, *rest = _MARK.split(marked)
    ends: dict[str, list[int]] = {}
    for name, following in zip(rest[::2], rest[1::2], strict=True):
        ends.setdefault(name, []).append(len(text))
        text += following
    spans = {}
    for name, offsets in ends.items():
        starts, stops = offsets[::2], offsets[1::2]
        spans[name] = Characters(tuple(zip(starts, stops, strict=False)))
    return text, spans
