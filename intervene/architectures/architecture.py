"""One model's structure: its named components, their widths, and its identity."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import nn

from intervene.architectures.families import COMPONENTS, FAMILIES, Family
from intervene.errors import SiteError, suggest
from intervene.identity import Identity
from intervene.sites import ModuleSite, Side, Site


@dataclass(frozen=True)
class Point:
    """One tensor that a hook can reach. `label` names it in errors."""

    module: nn.Module
    side: Side
    key: int | str | None = None
    call: int | None = None
    label: object = field(default="", compare=False)


@dataclass(frozen=True)
class _Stack:
    family: Family
    config: Any
    blocks: nn.ModuleList


class Architecture:
    """Finds sites in `net`, which may be a known transformer, hold one, or be anything else."""

    def __init__(self, net: nn.Module) -> None:
        self.net = net
        modules = dict(net.named_modules())
        self._stacks = []
        for path, module in modules.items():
            config = getattr(module, "config", None)
            if family := FAMILIES.get(getattr(config, "model_type", "")):
                blocks = modules.get(f"{path}.{family.blocks}".lstrip("."))
                if isinstance(blocks, nn.ModuleList):
                    self._stacks.append(_Stack(family, config, blocks))
        self._stack = self._stacks[0] if len(self._stacks) == 1 else None

    @property
    def is_from_transformers(self) -> bool:
        """Whether the model follows the conventions of Hugging Face's."""
        return hasattr(getattr(self.net, "config", None), "model_type")

    @property
    def hides_padding(self) -> bool:
        """Whether the model is known to give a right-padded row what it gives alone."""
        return self._stack is not None and self.is_from_transformers

    @property
    def max_tokens(self) -> int | None:
        """The longest row that the table of positions allows, if there is one."""
        if self._stack is None or self._stack.family.positions == "relative":
            return None
        config = self._stack.config
        offset = config.pad_token_id + 1 if self._stack.family.positions == "tokens" else 0
        return int(config.max_position_embeddings - offset)

    @property
    def counts_padding(self) -> bool:
        """Whether left padding shifts positions. Unknown models are taken to."""
        return self._stack is None or self._stack.family.positions == "columns"

    @cached_property
    def is_causal(self) -> bool:
        """Whether the model's attention says that no token sees a later one."""
        flags = [getattr(module, "is_causal", None) for module in self.net.modules()]
        return {flag for flag in flags if isinstance(flag, bool)} == {True}

    @property
    def fills_masks(self) -> bool:
        """Whether the model is a masked language model."""
        return type(self.net).__name__.endswith("ForMaskedLM")

    @property
    def classifies(self) -> bool:
        """Whether the model is a classifier of whole sequences."""
        return type(self.net).__name__.endswith("ForSequenceClassification")

    def first_token_points(self, sites: Iterable[Site]) -> list[Point]:
        """The tensors that can be cut to their first token, if the output needs no other token."""
        if not self.classifies or self._stack is None or not self._stack.family.after_attention:
            return []
        block = self._stack.blocks[-1]
        inside = {*block.modules()}
        for point in map(self.locate, sites):
            if point.module in inside and (point.module, point.side) != (block, "input"):
                return []
        module = block.get_submodule(self._stack.family.after_attention)
        return [Point(module, "input", key) for key in (0, 1)]

    @cached_property
    def _generates(self) -> bool:
        can_generate = getattr(self.net, "can_generate", None)
        return bool(
            can_generate and can_generate() and not (self.fills_masks or self._is_encoder_decoder)
        )

    @property
    def language_head(self) -> nn.Module | None:
        """The output projection, if the model predicts next tokens."""
        net: Any = self.net
        return net.get_output_embeddings() if self._generates else None

    @cached_property
    def identity(self) -> Identity:
        """The checkpoint's name and the model's shape."""
        config = self._stack.config if self._stack else getattr(self.net, "config", None)
        if getattr(config, "model_type", None) is None:
            return Identity("", {"parameters": sum(p.numel() for p in self.net.parameters())})
        keys = {"family": "model_type", "layers": "num_hidden_layers", "width": "hidden_size"}
        shape = {key: getattr(config, name, "unknown") for key, name in keys.items()}
        return Identity(str(getattr(config, "name_or_path", "")), shape)

    def named_sites(self) -> dict[Site, int]:
        """Every named component, in the order of the forward pass, with its width."""
        if self._stack is None:
            return {}
        config = self._stack.config
        width = config.hidden_size
        inner = getattr(config, "intermediate_size", None) or config.n_inner or 4 * width
        return {Site("embedding_output"): width} | {
            Site(component, layer=layer): inner if component == "mlp_activation" else width
            for layer in range(len(self._stack.blocks))
            for component in self._stack.family.components
        }

    def locate(self, site: Site) -> Point:
        """The point that `site` means."""
        if isinstance(site, ModuleSite):
            return Point(self._module(site), site.side, site.key, site.call, site)
        if site.component not in COMPONENTS:
            hint = suggest(site.component, COMPONENTS)
            if site.component in dict(self.net.named_modules()):
                hint = f"For a dotted path, use iv.Site.module({site.component!r})."
            raise SiteError(f"{site}: there is no such component. {hint}")
        if self._stack is None:
            cause = (
                f"holds {len(self._stacks)} transformers"
                if self._stacks
                else f"is not of a family with named components ({', '.join(FAMILIES)})"
            )
            raise SiteError(
                f"{site}: {type(self.net).__name__} {cause}. Use iv.Site.module(path); "
                "model.sites() lists the paths."
            )
        blocks = self._stack.blocks
        if site.component == "embedding_output":
            if site.layer is not None:
                raise SiteError(f"{site}: the embeddings have no layer. Leave layer= out.")
            return Point(blocks[0], "input", label=site)
        if site.layer is None or not -len(blocks) <= site.layer < len(blocks):
            raise SiteError(f"{site}: layer= must be from 0 to {len(blocks) - 1} in this model.")
        path, side = self._stack.family.components[site.component]
        return Point(blocks[site.layer].get_submodule(path), side, label=site)

    @property
    def _is_encoder_decoder(self) -> bool:
        return bool(getattr(getattr(self.net, "config", None), "is_encoder_decoder", False))

    def _module(self, site: ModuleSite) -> nn.Module:
        try:
            module = self.net.get_submodule(site.component)
        except AttributeError:
            paths = [path for path, _ in self.net.named_modules() if path]
            raise SiteError(
                f"{site}: the model has no such module. {suggest(site.component, paths)}"
            ) from None
        parts = site.component.split(".")
        if self._is_encoder_decoder and "encoder" not in parts:
            raise SiteError(
                f"{site}: in an encoder-decoder model only the encoder has sites, because the "
                "attention mask does not describe the decoder's tokens."
            )
        for depth in range(len(parts) + 1):
            owner = self.net.get_submodule(".".join(parts[:depth]))
            if isinstance(owner, nn.TransformerEncoder | nn.TransformerDecoder):
                owner = owner.layers[0]
            if isinstance(owner, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
                owner = owner.self_attn
            if getattr(owner, "batch_first", True) is False:
                raise SiteError(
                    f"{site}: this module has batch_first=False, and sites need the batch on the "
                    "first axis. Build it with batch_first=True."
                )
        return module
