"""An audit judges each variable and each site, and says only what it has measured."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import intervene as iv
from intervene.analysis.audit.audit_set import AuditSet
from intervene.analysis.audit.controls.contributions import contributions
from intervene.analysis.audit.controls.untrained import untrained_copy
from intervene.execution.config import ExecutionConfig
from intervene.metrics import as_metric
from tests.support import planted
from tests.support.helpers import text_examples, wrap
from tests.support.planted import WIDTH, Function, examples, linear, two_classes

audit = partial(planted.audit, refit=False)
FIRST, SECOND = iv.Site.module("0"), iv.Site.module("2")


def two_signs(x):
    """One class for each pair of signs of features 0 and 1."""
    return 5 * (two_classes(x[:, 0])[:, :, None] + two_classes(x[:, 1])[:, None]).flatten(1)


def swaps(*kinds):
    """Examples for `two_signs`, which swap the variables of each of `kinds` in turn."""
    found = []
    for at, (base, *given) in enumerate(torch.randn(400, 3, WIDTH, generator=seeded())):
        sources = dict(zip(kinds[at % len(kinds)], given, strict=False))
        x, y = sources.get("X", base)[0], sources.get("Y", base)[1]
        label, base_label = (2 * int(a > 0) + int(b > 0) for a, b in ((x, y), base[:2]))
        found.append(iv.Example(base, sources, label, base_label=base_label))
    return found


def seeded():
    return torch.Generator().manual_seed(0)


def flags_of_signs(y, *kinds):
    model = iv.IntervenableModel(nn.Sequential(nn.Identity(), Function(two_signs)))
    alignment = iv.Alignment({FIRST: iv.Neurons(WIDTH, {"X": [0], "Y": [y]})})
    return audit(model, alignment, swaps(*kinds)).flags


def test_two_true_variables_raise_no_flag():
    assert flags_of_signs(1, "X", "Y", "XY") == flags_of_signs(1, "XY") == []


def test_a_variable_that_is_never_swapped_is_untested():
    (flag,) = flags_of_signs(1, "X")
    assert flag.startswith("Untested: no test example has a swap of Y ")


def test_a_useless_variable_does_not_hide_behind_a_true_one():
    rare = flags_of_signs(5, *"XXXXXXXY")
    assert any("not clearly better than the controls" in f and "swap only Y" in f for f in rare)
    never_alone = flags_of_signs(5, "X", "XY")
    assert any(flag.startswith("No clear effect of Y") for flag in never_alone)
    assert not any("X" in flag for flag in rare + never_alone)


def in_series(first, second):
    """The audit of a neuron at each of two sites. Only the second is read by a linear layer."""
    row = 4 * torch.eye(WIDTH)[0]
    net = nn.Sequential(nn.Identity(), nn.Tanh(), nn.Identity(), linear(torch.stack([-row, row])))
    sites = {FIRST: first, SECOND: second}
    alignment = iv.Alignment({s: iv.Neurons(WIDTH, {"X": [at]}) for s, at in sites.items()})
    return audit(iv.IntervenableModel(net), alignment, examples(300, 1))


def test_a_useless_site_is_named_and_a_second_true_one_is_not():
    assert in_series(0, 0).flags == []
    (flag,) = in_series(3, 0).flags
    assert flag.startswith(f"No clear effect of X at {FIRST}")


def test_the_null_space_does_nothing_beside_a_site_that_has_none():
    controls = in_series(0, 0).controls
    assert controls["null_space"].iia == controls["none"].iia < 0.6
    assert controls["row_space"].iia == 1


def test_a_dormant_pathway_does_not_hide_behind_a_true_site():
    """Feature 1 never varies at the second site, whose direction moves feature 2 into it."""
    readout = linear(nn.functional.pad(torch.tensor([[-1.0, 0], [1, 16]]), (0, WIDTH - 2)))
    copied = Function(lambda x: x[:, [0, 1, 0, *range(3, WIDTH)]] * (torch.arange(WIDTH) != 1))
    net = nn.Sequential(nn.Identity(), copied, nn.Identity(), readout)
    leaning = torch.eye(WIDTH)[:, 1:3].sum(1, keepdim=True) / 2**0.5
    bases = iv.Neurons(WIDTH, {"X": [0]}), iv.Rotation.from_matrix(leaning, {"X": 1})
    alignment = iv.Alignment(dict(zip((FIRST, SECOND), bases, strict=True)))
    report = audit(iv.IntervenableModel(net), alignment, examples(300, 1))
    assert report.controls["row_space"].iia > 0.95
    assert any("dormant" in flag and f"X at {SECOND} alone" in flag for flag in report.flags)


@pytest.mark.parametrize("reads_one_token", [True, False])
def test_a_mean_over_tokens_is_flagged_if_it_moves_the_answer_by_itself(reads_one_token):
    def feature(x):
        return x[..., 0, 0] if reads_one_token else x[..., 0].mean(-1)

    net = nn.Sequential(nn.Identity(), Function(lambda x: two_classes(feature(x))))
    test = [
        iv.Example(b, {"X": s}, int(feature(s) > 0), base_label=int(feature(b) > 0))
        for b, s in torch.randn(200, 2, 5, 3, generator=seeded())
    ]
    site = iv.Site.module("0", token=slice(None), across="mean")
    report = audit(iv.IntervenableModel(net), iv.Alignment({site: iv.Neurons(3, {"X": 1})}), test)
    assert any(flag.startswith("Averaging") for flag in report.flags) == reads_one_token


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_each_subspace_scores_as_an_alignment_of_its_own_does(family):
    model, test = (
        wrap(family),
        [replace(e, label=1) for e in text_examples(16) if [*e.sources] == ["X"]],
    )
    sites = [
        iv.Site("block_output", layer=layer, token=slice(1, None), across="mean")
        for layer in (0, 1)
    ]
    bases = {site: iv.Rotation(16, {"X": 8}, seed=site.layer) for site in sites}

    def logit(logits, labels):
        return logits[:, 1]

    network, config = model._network, ExecutionConfig(batch_size=4)
    with AuditSet.open(network, iv.Alignment(bases), test, as_metric(logit), config) as audited:
        parts = contributions(audited)
    for part, other, site in zip(parts, reversed(parts), sites, strict=True):
        alone = iv.Alignment({site: bases[site]})
        plain = iv.evaluate(model, alone, test, metric=logit, replay=False, progress=False).scores
        assert_close(part.alone.values, plain, atol=1e-4, rtol=1e-4)
        assert_close(other.without.values, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("feature", "words"), [(0, "in 1.00 of"), (1, "may not compute")])
def test_a_model_whose_top_answer_is_neither_label(feature, words):
    def logits(x):
        return nn.functional.pad(two_classes(x[:, feature]), (0, 1), value=6.0)

    model = iv.IntervenableModel(nn.Sequential(nn.Identity(), Function(logits)))
    flags = audit(model, iv.Alignment({FIRST: iv.Neurons(WIDTH, {"X": 1})}), examples(100, 1)).flags
    assert "accuracy is only 0.00" in flags[0]
    assert words in flags[0]
    assert ("may not compute" in " ".join(flags)) == bool(feature)


@pytest.mark.parametrize("kind", ["gemma2", "gpt2"])
def test_the_random_model_is_drawn_as_a_new_one_is(kind, tmp_path):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 32}
    sizes |= {"num_key_value_heads": 2, "intermediate_size": 64, "vocab_size": 64}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    new = transformers.AutoModelForCausalLM.from_config(config)
    new.save_pretrained(tmp_path)
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    for weight in trained.parameters():
        weight.data = weight.data + 3
    drawn = untrained_copy(iv.IntervenableModel(trained)._network, 0)
    for (name, ours), theirs in zip(drawn.named_parameters(), new.parameters(), strict=True):
        assert ours.mean().item() == pytest.approx(theirs.mean().item(), abs=0.003), name
        assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.1), name
