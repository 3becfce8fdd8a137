"""Work that is shared between calls or saved on padding must not change a result."""

import contextlib
import itertools
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.testing import assert_close

import intervene as iv
from intervene.execution.batching.length_groups import by_length
from tests.support import zoo
from tests.support.helpers import align, both_paths, first_step, text_examples, train, wrap

pytestmark = pytest.mark.usefixtures("unseen_hooks")


def site(layer, component="block_output", token=-1):
    return iv.Site(component, layer=layer, token=token)


@contextlib.contextmanager
def shapes_at(module):
    seen = []
    with zoo.hooked(module, "input", lambda x: seen.append(tuple(x.shape[:2])) or x):
        yield seen


@pytest.mark.slow
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_a_shared_cache_changes_no_result(family):
    model, cache = wrap(family), iv.Cache()
    sites = [site(0), site(1, "mlp_output"), site(1, token=0), site(0, "block_input"), site(1)]
    for index, where in enumerate(sites * 2):
        examples = text_examples(5 + index % 3 * 3)
        found = train(model, align(where), examples, cache=cache)
        alone = train(model, align(where), examples)
        assert_close(found.losses, alone.losses, atol=1e-4, rtol=1e-4)
        assert (found.plan.shortcuts, found.plan.fallbacks) == (alone.plan.shortcuts, {})
        shared, plain = (
            iv.evaluate(model, found.alignment, examples, progress=False, **options)
            for options in ({"cache": cache}, {"replay": False})
        )
        assert str(shared) == str(plain)
    assert cache.nbytes > 0
    cache.clear()
    assert cache.nbytes == 0


def test_later_calls_run_one_input_through_the_early_blocks():
    model, cache, examples = wrap("bert"), iv.Cache(), text_examples(60)
    with shapes_at(model.net.bert.encoder.layer[0].intermediate) as seen:
        train(model, align(site(0)), examples, cache=cache)
        first = sum(rows for rows, _ in seen)
        seen.clear()
        train(model, align(site(0, token=0)), examples, cache=cache)
        assert [rows for rows, _ in seen] == [1]  # to see whether the model has changed
        seen.clear()
        train(model, align(site(1)), examples, cache=cache)
        assert sum(rows for rows, _ in seen) < 30 < first  # a new layer's self-check


def test_longer_inputs_are_checked_anew():
    model, cache = wrap("bert"), iv.Cache()
    short, long = ([iv.Example(t, {"X": "a dog", "Y": t}, 0)] for t in ("a cat", "a red cat ran"))
    train(model, align(site(1)), short + long, cache=cache)
    longer = [iv.Example("a cat sat on a big red mat", {"X": "a dog", "Y": "a cat"}, 0)]
    with shapes_at(model.net.bert.encoder.layer[0].intermediate) as seen:
        train(model, align(site(1)), longer, cache=cache)
    assert seen.count((1, 10)) > 1


@pytest.mark.parametrize("change", ["weight", "one embedding", "data", "hook", "model"])
def test_a_changed_model_empties_the_cache(change):
    model, cache, examples = wrap("bert"), iv.Cache(), text_examples(20)
    before = train(model, align(site(1)), examples, cache=cache)
    layer = model.net.bert.encoder.layer[0].intermediate.dense
    with torch.no_grad():
        if change == "weight":
            layer.weight.mul_(2)
        elif change == "one embedding":
            model.net.get_input_embeddings().weight.data[zoo.WORDS.index("cat")].mul_(-1)
        elif change == "data":
            layer.weight.data.mul_(2)
        elif change == "hook":
            layer.register_forward_hook(lambda module, args, output: -output)
        else:
            model = wrap("bert", initializer_range=0.2)
    after = both_paths(model, align(site(1)), examples, cache=cache)
    assert after.losses != pytest.approx(before.losses, abs=1e-3)


def test_the_cache_must_be_one():
    with pytest.raises(iv.InputError, match=r"cache must be an iv.Cache\(\), not True"):
        train(wrap("bert"), align(site(1)), text_examples(), cache=True)


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_rows_of_unlike_length_run_apart(family):
    model, rng = wrap(family, max_position_embeddings=90), random.Random(0)

    def text():
        return " ".join(rng.choices(zoo.WORDS[4:24], k=rng.choice([3, 4, 40, 80])))

    def label():
        return rng.randrange(5) if family == "bert" else rng.sample(range(4, 24), rng.randint(1, 3))

    examples = [
        iv.Example(text(), {n: text() for n in rng.choice(["X", "XY"])}, label()) for _ in range(16)
    ]
    alignment = align(site(0, token=1))
    with shapes_at(zoo.place(model.net, "block_input", 1)[0]) as seen:
        logits, gradient, _ = first_step(model, alignment, examples)
    assert sum(rows for rows, _ in seen[-3:]) == 16
    assert min(tokens for _, tokens in seen[-3:]) < 10
    expected = first_step(model, alignment, examples, replay=False)
    assert_close((logits, gradient), expected[:2], atol=1e-4, rtol=1e-4)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=8))
def test_the_groups_are_the_cheapest(lengths):
    def cost(groups):
        return sum(len(group) * max(group) + 64 for group in groups)

    groups, ordered = by_length(np.array(lengths), 64), np.sort(lengths)
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    cuts = (
        c for n in range(len(lengths)) for c in itertools.combinations(range(1, len(lengths)), n)
    )
    assert cost([np.array(lengths)[g] for g in groups]) == min(
        cost(np.split(ordered, c)) for c in cuts
    )


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize(("where", "trims"), [(site(1), True), (site(2, "mlp_output", 0), False)])
def test_a_classifier_ends_on_its_first_token(family, where, trims):
    model = wrap(family)
    both_paths(model, align(where), text_examples())
    with shapes_at(model.net.base_model.encoder.layer[-1].intermediate) as seen:
        fit = train(model, align(where), text_examples())
    assert ("trim_logits" in fit.plan.shortcuts, seen[-1][1] == 1) == (trims, trims)
    assert not fit.plan.fallbacks
