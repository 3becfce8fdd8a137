"""Edits that use the example, and what results keep of the answers, against hand-written hooks."""

import pytest
import torch

import intervene as iv
from tests.support import by_hand, helpers

BASES = ["the big cat sat on the", "the big dog ran", "the big bird flew over a", "a red bird sat"]
SOURCES = ["a red dog ran", "the small bird sat under a", "blue cat ran", "the big cat ran"]
VALUES = torch.randn(4, 16, generator=torch.Generator().manual_seed(0)) * 3
CHOICES = ["tree", "red house", "mat", "cat"]
EXAMPLES = [
    iv.Example(base, {"X": source, "held": base}, "mat", info={"value": value, "gain": gain})
    for gain, (base, source, value) in enumerate(zip(BASES, SOURCES, VALUES, strict=True))
]
PAIRS = [iv.Example(example.base, {"X": example.sources["X"]}, "mat") for example in EXAMPLES]
MAT = 15


@pytest.fixture(params=["gpt2", "llama"])
def model(request):
    return helpers.wrap(request.param)


def block(layer, token=-1):
    return iv.Site("block_output", layer=layer, token=token)


def writing(net, layer, token, value):
    return by_hand.editing(net, "block_output", layer, lambda hidden: hidden[token].copy_(value))


def require_probability(score, net, text):
    expected = by_hand.last_logits(net, text).softmax(0)[MAT]
    torch.testing.assert_close(score, expected, atol=1e-6, rtol=2e-3)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize(
    ("site", "source_site"),
    [
        (block(1), block(0, 1)),
        (block(0, -2), block(2)),
        (block(2), iv.Site("mlp_output", layer=0, token=0)),
    ],
)
def test_a_swap_from_another_site(model, site, source_site, cached):
    options = {"metric": "probability", "cache": iv.Cache() if cached else None}
    iv.evaluate(model, iv.Swap(site, iv.SourceOf("X")), PAIRS, **options)
    swap = iv.Swap(site, iv.SourceOf("X"), source_site=source_site)
    result = iv.evaluate(model, swap, PAIRS, **options)
    assert "reuse_prefix" in result.plan.shortcuts
    assert not result.plan.fallbacks
    for score, base, source in zip(result.scores, BASES, SOURCES, strict=True):
        read = by_hand.read(model.net, source_site.component, source_site.layer, source)
        with writing(model.net, site.layer, site.token, read[source_site.token]):
            require_probability(score, model.net, base)


def test_a_swap_while_other_tokens_are_held(model):
    edits = [iv.Swap(block(0, 1), iv.SourceOf("X")), iv.Swap(block(1, 2), iv.SourceOf("held"))]
    result = iv.evaluate(model, edits, EXAMPLES, metric="probability")
    net = model.net
    for score, base, source in zip(result.scores, BASES, SOURCES, strict=True):
        swapped = by_hand.read(net, "block_output", 0, source)[1]
        held = by_hand.read(net, "block_output", 1, base)[2]
        with writing(net, 0, 1, swapped), writing(net, 1, 2, held):
            require_probability(score, net, base)


@pytest.mark.parametrize("key", ["value", "gain"])
def test_values_from_info(model, key):
    examples = [iv.Example(x.base, label="mat", choices=CHOICES, info=x.info) for x in EXAMPLES]
    edits = [iv.Set(block(0, 1), iv.InfoOf(key)), iv.Add(block(1, 0), iv.InfoOf(key), scale=2)]
    result = iv.evaluate(model, edits, examples, metric="probability", batch_size=3)
    for score, example in zip(result.scores, examples, strict=True):
        value = torch.as_tensor(example.info[key])
        adding = by_hand.editing(model.net, "block_output", 1, lambda h, x=value: h[0].add_(2 * x))
        with writing(model.net, 0, 1, value), adding:
            require_probability(score, model.net, example.base)


def test_info_that_cannot_be_used():
    model, edit = helpers.wrap("llama"), iv.Set(block(0), iv.InfoOf("value"))
    with pytest.raises(iv.InputError, match=r"test\[0\] has no 'value' in its info"):
        iv.evaluate(model, edit, [iv.Example("a dog", label="ran")])
    with pytest.raises(iv.InputError, match="a call has no examples"):
        model("a dog", edit)


def test_a_folder_notices_other_info(tmp_path):
    model, rotation = helpers.wrap("llama"), iv.Rotation(16, {"X": 1}, seed=0)
    edit = iv.Set(block(0), iv.InfoOf("gain"), subspace=rotation["X"])

    def train(last_gain):
        examples = [iv.Example(x, label="mat", info={"gain": 1}) for x in BASES]
        examples[-1].info["gain"] = last_gain
        return iv.train(model, edit, examples, epochs=1, out=tmp_path)

    assert train(1).losses == train(1).losses
    with pytest.raises(iv.StorageError, match="info"):
        train(2)


def test_tracing_with_noise(model):
    noise = iv.Noise(iv.Site("embedding_output", token=[1, 2]), 1.0, seed=0)
    examples = [iv.Example(base, {"clean": base}, "mat") for base in BASES]
    grid = iv.patch_tokens(
        model, examples, tokens=[2, -1], edit=lambda at: [noise, iv.Swap(at, iv.SourceOf("clean"))]
    )
    noisy = iv.collect(model, BASES, {"h": noise.site}, edits=noise)["h"]
    net = model.net
    for layer, column, index in [(0, 0, 0), (1, 1, 1), (1, 0, 2)]:
        token, base = [2, -1][column], BASES[index]
        clean = by_hand.read(net, "block_output", layer, base)[token]
        assert (noisy[index] - by_hand.read(net, "block_input", 0, base)[1:3]).std() > 0.5
        corrupt = by_hand.editing(net, "block_input", 0, lambda h, x=noisy[index]: h[1:3].copy_(x))
        with corrupt, writing(net, layer, token, clean):
            require_probability(grid.scores[layer, column, index], net, base)


def test_collect_under_edits(model):
    swap = iv.Swap(block(0, 1), iv.SourceOf("X"))
    found = iv.collect(model, PAIRS, {"h": block(2, None)}, edits=swap, batch_size=3)["h"]
    for row, base, source in zip(found, BASES, SOURCES, strict=True):
        with writing(model.net, 0, 1, by_hand.read(model.net, "block_output", 0, source)[1]):
            expected = by_hand.read(model.net, "block_output", 2, base)
        torch.testing.assert_close(row[: len(expected)], expected, atol=1e-4, rtol=1e-4)
        assert not row[len(expected) :].any()


def test_a_function_vector(model):
    head = iv.Site("attention_output", layer=1, token=-1)
    vector = iv.collect(model, SOURCES, {"h": head})["h"].mean((0, 1))
    prompts = [iv.Example(base, label="mat") for base in BASES]
    grid = iv.patch_tokens(model, prompts, tokens=[-1], edit=lambda site: iv.Add(site, vector))
    reads = [by_hand.read(model.net, "attention_output", 1, text)[-1] for text in SOURCES]
    mean = torch.stack(reads).mean(0)
    with by_hand.editing(model.net, "block_output", 1, lambda hidden: hidden[-1].add_(mean)):
        require_probability(grid.scores[1, 0, 2], model.net, BASES[2])


def likeliest(net, text):
    def log_probability(choice):
        ids, count = by_hand.ids_of(f"{text} {choice}"), len(choice.split())
        scores = net(ids).logits[0, -count - 1 : -1].log_softmax(1)
        return scores.gather(1, ids[0, -count:, None]).sum()

    return max(CHOICES, key=log_probability)


@pytest.mark.parametrize("metric", ["accuracy", "logit_difference"])
def test_predictions_among_choices(model, metric):
    examples = [
        iv.Example(pair.base, pair.sources, label, base_label="tree", choices=CHOICES)
        for pair, label in zip(PAIRS, ["mat", "cat", "red house", "mat"], strict=True)
    ]
    grid = iv.patch_tokens(model, examples, tokens=[1], metric=metric)
    for layer in range(3):
        expected = []
        for base, source in zip(BASES, SOURCES, strict=True):
            state = by_hand.read(model.net, "block_output", layer, source)[1]
            with writing(model.net, layer, 1, state):
                expected.append(likeliest(model.net, base))
        swap = iv.Swap(block(layer, 1), iv.SourceOf("X"))
        assert iv.evaluate(model, swap, examples, metric=metric).predictions == expected
        assert grid.predictions[layer][0] == expected


def test_predictions_take_the_form_of_the_labels(model):
    top = [int(by_hand.last_logits(model.net, base).argmax()) for base in BASES]
    assert iv.evaluate(model, None, [iv.Example(x, label=5) for x in BASES]).predictions == top
    as_text = iv.evaluate(model, None, [iv.Example(x, label="red mat") for x in BASES]).predictions
    expected = [model.tokenizer.decode(token).removeprefix("##") for token in top]
    assert [text.strip() for text in as_text] == expected


def test_predictions_of_a_classifier():
    model = helpers.wrap("bert")
    top = model(BASES).output.logits.argmax(1).tolist()
    found = iv.evaluate(model, None, [iv.Example(base, label="yes") for base in BASES]).predictions
    assert found == [model.net.config.id2label[number] for number in top]


@pytest.mark.parametrize("method", ["das", "gradient", "pca", "full"])
def test_a_sweep_takes_sites_by_variable(method, tmp_path):
    model, examples = helpers.wrap("llama"), helpers.text_examples()
    sites = [{"X": block(0), "Y": [block(1, 0), block(2)]}, {"X": block(1), "Y": block(0, 0)}]
    options = {"sites": sites, "methods": method, "epochs": 1, "out": tmp_path}
    sweep = iv.sweep_das(model, examples, examples, **options)
    placed = [{site: list(basis.sizes) for site, basis in f.alignment.items()} for f in sweep.fits]
    assert placed == [
        {block(0): ["X"], block(1, 0): ["Y"], block(2): ["Y"]},
        {block(1): ["X"], block(0, 0): ["Y"]},
    ]
    for row, fit in zip(sweep.rows, sweep.fits, strict=True):
        assert row["value"] == iv.evaluate(model, fit.alignment, examples, replay=False).value
    assert iv.sweep_das(model, examples, examples, **options).rows == sweep.rows
    with pytest.raises(iv.InputError, match=r"places \['X'\], but"):
        iv.sweep_das(model, examples, examples, sites=[{"X": block(0)}])
