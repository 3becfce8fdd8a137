"""Every registered metric must pass these."""

import functools
from dataclasses import replace

import pytest
from torch.testing import assert_close

import intervene as iv
from intervene.metrics import METRICS
from tests.support.helpers import train
from tests.support.metrics_by_hand import setup

pytestmark = pytest.mark.parametrize("name", METRICS)


@functools.cache
def examples_for(is_numeric):
    by_hand, examples = setup("gpt2"), []
    for at, example in enumerate(by_hand.prompts(9)):
        label = by_hand.greedy(example, 1)[0] if at % 2 else 4 + at
        if is_numeric:
            examples.append(replace(example, label=at / 3, choices=[4 + at, 20]))
        else:
            examples.append(replace(example, label=label, base_label=label - 1))
    return examples


def test_each_example_gets_one_value_on_any_path_and_in_any_batch(name):
    examples = examples_for(name == "squared_error")
    tuned, plain = (
        setup("gpt2").evaluate(examples, name, **options).scores
        for options in ({}, {"replay": False, "batch_size": 1})
    )
    assert tuned.shape == (len(examples),)
    assert len(tuned.unique()) > 1
    assert_close(tuned, plain, atol=1e-4, rtol=1e-4)


def test_as_a_loss_it_improves_or_is_refused(name):
    by_hand, examples = setup("gpt2"), examples_for(name == "squared_error")
    options = {"loss": name, "metric": name, "validation": examples, "epochs": 4}
    if not METRICS[name].is_differentiable:
        with pytest.raises(iv.InputError, match="has no gradient"):
            train(by_hand.model, by_hand.alignment, examples, **options)
        return
    fit = train(by_hand.model, by_hand.alignment, examples, **options)
    scores = [METRICS[name].sign * row["val_value"] for row in fit.history]
    assert scores[fit.epoch - 1] == max(scores) > scores[0]
