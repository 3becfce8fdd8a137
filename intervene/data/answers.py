"""The answers that an example compares: its label, its base label and its choices.

An answer of several tokens is scored with its earlier tokens appended to the prompt. Answers that
begin differently need a run each. Each further run is an extra example, in no split.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from intervene.architectures.network import Network
from intervene.data.examples import AnyOf, Example
from intervene.data.labels import encode, is_id_list
from intervene.errors import InputError
from intervene.utils.activations import Ints
from intervene.utils.indexing import to_python

TokenIds = tuple[int, ...]
Forms = tuple[TokenIds, ...]  # the token ids of each form of one answer
LABEL, BASE_LABEL, FIRST_OTHER_CHOICE = 0, 1, 2


class Candidate(NamedTuple):
    """One form of one answer.

    Attributes:
        answer: `LABEL`, `BASE_LABEL`, or the number of another choice. The forms of an `AnyOf`
            share it.
        run: The example, perhaps an extra one, whose run predicts `tokens`.
    """

    answer: int
    tokens: TokenIds
    run: int


@dataclass
class Answers:
    """The encoded labels of some examples, followed by those of their extra examples.

    Attributes:
        labels: The targets of each example: those of the first form of its label.
        base_labels: The same for its `base_label`, or `[-1]` if that is missing or is no class.
        changes: As in `EncodedDataset`.
        candidates: For each example but the extra ones, all the answers that it compares.
        label_forms: For each of those, every form of its label. `candidates` leaves out a form
            that only goes on from another.
        extras: For each of those, its extra examples.
        parents: For each extra example, the one that it belongs to.
        has_choices: Whether any label is an `AnyOf`, or is judged among choices.
        lists_choices: Whether any is judged among choices.
        base_label_forms: For each example whose `base_label` has several forms, those forms.
        choice_places: For each example with choices, the place among them of each answer.
    """

    labels: list[list[Any]] = field(default_factory=list)
    base_labels: list[list[int]] = field(default_factory=list)
    changes: list[int] = field(default_factory=list)
    candidates: list[list[Candidate]] = field(default_factory=list)
    label_forms: list[list[list[Any]]] = field(default_factory=list)
    extras: list[list[int]] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    has_choices: bool = False
    lists_choices: bool = False
    base_label_forms: dict[int, Forms] = field(default_factory=dict)
    choice_places: dict[int, list[int]] = field(default_factory=dict)

    def extras_of(self, examples: Ints) -> tuple[Ints, Ints]:
        """The extra examples of `examples`, and for each the place of its parent among them."""
        pairs = []
        for place, example in enumerate(examples.tolist()):
            pairs += [(extra, place) for extra in self.extras[example]]
        extras, places = np.array(pairs, dtype=np.int64).reshape(-1, 2).T
        return extras, places

    @cached_property
    def pairs(self) -> Ints | None:
        """`[examples, 2]`: the tokens of `LABEL` and `BASE_LABEL`, if each is always just one."""
        pairs = []
        for candidates in self.candidates:
            pair = sorted(form for form in candidates if form.answer < FIRST_OTHER_CHOICE)
            if [(form.answer, len(form.tokens)) for form in pair] != [(LABEL, 1), (BASE_LABEL, 1)]:
                return None
            pairs.append([form.tokens[0] for form in pair])
        return np.array(pairs, dtype=np.int64)

    @cached_property
    def longest_label(self) -> int:
        """The most tokens that any form of any label has."""
        return max(len(form) for forms in self.label_forms for form in forms)


def encode_answers(
    network: Network,
    examples: Sequence[Example],
    prompts: Sequence[Any],
    name: Callable[[int, str], str],
    *,
    with_base_labels: bool,
    at_masks: bool,
) -> Answers:
    """Encode all that `examples` compare. `name(example, field)` names a field in errors.

    Args:
        with_base_labels: Whether a metric scores the base labels.
        at_masks: Whether all the tokens of an answer are predicted in one run, at mask tokens.
    """
    answers = Answers()
    for index, (example, prompt) in enumerate(zip(examples, prompts, strict=True)):
        forms_of = partial(_forms, network, prompt, at_masks)
        label_forms = forms_of(example.label, name(index, "label"))
        label = _shortest(label_forms)
        base_label = []
        if example.base_label is not None:
            base_label = _shortest(forms_of(example.base_label, name(index, "base_label")))
        answers.label_forms.append(label_forms)
        answers.labels.append(label[0])
        answers.base_labels.append(base_label[0] if _are_classes(base_label) else [-1])
        answers.changes.append(int(not _overlap(label, base_label)) if base_label else -1)
        answers.has_choices |= len(label_forms) > 1 or example.choices is not None
        answers.lists_choices |= example.choices is not None
        if len(base_label) > 1:
            answers.base_label_forms[index] = tuple(map(tuple, base_label))

        who = name(index, "choices")
        choices = [_shortest(forms_of(choice, who)) for choice in example.choices or ()]
        if not all(map(_are_classes, choices)):
            raise InputError(f"{who} must be text, classes or token ids.")
        compared = [label, base_label if with_base_labels else []]
        if not _are_classes(label):  # a number is the target for the difference of two choices
            if choices and (len(choices) != 2 or _overlap(*choices)):
                raise InputError(f"{who} must be two different answers, as the label is a number.")
            compared = choices
        elif choices:
            _require_distinct(choices, who)
            for part, forms in (("label", label), ("base_label", base_label)):
                if forms:
                    _require_among(forms, choices, name(index, part), getattr(example, part))
            others = [place for place, choice in enumerate(choices) if not _overlap(label, choice)]
            compared += [choices[place] for place in others]
            of_label = next(place for place in range(len(choices)) if place not in others)
            answers.choice_places[index] = [of_label, of_label, *others]
        _add_candidates(answers, compared, len(examples), needs_runs=not at_masks)
    for parent, extras in enumerate(answers.extras):
        # The candidates are sorted longest first, so this keeps the longest of each run.
        longest = {form.run: form.tokens for form in reversed(answers.candidates[parent])}
        for extra in extras:
            answers.labels.append(list(longest[extra]))
            answers.base_labels.append([-1])
            answers.changes.append(answers.changes[parent])
    return answers


def _add_candidates(
    answers: Answers, compared: list[list[list[Any]]], count: int, *, needs_runs: bool
) -> None:
    """Add the candidates of the next example, out of `count` examples in all.

    Each form gets a run in which all of its tokens but the last are appended to the prompt. Where
    no run so far has those, an extra example is added.
    """
    index = len(answers.extras)
    candidates, extras = [], []
    forms = [
        (answer, tuple(form))
        for answer, answer_forms in enumerate(compared)
        if _are_classes(answer_forms)
        for form in answer_forms
    ]
    # A run predicts the token after each beginning of the tokens that are appended to its prompt.
    counts = {len(tokens) - 1 for _, tokens in forms}
    run_after = dict.fromkeys(_beginnings(answers.labels[index], counts), index)
    for answer, tokens in sorted(forms, key=lambda form: -len(form[1])):
        run = run_after.get(tokens[:-1]) if needs_runs else index
        if run is None:
            run = count + len(answers.parents)
            answers.parents.append(index)
            extras.append(run)
            for beginning in _beginnings(tokens, counts):
                run_after.setdefault(beginning, run)
        candidates.append(Candidate(answer, tokens, run))
    answers.candidates.append(candidates)
    answers.extras.append(extras)


def _beginnings(tokens: Sequence[int], counts: set[int]) -> list[TokenIds]:
    """The first tokens of `tokens`, for each of `counts` that is less than all of them."""
    return [tuple(tokens[:count]) for count in counts if count < len(tokens)]


def _forms(network: Network, prompt: Any, at_masks: bool, answer: Any, who: str) -> list[list[Any]]:
    """The targets of each form of `answer`."""
    if not isinstance(answer, AnyOf):
        if at_masks and is_id_list(to_python(answer)):
            return [list(to_python(answer))]  # There is a token id for each mask.
        return [encode(network, answer, prompt, who)]
    forms = [_forms(network, prompt, at_masks, form, who)[0] for form in answer.answers]
    if not _are_classes(forms):
        raise InputError(
            f"{who} is {answer!r}, but an AnyOf holds only text, classes or token ids. "
            "For a list of answers, write iv.AnyOf(*answers)."
        )
    return [list(form) for form in dict.fromkeys(map(tuple, forms))]


def _shortest(forms: list[list[Any]]) -> list[list[Any]]:
    """`forms`, less any that goes on from another: p(" New") includes p(" New York")."""
    if len(forms) == 1:
        return forms
    distinct = _as_set(forms)
    counts = {len(form) for form in forms}
    return [form for form in forms if distinct.isdisjoint(_beginnings(form, counts))]


def _as_set(forms: list[list[Any]]) -> set[TokenIds]:
    return {tuple(form) for form in forms}


def _are_classes(forms: list[list[Any]]) -> bool:
    return bool(forms) and all(type(form[0]) is int for form in forms)


def _overlap(first: list[list[Any]], second: list[list[Any]]) -> bool:
    """Whether two answers have a form in common."""
    if _are_classes(first) and _are_classes(second):
        return not _as_set(first).isdisjoint(_as_set(second))
    return any(
        np.array_equal(first_form[0], second_form[0])
        for first_form in first
        for second_form in second
    )


def can_be_choices(answers: Sequence[Sequence[Sequence[int]]]) -> bool:
    """Whether no form of any of `answers` equals or begins a form of another."""
    try:
        _require_distinct(answers, "")
    except InputError:
        return False
    return True


def _require_distinct(choices: Sequence[Sequence[Sequence[int]]], who: str) -> None:
    place_of: dict[TokenIds, int] = {}
    for place, choice in enumerate(choices):
        for form in choice:
            earlier = place_of.setdefault(tuple(form), place)
            if earlier != place:
                raise InputError(f"In {who}, choices {earlier} and {place} have the same tokens.")
    counts = {len(tokens) for tokens in place_of}
    for tokens, place in place_of.items():
        for beginning in _beginnings(tokens, counts):
            if beginning in place_of:
                raise InputError(
                    f"In {who}, the tokens of choice {place} begin with all those of choice "
                    f"{place_of[beginning]}, so it can never be the likelier. End each with a "
                    "mark, such as a full stop."
                )


def _require_among(
    forms: list[list[Any]], choices: list[list[list[Any]]], who: str, answer: Any
) -> None:
    answer_forms = _as_set(forms) if _are_classes(forms) else set()
    matching = [choice for choice in choices if not answer_forms.isdisjoint(_as_set(choice))]
    if not matching:
        hint = ""
        if type(answer) is int:
            hint = f" Give the choice itself, or for a numeric target a float, as in {answer}.0."
        raise InputError(f"{who}, {answer!r}, is not among its choices.{hint}")
    if any(tuple(form) not in answer_forms for choice in matching for form in choice):
        # One form would compete with the sum over all the forms of each other choice.
        raise InputError(f"{who}, {answer!r}, is only part of a choice. Give that whole AnyOf.")
