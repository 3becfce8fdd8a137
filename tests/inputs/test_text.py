"""Text reaches the model as the user meant it, with each of the usual kinds of tokenizer."""

import datetime
from unittest import mock

import pytest
import torch
import transformers
from torch.testing import assert_close

import intervene as iv
from tests.support import families, zoo
from tests.support.tokenizer_kinds import BOS, EOS, KINDS, tokenizer, wrap

LAST = iv.Site("block_output", layer=1, token=-1)
GREEDY = {"max_new_tokens": 3, "do_sample": False}


def bare(model, text):
    return model.tokenizer(text, add_special_tokens=False).input_ids


def ids_run(model, inputs):
    seen = []
    with zoo.hooked(model.net.get_input_embeddings(), "input", lambda x: seen.append(x) or x):
        model(inputs)
    return seen[0].tolist()


def identity_alignment():
    return iv.Alignment({LAST: iv.Neurons(16, {"X": 16})})


@pytest.mark.parametrize("kind", KINDS)
def test_text_with_its_own_start_token_gets_no_second(kind):
    model = wrap(kind)
    written, plain = bare(model, "<s> the cat"), bare(model, "the cat")
    assert written[0] == BOS
    assert ids_run(model, ["<s> the cat", "the cat"]) == [written, [BOS, *plain]]
    batch = iv.Batch("<s> the cat sat", spans={"noun": "cat"})
    read = {name: iv.Site("block_output", layer=0, token=name) for name in ("noun", 2)}
    assert torch.equal(*model(batch, read=read).reads.values())


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_gets_no_end_token(kind):
    model = wrap(kind, "<s> $A </s>")
    prompt, (answer,) = [BOS, *bare(model, "the cat sat")], bare(model, "the mat")[1:]
    assert ids_run(model, "the cat sat") == [prompt]
    assert ids_run(model, "the cat sat</s>") == [[*prompt, EOS]]
    by_hand = model.net.generate(torch.tensor([prompt]), **GREEDY)
    assert torch.equal(model.generate("the cat sat", **GREEDY).output, by_hand)

    example = iv.Example("the cat sat", {"X": "the dog ran"}, " mat")
    grid = iv.patch_tokens(model, [example], layers=1, tokens=[-1], progress=False)
    chances = model.net(torch.tensor([prompt])).logits[0, -1].softmax(-1)
    assert grid.base == pytest.approx(chances[answer].item(), rel=1e-4)


@pytest.mark.parametrize("family", ["bert", "llama", "t5"])
def test_classifiers_and_encoders_get_one_end_token(family):
    net = families.build("t5") if family == "t5" else zoo.build(family, classifier=True)
    model = iv.IntervenableModel(net, tokenizer=tokenizer("wordpiece", "<s> $A </s>"))
    seen = []
    net.register_forward_pre_hook(lambda _, args, named: seen.append(named), with_kwargs=True)
    model(["the cat", "<s> the cat </s>"])
    assert seen[0]["input_ids"].tolist() == [[BOS, *bare(model, "the cat"), EOS]] * 2


@pytest.mark.parametrize("kind", KINDS)
def test_generated_text_continues_its_prompt(kind):
    model = wrap(kind)
    (mat,) = bare(model, "the mat")[1:]
    result = model.generate(["the cat sat", "the"], sequence_bias=[[[mat], 1e4]], **GREEDY)
    assert result.texts == [" mat mat mat"] * 2


def test_stop_strings_of_the_generation_config():
    model = wrap("byte_level")
    (mat,) = bare(model, " mat")
    options = {"sequence_bias": [[[mat], 1e4]], **GREEDY}
    model.net.generation_config.stop_strings = ["mat"]
    assert model.generate("the cat", **options).tokens == [[mat]]
    with pytest.raises(iv.InputError, match="stop_strings needs"):
        iv.IntervenableModel(model.net).generate(torch.tensor([[4, 5]]), **options)


def test_stop_strings_in_a_vocabulary_of_whole_words():
    model = iv.IntervenableModel(zoo.build("gpt2"), tokenizer=zoo.tokenizer(unk_token="[UNK]"))
    mat = zoo.WORDS.index("mat")
    options = {"sequence_bias": [[[mat], 1e4]], "stop_strings": ["mat mat"], **GREEDY}
    assert model.generate("the cat", **options).tokens == [[mat, mat]]


def test_a_chat_template_sees_one_date_on_any_day():
    model = wrap()
    model.tokenizer.chat_template = (
        "{{ 'cat' if strftime_now('%d %m %Y') == '26 07 2024' else 'dog' }}"
    )
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.datetime(2031, 3, 4)
        assert ids_run(model, [{"role": "user", "content": "a"}]) == [bare(model, "cat")]


def test_a_conversation_that_the_template_rejects_is_named():
    model = wrap()
    model.tokenizer.chat_template = (
        "{{ 'a' if messages[0].role == 'user' else raise_exception('Users speak first') }}"
    )
    good, bad = ([{"role": role, "content": "cat"}] for role in ("user", "tool"))
    with pytest.raises(iv.InputError, match=r"row 1, whose roles are \['tool'\]: Users speak"):
        model([good, bad])
    with pytest.raises(iv.InputError, match=r"\[0\].sources\['X'\], whose roles"):
        iv.evaluate(model, identity_alignment(), [iv.Example(good, {"X": bad}, 5)])


def test_an_answer_for_a_decoder_is_in_the_target_vocabulary():
    class Bilingual(transformers.PreTrainedTokenizerFast):
        def __call__(self, text=None, text_target=None, **options):
            if text_target is not None:  # the target language's word for "cat" has another id
                text = [target.replace("cat", "mat") for target in text_target]
            return super().__call__(text, **options)

    two_sided = Bilingual(tokenizer_object=tokenizer("wordpiece").backend_tokenizer)
    model, labels = iv.IntervenableModel(families.build("t5"), tokenizer=two_sided), []
    site = iv.Site("block_output", layer=1, token=-1, stack="encoder")
    iv.evaluate(
        model,
        iv.Alignment(
            {
                site: iv.Neurons(
                    model.sites()[iv.Site("block_output", layer=1, stack="encoder")], {"X": 2}
                )
            }
        ),
        [iv.Example("a cat", {"X": "a dog"}, "cat")],
        metric=lambda logits, targets: labels.extend(targets.tolist()) or logits[:, 0],
        progress=False,
    )
    assert {*labels} == {two_sided.convert_tokens_to_ids("mat")}


def test_a_sequence_past_a_rotary_context_runs_with_a_warning():
    model = wrap(max_position_embeddings=6)
    fits, long = "the cat sat on a", "the cat sat on a mat"
    ids = model.tokenizer(long, return_tensors="pt").input_ids
    model(fits)
    model.generate("the cat sat", **GREEDY)  # the last new token is not run

    def in_a_block():
        with model.editing(iv.Zero(LAST)):
            model.net(ids)

    examples = [iv.Example(fits, {"X": long}, 5)]
    for call in (
        lambda: model(long),
        lambda: model(ids),
        lambda: model(fits, iv.Swap(LAST, long)),
        lambda: model.generate(long, **GREEDY),
        lambda: model.generate(fits, min_new_tokens=3, **GREEDY),
        lambda: iv.evaluate(model, identity_alignment(), examples, progress=False),
        in_a_block,
    ):
        with pytest.warns(UserWarning, match="context of 6 tokens"):
            call()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_decoder_classifier_needs_a_pad_token_for_a_batch(family):
    model = wrap(family=family, classifier=True, pad_token_id=None)
    texts = ["the cat sat", "a dog"]
    alone = torch.cat([model(text).output.logits for text in texts])
    for batch in (texts, torch.tensor([[4, 5], [6, 7]])):
        with pytest.raises(iv.InputError, match="Set net.config.*pad_token_id"):
            model(batch)
    model.net.config.get_text_config().pad_token_id = model.tokenizer.eos_token_id
    assert_close(model(texts).output.logits, alone)


def test_ids_with_no_batch_axis_are_refused():
    model, ids = wrap(), torch.tensor([4, 5, 6])
    for call in (
        lambda: model(ids),
        lambda: model({"input_ids": ids}),
        lambda: model.generate(ids, **GREEDY),
        lambda: model(ids[None], iv.Swap(LAST, ids)),
    ):
        with pytest.raises(iv.InputError, match=r"no batch axis.*input_ids\[None\]"):
            call()
