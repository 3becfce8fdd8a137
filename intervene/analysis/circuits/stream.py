"""Finding how a model's blocks read from its residual stream and add to it.

Nothing is assumed from a family's name. One pass shows which norm feeds each branch, and whether
each block's output really is its input plus its two branches.
"""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from intervene.analysis.circuits.graph import Graph
from intervene.architectures import Architecture, HookPoint
from intervene.architectures.network import Network
from intervene.errors import SiteError
from intervene.hooks.core import Hook, forward
from intervene.hooks.monkeypatch import Override, overridden
from intervene.inputs import Inputs
from intervene.sites import Site
from intervene.utils.activations import Ints
from intervene.utils.tolerance import rounding

Norm = Callable[[Tensor], Tensor]
_QKV = ("query_output", "key_output", "value_output")
_COMPONENTS = (
    *("block_input", "head_output", "attention_output", "mlp_input", "mlp_output", "block_output"),
    *_QKV,
)


class NotASum(SiteError):
    """A model has no edges that can be patched."""

    def __init__(self, architecture: Architecture, reason: str) -> None:
        super().__init__(
            f"{type(architecture.core).__name__} cannot be split into edges: {reason}. Edges need "
            "a pre-norm transformer, whose residual stream is the sum of its input, its heads and "
            "its MLPs. patch_heads and patch_tokens do not."
        )


def require_one_stream(architecture: Architecture) -> None:
    """Raise for an encoder-decoder."""
    if architecture.is_encoder_decoder:
        raise NotASum(architecture, "it has an encoder and a decoder, each with its own stream")


@dataclass(frozen=True)
class Projection:
    """A linear layer that makes queries, keys or values, or all three.

    Attributes:
        point: Its output.
        readers: Which of the layer's readers it serves, counted from the first query.
        columns: `[readers, head width]`: the outputs that it computes for each of them.
        is_grouped: Whether several readers share outputs, as in grouped-query attention.
    """

    point: HookPoint
    readers: range
    columns: Ints
    is_grouped: bool

    @cached_property
    def places(self) -> Ints:
        """The same as `columns`, in an output that has been through `ungrouped`."""
        size = self.columns.size
        return np.arange(size).reshape(self.columns.shape) if self.is_grouped else self.columns

    def ungrouped(self, x: Tensor) -> Tensor:
        """The output `x`, with a copy of its key and value head for each query head."""
        return x[..., self.columns.ravel()] if self.is_grouped else x


@dataclass(frozen=True)
class Block:
    """One layer's part in the stream.

    Attributes:
        points: Those of its components, by name, and of `"heads_sum"`: the projection of all heads.
        attention: The module that attends.
        after_heads: The norm between that projection and the stream, if there is one.
        is_parallel: Whether the MLP reads the block's input, without the attention's output.
        reading: `[3 * heads, head width, width]`: the weights of each query, key and value.
        writing: `[heads, head width, width]`: the output weights of each head.
    """

    module: nn.Module
    points: dict[str, HookPoint]
    attention: nn.Module
    projections: list[Projection]
    attention_norm: Norm
    mlp_norm: Norm
    after_heads: Norm | None
    is_parallel: bool
    reading: Tensor
    writing: Tensor

    def ungrouping(self, overrides: dict[nn.Module, Override]) -> list[Hook]:
        """The hooks that give each query head its own keys and values. Adds to `overrides`."""
        if not any(own.is_grouped for own in self.projections):
            return []
        overrides[self.attention] = self._attend_ungrouped
        return [Hook(own.point, own.ungrouped) for own in self.projections]

    def _attend_ungrouped(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The attention's `forward`, for projections whose outputs have been `ungrouped`."""
        attention: Any = copy.copy(self.attention)  # it shares the submodules and their hooks
        attention.num_key_value_groups, attention.num_key_value_heads = 1, len(self.writing)
        if isinstance(getattr(attention, "k_norm", None), nn.Module):
            vars(attention)["k_norm"] = self._normalise_ungrouped_keys
        return type(attention).forward(attention, *args, **kwargs)

    def _normalise_ungrouped_keys(self, keys: Tensor) -> Tensor:
        """The keys' norm. One that spans all heads, as in OLMo 2, has its weights ungrouped too."""
        norm: Any = self.attention.k_norm
        projection = next(x for x in self.projections if x.point == self.points["key_output"])
        if keys.shape[-1] == projection.columns.size:
            norm, weights = copy.copy(norm), norm.named_parameters(recurse=False)
            norm._parameters = {name: projection.ungrouped(weight) for name, weight in weights}
        normed: Tensor = norm(keys)
        return normed


class ResidualStream:
    """The blocks of a model whose stream is a sum. Raises `NotASum` for any other model.

    Args:
        inputs: Any batch, on which to look at the model.
    """

    def __init__(self, network: Network, inputs: Inputs) -> None:
        self.architecture = architecture = network.architecture
        require_one_stream(architecture)
        points = [self._points(layer) for layer in range(architecture.depth(Site("block_input")))]
        watched = [point for own in points for point in own.values()]
        watched += [HookPoint(own[name].module, "input") for own in points for name in _QKV]
        self._seen: dict[HookPoint, Tensor] = {}
        hooks = [Hook(point, partial(self._keep, point)) for point in dict.fromkeys(watched)]
        forward(network.net, inputs, hooks, stop_early=True)
        self._allowed = max(4 * rounding(network.net, self._seen[watched[0]]), 1e-5)
        self.blocks = [self._block(layer, own) for layer, own in enumerate(points)]
        for layer, (before, after) in enumerate(itertools.pairwise(points)):
            if not self._agree(
                self._seen[before["block_output"]], self._seen[after["block_input"]]
            ):
                raise NotASum(architecture, f"the stream changes after block {layer} has ended")
        self._require_ungrouped_alike(network, inputs)
        self._seen.clear()
        heads = [len(block.writing) for block in self.blocks]
        self.graph = Graph(heads, [block.is_parallel for block in self.blocks])

    @property
    def bytes_per_token(self) -> int:
        """About the most that an analysis keeps: a vector for each writer, and a backward pass."""
        writing = self.blocks[0].writing
        vectors = len(self.graph.writers) + 9 * len(writing) + 40 * len(self.blocks)
        return vectors * writing.shape[2] * max(4, writing.element_size())

    def _require_ungrouped_alike(self, network: Network, inputs: Inputs) -> None:
        """Raise unless the model computes the same when no heads share their keys and values."""
        overrides: dict[nn.Module, Override] = {}
        if not (hooks := [hook for block in self.blocks for hook in block.ungrouping(overrides)]):
            return
        end = self.blocks[-1].points["block_output"]
        expected, reason = self._seen[end], "its heads share keys and values in an unknown way"
        try:
            with overridden(overrides):
                hooks.append(Hook(end, partial(self._keep, end)))
                forward(network.net, inputs, hooks, stop_early=True)
        except RuntimeError as error:  # its attention has other ideas of the shapes
            raise NotASum(self.architecture, reason) from error
        if not self._agree(self._seen[end], expected, len(self.blocks)):
            raise NotASum(self.architecture, reason)

    def _points(self, layer: int) -> dict[str, HookPoint]:
        sites = {name: Site(name, layer=layer) for name in _COMPONENTS}
        for name, site in sites.items():
            if not self.architecture.has(site):
                raise NotASum(self.architecture, f"block {layer} has no {name} that can be found")
        points = {name: self.architecture.locate(site) for name, site in sites.items()}
        return points | {"heads_sum": HookPoint(points["head_output"].module, "output")}

    def _keep(self, point: HookPoint, x: Tensor) -> Tensor:
        self._seen[point] = x.reshape(-1, x.shape[-1]).clone()
        return x

    def _agree(self, found: Tensor, expected: Tensor, blocks: int = 1) -> bool:
        """Whether each token's vector is the same in both, up to the rounding of `blocks`."""
        if found.shape != expected.shape:
            return False
        found, expected = found.cpu().double(), expected.cpu().double()
        allowed = blocks * self._allowed * expected.norm(dim=1)
        return bool(((found - expected).norm(dim=1) <= allowed).all())

    def _block(self, layer: int, points: dict[str, HookPoint]) -> Block:
        seen = {name: self._seen[point] for name, point in points.items()}
        module, entry = points["block_input"].module, seen["block_input"]
        middle = entry + seen["attention_output"].to(entry.device)
        if not self._agree(middle + seen["mlp_output"].to(entry.device), seen["block_output"]):
            reason = f"the output of block {layer} is not its input plus its attention and its MLP"
            raise NotASum(self.architecture, reason)

        def norm_between(stream: Tensor, branch_input: Tensor) -> Norm | None:
            norms = [own for own in module.children() if "Norm" in type(own).__name__]
            options: list[Norm] = [*(partial(_call, own) for own in norms), _unchanged]
            return next((own for own in options if self._agree(own(stream), branch_input)), None)

        inputs = [self._seen[HookPoint(points[name].module, "input")] for name in _QKV]
        attention_norm = norm_between(entry, inputs[0])
        sequential = norm_between(middle, seen["mlp_input"])
        parallel = norm_between(entry, seen["mlp_input"])
        if sequential and parallel:  # the attention adds too little to tell by that
            errors = [
                (own(stream) - seen["mlp_input"]).norm()
                for own, stream in ((sequential, middle), (parallel, entry))
            ]
            sequential = sequential if errors[0] <= errors[1] else None
        mlp_norm, is_shared = sequential or parallel, all(x.equal(inputs[0]) for x in inputs)
        if attention_norm is None or mlp_norm is None or not is_shared:
            reason = f"a branch of block {layer} reads something other than the normalised stream"
            raise NotASum(self.architecture, reason)

        heads = self.architecture.heads(Site("head_output", layer=layer))
        size = seen["head_output"].shape[1] // heads
        projections = _projections(points, heads, size)
        attention = self.architecture.locate(Site("attention_weights", layer=layer)).module
        reading = [_matrix(own.point.module, inputs[0])[own.columns] for own in projections]
        out, after = points["heads_sum"].module, points["attention_output"].module
        return Block(
            module,
            points,
            attention,
            projections,
            attention_norm,
            mlp_norm,
            after_heads=None if after is out else partial(_call, after),
            is_parallel=sequential is None,
            reading=torch.cat(reading),
            writing=_matrix(out, seen["head_output"]).T.unflatten(0, (heads, size)),
        )


def _projections(points: dict[str, HookPoint], heads: int, size: int) -> list[Projection]:
    columns = []
    for name in _QKV:
        view = points[name].view
        own = np.array(view.columns or range(view.width or 0)).reshape(-1, size)
        columns.append(own.repeat(heads // len(own), axis=0))
    parts = [(points[name], range(at * heads, (at + 1) * heads)) for at, name in enumerate(_QKV)]
    if points[_QKV[0]] == points[_QKV[1]]:  # one fused layer
        parts = [(points[_QKV[0]], range(3 * heads))]
    every = np.concatenate(columns)
    return [
        Projection(point, readers, every[readers], every[readers].size > (point.view.width or 0))
        for point, readers in parts
    ]


def _matrix(linear: Any, x: Tensor) -> Tensor:
    """`[outputs, inputs]`: the weights of a linear layer that takes inputs like `x`."""
    weight = getattr(linear, "weight", None)
    if type(weight) is nn.Parameter and not weight.is_meta and weight.dtype == x.dtype:
        if type(linear) is nn.Linear:
            return weight.detach()
        if type(linear).__name__ == "Conv1D":
            return weight.detach().T
    # An adapter, quantised or offloaded weights: read them off what the layer gives. The scale
    # keeps a bias from swamping them in half precision.
    scale, width = 64, x.shape[1]
    results = _call(linear, scale * torch.eye(width + 1, width, dtype=x.dtype, device=x.device))
    return ((results[:-1] - results[-1]) / scale).T


def _call(module: nn.Module, x: Tensor) -> Tensor:
    result: Tensor = module.forward(x)  # without its hooks, which belong to the model's own pass
    return result


def _unchanged(x: Tensor) -> Tensor:
    return x
