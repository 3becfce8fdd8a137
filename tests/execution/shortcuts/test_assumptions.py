"""A shortcut is off, with a reason, wherever the model is not known to suit it."""

import functools
import random
import types

import accelerate
import pytest
import torch
import transformers
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.testing import assert_close

import intervene as iv
from tests.support import families, zoo
from tests.support.adapters import SITE, lora
from tests.support.helpers import (
    MAIN_SHORTCUTS,
    align,
    both_paths,
    main_shortcuts,
    text_examples,
    wrap,
)


def steer(x):
    """Moves every token but the first, by less than the self-check can see in bfloat16."""
    return torch.cat([x[:, :1], x[:, 1:] + 0.02 * x.abs().mean()], dim=1)


def replace_forward(module, wraps=lambda _: lambda function: function):
    real = module.forward
    module.forward = wraps(real)(lambda *args, **kwargs: steer(real(*args, **kwargs)))


class Steering(accelerate.hooks.ModelHook):
    def post_forward(self, module, output):
        return steer(output)


ADDITIONS = {
    "forward hook": lambda mlp: mlp.register_forward_hook(lambda _, args, out: steer(out)),
    "forward pre hook": lambda mlp: mlp.register_forward_pre_hook(lambda _, args: steer(args[0])),
    "backward hook": lambda mlp: mlp.register_full_backward_hook(lambda _, x, y: (steer(x[0]),)),
    "accelerate hook": lambda mlp: accelerate.hooks.add_hook_to_module(mlp, Steering()),
    "been replaced": replace_forward,
    "has been replaced": lambda mlp: replace_forward(mlp, functools.wraps),
}


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("addition", ADDITIONS)
def test_added_code_runs_on_the_plain_path(addition, caplog):
    model = wrap("llama")
    ADDITIONS[addition](model.net.bfloat16().model.layers[1].mlp)
    plan = both_paths(model, align(SITE), text_examples(), tolerance=0).plan
    assert plan.shortcuts == ()
    assert addition in plan.fallbacks["cache_sources"]
    assert "model.layers.1.mlp" in str(plan)
    assert "model.layers.1.mlp" in caplog.text


def test_global_hooks_and_editing_blocks_count_too():
    model = wrap("gpt2")
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert "global hook" in str(both_paths(model, align(SITE), text_examples()).plan)
    with model.editing(iv.Add(iv.Site("block_output", layer=1, token=1), 1.0)):
        assert both_paths(model, align(SITE), text_examples()).plan.shortcuts == ()
    plan = both_paths(model, align(SITE), text_examples()).plan
    assert (main_shortcuts(plan), plan.fallbacks) == (MAIN_SHORTCUTS, {})


def test_a_hook_that_records_sees_whole_runs():
    model, seen = wrap("gpt2"), []
    model.net.transformer.h[0].mlp.register_forward_hook(lambda _, args, out: seen.append(out))
    iv.evaluate(model, align(iv.Site("block_output", layer=1, token=-1)), text_examples())
    assert all(type(x) is torch.Tensor and x.isfinite().all() and x.shape[1] > 1 for x in seen)


@pytest.mark.parametrize("how", ["wrapper", "patched class"])
def test_a_class_of_the_users_sees_every_token(how, monkeypatch):
    model = wrap("llama")
    block = model.net.bfloat16().model.layers[1]
    if how == "wrapper":

        class Steered(nn.Sequential):
            def forward(self, x):
                return steer(self[0](x))

        block.mlp = Steered(block.mlp)
    else:
        real = type(block.mlp).forward
        patched = functools.wraps(real)(lambda self, x: steer(real(self, x)))
        monkeypatch.setattr(type(block.mlp), "forward", patched)
    plan = iv.evaluate(model, align(SITE), text_examples(), progress=False).plan
    assert main_shortcuts(plan) == ("cache_sources", "skip_upstream")
    assert "has a forward of its own" in plan.fallbacks["reuse_prefix"]


def test_what_libraries_add_for_their_own_ends_keeps_the_shortcuts():
    model = wrap("llama")
    model.net.enable_input_require_grads()
    model.net(torch.tensor([[4, 5]]), output_hidden_states=True)
    mlp = model.net.model.layers[1].mlp
    accelerate.hooks.add_hook_to_module(mlp, accelerate.hooks.AlignDevicesHook("cpu"))
    model.net.model.norm.forward = types.MethodType(
        type(model.net.model.norm).forward, model.net.model.norm
    )
    plan = both_paths(model, align(SITE), text_examples()).plan
    assert (main_shortcuts(plan), plan.fallbacks) == (MAIN_SHORTCUTS, {})


def test_mixed_precision_inside_forward_keeps_the_shortcuts():
    net = zoo.build("llama", hidden_size=256, initializer_range=0.05)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    try:
        net = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(net)
        model = iv.IntervenableModel(net, tokenizer=zoo.tokenizer())
        plan = both_paths(model, align(SITE, 256), text_examples(20), tolerance=0.05).plan
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert (main_shortcuts(plan), plan.fallbacks) == (MAIN_SHORTCUTS, {})


def test_reduced_matrix_precision_on_a_cpu_keeps_the_shortcuts():
    model = wrap("llama", hidden_size=256, initializer_range=0.05)
    torch.set_float32_matmul_precision("medium")
    try:
        plan = both_paths(model, align(SITE, 256), text_examples(20), tolerance=0.05).plan
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (main_shortcuts(plan), plan.fallbacks) == (MAIN_SHORTCUTS, {})


def test_an_adapter_that_a_token_switches_on_runs_on_the_plain_path():
    net = lora(zoo.build("llama"), alora_invocation_tokens=[zoo.WORDS.index("cat")])
    model = iv.IntervenableModel(net, tokenizer=zoo.tokenizer())
    plan = both_paths(model, align(SITE), text_examples(20), tolerance=0).plan
    assert "may depend on the whole input" in plan.fallbacks["cache_sources"]


def test_attention_in_chunks_does_not_reuse_the_prefix():
    options = {"attention_chunk_size": 4, "intermediate_size_mlp": 24, "num_local_experts": 2}
    plan = both_paths(wrap("llama4_text", **options), align(SITE), text_examples()).plan
    assert "other means" in plan.fallbacks["reuse_prefix"]


def log_probability(logits, labels):
    return logits.log_softmax(-1).gather(1, labels[:, None])[:, 0]


def scores_on_both_paths(model, alignment, examples, metric=log_probability, **options):
    options |= {"metric": metric, "progress": False}
    return [iv.evaluate(model, alignment, examples, replay=r, **options) for r in (True, False)]


def test_a_classifier_reads_the_last_token_before_a_final_pad():
    model, examples = wrap("llama", classifier=True), text_examples(12)
    examples[5] = iv.Example("a red cat [PAD]", {"X": "a big dog"}, 1)
    tuned, plain = scores_on_both_paths(model, align(SITE), examples)
    assert_close(tuned.scores, plain.scores, atol=1e-4, rtol=0)
    assert "ends in the padding token" in tuned.plan.fallbacks["reuse_prefix"]


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_a_site_at_the_logits_gets_all_of_them(family):
    site = iv.Site("logits", token=-1, dims=slice(zoo.WIDTH))
    plan = both_paths(wrap(family), align(site), text_examples()).plan
    assert "trim_logits" not in plan.shortcuts
    assert not plan.fallbacks


def test_logits_at_padding_reach_no_metric():
    net = transformers.BertForMaskedLM(zoo.build("bert").config).eval()
    model, examples = iv.IntervenableModel(net, tokenizer=zoo.tokenizer()), text_examples()

    def total(logits, labels):
        return logits[..., 0].sum(1)

    tuned, _ = scores_on_both_paths(model, align(SITE), examples, total)
    _, alone = scores_on_both_paths(model, align(SITE), examples, total, batch_size=1)
    assert not tuned.plan.fallbacks
    assert_close(tuned.scores, alone.scores, atol=1e-4, rtol=1e-4)


def test_blocks_that_hand_on_more_than_the_residual_stream_are_not_skipped():
    model = iv.IntervenableModel(families.build("t5"), tokenizer=zoo.tokenizer())
    examples = [
        iv.Example(a, {"X": b}, 5, base_label=6) for a, b in zip(zoo.TEXTS, zoo.OTHERS, strict=True)
    ]
    options = {"component": "mlp_output", "tokens": [-1], "stack": "encoder", "progress": False}
    tuned, plain = (iv.patch_tokens(model, examples, replay=r, **options) for r in (True, False))
    assert_close(tuned.scores, plain.scores, atol=1e-4, rtol=1e-4)
    assert "uses more of the modules before the site" in str(tuned.plan)


@pytest.mark.slow
@given(st.integers(0, 10**6))
@settings(max_examples=80, derandomize=True, deadline=None)
def test_the_tuned_path_gives_what_the_plain_one_gives(seed):
    """Over families, heads, types, added code, adapters, padding and special tokens."""
    rng = random.Random(seed)
    family = rng.choice([*families.DECODERS, "bert", "roberta"])
    classifies = family in ("bert", "roberta") or (family != "mamba" and rng.random() < 0.3)
    config = families.build(family).config
    config.pad_token_id = rng.choice([1, config.eos_token_id])
    kind = "SequenceClassification" if classifies else "CausalLM"
    dtype = rng.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    net = getattr(transformers, f"AutoModelFor{kind}").from_config(config, dtype=dtype).eval()
    blocks = net.get_submodule(families.FAMILIES[family].stacks[0].blocks)
    addition = rng.choice([None, None, None, "adapter", "forward hook", "has been replaced"])
    if addition == "adapter" and family not in ("mamba", "mixtral"):
        net = lora(net)
    elif addition in ADDITIONS:
        norm = next(m for m in rng.choice(blocks).modules() if "Norm" in type(m).__name__)
        replace_forward(norm) if "replaced" in addition else ADDITIONS[addition](norm)

    def row():
        body = [rng.randrange(4, families.VOCABULARY) for _ in range(rng.randint(3, 9))]
        ids = [2] * (rng.random() < 0.5) + body + [3] * (rng.random() < 0.15)
        left, right = rng.choice([(0, 0), (2, 0), (0, 3)])
        return {
            "input_ids": torch.tensor([1] * left + ids + [1] * right),
            "attention_mask": torch.tensor([0] * left + [1] * len(ids) + [0] * right),
        }

    examples = [
        iv.Example(row(), {name: row() for name in rng.choice(["X", "Y", "XY"])}, rng.randrange(2))
        for _ in range(10)
    ]
    site = iv.Site("block_output", layer=rng.randrange(2), token=rng.choice([-1, -2, 1]))
    model, size = iv.IntervenableModel(net), rng.choice([3, 10])
    tuned, plain = scores_on_both_paths(model, align(site), examples, batch_size=size)
    if addition in ADDITIONS:
        assert torch.equal(tuned.scores, plain.scores)
    else:
        assert "skip_upstream" in tuned.plan.shortcuts
        # No assumption was left for the self-check to find.
        assert all("ends in the padding" in reason for reason in tuned.plan.fallbacks.values())
        limit = max(1e-4, 32 * torch.finfo(dtype).eps)
        assert_close(tuned.scores, plain.scores, atol=limit, rtol=0)
