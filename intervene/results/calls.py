"""How a result came about, as plain text that a report can show."""

import functools
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple, ParamSpec, TypeVar

from intervene.data.causal.data import Counterfactuals
from intervene.data.examples import Example, forms_of
from intervene.inputs.batch import as_batch
from intervene.inputs.images.reading import is_image_prompt
from intervene.interventions.edit import Edit
from intervene.interventions.intervention import Intervention
from intervene.model import IntervenableModel
from intervene.sites import Site

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_KEPT_EXAMPLES, _LISTED = 8, 32
_CHANGE_NO_RESULT = ("self", "out", "progress", "cache", "budget", "distributed")


class ExampleText(NamedTuple):
    """An example's base, its sources and the forms of its label."""

    base: str
    sources: dict[str, str]
    label: list[str]


@dataclass(frozen=True)
class Call:
    """One call of an analysis. It holds neither the model nor the data.

    Attributes:
        settings: The model's name and dtype, and each argument that could change the result.
        examples: The first of those that were scored, if they were a list of texts.
    """

    analysis: str
    settings: dict[str, str]
    examples: list[ExampleText]


def recorded(analysis: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Make an analysis leave its `Call` on its result, as `_call`."""
    signature = inspect.signature(analysis)

    @functools.wraps(analysis)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        result = analysis(*args, **kwargs)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = dict(bound.arguments)
        for name, parameter in signature.parameters.items():
            if parameter.default is False and given[name] is False:
                del given[name]  # a feature that was not asked for
        given |= given.pop("options", {})
        scored = given.get("test", given.get("examples"))
        call = Call(analysis.__name__, _settings(given), _first_examples(scored))
        object.__setattr__(result, "_call", call)  # most results are frozen
        return result

    return run


def prompt_text(prompt: Any) -> str:
    """A text, a pair of texts, an image with a text or a conversation, for a reader; else `""`."""
    inputs = as_batch(prompt).inputs
    if is_image_prompt(inputs):
        image, text = inputs if isinstance(inputs, tuple) else (inputs, "")
        return f"[{getattr(image, 'name', 'image')}] {text}"
    if isinstance(inputs, list | tuple):
        return "\n".join(filter(None, map(_part_text, inputs)))
    return inputs if isinstance(inputs, str) else ""


def _part_text(part: Any) -> str:
    """One text of a pair, one turn of a conversation, or one part of a turn."""
    if not isinstance(part, Mapping):
        return part if isinstance(part, str) else ""
    if "role" in part:
        return f"{part['role']}: {prompt_text(part.get('content') or '')}"
    return prompt_text(part["text"]) if "text" in part else f"[{part.get('type')}]"


def _settings(given: Mapping[str, Any]) -> dict[str, str]:
    settings: dict[str, str] = {}
    for name, value in given.items():
        if isinstance(value, IntervenableModel):
            settings |= _of_model(value)
        elif value is not None and name not in _CHANGE_NO_RESULT:
            settings[name] = _described(value)
    return settings


def _of_model(model: IntervenableModel) -> dict[str, str]:
    name = getattr(getattr(model.net, "config", None), "name_or_path", "")
    settings = {"model": str(name or type(model.net).__name__)}
    if (weight := next(model.net.parameters(), None)) is not None:
        settings |= {
            "dtype": str(weight.dtype).removeprefix("torch."),
            "device": str(weight.device),
        }
    if options := model._network.collator.chat_options:
        settings["chat options"] = _described(options)
    return settings


def _described(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str | numbers.Number | Site | Intervention):
        return str(value)
    if isinstance(value, Edit):
        return value._summary
    if isinstance(value, Counterfactuals) or _is_list_of_examples(value):
        return f"{len(value):,} examples"
    if isinstance(value, Mapping) and len(value) <= _LISTED:
        return ", ".join(f"{key}: {_described(part)}" for key, part in value.items())
    is_short = isinstance(value, list | tuple | range) and len(value) <= _LISTED
    if is_short and all(_is_a_setting(part) for part in value):
        return ", ".join(map(_described, value))
    if isinstance(value, Sized) and getattr(value, "ndim", None) != 0:
        return f"{len(value):,} entries"
    name = getattr(value, "name", None) or getattr(value, "__name__", "")
    return name if isinstance(name, str) and name.isidentifier() else "your own"


def _is_a_setting(value: Any) -> bool:
    """Whether `value` is short enough to list, as a prompt or a row of data is not."""
    if isinstance(value, str):
        return " " not in value
    return isinstance(value, numbers.Number | Site | Edit) or callable(value)


def _is_list_of_examples(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], Example)


def _first_examples(examples: Any) -> list[ExampleText]:
    if not (isinstance(examples, list | tuple) and _is_list_of_examples(examples)):
        return []
    texts = [
        ExampleText(
            prompt_text(example.base),
            {name: prompt_text(source) for name, source in example.sources.items()},
            [] if example.label is None else list(map(str, forms_of(example.label))),
        )
        for example in examples[:_KEPT_EXAMPLES]
    ]
    return texts if all(text.base for text in texts) else []
