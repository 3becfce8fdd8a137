"""Patching grids against one hand-written hook for each cell and pair."""

import contextlib
import dataclasses
import functools

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo
from tests.support.helpers import wrap

TEXTS = [
    ("the cat sat on a mat", "the dog sat on a tree"),
    ("a red bird flew over house", "big red bird ran under house"),
    ("the big cat ran and sat", "the big cat ran and flew"),
]
PAIRS = [iv.Example(a, {"any": b}, i + 1, base_label=i) for i, (a, b) in enumerate(TEXTS)]


def by_hand(model, example, where=None, index=None):
    """The logits for one pair, after `index` of the activation has been patched."""
    base, source = (
        model.tokenizer(text, return_tensors="pt")
        for text in (example.base, example.sources["any"])
    )

    def patch(x):
        x = x.clone()
        x[index] = value[index]
        return x

    with torch.no_grad():
        value = zoo.activation(model.net, where, source)
        with zoo.hooked(*where, patch):
            logits = zoo.call(model.net, base)[0]
    return logits[-1] if logits.ndim == 2 else logits


def difference(logits, example):
    return logits[example.label] - logits[example.base_label]


@pytest.mark.parametrize(
    "component", ["block_input", "attention_output", "mlp_activation", "block_output"]
)
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_every_layer_and_token(family, component):
    model = wrap(family)
    grid = iv.patch_tokens(model, PAIRS, component=component, batch_size=2, progress=False)
    expected = [
        difference(by_hand(model, e, zoo.place(model.net, component, layer), (0, token)), e)
        for layer in range(zoo.LAYERS)
        for token in range(8 if family == "bert" else 6)
        for e in PAIRS
    ]
    assert_close(grid.scores.flatten(), torch.stack(expected), atol=1e-4, rtol=1e-4)
    assert "share_passes" in grid.plan.shortcuts
    assert not grid.plan.fallbacks
    embeddings = zoo.place(model.net, "embedding_output", None)
    for found, index in ((grid.base, slice(0)), (grid.source, slice(None))):
        values = [difference(by_hand(model, e, embeddings, index), e) for e in PAIRS]
        assert found == pytest.approx(float(sum(values)) / 3, abs=1e-4)
    assert_close(grid.recovered * (grid.source - grid.base) + grid.base, grid.values)
    assert grid.columns[2] == ("2 cat" if family == "bert" else "2 sat")


@pytest.mark.parametrize("token", [None, -1])
@pytest.mark.parametrize(("family", "size"), [("gpt2", 4), ("llama", 8), ("bert", 4)])
def test_every_layer_and_head(family, size, token):
    model = wrap(family)
    grid = iv.patch_heads(model, PAIRS, token=token, metric="probability", progress=False)
    paths = {"gpt2": "attn.c_proj", "llama": "self_attn.o_proj", "bert": "attention.output.dense"}
    expected = [
        by_hand(
            model,
            e,
            (zoo.place(model.net, "block_output", layer)[0].get_submodule(paths[family]), "input"),
            (0, token or slice(None), slice(head * size, (head + 1) * size)),
        ).softmax(-1)[e.label]
        for layer in range(zoo.LAYERS)
        for head in range(4)
        for e in PAIRS
    ]
    assert_close(grid.scores.flatten(), torch.stack(expected), atol=1e-5, rtol=1e-3)
    assert (grid.rows[6]["layer"], grid.rows[6]["head"]) == (1, 2)
    assert grid.rows[6]["value"] == pytest.approx(float(grid.values[1, 2]))


@pytest.mark.filterwarnings("ignore:Patching across")
@pytest.mark.parametrize("metric", [None, "accuracy", lambda logits, labels: logits[:, 3]])
@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_spans_and_long_answers_on_both_paths(family, metric):
    model = wrap(family)
    pairs = [
        iv.Example(iv.Batch(a, spans={"s": [0, 1]}), {"X": iv.Batch(b, spans={"s": [0, 1]})}, label)
        for a, b, label in zip(
            zoo.TEXTS,
            ["the cat ran", *zoo.OTHERS[1:]],
            [" red dog", " cat", " a big mat"],
            strict=True,
        )
    ]
    options = {"tokens": ["s", 1, -1], "across": "mean", "metric": metric, "progress": False}
    tuned, plain = (iv.patch_tokens(model, pairs, replay=r, **options) for r in (True, False))
    assert_close(tuned.scores, plain.scores, atol=1e-7 if metric is None else 1e-4, rtol=1e-3)
    assert (tuned.base, tuned.source) == pytest.approx((plain.base, plain.source), rel=1e-3)
    assert tuned.columns == ["s", "1", "-1"]
    if metric is None:
        assert tuned.metric == "probability"


def test_the_plot_and_the_csv(tmp_path):
    grid = iv.patch_tokens(wrap("gpt2"), PAIRS, layers=[2, 0], progress=False)
    figure = grid.plot()
    figure.savefig(tmp_path / "grid.png")
    assert_close(figure.axes[0].images[0].get_array().data, (grid.values - grid.base).numpy())
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["2", "0"]
    grid.to_csv(tmp_path / "grid.csv")
    assert len((tmp_path / "grid.csv").read_text().splitlines()) == 13
    assert "2 x 6 (layers x tokens) on 3 pairs" in repr(grid)


def test_nothing_is_recovered_where_nothing_differs():
    same = [iv.Example("a cat sat", {"X": "a cat sat"}, 1, base_label=0)]
    assert iv.patch_tokens(wrap("gpt2"), same, progress=False).recovered.isnan().all()


@pytest.mark.parametrize(
    ("example", "options", "message"),
    [
        (iv.Example("a cat", {"X": "a dog"}, 0), {}, r"examples\[3\] has 2 and 2"),
        (iv.Example("a cat", {}, 0), {}, r"examples\[3\] has 0 sources"),
        (iv.Example("a cat", {"X": "a dog"}, 0), {"tokens": [3]}, r"examples\[3\].base"),
        (PAIRS[0], {"metric": "logit"}, "metric must be"),
        (
            iv.Example("a", {"X": "the"}, 0),
            {"tokens": -1, "metric": "logit_difference"},
            "is None",
        ),
        (
            iv.Example("a", {"X": "the"}, 0, base_label=99),
            {"tokens": -1},
            r"examples\[3\] has the label 99",
        ),
    ],
)
def test_bad_arguments(example, options, message):
    with pytest.raises(iv.InterveneError, match=message):
        iv.patch_tokens(wrap("gpt2"), [*PAIRS, example], progress=False, **options)


@pytest.mark.parametrize("replay", [True, False])
def test_several_measures_come_with_a_paired_interval_for_the_change(replay):
    model = wrap("gpt2")
    pairs = [dataclasses.replace(e, info={"first": at == 0}) for at, e in enumerate(PAIRS)]
    metrics = ["logit_difference", "log_odds", "kl"]
    grid = iv.patch_tokens(model, pairs, layers=1, metric=metrics, replay=replay, progress=False)
    where = zoo.place(model.net, "block_output", 1)
    before = [by_hand(model, e, where, slice(0)) for e in PAIRS]
    after = [by_hand(model, e, where, (0, 5)) for e in PAIRS]
    changes = torch.stack(
        [difference(y - x, e) for x, y, e in zip(before, after, PAIRS, strict=True)]
    )
    log_p, log_q = (torch.stack(logits).log_softmax(1) for logits in (before, after))
    assert_close(grid.metrics["log_odds"].scores[0, 5], changes, atol=1e-4, rtol=1e-4)
    kl = (log_p.exp() * (log_p - log_q)).sum(1)
    assert_close(grid.metrics["kl"].scores[0, 5], kl, atol=1e-5, rtol=1e-3)
    paired, row = stats.ttest_1samp(changes, 0).confidence_interval(), grid.rows[5]
    assert (row["change_low"], row["change_high"]) == pytest.approx(tuple(paired), abs=1e-3)
    assert grid.by("first")[False].rows[5]["change"] == pytest.approx(
        changes[1:].mean().item(), abs=1e-4
    )
    assert grid.metrics["kl"].plot().axes


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_any_list_of_sites_with_several_in_one_cell(family, replay):
    model = wrap(family)
    cells = [
        [("mlp_output", 2, -1)],
        [("attention_output", 0, 1), ("mlp_activation", 1, -1)],
        [("block_output", 0, 0), ("block_output", 1, 1)],
    ]
    sites = [[iv.Site(name, layer=n, token=t) for name, n, t in cell] for cell in cells]
    grid = iv.patch(model, PAIRS, [sites[0][0], *sites[1:]], replay=replay, progress=False)

    def patched(example, cell):
        base, source = (
            model.tokenizer(text, return_tensors="pt")
            for text in (example.base, *example.sources.values())
        )
        with contextlib.ExitStack() as hooks:
            places = [(zoo.place(model.net, name, layer), token) for name, layer, token in cell]
            values = [zoo.activation(model.net, where, source)[:, token] for where, token in places]
            for (where, token), value in zip(places, values, strict=True):
                index = torch.tensor([token % base["input_ids"].shape[1]])
                copy = functools.partial(
                    torch.index_copy, dim=1, index=index, source=value[:, None]
                )
                hooks.enter_context(zoo.hooked(*where, copy))
            logits = zoo.call(model.net, base)[0]
        return difference(logits if family == "bert" else logits[-1], example)

    expected = torch.tensor([[patched(example, cell) for example in PAIRS] for cell in cells])
    assert_close(grid.scores[:, 0], expected, atol=1e-4, rtol=1e-4)
    assert [row["layer"] for row in grid.rows] == [2, (0, 1), (0, 1)]
    assert len(grid.plot().axes[0].patches) == 3
    with pytest.raises(iv.InputError, match="one site at a time"):
        iv.patch(model, PAIRS, sites, method="attribution")


def test_a_model_that_always_prefers_one_answer_is_flagged():
    model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))
    weak, strong = torch.tensor([0.0, 1.0]), torch.tensor([0.0, 2.0])
    pairs = [
        iv.Example(weak, {"X": strong}, 1, base_label=0),
        iv.Example(strong, {"X": weak}, 0, base_label=1),
    ]
    grid = iv.patch(model, pairs, [iv.Site.module("0")], progress=False)
    assert grid.source > max(grid.base, 0)
    assert "nothing_to_restore" in grid.flags
