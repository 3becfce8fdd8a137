"""Logits and gradients equal those of hand-written hooks that run one unpadded row at a time."""

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo
from tests.support.helpers import (
    MAIN_SHORTCUTS,
    align,
    first_step,
    main_shortcuts,
    tensor_examples,
    text_examples,
    wrap,
)

PLACES = [("embedding_output", None), *((component, 1) for component in zoo.COMPONENTS)]


def by_hand(net, where, weight, examples, encode, token):
    """Each example's logits at its label, and the gradient of their loss for `weight`."""
    weight = weight.detach().clone().requires_grad_()
    columns = []
    for column in weight.T:  # Gram-Schmidt
        for earlier in columns:
            column = column - (column @ earlier) * earlier
        columns.append(column / column.norm())
    q = torch.stack(columns, dim=1)
    parts = {"X": q[:, :2], "Y": q[:, 2:]}
    rows = []
    for example in examples:
        swaps = [(encode(source), parts[name]) for name, source in example.sources.items()]
        logits = zoo.swap_by_hand(net, where, encode(example.base), swaps, token)
        rows.append(logits[-1] if logits.ndim == 2 else logits)
    logits = torch.stack(rows)
    loss = cross_entropy(logits, torch.tensor([example.label for example in examples]))
    return logits.detach(), torch.autograd.grad(loss, weight)[0]


def check_step(model, alignment, examples, expected, replay):
    logits, gradient, plan = first_step(model, alignment, examples, replay=replay)
    order = torch.cdist(expected[0], logits).argmin(1)
    assert len(set(order.tolist())) == len(examples)
    assert_close(logits[order], expected[0], atol=1e-4, rtol=1e-4)
    assert expected[1].abs().max() > 1e-4
    assert_close(gradient, expected[1], atol=2e-5, rtol=1e-3)
    assert plan.fallbacks == {}
    return plan


@pytest.mark.parametrize(("component", "layer"), PLACES)
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_training_step_on_both_paths(family, component, layer):
    model, examples = wrap(family), text_examples()
    width = model.sites()[iv.Site(component, layer=layer)]
    site = iv.Site(component, layer=layer, token=-2)
    alignment = align(site, width)
    expected = by_hand(
        model.net,
        zoo.place(model.net, component, layer),
        alignment[site].weight,
        examples,
        lambda text: model.tokenizer(text, return_tensors="pt"),
        -2,
    )
    assert check_step(model, alignment, examples, expected, False).shortcuts == ()
    shortcuts = MAIN_SHORTCUTS if family in ("gpt2", "llama") else MAIN_SHORTCUTS[:2]
    if family in ("bert", "roberta"):
        shortcuts += ("trim_logits",)
    assert main_shortcuts(check_step(model, alignment, examples, expected, True)) == shortcuts


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize(("index", "side"), [(0, "output"), (2, "input"), (3, "output")])
def test_training_step_on_a_plain_mlp(index, side, replay):
    net, examples = zoo.mlp(), tensor_examples()
    site = iv.Site.module(str(index), side=side)
    alignment = align(site)
    weight = alignment[site].weight
    expected = by_hand(net, (net[index], side), weight, examples, lambda x: x[None], None)
    plan = check_step(iv.IntervenableModel(net), alignment, examples, expected, replay)
    assert main_shortcuts(plan) == (MAIN_SHORTCUTS[:2] if replay else ())


@pytest.mark.parametrize(("component", "layer"), PLACES)
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_direct_call_with_gradients_for_the_model(family, component, layer):
    model = wrap(family)
    site = iv.Site(component, layer=layer, token=-2)
    where = zoo.place(model.net, component, layer)
    rotation = iv.Rotation(model.sites()[iv.Site(component, layer=layer)], {"X": 3}, seed=0)
    edits = [iv.Swap(site, zoo.OTHERS, subspace=rotation["X"])]
    logits = model(zoo.TEXTS, edits).output.logits
    ours, theirs = 0, 0
    for row, texts in enumerate(zip(zoo.TEXTS, zoo.OTHERS, strict=True)):
        base, source = (model.tokenizer(text, return_tensors="pt") for text in texts)
        expected = zoo.swap_by_hand(model.net, where, base, [(source, rotation.matrix)], -2)
        assert_close(logits[row, : len(expected)], expected, atol=1e-4, rtol=1e-4)
        assert not torch.allclose(expected, zoo.call(model.net, base)[0], atol=1e-5)
        ours += logits[row, : len(expected)].sin().sum()
        theirs += expected.sin().sum()
    wanted = [rotation.weight, model.net.get_input_embeddings().weight]
    found, expected = torch.autograd.grad(ours, wanted), torch.autograd.grad(theirs, wanted)
    assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_every_listed_site_reads_what_a_hook_sees(family):
    model = wrap(family)
    inputs = model.tokenizer(zoo.TEXTS[0], return_tensors="pt")
    known = ["embedding_output", *zoo.COMPONENTS]
    sites = {site: width for site, width in model.sites().items() if site.component in known}
    assert len(sites) == 1 + 7 * zoo.LAYERS
    result = model(inputs, read={repr(site): site for site in sites})
    assert torch.equal(result.output.logits, model.net(**inputs).logits)
    for site, width in sites.items():
        expected = zoo.activation(
            model.net, zoo.place(model.net, site.component, site.layer), inputs
        )
        assert expected.shape[-1] == width
        assert torch.equal(result.reads[repr(site)], expected)
