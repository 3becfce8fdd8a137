"""Offloaded weights stay offloaded between a fit's forward pass and its backward pass."""

import gc
import weakref

import accelerate
import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support.helpers import align, text_examples, train, wrap


@pytest.mark.parametrize(
    ("family", "blocks"), [("gpt2", "transformer.h"), ("llama", "model.layers")]
)
def test_autograd_holds_none_of_them_and_the_fit_is_the_same(family, blocks, tmp_path, monkeypatch):
    model, start = wrap(family), align(iv.Site("block_output", layer=0, token=-2))
    expected = train(model, start, text_examples())
    on_disk = {f"{blocks}.{layer}": "disk" for layer in (1, 2)}
    leaves = [name for name, module in model.net.named_modules() if not [*module.children()]]
    device_map = {name: "cpu" for name in leaves if not name.startswith(tuple(on_disk))} | on_disk
    accelerate.dispatch_model(model.net, device_map, main_device="cpu", offload_dir=tmp_path)

    loaded, held = [], []
    load = accelerate.utils.OffloadedWeightsLoader.__getitem__

    def watched(store, name):
        weight = load(store, name).clone()
        loaded.append(weakref.ref(weight.untyped_storage()))
        return weight

    def loss(logits, labels):
        if logits.requires_grad:
            gc.collect()
            held.append(sum(storage() is not None for storage in loaded))
        return torch.nn.functional.cross_entropy(logits, labels)

    monkeypatch.setattr(accelerate.utils.OffloadedWeightsLoader, "__getitem__", watched)
    fit = train(
        iv.IntervenableModel(model.net, tokenizer=model.tokenizer),
        start,
        text_examples(),
        loss=loss,
    )
    assert loaded
    assert set(held) == {0}
    assert_close(fit.losses, expected.losses, atol=1e-4, rtol=1e-4)
