"""A 16-bit model is scored by a float32 head on its own hidden states."""

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from intervene.execution.passes import float32_head
from tests.support import zoo

SITE = iv.Site("block_output", layer=1, token=-1)
PROMPTS = torch.randint(4, 24, (12, 5), generator=torch.Generator().manual_seed(0))


def with_large_logits():
    net = zoo.build("gpt2", tie_word_embeddings=False, initializer_range=0.05)
    with torch.no_grad():  # every logit is near 200, where bfloat16 has steps of 1
        net.transformer.ln_f.weight[0], net.transformer.ln_f.bias[0] = 0, 1
        net.lm_head.weight[:, 0] = 200
    return net


def exact_logits(net):
    with torch.no_grad():
        hidden = net.transformer(PROMPTS).last_hidden_state[:, -1]
    return hidden.double() @ net.lm_head.weight.double().T


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16, "autocast"])
def test_answers_that_would_tie_are_told_apart(precision, replay):
    net = with_large_logits() if precision == "autocast" else with_large_logits().to(precision)
    with torch.autocast("cpu", enabled=precision == "autocast"):
        exact = exact_logits(net)
        examples = [
            iv.Example(x, {}, int(top)) for x, top in zip(PROMPTS, exact.argmax(1), strict=True)
        ]
        model = iv.IntervenableModel(net, tokenizer=zoo.tokenizer())
        metrics = ["accuracy", "cross_entropy"]
        result = iv.evaluate(model, [iv.Add(SITE, 0.0)], examples, metric=metrics, replay=replay)
        assert net(PROMPTS).logits.dtype != torch.float32
    assert result.value == 1
    expected = -exact.log_softmax(1).amax(1).float()
    assert_close(result.metrics["cross_entropy"].scores, expected, atol=0.02, rtol=0)


def test_generation_for_exact_match_has_no_ties():
    net = with_large_logits().bfloat16()
    net.lm_head.weight.data[:4, 0] = net.lm_head.weight.data[24:, 0] = 0  # only plain words come
    tops = exact_logits(net).argmax(1)
    examples = [iv.Example(x, {}, int(top)) for x, top in zip(PROMPTS, tops, strict=True)]
    model = iv.IntervenableModel(net, tokenizer=zoo.tokenizer())
    assert iv.evaluate(model, None, examples, metric="exact_match").value == 1


def test_the_last_layer_of_a_plain_module_is_its_head():
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 3)).bfloat16()
    torch.nn.init.constant_(net[1].bias, 1024)
    inputs = torch.randn(20, 4, dtype=torch.bfloat16)
    tops = (net[0](inputs).float() @ net[1].weight.float().T).argmax(1)
    examples = [iv.Example(x, {}, int(top)) for x, top in zip(inputs, tops, strict=True)]
    assert len(tops.unique()) > 1
    assert iv.evaluate(iv.IntervenableModel(net), None, examples).value == 1


def test_the_product_in_chunks_has_the_value_and_gradient_of_the_whole(monkeypatch):
    monkeypatch.setattr(float32_head, "_WEIGHTS_AT_ONCE", 12)
    torch.manual_seed(0)
    hidden, weight = torch.randn(2, 3, 4, requires_grad=True), torch.randn(8, 4).bfloat16()
    found, expected = float32_head.float32_linear(hidden, weight), hidden @ weight.float().T
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(x.square().sum(), hidden) for x in (found, expected)))
