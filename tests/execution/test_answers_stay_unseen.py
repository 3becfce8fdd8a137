"""No edit sees the answer that is being scored, another row, or padding."""

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo

QUIET = {"progress": False}


class AddMean(iv.Edit):
    def __init__(self, site, axis):
        super().__init__(site)
        self.axis = axis

    def forward(self, features):
        return features + features.mean(self.axis, keepdim=True)


def prompts(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(4, 24, (length,), generator=generator) for length in lengths]


def test_concatenated_tokens_end_with_the_prompt():
    net, seen = zoo.build("llama"), []
    site = iv.Site("embedding_output", token=slice(-1, None), across="concat", pad_to=2)
    (prompt,) = prompts(3)
    watch = iv.Apply(site, lambda features: seen.append(features.clone()) or features)
    iv.evaluate(iv.IntervenableModel(net), [watch], [iv.Example(prompt, label=[5, 6])], **QUIET)
    last_token = net.model.embed_tokens(prompt[-1])
    assert seen
    for features in seen:
        assert_close(features.flatten(), torch.cat([last_token, torch.zeros(zoo.WIDTH)]))


@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "tokens"])
def test_an_edit_that_mixes_rows_or_padding_is_refused(axis):
    model = iv.IntervenableModel(zoo.build("llama"))
    examples = [iv.Example(prompt, label=5) for prompt in prompts(3, 8, 5, 6)]
    edit = AddMean(iv.Site("block_output", layer=1), axis)
    with pytest.raises(iv.InterveneError, match="another result in a batch than alone"):
        iv.evaluate(model, [edit], examples, **QUIET)


@pytest.mark.filterwarnings("ignore:input_ids start or end in the pad token 1")
def test_padded_ids_with_no_mask_give_what_the_rows_give():
    model, rows = iv.IntervenableModel(zoo.build("llama")), prompts(3, 8)
    padded = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=1)
    read = {"last": iv.Site("block_output", layer=1, token=-1)}
    alone = torch.cat([model(row[None], read=read).reads["last"] for row in rows])
    assert_close(model(padded, read=read).reads["last"], alone)
    assert_close(iv.collect(model, padded, read, **QUIET)["last"], alone)
    examples = [iv.Example(row, label=5) for row in padded]
    expected = torch.stack([model.net(row[None]).logits[0, -1].softmax(0)[5] for row in rows])
    found = iv.evaluate(model, None, examples, metric="probability", **QUIET)
    assert_close(found.scores.float(), expected)


def test_a_pad_token_past_the_embeddings_is_never_looked_up():
    tokenizer = zoo.tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<new pad>"})
    model = iv.IntervenableModel(zoo.build("llama"), tokenizer=tokenizer)
    assert tokenizer.pad_token_id == model.net.config.vocab_size
    read = {"last": iv.Site("block_output", layer=1, token=-1)}
    alone = torch.cat([model(text, read=read).reads["last"] for text in zoo.TEXTS])
    assert_close(model(zoo.TEXTS, read=read).reads["last"], alone)
    assert_close(iv.collect(model, zoo.TEXTS, read, **QUIET)["last"], alone)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    together = model.generate(zoo.TEXTS, **options).tokens
    assert together == [model.generate(text, **options).tokens[0] for text in zoo.TEXTS]
