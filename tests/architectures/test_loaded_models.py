"""Models as people load them: wrapped, adapted, quantised, compiled or of an unknown family."""

import contextlib

import accelerate
import peft
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import intervene as iv
from intervene.architectures.families import FAMILIES
from tests.support import families, zoo
from tests.support.generation import GREEDY, PROMPTS, VECTOR, site
from tests.support.helpers import (
    MAIN_SHORTCUTS,
    align,
    both_paths,
    main_shortcuts,
    text_examples,
)
from tests.support.loaded_models import adapted, quantised

BASE, SOURCE = families.inputs("llama", 0), families.inputs("llama", 1)
LLAMA = families.FAMILIES["llama"].stacks[0]


def offloaded(net, folder):
    layers = {f"model.layers.{n}": "disk" for n in (1, 2)}
    rest = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    return accelerate.dispatch_model(
        net, dict.fromkeys(rest, "cpu") | layers, main_device="cpu", offload_dir=folder
    )


def compiled(net, folder):
    wrapped = torch.compile(net, backend="eager")
    wrapped(**BASE)  # traced before any hook exists
    return wrapped


LOADERS = {
    "bfloat16": lambda net, folder: net.bfloat16(),
    "float16": lambda net, folder: net.half(),
    "adapter": adapted,
    "4-bit": quantised,
    "offloaded": offloaded,
    "compiled": compiled,
}


@pytest.mark.slow
@pytest.mark.parametrize("how", LOADERS)
def test_swaps_generation_and_das(how, tmp_path):
    net = LOADERS[how](families.build("llama"), tmp_path)
    model = iv.IntervenableModel(net, tokenizer=zoo.tokenizer())
    assert model.net is net
    plain = next(m for m in net.modules() if isinstance(m, transformers.LlamaForCausalLM))
    where = families.places(plain, LLAMA, 1)["value_output"]
    theirs = families.activation(plain, where, SOURCE)
    with families.hooked(where, lambda x: x[:, -2, 1].copy_(theirs[:, -2, 1])):
        expected = plain(**BASE).logits
    assert not torch.equal(expected, plain(**BASE).logits)
    by_path = iv.Site.module("model.layers.1.self_attn.v_proj", token=-2, dims=slice(8, 16))
    for edited_site in (site(-2, "value_output", head=1), by_path):
        assert torch.equal(model(BASE, iv.Swap(edited_site, SOURCE)).output.logits, expected)
        with model.editing(iv.Swap(edited_site, SOURCE)):
            assert torch.equal(net(**BASE).logits, expected)

    ids, edit = BASE["input_ids"], iv.Add(site(None), VECTOR)
    with zoo.hooked(plain.model.layers[1], "output", lambda x: (x + VECTOR).to(x.dtype)):
        expected = plain.generate(ids, **GREEDY)
    assert torch.equal(model.generate(BASE, edit, **GREEDY).output, expected)
    with model.editing(edit):
        assert torch.equal(net.generate(input_ids=ids, **GREEDY), expected)

    tolerance = 0.1 if "16" in how else 1e-4
    fit = both_paths(model, align(site(-1)), text_examples(), tolerance)
    assert main_shortcuts(fit.plan) == MAIN_SHORTCUTS
    torch.compiler.reset()


def test_4_bit_weights_are_kept_from_a_kernel_without_gradients(tmp_path):
    found = []
    for repack in (False, True):
        net = quantised(families.build("llama"), tmp_path, repack)
        model = iv.IntervenableModel(net, tokenizer=zoo.tokenizer())
        model(BASE)
        model.generate(BASE, **GREEDY)
        vector = VECTOR.clone().requires_grad_()
        model(BASE, iv.Add(site(-1), vector)).output.logits.sin().sum().backward()
        found.append([vector.grad, both_paths(model, align(site(-1)), text_examples()).losses])
    assert_close(*found)

    layer = net.model.layers[2].mlp.down_proj
    assert layer.support_avx512bf16_for_cpu
    layer.weight.quant_state.packing_format_for_cpu = True
    with pytest.raises(iv.InputError, match="repacked .* Load the model again"):
        model(BASE, iv.Add(site(-1), vector))


@contextlib.contextmanager
def process_group(folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/group", rank=0, world_size=1)
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()


def test_distributed_data_parallel(tmp_path):
    bare = iv.IntervenableModel(families.build("llama"), tokenizer=zoo.tokenizer())
    edit = iv.Swap(site(-1), SOURCE)
    bare(BASE, edit).output.logits.sum().backward()
    with process_group(tmp_path):
        net = nn.parallel.DistributedDataParallel(families.build("llama"))
        model = iv.IntervenableModel(net, tokenizer=zoo.tokenizer())
        losses = both_paths(model, align(site(-1)), text_examples()).losses
        for _ in range(2):  # DDP objects in the second step if the first was left unfinished
            net.zero_grad()
            model(BASE, edit).output.logits.sum().backward()
        assert model.generate(PROMPTS, **GREEDY).tokens == bare.generate(PROMPTS, **GREEDY).tokens
    assert_close([p.grad for p in net.parameters()], [p.grad for p in bare.net.parameters()])
    assert losses == both_paths(bare, align(site(-1)), text_examples()).losses


def test_virtual_tokens_are_refused_rather_than_miscounted():
    config = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    model = iv.IntervenableModel(peft.get_peft_model(families.build("llama"), config))
    with pytest.raises(iv.SiteError, match="7 positions .* 5 tokens"):
        model(BASE, iv.Zero(site(0)))


def renamed():
    """Llama under another name, with blocks that no alias finds."""
    net = families.build("llama")
    net.config.model_type = "novel"
    net.model.stages = net.model._modules.pop("layers")
    vars(net.model)["layers"] = net.model.stages
    return net


def test_an_unknown_family_works_by_path_and_can_be_registered(monkeypatch):
    monkeypatch.setitem(FAMILIES, "novel", type(FAMILIES["llama"])())
    model, edit = iv.IntervenableModel(renamed()), iv.Zero(site(0, "head_output", head=1))
    with pytest.raises(iv.SiteError, match=r"iv.Site.module\(path\).*iv.register_family"):
        model(BASE, edit)
    path = iv.Site.module(
        "model.stages.1.self_attn.o_proj", side="input", token=0, dims=slice(8, 16)
    )
    expected = model(BASE, iv.Zero(path)).output.logits
    iv.register_family("novel", blocks="stages")
    assert torch.equal(iv.IntervenableModel(renamed())(BASE, edit).output.logits, expected)
    with pytest.raises(iv.InputError, match="no part 'block'. Did you mean 'blocks'"):
        iv.register_family("novel", block="stages")


def test_a_fused_projection_of_unknown_order_is_not_guessed(monkeypatch):
    monkeypatch.setitem(FAMILIES, "gpt_neox", type(FAMILIES["llama"])())
    with pytest.raises(iv.SiteError, match="no such component was found.*head_output"):
        iv.IntervenableModel(families.build("gpt_neox"))(BASE, iv.Zero(site(0, "key_output")))


@pytest.mark.parametrize(
    ("name", "where", "message"),
    [
        ("llama", site(0, "key_output", head=2), "head index 2 is out of range for 2 heads"),
        ("llama", site(0, head=0), "has no heads"),
        ("llama", site(0, "key_output", head=1, dims=8), "out of range for width 8"),
        ("llama", site(0, stack="encoder"), "with stack='text'"),
        ("mixtral", site(0, "mlp_activation"), "no such component was found"),
        ("t5", site(0), "stack='encoder' or stack='decoder'"),
        ("t5", site(0, "cross_head_output", stack="encoder"), "no such component was found"),
    ],
)
def test_refusals(name, where, message):
    with pytest.raises(iv.SiteError, match=message):
        iv.IntervenableModel(families.build(name))(families.inputs(name, 0), iv.Zero(where))


def test_a_backend_that_forms_no_weights_is_refused(monkeypatch):
    def linear(module, query, key, value, *args, **kwargs):
        return query.transpose(1, 2), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", linear)
    with pytest.raises(iv.SiteError, match="never forms its weights"):
        iv.IntervenableModel(families.build("llama"))(
            BASE, read={"w": site(0, "attention_weights")}
        )


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("backend", ["eager", "sdpa"])
def test_attention_weights_of_padded_rows(backend, side):
    tokenizer = zoo.tokenizer(padding_side=side)
    model = iv.IntervenableModel(families.build("llama", backend), tokenizer=tokenizer)
    weights = site(-1, "attention_weights", head=[3, 0])
    read = {"w": site(-1, "attention_weights", head=0), "y": iv.Site.module("lm_head", token=-1)}
    edits = [iv.Add(weights, 0.5), iv.Zero(site(-1, "attention_weights", dims=1))]
    found = model(tokenizer(PROMPTS, padding=True, return_tensors="pt"), edits, read=read).reads
    alone = model(PROMPTS[1], edits, read=read).reads
    assert_close(found["y"][1:], alone["y"], atol=1e-4, rtol=1e-4)
    assert_close(found["w"][1:], nn.functional.pad(alone["w"], (0, 2)))
    last_key = iv.Zero(site(-1, "attention_weights", dims=-1))
    found, alone = (model(x, last_key, read=read).reads for x in (PROMPTS, PROMPTS[1]))
    assert_close(found["y"][1:], alone["y"], atol=1e-4, rtol=1e-4)
    assert found["w"][0, 0, -1] == found["w"][1, 0, -3] == 0 < found["w"][1, 0, 0]


@pytest.mark.parametrize(
    ("name", "path"),
    [("opt", "model.decoder.layers.1.fc1"), ("mixtral", f"model.layers.1.{families.EXPERTS}.gate")],
)
def test_flattened_activations_by_path(name, path):
    net, seen = families.build(name), []
    net.get_submodule(path).register_forward_hook(lambda m, args, output: seen.append(args[0]))
    where = iv.Site.module(path, side="input", token=-2)
    found = iv.IntervenableModel(net)(BASE, read={"x": where}).reads["x"]
    assert torch.equal(found[:, 0], seen[0].reshape(3, 5, -1)[:, -2])


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_an_encoder_decoder_takes_text_and_answers_of_several_tokens(name):
    model = iv.IntervenableModel(net := families.build(name), tokenizer=zoo.tokenizer())
    answers, seen = ["big red cat", "dog"], []
    examples = [iv.Example(p, {}, a) for p, a in zip(PROMPTS, answers, strict=True)]

    def metric(logits, labels):
        seen.append(logits)
        return labels >= 0

    iv.evaluate(model, align(site(-1, stack="encoder")), examples, metric=metric, progress=False)
    expected = [
        net(
            **model.tokenizer(
                prompt, text_target=answer, return_tensors="pt", return_token_type_ids=False
            )
        ).logits[0]
        for prompt, answer in zip(PROMPTS, answers, strict=True)
    ]
    assert_close(seen[-1], torch.cat(expected), atol=1e-4, rtol=1e-4)

    swaps = [iv.Example(e.base, {"X": "a bird", "Y": "a red tree"}, e.label) for e in examples]
    for component, stack in [("block_output", "encoder"), ("block_output", "decoder")]:
        both_paths(model, align(site(-1, component, stack=stack)), swaps)
    read = {"k": site(-1, "cross_key_output", stack="decoder")}
    assert_close(model(PROMPTS, read=read).reads["k"][1:], model(PROMPTS[1], read=read).reads["k"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("falcon", {"multi_query": True}),
        ("falcon", {"multi_query": False}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
        ("gpt_bigcode", {"multi_query": True}),
        ("gpt_bigcode", {"multi_query": False}),
    ],
    ids=str,
)
def test_fused_heads_that_share_keys(name, options):
    """Weights times values are each head's output, and a zero query attends evenly."""
    config = transformers.AutoConfig.for_model(name, **families.COMMON, **options)
    model = iv.IntervenableModel(transformers.AutoModelForCausalLM.from_config(config).eval())
    shared = model.heads(site(None, "value_output"))
    for head in range(4):
        read = {c: site(None, c, head=head) for c in ("attention_weights", "head_output")}
        read["values"] = site(None, "value_output", head=head * shared // 4)
        weights, output, values = model(BASE, read=read).reads.values()
        assert_close(weights @ values, output)
        for edit in (
            site(None, "query_output", head=head),
            site(None, "key_output", head=head * shared // 4),
        ):
            even = model(BASE, iv.Zero(edit), read=read).reads["attention_weights"]
            assert_close(even[:, -1], torch.full((3, 5), 0.2))


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text"])
def test_a_norm_over_heads_has_no_token_axis(name):
    """One has its tokens before its heads there, and the other after them."""
    where = iv.Site.module("model.layers.1.self_attn.q_norm", token=1)
    with pytest.raises(iv.SiteError, match="no token axis"):
        iv.IntervenableModel(families.build(name))(BASE, iv.Zero(where))
