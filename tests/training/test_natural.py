"""natural=: its penalty, its coordinates, and what it keeps DAS from finding."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import intervene as iv
from benchmarks.pretend_gpu import PretendGPU
from intervene.cli import main
from intervene.training import natural
from tests.support import commands, planted
from tests.support.helpers import align, both_paths, text_examples, train, wrap

SITE = iv.Site("block_output", layer=1, token=-1)


def with_floor(points):
    """The covariance that training uses, up to a factor."""
    covariance = points.T @ points
    return covariance + 0.05 * covariance.diagonal().mean() * torch.eye(len(covariance))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.sampled_from([4, 40]), st.integers(1, 3))
def test_the_penalty_is_half_the_rise_in_mahalanobis_distance(seed, count, rank):
    torch.manual_seed(seed)
    points, rotation = torch.randn(count, 6) @ torch.randn(6, 6), iv.Rotation(6, {"X": rank})
    root = torch.linalg.cholesky(with_floor(points))
    base, source = torch.randn(2, 100_000, 6) @ root.T
    swapped = rotation.update(base, rotation.encode(source))
    before, after = (torch.linalg.solve(root, x.T).square().sum(0).mean() for x in (base, swapped))
    penalty = natural.NaturalRotation(rotation, natural.Covariance(points), 1.0).penalty()
    assert_close(penalty, (after - before) / 2 / rank, atol=0.01, rtol=0.03)


def test_principal_components_have_no_penalty():
    points = torch.randn(50, 6, generator=torch.Generator().manual_seed(0)) * torch.arange(6.0)
    rotation = iv.Rotation.from_pca(points := points - points.mean(0), {"X": 2, "Y": 1})
    assert natural.NaturalRotation(rotation, natural.Covariance(points), 1.0).penalty() < 1e-4


def test_training_equals_adam_on_a_rescaled_matrix_written_by_hand():
    scales = torch.logspace(0, -2, planted.WIDTH)
    model = planted.network(lambda x: x * scales, planted.reading(1.0, 1.0))
    examples = planted.examples(30, seed=0)
    options = {"epochs": 5, "batch_size": 30, "lr": 0.05, "natural": 0.3, "progress": False}
    start = iv.Rotation(planted.WIDTH, {"X": 1}, seed=0)
    fit = iv.train_das(model, iv.Alignment({planted.SITE: start}), examples, **options)

    pairs = [e.base for e in examples], [e.sources["X"] for e in examples]
    base, source = (model.net[0](torch.stack(inputs)).detach() for inputs in pairs)
    points, labels = torch.cat([base, source]), torch.tensor([e.label for e in examples])
    covariance = with_floor(points - points.mean(0))
    variances, axes = torch.linalg.eigh(covariance)
    free, losses = start.matrix.detach()[:, 0].clone().requires_grad_(), []
    optimizer = torch.optim.Adam([free], lr=0.05)
    for step in range(6):
        r = torch.nn.functional.normalize(axes @ (variances**0.25 * (axes.T @ free)), dim=0)
        if step < 5:
            logits = model.net[1](base + ((source - base) @ r)[:, None] * r)
            losses.append(torch.nn.functional.cross_entropy(logits, labels))
            penalty = (r @ covariance @ r) * (r @ covariance.inverse() @ r) - 1
            (free.grad,) = torch.autograd.grad(losses[-1] + 0.3 * penalty, free)
            optimizer.step()
    assert_close(fit.losses, [float(loss.detach()) for loss in losses], atol=1e-4, rtol=1e-4)
    assert_close(fit.alignment[planted.SITE].matrix[:, 0], r, atol=1e-3, rtol=0)


def test_a_large_weight_does_not_build_a_path_that_the_model_never_uses():
    """Nothing reads the variable's feature, and the output reads one that never varies."""
    scales = torch.tensor([1.0, 0.0] + [0.1] * (planted.WIDTH - 2))
    model = planted.network(lambda x: x * scales, planted.reading(0.0, 1.0, 1.0))
    train_set, test = planted.examples(400, seed=0), planted.examples(400, seed=1)
    start = iv.Alignment({planted.SITE: iv.Rotation(planted.WIDTH, {"X": 1}, seed=0)})
    plain, kept = (
        iv.evaluate(
            model, iv.train_das(model, start, train_set, natural=weight).alignment, test
        ).iia
        for weight in (False, 0.5)
    )
    assert plain > 0.7 > 0.6 > kept


def test_it_still_finds_a_variable_that_the_model_uses():
    model = planted.network(lambda x: x * torch.linspace(2, 1, planted.WIDTH), planted.reading(1.0))
    start = iv.Alignment({planted.SITE: iv.Rotation(planted.WIDTH, {"X": 1}, seed=0)})
    fit = iv.train_das(model, start, planted.examples(600, seed=0), lr=0.03, natural=True)
    assert abs(fit.alignment[planted.SITE].matrix[:, 0] @ planted.MIX[:, 0]) > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("token", [-1, slice(0, 2)])
def test_shortcuts_devices_and_sweeps_change_nothing(token):
    model, examples = wrap("llama"), text_examples(9)
    site, options = iv.Site("block_output", layer=1, token=token), {"natural": True, "epochs": 2}
    start = iv.Alignment({site: iv.Rotation(16, {"X": 2, "Y": 2}, seed=1)})
    alone = both_paths(model, start, examples, seed=1, **options)
    assert alone.losses != pytest.approx(train(model, start, examples, seed=1).losses, abs=1e-2)
    with PretendGPU():
        model.net.cuda()
        options |= {"tokens": [token], "layers": [0, 1], "ranks": 2, "seeds": [0, 1]}
        sweep = iv.sweep_das(model, examples, examples[:3], batch_size=3, **options)
    assert_close(sweep.fit(layer=1, seed=1).losses, alone.losses, atol=1e-3, rtol=1e-3)


def test_a_sweep_resumes_as_it_was_and_refuses_another_weight(tmp_path):
    examples, steps = text_examples(), iter(range(1))
    sweep = partial(iv.sweep_das, wrap("gpt2"), examples, examples, layers=1, epochs=3)
    whole = sweep(natural=0.5)

    def interrupt(optimizer, *_):
        if optimizer.param_groups[0]["params"][0].shape == (16, 2) and next(steps, None) is None:
            raise KeyboardInterrupt

    with register_optimizer_step_post_hook(interrupt), pytest.raises(KeyboardInterrupt):
        sweep(natural=0.5, out=tmp_path)
    assert (tmp_path / "cells" / "0").exists()
    with pytest.raises(iv.StorageError, match=r"natural \(then 0.5, now 0.0\)"):
        sweep(out=tmp_path)
    assert_close(sweep(natural=0.5, out=tmp_path).fit().losses, whole.fit().losses)


def test_a_variable_that_no_training_example_swaps_is_no_obstacle():
    examples = [e for e in text_examples(9) if "Y" not in e.sources]
    other = iv.Site("mlp_output", layer=0, token=-1)
    start = iv.Alignment({SITE: iv.Rotation(16, {"X": 1}), other: iv.Rotation(16, {"Y": 1})})
    with pytest.warns(UserWarning, match="stays untrained"):
        fit = train(wrap("gpt2"), start, examples, natural=True)
    assert torch.equal(fit.alignment[other].weight, start[other].weight)


def test_a_site_that_cannot_reach_the_output_is_still_an_error():
    dead_end = align(iv.Site("block_output", layer=2, token=0))
    with pytest.raises(iv.SiteError, match="no gradient"):
        train(wrap("gpt2"), dead_end, text_examples(), natural=True)


@pytest.mark.parametrize("value", [-1, float("nan"), "yes", None])
def test_a_bad_weight_is_named(value):
    with pytest.raises(iv.InputError, match="natural must be True, False or a weight"):
        train(wrap("gpt2"), align(SITE), text_examples(), natural=value)


def test_another_basis_is_refused():
    start = iv.Alignment({SITE: iv.Boundless(16, {"X": 1, "Y": 1})})
    with pytest.raises(iv.InputError, match="natural= trains only an iv.Rotation"):
        train(wrap("gpt2"), start, text_examples(), natural=True)


@pytest.mark.slow
def test_the_command_passes_it_on(tmp_path, capsys):
    model = commands.save_model(tmp_path / "model")
    file, found = commands.save_rows(tmp_path / "pairs.csv", commands.rows()), []
    for name, flags in enumerate([[], ["--natural"], ["--natural", 0.005], ["--natural", 1]]):
        out = tmp_path / str(name)
        assert not main(commands.das(model, file, out, "--layers", 1, "--no-refit", *flags))
        found.append(iv.Alignment.from_pretrained(out / "best")[SITE].matrix)
    assert [torch.equal(matrix, found[1]) for matrix in found] == [False, True, True, False]
    assert main(commands.das(model, file, tmp_path / "1", "--layers", 1))
    assert "natural (then True, now the default)" in capsys.readouterr().err
