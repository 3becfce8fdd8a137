"""The spans `difference` and `after_difference`."""

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from intervene.data.differences import with_differences
from tests.support.helpers import wrap


@pytest.mark.parametrize(
    ("base", "source", "expected"),
    [
        ([4, 5, 6, 7], [4, 9, 6, 7], [([5], 6), ([9], 6)]),
        ([4, 5, 6, 7], [4, 8, 9, 9, 6, 7], [([5], 6), ([8, 9, 9], 6)]),
        ([4, 5, 6, 7], [8, 5, 9, 7], [([4, 5, 6], 7), ([8, 5, 9], 7)]),
        ([4, 6, 7], [4, 9, 6, 7], [([6], 7), ([9, 6], 7)]),
        ([4, 5], [4, 6], [([5], 5), ([6], 6)]),
        ([4, 5], [4, 5], [([5], 5), ([5], 5)]),
        ([4, 5], [4, 5, 6], [([5], 5), ([5, 6], 6)]),
    ],
)
def test_each_input_gets_its_part_of_the_difference(base, source, expected):
    example = iv.Example(torch.tensor(base), {"X": torch.tensor(source)}, 0)
    (marked,) = with_differences(wrap("gpt2")._network, [example], "train")
    found = [
        (x.inputs[x.spans["difference"]].tolist(), int(x.inputs[x.spans["after_difference"]]))
        for x in (marked.base, marked.sources["X"])
    ]
    assert found == expected


def test_a_users_own_span_stays():
    base = iv.Batch(torch.tensor([4, 5, 6]), spans={"difference": 0})
    example = iv.Example(base, {"X": torch.tensor([4, 9, 6])}, 0)
    (marked,) = with_differences(wrap("gpt2")._network, [example], "train")
    assert marked.base.spans["difference"] == 0


def test_analyses_find_the_span_as_if_it_were_named():
    def examples(is_named):
        made = []
        for index in range(6):
            place, (base, source) = index % 3, torch.arange(4, 9 + index).repeat(2, 1)
            source[place] = 20
            if is_named:
                base, source = (iv.Batch(x, spans={"it": place}) for x in (base, source))
            made.append(iv.Example(base, {"X": source}, 5, base_label=6))
        return made

    model, results = wrap("gpt2"), []
    for token in "difference:last", "it":
        site, some = iv.Site("block_output", layer=0, token=token), examples(token == "it")
        fit = iv.sweep_das(model, some, some, sites=[site], epochs=1, metric="probability").fit()
        grids = [iv.patch(model, some, [site], method=x).scores for x in ("exact", "attribution")]
        results.append((fit.losses, grids, iv.audit(model, fit, some, refit=False).scores))
    assert_close(*results, equal_nan=True)
