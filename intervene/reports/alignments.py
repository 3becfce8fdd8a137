"""The report of a search, a sweep, an audit or an explanation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from intervene.analysis.audit.report import Audit
from intervene.analysis.audit.verdict import has_failed
from intervene.analysis.circuits.explanation import Explanation
from intervene.analysis.locate.result import Located
from intervene.analysis.sweeps.result import Sweep
from intervene.architectures.sharding import shard_group
from intervene.data.examples import Example
from intervene.interventions.alignment import Alignment
from intervene.metrics import AMONG_ANSWERS
from intervene.reports import breakdown, cases, heatmaps, methods, pictures
from intervene.reports.pages import Part, Provenance
from intervene.reports.results import (
    Results,
    best_rows,
    cells_table,
    controls_table,
    fits_table,
    place_of,
    starts_table,
)
from intervene.reports.tokens import TokenColumns
from intervene.reports.wording import node_in_words

_SHOWN = 8
# The answer's logits must do this share of what all readers do, for promoted tokens to mean much.
_DIRECT_SHARE = 0.5


@dataclass(frozen=True, kw_only=True)
class Extras:
    """What a command adds to a sweep.

    Attributes:
        tokens: The text at each column, if the cells form a grid of layers by tokens.
        warnings: Those that neither the sweep nor the audit has among its flags.
        runs_model: Whether to run it again on a few test examples, to show their answers.
    """

    audit: Audit | None = None
    explanation: Explanation | None = None
    tokens: TokenColumns | None = None
    warnings: Sequence[str] = ()
    by_group: Sequence[breakdown.GroupScore] = field(default_factory=list)
    runs_model: bool = True


def of_sweep_alone(sweep: Sweep) -> Part:
    """From Python. A search brings its own audit."""
    audit = sweep.audits[sweep.trusted] if isinstance(sweep, Located) else None
    warnings = [flag for flag in sweep.flags if not (audit and flag in audit.flags)]
    results = Results(sweep, [sweep.chosen_by], best_rows(sweep), {}, {})
    # Usually one process alone writes the report, and it cannot run a sharded model by itself.
    run = sweep.fit()._run
    runs_model = run is not None and shard_group(run.executor.network.net) is None
    extras = Extras(audit=audit, warnings=warnings, runs_model=runs_model)
    return of_sweep(results, extras, Provenance.of(sweep))


def of_sweep(results: Results, extras: Extras, provenance: Provenance) -> Part:
    """A search or a sweep, with the audit and the explanation of its best cell if it has them."""
    sweep, audit, fit = results.sweep, extras.audit, results.audited_fit
    found = sweep if isinstance(sweep, Located) else None
    test = list(fit._run.test) if fit._run and audit else []
    has_choices = bool(test) and test[0].choices is not None
    trained = results.best_by_method.get("das")
    tokens = None if found else extras.tokens
    values = {
        "sweep": sweep,
        "found": found,
        "results": results,
        "warnings": extras.warnings,
        "tokens": tokens,
        "map": None if tokens else pictures.png(sweep.plot()),
        "heatmaps": {
            name: heatmaps.of_sweep(sweep, sweep._key_of(name))
            for name in (results.metrics if tokens else [])
        },
        "seeds": len({row["seed"] for row in sweep.rows}),
        "starts": starts_table(results),
        "fits": found and fits_table(found),
        "cells": found and cells_table(found),
        "methods": pictures.methods_picture(sweep) if len(results.best_by_method) > 1 else None,
        "trained": trained,
        "curves": pictures.curves(sweep, trained) if trained else None,
        "by_group": breakdown.table(extras.by_group),
        "has_choices": has_choices,
        "shows_choices": has_choices or sweep.chosen_by == AMONG_ANSWERS,
        "outcomes": _outcomes(fit._run, fit.alignment, test if extras.runs_model else [], audit),
        "explained": [],
        **(_audit_values(audit) if audit else {"audit": None}),
    }
    # What writes and reads a subspace is of interest only if that subspace does something.
    if extras.explanation is not None and audit and not has_failed(audit):
        values["explained"] = _explained(extras.explanation)
    sentences = [methods.of_sweep(sweep), methods.of_audit(audit) if audit else methods.INTERVALS]
    if values["explained"]:
        sentences.append(methods.EXPLANATION)
    kinds = list(results.best_by_method)
    return Part(
        title="Distributed Alignment Search (DAS)"
        if kinds == ["das"]
        else f"Alignments by {', '.join(kinds)}",
        finding=found.verdict if found else _finding(sweep, audit),
        template="sweep.html",
        values=values,
        methods=" ".join(sentences),
        provenance=provenance,
        fallbacks=fit.plan.fallbacks,
    )


def of_audit(audit: Audit) -> Part:
    """An audit on its own."""
    (_, found), (_, trust), _ = _verdict(audit)
    return Part(
        title="An audit",
        finding=f"For {audit.alignment}, {found[0].lower()}{found[1:]} {trust}",
        template="audit.html",
        values=_audit_values(audit),
        methods=methods.of_audit(audit),
        provenance=Provenance.of(audit),
    )


def of_explanation(explanation: Explanation) -> Part:
    """What `explain` gives."""
    explained = _explained(explanation)
    clauses = []
    for variable in explained:
        if variable["writers"]:
            writer, share = variable["writers"][0]
            clauses.append(
                f"The largest writer of {variable['name']} is {node_in_words(writer)}, with "
                f"{share:.0%} of the difference between source and base."
            )
    return Part(
        title="Writers and readers",
        finding=" ".join(clauses) or "No writers or readers were found.",
        template="explanation.html",
        values={"explained": explained},
        methods=methods.EXPLANATION,
        provenance=Provenance.of(explanation),
    )


def _finding(sweep: Sweep, audit: Audit | None) -> str:
    score, random, unedited = sweep._leading(sweep.best)
    low, high = score.interval
    text = (
        f"The best swap is of {place_of(sweep, sweep.best)}: its test "
        f"{methods.metric_in_words(sweep.chosen_by)} is {score.value:z.2f} "
        f"[{low:z.2f}, {high:z.2f}], against {unedited:z.2f} with no swap"
    )
    if audit:
        return f"{text}. {_verdict(audit)[1][1]}"
    control = "" if sweep.best["method"] == "full" else f" and {random:z.2f} with random directions"
    return f"{text}{control}. It has not been audited, so it may not be the model's own mechanism."


def _verdict(audit: Audit) -> list[list[str]]:
    return [line.split(": ", 1) for line in audit.verdict.splitlines()]


def _audit_values(audit: Audit) -> dict[str, Any]:
    return {
        "audit": audit,
        "advice": _verdict(audit)[-1][1],
        "controls": controls_table(audit),
        "diagnostics": list(audit._diagnostics()),
        "bars": pictures.png(audit.plot()),
    }


def _outcomes(
    run: Any, alignment: Alignment, test: Sequence[Example], audit: Audit | None
) -> list[cases.Outcome]:
    if audit is None or not test or not cases.can_show(run.executor.network, test[0]):
        return []
    return cases.outcomes_of(run.executor.network, alignment, test, audit)


def _explained(explanation: Explanation) -> list[dict[str, Any]]:
    """For each variable, the parts of its explanation that pass their own checks."""
    variables = []
    for name in dict.fromkeys([*explanation.examples, *explanation.skipped]):
        agreement, readers = explanation.agreement.get(name), explanation.readers.get(name, {})
        are_reliable = not (agreement and agreement.flags)
        total = sum(readers.values())
        is_direct = are_reliable and total and readers.get("logits", 0) / total >= _DIRECT_SHARE
        variables.append(
            {
                "name": name,
                "metric": explanation.metric,
                "skipped": explanation.skipped.get(name),
                "writers": list(explanation.writers.get(name, {}).items())[:_SHOWN],
                "readers": list(readers.items())[:_SHOWN] if are_reliable else [],
                "agreement": agreement,
                "effect": explanation.effect.get(name),
                "count": explanation.count.get(name),
                "ends": explanation.examples.get(name, {}),
                "tokens": explanation.tokens.get(name) if is_direct else None,
            }
        )
    return variables
