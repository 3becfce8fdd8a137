"""The tables and the figure of the authors' protocol, for the cells that have ended."""

import math
from pathlib import Path

from matplotlib import pyplot
from matplotlib.ticker import MaxNLocator

import intervene as iv
from recipes import tables
from recipes.monli.authors.cells import CELLS
from recipes.monli.report import PAPER, PAPER_LAYERS
from recipes.runs import Row, select


def table_2(rows: list[Row]) -> str:
    """The paper's figure for each cell, beside ours on training examples and on held-out pairs."""
    body = []
    for stage, cell in CELLS.items():
        stage_rows = select(rows, stage=stage)
        if not stage_rows:
            continue
        paper = ""
        if cell.site == "cls" and stage != "natural":
            figure = PAPER[cell.hypothesis][cell.rank][PAPER_LAYERS.index(cell.layer)]
            paper = "" if figure is None else f"{figure:.2f}"
        first = stage_rows[0]
        on_training = [row | row["train"] for row in stage_rows]
        on_answered = [row | row["answered"] for row in stage_rows if "answered" in row]
        seconds = sum(row["curve"][-1]["seconds"] for row in stage_rows) / len(stage_rows)
        body.append(
            [
                _title(first),
                str(first["rank"]),
                str(first["steps"]),
                str(len(stage_rows)),
                paper,
                tables.cell(on_training, None),
                tables.cell(stage_rows, None),
                tables.cell(on_answered, None),
                f"{seconds / 60:.1f}",
            ]
        )
    header = [
        "cell",
        "rank",
        "steps",
        "seeds",
        "the paper",
        "training",
        "held out",
        "held out, answered",
        "minutes a fit",
    ]
    key = (
        "IIA after the last step: best seed (worst to best). The paper's figure is on training "
        "examples, and the best of three seeds. No held-out pair was in fine-tuning or in DAS. "
        "`answered` keeps the examples whose base and sources the model gets right with no swap."
    )
    return "\n\n".join(["## Table 2", key, tables.markdown(header, body)])


def audits(folder: Path) -> list[str]:
    """A section with the audits side by side and then in full, if there are any."""
    by_name = {file.stem: iv.Audit.from_json(file) for file in sorted(folder.glob("audits/*.json"))}
    if not by_name:
        return []
    columns = [{"learned": audit.learned, **audit.controls} for audit in by_name.values()]
    longest_first = sorted(columns, key=len)[::-1]
    names = dict.fromkeys(name for column in longest_first for name in column)
    body = [
        [name, *(f"{column[name].iia:.2f}" if name in column else "" for column in columns)]
        for name in names
    ]
    body.append(["flags", *(str(len(audit.flags)) for audit in by_name.values())])
    return [
        "## Audits of `lexical`, on held-out pairs",
        tables.markdown(["", *by_name], body),
        *(f"`{name}`\n\n```\n{audit}\n```" for name, audit in by_name.items()),
    ]


def draw(rows: list[Row], folder: Path) -> None:
    """IIA against steps: a panel for each cell, with two lines for each seed."""
    stages = list(dict.fromkeys(row["stage"] for row in rows))
    across = min(3, len(stages))
    down = math.ceil(len(stages) / across)
    figure = pyplot.figure(figsize=(3.8 * across, 2.7 * down + 0.4), layout="constrained")
    styles = {"train": "C0.-", "test": "C1.--"}
    lines = {}
    for place, stage in enumerate(stages, start=1):
        ax = figure.add_subplot(down, across, place)
        stage_rows = select(rows, stage=stage)
        for row in stage_rows:
            steps = [point["steps"] for point in row["curve"]]
            for split, style in styles.items():
                (lines[split],) = ax.plot(steps, [point[split] for point in row["curve"]], style)
        ax.set(xlabel="steps", ylabel="IIA", ylim=(0, 1.03))
        ax.set_title(_title(stage_rows[0]), fontsize="medium")
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    labels = ["training examples", "held-out pairs"]
    figure.legend(list(lines.values()), labels, loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(folder / "curves.png", dpi=90)
    pyplot.close(figure)


def _title(row: Row) -> str:
    title = f"{row['hypothesis']} at {row['site']}, layer {row['layer']}"
    return f"{title}, natural" if row["stage"] == "natural" else title
