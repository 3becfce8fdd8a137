"""One model's structure: its named components, their widths, and its identity."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cache, cached_property
from importlib.metadata import version
from typing import Any

from torch import nn

from intervene.architectures.components import COMPONENTS, CONNECTOR, Component
from intervene.architectures.families import FAMILIES, Family
from intervene.architectures.modifications import custom_classes
from intervene.architectures.points import HookPoint, TensorSpec
from intervene.architectures.rope import static_rope_length
from intervene.architectures.stacks import (
    Stack,
    find_connector,
    find_stacks,
    modules_along,
    stream_at,
)
from intervene.architectures.wrappers import core_of, unparallel
from intervene.errors import Argument, PythonOnly, SiteError, suggest
from intervene.inputs.arguments import has_hf_config
from intervene.inputs.layout import Stream
from intervene.saving.identity import Identity
from intervene.sites import PAIR, ModuleSite, Site, is_pair
from intervene.utils.indexing import resolve

# These components are in the decoder, but their tokens are the encoder's.
_ENCODER_TOKEN_COMPONENTS = ("cross_key_output", "cross_value_output")


class Architecture:
    """Finds sites in `net`, which may be a transformer, hold one, or be anything else.

    Attributes:
        net: The module that runs, without torch.compile or DDP wrappers.
        core: The base model inside `net` if that is a PEFT model, and otherwise `net`.
    """

    def __init__(self, net: nn.Module) -> None:
        self._given = net
        self.net = unparallel(net)
        self.core = core_of(net)
        self._stacks = {stack.name: stack for stack in find_stacks(self.core)}
        # `_main` takes the input's tokens. A site with no stack= means `_default`.
        mains = [stack for stack in self._stacks.values() if stack.stream == "main"]
        self._main = mains[0] if len(mains) == 1 else None
        self._default = next(iter(self._stacks.values())) if len(self._stacks) == 1 else None
        if self._main and (self._generates or self.classifies) and not self.is_encoder_decoder:
            self._default = self._main

    @property
    def is_from_transformers(self) -> bool:
        """Whether the model follows the conventions of Hugging Face's."""
        return has_hf_config(self.core)

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether the model has a decoder, whose tokens are not the input's."""
        return bool(getattr(getattr(self.core, "config", None), "is_encoder_decoder", False))

    @property
    def blocks(self) -> list[nn.Module]:
        """Those that take the input's tokens, if the model has one such list."""
        return list(self._main.blocks) if self._main else []

    @property
    def is_padding_invariant(self) -> bool:
        """Whether the model is known to give a right-padded row what it gives alone."""
        return bool(
            self._main and self._main.family.is_padding_invariant and self.is_from_transformers
        )

    @cached_property
    def is_stock_padding_invariant(self) -> bool:
        """Whether that holds with no doubt, as no module is of a class that a user wrote."""
        return self.is_padding_invariant and not custom_classes(self.net)

    @property
    def max_tokens(self) -> int | None:
        """The longest row that the table of positions allows, if there is one."""
        table = self._main.positions if self._main else None
        if table is None:
            return None
        offset = getattr(table, "offset", 0) if table.padding_idx is None else table.padding_idx + 1
        return int(table.num_embeddings - offset)

    @property
    def context(self) -> int | None:
        """The longest row that the model was made for. Rotary positions do not enforce it."""
        if self._main is None or getattr(self.core, "main_input_name", "input_ids") != "input_ids":
            return None
        declared = getattr(self._main.config, "max_position_embeddings", None)
        return self.max_tokens or (declared if isinstance(declared, int) and declared > 0 else None)

    @property
    def static_rope_length(self) -> float:
        """The length up to which rotary angles do not depend on the longest row of a batch."""
        return static_rope_length(self.net)

    @property
    def plain_mask_length(self) -> float:
        """The length up to which the attention hides just padding and, if causal, later tokens."""
        if self._main is None or not self._main.family.takes_full_mask:
            return 0
        config: Any = self._main.config
        is_whole = config is self.core.config  # and not one part of a larger model
        if not is_whole or config._attn_implementation not in ("sdpa", "eager"):
            return 0
        if not self.is_causal and _is_transformers_4():
            return 0  # its encoders take no mask with four axes
        return getattr(config, "sliding_window", None) or math.inf

    @property
    def counts_positions_from_ids(self) -> bool:
        """Whether the model skips pad tokens when it numbers positions, as RoBERTa does."""
        table = self._main.positions if self._main else None
        return table is not None and table.padding_idx is not None

    @cached_property
    def is_causal(self) -> bool:
        """Whether every attention declares that no token sees a later one, images aside."""
        flags = {
            module.is_causal
            for path, module in self.core.named_modules()
            if isinstance(getattr(module, "is_causal", None), bool)
            and stream_at(self.core, path) != "unmasked"
        }
        return flags == {True} and self.answer_token_type is None

    @property
    def answer_token_type(self) -> int | None:
        """The `token_type_ids` of an answer, if the tokens of the prompt all see one another."""
        model_type = getattr(getattr(self.core, "config", None), "model_type", "")
        return FAMILIES.get(model_type, Family()).answer_token_type

    @property
    def is_masked_lm(self) -> bool:
        """Whether the model is a masked language model."""
        return type(self.core).__name__.endswith("ForMaskedLM")

    @property
    def classifies(self) -> bool:
        """Whether the model is a classifier of whole sequences."""
        return type(self.core).__name__.endswith("ForSequenceClassification")

    def first_token_points(self, points: Iterable[HookPoint]) -> list[HookPoint]:
        """Where a classifier's last block can drop every token but the first.

        There are no such points if the family is unknown, or if one of `points` needs other tokens.
        """
        if not self.classifies or self._main is None or not self._main.family.after_attention:
            return []
        block = self._main.blocks[-1]
        inside = set(block.modules())
        for point in points:
            if point.module in inside and (point.module, point.side) != (block, "input"):
                return []
        module = block.get_submodule(self._main.family.after_attention)
        return [HookPoint(module, "input", key) for key in (0, 1)]

    def tokenwise_spans(
        self, block: nn.Module, points: Iterable[HookPoint] = ()
    ) -> list[tuple[HookPoint, HookPoint]]:
        """The first and last point of each stretch of `block` that treats every token on its own.

        The stretches are the attention's output projection and the MLP. There are none if those are
        unknown, or if one of `points` lies inside the block.
        """
        inside = set(block.modules()) - {block}
        if any(point.module in inside or point.earlier for point in points):
            return []
        components = self._components_of(block)
        names = ("head_output", "attention_output", "mlp_input", "mlp_output")
        if not components.keys() >= set(names):
            return []
        ends = [HookPoint(components[name].module, components[name].side) for name in names]
        return [(ends[0], ends[1]), (ends[2], ends[3])]

    def attention_projections(self, block: nn.Module) -> list[nn.Module]:
        """Those of the queries, keys and values of `block` that are plain linear layers."""
        components = self._components_of(block)
        names = components.keys() & {"query_output", "key_output", "value_output"}
        modules = dict.fromkeys(components[name].module for name in sorted(names))
        return [module for module in modules if type(module) is nn.Linear]

    def _components_of(self, block: nn.Module) -> dict[str, Component]:
        """The components of a block of the main stack. Any other module has none."""
        if self._main is not None:
            for layer, candidate in enumerate(self._main.blocks):
                if candidate is block:
                    return self._main.components(layer)
        return {}

    def last_block_of(self, points: Iterable[HookPoint]) -> nn.Module | None:
        """The last block that holds one of `points`, provided that the blocks hold all of them."""
        blocks = self.blocks
        layers = {module: layer for layer, block in enumerate(blocks) for module in block.modules()}
        indices = [layers.get(point.module, len(blocks)) for point in points]
        return blocks[max(indices)] if max(indices) < len(blocks) else None

    @cached_property
    def _generates(self) -> bool:
        can_generate = getattr(self.core, "can_generate", None)
        return bool(can_generate and can_generate() and not self.is_masked_lm)

    @property
    def continues_text(self) -> bool:
        """Whether the model is a causal language model, whose input is a prompt to continue."""
        return self._generates and not self.is_encoder_decoder

    @property
    def language_head(self) -> nn.Module | None:
        """The output projection, if the model predicts next tokens."""
        net: Any = self.core
        return net.get_output_embeddings() if self._generates else None

    @property
    def output_stream(self) -> Stream:
        """Which token sequence the model's output is over."""
        return "decoder" if self.is_encoder_decoder else "main"

    @property
    def decoder_start(self) -> tuple[int, ...]:
        """The tokens with which an encoder-decoder's answer begins. Other models have none."""
        if not (self.is_encoder_decoder and self._generates):
            return ()
        config = self.core.generation_config
        first = getattr(config, "decoder_start_token_id", None)
        first = getattr(config, "bos_token_id", None) if first is None else first
        ids = (first, getattr(config, "forced_bos_token_id", None))
        return tuple(token for token in ids if isinstance(token, int))

    def stream_of(self, module: nn.Module) -> Stream:
        """Which token sequence `module` works on."""
        streams = {stack.stream for stack in self._stacks.values()}
        if streams <= {"main"} and not self.is_encoder_decoder and not find_connector(self.core):
            return "main"
        path = next(
            (path for path, candidate in self.core.named_modules() if candidate is module), ""
        )
        return stream_at(self.core, path)

    @cached_property
    def identity(self) -> Identity:
        """The checkpoint's name and the model's shape."""
        config = self._default.config if self._default else getattr(self.core, "config", None)
        return Identity.of(self.core, config)

    def named_sites(self) -> dict[Site, int | None]:
        """Every named component, in the order of the forward pass, with its width."""
        sites: dict[Site, int | None] = {}
        for stack_name, stack in self._stacks.items():
            if stack.family.unsupported_reason:
                continue
            selector = None if stack is self._default else stack_name
            sites[Site("embedding_output", stack=selector)] = stack.components(0)[
                "block_input"
            ].width
            for layer in range(len(stack.blocks)):
                for name, component in stack.components(layer).items():
                    width = component.width
                    if component.heads:
                        width = sum(len(head) for head in component.heads)
                    token = -1 if component.side == "state" else None
                    site = Site(name, layer=layer, token=token, stack=selector)
                    sites[site] = None if component.side in ("weights", "state") else width
        if self._main and find_connector(self.core):
            sites[Site(CONNECTOR)] = self._main.width
        if sites and (head := self.language_head) is not None:
            sites[Site("logits")] = getattr(head, "out_features", None)
        return sites

    def heads(self, site: Site) -> int:
        """The number of heads at a named component."""
        if isinstance(site, ModuleSite):
            raise SiteError(f"{site}: a dotted path has no heads.")
        if site.component == "logits":
            raise SiteError(f"{site}: the logits have no heads.")
        return len(_require_heads(site, self._component(site)[1]))

    def depth(self, site: Site) -> int:
        """The number of blocks in the stack that a named component is in."""
        return len(self._stack(site).blocks)

    def has(self, site: Site) -> bool:
        """Whether the block at `site.layer` has the component."""
        components = self._stack(site).components(site.layer or 0)
        return all(name in components for name in site.component.split(PAIR))

    def locate(self, site: Site) -> HookPoint:
        """The hook point that `site` means."""
        if is_pair(site):
            return self._pair(site)
        if isinstance(site, ModuleSite):
            return self._by_path(site)
        if site.component == "logits":
            if (site.layer, site.head, site.stack) != (None, None, None):
                raise SiteError(f"{site}: the logits have no layer, head or stack. Leave it out.")
            view = TensorSpec(self.output_stream, is_logits=True)
            return HookPoint(self.core, "output", "logits", label=site, view=view)
        if site.component == CONNECTOR:
            return self._connector(site)
        stack, component = self._component(site)
        if component.side == "state":
            view = TensorSpec("state", token=site.token)
            return HookPoint(component.module, "state", repr(site.token), label=site, view=view)
        columns = None
        if component.heads or site.head is not None:
            heads = _require_heads(site, component)
            try:
                selected = resolve(site.head, len(heads))
                columns = tuple(dim for head in selected for dim in heads[head])
            except IndexError as error:
                raise SiteError(f"{site}: head {error} for {len(heads)} heads.") from None
            if component.side == "experts":  # only the chosen ones are computed
                view = TensorSpec(stack.stream, len(columns), may_be_flat=True)
                key = ",".join(map(str, selected))
                return HookPoint(component.module, "experts", key, label=site, view=view)
        view = TensorSpec(
            "main" if site.component in _ENCODER_TOKEN_COMPONENTS else stack.stream,
            component.width,
            None if columns == tuple(range(component.width)) else columns,
            may_be_flat=True,
            is_residual=site.component == "block_output",
            is_in_place=site.component == "block_middle",
        )
        if component.module in stack.blocks:
            several = "batch token stream width" if component.width > stack.width else None
            view = replace(view, axes=stack.family.stream_axes or several)
        if component.side == "weights":
            is_cross = site.component.startswith("cross")
            view = replace(view, keys="main" if is_cross else stack.stream)
        return HookPoint(component.module, component.side, label=site, view=view)

    def _connector(self, site: Site) -> HookPoint:
        connector = find_connector(self.core)
        if connector is None or self._main is None:
            raise SiteError(f"{site}: no module was found that joins a vision tower to this model.")
        if (site.layer, site.head, site.stack) != (None, None, None):
            raise SiteError(f"{site}: the connector has no layer, head or stack. Leave it out.")
        return HookPoint(
            connector, "output", label=site, view=TensorSpec("unmasked", self._main.width)
        )

    def _pair(self, site: Site) -> HookPoint:
        """The point that a transcoder writes, which also gives the one that it reads."""
        if site.dims is not None or site.head is not None or site.across == "concat":
            raise SiteError(f"{site}: a transcoder's site takes no dims, head or across='concat'.")
        if isinstance(site, ModuleSite):
            read = self.locate(replace(site, side="input", key=None))
            written = self.locate(replace(site, side="output"))
            return replace(written, label=site, earlier=read)
        names = site.component.split(PAIR, 1)
        read, written = (self.locate(replace(site, component=name)) for name in names)
        are_whole = not any(x.view.columns or x.view.keys or x.earlier for x in (read, written))
        if not are_whole or COMPONENTS.index(names[0]) >= COMPONENTS.index(names[1]):
            raise SiteError(
                f"{site}: name two whole components in the order of a pass, as in "
                "'mlp_input->mlp_output'."
            )
        width = (read.view.width or 0) + (written.view.width or 0)
        return replace(written, label=site, view=replace(written.view, width=width), earlier=read)

    def _component(self, site: Site) -> tuple[Stack, Component]:
        if site.component not in COMPONENTS:
            hint = suggest(site.component, COMPONENTS)
            if site.component in dict(self._given.named_modules()):
                hint = f"For a dotted path, use iv.Site.module({site.component!r})."
            raise SiteError(f"{site}: there is no such component. {hint}")
        stack = self._stack(site)
        if site.component == "embedding_output":
            if site.layer is not None:
                raise SiteError(f"{site}: the embeddings have no layer. Leave layer= out.")
            return stack, stack.components(0)["block_input"]
        count = len(stack.blocks)
        if site.layer is None or not -count <= site.layer < count:
            raise SiteError(
                f"{site}: ",
                Argument("layer"),
                PythonOnly("="),
                f" must be from 0 to {count - 1} in this model.",
            )
        components = stack.components(site.layer)
        if site.component not in components:
            raise SiteError(
                f"{site}: no such component was found in this block, which has "
                f"{', '.join(components)}.",
                *_dotted_path_advice(stack.config),
            )
        return stack, components[site.component]

    def _stack(self, site: Site) -> Stack:
        model = type(self.core).__name__
        if not self._stacks:
            raise SiteError(
                f"{site}: {model} has no named components, as no list of blocks was found in it.",
                *_dotted_path_advice(getattr(self.core, "config", None)),
            )
        stack = self._default if site.stack is None else self._stacks.get(site.stack)
        if stack is None:
            names = " or ".join(f"stack={name!r}" for name in self._stacks)
            raise SiteError(f"{site}: say which blocks of {model} are meant, with {names}.")
        if reason := stack.family.unsupported_reason:
            raise SiteError(f"{site}: {model} has no named components: {reason}.")
        return stack

    def _by_path(self, site: ModuleSite) -> HookPoint:
        module = self._module(site)
        stream = self.stream_of(module)
        if stream == "decoder" and self._projects_the_encoder(module):
            stream = "main"
        # An expert's rows are the tokens that were routed to it, in no fixed order.
        may_be_flat = self.is_from_transformers and "experts." not in site.component
        return HookPoint(
            module,
            "input" if site.side == "input" else "output",
            site.key,
            site.call,
            site,
            TensorSpec(stream, may_be_flat=may_be_flat),
        )

    def _projects_the_encoder(self, module: nn.Module) -> bool:
        """Whether `module` makes the keys or values of some cross-attention."""
        return any(
            component.module is module
            for stack in self._stacks.values()
            for layer in range(len(stack.blocks))
            for name, component in stack.components(layer).items()
            if name in _ENCODER_TOKEN_COMPONENTS
        )

    def _module(self, site: ModuleSite) -> nn.Module:
        # sparsify names its modules from the model without its head.
        headless = getattr(self.core, "base_model", None) if self.is_from_transformers else None
        for root in (self._given, self.net, self.core, headless or self.core):
            try:
                module = root.get_submodule(site.component)
                break
            except AttributeError:
                continue
        else:
            paths = [path for path, _ in self.core.named_modules() if path]
            raise SiteError(
                f"{site}: the model has no such module. {suggest(site.component, paths)}"
            )
        for owner in modules_along(root, site.component):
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


def _dotted_path_advice(config: Any) -> list[str]:
    """Advice on how to reach a module that has no component name."""
    advice = " Use iv.Site.module(path); model.sites(inputs) lists the paths."
    name = getattr(config, "model_type", None)
    if name in FAMILIES and FAMILIES[name].names:
        advice += f" Check the names given to iv.register_family: {dict(FAMILIES[name].names)}."
    elif name is not None:
        advice += f" iv.register_family({name!r}, ...) can name this family's parts."
    return [" Other modules need a dotted path in the Python library.", PythonOnly(advice)]


def _require_heads(site: Site, component: Component) -> tuple[range, ...]:
    if not component.heads:
        raise SiteError(
            f"{site}: this component has no heads. Those with heads are query_output, key_output, "
            "value_output, attention_weights, head_output and expert_output. Elsewhere, use dims=."
        )
    return component.heads


@cache
def _is_transformers_4() -> bool:
    return version("transformers").startswith("4.")
