"""Activation patching: the effect of taking each of some sites whole from a source."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from intervene.analysis.patching.answers import predictions_by_cell, texts_by_cell, top_answer_for
from intervene.analysis.patching.attribution import attribute
from intervene.analysis.patching.edits import EditAt, edit_grid
from intervene.analysis.patching.exact import (
    PAIRS,
    SOURCES,
    exact_effects,
    exact_scores,
    open_pairs,
    swaps_at,
)
from intervene.analysis.patching.layout import GridLayout
from intervene.analysis.patching.over_image import picture_of
from intervene.analysis.patching.pairs import (
    WITHOUT_SOURCES,
    as_pairs,
    counted_pairs,
    differentiable,
    metrics_for_pairs,
    nothing_to_restore,
    require_method,
)
from intervene.analysis.patching.result import Cell, PatchGrid, sites_of
from intervene.analysis.site_lists import listed_site_sets
from intervene.architectures.network import Network, network_of
from intervene.data.differences import needs_differences, with_differences
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.execution.executor import Executor
from intervene.inputs.layout import positions
from intervene.inputs.tables import TokenTable
from intervene.metrics import AMONG_ANSWERS, Metric, MetricsLike
from intervene.model import IntervenableModel
from intervene.results.agreement import (
    Agreement,
    ExactPatchingSample,
    examples_to_check,
    with_gradient,
    with_sums,
)
from intervene.results.calls import recorded
from intervene.results.flags import Flag, Flags
from intervene.results.scores import Groups
from intervene.sites import Location, Locations, Site
from intervene.utils.activations import Ints
from intervene.utils.warn import warn

_CELLS_AT_ONCE = 6  # in the search of a row, where each step opens an executor
_AVERAGING = Flag(
    "Patching across='mean' gives every selected token the same value, which changes the output "
    "even where the source is the base. To see how much of each effect is due to that, patch each "
    "base from itself. To avoid it, patch single tokens.",
    "averaging",
)


@recorded
def patch(
    model: IntervenableModel,
    examples: Iterable[Example],
    sites: Iterable[Site | Sequence[Site]],
    *,
    edit: EditAt | None = None,
    metric: MetricsLike | None = None,
    method: str = "exact",
    gradient: str | None = None,
    check: int | None = None,
    seed: int = 0,
    batch_size: int = 32,
    **options: Unpack[RunOptions],
) -> PatchGrid:
    """Find which of some sites carry the answer, by activation patching.

    Each site's whole activation is swapped from the source into the base, one site at a time, to
    see how far that moves the answer. `patch_tokens` and `patch_heads` make the usual lists.

    Args:
        model: The wrapped model.
        examples: Each has one source, under any name. Its `label` is the answer to watch, usually
            the source's, and its `base_label` is the one to compare that with. The means leave out
            the pairs in which those two are equal.
        sites: The cells to patch. An entry that is a list of sites is one cell, in which they are
            all patched at once.
        edit: Makes the edit, or a list of them, for a site: `iv.Zero`, `iv.Mean`, or a function
            such as `lambda site: iv.Noise(site, seed=0)`. The examples then need no source. The
            default swaps in the source.
        metric: A metric or a list of them, as for `evaluate`. The default is `"logit_difference"`
            if every example has a `base_label`, and else `"probability"`.
        method: `"exact"` runs each patch. `"attribution"` estimates all of them from the gradient
            at the base, in two forward passes and one backward pass.
        gradient: For attribution, `"relp"` (the default) corrects the gradient at norms and in
            MLPs, so that it suits a large change. `"plain"` is the true gradient.
        check: On how many examples attribution compares itself with exact patching. The default is
            8, and 0 is none.
        seed: Chooses those examples, and the random cells that are compared.
        batch_size: The number of examples in one step.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        A grid of one column, with a row for each entry of `sites`.

    Example:
        >>> model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))
        >>> base, source = torch.tensor([1.0, 0.0]), torch.tensor([0.0, 3.0])
        >>> pair = iv.Example(base, {"X": source}, 1, base_label=0)
        >>> sites = [iv.Site.module("0", dims=neuron) for neuron in (0, 1)]
        >>> [row["change"] for row in iv.patch(model, [pair], sites, progress=False).rows]
        [1.0, 3.0]
    """
    config = ExecutionConfig.of(patch, options, batch_size)
    cells: list[list[Cell]] = [
        [site_set[0] if len(site_set) == 1 else site_set] for site_set in listed_site_sets(sites)
    ]
    return patch_grid(
        model,
        examples,
        GridLayout(cells, "site", ["site"]),
        edit=edit,
        metric=metric,
        method=method,
        gradient=gradient,
        check=check,
        seed=seed,
        config=config,
    )


def patch_grid(
    model: IntervenableModel,
    examples: Iterable[Example],
    layout: GridLayout,
    *,
    edit: EditAt | None,
    metric: MetricsLike | None,
    method: str,
    gradient: str | None,
    check: int | None,
    seed: int,
    config: ExecutionConfig,
) -> PatchGrid:
    """Patch each cell of `layout`. `patch` describes the other arguments."""
    require_method(method, ("exact", "attribution"))
    config = with_gradient(config, gradient, None if method == "exact" else "relp")
    if edit is not None:
        if method != "exact":
            raise InputError("Attribution estimates swaps alone. With edit=, use method='exact'.")
        return edit_grid(network_of(model), examples, layout, edit, metric, config)
    examples, variable = as_pairs(examples, WITHOUT_SOURCES)
    metrics, is_exact = metrics_for_pairs(metric, examples), method == "exact"
    checked_count = examples_to_check(check, seed, is_exact=is_exact)
    if not is_exact:
        metrics = [differentiable(metric, at_base=True) for metric in metrics]
        _require_single_sites(layout.cells)
    network, asked_first = network_of(model), metrics[0].name
    cells = [tuple(Location(site, variable) for site in sites_of(cell)) for cell in layout.cells]
    if needs_differences(at.site for cell in cells for at in cell):
        examples = with_differences(network, examples, "examples")  # a source also runs alone
    agreements: dict[str, Agreement] = {}
    patches, predictions = list(map(swaps_at, cells)) if is_exact else [], None
    with open_pairs(network, examples, cells, metrics, config, is_exact=is_exact) as executor:
        pairs, sources = executor.data.splits[PAIRS], executor.data.splits[SOURCES]
        picture = picture_of(network, executor.data, layout.token_columns)
        metrics = executor.leading(metrics)
        counted = torch.from_numpy(counted_pairs(executor.data, pairs, *metrics))
        if is_exact:
            added = top_answer_for(executor, metrics)
            scores, unpatched = exact_scores(executor, patches, metrics + added)
            predictions = predictions_by_cell(executor, layout, scores[len(metrics) :])
        else:
            sites = [location.site for (location,) in cells]
            effects, unpatched = attribute(executor, sites, pairs, sources, metrics)
            scores = unpatched[:, :1] + effects
            sample = ExactPatchingSample(pairs[counted.numpy()], checked_count, seed)
            if len(sample.sample):
                sampled = [examples[index] for index in sample.sample]
                exact = partial(_effects_of_sets, network, sampled, cells, config)
                ranking = effects[0][:, counted].double().mean(1).numpy()
                agreements = _agreements(layout, sample, ranking, effects, metrics, exact)

    # Sites in different layers select the same tokens, so the first row of a grid speaks for all.
    telling = layout.cells if layout.axis == "site" else layout.rows[0]
    averages = any(_averages(executor, pairs, site) for cell in telling for site in sites_of(cell))
    if averages:
        warn(_AVERAGING)
    groups, grids = Groups.of(executor.data, pairs), dict[str, PatchGrid]()
    for number, scored in enumerate(metrics):
        flags = Flags([_AVERAGING] if averages else [])
        # Where there is a score among the answers, that one tells what the model knows.
        if not (scored.name == "accuracy" and AMONG_ANSWERS in grids):
            flags += nothing_to_restore(scored, unpatched[number][:, counted])
        if scored.name in agreements:
            flags += agreements[scored.name].flags
        grids[scored.name] = PatchGrid(
            sites=[list(row) for row in layout.rows],
            axis=layout.axis,
            columns=list(layout.columns),
            metric=scored.name,
            scores=scores[number].view(len(layout.rows), -1, len(pairs)),
            plan=executor.plan,
            flags=flags,
            method=method,
            agreement=agreements.get(scored.name),
            counted=None if counted.all() else counted,
            texts=texts_by_cell(executor, layout, scored, patches),
            predictions=predictions,
            _picture=picture,
            _facts=scored.facts,
            _groups=groups,
            _unpatched=unpatched[number],
        )
    return replace(grids[asked_first], metrics=grids)


def _require_single_sites(cells: Sequence[Cell]) -> None:
    if any(len(sites_of(cell)) > 1 for cell in cells):
        raise InputError(
            "Attribution estimates one site at a time, and the effects of several sites do not add "
            "up where one feeds another. Use method='exact', or give each site its own cell."
        )


def _agreements(
    layout: GridLayout,
    sample: ExactPatchingSample,
    ranking: NDArray[np.float64],
    effects: Tensor,
    metrics: Sequence[Metric],
    exact: Callable[[Sequence[Metric], Sequence[Ints]], Tensor],
) -> dict[str, Agreement]:
    """Each metric's check. The first one's `ranking` chooses the cells, and it has the sums."""
    chosen = sample.choose(ranking)
    titles = [layout.title_of(index) for index in chosen]
    estimates = effects[..., sample.sample].double().mean(2).numpy()
    by_metric = exact(metrics, list(chosen[:, None])).tolist()
    first, *others = (
        sample.agreement(titles, estimated[chosen].tolist(), patched)
        for estimated, patched in zip(estimates, by_metric, strict=True)
    )
    first = with_sums(
        first,
        layout.rows_by_title,
        estimates[0],
        lambda sets: exact(metrics[:1], sets)[0].tolist(),
        layout.title_of,
        parts=_CELLS_AT_ONCE,
    )
    return {metric.name: each for metric, each in zip(metrics, [first, *others], strict=True)}


def _effects_of_sets(
    network: Network,
    pairs: Sequence[Example],
    cells: Sequence[Locations],
    config: ExecutionConfig,
    metrics: Sequence[Metric],
    sets: Sequence[Ints],
) -> Tensor:
    """The mean change when each of some `sets` of the cells is patched: `[metrics, sets]`."""
    patches = [swaps_at(at for index in members for at in cells[index]) for members in sets]
    return exact_effects(network, pairs, patches, metrics, config)


def _averages(executor: Executor, pairs: Ints, site: Site) -> bool:
    """Whether `site` may write one mean over several tokens of a base."""
    if site.across != "mean" or isinstance(site.token, int):
        return False
    data, stream = executor.data, executor.network.architecture.locate(site).view.stream
    if stream != "main" or not isinstance(data.table, TokenTable):
        return True
    rows = [data.table.rows[row] for row in data.bases[pairs]]
    return any(len(positions(site.token, row.length, row.spans, "")) > 1 for row in rows)
