"""Filling the templates. The same results always give the same page."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2

from intervene.analysis.audit.report import Audit
from intervene.analysis.circuits.explanation import Explanation
from intervene.analysis.locate.result import Located
from intervene.analysis.patching.result import PatchGrid
from intervene.data.examples import Example
from intervene.execution.planner import Plan
from intervene.metrics import AMONG_ANSWERS, METRICS, facts_by_name
from intervene.model import IntervenableModel
from intervene.report import breakdown, cases, heatmaps, pictures
from intervene.report.results import Results, cells_table, fits_table, heading_of, place_of
from intervene.report.steering import Steered
from intervene.report.tokens import TokenColumns
from intervene.results.tables import Table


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
    explanation: Explanation | None,
    test: Sequence[Example],
    tokens: TokenColumns,
    provenance: Provenance,
    warnings: Sequence[str],
    by_group: Sequence[breakdown.GroupScore],
) -> str:
    """The report of a sweep, with the audit and the explanation of its best cell."""
    sweep = results.sweep
    best_fit = results.audited_fit
    found = sweep if isinstance(sweep, Located) else None
    trained = results.best_by_method.get("das")
    has_choices = test[0].choices is not None
    controls_header, *controls = audit._rows()
    return _render(
        "sweep.html",
        provenance,
        best_fit.plan,
        sweep=sweep,
        results=results,
        warnings=warnings,
        by_group=breakdown.table(by_group),
        tokens=tokens,
        has_choices=has_choices,
        shows_choices=has_choices or audit.metric == AMONG_ANSWERS,
        found=found,
        map=found and pictures.map_picture(found),
        fits=found and fits_table(found),
        cells=found and cells_table(found),
        heatmaps={
            name: heatmaps.of_sweep(sweep, sweep._key_of(name))
            for name in ([] if found else results.metrics)
        },
        methods=pictures.methods_picture(sweep) if len(results.best_by_method) > 1 else None,
        trained=trained,
        curves=pictures.curves(sweep, trained) if trained else None,
        audit=audit,
        explanation=explanation,
        verdict=[line.split(": ", 1) for line in audit.verdict.splitlines()],
        controls=Table(controls_header, controls),
        diagnostics=list(audit._diagnostics()),
        bars=pictures.png(audit.plot()),
        outcomes=cases.outcomes_of(model._network, best_fit.alignment, test, audit),
    )


def patch_page(
    grids: Mapping[str, PatchGrid],
    flags: Sequence[str],
    tokens: TokenColumns | None,
    provenance: Provenance,
    by_group: Mapping[tuple[str, str], PatchGrid],
) -> str:
    """The report of a patching grid for each metric. A grid of heads has no `tokens`."""
    first = next(iter(grids.values()))
    return _render(
        "patch.html",
        provenance,
        first.plan,
        first=first,
        grids=grids,
        flags=flags,
        tokens=tokens,
        heatmaps={metric: heatmaps.of_patches(grid) for metric, grid in grids.items()},
        by_group=[
            (group, metric, grid.count, heatmaps.of_patches(grid))
            for (group, metric), grid in by_group.items()
        ],
    )


def steering_page(steered: Steered, provenance: Provenance) -> str:
    """The report of a steering vector."""
    return _render("steering.html", provenance, steered.effect.plan, steered=steered)


def _render(name: str, provenance: Provenance, plan: Plan, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("intervene", "report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "facts": facts_by_name,
        "fixed": _fixed,
        "heading": heading_of,
        "ignores_labels": _ignores_labels,
        "place": place_of,
        "png": _data_url,
    }
    return templates.get_template(name).render(run=provenance, plan=plan, **values)


def _data_url(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def _fixed(value: float, places: int = 2) -> str:
    return f"{value:z.{places}f}"


def _ignores_labels(metric: str) -> bool:
    return metric in METRICS and METRICS[metric].ignores_labels
