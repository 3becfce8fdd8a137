"""Cells that share one orthogonalisation, swap, loss and optimizer, against lone plain fits."""

import random
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import intervene as iv
from intervene.interventions.bases.basis import bind_all
from tests.support import zoo
from tests.support.helpers import wrap


def examples(count=10, seed=0):
    """They swap X, Y, both or nothing, over spans of one to three tokens."""
    rng = random.Random(seed)

    def prompt(size):
        ids = torch.tensor(rng.choices(range(4, 24), k=rng.randint(5, 8)))
        return iv.Batch(ids, spans={"span": slice(first := rng.randint(0, 1), first + size)})

    found = []
    for index in range(count):
        size, label = rng.randint(1, 3), rng.randrange(4, 9)
        sources = {name: prompt(size) for name in ("X", "Y", "XY", "")[index % 4]}
        found.append(iv.Example(prompt(size), sources, label, base_label=label + index % 2))
    return found


def assert_cells_equal_lone_fits(sites, data=None, family="llama", ranks=(1, 2), **options):
    model, data = wrap(family), data or examples()
    options = {"epochs": 2, "batch_size": 3, "progress": False, **options}
    options.setdefault("optimizer", partial(torch.optim.SGD, momentum=0.9))
    sweep = iv.sweep_das(model, data, data[:2], sites=sites, seeds=[0, 1], ranks=ranks, **options)
    assert "stack_swaps" in sweep.fit().plan.shortcuts
    for row, fit in zip(sweep.rows, sweep.fits, strict=True):
        ((site, basis),) = fit.alignment.items()
        start = iv.Alignment({site: iv.Rotation(basis.width, basis.sizes, seed=row["seed"])})
        alone = iv.train_das(model, start, data, seed=row["seed"], replay=False, **options)
        assert_close(fit.losses, alone.losses, atol=2e-4, rtol=2e-4)
        assert_close(fit.history, alone.history, atol=2e-4, rtol=2e-4)
        assert_close(basis.matrix, alone.alignment[site].matrix, atol=2e-4, rtol=2e-4)


def blocks(token=-1):
    return [iv.Site("block_output", layer=layer, token=token) for layer in (0, 1)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "sites",
    [
        blocks("span"),
        [iv.Site("head_output", layer=1, token=-1, head=head) for head in (0, 3)],
        [iv.Site(name, layer=0, token="span") for name in ("mlp_activation", "value_output")],
        [*blocks()[:1], iv.Site("block_output", layer=1, token=-1, dims=[9, 2, 4, 7, 0])],
    ],
    ids=["spans", "heads", "inside a block", "beside one that cannot be stacked"],
)
def test_any_sites(sites):
    assert_cells_equal_lone_fits(sites)


def test_a_head_of_a_fused_projection():
    sites = [iv.Site(name, layer=0, token=-1, head=2) for name in ("query_output", "value_output")]
    assert_cells_equal_lone_fits(sites, family="gpt2", ranks=1)


class Centred(iv.Metric):
    """An example's value depends on the rest of its batch."""

    def __call__(self, output, batch):
        return (output[:, 0] - output[:, 0].mean()).abs()


@pytest.mark.parametrize(
    "options",
    [
        {"isolation": 0.3},
        {"loss": "logit_difference", "metric": "log_odds"},
        {"loss": "kl", "metric": "probability", "isolation": 0.6},
        {"loss": Centred(), "metric": Centred()},
        {"loss": lambda logits, labels: logits.max(), "metric": lambda logits, _: logits[:, 0]},
    ],
)
def test_any_loss_and_metric(options):
    assert_cells_equal_lone_fits(blocks(), ranks=1, **options)


def test_answers_of_several_tokens_weigh_as_they_do_alone():
    data = [
        iv.Example(zoo.TEXTS[i % 3], {"X": zoo.OTHERS[i % 2]}, (" cat", " big red dog")[i % 2])
        for i in range(7)
    ]
    assert_cells_equal_lone_fits(blocks(), data, ranks=1)


class Normalised(torch.optim.SGD):
    """Each update depends on all of the optimizer's parameters."""

    def step(self):
        torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1e-2)
        super().step()


@pytest.mark.parametrize(
    "optimizer",
    [*(partial(kind, eps=1e-3) for kind in (torch.optim.AdamW, torch.optim.Adagrad)), Normalised],
)
def test_any_optimizer_and_a_batch_with_no_source_leaves_it_still(optimizer):
    options = {"batch_size": 1, "epochs": 1, "schedule": "linear", "optimizer": optimizer}
    assert_cells_equal_lone_fits(blocks(), examples(5), ranks=1, **options)


def test_all_cells_take_one_step_of_one_optimizer():
    sizes, data = [], examples(6)

    def note(optimizer, *_):
        sizes.append(len(optimizer.param_groups[0]["params"]))

    with register_optimizer_step_post_hook(note):
        iv.sweep_das(wrap("gpt2"), data, data, seeds=[0, 1], epochs=2, progress=False)
    assert sizes == [zoo.LAYERS * 2] * 2


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from([5, 8]), st.integers(1, 2), st.booleans()), min_size=1))
def test_batched_rotations_span_what_numpy_finds(forms):
    torch.manual_seed(0)
    bases = [iv.Rotation(width, {"X": size, "Y": 1}, full=full) for width, size, full in forms]
    for basis in bases:
        basis.weight.data.normal_()
    for basis, part in zip(bases, bind_all(basis["X"] for basis in bases), strict=True):
        q, r = np.linalg.qr(basis.weight.detach().numpy()[:, : basis.sizes["X"]])
        assert_close(part.columns, torch.from_numpy(q * np.sign(r.diagonal())), atol=1e-4, rtol=0)
