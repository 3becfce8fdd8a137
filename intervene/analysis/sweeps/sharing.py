"""Cells that replicas of a model share out, and that one process saves."""

from collections.abc import Callable, Hashable, Sequence
from typing import cast

from intervene.analysis.sweeps.cell import Cell
from intervene.execution.distributed import DistributedContext
from intervene.training.state import TrainState
from intervene.training.trainer import Trainer


class SharedCells:
    """Some cells that every process has, of which each replica works on its own.

    Args:
        save: Keeps a cell as it is now.

    Attributes:
        mine: The cells of this process's replica.
    """

    def __init__(
        self,
        cells: Sequence[Cell],
        trainer: Trainer,
        processes: DistributedContext,
        save: Callable[[Cell], object],
    ) -> None:
        self._cells, self._trainer, self._processes, self._save = cells, trainer, processes, save
        self._places = {cell: place for place, cell in enumerate(cells)}
        self._unsent: list[Cell] = []
        # Cells that differ only in their seed are cheapest together.
        alike: dict[Hashable, list[Cell]] = {}
        for cell in cells:
            alike.setdefault((cell.locations, cell.method.name, *cell.sizes.values()), []).append(
                cell
            )
        lots = list(alike.values())
        if len(lots) < processes.replicas:
            lots = [[cell] for cell in cells]
        mine = {cell for lot in processes.share(lots) for cell in lot}
        self.mine = [cell for cell in cells if cell in mine]

    def train(self, title: str, pause_after: int | None = None) -> None:
        """Train `mine`, which have begun. After each epoch, every process has every cell."""
        by_state = {cast(TrainState, cell.state): cell for cell in self.mine}

        def after_epoch(state: TrainState) -> None:
            self._changed(by_state[state])

        self._trainer.train(list(by_state), title, after_epoch, pause_after, self._exchange)

    def publish(self) -> None:
        """Give every process the cells as they are now, and save them."""
        for cell in self.mine:
            self._changed(cell)
        self._exchange()

    def _changed(self, cell: Cell) -> None:
        if self._processes.size == 1:
            self._save(cell)
        else:
            self._unsent.append(cell)

    def _exchange(self) -> None:
        unsent, self._unsent = self._unsent, []
        dumps = [(self._places[cell], cell.dump()) for cell in unsent]
        sent_from_here = set(unsent) if self._processes.speaks else set()
        for place, dump in self._processes.from_replicas(dumps):
            cell = self._cells[place]
            if cell not in sent_from_here:
                cell.load(self._trainer, dump)
            self._save(cell)
