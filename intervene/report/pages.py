"""Filling the templates. The same results always give the same page."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from intervene.analysis.audit.report import Audit
from intervene.analysis.circuits.explanation import Explanation
from intervene.analysis.patching.result import PatchGrid
from intervene.data.examples import Example
from intervene.execution.planner import Plan
from intervene.metrics import AMONG_ANSWERS
from intervene.model import IntervenableModel
from intervene.report import breakdown, cases, heatmaps, pictures
from intervene.report.results import Results, heading_of, place_of
from intervene.report.tokens import Tokens


@dataclass(frozen=True)
class Provenance:
    """How a result came about, with `notes` on how its files were read and divided."""

    command: str
    settings: Mapping[str, Any]
    versions: Mapping[str, str]
    notes: Sequence[str]


def sweep_page(
    model: IntervenableModel,
    results: Results,
    audit: Audit,
    explanation: Explanation,
    test: Sequence[Example],
    tokens: Tokens,
    provenance: Provenance,
    warnings: Sequence[str],
    by_group: Sequence[breakdown.GroupScore],
) -> str:
    """The report of a sweep, with the audit and the explanation of its best cell."""
    grid, trained = results.sweep, results.best_by_method.get("das")
    maps = {name: heatmaps.of_sweep(grid, grid._key_of(name)) for name in results.metrics}
    return _render(
        "sweep.html",
        provenance,
        grid.fit().plan,
        grid=grid,
        results=results,
        warnings=warnings,
        by_group=breakdown.table(by_group) if by_group else [],
        tokens=tokens,
        has_choices=test[0].choices is not None,
        shows_choices=test[0].choices is not None or audit.metric == AMONG_ANSWERS,
        heatmaps=maps,
        methods=pictures.methods_picture(grid) if len(results.best_by_method) > 1 else None,
        trained=trained,
        curves=trained and pictures.curves(grid, trained),
        audit=audit,
        explanation=explanation,
        verdict=[line.split(": ", 1) for line in audit.verdict.splitlines()],
        controls=audit._rows(),
        diagnostics=list(audit._diagnostics()),
        bars=pictures.png(audit.plot()),
        groups=cases.groups_of(model._network, grid.fit().alignment, test, audit),
    )


def patch_page(
    grids: Mapping[str, PatchGrid],
    flags: Sequence[str],
    tokens: Tokens | None,
    provenance: Provenance,
    by_group: Mapping[tuple[str, str], PatchGrid],
) -> str:
    """The report of a patching grid for each metric. A grid of heads has no `tokens`."""
    maps = {name: heatmaps.of_patches(grid) for name, grid in grids.items()}
    first, *_ = grids.values()
    values = {"grids": grids, "flags": flags, "tokens": tokens, "heatmaps": maps}
    groups = [(*key, own.count, heatmaps.of_patches(own)) for key, own in by_group.items()]
    return _render("patch.html", provenance, first.plan, first=first, by_group=groups, **values)


def _render(name: str, provenance: Provenance, plan: Plan, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("intervene", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["png"] = lambda data: (
        f"data:image/png;base64,{base64.b64encode(data).decode()}"
    )
    templates.filters["fixed"] = lambda value, places=2: f"{value:z.{places}f}"
    templates.filters |= {"heading": heading_of, "place": place_of}
    return templates.get_template(name).render(run=provenance, plan=plan, **values)
