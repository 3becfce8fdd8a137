"""The model families with named components, as data."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from intervene.sites import Side


@dataclass(frozen=True)
class Family:
    """Where a family keeps its parts.

    Attributes:
        blocks: The path of the list of blocks in the base model.
        components: For each component, a path within a block and a side.
        positions: `"columns"` if a table of positions is indexed by column, padding included;
            `"tokens"` if it is indexed from the padding id by real tokens; `"relative"` if there
            is no table.
        after_attention: If the family's classifier reads the first token alone, the part of a block
            whose two arguments are all that goes on after tokens have mixed.
    """

    blocks: str
    components: Mapping[str, tuple[str, Side]]
    positions: Literal["columns", "tokens", "relative"]
    after_attention: str | None = None


def _components(
    attention: str, attention_end: str, mlp: str, mlp_last: str, mlp_end: str
) -> dict[str, tuple[str, Side]]:
    # In every family a branch's output is taken before the residual is added to it.
    return {
        "block_input": ("", "input"),
        "attention_input": (attention, "input"),
        "attention_output": (attention_end, "output"),
        "mlp_input": (mlp, "input"),
        "mlp_activation": (mlp_last, "input"),
        "mlp_output": (mlp_end, "output"),
        "block_output": ("", "output"),
    }


_BERT = Family(
    "encoder.layer",
    _components(
        "attention.self",
        "attention.output.dropout",
        "intermediate",
        "output.dense",
        "output.dropout",
    ),
    "columns",
    "attention.output",
)

# Keyed by the config's `model_type`.
FAMILIES: Mapping[str, Family] = {
    "gpt2": Family("h", _components("attn", "attn", "mlp", "mlp.c_proj", "mlp"), "columns"),
    "bert": _BERT,
    "roberta": replace(_BERT, positions="tokens"),
    "llama": Family(
        "layers", _components("self_attn", "self_attn", "mlp", "mlp.down_proj", "mlp"), "relative"
    ),
}

COMPONENTS = ("embedding_output", *_BERT.components)
