"""The non-linear basis. What it shares with all bases is in test_basis_contract.py."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import intervene as iv
from benchmarks.pretend_gpu import PretendGPU
from intervene.saving import archive
from tests.support import zoo
from tests.support.helpers import text_examples, train, wrap
from tests.support.planted import SITE

SIZES = {"X": 2, "Y": 3}


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def bent(width=8, sizes=SIZES, **options):
    """A basis that is far from linear, as after training."""
    basis = iv.Invertible(width, sizes, seed=0, **options)
    for number, parameter in enumerate(basis.couplings.parameters()):
        parameter.data += draw(*parameter.shape, seed=number + 1)
    return basis


def coupled(basis, x, *, inverse=False):
    """The coupling layers or their inverse, as a textbook has them."""
    x, first = x.double().clone(), torch.arange(basis.width) < basis.width / 2
    layers = list(enumerate(basis.couplings))
    for number, layer in reversed(layers) if inverse else layers:
        read = ~first if number % 2 else first
        hidden = (x[..., read] @ layer.weight_in.double().T + layer.bias) / int(read.sum()) ** 0.5
        added = hidden.clamp(min=0) @ layer.weight_out.double().T / basis.hidden**0.5
        x[..., ~read] += -added if inverse else added
    return x


def edited_by_hand(basis, x, function):
    """`x` after `function` has replaced the features of X."""
    columns, mapped = basis.rotation.matrix[:, :2].double(), coupled(basis, x)
    features = mapped @ columns
    return coupled(basis, mapped + (function(features) - features) @ columns.T, inverse=True)


def features_by_hand(basis, x):
    return coupled(basis, x) @ basis.rotation.matrix[:, :2].double()


@pytest.mark.parametrize(("width", "layers"), [(8, 4), (7, 3), (5, 1)])
def test_it_is_an_exact_change_of_coordinates(width, layers):
    basis, x = bent(width, layers=layers).double(), draw(4, 5, width).double()
    features = draw(4, 5, 2, seed=1).double()
    assert_close(basis["X"].encode(x), features_by_hand(basis, x))
    edited = basis["X"].update(x, features)
    assert_close(edited, edited_by_hand(basis, x, lambda _: features))
    assert_close(basis["X"].encode(edited), features)
    assert_close(basis["Y"].encode(edited), basis["Y"].encode(x))
    assert_close(basis["X"].update(edited, basis["X"].encode(x)), x)
    assert (basis.encode(x) + basis.encode(-x) - 2 * basis.encode(0 * x)).abs().mean() > 0.1


def test_swapping_subspaces_that_fill_the_space_gives_the_source():
    basis, (base, source) = bent(5), draw(2, 6, 5)
    for name in basis:
        base = basis[name].update(base, basis[name].encode(source))
    assert_close(base, source, atol=1e-4, rtol=0)


def test_every_edit_acts_on_the_mapped_features():
    basis, (base, source) = bent(), draw(2, 6, 8)
    model = iv.IntervenableModel(nn.Sequential(nn.Identity()))
    theirs, part = features_by_hand(basis, source), {"subspace": basis["X"]}
    bare = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))
    noise = (bare(base, iv.Noise(iv.Site.module("0"), seed=3)).output - base)[:, :2]
    for edit, function in [
        (iv.Swap(SITE, source, **part), lambda _: theirs),
        (iv.Set(SITE, 2, **part), lambda x: 0 * x + 2),
        (iv.Add(SITE, 0.5, **part), lambda x: x + 0.5),
        (iv.Zero(SITE, **part), lambda x: 0 * x),
        (iv.Mean(SITE, source, **part), lambda _: theirs.mean(0)),
        (iv.Noise(SITE, seed=3, **part), lambda x: x + noise),
        (iv.Apply(SITE, torch.neg, **part), torch.neg),
    ]:
        expected = edited_by_hand(basis, base, function).float()
        assert_close(model(base, [edit]).output, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_a_swap_from_the_base_itself_changes_nothing(dtype):
    model, base = iv.IntervenableModel(nn.Sequential(nn.Identity())), 30 * draw(6, 8).to(dtype)
    swaps = iv.Alignment({SITE: bent()}).swaps({"X": base.clone(), "Y": base.clone()})
    assert torch.equal(model(base, swaps).output, base)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_low_precision_rounds_only_the_result(dtype):
    basis, x, features = bent(), draw(6, 8).to(dtype), draw(6, 2, seed=1)
    expected = basis["X"].update(x.float(), features).to(dtype)
    assert torch.equal(basis["X"].update(x, features), expected)
    with torch.autocast("cpu", dtype):
        assert torch.equal(basis["X"].update(x, features), expected)
    # A basis that is cast with its model computes in float32 too.
    cast = copy.deepcopy(basis).to(dtype)
    assert torch.equal(cast.encode(x), copy.deepcopy(cast).float().encode(x))


def test_gradients_agree_with_finite_differences():
    basis, (base, source) = bent(5, layers=3, hidden=3).double(), draw(2, 2, 5).double()

    def swap(base, source, *_):  # gradcheck moves the parameters in place
        return basis["X"].update(base, basis["X"].encode(source))

    inputs = (base.requires_grad_(), source.requires_grad_(), *basis.couplings.parameters())
    assert torch.autograd.gradcheck(swap, inputs)


def test_a_seed_fixes_the_start_and_leaves_the_global_generator_alone():
    state = torch.get_rng_state()
    first, again, other = (iv.Invertible(8, SIZES, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(torch.get_rng_state(), state)
    assert_close(first.state_dict(), again.state_dict(), atol=0, rtol=0)
    assert not torch.equal(first.couplings[0].weight_in, other.couplings[0].weight_in)
    assert torch.equal(first.rotation.matrix, iv.Rotation(8, SIZES, seed=0).matrix)


def in_a_transformer():
    site = iv.Site("block_output", layer=0, token=-1)
    return iv.Alignment({site: iv.Invertible(zoo.WIDTH, SIZES, layers=2, hidden=8, seed=0)})


def test_the_shortcuts_and_a_gpu_train_it_as_the_plain_run_does():
    model, start, examples = wrap("llama"), in_a_transformer(), text_examples()
    expected = train(model, start, examples, replay=False, optimizer=torch.optim.SGD)
    fits = [train(model, start, examples, optimizer=torch.optim.SGD)]
    with PretendGPU():
        model.net.cuda()
        fits.append(train(model, start, examples, optimizer=torch.optim.SGD))
        ((site, _),) = start.items()
        model(zoo.TEXTS, [iv.Zero(site, subspace=start[site])])  # this basis is still on the CPU
    for fit in fits:
        assert fit.plan.shortcuts
        assert not fit.plan.fallbacks
        assert_close(fit.losses, expected.losses, atol=1e-4, rtol=1e-4)
        assert_close(fit.alignment.state_dict(), expected.alignment.state_dict())


def test_one_step_in_bfloat16_trains_every_parameter():
    model, start = wrap("gpt2"), in_a_transformer()
    model.net.bfloat16()
    fit = train(model, start, text_examples(), epochs=1, batch_size=7)
    for before, after in zip(start.parameters(), fit.alignment.parameters(), strict=True):
        assert after.dtype == torch.float32
        assert not torch.equal(before, after)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_a_save_keeps_the_settings_and_every_bit(dtype, tmp_path):
    basis, x = bent(7, layers=11, hidden=5).to(dtype), draw(6, 7).to(dtype)
    iv.Alignment({SITE: basis}).save_pretrained(tmp_path)
    loaded = iv.Alignment.from_pretrained(tmp_path)[SITE]
    assert repr(loaded) == "Invertible(7, {'X': 2, 'Y': 3}, layers=11, hidden=5)"
    assert torch.equal(loaded.encode(x), basis.encode(x))
    assert torch.equal(loaded.update(x, draw(6, 5)), basis.update(x, draw(6, 5)))


def test_a_mask_chooses_among_its_features(tmp_path):
    basis, (base, source) = bent(), draw(2, 6, 8)
    mask = iv.Mask(basis, "Z")
    mask.logits.data[:2, 1] = 1  # the features of X
    iv.Alignment({SITE: mask}).save_pretrained(tmp_path)
    part = iv.Alignment.from_pretrained(tmp_path)[SITE]["Z"]
    expected = edited_by_hand(basis, base, lambda _: features_by_hand(basis, source))
    assert_close(part.update(base, part.encode(source)), expected.float(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("settings", "tensors", "message"),
    [
        ({"layers": 3}, {}, r"couplings.3.bias is saved, but by the manifest it is absent"),
        ({"layers": 5}, {}, r"couplings.4.weight_in is absent, but .* it is \[64, 4\]"),
        ({"hidden": 0}, {}, r"is \[64, 4\], but .* it is \[0, 4\]"),
        ({}, {"basis.0.couplings.1.bias": torch.zeros(1)}, r"1.bias is \[1\], but .* is \[64\]"),
        ({}, {"basis.0": torch.ones(8, 5)}, "not orthonormal"),
    ],
)
def test_a_save_whose_parts_disagree_is_refused(settings, tensors, message, tmp_path):
    iv.Alignment({SITE: bent()}).save_pretrained(tmp_path)
    with archive.read(tmp_path, "alignment") as saved:
        saved.content["bases"][0] |= settings
    archive.write(tmp_path, replace(saved, tensors=saved.tensors | tensors))
    with pytest.raises(iv.StorageError, match=message):
        iv.Alignment.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("sizes", "options", "message"),
    [
        (SIZES, {"layers": 0}, "layers must be at least 1"),
        (SIZES, {"hidden": 2.5}, "hidden must be an int"),
        (SIZES, {"seed": "0"}, "seed must be an int"),
        ({"X": 5, "Y": 4}, {}, "add up to 9, more than the width 8"),
        ({"X": 8}, {}, "the whole space"),
    ],
)
def test_bad_arguments_are_named(sizes, options, message):
    with pytest.raises(iv.InputError, match=message):
        iv.Invertible(8, sizes, **options)


def test_what_needs_directions_of_the_site_refuses_it():
    with pytest.raises(iv.InputError, match="not a space to rotate in"):
        iv.Nested(bent()["Y"], {"Z": 1})
    with pytest.raises(iv.InputError, match="no matrix to find neurons in"):
        iv.nearest_localist(iv.Alignment({SITE: bent()}))
