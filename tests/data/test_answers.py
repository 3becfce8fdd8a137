"""Choices and `AnyOf` labels that could not be scored fairly are errors."""

import pytest

import intervene as iv
from tests.support.metrics_by_hand import setup

PETS = [" cat", " dog"]


@pytest.mark.parametrize(
    ("label", "options", "message"),
    [
        (" bird", {"choices": PETS}, r"test\[0\].label, ' bird', is not among its choices"),
        (" cat", {"choices": PETS, "base_label": " a"}, "base_label, ' a', is not among"),
        (1, {"choices": PETS}, "Give the choice itself, or for a numeric target a float"),
        (" cat", {"choices": [" cat", " dog", " cat"]}, "choices 0 and 2 have the same tokens"),
        (" red", {"choices": [" red", " red cat"]}, "choice 1 begin with all those of choice 0"),
        (" a", {"choices": [iv.AnyOf(" dog", " a mat"), " a"]}, "choice 0 begin with all those"),
        (" cat", {"choices": [iv.AnyOf(*PETS), " bird"]}, "only part of a choice"),
        (" cat", {"choices": [" cat", 0.5]}, "choices must be text, classes or token ids"),
        (" cat", {"choices": [" cat", None]}, "choices is None"),
        (" cat", {"choices": [" cat", ""]}, "has no tokens"),
        (0.5, {"choices": [*PETS, " bird"]}, "must be two different answers"),
        (0.5, {"choices": [" cat", " cat"]}, "must be two different answers"),
        (iv.AnyOf(0.5, 1.5), {}, "an AnyOf holds only text, classes or token ids"),
    ],
)
def test_answers_that_cannot_be_compared(label, options, message):
    example = iv.Example("the big", {}, label, **options)
    with pytest.raises(iv.InputError, match=message):
        iv.evaluate(setup("gpt2").model, None, [example], progress=False)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: iv.AnyOf(), "one plain answer or more"),
        (lambda: iv.AnyOf(iv.AnyOf(" a"), " b"), "one plain answer or more"),
        (lambda: iv.Example("a", {}, " cat", choices=" cat"), "two answers or more"),
        (lambda: iv.Example("a", {}, " cat", choices=[" cat"]), "two answers or more"),
        (lambda: iv.Example("a", {}, " cat", info="pp"), "info must be a dict"),
    ],
)
def test_malformed_fields(make, message):
    with pytest.raises(iv.InputError, match=message):
        make()


def test_a_label_changes_only_if_it_shares_no_form_with_the_base_label():
    pairs = [(iv.AnyOf(*PETS), " dog"), (iv.AnyOf(*PETS), " bird"), (" red", " red cat")]
    examples = [iv.Example("the big", {}, label, base_label=old) for label, old in pairs]
    result = iv.evaluate(setup("gpt2").model, None, examples, metric="probability", progress=False)
    assert result.changed.count == 2
    assert result.changed.value == pytest.approx(result.scores[1:].mean().item())
