"""`intervene patch`: activation patching at each layer, and each token or head."""

import argparse
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from intervene.analysis.patching.pairs import differentiable
from intervene.analysis.patching.presets import patch_heads, patch_tokens
from intervene.analysis.patching.result import PatchGrid
from intervene.cli import summary
from intervene.cli.experiment import Experiment
from intervene.cli.run_folder import (
    BREAKDOWN,
    HEATMAP,
    REPORT,
    RESULTS,
    earlier_settings,
    heatmap_of,
)
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.metrics import AMONG_ANSWERS, METRICS, facts_by_name
from intervene.reports import breakdown, patching, pictures
from intervene.reports.pages import page_of
from intervene.reports.tokens import TokenColumns
from intervene.results.flags import Flags, printed_flag


def run(args: argparse.Namespace) -> None:
    """Patch, and write a heatmap for each metric."""
    is_exact = args.method == "exact"
    if is_exact and args.gradient:
        raise InputError("--gradient needs --method attribution.")
    if not is_exact and args.gradient is None:  # a folder keeps the gradient that it was made with
        earlier = earlier_settings(args.out)
        args.gradient = "relp" if earlier is None else earlier.get("gradient") or "plain"
    # A default is recorded as None, which is also what a record that lacks the setting gives.
    settings = {
        "metric": ",".join(args.metric) if args.metric else None,
        "heads": args.heads,
        "method": None if is_exact else args.method,
        "gradient": None if args.gradient == "plain" else args.gradient,
    }
    component = "head_output" if args.heads and args.component == "block_output" else args.component
    experiment = Experiment(args, {"pairs": args.pairs}, [component], settings)
    if not is_exact:
        for name in experiment.metrics:
            differentiable(METRICS[name], at_base=True)  # fail before the weights are fetched
    experiment.load()
    out = experiment.folder.path
    examples = experiment.pairs["pairs"].examples

    with experiment.locked({"paired": examples}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Patching ")  # the summary shows these too
        patched = _patch(experiment, examples, component)
        grids = patched.metrics
        if examples[0].choices and not any(facts_by_name(name).is_accuracy for name in grids):
            experiment.note("Only accuracy uses the choices. Add it with --metric.")
        tokens = None if args.heads else experiment.column_tokens(examples)
        for number, (name, grid) in enumerate(grids.items()):
            file = HEATMAP if number == 0 else heatmap_of(name)
            experiment.folder.write(file, pictures.patch_picture(grid, tokens))
        flags = _flags(list(grids.values()))
        if AMONG_ANSWERS in grids and AMONG_ANSWERS not in experiment.metrics:
            flags.append(summary.AMONG_ANSWERS_NOTE)
        experiment.folder.write_rows(RESULTS, _csv_rows(grids, tokens))
        by_group = breakdown.group_grids(grids, experiment.by)
        if by_group:
            rows = [
                {"group": group, "count": grid.count, **row, "metric": name}
                for (group, name), grid in by_group.items()
                for row in grid.rows
            ]
            experiment.folder.write_rows(BREAKDOWN, rows)
        part = patching.of_grid(patched, flags, tokens, by_group, experiment.provenance())
        experiment.folder.write(REPORT, page_of([part]))
    for grid in grids.values():
        print(replace(grid, flags=Flags()))  # the flags of all grids follow, each once
    for flag in flags:
        print(printed_flag(flag))
    print(f"\nThe report is {out / REPORT}")


def _patch(experiment: Experiment, examples: Sequence[Example], component: str) -> PatchGrid:
    """Patch the heads or else the tokens that the arguments name."""
    args = experiment.args
    options: dict[str, Any] = {
        "component": component,
        "layers": args.layers,
        "across": args.across,
        "metric": experiment.metrics or None,
        "method": args.method,
        "gradient": args.gradient,
        "stack": experiment.stack,
        "batch_size": args.batch_size,
        "progress": not args.quiet,
    }
    if args.heads:
        token = experiment.sites[0].token
        return patch_heads(experiment.model, examples, heads=args.heads, token=token, **options)
    return patch_tokens(experiment.model, examples, tokens=experiment.tokens, **options)


def _csv_rows(grids: Mapping[str, PatchGrid], tokens: TokenColumns | None) -> list[dict[str, Any]]:
    """The rows of results.csv: one for each metric and cell."""
    rows = [row | {"metric": name} for name, grid in grids.items() for row in grid.rows]
    if tokens:
        texts = tokens.quoted()
        for row in rows:
            row["token_text"] = texts[row["token"]]
    return rows


def _flags(grids: Sequence[PatchGrid]) -> list[str]:
    """Each flag once. One that only some of the metrics raise names them."""
    texts: list[str] = []
    for flag in dict.fromkeys(flag for grid in grids for flag in grid.flags):
        metrics = [grid.metric for grid in grids if flag in grid.flags]
        texts.append(flag if len(metrics) == len(grids) else f"By {' and '.join(metrics)}: {flag}")
    return texts
