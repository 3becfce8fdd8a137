"""Where a model gives none of a task's few answers, results also score among those answers."""

from dataclasses import replace

import pytest
import torch

import intervene as iv
from tests.support import zoo
from tests.support.metrics_by_hand import setup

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


def with_choices(examples, answers):
    return [replace(example, choices=answers) for example in examples]


@pytest.mark.parametrize("validates", [False, True])
def test_a_sweep_chooses_by_it_and_resumes(validates, tmp_path):
    model, answers = setup("llama").model, TASKS["tokens"]
    examples = task("llama", answers, 24)
    parts = {"train": examples[:12], "test": examples[18:]}
    parts |= {"validation": examples[12:18]} if validates else {}
    options = {"epochs": 3, "lr": 0.1, "progress": False}
    sweep = iv.sweep_das(model, **parts, **options, out=tmp_path)
    choosers = with_choices(parts.get("validation", parts["train"]), answers)
    on_choosers = []
    for row, fit in zip(sweep.rows, sweep.fits, strict=True):
        tested = iv.evaluate(model, fit.alignment, with_choices(parts["test"], answers))
        assert row[AMONG] == pytest.approx(tested.value)
        assert row["no_intervention_among_answers"] == pytest.approx(tested.no_intervention.value)
        assert row["iia"] == iv.evaluate(model, fit.alignment, parts["test"]).value
        on_choosers.append(iv.evaluate(model, fit.alignment, choosers).value)
        if validates:
            assert on_choosers[-1] == max(epoch[f"val_{AMONG}"] for epoch in fit.history)
    assert on_choosers[sweep.rows.index(sweep.best)] == max(on_choosers)
    assert str(sweep).index(AMONG) < str(sweep).index("IIA")
    assert iv.sweep_das(model, **parts, **options, out=tmp_path).rows == sweep.rows


def test_grids_steering_and_audits_have_it():
    model, answers = setup("llama").model, TASKS["tokens"]
    examples = [x for x in task("llama", answers, 24) if list(x.sources) == ["X"]]
    chosen = with_choices(examples, answers)
    grid, expected = (
        iv.patch_tokens(model, x, tokens=-1, metric="accuracy") for x in (examples, chosen)
    )
    assert torch.equal(grid.metrics[AMONG].scores, expected.scores)
    assert str(grid).count("accuracy among answers") == 1

    pairs = [(example.base, *example.sources.values()) for example in examples]
    steering, expected = (
        iv.sweep_steering(model, pairs, x, [examples[0].base], metric="accuracy")
        for x in (examples, chosen)
    )
    assert [row[AMONG] for row in steering.rows] == [row["effect"] for row in expected.rows]

    site = iv.Site("block_output", layer=0, token=-1)
    start = iv.Alignment({site: iv.Rotation(zoo.WIDTH, {"X": 2}, seed=0)})
    fit = iv.train_das(model, start, examples, epochs=1, progress=False)
    expected = iv.audit(model, fit, chosen, refit=False, progress=False)
    audit = iv.audit(model, fit, examples, refit=False, progress=False)
    assert audit.among_answers["learned"].value == expected.iia
    assert audit.verdict.startswith("Found: Among the task's answers")
    by_it = iv.audit(model, fit, examples, metric=AMONG, progress=False)
    for name, control in expected.controls.items():
        assert by_it.controls[name].value == control.value
