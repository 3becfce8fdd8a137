"""Training a few cells, and choosing among them a site and the smallest rank that is enough."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, cast

from intervene.analysis.locate.candidates import is_output
from intervene.analysis.locate.folder import SearchFolder
from intervene.analysis.locate.screening import Screening
from intervene.analysis.sweeps.cell import Cell
from intervene.analysis.sweeps.sharing import SharedCells
from intervene.analysis.sweeps.training import score_cells
from intervene.execution.distributed import DistributedContext
from intervene.interventions.intervention import Intervention
from intervene.methods import METHODS
from intervene.methods.gradient import Gradient
from intervene.metrics import AMONG_ANSWERS, METRICS
from intervene.metrics.functions import LossOfBatch
from intervene.sites import Location, Site
from intervene.training.state import TrainState
from intervene.training.trainer import Trainer

FROM_CLOSED_FORM, FROM_RANDOM = "gradient_das", "das"
_SITES = 4  # the most that are trained, or twice as many in a wider search
_TRIAL = 0.2  # the share of the epochs after which the losers stop
_CLEARLY = 0.1  # the share of the fall in loss by which one cell clearly leads another
_ENOUGH = 0.02  # how far below the best a lower rank may score: in accuracy, or as a share


class Standing(NamedTuple):
    """How good a cell is on the examples that choose. Higher is better, in this order."""

    score: float
    minus_loss: float


class Search:
    """The cells that have been tried.

    Args:
        ranks: Those that each site has room for, the lowest first.
        seeds: One random start for each. The first also orders the examples of the other cells.

    Attributes:
        widened: Why the search went beyond the screen's best sites, if it did.
    """

    def __init__(
        self,
        trainer: Trainer,
        screening: Screening,
        ranks: Mapping[Site, Sequence[int]],
        seeds: Sequence[int],
        folder: SearchFolder,
        processes: DistributedContext,
    ) -> None:
        self._processes = processes
        self._trainer, self._screening, self._folder = trainer, screening, folder
        self._ranks, self._seeds = ranks, seeds
        self._executor = trainer.executor
        splits = trainer.executor.data.splits
        self._choosers = splits.get("validation", splits["train"])
        self._cells: dict[tuple[Site, str, int, int], Cell] = {}
        self._trial_epochs = math.ceil(_TRIAL * trainer.config.epochs)
        self.widened = screening.doubt()

    @property
    def cells(self) -> list[Cell]:
        """In the order of the screen's sites, and then by method, rank and seed."""
        order = {site: place for place, site in enumerate(self._ranks)}
        return [self._cells[key] for key in sorted(self._cells, key=lambda k: (order[k[0]], k[1:]))]

    def run(self, other_trainer: Trainer) -> tuple[Cell, Cell]:
        """The chosen cell, and the same one as `other_trainer` trains it. All cells are tested."""
        screening = self._screening
        if not self.widened:
            sites = screening.best_sites()[:_SITES]
            with self._cache_for(sites):
                self.widened = self._try_closed_forms(sites)
                if not self.widened:
                    return self._finish(other_trainer)
        screening.widen()
        sites = screening.best_sites()
        # Exact scores hardly tell the later ones apart, so those are taken evenly.
        sites = sites[:_SITES] + sites[_SITES :: max(1, len(sites) // _SITES - 1)][:_SITES]
        with self._cache_for(sites):
            self._try_both_starts(sites)
            return self._finish(other_trainer)

    @contextlib.contextmanager
    def _cache_for(self, sites: Sequence[Site]) -> Iterator[None]:
        variables = list(self._executor.data.sources)
        every = dict.fromkeys([*sites, *(site for site, *_ in self._cells)])
        groups = [tuple(Location(site, name) for name in variables) for site in every]
        with self._executor.training([*groups, groups[0]]):  # even one site has several cells
            yield

    def _try_closed_forms(self, sites: Sequence[Site]) -> str | None:
        """Train each site briefly. Gives a reason to doubt the screen, if that shows one."""
        ranks = [self._screening.estimates[site].rank for site in sites]
        closed = [self._at(*place, FROM_CLOSED_FORM)[0] for place in zip(sites, ranks, strict=True)]
        random = self._at(sites[0], ranks[0], FROM_RANDOM)
        self._train([*closed, *random], self._trial_epochs)
        gains = [self._fall_in_loss(cell) for cell in (closed[0], *random)]
        if max(gains[1:]) > max(0, (1 + 2 * _CLEARLY) * gains[0]):
            return "training from a random start did clearly better than from the closed form"
        return None

    def _try_both_starts(self, sites: Sequence[Site]) -> None:
        """The spectrum's rank is in doubt too, so a random start gets the highest."""
        cells = []
        for site in sites:
            cells += self._at(site, self._screening.estimates[site].rank, FROM_CLOSED_FORM)
            cells += self._at(site, self._ranks[site][-1], FROM_RANDOM)
        self._train(cells, self._trial_epochs)

    def _finish(self, other_trainer: Trainer) -> tuple[Cell, Cell]:
        chosen = self._smallest_sufficient(self._best_after_training())
        method = chosen.method if chosen.method.trains else METHODS[FROM_CLOSED_FORM]
        other = Cell(chosen.sites, method, chosen.sizes, chosen.seed)
        self._begin([other], other_trainer)
        self._train([other], trainer=other_trainer)
        untested = [cell for cell in (*self.cells, other) if cell.scores is None]
        shared = SharedCells(untested, self._trainer, self._processes, self._folder.save)
        for cell in shared.mine:
            _state(cell).finish()
        score_cells(shared.mine, self._trainer)
        shared.publish()
        return chosen, other

    def _best_after_training(self) -> Cell:
        """Train on the leader of the trial, its closest rival elsewhere, and a random start."""
        ranked = sorted(self.cells, key=lambda cell: -self._fall_in_loss(cell))
        by_score = max(self.cells, key=lambda cell: self._standing(cell, self._trial_epochs))
        leader = ranked[0]
        floor = (1 - _CLEARLY) * self._fall_in_loss(leader)
        rivals = [x for x in ranked if x.sites != leader.sites and self._fall_in_loss(x) >= floor]
        if self._is_output(leader):
            rivals = [cell for cell in ranked if not self._is_output(cell)]
        random = self._at(leader.sites[0], max(leader.sizes.values()), FROM_RANDOM)
        finalists = list(dict.fromkeys([leader, by_score, *rivals[:1], *random]))
        self._train(finalists)
        return self._or_closed_form(self._best_of(finalists))

    def _smallest_sufficient(self, start: Cell) -> Cell:
        """Try higher ranks at the site of `start`, and then close in on the lowest that does."""
        (site,), ranks = start.sites, self._ranks[start.sites[0]]
        methods = [FROM_CLOSED_FORM, FROM_RANDOM] if self.widened else [FROM_CLOSED_FORM]
        best_at = {ranks.index(max(start.sizes.values())): start}  # by the place among `ranks`
        highest = len(ranks) - 1
        while True:
            top = max(self._standing(cell).score for cell in best_at.values())
            slack = self._slack(top)
            lowest = min(at for at, x in best_at.items() if self._standing(x).score >= top - slack)
            too_low = max((at for at in best_at if at < lowest), default=-1)
            if len(best_at) == 1 and lowest < highest and top + slack < self._ceiling:
                # The highest may overfit, and the nearer one may be too low to show any gain.
                places = {min(lowest + 2, highest), highest}
            elif lowest - too_low > 1:
                places = {(lowest + too_low) // 2}
            else:
                return best_at[lowest]
            cells_at = {
                place: [cell for method in methods for cell in self._at(site, ranks[place], method)]
                for place in sorted(places)
            }
            tried = [cell for cells in cells_at.values() for cell in cells]
            if min(places) > lowest:  # a higher rank goes on only if its trial shows promise
                self._train(tried, self._trial_epochs)
                floor = (1 + _CLEARLY / 2) * self._fall_in_loss(start)
                tried = [cell for cell in tried if self._fall_in_loss(cell) > floor]
            self._train(tried)
            for place, cells in cells_at.items():
                best_at[place] = self._or_closed_form(self._best_of(cells))

    def _best_of(self, cells: Sequence[Cell]) -> Cell:
        """Among those that score about as well as any, the one with the lowest loss.

        The last layer's output wins no tie, since it may hold nothing but the answer.
        """
        top = max(self._standing(cell).score for cell in cells)
        near = [cell for cell in cells if self._standing(cell).score >= top - self._slack(top)]
        near = [cell for cell in near if not self._is_output(cell)] or near
        return max(near, key=lambda cell: self._standing(cell).minus_loss)

    def _is_output(self, cell: Cell) -> bool:
        return is_output(self._executor.network, cell.sites[0])

    def _or_closed_form(self, trained: Cell) -> Cell:
        """`trained`, unless training has only spoilt the closed form of its site and rank."""
        (closed,) = self._at(trained.sites[0], max(trained.sizes.values()), "gradient")
        self._train([closed])
        untrained, other = self._standing(closed), self._standing(trained)
        is_better = untrained.score >= other.score and untrained.minus_loss > other.minus_loss
        return closed if is_better and not self._trainer.config.natural else trained

    def _at(self, site: Site, rank: int, method: str) -> list[Cell]:
        """The cell of `method`, or one for each seed if it starts at random."""
        sizes = dict.fromkeys(self._executor.data.sources, rank)
        return [
            self._cells.setdefault(
                (site, method, rank, seed), Cell((site,), METHODS[method], sizes, seed)
            )
            for seed in (self._seeds if method == FROM_RANDOM else self._seeds[:1])
        ]

    def _begin(self, cells: Sequence[Cell], trainer: Trainer) -> None:
        new = [x for x in cells if x.state is None and not self._folder.load(x, trainer)]
        closed = [cell for cell in new if isinstance(cell.method, Gradient)]
        closed_form = Gradient(self._screening.spectra(cell.sites[0] for cell in closed))
        for cell in new:
            method = closed_form if cell in closed else cell.method
            cell.begin(trainer, cell.build(method, self._executor))
        config = trainer.config
        is_free = config.patience is None and config.schedule == "constant"
        if is_free and "validation" in self._executor.data.splits:
            for cell in cells:
                _state(cell).no_swap_loss = -self._no_swap.minus_loss

    def _train(
        self, cells: Sequence[Cell], epochs: int | None = None, trainer: Trainer | None = None
    ) -> None:
        """Bring each of `cells` to `epochs`, or to its end."""
        trainer = trainer or self._trainer
        self._begin(cells, trainer)
        waiting = [cell for cell in dict.fromkeys(cells) if cell.scores is None]
        if not waiting:
            return
        shared = SharedCells(waiting, trainer, self._processes, self._folder.save)
        shared.train(
            f"training {len(shared.mine)} cell{'s' if len(shared.mine) > 1 else ''}", epochs
        )
        if "validation" not in self._executor.data.splits:
            trainer.score_as_kept([_state(cell) for cell in shared.mine if cell.method.trains])
        if self._processes.size > 1:
            shared.publish()

    def _standing(self, cell: Cell, epochs: int | None = None) -> Standing:
        """That of its best epoch among the first `epochs`, which a resumed search sees alike."""
        rows, sign = _state(cell).history[:epochs], self._trainer.metric.sign
        if "val_loss" not in rows[0]:
            last = rows[-1]
            score, loss = (last.get(f"final_{key}", last[key]) for key in ("value", "loss"))
            return Standing(sign * score, -loss)
        key = f"val_{AMONG_ANSWERS}" if self._chooses_among_answers else "val_value"
        rows = rows[_state(cell).first_to_keep - 1 :] or rows[-1:]
        return max(Standing(sign * row[key], -row["val_loss"]) for row in rows)

    def _fall_in_loss(self, cell: Cell) -> float:
        """From no swap to the end of its trial. The loss is less noisy than an accuracy."""
        rows = _state(cell).history[: self._trial_epochs]
        loss = min(row.get("val_loss", row["loss"]) for row in rows)
        return -self._no_swap.minus_loss - loss

    def _slack(self, top: float) -> float:
        """How far below `top` a score is as good."""
        if self._trainer.metric.bounds == (0.0, 1.0):
            return max(_ENOUGH, 1.001 / len(self._choosers))  # one example is no evidence
        return _ENOUGH * abs(top - self._no_swap.score)

    @property
    def _ceiling(self) -> float:
        metric = self._trainer.metric
        return max(metric.sign * bound for bound in metric.bounds) if metric.bounds else math.inf

    @cached_property
    def _chooses_among_answers(self) -> bool:
        is_added = METRICS[AMONG_ANSWERS] in self._trainer.added_metrics
        return is_added and self._trainer.config.may_choose_among_answers

    @cached_property
    def _no_swap(self) -> Standing:
        trainer = self._trainer
        metrics = trainer.metric, LossOfBatch(trainer.loss)
        scores = self._executor.score([Intervention()], self._choosers, *metrics, progress=False)
        score, loss = scores[:, 0].double().mean(1).tolist()
        return self._processes.in_first(lambda: Standing(trainer.metric.sign * score, -loss))


def _state(cell: Cell) -> TrainState:
    return cast(TrainState, cell.state)
