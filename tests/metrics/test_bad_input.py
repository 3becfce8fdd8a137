"""A metric that does not suit the examples or the model says why."""

import pytest
import torch

import intervene as iv
from tests.support import zoo
from tests.support.metrics_by_hand import setup

PETS = [" cat", " dog"]


def evaluate(model, examples, metric):
    return iv.evaluate(model, None, examples, metric=metric, replay=False, progress=False)


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        ("logodds", "or one of accuracy, .*log_odds.*; not 'logodds'"),
        (iv.Metric, "an instance of iv.Metric"),
        ([], "must list metrics of distinct names"),
        (["kl", "kl"], "must list metrics of distinct names"),
        (lambda logits, labels: logits, "one score for each label"),
    ],
)
def test_a_metric_that_is_none(metric, message):
    with pytest.raises(iv.InputError, match=message):
        evaluate(setup("gpt2").model, [iv.Example("the big", {}, " cat")], metric)


@pytest.mark.parametrize("metric", ["logit_difference", "probability_difference", "log_odds"])
@pytest.mark.parametrize(
    ("label", "choices"), [(" cat", None), (" cat", PETS), (" red cat", None), (0.5, None)]
)
def test_a_difference_names_the_example_that_has_no_base_label(metric, label, choices):
    good = iv.Example("the big", {}, " cat", base_label=" dog")
    if isinstance(label, float):
        good = iv.Example("the big", {}, label, choices=PETS)
    with pytest.raises(iv.InputError, match=r"test\[1\].base_label is None"):
        evaluate(setup("gpt2").model, [good, iv.Example("a", {}, label, choices=choices)], metric)


@pytest.mark.parametrize(
    ("metric", "label", "options", "message"),
    [
        ("accuracy", 0.5, {"choices": PETS}, "metric='squared_error'"),
        ("squared_error", " cat", {}, "needs labels that are floats"),
        ("squared_error", " cat", {"choices": PETS}, "needs labels that are floats"),
        ("squared_error", 0.5, {}, "give each example two choices"),
        ("squared_error", 0.5, {"choices": [5, 99]}, "the answer 99, but the model has 29"),
        ("accuracy", 5, {"choices": [5, -1]}, "the answer -1, but the model has 29"),
        ("logit_difference", 5, {"base_label": 99}, "99, but the model has 29"),
        ("logit_difference", 5, {"base_label": [6, 99]}, "99, but the model has 29"),
    ],
)
def test_labels_that_do_not_suit_the_metric(metric, label, options, message):
    with pytest.raises(iv.InputError, match=message):
        evaluate(setup("gpt2").model, [iv.Example("the big", {}, label, **options)], metric)


def test_kl_refuses_a_model_with_one_output_for_which_it_would_always_be_zero():
    model = iv.IntervenableModel(torch.nn.Linear(3, 1))
    with pytest.raises(iv.InputError, match="two classes or more"):
        evaluate(model, [iv.Example(torch.ones(3), {}, 0.5)], "kl")


@pytest.mark.parametrize(
    ("text", "label", "options", "message"),
    [
        ("the cat sat", " cat", {}, r"test\[0\].base has 0 mask tokens"),
        ("the cat sat", 6, {}, "has 0 mask tokens"),
        ("the [MASK] [MASK]", " cat", {}, "has 2 mask tokens, and one of its answers has 1"),
        ("the [MASK] sat", " red cat", {}, "has 1 mask tokens, and one of its answers has 2"),
        ("the [MASK] sat", " cat", {"choices": [" cat", " a dog"]}, "one of its answers has 2"),
    ],
)
def test_a_masked_model_needs_one_mask_for_each_token_of_an_answer(text, label, options, message):
    with pytest.raises(iv.InputError, match=message):
        evaluate(setup("masked").model, [iv.Example(text, {}, label, **options)], "accuracy")


def test_a_masked_model_needs_a_tokenizer_with_a_mask():
    model = iv.IntervenableModel(setup("masked").net, tokenizer=zoo.tokenizer(special=True))
    with pytest.raises(iv.InputError, match="scored at its mask token"):
        evaluate(model, [iv.Example("the cat", {}, " cat")], "accuracy")
