"""Sites as values, finding them in a model, and the errors when that fails."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

import intervene as iv
from tests.support import zoo
from tests.support.helpers import wrap


def test_sites_are_frozen_hashable_values():
    site = iv.Site("block_output", layer=np.int64(1), token=slice(1, 3), dims=torch.tensor([0, 2]))
    same = iv.Site("block_output", layer=1, token=slice(1, 3), dims=[0, 2])
    assert {site: 1}[same] == 1
    assert site != dataclasses.replace(site, token=slice(1, 4))
    assert iv.Site.module("block_output") != iv.Site("block_output")
    assert iv.Site.module("a", token=slice(2)) != iv.Site.module("a", token=slice(2), side="input")
    assert len({iv.Site.module("a", token=slice(2)), iv.Site.module("a", token=slice(2))}) == 1
    assert repr(iv.Site.module("a", token=0)) == "Site.module('a', token=0)"
    with pytest.raises(dataclasses.FrozenInstanceError):
        site.layer = 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": 1.5}, "token must be an int, a slice or a list"),
        ({"token": True}, "token must be an int"),
        ({"token": []}, "selects nothing"),
        ({"dims": [True, False]}, "must be an int"),
        ({"dims": slice(None, None, -1)}, "must be positive"),
        ({"layer": "8"}, "layer must be an int"),
        ({"across": "cat"}, "Did you mean 'concat'"),
    ],
)
def test_malformed_sites(options, message):
    with pytest.raises(iv.SiteError, match=message):
        iv.Site("block_output", **options)


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (iv.Site("blok_output", layer=0), "Did you mean 'block_output'"),
        (iv.Site("transformer.ln_f"), r"use iv.Site.module\('transformer.ln_f'\)"),
        (iv.Site("block_output"), "from 0 to 2"),
        (iv.Site("block_output", layer=3), "from 0 to 2"),
        (iv.Site("embedding_output", layer=0), "no layer"),
        (iv.Site.module("transformer.h.1.mpl"), "Did you mean 'transformer.h.1.mlp'"),
        (iv.Site.module("transformer.h"), "never called"),
        (iv.Site.module("transformer.wpe"), "input has 3 rows"),
        (iv.Site.module("transformer.wte", side="input"), "only floating-point"),
        (iv.Site.module("transformer.h.0", call=1), "called only 1 times"),
        (iv.Site.module("transformer.h.0.attn", key=5), r"no tensor at key=5.*\[0\]"),
        (iv.Site("block_output", layer=0, token=3), "out of range for row 1, which has 3 tokens"),
        (iv.Site("block_output", layer=0, token=-4), "out of range for row 1"),
        (iv.Site("block_output", layer=0, token=slice(0, 4)), "out of range for row 1"),
        (iv.Site("block_output", layer=0, token=slice(3, None)), "selects nothing for row 1"),
        (iv.Site("block_output", layer=0, token=[2, -1]), "same index twice for row 1"),
        (iv.Site("block_output", layer=0, token="subject"), "no span 'subject'"),
        (iv.Site("block_output", layer=0, dims=16), "out of range for width 16"),
        (iv.Site("block_output", layer=0, dims=slice(8, 17)), "out of range for width 16"),
        (iv.Site("block_output", layer=0, across="concat"), "same number of tokens"),
    ],
)
def test_errors_name_the_site_and_the_cause(site, message):
    with pytest.raises(iv.SiteError, match=message) as caught:
        wrap("gpt2")(zoo.TEXTS, [iv.Zero(site)])
    assert repr(site) in str(caught.value)


def test_negative_layers_count_from_the_end():
    read = {str(layer): iv.Site("mlp_output", layer=layer) for layer in (-1, 2)}
    assert torch.equal(*wrap("llama")(zoo.TEXTS, read=read).reads.values())


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.end = nn.Identity(), nn.Identity()

    def forward(self, x):
        return self.end(self.shared(self.shared(x) + 1) * 10)


def test_a_module_that_fires_twice_needs_its_call_named():
    model, x = iv.IntervenableModel(Twice()), torch.ones(1, 1)
    with pytest.raises(iv.SiteError, match="more than once.*call="):
        model(x, read={"h": iv.Site.module("shared")})
    with pytest.raises(iv.SiteError, match="more than once"):  # though the source run stops early
        model(x, [iv.Swap(iv.Site.module("end"), x, source_site=iv.Site.module("shared"))])
    outputs = [model(x, [iv.Set(iv.Site.module("shared", call=c), 5)]).output for c in (0, 1)]
    assert [output.item() for output in outputs] == [60, 50]
    assert list(model.sites(x)) == [
        iv.Site.module("shared", call=0),
        iv.Site.module("shared", call=1),
        iv.Site.module("end"),
    ]


def test_a_plain_module_lists_paths_and_has_no_components():
    model, x = iv.IntervenableModel(zoo.mlp()), torch.randn(3, 6)
    assert list(model.sites().values()) == [16, None, 16, None, 5]
    assert model.sites(x) == {iv.Site.module(str(i)): 16 if i < 4 else 5 for i in range(5)}
    with pytest.raises(iv.SiteError, match=r"Use iv.Site.module\(path\)"):
        model(x, read={"h": iv.Site("block_output", layer=0)})
    with pytest.raises(iv.SiteError, match="no token axis"):
        model(x, read={"h": iv.Site.module("0", token=-1)})
    with pytest.raises(iv.SiteError, match="Batch the input"):
        model(x[0], read={"h": iv.Site.module("0")})


def test_a_transformer_inside_a_users_module_keeps_its_components():
    class Mine(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = zoo.build("bert").bert

        def forward(self, input_ids, attention_mask):
            return self.body(input_ids, attention_mask).last_hidden_state

    model = iv.IntervenableModel(Mine(), tokenizer=zoo.tokenizer())
    read = {"h": iv.Site("block_output", layer=2, token=-1)}
    inputs = model.tokenizer(zoo.TEXTS, padding=True, return_tensors="pt")
    for base in (zoo.TEXTS, (inputs["input_ids"], inputs["attention_mask"])):
        result = model(base, read=read)
        assert torch.equal(result.reads["h"][1, 0], result.output[1, 2])


def test_feature_maps_are_flattened():
    model = iv.IntervenableModel(nn.Sequential(nn.Conv2d(1, 2, 1)))
    x = torch.randn(3, 1, 4, 5)
    output = model(x, [iv.Zero(iv.Site.module("0", dims=slice(20, 40)))]).output
    assert torch.equal(output[:, 0], model.net(x)[:, 0])
    assert not output[:, 1].any()


def test_layouts_that_would_be_misread_are_refused():
    x = torch.randn(4, 4, 4)
    recurrent = iv.IntervenableModel(nn.Sequential(nn.GRU(4, 4)))
    with pytest.raises(iv.SiteError, match="batch_first=False"):
        recurrent(x, read={"h": iv.Site.module("0", token=0)})

    ids = torch.full((1, 3), 2)
    square = {"input_ids": ids, "attention_mask": torch.zeros(1, 1, 3, 3)}
    with pytest.raises(iv.SiteError, match="tokens cannot be counted"):
        wrap("llama")(square, read={"h": iv.Site("block_output", layer=0, token=-1)})
