"""Shared beginnings, trimmed blocks and fused kernels: each saves work and changes no result."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.testing import assert_close

import intervene as iv
from intervene.execution.shortcuts.share_prefixes import best_prefixes
from intervene.inputs.tokens import TokenRow
from intervene.kernels.fused_head import fused_linear_cross_entropy
from tests.support import zoo
from tests.support.few_shot import few_shot
from tests.support.helpers import (
    align,
    both_paths,
    first_step,
    text_examples,
    train,
    wrap,
)

pytestmark = pytest.mark.usefixtures("unseen_hooks")

LAST = iv.Site("block_output", layer=1, token=-1)


def tokens_through(module, run):
    seen = []
    with zoo.hooked(module, "input", lambda x: seen.append(x.shape[:-1].numel()) or x):
        run()
    return sum(seen)


@pytest.mark.parametrize("token", [-1, -3, 10])
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {}),
        ("llama", {}),
        ("llama", {"attn_implementation": "eager"}),
        ("mistral", {"sliding_window": 9}),
    ],
)
def test_prompts_that_share_beginnings(family, options, token):
    model = wrap(family, max_position_embeddings=50, **options)
    examples = [
        e for e in few_shot(60) if token < 0 or min(map(len, (e.base, *e.sources.values()))) > 60
    ]
    alignment = align(iv.Site("block_output", layer=0, token=token))
    *tuned, plan = first_step(model, alignment, examples)
    assert "share_prefixes" in plan.shortcuts
    assert not plan.fallbacks
    assert_close(
        tuned, first_step(model, alignment, examples, replay=False)[:2], atol=1e-4, rtol=1e-3
    )


def test_a_shared_beginning_runs_once_and_is_kept_once():
    model, examples, fits = wrap("gpt2", max_position_embeddings=50), few_shot(200), []
    seen = [
        tokens_through(
            model.net.transformer.h[0].mlp,
            lambda cache=cache: fits.append(
                train(model, align(LAST), examples, epochs=1, batch_size=50, cache=cache)
            ),
        )
        for cache in (None, iv.Cache())
    ]
    assert seen[0] < seen[1] / 3
    assert fits[0].plan.cache_bytes < fits[1].plan.cache_bytes / 2


def test_early_blocks_that_mix_tokens_drop_only_the_shared_beginnings():
    model = wrap("gpt2", max_position_embeddings=50)
    model.net.transformer.h[0].mlp.register_forward_hook(lambda _, args, out: out.cumsum(1))
    fit = both_paths(model, align(LAST), few_shot())
    assert list(fit.plan.fallbacks) == ["share_prefixes"]


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=4), min_size=1, max_size=5))
@settings(max_examples=100, derandomize=True, deadline=None)
def test_shared_prefixes_are_the_best_in_which_none_begins_another(lists):
    rows = [TokenRow({"input_ids": tuple(ids)}, len(ids), {}) for ids in lists]
    prefixes = best_prefixes(rows, np.array([len(ids) for ids in lists]))
    for ids, prefix, length in zip(lists, prefixes.index, prefixes.lengths, strict=True):
        assert tuple(ids[:length]) == (prefixes.rows[prefix].fields["input_ids"] if length else ())

    def best(start):
        under = sum(tuple(ids[: len(start)]) == start for ids in lists)
        return under and max((under - 1) * len(start), best((*start, 0)) + best((*start, 1)))

    assert prefixes.saved == best(())


def test_the_last_block_skips_tokens_that_lead_to_no_label():
    model, examples = wrap("llama"), text_examples()
    alignment, mlp = (
        align(iv.Site("block_output", layer=0, token=1)),
        model.net.model.layers[-1].mlp,
    )
    assert "trim_blocks" in both_paths(model, alignment, examples).plan.shortcuts
    one, two = (
        tokens_through(mlp, lambda n=n: train(model, alignment, examples, epochs=n)) for n in (1, 2)
    )
    assert two - one == len(examples)


@pytest.mark.parametrize(
    ("classes", "bias"), [*itertools.product([2, 4096, 4097, 9000], [True, False])]
)
def test_the_piecewise_head_is_cross_entropy(classes, bias):
    torch.manual_seed(classes)
    head = nn.Linear(8, classes, bias=bias).requires_grad_(False)
    hidden = (torch.randn(7, 8) * torch.logspace(-1, 2.5, 7)[:, None]).requires_grad_()
    logits = head(hidden)
    labels = torch.cat([logits[:3].argmax(1), torch.tensor([0, classes - 1, classes // 2, 1])])
    expected, found = (
        nn.functional.cross_entropy(logits, labels, reduction="none"),
        fused_linear_cross_entropy(head, hidden, labels),
    )
    assert_close(found[:, 0], expected, atol=1e-4, rtol=1e-5)
    assert torch.equal(found[:, 1] > 0, logits.argmax(1) == labels)
    weights = torch.rand(7)
    assert_close(
        *(torch.autograd.grad(x @ weights, hidden) for x in (found[:, 0], expected)),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("where", ["head", "model", "cap"])
def test_logits_that_change_after_the_head_are_formed_whole(where):
    """Each changes the logits too little for the self-check to see."""
    model = wrap("gemma2", final_logit_softcapping=2000.0 if where == "cap" else None)
    seen = []
    if where == "head":
        model.net.lm_head.register_forward_hook(lambda _, args, out: seen.append(out.requires_grad))
    elif where == "model":
        model.net.register_forward_hook(lambda _, args, out: seen.append(out.logits.requires_grad))
    fit = both_paths(model, align(LAST), text_examples(), epochs=1)
    assert "fuse_kernels" not in fit.plan.shortcuts
    assert not fit.plan.fallbacks
    assert sum(seen) == (0 if where == "cap" else 6)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_wide_layers_give_the_same_fit_when_rearranged(family):
    inner = "n_inner" if family == "gpt2" else "intermediate_size"
    model = wrap(family, hidden_size=256, initializer_range=0.05, **{inner: 320})
    before, calls = zoo.state_of(model.net), []
    with torch.profiler.profile() as profile:
        fit = both_paths(model, align(LAST, width=256), text_examples(), epochs=3)
    calls = [event for event in profile.events() if "linear_pointwise" in event.name]
    assert "fuse_kernels" in fit.plan.shortcuts
    assert calls or not torch.backends.mkldnn.is_available()
    assert zoo.state_of(model.net) == before
