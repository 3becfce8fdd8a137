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
        own = select(rows, training=training)
        low, high = (pick(row["accuracy"] for row in own) for pick in (min, max))
        parts += [f"## Training: {training}", f"Task accuracy is {low:.3f} to {high:.3f}."]
        for index, hypothesis in enumerate(HYPOTHESES):
            mine = select(own, hypothesis=hypothesis)
            layers = sorted({row["layer"] for row in mine})
            body = []
            for key, paper in PAPER.items():
                if isinstance(key, str):
                    name, found = key, select(mine, method=key)
                else:
                    name = "das, width {}, rank {}".format(*key)
                    found = select(mine, method="das", width=key[0], rank=key[1])
                if found:
                    cells = [(select(found, layer=n), paper[3 * index + n - 1]) for n in layers]
                    body.append([name, *(tables.cell(*pair) for pair in cells)])
            parts.append(tables.markdown([hypothesis, *(f"layer {n}" for n in layers)], body))
    return "\n\n".join(parts)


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
            found = select(shown, training=training, hypothesis=hypothesis)
            iv.plot_training({f"layer {row['layer']}": row["history"] for row in found}, ax=ax)
            ax.axhline(found[0]["accuracy"], color="0.6", linestyle=":", zorder=0)
            ax.set_title(f"{hypothesis} ({training} training)")
        (best,) = select(shown, training=training, hypothesis="both", layer=1)
        iv.plot_angles(best["alignment"][task.site(1)], ax=panel)
        panel.set_title(f"both, layer 1 ({training} training)")
    curves.suptitle(f"Width {width}, rank {rank}. The dotted line is task accuracy.")
    curves.savefig(folder / "curves.png", dpi=90)
    angles.savefig(folder / "angles.png", dpi=90)
    pyplot.close("all")
