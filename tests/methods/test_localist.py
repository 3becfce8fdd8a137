"""The window search, the nearest localist alignment, nested subspaces and their plots."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from scipy import linalg
from torch import nn
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo
from tests.support.helpers import align, both_paths, tensor_examples, text_examples, train, wrap

SITE = iv.Site.module("1")


@pytest.mark.parametrize("replay", [True, False])
def test_every_window_against_hand_written_hooks(replay):
    net, examples, starts = zoo.mlp(), tensor_examples(30), [0, 2, 3, 13, 14, 15]
    found = iv.brute_force(
        iv.IntervenableModel(net), align(SITE), examples, starts=starts, replay=replay
    )
    expected = {}
    for x, y in itertools.product(starts, repeat=2):
        windows = {"X": [*range(x, x + 2)], "Y": [*range(y, y + 3)]}
        if x + 2 <= 16 and y + 3 <= 16 and not {*windows["X"]} & {*windows["Y"]}:
            hits = 0
            for e in examples:
                swaps = [(s[None], torch.eye(16)[:, windows[v]]) for v, s in e.sources.items()]
                logits = zoo.swap_by_hand(net, (net[1], "output"), e.base[None], swaps)
                hits += logits.argmax().item() == e.label
            expected[x, y] = hits / 30
    assert {tuple(row["starts"][0].values()): row["iia"] for row in found.rows} == expected
    assert len({*expected.values()}) > 1
    best = tuple(group[0] for group in found.alignment[SITE].indices.values())
    assert best == max(expected, key=expected.get)


def test_a_shared_basis_moves_as_one_and_others_apart():
    sites = [iv.Site("block_output", layer=1, token=token) for token in (0, 1, -1)]
    shared, apart = iv.Rotation(16, {"X": 8}, seed=0), iv.Neurons(16, {"Y": 4})
    shape = iv.Alignment(dict(zip(sites, (shared, shared, apart), strict=True)))
    found = iv.brute_force(wrap("bert"), shape, text_examples(), starts=[0, 8, 12])
    assert len(found.rows) == 2 * 3
    assert found.alignment[sites[0]] is found.alignment[sites[1]]


def test_window_errors():
    model, examples = iv.IntervenableModel(zoo.mlp()), tensor_examples()
    with pytest.raises(iv.InputError, match=r"cannot lie apart .* start at \[0, 1\]"):
        iv.brute_force(model, align(SITE), examples, starts=[0, 1])
    with pytest.raises(iv.InputError, match="starts has 99"):
        iv.brute_force(model, align(SITE), examples, starts=[0, 8, 99])
    with pytest.raises(iv.InputError, match="placements to try. Choose some with starts="):
        iv.brute_force(model, iv.Alignment({SITE: iv.Neurons(4096, {"X": 1, "Y": 1})}), examples)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 999), st.integers(5, 9), st.booleans())
def test_the_localist_matrix_follows_algorithm_1(seed, width, full):
    rotation = iv.Rotation(width, {"X": 2, "Y": 3}, seed=seed, full=full)
    matrix = rotation.matrix.detach()
    left, expected = matrix.abs(), torch.zeros_like(matrix)
    for _ in range(matrix.shape[1]):
        row, column = (left == left.max()).nonzero()[0]
        expected[row, column] = matrix[row, column].sign()
        left[row], left[:, column] = -1, -1
    found = iv.nearest_localist(iv.Alignment({SITE: rotation}))[SITE]
    assert found.sizes == {"X": 2, "Y": 3}
    assert torch.equal(found.matrix, expected)


@pytest.mark.parametrize("kind", ["rotation", "neurons", "nested"])
def test_a_nested_swap_stays_inside_its_parent(kind):
    rotation = iv.Rotation(16, {"other": 3, "P": 7}, seed=0)
    deeper = iv.Nested(rotation, {"P": 7}, seed=1)
    parent, columns = {
        "rotation": (rotation["P"], rotation.matrix[:, 3:]),
        "neurons": (iv.Neurons(16, {"P": slice(9, 16)}), torch.eye(16)[:, 9:]),
        "nested": (deeper["P"], deeper.matrix),
    }[kind]
    model, examples = iv.IntervenableModel(net := zoo.mlp()), tensor_examples()
    start = iv.Nested(parent, {"X": 2, "Y": 3}, seed=0)
    nested = both_paths(model, iv.Alignment({SITE: start}), examples).alignment[SITE]
    assert torch.equal(nested.parent, columns)
    assert not torch.allclose(nested.matrix, start.matrix)
    assert rotation.weight.grad is None

    q, e = columns @ nested.inner.matrix[:, 2:], examples[1]
    expected = zoo.swap_by_hand(net, (net[1], "output"), e.base[None], [(e.sources["Y"][None], q)])
    swap = iv.Swap(SITE, e.sources["Y"][None], subspace=nested["Y"])
    assert_close(model(e.base[None], [swap]).output[0], expected)


@pytest.mark.parametrize(("inside", "low", "high"), [([0, 1, 2], 0.97, 1), ([1, 2, 3], 0.3, 0.65)])
def test_subspace_das_finds_only_what_the_parent_holds(inside, low, high):
    torch.manual_seed(0)
    mix = torch.linalg.qr(torch.randn(6, 6)).Q
    net = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Identity(), nn.Linear(6, 2, bias=False))
    net[0].weight.data, net[2].weight.data = mix, 4 * torch.stack([-mix[:, 0], mix[:, 0]])
    data = [iv.Example(b, {"s": s}, int(s[0] > 0)) for b, s in torch.randn(400, 2, 6)]
    parent = iv.Rotation.from_matrix(mix[:, inside], {"P": 3})
    model, start = iv.IntervenableModel(net), iv.Alignment({SITE: iv.Nested(parent, {"s": 1})})
    fit = train(model, start, data[:200], epochs=10, batch_size=20, lr=0.05)
    assert low <= iv.evaluate(model, fit.alignment, data[200:], progress=False).iia <= high


def test_a_nested_alignment_saves_to_the_bit(tmp_path):
    parent = iv.Rotation(16, {"P": 6}, seed=0)
    model, start = iv.IntervenableModel(zoo.mlp()), iv.Nested(parent, {"X": 2, "Y": 3}, seed=0)
    fit = train(model, iv.Alignment({SITE: start}), tensor_examples())
    fit.alignment.save_pretrained(tmp_path)
    saved, loaded = fit.alignment[SITE], iv.Alignment.from_pretrained(tmp_path)[SITE]
    assert (type(loaded), loaded.sizes) == (iv.Nested, saved.sizes)
    assert torch.equal(loaded.parent, saved.parent)
    assert torch.equal(loaded.matrix, saved.matrix)
    assert [p.shape for p in loaded.parameters()] == [(6, 5)]


def test_a_nested_save_of_format_1_opens():
    """The fixture's files must never be regenerated."""
    ((site, nested),) = iv.Alignment.from_pretrained(
        Path(__file__).parents[1] / "fixtures" / "format-1" / "nested"
    ).items()
    assert site == iv.Site.module("1", across="concat", pad_to=2)
    assert nested.parent.tolist() == [[0, 0], [0, 1], [0, 0], [1, 0]]
    assert_close(nested.matrix, torch.tensor([[0], [0.8], [0], [0.6]]))


def test_nested_errors():
    rotation = iv.Rotation(16, {"P": 3}, seed=0)
    with pytest.raises(iv.InputError, match="add up to 4, more than the parent's 3"):
        iv.Nested(rotation["P"], {"X": 4})
    with pytest.raises(iv.InputError, match="parent must be a basis"):
        iv.Nested(rotation.matrix, {"X": 1})
    with pytest.raises(iv.InputError, match="one subspace is the whole space"):
        train(
            iv.IntervenableModel(zoo.mlp()), iv.Alignment({SITE: iv.Nested(rotation, {"X": 3})}), []
        )


def test_angles_of_known_turns():
    generator = np.zeros((7, 7))
    generator[2, 0], generator[5, 1] = np.radians([25, 70])
    turn = torch.tensor(linalg.expm(generator - generator.T))
    # The first two columns hold both turns, so the nearest completion is the whole matrix.
    for columns in (2, 7):
        found = iv.Rotation.from_matrix(turn[:, :columns], {"X": 2}).angles()
        assert found.tolist() == pytest.approx([0, 0, 0, 25, 25, 70, 70], abs=1e-4)
    assert len(iv.Rotation(100_000, {"X": 8}, seed=0).angles()) == 100_000


def test_plots_show_the_numbers():
    model, examples = iv.IntervenableModel(zoo.mlp()), tensor_examples()
    fit = train(model, align(SITE), examples, validation=tensor_examples(seed=1), epochs=3)
    figure = iv.plot_training({r"_$\nope$": fit, "saved": fit.history[:2]}, column="loss")
    figure.canvas.draw()
    lines = [list(line.get_ydata()) for line in figure.axes[0].lines]
    assert lines[:2] == [[row[name] for row in fit.history] for name in ("loss", "val_loss")]
    assert figure.axes[0].get_legend().get_texts()[0].get_text() == r"_$\nope$"
    assert iv.plot_training(fit).axes[0].get_ylim() == (0, 1.03)

    ours, chance = iv.plot_angles(iv.Rotation.from_matrix(torch.eye(8), {"X": 4})).axes[0].patches
    assert ours.get_data().values.tolist() == [8] + [0] * 11
    assert chance.get_data().values.sum() == pytest.approx(8)
    with pytest.raises(iv.InputError, match="must be an iv.Fit or its history"):
        iv.plot_training({"a": fit.losses})
    with pytest.raises(iv.InputError, match="must be an iv.Rotation"):
        iv.plot_angles(fit.alignment)
