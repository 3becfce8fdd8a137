"""Audits of networks with known answers. Each flag fires in one, and is silent in another."""

import copy
import dataclasses
import gc
import json
import pickle
import weakref
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import intervene as iv
from intervene.results.intervals import Clusters
from tests.support import zoo
from tests.support.helpers import align, text_examples, train, wrap
from tests.support.planted import (
    MIX,
    SITE,
    WIDTH,
    audit,
    degrees,
    examples,
    fitted,
    network,
    reading,
    two_classes,
    unmixed,
)

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format-1" / "audit.json"


def flagged(report, *words):
    """Whether there is a flag with each of `words`."""
    return all(any(word in flag for flag in report.flags) for word in words)


def at(*columns):
    return iv.Alignment({SITE: iv.Rotation.from_matrix(MIX[:, columns], {"X": len(columns)})})


def true_network():
    return network(lambda x: x, reading(1.0))


def bypassed(model, weight):
    class Bypassed(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x)) + two_classes(weight * x[:, 0])

    return iv.IntervenableModel(Bypassed(*model.net))


@pytest.fixture(scope="module")
def sound():
    model = true_network()
    fit = fitted(model, epochs=6)
    return model, fit, audit(model, fit, examples(400, 1))


def test_a_true_subspace_is_recovered_with_no_flags(sound):
    _, fit, report = sound
    assert degrees(fit.alignment[SITE].matrix, MIX[:, :1]) < 5
    assert report.flags == []
    assert report.skipped == {}
    scores = {name: control.iia for name, control in report.controls.items()}
    assert scores["full"] == scores["task"] == scores["row_space"] == 1
    assert min(report.iia, scores["cause"], scores["isolation"], scores["other_seeds"]) > 0.95
    assert scores["null_space"] == scores["none"]
    for name in ("none", "majority", "random", "complement", "ablated", "shuffled_labels"):
        assert 0.4 < scores[name] < 0.65, name
    assert report.angles["X"][0] < 10
    assert report.leakage == 0


def test_the_simple_controls_equal_their_closed_forms():
    test = examples(300, 1)
    turned = (MIX[:, :2] @ torch.tensor([[0.8], [0.6]])).contiguous()
    report = audit(
        true_network(), iv.Alignment({SITE: iv.Rotation.from_matrix(turned, {"X": 1})}), test
    )
    base, source = (
        torch.stack(x) for x in zip(*((e.base, e.sources["X"]) for e in test), strict=True)
    )
    label, base_label, direction = source[:, 0] > 0, base[:, 0] > 0, torch.tensor([0.8, 0.6])
    hits = (base[:, 0] + 0.8 * (source - base)[:, :2] @ direction > 0) == label
    along, middle = base[:, :2] @ direction, (base + source).mean(0)[:2] @ direction / 2
    expected = {
        "none": base_label == label,
        "majority": label == label.mode().values,
        "cause": hits[base_label != label],
        "isolation": hits[base_label == label],
        "ablated": (base[:, 0] + 0.8 * (middle - along) > 0) == base_label,
    }
    for name, scores in expected.items():
        assert report.controls[name].iia == pytest.approx(scores.double().mean().item()), name
        assert report.controls[name].count == len(scores)
    assert report.iia == pytest.approx(hits.double().mean().item())
    assert report.controls["row_space"].details["share"] == pytest.approx(0.64, abs=1e-4)
    assert {"random_model", "leakage"} < report.skipped.keys()


def test_a_dormant_pathway_has_high_iia_and_is_flagged():
    """The answer comes round the site. There, feature 0 is unread and feature 1 never varies."""
    keep = torch.ones(WIDTH).index_fill(0, torch.tensor([1]), 0)
    model = bypassed(network(lambda x: x * keep, reading(0.0, 3.0)), 4)
    report = audit(model, fitted(model), examples(400, 1), refit=False)
    assert report.iia > 0.9
    assert report.controls["row_space"].iia == report.controls["none"].iia
    assert flagged(report, "dormant pathway")
    assert not flagged(report, "not clearly better")


def test_a_swap_into_a_direction_that_rarely_varies_diverges():
    scales = torch.full((WIDTH,), 0.005).index_fill(0, torch.tensor([0]), 1)
    model, test = network(lambda x: x * scales, reading(1.0, 1.0)), examples(400, 1)
    assert audit(model, at(0), test).divergence[repr(SITE)] == pytest.approx(1, abs=0.2)
    leaning = iv.Rotation.from_matrix(MIX[:, :2].sum(1, keepdim=True) / 2**0.5, {"X": 1})
    assert flagged(audit(model, iv.Alignment({SITE: leaning}), test), "Divergence")


def test_a_moderate_divergence_is_flagged_only_if_the_swap_overshoots():
    scales = torch.full((WIDTH,), 0.05).index_fill(0, torch.tensor([0]), 1)
    turned = MIX[:, :2] @ torch.tensor([[0.96], [0.28]])
    leaning = iv.Alignment({SITE: iv.Rotation.from_matrix(turned, {"X": 1})})

    def report(model):
        return audit(model, leaning, examples(400, 1))

    # A weight w on feature 1 moves the answer 0.96 * (0.96 + 0.28 * w) times as far as x does.
    exact, far = (network(lambda x: x * scales, reading(1.0, w)) for w in (0.28 / 0.96, 3.0))
    assert report(exact).divergence == report(far).divergence
    assert 5 < report(exact).divergence[repr(SITE)] < 10
    assert report(exact).flags == []
    assert flagged(report(far), "Divergence", "surer of the answer")
    assert not flagged(report(far).with_limits(overshoot=1.8), "Divergence")
    assert not flagged(report(far).with_limits(divergence_with_overshoot=10), "Divergence")
    # Further than the whole vector but not than a real input, and then the other way round.
    assert not flagged(report(bypassed(far, 4)), "Divergence")
    assert not flagged(report(bypassed(exact, -2)), "Divergence")


def test_a_duplicated_variable_is_flagged():
    """Features 0 and 1 both hold it, and a third path cancels one, so either alone will do."""
    doubled = network(lambda x: x[:, [0, 0, *range(2, WIDTH)]], reading(1.0, 1.0))
    model = bypassed(doubled, -4)
    report = audit(model, fitted(model), examples(400, 1), refit=["complement"])
    assert min(report.iia, report.controls["complement"].iia) > 0.9
    assert flagged(report, "duplicated")
    assert not flagged(report, "dormant")


def test_no_such_variable_is_no_better_than_the_controls():
    model, data = (
        true_network(),
        partial(examples, after=lambda b, s: (b[0] > 0) ^ (s[1] * s[2] > 0)),
    )
    report = audit(model, fitted(model, data=data, epochs=3), data(400, 1))
    (flag,) = report.flags
    assert "not clearly better than the controls: none" in flag


def test_a_subspace_that_carries_more_is_not_isolated():
    model = network(lambda x: x, *unmixed(lambda h: two_classes(9 * h[:, 0] * h[:, 1])))
    test = examples(400, 1, lambda x: x[0] * x[1] > 0, lambda b, s: s[0] * b[1] > 0)
    assert audit(model, at(0), test).flags == []
    assert flagged(audit(model, at(0, 1), test), "not clearly better")
    partly = network(lambda x: x, *unmixed(lambda h: two_classes(9 * h[:, 0] * (h[:, 1] + 1))))
    test = examples(400, 1, lambda x: x[0] * (x[1] + 1) > 0, lambda b, s: s[0] * (b[1] + 1) > 0)
    assert flagged(audit(partly, at(0, 1), test), "Poor isolation")


def test_a_weak_or_spare_copy_and_a_poor_model_are_flagged():
    def features(x):
        return torch.cat(
            [x[:, :1].sign() * x[:, 1:2].abs(), x[:, :1].sign() * 1.2, x[:, 2:]], dim=1
        )

    assert flagged(
        audit(network(features, reading(1.0, 1.0)), at(0), examples(600, 1)),
        "Weak cause",
        "Not necessary",
    )
    assert flagged(
        audit(network(lambda x: x, reading(1.0, 1.5)), at(0), examples(400, 1)), "own accuracy"
    )


def test_seeds_that_disagree_are_flagged():
    """The fit starts at the answer, and is too short for any other start to get there."""
    model = true_network()
    fit = fitted(model, at(0)[SITE], epochs=1, lr=1e-3)
    report = audit(model, fit, examples(200, 1), refit=["other_seeds"])
    assert flagged(report, "another seed reaches only", "no direction within")
    assert report.skipped["complement"] == "it was switched off"


def test_a_fit_that_could_learn_any_labels_is_flagged():
    model = true_network()
    fit = fitted(model, at(0)[SITE], lambda count, seed: examples(4, seed), epochs=200)
    assert flagged(audit(model, fit, examples(200, 1), refit=["shuffled_labels"]), "Memorisation")


def test_bases_with_one_answer_still_show_necessity(sound):
    test = [e for e in examples(800, 1) if (e.base_label, e.label) == (1, 0)]
    assert not flagged(audit(*sound[:2], test, refit=False), "Not necessary")


def test_one_base_is_too_few(sound):
    first, *test = examples(100, 1)
    test = [dataclasses.replace(e, base=first.base, base_label=first.base_label) for e in test]
    assert flagged(audit(*sound[:2], test, refit=False), "only 1 distinct base ")


def test_another_metric_is_used_throughout(sound):
    def log_chance(logits, labels):
        return chance(logits, labels).log()

    report = audit(*sound[:2], examples(200, 1), metric=log_chance, refit=["shuffled_labels"])
    shuffled = report.controls["shuffled_labels"]
    assert shuffled.details["train_value"] == pytest.approx(shuffled.value, abs=1)
    assert report.flags == []


def test_leakage_is_counted(sound):
    model, fit, _ = sound
    seen, test = examples(600, 0), examples(100, 1)
    test[0] = dataclasses.replace(test[0], sources={"X": seen[5].base})
    report = audit(model, fit, [*test, *seen[:3]], refit=False)
    assert report.leakage == 4 / 103
    assert flagged(report, "Leakage: 4 of the 103")


@pytest.mark.slow
@pytest.mark.parametrize("component", ["mlp_activation", "block_output"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_transformers_give_the_same_audit_on_both_paths(family, component):
    model = wrap(family)
    labels = range(5) if family == "bert" else [" cat", " red dog", " a"]

    def data(count, seed):
        return [
            dataclasses.replace(e, label=labels[i % 3], base_label=labels[i % 2])
            for i, e in enumerate(text_examples(count, seed))
        ]

    site, before = (
        iv.Site(component, layer=1, token=slice(1, None), across="mean"),
        zoo.state_of(model.net),
    )
    fit = train(
        model,
        align(site, width=model.sites()[iv.Site(component, layer=1)]),
        data(9, 0),
        metric=chance,
        epochs=1,
    )
    state = torch.get_rng_state()
    tuned, plain = (audit(model, fit, data(12, 1), replay=replay) for replay in (True, False))
    assert ("row_space" in tuned.controls) == (component == "mlp_activation")
    assert tuned.skipped == plain.skipped
    for name, control in plain.controls.items():
        assert tuned.controls[name].value == pytest.approx(control.value, rel=1e-2), name
    assert tuned.divergence == pytest.approx(plain.divergence, rel=1e-3)
    assert zoo.state_of(model.net) == before
    assert torch.equal(state, torch.get_rng_state())


def chance(logits, labels):
    return logits.softmax(-1).gather(1, labels[:, None])[:, 0]


@pytest.mark.usefixtures("unseen_hooks")
def test_refits_use_the_cache_of_the_fit_while_it_is_right():
    model, data, rows = wrap("gpt2"), text_examples(200), []
    alignment = align(iv.Site("block_output", layer=1, token=-1))
    model.net.transformer.h[0].mlp.register_forward_pre_hook(
        lambda _, args: rows.append(len(args[0]))
    )

    def cost(fit):
        rows.clear()
        refits = ["complement", "shuffled_labels"]
        iv.audit(model, fit, text_examples(4, 1), refit=refits, progress=False)
        return sum(rows)

    quick = partial(train, model, alignment, data, epochs=1, batch_size=100)
    first = quick()
    assert cost(first) < 100
    second = quick()
    assert cost(first) > 400 > 100 > cost(second)
    model.net.transformer.h[0].register_forward_hook(lambda _, args, out: -out)
    assert cost(second) > 400

    third = quick()
    cache = weakref.ref(third._run.executor._runner.cache)
    assert pickle.loads(pickle.dumps(third)).losses == copy.deepcopy(third).losses == third.losses
    del third
    gc.collect()
    assert cache() is None


def test_the_best_cell_of_a_sweep_is_audited():
    model = true_network()
    options = {"sites": [SITE], "seeds": [0, 1], "batch_size": 40, "lr": 0.03, "progress": False}
    test = examples(200, 1)
    sweep = iv.sweep_das(model, examples(600, 0), test, epochs=4, **options)
    report = audit(model, sweep.fit(), test)
    assert (report.iia, report.flags, report.skipped) == (sweep.best["iia"], [], {})


def test_intervals_cover_when_examples_share_bases():
    random, clusters, covered = np.random.default_rng(0), np.arange(20).repeat(15), []
    for _ in range(300):
        scores = torch.tensor(random.random(300) < random.beta(1.4, 0.6, 20)[clusters]).float()
        bounds = [
            Clusters.of(bases[None]).interval(scores, is_share=True)
            for bases in (clusters, np.arange(300))
        ]
        covered.append([low <= 0.7 <= high for low, high in bounds])
    clustered, naive = np.mean(covered, axis=0)
    assert clustered > 0.92 > 0.7 > naive
    wilson = stats.binomtest(int(scores.sum()), 300).proportion_ci(method="wilson")
    assert bounds[1] == pytest.approx(wilson, abs=1e-3)


def test_repeating_the_test_examples_narrows_no_interval(sound):
    model, fit, _ = sound
    once, often = (audit(model, fit, examples(50, 1) * n, refit=False) for n in (1, 8))
    for name in ("none", "full"):
        assert often.controls[name].interval == pytest.approx(
            once.controls[name].interval, abs=0.01
        )


def test_the_report_as_text_a_page_a_plot_and_a_file(sound, tmp_path):
    report = dataclasses.replace(sound[2], alignment="<b>$x$</b>", flags=["<script>é"])
    assert all(name in str(report) for name in report.controls)
    assert "! <script>é" in str(report)
    assert "<script>" not in report._repr_html_()
    assert "&lt;b&gt;$x$" in report._repr_html_()
    bars = report.plot().axes[0].patches
    assert [bar.get_width() for bar in bars[1:]] == [c.iia for c in report.controls.values()]
    report.to_json(tmp_path / "audit.json")
    assert public_fields(iv.Audit.from_json(tmp_path / "audit.json")) == public_fields(report)


def public_fields(report):
    return dataclasses.asdict(dataclasses.replace(report, _evidence=None, _by_example=None))


def test_an_audit_saved_in_format_1_opens(tmp_path):
    report = iv.Audit.from_json(FIXTURE)
    report.to_json(tmp_path / "again.json")
    again, saved = (json.loads(file.read_text()) for file in (tmp_path / "again.json", FIXTURE))
    assert again == saved | {"format_version": 3, "metric": "accuracy"}
    (tmp_path / "new.json").write_text(FIXTURE.read_text().replace('version": 1', 'version": 9'))
    for name, message in (("new.json", "newer"), ("absent.json", "does not hold an audit")):
        with pytest.raises(iv.StorageError, match=message):
            iv.Audit.from_json(tmp_path / name)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"refit": ["shuffled"]}, "shuffled_labels"),
        ({"fit": "run"}, "must be an iv.Fit"),
        ({"test": []}, "non-empty"),
        ({"test": [iv.Example(torch.zeros(WIDTH), {}, 0)]}, "nothing to audit"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(iv.InputError, match=message):
        audit(true_network(), **{"fit": at(0), "test": examples(20, 1)} | options)
