"""Whether an edit changes which experts the later tokens go to, and holding that still."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from torch import nn

from intervene.architectures.components import COMPONENTS, ROUTER
from intervene.architectures.network import Network
from intervene.architectures.sharding import shard_group
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.executor import Executor
from intervene.interventions.builtin import SourceOf, Swap
from intervene.interventions.intervention import Intervention
from intervene.sites import Locations, Site
from intervene.utils.activations import length_mask
from intervene.utils.indexing import New

BASE = "the base's routing"  # the name of a source that is the base itself
_EXAMPLES = 32


def routers_after(network: Network, locations: Locations) -> list[Site]:
    """The routers that come after the first of `locations`."""
    architecture = network.architecture
    if not locations or architecture.is_encoder_decoder or shard_group(network.net) is not None:
        return []
    layers = [at for at, block in enumerate(architecture.blocks) if _may_route(block)]
    routers = [site for at in layers if architecture.has(site := Site(ROUTER, layer=at))]
    if not routers:
        return []

    def place(site: Site) -> tuple[int, int]:
        if site.layer is None or site.stack or site.component not in COMPONENTS:
            return (len(architecture.blocks), 0) if site.component == "logits" else (0, -1)
        return site.layer % architecture.depth(site), COMPONENTS.index(site.component)

    first = min(place(location.site) for location in locations)
    return [site for site in routers if place(site) > first]


def _may_route(block: nn.Module) -> bool:
    """A quick test, which spares other models the search for components."""
    return any(hasattr(owner, "experts") for owner in (block, *block.children()))


def with_routing_held(
    network: Network, intervention: Intervention, examples: Iterable[Example]
) -> tuple[Intervention, list[Example]]:
    """`intervention`, followed by swaps that give each later router the base's own weights."""
    routers = routers_after(network, intervention.locations)
    if not routers:
        raise InputError(
            "hold_routing needs edits that come before a router of the model's experts."
        )
    edited = [
        location.site for location in intervention.locations if location.site.component == ROUTER
    ]
    if any(replace(site, token=None, dims=None) in routers for site in edited):
        raise InputError("hold_routing would undo the edits of later routers. Leave it out.")
    held = Intervention([intervention, *(Swap(site, SourceOf(BASE)) for site in routers)])
    return held, [replace(x, sources={**x.sources, BASE: x.base}) for x in examples]


def share_moved(
    executor: Executor, intervention: Intervention, locations: Locations
) -> float | None:
    """On some examples, the share of the routers' choices after `locations` that change."""
    routers = routers_after(executor.network, locations)
    if not routers or any(isinstance(location.site.token, New) for location in locations):
        return None
    data = executor.data
    every = np.concatenate(list(data.splits.values()))
    sample = every[np.linspace(0, len(every) - 1, min(len(every), _EXAMPLES)).astype(int)]
    before, after = (
        executor.read_edited(routers, each, None, sample) for each in (Intervention(), intervention)
    )
    moved = total = 0
    for (examples, unedited), (_, edited) in zip(before, after, strict=True):
        firsts = np.zeros_like(examples)
        if executor.network.architecture.is_causal and data.first_tokens:
            firsts = np.min([data.first_tokens[at][0, examples] for at in locations], axis=0)
        for old, new in zip(unedited, edited, strict=True):
            slots = old.values.shape[1]
            is_after = length_mask(old.counts, slots) & ~length_mask(firsts, slots)
            differs = ((old.values != 0) != (new.values != 0)).any(2).cpu().numpy()
            moved, total = moved + int(differs[is_after].sum()), total + int(is_after.sum())
    return moved / total
