"""`intervene das`: a sweep, the audit of its best cell, and a report."""

import argparse
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from intervene import report
from intervene.analysis.audit.report import Audit
from intervene.analysis.audit.run import audit
from intervene.analysis.audit.verdict import SWITCHED_OFF
from intervene.analysis.circuits.explain import explain
from intervene.analysis.circuits.explanation import Explanation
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
    SPLIT,
    SWEEP,
    heatmap_of,
)
from intervene.cli.splits import split_examples, split_rows
from intervene.data.examples import Example
from intervene.errors import InterveneError
from intervene.interventions.alignment import Alignment
from intervene.metrics import AMONG_ANSWERS
from intervene.report import breakdown
from intervene.report.results import Results
from intervene.report.tokens import TokenColumns
from intervene.results.flags import printed_flag
from intervene.saving import hub
from intervene.saving.archive import read_json
from intervene.saving.csv_writer import write_csv

_SETTINGS = ("ranks", "seeds", "epochs", "batch_size", "lr", "isolation", "natural")
_DEFAULT_METHODS, _DEFAULT_METRICS = ["das"], ["accuracy"]
_EXPLAINED = 64  # the most test examples from which the report finds writers and readers
_WHOLE_VECTOR = (
    "The best cell swaps the whole vector, which moves all that the site holds and singles out no "
    "variable. To audit and save a subspace, leave full out of --methods."
)


def run(args: argparse.Namespace) -> None:
    """Run the sweep, the audit and the report, reusing what the output folder already holds."""
    files = {flag: getattr(args, flag) for flag in ("train", "validation", "test")}
    methods = args.methods or _DEFAULT_METHODS
    metrics = list(args.metric or _DEFAULT_METRICS)
    settings: dict[str, Any] = {name: getattr(args, name) for name in _SETTINGS}
    # A default is recorded as None, which is also what a record that lacks the setting gives.
    settings["methods"] = None if methods == _DEFAULT_METHODS else methods
    settings["metric"] = None if metrics == _DEFAULT_METRICS else list(metrics)
    other_files = [METHODS_PLOT] if len(methods) > 1 else []
    experiment = Experiment(args, files, args.components, settings, other_files)
    split_examples(experiment.pairs, lambda _: None)  # fail before the weights are fetched
    model = experiment.load()
    out = experiment.folder.path
    splits = split_examples(experiment.pairs, experiment.note)
    test = splits["test"]
    for text in requirements.notes(methods, metrics, splits["train"], args.ranks):
        experiment.note(text)
    with experiment.locked(splits), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"\w+ takes the \d+ distinct labels")  # a note says it
        write_csv(out / SPLIT, split_rows(experiment.pairs, splits))
        options: dict[str, Any] = settings | {"methods": methods, "natural": args.natural or False}
        sweep = sweep_das(
            model,
            splits["train"],
            test,
            validation=splits.get("validation"),
            sites=experiment.sites,
            out=out / SWEEP,
            distributed=False,
            progress=not args.quiet,
            **options,
        )
        adds_among_answers = AMONG_ANSWERS in sweep.best and AMONG_ANSWERS not in metrics
        if adds_among_answers:
            metrics.insert(metrics.index("accuracy"), AMONG_ANSWERS)
        results = report.results_of(model, sweep, test, metrics, args.batch_size)
        tokens = experiment.column_tokens(test)
        write_csv(out / RESULTS, results.csv_rows(tokens))
        _write_pictures(experiment, results, tokens)
        alignment = sweep.fit().alignment
        alignment.save_pretrained(out / BEST)
        audited = _audit(experiment, sweep, test)
        cautions = []
        if sweep.best["method"] == "full":
            cautions.append(_WHOLE_VECTOR)
        if adds_among_answers:
            cautions.append(summary.AMONG_ANSWERS_NOTE)
        explanation = _explanation(experiment, alignment, test)
        by_group = breakdown.group_scores(
            model, alignment, test, experiment.by, metrics, args.batch_size
        )
        if by_group:
            write_csv(out / BREAKDOWN, breakdown.csv_rows(by_group))
        elif experiment.by:
            experiment.note("No test row has a value in the columns of --by.")
        provenance = experiment.provenance()
        page = report.sweep_page(
            model, results, audited, explanation, test, tokens, provenance, cautions, by_group
        )
        experiment.folder.write(REPORT, page.encode())
    parts = [
        summary.best_cell(results),
        summary.scores(results),
        summary.groups(by_group),
        str(audited),
        *(printed_flag(caution) for caution in cautions),  # these come last, where they are seen
        f"The report is {out / REPORT}",
    ]
    print("\n\n".join(part for part in parts if part))


def _write_pictures(experiment: Experiment, results: Results, tokens: TokenColumns) -> None:
    """Write a heatmap for each metric, and the comparison of the methods if there are several."""
    folder, sweep = experiment.folder, results.sweep
    folder.write(HEATMAP, report.sweep_picture(sweep, tokens))
    for metric in results.metrics[1:]:
        folder.write(heatmap_of(metric), report.sweep_picture(sweep, tokens, metric))
    if len(results.best_by_method) > 1:
        folder.write(METHODS_PLOT, report.methods_picture(sweep))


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


def _audit(experiment: Experiment, sweep: Sweep, test: Sequence[Example]) -> Audit:
    """Load the saved audit. Run it if it is missing, or lacks refits that are asked for."""
    args = experiment.args
    file = experiment.folder.path / BEST / hub.AUDIT
    if file.exists() and _format_of(file) == 1:
        file.replace(file.with_name("audit-format-1.json"))  # format 1 has too narrow intervals
    if file.exists():
        saved = Audit.from_json(file)
        if saved.metric != sweep.chosen_by:
            file.replace(file.with_name(f"audit-{saved.metric}.json"))
        elif args.no_refit or SWITCHED_OFF not in saved.skipped.values():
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
    result.to_json(file)
    return Audit.from_json(file)
