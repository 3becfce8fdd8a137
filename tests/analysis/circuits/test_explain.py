"""`explain`, against hand-written hooks."""

import itertools
from dataclasses import replace

import pytest
import torch

import intervene as iv
from tests.support import circuits_by_hand as by_hand, helpers, zoo
from tests.support.families import WIDTH
from tests.support.pairs import QUIET, pairs


def uneven(count=4):
    """Sources of other lengths than their bases."""
    examples = pairs(count + 1)
    return [replace(a, sources=b.sources) for a, b in itertools.pairwise(examples)]


def aligned(site, rank=2, width=WIDTH):
    rotation = iv.Rotation(width, {"X": rank}, seed=0)
    return iv.Alignment({site: rotation}), rotation.matrix.detach()[:, :rank]


def output_of(hand, writer, ids):
    """At the last token, up to a bias."""
    if writer[0] != "a":
        where = ("block_input", 0) if writer == "input" else ("mlp_output", int(writer[1:]))
        return hand.stream(*where, ids)[0, -1]
    layer, head = int(writer[1]), int(writer[-1])
    heads, out = hand.at("head_output", layer, ids)[0, -1], hand.place("head_output", layer).module
    output = out((heads * (torch.arange(4) == head)[:, None]).flatten())
    if hand.stack.norms:  # Gemma's
        weight = hand.place("attention_output", layer).module.weight
        return output * (1 + weight) / out(heads.flatten()).square().mean().sqrt()
    return output


@pytest.mark.parametrize("name", ["gpt2", "gpt_neox", "llama", "gemma2"])
def test_writers_and_readers_of_the_stream(name):
    net, examples = by_hand.build(name), uneven()
    alignment, columns = aligned(iv.Site("block_output", layer=1, token=-1))
    model, hand, before = iv.IntervenableModel(net), by_hand.Model(name, net), zoo.state_of(net)
    found = iv.explain(model, alignment, examples, batch_size=3, **QUIET)
    assert zoo.state_of(net) == before

    def difference(read, example):
        return (read(example.sources["X"]) - read(example.base)) @ columns

    wholes = [difference(lambda x: hand.stream("block_output", 1, x)[0, -1], e) for e in examples]
    assert len(found.writers["X"]) == 11
    for writer, share in found.writers["X"].items():
        parts = [difference(lambda x, w=writer: output_of(hand, w, x), e) for e in examples]
        expected = (torch.stack(parts) * torch.stack(wholes)).sum() / torch.stack(
            wholes
        ).norm() ** 2
        assert share == pytest.approx(expected.item(), abs=1e-4)

    def exact(reader, example, whole):
        change = torch.zeros(1, len(example.base), WIDTH)
        change[0, -1] = columns @ whole
        after, plain = (hand.logits(reader, example.base, x) for x in (change, 0 * change))
        return by_hand.difference(after - plain, example).item()

    for reader, effect in found.agreement["X"].exact.items():
        expected = sum(exact(reader, *pair) for pair in zip(examples, wholes, strict=True)) / 4
        assert effect == pytest.approx(expected, abs=1e-4)
    assert len(found.readers["X"]) == 14
    odds = iv.evaluate(model, alignment, examples, metric="log_odds", **QUIET).value
    assert found.effect["X"] == pytest.approx(odds, abs=1e-4)
    assert sum(found.readers["X"].values()) == pytest.approx(odds, abs=0.02)


def test_a_small_swap_has_exact_readers():
    net = by_hand.build("llama")
    weight = net.model.embed_tokens.weight
    weight[5] = weight[4] + 0.003 * torch.randn(WIDTH)
    base, source = torch.tensor([[9, 8, 4, 7], [9, 8, 5, 7]])
    alignment, _ = aligned(iv.Site("block_input", layer=1, token=slice(2, None)), rank=8)
    example = iv.Example(base, {"X": source}, 4, base_label=6)
    found = iv.explain(iv.IntervenableModel(net), alignment, [example], **QUIET)
    assert found.agreement["X"].error < 0.02
    assert not found.flags


@pytest.mark.parametrize(
    ("site", "width", "writers", "first_reader"),
    [
        (iv.Site("embedding_output", token=-1), WIDTH, ["input"], "a0.h0<q>"),
        (iv.Site("mlp_activation", layer=0, token=-1), 24, ["m0"], "a1.h0<q>"),
        (iv.Site("key_output", layer=1, head=1, token=1), 8, ["a1.h2", "a1.h3"], "m1"),
        (iv.Site("head_output", layer=-2, head=3, token=-1), 8, ["a1.h3"], "m1"),
    ],
)
def test_sites_in_a_branch(site, width, writers, first_reader):
    model, (alignment, _) = iv.IntervenableModel(by_hand.build("llama")), aligned(site, 1, width)
    found = iv.explain(model, alignment, uneven(), check=0, **QUIET)
    assert sorted(name for name, x in found.writers["X"].items() if abs(x) > 1e-5) == writers
    every = [
        f"a{n}.h{h}<{x}>" if x != "m" else f"m{n}"
        for n in range(3)
        for x in "qkvm"
        for h in range(4)
    ]
    assert set(found.readers["X"]) == {*every[every.index(first_reader) :], "logits"}
    odds = iv.evaluate(model, alignment, uneven(), metric="log_odds", **QUIET).value
    assert sum(found.readers["X"].values()) == pytest.approx(odds, abs=0.02)


def test_a_mean_over_tokens_shares_out_the_same_change():
    net, examples = by_hand.build("gpt2"), uneven()
    hand = by_hand.Model("gpt2", net)
    alignment, columns = aligned(iv.Site("block_output", layer=0, across="mean"))
    found = iv.explain(iv.IntervenableModel(net), alignment, examples, check=0, **QUIET)

    def changes(component):
        reads = [
            [hand.stream(component, 0, x)[0] for x in (e.sources["X"], e.base)] for e in examples
        ]
        return torch.cat([source.mean(0) - base for source, base in reads]) @ columns

    whole = changes("block_output")
    expected = (changes("mlp_output") * whole).sum() / whole.square().sum()
    assert found.writers["X"]["m0"] == pytest.approx(expected.item(), abs=1e-4)


def test_the_tokens_and_examples_of_a_planted_direction():
    model = helpers.wrap("llama")
    unembedding = model.net.lm_head.weight.data
    unembedding[zoo.WORDS.index("cat")] = 9 * (direction := torch.eye(WIDTH)[3])
    unembedding[zoo.WORDS.index("dog")] = -9 * direction
    site = iv.Site("block_output", layer=1, token=-1)
    alignment = iv.Alignment({site: iv.Rotation.from_matrix(direction[:, None], {"X": 1})})
    examples = [iv.Example(a, {"X": b}, 5) for a, b in zip(zoo.TEXTS, zoo.OTHERS, strict=True)]
    found = iv.explain(model, alignment, examples, **QUIET)
    assert [found.tokens["X"][end][0][0] for end in ("high", "low")] == ["cat", "dog"]
    texts = zoo.TEXTS + zoo.OTHERS
    values = iv.collect(model, texts, {"h": site}, **QUIET)["h"][:, 0, 3].tolist()
    ranked = sorted(zip(texts, values, strict=True), key=lambda pair: pair[1])
    assert dict(found.examples["X"]["low"]) == pytest.approx(dict(ranked[:3]), abs=1e-5)
    assert found.examples["X"]["high"][0][0] == ranked[-1][0]
    assert "high promotes  'cat'" in repr(found)
    assert [len(ax.patches) for ax in found.plot().axes] == [10, 10]


def test_what_cannot_be_traced_says_why():
    site, examples = iv.Site("block_output", layer=1, token=0), helpers.text_examples()
    found = iv.explain(helpers.wrap("bert"), helpers.align(site), examples, **QUIET)
    assert "cannot be split into edges" in found.skipped["X"]
    assert not found.writers
    assert len(found.examples["Y"]["high"]) > 1
    with pytest.raises(iv.InputError, match="nothing to draw"):
        found.plot()

    model, both = helpers.wrap("gpt2"), [e for e in examples if "X" in e.sources]
    found = iv.explain(model, helpers.align(site), both, **QUIET)
    assert (list(found.writers), found.skipped) == (["X"], {"Y": "No example swaps it alone."})
    path = iv.Site.module("transformer.h.0.ln_1", token=0)
    assert "not the residual" in iv.explain(model, helpers.align(path), both, **QUIET).skipped["X"]
    plain = iv.IntervenableModel(zoo.mlp()), helpers.align(iv.Site.module("2"))
    found = iv.explain(*plain, helpers.tensor_examples(), **QUIET)
    assert found.examples["X"]["high"][0][0].startswith("examples[")
    with pytest.raises(iv.InputError, match="fit.alignment"):
        iv.explain(model, site, examples)
