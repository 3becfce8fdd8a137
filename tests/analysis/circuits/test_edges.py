"""Edge scores, against hand-written hooks and their derivatives."""

from dataclasses import replace

import pytest
import torch
import transformers

import intervene as iv
from tests.support import circuits_by_hand as by_hand, families, zoo
from tests.support.pairs import QUIET, pairs

EDGES = [
    *("input->a0.h1<q>", "input->m0", "a0.h2->a1.h1<k>", "a0.h2->a1.h0<k>", "m0->a2.h3<v>"),
    *("a0.h3->a2.h2<q>", "a1.h0->m2", "a1.h1->logits", "m2->logits", "m1->m2"),
]


def close(found, expected, tolerance=2e-4):
    found, expected = (torch.as_tensor(x, dtype=torch.float64) for x in (found, expected))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def mean(values):
    return torch.stack(list(values)).mean()


@pytest.mark.parametrize("name", by_hand.NORMS)
def test_exact_edges_equal_hooks_and_eap_equals_their_derivative(name):
    net, examples = by_hand.build(name), pairs(2)
    model, hand, before = iv.IntervenableModel(net), by_hand.Model(name, net), zoo.state_of(net)
    _, _, is_parallel = by_hand.NORMS[name]
    edges = EDGES if is_parallel else [*EDGES, "a1.h3->m1"]
    exact = iv.patch_edges(model, examples, method="exact", edges=edges, **QUIET).scores
    eap = iv.patch_edges(model, examples, method="eap", gradient="plain", check=0, **QUIET).scores
    close([exact[x] for x in edges], [mean(hand.effect(x, e) for e in examples) for x in edges])
    close([eap[x] for x in edges], [mean(hand.slope(x, e) for e in examples) for x in edges])
    assert min(abs(exact[edge]) for edge in edges[:5]) > 2e-4
    assert ("a1.h3->m1" in eap) == ("a1.h3->m1" in edges)
    assert zoo.state_of(net) == before


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "llama", "gemma2", "mixtral"])
def test_the_edges_of_a_node_sum_to_its_attribution(name):
    model, examples = iv.IntervenableModel(by_hand.build(name)), pairs(4)
    options = {"check": 0, **QUIET}
    scores = iv.patch_edges(model, examples, method="eap", batch_size=3, **options).scores

    def total(node):
        return sum(score for edge, score in scores.items() if edge.startswith(f"{node}->"))

    options["method"] = "attribution"
    heads = iv.patch_heads(model, examples, **options)
    expected = [[total(f"a{layer}.h{head}") for head in range(4)] for layer in range(3)]
    close(heads.values - heads.base, expected)
    for component, nodes in ("mlp_output", ["m0", "m1", "m2"]), ("embedding_output", ["input"]):
        grid = iv.patch_tokens(model, examples, component=component, tokens=[None], **options)
        close(grid.values[:, 0] - grid.base, [*map(total, nodes)])


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_eap_ig_averages_gradients_from_the_source_towards_the_base(name):
    net, (example,) = by_hand.build(name), pairs(1)
    hand, edge = by_hand.Model(name, net), "a0.h2->a1.h1<k>"
    base, source = example.base, example.sources["X"]
    change, slopes = hand.moved("a0.h2", base, source, 1), []
    start, end = (hand.at("block_input", 0, ids) for ids in (source, base))
    for step in range(3):

        def embed(module, args, step=step):
            return (start + step / 3 * (end - start))[:, :, 0], *args[1:]

        with hand.place("block_input", 0).module.register_forward_pre_hook(embed):
            amount = torch.zeros((), requires_grad=True)
            logits = hand.logits("a1.h1<k>", base, amount * change)
            slopes += torch.autograd.grad(by_hand.difference(logits, example), amount)
    found = iv.patch_edges(iv.IntervenableModel(net), [example], steps=3, check=0, **QUIET)
    assert found.method == "eap-ig"
    close(found.scores[edge], mean(slopes))


def test_with_many_steps_the_inputs_edges_sum_to_the_whole_change():
    model = iv.IntervenableModel(by_hand.build("gpt2"))
    found = iv.patch_edges(model, pairs(1), steps=100, check=0, **QUIET)
    total = sum(score for edge, score in found.scores.items() if edge.startswith("input"))
    assert total == pytest.approx(found.source - found.base, rel=0.03)


def test_the_check_holds_both_kinds_of_score_on_its_examples():
    model, examples = iv.IntervenableModel(by_hand.build("gpt2")), pairs(5)
    found = iv.patch_edges(model, examples, method="eap", check=5, **QUIET)
    agreement = found.agreement
    assert [*agreement.exact][:5] == list(found.top(5))
    assert (len(agreement.exact), agreement.examples) == (10, 5)
    exact = iv.patch_edges(model, examples, method="exact", edges=agreement.exact, **QUIET)
    assert exact.agreement is None
    assert agreement.exact == pytest.approx(exact.scores, abs=1e-5)
    assert agreement.approximate == pytest.approx({x: found.scores[x] for x in agreement.exact})
    # The examples of the check count once, like the others.
    partly = iv.patch_edges(model, examples, method="eap", check=2, **QUIET)
    assert partly.scores == pytest.approx(found.scores, abs=1e-5)
    assert partly.agreement.examples == 2


def test_agreement_by_hand():
    scores = {"a": 3.0, "b": 0.0, "c": -4.0}
    good = iv.Agreement(approximate=scores | {"b": 1.0}, exact=scores, largest=2, examples=8)
    bad = replace(good, approximate=scores | {"c": 0.0})
    assert (good.error, bad.error) == (0.2, 0.8)
    assert good.correlation == pytest.approx(25 / (26 * 74 / 3) ** 0.5)
    assert not good.flags
    assert "gives 0 for c, whose exact effect is -4" in bad.flags[0]


@pytest.mark.parametrize("kind", ["lora", "bfloat16", "classifier", "vit", "olmo2"])
def test_other_kinds_of_model(kind):
    """The empty circuit gives the source, which every call checks; and edges sum as they should."""
    examples, tolerance = pairs(), 2e-4
    if kind == "lora":
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules=["k_proj", "o_proj"], init_lora_weights=False)
        net = peft.get_peft_model(by_hand.build("llama"), config)
    elif kind == "bfloat16":
        net, tolerance = by_hand.build("llama").bfloat16(), 0.15
    elif kind == "olmo2":  # its only norms come after the branches
        net = zoo.build("olmo2", num_key_value_heads=4, vocab_size=31)
    else:
        net = families.build("modernbert" if kind == "classifier" else "vit")
        examples = [replace(e, label=0, base_label=1) for e in examples]
    if kind == "vit":
        base, source = families.inputs("vit", 0)["pixel_values"][:2]
        examples = [iv.Example(base, {"X": source}, 0, base_label=1)]
    model = iv.IntervenableModel(net)
    scores = iv.patch_edges(model, examples, method="eap", **QUIET).scores
    grid = iv.patch_heads(model, examples, method="attribution", layers=[0], check=0, **QUIET)
    totals = [sum(x for e, x in scores.items() if e.startswith(f"a0.h{h}->")) for h in range(4)]
    close(totals, grid.values[0] - grid.base, tolerance)
    assert max(map(abs, totals)) > 10 * min(tolerance, 0.01)


def test_answers_of_several_tokens_and_metrics_that_compare_with_the_base():
    model = iv.IntervenableModel(by_hand.build("llama"))
    examples = [replace(e, label=[5, 6, 7], base_label=[8, 9]) for e in pairs()]
    sources = [replace(e, base=e.sources["X"], sources={}) for e in examples]
    on_sources = iv.evaluate(model, None, sources, metric="logit_difference", **QUIET).value
    none = iv.Circuit([]).evaluate(model, examples, **QUIET)
    assert (none.value, none.source) == pytest.approx((on_sources, on_sources), abs=1e-4)
    for method in ("exact", "eap", "eap-ig"):
        options = {"method": method, "edges": EDGES[:3], "check": 0, **QUIET}
        plain = iv.patch_edges(model, examples, **options)
        odds = iv.patch_edges(model, examples, metric="log_odds", **options)
        assert odds.scores == pytest.approx(plain.scores, abs=1e-4)
        assert (odds.base, odds.source) == pytest.approx((0, on_sources - plain.base), abs=1e-4)
    assert iv.patch_edges(model, examples, metric="kl", check=0, **QUIET).source > 0.1


def test_a_function_is_a_metric():
    model, examples = iv.IntervenableModel(by_hand.build("gpt2")), pairs()

    def chance(logits, labels):
        return logits.softmax(-1).gather(1, labels[:, None])[:, 0]

    ours, theirs = (
        iv.patch_edges(model, examples, method="eap", metric=metric, **QUIET).scores
        for metric in ("probability", chance)
    )
    assert theirs == pytest.approx(ours, abs=1e-6)


def test_batches_shrink_to_the_budget(unseen_hooks):
    net, examples, rows = by_hand.build("gpt2"), pairs(12), []
    model, options = (
        iv.IntervenableModel(net),
        {"method": "eap", "gradient": "plain", "check": 0, **QUIET},
    )
    whole = iv.patch_edges(model, examples, **options)
    with net.transformer.wte.register_forward_pre_hook(lambda _, x: rows.append(len(x[0]))):
        small = iv.patch_edges(model, examples, budget=iv.Budget(host=3.5e5), **options)
    assert max(rows) < 12
    assert small.scores == pytest.approx(whole.scores, abs=1e-5)
    with pytest.raises(iv.InputError, match="One example needs"):
        iv.patch_edges(model, examples, budget=iv.Budget(host=1e3), **options)


def falcon():
    return transformers.FalconForCausalLM(transformers.FalconConfig(**families.COMMON))


@pytest.mark.parametrize(
    ("net", "cause"),
    [
        (lambda: families.build("bert"), "is not its input plus"),
        (lambda: families.build("opt", do_layer_norm_before=False), "is not its input plus"),
        (
            lambda: zoo.build("granite", residual_multiplier=0.5, vocab_size=31),
            "is not its input plus",
        ),
        (falcon, "share keys"),
        (lambda: families.build("t5"), "an encoder and a decoder"),
        (lambda: families.build("mamba"), "has no head_output"),
    ],
)
def test_a_stream_that_is_not_a_sum_is_refused(net, cause):
    examples = [replace(e, label=0, base_label=1) for e in pairs()]
    with pytest.raises(iv.SiteError, match=cause):
        iv.patch_edges(iv.IntervenableModel(net()), examples, **QUIET)


def test_an_input_that_goes_around_the_stream_is_refused():
    net, seen = by_hand.build("gpt2"), []
    net.transformer.wte.register_forward_hook(lambda m, args, x: seen.append(x))
    net.transformer.ln_f.register_forward_hook(lambda m, args, x: x + seen[-1])
    with pytest.raises(iv.SiteError, match="something else carries the input"):
        iv.patch_edges(iv.IntervenableModel(net), pairs(), **QUIET)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "eap_ig"}, "Did you mean 'eap-ig'"),
        ({"edges": ["a0.h1->a1.h2"]}, "not an edge's name"),
        ({"edges": "m0->logits"}, "a list of names"),
        ({"edges": []}, "edges is empty"),
        ({"edges": ["m7->logits"]}, "has no m7"),
        ({"edges": ["m1->a1.h0<q>"]}, "m1 does not come before"),
        ({"metric": "accuracy"}, "accuracy has no gradient"),
        ({"metric": "kl", "method": "eap"}, "its gradient is zero"),
        ({"metric": lambda x, y: (x.argmax(1) == y).float()}, "has no gradient"),
        ({"metric": ["kl", "probability"]}, "one metric"),
        ({"steps": 0}, "steps"),
        ({"check": -1}, "check"),
    ],
)
def test_bad_arguments(options, cause):
    net = by_hand.build("gpt2")
    before = zoo.state_of(net)
    with pytest.raises(iv.InputError, match=cause):
        iv.patch_edges(iv.IntervenableModel(net), pairs(), **options, **QUIET)
    assert zoo.state_of(net) == before


def test_a_pair_needs_one_length():
    first, second = pairs(2)
    with pytest.raises(iv.InputError, match=r"\[1\].base has 5 tokens and its source has 4"):
        iv.patch_edges(
            iv.IntervenableModel(by_hand.build("gpt2")),
            [first, replace(second, sources=first.sources)],
        )


def test_grouped_keys_under_one_norm_give_the_edges_of_the_same_model_ungrouped():
    def olmo(shared):
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": shared}
        config = transformers.Olmo2Config(vocab_size=64, eos_token_id=2, **sizes, **heads)
        return transformers.Olmo2ForCausalLM(config).eval()

    torch.manual_seed(0)
    grouped, ungrouped = olmo(2), olmo(4)
    weights = {name: torch.randn_like(x) / 2 for name, x in grouped.state_dict().items()}
    grouped.load_state_dict(weights)
    for name, x in weights.items():
        if name.split(".")[-2] in ("k_proj", "v_proj", "k_norm"):
            weights[name] = x.unflatten(0, (2, -1)).repeat_interleave(2, 0).flatten(0, 1)
    ungrouped.load_state_dict(weights)
    found, expected = (
        iv.patch_edges(iv.IntervenableModel(net), pairs(2), method="eap", **QUIET)
        for net in (grouped, ungrouped)
    )
    assert found.scores == pytest.approx(expected.scores, abs=1e-4)
    assert found.agreement.exact == pytest.approx(expected.agreement.exact, abs=1e-4)
