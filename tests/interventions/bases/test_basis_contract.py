"""What every registered basis must do.

A basis is built from the names of its constructor's parameters. If one has a required parameter
with a new name, add that name to `arguments`.
"""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import intervene as iv
from intervene.interventions.bases.records import BASES
from tests.support.planted import MIX, SITE, WIDTH, examples, network, reading


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.W_enc, self.W_dec = nn.Parameter(MIX.clone()), nn.Parameter(MIX.T.clone())

    def encode(self, x):
        return (x @ self.W_enc).relu()

    def decode(self, features):
        return features @ self.W_dec


def arguments():
    return {
        "width": WIDTH,
        "subspaces": {"Y": 3, "X": 2},  # not in alphabetical order, which a save must not impose
        "variables": ["Y", "X"],
        "parent": iv.Rotation(WIDTH, {"other": 2, "parent": 10}, seed=1)["parent"],
        "sae": Autoencoder(),
        "seed": 0,
    }


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def build(cls):
    """An instance whose parameters have moved from their start, as after training."""
    parameters = inspect.signature(cls).parameters
    basis = cls(**{name: value for name, value in arguments().items() if name in parameters})
    for parameter in trainable(basis):
        parameter.data += 0.3 * draw(*parameter.shape)
    assert all(basis.sizes.values()), "An empty subspace would pass every test."
    return basis


def trainable(basis):
    return [parameter for parameter in basis.parameters() if parameter.requires_grad]


def parts(basis):
    """The whole basis and each subspace, with their sizes."""
    return [(basis, sum(basis.sizes.values())), *((basis[n], basis.sizes[n]) for n in basis)]


def assert_same(first, second):
    assert type(first) is type(second)
    assert list(first.sizes.items()) == list(second.sizes.items())
    for (one, size), (other, _) in zip(parts(first), parts(second), strict=True):
        assert torch.equal(one.encode(X), other.encode(X))
        assert torch.equal(one.update(X, draw(4, 5, size)), other.update(X, draw(4, 5, size)))


X = draw(4, 5, WIDTH, seed=1)


@pytest.fixture(params=BASES)
def basis(request):
    return build(BASES[request.param])


def test_every_public_basis_is_registered_under_its_own_name():
    public = [getattr(iv, name) for name in iv.__all__]
    classes = {cls for cls in public if inspect.isclass(cls) and issubclass(cls, iv.Basis)}
    assert classes - {iv.Basis} <= set(BASES.values())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("batch", [(), (4,), (4, 5)], ids=str)
def test_shapes_and_dtypes(basis, batch, dtype):
    x = draw(*batch, WIDTH).to(dtype)
    before = x.clone()
    for part, size in parts(basis):
        assert part.encode(x).shape == (*batch, size)
        updated = part.update(x, draw(*batch, size))
        assert (updated.shape, updated.dtype) == (x.shape, dtype)
    assert torch.equal(x, before)


def test_another_width_is_refused(basis):
    x = draw(4, WIDTH + 1)
    for part, size in parts(basis):
        with pytest.raises(iv.SiteError, match="width"):
            part.encode(x)
        with pytest.raises(iv.SiteError, match="width"):
            part.update(x, draw(4, size))


def test_the_whole_basis_is_its_subspaces_in_order(basis):
    assert_close(basis.encode(X), torch.cat([basis[name].encode(X) for name in basis], -1))


def test_writing_back_the_same_features_changes_nothing(basis):
    for part, _ in parts(basis):
        assert torch.equal(part.update(X, part.encode(X)), X)


def test_an_update_writes_its_subspace_and_nothing_else(basis):
    for name, size in basis.sizes.items():
        features, columns = draw(4, 5, size), basis._columns(name)
        updated = basis[name].update(X, features)
        assert not torch.equal(updated, X)
        assert (columns is None) == basis._is_nonlinear
        if columns is None:
            continue
        assert_close(columns.T @ columns, torch.eye(size))
        assert_close(basis[name].encode(updated), features)
        for other in () if basis._overlaps else set(basis) - {name}:
            assert_close(basis[other].encode(updated), basis[other].encode(X))
        complement = torch.eye(WIDTH) - columns @ columns.T
        assert_close(updated @ complement, X @ complement)


def test_saving_and_loading(basis, tmp_path):
    iv.Alignment({SITE: basis}).save_pretrained(tmp_path / "first")
    loaded = iv.Alignment.from_pretrained(tmp_path / "first")
    assert_same(loaded[SITE], basis)
    assert len(trainable(loaded)) == len(trainable(basis))
    loaded.save_pretrained(tmp_path / "second")
    first, second = (tmp_path / name / "intervene.json" for name in ("first", "second"))
    assert first.read_bytes() == second.read_bytes()
    iv.Zero(SITE, subspace=basis["X"]).save_pretrained(tmp_path / "edit")
    assert_same(iv.Edit.from_pretrained(tmp_path / "edit").subspace.basis, basis)


def test_a_subclass_cannot_be_saved(basis, tmp_path):
    custom = build(type("Custom", (type(basis),), {}))
    with pytest.raises(iv.StorageError, match="A Custom cannot be saved"):
        iv.Alignment({SITE: custom}).save_pretrained(tmp_path)


def test_a_deep_copy_is_equal_and_independent(basis):
    features, copied = basis.encode(X), copy.deepcopy(basis)
    assert_same(copied, basis)
    for tensor in copied.state_dict().values():
        tensor.zero_()
    assert torch.equal(basis.encode(X), features)


def test_restarting_forgets_the_training(basis):
    restarted, features = basis._reinitialised(3), basis.encode(X)
    assert (type(restarted), restarted.width) == (type(basis), WIDTH)
    assert list(restarted) == list(basis)
    for parameter in trainable(basis):
        parameter.data += 1
    for new, again in zip(trainable(restarted), trainable(basis._reinitialised(3)), strict=True):
        assert torch.equal(new, again)
    assert trainable(basis) or torch.equal(restarted.encode(X), features)


def test_a_random_control_has_the_same_sizes(basis):
    features, control = basis.encode(X), basis._random_control(3)
    assert torch.equal(basis.encode(X), features)
    if control is not None:  # `None` asks for a random rotation
        assert (control.width, control.sizes) == (WIDTH, basis.sizes)
        assert basis._overlaps or not torch.equal(control.encode(X), features)
        assert_same(control, basis._random_control(3))


def test_the_soft_form_trains_and_then_gives_way_to_the_hard_one(basis):
    basis._anneal(None)
    hard = copy.deepcopy(basis)
    basis._anneal(0.5)
    if trainable(basis):
        basis["X"].update(X, basis["X"].encode(X.flip(0))).square().sum().backward()
        basis._add_penalty_gradient()
        assert all(parameter.grad.any() for parameter in trainable(basis))
    basis._anneal(None)
    assert_same(basis, hard)


def test_evaluate_agrees_with_a_swap_by_hand(basis):
    readout, data = reading(1.0), examples(40, 0)
    model = network(lambda x: x, readout)
    base = torch.stack([example.base for example in data]) @ MIX.T
    source = torch.stack([example.sources["X"] for example in data]) @ MIX.T
    predicted = readout(basis["X"].update(base, basis["X"].encode(source))).argmax(1)
    correct = predicted == torch.tensor([example.label for example in data])
    result = iv.evaluate(model, iv.Alignment({SITE: basis}), data, progress=False)
    assert result.scores.tolist() == correct.tolist()
