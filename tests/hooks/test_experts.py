"""The sites of a mixture of experts, against its arithmetic written out by hand."""

import functools

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo
from tests.support.families import VERSION

pytestmark = pytest.mark.skipif(VERSION < (5, 27), reason="older versions do not fuse the experts")
close = functools.partial(assert_close, atol=1e-4, rtol=1e-3, check_dtype=False)
QUIET = {"progress": False}
SIZES = {"num_experts_per_tok": 2, "moe_intermediate_size": 12}
OPTIONS = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_moe": SIZES | {"num_experts": 4, "shared_expert_intermediate_size": 12},
    "qwen3_moe": SIZES | {"num_experts": 4},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "head_dim": 4},
}
families = pytest.mark.parametrize("family", OPTIONS)
BASE, SOURCE = torch.tensor([[[4, 9, 6, 12, 7, 20]], [[5, 8, 10, 13, 7, 21]]])
ROUTER = iv.Site("router_weights", layer=1)


def routing_of(net, layer, run):
    """The experts' input, and the `[tokens, experts]` weights, while `run` calls the model."""
    seen = []
    with net.model.layers[layer].mlp.experts.register_forward_pre_hook(lambda _, x: seen.append(x)):
        run()
    hidden, chosen, weights = seen[-1]
    return hidden, torch.zeros(len(hidden), 4).scatter(1, chosen, weights)


def weighted_outputs(net, layer, hidden, weights):
    """`[tokens, experts, width]`."""
    experts = net.model.layers[layer].mlp.experts
    gate, up = torch.einsum("tw,eiw->tei", hidden, experts.gate_up_proj).chunk(2, -1)
    outputs = torch.einsum("tei,ewi->tew", functional.silu(gate) * up, experts.down_proj)
    return weights[..., None] * outputs


def routed_as(net, layer, weights):
    def replace_output(module, args, output):
        return weighted_outputs(net, layer, args[0], weights).sum(1)

    return net.model.layers[layer].mlp.experts.register_forward_hook(replace_output)


@families
def test_reads_and_edits(family):
    net = zoo.build(family, **OPTIONS[family])
    hidden, weights = routing_of(net, 1, lambda: net(BASE))
    model, busiest = iv.IntervenableModel(net), int(weights.sum(0).argmax())
    expert = iv.Site("expert_output", layer=1, head=busiest)
    reads = model(BASE, read={"router": ROUTER, "expert": expert}).reads
    close(reads["router"][0], weights)
    close(reads["expert"][0], weighted_outputs(net, 1, hidden, weights)[:, busiest])

    _, theirs = routing_of(net, 1, lambda: net(SOURCE))
    without_expert = weights * (torch.arange(4) != busiest)
    for edit, routing in (iv.Swap(ROUTER, SOURCE), theirs), (iv.Zero(expert), without_expert):
        with routed_as(net, 1, routing):
            expected = net(BASE).logits
        close(model(BASE, edit).output.logits, expected)
        assert not torch.allclose(expected, net(BASE).logits, atol=1e-2)


def test_the_shared_expert():
    net = zoo.build("qwen2_moe", **OPTIONS["qwen2_moe"])
    with zoo.hooked(net.model.layers[1].mlp.shared_expert, "output", torch.zeros_like):
        expected = net(BASE).logits
    edit = iv.Zero(iv.Site("shared_expert_output", layer=1))
    close(iv.IntervenableModel(net)(BASE, edit).output.logits, expected)


@families
@pytest.mark.parametrize("replay", [True, False])
def test_a_swap_holds_the_routing_or_says_how_often_it_moved(family, replay):
    net = zoo.build(family, **OPTIONS[family])
    model, site = iv.IntervenableModel(net), iv.Site("block_output", layer=0, token=[2, 3, 4, 5])
    examples, swap = [iv.Example(BASE[0], {"X": SOURCE[0]}, 5)], iv.Swap(site, iv.SourceOf("X"))
    theirs = zoo.activation(net, (net.model.layers[0], "output"), {"input_ids": SOURCE})

    def swapped():
        def edit(hidden):
            return torch.cat([hidden[:, :2], theirs[:, 2:]], 1)

        with zoo.hooked(net.model.layers[0], "output", edit):
            return -net(BASE).logits[0, -1].log_softmax(0)[5].item()

    before = [routing_of(net, layer, lambda: net(BASE))[1] for layer in (1, 2)]
    after = [routing_of(net, layer, swapped)[1] for layer in (1, 2)]
    moved = ((torch.stack(before) != 0) != (torch.stack(after) != 0)).any(2)[:, 2:].float().mean()
    options = {"metric": "cross_entropy", "replay": replay, **QUIET}
    free = iv.evaluate(model, swap, examples, **options)
    close((free.value, free.routing_moved), (swapped(), float(moved)))
    assert moved > 0
    assert "choices of experts moved" in str(free)

    held = iv.evaluate(model, swap, examples, hold_routing=True, **options)
    with routed_as(net, 1, before[0]), routed_as(net, 2, before[1]):
        close(held.value, swapped())
    assert held.routing_moved == 0


def test_a_grid_of_experts():
    net = zoo.build("mixtral", **OPTIONS["mixtral"])
    examples, options = [iv.Example(BASE[0], label=5)], {"metric": "cross_entropy", **QUIET}
    grid = iv.patch_heads(
        iv.IntervenableModel(net), examples, component="expert_output", edit=iv.Zero, **options
    )
    for layer in range(3):
        _, weights = routing_of(net, layer, lambda: net(BASE))
        for expert in range(4):
            with routed_as(net, layer, weights * (torch.arange(4) != expert)):
                close(grid.values[layer, expert], -net(BASE).logits[0, -1].log_softmax(0)[5])


def test_routing_cannot_be_held_without_experts():
    edit, examples = iv.Zero(iv.Site("block_output", layer=0)), [iv.Example(BASE[0], label=5)]
    with pytest.raises(iv.InputError, match="before a router"):
        iv.evaluate(iv.IntervenableModel(zoo.build("llama")), edit, examples, hold_routing=True)
