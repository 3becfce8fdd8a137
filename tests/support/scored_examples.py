"""Examples with each kind of answer, and their scores by hand."""

import functools
from dataclasses import replace

import torch

import intervene as iv
from tests.support.metrics_by_hand import setup

PETS, PLACES = iv.AnyOf(" cat", " red dog"), iv.AnyOf(" tree", " red house", " big mat")
# For each kind of answer: (label, base_label, choices), which the examples take in turn.
ANSWERS = {
    "one token": [(" cat", " dog", None), (" ran", " ran", None), (" mat", " a", None)],
    "several tokens": [
        (" big red cat", " dog", None),
        (" cat", " small blue dog", None),
        (" red cat", " red dog", None),
        (" red", " red bird sat", None),
        (" a tree", " the big house", None),
    ],
    "choices": [
        (" cat", " dog", [" dog", " cat"]),
        (" dog", " cat", [" dog", " cat", " bird"]),
        (" on", " over", [" on", " over"]),
    ],
    "long choices": [
        (" red cat", " dog", [" dog", " red cat", " red bird sat", " a big tree"]),
        (" dog", " red cat", [" red cat", " dog"]),
        (" a mat", " the mat", [" a mat", " the mat", " a house"]),
    ],
    "any of": [
        (PETS, PLACES, None),
        (PLACES, PETS, [PETS, PLACES, " bird"]),
        (iv.AnyOf(" red", " red cat", " dog", " dog"), iv.AnyOf(" a mat", " a"), None),
        (" cat", iv.AnyOf(" dog", " bird"), None),
    ],
    "numbers": [(1.5, None, [" cat", " dog"]), (-0.25, None, [" on", " a"])],
    "numbers, long choices": [
        (1.5, None, [" cat", " big red dog"]),
        (-0.25, None, [" a mat", " the tree"]),
        (0.0, None, [PETS, " bird"]),
    ],
    "two masks": [
        (" red cat", " a dog", None),
        (" a dog", " a cat", [" a cat", " a dog", " the mat"]),
    ],
    "classes": [("yes", "no", None), (3, 1, None), (2, "yes", None)],
    "some classes": [
        ("yes", "no", ["no", "yes"]),
        (iv.AnyOf(0, 3), 1, [iv.AnyOf(0, 3), 1, 2]),
        (iv.AnyOf("maybe", "always"), "no", None),
    ],
    "numbers, classes": [(1.5, None, ["yes", "no"]), (-2.0, None, [4, 2])],
}
CLOSE = {"atol": 1e-4, "rtol": 2e-4}


@functools.cache
def examples_of(name, kind):
    """One in three gets the label that the edited model gives, so that accuracy is not all 0."""
    by_hand, answers, examples = setup(name), ANSWERS[kind], []
    masks = 2 if kind == "two masks" else 1
    for at, example in enumerate(by_hand.prompts(7, masks)):
        label, base_label, choices = answers[at % len(answers)]
        example = replace(example, label=label, base_label=base_label, choices=choices)
        if at % 3 == 0 and not isinstance(label, float):
            example = replace(example, label=likeliest(by_hand, example))
        examples.append(example)
    return examples


@torch.no_grad()
def likeliest(by_hand, example):
    if example.choices:
        each = [by_hand.metrics(replace(example, label=x))["probability"] for x in example.choices]
        return example.choices[each.index(max(each))]
    if by_hand.classifies:
        return by_hand.logits(example, [0], True).argmax().item()
    ids = []
    for step in range(len(by_hand.forms(example.label)[0])):
        ids.append(by_hand.logits(example, [*ids, 0], True)[step].argmax().item())
    return iv.AnyOf(" the house", ids) if isinstance(example.label, iv.AnyOf) else ids


@functools.cache
@torch.no_grad()
def expected_of(name, kind, edited=True):
    return setup(name).table(examples_of(name, kind), edited)
