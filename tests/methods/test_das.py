"""Training and evaluation."""

import dataclasses
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo
from tests.support.helpers import align, both_paths, tensor_examples, text_examples, train, wrap

LAST = iv.Site("block_output", layer=1, token=-1)
HIDDEN = iv.Site.module("0")


def evaluate(*args, **options):
    return iv.evaluate(*args, progress=False, **options)


def planted():
    """A network that mixes its inputs by a known rotation, and whose class is the signs of two."""
    mix = torch.linalg.qr(torch.randn(6, 6, generator=torch.Generator().manual_seed(0))).Q
    signs = torch.tensor([[-1.0, -1], [-1, 1], [1, -1], [1, 1]])
    net = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 4, bias=False))
    net[0].weight.data, net[1].weight.data = mix, 4 * signs @ mix[:, :2].T
    return iv.IntervenableModel(net), mix


def planted_examples(count, seed):
    examples = []
    draws = torch.randn(count, 3, 6, generator=torch.Generator().manual_seed(seed))
    for index, (base, left, right) in enumerate(draws):
        sources = {name: {"X": left, "Y": right}[name] for name in ("X", "Y", "XY")[index % 3]}
        label = 2 * int(sources.get("X", base)[0] > 0) + int(sources.get("Y", base)[1] > 0)
        base_label = 2 * int(base[0] > 0) + int(base[1] > 0)
        examples.append(iv.Example(base, sources, label, base_label=base_label))
    return examples


def test_das_recovers_planted_directions():
    model, mix = planted()
    start = iv.Alignment({HIDDEN: iv.Rotation(6, {"X": 1, "Y": 1}, seed=1)})
    before = start[HIDDEN].matrix.detach()
    fit = train(model, start, planted_examples(600, 1), epochs=15, batch_size=60, lr=0.03)
    cosines = (fit.alignment[HIDDEN].matrix * mix[:, :2]).sum(0).abs()
    assert cosines.min() > math.cos(math.radians(5))
    test = planted_examples(300, 2)
    assert evaluate(model, fit.alignment, test).iia > 0.95
    assert evaluate(model, start, test).iia < 0.7
    assert torch.equal(start[HIDDEN].matrix, before)
    assert start[HIDDEN].weight.grad is None
    assert [row["epoch"] for row in fit.history] == list(range(1, 16))
    assert fit.history[-1]["iia"] > 0.95 > fit.history[0]["iia"]
    assert fit.history[0]["loss"] == pytest.approx(sum(fit.losses[:10]) / 10)


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("with_base_labels", [False, True])
def test_evaluation_counts_each_group(with_base_labels, replay):
    model, mix = planted()
    test = planted_examples(90, 3)
    changed = torch.tensor([example.label != example.base_label for example in test])
    # Y is aligned with a direction that the network ignores, so a swap of Y changes nothing.
    right = torch.tensor([example.label % 2 == example.base_label % 2 for example in test])
    if not with_base_labels:
        test = [dataclasses.replace(example, base_label=None) for example in test]
    rotation = iv.Rotation.from_matrix(mix[:, [0, 5]], {"X": 1, "Y": 1})
    result = evaluate(model, iv.Alignment({HIDDEN: rotation}), test, replay=replay)

    assert torch.equal(result.scores, right.float())
    groups = [(result, right), (result.changed, right[changed]), (result.no_intervention, ~changed)]
    for name in "XY":
        groups.append((result.by_variable[name], right[[name in e.sources for e in test]]))
    for score, hits in groups:
        n, p, z = len(hits), hits.float().mean().item(), 1.959964
        assert 0 < p < 1
        half = z * math.sqrt(p * (1 - p) / n + z**2 / (4 * n**2))
        wilson = [(p + z**2 / (2 * n) + sign * half) / (1 + z**2 / n) for sign in (-1, 1)]
        assert (score.count, score.iia, *score.interval) == pytest.approx((n, p, *wilson))
    assert "swaps of Y" in str(result)


def test_base_labels_decide_what_counts_as_changed():
    test = [dataclasses.replace(example, base_label=example.label) for example in tensor_examples()]
    result = evaluate(iv.IntervenableModel(zoo.mlp()), align(HIDDEN), test)
    assert result.no_intervention.iia < 1
    assert result.changed is None


def test_seeds_reproduce_and_leave_the_global_generator_alone():
    model, examples = wrap("gpt2"), text_examples()
    model.net.train()  # dropout must not run
    state = torch.get_rng_state()
    first, again, other = (train(model, align(LAST), examples, seed=seed) for seed in (0, 0, 1))
    assert first.losses == again.losses != other.losses
    assert torch.equal(first.alignment[LAST].matrix, again.alignment[LAST].matrix)
    assert torch.equal(torch.get_rng_state(), state)


def test_early_stopping_returns_the_best_epoch():
    model, _ = planted()
    start = iv.Alignment({HIDDEN: iv.Rotation(6, {"X": 1, "Y": 1}, seed=1)})
    examples = planted_examples(120, 1)
    # These labels say that a swap changes nothing, so training makes them worse.
    contrary = [dataclasses.replace(e, label=e.base_label) for e in planted_examples(120, 2)]
    options = {"batch_size": 30, "lr": 0.05}
    fit = train(model, start, examples, epochs=50, validation=contrary, patience=3, **options)
    assert len(fit.history) == fit.epoch + 3 < 50
    best = max(row["val_iia"] for row in fit.history)
    assert evaluate(model, fit.alignment, contrary).iia == best > fit.history[-1]["val_iia"]
    short = train(model, start, examples, epochs=fit.epoch, **options)
    assert_close(fit.alignment[HIDDEN].matrix, short.alignment[HIDDEN].matrix)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_answers_of_several_tokens_are_teacher_forced(family):
    model, alignment = wrap(family), align(LAST)
    answers = [" red big dog", " cat", " playing"]
    examples = [
        iv.Example(base, {"X": source}, answer)
        for base, source, answer in zip(zoo.TEXTS, zoo.OTHERS, answers, strict=True)
    ]
    losses = []
    for example in examples:
        prompt, ids = model.tokenizer([example.base, example.base + example.label])["input_ids"]
        site = dataclasses.replace(LAST, token=len(prompt) - 1)
        swap = iv.Swap(site, example.sources["X"], subspace=alignment[LAST]["X"], source_site=LAST)
        logits = model(torch.tensor([ids]), [swap]).output.logits[0].log_softmax(-1)
        losses += [-logits[t - 1, ids[t]].item() for t in range(len(prompt), len(ids))]
    assert len(losses) == 6
    with pytest.warns(UserWarning, match=r"No training example swaps \['Y'\]"):
        fit = both_paths(model, alignment, examples)
    assert fit.losses[0] == pytest.approx(sum(losses) / 6, abs=1e-4)

    def all_but_big(logits, labels):
        return labels != zoo.WORDS.index("big")

    assert evaluate(model, alignment, examples, metric=all_but_big).scores.tolist() == [0, 1, 1]


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_forms_of_examples_agree(family):
    model, examples = wrap(family), text_examples()
    tokenizer = model.tokenizer
    names = model.net.config.id2label if family == "bert" else [" " + w for w in zoo.WORDS]

    def padded(text):
        inputs = tokenizer(text, padding="max_length", max_length=12, padding_side="left")
        return {name: torch.tensor(values) for name, values in inputs.items()}

    expected = train(model, align(LAST), examples).losses
    for form, label in [
        (str, names.__getitem__ if family == "bert" else int),
        (tokenizer, torch.tensor),
        (padded, int),
        (lambda text: torch.tensor(tokenizer.encode(text)), int),
    ]:
        converted = (
            iv.Example(form(e.base), {k: form(v) for k, v in e.sources.items()}, label(e.label))
            for e in examples
        )
        assert train(model, align(LAST), converted).losses == expected


def test_a_custom_loss_and_a_graded_metric():
    model, alignment = iv.IntervenableModel(zoo.mlp()), align(HIDDEN)
    examples = [dataclasses.replace(e, label=torch.ones(5) * e.label) for e in tensor_examples(10)]

    def closeness(outputs, targets):
        return -(outputs - targets).square().mean(1)

    options = {"loss": nn.functional.mse_loss, "metric": closeness, "batch_size": 10}
    fit = both_paths(model, alignment, examples, **options)
    result = evaluate(model, alignment, examples, metric=closeness)
    assert result.value == pytest.approx(-fit.losses[0])
    half = 2.262157 * result.scores.std().item() / math.sqrt(10)
    assert result.interval == pytest.approx((result.value - half, result.value + half))
    with pytest.raises(iv.InputError, match="or pass loss="):
        train(model, alignment, examples)


def test_sites_can_share_a_basis_and_a_variable():
    model, rotation = wrap("llama"), iv.Rotation(zoo.WIDTH, {"X": 2}, seed=0)
    early, inner = (
        iv.Site("block_output", layer=0, token=1),
        iv.Site("mlp_activation", layer=2, token=-1),
    )
    other = iv.Rotation(zoo.INNER, {"X": 1, "Y": 2}, seed=0)
    fit = both_paths(
        model, iv.Alignment({LAST: rotation, early: rotation, inner: other}), text_examples()
    )
    assert fit.alignment[LAST] is fit.alignment[early] is not rotation
    assert fit.alignment.variables == ("X", "Y")
    assert [swap.site for swap in fit.alignment.swaps({"X": "cat"})] == [LAST, early, inner]
    assert [swap.rows for swap in fit.alignment.swaps({"Y": "cat"}, rows={"Y": [0]})] == [[0]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_works_where_gradients_are_off(mode):
    model, alignment = wrap("gpt2"), align(LAST)
    expected = train(model, alignment, text_examples()).losses
    with mode():
        assert train(model, alignment, text_examples()).losses == expected


@pytest.mark.parametrize("replay", [False, True])
def test_a_site_that_cannot_reach_the_label_is_an_error(replay):
    site = iv.Site("block_output", layer=2, token=1)
    with pytest.raises(iv.SiteError, match="cannot reach the labelled output"):
        train(wrap("gpt2"), align(site), text_examples(), replay=replay)


def test_nan_is_an_error_not_a_score():
    model = iv.IntervenableModel(zoo.mlp())
    model.net[4].bias.data[0] = torch.nan
    with pytest.raises(iv.InputError, match="loss is nan at step 1"):
        train(model, align(HIDDEN), tensor_examples())
    with pytest.raises(iv.InputError, match=r"NaN for test\[0\]"):
        evaluate(model, align(HIDDEN), tensor_examples())


def test_progress_is_shown(capsys):
    train(wrap("gpt2"), align(LAST), text_examples(), progress=True)
    assert "6/6" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("gpt2", {"sources": {"Z": "cat"}}, r"train\[4\] swaps 'Z'"),
        ("gpt2", {"sources": {"X": ""}}, r"train\[4\].sources\['X'\] is empty"),
        ("gpt2", {"sources": {"X": "cat"}}, r"out of range for train\[4\].sources\['X'\]"),
        ("gpt2", {"base": ["the cat", "a dog"]}, r"train\[0\].base is text, but"),
        ("gpt2", {"base": "cat " * 30}, r"train\[4\].base has 30 tokens"),
        ("gpt2", {"label": 99}, r"train\[4\].label is 99, but the model has 29"),
        ("gpt2", {"label": -100}, r"train\[4\].label is -100"),
        ("gpt2", {"label": None}, r"train\[4\].label is None"),
        ("gpt2", {"label": ""}, "has no tokens"),
        ("bert", {"label": "yess"}, "Did you mean 'yes'"),
    ],
)
def test_a_bad_example_is_named(family, change, message):
    examples = text_examples()
    examples[4] = dataclasses.replace(examples[4], **change)
    with pytest.raises(iv.InterveneError, match=message):
        train(wrap(family), align(dataclasses.replace(LAST, token=-2)), examples)


@pytest.mark.parametrize(
    ("base", "message"),
    [(torch.zeros(1, 6), "one shape and dtype"), (torch.full((6,), torch.nan), "holds NaN")],
)
def test_a_bad_tensor_is_named(base, message):
    examples = tensor_examples()
    examples[2] = dataclasses.replace(examples[2], base=base)
    with pytest.raises(iv.InputError, match=rf"train\[2\].base .*{message}"):
        train(iv.IntervenableModel(zoo.mlp()), align(HIDDEN), examples)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"batch_size": 2.5}, "batch_size must be an int"),
        ({"lr": 0}, "lr must be a positive"),
        ({"patience": 2}, "needs validation"),
        ({"validation": []}, "validation must be a non-empty list"),
        ({"validation": ["cat"]}, r"validation\[0\] must be an iv.Example"),
        ({"loss": lambda logits, labels: logits}, "scalar tensor"),
        ({"metric": lambda logits, labels: 1.0}, "one score for each label"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(iv.InputError, match=message):
        train(wrap("gpt2"), align(LAST), text_examples(), **options)


def test_bad_jobs():
    model, examples = iv.IntervenableModel(zoo.mlp()), tensor_examples()
    with pytest.raises(iv.InputError, match="nothing to train"):
        train(model, iv.Alignment({HIDDEN: iv.Neurons(16, {"X": 1, "Y": 1})}), examples)
    with pytest.raises(iv.InterveneError, match="Wrap it"):
        train(model.net, align(HIDDEN), examples)
    with pytest.raises(iv.SiteError, match="basis has width 8"):
        train(model, align(HIDDEN, 8), examples)
    with pytest.raises(iv.InputError, match="whole basis"):
        iv.Alignment({HIDDEN: iv.Rotation(16, {"X": 1})["X"]})
    with pytest.raises(iv.InputError, match="no variable 'Z'"):
        align(HIDDEN).swaps({"Z": None})
    one_logit = iv.IntervenableModel(nn.Sequential(nn.Linear(6, 16), nn.Linear(16, 1)))
    with pytest.raises(iv.InputError, match="two classes or more"):
        train(one_logit, align(HIDDEN), examples)


def test_one_unreachable_site_among_others_warns():
    dead = iv.Site("block_output", layer=2, token=0)
    bases = {LAST: iv.Rotation(16, {"X": 1}, seed=0), dead: iv.Rotation(16, {"Y": 1}, seed=0)}
    with pytest.warns(
        UserWarning, match=r"no gradient at Site\('block_output', layer=2, token=0\)\."
    ):
        train(wrap("gpt2"), iv.Alignment(bases), text_examples())


class Wrapper(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.inner, self.finish = zoo.build("gpt2"), finish

    def forward(self, input_ids, **options):
        return self.finish(self.inner(input_ids, **options).logits)


def test_answers_as_ids_and_for_a_model_inside_a_module():
    def examples(label):
        pairs = zip(zoo.TEXTS, zoo.OTHERS, strict=True)
        return [iv.Example(base, {"X": source, "Y": source}, label) for base, source in pairs]

    expected = train(wrap("gpt2"), align(LAST), examples(" red dog")).losses
    ids = [zoo.WORDS.index("red"), zoo.WORDS.index("dog")]
    for label in (ids, torch.tensor(ids)):
        assert train(wrap("gpt2"), align(LAST), examples(label)).losses == expected
    model = iv.IntervenableModel(Wrapper(lambda logits: logits), tokenizer=zoo.tokenizer())
    found = both_paths(model, align(LAST), examples(" red dog")).losses
    assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("replay", [False, True])
def test_a_model_that_ignores_the_mask_gives_each_example_its_own_score(replay):
    model = iv.IntervenableModel(Wrapper(lambda logits: logits[:, -1]), tokenizer=zoo.tokenizer())
    options = {"metric": "probability", "replay": replay}
    alone = [evaluate(model, align(LAST), [x], **options).scores for x in text_examples()]
    together = evaluate(model, align(LAST), text_examples(), **options).scores
    torch.testing.assert_close(together, torch.cat(alone))
