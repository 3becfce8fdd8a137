"""The three studies. Each gives a section of `tables.md`, and draws its figure."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib import pyplot

import intervene as iv
from recipes import ioi
from recipes.circuits import tasks
from recipes.runs import Row, Run
from recipes.tables import markdown

METHODS = {
    "eap": "EAP",
    "eap-relp": "EAP with RelP",
    "eap-ig": "EAP-IG",
    "eap-ig-relp": "EAP-IG with RelP",
}
# From the saved outputs of the EAP-IG library's notebook (Hanna et al., 2024).
GREATER_THAN = {"whole": 0.8143, "eap": 0.6563, "eap-ig": 0.7449}
# CMD and CPR, from a second-hand transcription of the MIB paper's tables (Mueller et al., 2025).
MIB = {"eap": (0.03, 1.20), "eap-ig": (0.03, 1.85), "random": (0.75, 0.25)}
# The roles that Wang et al. (2022) give to GPT-2's heads.
ROLES = {
    "name mover": "9.6 9.9 10.0",
    "negative name mover": "10.7 11.10",
    "S-inhibition": "7.3 7.9 8.6 8.10",
    "induction": "5.5 5.8 5.9 6.9",
    "duplicate token": "0.1 0.10 3.0",
    "previous token": "2.2 4.11",
}
_ROLE_OF = {
    f"a{head.replace('.', '.h')}": role for role, heads in ROLES.items() for head in heads.split()
}


def greater_than(run: Run, model: iv.IntervenableModel, examples: list[iv.Example]) -> str:
    """The top 200 edges, found and scored on the same pairs, as in the authors' notebook."""
    metric = tasks.later_years(model.tokenizer)
    body = []
    for method in "eap", "eap-relp", "eap-ig":
        title = METHODS[method]
        edges = _edges(run, f"greater-than-{method}", model, examples, method, metric)
        circuit = edges.top(200)

        def evaluate(circuit: iv.Circuit = circuit) -> Row:
            result = circuit.evaluate(model, examples, metric=metric)
            return {name: getattr(result, name) for name in ("value", "faithfulness", "random")}

        row = run.step(f"greater-than-{method}-200", evaluate)
        scores = [
            f"{row['value']:.4f}",
            f"{GREATER_THAN[method]:.4f}" if method in GREATER_THAN else "",
            f"{row['faithfulness']:.3f}",
        ]
        body.append(
            [f"{title}, 200 edges", *scores, str(len(circuit.pruned())), _check_error(edges)]
        )
    whole = ["whole model", f"{edges.base:.4f}", f"{GREATER_THAN['whole']:.4f}", "1", "", ""]
    body = [whole, *body, ["no edges", f"{edges.source:.4f}", "", "0", "", ""]]
    _save_figure(circuit.pruned().plot(edges=40), run.folder / "greater-than.png")
    header = ["", "ours", "published", "faithfulness", "edges on a path", "error of the check"]
    text = (
        f"The probability of later years less that of the others, on {len(examples):,} pairs. "
        f"200 random edges have a faithfulness of {row['random']:z.3f}."
    )
    return "\n\n".join(["## Greater-than", text, markdown(header, body)])


def indirect_objects(
    run: Run, model: iv.IntervenableModel, train: list[iv.Example], test: list[iv.Example]
) -> str:
    """MIB's two areas for each method, and the largest edges."""
    scored = {
        method: _edges(run, f"ioi-{method}", model, train, method, None) for method in METHODS
    }

    def draw_curves() -> Row:
        figure, axes = pyplot.subplots(2, 2, figsize=(9, 6.4), sharey=True, layout="constrained")
        areas = {}
        for ax, (method, title) in zip(axes.flat, METHODS.items(), strict=True):
            curve = scored[method].curve(model, test)
            curve.plot(ax=ax)
            ax.set_title(f"{title}: {ax.get_title()}", size=10)
            areas[method] = {"cmd": curve.cmd, "cpr": curve.cpr}
        areas["random"] = {"cmd": curve.random_cmd, "cpr": curve.random_cpr}
        _save_figure(figure, run.folder / "ioi-curves.png")
        return areas

    areas = run.step("ioi-curves", draw_curves)
    body = [
        [title, *_area_cells(method, areas[method]), _check_error(scored[method])]
        for method, title in METHODS.items()
    ]
    body.append(["random", *_area_cells("random", areas["random"]), ""])
    edges = scored["eap-ig"]
    _save_figure(edges.plot(edges=40), run.folder / "ioi.png")

    top = edges.top(8)

    def patch() -> Row:
        return {"scores": iv.patch_edges(model, train, method="exact", edges=top).scores}

    exact = run.step("ioi-exact", patch)["scores"]
    columns = [edges.scores, scored["eap"].scores, scored["eap-relp"].scores, exact]
    largest = [[f"`{name}`", *(f"{scores[name]:+.2f}" for scores in columns)] for name in top]
    text = (
        f"The model has {len(edges):,} edges. They are scored on {len(train)} pairs, and the "
        f"circuits are tested on {len(test)} pairs with other names."
    )
    key = (
        "The largest edges by EAP-IG. A score is the change in the logit difference, which is "
        f"{edges.base:.2f} on the bases and {edges.source:.2f} on the sources."
    )
    header = ["", "CMD", "published", "CPR", "published", "error of the check"]
    areas_table = markdown(header, body)
    edges_table = markdown(["edge", "EAP-IG", "EAP", "EAP with RelP", "exact"], largest)
    return "\n\n".join(["## Indirect objects", text, areas_table, key, edges_table])


def direction(run: Run, model: iv.IntervenableModel, layer: int, count: int, seed: int) -> str:
    """What writes and reads the direction that `recipes.ioi` finds, on flips with unseen names."""
    site = iv.Site("block_output", layer=layer, token=-1)

    def train() -> iv.Fit:
        net: Any = model.net
        rotation = iv.Rotation(net.config.hidden_size, {"slot": 1}, seed=seed)
        examples = ioi.make_examples(ioi.TRAIN_NAMES, count=2 * count, flips=count, seed=seed)
        start = iv.Alignment({site: rotation})
        return iv.train_das(model, start, examples, epochs=10, batch_size=20, lr=1e-2, seed=seed)

    def explain() -> Row:
        flips = ioi.make_examples(ioi.TEST_NAMES, count=count, flips=count, seed=seed)
        explanation = iv.explain(model, run.fit("slot", train)[0], flips, seed=seed)
        _save_figure(explanation.plot(), run.folder / "direction.png")
        scores = {"writers": explanation.writers["slot"], "readers": explanation.readers["slot"]}
        return scores | {"text": repr(explanation)}

    row = run.step("direction", explain)
    top_writers = list(row["writers"].items())[:8]
    body = []
    for (writer, share), (reader, score) in zip(top_writers, row["readers"].items(), strict=False):
        writer_cells = [f"`{writer}`", f"{share:+.0%}", _role(writer)]
        reader_cells = [f"`{reader}`", f"{score:+.2f}", _role(reader)]
        body.append(writer_cells + reader_cells)
    table = markdown(["writer", "share", "known as", "reader", "effect", "known as"], body)
    text = f"`iv.explain` for the direction at {site}, on {count} flips with unseen names."
    return "\n\n".join(["## A DAS direction", text, table, f"```\n{row['text']}\n```"])


def _edges(
    run: Run,
    name: str,
    model: iv.IntervenableModel,
    examples: list[iv.Example],
    method: str,
    metric: Callable[..., Any] | None,
) -> iv.Circuit:
    folder = run.folder / "circuits" / name

    def compute() -> Row:
        gradient = "relp" if method.endswith("-relp") else "plain"
        options: dict[str, Any] = {"method": method.removesuffix("-relp"), "gradient": gradient}
        iv.patch_edges(model, examples, metric=metric, **options).save_pretrained(folder)
        return {}

    run.step(name, compute)
    return iv.Circuit.from_pretrained(folder)


def _area_cells(method: str, areas: Row) -> list[str]:
    """Our CMD and CPR, each beside the published one."""
    published = [f"{area:.2f}" for area in MIB[method]] if method in MIB else ["", ""]
    return [f"{areas['cmd']:.3f}", published[0], f"{areas['cpr']:.2f}", published[1]]


def _check_error(edges: iv.Circuit) -> str:
    if not edges.agreement:
        return ""
    missed = "".join(f", and it missed `{edge}`" for edge in edges.agreement.missed)
    return f"{edges.agreement.error:.0%}{missed}"


def _role(name: str) -> str:
    return _ROLE_OF.get(name.partition("<")[0], "")


def _save_figure(figure: Any, file: Path) -> None:
    figure.savefig(file, dpi=100)
    pyplot.close(figure)
