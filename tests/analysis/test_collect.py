"""`collect` against a hand-written hook on each input alone."""

import errno
import io
import random
import tempfile
from functools import partial

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo
from tests.support.helpers import sentence, wrap

collect = partial(iv.collect, batch_size=3, progress=False)
RANDOM = random.Random(0)
TEXTS = [sentence(RANDOM) for _ in range(7)] * 2


def by_hand(model, text, component="block_output", layer=1):
    inputs = model.tokenizer(text, return_tensors="pt")
    return zoo.activation(model.net, zoo.place(model.net, component, layer), inputs)[0]


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_each_input_has_its_own_activations_and_then_zeros(family):
    model = wrap(family)
    sites = {
        "all": iv.Site("block_output", layer=1),
        "last": iv.Site("mlp_activation", layer=0, token=-1),
        "mean": iv.Site("block_output", layer=1, across="mean"),
    }
    found = collect(model, TEXTS, sites)
    for at, text in enumerate(TEXTS):
        whole = by_hand(model, text)
        assert_close(found["all"][at, : len(whole)], whole)
        assert not found["all"][at, len(whole) :].any()
        assert_close(found["last"][at, 0], by_hand(model, text, "mlp_activation", 0)[-1])
        assert_close(found["mean"][at].flatten(), whole.mean(0))


def test_a_span_may_be_longest_in_a_short_input():
    model, prompt = wrap("gpt2"), iv.Template("the {subject} {rest}")
    inputs = [
        prompt(subject="big red cat", rest="sat"),
        prompt(subject="dog", rest="sat on a red mat"),
    ]
    found = collect(
        model, inputs, {"h": iv.Site("block_output", layer=1, token="subject")}, batch_size=1
    )
    assert_close(found["h"][0], by_hand(model, "the big red cat sat")[1:4])
    assert_close(found["h"][1, :1], by_hand(model, "the dog sat on a red mat")[1:2])


def test_each_distinct_input_runs_once_and_no_further_than_the_last_site():
    model, rows = wrap("gpt2"), {1: [], 2: []}
    for layer, seen in rows.items():
        block = model.net.transformer.h[layer]
        block.register_forward_pre_hook(lambda _, args, seen=seen: seen.append(len(args[0])))
    collect(model, TEXTS, {"h": iv.Site("block_output", layer=1, token=-1)})
    assert rows == {1: [3, 3, 1], 2: []}


def test_a_result_over_the_memory_budget_is_kept_on_disk_or_refused():
    model, read = wrap("gpt2"), {"h": iv.Site("block_output", layer=1)}
    on_disk = collect(model, TEXTS, read, budget=iv.Budget(host=0))
    assert_close(on_disk, collect(model, TEXTS, read))
    with pytest.raises(iv.InputError, match="over the budget"):
        collect(model, TEXTS, read, budget=iv.Budget(host=0, disk=0))


def test_a_padded_batch_gives_what_its_texts_give():
    model, read = wrap("gpt2"), {"h": iv.Site("block_output", layer=1, token=-1)}
    batch = model.tokenizer(TEXTS, padding=True, return_tensors="pt")
    assert_close(collect(model, batch, read), collect(model, TEXTS, read))


@pytest.mark.parametrize("inputs", ["the cat", [], torch.zeros(0, 3)])
def test_inputs_must_be_several(inputs):
    with pytest.raises(iv.InputError):
        collect(wrap("gpt2"), inputs, {"h": iv.Site("block_output", layer=1)})


def test_a_full_disk_is_an_error(monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **_: Full())
    model, read = iv.IntervenableModel(torch.nn.Sequential(torch.nn.ReLU())), iv.Site.module("0")
    with pytest.raises(iv.InputError, match="No space left"):
        iv.collect(model, torch.randn(500, 64), {"h": read}, budget=iv.Budget(host=1000))
