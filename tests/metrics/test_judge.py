"""`iv.Judge`: its texts equal those of hand-written hooks, in any batch, and are never lost."""

import re
from collections import Counter

import pytest
import torch

import intervene as iv
from tests.support import by_hand, families, helpers, zoo

PROMPTS = ["the big cat sat on the", "a dog ran", "bird flew over a", "the red bird sat under"]
SOURCES = ["a red dog ran", "the small bird sat under a", "blue cat", "a cat ran"]
EXAMPLES = [iv.Example(prompt) for prompt in PROMPTS]
PAIRS = [iv.Example(base, {"X": source}) for base, source in zip(PROMPTS, SOURCES, strict=True)]
VECTOR = torch.linspace(-9, 9, 16)
ONWARD = iv.Site("block_output", layer=1, token=slice(-1, None))


def length(text, example):
    return len(text)


def judge(function=length, **options):
    return iv.Judge(function, **{"max_new_tokens": 5} | options)


def texts(model, edits=None, examples=EXAMPLES, batch_size=32, **options):
    metric = judge(**options)
    return iv.evaluate(model, edits, examples, metric=metric, batch_size=batch_size).texts


@pytest.fixture
def passes(monkeypatch):
    """Counts the rows that `generate` is given."""
    from intervene.execution.generation import writer

    rows, generate = [], writer.generate

    def counting(network, inputs, *args, **kwargs):
        rows.append(inputs.layout.size)
        return generate(network, inputs, *args, **kwargs)

    monkeypatch.setattr(writer, "generate", counting)
    return rows


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_texts_and_scores(family, replay):
    model = helpers.wrap(family)
    result = iv.evaluate(model, iv.Add(ONWARD, VECTOR), EXAMPLES, metric=judge(), replay=replay)
    assert ("reuse_prefix" in result.plan.shortcuts) == replay
    assert result.unedited_texts == [by_hand.written(model.net, prompt, 5) for prompt in PROMPTS]
    for prompt, text, score in zip(PROMPTS, result.texts, result.scores, strict=True):
        last = len(prompt.split()) - 1
        with by_hand.editing(model.net, "block_output", 1, lambda h, at=last: h[at:].add_(VECTOR)):
            assert text == by_hand.written(model.net, prompt, 5)
        assert score == len(text)
    assert result.metric == "length"
    assert result.texts != result.unedited_texts


@pytest.mark.parametrize("name", families.DECODERS)
def test_reusing_the_prompts_changes_no_text(name):
    model = iv.IntervenableModel(families.build(name), tokenizer=zoo.tokenizer())
    edit = iv.Add(iv.Site("block_output", layer=1, token=slice(-2, None)), VECTOR)
    alone = [model.generate(prompt, edit, max_new_tokens=5).texts[0] for prompt in PROMPTS]
    assert texts(model, edit) == alone


def test_a_state_patched_into_another_prompt_at_another_layer():
    model = helpers.wrap("llama")
    target = iv.Site("block_output", layer=0, token=-2)
    grid = iv.patch_tokens(
        model,
        PAIRS,
        tokens=[1, -1],
        edit=lambda site: iv.Swap(target, iv.SourceOf("X"), source_site=site),
        metric=judge(),
    )
    for layer, column, index in [(0, 0, 0), (2, 0, 1), (1, 1, 2), (2, 1, 3)]:
        state = by_hand.read(model.net, "block_output", layer, SOURCES[index])[[1, -1][column]]
        at = len(PROMPTS[index].split()) - 2
        with by_hand.editing(model.net, "block_output", 0, lambda h, n=at, x=state: h[n].copy_(x)):
            assert grid.texts[layer][column][index] == by_hand.written(model.net, PROMPTS[index], 5)


def test_a_direction_removed_everywhere():
    model = helpers.wrap("llama")
    basis = iv.Rotation.from_vectors({"it": VECTOR})
    edits = [iv.Zero(iv.Site("block_output", layer=n), subspace=basis["it"]) for n in range(3)]
    unit = VECTOR / VECTOR.norm()

    def removing(layer):
        return by_hand.editing(
            model.net, "block_output", layer, lambda h: h.sub_((h @ unit)[:, None] * unit)
        )

    found = texts(model, edits)
    with removing(0), removing(1), removing(2):
        assert found == [by_hand.written(model.net, prompt, 5) for prompt in PROMPTS]
    assert found != texts(model)


def test_the_judge_gets_each_example_as_it_was_given():
    seen = []
    examples = [iv.Example("a dog", {"X": "a cat"}, ["any", "thing"], info={"n": 1})]
    iv.evaluate(
        helpers.wrap("llama"), None, examples, metric=judge(lambda _, x: seen.append(x) or 0)
    )
    assert seen == examples


@pytest.mark.parametrize(
    "options", [{"do_sample": True, "temperature": 2, "top_k": 9}, {"repetition_penalty": 50.0}]
)
def test_batching_changes_nothing(options):
    model = helpers.wrap("llama")
    model.net.lm_head.weight.data[1] = model.net.lm_head.weight[20] * 1.1  # the padding is likely
    together = texts(model, **options)
    assert together == texts(model, batch_size=1, **options) != texts(model)
    assert together[::-1] == texts(model, examples=EXAMPLES[::-1], batch_size=3, **options)


def test_samples_follow_the_models_probabilities():
    model, count = helpers.wrap("llama"), 1500
    options = {"do_sample": True, "temperature": 1.5, "max_new_tokens": 1, "batch_size": 500}
    drawn = texts(model, examples=EXAMPLES[:1] * count, **options)
    assert drawn != texts(model, examples=EXAMPLES[:1] * count, seed=1, **options)
    expected = (by_hand.last_logits(model.net, PROMPTS[0]) / 1.5).softmax(0)
    counts = Counter(text.strip() for text in drawn)
    for token in range(4, 24):
        error = (expected[token] * (1 - expected[token]) / count).sqrt()
        assert abs(counts[zoo.WORDS[token]] / count - expected[token]) < 4 * error


def test_a_file_resumes_and_never_serves_another_job(tmp_path, passes):
    model, out, edit = helpers.wrap("llama"), tmp_path / "texts.jsonl", iv.Add(ONWARD, VECTOR)
    expected = texts(model, edit)
    texts(model, edit, EXAMPLES[:3], out=out)
    with out.open("a") as file:
        file.write('{"key": "cut sho')
    passes.clear()
    assert texts(model, iv.Add(ONWARD, VECTOR.clone()), out=out, batch_size=2) == expected
    assert texts(model, edit, out=out) == expected
    assert passes == [1, 1]

    swap = iv.Swap(iv.Site("block_output", layer=1, token=-1), iv.SourceOf("X"))
    other_sources = [iv.Example(pair.base, {"X": "a tree"}) for pair in PAIRS]
    jobs = [(iv.Add(ONWARD, -VECTOR), EXAMPLES), (swap, PAIRS), (swap, other_sources)]
    for job in jobs:
        assert texts(model, *job, out=out) == texts(model, *job)
    assert texts(model, edit, out=out, max_new_tokens=2) == texts(model, edit, max_new_tokens=2)
    model.net.lm_head.weight.data.neg_()
    assert texts(model, edit, out=out) == texts(model, edit) != expected


def test_another_kind_of_file_is_left_alone(tmp_path):
    out = tmp_path / "notes.txt"
    out.write_text("my notes\n")
    with pytest.raises(iv.StorageError, match="Line 1"):
        texts(helpers.wrap("llama"), out=out)
    assert out.read_text() == "my notes\n"


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: "yes", lambda: float("nan")])
def test_a_judge_that_fails_loses_no_text(fault, passes, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    model = helpers.wrap("llama")

    def fragile(text, example):
        return fault() if example.base == PROMPTS[3] else 1

    with pytest.raises(iv.JudgeError, match=r"test\[3\]") as raised:
        texts(model, function=fragile, batch_size=2)
    (out,) = re.findall(r"out='(.*)'", str(raised.value))
    passes.clear()
    assert texts(model, out=out) == [by_hand.written(model.net, prompt, 5) for prompt in PROMPTS]
    assert not passes


def test_judges_share_their_texts(passes):
    metrics = [judge(), judge(lambda text, example: "a" in text)]
    result = iv.evaluate(helpers.wrap("llama"), None, EXAMPLES, metric=metrics)
    assert list(result.metrics) == ["length", "judge"]
    assert passes == [4]


def test_steering_sweeps():
    model = helpers.wrap("llama")
    contrasts = [("the red cat", "the blue dog")]
    sweep = iv.sweep_steering(model, contrasts, EXAMPLES, zoo.TEXTS, layers=1, metric=judge())
    for row in sweep.rows:
        strength = row["strength"]
        written = sweep.texts[1, strength]
        assert written == texts(model, sweep.vectors[1].scaled(strength))
        assert sweep.random_texts[1, strength] == texts(
            model, sweep.random_vectors[1].scaled(strength)
        )
        assert row["effect"] == sum(map(len, written)) / 4
    assert sweep.unedited_texts == texts(model)


def test_a_grid_of_swaps():
    model = helpers.wrap("llama")
    grid = iv.patch_tokens(model, PAIRS, layers=[1], tokens=[-1], metric=judge())
    assert grid.texts[0][0] == texts(model, iv.Swap(grid.sites[0][0], iv.SourceOf("X")), PAIRS)


@pytest.mark.filterwarnings("ignore")
def test_the_audit():
    model = helpers.wrap("llama")
    alignment = iv.Alignment(
        {iv.Site("block_output", layer=1, token=-1): iv.Rotation(16, {"X": 6})}
    )
    train = [iv.Example(pair.base, pair.sources, "cat") for pair in PAIRS]
    fit = iv.train_das(model, alignment, train, epochs=1)
    report = iv.audit(model, fit, PAIRS, metric=judge())
    whole = iv.Swap(alignment.sites[0], iv.SourceOf("X"))
    for name, edits in ("none", None), ("full", whole):
        assert report.controls[name].value == sum(map(len, texts(model, edits, PAIRS))) / 4
    assert "judge" in report.skipped["shuffled_labels"]


@pytest.mark.parametrize("argument", ["loss", "metric"])
def test_training_is_refused(argument):
    examples = [iv.Example("a dog", label="ran")]
    with pytest.raises(iv.InputError, match="give the judge to iv.evaluate"):
        iv.train(
            helpers.wrap("llama"), iv.SteeringVector(ONWARD, 16), examples, **{argument: judge()}
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"top_p": 0.9}, "without do_sample"),
        ({"num_return_sequences": 2}, "Repeat each example"),
        ({"function": lambda text: 1}, "the text and the example"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(iv.InputError, match=message):
        texts(helpers.wrap("llama"), **options)


def test_a_function_of_text_is_pointed_to_the_judge():
    with pytest.raises(iv.InputError, match=r"iv\.Judge"):
        iv.evaluate(helpers.wrap("llama"), None, EXAMPLES, metric=lambda text: 1)
