"""Model families: what each calls its submodules, and the facts that names do not reveal."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from intervene.errors import InputError, suggest

# The usual names of each part, the likeliest first. `blocks` is an attribute of a model; `query` to
# `attention_out` are paths in the attention, `mlp_out` in the MLP, and the rest in a block.
ALIASES: Mapping[str, tuple[str, ...]] = {
    "blocks": ("layers", "layer", "h", "blocks", "block"),
    "attention": ("self_attn", "attn", "attention", "self_attention", "layer.0.SelfAttention"),
    "cross_attention": ("encoder_attn", "cross_attn", "crossattention", "layer.1.EncDecAttention"),
    "query": ("q_proj", "query", "query_proj", "q_lin", "q"),
    "key": ("k_proj", "key", "key_proj", "k_lin", "k"),
    "value": ("v_proj", "value", "value_proj", "v_lin", "v"),
    "fused": ("c_attn", "qkv_proj", "query_key_value", "Wqkv"),
    "attention_out": (
        *("o_proj", "out_proj", "c_proj", "dense"),
        *("out_lin", "o", "Wo", "output.dense", "proj"),
    ),
    "mlp": (
        *("mlp", "ffn", "feed_forward", "block_sparse_moe", "mlp_block"),
        *("layer.1.DenseReluDense", "layer.2.DenseReluDense"),
    ),
    "mlp_out": (
        "down_proj",
        "c_proj",
        "dense_4h_to_h",
        "fc_out",
        "fc2",
        "lin2",
        "Wo",
        "wo",
        "linear_fc2",
        "w2",
    ),
    "mixer": ("mixer", "linear_attn", "mamba", "conv", "temporal_block"),
}
QKVOrder = Literal["stacked", "interleaved"]


@dataclass(frozen=True)
class Family:
    """What is known of the models with one `model_type`.

    Attributes:
        names: The family's own name for any part in `ALIASES`.
        qkv: The order of a fused projection's outputs, which no shape shows. `"stacked"` is all
            queries, all keys, all values; `"interleaved"` is that for each key/value head in turn.
        is_padding_invariant: Whether a right-padded row is known to give what it gives alone.
        takes_full_mask: Whether the attention mask serves only to hide keys, so that the model can
            be given one with four axes.
        after_attention: For a family whose classifier reads only the first token: the submodule of
            a block from which on tokens no longer interact. The rest of the block depends only on
            its two arguments.
        is_post_norm: Whether its norms follow each branch, though they have a pre-norm's names.
        answer_token_type: For a family whose prompt is not causal: the `token_type_ids` that make
            an answer's tokens so.
        stream_axes: The axes of the residual stream, if they are not `"batch token width"`. Several
            streams have the axis `stream`, which by default is the third.
        unsupported_reason: Why the family has no named components, if it has none.
    """

    names: Mapping[str, str] = field(default_factory=dict)
    qkv: QKVOrder | None = None
    is_padding_invariant: bool = False
    takes_full_mask: bool = False
    after_attention: str | None = None
    is_post_norm: bool = False
    answer_token_type: int | None = None
    stream_axes: str | None = None
    unsupported_reason: str | None = None

    def aliases(self, part: str) -> tuple[str, ...]:
        """The names to try for `part`."""
        return (self.names[part],) if part in self.names else ALIASES[part]


_PADDING_SAFE = Family(is_padding_invariant=True)
_PLAIN_MASK = replace(_PADDING_SAFE, takes_full_mask=True)

# Keyed by the config's `model_type`. Any other family is found by the aliases alone.
FAMILIES: dict[str, Family] = {
    **dict.fromkeys("gptj opt mixtral distilbert t5 bart".split(), _PADDING_SAFE),
    **dict.fromkeys("llama mistral qwen2 qwen3 gemma2 gemma3_text".split(), _PLAIN_MASK),
    **dict.fromkeys(["gpt2", "phi3"], replace(_PLAIN_MASK, qkv="stacked")),
    **dict.fromkeys(["bert", "roberta"], replace(_PLAIN_MASK, after_attention="attention.output")),
    "modernbert": replace(_PADDING_SAFE, qkv="stacked"),
    "gpt_neox": replace(_PLAIN_MASK, qkv="interleaved"),
    "bloom": replace(_PADDING_SAFE, qkv="interleaved"),
    **dict.fromkeys(["falcon", "gpt_bigcode"], Family(qkv="interleaved")),
    "openai-gpt": Family(is_post_norm=True),
    "paligemma": Family(answer_token_type=1),
    "gemma3n_text": Family(stream_axes="stream batch token width"),
    "xlnet": Family(stream_axes="token batch width"),
    "fsmt": Family(unsupported_reason="its activations have the tokens on their first axis"),
}


def register_family(model_type: str, *, qkv: QKVOrder | None = None, **names: str) -> None:
    """Teach the library what a model family calls its submodules.

    Components such as `"mlp_output"` are found by their usual module names. Register a family whose
    names are unusual, or whose query, key and value projections are fused. It applies to models
    that are wrapped afterwards.

    Args:
        model_type: The `model_type` of the family's config.
        qkv: The order in a fused projection: `"stacked"` (all queries, all keys, all values) or
            `"interleaved"` (the same for each key/value head in turn).
        names: The family's name for any of `blocks`, `attention`, `cross_attention`, `mlp`,
            `mixer`, `query`, `key`, `value`, `fused`, `attention_out` and `mlp_out`.
    """
    if not isinstance(model_type, str):
        raise InputError(
            f"model_type must be a string, as in config.model_type: {model_type!r:.60}"
        )
    if qkv not in (None, "stacked", "interleaved"):
        raise InputError(f"qkv must be 'stacked' or 'interleaved', not {qkv!r}.")
    for part, name in names.items():
        if part not in ALIASES:
            raise InputError(f"There is no part {part!r}. {suggest(part, ALIASES)}")
        if not isinstance(name, str):
            raise InputError(f"{part} must be a module's name, not {name!r:.60}.")
    family = FAMILIES.get(model_type, Family())
    FAMILIES[model_type] = replace(family, names={**family.names, **names}, qkv=qkv or family.qkv)
