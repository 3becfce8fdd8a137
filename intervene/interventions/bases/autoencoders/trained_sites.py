"""Which site other libraries mean by their names. `None` is a name that says nothing certain."""

import re
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from intervene.sites import PAIR, Site

IN_THE_STREAM = ("block_input", "block_middle", "block_output", "attention_output", "mlp_output")
_BEFORE_NORM = f"block_middle{PAIR}mlp_output"
# What follows the layer, in the names of TransformerLens and of Gemma Scope 2.
_COMPONENTS = {
    "hook_resid_pre": "block_input",
    "hook_resid_mid": "block_middle",
    "hook_resid_post": "block_output",
    "hook_attn_out": "attention_output",
    "hook_mlp_out": "mlp_output",
    "attn.hook_z": "head_output",
    "attn.hook_v": "value_output",
    "mlp.hook_in": "mlp_input",
    "mlp.hook_post": "mlp_activation",
    "output": "block_output",
    "self_attn.o_proj.input": "head_output",
    "pre_feedforward_layernorm.output": "mlp_input",
    "post_feedforward_layernorm.output": "mlp_output",
}
_GEMMA_SCOPE = {
    "res": "block_output",
    "mlp": "mlp_output",
    "att": "head_output",
    "transcoders": _BEFORE_NORM,
}


def of_hook(name: str | None) -> Site | None:
    """The site of a name such as `blocks.3.hook_resid_post`."""
    match = re.fullmatch(r"(?:blocks|model\.layers)\.(\d+)(?:\.(.+))?", name or "")
    if match is None or (match[2] or "output") not in _COMPONENTS:
        return None
    return Site(_COMPONENTS[match[2] or "output"], layer=int(match[1]))


def of_saelens(facts: dict[str, Any], transcodes: bool) -> Site | None:
    """The site that a config of SAELens names."""
    name = facts.get("hook_name")
    if not transcodes:
        site = of_hook(name)
        return site and replace(site, head=facts.get("hook_head_index"))
    written = of_hook(facts.get("hook_name_out"))
    if written and name == f"blocks.{written.layer}.ln2.hook_normalized":
        return _pair(replace(written, component="block_middle"), written)
    read = of_hook(name)
    # One that reads the stream itself would look like the case above, which normalises it.
    return None if read and read.component == "block_middle" else _pair(read, written)


def of_sparsify(path: str, transcodes: bool) -> Site | None:
    """The site of the module after which a folder of sparsify is named."""
    name = PurePosixPath(re.sub(r"/seed\d+$", "", path)).name
    if not re.fullmatch(r"([a-z_]+\.)+\d+(\.[a-z_]\w*)*|embed_tokens|embed_in|wte", name):
        return None
    if block := re.fullmatch(r"(?:layers|h)\.(\d+)", name):
        component = f"block_input{PAIR}block_output" if transcodes else "block_output"
        return Site(component, layer=int(block[1]))
    return Site.module(name, side="input->output" if transcodes else "output")


def of_gemma_scope(config: dict[str, Any], path: str) -> Site | None:
    """The site that the config names, or else the names of the repository and the folder."""
    if "hf_hook_point_in" in config:
        read = of_hook(config["hf_hook_point_in"])
        written = of_hook(config.get("hf_hook_point_out") or config["hf_hook_point_in"])
        return read if read == written else _pair(read, written)
    kinds = "|".join(_GEMMA_SCOPE)
    match = re.search(rf"gemma-scope-[^/]*-({kinds})\b.*/(?:layer_(\d+)|embedding)(/|$)", path)
    if match is None:
        return None
    if match[2] is None:
        return Site("embedding_output")
    return Site(_GEMMA_SCOPE[match[1]], layer=int(match[2]))


def reads_before_norm(site: Site | None) -> bool:
    """Whether a transcoder of `site` was trained on the MLP's input before the norm's gain."""
    return site is not None and site.component == _BEFORE_NORM


def _pair(read: Site | None, written: Site | None) -> Site | None:
    if read is None or written is None or read.layer != written.layer:
        return None
    return replace(read, component=f"{read.component}{PAIR}{written.component}")
