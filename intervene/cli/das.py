"""`intervene das`: a search or a sweep, the audit of its best cell, and a report."""

import argparse
import math
import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from intervene.analysis.audit.report import Audit
from intervene.analysis.audit.run import audit
from intervene.analysis.audit.verdict import SWITCHED_OFF
from intervene.analysis.circuits.explain import explain
from intervene.analysis.circuits.explanation import Explanation
from intervene.analysis.locate.result import Located
from intervene.analysis.locate.run import RANKS, locate
from intervene.analysis.locate.verdict import NATURAL, PLAIN
from intervene.analysis.sweeps.result import Sweep
from intervene.analysis.sweeps.run import sweep_das
from intervene.cli import requirements, summary
from intervene.cli.experiment import Experiment
from intervene.cli.messages import say
from intervene.cli.run_folder import (
    BEST,
    BREAKDOWN,
    HEATMAP,
    METHODS_PLOT,
    REPORT,
    RESULTS,
    SCREEN,
    SEARCHES,
    SPLIT,
    SWEEP,
    heatmap_of,
    holds_a_sweep,
)
from intervene.cli.splits import split_examples, split_rows
from intervene.data.examples import Example
from intervene.errors import InterveneError
from intervene.interventions.alignment import Alignment
from intervene.metrics import AMONG_ANSWERS
from intervene.reports import alignments, breakdown, pictures
from intervene.reports.pages import page_of
from intervene.reports.results import Results, results_of
from intervene.reports.tokens import TokenColumns, tokens_found
from intervene.results.flags import printed_flag, wrapped
from intervene.saving import hub
from intervene.saving.archive import read_json

_SETTINGS = ("seeds", "epochs", "batch_size", "lr", "isolation", "natural")
_DEFAULT_METHODS, _DEFAULT_METRICS = ["das"], ["accuracy"]
_EXPLAINED = 64  # the most test examples from which the report finds writers and readers
_WHOLE_VECTOR = (
    "The best cell swaps the whole vector, which moves all that the site holds and singles out no "
    "variable. To audit and save a subspace, leave full out of --methods."
)


def run(args: argparse.Namespace) -> None:
    """Find the best cell, audit it and report, reusing what the output folder already holds."""
    searches = not (args.has_layers or args.methods or holds_a_sweep(args.out))
    if searches and args.tokens == ["all"]:
        args.tokens = None
    methods = args.methods or _DEFAULT_METHODS
    metrics = list(args.metric or _DEFAULT_METRICS)
    training: dict[str, Any] = {name: getattr(args, name) for name in _SETTINGS}
    training["ranks"] = args.ranks or (list(RANKS) if searches else [1])
    # A default is recorded as None, which is also what a record that lacks the setting gives.
    training["metric"] = None if metrics == _DEFAULT_METRICS else list(metrics)
    settings = training | {"methods": None if methods == _DEFAULT_METHODS else methods}
    other_files = [METHODS_PLOT] if len(methods) > 1 else []
    if searches:
        settings |= {SEARCHES: True, "components": args.components, "tokens": args.tokens}
        settings["layers"] = None
        other_files = [SCREEN, PLAIN, NATURAL]
    files = {flag: getattr(args, flag) for flag in ("train", "validation", "test")}
    components = args.components or ["block_output"]
    experiment = Experiment(args, files, components, settings, other_files)
    split_examples(experiment.pairs, lambda _: None)  # fail before the weights are fetched
    model = experiment.load()
    out = experiment.folder.path
    splits = split_examples(experiment.pairs, experiment.note)
    for text in requirements.notes(methods, metrics, splits["train"], training["ranks"]):
        experiment.note(text)
    with experiment.locked(splits), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\w+ takes the \d+ distinct labels")  # a note says it
        experiment.folder.write_rows(SPLIT, split_rows(experiment.pairs, splits))
        given = model, splits["train"], splits["test"]
        options: dict[str, Any] = training | {"progress": not args.quiet}
        options["natural"] = args.natural or False
        options |= {"validation": splits.get("validation"), "out": out / SWEEP}
        if searches:
            options |= {"components": args.components, "across": args.across}
            options |= {"tokens": args.tokens and experiment.tokens, "stack": experiment.stack}
            sweep: Sweep = locate(*given, refit=not args.no_refit, **options)
        else:
            options |= {"sites": experiment.sites, "methods": methods}
            sweep = sweep_das(*given, **options)
        parts = _report(experiment, sweep, splits["test"], metrics)
    print("\n\n".join(part for part in parts if part))


def _report(
    experiment: Experiment, sweep: Sweep, test: Sequence[Example], metrics: list[str]
) -> list[str]:
    """Write the files of a finished run. Gives the paragraphs to print."""
    model, out, batch_size = experiment.model, experiment.folder.path, experiment.args.batch_size
    cautions = [_WHOLE_VECTOR] if sweep.best["method"] == "full" else []
    if AMONG_ANSWERS in sweep.best and AMONG_ANSWERS not in metrics:
        metrics.insert(metrics.index("accuracy"), AMONG_ANSWERS)
        cautions.append(summary.AMONG_ANSWERS_NOTE)
    results = results_of(model, sweep, test, metrics, batch_size)
    experiment.folder.save(BEST, sweep.fit().alignment.save_pretrained)
    if isinstance(sweep, Located):
        tokens = tokens_found(sweep)
        experiment.folder.write_rows(RESULTS, results.csv_rows(tokens))
        ending = _save_search(experiment, sweep)
        audited = sweep.audits[sweep.trusted]
        cautions += [flag for flag in sweep.flags if flag not in audited.flags]
    else:
        tokens = experiment.column_tokens(test)
        experiment.folder.write_rows(RESULTS, results.csv_rows(tokens))
        _write_pictures(experiment, results, tokens)
        audited, ending = _audit(experiment, sweep, test), []
    alignment = results.audited_fit.alignment
    explanation = _explanation(experiment, alignment, test)
    by_group = breakdown.group_scores(model, alignment, test, experiment.by, metrics, batch_size)
    if by_group:
        experiment.folder.write_rows(BREAKDOWN, breakdown.csv_rows(by_group))
    elif experiment.by:
        experiment.note("No test row has a value in the columns of --by.")
    extras = alignments.Extras(
        audit=audited, explanation=explanation, tokens=tokens, warnings=cautions, by_group=by_group
    )
    part = alignments.of_sweep(results, extras, experiment.provenance())
    experiment.folder.write(REPORT, page_of([part]))
    return [
        summary.best_cell(results),
        summary.scores(results),
        summary.groups(by_group),
        str(audited),
        *(printed_flag(caution) for caution in cautions),  # these come late, where they are seen
        f"The report is {out / REPORT}",
        *ending,
    ]


def _save_search(experiment: Experiment, found: Located) -> list[str]:
    """Write the screen, its map, and both fits with their audits. Gives the last paragraphs."""
    out = experiment.folder.path
    experiment.folder.write_rows(SCREEN, found.screen.rows)
    experiment.folder.write(HEATMAP, pictures.png(found.plot()))
    folders = {}
    for kind, fit in (PLAIN, found.plain), (NATURAL, found.natural):
        folders[kind] = Path(BEST if fit is found.fit() else kind)
        experiment.folder.save(folders[kind], fit.alignment.save_pretrained)
        experiment.folder.save(folders[kind] / hub.AUDIT, found.audits[kind].to_json)
    trusted = out / folders[found.trusted]
    return [
        f"The map is {out / HEATMAP}\nThe verdict rests on the fit in {trusted}",
        wrapped(f"Verdict: {found.verdict}"),
    ]


def _write_pictures(experiment: Experiment, results: Results, tokens: TokenColumns) -> None:
    """Write a heatmap for each metric, and the comparison of the methods if there are several."""
    folder, sweep = experiment.folder, results.sweep
    folder.write(HEATMAP, pictures.sweep_picture(sweep, tokens))
    for metric in results.metrics[1:]:
        folder.write(heatmap_of(metric), pictures.sweep_picture(sweep, tokens, metric))
    if len(results.best_by_method) > 1:
        folder.write(METHODS_PLOT, pictures.methods_picture(sweep))


def _explanation(
    experiment: Experiment, alignment: Alignment, test: Sequence[Example]
) -> Explanation | None:
    """What writes and reads the best cell. If that cannot be found, the report goes without."""
    args = experiment.args
    sample = test[:: math.ceil(len(test) / _EXPLAINED)]
    try:
        return explain(
            experiment.model, alignment, sample, batch_size=args.batch_size, progress=not args.quiet
        )
    except InterveneError as error:
        experiment.note(f"The best cell's writers and readers were not found. {error}")
        return None


def _format_of(file: Path) -> object:
    record = read_json(file)
    return record.get("format_version") if isinstance(record, dict) else None


def _saved_audit(file: Path, metric: str, *, needs_refits: bool) -> Audit | None:
    """The audit in `file`, if it will do. One that another will replace gets a new name."""
    if file.exists() and _format_of(file) == 1:
        file.replace(file.with_name("audit-format-1.json"))  # format 1 has too narrow intervals
    if not file.exists():
        return None
    saved = Audit.from_json(file)
    if saved.metric != metric:
        file.replace(file.with_name(f"audit-{saved.metric}.json"))
        return None
    return None if needs_refits and SWITCHED_OFF in saved.skipped.values() else saved


def _audit(experiment: Experiment, sweep: Sweep, test: Sequence[Example]) -> Audit:
    """Load the saved audit. Run it if it is missing, or lacks refits that are asked for."""
    args, folder = experiment.args, experiment.folder
    name = Path(BEST, hub.AUDIT)
    load = partial(
        _saved_audit, folder.path / name, sweep.chosen_by, needs_refits=not args.no_refit
    )
    if (saved := folder.processes.in_first(load)) is not None:
        return saved
    if not args.quiet:
        refits = "" if args.no_refit else ", with its refits"
        say(f"Auditing the best cell{refits}.")
    result = audit(
        experiment.model,
        sweep.fit(),
        test,
        refit=not args.no_refit,
        metric=sweep.chosen_by,
        progress=not args.quiet,
    )
    folder.save(name, result.to_json)
    return folder.processes.in_first(lambda: Audit.from_json(folder.path / name))
