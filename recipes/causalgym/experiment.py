"""CausalGym's protocol: every method at every region and layer, and the scores of a task."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean

import intervene as iv
from recipes.causalgym.tasks import Task
from recipes.runs import Row, Run, select

METHODS = ("das", "probe", "mean", "pca", "random", "full")
PROTOCOL: Row = {
    "metric": "log_odds",
    "epochs": 1,
    "batch_size": 4,
    "shuffle": False,  # so that a step has two pairs and their mirrors
    "lr": 5e-3,
    "schedule": "linear",
    "warmup": 0.1,
}


@dataclass(frozen=True)
class Sizes:
    """The numbers of examples. DAS takes one step for every four training examples."""

    train: int = 400
    test: int = 100


def sites_of(task: Task, depth: int) -> list[iv.Site]:
    """Every region in every layer. The last layer reaches the output from the last token alone."""
    return [
        iv.Site("block_output", layer=layer, token=f"{region}:last")
        for region in task.regions
        for layer in range(depth if region == task.regions[-1] else depth - 1)
    ]


class Experiment:
    """One task on one model. It has one sweep for the task's labels, and one for the control's."""

    def __init__(
        self, run: Run, model: iv.IntervenableModel, depth: int, task: Task, sizes: Sizes, seed: int
    ) -> None:
        self.run = run
        self.model = model
        self.task = task
        self.seed = seed
        self.train, self.test = task.split(sizes.train, sizes.test)
        self.sites = sites_of(task, depth)

    def finish(self, labels: str) -> None:
        """Run the sweep of the "task" or of its "control", unless the folder has its result."""
        self.run.step(f"{self.task.name}-{labels}", lambda: {"cells": self.cells(labels)})

    def results(self) -> Row:
        """The task's `accuracy`, its `seen` count, and the `cells` of each finished sweep."""
        accuracy = self.run.step(f"{self.task.name}-accuracy", self._accuracy)
        cells = []
        for name in (f"{self.task.name}-task", f"{self.task.name}-control"):
            if (self.run.folder / "steps" / f"{name}.json").exists():
                cells += self.run.step(name, dict)["cells"]
        return accuracy | {"task": self.task.name, "cells": cells}

    def _accuracy(self) -> Row:
        unedited = iv.evaluate(self.model, None, self.test, metric="logit_difference")
        seen = {example.base.inputs for example in self.train}
        return {
            "accuracy": (unedited.scores < 0).float().mean().item(),  # `label` is the source's
            "seen": sum(example.base.inputs in seen for example in self.test),
        }

    def cells(
        self, labels: str, methods: Sequence[str] = METHODS, *, natural: bool = False
    ) -> list[Row]:
        """The odds of each method at each site, from one sweep."""
        train, test = self.train, self.test
        if labels == "control":
            train = [self.task.control(example) for example in train]
            test = [self.task.control(example) for example in test]
        name = f"{self.task.name}-{labels}"
        if natural:
            name += "-natural"
        sweep = iv.sweep_das(
            self.model,
            train,
            test,
            sites=self.sites,
            methods=methods,
            natural=natural,
            seeds=self.seed,
            out=self.run.folder / "sweeps" / name,
            **PROTOCOL,
        )
        return [
            {
                "labels": labels,
                "method": row["method"],
                "layer": row["layer"],
                "region": row["token"].removesuffix(":last"),
                "odds": row["log_odds"],
            }
            for row in sweep.rows
        ]


def grid(cells: Sequence[Row], method: str, labels: str = "task") -> dict[tuple[int, str], float]:
    """The odds of a method in each layer and region. It is empty if that sweep has not run."""
    selected = select(cells, method=method, labels=labels)
    return {(cell["layer"], cell["region"]): cell["odds"] for cell in selected}


def selectivity(cells: Sequence[Row], method: str) -> dict[tuple[int, str], float]:
    """The same, less the odds of the control."""
    task, control = grid(cells, method), grid(cells, method, "control")
    return {place: task[place] - control[place] for place in task if place in control}


def by_layer(values: dict[tuple[int, str], float]) -> list[float]:
    """Each layer's best region. The sites that are not run, in the last layer, have odds of 0."""
    layers = {layer for layer, _ in values}
    regions = {region for _, region in values}
    return [
        max(values.get((layer, region), 0.0) for region in regions) for layer in range(len(layers))
    ]


def overall(values: dict[tuple[int, str], float]) -> float | None:
    """CausalGym's score: the maximum over regions, and then the mean over layers."""
    return mean(by_layer(values)) if values else None
