"""Attribution patching of single neurons and features."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.features.check import check_on, require_autoencoder
from intervene.analysis.features.effects import UnitEffects
from intervene.analysis.features.result import FeatureEffects
from intervene.analysis.features.units import Units
from intervene.analysis.patching.attribution import first_order_terms
from intervene.analysis.patching.exact import PAIRS, SOURCES, exact_effects, open_pairs
from intervene.analysis.patching.pairs import (
    as_pairs,
    counted_pairs,
    differentiable,
    nothing_to_restore,
    one_metric,
)
from intervene.analysis.patching.result import name_of
from intervene.architectures.network import Network, network_of
from intervene.data.differences import needs_differences, with_differences
from intervene.data.examples import Example
from intervene.errors import InputError, SiteError, error_context
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.interventions.bases import SparseAutoencoder
from intervene.metrics import Metric, MetricLike
from intervene.model import IntervenableModel
from intervene.results.agreement import (
    Agreement,
    ExactPatchingSample,
    examples_to_check,
    groups_to_check,
    sums_of,
    with_gradient,
)
from intervene.results.calls import recorded
from intervene.results.flags import Flags
from intervene.sites import Location, Site, require_site

Autoencoders = Mapping[Site, SparseAutoencoder | None]
_FOR_AUTOENCODERS = 16  # the bases on which each one is checked


@recorded
def patch_features(
    model: IntervenableModel,
    examples: Iterable[Example],
    sites: Autoencoders | Iterable[Site],
    *,
    metric: MetricLike | None = None,
    gradient: str | None = None,
    check: int | None = None,
    seed: int = 0,
    batch_size: int = 32,
    **options: Unpack[RunOptions],
) -> FeatureEffects:
    """Find which neurons, or which features of an autoencoder, carry the answer.

    A unit's effect is the change in the metric when it alone takes its value on the source, at
    all of its site's tokens. One backward pass estimates that for every unit of every site.

    Args:
        model: The wrapped model.
        examples: As for `patch`.
        sites: For each site, its autoencoder, or `None` for its neurons. A list means neurons.
        metric: One differentiable metric. The default is `"logit_difference"` if every example has
            a `base_label`, and else `"probability"`.
        gradient: `"plain"` (the default, since one unit is a small change), or `"relp"` as for
            `patch`.
        check: On how many examples the largest estimates are compared with exact patching. The
            default is 8, and 0 is none.
        seed: Chooses those examples, and the random units that are compared.
        batch_size: The most examples in one pass.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        The effects, the largest first. `.top(20)` is an alignment to test.

    Example:
        >>> model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))
        >>> base, source = torch.tensor([1.0, 0.0]), torch.tensor([0.0, 3.0])
        >>> pair = iv.Example(base, {"X": source}, 1, base_label=0)
        >>> units = iv.patch_features(model, [pair], [iv.Site.module("0")], progress=False)
        >>> [(row["unit"], row["value"]) for row in units.rows]
        [(1, 3.0), (0, 1.0)]
    """
    config = with_gradient(
        ExecutionConfig.of(patch_features, options, batch_size), gradient, "plain"
    )
    network, check_count = network_of(model), examples_to_check(check, seed)
    autoencoders = _checked_sites(network, sites)
    examples, variable = as_pairs(examples)
    metric = differentiable(one_metric(metric, examples), at_base=True)
    if needs_differences(autoencoders):
        examples = with_differences(network, examples, "examples")
    quiet = replace(config, progress=False)
    few = examples[:: max(1, len(examples) // _FOR_AUTOENCODERS)][:_FOR_AUTOENCODERS]
    checks = {at: check_on(network, sae, few, at, quiet) for at, sae in autoencoders.items() if sae}

    groups = [(Location(site, variable),) for site in autoencoders]
    with open_pairs(network, examples, groups, [metric], config, is_exact=False) as executor:
        pairs, sources = executor.data.splits[PAIRS], executor.data.splits[SOURCES]
        counted = counted_pairs(executor.data, pairs, metric)
        pairs, sources = pairs[counted], sources[counted]
        sample = ExactPatchingSample(pairs, check_count, seed)
        ((_, first_read),) = executor.read(list(autoencoders), executor.data.bases[pairs[:1]])
        sums = {
            site: UnitEffects(sae, read.values.shape[2])
            for (site, sae), read in zip(autoencoders.items(), first_read, strict=True)
        }
        unpatched = torch.zeros(2, len(pairs))
        for batch in first_order_terms(executor, list(sums), pairs, sources, [metric]):
            unpatched[:, batch.places] = batch.unpatched[0]
            is_sampled = np.isin(pairs[batch.places][batch.base.owners], sample.sample)
            for (site, effects), terms in zip(sums.items(), batch.by_site, strict=True):
                with error_context(site):
                    effects.add(terms, is_sampled)
    totals = torch.cat([effects.units for effects in sums.values()], dim=1)
    if not totals.isfinite().all():
        raise InputError("A gradient is NaN or infinite. Check the metric and the model's dtype.")

    units = Units(autoencoders, [effects.units.shape[1] for effects in sums.values()], variable)
    agreement = None
    if len(sample.sample) and totals[0].any():
        sampled = [examples[index] for index in sample.sample]
        agreement = _agreement(network, sampled, units, totals, sample, metric, quiet)
    flags = Flags(nothing_to_restore(metric, unpatched))
    for part in (agreement, *checks.values()):
        flags += part.flags if part else []
    base, source = unpatched.double().mean(1).tolist()
    return FeatureEffects(
        metric=metric.name,
        values={site: effects.units[0] / len(pairs) for site, effects in sums.items()},
        others={
            site: {name: float(total[0]) / len(pairs) for name, total in effects.others.items()}
            for site, effects in sums.items()
            if effects.sae
        },
        base=base,
        source=source,
        count=len(pairs),
        left_out=len(examples) - len(pairs),
        gradient=config.gradient,
        agreement=agreement,
        checks=checks,
        flags=flags,
        _units=units,
        _sign=metric.sign,
        _made_for=network.architecture.identity,
    )


def _checked_sites(network: Network, sites: Autoencoders | Iterable[Site]) -> Autoencoders:
    if isinstance(sites, Site):
        sites = [sites]
    if not isinstance(sites, Iterable) or isinstance(sites, SparseAutoencoder) or not sites:
        raise InputError("sites must map each site to an autoencoder or None: {sae.site: sae}.")
    autoencoders = dict(sites) if isinstance(sites, Mapping) else dict.fromkeys(sites)
    for site, sae in autoencoders.items():
        if site is None:
            raise InputError("This autoencoder does not say where it was trained. Name its site.")
        point = network.architecture.locate(require_site(site, "Each key of sites"))
        if sae is not None:
            require_autoencoder(sae, f"The entry for {site}")
        if site.across != "each" or point.view.keys is not None:
            raise SiteError(f"{site}: units need across='each', and attention weights have none.")
    return autoencoders


def _agreement(
    network: Network,
    sampled: Sequence[Example],
    units: Units,
    totals: Tensor,
    sample: ExactPatchingSample,
    metric: Metric,
    config: ExecutionConfig,
) -> Agreement:
    """Exact patching of some units, and of all those of some sites."""
    estimates = totals[1].numpy() / len(sampled)
    with_effect = np.flatnonzero(totals[0].numpy())
    chosen = with_effect[sample.choose(totals[0].numpy()[with_effect])]
    patches = [units.alignment(places) for places in chosen[:, None]]
    by_site = {
        f"every unit of {name_of(site)}": np.intersect1d(units.places_at(site), with_effect)
        for site in units.sites
    }
    groups = groups_to_check(by_site, estimates)
    wholes = [units.alignment(places) for places in groups.values()]
    exact = exact_effects(network, sampled, [*patches, *wholes], [metric], config)[0].tolist()
    sums = sums_of(groups, estimates, exact[len(chosen) :])
    agreement = sample.agreement(
        units.names(chosen), estimates[chosen].tolist(), exact[: len(chosen)]
    )
    return replace(agreement, sums=sums)
