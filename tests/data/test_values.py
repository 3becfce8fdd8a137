"""Values are told apart by equality, and drawn examples carry theirs."""

import dataclasses
import math
import pickle
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import intervene as iv
from intervene.data.values import numbered, read_values


@dataclasses.dataclass(frozen=True)
class Frozen:
    content: object


@dataclasses.dataclass
class Mutable:
    content: object


def one_hot(at):
    return torch.zeros(2000).index_fill(0, torch.tensor(at), 1)


EQUAL = [
    [1, 1.0, True, np.float32(1), torch.tensor(1), np.array(1.0)],
    ["1", np.str_("1")],
    [0.0, -0.0],
    [float("nan"), float("nan"), np.float32("nan"), torch.tensor(math.nan)],
    [(1, float("nan")), [1.0, float("nan")], torch.tensor([1, math.nan])],
    [one_hot(500), one_hot(500).numpy(), one_hot(500).long()],
    [one_hot(501)],
    [{"a": 1, "b": [2]}, {"b": (2.0,), "a": 1}],
    [Frozen(torch.ones(2)), Frozen([1, 1])],
    [Mutable(torch.ones(2)), Mutable([1, 1])],
    [SimpleNamespace(a=1), SimpleNamespace(a=1.0)],
    [SimpleNamespace(a=2)],
    [object()] * 2,
    [object()],
    [None],
]


def test_equal_values_and_only_those_share_a_number():
    expected = [at for at, group in enumerate(EQUAL) for _ in group]
    assert numbered(value for group in EQUAL for value in group)[1].tolist() == expected


def test_objects_with_no_equality_are_refused_if_each_is_made_afresh():
    first, second = object(), object()
    shared = [iv.Example(0, {"X": 0}, 0, info={"X": first, "source_X": second})] * 2
    assert read_values(shared, "X").classes.tolist() == [[0, 0], [1, 1]]
    with pytest.raises(iv.InputError, match="cannot be compared by its value"):
        read_values(shared[:1], "X")


def scored(values):
    inputs = torch.randn(len(values), 2, generator=torch.Generator().manual_seed(0))
    examples = [iv.Example(x, {}, 0, info={"k": v}) for x, v in zip(inputs, values, strict=True)]
    model = iv.IntervenableModel(nn.Identity())
    return iv.evaluate(model, None, examples, batch_size=4096, progress=False)


def test_by_groups_equal_values():
    groups = scored([value for group in EQUAL for value in group]).by("k")
    assert [score.count for score in groups.values()] == [len(group) for group in EQUAL]
    assert groups[Frozen((1, 1))].count == 2


def test_by_keeps_no_mask_for_each_group():
    result = scored(range(1500))
    scored([0, 0, 1, 1]).by("k")  # so that imports are not measured
    tracemalloc.start()
    groups = result.by("k")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [score.value for score in groups.values()] == result.scores.tolist()
    assert peak < 1500**2 / 2


@pytest.mark.parametrize("batched", [True, False])
def test_drawn_examples_have_the_values_that_the_mechanisms_give(batched):
    mechanisms = {"p": lambda x: x[..., 0] > 0, "q": lambda x: x[..., 1] > 0}
    causal = iv.CausalModel(["x"], mechanisms | {"odd": lambda p, q: p != q}, batched=batched)
    inputs = {"x": torch.randn(40, 2, generator=torch.Generator().manual_seed(0))}
    (drawn,) = iv.counterfactuals(causal, inputs, ["p", "q"], sizes=[30])
    for example in pickle.loads(pickle.dumps(list(drawn))):
        assert [example.info["p"], example.info["q"]] == (example.base > 0).tolist()
        for at, name in enumerate("pq"):
            source = example.sources.get(name)
            assert example.info.get(f"source_{name}") == (
                None if source is None else source[at] > 0
            )


def test_match_takes_both_zeros_for_one_value():
    causal = iv.CausalModel(["x"], {"y": lambda x: x > 0}, batched=True)
    inputs = {"x": torch.linspace(-0.4, 0.4, 40)}
    (drawn,) = iv.counterfactuals(
        causal, inputs, ["y"], sizes=[20], changed=1, match=lambda x: x.round()
    )
    assert (drawn.labels != drawn.base_labels).all()
