"""Paired differences, overlaps, and rotations from given vectors."""

import pytest
import scipy.linalg
import scipy.stats
import torch
from torch.testing import assert_close

import intervene as iv

MODEL, SITE = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity())), iv.Site.module("0")
INPUTS = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))


def result(shift, inputs=INPUTS, metric="probability"):
    examples = [iv.Example(x, label=0) for x in inputs]
    edit = iv.Add(SITE, torch.tensor([shift, 0.0, 0.0]))
    return iv.evaluate(MODEL, edit, examples, metric=metric, progress=False)


def test_minus_is_the_paired_t_interval():
    first, second = result(0.1), result(0.0)
    expected = scipy.stats.ttest_rel(first.scores.double(), second.scores.double())
    assert first.minus(second).interval == pytest.approx(expected.confidence_interval(), abs=1e-6)
    assert first.minus(second).interval[0] > 0
    assert second.minus(first).value == pytest.approx(second.value - first.value, abs=1e-6)


def test_minus_of_two_accuracies_is_a_share_if_no_example_is_lost():
    first, second = (result(shift, metric="accuracy") for shift in (1.0, 0.0))
    wins = scipy.stats.binomtest(int((first.scores - second.scores).sum()), len(INPUTS))
    assert first.minus(second).interval[1] == pytest.approx(
        wins.proportion_ci(method="wilson").high
    )


def test_minus_refuses_what_cannot_be_paired():
    for other in result(0.0, INPUTS.flip(0)), result(0.0, INPUTS[:20]):
        with pytest.raises(iv.InputError, match="same bases in the same order"):
            result(0.1).minus(other)
    with pytest.raises(iv.InputError, match="by probability, and one by accuracy"):
        result(0.1).minus(result(0.1, metric="accuracy"))


@pytest.mark.parametrize("seed", range(3))
def test_overlap_has_the_principal_angles_and_those_of_chance(seed):
    first, second = iv.Rotation(20, {"X": 5}, seed=seed), iv.Rotation(20, {"X": 1, "Y": 3}, seed=9)
    found = iv.overlap(first, second["Y"], seed=seed)
    matrices = first.matrix.detach().double(), second.matrix.detach().double()[:, 1:]
    expected = torch.from_numpy(scipy.linalg.subspace_angles(*matrices)).rad2deg().flip(0)
    assert_close(found.angles, expected, atol=1e-3, rtol=0)
    by_chance = torch.tensor([row["random"] for row in found.rows]).deg2rad().cos().square().mean()
    assert by_chance.item() == pytest.approx(found.chance, abs=0.03)
    assert found.chance == 0.25


def test_overlap_of_neurons():
    found = iv.overlap(iv.Neurons(6, {"X": [0, 4]})["X"], iv.Neurons(6, {"X": [4, 5, 1]})["X"])
    assert found.angles.tolist() == pytest.approx([0, 90])
    assert "50.0% of the smaller" in str(found)
    with pytest.raises(iv.InputError, match="from_vectors"):
        iv.overlap(torch.ones(6), torch.ones(6))


def test_a_rotation_from_vectors_keeps_their_sense_and_order():
    rotation = iv.Rotation.from_vectors({"A": [0.0, -2, 0], "B": torch.tensor([[3.0, 1, 0]])})
    assert_close(rotation.matrix.detach(), torch.tensor([[0.0, 1], [-1, 0], [0, 0]]))
    for bad in [0.0, 0, 0], [0.0, 4, 0], [float("nan"), 1, 0]:
        with pytest.raises(iv.InputError, match="zero, not finite, or in the span"):
            iv.Rotation.from_vectors({"A": [0.0, -2, 0], "B": bad})
