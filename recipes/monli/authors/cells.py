"""The fits and audits of the authors' protocol, in their order of priority."""

import functools
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import intervene as iv
from recipes.monli import table
from recipes.monli.authors import differences, fitting
from recipes.monli.profiles import Budget, Protocol
from recipes.monli.study import Study
from recipes.runs import Row, write


@dataclass(frozen=True)
class Cell:
    """What one fit looks for, and where. The layer and the rank are in twelfths."""

    hypothesis: str = "lexical"
    layer: int = 9
    rank: int = 4
    site: str = "cls"


DIFFERENCES = ("extra_dimensions", "dropout", "classifier", "embeddings")
CELLS = {
    "lexical": Cell(),
    "both": Cell("both"),
    "nested": Cell("identity_in_lexical"),
    "layer7": Cell(layer=7),
    "layer11": Cell(layer=11),
    "words": Cell(layer=4, rank=1, site="words"),  # where the site search finds it in BERT
    "natural": Cell(),  # as `lexical`, with swaps that stay among natural activations
    **dict.fromkeys(DIFFERENCES, Cell()),
}
AUDITED = {"lexical": "cls", "natural": "natural", "words": "words"}  # with their audits' names
DEFAULT_STAGES = (*(name for name in CELLS if name not in DIFFERENCES), "audit")
STAGES = (*DEFAULT_STAGES, *DIFFERENCES, "refits")


def run(study: Study, protocol: Protocol, stages: list[str], seeds: list[int]) -> Iterator[None]:
    """Do each stage for one seed before any for the next. Yields whenever one has ended."""
    for seed in seeds:
        for stage in stages:
            if stage in CELLS:
                _cell(study, protocol, stage, seed)
                yield
            elif seed == seeds[0]:
                for name in AUDITED if stage == "audit" else ("lexical", "words"):
                    _audit(study, protocol, name, seed, refit=stage == "refits")
                    yield


def finished(study: Study) -> list[Row]:
    """The row of every cell that has ended in the run's folder, under any command."""
    rows = [json.loads(file.read_text()) for file in study.run.folder.glob("cells/*.json")]
    return sorted(rows, key=lambda row: (list(CELLS).index(row["stage"]), row["seed"]))


def _cell(study: Study, protocol: Protocol, stage: str, seed: int) -> iv.Alignment:
    """The cell's alignment. If the cell has not ended, this trains, scores and records it."""
    cell, name = CELLS[stage], f"{stage}-seed{seed}"
    (layer,), rank, budget = (
        study.layers((cell.layer,)),
        study.rank(cell.rank),
        _budget(protocol, cell),
    )
    steps = budget.epochs * math.ceil(
        study.count(cell.hypothesis, layer, budget) / budget.batch_size
    )
    file, hypothesis = study.run.folder / "cells" / f"{name}.json", cell.hypothesis
    if file.exists() and json.loads(file.read_text())["steps"] >= steps:
        return iv.Alignment.from_pretrained(study.run.folder / "alignments" / name)
    if stage == "nested":
        parent = _cell(study, protocol, "lexical", seed)
        hypothesis, start = "identity", table.nested_start(parent, seed)
    elif stage == "extra_dimensions":
        start = differences.with_extra_dimensions(study, layer, rank, seed)
    else:
        start = _start(study, cell, seed)
    how: dict[str, Any] = {}
    if stage == "natural":
        how = {"train": functools.partial(iv.train_das, natural=True)}
    elif stage == "dropout":
        how = {"train": differences.train_with_dropout}
    elif stage in ("classifier", "embeddings"):
        study, weights = differences.unfrozen(study, embeddings=stage == "embeddings")
        how = {"train": differences.train_with_weights, "weights": weights}

    examples = (
        study.training_examples(hypothesis, layer, budget, seed),
        study.examples("test", hypothesis, budget.held_out),
    )
    learned, curve = fitting.fit(study, protocol, name, start, examples, budget, seed, **how)
    row = study.score_fit(
        f"{name}-{curve[-1]['steps']}", learned, hypothesis, layer, budget, seed
    ) | {
        **{"stage": stage, "hypothesis": cell.hypothesis, "method": "das", "site": cell.site},
        **{"width": study.width, "rank": rank, "layer": layer, "seed": seed},
        **{"steps": curve[-1]["steps"], "curve": curve},
    }
    if answered := study.answered("test", examples[1]):
        found = iv.evaluate(study.model, learned, answered, **study.options)
        row["answered"] = {"iia": found.iia, "count": found.count}
    file.parent.mkdir(exist_ok=True)
    write(file, json.dumps(row))
    return iv.Alignment.from_pretrained(study.run.folder / "alignments" / name)


def _audit(study: Study, protocol: Protocol, stage: str, seed: int, *, refit: bool) -> None:
    """Audit a cell's alignment. Refits need an `iv.Fit`, so those train it anew in one call."""
    cell = CELLS[stage]

    def compute(test: iv.Counterfactuals) -> iv.Audit:
        audited: iv.Alignment | iv.Fit
        if refit:
            (layer,), budget = study.layers((cell.layer,)), _budget(protocol, cell)
            audited = study.train(_start(study, cell, seed), cell.hypothesis, layer, budget, seed)
        else:
            audited = _cell(study, protocol, stage, seed)
        return iv.audit(study.model, audited, test, refit=refit, **study.options)

    name = f"{AUDITED[stage]}-seed{seed}"
    test = study.examples("test", cell.hypothesis, protocol.words.held_out)
    study.run.audit(name + "-refits" * refit, lambda: compute(test))
    if stage == "lexical" and not refit:
        # The whole vector also brings the source's negation. Here that is the base's own.
        negated = np.array([record["negation"] for record in study.records["test"]])
        alike = test[negated[test.bases] == negated[test.sources["lexical"]]]
        study.run.audit(f"{name}-same-negation", lambda: compute(alike))


def _budget(protocol: Protocol, cell: Cell) -> Budget:
    return protocol.words if cell.site == "words" else protocol.table


def _start(study: Study, cell: Cell, seed: int) -> iv.Alignment:
    (layer,), places = study.layers((cell.layer,)), table.VARIABLES[cell.hypothesis]
    return study.random(dict.fromkeys(places, cell.site), layer, study.rank(cell.rank), seed)
