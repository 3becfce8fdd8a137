"""Attribution patching: a linear estimate of every patch's effect, from one backward pass.

A patch's effect is about (the source's activation - the base's) . the gradient at the base.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from intervene.architectures import HookPoint
from intervene.errors import error_context
from intervene.execution.executor import Executor
from intervene.execution.passes.hooked_batch import Gradients, HookedBatch
from intervene.hooks.core import Hook
from intervene.hooks.run import padded_keys
from intervene.hooks.selection import select
from intervene.interventions.builtin import Swap
from intervene.metrics import Metric
from intervene.sites import Site
from intervene.utils.activations import Activations, Ints, at_least_float32, on_device


def attribute(
    executor: Executor, sites: Sequence[Site], pairs: Ints, sources: Ints, metrics: Sequence[Metric]
) -> tuple[Tensor, Tensor]:
    """Estimate the effect of swapping each of `sites`.

    Args:
        pairs: The examples.
        sources: For each, the example that has its source as its base.

    Returns:
        The effects `[metrics, sites, examples]`, and the scores with no patch `[metrics, 2,
        examples]`, on the bases and on the sources.
    """
    effects = torch.zeros(len(metrics), len(sites), len(pairs))
    unpatched = torch.zeros(len(metrics), 2, len(pairs))
    for batch in first_order_terms(executor, sites, pairs, sources, metrics):
        unpatched[..., batch.places] = batch.unpatched
        by_row = [
            (torch.stack(terms.slopes) * terms.change).sum((2, 3)).to(batch.base.rows.device)
            for terms in batch.by_site
        ]
        effects[..., batch.places] = batch.base.per_example(torch.stack(by_row, 1)).cpu().float()
    return executor.data.require_finite(effects, pairs), unpatched


class SiteTerms(NamedTuple):
    """What one site selects in a batch: `[rows, tokens, width]`.

    Attributes:
        source: What a swap would write there.
        slopes: The gradient of each metric at `base`.
    """

    base: Activations
    source: Tensor
    slopes: list[Tensor]

    @property
    def change(self) -> Tensor:
        """What the swap would add, with zeros at the padding."""
        return self.base.with_values(self.source - self.base.values).zero_filled()


class BatchTerms(NamedTuple):
    """One batch of pairs, run forward and backward.

    Attributes:
        places: Where its examples are among all.
        unpatched: The scores `[metrics, 2, examples]`, on the bases and on the sources.
        by_site: Gives the terms of each site in turn.
    """

    places: Ints
    base: HookedBatch
    unpatched: Tensor
    by_site: Iterator[SiteTerms]


def first_order_terms(
    executor: Executor, sites: Sequence[Site], pairs: Ints, sources: Ints, metrics: Sequence[Metric]
) -> Iterator[BatchTerms]:
    """The activations and gradients behind the estimates. The arguments are as for `attribute`."""
    points = [executor.network.architecture.locate(site) for site in sites]
    # A batch holds the base's activations, the source's, a zero beside each, and each gradient.
    executor.limit_batches((3 + len(metrics)) * _largest_size(executor, pairs, points))
    for places, base in executor.hooked_batches(pairs, "attribution"):
        here, there, gradients = _Copies(points), _Copies(points), Gradients(points)
        with torch.enable_grad():
            hooks = [*here.hooks, *gradients.hooks]
            scores = base.score(base.logits(hooks), *metrics)
            slopes = [
                gradients.of(values, metric, keep=metric is not metrics[-1])
                for values, metric in zip(scores, metrics, strict=True)
            ]
        source = executor.hooked_batch(sources[places])
        source.unedited = base.unedited
        on_sources = source.score(source.logits(there.hooks), *metrics)
        unpatched = torch.stack([scores.detach(), on_sources], 1).cpu().float()
        terms_at = partial(_terms, base, here.values, source, there.values, slopes)
        yield BatchTerms(places, base, unpatched, map(terms_at, sites, points))
        for kept in (here.values, there.values, *slopes):
            kept.clear()  # the caller may hold on to the batch while the next one runs


def _largest_size(executor: Executor, pairs: Ints, points: Sequence[HookPoint]) -> int:
    """The bytes of the longest example's activations at `points`."""
    longest = executor.data.lengths[executor.data.bases[pairs]].argmax()
    batch, copies = executor.hooked_batch(pairs[[longest]]), _Copies(points)
    batch.read(copies.hooks, batch.base)
    return sum(values.nbytes for values in copies.values.values())


class _Copies:
    """Hooks that keep the whole tensor at each point."""

    def __init__(self, points: Iterable[HookPoint]) -> None:
        self.values: dict[HookPoint, Tensor] = {}
        self.hooks = [Hook(point, partial(self._keep, point)) for point in dict.fromkeys(points)]

    def _keep(self, point: HookPoint, x: Tensor) -> Tensor:
        self.values[point] = x.detach().clone()
        return x


def _selected(x: Tensor, site: Site, point: HookPoint, batch: HookedBatch) -> Activations:
    selected = select(x, site, point.view, batch.base.layout, None).read()
    return selected.with_values(at_least_float32(selected.values))


def _terms(
    base: HookedBatch,
    in_base: Mapping[HookPoint, Tensor],
    source: HookedBatch,
    in_source: Mapping[HookPoint, Tensor],
    slopes: Sequence[Mapping[HookPoint, Tensor]],
    site: Site,
    point: HookPoint,
) -> SiteTerms:
    with error_context(site):
        current = _selected(in_base[point], site, point, base)
        new, rows = _selected(in_source[point], site, point, source), base.owners
        new = replace(
            new,
            values=new.values[on_device(rows, new.values.device)],
            counts=new.counts[rows],
            keys=None if new.keys is None else new.keys[rows],
        )
        swapped = Swap(site, None)._features(
            current, padded_keys(new, current, may_be_cached=False)
        )
    at_site = [_selected(slope[point], site, point, base).values for slope in slopes]
    return SiteTerms(current, swapped.expand_as(current.values), at_site)
