"""Every analysis allows for repeated inputs, refuses infinite scores, and names what misleads."""

import dataclasses
import math

import pytest
import torch
from scipy import stats

import intervene as iv
from tests.support.helpers import wrap
from tests.support.planted import SITE, WIDTH, examples, network, reading

QUIET = {"progress": False}
MODEL = network(lambda x: x, reading(1.0))
START = iv.Alignment({SITE: iv.Rotation(WIDTH, {"X": 1}, seed=0)})
NOUNS = ["cat", "dog", "bird", "mat", "tree", "house"]


def log_chance(logits, labels):
    return logits.log_softmax(-1).gather(1, labels[:, None])[:, 0]


def sweep(test, **options):
    return iv.sweep_das(MODEL, examples(20, 0), test, sites=[SITE], epochs=1, **QUIET, **options)


def test_each_analysis_gives_the_interval_of_the_sources_means():
    five = examples(5, 2)
    test = [
        dataclasses.replace(five[at % 5], base=e.base, base_label=e.base_label)
        for at, e in enumerate(examples(100, 1))
    ]
    grid = sweep(test, metric=log_chance, ranks=WIDTH - 1)
    result = iv.evaluate(MODEL, grid.fit().alignment, test, metric=log_chance, **QUIET)
    report = iv.audit(MODEL, grid.fit(), test, refit=False, **QUIET)
    means = result.scores.view(20, 5).double().mean(0)
    expected = pytest.approx(tuple(stats.ttest_1samp(means, 0).confidence_interval()), abs=1e-5)
    assert result.interval == expected
    assert result.by_variable["X"].interval == expected
    assert report.learned.interval == expected
    assert (grid.best["low"], grid.best["high"]) == expected


def test_repeating_pairs_narrows_no_interval_of_a_patching_grid():
    pairs = [iv.Example(f"the {n} sat", {"X": f"a {n} ran"}, 5, base_label=6) for n in NOUNS]
    once, often = (iv.patch_tokens(wrap("gpt2"), pairs * n, **QUIET) for n in (1, 5))
    student = stats.ttest_1samp(once.scores[-1, -1].double(), 0).confidence_interval()
    for grid in (once, often):
        assert (grid.rows[-1]["low"], grid.rows[-1]["high"]) == pytest.approx(student, abs=1e-4)


def test_a_prompt_is_one_input_whatever_its_answer():
    alignment = iv.Alignment({iv.Site("block_output", layer=0, token=-1): iv.Neurons(16, {"X": 2})})
    test = [iv.Example("the cat", {"X": f"a {n}"}, f" {n} sat") for n in NOUNS]
    result = iv.evaluate(wrap("gpt2"), alignment, test, metric=log_chance, **QUIET)
    assert result.interval == (-math.inf, math.inf)


@pytest.mark.parametrize("value", [-math.inf, math.inf])
def test_an_infinite_score_is_refused(value):
    def metric(logits, labels):
        return log_chance(logits, labels).masked_fill(labels == 1, value)

    test = [dataclasses.replace(e, label=int(at == 3)) for at, e in enumerate(examples(8, 1))]
    message = rf"\[3\] is {value}"
    for analysis in (iv.evaluate, iv.audit, iv.brute_force):
        with pytest.raises(iv.InputError, match=message):
            analysis(MODEL, START, test, metric=metric, **QUIET)
    with pytest.raises(iv.InputError, match=message):
        iv.sweep_das(MODEL, test[4:], test, sites=[SITE], epochs=1, metric=metric, **QUIET)
    with pytest.raises(iv.InterveneError, match="inf|finite"):
        iv.sweep_das(MODEL, test, test[4:], sites=[SITE], epochs=1, metric=metric, **QUIET)
    pairs = [iv.Example("the cat", {"X": "a dog"}, e.label) for e in test]
    with pytest.raises(iv.InputError, match=message):
        iv.patch_tokens(wrap("gpt2"), pairs, metric=metric, **QUIET)


def test_the_colours_of_a_sweep_span_scores_that_are_not_shares():
    grid = sweep(examples(20, 1), metric=log_chance, ranks=[1, 6])
    scores = sorted(row["value"] for row in grid.rows)
    assert grid.plot().axes[0].images[0].get_clim() == pytest.approx(scores)
    assert sweep(examples(20, 1)).plot().axes[0].images[0].get_clim() == (0, 1)


def test_patching_a_mean_warns_exactly_where_a_base_can_change_itself():
    text = iv.Batch("the cat sat", spans={"one": [2], "two": [1, 2]})
    pairs, options = [iv.Example(text, {"X": text}, 5, base_label=6)], {"across": "mean", **QUIET}
    with pytest.warns(UserWarning, match="even where the source is the base"):
        moved = iv.patch_tokens(wrap("gpt2"), pairs, tokens=["two"], **options)
    assert (moved.values - moved.base).abs().max() > 1e-3
    still = iv.patch_tokens(wrap("gpt2"), pairs, tokens=["one", -1], **options)
    assert torch.allclose(still.values, torch.tensor(still.base), atol=1e-5)
    (flag,) = still.flags
    assert "little to restore" in flag
