"""The mathematical guarantees of the bases."""

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import intervene as iv
from tests.support import zoo
from tests.support.helpers import align, text_examples, train, wrap


@given(st.integers(1, 4), st.integers(1, 4), st.integers(0, 5), st.integers(0, 99), st.booleans())
@settings(max_examples=60, derandomize=True, deadline=None)
def test_update_sets_its_features_and_keeps_the_rest(x_size, y_size, spare, seed, full):
    width = x_size + y_size + spare
    rotation = iv.Rotation(width, {"X": x_size, "Y": y_size}, seed=seed, full=full)
    q = rotation.matrix
    assert q.shape == (width, width if full else x_size + y_size)
    assert_close(q.T @ q, torch.eye(q.shape[1]))
    if full:
        assert torch.det(q) > 0
    torch.manual_seed(seed)
    x, features = torch.randn(3, width), torch.randn(3, x_size)
    new = rotation["X"].update(x, features)
    assert_close(rotation.encode(new), torch.cat([features, rotation["Y"].encode(x)], dim=1))
    rest = torch.eye(width) - q[:, :x_size] @ q[:, :x_size].T
    assert_close(new @ rest, x @ rest)


def test_the_low_rank_swap_equals_rotate_swap_rotate_back():
    square = torch.linalg.qr(torch.randn(7, 7, generator=torch.Generator().manual_seed(0))).Q
    base, source = torch.randn(2, 3, 7)
    rotated = base @ square
    rotated[:, 2:5] = (source @ square)[:, 2:5]
    for matrix in (square, square[:, :5]):
        rotation = iv.Rotation.from_matrix(matrix, {"X": 2, "Y": 3})
        assert_close(rotation.matrix, matrix)
        assert_close(rotation["Y"].update(base, rotation["Y"].encode(source)), rotated @ square.T)


def test_low_rank_and_full_rotations_train_alike():
    model, site = wrap("gpt2"), iv.Site("block_output", layer=1, token=-1)
    low, full = (train(model, align(site, full=full), text_examples()) for full in (False, True))
    assert_close(low.losses, full.losses, atol=1e-5, rtol=0)
    square = full.alignment[site].matrix
    assert_close(square[:, :5], low.alignment[site].matrix)
    assert_close(square @ square.T, torch.eye(zoo.WIDTH))


@pytest.mark.parametrize(("rank", "full"), [(1, False), (4, False), (4, True)])
def test_adamw_keeps_a_rotation_orthonormal(rank, full):
    rotation = iv.Rotation(32, {"X": rank}, seed=0, full=full)
    start, target = rotation.matrix.detach(), torch.eye(32)[:, :rank]
    optimizer = torch.optim.AdamW(rotation.parameters(), lr=0.05)
    for _ in range(200):
        optimizer.zero_grad()
        (rotation.matrix[:, :rank] - target).square().sum().backward()
        optimizer.step()
    q = rotation.matrix
    assert_close(q.T @ q, torch.eye(q.shape[1]))
    assert (q[:, :rank] - target).abs().max() < 0.02 < (start[:, :rank] - target).abs().max()


def test_a_low_rank_rotation_never_makes_a_square_matrix(tmp_path):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.extend(x.numel() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
            return result

    with Watch():
        rotation = iv.Rotation(4096, {"X": 4, "Y": 4}, seed=0)
        rotation["X"].update(torch.randn(2, 4096), torch.ones(2, 4)).sum().backward()
        iv.Alignment({iv.Site.module("h"): rotation}).save_pretrained(tmp_path)
        iv.Alignment.from_pretrained(tmp_path)
    assert max(sizes) <= 4096 * 8 * 4  # the last factor is for the matrix seen as bytes


def test_autocast_does_not_reach_a_rotation():
    rotation, x = iv.Rotation(64, {"X": 4}, seed=0), torch.randn(3, 64)
    expected = rotation.update(x, 2 * rotation.encode(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(rotation.update(x, 2 * rotation.encode(x)), expected)


def test_seeds():
    state = torch.get_rng_state()
    first, again, other = (iv.Rotation(8, {"X": 2}, seed=seed).matrix for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_neurons():
    neurons, x = iv.Neurons(5, {"X": [4, 0], "Y": slice(1, 3)}), torch.arange(5.0)
    assert neurons.encode(x).tolist() == [4, 0, 1, 2]
    assert neurons["X"].update(x, torch.tensor([7.0, 8.0])).tolist() == [8, 1, 2, 3, 7]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: iv.Rotation(4, {"X": 3, "Y": 2}), "add up to 5"),
        (lambda: iv.Rotation(4, {"X": 0}), "at least 1"),
        (lambda: iv.Rotation(4, 2), "map names to sizes"),
        (lambda: iv.Rotation(4, {"slot": 1})["slots"], "Did you mean 'slot'"),
        (lambda: iv.Rotation.from_matrix(torch.ones(4, 2), {"X": 2}), "not orthonormal"),
        (lambda: iv.Rotation.from_matrix(torch.full((4, 1), torch.nan), {"X": 1}), "orthonormal"),
        (lambda: iv.Rotation.from_matrix(torch.eye(4)[:, :3], {"X": 2}), "3 columns"),
        (lambda: iv.Neurons(4, {"X": [0, 1], "Y": [1]}), "overlap at neuron 1"),
        (lambda: iv.Neurons(4, {"X": [4]}), "out of range"),
        (lambda: iv.Neurons(4, {"X": 1, "Y": [1]}), "a size for every subspace"),
    ],
)
def test_bad_bases(make, message):
    with pytest.raises(iv.InputError, match=message):
        make()


@pytest.mark.parametrize("rank", [3, 130])
def test_a_rotation_is_the_gram_schmidt_of_its_weight_at_any_rank(rank):
    random = torch.Generator().manual_seed(0)
    rotation = iv.Rotation(200, {"X": rank}, seed=0)
    rotation.weight.data, towards = torch.randn(2, 200, rank, generator=random)
    weight, columns = rotation.weight.detach().double().requires_grad_(), []
    for column in weight.T:
        if columns:
            earlier = torch.stack(columns)
            column = column - earlier.T @ (earlier @ column)
        columns.append(column / column.norm())
    expected = torch.stack(columns, dim=1)
    expected.backward(towards.double())
    rotation.matrix.backward(towards)
    torch.testing.assert_close(rotation.matrix, expected.float(), atol=1e-5, rtol=0)
    torch.testing.assert_close(rotation.weight.grad, weight.grad.float(), atol=1e-4, rtol=0)
