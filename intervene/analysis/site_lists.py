"""Lists of sites, from the arguments of an analysis."""

from dataclasses import replace
from typing import Any

from intervene.architectures import Architecture
from intervene.architectures.grid import layers_of, listed
from intervene.sites import Across, Site, require_site


def listed_site_sets(sites: Any) -> list[tuple[Site, ...]]:
    """The sites of each cell. An entry of `sites` is one site, or a list of them."""
    return [
        tuple(require_site(site, "Each of sites") for site in listed(entry, "A set of sites"))
        for entry in listed(sites, "sites")
    ]


def listed_heads(architecture: Architecture, site: Site, heads: Any) -> list[Any]:
    """Each entry of `heads`, where `"all"` stands for every head at `site`."""
    if isinstance(heads, str) and heads == "all":
        heads = range(architecture.heads(site))
    return listed(heads, "heads")


def site_grid(
    architecture: Architecture,
    components: Any,
    layers: Any,
    tokens: Any,
    heads: Any,
    across: Across,
    stack: str | None,
) -> list[Site]:
    """A site for each component, layer, token and head, with the defaults of `sweep_das`."""
    if tokens is None:
        tokens = 0 if architecture.classifies and not architecture.is_causal else -1
    if components is None:
        components = "block_output" if heads is None else "head_output"
    sites = [
        Site(component, layer=layer, token=token, across=across, stack=stack)
        for component in listed(components, "components")
        for layer in layers_of(architecture, component, layers, stack)
        for token in listed(tokens, "tokens")
    ]
    if heads is None:
        return sites
    return [
        replace(site, head=head)
        for site in sites
        for head in listed_heads(architecture, site, heads)
    ]
