"""The tables and figures, beside those of the paper."""

import math
from pathlib import Path

from matplotlib import pyplot

import intervene as iv
from recipes import tables
from recipes.equality import task
from recipes.runs import Row, select

LAYERS = (1, 2, 3)
# Table 1 of Geiger et al.: three layers each of `both`, `left` and `identity`, and then the first
# layer of `identity_in_left`. A row is named by its width and rank, or by its baseline.
PAPER: dict[tuple[int, int] | str, tuple[float, ...]] = {
    (16, 1): (0.88, 0.51, 0.50, 0.85, 0.54, 0.50, 0.51, 0.52, 0.50, 0.51),
    (16, 2): (0.97, 0.54, 0.50, 0.85, 0.55, 0.50, 0.50, 0.52, 0.51, 0.50),
    (16, 8): (1.00, 0.57, 0.50, 0.90, 0.56, 0.50, 0.52, 0.53, 0.51, 0.51),
    (32, 2): (0.93, 0.63, 0.49, 0.92, 0.65, 0.50, 0.52, 0.55, 0.52, 0.50),
    (32, 4): (0.97, 0.63, 0.49, 0.94, 0.65, 0.50, 0.51, 0.55, 0.52, 0.51),
    (32, 16): (0.99, 0.67, 0.53, 0.99, 0.65, 0.50, 0.49, 0.55, 0.52, 0.51),
    "brute_force": (0.60, 0.56, 0.52, 0.64, 0.64, 0.57, 0.50, 0.51, 0.54),
    "localist": (0.73, 0.56, 0.48, 0.60, 0.50, 0.49, 0.46, 0.47, 0.48),
}
HYPOTHESES = ("both", "left", "identity", "identity_in_left")


def table_1(rows: list[Row]) -> str:
    """A table for each training and hypothesis."""
    parts = [
        "# Hierarchical equality",
        f"IIA on test inputs. {tables.KEY} A baseline's row has its best width and rank.",
    ]
    for training in dict.fromkeys(row["training"] for row in rows):
        training_rows = select(rows, training=training)
        accuracies = [row["accuracy"] for row in training_rows]
        parts += [
            f"## Training: {training}",
            f"Task accuracy is {min(accuracies):.3f} to {max(accuracies):.3f}.",
        ]
        parts += [_hypothesis_table(training_rows, hypothesis) for hypothesis in HYPOTHESES]
    return "\n\n".join(parts)


def _hypothesis_table(rows: list[Row], hypothesis: str) -> str:
    rows = select(rows, hypothesis=hypothesis)
    layers = sorted({row["layer"] for row in rows})
    first_column = len(LAYERS) * HYPOTHESES.index(hypothesis)
    body = []
    for key, paper in PAPER.items():
        if isinstance(key, str):
            name = key
            method_rows = select(rows, method=key)
        else:
            width, rank = key
            name = f"das, width {width}, rank {rank}"
            method_rows = select(rows, method="das", width=width, rank=rank)
        if method_rows:
            cells = [
                tables.cell(select(method_rows, layer=layer), paper[first_column + layer - 1])
                for layer in layers
            ]
            body.append([name, *cells])
    return tables.markdown([hypothesis, *(f"layer {layer}" for layer in layers)], body)


def table_4(timings: Row) -> str:
    """The run times."""
    tried, seconds = timings["tried"], timings["seconds"]
    everything = seconds / tried * math.comb(32, 16)
    body = [
        [f"brute force, {tried} windows on 19,200 examples", f"{seconds:.2f}", "31"],
        ["brute force, every 16 of 32 neurons (estimated)", f"{everything:.0e}", "6e+08"],
        [f"DAS, 10 epochs of 640,000 (IIA {timings['iia']:.2f})", f"{timings['das']:.1f}", "502"],
    ]
    return "## Run times\n\n" + tables.markdown(["width 32, layer 1", "seconds", "paper"], body)


def draw(rows: list[Row], folder: Path) -> None:
    """The causal graph, and for the first seed at the largest size, curves and angles."""
    task.MODEL.plot().savefig(folder / "graph.png", dpi=110)
    width, rank = max((row["width"], row["rank"]) for row in rows)
    shown = select(rows, method="das", width=width, rank=rank, seed=rows[0]["seed"])
    trainings = list(dict.fromkeys(row["training"] for row in shown))
    count = len(trainings)
    curves, grid = pyplot.subplots(
        count, 3, figsize=(11, 3.2 * count), squeeze=False, sharey=True, layout="constrained"
    )
    angles, (panels,) = pyplot.subplots(
        1, count, figsize=(4.6 * count, 3.3), squeeze=False, layout="constrained"
    )
    for training, axes, panel in zip(trainings, grid, panels, strict=True):
        for hypothesis, ax in zip(task.VARIABLES, axes, strict=True):
            fits = select(shown, training=training, hypothesis=hypothesis)
            histories = {f"layer {row['layer']}": row["history"] for row in fits}
            iv.plot_training(histories, ax=ax)
            ax.axhline(fits[0]["accuracy"], color="0.6", linestyle=":", zorder=0)
            ax.set_title(f"{hypothesis} ({training} training)")
        (best,) = select(shown, training=training, hypothesis="both", layer=1)
        iv.plot_angles(best["alignment"][task.site(1)], ax=panel)
        panel.set_title(f"both, layer 1 ({training} training)")
    curves.suptitle(f"Width {width}, rank {rank}. The dotted line is task accuracy.")
    curves.savefig(folder / "curves.png", dpi=90)
    angles.savefig(folder / "angles.png", dpi=90)
    pyplot.close("all")
