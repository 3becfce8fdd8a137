"""Datasets of images in several families, against hand-written hooks on one row at a time."""

import functools
from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import intervene as iv
from tests.support import vision_models, zoo
from tests.support.families import VERSION
from tests.support.vision_models import CONFIGS, IMAGE, PATHS, followed_by, row

pytestmark = pytest.mark.skipif(VERSION < (5, 27), reason="the paths are those of new versions")
close = functools.partial(assert_close, atol=2e-4, rtol=1e-3, check_dtype=False)
families = pytest.mark.parametrize("family", CONFIGS)
both_ways = pytest.mark.parametrize("replay", [True, False])
QUIET = {"progress": False}
LAST = iv.Site("block_output", layer=2, token=-1)
ROTATION = iv.Rotation(16, {"X": 5}, seed=0)
COLUMNS = ROTATION.matrix.detach()


def pairs(family):
    """Of other numbers and sizes of images, and other lengths of text. One image is used twice."""
    shapes = [([0], [1], False), ([2, 3], [4, 0], False), ([5], [6], True), ([1], [0], False)]
    return [
        iv.Example(
            row(family, base, [7, 8, 9, 10][: 2 + n % 3], wide),
            {"X": row(family, source, [11, 12, 9], wide)},
            5 + n,
            base_label=20,
        )
        for n, (base, source, wide) in enumerate(shapes)
    ]


def module_at(family, net, site):
    blocks, tower, connector = map(net.model.get_submodule, PATHS[family])
    if site.component == "connector_output":
        return connector
    return (tower if site.stack else blocks)[site.layer]


def swapped(family, net, site, example, columns=COLUMNS):
    """The last logits after a swap along `columns`, or of the whole activation."""
    module = module_at(family, net, site)
    theirs = zoo.activation(net, (module, "output"), example.sources["X"])

    def index(inputs):
        if site.token == "image" and module_at(family, net, LAST).__class__ is module.__class__:
            return inputs["input_ids"] == IMAGE
        return (slice(None), -1) if site.token == -1 else ...

    def edit(hidden):
        new, here = hidden.clone(), index(example.base)
        change = theirs[index(example.sources["X"])] - hidden[here]
        new[here] += change if columns is None else change @ columns @ columns.T
        return new

    with zoo.hooked(module, "output", edit):
        return net(**example.base).logits[0, -1]


def log_probabilities(logits, examples):
    return torch.stack([x.log_softmax(0)[e.label] for x, e in zip(logits, examples, strict=True)])


@families
@both_ways
def test_collect_and_steer(family, replay):
    net, examples = vision_models.build(family), pairs(family)
    model, block = iv.IntervenableModel(net), module_at(family, net, LAST)
    rows = [example.base for example in examples] + [row(family, [])]
    seen = [zoo.activation(net, (block, "output"), inputs)[0] for inputs in rows]
    found = iv.collect(model, rows, {"last": LAST}, replay=replay, **QUIET)["last"]
    close(found[:, 0], torch.stack([values[-1] for values in seen]))
    second = iv.collect(model, rows[1:2], {"x": replace(LAST, token="image1[1, 0:]")}, **QUIET)["x"]
    close(second[0], seen[1][rows[1]["input_ids"][0] == IMAGE][-2:])
    (vector,) = iv.steer(model, [rows[:2], rows[2:4]], LAST, replay=replay, **QUIET).edits
    close(vector.vector, (seen[0][-1] - seen[1][-1] + seen[2][-1] - seen[3][-1]) / 2)


@families
@both_ways
@pytest.mark.parametrize("token", [-1, "image"])
def test_evaluate_and_das(family, token, replay):
    net, examples, site = vision_models.build(family), pairs(family), replace(LAST, token=token)
    model, alignment = iv.IntervenableModel(net), iv.Alignment({site: ROTATION})
    expected = -log_probabilities([swapped(family, net, site, x) for x in examples], examples)
    options = {"metric": "cross_entropy", "replay": replay, **QUIET}
    found = iv.evaluate(model, alignment, examples, **options)
    close(found.scores, expected)
    fit = iv.train_das(model, alignment, examples, epochs=3, **options)
    close(fit.losses[0], float(expected.mean()))
    trained = fit.alignment[site].matrix.detach()
    after = [swapped(family, net, site, example, trained) for example in examples]
    close(
        iv.evaluate(model, fit.alignment, examples, **options).scores,
        -log_probabilities(after, examples),
    )
    assert -log_probabilities(after, examples).mean() < expected.mean()
    if replay:
        assert not fit.plan.fallbacks
        assert ("reuse_prefix" in fit.plan.shortcuts) == (token == -1 and family != "paligemma")


@families
@both_ways
def test_patching_in_the_tower_the_connector_and_the_language_model(family, replay):
    net, examples = vision_models.build(family), pairs(family)
    model, options = (
        iv.IntervenableModel(net),
        {"metric": "cross_entropy", "replay": replay, **QUIET},
    )
    of_images = [iv.Site("block_output", layer=0, stack="vision"), iv.Site("connector_output")]
    of_text = [
        replace(LAST, layer=layer, token=token) for layer in (1, 2) for token in (-1, "image")
    ]
    for sites in of_images, of_text, of_text[::2]:
        grid = iv.patch(model, examples, sites, **options)
        for site, (scores,) in zip(sites, grid.scores, strict=True):
            logits = [swapped(family, net, site, example, None) for example in examples]
            close(scores, -log_probabilities(logits, examples), msg=str(site))
        assert not grid.plan.fallbacks


@families
@both_ways
def test_reft_on_an_answer_of_two_tokens(family, replay):
    net = vision_models.build(family)
    examples = [iv.Example(pair.base, label=[9, 10]) for pair in pairs(family)]
    reft, losses = iv.LoReFT(LAST, 16, rank=2), []
    for parameter in iv.Intervention([reft]).parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    for example in examples:
        inputs = followed_by(family, example.base, 9)

        def edit(hidden):
            last, rotation = hidden[:, -2:-1], reft.rotation
            last = last + (last @ reft.weight.T + reft.bias - last @ rotation) @ rotation.T
            return torch.cat([hidden[:, :-2], last, hidden[:, -1:]], 1)

        with zoo.hooked(module_at(family, net, LAST), "output", edit), torch.no_grad():
            losses.append(
                functional.cross_entropy(net(**inputs).logits[0, -2:], torch.tensor([9, 10]))
            )
    fit = iv.train(iv.IntervenableModel(net), reft, examples, epochs=1, replay=replay, **QUIET)
    close(fit.losses[0], float(torch.stack(losses).mean()))


@families
def test_an_image_passes_through_the_tower_once(family):
    net, examples = vision_models.build(family), pairs(family)[::3] * 3
    calls, tower = [], module_at(family, net, iv.Site("block_output", layer=0, stack="vision"))
    sites = [replace(LAST, layer=layer, token=token) for layer in (1, 2) for token in (-1, "image")]
    with tower.register_forward_hook(lambda *_: calls.append(1)):
        sweep = iv.sweep_das(
            iv.IntervenableModel(net), examples, examples, sites=sites, epochs=3, **QUIET
        )
    assert len(calls) == 2 + 1  # the self-check runs one row from its pixels
    assert "encode_images_once" in sweep.fit().plan.shortcuts


@families
def test_a_processors_batch_and_generated_text(family):
    net = vision_models.build(family)
    model = iv.IntervenableModel(net, tokenizer=vision_models.processor().tokenizer)
    rows = [row(family, [0, 1], [7]), row(family, [2], range(7, 14))]
    if family == "idefics3":  # it pads the rows that have fewer images
        rows[1]["pixel_values"] = functional.pad(rows[1]["pixel_values"], [0] * 7 + [1])
    batch = {name: torch.cat([inputs[name] for inputs in rows]) for name in rows[0]}
    read = {
        "text": replace(LAST, token="image0"),
        "tower": iv.Site("connector_output", token="image0"),
    }
    alone = [model(inputs, read=read).reads for inputs in rows]
    for found in model(batch, read=read).reads, iv.collect(model, batch, read, **QUIET):
        close(found, {name: torch.cat([reads[name] for reads in alone]) for name in read})

    rows[1] = row(family, [2], [7])
    judge = iv.Judge(lambda text, example: len(text), max_new_tokens=3)
    for site in replace(LAST, layer=1, token="image"), iv.Site("connector_output"):
        edit = iv.Add(site, torch.linspace(-3, 3, 16))
        texts = [model.generate(x, edit, max_new_tokens=3, do_sample=False).texts[0] for x in rows]
        assert iv.evaluate(model, edit, map(iv.Example, rows), metric=judge, **QUIET).texts == texts
        first = model(rows[0], edit).output.logits[0, -1].argmax()
        assert model.generate(rows[0], edit, max_new_tokens=1, do_sample=False).tokens[0] == [first]
