"""`iv.New` selects generated tokens."""

import pytest
import torch

import intervene as iv
from tests.support import by_hand, helpers

PROMPTS = ["the big cat sat on", "a dog", "bird flew over"]
VECTOR = torch.linspace(-9, 9, 16)
LENGTH = iv.Judge(lambda text, example: len(text), max_new_tokens=7)


def adding(token):
    return iv.Add(iv.Site("block_output", layer=1, token=token), VECTOR)


def by_hooks(net, prompt, start, stop):
    length = len(prompt.split())
    part = slice(length + start, None if stop is None else length + stop)
    with by_hand.editing(net, "block_output", 1, lambda hidden: hidden[part].add_(VECTOR)):
        return by_hand.written(net, prompt, 7)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(("token", "start", "stop"), [(iv.New(), 0, None), (iv.New(2), 2, 3)])
def test_all_or_one(family, token, start, stop):
    model = helpers.wrap(family)
    expected = [by_hooks(model.net, prompt, start, stop) for prompt in PROMPTS]
    assert model.generate(PROMPTS, adding(token), max_new_tokens=7).texts == expected
    result = iv.evaluate(model, adding(token), map(iv.Example, PROMPTS), metric=LENGTH)
    assert result.texts == expected != result.unedited_texts


@pytest.mark.filterwarnings("ignore:.*(did not write|never ran)")
@pytest.mark.parametrize("use_cache", [True, False])
def test_the_one_after_some_text(use_cache):
    model = helpers.wrap("llama")
    unedited = model.generate(PROMPTS, max_new_tokens=7)
    word, expected = model.tokenizer.decode(unedited.tokens[0][2]), []
    for prompt, tokens in zip(PROMPTS, unedited.tokens, strict=True):
        counts = [n for n in range(1, 8) if word in model.tokenizer.decode(tokens[:n])]
        start = counts[0] if counts else 99
        expected.append(by_hooks(model.net, prompt, start, start + 1))
    edit = adding(iv.New(after=word))
    found = model.generate(PROMPTS, edit, max_new_tokens=7, use_cache=use_cache)
    assert found.texts == expected != unedited.texts
    assert iv.evaluate(model, edit, map(iv.Example, PROMPTS), metric=LENGTH).texts == expected


def test_a_token_that_never_comes_is_reported():
    model, edit = helpers.wrap("llama"), adding(iv.New(after="zebra"))
    with pytest.raises(iv.SiteError, match="no row wrote 'zebra'"):
        model.generate(PROMPTS, edit, max_new_tokens=4)
    with pytest.warns(UserWarning, match="3 of the texts never ran"):
        iv.evaluate(model, edit, map(iv.Example, PROMPTS), metric=LENGTH, batch_size=2)
    with pytest.raises(iv.SiteError, match="generate at least 8"):
        iv.evaluate(model, adding(iv.New(6)), map(iv.Example, PROMPTS), metric=LENGTH)


def test_it_is_refused_where_nothing_is_generated():
    model = helpers.wrap("llama")
    with pytest.raises(iv.SiteError, match="nothing is generated"):
        model(PROMPTS, adding(iv.New()))
    with pytest.raises(iv.SiteError, match="nothing is generated"):
        iv.evaluate(model, adding(iv.New()), [iv.Example("a dog", label="ran")])
