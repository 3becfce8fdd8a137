"""The logit lens equals the model cut off after each layer."""

import copy

import pytest
import torch
import transformers

import intervene as iv
from tests.support import by_hand, families, helpers, zoo

PROMPTS = ["the big cat sat on the", "a dog ran", "bird flew over a"]
# Each of these does something of its own between the last layer and the logits.
TAILS = {
    "llama": {},
    "gemma2": {"final_logit_softcapping": 1.5},
    "granite": {"logits_scaling": 4.0},
    "cohere": {"logit_scale": 0.25},
    "opt": {"ffn_dim": 24, "word_embed_proj_dim": 12, "init_std": 0.3},
    "gpt_neox": {},
}


@pytest.mark.parametrize("name", TAILS)
def test_each_family(name):
    torch.manual_seed(0)
    grouped = {} if name in ("opt", "gpt_neox") else {"num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(name, **families.COMMON | grouped | TAILS[name])
    net = transformers.AutoModelForCausalLM.from_config(config).eval()
    lens = iv.logit_lens(
        iv.IntervenableModel(net, tokenizer=zoo.tokenizer()), PROMPTS, token=[1, -1]
    )
    for layer in range(3):
        short = copy.deepcopy(net)
        (blocks,) = [part for part in short.modules() if isinstance(part, torch.nn.ModuleList)]
        del blocks[layer + 1 :]
        for index, prompt in enumerate(PROMPTS):
            top = short(by_hand.ids_of(prompt)).logits[0, [1, -1]].softmax(1).topk(5)
            assert torch.equal(lens.ids[layer, :, index], top.indices)
            torch.testing.assert_close(
                lens.probabilities[layer, :, index], top.values, atol=1e-5, rtol=1e-3
            )


def test_labels_count_by_their_first_token():
    model = helpers.wrap("gpt2")
    examples = [iv.Example(prompt, label="red mat", base_label="tree") for prompt in PROMPTS]
    lens = iv.logit_lens(model, examples, layers=[0, 2])
    assert lens.metric == "logit_difference"
    for row, layer in enumerate(lens.layers):
        for index, prompt in enumerate(PROMPTS):
            hidden = by_hand.read(model.net, "block_output", layer, prompt)[-1]
            logits = model.net.lm_head(model.net.transformer.ln_f(hidden))
            expected = logits[zoo.WORDS.index("red")] - logits[zoo.WORDS.index("tree")]
            torch.testing.assert_close(lens.scores[row, 0, index], expected, atol=1e-4, rtol=0)
    assert lens.top(2, prompt=2)[0][0].strip() == zoo.WORDS[logits.argmax()].removeprefix("##")


def test_it_needs_a_language_model():
    with pytest.raises(iv.InputError, match="causal language model"):
        iv.logit_lens(helpers.wrap("bert"), PROMPTS)
