"""Attribution patching is the derivative of patching."""

from dataclasses import replace

import pytest
import torch

import intervene as iv
from tests.support import circuits_by_hand as by_hand, families, zoo
from tests.support.pairs import QUIET, pairs

OPTIONS = {"method": "attribution", "gradient": "plain", "check": 0, **QUIET}


def slope(hand, component, layer, index, example, metric, mean=False):
    amount = torch.zeros((), requires_grad=True)
    source = hand.at(component, layer, example.sources["X"])[0][index]
    source = source.mean(0) if mean else source

    def patch(x):
        x[0][index] += amount * (source - x[0][index].detach().clone())

    with families.hooked(hand.place(component, layer), patch, rows=1):
        logits = hand.net(example.base[None]).logits[0, -1]
    return torch.autograd.grad(metric(logits, example), amount)[0]


def chance(logits, example):
    return logits.softmax(0)[example.label]


def changes(grid):
    return grid.scores - grid._unpatched[0]


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "opt"])
@pytest.mark.parametrize("component", ["head_output", "key_output"])
def test_heads_for_two_measures(name, component):
    net, examples = by_hand.build(name), pairs()
    hand, before = by_hand.Model(name, net), zoo.state_of(net)
    metrics = {"logit_difference": by_hand.difference, "probability": chance}
    options = {"component": component, "metric": [*metrics], "layers": [0, 2], "heads": [1, 3]}
    model = iv.IntervenableModel(net)
    grid = iv.patch_heads(model, examples, batch_size=2, **options, **OPTIONS)
    exact = iv.patch_heads(model, examples, **options, **QUIET)
    for key, metric in metrics.items():
        expected = [
            [
                [slope(hand, component, n, (slice(None), h), e, metric) for e in examples]
                for h in (1, 3)
            ]
            for n in (0, 2)
        ]
        estimate, true = grid.metrics[key], exact.metrics[key]
        torch.testing.assert_close(changes(estimate), torch.tensor(expected), atol=1e-4, rtol=1e-3)
        assert (estimate.base, estimate.source) == pytest.approx((true.base, true.source), abs=1e-5)
    assert zoo.state_of(net) == before


@pytest.mark.filterwarnings("ignore:Patching across")
@pytest.mark.parametrize("across", ["each", "mean", "concat"])
def test_tokens_of_sources_with_other_lengths(across):
    net, (first, second) = by_hand.build("gpt2"), pairs(2)
    examples = [replace(first, sources=second.sources), replace(second, sources=first.sources)]
    hand, token = by_hand.Model("gpt2", net), slice(-2, None)
    grid = iv.patch_tokens(
        iv.IntervenableModel(net), examples, tokens=[token], across=across, **OPTIONS
    )
    expected = [
        [
            slope(hand, "block_output", n, token, e, by_hand.difference, across == "mean")
            for e in examples
        ]
        for n in range(3)
    ]
    torch.testing.assert_close(changes(grid)[:, 0], torch.tensor(expected), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"component": "attention_weights"}),
        ("llama", {"metric": "log_odds"}),
        ("t5", {"stack": "encoder"}),
        ("bert", {}),
    ],
)
def test_it_meets_exact_patching_where_the_source_is_near(name, options):
    net = families.build(name).double()
    weight = net.get_input_embeddings().weight.data
    weight[5] = weight[4] + 2e-3 * torch.randn(families.WIDTH)
    labels = (0, 1) if name == "bert" else ([6, 7], [8, 9, 10])
    examples = [
        iv.Example(
            torch.tensor([*x, 4, 9]),
            {"X": torch.tensor([*x, 5, 9])},
            labels[0],
            base_label=labels[1],
        )
        for x in ([11], [12, 13])
    ]
    model = iv.IntervenableModel(net)
    grid = iv.patch_heads(
        model, examples, method="attribution", gradient="plain", **options, **QUIET
    )
    exact = iv.patch_heads(model, examples, **options, **QUIET)
    assert (changes(grid) - changes(exact)).norm() < 0.05 * changes(exact).norm()
    assert grid.agreement.error < 0.05
    assert exact.agreement is None
    largest = (exact.values - exact.base).abs().max().item()
    assert max(map(abs, grid.agreement.exact.values())) == pytest.approx(largest, rel=0.01)
    assert "Attribution of 3 x 4" in repr(grid)
    assert "Against exact patching, on 2 examples" in repr(grid)


def test_two_forward_passes_and_one_backward(unseen_hooks):
    net, calls = by_hand.build("gpt2"), []

    def count(module, args, output):
        if len(output) == 12:  # and not one of the self-check's small batches
            calls.append("forward")
            if output.requires_grad:
                output.register_hook(lambda _: calls.append("backward"))

    net.transformer.h[1].register_forward_hook(count)
    iv.patch_heads(iv.IntervenableModel(net), pairs(12), **OPTIONS)
    assert calls == ["forward", "backward", "forward"]


def test_a_poor_estimate_is_flagged():
    model = iv.IntervenableModel(by_hand.build("gpt2"))

    def saturated(logits, labels):
        return (50 * (logits[:, 4] - logits[:, 5])).tanh() + 1e-3 * logits[:, 4]

    grid = iv.patch_tokens(
        model, pairs(12), tokens=[-2, -1], metric=saturated, method="attribution", **QUIET
    )
    assert any("far from exact patching" in flag for flag in grid.flags)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "attributon"}, "Did you mean 'attribution'"),
        ({"metric": "accuracy"}, "no gradient"),
        ({"metric": ["probability", "kl"]}, "gradient is zero"),
    ],
)
def test_bad_arguments(options, cause):
    with pytest.raises(iv.InputError, match=cause):
        iv.patch_heads(iv.IntervenableModel(by_hand.build("gpt2")), pairs(), **OPTIONS | options)
