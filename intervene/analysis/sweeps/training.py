"""Training and testing the cells of a sweep."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import cast

import torch

from intervene.analysis.sweeps.cell import Cell
from intervene.analysis.sweeps.sharing import SharedCells
from intervene.data.values import value_key
from intervene.execution.distributed import DistributedContext
from intervene.interventions.intervention import Intervention
from intervene.methods import METHODS
from intervene.saving import archive
from intervene.training.checkpoint import SweepDirectory
from intervene.training.state import TrainState
from intervene.training.trainer import Trainer


def finish_cells(
    cells: Sequence[Cell],
    trainer: Trainer,
    processes: DistributedContext,
    directory: SweepDirectory | None,
    rescore: bool,
) -> None:
    """Train each of `cells` from where `directory` has it, and test it.

    Args:
        rescore: Whether to score the trained cells again on the training examples.
    """
    paths = {cell: directory.cell_path(at) for at, cell in enumerate(cells)} if directory else {}

    def save(cell: Cell) -> None:
        if directory:
            directory.write(paths[cell], cell.dump)

    if directory:
        _load(paths, trainer, directory)
    waiting = [cell for cell in cells if cell.scores is None]
    if not waiting:
        return
    shared = SharedCells(waiting, trainer, processes, save)
    # A replica with no cell still takes part in each exchange.
    with trainer.executor.training([cell.locations for cell in shared.mine] or [()]):
        begin_cells(shared.mine, trainer)
        shared.train(f"training {len(shared.mine)} cells")
        if rescore:
            trained = [cast(TrainState, cell.state) for cell in shared.mine if cell.method.trains]
            trainer.score_as_kept(trained)
        score_cells(shared.mine, trainer)
        shared.publish()


def _load(paths: Mapping[Cell, Path], trainer: Trainer, directory: SweepDirectory) -> None:
    unchecked = []  # cells whose save does not say whether the task has only a few answers

    def load(cell: Cell, saved: archive.Archive) -> None:
        if changed := cell.load(trainer, saved):
            directory.refuse(changed)
        if "among answers" not in saved.content:
            unchecked.append(cell)

    for cell, path in paths.items():
        directory.read(path, "sweep cell", partial(load, cell))
    if unchecked and trainer.executor.leading(trainer.metrics, fill_cache=False) != trainer.metrics:
        for cell in unchecked:
            cell.scores = None


def begin_cells(cells: Iterable[Cell], trainer: Trainer) -> None:
    """Build the alignment or the start of each cell that has none yet."""
    by_method: dict[str, list[Cell]] = {}
    for cell in cells:
        if cell.state is None:
            by_method.setdefault(cell.method.starts_from or cell.method.name, []).append(cell)
    for name, its_cells in by_method.items():
        sites = list(dict.fromkeys(site for cell in its_cells for site in cell.sites))
        rank = max(size for cell in its_cells for size in cell.sizes.values())
        method = METHODS.get(name, its_cells[0].method).for_sites(
            trainer.executor, sites, rank, trainer.loss
        )
        for cell in its_cells:
            cell.begin(trainer, cell.build(method, trainer.executor))


def score_cells(cells: Sequence[Cell], trainer: Trainer) -> None:
    """Score finished cells on the test examples, beside their controls."""
    if not cells:
        return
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
