"""`exact_match` judges the text that greedy generation gives under the intervention."""

import string
from dataclasses import replace

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models

import intervene as iv
from tests.support import zoo
from tests.support.metrics_by_hand import setup


def ordinary(by_hand, ids):
    return [x for x in ids if x not in by_hand.tokenizer.all_special_ids]


@pytest.mark.parametrize("name", ["gpt2", "llama", "encoder", "decoder"])
def test_it_equals_generate_under_hooks(name):
    by_hand = setup(name)
    prompts = by_hand.prompts(8)
    edited = [ordinary(by_hand, by_hand.greedy(example, 6)) for example in prompts]
    unedited = [ordinary(by_hand, by_hand.greedy(example, 6, edited=False)) for example in prompts]
    labels = [(edited if at % 3 else unedited)[at][: 3 - at // 6] or [4] for at in range(8)]
    examples = [replace(x, label=label) for x, label in zip(prompts, labels, strict=True)]
    expected, control = (
        [float(ids[: len(label)] == label) for ids, label in zip(texts, labels, strict=True)]
        for texts in (edited, unedited)
    )
    assert expected != control
    for replay in (True, False):
        result = by_hand.evaluate(examples, ["exact_match", "probability"], replay=replay)
        assert bool(result.plan.shortcuts) == replay
        assert result.scores.tolist() == expected
        assert result.no_intervention.value == sum(control) / 8


@pytest.mark.parametrize(
    ("site", "width"),
    [
        (iv.Site("block_output", layer=1, across="concat", pad_to=8), 8 * zoo.WIDTH),
        (iv.Site("block_output", layer=0, across="mean"), zoo.WIDTH),
    ],
    ids=["concat", "mean"],
)
def test_a_site_of_all_tokens_edits_the_prompt_as_accuracy_does(site, width):
    by_hand, basis = setup("gpt2"), iv.Rotation(width, {"X": width // 2, "Y": width // 2}, seed=0)
    examples = [
        replace(x, label=[word, word]) for x in by_hand.prompts(6) for word in (5, 6, 18, 22)
    ]
    options = {"metric": ["exact_match", "accuracy"], "progress": False}
    result = iv.evaluate(by_hand.model, iv.Alignment({site: basis}), examples, **options)
    assert result.value > 0
    assert result.scores.tolist() == result.metrics["accuracy"].scores.tolist()


def test_a_checkpoint_that_asks_for_sampling_still_generates_greedily():
    by_hand = setup("gpt2")
    examples = [
        replace(x, label=ordinary(by_hand, by_hand.greedy(x, 4))) for x in by_hand.prompts(4)
    ]
    net = zoo.build("gpt2")
    net.generation_config.update(
        do_sample=True, temperature=50.0, repetition_penalty=9.0, num_return_sequences=2
    )
    model = iv.IntervenableModel(net, tokenizer=by_hand.tokenizer)
    result = iv.evaluate(model, by_hand.alignment, examples, metric="exact_match", progress=False)
    assert result.value == 1


@pytest.fixture(scope="module")
def says():
    """Gives a model with a token for each character, which writes a given text and then ends."""
    pieces = ["<unk>", "<pad>", "<x>", "</s>", *string.printable, *"東京で"]
    core = Tokenizer(models.BPE({x: at for at, x in enumerate(pieces)}, [], unk_token="<unk>"))
    core.decoder = decoders.Fuse()
    marks = {"unk_token": "<unk>", "pad_token": "<pad>", "bos_token": "<x>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, **marks)
    net = zoo.build("llama", vocab_size=len(pieces), num_hidden_layers=1)
    script, left = [], []

    def speak(module, args, kwargs, output):
        if kwargs["input_ids"].shape[1] > 1:  # the prompt
            left[:] = script
        output.logits[:, -1, left.pop(0) if left else 3] += 1000

    def model(text):
        script[:] = tokenizer(text).input_ids
        return iv.IntervenableModel(net, tokenizer=tokenizer)

    net.register_forward_hook(speak, with_kwargs=True)
    return model


@pytest.mark.parametrize(
    ("text", "label", "is_match"),
    [
        (" Rome, in", " Rome", True),
        ("\nRome", " Rome", True),
        (" Romeo", " Rome", False),
        (" rome", " Rome", False),
        (" Rom", " Rome", False),
        (" in Rome", " Rome", False),
        (" 12. So", " 12", True),
        (" 120", " 12", False),
        (" 12.5", " 12", False),
        (" 12,000", " 12", False),
        (" (a)b", " (a)", True),
        (" USA.", iv.AnyOf(" US", " USA"), True),
        (" US.", iv.AnyOf(" USA", " US"), True),
        (" USB", iv.AnyOf(" US", " USA"), False),
        (" America", iv.AnyOf(" US", " America"), True),
        ("\nNext", "\n", True),
        (" Next", "\n", False),
        ("東京で", "東京", True),
        (" yes", " yes</s>", True),
        (" yes or", " yes</s>", False),
        ("<x> yes", "<x> yes", True),
    ],
)
def test_the_text_must_begin_with_the_label_as_whole_words(says, text, label, is_match):
    options = {"metric": "exact_match", "replay": False, "progress": False}
    result = iv.evaluate(says(text), None, [iv.Example("Q:", {}, label)], **options)
    assert result.value == is_match


@pytest.mark.parametrize(
    ("name", "label", "message"),
    [
        ("classifier", "yes", "cannot generate"),
        ("masked", " cat", "cannot generate"),
        ("gpt2", 0.5, "needs labels that are text or token ids"),
    ],
)
def test_what_cannot_be_generated_is_an_error(name, label, message):
    by_hand = setup(name)
    with pytest.raises(iv.InputError, match=message):
        by_hand.evaluate([replace(by_hand.prompts(1)[0], label=label)], "exact_match", replay=False)


def test_it_needs_a_tokenizer():
    model, example = iv.IntervenableModel(setup("gpt2").net), iv.Example(torch.arange(4, 8), {}, 5)
    with pytest.raises(iv.InputError, match="and a tokenizer"):
        iv.evaluate(model, None, [example], metric="exact_match", replay=False, progress=False)


@pytest.mark.parametrize(
    "setting",
    ["suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "penalties"],
)
def test_nothing_else_in_a_checkpoint_changes_the_text(setting):
    net, prompt = zoo.build("llama"), torch.tensor([4, 6, 9])
    net.lm_head.weight.data[:4] = net.lm_head.weight.data[24:] = 0
    tokens = net.generate(prompt[None], max_new_tokens=3, do_sample=False)[0, 3:].tolist()
    settings = {
        "suppress_tokens": {setting: tokens},
        "begin_suppress_tokens": {setting: tokens},
        "bad_words_ids": {setting: [tokens[:1]]},
        "sequence_bias": {setting: [[tokens[:1], -99.0]]},
        "penalties": {"repetition_penalty": 99.0, "forced_eos_token_id": 3, "max_time": 1e-9},
    }
    vars(net.generation_config).update(settings[setting])
    model = iv.IntervenableModel(net, tokenizer=zoo.tokenizer())
    examples = [iv.Example(prompt, label=tokens)]
    assert iv.evaluate(model, None, examples, metric="exact_match", progress=False).value == 1
