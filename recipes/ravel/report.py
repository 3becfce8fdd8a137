"""The tables and the figure, beside the published scores."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import pyplot

from recipes.ravel.cities import PROMPTS, City
from recipes.ravel.study import KINDS, METHODS, Study
from recipes.runs import Row, select
from recipes.tables import markdown

SCORES = (*KINDS, "disentangle")
# Cause and isolate in the demo at github.com/explanare/ravel, on Gemma-2-2B.
PUBLISHED = {"DAS": (0.97, 0.04), "MDAS": (0.70, 0.70)}
_RESAMPLES = 2000


def models(rows: Sequence[Row], count: int) -> str:
    """How much each model knows."""
    header = ["model", *PROMPTS, "all"]
    body = [[row["model"], *(f"{row[name]:.2f}" for name in header[1:])] for row in rows]
    about = f"The share of {count} training cities for which a model gives the right answer."
    return f"## Models\n\n{about}\n\n{markdown(header, body)}"


def sites(rows: Sequence[Row]) -> str:
    """The scores that chose the layer and the rank."""
    body = [
        [str(row["layer"]), str(row["rank"]), _cell([row["iia"], row["low"], row["high"]])]
        for row in rows
    ]
    about = "One epoch of MDAS for country, scored by accuracy on validation cities."
    return f"## Layer and rank\n\n{about}\n\n{markdown(['layer', 'rank', 'disentangle'], body)}"


def setting(study: Study, drawn: dict[str, list[City]]) -> str:
    """The site, and the numbers of cities and examples."""
    body = []
    for part, known in study.parts.items():
        distinct = [len({city.values[name] for city in known}) for name in PROMPTS]
        body.append([part, *(str(count) for count in (len(drawn[part]), len(known), *distinct))])
    table = markdown(["cities", "drawn", "known", *(f"{name} values" for name in PROMPTS)], body)
    return (
        f"## Setting\n\nLayer {study.site.layer}, rank {study.rank}, seed {study.seed}. For each "
        f"attribute and each of cause and isolate, there are {study.sizes.train} training examples "
        f"and {study.sizes.test} test examples.\n\n{table}"
    )


def scores(rows: Sequence[Row]) -> str:
    """The three scores for each attribute and method, their means, and the published ones."""
    body = [[row["target"], row["method"], *(_cell(row[name]) for name in SCORES)] for row in rows]
    for method in METHODS:
        means = resampled(select(rows, method=method))
        body.append(["mean", method, *(_cell(_interval(means[name])) for name in SCORES)])
    for method, (cause, isolate) in PUBLISHED.items():
        figures = [f"{score:.2f}" for score in (cause, isolate, (cause + isolate) / 2)]
        body.append(["published, Gemma-2-2B", method, *figures])
    return (
        "## Scores\n\nExact match on test cities, with 95% intervals. With no swap, cause is 0, "
        "isolate 1 and disentangle 0.5. The published rows are from the demo in RAVEL's repository."
        f"\n\n{markdown(['swapped', 'method', *SCORES], body)}"
    )


def gains(rows: Sequence[Row]) -> str:
    """By how much MDAS's disentangle score exceeds each other method's."""
    others = ("DAS", "whole vector")
    body = []
    for target in (*PROMPTS, "mean"):
        target_rows = rows if target == "mean" else select(rows, target=target)
        samples = {
            name: resampled(select(target_rows, method=name))["disentangle"] for name in METHODS
        }
        body.append(
            [target, *(_cell(_interval(samples["MDAS"] - samples[name])) for name in others)]
        )
    table = markdown(["swapped", *(f"MDAS - {name}" for name in others)], body)
    return f"## Differences in disentangle\n\nPaired, with 95% intervals.\n\n{table}"


def by_question(rows: Sequence[Row]) -> str:
    """The score of each prompt under each swap."""
    body = [[row["target"], row["method"], *(_cell(row[name]) for name in PROMPTS)] for row in rows]
    table = markdown(["swapped", "method", *(f"asked for {name}" for name in PROMPTS)], body)
    about = "The score is cause where the swapped attribute is asked for, and isolate elsewhere."
    return f"## By question\n\n{about}\n\n{table}"


def as_csv(rows: Sequence[Row]) -> str:
    """A line for each attribute and method."""
    header = [f"{name}{end}" for name in SCORES for end in ("", "_low", "_high")]
    lines = [["swapped", "method", *header]]
    for row in rows:
        figures = [f"{number:.4f}" for name in SCORES for number in row[name]]
        lines.append([row["target"], row["method"], *figures])
    return "".join(",".join(line) + "\n" for line in lines)


def resampled(rows: Sequence[Row]) -> dict[str, np.ndarray]:
    """Each score's mean over `rows`: first as measured, and then on resamples of the cities.

    An example counts once for each pair of copies of its base and its source (Owen, 2007). Rows
    with the same examples get the same resamples, so the difference of two results is paired.
    """
    examples = [example for row in rows for example in row["examples"]]
    city_pairs = [[example["base"], example["source"]] for example in examples]
    names, indices = np.unique(city_pairs, return_inverse=True)
    even = np.full(len(names), 1 / len(names))
    draws = np.random.default_rng(0).multinomial(len(names), even, _RESAMPLES)
    copies = np.vstack([np.ones(len(names)), draws])  # the first row is the sample itself
    weights = copies[:, indices.reshape(-1, 2)].prod(-1)
    values = np.array([example["score"] for example in examples])
    means = {}
    for kind in KINDS:
        is_of_kind = np.array([example["kind"] == kind for example in examples])
        kind_weights = np.where(is_of_kind, weights, 0)
        with np.errstate(invalid="ignore"):  # a resample of very few cities may have no example
            means[kind] = kind_weights @ values / kind_weights.sum(1)
    return {**means, "disentangle": (means["cause"] + means["isolate"]) / 2}


def draw(rows: Sequence[Row], scan: Row, layer: int, file: Path) -> None:
    """Plot the choice of layer, and each method's cause against its isolate."""
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(9.5, 3.8), layout="constrained")
    left.plot(scan["layers"], scan["cause"], marker=".", color="C7")
    left.axvline(layer, color="black", linestyle=":")
    left.set(xlabel="layer", ylabel="cause", ylim=(-0.04, 1.04))
    left.set_title("The whole vector, on validation cities")
    right.plot([0, 1], [1, 0], color="black", linestyle=":", label="disentangle = 0.5")
    colours = dict(zip(METHODS, ("C7", "C0", "C1"), strict=True))
    markers = dict(zip(PROMPTS, "os^", strict=True))
    for row in rows:
        isolate, *isolate_interval = row["isolate"]
        cause, *cause_interval = row["cause"]
        right.plot(
            isolate_interval,
            [cause, cause],
            [isolate, isolate],
            cause_interval,
            color=colours[row["method"]],
            alpha=0.35,
        )
        right.plot(isolate, cause, markers[row["target"]], color=colours[row["method"]])
    for method, colour in colours.items():
        right.plot([], [], color=colour, linewidth=5, label=method)
    for target, marker in markers.items():
        right.plot([], [], marker, color="black", fillstyle="none", label=target)
    right.set(xlabel="isolate", ylabel="cause", xlim=(-0.04, 1.04), ylim=(-0.04, 1.04))
    right.set_title(f"Layer {layer}, on test cities")
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(file, dpi=90)
    pyplot.close(figure)


def _interval(samples: np.ndarray) -> list[float]:
    return [samples[0], *np.nanquantile(samples[1:], [0.025, 0.975])]


def _cell(score: Sequence[float]) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(*score)
