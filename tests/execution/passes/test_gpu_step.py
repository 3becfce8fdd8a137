"""The GPU's code path on a pretend device: its results, and what a step asks of the host."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.testing import assert_close

import intervene as iv
from benchmarks.counts import count_steps
from benchmarks.pretend_gpu import PretendGPU
from intervene.architectures.families import FAMILIES
from intervene.execution.batching.length_groups import bucket
from tests.support import families, zoo
from tests.support.gpu_jobs import circuits_and_reft, site
from tests.support.helpers import align, first_step, train, wrap

WITH_FULL_MASK = [name for name, family in FAMILIES.items() if family.takes_full_mask]


def examples(count=9, lengths=(9, 13, 11, 19)):
    """Their lengths lie between buckets, and they swap X, Y or both."""
    draw = partial(torch.randint, 4, 24, generator=torch.Generator().manual_seed(0))
    return [
        iv.Example(
            draw((lengths[i % len(lengths)],)),
            {name: draw((12,)) for name in ("X", "Y", "XY")[i % 3]},
            i % zoo.CLASSES,
        )
        for i in range(count)
    ]


def assert_a_step_matches_the_cpu(model, token):
    some = examples(4)
    expected = train(model, align(site(token)), some, replay=False, optimizer=torch.optim.SGD)
    with PretendGPU():
        model.net.cuda()
        fit = train(model, align(site(token)), some, optimizer=torch.optim.SGD)
    assert not fit.plan.fallbacks
    assert_close(fit.losses, expected.losses, atol=1e-4, rtol=1e-4)
    assert_close(fit.alignment.state_dict(), expected.alignment.state_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("token", [0, -2])
@pytest.mark.parametrize("family", [*WITH_FULL_MASK, "opt", "bloom"])
def test_buckets_masks_and_fused_norms_give_the_plain_result(family, token):
    assert_a_step_matches_the_cpu(wrap(family, max_position_embeddings=24), token)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("mistral", {"sliding_window": 8}),
        ("gemma2", {"sliding_window": 18}),
        ("llama", {"attn_implementation": "eager"}),
        ("gpt2", {"classifier": True}),
        ("gpt2", {"max_position_embeddings": 19}),  # a bucket would lie past the last position
    ],
)
@pytest.mark.parametrize("token", [0, -2])
def test_windows_and_other_heads_give_it_too(family, options, token):
    assert_a_step_matches_the_cpu(wrap(family, **options), token)


def test_padding_does_not_move_a_classifier_that_has_no_pad_token():
    model, one = iv.IntervenableModel(zoo.build("gpt2", classifier=True, pad_token_id=None)), {}
    for replay in (False, True):
        with PretendGPU():
            model.net.cuda()
            one[replay] = train(model, align(site(0)), examples(1), replay=replay)
    assert_close(one[True].losses, one[False].losses, atol=1e-4, rtol=1e-4)
    assert "stack_swaps" in one[True].plan.shortcuts


def counts_of(job, family, **options):
    with PretendGPU() as gpu:
        (model := wrap(family)).net.cuda()
        return count_steps(gpu, partial(job, model, **options))


def fit(model, token=-1, **options):
    train(model, align(site(token)), examples(18), **options)


def sweep(model, seeds):
    iv.sweep_das(model, examples(18), examples(2), seeds=seeds, batch_size=6, progress=False)


@pytest.mark.parametrize(
    ("family", "token"), [("gpt2", -1), ("llama", 2), ("llama", 0), ("bert", 0)]
)
def test_a_step_never_waits_and_uploads_only_its_indices_and_labels(family, token):
    step = counts_of(fit, family, token=token).step
    # Before transformers 5, an encoder builds its own mask, and looks for padding once a pass.
    assert step.syncs.total() == (family == "bert" and families.VERSION < (5,))
    assert step.copies.total() == 2


def test_more_seeds_add_no_kernels_to_a_sweep():
    few, many = (counts_of(sweep, "llama", seeds=range(count)).step for count in (2, 5))
    assert not many.syncs
    assert few.copies.total() == many.copies.total() == 3
    assert few.kernels == many.kernels


def test_fused_norms_keep_the_gradient():
    model, some = wrap("qwen3"), examples(4)
    for name, weight in model.net.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 2, generator=torch.Generator().manual_seed(0))
    expected = first_step(model, align(site(-2)), some, replay=False)
    with PretendGPU() as gpu:
        model.net.cuda()
        found = first_step(model, align(site(-2)), some)
    assert gpu.counts.kernels["fuse_kernels.py:_rms_norm"]
    assert_close(found[:2], expected[:2], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("others_allowed", [True, False])
def test_cudnn_attention_is_off_during_a_job_unless_the_user_needs_it(others_allowed):
    backends, seen = torch.nn.attention.SDPBackend, []

    def loss(logits, labels):
        seen.append(torch.backends.cuda.cudnn_sdp_enabled())
        raise KeyboardInterrupt

    allowed = [backends.CUDNN_ATTENTION, backends.MATH]
    with torch.nn.attention.sdpa_kernel(allowed + [backends.EFFICIENT_ATTENTION] * others_allowed):
        with pytest.raises(KeyboardInterrupt):
            fit(wrap("gpt2"), loss=loss)
        assert torch.backends.cuda.cudnn_sdp_enabled()
    assert seen == [not others_allowed]


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(1, 100_000))
def test_buckets_are_few_and_waste_little(length):
    assert length <= bucket(length) < 1.25 * length
    assert bucket(bucket(length)) == bucket(length)
    assert len({bucket(size) for size in range(length, 2 * length, 1 + length // 99)}) <= 5


@pytest.mark.slow
def test_circuits_and_reft_match_the_cpu():
    model = iv.IntervenableModel(families.build("gemma2"))
    expected = circuits_and_reft(model)
    with PretendGPU():
        model.net.cuda()
        found = circuits_and_reft(model)
    assert_close(found, expected, atol=1e-3, rtol=1e-3)
