"""The prompts among the arguments of `generate`, with their padding moved to the left."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from intervene.architectures.network import Network
from intervene.errors import InputError
from intervene.inputs import Layout
from intervene.inputs.arguments import is_per_token
from intervene.inputs.collate import batch_size
from intervene.inputs.image_batches import with_image_spans
from intervene.inputs.layout import layout_of
from intervene.utils.activations import on_device


def padded_prompts(
    network: Network, named: Mapping[str, Any], pad: int | None, known: Layout | None
) -> tuple[dict[str, Any], Layout]:
    """The arguments with which new tokens follow each prompt directly, and the prompts' layout.

    Args:
        pad: The token that `generate` would mask, if it is given no mask.
        known: The layout, if the library has made the prompts.
    """
    collator = network.collator
    arguments = dict(named)
    main_input = getattr(network.architecture.core, "main_input_name", "input_ids")
    if main_input == "input_ids":
        inputs = arguments.pop("inputs", None)
        if inputs is not None:
            arguments["input_ids"] = inputs
    ids = arguments.get("input_ids")
    if isinstance(ids, Tensor) and arguments.get("attention_mask") is None:
        if known is not None and known.is_padded:
            arguments["attention_mask"] = on_device(known.mask(), ids.device).long()
        elif pad is not None and (ids == pad).any():
            arguments["attention_mask"] = (ids != pad).long()
    arguments |= collator.padding_arguments(arguments)
    layout = _layout(network, arguments, known)
    if layout.problem:
        raise InputError(f"generate cannot be followed: {layout.problem.split('. ')[0]}.")
    if layout.is_padded and not network.architecture.is_encoder_decoder:
        order = torch.from_numpy(layout.mask().argsort(axis=1, kind="stable"))
        for name, value in arguments.items():
            if is_per_token(name, value, order.shape):
                arguments[name] = value[torch.arange(len(value))[:, None], order]
        layout = _layout(network, arguments, known)
    if not collator.accepts("attention_mask"):
        arguments.pop("attention_mask", None)
    return arguments, layout


def _layout(network: Network, named: Mapping[str, Any], known: Layout | None) -> Layout:
    embeds = named.get("inputs_embeds")
    if named.get("attention_mask") is None and isinstance(embeds, Tensor):
        named = {**named, "attention_mask": torch.ones(embeds.shape[:2])}
    tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
    layout = layout_of(batch_size(tensors, ()), named, known.spans if known else None)
    if known is None:
        return with_image_spans(network.collator.net, layout, named)
    return replace(layout, images=known.images)
