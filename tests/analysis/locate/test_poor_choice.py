"""A site that wins on the validation examples, and fails on the test's."""

import pytest
import torch

import intervene as iv


@pytest.mark.parametrize("holds", [True, False])
def test_a_choice_that_the_test_does_not_bear_out_is_flagged(holds):
    net = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(4, 2, bias=False))
    net[1].weight.data = torch.tensor([[-3.0, 0, 0, 0], [3, 0, 0, 0]])
    pairs = torch.randn(400, 2, 4, generator=torch.Generator().manual_seed(0))
    train = [iv.Example(b, {"X": s}, int(s[0] > 0)) for b, s in pairs[:200]]
    test = [iv.Example(b, {"X": s}, int(s[0 if holds else 1] > 0)) for b, s in pairs[200:]]
    found = iv.locate(iv.IntervenableModel(net), train, test, ranks=1, progress=False)
    assert ("poor_choice" in found.flags) != holds
