"""The tables and figures, beside the published odds."""

import csv
import io
import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib import pyplot

from recipes import tables
from recipes.causalgym.experiment import METHODS, by_layer, grid, overall, selectivity
from recipes.runs import Row, write

PUBLISHED_MODEL = "EleutherAI/pythia-70m"
# From a second-hand transcription of the paper's tables. The paper calls `full` "vanilla".
_COLUMNS = ("accuracy", "das", "probe", "mean", "full", "das selectivity")
_FIGURES = {
    "npi_any_subj-relc": (0.73, 6.65, 1.77, 1.83, 1.97, 0.73),
    "npi_any_obj-relc": (0.78, 7.03, 2.01, 2.04, 2.10, 1.01),
    "npi_ever_obj-relc": (0.84, 8.18, 3.28, 3.39, 3.44, 1.88),
    "filler_gap_embed_3": (0.50, 4.48, 0.48, 0.46, 0.49, 1.50),
    "filler_gap_embed_4": (0.51, 4.05, 0.39, 0.39, 0.37, 1.31),
    "filler_gap_hierarchy": (0.55, 7.06, 2.85, 2.88, 2.89, 1.66),
    "filler_gap_obj": (0.86, 9.54, 4.02, 3.91, 3.94, 2.76),
    "filler_gap_pp": (0.59, 5.49, 1.66, 1.65, 1.66, 2.08),
    "filler_gap_subj": (0.64, 5.98, 1.93, 1.93, 1.94, 1.60),
}
PUBLISHED = {task: dict(zip(_COLUMNS, figures, strict=True)) for task, figures in _FIGURES.items()}


def text(results: Sequence[Row], model: str) -> str:
    """The odds and the selectivity of each method on each task."""
    published = PUBLISHED if model == PUBLISHED_MODEL else {}
    odds, selective, notes = [], [], []
    for result in results:
        task, cells = result["task"], result["cells"]
        paper = published.get(task, {})
        odds_row = [task, _cell(result["accuracy"], paper.get("accuracy"))]
        selectivity_row = [task]
        for method in METHODS:
            odds_row.append(_cell(overall(grid(cells, method)), paper.get(method)))
            score = overall(selectivity(cells, method))
            selectivity_row.append(_cell(score, paper.get(f"{method} selectivity")))
        odds.append(odds_row)
        selective.append(selectivity_row)
        if result["seen"]:
            notes.append(
                f"{task} has so few prompts that {result['seen']} of its test examples have a base "
                "that training saw."
            )
    if published.keys() & {result["task"] for result in results}:
        notes.append(
            "A cell is: this run / the published figure, from a second-hand transcription."
        )
    parts = [
        f"# CausalGym: {model}",
        *notes,
        "## Odds",
        "The log odds ratio on test examples, at each layer's best region, averaged over layers.",
        tables.markdown(["task", "accuracy", *METHODS], odds),
        "## Selectivity",
        "The same, after subtracting at each site the odds of a control with arbitrary labels.",
        tables.markdown(["task", *METHODS], selective),
    ]
    return "\n\n".join(parts)


def _cell(value: float | None, paper: float | None) -> str:
    ours = "not run" if value is None else f"{value:z.2f}"
    return ours if paper is None else f"{ours} / {paper:.2f}"


def write_cells(results: Sequence[Row], file: Path) -> None:
    """A line for each task, method, layer and region, with its odds and those of its control."""
    lines = io.StringIO()
    writer = csv.writer(lines, lineterminator="\n")
    writer.writerow(["task", "method", "layer", "region", "odds", "control_odds"])
    for result in results:
        for method in METHODS:
            control = grid(result["cells"], method, "control")
            for place, odds in grid(result["cells"], method).items():
                control_odds = f"{control[place]:z.3f}" if control else ""
                writer.writerow([result["task"], method, *place, f"{odds:z.3f}", control_odds])
    write(file, lines.getvalue())


def draw(results: Sequence[Row], file: Path) -> None:
    """A panel for each task, with each method's odds at the best region of each layer."""
    columns = math.ceil(math.sqrt(len(results)))
    rows = math.ceil(len(results) / columns)
    figure = pyplot.figure(figsize=(3 * columns + 1.8, 2.2 * rows + 0.6), layout="constrained")
    first = None
    for number, result in enumerate(results, start=1):
        ax = figure.add_subplot(rows, columns, number, sharey=first)
        first = first or ax
        for method, marker in zip(METHODS, "os^vx+", strict=True):
            values = by_layer(grid(result["cells"], method))
            ax.plot(values, marker=marker, markersize=4, label=method)
        if values := by_layer(grid(result["cells"], "das", "control")):
            ax.plot(values, color="C0", linestyle=":", label="das, control")
        ax.set_title(result["task"], fontsize=10)
        ax.locator_params(axis="x", integer=True)
    lines = {str(line.get_label()): line for ax in figure.axes for line in ax.lines}
    figure.legend(lines.values(), lines, loc="outside right center")
    figure.supxlabel("layer", fontsize=10)
    figure.supylabel("log odds ratio at the best region", fontsize=10)
    figure.savefig(file, dpi=90)
    pyplot.close(figure)
