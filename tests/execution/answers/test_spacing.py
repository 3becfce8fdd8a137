"""Answers that lack a space, merge with their prompt, or hold a word that the tokenizer lacks."""

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import intervene as iv
from intervene.data.labels import AsWritten
from tests.support import zoo

MERGES = [("Ġ", "M"), ("Ġ", "J"), ("Ġ", "7"), ("1", "7"), ("17", "3"), ("3", "2"), ("Ċ", "Ċ")]


def byte_pair_tokenizer():
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    core = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def model_that_prefers(*pieces):
    """A random model whose head adds much to the logits of `pieces`."""
    tokenizer = byte_pair_tokenizer()
    net = zoo.build("gpt2", vocab_size=len(tokenizer), tie_word_embeddings=False)
    bias = torch.zeros(len(tokenizer))
    bias[tokenizer.convert_tokens_to_ids(list(pieces))] = 30
    net.lm_head.bias = torch.nn.Parameter(bias)
    return iv.IntervenableModel(net, tokenizer=tokenizer)


def loss(model, example):
    return iv.evaluate(model, None, [example], metric="cross_entropy", progress=False).value


def loss_by_hand(model, prompt, answer):
    before, after = (model.tokenizer(text).input_ids for text in (prompt, answer))
    logits = model.net(torch.tensor([before + after])).logits[0, len(before) - 1 : -1]
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(after), reduction="sum")
    return pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.parametrize("prompt", ["Her name is", "Answer:", "Monday,"])
@pytest.mark.parametrize("answer", ["Mary", "7"])
def test_a_space_is_added_where_the_model_expects_one(prompt, answer, caplog):
    model = model_that_prefers("ĠM", "Ġ7")
    assert loss(model, iv.Example(prompt, label=answer)) == loss_by_hand(
        model, prompt, f" {answer}"
    )
    assert f"Scoring ' {answer}' for '{answer}'" in caplog.text


def test_base_labels_choices_and_forms_get_their_spaces_too():
    model = model_that_prefers("ĠM", "ĠJ")

    def scores(space):
        mary, john = iv.AnyOf(f"{space}Mary", f"{space}May"), f"{space}John"
        examples = [iv.Example("To", label=mary, base_label=john, choices=[mary, john])]
        result = iv.evaluate(model, None, examples, metric=["logit_difference", "accuracy"])
        return [part.value for part in result.metrics.values()]

    assert scores("") == scores(" ")


def test_an_answer_stays_as_written_where_the_model_expects_that():
    model = model_that_prefers("M")
    assert loss(model, iv.Example('Say "', label="Mary")) == loss_by_hand(model, 'Say "', "Mary")
    with pytest.warns(UserWarning, match="scored as it is written"):
        assert loss(model, iv.Example("Ann", label="Mary")) == loss_by_hand(model, "Ann", "Mary")


def test_an_answer_whose_spacing_is_settled_is_left_alone():
    model = model_that_prefers("ĠM")
    assert loss(model, iv.Example("is", label=AsWritten("M"))) == loss_by_hand(model, "is", "M")


@pytest.mark.parametrize(("prompt", "answer"), [("1732 to 17", "32"), ("Well?\n\n", "Yes")])
def test_an_answer_that_merges_is_scored_by_its_own_tokens(prompt, answer):
    model = model_that_prefers("Ġ7")
    merged = model.tokenizer(prompt + answer).input_ids
    assert merged[: len(ids := model.tokenizer(prompt).input_ids)] != ids
    assert loss(model, iv.Example(prompt, label=answer)) == loss_by_hand(model, prompt, answer)


def test_a_space_at_the_end_of_a_prompt_is_refused_if_it_belongs_to_the_answer():
    example = iv.Example("Her name is ", label="Mary")
    with pytest.raises(iv.InputError, match="End the prompt with no space.*' Mary'"):
        loss(model_that_prefers("ĠM"), example)
    model = model_that_prefers("M")
    assert loss(model, example) == loss_by_hand(model, "Her name is ", "Mary")


@pytest.mark.parametrize(
    "answers",
    [
        {"label": " Lima"},
        {"label": " cat", "base_label": " big Lima"},
        {"label": " cat", "choices": [" cat", " Lima"]},
        {"label": iv.AnyOf(" cat", " Lima")},
    ],
)
def test_an_unknown_word_is_no_answer(answers):
    model = iv.IntervenableModel(zoo.build("gpt2"), tokenizer=zoo.tokenizer(unk_token="[UNK]"))
    with pytest.raises(iv.InputError, match="Lima', has a part that the tokenizer does not know"):
        loss(model, iv.Example("the", **answers))
    assert loss(model, iv.Example("the", label=" [UNK]")) == loss(model, iv.Example("the", {}, 0))


@pytest.mark.pretrained
def test_gpt2_decides_on_prompts_of_several_kinds():
    name = "distilbert/distilgpt2"
    net = transformers.AutoModelForCausalLM.from_pretrained(name)
    model = iv.IntervenableModel(net, tokenizer=transformers.AutoTokenizer.from_pretrained(name))
    for prompt, answer, meant in [
        ("Monday, Tuesday, Wednesday,", "Thursday", " Thursday"),
        ("The president of the United", "States", " States"),
        ("1, 2, 3,", "4", " 4"),
        ("The war lasted from 1732 to 17", "45", "45"),
        ('She said: "', "Hello", "Hello"),
    ]:
        assert loss(model, iv.Example(prompt, label=answer)) == loss_by_hand(model, prompt, meant)
