"""Listing a model's modules as sites, with their widths."""

import contextlib
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from intervene.architectures.network import Network
from intervene.errors import SiteError
from intervene.hooks.containers import tensor_in
from intervene.hooks.core import Hook, forward
from intervene.hooks.freezing import frozen
from intervene.hooks.integrations.compilation import uncompiled
from intervene.hooks.tower_tokens import TowerTokens
from intervene.inputs import Inputs, Layout
from intervene.sites import Site


def declared_sites(net: nn.Module) -> dict[Site, int | None]:
    """Each callable submodule's output, with the width that it declares, if any."""
    return {
        Site.module(path): getattr(module, "out_features", getattr(module, "embedding_dim", None))
        for path, module in net.named_modules()
        if path and not isinstance(module, nn.ModuleList | nn.ModuleDict)
    }


def layout_at(network: Network, inputs: Inputs, site: Site) -> Layout:
    """The tokens that `inputs` have at the component of `site`, which only a run may show."""
    point, layout = network.architecture.locate(site), inputs.layout
    if point.view.stream == "main" and layout.length:
        return layout
    seen: list[Tensor] = []

    def keep(activation: Tensor) -> Tensor:
        seen.append(activation)
        return activation

    with frozen(network.net), torch.no_grad():
        forward(network.net, inputs, [Hook(point, keep)], stop_early=True)
    if point.view.stream == "unmasked" and layout.images:
        return TowerTokens(seen[0], layout.images).layout
    return replace(layout.of(point.view.stream), length=seen[0].shape[-2])


def measured_sites(network: Network, inputs: Inputs) -> dict[Site, int]:
    """The output of each call of a submodule that can be a site, in the order of a pass."""
    paths = {module: path for path, module in network.net.named_modules() if path}
    calls = dict.fromkeys(paths, 0)
    seen: list[tuple[nn.Module, int, int]] = []

    def record(module: nn.Module, args: Any, output: Any) -> None:
        with contextlib.suppress(SiteError):
            tensor = tensor_in(output)
            if not tensor.is_nested and tensor.ndim >= 2 and len(tensor) == inputs.layout.size:
                width = tensor.shape[2] if tensor.ndim == 3 else math.prod(tensor.shape[1:])
                seen.append((module, calls[module], width))
        calls[module] += 1

    with contextlib.ExitStack() as stack, frozen(network.net), torch.no_grad(), uncompiled():
        for module in paths:
            stack.enter_context(module.register_forward_hook(record))
        network.net(*inputs.args, **inputs.kwargs)
    return {
        Site.module(paths[module], call=call if calls[module] > 1 else None): width
        for module, call, width in seen
    }
