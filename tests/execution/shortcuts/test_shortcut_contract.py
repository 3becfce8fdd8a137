"""Every registered shortcut must pass these."""

import functools

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from intervene.execution.shortcuts import SHORTCUTS
from tests.support import zoo
from tests.support.few_shot import few_shot
from tests.support.helpers import wrap
from tests.support.pretend_graphs import gpu_with_graphs

pytestmark = pytest.mark.parametrize("name", SHORTCUTS)


def sweep(device="cpu", **options):
    """A job that all but one of the shortcuts speed up."""
    model, examples = wrap("gpt2", max_position_embeddings=50), few_shot(24)
    model.net.to(device)
    options |= {"layers": [0, 1], "tokens": -2, "epochs": 1, "batch_size": 12, "progress": False}
    return iv.sweep_das(model, examples, examples[:4], optimizer=torch.optim.SGD, **options)


def reft(**options):
    """The job for the one shortcut that is for edits with no source."""
    examples = [iv.Example(example.base, {}, example.label) for example in few_shot(24)]
    edit = iv.LoReFT(iv.Site("block_output", layer=0, token=iv.Ends(2, 2)), zoo.WIDTH, seed=0)
    options |= {"epochs": 2, "optimizer": torch.optim.SGD, "lr": 0.1, "progress": False}
    return iv.train(wrap("gpt2", max_position_embeddings=50), [edit], examples, **options)


def fits_with(name, **options):
    """The fits of a job that the shortcut speeds up, on a pretend GPU if it needs one."""
    if name == "merge_tokens":
        return [reft(**options)]
    if name != "cuda_graphs" or options:
        return sweep(**options).fits
    with gpu_with_graphs():
        return sweep("cuda", cuda_graphs=True).fits


@functools.cache
def plain(name):
    return [fit.losses for fit in fits_with(name, replay=False)]


@functools.cache
def usual_shortcuts(name):
    return fits_with(name)[0].plan.shortcuts


def with_requirements(name):
    return {name}.union(*map(with_requirements, SHORTCUTS[name].requires))


def test_it_is_listed_after_what_it_requires(name):
    earlier = list(SHORTCUTS)[: list(SHORTCUTS).index(name)]
    assert set(SHORTCUTS[name].requires) <= set(earlier)
    assert SHORTCUTS[name].summary
    assert type(SHORTCUTS[name]).__doc__.startswith("Assumes")


def test_it_gives_the_plain_result_with_only_what_it_requires(name, monkeypatch):
    for other in SHORTCUTS.keys() - with_requirements(name):
        monkeypatch.setattr(SHORTCUTS[other], "saves_work", lambda workload, plan: False)
    fits = fits_with(name)
    assert set(fits[0].plan.shortcuts) == with_requirements(name)
    assert not fits[0].plan.fallbacks
    assert_close([fit.losses for fit in fits], plain(name), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_its_objection_turns_off_only_what_builds_on_it(name, monkeypatch):
    usual = usual_shortcuts(name)
    assert name in usual
    monkeypatch.setattr(SHORTCUTS[name], "objection", lambda workload: "the test says so")
    fits = fits_with(name)
    assert fits[0].plan.fallbacks == {name: "the test says so"}
    others = [other for other in usual if name not in with_requirements(other)]
    assert list(fits[0].plan.shortcuts) == others
    assert_close([fit.losses for fit in fits], plain(name), atol=1e-4, rtol=1e-4)
