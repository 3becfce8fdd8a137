"""`model.tokens` shows what a site selects, and `"name:first"` and `"name:last"` narrow a span."""

import pytest
import torch

import intervene as iv
from tests.support import zoo
from tests.support.metrics_by_hand import setup


def tokens(name, inputs, token, **options):
    return setup(name).model.tokens(inputs, iv.Site("mlp_output", layer=0, token=token, **options))


@pytest.mark.parametrize("token", [None, 1, -1, slice(1, None), [2, 0]])
def test_each_row_counts_its_own_tokens_and_shows_no_padding(token):
    rows = [["[CLS]", *text.split(), "[SEP]"] for text in zoo.TEXTS]
    picks = torch.arange(8)
    expected = [
        [row[at] for at in picks[: len(row)][token if token is not None else ...].reshape(-1)]
        for row in rows
    ]
    assert tokens("classifier", zoo.TEXTS, token) == expected


def test_token_ids_that_are_padded_on_the_left():
    ids = zoo.tokenizer(padding_side="left")(zoo.TEXTS, padding=True, return_tensors="pt")
    assert tokens("llama", ids, 0) == [["the"], ["a"], ["big"]]
    assert tokens("llama", ids.input_ids[:1], -1) == [["mat"]]


def test_each_stack_of_an_encoder_decoder_has_its_own_tokens():
    assert tokens("encoder", "a dog", -2, stack="encoder") == [["dog"]]
    assert tokens("encoder", "a dog", -1, stack="decoder") == [["[CLS]"]]


def test_first_and_last_go_by_position_in_any_kind_of_span():
    spans = {"text": "cat sat on", "listed": [4, 1, 2], "end": slice(-2, None), "end:last": 0}
    batch = iv.Batch("the cat sat on a mat", spans=spans)
    expected = {"text:first": "cat", "text:last": "on", "listed:first": "cat", "listed:last": "a"}
    expected |= {"end:first": "a", "end:last": "the"}  # a span's own name wins
    assert {token: tokens("gpt2", batch, token) for token in expected} == {
        token: [[word]] for token, word in expected.items()
    }


@pytest.mark.parametrize(
    ("token", "message"),
    [
        ("subjcet:last", "no span 'subjcet'.*'subject'"),
        ("subject:end", "no span 'subject:end'"),
        (7, "which has 3 tokens"),
    ],
)
def test_a_token_that_is_not_there_is_an_error(token, message):
    with pytest.raises(iv.SiteError, match=message):
        tokens("gpt2", iv.Batch("a dog ran", spans={"subject": "dog"}), token)


def test_it_needs_a_tokenizer():
    model = iv.IntervenableModel(setup("gpt2").net)
    with pytest.raises(iv.InputError, match="need a tokenizer"):
        model.tokens(torch.tensor([[4, 5]]), iv.Site("block_output", layer=0))
