"""Finding the named components in one block, by the names and sizes of its modules."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from intervene.architectures.families import Family
from intervene.architectures.points import HookSide

_QKV = ("query_output", "key_output", "value_output")
_ATTENTION = ("attention_input", *_QKV, "attention_weights", "head_output", "attention_output")
CONNECTOR, ROUTER = "connector_output", "router_weights"
COMPONENTS = (
    CONNECTOR,
    "embedding_output",
    "block_input",
    *_ATTENTION,
    *(f"cross_{name}" for name in _ATTENTION),
    "mixer_input",
    "recurrent_state",
    "mixer_output",
    "block_middle",
    "mlp_input",
    ROUTER,
    "expert_output",
    "shared_expert_output",
    "mlp_activation",
    "mlp_output",
    "block_output",
    "logits",
)


@dataclass(frozen=True)
class Component:
    """Where a named component is in a block.

    Attributes:
        width: The size of the tensor's last axis. For attention weights, the number of heads.
        heads: Each head's range of that axis, if the component has heads.
    """

    module: nn.Module
    side: HookSide
    width: int
    heads: tuple[range, ...] | None = None


Components = dict[str, Component]


def find_components(
    block: nn.Module, family: Family, config: Any, width: int, decoder: bool
) -> Components:
    """The components of `block` that can be identified for certain, in the order of a pass.

    Only the block of a `decoder` is searched for cross-attention.
    """
    components: Components = {}
    # Some families, such as Gemma 2, normalise a branch again before adding it to the residual.
    after_mlp = _child(block, ["post_feedforward_layernorm", "post_mlp_layernorm"])
    after_attention = None
    if after_mlp:
        after_attention = _child(block, ["post_self_attn_layernorm", "post_attention_layernorm"])
    if attention := _child(block, family.aliases("attention")):
        components |= _attention(attention, family, config, width, after_attention)
        if "key" in inspect.signature(attention.forward).parameters:
            # It is given its input once for the queries and again for the keys and the values, as
            # in DistilBERT before transformers 5. An edit of the first would miss the others.
            components.pop("attention_input", None)
    cross_attention = _child(block, family.aliases("cross_attention")) if decoder else None
    if cross_attention:
        parts = _attention(cross_attention, family, config, width, None)
        components |= {f"cross_{name}": part for name, part in parts.items()}
    if mixer := _child(block, family.aliases("mixer")):
        components["mixer_input"] = Component(mixer, "input", width)
        if hasattr(mixer, "A_log") and "cache" in inspect.signature(mixer.forward).parameters:
            components["recurrent_state"] = Component(mixer, "state", 0)
        components["mixer_output"] = Component(mixer, "output", width)
    mlp = _mlp(block, family, width, after_mlp)
    if mlp and (reader := _middle_norm(block, family, config, after_mlp)):
        components["block_middle"] = Component(reader, "input", width)
    components |= mlp | _experts(block, width)
    streams = stream_count(config)
    if streams > 1:  # no one tensor is "the" stream between the branches
        components.pop("block_middle", None)
    components["block_input"] = Component(block, "input", streams * width)
    components["block_output"] = Component(block, "output", streams * width)
    return {name: components[name] for name in COMPONENTS if name in components}


def stream_count(config: Any) -> int:
    """How many residual streams run side by side, as with hyper-connections."""
    return _int_attribute(config, "hc_mult hc_count altup_num_inputs") or 1


def has_mixer(block: nn.Module, family: Family) -> bool:
    """Whether `block` mixes its tokens by something other than attention."""
    return _child(block, family.aliases("mixer")) is not None


def _experts(block: nn.Module, width: int) -> Components:
    """Those of a mixture whose experts are one module, which is told each token's choice."""
    owner = _child(block, ["mlp", "block_sparse_moe", "feed_forward", "mixer", "moe"])
    experts = _child(block, ["experts"]) or (None if owner is None else _child(owner, ["experts"]))
    if experts is None:
        return {}
    components = {}
    count = _int_attribute(experts, "num_experts")
    arguments = list(inspect.signature(type(experts).forward).parameters)
    if count and len(arguments) == 4 and "weights" in arguments[3]:
        components[ROUTER] = Component(experts, "routing", count)
        heads = _heads(0, count, width)
        components["expert_output"] = Component(experts, "experts", count * width, heads)
    names = ["shared_expert", "shared_experts", "shared_mlp"]
    shared = _child(block, names) or (None if owner is None else _child(owner, names))
    if shared is not None:
        components["shared_expert_output"] = Component(shared, "output", width)
    return components


def _attention(
    attention: nn.Module, family: Family, config: Any, width: int, norm: nn.Module | None
) -> Components:
    # BERT's attention has one module that attends, and another that projects the result.
    mixer = _child(attention, ["self", "attention"]) or attention
    names = family.aliases("attention_out")
    out = _child(attention, names) or _child(mixer, names)
    inner, outer = _in_out_widths(out)
    if out is None or inner is None or outer != width:
        return {}
    components = {}
    if not _child(mixer, ["LayerNorm", "layer_norm"]):  # with one, its input is also the residual
        components["attention_input"] = Component(mixer, "input", width)
    count = _head_count(mixer, config, inner)
    if count and inner % count == 0:
        size = inner // count
        components |= _projections(mixer, family, count, size)
        components["attention_weights"] = Component(mixer, "weights", count, _heads(0, count, 1))
        components["head_output"] = Component(out, "input", inner, _heads(0, count, size))
    return components | {"attention_output": Component(norm or out, "output", width)}


def _projections(mixer: nn.Module, family: Family, count: int, size: int) -> Components:
    """The query, key and value components, for `count` query heads of width `size`."""
    modules = [_child(mixer, family.aliases(name)) for name in ("query", "key", "value")]
    widths = [_in_out_widths(module)[1] or 0 for module in modules]
    query, key, value = widths
    if key == value > 0 and key % size == 0 and count * size % key == 0:
        if query != count * size:  # it holds more than the queries, such as a gate for each head
            modules[0] = None
        return {
            name: Component(module, "output", width, _heads(0, width // size, size))
            for name, module, width in zip(_QKV, modules, widths, strict=True)
            if module is not None
        }
    fused = _child(mixer, family.aliases("fused"))
    width = _in_out_widths(fused)[1] or 0
    kv_heads, remainder = divmod(width - count * size, 2 * size)
    if fused is None or remainder or kv_heads < 1:
        return {}
    if family.qkv == "stacked":
        heads = [
            _heads(0, count, size),
            _heads(count * size, kv_heads, size),
            _heads((count + kv_heads) * size, kv_heads, size),
        ]
    elif family.qkv == "interleaved" and count % kv_heads == 0:
        # Each group has the query heads that share a key head, then that head, then a value head.
        all_heads = _heads(0, count + 2 * kv_heads, size)
        group = count // kv_heads + 2
        queries = tuple(head for place, head in enumerate(all_heads) if place % group < group - 2)
        heads = [queries, all_heads[group - 2 :: group], all_heads[group - 1 :: group]]
    else:
        return {}
    return {
        name: Component(fused, "output", width, ranges)
        for name, ranges in zip(_QKV, heads, strict=True)
    }


def _mlp(block: nn.Module, family: Family, width: int, norm: nn.Module | None) -> Components:
    if _child(block, ["shared_mlp", "shared_expert", "experts", "moe", "residual_mlp"]):
        return {}  # no single module computes the whole MLP branch
    if first := _child(block, family.aliases("mlp")):
        last = None if _child(first, ["experts"]) else _child(first, family.aliases("mlp_out"))
    elif first := _child(block, ["fc1", "intermediate"]):
        last = _child(block, ["fc2", "output.dense"])
        if _in_out_widths(last)[1] != width:
            return {}
    else:
        return {}
    components = {"mlp_input": Component(first, "input", width)}
    inner, outer = _in_out_widths(last)
    if last is not None and inner is not None and outer == width:
        components["mlp_activation"] = Component(last, "input", inner)
        return components | {"mlp_output": Component(norm or last, "output", width)}
    if _child(first, ["experts"]):
        return components | {"mlp_output": Component(norm or first, "output", width)}
    return {}


def _middle_norm(
    block: nn.Module, family: Family, config: Any, after_mlp: nn.Module | None
) -> nn.Module | None:
    """The norm that is given the very tensor to which the block then adds its MLP's output."""
    runs_in_parallel = ("use_parallel_residual", "parallel_attn", "new_decoder_architecture")
    if any(getattr(config, name, False) for name in runs_in_parallel):
        return None
    if _child(block, ["mlp_input"]):  # it mixes the outputs of earlier blocks for the MLP
        return None
    is_post_norm = family.is_post_norm or not getattr(config, "do_layer_norm_before", True)
    if is_post_norm or getattr(config, "apply_residual_connection_post_layernorm", False):
        return None
    names = ["pre_feedforward_layernorm", "pre_mlp_layernorm", "pre_ff_layernorm"]
    if after_mlp:  # any norm "after the attention" is then inside that branch
        return _child(block, names)
    names += ["ln_2", "layer_norm2", "layernorm_after", "ffn_norm", "mlp_norm"]
    if _child(block, ["input_layernorm"]):
        names.append("post_attention_layernorm")
    if hasattr(config, "do_layer_norm_before"):
        names.append("final_layer_norm")
    norm = _child(block, names)
    return None if isinstance(norm, nn.ModuleList) else norm


def _head_count(attention: nn.Module, config: Any, inner: int) -> int | None:
    if count := _int_attribute(attention, "num_heads num_attention_heads n_heads n_head"):
        return count
    if size := _int_attribute(attention, "v_head_dim head_dim head_size attention_head_size"):
        return inner // size
    return _int_attribute(config, "num_attention_heads")


def _heads(start: int, count: int, size: int) -> tuple[range, ...]:
    """The ranges of `count` consecutive heads of width `size`, from index `start`."""
    return tuple(range(start + head * size, start + (head + 1) * size) for head in range(count))


def _in_out_widths(linear: nn.Module | None) -> tuple[int | None, int | None]:
    """A linear layer's input and output widths. Its weight may be transposed or packed."""
    return _int_attribute(linear, "in_features nx"), _int_attribute(linear, "out_features nf")


def _int_attribute(owner: object, names: str) -> int | None:
    """The first positive int among the attributes `names`, which are separated by spaces."""
    values = (getattr(owner, name, None) for name in names.split())
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _child(parent: nn.Module, paths: Iterable[str]) -> nn.Module | None:
    """The first submodule at one of `paths` that exists and is not an `nn.Identity`."""
    for path in paths:
        module: nn.Module | None = parent
        for name in path.split("."):
            module = None if module is None else module._modules.get(name)
        if module is not None and not isinstance(module, nn.Identity):
            return module
    return None
