"""Curves at hidden sites, against hand-written hooks."""

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo
from tests.support.helpers import wrap

pytestmark = pytest.mark.usefixtures("unseen_hooks")

SITE = iv.Site("block_output", layer=1, token=-2)
DIRECTION = iv.Rotation(zoo.WIDTH, {"X": 1, "Y": 2}, seed=0)


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_a_direction_matches_hooks(family, replay):
    model, q = wrap(family), DIRECTION.matrix[:, 0].detach()
    where, labels = zoo.place(model.net, "block_output", 1), [[0, 1], [4, 2], [3, 3]]
    inputs = [model.tokenizer(text, return_tensors="pt") for text in zoo.TEXTS]
    before = zoo.state_of(model.net)
    result = iv.site_ace(
        model,
        SITE,
        zoo.TEXTS,
        subspace=DIRECTION["X"],
        output=lambda y: y.softmax(-1),
        labels=labels,
        batch_size=7,
        replay=replay,
    )
    assert zoo.state_of(model.net) == before
    natural = torch.stack([zoo.activation(model.net, where, x)[0, -2] @ q for x in inputs])
    assert_close(result.values[[0, -1]], torch.stack(natural.aminmax()), atol=1e-4, rtol=1e-4)

    for index in (0, 10, 32):

        def hold(h, value=result.values[index]):
            h[0, -2] += (value - h[0, -2] @ q) * q
            return h

        with zoo.hooked(*where, hold), torch.no_grad():
            logits = [zoo.call(model.net, x)[0] for x in inputs]
        chances = [(y[-1] if y.ndim == 2 else y).softmax(0) for y in logits]
        expected = torch.stack(
            [y[row_labels] for y, row_labels in zip(chances, labels, strict=True)]
        ).mean(0)
        assert_close(result.expectation[index], expected)
    assert result.strength.max() > 1e-5


def test_a_neuron_is_an_input_of_the_rest_of_the_network():
    net, x = zoo.mlp(), torch.randn(20, 6)
    found = iv.site_ace(iv.IntervenableModel(net), iv.Site.module("2", dims=5), x)
    expected = iv.ace(net[3:], net[:3](x), 5)
    assert_close((found.values, found.effect), (expected.values, expected.effect))


def test_more_values_run_nothing_upstream_again():
    model, calls = wrap("gpt2"), []
    model.net.transformer.h[0].mlp.register_forward_hook(lambda *args: calls.append(1))
    counts = []
    for count in (20, 200):
        calls.clear()
        iv.site_ace(model, SITE, zoo.TEXTS, torch.linspace(0, 1, count), subspace=DIRECTION["X"])
        counts.append(len(calls))
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subspace": None}, "one coordinate, and there are 16"),
        ({"subspace": DIRECTION["Y"]}, "one coordinate, and there are 2"),
        ({"output": lambda y: y.softmax(0)}, "treat rows apart"),
        ({"inputs": "the cat"}, "non-empty list"),
        ({"labels": [" cat", " dog", " red"]}, "3 lists of one length"),
        ({"labels": [[" red cat"]] * 3}, "not one class or token"),
        ({"labels": [[99]] * 3}, "from 0 to 28"),
    ],
)
def test_bad_arguments(options, message):
    options = {"inputs": zoo.TEXTS, "subspace": DIRECTION["X"], **options}
    with pytest.raises(iv.InputError, match=message):
        iv.site_ace(wrap("gpt2"), SITE, **options)
