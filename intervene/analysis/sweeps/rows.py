"""The rows of a sweep: their keys, and which of them is the best."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from intervene.analysis.sweeps.cell import Cell
from intervene.architectures import Architecture
from intervene.errors import InputError
from intervene.metrics import AMONG_ANSWERS, Metric
from intervene.results.rows import shared_or_each, site_columns, value_keys_as, with_iia
from intervene.results.scores import ExampleScores
from intervene.training.result import Fit
from intervene.training.state import TrainState
from intervene.utils.activations import Bools

Row = dict[str, Any]
# The keys that tell cells apart, and the others that hold no score of a metric.
AXES = ("component", "layer", "token", "head", "method", "rank", "seed")
OTHER_KEYS = "site low high no_intervention epoch loss val_loss trained asked_rank".split()


def rank_of(sizes: dict[str, int]) -> int | dict[str, int]:
    """What a row calls these sizes: one number, if every variable has the same."""
    return sizes if len(set(sizes.values())) > 1 else max(sizes.values())


def size_of(row: Row) -> str:
    """How much of its site a cell swaps, in words."""
    return "whole vector" if row["method"] == "full" else f"rank {row['rank']}"


def require_free_names(metrics: Sequence[Metric]) -> None:
    """Raise if the name of a metric is already a key of the rows."""
    value_keys = value_keys_as("iia")
    for metric in metrics:
        if metric.name in (*AXES, *OTHER_KEYS, *value_keys, *value_keys.values()):
            raise InputError(
                f"A metric is called {metric.name!r}, as a key of the rows is. Rename it."
            )


def row_of(
    cell: Cell,
    fit: Fit,
    scores: Mapping[str, ExampleScores],
    swapped: Mapping[str, Bools],
    architecture: Architecture,
) -> Row:
    """The row of a finished cell.

    Args:
        scores: Each metric's on the test examples.
        swapped: For each variable, which test examples swap it.
    """
    first, place = scores[fit.metric], site_columns(cell.sites)
    random, unedited = cast(Tensor, cell.scores)[1:3].double().mean(1).tolist()
    kept_epoch = next(row for row in fit.history if row["epoch"] == fit.epoch)
    layers = [
        None if site.layer is None else site.layer % architecture.depth(site) for site in cell.sites
    ]
    row: Row = {
        "component": place["component"],
        "layer": shared_or_each(layers),
        "token": place["token"],
        "rank": shared_or_each([rank_of(sizes) for sizes in cell.found_sizes]),
        "seed": cell.seed,
        **first.mean().columns,
        "random_value": random,
        "no_intervention": unedited,
        "epoch": fit.epoch,
        "train_value": kept_epoch.get("final_value", kept_epoch["value"]),
        "loss": kept_epoch.get("final_loss", kept_epoch["loss"]),
        "val_value": kept_epoch.get("val_value"),
        "val_loss": kept_epoch.get("val_loss"),
        "trained": any(cast(TrainState, cell.state).moved) if cell.method.trains else None,
        "site": _sites_in_words(cell),
        "method": cell.method.name,
        "head": place["head"],
        "asked_rank": rank_of(cell.sizes),
    }
    row |= {name: by_example.values.mean().item() for name, by_example in scores.items()}
    if cell.among_answers is not None:
        _, random, unedited = cell.among_answers.double().mean(1).tolist()
        prefix = "val" if "val_value" in kept_epoch else "train"
        row[f"{prefix}_{AMONG_ANSWERS}"] = cell.among_answers_on_choosers
        row["random_among_answers"], row["no_intervention_among_answers"] = random, unedited
    for variable, mask in swapped.items():
        values = first.values[torch.from_numpy(mask)]
        row[f"value_{variable}"] = values.mean().item() if len(values) else None
    return with_iia(row, fit.metric, swapped)


def _sites_in_words(cell: Cell) -> str:
    if cell.variables_at is None:
        return ", ".join(map(repr, cell.sites))
    return ", ".join(f"{' and '.join(names)} at {at}" for at, names in cell.variables_at.items())


def best_row(rows: Sequence[Row], score: str, *, higher_is_better: bool) -> Row:
    """The row with the best value under the key `score`, and then with the lowest loss."""
    sign = 1 if higher_is_better else -1
    loss = "val_loss" if score.startswith("val_") else "loss"
    for row in rows:  # a folder of format 1 may hold such values
        if not (math.isfinite(row[score]) and math.isfinite(row[loss])):
            raise InputError(
                f"The cell at {row['site']} has {score} {row[score]} and {loss} {row[loss]}, "
                "so no best cell can be chosen. Keep the metric and the loss finite."
            )
    return max(rows, key=lambda row: (sign * row[score], -row[loss]))
