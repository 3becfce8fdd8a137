"""The fits and audits of the authors' protocol, in their order of priority."""

import json
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

import intervene as iv
from recipes.monli import table
from recipes.monli.authors import fitting
from recipes.monli.profiles import Protocol
from recipes.monli.study import Study
from recipes.runs import Row, write


@dataclass(frozen=True)
class Cell:
    """What one fit looks for, and where. The layer and the rank are in twelfths."""

    hypothesis: str = "lexical"
    layer: int = 9
    rank: int = 4
    site: str = "cls"


CELLS = {
    "lexical": Cell(),
    "both": Cell("both"),
    "nested": Cell("identity_in_lexical"),
    "layer7": Cell(layer=7),
    "layer11": Cell(layer=11),
    "words": Cell(layer=4, rank=1, site="words"),  # where the site search finds it in BERT
    "natural": Cell(),  # as `lexical`, with swaps that stay among natural activations
}
AUDITED = {"lexical": "cls", "natural": "natural", "words": "words"}  # with their audits' names
STAGES = (*CELLS, "audit")


def run(study: Study, protocol: Protocol, stages: list[str], seeds: list[int]) -> Iterator[None]:
    """Do each stage for one seed before any for the next. Yields whenever one has ended."""
    for seed in seeds:
        for stage in stages:
            if stage in CELLS:
                _cell(study, protocol, stage, seed)
                yield
            elif seed == seeds[0]:
                for audited_stage in AUDITED:
                    _audit(study, protocol, audited_stage, seed)
                    yield


def finished(study: Study) -> list[Row]:
    """The row of every cell that has ended in the run's folder, under any command."""
    rows = []
    for stage in CELLS:
        files = study.run.folder.glob(f"cells/{stage}-seed*.json")
        stage_rows = [json.loads(file.read_text()) for file in files]
        rows += sorted(stage_rows, key=lambda row: row["seed"])
    return rows


def _cell(study: Study, protocol: Protocol, stage: str, seed: int) -> iv.Alignment:
    """The cell's alignment. If the cell has not ended, this trains, scores and records it."""
    cell, name = CELLS[stage], f"{stage}-seed{seed}"
    layer, rank = study.layer(cell.layer), study.rank(cell.rank)
    budget = protocol.words if cell.site == "words" else protocol.table
    file = study.run.folder / "cells" / f"{name}.json"
    alignment_folder = study.run.folder / "alignments" / name
    steps = study.steps(cell.hypothesis, layer, budget)
    if file.exists() and json.loads(file.read_text())["steps"] >= steps:
        return iv.Alignment.from_pretrained(alignment_folder)

    if stage == "nested":
        hypothesis = "identity"
        start = table.nested_start(_cell(study, protocol, "lexical", seed), seed)
    else:
        hypothesis = cell.hypothesis
        places = dict.fromkeys(table.VARIABLES[hypothesis], cell.site)
        start = study.random(places, layer, rank, seed)
    train = study.training_examples(hypothesis, layer, budget, seed)
    test = study.examples("test", hypothesis, budget.held_out)
    learned, curve = fitting.fit(
        study, protocol, name, start, train, test, budget, seed, natural=stage == "natural"
    )
    steps_taken = curve[-1]["steps"]
    row = study.score_fit(f"{name}-{steps_taken}", learned, hypothesis, layer, budget, seed)
    row |= {
        "stage": stage,
        "hypothesis": cell.hypothesis,
        "method": "das",
        "site": cell.site,
        "width": study.width,
        "rank": rank,
        "layer": layer,
        "seed": seed,
        "steps": steps_taken,
        "curve": curve,
    }
    if answered := study.answered("test", test):
        result = iv.evaluate(study.model, learned, answered, **study.options)
        row["answered"] = {"iia": result.iia, "count": result.count}
    file.parent.mkdir(exist_ok=True)
    write(file, json.dumps(row))
    return iv.Alignment.from_pretrained(alignment_folder)


def _audit(study: Study, protocol: Protocol, stage: str, seed: int) -> None:
    """Audit a cell's alignment, without the controls that train again."""

    def compute(examples: iv.Counterfactuals) -> iv.Audit:
        alignment = _cell(study, protocol, stage, seed)
        return iv.audit(study.model, alignment, examples, refit=False, **study.options)

    name = f"{AUDITED[stage]}-seed{seed}"
    test = study.examples("test", CELLS[stage].hypothesis, protocol.words.held_out)
    study.run.audit(name, lambda: compute(test))
    if stage == "lexical":
        # The whole vector also brings the source's negation, so a fairer comparison is on the
        # examples whose base and source agree in it.
        negated = np.array([record["negation"] for record in study.records["test"]])
        same_negation = test[negated[test.bases] == negated[test.sources["lexical"]]]
        study.run.audit(f"{name}-same-negation", lambda: compute(same_negation))
