"""The tables and figures, beside those of the paper."""

from pathlib import Path

from matplotlib import pyplot

import intervene as iv
from recipes import tables
from recipes.monli.profiles import PROFILES, Profile
from recipes.monli.search import PLACES, VARIABLES
from recipes.monli.study import Study
from recipes.runs import Row, Run, select

PAPER_LAYERS = (7, 9, 11)
# Table 2 of Geiger et al., by hypothesis, then by rank (in twelfths of the width) or baseline, at
# layers 7, 9 and 11. Its brute-force row repeats that of Table 1, and so is left out.
PAPER: dict[str, dict[int | str, tuple[float | None, ...]]] = {
    "both": {
        1: (0.65, 0.96, 0.91),
        2: (0.65, 0.99, 0.92),
        4: (0.67, 1.00, 0.86),
        "localist": (0.51, 0.51, 0.51),
    },
    "lexical": {
        1: (0.88, 1.00, 0.97),
        2: (0.88, 1.00, 0.99),
        4: (0.91, 1.00, 1.00),
        "localist": (0.47, 0.47, 0.47),
    },
    "identity": {
        1: (0.88, 0.94, 0.93),
        2: (0.89, 0.93, 0.92),
        4: (0.88, 0.96, 0.88),
        "localist": (0.50, 0.50, 0.50),
    },
    "identity_in_lexical": {1: (None, 0.97, None), 2: (None, 0.97, None), 4: (None, 0.98, None)},
}


def write_results(run: Run, rows: list[Row]) -> None:
    """Write `results.csv`, where a score on training examples has a row of its own."""
    lines: list[Row] = []
    for row in rows:
        if "train" in row:
            lines.append(row | row["train"])
        lines.append(row)
    extra = ["stage", "split", "count", "changed", "no_intervention", "deciding", "steps"]
    run.write_results(lines, extra)


def sizes(profile: Profile) -> str:
    """What the run used at each stage, beside what the paper did."""
    paper = PROFILES["paper"]
    body = [
        ["fine-tuning", str(profile.tuning), str(paper.tuning)],
        ["Table 2", str(profile.table), str(paper.table)],
        ["longer fits", str(profile.curves), ""],
        ["site search", str(profile.screen), ""],
        ["chosen sites", str(profile.final), ""],
    ]
    lines = []
    for stage, ours, theirs in body:
        line = f"- {stage}: {ours}."
        lines.append(f"{line} The paper: {theirs}." if theirs else line)
    return "## Sizes\n\n" + "\n".join(lines)


def table_2(rows: list[Row], study: Study, profile: Profile) -> str:
    """A table for each hypothesis at the first token, and the longer fits."""
    parts = ["## Table 2: the first token", f"IIA on test inputs. {tables.KEY}"]
    twelfths = {study.layer(part): part for part in profile.table_layers}
    for hypothesis, paper in PAPER.items():
        hypothesis_rows = select(rows, stage="table", hypothesis=hypothesis)
        layers = sorted({row["layer"] for row in hypothesis_rows})
        body = []
        keys: list[int | str] = [*profile.ranks, "brute_force", "localist", "whole"]
        for key in keys:
            if isinstance(key, str):
                name = key
                method_rows = select(hypothesis_rows, method=key)
            else:
                name = f"das, rank {study.rank(key)}"
                method_rows = select(hypothesis_rows, method="das", rank=study.rank(key))
            if not method_rows:
                continue
            figures = dict(zip(PAPER_LAYERS, paper.get(key, ()), strict=False))
            cells = [
                tables.cell(select(method_rows, layer=layer), figures.get(twelfths[layer]))
                for layer in layers
            ]
            body.append([name, *cells])
        parts.append(tables.markdown([hypothesis, *(f"layer {layer}" for layer in layers)], body))
    parts.append(study.describe_identity(profile.table.held_out))
    parts += ["## Longer fits at the first token", _details(select(rows, stage="long"))]
    return "\n\n".join(parts)


def sites(rows: list[Row]) -> str:
    """The search, and the test results at the sites that it chose."""
    screen = select(rows, stage="screen")

    def cell(**wanted: object) -> str:
        scores = {row["method"]: f"{row['iia']:.2f}" for row in select(screen, **wanted)}
        return f"{scores['das']} / {scores.get('whole', '-')}"

    layers = sorted({row["layer"] for row in screen})
    columns = [(variable, layer) for variable in VARIABLES for layer in layers]
    singles, pairs = [], []
    for place in PLACES:
        cells = [cell(site=place, hypothesis=variable, layer=layer) for variable, layer in columns]
        singles.append([place, *cells])
        pairs.append([place, *(cell(site=f"{place}+{second}") for second in PLACES)])
    titles = [f"{variable}, layer {layer}" for variable, layer in columns]
    layer = select(screen, hypothesis="both")[0]["layer"]
    parts = [
        "## Site search",
        "IIA on validation inputs. A cell is: DAS / a swap of the whole vector.",
        tables.markdown(["site", *titles], singles),
        f"Both variables at layer {layer}, with the subspaces above and no joint training:",
        tables.markdown(["lexical at", *(f"negation at {place}" for place in PLACES)], pairs),
        "## Chosen sites",
        "IIA on test inputs, with its 95% interval. A pair of sites is lexical + negation. "
        "`das_apart` joins the two variables' own fits, with negation at the layer after the @.",
        _details(select(rows, stage="final")),
    ]
    return "\n\n".join(parts)


def _details(rows: list[Row]) -> str:
    names = ["hypothesis", "site", "layer", "method", "rank", "seed"]
    controls = ["changed", "no_intervention", "deciding"]
    body = []
    for row in sorted(rows, key=lambda row: row["hypothesis"]):
        low, high = row["interval"]
        cells = ["" if row.get(name) is None else str(row[name]) for name in names]
        cells.append(f"{row['iia']:.3f} ({low:.2f} to {high:.2f})")
        cells += ["" if row.get(name) is None else f"{row[name]:.2f}" for name in controls]
        body.append(cells)
    return tables.markdown([*names, "iia", *controls], body)


def draw(rows: list[Row], study: Study, accuracy: float, folder: Path) -> None:
    """The causal graph, the longer fits' curves and angles, and the search."""
    study.causal.plot().savefig(folder / "graph.png", dpi=110)
    long = select(rows, stage="long")
    figure, axes = pyplot.subplots(1, 3, figsize=(11, 3.3), sharey=True, layout="constrained")
    for row, ax in zip(long, axes, strict=True):
        iv.plot_training({row["hypothesis"]: row["history"]}, ax=ax)
        ax.axhline(accuracy, color="0.6", linestyle=":", zorder=0)
    where = f"First token, layer {long[0]['layer']}, rank {long[0]['rank']}"
    figure.suptitle(f"{where}. The dotted line is task accuracy.")
    figure.savefig(folder / "curves.png", dpi=90)
    ((_, rotation),) = long[0]["alignment"].items()
    figure = iv.plot_angles(rotation)
    figure.suptitle(f"{where}, both variables")
    figure.savefig(folder / "angles.png", dpi=90)

    screen = select(rows, stage="screen")
    layers = sorted({row["layer"] for row in screen})
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.3), sharey=True, layout="constrained")
    for variable, ax in zip(VARIABLES, axes, strict=True):
        for index, layer in enumerate(layers):
            step = 0.8 / len(layers)
            positions = [place - 0.4 + (index + 0.5) * step for place in range(len(PLACES))]
            cells = select(screen, hypothesis=variable, layer=layer)
            das = [row["iia"] for row in select(cells, method="das")]
            whole = [row["iia"] for row in select(cells, method="whole")]
            ax.bar(positions, das, step, label=f"DAS, layer {layer}")
            ax.plot(positions, whole, "k_", markersize=14, label=None if index else "whole vector")
        ax.set_xticks(range(len(PLACES)), PLACES)
        ax.set(title=variable, ylim=(0, 1.03))
    axes[0].set_ylabel("validation IIA")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    figure.savefig(folder / "sites.png", dpi=90)
    pyplot.close("all")
