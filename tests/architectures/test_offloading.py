"""Offloaded weights stay offloaded between a fit's forward pass and its backward pass."""

import gc
import weakref

import accelerate
import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from intervene.execution.storage import fingerprint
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


def test_a_block_is_loaded_once_for_all_the_cells_of_a_step(tmp_path, monkeypatch):
    model = wrap("llama")
    accelerate.disk_offload(model.net, tmp_path, torch.device("cpu"))
    passes = []
    load = accelerate.utils.OffloadedWeightsLoader.__getitem__

    def counted(store, name):
        if name.endswith("layers.2.mlp.up_proj.weight") and torch.is_grad_enabled():
            passes.append(name)
        return load(store, name)

    monkeypatch.setattr(accelerate.utils.OffloadedWeightsLoader, "__getitem__", counted)
    ids = torch.randint(4, 20, (24, 2, 12), generator=torch.Generator().manual_seed(0))
    examples = [iv.Example(base, {"X": source}, 5) for base, source in ids]
    # Together these 36 cells have several times the tokens of a usual shared pass.
    grid = {"layers": [0, 1], "tokens": [0, 4, -1], "ranks": [1, 2], "seeds": [0, 1, 2]}
    options = {"epochs": 2, "batch_size": 24, "progress": False}
    iv.sweep_das(iv.IntervenableModel(model.net), examples, examples[:2], **grid, **options)
    assert len(passes) == 2  # the forward pass of each step


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_folder_goes_on_whichever_weights_are_offloaded(family, tmp_path, monkeypatch):
    def sweep(out, *, offloads, changes=False):
        model = wrap(family)
        if changes:  # so little that no output shows it
            [*model.net.parameters()][-3].data.view(-1)[0] += 1e-6
        if offloads:
            accelerate.disk_offload(model.net, tmp_path / f"weights {changes}", torch.device("cpu"))
        model = iv.IntervenableModel(model.net, tokenizer=model.tokenizer)
        options = {"layers": 0, "epochs": 1, "out": tmp_path / out, "progress": False}
        return iv.sweep_das(model, text_examples(), text_examples(), **options).rows

    assert sweep("new", offloads=False) == sweep("new", offloads=True)
    with pytest.raises(iv.StorageError, match="weights"):
        sweep("new", offloads=True, changes=True)
    with monkeypatch.context() as format_2:
        format_2.setattr(fingerprint, "all_weights", lambda net: net.parameters())
        rows = sweep("old", offloads=True)
    assert sweep("old", offloads=True) == rows
