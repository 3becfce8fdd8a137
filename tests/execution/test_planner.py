"""The shortcuts: that they save the work they claim, and fall back when they would be wrong."""

import collections
import dataclasses
import random

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn

import intervene as iv
from tests.support import families, zoo
from tests.support.helpers import (
    MAIN_SHORTCUTS,
    align,
    both_paths,
    main_shortcuts,
    sentence,
    tensor_examples,
    text_examples,
    train,
    wrap,
)

pytestmark = pytest.mark.usefixtures("unseen_hooks")

LAST = iv.Site("block_output", layer=1, token=-1)


def tokens_seen(model, examples, **options):
    """How many token positions each block's MLP and the head process in one fit."""
    seen = collections.Counter()
    modules = [block.mlp for block in model.net.transformer.h] + [model.net.lm_head]
    handles = [
        module.register_forward_pre_hook(
            lambda module, args, i=i: seen.update({i: args[0].shape[:2].numel()})
        )
        for i, module in enumerate(modules)
    ]
    fit = train(model, align(LAST), examples, **options)
    for handle in handles:
        handle.remove()
    return torch.tensor([seen[i] for i in range(4)]), fit


def test_an_epoch_runs_one_token_through_the_later_blocks_only():
    model, examples = wrap("gpt2"), text_examples()
    one, three = (tokens_seen(model, examples, epochs=epochs)[0] for epochs in (1, 3))
    assert (three - one).tolist() == [0, 0, 2 * len(examples), 2 * len(examples)]


def test_each_distinct_input_runs_once():
    model, texts = wrap("gpt2"), [f"{word} cat sat" for word in zoo.WORDS[4:8]]
    examples = [iv.Example(a, {"X": b, "Y": a}, 0) for a in texts for b in texts if a != b]
    few, fit = tokens_seen(model, examples, epochs=1)
    many, _ = tokens_seen(model, examples * 5, epochs=1)
    assert fit.plan.inputs == 4
    assert few[0] == many[0]


@given(
    st.sampled_from(["gpt2", "llama", "bert"]),
    st.lists(st.tuples(st.sampled_from(zoo.COMPONENTS), st.integers(0, 1)), min_size=2, max_size=2),
    st.sampled_from([(-1, "each"), ([2, 1], "concat"), ("s", "mean"), (None, "mean"), (0, "each")]),
    st.booleans(),
    st.integers(0, 99),
)
@settings(max_examples=40, derandomize=True, deadline=None)
def test_any_job_gives_the_same_losses_on_both_paths(family, places, tokens, classifier, seed):
    rng, (token, across) = random.Random(seed), tokens
    classifier = classifier or family == "bert"
    pool = [
        iv.Batch(sentence(rng), spans={"s": rng.choice([1, [0, 2], slice(1, None), -1])})
        for _ in range(5)
    ]
    labels = range(zoo.CLASSES) if classifier else [" cat", " red dog", " big playing"]
    examples = [
        iv.Example(
            pool[i % 5], dict.fromkeys(names, pool[(i + 1 + i // 5) % 5]), rng.choice(labels)
        )
        for i, names in enumerate(["X", "Y", "XY", "", "X", "Y", "XY", "X"])
    ]
    first = iv.Site(places[0][0], layer=places[0][1], token=token, across=across, dims=slice(8))
    second = iv.Site(places[1][0], layer=places[1][1], token=-2, dims=slice(4, 12))
    bases = {
        first: iv.Rotation(16 if across == "concat" else 8, {"X": 2}, seed=seed),
        second: iv.Rotation(8, {"Y": 2}, seed=seed),
    }
    model = wrap(family, classifier=classifier)
    fit = both_paths(model, iv.Alignment(bases), examples, tolerance=1e-3, lr=1e-3)
    assert fit.plan.fallbacks == {}
    assert "skip_upstream" in fit.plan.shortcuts


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("mistral", {"sliding_window": 3}),
        ("gemma2", {"sliding_window": 3, "final_logit_softcapping": 2.0}),
        ("llama", {"attn_implementation": "eager"}),
    ],
)
def test_other_causal_models_take_every_shortcut_by_dotted_path(family, options):
    site = iv.Site.module("model.layers.0.mlp", token=-2)
    fit = both_paths(wrap(family, **options), align(site), text_examples())
    assert main_shortcuts(fit.plan) == MAIN_SHORTCUTS


@pytest.mark.parametrize(
    ("family", "site"),
    [
        ("gpt2", iv.Site("block_output", layer=2, token=-1)),
        ("gpt2", iv.Site.module("transformer.ln_f", token=-1)),
        ("gpt2", iv.Site.module("lm_head", token=-1, dims=slice(16))),
        ("llama", iv.Site.module("model.embed_tokens", token=1)),
        ("bert", iv.Site.module("bert.pooler")),
    ],
)
def test_sites_at_the_ends_of_a_model(family, site):
    assert "cache_sources" in both_paths(wrap(family), align(site), text_examples()).plan.shortcuts


def test_tokens_that_mix_outside_attention_drop_the_prefix(caplog):
    model = wrap("gpt2")
    model.net.transformer.h[2].mlp.register_forward_hook(lambda module, args, out: out.cumsum(1))
    fit = both_paths(model, align(LAST), text_examples())
    assert main_shortcuts(fit.plan) == ("cache_sources", "skip_upstream", "trim_logits")
    assert "differ from the plain run's" in fit.plan.fallbacks["reuse_prefix"]
    assert "reuse_prefix" in caplog.text
    assert "no reuse_prefix" in str(fit.plan)


def test_a_recurrent_model_runs_every_token():
    site = iv.Site.module("backbone.layers.1", token=-2)
    fit = both_paths(wrap("mamba"), align(site), text_examples())
    assert main_shortcuts(fit.plan) == ("cache_sources", "skip_upstream", "trim_logits")


def test_rotary_angles_that_depend_on_the_batch_drop_the_cache():
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    option = "rope_parameters" if families.VERSION >= (5,) else "rope_scaling"
    model = wrap("llama", max_position_embeddings=4, **{option: rope})
    with pytest.warns(UserWarning, match="context of 4 tokens"):
        plan = train(model, align(LAST), text_examples(20)).plan
    assert "reuse_prefix" not in plan.shortcuts
    assert plan.fallbacks


def test_long_rope_changes_its_angles_at_the_original_length():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    options = {"rope_parameters": rope | {"rope_theta": 100.0}}
    if families.VERSION < (5,):
        options = {"rope_scaling": {"type": rope.pop("rope_type"), **rope}}
    model = wrap("phi3", hidden_size=32, original_max_position_embeddings=4, **options)
    assert model._network.architecture.static_rope_length == 4


def test_hooks_that_are_taken_for_harmless_still_run():
    model = wrap("gpt2")
    clean = train(model, align(LAST), text_examples()).losses
    for block in model.net.transformer.h:
        block.mlp.register_forward_hook(lambda module, args, output: output.roll(1, -1))
    fit = both_paths(model, align(LAST), text_examples())
    assert main_shortcuts(fit.plan) == MAIN_SHORTCUTS
    assert fit.losses != clean


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        torch.manual_seed(0)
        self.a, self.b, self.c = nn.Linear(6, 16), nn.Linear(16, 16), nn.Linear(16, zoo.CLASSES)
        self.act, self.wiring = nn.Tanh(), wiring

    def forward(self, x):
        return self.wiring(self, x)


def faint_residual(net, x):
    early = net.a(x)
    return net.c(net.b(early.tanh()) + 1e-6 * early)


def rare_gate(net, x):
    """No example takes the other branch, so no comparison of logits could find it."""
    early = net.a(x)
    gate = early[:, :1] > 100
    hidden = net.b(early)
    return net.c(torch.where(gate, -hidden, hidden))


def rare_branch(net, x):
    early = net.a(x)
    hidden = net.b(early)
    return net.c(-hidden if early.max().item() > 100 else hidden)


@pytest.mark.parametrize(
    ("wiring", "shortcuts", "dropped"),
    [
        (lambda net, x: net.c(net.act(net.b(net.act(net.a(x))))), 2, []),
        (faint_residual, 1, ["skip_upstream"]),
        (rare_gate, 1, ["skip_upstream"]),
        (rare_branch, 1, ["skip_upstream"]),
        (lambda net, x: net.c(net.b(net.a(x - x.mean(0) / 2))), 0, ["cache_sources"]),
    ],
    ids=["shared activation", "residual round the site", "gate", "branch", "rows that mix"],
)
def test_plain_modules_keep_only_the_shortcuts_that_are_right(wiring, shortcuts, dropped):
    model = iv.IntervenableModel(Wired(wiring))
    fit = both_paths(model, align(iv.Site.module("b")), tensor_examples())
    assert main_shortcuts(fit.plan) == MAIN_SHORTCUTS[:shortcuts]
    assert list(fit.plan.fallbacks) == dropped


def test_a_plain_module_over_sequences_is_scored_at_its_last_token():
    model, site = iv.IntervenableModel(zoo.mlp()), iv.Site.module("2", token=-1)
    examples = tensor_examples(shape=(4, 6))
    ends = [
        dataclasses.replace(e, base=e.base[-1], sources={k: v[-1] for k, v in e.sources.items()})
        for e in examples
    ]
    expected = train(model, align(iv.Site.module("2")), ends).losses
    assert both_paths(model, align(site), examples).losses == pytest.approx(expected, abs=1e-5)
