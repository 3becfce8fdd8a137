"""The report of a grid of patches or other edits."""

from collections.abc import Mapping, Sequence

from intervene.analysis.audit.verdict import listed
from intervene.analysis.patching.result import PatchGrid, sites_of
from intervene.reports import heatmaps, methods, pictures
from intervene.reports.pages import Part, Provenance
from intervene.reports.tokens import TokenColumns
from intervene.results.site_words import site_in_words
from intervene.results.tables import Table

_LARGEST = 5


def of_grid(
    grid: PatchGrid,
    flags: Sequence[str],
    tokens: TokenColumns | None = None,
    by_group: Mapping[tuple[str, str], PatchGrid] | None = None,
    provenance: Provenance | None = None,
) -> Part:
    """That of each of the grid's metrics. `by_group` has a grid for each group and metric."""
    grids = grid.metrics or {grid.metric: grid}
    first = next(iter(grids.values()))
    is_table = grid.axis != "site" and grid._picture is None
    values = {
        "first": first,
        "grids": grids,
        "flags": flags,
        "tokens": tokens,
        "heatmaps": {name: heatmaps.of_patches(x) for name, x in grids.items() if is_table},
        "pictures": {name: pictures.png(x.plot()) for name, x in grids.items() if not is_table},
        "largest": _largest(first),
        "by_group": [
            (group, metric, each.count, heatmaps.of_patches(each))
            for (group, metric), each in (by_group or {}).items()
        ],
    }
    title = "Activation patching" if grid.method == "exact" else "Attribution patching"
    return Part(
        title=title if grid._swaps_sources else "A grid of edits",
        finding=_finding(first),
        template="patch.html",
        values=values,
        methods=methods.of_grid(grid),
        provenance=provenance or Provenance.of(grid),
        fallbacks=grid.plan.fallbacks,
    )


def _place(grid: PatchGrid, index: int) -> str:
    sites = [site_in_words(site) for site in sites_of(grid._cells[index])]
    return listed(sites if len(sites) <= 3 else [sites[0], f"{len(sites) - 1} more sites"])


def _finding(grid: PatchGrid) -> str:
    (index,) = grid._largest(1)
    row, what = grid.rows[index], "patch" if grid._swaps_sources else "edit"
    interval = f"[{row['change_low']:z.3g}, {row['change_high']:z.3g}]"
    verb = "changes" if grid.method == "exact" else "is estimated to change"
    change = f"{verb} the {grid._facts.in_words} by {row['change']:+z.3g} {interval}"
    if row["change_low"] <= 0 <= row["change_high"]:
        return (
            f"Even the largest effect cannot be told from none: the {what} of "
            f"{_place(grid, index)} {change}."
        )
    return f"The {what} of {_place(grid, index)} has the largest effect: it {change}."


def _largest(grid: PatchGrid) -> Table:
    body = []
    for index in grid._largest(_LARGEST):
        row = grid.rows[index]
        interval = f"{row['change_low']:z.3g} to {row['change_high']:z.3g}"
        body.append([_place(grid, index), f"{row['change']:+z.3g}", interval])
    return Table(["site", f"change in {grid._facts.in_words}", "95% interval"], body)
