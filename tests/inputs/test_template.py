"""A template's slots select the tokens that were written there, with each kind of tokenizer."""

import functools
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support import tokenizer_kinds, zoo
from tests.support.metrics_by_hand import setup

PROMPT = iv.Template("the {subject} sat on the {place}")
each_tokenizer = pytest.mark.parametrize("kind", tokenizer_kinds.KINDS)
wrap = functools.cache(tokenizer_kinds.wrap)


def site(token, **options):
    return iv.Site("block_output", layer=1, token=token, **options)


def assert_selects(model, prompt, token, positions):
    """Check by activations, which differ between two occurrences of a word."""
    ids = model.tokenizer(prompt.inputs, return_tensors="pt")
    whole = zoo.activation(model.net, zoo.place(model.net, "block_output", 1), ids)
    assert_close(model(prompt, read={"h": site(token)}).reads["h"], whole[:, positions])


@each_tokenizer
@pytest.mark.parametrize(
    ("token", "positions"),
    [
        ("subject", [2, 3]),
        ("subject:first", [2]),
        ("subject:last", [3]),
        ("place", [7]),
        ("place:first", [7]),
    ],
)
def test_a_word_may_occur_twice(kind, token, positions):
    assert_selects(wrap(kind), PROMPT(subject="the cat", place="cat"), token, positions)


@each_tokenizer
def test_a_repeated_slot_spans_all_its_places(kind):
    prompt = iv.Template("the {pet} sat on a cat on the {pet}")(pet="cat")
    for token, positions in (("pet", [2, 9]), ("pet:first", [2]), ("pet:last", [9])):
        assert_selects(wrap(kind), prompt, token, positions)


@each_tokenizer
def test_spaces_at_the_ends_of_a_value_select_no_neighbour(kind):
    prompt = iv.Template("{first}{pet}sat")(first="the", pet=" cat ")
    assert_selects(wrap(kind), prompt, "pet", [2])
    assert_selects(wrap(kind), prompt, "first", [1])


@each_tokenizer
def test_lists_give_a_row_for_each_entry(kind):
    model, prompts = wrap(kind), PROMPT(subject=["dog", "the a cat"], place="mat")
    assert prompts.inputs == ["the dog sat on the mat", "the the a cat sat on the mat"]
    shown = {
        token: [[x.strip() for x in row] for row in model.tokens(prompts, site(token))]
        for token in ("subject", "subject:first", "subject:last", "place")
    }
    assert shown == {
        "subject": [["dog"], ["the", "a", "cat"]],
        "subject:first": [["dog"], ["the"]],
        "subject:last": [["dog"], ["cat"]],
        "place": [["mat"], ["mat"]],
    }


def test_a_slot_has_each_token_that_overlaps_it():
    model = setup("classifier").model
    assert model.tokens(iv.Template("a {x} dog")(x="playing"), site("x")) == [["play", "##ing"]]
    prompt = iv.Template("the {verb}ed {pet}s")(verb="play", pet="cat")
    assert model.tokens(prompt, site("verb")) == [["play"]]
    assert model.tokens(prompt, site("pet")) == [["cats"]]


@pytest.mark.parametrize("empty", ["", " "])
def test_an_empty_slot_has_no_span(empty):
    model, prompts = wrap("wordpiece"), PROMPT(subject=["cat", empty], place="mat")
    assert model.tokens(prompts, site("place")) == [["mat"], ["mat"]]
    for token in ("subject", "subject:last"):
        with pytest.raises(iv.SiteError, match="row 1 has no span 'subject'"):
            model.tokens(prompts, site(token))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ('{{"pet": "{x}"}}', {"x": "cat"}),
        ("{x} and {y}", {"x": "{y}", "y": "}"}),
        ("{x:03d} + {y:.1f} = {z}", {"x": 7, "y": 0.25, "z": 0}),
        ("{self} {text}", {"self": "a", "text": "b"}),
        ("no slot", {}),
    ],
)
def test_the_text_is_that_of_str_format(text, values):
    assert iv.Template(text)(**values).inputs == text.format(**values)


def test_braces_do_not_shift_a_span():
    prompt = iv.Template("{{ {{ {x} }} {y}")(x="cat", y="dog")
    assert_selects(wrap("wordpiece"), prompt, "x", [3])
    assert_selects(wrap("wordpiece"), prompt, "y", [5])


def test_arrays_and_tensors_count_as_their_values():
    template = pickle.loads(pickle.dumps(iv.Template("{a} + {b.c}")))
    assert template(**{"a": np.arange(2), "b.c": torch.tensor(5)}).inputs == ["0 + 5", "1 + 5"]


@pytest.mark.parametrize(
    "text", ["{}", "{0}", "{x!r}", "{x[0]}", "{x:{y}}", '{"x": 1}', "{", "}", 5]
)
def test_a_bad_slot_is_an_error(text):
    with pytest.raises(iv.InputError, match="needs a plain name|is not a template"):
        iv.Template(text)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"subject": "cat"}, "needs a value for 'place'"),
        ({"subject": "cat", "place": ["mat", None]}, "needs a value for 'place'"),
        ({"subject": "cat", "palce": "mat"}, "no slot 'palce'.*'place'"),
        ({"subject": ["cat"], "place": ["mat", "mat"]}, "must have one length"),
        ({"subject": [], "place": "mat"}, "must have one length above 0"),
        ({"subject": [["a", "cat"]], "place": "mat"}, "'subject' takes text or a number"),
    ],
)
def test_bad_values_are_errors(values, message):
    with pytest.raises(iv.InputError, match=message):
        PROMPT(**values)


def test_a_format_that_does_not_suit_the_value_is_an_error():
    with pytest.raises(iv.InputError, match="cannot write 'cat' in the format 'last'"):
        iv.Template("the {subject:last}")(subject="cat")


@pytest.mark.parametrize("replay", [True, False], ids=["tuned", "plain"])
def test_as_to_input_each_prompt_is_swapped_at_its_own_slot(replay):
    by_hand, subjects = setup("gpt2"), ["cat", "big dog", "small red bird", "the cat"]
    causal = iv.CausalModel(
        ["subject", "place"],
        {"X": lambda subject: subject.split()[-1], "answer": lambda X, place: f" {X} {place}"},
    )
    inputs = [{"subject": x, "place": y} for x in subjects for y in ("cat", "big house")]
    (examples,) = iv.counterfactuals(causal, inputs, ["X"], sizes=[6], to_input=PROMPT)
    alignment = iv.Alignment({site("subject:last"): iv.Neurons(zoo.WIDTH, {"X": zoo.WIDTH})})
    options = {"metric": "probability", "replay": replay, "progress": False}
    result = iv.evaluate(by_hand.model, alignment, examples, **options)
    assert ("reuse_prefix" in result.plan.shortcuts) == replay

    where = zoo.place(by_hand.net, "block_output", 1)
    for example, score in zip(examples, result.scores, strict=True):
        texts = example.base.inputs, example.sources["X"].inputs
        source = by_hand.tokenizer(texts[1], return_tensors="pt")
        here, there = (text.split().index("sat") - 1 for text in texts)
        value = zoo.activation(by_hand.net, where, source)[:, [there]]

        def edit(h, here=here, value=value):
            return h.index_copy(1, torch.tensor([here]), value)

        with zoo.hooked(*where, edit):
            (label,) = by_hand.forms(example.label)
            logits = by_hand.run(texts[0], label[:-1])[-len(label) :]
        expected = logits.softmax(1)[range(len(label)), label].prod()
        assert score.item() == pytest.approx(expected.item(), rel=1e-3)


def test_a_filled_template_in_a_conversation_keeps_its_text_and_spans():
    tokenizer = zoo.tokenizer()
    tokenizer.chat_template = "{% for turn in messages %}{{ 'not ' + turn['content'] }}{% endfor %}"
    model = iv.IntervenableModel(zoo.build("llama"), tokenizer=tokenizer)
    conversation = [{"role": "user", "content": PROMPT(subject="red cat", place="mat")}]
    assert model.tokens(conversation, site(None)) == ["not the red cat sat on the mat".split()]
    assert model.tokens(conversation, site("subject")) == [["red", "cat"]]
