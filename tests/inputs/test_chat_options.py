"""A chat template's options apply wherever a conversation is taken."""

import pytest

import intervene as iv
from tests.support import zoo

TEMPLATE = (
    "{% for turn in messages %}{{ turn.content }} {% endfor %}"
    "{% if enable_thinking is defined and not enable_thinking %}not {% endif %}play"
)
CHAT = [{"role": "user", "content": "the cat"}]
OFF = {"enable_thinking": False}


def wrap(**options):
    tokenizer = zoo.tokenizer(chat_template=TEMPLATE)
    return iv.IntervenableModel(zoo.build("llama"), tokenizer=tokenizer, **options)


def test_the_models_options():
    model, site = wrap(chat_options=OFF), iv.Site("block_output", layer=1)
    assert model.tokens(CHAT, site) == [["the", "cat", "not", "play"]]
    found = [
        iv.evaluate(model, None, [iv.Example(prompt, label=7)], metric="probability").value
        for prompt in (CHAT, "the cat not play", "the cat play")
    ]
    assert found[0] == found[1] != found[2]


def test_an_option_of_one_generate():
    output = wrap().generate(CHAT, max_new_tokens=1, **OFF).output
    assert zoo.tokenizer().decode(output[0, :-1]) == "the cat not play"


def test_options_that_would_do_nothing():
    with pytest.raises(iv.InputError, match="'enable_thinkng', which is not an option"):
        wrap(chat_options={"enable_thinkng": False})
    for prompt in "the cat", ["the cat"]:
        with pytest.raises(iv.InputError, match="for conversations"):
            wrap().generate(prompt, **OFF)
    with pytest.raises(iv.InputError, match="chat_options="):
        iv.evaluate(wrap(), None, [iv.Example(CHAT)], metric=iv.Judge(lambda *_: 1, **OFF))
