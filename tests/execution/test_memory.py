"""The plan's estimate of memory, against what autograd really keeps."""

import re

import pytest
import torch
import transformers

import intervene as iv
from intervene.execution import memory

LLAMA = {"hidden_size": 64, "intermediate_size": 224, "num_attention_heads": 4}
CONFIGS = {"llama": LLAMA, "gpt2": {"n_embd": 64, "n_head": 4}}
IDS = torch.randint(40, (32, 2, 24), generator=torch.Generator().manual_seed(0))
EXAMPLES = [iv.Example(base, {"X": source}, 5) for base, source in IDS]


def build(family):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=40, num_hidden_layers=6, **CONFIGS[family]
    )
    return iv.IntervenableModel(transformers.AutoModelForCausalLM.from_config(config))


def fit(model, token=0, **options):
    site = iv.Site("block_output", layer=0, token=token)
    start = iv.Alignment({site: iv.Rotation(64, {"X": 1}, seed=0)})
    return iv.train_das(model, start, EXAMPLES, epochs=1, progress=False, **options)


@pytest.mark.parametrize("family", CONFIGS)
@pytest.mark.parametrize("token", [0, 12])
def test_the_estimate_is_near_what_a_step_keeps(family, token):
    model, kept = build(family), {}
    weights = {weight.data_ptr(): weight.nbytes for weight in model.net.parameters()}

    def pack(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        plan = fit(model, token).plan
    step = plan.memory["cpu"] - sum(weights.values()) - plan.cache_bytes
    assert 0.5 < step / sum(kept.values()) < 1.1
    assert "Training needs about" in str(plan)


def test_a_step_that_cannot_fit_is_refused_with_a_batch_size_that_does(monkeypatch):
    model, passes = build("llama"), []
    monkeypatch.setattr(memory, "free_bytes", lambda device: 3e6)
    with (
        model.net.model.layers[0].register_forward_hook(lambda *_: passes.append(1)),
        pytest.raises(iv.InputError, match=r"needs 11\.8 MB on cpu .* 3\.0 MB is free") as error,
    ):
        fit(model)
    assert not passes
    size = int(re.search(r"batch_size=(\d+)", str(error.value))[1])
    assert len(fit(model, batch_size=size).losses) == 4
    with pytest.raises(iv.InputError, match="batch_size"):
        fit(model, batch_size=size + 1)
