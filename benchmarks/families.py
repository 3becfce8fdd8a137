"""Try `block_output` in every causal-LM and sequence-classification family of transformers.

Each family is shrunk to a tiny random model. It is *right* if the first block's output is the
hidden state that the model itself reports, a self-swap changes nothing, and a real swap reaches
both that state and the logits. It *refuses* if the library raises its own error. Anything else is
*wrong*. A family that cannot be built tiny, or that does not run on token ids alone, is *skipped*.
"""

import argparse
import contextlib
import sys
import warnings
from collections import defaultdict
from typing import Any

import torch
import transformers
from tqdm.auto import tqdm
from transformers.models.auto import modeling_auto

import intervene as iv

HEADS = {
    "CausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "SequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
}
LAYERS, MOST_PARAMETERS = 4, 30_000_000
_ROWS, _TOKENS = 3, 7
SIZES = {
    **dict.fromkeys("hidden_size d_model n_embd embedding_size word_embed_proj_dim".split(), 32),
    **dict.fromkeys("num_hidden_layers num_layers n_layer num_decoder_layers".split(), LAYERS),
    **dict.fromkeys("encoder_layers decoder_layers num_encoder_layers depth".split(), LAYERS),
    **dict.fromkeys("num_attention_heads num_heads n_head num_key_value_heads".split(), 2),
    **dict.fromkeys("encoder_attention_heads decoder_attention_heads".split(), 2),
    **dict.fromkeys("intermediate_size ffn_dim d_ff dff d_inner ffn_hidden_size".split(), 48),
    **dict.fromkeys("encoder_ffn_dim decoder_ffn_dim moe_intermediate_size".split(), 48),
    **dict.fromkeys("shared_expert_intermediate_size shared_intermediate_size".split(), 48),
    **dict.fromkeys("num_experts num_local_experts n_routed_experts moe_num_experts".split(), 4),
    **dict.fromkeys("num_experts_per_tok moe_k moe_topk".split(), 2),
    **dict.fromkeys("n_group topk_group mamba_n_groups n_groups".split(), 1),
    **dict.fromkeys("head_dim d_kv v_head_dim kv_lora_rank q_lora_rank qk_head_dim".split(), 16),
    **dict.fromkeys("qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state".split(), 8),
    **{"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_chunk_size": 8, "mamba_d_ssm": 64},
    **dict.fromkeys("dim emb_dim pooler_hidden_size attention_hidden_size".split(), 32),
    **dict.fromkeys("cross_attention_hidden_size hidden_size_per_layer_input".split(), 32),
    **dict.fromkeys("vocab_size_per_layer_input entity_vocab_size".split(), 99),
    **{"n_layers": LAYERS, "n_heads": 2, "hidden_dim": 48, "n_shared_experts": 1},
    **{"num_kv_shared_layers": 0, "use_cache": False},
    **{"vocab_size": 99, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2},
}
# Settings that a default config may leave empty, although its model needs them.
REQUIRED = {
    *("pad_token_id", "head_dim", "num_key_value_heads", "vocab_size"),
    *("num_experts_per_tok", "n_routed_experts", "n_shared_experts"),
}
OWN: dict[str, dict[str, Any]] = {
    "mamba2": {"num_heads": 4},
    "t5": {"decoder_start_token_id": 0},
    "xmod": {"default_language": "en_XX"},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}


def shrink(config: Any) -> None:
    """Make `config` and the configs inside it small."""
    depth = getattr(config, "num_hidden_layers", None)
    has_latent_heads = hasattr(config, "qk_rope_head_dim")
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrink(value)
        elif name in SIZES and (isinstance(value, int) or name in REQUIRED):
            setattr(config, name, 8 if name == "head_dim" and has_latent_heads else SIZES[name])
        elif isinstance(value, list) and len(value) == depth:
            setattr(config, name, value[:LAYERS])


def tiny(family: str, head: str) -> tuple[Any, list[dict[str, torch.Tensor]]]:
    """A model that runs, and two inputs for it."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family)
    shrink(config)
    config.update(OWN.get(family, {}))
    build = getattr(transformers, f"AutoModelFor{head}").from_config
    with torch.device("meta"):
        if build(config).num_parameters() > MOST_PARAMETERS:
            raise ValueError("it is still too large")
    net = build(config, dtype=torch.float32).eval()
    ids = torch.randint(3, 99, (2, _ROWS, _TOKENS))
    ids[..., -1] = 2  # some classifiers read the end token
    inputs = [{"input_ids": batch, "attention_mask": torch.ones_like(batch)} for batch in ids]
    if not torch.equal(net(**inputs[0]).logits, net(**inputs[0]).logits):
        raise ValueError("its output is random or not finite")
    return net, inputs


def verdict(family: str, head: str) -> tuple[str, str]:
    """`right`, `refuses`, `wrong` or `skipped`, and the reason for any but the first."""
    try:
        net, (base, source) = tiny(family, head)
        clean, other = (net(**x, output_hidden_states=True) for x in (base, source))
    except Exception as error:
        return "skipped", repr(error)
    two_stacks = "encoder_hidden_states" in clean
    key = "encoder_hidden_states" if two_stacks else "hidden_states"
    model = iv.IntervenableModel(net)
    stack = "encoder" if two_stacks else None
    if not two_stacks and iv.Site("block_output", layer=0, stack="decoder") in model.sites():
        stack = "decoder"  # an encoder-decoder that reports only its decoder's states
    site = iv.Site("block_output", layer=0, stack=stack)
    try:
        same = model(base, [iv.Swap(site, base)], read={"x": site})
        swapped = model(
            base, [iv.Swap(site, source)], forward_kwargs={"output_hidden_states": True}
        )
    except iv.InterveneError as error:
        return "refuses", str(error)
    except Exception as error:
        return "wrong", repr(error)
    if not torch.equal(same.output.logits, clean.logits):
        return "wrong", "a self-swap changes the logits"
    if torch.equal(swapped.output.logits, clean.logits):
        return "wrong", "a swap does not change the logits"
    # Most families list the embeddings first, and a few leave them out.
    for index in (1, 0):
        with contextlib.suppress(KeyError, IndexError):
            is_read = torch.equal(same.reads["x"], _side_by_side(clean[key][index]))
            if is_read and torch.equal(swapped.output[key][index], other[key][index]):
                return _verdict_on_middle(model, base, source, site.stack)
    return "wrong", "it is not the hidden state that the model reports"


def _side_by_side(hidden: torch.Tensor) -> torch.Tensor:
    """A hidden state as `[batch, tokens, width]`, also where there are several streams."""
    is_streams_first = hidden.ndim == 4 and hidden.shape[1:3] == (_ROWS, _TOKENS)
    return (hidden.movedim(0, 2) if is_streams_first else hidden).flatten(2)


def _verdict_on_middle(
    model: iv.IntervenableModel, base: Any, source: Any, stack: str | None
) -> tuple[str, str]:
    """What is added at `block_middle` must stay in the stream, and reach the MLP too."""
    names = "block_middle", "attention_output", "mlp_output", "block_output"
    middle, attention, mlp, output = (iv.Site(name, layer=1, stack=stack) for name in names)
    width = model.sites().get(middle)
    if width is None:
        return "right", ""
    vector = torch.linspace(-1, 1, width)

    def read(*edits: iv.Edit) -> dict[str, torch.Tensor]:
        return model(base, edits, read={"middle": middle, "output": output}).reads

    try:
        without_mlp = read(iv.Add(middle, vector), iv.Zero(mlp))
    except iv.InterveneError as error:
        return "refuses", str(error)
    if torch.allclose(without_mlp["middle"], without_mlp["output"], atol=1e-4):
        return "right", ""
    # Some blocks do more after their MLP. There it must equal adding to the attention's output.
    if attention in model.sites():
        first, second = (read(iv.Add(site, vector))["output"] for site in (middle, attention))
        if torch.allclose(first, second, atol=1e-4):
            return "right", ""
    # Others scale the stream as they add to it. There a swap must bring along all that follows.
    later = {"mlp": mlp, "output": output}
    swapped = model(base, iv.Swap(middle, source), read=later).reads
    theirs = model(source, read=later).reads
    if all(torch.allclose(swapped[name], theirs[name], atol=1e-5) for name in later):
        return "right", ""
    return "wrong", "block_middle is not the residual stream"


def main(argv: list[str] | None = None) -> int:
    """Print the verdicts. Returns 1 if any is wrong, or if under 95% of those tried are right."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", help="the default is all of them")
    args = parser.parse_args(argv)
    transformers.logging.set_verbosity_error()
    jobs = [(family, head) for head, names in HEADS.items() for family in names]
    jobs = [job for job in jobs if not args.families or job[0] in args.families]
    found = defaultdict(list)
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        for family, head in tqdm(jobs, unit="model"):
            result, reason = verdict(family, head)
            found[result].append(f"{family} ({head}): {' '.join(reason.split()):.170}")
    for result in ("skipped", "refuses", "wrong"):
        print(f"\n{result}:", *found[result], sep="\n  ")
    counts = {result: len(found[result]) for result in ("right", "refuses", "wrong", "skipped")}
    share = counts["right"] / max(1, len(jobs) - counts["skipped"])
    print(
        f"\ntransformers {transformers.__version__}: {counts}; {share:.1%} of those tried are right"
    )
    return int(counts["wrong"] > 0 or share < 0.95)


if __name__ == "__main__":
    sys.exit(main())
