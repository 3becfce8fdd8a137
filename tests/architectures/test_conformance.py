"""Every component of every supported family, against hand-written hooks.

`python -m tests.architectures.test_conformance` rewrites the support table in the docs.
"""

import functools
import re
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support import families
from tests.support.families import FAMILIES, HEADS, activation, hooked, inputs, places
from tests.support.helpers import first_step

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "models.md"
LAYER, TOKEN, HEAD = 1, -2, 1
STACKS = [
    pytest.param(name, stack, id="-".join(filter(None, [name, stack.name])))
    for name, family in FAMILIES.items()
    for stack in family.stacks
]
close = functools.partial(assert_close, atol=2e-5, rtol=1e-4)


def components(net, stack):
    names = list(places(net, stack, LAYER))
    if stack.attention:
        names.append("attention_weights")
    if stack.cross:
        names.append("cross_attention_weights")
    return names


@pytest.mark.parametrize(("name", "stack"), STACKS)
def test_reads_and_swaps(name, stack):
    net, base, source = families.build(name), inputs(name, 0), inputs(name, 1)
    model = iv.IntervenableModel(net)
    offered = {
        s.component: w
        for s, w in model.sites().items()
        if (s.layer, s.stack) == (LAYER, stack.name)
    }
    for elsewhere in "block_middle", "router_weights", "expert_output", "recurrent_state":
        offered.pop(elsewhere, None)  # the tests of autoencoders, experts and hybrids cover these
    assert sorted(offered) == sorted(components(net, stack))
    with torch.no_grad():
        clean = net(**base).logits
        assert torch.equal(model(base).output.logits, clean)
        first = iv.Site("embedding_output", stack=stack.name)
        found = model(base, read={"x": first}).reads["x"]
        assert torch.equal(
            found, activation(net, places(net, stack, 0)["block_input"], base)[:, :, 0]
        )

        for component, place in places(net, stack, LAYER).items():
            whole = iv.Site(component, layer=LAYER, stack=stack.name)
            in_base, in_source = (activation(net, place, x) for x in (base, source))
            result = model(base, [iv.Swap(whole, base)], read={"x": whole})
            assert torch.equal(result.output.logits, clean), component
            assert torch.equal(result.reads["x"], in_base.flatten(2)), component
            assert offered[component] == in_base[0, 0].numel()

            head = HEAD if place.split else None
            assert head is None or model.heads(whole) == in_base.shape[2]
            site = iv.Site(component, layer=LAYER, token=TOKEN, head=head, stack=stack.name)
            index = slice(None), TOKEN, head or 0
            with hooked(place, lambda x, i=index, values=in_source: x[i].copy_(values[i])):
                expected = net(**base).logits
            close(model(base, [iv.Swap(site, source)]).output.logits, expected, msg=component)
            assert not torch.allclose(expected, clean, atol=1e-4), component


@pytest.mark.parametrize("backend", ["eager", None])
@pytest.mark.parametrize(("name", "stack"), [p for p in STACKS if p.values[1].attention])
def test_attention_weights(name, stack, backend):
    """Reads match the weights that the model reports, and a swap matches new weights x values."""
    net, base, source = families.build(name, backend), inputs(name, 0), inputs(name, 1)
    model, eager = iv.IntervenableModel(net), families.build(name, "eager")
    if name == "gemma2":  # its two backends differ: only one caps the scores
        net, eager = (
            families.build(name, b, attn_logit_softcapping=None) for b in (backend, "eager")
        )
        model = iv.IntervenableModel(net)
    for prefix in ("", "cross_")[: 1 + bool(stack.cross)]:
        key = f"{prefix or (stack.name + '_' if stack.name else '')}attentions"
        with torch.no_grad():
            in_base, in_source = (
                eager(**x, output_attentions=True)[key][LAYER] for x in (base, source)
            )
            clean, where = net(**base).logits, places(net, stack, LAYER)
            whole = iv.Site(f"{prefix}attention_weights", layer=LAYER, stack=stack.name)
            result = model(base, [iv.Swap(whole, base)], read={"w": whole})
            assert torch.equal(result.output.logits, clean)
            close(result.reads["w"], in_base.transpose(1, 2).flatten(2))

            values = activation(net, where[f"{prefix}value_output"], base)
            mixed = in_source[:, HEAD, TOKEN, None] @ values[:, :, HEAD * values.shape[2] // HEADS]
            with hooked(
                where[f"{prefix}head_output"], lambda x, m=mixed: x[:, TOKEN, HEAD].copy_(m[:, 0])
            ):
                expected = net(**base).logits
            site = iv.Site(whole.component, layer=LAYER, token=TOKEN, head=HEAD, stack=stack.name)
            close(model(base, [iv.Swap(site, source)]).output.logits, expected)
            assert not torch.allclose(expected, clean, atol=1e-4)


@pytest.mark.parametrize(("name", "stack"), STACKS)
@pytest.mark.slow
def test_das_saving_and_loading(name, stack, tmp_path):
    net, base, source = families.build(name), inputs(name, 0), inputs(name, 1)
    model = iv.IntervenableModel(net)
    rows = [
        [{key: value[row] for key, value in x.items()} for x in (base, source)] for row in range(3)
    ]
    examples = [iv.Example(b, {"X": s}, row % 2) for row, (b, s) in enumerate(rows)]
    for component in components(net, stack):
        site = iv.Site(component, layer=LAYER, token=TOKEN, stack=stack.name)
        width = model(base, read={"x": site}).reads["x"].shape[2]
        alignment = iv.Alignment({site: iv.Rotation(width, {"X": 3}, seed=0)})
        *tuned, plan = first_step(model, alignment, examples)
        *plain, _ = first_step(model, alignment, examples, replay=False)
        close(tuned, plain, msg=component)
        assert "cache_sources" in plan.shortcuts
        assert not plan.fallbacks or name == "t5", (component, plan.fallbacks)

        alignment.save_pretrained(tmp_path, model=model)
        loaded = iv.Alignment.from_pretrained(tmp_path, model=model)
        assert loaded.sites == (site,)
    sites = [
        iv.Site(c, layer=n, token=TOKEN, stack=stack.name)
        for c in ("block_input", site.component)
        for n in (0, LAYER)
    ]
    options = {"sites": sites, "seeds": [0, 1], "epochs": 2, "lr": 1e-3, "progress": False}
    tuned, plain = (
        iv.sweep_das(model, examples, examples, replay=r, **options) for r in (True, False)
    )
    close(*([fit.losses for fit in sweep.fits] for sweep in (tuned, plain)))
    assert not tuned.fit().plan.fallbacks or name == "t5", tuned.fit().plan.fallbacks

    before, after = (model(base, a.swaps({"X": source})).output.logits for a in (alignment, loaded))
    assert torch.equal(before, after)


def support_table():
    groups = {
        "attention": "attention_output",
        "heads": "head_output",
        "weights": "attention_weights",
        "cross-attention": "cross_head_output",
        "MLP": "mlp_output",
        "MLP activation": "mlp_activation",
        "mixer": "mixer_output",
    }
    lines = [
        f"| `model_type` | `stack=` | {' | '.join(groups)} |",
        "|---" * (2 + len(groups)) + "|",
    ]
    for name, family in FAMILIES.items():
        net = families.build(name)
        tested = {component for stack in family.stacks for component in components(net, stack)}
        stacks = ", ".join(stack.name for stack in family.stacks if stack.name)
        marks = ["yes" if component in tested else "" for component in groups.values()]
        lines.append(f"| {name} | {stacks} | {' | '.join(marks)} |")
    return "\n".join(lines) + "\n"


def test_the_docs_list_what_is_tested():
    assert support_table() in PAGE.read_text("utf-8")


if __name__ == "__main__":
    page = re.sub(r"\| `model_type` .*\n(\|.*\n)*", support_table(), PAGE.read_text("utf-8"))
    PAGE.write_text(page, "utf-8")
