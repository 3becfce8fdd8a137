"""The methods that do not train, against scikit-learn and closed forms."""

import dataclasses

import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo
from tests.support.helpers import text_examples, wrap

WIDTH = 6
SITE = iv.Site.module("0")


def model():
    torch.manual_seed(0)
    return iv.IntervenableModel(nn.Sequential(nn.Identity(), nn.Linear(WIDTH, 3)))


def task(values=2, count=90, seed=0):
    """Examples, and all their inputs with the value of each, in a cloud that is not round."""
    generator = torch.Generator().manual_seed(seed)
    centres, stretch = (torch.randn(n, WIDTH, generator=generator) for n in (values, WIDTH))
    classes = torch.randint(values, (count, 2), generator=generator)
    points = 20 + 3 * (
        centres[classes] + torch.randn(count, 2, WIDTH, generator=generator) @ stretch
    )
    examples = [
        iv.Example(base, {"X": source}, label, base_label=base_label)
        for (base, source), (base_label, label) in zip(points, classes.tolist(), strict=True)
    ]
    return examples, points.flatten(0, 1), classes.flatten()


def found(method, examples, rank=1):
    options = {"sites": [SITE], "methods": method, "ranks": rank, "progress": False}
    return iv.sweep_das(model(), examples, examples, **options).fit().alignment[SITE].matrix


def assert_same_span(first, second):
    first, second = (
        torch.linalg.qr(torch.as_tensor(x).detach().float()).Q for x in (first, second)
    )
    assert_close(first @ first.T, second @ second.T, atol=1e-3, rtol=0)


@pytest.mark.parametrize("values", [2, 3])
def test_mean_spans_the_differences_of_the_means(values):
    examples, points, classes = task(values)
    means = torch.stack([points[classes == value].mean(0) for value in range(values)])
    assert_same_span(found("mean", examples, values - 1), (means[1:] - means[0]).T)


@pytest.mark.parametrize("values", [2, 3])
def test_probe_spans_the_weights_of_a_logistic_regression(values):
    examples, points, classes = task(values)
    weights = (
        LogisticRegression(C=1e-3, tol=1e-9, max_iter=5000).fit(points.double(), classes).coef_
    )
    assert_same_span(found("probe", examples, values - 1), weights[: values - 1].T)


def test_pca_spans_the_first_principal_components():
    examples, points, _ = task()
    assert_same_span(found("pca", examples, 2), PCA(2).fit(points).components_.T)


def test_info_gives_the_values_where_the_labels_do_not():
    examples, _, _ = task()
    told = [
        dataclasses.replace(
            e, label=0, base_label=None, info={"X": "ab"[e.base_label], "source_X": "ab"[e.label]}
        )
        for e in examples
    ]
    assert_same_span(found("mean", told), found("mean", examples))
    with pytest.raises(iv.InputError, match=r"value of 'X'.*train\[0\]"):
        found("mean", [dataclasses.replace(e, info={}) for e in told])


@pytest.mark.parametrize("method", ["mean", "probe"])
@pytest.mark.parametrize(
    "form",
    [
        lambda value, at: float(value) if at % 3 else value,
        lambda value, at: torch.zeros(2000).index_fill(0, torch.tensor(500 + value), 1),
        lambda value, at: float("nan") if value else 0,
    ],
)
def test_equal_values_are_one_class_whatever_their_form(method, form):
    examples = task(count=24)[0]
    told = [
        dataclasses.replace(e, info={"X": form(e.base_label, at), "source_X": form(e.label, at)})
        for at, e in enumerate(examples)
    ]
    assert_same_span(found(method, told), found(method, examples))


class Xor(nn.Module):
    def forward(self, x):
        odd = -x[:, 0] * x[:, 1]
        return torch.stack([-odd, odd], 1)


def xor(inputs=2000):
    """A network that answers whether two signs differ, and examples that swap the first."""
    mechanisms = {"p": lambda x: x[..., 0] > 0, "q": lambda x: x[..., 1] > 0}
    causal = iv.CausalModel(["x"], mechanisms | {"odd": lambda p, q: (p != q).long()}, batched=True)
    generator = torch.Generator().manual_seed(0)
    x = (
        torch.randn(inputs, 3, generator=generator).sign()
        + torch.rand(inputs, 3, generator=generator) / 9
    )
    bases, sources = torch.randint(inputs, (2, 200), generator=generator)
    drawn = iv.Counterfactuals(causal, {"x": x}, bases, {"p": sources})
    return iv.IntervenableModel(nn.Sequential(nn.Identity(), Xor())), drawn


def supervised(wrapped, examples, **options):
    options = {"sites": [SITE], "methods": ["mean", "probe"], "progress": False} | options
    return iv.sweep_das(wrapped, examples, examples, **options)


def test_drawn_examples_keep_their_values_in_any_container():
    wrapped, drawn = xor()
    kept = iv.keep_correct(wrapped, drawn, progress=False)
    for examples in (drawn, kept, drawn[:100] + drawn[100:], drawn[::2]):
        result = supervised(wrapped, examples)
        assert [row["iia"] for row in result.rows] == [1, 1]
        assert result.by("source_p").keys() == {False, True}


@pytest.mark.parametrize(
    ("inputs", "reason"), [(100_000, "depends on more than the source"), (20, "inputs that recur")]
)
def test_labels_that_are_not_the_values_are_refused(inputs, reason):
    wrapped, drawn = xor(inputs)
    with pytest.raises(iv.InputError, match=reason):
        supervised(wrapped, [dataclasses.replace(e, info={}) for e in drawn])


def test_labels_that_are_the_values_stand_in_and_that_is_said(caplog):
    head = nn.Linear(3, 2, bias=False)
    head.weight.data = torch.tensor([[-1.0, 0, 0], [1, 0, 0]])
    examples = [
        iv.Example(e.base, e.sources, int(e.info["source_p"]), base_label=int(e.info["p"]))
        for e in xor()[1]
    ]
    result = supervised(iv.IntervenableModel(nn.Sequential(nn.Identity(), head)), examples)
    assert [row["iia"] for row in result.rows] == [1, 1]
    assert "the labels are taken for the values of 'p'" in caplog.text


def test_a_row_and_its_control_have_the_rank_that_was_found():
    options = {"methods": ["mean", "random", "full"], "ranks": [1, 4], "metric": "kl"}
    result = supervised(model(), task()[0], **options)
    assert [row["rank"] for row in result.rows] == [1, 1, 1, 4, WIDTH, WIDTH]
    assert [row["asked_rank"] for row in result.rows] == [1, 4] * 3
    by_rank = {row["rank"]: row["value"] for row in result.rows[2:]}
    for row, fit in zip(result.rows, result.fits, strict=True):
        assert row["random_value"] == pytest.approx(by_rank[row["rank"]])
        assert result.fit(row) is result.fit(method=row["method"], rank=row["asked_rank"]) is fit


def test_a_sweep_breaks_down_by_any_of_its_metrics():
    examples = [dataclasses.replace(e, info={"k": at % 3}) for at, e in enumerate(task()[0])]
    result = supervised(model(), examples, metric=["log_odds", "probability"])
    alignment = result.fit(method="probe").alignment
    expected = iv.evaluate(model(), alignment, examples, metric="probability", progress=False)
    for value, score in result.by("k", metric="probability", method="probe").items():
        assert score.value == pytest.approx(expected.scores[value::3].mean().item())
        assert score.interval == pytest.approx(expected.by("k")[value].interval)
    with pytest.raises(iv.InputError, match="log_odds"):
        result.by("k", metric="kl")


def test_a_variable_with_one_value_has_no_direction():
    examples = [dataclasses.replace(e, label=1, base_label=1) for e in task()[0]]
    with pytest.raises(iv.InputError, match="one value"):
        found("probe", examples)


@pytest.mark.parametrize("replay", [True, False])
def test_full_equals_a_hook_that_copies_the_whole_vector(replay):
    wrapped, examples = wrap("gpt2"), [e for e in text_examples(15) if [*e.sources] == ["X"]]
    where, expected = zoo.place(wrapped.net, "block_output", 1), []
    for example in examples:
        base, source = (
            wrapped.tokenizer(text, return_tensors="pt")
            for text in (example.base, example.sources["X"])
        )
        value = zoo.activation(wrapped.net, where, source)[:, -1:]
        with zoo.hooked(*where, lambda x, value=value: torch.cat([x[:, :-1], value], 1)):
            expected.append(zoo.call(wrapped.net, base)[0, -1].softmax(0)[example.label].item())
    options = {"methods": "full", "metric": "probability", "replay": replay, "progress": False}
    row = iv.sweep_das(wrapped, examples, examples, layers=1, **options).best
    assert row["probability"] == pytest.approx(sum(expected) / len(expected), rel=1e-4)
    assert row["trained"] is None


@pytest.mark.parametrize("method", ["full", "mean"])
def test_the_alignment_saves_and_loads(method, tmp_path):
    examples, _, _ = task()
    options = {"metric": "logit_difference", "progress": False}
    result = iv.sweep_das(model(), examples, examples, sites=[SITE], methods=method, **options)
    result.fit().alignment.save_pretrained(tmp_path / "saved")
    loaded = iv.Alignment.from_pretrained(tmp_path / "saved")
    assert iv.evaluate(model(), loaded, examples, **options).value == pytest.approx(
        result.best["value"]
    )
