"""The neurons and features whose directions lie nearest to a subspace."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from intervene.analysis.circuits.stream import matrix_of
from intervene.architectures import Architecture
from intervene.architectures.sharding import shard_group
from intervene.errors import InputError
from intervene.interventions.bases import Rotation, SparseAutoencoder
from intervene.interventions.bases.autoencoders.objects import tensor_like
from intervene.sites import ModuleSite, Site

_LISTED = 10
# The places in the residual stream, with 1 where the MLP of the same layer has written too.
_STREAM = {"block_input": 0, "block_middle": 0, "block_output": 1}


@dataclass(frozen=True)
class Nearest:
    """The cosines of the units nearest to a subspace, and the largest that a random one has."""

    cosines: dict[str, float]
    by_chance: float


def nearest_neurons(
    architecture: Architecture, subspaces: Sequence[tuple[Site, Tensor]], seed: int
) -> Nearest:
    """Those that write to each site, or else its own. A subspace is its orthonormal columns."""
    units = (
        (prefix, directions, columns)
        for site, columns in subspaces
        for prefix, directions in _neurons(architecture, site, columns)
    )
    return _nearest(units, seed)


def nearest_features(
    sae: SparseAutoencoder, subspaces: Sequence[tuple[Site, Tensor]], seed: int
) -> Nearest:
    """Those of `sae`, by the directions that they write."""
    coder = sae.sae
    fitting = [columns for _, columns in subspaces if len(columns) == coder.output_width]
    if not fitting:
        widths = sorted({len(columns) for _, columns in subspaces})
        raise InputError(f"sae writes {coder.output_width} values, but the sites have {widths}.")
    return _nearest([("feature ", coder.directions(), columns) for columns in fitting], seed)


def _neurons(
    architecture: Architecture, site: Site, columns: Tensor
) -> Iterator[tuple[str, Tensor | None]]:
    """The start of some neurons' names, and their directions. `None` is the site's own axes."""
    is_whole = not isinstance(site, ModuleSite) and site.dims is None and site.across != "concat"
    layers = range(0)
    if is_whole and site.layer is not None and shard_group(architecture.net) is None:
        layer = site.layer % architecture.depth(site)
        if site.component == "mlp_output":
            layers = range(layer, layer + 1)
        elif site.component in _STREAM:
            layers = range(layer + _STREAM[site.component])
    inner = [Site("mlp_activation", layer=layer, stack=site.stack) for layer in layers]
    inner = [at for at in inner if architecture.has(at)]
    for at in inner:
        point = architecture.locate(at)
        weights = tensor_like(point.module)
        device = columns.device if weights.is_meta else weights.device  # they may be offloaded
        like = weights.new_zeros(1, point.view.width or 0, device=device)
        directions = matrix_of(point.module, like).T
        last = architecture.locate(Site("mlp_output", layer=at.layer, stack=at.stack)).module
        if last is not point.module:  # a norm scales each dimension
            directions = last.forward(directions)
        yield f"m{at.layer}.n", directions
    if not inner:
        yield "neuron " if site.layer is None else f"layer {site.layer}, neuron ", None


def _nearest(units: Iterable[tuple[str, Tensor | None, Tensor]], seed: int) -> Nearest:
    cosines: dict[str, float] = {}
    by_chance = 0.0
    for prefix, directions, columns in units:
        random = Rotation(len(columns), {"random": columns.shape[1]}, seed=seed).matrix.detach()
        by_chance = max(by_chance, float(_cosines(directions, random).max()))
        found = _cosines(directions, columns)
        top = found.topk(min(_LISTED, len(found)))
        for index, cosine in zip(top.indices.tolist(), top.values.tolist(), strict=True):
            cosines[f"{prefix}{index}"] = max(cosine, cosines.get(f"{prefix}{index}", 0))
    return Nearest(dict(sorted(cosines.items(), key=lambda x: -x[1])[:_LISTED]), by_chance)


def _cosines(directions: Tensor | None, columns: Tensor) -> Tensor:
    """That of the angle between each of `directions` and the span of `columns`."""
    if directions is not None:
        unit_length = torch.nn.functional.normalize(directions.float(), dim=1)
        columns = unit_length @ columns.to(unit_length)
    lengths: Tensor = columns.norm(dim=1)
    return lengths
