"""Drawing counterfactual examples, and training on them."""

import collections
import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import intervene as iv
from tests.support import zoo
from tests.support.helpers import align, train, wrap

MECHANISMS = {"X": lambda a: a % 3, "Y": lambda b: b % 3, "out": lambda X, Y: (X + Y) % 3}
MODEL = iv.CausalModel(["a", "b"], MECHANISMS)
BATCHED = iv.CausalModel(["a", "b"], MECHANISMS, batched=True)
POOL = [{"a": a, "b": b, "tens": a // 10} for a, b in itertools.product(range(40), range(12))]
MIX = ["X", "Y", ("X", "Y")]


def pair(a, b):
    return torch.stack([torch.as_tensor(a), torch.as_tensor(b)], -1)


def features(a, b):
    return pair(a, b).repeat_interleave(3, -1).float().sin()


def draw(model=MODEL, pool=POOL, variables=MIX, sizes=(120, 60), to_input=pair, **options):
    return iv.counterfactuals(model, pool, variables, sizes=sizes, to_input=to_input, **options)


def inputs_of(data):
    return {tuple(x.tolist()) for e in data for x in (e.base, *e.sources.values())}


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.sampled_from([MODEL, BATCHED]), st.sampled_from([0.25, 0.5]))
def test_examples_are_right_balanced_and_apart(seed, model, changed):
    sets = draw(model, POOL * 2, {"X": 2, ("X", "Y"): 1}, changed=changed, seed=seed)
    assert not inputs_of(sets[0]) & inputs_of(sets[1])
    for data, size in zip(sets, (120, 60), strict=True):
        for e in data:
            assert e.label == (e.sources["X"][0] + e.sources.get("Y", e.base)[1]) % 3
            assert e.base_label == e.base.sum() % 3
            assert not any(torch.equal(source, e.base) for source in e.sources.values())
        assert collections.Counter(e.label for e in data) == dict.fromkeys(range(3), size // 3)
        kinds = collections.Counter((len(e.sources), e.label != e.base_label) for e in data)
        assert (kinds[1, True], kinds[2, True]) == (size * 2 / 3 * changed, size / 3 * changed)
        assert kinds[2, True] + kinds[2, False] == size / 3


def test_a_seed_fixes_the_draw_and_reaches_the_sampler():
    calls = []

    def sampler(count, seed):
        calls.append((count, seed))
        a, b = np.random.default_rng(seed).integers(10**6, size=(2, count))
        return {"a": a, "b": b}

    first, again, other = (draw(BATCHED, sampler, sizes=[2000], seed=s)[0] for s in (1, 1, 2))
    assert calls == [(2000, 1), (2000, 1), (2000, 2)]
    assert np.array_equal(first.bases, again.bases)
    assert not np.array_equal(first.bases, other.bases)
    assert "2000 examples (2000 distinct)" in repr(first)


@pytest.mark.parametrize("model", [MODEL, BATCHED])
def test_match_and_group(model):
    sets = draw(model, sizes=(60, 60), match=lambda b: b % 2, group=lambda tens: tens)
    tens = [{a // 10 for a, _ in inputs_of(data)} for data in sets]
    assert (len(tens[0]), tens[0] | tens[1]) == (2, {0, 1, 2, 3})
    assert not tens[0] & tens[1]
    assert all(s[1] % 2 == e.base[1] % 2 for e in sets[0] for s in e.sources.values())


def test_inputs_that_the_network_cannot_tell_apart_stay_in_one_set():
    sets = draw(sizes=(30, 30), to_input=lambda a, Y, b: iv.Batch(f"{a} {Y}", spans={"n": b}))
    texts = [{x.inputs for e in data for x in (e.base, *e.sources.values())} for data in sets]
    assert not texts[0] & texts[1]


def test_swaps_with_no_output_are_never_drawn():
    partial = iv.CausalModel(["a", "b"], {"out": lambda a, b: a > b if abs(a - b) < 4 else None})
    pool = [{"a": a, "b": a + d} for a in range(30) for d in (-2, -1, 1, 2)]
    (data,) = draw(partial, pool, ["a"], [80], changed=0.5)
    assert all(abs(e.sources["a"][0] - e.base[1]) < 4 for e in data)
    with pytest.raises(iv.InputError, match="None after example 1's swaps"):
        iv.Counterfactuals(partial, pool, [0, 0], {"a": [1, 100]}, to_input=pair)


def test_indexing():
    (data,) = draw(sizes=[30])
    mask = data.labels == 1
    assert [e.label for e in data[mask]] == [1] * 10
    assert len(data[5:]) == 25
    assert torch.equal(data[[3, -1]][1].base, data[np.int64(29)].base)
    assert torch.equal(data[torch.tensor([3])][0].base, data[3].base)
    assert "no examples" in repr(data[:0])


def test_masks_from_a_batched_set():
    (data,) = draw(BATCHED, sizes=[90])
    mask = (data.labels != data.base_labels) & (data.sources["Y"] < 0)
    kept = [e for e in data if e.label != e.base_label and "Y" not in e.sources]
    assert [e.base.tolist() for e in data[mask]] == [e.base.tolist() for e in kept]
    assert len(kept + data[:2] + data[:3]) == len(kept) + 5
    with pytest.raises(iv.InputError, match="could be a mask or rows"):
        data[torch.from_numpy(mask).byte()]
    with pytest.raises(ValueError, match="read-only"):
        data.sources["X"][0] = 1


def test_tensor_scalars_group_as_numbers_do():
    a, b = torch.cartesian_prod(torch.arange(12), torch.arange(12)).T
    sets = draw(pool={"a": a, "b": b}, sizes=(60, 60), group=lambda a, b: {a, b})
    assert not inputs_of(sets[0]) & {pair[::-1] for pair in inputs_of(sets[1])}


@pytest.mark.parametrize("batched", [False, True])
def test_work_in_place_changes_no_example(batched):
    x = torch.tensor([[-3.0], [2.0]])
    rules = {"P": lambda x: x.relu_()[..., 0], "y": lambda P, x: P + x[..., 0]}
    model = iv.CausalModel(["x"], rules, batched=batched)
    data = iv.Counterfactuals(model, {"x": x}, [0], {"P": [1]})
    assert x.tolist() == [[-3], [2]]
    x.zero_()
    assert (data[0].base.tolist(), data[0].label, data[0].base_label) == ([-3], -1, -3)


def test_comparing_hypotheses():
    (data,) = draw(variables=["X"], sizes=[300])
    same = [(e.base[0] + e.sources["X"][1]) % 3 == e.label for e in data]
    found = data.compare({"X": "Y"})
    assert found.agreement == pytest.approx(sum(same) / 300)
    assert len(found.differing) == 300 - sum(same)
    assert found.differing.compare({"X": "Y"}).agreement == 0
    twin = iv.CausalModel(["a", "b"], {"P": lambda a: a, "y": lambda P, b: (P + b) % 3})
    with pytest.warns(UserWarning, match="cannot tell them apart"):
        assert data.compare({"X": "P"}, model=twin).agreement == 1
    with pytest.raises(iv.InputError, match="share no label"):
        data.compare(model=iv.CausalModel(["a"], {"X": lambda a: str(a % 3)}))
    with pytest.raises(iv.InputError, match="model=other"):
        data.compare(twin)


def test_a_rival_with_the_same_labels_is_reported_unasked():
    with pytest.warns(UserWarning, match="'X' gives the same labels as swapping 'out'"):
        draw(variables=["X"], sizes=[60], match=lambda Y: Y)
    with warnings.catch_warnings(action="error"):
        draw(variables=["X"], sizes=[60])


def test_repeats_are_reported():
    with pytest.warns(UserWarning, match=r"Only \d+ of the 500 examples of set 0 are distinct"):
        draw(pool=POOL[::53], variables=["X"], sizes=[500])


def mixes_rows():
    return iv.CausalModel(["a", "b"], {"X": lambda a: a > a.median()}, batched=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": 10}, "sizes must be a list"),
        ({"variables": "X"}, "variables must be a list"),
        ({"variables": ["Z"]}, "no variable 'Z'"),
        ({"variables": [("X", "X")]}, "each once"),
        ({"variables": {"X": 0}}, "must be positive"),
        ({"changed": 50}, "share from 0 to 1"),
        ({"pool": []}, "non-empty list"),
        ({"pool": ["text"]}, r"inputs\[0\] must map"),
        ({"pool": [*POOL, {"a": 1, "b": 1}]}, r"inputs\[480\] has 'tens'"),
        ({"pool": {"a": [1, 2], "b": [1]}}, "different lengths"),
        ({"pool": POOL[:3]}, "3 distinct inputs are too few"),
        ({"to_input": None}, "to_input=lambda a, b"),
        ({"to_input": lambda a: a}, r"inputs\[0\] and inputs\[1\] are one input to the network"),
        ({"group": lambda a: object()}, "cannot be compared by its value"),
        ({"model": iv.CausalModel(["a"], {"X": lambda a: a % 2 or "no"})}, "sometimes text"),
        ({"model": iv.CausalModel(["a"], {"X": lambda a: random.random()})}, "deterministic"),
        ({"to_input": lambda c: c}, "to_input takes 'c'"),
        ({"model": BATCHED, "to_input": lambda a: 1 / a}, r"inputs\[0\] holds NaN or infinite"),
        ({"model": mixes_rows(), "variables": ["X"]}, "must not mix rows"),
        ({"model": iv.CausalModel(["a"], {"X": lambda a: None})}, r"None for inputs\[0\]"),
        ({"model": iv.CausalModel(["a"], {"X": lambda a: a / 7}), "variables": ["a"]}, "balance="),
        (
            {"model": BATCHED, "variables": ["X"], "match": lambda X: X, "changed": 0.5},
            "swaps of 'X' gives the label . by changing",
        ),
    ],
)
def test_errors(options, message):
    with pytest.raises(iv.InputError, match=message):
        draw(**options)


@pytest.mark.parametrize(
    ("bases", "rows", "message"),
    [
        ([0, 1], [1], "has 1 rows, and bases has 2"),
        ([-1], [1], r"bases\[0\] is -1"),
        ([0], [480], "there are 480 inputs"),
        ([0.0], [1], "row numbers"),
    ],
)
def test_errors_in_chosen_pairs(bases, rows, message):
    with pytest.raises(iv.InputError, match=message):
        iv.Counterfactuals(MODEL, POOL, bases, {"X": rows}, to_input=pair)


@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x,), lambda x: {"input": x}])
def test_tensors_train_with_no_object_for_each_example(form, monkeypatch):
    model, start = iv.IntervenableModel(zoo.mlp()), align(iv.Site.module("1"))
    sets = draw(BATCHED, to_input=lambda a, b: form(features(a, b)))
    listed = [list(data) for data in sets]
    expected = train(model, start, listed[0], validation=listed[1], batch_size=16)
    scored = iv.evaluate(model, expected.alignment, listed[1], progress=False)

    monkeypatch.delattr(iv.Example, "__init__")
    fit = train(model, start, sets[0], validation=sets[1], batch_size=16)
    found = iv.evaluate(model, fit.alignment, sets[1], progress=False)
    torch.testing.assert_close(fit.history, expected.history, atol=1e-5, rtol=1e-5)
    assert (str(found), fit.plan.inputs) == (str(scored), expected.plan.inputs)
    with pytest.raises(iv.InputError, match="test swaps 'Y', which is not a variable"):
        iv.evaluate(model, iv.Alignment({start.sites[0]: iv.Neurons(16, {"X": 2})}), sets[1])


def test_batched_token_ids_take_the_path_of_text():
    model, site = wrap("gpt2"), iv.Site("block_output", layer=1, token=-1)
    (data,) = draw(BATCHED, sizes=[12], to_input=lambda a, b: pair(a % 21, b) + 4)
    fit, expected = (train(model, align(site), examples) for examples in (data, list(data)))
    assert "reuse_prefix" in fit.plan.shortcuts
    assert fit.losses == expected.losses
