"""The sites to screen, and what to call each in a sentence."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from intervene.analysis.locate.columns import Column, Pairs, aligned_tokens, column_of
from intervene.analysis.site_lists import site_grid
from intervene.architectures import Architecture
from intervene.architectures.network import Network
from intervene.data import encoding
from intervene.data.examples import Example
from intervene.hooks.containers import logits_of
from intervene.hooks.freezing import frozen
from intervene.hooks.module_sites import measured_sites
from intervene.hooks.run import run
from intervene.inputs.images.regions import IMAGE
from intervene.results.site_words import site_in_words
from intervene.sites import Across, Site

EMBEDDINGS = "embedding_output"
# The residual stream, and the branches that write to it.
_MAIN = EMBEDDINGS, "block_output", "attention_output", "mixer_output", "mlp_output"


def transformer_sites(
    network: Network,
    pairs: Mapping[str, Pairs] | None,
    components: Any,
    layers: Any,
    tokens: Any,
    across: Across,
    stack: str | None,
) -> list[Site]:
    """A site for each component, layer and token. What is `None` is searched in full.

    Args:
        pairs: Each split's tokens, if the inputs are made of tokens.
    """
    architecture = network.architecture
    stacks: list[str | None] = [stack]
    if stack is None and architecture.is_encoder_decoder:
        stacks = ["encoder", "decoder"]
    sites = []
    for name in stacks:
        its_tokens = tokens
        if tokens is None and pairs and name != "decoder":
            every = [pair for split in pairs.values() for pair in split]
            its_tokens = aligned_tokens(network, pairs["train"], every)
        if components is not None:
            sites += site_grid(architecture, components, layers, its_tokens, None, across, name)
            continue
        blocks = site_grid(architecture, "block_output", layers, its_tokens, None, across, name)
        for component in _MAIN:
            if component != EMBEDDINGS:
                others = [replace(site, component=component) for site in blocks]
                sites += [site for site in others if _is_its_own(architecture, site)]
            elif layers is None:
                sites += site_grid(architecture, component, None, its_tokens, None, across, name)
    return sites


def _is_its_own(architecture: Architecture, site: Site) -> bool:
    """Whether the block has the component, and not just as another name for its attention."""
    attention = replace(site, component="attention_output")
    if site.component == "mixer_output" and architecture.has(site) and architecture.has(attention):
        return architecture.locate(site) != architecture.locate(attention)
    return architecture.has(site)


def module_sites(network: Network, example: Example, variables: Sequence[str]) -> list[Site]:
    """In a model with no named components, the output of each module that has none inside it.

    The last few are left out while they are as wide as the model's output, which they stand for.
    """
    data = encoding.build(network, [], {"train": [example]}, variables)
    inputs = data.table.batch(data.bases[:1])
    with frozen(network.net), torch.no_grad():
        output, _ = run(network, inputs)
    widths = measured_sites(network, inputs)
    paths = {site.component for site in widths}
    sites = [s for s in widths if not any(path.startswith(f"{s.component}.") for path in paths)]
    while len(sites) > 1 and widths[sites[-1]] == logits_of(output).shape[-1]:
        sites.pop()
    return sites


def embeddings_of(site: Site) -> Site:
    """Where a swap replaces the very tokens of a named site."""
    return Site(EMBEDDINGS, token=site.token, across=site.across, stack=site.stack)


def is_output(network: Network, site: Site) -> bool:
    """Whether `site` is in the last layer before the model's answer."""
    if site.layer is None or site.stack == "encoder":
        return False
    depth = network.architecture.depth(site)
    return site.layer % depth == depth - 1 and site.component in ("block_output", "mlp_output")


def columns_of(network: Network, sites: Sequence[Site], train: Pairs | None) -> dict[Site, Column]:
    """The column of each site."""
    known: dict[str, Column] = {}
    columns = {}
    for site in sites:
        is_of_input = network.architecture.locate(site).view.stream == "main"
        if train is None or site.token is None or not is_of_input:
            columns[site] = Column(site.token)
            continue
        if repr(site.token) not in known:
            known[repr(site.token)] = column_of(network, site.token, train)
        columns[site] = known[repr(site.token)]
    return columns


def in_words(site: Site, column: Column) -> str:
    """Such as: the output of layer 8 at the last token ("to")."""
    if not column.word or site.token in (None, IMAGE):
        return site_in_words(site)
    word = f'such as "{column.word}"' if column.varies else f'"{column.word}"'
    return f"{site_in_words(site)} ({word})"
