"""Grids of any edit, and mean ablation on a dataset, against hand-written hooks."""

import math

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo

HEAD = zoo.build("llama").config.head_dim
RANDOM = torch.Generator().manual_seed(0)
PROMPTS = [torch.randint(5, 20, [length], generator=RANDOM) for length in (4, 6, 5, 6, 3)]
PROMPTS.append(PROMPTS[0])  # which then counts twice in a mean
EXAMPLES = [iv.Example(prompt, label=7) for prompt in PROMPTS]
OPTIONS = {"progress": False, "batch_size": 2, "metric": "probability"}


@pytest.fixture(scope="module")
def model():
    return iv.IntervenableModel(zoo.build("llama"))


def by_hand(model, layer, change, prompts=PROMPTS):
    """The label's probability, after `change` has acted on the heads' outputs `[tokens, width]`."""
    projection = model.net.model.layers[layer].self_attn.o_proj

    def hook(module, args):
        changed = args[0].clone()
        change(changed[0])
        return (changed,)

    with torch.no_grad(), projection.register_forward_pre_hook(hook):
        return torch.stack([model.net(x[None]).logits[0, -1].softmax(0)[7] for x in prompts])


def mean_by_hand(model, layer, prompts):
    seen = []
    by_hand(model, layer, seen.append, prompts)
    return torch.cat(seen).mean(0)


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("kind", ["zero", "mean", "mean of others"])
def test_ablating_each_head(model, kind, replay):
    reference = PROMPTS[1:3] if kind == "mean of others" else None
    edit = iv.Zero if kind == "zero" else lambda site: iv.Mean(site, reference)
    grid = iv.patch_heads(model, EXAMPLES, layers=[0, 1], edit=edit, replay=replay, **OPTIONS)
    assert not grid.plan.fallbacks
    for layer, by_head in enumerate(grid.scores):
        value = mean_by_hand(model, layer, reference or PROMPTS) * (kind != "zero")
        for head, scores in enumerate(by_head):
            dims = slice(head * HEAD, (head + 1) * HEAD)
            expected = by_hand(model, layer, lambda x, d=dims, v=value: x[:, d].copy_(v[d]))
            assert_close(scores, expected, atol=1e-5, rtol=1e-4)
    assert grid.base == pytest.approx(by_hand(model, 0, lambda x: None).mean().item(), abs=1e-5)
    assert math.isnan(grid.source)
    assert "on 6 examples" in str(grid)
    assert "nan" not in str(grid) + str(grid.rows)


def test_a_mean_in_a_subspace_in_evaluate(model):
    site, rotation = iv.Site("head_output", layer=0), iv.Rotation(32, {"X": 3}, seed=0)
    result = iv.evaluate(model, iv.Mean(site, subspace=rotation["X"]), EXAMPLES, **OPTIONS)
    mean, columns = mean_by_hand(model, 0, PROMPTS), rotation.matrix.detach()
    expected = by_hand(model, 0, lambda x: x.add_((mean - x) @ columns @ columns.T))
    assert_close(result.scores, expected, atol=1e-5, rtol=1e-4)


def test_a_window_of_layers_is_one_cell(model):
    window = [iv.Site("mlp_output", layer=layer, token=-1) for layer in (0, 1)]
    grid = iv.patch(model, EXAMPLES, [window], edit=iv.Zero, **OPTIONS)
    with torch.no_grad():
        logits = [model(x[None], map(iv.Zero, window)).output.logits[0, -1] for x in PROMPTS]
    assert_close(grid.scores[0, 0], torch.stack(logits).softmax(1)[:, 7], atol=1e-5, rtol=1e-4)


def test_a_swap_as_the_edit_gives_the_default_grid(model):
    pairs = [iv.Example(PROMPTS[a], {"X": PROMPTS[b]}, 7) for a, b in ((1, 3), (3, 1))]
    grid = iv.patch_tokens(model, pairs, edit=lambda x: iv.Swap(x, iv.SourceOf("X")), **OPTIONS)
    assert_close(grid.scores, iv.patch_tokens(model, pairs, **OPTIONS).scores)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"edit": iv.Zero(iv.Site("block_output", layer=0)), "tokens": -1}, "from a site"),
        ({"edit": iv.Zero, "method": "attribution", "tokens": -1}, "method='exact'"),
        ({"edit": iv.Zero}, r"has 4 tokens, but examples\[1\] has 6, so"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(iv.InputError, match=message):
        iv.patch_tokens(model, EXAMPLES, **options, **OPTIONS)
