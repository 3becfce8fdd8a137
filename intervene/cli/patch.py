"""`intervene patch`: activation patching at each layer, and each token or head."""

import argparse
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from intervene import report
from intervene.analysis.patching.pairs import differentiable
from intervene.analysis.patching.presets import patch_heads, patch_tokens
from intervene.analysis.patching.result import PatchGrid
from intervene.cli import summary
from intervene.cli.experiment import Experiment
from intervene.cli.run_folder import BREAKDOWN, HEATMAP, REPORT, RESULTS, heatmap_of
from intervene.data.examples import Example
from intervene.metrics import AMONG_ANSWERS, METRICS
from intervene.report import breakdown
from intervene.results.flags import Flags, printed_flag
from intervene.saving.csv_writer import write_csv


def run(args: argparse.Namespace) -> None:
    """Patch, and write a heatmap for each metric."""
    # The defaults are recorded as None, which is also what a folder from before these flags has.
    is_exact = args.method == "exact"
    settings = {
        "metric": args.metric and ",".join(args.metric),
        "heads": args.heads,
        "method": None if is_exact else args.method,
    }
    component = "head_output" if args.heads and args.component == "block_output" else args.component
    experiment = Experiment(args, {"pairs": args.pairs}, [component], settings)
    for name in () if is_exact else experiment.metrics:
        differentiable(METRICS[name], at_base=True)
    model, out = experiment.load(), experiment.folder.path
    examples = experiment.pairs["pairs"].examples

    def patched(examples: Sequence[Example], metrics: Sequence[str]) -> PatchGrid:
        options: dict[str, Any] = {
            **{"component": component, "layers": args.layers, "across": args.across},
            **{"metric": metrics or None, "method": args.method, "stack": experiment.stack},
            **{"batch_size": args.batch_size, "progress": not args.quiet},
        }
        if not args.heads:
            return patch_tokens(model, examples, tokens=experiment.tokens, **options)
        return patch_heads(
            model, examples, heads=args.heads, token=experiment.sites[0].token, **options
        )

    with experiment.locked({"paired": examples}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Patching ")  # the summary shows these too
        grids = dict(patched(examples, experiment.metrics).metrics)
        if examples[0].choices and "accuracy" not in grids:
            experiment.note("Only accuracy uses the choices. Add it with --metric.")
        tokens = None if args.heads else experiment.column_tokens(examples)
        for at, (name, grid) in enumerate(grids.items()):
            picture = report.patch_picture(grid, tokens)
            experiment.folder.write(heatmap_of(name) if at else HEATMAP, picture)
        flags = _flags(list(grids.values()))
        if AMONG_ANSWERS in grids and AMONG_ANSWERS not in experiment.metrics:
            flags.append(summary.AMONG_ANSWERS_NOTE)
        texts = tokens.quoted() if tokens else {}
        rows = [
            row | {"metric": name} | ({"token_text": texts[row["token"]]} if texts else {})
            for name, grid in grids.items()
            for row in grid.rows
        ]
        write_csv(out / RESULTS, rows)
        if by_group := breakdown.group_grids(grids, experiment.by):
            rows = [
                {"group": group, "count": grid.count, **row, "metric": name}
                for (group, name), grid in by_group.items()
                for row in grid.rows
            ]
            write_csv(out / BREAKDOWN, rows)
        page = report.patch_page(grids, flags, tokens, experiment.provenance(), by_group)
        experiment.folder.write(REPORT, page.encode())
    parts = [repr(replace(grid, flags=Flags())) for grid in grids.values()]
    print(*parts, *map(printed_flag, flags), f"\nThe report is {out / REPORT}", sep="\n")


def _flags(grids: Sequence[PatchGrid]) -> list[str]:
    """Each flag once. One that only some of the metrics raise names them."""
    found = []
    for flag in dict.fromkeys(flag for grid in grids for flag in grid.flags):
        names = [grid.metric for grid in grids if flag in grid.flags]
        found.append(f"By {' and '.join(names)}: " * (len(names) < len(grids)) + flag)
    return found
