"""Where a model gives none of a task's few answers, results also score among those answers."""

from dataclasses import replace

import pytest
import torch

import intervene as iv
from tests.metrics.by_hand import setup

AMONG = "accuracy_among_answers"
TASKS = {
    "tokens": [" cat", " dog"],
    "three": [" cat", " dog", " tree"],
    "phrases": [" big cat", " small dog"],
    "forms": [iv.AnyOf(" cat", " cats"), " dog"],
}


def task(model, answers, count=12):
    return [
        replace(
            example, label=answers[at % len(answers)], base_label=answers[at % len(answers) - 1]
        )
        for at, example in enumerate(setup(model).prompts(count))
    ]


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("name", TASKS)
def test_it_is_the_accuracy_that_choices_give_and_prints_first(name, replay):
    examples = task("llama", TASKS[name])
    result = setup("llama").evaluate(examples, None, replay=replay)
    with_choices = [replace(example, choices=TASKS[name]) for example in examples]
    expected = setup("llama").table(with_choices)["accuracy"]
    assert 0 < expected.mean() < 1
    assert result.metrics[AMONG].scores.tolist() == expected.tolist()
    assert result.scores.tolist() == setup("llama").table(examples)["accuracy"].tolist()
    assert str(result).startswith(AMONG)


@pytest.mark.parametrize("model", ["encoder", "masked"])
def test_other_language_models_can_ask_for_it(model):
    answers = TASKS["tokens" if model == "masked" else "phrases"]
    examples = task(model, answers)
    expected = setup(model).table([replace(x, choices=answers) for x in examples])["accuracy"]
    assert setup(model).evaluate(examples, AMONG).scores.tolist() == expected.tolist()


def test_it_is_left_out_where_accuracy_says_enough():
    gpt2, examples = setup("gpt2"), task("gpt2", TASKS["tokens"])
    with_choices = [replace(example, choices=TASKS["tokens"]) for example in examples]
    many_answers = [replace(example, label=4 + at) for at, example in enumerate(examples)]
    top = gpt2.greedy(examples[0], 1, edited=False)[0]
    answered = [replace(examples[0], label=top + 1, base_label=top)] * 12
    for given in (with_choices, many_answers, answered):
        assert list(gpt2.evaluate(given, None).metrics) == ["accuracy"]
    assert list(gpt2.evaluate(examples, "log_odds").metrics) == ["log_odds"]


def test_keep_correct_asks_for_choices():
    llama, examples = setup("llama"), task("llama", TASKS["tokens"])
    with pytest.raises(iv.InputError, match="Give the examples choices="):
        iv.keep_correct(llama.model, examples)
    differences = llama.table(examples, edited=False)["logit_difference"]
    expected = [examples[at] for at in torch.nonzero(differences < 0)]
    assert iv.keep_correct(llama.model, examples, metric=AMONG) == expected
