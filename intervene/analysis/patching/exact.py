"""Running pairs with swaps from their sources, beside the bases and the sources alone."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor

from intervene.architectures.network import Network
from intervene.data.examples import Example
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.interventions.intervention import Intervention, swaps
from intervene.metrics import Metric
from intervene.sites import AnyLocation, Locations

PAIRS, SOURCES = "examples", "the source of examples"


def open_pairs(
    network: Network,
    pairs: Sequence[Example],
    cells: Sequence[Locations],
    metrics: Sequence[Metric],
    config: ExecutionConfig,
    *,
    is_exact: bool,
) -> AbstractContextManager[Executor]:
    """An executor whose second split has the source of each pair as a base."""
    sources = [replace(pair, base=next(iter(pair.sources.values())), sources={}) for pair in pairs]
    return Executor.open(
        network,
        {PAIRS: pairs, SOURCES: sources},
        cells,
        config,
        metrics,
        cache_activations=is_exact,
        references={SOURCES: PAIRS} if is_exact else None,
    )


def swaps_at(locations: Iterable[AnyLocation]) -> Intervention:
    """A swap of the whole activation at each."""
    return swaps(dict.fromkeys(locations))


def exact_scores(
    executor: Executor, patches: Sequence[Intervention], metrics: Sequence[Metric]
) -> tuple[Tensor, Tensor]:
    """The scores `[metrics, patches, examples]`, and those of the bases and of the sources."""
    pairs, sources = executor.data.splits[PAIRS], executor.data.splits[SOURCES]
    on_bases = executor.score([Intervention()], pairs, *metrics, progress=False)
    on_sources = executor.score([Intervention()], sources, *metrics, progress=False)
    scores = executor.score_patches(patches, pairs, on_bases[:, 0], *metrics)
    return scores, torch.cat([on_bases, on_sources], 1)


def exact_effects(
    network: Network,
    pairs: Sequence[Example],
    patches: Sequence[Intervention],
    metrics: Sequence[Metric],
    config: ExecutionConfig,
) -> Tensor:
    """The mean change that each patch makes: `[metrics, patches]`."""
    groups = list(dict.fromkeys(patch.locations for patch in patches))
    quiet = replace(config, progress=False)
    with Executor.open(network, {PAIRS: pairs}, groups, quiet, metrics) as executor:
        scores = executor.score([Intervention(), *patches], executor.data.splits[PAIRS], *metrics)
    return (scores[:, 1:] - scores[:, :1]).mean(2)
