"""Finding how a model's blocks read from its residual stream and add to it.

Nothing is assumed from a family's name. One pass shows which norm feeds each branch, and whether
each block's output really is its input plus its two branches.
"""

import copy
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from intervene.analysis.circuits.graph import Graph
from intervene.architectures import Architecture, HookPoint
from intervene.architectures.network import Network
from intervene.architectures.sharding import shard_group
from intervene.errors import SiteError
from intervene.hooks.core import Hook, forward
from intervene.hooks.monkeypatch import Override, overridden
from intervene.inputs import Inputs
from intervene.sites import Site
from intervene.utils.activations import Ints
from intervene.utils.tolerance import rounding

Rules = Mapping[nn.Module, Override]  # that correct gradients
_QKV = ("query_output", "key_output", "value_output")
_COMPONENTS = (
    "block_input",
    "head_output",
    "attention_output",
    "mlp_input",
    "mlp_output",
    "block_output",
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
class Norm:
    """A norm of the model, which is called without its hooks. With no `module`, it does nothing."""

    module: nn.Module | None
    rule: Override | None = None

    def __call__(self, stream: Tensor) -> Tensor:
        if self.module is None:
            return stream
        normed: Tensor = (
            self.rule(self.module.forward, stream) if self.rule else self.module.forward(stream)
        )
        return normed

    def with_rules(self, gradient_rules: Rules) -> "Norm":
        """The same norm, with its gradient corrected as in the model's own pass."""
        return replace(self, rule=gradient_rules.get(self.module)) if self.module else self


@dataclass(frozen=True)
class QKVProjection:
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

    def ungrouped(self, output: Tensor) -> Tensor:
        """The layer's `output`, with a copy of its key and value head for each query head."""
        return output[..., self.columns.ravel()] if self.is_grouped else output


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
    projections: list[QKVProjection]
    attention_norm: Norm
    mlp_norm: Norm
    after_heads: Norm | None
    is_parallel: bool
    reading: Tensor
    writing: Tensor

    def ungrouping(self, overrides: dict[nn.Module, Override], gradient_rules: Rules) -> list[Hook]:
        """The hooks that give each query head its own keys and values. Adds to `overrides`."""
        if not any(projection.is_grouped for projection in self.projections):
            return []
        overrides[self.attention] = partial(self._attend_ungrouped, gradient_rules)
        return [Hook(projection.point, projection.ungrouped) for projection in self.projections]

    def _attend_ungrouped(self, rules: Rules, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The attention's `forward`, for projections whose outputs have been `ungrouped`."""
        attention: Any = copy.copy(self.attention)  # it shares the submodules and their hooks
        attention.num_key_value_groups = 1
        attention.num_key_value_heads = len(self.writing)
        if isinstance(getattr(attention, "k_norm", None), nn.Module):
            vars(attention)["k_norm"] = partial(self._normalise_ungrouped_keys, rules)
        return type(attention).forward(attention, *args, **kwargs)

    def _normalise_ungrouped_keys(self, rules: Rules, keys: Tensor) -> Tensor:
        """The keys' norm. One that spans all heads, as in OLMo 2, has its weights ungrouped too."""
        norm: Any = self.attention.k_norm
        by_point = {projection.point: projection for projection in self.projections}
        projection = by_point[self.points["key_output"]]
        if keys.shape[-1] == projection.columns.size:
            rule = rules.get(norm)
            weights = norm.named_parameters(recurse=False)
            norm = copy.copy(norm)
            vars(norm).pop("forward", None)  # an override would call the original
            norm._parameters = {name: projection.ungrouped(weight) for name, weight in weights}
            return Norm(norm, rule)(keys)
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
        if shard_group(network.net) is not None:
            raise SiteError(
                "Edges are computed from each head's weights, and a sharded model has only a part "
                "of those here. Load it with device_map='auto', or use patch_heads."
            )
        depth = architecture.depth(Site("block_input"))
        by_layer = [self._points(layer) for layer in range(depth)]
        watched = [point for points in by_layer for point in points.values()]
        watched += [point for points in by_layer for point in _qkv_inputs(points)]
        self._seen: dict[HookPoint, Tensor] = {}
        hooks = [Hook(point, partial(self._keep, point)) for point in dict.fromkeys(watched)]
        forward(network.net, inputs, hooks, stop_early=True)
        self._tolerance = max(4 * rounding(network.net, self._seen[watched[0]]), 1e-5)
        self.blocks = [self._block(layer, points) for layer, points in enumerate(by_layer)]
        for layer, (points, next_points) in enumerate(itertools.pairwise(by_layer)):
            output = self._seen[points["block_output"]]
            if not self._agree(output, self._seen[next_points["block_input"]]):
                raise NotASum(architecture, f"the stream changes after block {layer} has ended")
        self._require_ungrouped_alike(network, inputs)
        self._seen.clear()
        heads = [len(block.writing) for block in self.blocks]
        self.graph = Graph(heads, [block.is_parallel for block in self.blocks])

    @property
    def end(self) -> HookPoint:
        """The output of the last block."""
        return self.blocks[-1].points["block_output"]

    @property
    def bytes_per_token(self) -> int:
        """About the most that an analysis keeps: a vector for each writer, and a backward pass."""
        writing = self.blocks[0].writing
        vectors = len(self.graph.writers) + 9 * len(writing) + 40 * len(self.blocks)
        return vectors * writing.shape[2] * max(4, writing.element_size())

    def _require_ungrouped_alike(self, network: Network, inputs: Inputs) -> None:
        """Raise unless the model computes the same when no heads share their keys and values."""
        overrides: dict[nn.Module, Override] = {}
        hooks = [hook for block in self.blocks for hook in block.ungrouping(overrides, {})]
        if not hooks:
            return
        expected = self._seen[self.end]
        reason = "its heads share keys and values in an unknown way"
        try:
            with overridden(overrides):
                hooks.append(Hook(self.end, partial(self._keep, self.end)))
                forward(network.net, inputs, hooks, stop_early=True)
        except RuntimeError as error:  # its attention expects other shapes
            raise NotASum(self.architecture, reason) from error
        if not self._agree(self._seen[self.end], expected, len(self.blocks)):
            raise NotASum(self.architecture, reason)

    def _points(self, layer: int) -> dict[str, HookPoint]:
        sites = {name: Site(name, layer=layer) for name in _COMPONENTS}
        for name, site in sites.items():
            if not self.architecture.has(site):
                raise NotASum(self.architecture, f"block {layer} has no {name} that can be found")
        points = {name: self.architecture.locate(site) for name, site in sites.items()}
        return points | {"heads_sum": HookPoint(points["head_output"].module, "output")}

    def _keep(self, point: HookPoint, values: Tensor) -> Tensor:
        self._seen[point] = values.reshape(-1, values.shape[-1]).clone()
        return values

    def _agree(self, actual: Tensor, expected: Tensor, blocks: int = 1) -> bool:
        """Whether each token's vector is the same in both, up to the rounding of `blocks`."""
        if actual.shape != expected.shape:
            return False
        actual, expected = actual.cpu().double(), expected.cpu().double()
        allowed = blocks * self._tolerance * expected.norm(dim=1)
        return bool(((actual - expected).norm(dim=1) <= allowed).all())

    def _norm_between(self, block: nn.Module, stream: Tensor, branch_input: Tensor) -> Norm | None:
        """The norm of `block`, or else the identity, that turns `stream` into `branch_input`."""
        modules = [child for child in block.children() if "Norm" in type(child).__name__]
        for norm in map(Norm, [*modules, None]):
            if self._agree(norm(stream), branch_input):
                return norm
        return None

    def _block(self, layer: int, points: dict[str, HookPoint]) -> Block:
        seen = {name: self._seen[point] for name, point in points.items()}
        module = points["block_input"].module
        block_input, mlp_input = seen["block_input"], seen["mlp_input"]
        middle = block_input + seen["attention_output"].to(block_input.device)
        if not self._agree(middle + seen["mlp_output"].to(middle.device), seen["block_output"]):
            reason = f"the output of block {layer} is not its input plus its attention and its MLP"
            raise NotASum(self.architecture, reason)

        query_input, key_input, value_input = (self._seen[point] for point in _qkv_inputs(points))
        is_shared = key_input.equal(query_input) and value_input.equal(query_input)
        attention_norm = self._norm_between(module, block_input, query_input)
        sequential_norm = self._norm_between(module, middle, mlp_input)
        parallel_norm = self._norm_between(module, block_input, mlp_input)
        if sequential_norm and parallel_norm:
            # The attention adds so little that both fit, so the closer fit decides.
            sequential_error = (sequential_norm(middle) - mlp_input).norm()
            parallel_error = (parallel_norm(block_input) - mlp_input).norm()
            if parallel_error < sequential_error:
                sequential_norm = None
        mlp_norm = sequential_norm or parallel_norm
        if attention_norm is None or mlp_norm is None or not is_shared:
            reason = f"a branch of block {layer} reads something other than the normalised stream"
            raise NotASum(self.architecture, reason)

        heads = self.architecture.heads(Site("head_output", layer=layer))
        head_width = seen["head_output"].shape[1] // heads
        projections = _projections(points, heads, head_width)
        attention = self.architecture.locate(Site("attention_weights", layer=layer)).module
        reading = [
            matrix_of(projection.point.module, query_input)[projection.columns]
            for projection in projections
        ]
        output_layer = points["heads_sum"].module
        last_module = points["attention_output"].module
        return Block(
            module,
            points,
            attention,
            projections,
            attention_norm,
            mlp_norm,
            after_heads=None if last_module is output_layer else Norm(last_module),
            is_parallel=sequential_norm is None,
            reading=torch.cat(reading),
            writing=matrix_of(output_layer, seen["head_output"]).T.unflatten(
                0, (heads, head_width)
            ),
        )


def _qkv_inputs(points: dict[str, HookPoint]) -> list[HookPoint]:
    """The inputs of the layers that make one block's queries, keys and values."""
    return [HookPoint(points[name].module, "input") for name in _QKV]


def _projections(points: dict[str, HookPoint], heads: int, head_width: int) -> list[QKVProjection]:
    by_kind = []
    for name in _QKV:
        view = points[name].view
        by_head = np.array(view.columns or range(view.width or 0)).reshape(-1, head_width)
        by_kind.append(by_head.repeat(heads // len(by_head), axis=0))
    by_reader = np.concatenate(by_kind)

    def projection(point: HookPoint, readers: range) -> QKVProjection:
        columns = by_reader[readers]
        is_grouped = columns.size > (point.view.width or 0)
        return QKVProjection(point, readers, columns, is_grouped)

    if points["query_output"] == points["key_output"]:  # one fused layer makes all three
        return [projection(points["query_output"], range(3 * heads))]
    return [
        projection(points[name], range(number * heads, (number + 1) * heads))
        for number, name in enumerate(_QKV)
    ]


def matrix_of(linear: Any, like: Tensor) -> Tensor:
    """`[outputs, inputs]`: the weights of a linear layer that takes inputs such as `like`."""
    weight = getattr(linear, "weight", None)
    if type(weight) is nn.Parameter and not weight.is_meta and weight.dtype == like.dtype:
        if type(linear) is nn.Linear:
            return weight.detach()
        if type(linear).__name__ == "Conv1D":
            return weight.detach().T
    # With an adapter, or quantised or offloaded weights, the matrix is read from the layer's
    # outputs for each unit vector and for zero. The scale keeps a bias from swamping them in half
    # precision.
    scale = 64
    width = like.shape[1]
    probes = scale * torch.eye(width + 1, width, dtype=like.dtype, device=like.device)
    outputs: Tensor = linear.forward(probes)  # its hooks belong to the model's own pass
    return ((outputs[:-1] - outputs[-1]) / scale).T
