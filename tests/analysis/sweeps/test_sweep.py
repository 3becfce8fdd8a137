"""A sweep's cells equal their lone fits, and a killed sweep goes on to the same rows."""

import csv
import dataclasses
import itertools
import random
import shutil
from functools import partial

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.testing import assert_close

import intervene as iv
from intervene.saving import archive
from intervene.training.lengths import LengthLimits
from tests.support import zoo
from tests.support.helpers import sentence, tensor_examples, text_examples, wrap
from tests.support.sweeps import FIXTURE, QUICK, saved_sweep, sweep

pytestmark = pytest.mark.usefixtures("unseen_hooks")


def assert_equals_lone_fits(model, result, train, test, **options):
    for row, fit in zip(result.rows, result.fits, strict=True):
        ((site, basis),) = fit.alignment.items()
        sizes = dict.fromkeys("XY", row["rank"])
        start = iv.Alignment({site: iv.Rotation(basis.width, sizes, seed=row["seed"])})
        lone = partial(iv.train_das, model, start, train, seed=row["seed"], replay=False)
        if not row["trained"]:
            with pytest.raises(iv.SiteError, match="no gradient"):
                lone(**QUICK | options)
            continue
        alone = lone(**QUICK | options)
        assert_close(fit.losses, alone.losses, atol=1e-4, rtol=1e-4)
        assert_close(basis.matrix, alone.alignment[site].matrix, atol=1e-3, rtol=0)
        assert row["epoch"] == alone.epoch
        trained, untrained = (
            iv.evaluate(model, alignment, test, replay=False, progress=False)
            for alignment in (alone.alignment, start)
        )
        assert (row["iia"], row["low"], row["high"]) == (trained.iia, *trained.interval)
        assert row["random_iia"] == untrained.iia
        assert row["no_intervention"] == trained.no_intervention.iia


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_each_cell_equals_its_lone_fit(family):
    model, train, test = wrap(family), text_examples(), text_examples(12, seed=1)
    axes = {"components": ["block_output", "mlp_activation"], "tokens": [-1, 0], "seeds": [0, 5]}
    result = sweep(model, train, test, ranks=2, optimizer=torch.optim.SGD, lr=0.1, **axes)
    cells = itertools.product(axes["components"], range(3), axes["tokens"], axes["seeds"])
    assert [(r["component"], r["layer"], r["token"], r["seed"]) for r in result.rows] == [*cells]
    assert "share_passes" in result.fit().plan.shortcuts
    assert not result.fit().plan.fallbacks
    assert sum(not row["trained"] for row in result.rows) >= 4
    assert_equals_lone_fits(model, result, train, test, optimizer=torch.optim.SGD, lr=0.1)


@given(
    st.sampled_from(["gpt2", "llama", "bert", "gemma2"]),
    st.lists(st.sampled_from(zoo.COMPONENTS), min_size=2, max_size=2, unique=True),
    st.sampled_from([([-1, -3], "each"), ([[2, 1]], "concat"), (["s", None], "mean")]),
    st.integers(0, 99),
)
@settings(max_examples=12, derandomize=True, deadline=None)
@pytest.mark.slow
def test_any_sweep_gives_the_same_losses_on_both_paths(family, components, tokens, seed):
    rng = random.Random(seed)
    pool = [iv.Batch(sentence(rng), spans={"s": rng.choice([1, [0, 2], -1])}) for _ in range(6)]
    labels = range(zoo.CLASSES) if family == "bert" else [" cat", " red dog", " big playing"]
    train = [
        iv.Example(rng.choice(pool), {name: rng.choice(pool) for name in names}, rng.choice(labels))
        for names in ["X", "Y", "XY", "", "X", "Y", "XY"]
    ]
    options = {"components": components, "tokens": tokens[0], "across": tokens[1]}
    options |= {"ranks": [1, 3], "seeds": [1, 2], "layers": [2, 0], "optimizer": torch.optim.SGD}
    tuned, plain = (sweep(wrap(family), train, train, replay=r, **options) for r in (True, False))
    assert not tuned.fit().plan.fallbacks
    losses = ([fit.losses for fit in result.fits] for result in (tuned, plain))
    assert_close(*losses, atol=1e-4, rtol=1e-4)


def test_cells_stop_early_one_by_one():
    model, train, test = wrap("bert"), text_examples(9), text_examples(6, seed=1)
    options = {"validation": text_examples(9, seed=2), "patience": 1, "epochs": 6, "lr": 0.1}
    result = sweep(model, train, test, layers=[0, 1], seeds=[0, 1, 2], **options)
    assert len({len(fit.history) for fit in result.fits}) > 1
    assert_equals_lone_fits(model, result, train, test, **options)


def test_a_plain_module_is_swept_by_its_paths():
    model, train, test = iv.IntervenableModel(zoo.mlp()), tensor_examples(), tensor_examples(seed=1)
    sites = [iv.Site.module("1"), iv.Site.module("3", dims=slice(8))]
    result = sweep(model, iter(train), test, sites=sites, ranks=[1, 2], seeds=[0, 1])
    assert [
        fit.alignment[site].width for site, fit in zip(sites, result.fits[::4], strict=True)
    ] == [16, 8]
    assert_equals_lone_fits(model, result, train, test)


def test_a_step_runs_each_block_once_with_the_cells_that_have_joined():
    model, seen = wrap("gpt2"), []
    for layer, block in enumerate(model.net.transformer.h):
        block.mlp.register_forward_pre_hook(
            lambda _, args, n=layer: (
                seen.append((n, *args[0].shape[:2])) if args[0].requires_grad else None
            )
        )
    sweep(model, text_examples(6), seeds=[0, 1])
    assert seen == [(1, 6, 1), (2, 12, 1)] * 4


def test_a_model_that_cannot_share_passes_runs_them_apart():
    model = wrap("gpt2")
    masks = {}
    model.net.register_forward_pre_hook(lambda _, a, kw: masks.update(kw), with_kwargs=True)
    model.net.transformer.h[1].mlp.register_forward_hook(
        lambda _, args, out: out * masks["attention_mask"][:, :1, None].clamp(min=1)
    )
    train, test = text_examples(), text_examples(5, seed=1)
    result = sweep(model, train, test)
    assert list(result.fit().plan.fallbacks) == ["share_passes"]
    assert_equals_lone_fits(model, result, train, test)


@pytest.mark.slow
@pytest.mark.parametrize("validated", [True, False])
def test_the_test_examples_choose_nothing(validated):
    model, test = wrap("bert"), text_examples(30, seed=1)
    options = {"ranks": [1, 7], "layers": [0, 1], "lr": 0.1}
    options["validation"] = text_examples(30, seed=2) if validated else None
    results = [
        sweep(model, test=[dataclasses.replace(e, label=label) for e in test], **options)
        for label in range(zoo.CLASSES)
    ]
    assert len({result.rows.index(result.best) for result in results}) == 1
    assert any(result.best["iia"] < max(row["iia"] for row in result.rows) for result in results)
    name, first = "val_iia" if validated else "train_iia", results[0]
    assert first.best[name] == max(row[name] for row in first.rows)
    assert first.chosen_on == ("validation" if validated else "train")
    assert ("validation" if validated else "training") in repr(first)


class Killed(BaseException):
    pass


def dying_after(monkeypatch, writes):
    left, real = iter(range(writes)), archive.replace_file

    def write(*args):
        if next(left, None) is None:
            raise Killed
        real(*args)

    monkeypatch.setattr(archive, "replace_file", write)


@pytest.mark.slow
@pytest.mark.parametrize("writes", [0, 1, 2, 5, 10, 13, 22, 29])
def test_a_killed_sweep_resumes_to_the_same_rows(tmp_path, monkeypatch, writes):
    model = wrap("gpt2")
    options = {"layers": [0, 1], "seeds": [0, 1], "epochs": 3, "validation": text_examples(seed=2)}
    whole = sweep(model, **options)
    with monkeypatch.context() as patch:
        dying_after(patch, writes)
        with pytest.raises(Killed):
            sweep(model, out=tmp_path, **options)
    resumed = sweep(model, out=tmp_path, **options)
    assert resumed.rows == [pytest.approx(row, abs=1e-5) for row in whole.rows]
    for found, expected in zip(resumed.fits, whole.fits, strict=True):
        assert_close(found.losses, expected.losses, atol=1e-5, rtol=0)
        assert_close(
            found.alignment.state_dict(), expected.alignment.state_dict(), atol=1e-4, rtol=0
        )

    calls = []
    model.net.register_forward_pre_hook(lambda *_: calls.append(1))
    assert sweep(model, out=tmp_path, **options).rows == resumed.rows
    assert len(calls) == 2  # for the widths, and to recognise the model
    with open(tmp_path / "results.csv", newline="") as file:
        assert [float(row["loss"]) for row in csv.DictReader(file)] == [
            r["loss"] for r in resumed.rows
        ]


def scaled(factor):
    return lambda logits, labels: factor * nn.functional.cross_entropy(logits, labels)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"lr": 0.5}, r"lr \(then 0.01, now 0.5\)"),
        ({"layers": [1]}, "sites"),
        ({"seeds": [3]}, "seeds"),
        ({"train": text_examples()[::-1]}, "its train examples\\."),
        ({"train": [dataclasses.replace(e, label=0) for e in text_examples()]}, "train examples"),
        ({"test": text_examples(5, seed=2)}, "its test examples\\."),
        ({"validation": text_examples(seed=2)}, "its validation examples\\."),
        ({"loss": scaled(2)}, "loss"),
        ({"metric": lambda logits, labels: logits[:, 0]}, "metric"),
        ({"optimizer": partial(torch.optim.Adam, weight_decay=0.5)}, "optimizer"),
        ("weight", "weights"),
        ("hook", "model's output"),
    ],
)
def test_a_changed_sweep_is_refused(tmp_path, change, named):
    model, options = wrap("gpt2"), {"layers": [0], "out": tmp_path, "loss": scaled(1)}
    sweep(model, **options)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    if change == "weight":
        model.net.transformer.wpe.weight.data[-1, 0] += 1e-6
    elif change == "hook":
        model.net.transformer.h[0].register_forward_hook(lambda _, args, out: -out)
    with pytest.raises(iv.StorageError, match=named):
        sweep(model, **options | (change if isinstance(change, dict) else {}))
    assert files == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_a_small_change_is_refused_too(tmp_path):
    def options(k=5, decay=0.0):
        return {
            "metric": lambda logits, labels: (logits.topk(k).indices == labels[:, None]).any(1),
            "optimizer": partial(torch.optim.AdamW, weight_decay=decay),
            "layers": [0],
            "out": tmp_path,
        }

    model = wrap("gpt2")
    assert sweep(model, **options()).rows == sweep(model, **options()).rows
    for change, named in (({"k": 6}, "metric"), ({"decay": 1e-6}, "weight_decay")):
        with pytest.raises(iv.StorageError, match=named):
            sweep(model, **options(**change))
    table = model.net.transformer.wpe.weight.data
    table[[-1, -2]] = table[[-2, -1]]
    with pytest.raises(iv.StorageError, match="weights"):
        sweep(model, **options())


def test_a_sweep_that_trains_nothing_says_so():
    with pytest.warns(UserWarning, match="No cell was trained"):
        result = sweep(wrap("gpt2"), layers=-1, tokens=[0, 1])
    assert [bool(patch.get_hatch()) for patch in result.plot().axes[0].patches] == [
        True,
        True,
        False,
    ]


def test_another_folder_is_left_alone(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(iv.StorageError, match="holds something else"):
        sweep(wrap("gpt2"), out=tmp_path)
    sweep(wrap("gpt2"), layers=0).fit().alignment.save_pretrained(tmp_path)
    with pytest.raises(iv.StorageError, match="holds an alignment, not a sweep"):
        sweep(wrap("gpt2"), out=tmp_path)
    assert (tmp_path / "results.csv").read_text() == "mine"


def uninterrupted_rows():
    """Those of the fixtures' sweep, whose releases let a rotation's columns grow freely."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LengthLimits, "apply", lambda self: None)
        return saved_sweep(None).rows


def test_a_sweep_saved_in_format_1_resumes(tmp_path, monkeypatch):
    expected = uninterrupted_rows()
    shutil.copytree(FIXTURE, tmp_path / "sweep")
    steps = []
    monkeypatch.setattr(
        torch.autograd, "backward", partial(counted, torch.autograd.backward, steps)
    )
    assert saved_sweep(tmp_path / "sweep").rows == [pytest.approx(r, abs=1e-5) for r in expected]
    assert len(steps) == 3  # one cell had an epoch to go


def test_a_sweep_saved_in_format_2_resumes(tmp_path, monkeypatch):
    expected = uninterrupted_rows()
    shutil.copytree(FIXTURE.parents[1] / "format-2" / "sweep", tmp_path / "sweep")
    monkeypatch.setattr(torch.autograd, "backward", lambda *a, **k: pytest.fail("It trained."))
    assert saved_sweep(tmp_path / "sweep").rows == [pytest.approx(r, abs=1e-5) for r in expected]


def test_rows_count_the_layers_of_given_sites_from_0():
    site = iv.Site("block_output", layer=-2, token=-1)
    result = sweep(wrap("gpt2"), sites=[site])
    assert result.fit(layer=1).alignment.sites == (site,)


def counted(function, calls, *args, **kwargs):
    calls.append(1)
    return function(*args, **kwargs)


def test_names_stay_text_in_the_csv_and_the_plot(tmp_path):
    name = "=1+$\\é$"
    train = [
        iv.Example(iv.Batch(a, spans={name: 1}), {"X": iv.Batch(b, spans={name: 0})}, 0)
        for a, b in zip(zoo.TEXTS, zoo.OTHERS, strict=True)
    ]
    result = sweep(
        wrap("gpt2"), train, train, tokens=[name, -1, [0, 1]], ranks=[1, 2], seeds=[0, 1]
    )
    result.to_csv(tmp_path / "new" / "rows.csv")
    with open(tmp_path / "new" / "rows.csv", encoding="utf-8-sig", newline="") as file:
        assert {row["token"] for row in csv.DictReader(file)} == {f"'{name}", "-1", "[0, 1]"}

    figure = result.plot(column="train_iia")
    figure.savefig(tmp_path / "sweep.png")
    assert [label.get_text() for label in figure.axes[1].get_xticklabels()] == [name, "-1", "0, 1"]
    seeds = [result.fit(layer=1, token=[0, 1], rank=2, seed=s).history[-1]["iia"] for s in (0, 1)]
    assert figure.axes[1].images[0].get_array()[1, 2] == pytest.approx(sum(seeds) / 2)
    with pytest.raises(iv.InputError, match="column must be one of"):
        result.plot(column="val_iia")
    with pytest.raises(iv.InputError, match="12 cells have"):
        result.fit(layer=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": []}, "layers is empty"),
        ({"layers": [2, -1]}, "layers has 2 twice"),
        ({"layers": [3]}, "from 0 to 2"),
        ({"components": "block_ouput"}, "block_output"),
        ({"ranks": [9]}, "no room to rotate 2 subspaces"),
        ({"ranks": 0}, "Each of ranks"),
        ({"tokens": [5]}, r"train\[\d\]"),
        ({"sites": [iv.Site.module("lm_head")], "layers": [0]}, "either sites"),
        ({"sites": ["lm_head"]}, "must be a Site"),
        ({"train": [iv.Example("a cat", {}, 0)]}, "nothing to learn"),
        ({"test": [iv.Example("a cat", {"Z": "a dog"}, 0)]}, r"test\[0\] swaps 'Z'"),
        ({"patience": 2}, "needs validation"),
        ({"budget": 1e9}, "iv.Budget"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(iv.InterveneError, match=message):
        sweep(wrap("gpt2"), **options)
