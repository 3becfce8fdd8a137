"""One interchange intervention and its expected result."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

from intervene.errors import InputError


@dataclass(frozen=True, init=False, repr=False)
class AnyOf:
    """A label that has several forms. Any of them counts, and their probabilities add.

    Args:
        answers: Each is text, a class, a token id or a list of token ids.

    Example:
        >>> iv.Example("Boston is in", {}, iv.AnyOf(" America", " the USA")).label
        AnyOf(' America', ' the USA')
    """

    answers: tuple[Any, ...]

    def __init__(self, *answers: Any) -> None:
        if not answers or any(isinstance(answer, AnyOf) for answer in answers):
            raise InputError("AnyOf takes one plain answer or more, as in AnyOf(' USA', ' US').")
        object.__setattr__(self, "answers", answers)

    def __repr__(self) -> str:
        return f"AnyOf({', '.join(map(repr, self.answers))})"


@dataclass(frozen=True)
class Example:
    """A base input, a source for each variable to swap, and the label that should follow.

    An example describes one interchange intervention: the model runs on the base, with each named
    variable set to the value that it takes on that variable's source.

    Args:
        base: One unbatched input: a string, a pair of strings, a tensor, or a tuple or mapping of
            tensors. Wrap it in `iv.Batch` to name spans.
        sources: An input of the same form for each variable that this example swaps. Leave it out
            if there is none, as in `iv.Example(prompt, label=answer)`.
        label: The causal model's output after the swap: a class index, a token id, a class name,
            answer text, or an `AnyOf` of those. For `squared_error` or a custom metric, it may be
            any number or tensor. An `iv.Judge` needs none.
        base_label: The causal model's output with no swap. It tells `evaluate` whether the swap
            changes the label.
        choices: The answers that accuracy chooses among, in place of the whole vocabulary. Beside a
            label that is a float, they are the two whose logit difference it is the target for.
        info: Anything about the example, by which results can be broken down. The keys `"X"` and
            `"source_X"` hold the values of a variable `X` in the base and in its source.
        origin: What errors call this example in place of its index, such as `"row 5 of a.csv"`.

    Example:
        >>> example = iv.Example("The keys", {"number": "The key"}, " is", base_label=" are")
        >>> example.sources["number"], example.label
        ('The key', ' is')
    """

    base: Any
    sources: Mapping[str, Any] = field(default_factory=dict)
    label: Any = None
    _: KW_ONLY
    base_label: Any = None
    choices: Sequence[Any] | None = field(default=None, repr=False)
    info: Mapping[str, Any] = field(default_factory=dict, repr=False)
    origin: str | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.sources, Mapping):
            raise InputError(
                "sources must map variables to inputs, as in sources={'X': source}. With no "
                "source, write iv.Example(prompt, label=answer) or iv.Example(prompt, {}, answer)."
            )
        if not isinstance(self.info, Mapping):
            raise InputError(f"info must be a dict, as in {{'kind': 'pp'}}, not {self.info!r:.60}.")
        choices = self.choices
        is_list = isinstance(choices, list | tuple | range) and len(choices) > 1
        if choices is not None and not is_list:
            raise InputError(f"choices must list two answers or more, not {choices!r:.60}.")


def without_sources(examples: Iterable[Example]) -> list[Example]:
    """The examples, for a run that swaps nothing."""
    return [replace(example, sources={}) for example in examples]


def forms_of(answer: Any) -> tuple[Any, ...]:
    """The forms of an `AnyOf`, or else the answer itself."""
    return answer.answers if isinstance(answer, AnyOf) else (answer,)


def labels_of(example: Example) -> list[Any]:
    """Each form of the label, and of the base label if there is one."""
    labels = [label for label in (example.label, example.base_label) if label is not None]
    return [form for label in labels for form in forms_of(label)]


def answers_of(example: Example) -> list[Any]:
    """Each form of the labels and of the choices."""
    choices = [form for choice in example.choices or () for form in forms_of(choice)]
    return labels_of(example) + choices


def with_answers(example: Example, change: Callable[[Any], Any]) -> Example:
    """`example` with `change` applied to each form of its labels and its choices."""

    def changed(answer: Any) -> Any:
        if isinstance(answer, AnyOf):
            return AnyOf(*map(change, answer.answers))
        return None if answer is None else change(answer)

    choices = None if example.choices is None else [changed(choice) for choice in example.choices]
    return replace(
        example,
        label=changed(example.label),
        base_label=changed(example.base_label),
        choices=choices,
    )
