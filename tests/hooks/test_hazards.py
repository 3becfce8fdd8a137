"""Faults that hooking libraries are prone to, each with its right result."""

import collections
import gc
import threading
import weakref

import accelerate
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import BaseModelOutput

import intervene as iv
from tests.support import zoo
from tests.support.helpers import (
    MAIN_SHORTCUTS,
    align,
    both_paths,
    main_shortcuts,
    tensor_examples,
    text_examples,
    train,
    wrap,
)

SHORT_AND_LONG = ["the cat", "a dog ran under tree"]
LAST = iv.Site("block_output", layer=1, token=-1)


@pytest.mark.parametrize("form", ["text", "tensors"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_padded_rows_give_what_they_give_alone(family, side, form):
    tokenizer = zoo.tokenizer(padding_side=side)
    model = iv.IntervenableModel(zoo.build(family), tokenizer=tokenizer)

    def batch(texts):
        if form == "text":
            return texts
        inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
        if family in ("gpt2", "bert"):
            inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        return inputs

    read = {"h": iv.Site("block_output", layer=2, token=[0, -1])}
    sources = SHORT_AND_LONG[::-1]
    together = model(batch(SHORT_AND_LONG), [iv.Swap(LAST, batch(sources))], read=read).reads["h"]
    for row in range(2):
        alone = model(SHORT_AND_LONG[row], [iv.Swap(LAST, sources[row])], read=read).reads["h"]
        assert_close(together[row], alone[0], atol=1e-4, rtol=1e-4)
    assert tokenizer.padding_side == side


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_left_padding_shifts_no_positions(family):
    model, read = wrap(family), {"last": iv.Site("block_output", layer=1, token=-1)}
    inputs = model.tokenizer(SHORT_AND_LONG, padding=True, padding_side="left", return_tensors="pt")
    alone = [model(text, read=read).reads["last"] for text in SHORT_AND_LONG]
    torch.testing.assert_close(model(inputs, read=read).reads["last"], torch.cat(alone))


def test_padding_without_a_mask_warns():
    model = wrap("gpt2")
    with pytest.warns(UserWarning, match="no attention_mask"):
        model(model.tokenizer(SHORT_AND_LONG, padding=True, return_tensors="pt")["input_ids"])


def test_each_row_swaps_its_own_dimension():
    model = iv.IntervenableModel(nn.Sequential(nn.Identity()))
    edits = [iv.Swap(iv.Site.module("0", dims=i), torch.ones(2, 2), rows=[i]) for i in range(2)]
    assert model(torch.zeros(2, 2), edits).output.tolist() == [[1, 0], [0, 1]]


Pair = collections.namedtuple("Pair", ["x", "aux"])
FORMS = {
    "tensor": (lambda x, aux: x, lambda out: (out, None)),
    "tuple": (lambda x, aux: (x, aux), lambda out: out),
    "list": (lambda x, aux: [x, aux], lambda out: out),
    "named": (Pair, lambda out: (out.x, out.aux)),
    "mapping": (lambda x, aux: {"x": x, "aux": aux}, lambda out: (out["x"], out["aux"])),
    "model_output": (
        lambda x, aux: BaseModelOutput(last_hidden_state=x, attentions=aux),
        lambda out: (out.last_hidden_state, out["attentions"]),
    ),
}


class Inner(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.pack = pack

    def forward(self, hidden, aux):
        return self.pack(2 * hidden, aux)


class Outer(nn.Module):
    def __init__(self, pack, by_keyword):
        super().__init__()
        self.inner, self.by_keyword = Inner(pack), by_keyword

    def forward(self, x, aux):
        return self.inner(aux=aux, hidden=x) if self.by_keyword else self.inner(x, aux)


@pytest.mark.parametrize(("side", "value"), [("output", 3), ("input", 4)])
@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_any_return_form_and_call_style(form, by_keyword, side, value):
    pack, unpack = FORMS[form]
    x, aux = torch.ones(3, 4), torch.randn(3, 4)
    edits = [iv.Add(iv.Site.module("inner", side=side), 1.0)]
    output = iv.IntervenableModel(Outer(pack, by_keyword))((x, aux), edits).output
    assert type(output) is type(pack(x, aux))
    edited, kept = unpack(output)
    assert torch.equal(edited, torch.full((3, 4), float(value)))
    assert kept is (None if form == "tensor" else aux)
    assert torch.equal(x, torch.ones(3, 4))


@pytest.mark.parametrize("by_keyword", [False, True])
@pytest.mark.parametrize(("side", "key"), [("output", 1), ("input", 1), ("input", "aux")])
def test_key_picks_another_tensor(side, key, by_keyword):
    model = iv.IntervenableModel(Outer(Pair, by_keyword))
    edits = [iv.Zero(iv.Site.module("inner", side=side, key=key))]
    output = model((torch.ones(1, 2), torch.ones(1, 2)), edits).output
    assert (output.x.tolist(), output.aux.tolist()) == ([[2, 2]], [[0, 0]])


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_edit_that_raises_leaves_the_model_clean(error):
    model = wrap("gpt2")
    fired = []
    model.net.transformer.h[1].register_forward_hook(lambda *args: fired.append(1))
    clean, before = model(zoo.TEXTS).output.logits, zoo.state_of(model.net)

    def fail(features):
        raise error("from the edit")

    with pytest.raises(error, match="from the edit"):
        model(zoo.TEXTS, [iv.Zero(iv.Site("embedding_output")), iv.Apply(LAST, fail)])
    assert zoo.state_of(model.net) == before
    fired.clear()
    assert torch.equal(model(zoo.TEXTS).output.logits, clean)
    assert fired == [1]


@pytest.mark.parametrize("fail_at", [None, 1, 3, 5, 8])
@pytest.mark.usefixtures("unseen_hooks")
def test_training_leaves_the_model_as_it_was(fail_at):
    model = wrap("gpt2")
    model.net.train()
    model.net.transformer.h[0].eval()
    model.net.transformer.wpe.weight.requires_grad_(False)
    calls = []

    def interrupt(*args):
        calls.append(1)
        if len(calls) == fail_at:
            raise KeyboardInterrupt

    model.net.lm_head.register_forward_hook(interrupt)
    before = zoo.state_of(model.net)
    if fail_at:
        with pytest.raises(KeyboardInterrupt):
            train(model, align(LAST), text_examples())
    else:
        assert main_shortcuts(train(model, align(LAST), text_examples()).plan) == MAIN_SHORTCUTS
    assert zoo.state_of(model.net) == before


@pytest.mark.parametrize("job", ["call", "failing call", "train"])
def test_no_activation_outlives_its_run_without_garbage_collection(job):
    model, alignment, refs = wrap("gpt2"), align(LAST), []

    def watch(x):
        refs.append(weakref.ref(x))
        return x

    for block in model.net.transformer.h:
        block.mlp.register_forward_hook(lambda module, args, output: watch(output))
        block.register_forward_pre_hook(lambda module, args: (watch(args[0]), *args[1:]))
    edits = [*alignment.swaps({"X": zoo.OTHERS}), iv.Apply(LAST, watch)]
    gc.collect()
    gc.disable()
    try:
        for _ in range(2 if job == "train" else 50):
            if job == "call":
                model(zoo.TEXTS, edits, read={"h": LAST})
            elif job == "train":
                train(model, alignment, text_examples())
            else:
                try:  # noqa: SIM105
                    model(zoo.TEXTS, [*edits, iv.Zero(iv.Site("mlp_input", layer=2, token=99))])
                except iv.SiteError:
                    pass
        assert len(refs) > 50
        assert sum(ref() is not None for ref in refs) == 0
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_the_model_keeps_its_dtype_and_the_rotation_stays_float32(family, dtype):
    model = wrap(family)
    model.net.to(dtype)
    before = zoo.state_of(model.net)
    fit = both_paths(model, align(LAST), text_examples(), tolerance=0.1)
    assert fit.plan.fallbacks == {}
    assert fit.alignment[LAST].matrix.dtype == torch.float32
    result = model(zoo.TEXTS, fit.alignment.swaps({"X": zoo.OTHERS}), read={"h": LAST})
    assert result.output.logits.dtype == result.reads["h"].dtype == dtype
    assert zoo.state_of(model.net) == before


class Int8Linear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        weight = torch.randint(-100, 100, (inputs, outputs), dtype=torch.int8)
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x):
        return x @ self.weight.to(x.dtype) / 200


def test_integer_weights():
    torch.manual_seed(0)
    net = nn.Sequential(Int8Linear(6, zoo.WIDTH), nn.Tanh(), Int8Linear(zoo.WIDTH, zoo.CLASSES))
    site, before = iv.Site.module("0"), zoo.state_of(net)
    fit = both_paths(iv.IntervenableModel(net), align(site), tensor_examples(), epochs=10)
    assert fit.history[-1]["loss"] < fit.history[0]["loss"]
    assert fit.alignment[site].matrix.dtype == torch.float32
    assert zoo.state_of(net) == before


def gradients(model, base, source, site):
    """Of a swap, a steering vector and a read, for their own parameters and for the model's."""
    rotation = iv.Rotation(zoo.WIDTH, {"X": 3}, seed=0)
    vector = torch.linspace(-2, 2, zoo.WIDTH).requires_grad_()
    edits = [iv.Swap(site, source, subspace=rotation["X"]), iv.Add(site, vector)]
    model.net.zero_grad()
    torch.manual_seed(0)
    result = model(base, edits, read={"h": site})
    logits = getattr(result.output, "logits", result.output)
    (logits.sin().sum() + result.reads["h"].sin().sum()).backward()
    model_gradients = [p.grad.clone() for p in model.net.parameters() if p.grad is not None]
    return logits, rotation.weight.grad, vector.grad, model_gradients


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("component", ["block_input", "mlp_input", "block_output"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_gradient_checkpointing(family, component, reentrant):
    model, site = wrap(family), iv.Site(component, layer=1, token=1)
    model.net.train()
    expected = gradients(model, zoo.TEXTS, zoo.OTHERS, site)
    model.net.gradient_checkpointing_enable({"use_reentrant": reentrant})
    before, calls = zoo.state_of(model.net), []
    with zoo.hooked(*zoo.place(model.net, "mlp_activation", 2), lambda x: calls.append(1) or x):
        assert_close(gradients(model, zoo.TEXTS, zoo.OTHERS, site), expected, atol=1e-4, rtol=1e-4)
    assert len(calls) == 2  # the block without an edit is still recomputed
    assert zoo.state_of(model.net) == before


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.depth, self.reentrant = zoo.mlp(), 0, False

    def forward(self, x, depth=None):
        depth = self.depth if depth is None else depth
        if not depth:
            return self.body(x)
        return checkpoint(self.forward, x.cos(), depth - 1, use_reentrant=self.reentrant)


@pytest.mark.parametrize("depth", [1, 2])
def test_checkpointing_in_a_plain_module(depth):
    model, site = iv.IntervenableModel(Checkpointed()), iv.Site.module("body.2")
    base, source = torch.randn(2, 3, 6)
    inner = (base.cos(), source.cos()) if depth == 1 else (base.cos().cos(), source.cos().cos())
    expected = gradients(model, *inner, site)
    model.net.depth = depth
    assert_close(gradients(model, base, source, site), expected)
    assert torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def test_a_reentrant_checkpoint_in_a_plain_module_is_refused():
    model, edits = iv.IntervenableModel(Checkpointed()), [iv.Zero(iv.Site.module("body.2"))]
    model.net.depth, model.net.reentrant = 1, True
    with pytest.raises(iv.SiteError, match="use_reentrant=False"):
        model(torch.randn(3, 6, requires_grad=True), edits)


@pytest.mark.parametrize("component", ["mlp_input", "block_output"])
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_layers_offloaded_by_accelerate(family, component, tmp_path):
    model, site = wrap(family), iv.Site(component, layer=1, token=-1)
    expected = gradients(model, zoo.TEXTS, zoo.OTHERS, site)[:3]
    losses = train(model, align(site), text_examples()).losses

    net = zoo.build(family)
    blocks = "transformer.h" if family == "gpt2" else "model.layers"
    device_map = {name: "cpu" for name, _ in net.named_children() if name != blocks.split(".")[0]}
    for name, _ in net.base_model.named_children():
        device_map[f"{blocks.split('.')[0]}.{name}"] = "cpu"
    del device_map[blocks]
    device_map |= {f"{blocks}.0": "disk", f"{blocks}.1": "disk", f"{blocks}.2": "cpu"}
    accelerate.dispatch_model(net, device_map, offload_dir=tmp_path)
    assert all(p.is_meta for p in net.get_submodule(f"{blocks}.1").parameters())

    offloaded, before = iv.IntervenableModel(net, tokenizer=model.tokenizer), zoo.state_of(net)
    fit = train(offloaded, align(site), text_examples())
    assert main_shortcuts(fit.plan) == MAIN_SHORTCUTS
    assert_close(torch.tensor(fit.losses), torch.tensor(losses))  # to float32's precision
    assert zoo.state_of(net) == before
    assert_close(gradients(offloaded, zoo.TEXTS, zoo.OTHERS, site)[:3], expected)


def test_hidden_states_report_edited_values():
    model, options = wrap("gpt2"), {"output_hidden_states": True}
    model(zoo.TEXTS[0], forward_kwargs=options)  # this installs transformers' lasting hooks
    states = model(zoo.TEXTS[0], [iv.Zero(LAST)], forward_kwargs=options).output.hidden_states
    assert not states[2][0, -1].any()
    assert states[2][0, -2].all()


def test_another_thread_does_not_see_an_edit():
    model, x, seen = iv.IntervenableModel(zoo.mlp()), torch.randn(3, 6), []

    def meanwhile(features):
        thread = threading.Thread(target=lambda: seen.append(model.net(x)))
        thread.start()
        thread.join()
        return features

    edits = [iv.Apply(iv.Site.module("0"), meanwhile), iv.Zero(iv.Site.module("2"))]
    assert not torch.equal(model(x, edits).output, model.net(x))
    assert torch.equal(seen[0], model.net(x))


def test_in_place_modules_alter_neither_reads_nor_values():
    model, x, site = iv.IntervenableModel(zoo.mlp()), torch.randn(3, 6), iv.Site.module("0")
    assert torch.equal(model(x, read={"h": site}).reads["h"], model.net[0](x))
    value = -torch.ones(3, zoo.WIDTH)
    model(x, [iv.Set(site, value)])
    assert (value == -1).all()
