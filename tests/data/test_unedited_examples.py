"""Scoring examples with no intervention, keeping the right ones, and grouping by `info`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support.metrics_by_hand import setup
from tests.support.scored_examples import CLOSE, examples_of, expected_of


@pytest.mark.parametrize("replay", [True, False], ids=["tuned", "plain"])
@pytest.mark.parametrize(
    ("name", "kind"), [("gpt2", "any of"), ("masked", "choices"), ("classifier", "classes")]
)
def test_with_no_alignment_the_sources_are_ignored(name, kind, replay):
    expected = expected_of(name, kind, False)
    options = {"metric": list(expected), "replay": replay, "progress": False}
    result = iv.evaluate(setup(name).model, None, examples_of(name, kind), **options)
    for metric, values in expected.items():
        assert_close(result.metrics[metric].scores, values, **CLOSE)
    assert result.by_variable == {}
    assert result.no_intervention.value == result.value


@pytest.mark.parametrize("metric", [None, "exact_match"])
def test_keep_correct_judges_by_the_base_label_or_with_no_sources_by_the_label(metric):
    by_hand, examples = setup("gpt2"), []
    for at, example in enumerate(by_hand.prompts(8)):
        right = by_hand.greedy(example, 2, edited=False)
        first, second = [right[0], right[1] % 20 + 4], right
        if at in (1, 2, 7):
            first, second = second, first
        if at < 4:
            examples.append(replace(example, label=second, base_label=first))
        else:
            examples.append(replace(example, sources={}, label=first))
    kept = iv.keep_correct(by_hand.model, iter(examples), metric=metric, progress=False)
    assert [*map(id, kept)] == [id(examples[at]) for at in (1, 2, 7)]


def test_keep_correct_chooses_among_the_choices():
    logits = torch.tensor([0.0, 1.0, 2.0])
    examples = [
        iv.Example(logits, {"X": logits}, 0, base_label=1, choices=choices)
        for choices in ([0, 1], [0, 1, 2], None)
    ]
    kept = iv.keep_correct(iv.IntervenableModel(torch.nn.Identity()), examples, progress=False)
    assert [example.choices for example in kept] == [[0, 1]]


@pytest.mark.parametrize(
    ("examples", "metric", "message"),
    [
        ([iv.Example("a", {"X": "the"}, " cat")], None, r"examples\[0\] has no base_label"),
        ([iv.Example("a", {}, " cat")], "probability", "gives 1 or 0, not probability"),
        ([iv.Example("a", {}, 99)], None, r"in examples\[0\] is 99"),
        (["a cat"], None, r"examples\[0\] must be an iv.Example"),
        ([], None, "non-empty list"),
    ],
)
def test_keep_correct_names_what_it_cannot_judge(examples, metric, message):
    with pytest.raises(iv.InputError, match=message):
        iv.keep_correct(setup("gpt2").model, examples, metric=metric, progress=False)


def test_by_gives_the_mean_of_each_group_for_each_metric():
    case, kinds = ("gpt2", "several tokens"), ["a", "b", "a", None, "b", "a", "a"]
    examples = [
        replace(example, info={"kind": kind, "odd": np.int64(at % 2), "all": [at]} if kind else {})
        for at, (example, kind) in enumerate(zip(examples_of(*case), kinds, strict=True))
    ]
    result = setup("gpt2").evaluate(examples, ["log_odds", "accuracy"], replay=False)
    for evaluation, metric in ((result, "log_odds"), (result.metrics["accuracy"], "accuracy")):
        groups = evaluation.by("kind")
        assert list(groups) == ["a", "b", None]
        for kind, score in groups.items():
            values = expected_of(*case)[metric][[x == kind for x in kinds]]
            assert score.count == len(values)
            assert score.value == pytest.approx(values.mean().item(), abs=1e-4)
            assert score.interval[0] <= score.value <= score.interval[1]
    assert {key: x.count for key, x in result.by("odd").items()} == {0: 4, 1: 2, None: 1}
    with pytest.raises(iv.InputError, match="No example has 'kinds' in its info.*'kind'"):
        result.by("kinds")
    assert sum(score.count for score in result.by("all").values()) == result.count
