"""Training and testing the cells of a sweep."""

from collections.abc import Iterable, Sequence
from typing import cast

import torch

from intervene.analysis.sweeps.cell import Cell
from intervene.data.values import value_key
from intervene.interventions.intervention import Intervention
from intervene.methods import METHODS
from intervene.saving import archive
from intervene.training.checkpoint import SweepDirectory
from intervene.training.state import TrainState
from intervene.training.trainer import Trainer


def finish_cells(
    cells: dict[int, Cell], trainer: Trainer, directory: SweepDirectory | None, rescore: bool
) -> None:
    """Train each of `cells` from where `directory` has it, and test it.

    Args:
        rescore: Whether to score the trained cells again on the training examples.
    """
    unchecked = []  # cells whose save does not say whether the task has only a few answers
    for index, cell in cells.items():
        if directory and (directory.cell_path(index) / archive.MANIFEST).exists():
            with archive.read(directory.cell_path(index), "sweep cell") as saved:
                if changed := cell.load(trainer, saved):
                    directory.refuse(changed)
                if "among answers" not in saved.content:
                    unchecked.append(cell)
    if unchecked and trainer.executor.leading(trainer.metrics, fill_cache=False) != trainer.metrics:
        for cell in unchecked:
            cell.scores = None
    if waiting := {index: cell for index, cell in cells.items() if cell.scores is None}:
        with trainer.executor.training([cell.locations for cell in waiting.values()]):
            _train_and_test(waiting, trainer, directory, rescore)


def _train_and_test(
    cells: dict[int, Cell], trainer: Trainer, directory: SweepDirectory | None, rescore: bool
) -> None:
    begin_cells(cells.values(), trainer)
    states = {cast(TrainState, cell.state): index for index, cell in cells.items()}

    def save(state: TrainState) -> None:
        if directory and directory.writes:
            archive.write(directory.cell_path(states[state]), cells[states[state]].dump())

    trainer.train(list(states), f"training {len(cells)} cells", save)
    if rescore:
        trainer.score_as_kept([state for state, at in states.items() if cells[at].method.trains])
    score_cells(list(cells.values()), trainer)
    for state in states:
        save(state)


def begin_cells(cells: Iterable[Cell], trainer: Trainer) -> None:
    """Build the alignment or the start of each cell that has none yet."""
    by_method: dict[str, list[Cell]] = {}
    for cell in cells:
        if cell.state is None:
            by_method.setdefault(cell.method.starts_from or cell.method.name, []).append(cell)
    for name, its_cells in by_method.items():
        sites = list(dict.fromkeys(site for cell in its_cells for site in cell.sites))
        rank = max(size for cell in its_cells for size in cell.sizes.values())
        method = METHODS[name].for_sites(trainer.executor, sites, rank, trainer.loss)
        for cell in its_cells:
            cell.begin(trainer, cell.build(method, trainer.executor))


def score_cells(cells: Sequence[Cell], trainer: Trainer) -> None:
    """Score finished cells on the test examples, beside their controls."""
    executor = trainer.executor
    fitted = [cast(TrainState, cell.state).intervention for cell in cells]
    # Cells that found subspaces of the same sizes have the same random control.
    keys = [(cell.sites, value_key(cell.found_sizes), cell.seed) for cell in cells]
    distinct = dict(zip(keys, cells, strict=True))
    controls = [cell.random_control(executor) for cell in distinct.values()]
    control_at = {key: at for at, key in enumerate(distinct, start=1 + len(cells))}
    interventions = [Intervention(), *fitted, *controls]
    splits, count = executor.data.splits, len(trainer.metrics)
    scores = executor.score(interventions, splits["test"], *trainer.metrics, *trainer.added_metrics)
    if trainer.added_metrics:
        choosers = splits.get("validation", splits["train"])
        on_choosers = executor.score(fitted, choosers, *trainer.added_metrics)[0].double().mean(1)
    for at, (key, cell) in enumerate(zip(keys, cells, strict=True), start=1):
        with_controls = [at, control_at[key], 0]
        cell.scores = torch.cat([scores[0, with_controls], scores[1:count, at]])
        if trainer.added_metrics:
            cell.among_answers = scores[count, with_controls]
            cell.among_answers_on_choosers = on_choosers[at - 1].item()
        cell.plan = executor.plan
