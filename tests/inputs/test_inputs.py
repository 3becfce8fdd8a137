"""Forms of input, and spans."""

import re

import pytest
import torch
from torch import nn

import intervene as iv
from tests.support import zoo
from tests.support.helpers import wrap


def span_tokens(inputs, span, special=False):
    """The words that a span selects in each row."""
    net = nn.Sequential(nn.Embedding.from_pretrained(torch.arange(len(zoo.WORDS))[:, None].float()))

    class Ids(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, input_ids, attention_mask=None):
            return self.net(input_ids)

    model = iv.IntervenableModel(Ids(), tokenizer=zoo.tokenizer(special))
    result = model(
        iv.Batch(inputs, spans={"s": span}), read={"h": iv.Site.module("net", token="s")}
    )
    return [
        " ".join(zoo.WORDS[int(i)] for i in row[:count])
        for row, count in zip(result.reads["h"], result.counts["h"], strict=True)
    ]


@pytest.mark.parametrize(
    ("inputs", "span", "expected"),
    [
        (zoo.TEXTS, ["cat sat", "dog", " over"], ["cat sat", "dog", "over"]),
        (zoo.TEXTS, [1, slice(1, 3), [0, -1]], ["cat", "dog ran", "big over"]),
        (zoo.TEXTS, torch.tensor([0, 1, 2]), ["the", "dog", "flew"]),
        (zoo.TEXTS, -1, ["mat", "ran", "over"]),
        (["a cat", "cat ran"], "cat", ["cat", "cat"]),
        ("the cat sat", [0, 2], ["the sat"]),
        ("the cat sat", [[0, 2]], ["the sat"]),
        ("a cat playing", "playing", ["play ##ing"]),
        ("a cat playing", "play", ["play"]),
        ("cats and a cat", "a", ["a"]),
        ("the cat and the dog", re.compile(r"the \w+$"), ["the dog"]),
        (("not a cat", "a dog"), "dog", ["dog"]),
        ([("not a cat", "a dog not")], [("a cat", "not")], ["a cat not"]),
        (("a red cat", "a dog"), (None, "a dog"), ["a dog"]),
        (torch.tensor([[4, 6, 9], [5, 7, 10]]), [[1, 2], 0], ["cat sat", "a"]),
    ],
)
@pytest.mark.parametrize("special", [False, True])
def test_spans(inputs, span, expected, special):
    by_index = "'" not in repr(span)
    assert span_tokens(inputs, span, special and not by_index) == expected


@pytest.mark.parametrize(
    ("inputs", "span", "message"),
    [
        (zoo.TEXTS, "cat", "Span 's' of row 1: 'cat' is not in 'a dog ran'"),
        (zoo.TEXTS[0], "the", "occurs 2 times"),
        (("a cat", "a dog"), "a", "occurs 2 times"),
        ("the cats", "cat", "inside a token.*'cats'"),
        ("the cat", " ", "covers no token"),
        (zoo.TEXTS, ["cat", "dog"], "2 entries for 3 rows"),
        (zoo.TEXTS, ("cat", "dog", "bird"), "Use a list"),
        (zoo.TEXTS, (1, 3), "range or indices"),
        (zoo.TEXTS, ["cat", None, "bird"], "row 1 has no span"),
        (zoo.TEXTS, 4, "span 's': index 4 is out of range for row 1"),
        (torch.tensor([[4, 6]]), "cat", "not text"),
    ],
)
def test_bad_spans(inputs, span, message):
    with pytest.raises(iv.InterveneError, match=message):
        span_tokens(inputs, span)


def test_base_and_source_resolve_their_own_spans():
    model, site = wrap("gpt2"), iv.Site("block_output", layer=0, token="s")
    base = iv.Batch(zoo.TEXTS, spans={"s": ["cat", None, "bird"]})
    source = iv.Batch(zoo.OTHERS, spans={"s": ["dog", None, "blue"]})
    read = {"h": iv.Site("block_output", layer=0)}
    expected = model(zoo.TEXTS, read=read).reads["h"]
    taken = model(zoo.OTHERS, read=read).reads["h"]
    expected[0, 1], expected[2, 1] = taken[0, 2], taken[2, 0]
    assert torch.equal(
        model(base, [iv.Swap(site, source, rows=[0, 2])], read=read).reads["h"], expected
    )


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_sentence_pairs_match_the_tokenizer(family):
    names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer = zoo.tokenizer(special=True, model_input_names=names)
    model = iv.IntervenableModel(zoo.build(family), tokenizer=tokenizer)
    inputs = tokenizer(zoo.TEXTS, zoo.OTHERS, padding=True, return_tensors="pt")
    assert inputs["token_type_ids"].any()
    pairs = list(zip(zoo.TEXTS, zoo.OTHERS, strict=True))
    assert torch.equal(model(pairs).output.logits, model.net(**inputs).logits)


def test_a_tokenizer_without_a_padding_token_is_left_so():
    tokenizer = zoo.tokenizer(pad_token=None)
    model = iv.IntervenableModel(zoo.build("gpt2", pad_token_id=None), tokenizer=tokenizer)
    logits = model(zoo.TEXTS).output.logits
    torch.testing.assert_close(logits[1, :3], model(zoo.TEXTS[1]).output.logits[0])
    assert tokenizer.pad_token is None


@pytest.mark.parametrize(("family", "limit"), [("gpt2", 20), ("bert", 20), ("roberta", 18)])
def test_text_past_the_context_is_refused(family, limit):
    model = iv.IntervenableModel(zoo.build(family), tokenizer=zoo.tokenizer())
    assert model("cat " * limit).output.logits.isfinite().all()
    with pytest.raises(iv.InputError, match=f"row 1 has {limit + 1} tokens.*at most {limit}"):
        model(["cat", "cat " * (limit + 1)])


@pytest.mark.parametrize(
    ("base", "message"),
    [
        ("", "is empty"),
        ([], "non-empty list"),
        (["cat", None], "An input is a string"),
        (7, "An input is a string"),
        ({"input_ids": [[4, 5]]}, "return_tensors"),
        (torch.zeros(0, 3, dtype=torch.long), "no rows"),
    ],
)
def test_bad_inputs(base, message):
    with pytest.raises(iv.InputError, match=message):
        wrap("gpt2")(base)


def test_bad_arguments():
    model, site = wrap("gpt2"), iv.Site("embedding_output")
    with pytest.raises(iv.InputError, match="needs a tokenizer"):
        iv.IntervenableModel(model.net)("the cat")
    with pytest.raises(iv.InputError, match="loaded torch.nn.Module"):
        iv.IntervenableModel("gpt2")
    with pytest.raises(iv.InputError, match="must hold edits"):
        model("the cat", [site])
    with pytest.raises(iv.InputError, match="map names to sites"):
        model("the cat", read=[site])
    with pytest.raises(iv.InputError, match="both in the input"):
        model("the cat", forward_kwargs={"input_ids": None})


def test_a_pair_warns_where_the_tokenizer_would_just_join_it():
    model = iv.IntervenableModel(zoo.build("gpt2"), tokenizer=zoo.tokenizer(sep_token=None))
    with pytest.warns(UserWarning, match="two rows go in a list"):
        model(("the cat", "a dog"))
