"""Causal models: running them, intervening on them and drawing them."""

import operator
import random

import pytest
import torch
from hypothesis import given, settings, strategies as st
from matplotlib.text import Annotation

import intervene as iv

MECHANISMS = {"out": lambda s, c: s * c, "s": lambda a, b: a + b}
MODEL = iv.CausalModel(["a", "b", "c"], MECHANISMS)
BASE, ONE, TWO = ({"a": n, "b": 2 * n, "c": 3 * n} for n in (1, 10, 100))


def test_run_and_hard_interventions():
    assert MODEL.run(BASE | {"note": "ignored"}) == {"a": 1, "b": 2, "c": 3, "s": 3, "out": 9}
    assert (MODEL.output, MODEL.parents["out"], MODEL.variables[-1]) == ("out", ("s", "c"), "out")
    assert MODEL.run(BASE, {"s": 0, "a": 7}) == {"a": 7, "b": 2, "c": 3, "s": 0, "out": 0}
    assert MODEL.run(BASE, {"a": 7})["out"] == 27


def test_interchange_with_several_sources():
    assert MODEL.interchange(BASE, {"s": ONE, "c": TWO})["out"] == 30 * 300
    assert MODEL.interchange(BASE, {("a", "c"): ONE})["out"] == 12 * 30
    assert MODEL.interchange(BASE, {"a": ONE}, interventions={"c": -1})["out"] == -12
    # A source runs unedited, and a swapped variable ignores its swapped parent.
    assert MODEL.interchange(BASE, {"a": TWO, "s": ONE})["out"] == 90


def test_a_batched_model_gives_each_row_what_it_gives_alone():
    batched = iv.CausalModel(["a", "b", "c"], MECHANISMS, batched=True)
    rows = [BASE, ONE, TWO]
    base, source = ({k: [r[k] for r in order] for k in BASE} for order in (rows, rows[::-1]))
    found = batched.interchange(base, {"s": source}, interventions={"c": 2})["out"]
    assert found.tolist() == [600, 60, 6]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.booleans())
def test_labels_match_a_recursive_definition(seed, batched):
    rng = random.Random(seed)
    names, rules = ["v0", "v1"], {}
    for index in range(2, 7):
        rules[f"v{index}"] = (*rng.sample(names, 2), rng.randint(2, 9))
        names.append(f"v{index}")
    mechanisms = {
        name: eval(f"lambda {p}, {q}: ({k} * {p} + {q}) % 101")
        for name, (p, q, k) in rng.sample(list(rules.items()), len(rules))
    }
    model = iv.CausalModel(names[:2], mechanisms, output="v6", batched=batched)
    pool = [{"v0": rng.randrange(101), "v1": rng.randrange(101)} for _ in range(5)]
    bases = [rng.randrange(5) for _ in range(12)]
    sources = {name: [rng.randrange(-2, 5) % 6 - 1 for _ in bases] for name in rng.sample(names, 3)}

    def value(name, row, swaps):
        if swaps.get(name, -1) >= 0:
            return value(name, swaps[name], {})
        if name not in rules:
            return pool[row][name]
        p, q, k = rules[name]
        return (k * value(p, row, swaps) + value(q, row, swaps)) % 101

    data = iv.Counterfactuals(model, pool, bases, sources, to_input=lambda v0, v1: (v0, v1))
    swaps = [{name: rows[i] for name, rows in sources.items()} for i in range(12)]
    assert data.labels.tolist() == [value("v6", *pair) for pair in zip(bases, swaps, strict=True)]
    assert data.base_labels.tolist() == [value("v6", row, {}) for row in bases]
    if not batched:
        for base, source_rows, label in zip(bases, swaps, data.labels, strict=True):
            given_sources = {name: pool[row] for name, row in source_rows.items() if row >= 0}
            assert model.interchange(pool[base], given_sources)["v6"] == label


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (
            lambda: iv.CausalModel(["a"], {"p": lambda q: q, "q": lambda p, a: p}),
            "cycle: . -> . ->",
        ),
        (lambda: iv.CausalModel(["a"], {"p": lambda p: p}), "cycle: p -> p"),
        (lambda: iv.CausalModel(["size"], {"p": lambda sise: 0}), "'p' takes 'sise'.*'size'"),
        (lambda: iv.CausalModel(["a"], {"a": lambda: 0}), "'a' is defined twice"),
        (lambda: iv.CausalModel(["a", "b"], {"p": operator.eq}), "must name each value"),
        (lambda: iv.CausalModel(["a"], {"p": 3}), "must be a Python function"),
        (lambda: iv.CausalModel("ab", MECHANISMS), "list of names"),
        (lambda: iv.CausalModel(["a"], {"p": lambda a: a, "q": lambda a: a}), "output="),
        (lambda: iv.CausalModel(["a"], {"p": lambda a: a}, output="r"), "no variable 'r'"),
        (lambda: MODEL.run({"a": 1, "b": 2}), "no value for the input 'c'"),
        (lambda: MODEL.run(BASE | {"s": 0}), "'s', which a mechanism computes"),
        (lambda: MODEL.run(BASE, {"outt": 0}), "no variable 'outt'.*'out'"),
        (lambda: MODEL.interchange(BASE, {"s": ONE, ("s", "c"): TWO}), "overlap: 's'"),
        (lambda: MODEL.interchange(BASE, {"s": ONE}, interventions={"s": 0}), "overlap: 's'"),
        (lambda: MODEL.interchange(BASE, {"s": 3}), r"sources\['s'\] must be a mapping"),
        (
            lambda: iv.CausalModel(["a"], {"p": lambda a: a.sum()}, batched=True).run(
                {"a": [1, 2]}
            ),
            r"'p' has shape \[\].*each of the 2 inputs",
        ),
    ],
)
def test_errors(make, message):
    with pytest.raises(iv.InputError, match=message):
        make()


def test_an_error_in_a_mechanism_keeps_its_type_and_names_its_inputs():
    with pytest.raises(ZeroDivisionError) as caught:
        iv.CausalModel(["a"], {"p": lambda a, top=1: top / a}).run({"a": 0})
    assert caught.value.__notes__ == ["The mechanism of 'p' raised this on a=0"]


def test_the_picture_has_every_edge_and_keeps_text_as_text():
    figure = MODEL.plot({"a": r"$\nope$", "s": torch.tensor(3)})
    figure.canvas.draw()
    (ax,) = figure.axes
    nodes = {t.get_position(): t.get_text() for t in ax.texts if not isinstance(t, Annotation)}
    edges = {(nodes[t.xyann][0], nodes[t.xy][0]) for t in ax.texts if isinstance(t, Annotation)}
    assert edges == {("a", "s"), ("b", "s"), ("s", "o"), ("c", "o")}
    assert {"a\n$\\nope$", "s\n3"} <= {*nodes.values()}
