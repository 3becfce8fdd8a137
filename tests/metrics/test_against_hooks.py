"""Every metric of the logits equals its definition under hand-written hooks, on both paths."""

import functools
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from intervene.metrics import METRICS
from tests.support import zoo
from tests.support.helpers import train
from tests.support.metrics_by_hand import setup
from tests.support.scored_examples import (
    ANSWERS,
    CLOSE,
    examples_of,
    expected_of,
)

CASES = [
    *(("gpt2", kind) for kind in list(ANSWERS)[:7]),
    *(("llama", kind) for kind in ("several tokens", "any of")),
    *(("encoder", kind) for kind in ("one token", "several tokens", "long choices")),
    ("decoder", "any of"),
    *(("masked", kind) for kind in ("one token", "choices", "numbers", "two masks")),
    *(("classifier", kind) for kind in ("classes", "some classes", "numbers, classes")),
]


def assert_scores(scores, expected, metric):
    # Probabilities of long answers are far below the usual tolerance.
    options = {"atol": 1e-7, "rtol": 1e-3} if metric.startswith("probability") else CLOSE
    assert_close(scores, expected, **options, msg=lambda text: f"{metric}: {text}")


@pytest.mark.parametrize("replay", [True, False], ids=["tuned", "plain"])
@pytest.mark.parametrize(("name", "kind"), CASES)
def test_all_metrics_in_one_call(name, kind, replay):
    expected, unedited = expected_of(name, kind), expected_of(name, kind, False)
    result = setup(name).evaluate(examples_of(name, kind), list(expected), replay=replay)
    if not replay:
        assert result.plan.shortcuts == ()
    elif name in ("gpt2", "llama"):
        assert {"reuse_prefix", "trim_logits", "fuse_kernels"} <= {*result.plan.shortcuts}
    elif name == "decoder":
        assert {"cache_sources", "trim_logits"} <= {*result.plan.shortcuts}
    else:
        assert {"cache_sources", "skip_upstream"} <= {*result.plan.shortcuts}

    assert expected["log_odds"].abs().max() > 0.05
    assert "accuracy" not in expected or 0 < expected["accuracy"].mean() < 1
    for metric, values in expected.items():
        scored = result.metrics[metric]
        assert_scores(scored.scores, values, metric)
        assert_scores(torch.tensor(scored.value), values.mean(), metric)
        assert_scores(torch.tensor(scored.no_intervention.value), unedited[metric].mean(), metric)
    assert result.value == result.metrics[next(iter(expected))].value


@pytest.mark.parametrize("kind", ["one token", "several tokens", "choices", "numbers"])
def test_each_metric_alone(kind):
    """Alone, a metric may read the head's input in place of the logits."""
    by_hand, cache = setup("gpt2"), iv.Cache()
    for metric, values in expected_of("gpt2", kind).items():
        result = by_hand.evaluate(examples_of("gpt2", kind), metric, cache=cache)
        assert "fuse_kernels" in result.plan.shortcuts
        assert_scores(result.scores, values, metric)


@pytest.mark.parametrize("replay", [True, False], ids=["tuned", "plain"])
def test_several_metrics_take_no_more_passes_than_accuracy(replay, unseen_hooks):
    by_hand, examples, counts = setup("gpt2"), examples_of("gpt2", "one token"), []
    for metric in ("accuracy", list(expected_of("gpt2", "one token"))):
        rows = []
        last = by_hand.net.transformer.ln_f
        with zoo.hooked(last, "output", lambda x, rows=rows: rows.append(len(x)) or x):
            plan = by_hand.evaluate(examples, metric, replay=replay).plan
        counts.append(rows)
        assert bool(plan.shortcuts) == replay
    assert counts[0] == counts[1] != []


GRADIENTS = [
    *(
        ("gpt2", kind, name)
        for kind in ("one token", "any of")
        for name, metric in METRICS.items()
        if metric.is_differentiable and name != "squared_error"
    ),
    ("gpt2", "several tokens", "cross_entropy"),
    ("gpt2", "numbers", "squared_error"),
    ("gpt2", "numbers, long choices", "squared_error"),
    ("encoder", "several tokens", "log_odds"),
    ("masked", "choices", "logit_difference"),
    ("classifier", "some classes", "probability"),
]


@functools.cache
def graphs_of(name, kind):
    return setup(name).table(examples_of(name, kind))


@pytest.mark.parametrize("replay", [True, False], ids=["tuned", "plain"])
@pytest.mark.parametrize(("name", "kind", "metric"), GRADIENTS)
def test_as_a_loss_it_gives_the_gradient_of_its_definition(name, kind, metric, replay):
    by_hand, examples, seen = setup(name), examples_of(name, kind), []
    values = graphs_of(name, kind)[metric]
    loss = values.mean() if metric in ("kl", "squared_error") else -values.mean()
    if metric == "cross_entropy":
        loss = values.sum() / sum(len(by_hand.forms(example.label)[0]) for example in examples)
    (expected,) = torch.autograd.grad(loss, by_hand.rotation.weight, retain_graph=True)

    class Recorder(torch.optim.SGD):
        def step(self):
            seen.append(self.param_groups[0]["params"][0].grad.clone())

    options = {"epochs": 1, "batch_size": len(examples), "optimizer": Recorder, "replay": replay}
    fit = train(by_hand.model, by_hand.alignment, examples, loss=metric, metric=metric, **options)
    assert bool(fit.plan.shortcuts) == replay
    assert float(fit.losses[0]) == pytest.approx(loss.item(), rel=1e-3)
    assert_close(seen[0], expected, atol=1e-3 * expected.abs().max(), rtol=0)


@pytest.mark.parametrize("kind", ["any of", "long choices"])
def test_interventions_that_share_a_pass_each_get_their_own_answers(kind):
    by_hand, examples = setup("gpt2"), examples_of("gpt2", kind)
    sites, names = [by_hand.site, replace(by_hand.site, layer=1)], list(expected_of("gpt2", kind))
    options = {"sites": sites, "ranks": 5, "epochs": 1, "metric": names, "progress": False}
    sweep = iv.sweep_das(by_hand.model, examples, examples, **options)
    assert "share_passes" in sweep.fits[0].plan.shortcuts
    for row, fit in zip(sweep.rows, sweep.fits, strict=True):
        plain = {"metric": names, "replay": False, "progress": False}
        alone = iv.evaluate(by_hand.model, fit.alignment, examples, **plain).metrics
        for name in names:
            assert_scores(torch.tensor(row[name]), torch.tensor(alone[name].value), name)


def test_squared_error_of_a_model_that_gives_numbers():
    net, (bases, sources) = zoo.mlp(), torch.randn(2, 6, 6)
    targets, rotation = torch.randn(6, zoo.CLASSES), iv.Rotation(zoo.WIDTH, {"X": 4}, seed=0)
    rows = list(zip(bases, sources, targets, strict=True))
    examples = [iv.Example(base, {"X": source}, target) for base, source, target in rows]
    outputs = [
        zoo.swap_by_hand(net, (net[2], "output"), base[None], [(source[None], rotation.matrix)])
        for base, source, _ in rows
    ]
    expected = (torch.stack(outputs).detach() - targets).square().mean(1)
    model, alignment = iv.IntervenableModel(net), iv.Alignment({iv.Site.module("2"): rotation})
    for replay in (True, False):
        options = {"metric": "squared_error", "replay": replay, "progress": False}
        assert_close(iv.evaluate(model, alignment, examples, **options).scores, expected)


@pytest.mark.parametrize("metric", ["log_odds", "kl"])
def test_while_the_model_trains_it_is_compared_with_its_present_weights(metric):
    shared, examples = setup("gpt2"), examples_of("gpt2", "one token")
    model = iv.IntervenableModel(zoo.build("gpt2"), tokenizer=shared.tokenizer)
    options = {"metric": metric, "progress": False}
    fit = iv.train_iit(
        model, shared.alignment, examples, validation=examples, epochs=3, lr=0.02, **options
    )
    afresh = iv.evaluate(model, fit.alignment, examples, replay=False, **options)
    assert fit.history[-1]["val_value"] == pytest.approx(afresh.value, rel=1e-3)
