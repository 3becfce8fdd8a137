"""Finding out whether a model ignores padding."""

import pytest
import torch
import transformers
from torch import nn

import intervene as iv
from tests.support import families, zoo


def network(net):
    return iv.IntervenableModel(net)._network


def built(name, head="CausalLM", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **families.COMMON | options)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()


class Pooling(nn.Module):
    def __init__(self, uses_mask):
        super().__init__()
        self.embed, self.dropout, self.uses_mask = nn.Embedding(9, 4), nn.Dropout(), uses_mask

    def forward(self, input_ids, attention_mask):
        weights = attention_mask if self.uses_mask else torch.ones_like(attention_mask)
        total = (self.dropout(self.embed(input_ids)) * weights[..., None]).sum(1)
        return total / weights.sum(1, keepdim=True)


@pytest.mark.parametrize(
    ("build", "right", "left", "left_with_positions"),
    [
        (lambda: families.build("gpt2"), True, False, True),
        (lambda: families.build("llama"), True, True, True),
        (lambda: families.build("bert"), True, False, False),  # it classifies the first column
        (lambda: families.build("mamba"), True, True, True),
        (lambda: built("rwkv"), True, False, False),
        (lambda: built("fnet", "SequenceClassification"), False, False, False),
        (lambda: built("convbert", "MaskedLM", embedding_size=16), False, False, False),
        (lambda: Pooling(uses_mask=True), True, True, False),
        (lambda: Pooling(uses_mask=False), False, False, False),
    ],
)
def test_which_padding_a_model_ignores(build, right, left, left_with_positions):
    found = network(build())
    assert found.ignores_padding() == right
    assert found.ignores_padding(padding="left") == left
    assert found.ignores_padding(padding="left", with_positions=True) == left_with_positions


def test_dynamic_rotary_angles_see_the_padding_past_their_static_length():
    found = network(zoo.build("llama", rope_scaling={"rope_type": "dynamic", "factor": 2.0}))
    assert found.ignores_padding(20)
    assert not found.ignores_padding(21)


def test_the_probe_runs_once_and_leaves_no_trace():
    net, calls = Pooling(uses_mask=True).train(), []
    net.register_forward_hook(lambda *_: calls.append(1))
    found, before, random_state = network(net), zoo.state_of(net), torch.get_rng_state()
    assert found.ignores_padding()
    assert found.ignores_padding(5)
    assert len(calls) == 2
    assert zoo.state_of(net) == before
    assert torch.equal(torch.get_rng_state(), random_state)
