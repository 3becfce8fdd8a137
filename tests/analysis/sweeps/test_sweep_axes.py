"""Sweeps over methods, heads, sets of sites and ranks, and with several metrics."""

import csv
import dataclasses
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from intervene.methods import METHODS
from tests.support import families, zoo
from tests.support.analyses import ANALYSES
from tests.support.helpers import text_examples, wrap

QUICK = {"epochs": 2, "batch_size": 4, "progress": False}
evaluate = partial(iv.evaluate, replay=False, progress=False)


def labelled(examples):
    return [
        dataclasses.replace(e, label=at % 2, base_label=1 - at % 2, info={"kind": "abc"[at % 3]})
        for at, e in enumerate(examples)
    ]


TRAIN, TEST = labelled(text_examples(12)), labelled(text_examples(9, seed=1))
ONE_VARIABLE = [e for e in labelled(text_examples(24)) if [*e.sources] == ["X"]]


def sweep(train=TRAIN, test=TEST, **options):
    return iv.sweep_das(wrap("gpt2"), train, test, **QUICK | {"metric": "log_odds"} | options)


def test_methods_side_by_side_give_what_each_gives_alone():
    together = sweep(ONE_VARIABLE, ONE_VARIABLE, layers=[0, 1], methods=[*METHODS])
    assert not together.fit().plan.fallbacks
    for method in METHODS:
        for row in sweep(ONE_VARIABLE, ONE_VARIABLE, layers=[0, 1], methods=method).rows:
            (same,) = [
                x for x in together.rows if (x["method"], x["site"]) == (method, row["site"])
            ]
            assert same["log_odds"] == pytest.approx(row["log_odds"], abs=1e-4)
    (legend,) = together.plot_methods().legends
    assert [text.get_text() for text in legend.get_texts()] == [*METHODS, "no intervention"]
    assert together.plot().axes


def test_rows_give_each_metric_and_each_variable(tmp_path):
    names = ["log_odds", "accuracy", "kl"]
    result = sweep(layers=[0, 1], metric=names, validation=TRAIN[:5], out=tmp_path)
    for row, fit in zip(result.rows, result.fits, strict=True):
        plain = evaluate(wrap("gpt2"), fit.alignment, TEST, metric=names)
        expected = {name: plain.metrics[name].value for name in names}
        expected |= {f"value_{name}": score.value for name, score in plain.by_variable.items()}
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-5)
        assert (row["low"], row["high"]) == pytest.approx(plain.interval, abs=1e-4)
        assert plain.no_intervention.interval == (0, 0)
        by_kind = {kind: x.value for kind, x in result.by("kind", layer=row["layer"]).items()}
        means = {kind: plain.scores[at::3].mean().item() for at, kind in enumerate("abc")}
        assert by_kind == pytest.approx(means, abs=1e-5)
    with (tmp_path / "results.csv").open(encoding="utf-8-sig") as file:
        assert {*names, "value_X", "method", "head"} <= {*next(csv.reader(file))}
    again = sweep(layers=[0, 1], metric=names, validation=TRAIN[:5], out=tmp_path)
    assert again.rows == result.rows
    with pytest.raises(iv.StorageError, match="metric"):
        sweep(layers=[0, 1], metric=names[:2], validation=TRAIN[:5], out=tmp_path)


def test_the_best_cell_and_epoch_have_the_lowest_value_where_lower_is_better():
    result = sweep(metric="kl", validation=TEST, epochs=4, lr=0.1, ranks=[1, 4])
    values = [row["val_value"] for row in result.rows]
    assert result.best["val_value"] == min(values) < max(values)
    for fit in result.fits:
        by_epoch = {row["epoch"]: row["val_value"] for row in fit.history}
        assert by_epoch[fit.epoch] == min(by_epoch.values()) < max(by_epoch.values())
    assert "lower is better" in repr(result)


def test_every_head_equals_its_lone_fit():
    model, result = wrap("gpt2"), sweep(layers=1, heads="all")
    count = model.heads(iv.Site("head_output", layer=1))
    assert [row["head"] for row in result.rows] == [*range(count)]
    for row in result.rows:
        site = iv.Site("head_output", layer=1, token=-1, head=row["head"])
        start = iv.Alignment({site: iv.Rotation(zoo.WIDTH // count, {"X": 1, "Y": 1}, seed=0)})
        alone = iv.train_das(model, start, TRAIN, replay=False, **QUICK)
        assert_close(result.fit(row).losses, alone.losses, atol=1e-4, rtol=1e-4)
    assert result.plot().axes


def test_a_set_of_sites_trains_together_with_a_rank_for_each_variable(tmp_path):
    first, second = (iv.Site("mlp_output", layer=layer, token=-1) for layer in (0, 2))
    options = {"sites": [[first, second], first], "ranks": {"Y": 3, "X": 1}}
    result, untrained = sweep(**options, out=tmp_path), sweep(**options, methods="random")
    assert [row["layer"] for row in result.rows] == [(0, 2), 0]
    assert result.rows[0]["rank"] == {"X": 1, "Y": 3}
    start = untrained.fits[0].alignment
    assert not torch.allclose(start[first].matrix, start[second].matrix)
    alone = iv.train_das(wrap("gpt2"), start, TRAIN, replay=False, **QUICK)
    assert_close(result.fits[0].losses, alone.losses, atol=1e-4, rtol=1e-4)
    assert sweep(**options, out=tmp_path).rows == result.rows
    assert result.plot().axes
    assert result.plot_methods().axes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": {"X": 1}}, r"swap \['X', 'Y'\]"),
        ({"methods": ["means"]}, "'mean'"),
        ({"metric": ["log_odd"]}, "log_odds, .* not 'log_odd'"),
        ({"sites": [[]]}, "set of sites"),
        ({"schedule": "step"}, "linear"),
        ({"warmup": 10}, "warmup"),
    ],
)
def test_bad_axes_are_named(options, message):
    with pytest.raises(iv.InputError, match=message):
        sweep(**options)


@pytest.mark.parametrize(
    "change",
    [{"choices": [0, 1, 2]}, {"base_label": 2}, {"info": {"X": 0, "source_X": 1}}],
    ids=["choices", "base_label", "values"],
)
def test_a_folder_is_refused_when_what_a_metric_or_method_reads_has_changed(change, tmp_path):
    train = [dataclasses.replace(e, info={"X": 1, "source_X": 0}) for e in ONE_VARIABLE]
    options = {"layers": 1, "methods": "mean", "out": tmp_path}
    sweep(train, ONE_VARIABLE, **options)
    with pytest.raises(iv.StorageError):
        sweep([dataclasses.replace(train[0], **change), *train[1:]], ONE_VARIABLE, **options)


def test_methods_compete_by_the_training_scores_of_their_finished_fits(tmp_path):
    options = {"layers": 1, "methods": ["das", "mean"], "lr": 0.1, "out": tmp_path}
    result = sweep(ONE_VARIABLE, ONE_VARIABLE, **options)
    for row, fit in zip(result.rows, result.fits, strict=True):
        finished = evaluate(wrap("gpt2"), fit.alignment, ONE_VARIABLE, metric="log_odds")
        assert row["train_value"] == pytest.approx(finished.value, abs=1e-5)
    assert sweep(ONE_VARIABLE, ONE_VARIABLE, **options).rows == result.rows
    with pytest.raises(iv.InputError, match="differ in method"):
        result.fit(layer=1)


def test_likely_slips_are_told_their_fix():
    model, prompt = wrap("gpt2"), iv.Template("the {subject} sat")
    prompts, site = (
        [prompt(subject="big cat"), prompt(subject="dog")],
        iv.Site("block_output", layer=0, token="subject:last"),
    )
    assert model.tokens(prompts, site) == [["cat"], ["dog"]]
    with pytest.raises(iv.SiteError, match="'subject:last'"):
        model.tokens(prompts, dataclasses.replace(site, token="subject:-1"))
    with pytest.raises(iv.InputError, match="AnyOf"):
        evaluate(model, None, [iv.Example("the cat", {}, [" sat", " ran"])])


def test_stack_chooses_one_half_of_an_encoder_decoder():
    model = iv.IntervenableModel(families.build("bart"), tokenizer=zoo.tokenizer())
    examples = [iv.Example("the cat sat", {"X": "a dog ran"}, "dog")] * 2
    options = {"methods": "full", "metric": "probability", "progress": False}
    grid = iv.sweep_das(model, examples, examples, layers=0, stack="encoder", **options)
    site = iv.Site("block_output", layer=0, token=-1, stack="encoder")
    assert grid.rows == iv.sweep_das(model, examples, examples, sites=[site], **options).rows


def test_a_second_metric_where_lower_is_better_is_darker_when_low():
    class Distance(iv.Metric):
        higher_is_better = False

        def __call__(self, output, batch):
            return output.norm(dim=1)

    grid = ANALYSES["sweep_das"](metric=["accuracy", Distance()], progress=False)
    colours = [grid.plot(column=name).axes[0].images[0].cmap.name for name in ("iia", "Distance")]
    assert colours == ["Blues", "Blues_r"]
