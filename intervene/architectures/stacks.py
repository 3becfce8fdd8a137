"""Finding a model's lists of blocks, and telling them apart."""

import contextlib
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import nn

from intervene.architectures.components import Component, find_components, has_mixer
from intervene.architectures.families import FAMILIES, Family
from intervene.inputs.arguments import has_hf_config
from intervene.inputs.layout import Stream

_DEPTHS = "num_hidden_layers num_layers depth encoder_layers decoder_layers num_decoder_layers"
_CONNECTORS = ("multi_modal_projector", "connector", "visual.merger", "embed_vision")
_MODALITIES = {"vision": "vision|visual|image", "audio": "audio|speech"}


@dataclass(frozen=True)
class Stack:
    """A list of transformer blocks, such as a model's encoder or its decoder.

    Attributes:
        name: What `stack=` calls it.
        stream: Which token sequence the blocks work on.
        owner: The innermost model that holds the blocks.
    """

    name: str
    stream: Stream
    owner: nn.Module
    config: Any
    family: Family
    blocks: nn.ModuleList

    @property
    def width(self) -> int:
        """That of the residual stream. Some towers call their output's width `hidden_size`."""
        inner = getattr(self.config, "embed_dim", None) if self.name == "vision" else None
        return int(inner or self.config.hidden_size)

    def components(self, layer: int) -> dict[str, Component]:
        """The components of one block. They are looked up anew, as adapters replace modules."""
        is_decoder = self.stream == "decoder"
        block = self.blocks[layer]
        components = find_components(block, self.family, self.config, self.width, is_decoder)
        if self._is_hybrid:  # where attention mixes the tokens, it has the mixer's names too
            for end in ("input", "output"):
                if attention := components.get(f"attention_{end}"):
                    components.setdefault(f"mixer_{end}", attention)
        return components

    @cached_property
    def _is_hybrid(self) -> bool:
        return any(has_mixer(block, self.family) for block in self.blocks)

    @cached_property
    def positions(self) -> nn.Embedding | None:
        """The table of absolute positions that comes before the blocks, if there is one."""
        for path, module in self.owner.named_modules():
            is_table = re.search(r"(^|\.)(wpe|position_embeddings|embed_positions)$", path)
            if is_table and isinstance(module, nn.Embedding):
                return module
        return None


def find_stacks(net: nn.Module) -> list[Stack]:
    """Each `ModuleList` that has a usual name for blocks and the length that its config states."""
    stacks: dict[str, Stack] = {}
    for path, blocks in net.named_modules():
        if not isinstance(blocks, nn.ModuleList):
            continue
        is_inside_a_stack = any(path.startswith(f"{earlier}.") for earlier in stacks)
        owners = [] if is_inside_a_stack else _owners(net, path)
        if not owners:
            continue
        config: Any = owners[-1].config
        family = FAMILIES.get(config.model_type, Family())
        depths = [getattr(config, name, None) for name in _DEPTHS.split()]
        if (
            any(f".{path}".endswith(f".{name}") for name in family.aliases("blocks"))
            and len(blocks) in depths
            and isinstance(getattr(config, "hidden_size", None), int)
            and not any(isinstance(block, nn.ModuleList) for block in blocks)
        ):
            models = [module for module in owners if hasattr(module, "main_input_name")] or owners
            name, stream = _stack_name(net, path), stream_at(net, path)
            stacks[path] = Stack(name, stream, models[-1], config, family, blocks)
    counts = Counter(stack.name for stack in stacks.values())
    # Stacks that would share a name are called by their paths.
    return [
        stack if counts[stack.name] == 1 else replace(stack, name=path)
        for path, stack in stacks.items()
    ]


def _stack_name(net: nn.Module, path: str) -> str:
    """`encoder` or `decoder` in a model that has both; else `vision`, `audio` or `text`."""
    owners = _owners(net, path)
    if any(getattr(owner.config, "is_encoder_decoder", False) for owner in owners):
        halves = [part for part in path.split(".") if part in ("encoder", "decoder")]
        return halves[0] if halves else "decoder"
    if len(owners) > 1:
        for name, pattern in _MODALITIES.items():
            if re.search(pattern, path):
                return name
    return "text"


def stream_at(net: nn.Module, path: str) -> Stream:
    """Which token sequence the module at `path` works on."""
    name = _stack_name(net, path)
    if name == "decoder":
        return "decoder"
    is_connector = any(f".{name}." in f".{path}." for name in _CONNECTORS)
    return "unmasked" if name in _MODALITIES or (is_connector and _owners(net, path)) else "main"


def find_connector(net: nn.Module) -> nn.Module | None:
    """The module whose output takes the place of the image tokens."""
    model: Any = net
    if not has_hf_config(net) or not hasattr(model.config, "vision_config"):
        return None
    for path in _CONNECTORS:
        with contextlib.suppress(AttributeError):
            connector: nn.Module = model.base_model.get_submodule(path)
            return connector
    return None


def modules_along(net: nn.Module, path: str) -> list[nn.Module]:
    """The modules from `net` down to the one at `path`."""
    names = path.split(".")
    return [net.get_submodule(".".join(names[:depth])) for depth in range(len(names) + 1)]


def _owners(net: nn.Module, path: str) -> list[Any]:
    """The modules with a Hugging Face config, from `net` down to `path`."""
    return [module for module in modules_along(net, path) if has_hf_config(module)]
