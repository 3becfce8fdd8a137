"""Models that mix tokens by other means than attention, against hooks and their own caches."""

import functools

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo
from tests.support.families import VERSION

pytestmark = pytest.mark.skipif(VERSION < (5, 27), reason="the paths are those of new versions")
close = functools.partial(assert_close, atol=2e-4, rtol=1e-3, check_dtype=False)
LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "linear_conv_kernel_dim": 2}
LINEAR |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
LINEAR["layer_types"] = ["linear_attention", "full_attention", "linear_attention"]
OPTIONS = {
    "qwen3_5_text": LINEAR,
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
    "mamba": {"state_size": 4, "expand": 2},
}
MIXERS = {"qwen3_5_text": "linear_attn", "lfm2": "conv", "mamba": "mixer"}
BASE, SOURCE = torch.tensor([[[4, 9, 6, 12, 7, 20]], [[5, 8, 10, 13, 7, 21]]])
STATE = iv.Site("recurrent_state", layer=0, token=2)


def build(family):
    net = zoo.build(family, **OPTIONS[family]).requires_grad_(False)
    for name, weight in net.named_parameters():
        if name.endswith("A_log"):
            weight.fill_(-3)  # so that a state lasts
    return net


def cache_after(net, ids):
    return net(ids, use_cache=True).cache


@pytest.mark.parametrize("family", OPTIONS)
@pytest.mark.parametrize("replay", [True, False])
def test_every_block_has_a_mixer(family, replay):
    net, examples = build(family), [iv.Example(BASE[0], {"X": SOURCE[0]}, 5)]
    options = {"metric": "cross_entropy", "replay": replay, "progress": False}
    grid = iv.patch_tokens(iv.IntervenableModel(net), examples, component="mixer_output", **options)
    for layer, block in enumerate(net.base_model.layers):
        mixer = getattr(block, MIXERS[family], None)
        if mixer is None:
            mixer = getattr(block.self_attn, "out_proj" if family == "lfm2" else "o_proj")
        theirs = zoo.activation(net, (mixer, "output"), {"input_ids": SOURCE})
        edit = functools.partial(torch.where, (torch.arange(6) == 4)[:, None], theirs)
        with zoo.hooked(mixer, "output", edit):
            close(grid.values[layer, 4], -net(BASE).logits[0, -1].log_softmax(0)[5])


def test_a_grid_skips_the_layers_without_attention(caplog):
    examples = [iv.Example(BASE[0], {"X": SOURCE[0]}, 5)]
    grid = iv.patch_heads(iv.IntervenableModel(build("lfm2")), examples, progress=False)
    assert {row["layer"] for row in grid.rows} == {1}
    assert "no head_output: 0, 2." in caplog.text


@pytest.mark.parametrize("family", ["qwen3_5_text", "mamba"])
def test_a_swap_of_the_recurrent_state_equals_one_in_the_cache(family):
    net = build(family)
    model, cache = iv.IntervenableModel(net), cache_after(net, BASE[:, :3])
    theirs = cache_after(net, SOURCE[:, :3]).layers[0].recurrent_states[0]
    close(model(SOURCE, read={"x": STATE}).reads["x"].flatten(), theirs.flatten())
    cache.layers[0].recurrent_states[0].copy_(theirs)
    for token in range(3, 6):
        expected = net(BASE[:, token, None], cache=cache, use_cache=True).logits[0, -1]
    close(model(BASE, iv.Swap(STATE, SOURCE)).output.logits[0, -1], expected)
    assert not torch.allclose(expected, net(BASE).logits[0, -1], atol=1e-3)

    # Beside a shorter row, on a dataset, and in training.
    examples = [iv.Example(BASE[0, :stop], {"X": SOURCE[0]}, 5) for stop in (6, 4)]
    alignment = iv.Alignment({STATE: iv.Rotation(theirs.numel(), {"X": 4}, seed=0)})
    for replay in True, False:
        options = {"metric": "cross_entropy", "replay": replay, "progress": False}
        result = iv.evaluate(model, iv.Swap(STATE, iv.SourceOf("X")), examples, **options)
        close(result.scores[0], -expected.log_softmax(0)[5])
        grid = iv.patch_tokens(model, examples[:1], component="recurrent_state", **options)
        close(grid.values[0, 2], result.scores[0])
        losses = iv.train_das(model, alignment, examples, epochs=5, **options).losses
        assert losses[-1] < losses[0]


def test_generation_goes_on_from_an_edited_state():
    model = iv.IntervenableModel(build("qwen3_5_text"))
    edit, ids = iv.Add(STATE, torch.linspace(-5, 5, 32)), BASE
    for _ in range(4):
        ids = torch.cat([ids, model(ids, edit).output.logits[:, -1:].argmax(-1)], 1)
    options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": None}
    assert model.generate(BASE, edit, **options).tokens == ids[:, 6:].tolist()
    assert model.generate(BASE, **options).tokens != ids[:, 6:].tolist()


def test_a_state_needs_one_token():
    later = iv.Site("recurrent_state", layer=0, token=4)
    for edits, read in ([iv.Zero(STATE), iv.Zero(later)], {}), ([iv.Zero(STATE)], {"x": later}):
        with pytest.raises(iv.SiteError, match="only one token"):
            iv.IntervenableModel(build("mamba"))(BASE, edits, read=read)
    with pytest.raises(iv.SiteError, match="Select just one"):
        iv.IntervenableModel(build("mamba"))(BASE, iv.Zero(iv.Site("recurrent_state", layer=0)))
