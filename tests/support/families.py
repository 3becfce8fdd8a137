"""A tiny random model of each supported family, with its modules' paths written out by hand.

Nothing here uses the library. Batch (3), tokens (5 and 6), heads (4), width (16), the heads' joint
width (32, where a family allows it) and inner width (24) all differ.
"""

import contextlib
from dataclasses import dataclass, field, replace

import torch
import transformers
from transformers.models.vit import modeling_vit

VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
VOCABULARY, WIDTH, HEADS = 31, 16, 4
COMMON = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": 3}
COMMON |= {"num_attention_heads": HEADS, "intermediate_size": 24, "initializer_range": 0.3}
COMMON |= {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
HALVES = {"decoder_layers": 3, "decoder_attention_heads": HEADS, "decoder_start_token_id": 2}
HALVES |= {"encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "init_std": 0.3}


@dataclass(frozen=True)
class Stack:
    """Paths within a block. `qkv` names three projections in the attention, or one fused one."""

    blocks: str
    attention: str = ""
    qkv: str = "q_proj k_proj v_proj"
    out: str = "o_proj"
    mlp: str = ""
    down: str = ""
    name: str | None = None
    cross: str = ""
    mixer: str = ""
    norms: tuple = ()  # after the attention and after the MLP
    inner: str = ""  # the part of the attention that mixes tokens, if it is not all of it
    interleaved: bool = False


@dataclass(frozen=True)
class Family:
    stacks: tuple
    head: str = "CausalLM"
    options: dict = field(default_factory=dict)


LLAMA = Stack("model.layers", "self_attn", mlp="mlp", down="mlp.down_proj")
GEMMA = replace(LLAMA, norms=("post_attention_layernorm", "post_feedforward_layernorm"))
NEOX = Stack(
    "gpt_neox.layers",
    "attention",
    "query_key_value",
    "dense",
    "mlp",
    "mlp.dense_4h_to_h",
    interleaved=True,
)
BERT = Stack(
    "bert.encoder.layer",
    "attention",
    "self.query self.key self.value",
    "output.dense",
    "intermediate",
    "output.dense",
    inner="self",
)
EXPERTS = "mlp" if VERSION >= (5,) else "block_sparse_moe"
VIT = Stack("vit.layers", "attention", mlp="mlp", down="mlp.fc2")
if hasattr(modeling_vit, "ViTEncoder"):  # before ViT took Llama's layout
    VIT = replace(BERT, blocks="vit.encoder.layer", inner="attention")
    VIT = replace(VIT, qkv="attention.query attention.key attention.value")
OPT = Stack("model.decoder.layers", "self_attn", out="out_proj", mlp="fc1", down="fc2")
BART = (
    replace(OPT, blocks="model.encoder.layers", name="encoder"),
    replace(OPT, name="decoder", cross="encoder_attn"),
)
T5 = Stack(
    "encoder.block",
    "layer.0.SelfAttention",
    "q k v",
    "o",
    "layer.1.DenseReluDense",
    "layer.1.DenseReluDense.wo",
    "encoder",
)
CLASSIFIER = "SequenceClassification"

FAMILIES = {
    "gpt2": Family(
        (Stack("transformer.h", "attn", "c_attn", "c_proj", "mlp", "mlp.c_proj"),),
        options={"n_inner": 24},
    ),
    "gpt_neox": Family((NEOX,), options={"rotary_pct": 0.5}),
    "gptj": Family(
        (Stack("transformer.h", "attn", out="out_proj", mlp="mlp", down="mlp.fc_out"),),
        options={"rotary_dim": 2},
    ),
    "opt": Family((OPT,), options={"ffn_dim": 24, "word_embed_proj_dim": 12, "init_std": 0.3}),
    "bloom": Family((replace(NEOX, blocks="transformer.h", attention="self_attention"),)),
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], Family((LLAMA,), options=GROUPED)),
    **dict.fromkeys(
        ["gemma2", "gemma3_text"], Family((GEMMA,), options=GROUPED | {"query_pre_attn_scalar": 8})
    ),
    "phi3": Family((replace(LLAMA, qkv="qkv_proj"),), options=GROUPED),
    "mixtral": Family(
        (replace(LLAMA, mlp=EXPERTS, down=""),), options=GROUPED | {"num_local_experts": 3}
    ),
    "bert": Family((BERT,), CLASSIFIER),
    "roberta": Family((replace(BERT, blocks="roberta.encoder.layer"),), CLASSIFIER),
    "distilbert": Family(
        (
            Stack(
                "distilbert.transformer.layer",
                "attention",
                "q_lin k_lin v_lin",
                "out_lin",
                "ffn",
                "ffn.lin2",
            ),
        ),
        CLASSIFIER,
        {"hidden_dim": 24},
    ),
    "modernbert": Family(
        (Stack("model.layers", "attn", "Wqkv", "Wo", "mlp", "mlp.Wo"),),
        CLASSIFIER,
        {"cls_token_id": 2, "sep_token_id": 3},
    ),
    "deberta-v2": Family(
        (
            replace(
                BERT,
                blocks="deberta.encoder.layer",
                qkv="self.query_proj self.key_proj self.value_proj",
            ),
        ),
        CLASSIFIER,
        {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    ),
    "t5": Family(
        (
            T5,
            replace(
                T5,
                blocks="decoder.block",
                name="decoder",
                cross="layer.1.EncDecAttention",
                mlp="layer.2.DenseReluDense",
                down="layer.2.DenseReluDense.wo",
            ),
        ),
        "Seq2SeqLM",
        {"d_kv": 8, "d_ff": 24, "num_decoder_layers": 3, "decoder_start_token_id": 2},
    ),
    "bart": Family(BART, "Seq2SeqLM", HALVES | {"forced_eos_token_id": None}),
    "vit": Family(
        (VIT,),
        "ImageClassification",
        {"image_size": 8, "patch_size": 4},
    ),
    "whisper": Family(
        BART, "SpeechSeq2Seq", HALVES | {"num_mel_bins": 7, "max_source_positions": 5}
    ),
    "mamba": Family((Stack("backbone.layers", mixer="mixer"),), options={"state_size": 4}),
    "llava": Family((replace(LLAMA, blocks="model.language_model.layers"),), "ImageTextToText"),
}
DECODERS = [name for name, family in FAMILIES.items() if family.head == "CausalLM"]


def build(name, backend=None, **options):
    """A model in evaluation mode. The same name gives the same weights."""
    torch.manual_seed(0)
    family = FAMILIES[name]
    settings = COMMON | family.options | options
    if name == "llava":
        vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **COMMON}
        text = {"model_type": "llama", **COMMON, **GROUPED}
        settings = {"text_config": text, "vision_config": vision, "image_token_index": 0}
    if name == "mamba":
        del settings["intermediate_size"]
    config = transformers.AutoConfig.for_model(name, **settings)
    auto = getattr(transformers, f"AutoModelFor{family.head}")
    net = auto.from_config(config, attn_implementation=backend).eval()
    if name == "bart" and VERSION < (5, 1):  # or the encoder gives every token the same vector
        net.model.shared.weight.data.mul_(10)
        for layer in net.model.encoder.layers:
            layer.self_attn.out_proj.weight.data.mul_(0.2)
    if name == "modernbert":  # its own initialisation leaves the later blocks almost silent
        for parameter in net.parameters():
            parameter.data.normal_(std=0.3) if parameter.ndim == 2 else None
    return net


def inputs(name, seed):
    """Three unpadded rows."""
    torch.manual_seed(seed)
    ids, pixels = torch.randint(4, VOCABULARY, (3, 5)), torch.randn(3, 3, 8, 8)
    decoder = {"decoder_input_ids": torch.randint(4, VOCABULARY, (3, 6))}
    with_image = torch.cat([torch.zeros(3, 4, dtype=torch.long), ids], dim=1)
    return {
        "Seq2SeqLM": {"input_ids": ids, **decoder},
        "SpeechSeq2Seq": {"input_features": torch.randn(3, 7, 10), **decoder},
        "ImageClassification": {"pixel_values": pixels},
        "ImageTextToText": {"input_ids": with_image, "pixel_values": pixels},
    }.get(FAMILIES[name].head, {"input_ids": ids})


@dataclass(frozen=True)
class Place:
    """A module's input or output. `split` views that as `[batch, tokens, heads, size]`."""

    module: torch.nn.Module
    side: str
    split: object = None


def places(net, stack, layer):
    """Every component of one block, except for the attention weights."""
    block = net.get_submodule(f"{stack.blocks}.{layer}")
    at = block.get_submodule
    found = {"block_input": Place(block, "input")}
    for prefix, path in (("", stack.attention), ("cross_", stack.cross)):
        if path:
            found |= {prefix + name: place for name, place in _attention(at(path), stack).items()}
    if "distilbert" in stack.blocks and VERSION < (5,):  # its attention has three inputs
        del found["attention_input"]
    if stack.mixer:
        found |= {f"mixer_{side}": Place(at(stack.mixer), side) for side in ("input", "output")}
    if stack.mlp:
        found["mlp_input"] = Place(at(stack.mlp), "input")
        if stack.down:
            found["mlp_activation"] = Place(at(stack.down), "input")
        found["mlp_output"] = Place(at(stack.down or stack.mlp), "output")
    for name, norm in zip(("attention_output", "mlp_output"), stack.norms, strict=False):
        found[name] = Place(at(norm), "output")
    return found | {"block_output": Place(block, "output")}


def _attention(attention, stack):
    at, paths = attention.get_submodule, stack.qkv.split()
    size = getattr(at(stack.out), "in_features", WIDTH) // HEADS

    def heads(x):
        return x.unflatten(2, (-1, size))

    def fused(index):
        if stack.interleaved:
            return lambda x: x.unflatten(2, (HEADS, 3, size))[:, :, :, index]
        return lambda x: heads(x).tensor_split([HEADS, (x.shape[2] // size + HEADS) // 2], 2)[index]

    found = {"attention_input": Place(at(stack.inner), "input")}
    for index, name in enumerate(("query_output", "key_output", "value_output")):
        found[name] = Place(
            at(paths[index % len(paths)]), "output", heads if paths[1:] else fused(index)
        )
    found["head_output"] = Place(at(stack.out), "input", heads)
    return found | {"attention_output": Place(at(stack.out), "output")}


@contextlib.contextmanager
def hooked(place, function, rows=3):
    """`function` works in place on a copy of the activation, as `[batch, tokens, heads, size]`."""
    calls = []

    def edit(x):
        calls.append(x)
        if len(calls) > 1:  # DeBERTa passes its table of positions through the same projections
            return x
        copy = x.reshape(rows, -1, x.shape[-1]).clone()
        function(place.split(copy) if place.split else copy[:, :, None])
        return copy.reshape(x.shape)

    def before(module, args, kwargs):
        if args:
            return (edit(args[0]), *args[1:]), kwargs
        name = "hidden_states" if "hidden_states" in kwargs else "x"  # DistilBERT's, in version 4
        return args, {**kwargs, name: edit(kwargs[name])}

    def after(module, args, output):
        return (edit(output[0]), *output[1:]) if isinstance(output, tuple) else edit(output)

    if place.side == "input":
        handle = place.module.register_forward_pre_hook(before, with_kwargs=True)
    else:
        handle = place.module.register_forward_hook(after)
    with handle:
        yield


def activation(net, place, x):
    seen = []
    with hooked(place, seen.append):
        net(**x)
    return seen[0]
