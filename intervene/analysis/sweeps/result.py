"""What a sweep gives: rows, fits and a heatmap."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from intervene.analysis.sweeps import plots as sweep_plots
from intervene.analysis.sweeps.cell import Cell
from intervene.errors import InputError, suggest
from intervene.metrics import AMONG_ANSWERS, Metric
from intervene.results.scores import Groups, Score, score_of, title_of
from intervene.saving.csv_writer import write_csv
from intervene.training.fit import Fit, TrainingRun

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MEASURES = {
    "iia": "test {}",
    "val_iia": "validation {}",
    "train_iia": "training {}",
    "random_iia": "test {} of the random start",
}
_KEYS = (
    "component layer token head method rank seed site low high no_intervention epoch loss val_loss "
    "trained asked_rank"
).split()


@dataclass(frozen=True, eq=False, kw_only=True)
class Sweep:
    """What `sweep_das` gives: a row of results and a fit for each cell of the grid.

    Attributes:
        rows: One for each cell, with its `component`, `layer`, `token`, `head`, `method`, `rank`
            and `seed`; where the sites of a set differ, that is a tuple. `site` spells them out.
            `rank` is what the method found, and `asked_rank` the entry of `ranks`.
            On the test examples: `iia` (the first metric), its 95% interval from `low` to `high`,
            `iia_X` for the swaps of each variable `X`, each metric by its name, and the controls
            `random_iia` (as many random directions) and `no_intervention`. From the `epoch` that
            was kept: `train_iia`, `loss`, `val_iia` and `val_loss`. `trained` is false if the
            loss had no gradient there, and `None` for a method that does not train.
            Where `accuracy_among_answers` is added, a row has it with `val_` or `train_` too, and
            with its controls `random_among_answers` and `no_intervention_among_answers`.
        fits: The fit of each row.
        best: The row with the best score on `chosen_on`, and then the lowest loss.
        chosen_on: `"validation"`, or `"train"` if there were no validation examples.
        metric: The name of the first metric.
        chosen_by: That of the metric that chose the best: the first, or `accuracy_among_answers`
            where that is added in front of it.
        higher_is_better: Whether the best has its highest value, or its lowest.
    """

    rows: list[dict[str, Any]]
    fits: list[Fit]
    best: dict[str, Any]
    chosen_on: str
    metric: str = "accuracy"
    chosen_by: str = "accuracy"
    higher_is_better: bool = True
    _test: tuple[Groups, list[dict[str, Tensor]]] | None = field(
        default=None, init=False, repr=False
    )
    _falling: tuple[str, ...] = field(default=(), init=False, repr=False)  # lower is better

    def fit(self, row: Mapping[str, Any] | None = None, **wanted: Any) -> Fit:
        """Get the fit of one cell. With no arguments, it is the best one.

        Args:
            row: One of `rows`.
            wanted: Values that single out a row, such as `layer=8`.

        Returns:
            The fit of the one row that has the given values.
        """
        return self.fits[self._index({**(row or {}), **wanted} or self.best)]

    def by(self, key: str, /, *, metric: str | None = None, **wanted: Any) -> dict[Any, Score]:
        """Break one cell's test score down by what the examples say of themselves.

        Args:
            key: A key of the examples' `info`.
            metric: The name of one of the sweep's metrics. The default is the first.
            wanted: Values that single out a row, as for `fit`. The default is the best.

        Returns:
            For each value of the key, the score of the examples that have it.
        """
        nothing = [{self.metric: torch.zeros(0)}] * len(self.rows)
        groups, by_row = self._test or (Groups.of_nothing(), nothing)
        scores, metric = by_row[self._index(wanted or self.best)], metric or self.metric
        if not isinstance(metric, str) or metric not in scores:
            raise InputError(
                f"metric must be one of this sweep's, {[*scores]}, not {metric!r:.60}."
            )
        return groups.scores(scores[metric], metric, key)

    def _index(self, wanted: Mapping[str, Any]) -> int:
        for name in wanted:
            if name not in self.best:
                raise InputError(f"A row has no {name!r}. {suggest(name, self.best)}")
        wanted = {k: tuple(v) if isinstance(v, list) else v for k, v in wanted.items()}

        def having(values: Mapping[str, Any]) -> list[int]:
            rows = enumerate(self.rows)
            return [at for at, row in rows if all(row[k] == v for k, v in values.items())]

        # Several entries of `ranks` can give one rank, so a rank first means such an entry.
        found = []
        if "asked_rank" in self.best and "asked_rank" not in wanted:
            found = having({"asked_rank" if k == "rank" else k: v for k, v in wanted.items()})
        found = found or having(wanted)
        if len(found) != 1:
            hint = " Rows count layers from 0." * (str(wanted.get("layer")).startswith("-"))
            keys = ("component", "layer", "token", "head", "method", "rank", "seed")
            rows = [self.rows[at] for at in found]
            rows = [row | {"rank": row.get("asked_rank", row["rank"])} for row in rows]
            if differ := [k for k in keys if any(row[k] != rows[0][k] for row in rows)]:
                hint = f" They differ in {', '.join(differ)}."
            raise InputError(f"{len(found)} cells have {wanted}, and there must be one.{hint}")
        return found[0]

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the rows as a table.

        Args:
            path: The file.
        """
        write_csv(path, self.rows)

    def plot(self, *, column: str | None = None) -> "Figure":
        """Draw a heatmap of layers and tokens for each component, method and rank.

        Seeds are averaged.

        Args:
            column: `"iia"`, `"val_iia"`, `"train_iia"`, `"random_iia"`, or the name of a metric.
                The default is the test score of `chosen_by`.

        Returns:
            The figure.
        """
        column = column or self._key_of(self.chosen_by)
        labels = {key: text.format(title_of(self.metric)) for key, text in _MEASURES.items()}
        labels |= {key: f"test {key}" for key in self.best if key not in (*_KEYS, *labels)}
        known = [name for name in labels if self.best[name] is not None]
        if column not in known:
            raise InputError(f"column must be one of {known}, not {column!r}.")
        return sweep_plots.plot_heatmaps(self, column, labels[column])

    def plot_methods(self, *, ax: "Axes | None" = None) -> "Figure":
        """Compare the methods: a line for each, through its test score in each layer.

        That is the score of the layer's best cell, which is chosen as `best` is.

        Args:
            ax: Axes to draw on. The default is a new figure.

        Returns:
            The figure.
        """
        return sweep_plots.plot_methods(self, f"test {title_of(self.chosen_by)}", ax)

    def _key_of(self, metric: str) -> str:
        """The key of the rows that has the test score of `metric`."""
        return "iia" if metric == self.metric else metric

    def _leading(self, row: dict[str, Any]) -> tuple[Score, float, float]:
        """A row's test score by `chosen_by`, and those of its random start and of no swap."""
        if self.chosen_by == self.metric or self._test is None:
            score = Score(iia=row["iia"], interval=(row["low"], row["high"]), count=0)
            return score, row["random_iia"], row["no_intervention"]
        groups, by_row = self._test
        scores = by_row[self.rows.index(row)][AMONG_ANSWERS]
        score = score_of(scores, AMONG_ANSWERS, groups.clusters)
        return score, row["random_among_answers"], row["no_intervention_among_answers"]

    @property
    def _chooser(self) -> str:
        """The key of the rows that chooses the best."""
        return ("train_" if self.chosen_on == "train" else "val_") + self._key_of(self.chosen_by)

    def _best_of(self, rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
        sign = 1 if self.higher_is_better else -1
        score, loss = self._chooser, "loss" if self.chosen_on == "train" else "val_loss"
        for row in rows:  # a folder of format 1 may hold such values
            if not (math.isfinite(row[score]) and math.isfinite(row[loss])):
                raise InputError(
                    f"The cell at {row['site']} has {score} {row[score]} and {loss} {row[loss]}, "
                    "so no best cell can be chosen. Keep the metric and the loss finite."
                )
        return max(rows, key=lambda row: (sign * row[score], -row[loss]))

    @property
    def _choosers(self) -> str:
        return f"{'training' if self.chosen_on == 'train' else 'validation'} examples"

    def __repr__(self) -> str:
        best, title = (
            self.best,
            title_of(self.metric) + " (lower is better)" * (not self.higher_is_better),
        )
        method = f", method {best['method']}" * any(row["method"] != "das" for row in self.rows)
        control = "" if best["method"] == "full" else f"random start {best['random_iia']:.3f}; "
        among = ""
        if AMONG_ANSWERS == self.chosen_by != self.metric:
            score, random, unedited = self._leading(best)
            start = "" if best["method"] == "full" else f"random start {random:.3f}; "
            low, high = score.interval
            among = (
                f"  test {AMONG_ANSWERS} {score.value:.3f}  [{low:.3f}, {high:.3f}]; "
                f"{start}no intervention {unedited:.3f}\n"
            )
        return (
            f"Sweep of {len(self.rows)} cell{'s' * (len(self.rows) > 1)}. "
            f"The best on the {self._choosers}:\n"
            f"  {best['site']}, {sweep_plots.size_of(best)}, seed {best['seed']}{method}\n{among}"
            f"  test {title} {best['iia']:.3f}  [{best['low']:.3f}, {best['high']:.3f}]; "
            f"{control}no intervention {best['no_intervention']:.3f}"
        )


def rank_of(sizes: dict[str, int]) -> int | dict[str, int]:
    """What a row calls these sizes: one number, if every variable has the same."""
    return sizes if len({*sizes.values()}) > 1 else max(sizes.values())


def require_free_names(metrics: Sequence[Metric]) -> None:
    """Raise if the name of a metric is already a key of the rows."""
    for metric in metrics:
        if metric.name in (*_KEYS, *_MEASURES):
            raise InputError(
                f"A metric is called {metric.name!r}, as a key of the rows is. Rename it."
            )


def summarise(cells: Sequence[Cell], common: TrainingRun) -> Sweep:
    """The result of finished cells. `common` is the run of each, but for its start and seed."""
    rows: list[dict[str, Any]] = []
    fits, data, architecture = [], common.executor.data, common.executor.network.architecture
    test, metrics = data.splits["test"], common.config.scored[1:]
    groups, test_scores = Groups.of(data, test), []
    swapped = {name: torch.from_numpy(own[test] >= 0) for name, own in data.sources.items()}

    def shared(values: list[Any]) -> Any:
        return values[0] if values.count(values[0]) == len(values) else tuple(values)

    for cell in cells:
        if cell.state is None or cell.scores is None or cell.plan is None:
            raise ValueError(f"The cell at {cell.sites} is not finished.")
        run = replace(common, start=cell.start, seed=cell.seed, method=cell.method.name)
        fit = Fit._of(cell.state, cell.plan, run)
        kept = next(row for row in fit.history if row["epoch"] == fit.epoch)
        scores = data.require_finite(cell.scores, test).double()
        sites, score = cell.sites, score_of(scores[0], metrics[0].name, groups.clusters)
        fits.append(fit)
        by_metric = {m.name: x for m, x in zip(metrics, [scores[0], *scores[3:]], strict=True)}
        among: dict[str, Any] = {}
        if cell.among_answers is not None:
            by_metric[AMONG_ANSWERS], random, unedited = cell.among_answers.double()
            prefix = "val" if "validation" in data.splits else "train"
            among = {
                f"{prefix}_{AMONG_ANSWERS}": cell.among_answers_on_choosers,
                "random_among_answers": random.mean().item(),
                "no_intervention_among_answers": unedited.mean().item(),
            }
        test_scores.append(by_metric)
        rows.append(
            {
                "component": shared([site.component for site in sites]),
                "layer": shared([s.layer and s.layer % architecture.depth(s) for s in sites]),
                "token": shared([site.token for site in sites]),
                "rank": shared([*map(rank_of, cell.found_sizes)]),
                "seed": cell.seed,
                "iia": score.iia,
                "low": score.interval[0],
                "high": score.interval[1],
                "random_iia": scores[1].mean().item(),
                "no_intervention": scores[2].mean().item(),
                "epoch": fit.epoch,
                "train_iia": kept.get("final_iia", kept["iia"]),
                "loss": kept.get("final_loss", kept["loss"]),
                "val_iia": kept.get("val_iia"),
                "val_loss": kept.get("val_loss"),
                "trained": any(cell.state.moved) if cell.method.trains else None,
                "site": ", ".join(map(repr, sites)),
                "method": cell.method.name,
                "head": shared([site.head for site in sites]),
                "asked_rank": rank_of(cell.sizes),
            }
            | {name: x.mean().item() for name, x in by_metric.items()}
            | among
            | {
                f"iia_{n}": scores[0][x].mean().item() if x.any() else None
                for n, x in swapped.items()
            }
        )
    has_among = all(cell.among_answers is not None for cell in cells)
    is_among = has_among and common.config.may_choose_among_answers
    sweep = Sweep(
        chosen_by=AMONG_ANSWERS if is_among else metrics[0].name,
        rows=rows,
        fits=fits,
        best=rows[0],
        chosen_on="train" if rows[0]["val_iia"] is None else "validation",
        metric=metrics[0].name,
        higher_is_better=metrics[0].higher_is_better,
    )
    object.__setattr__(sweep, "best", sweep._best_of(rows))
    object.__setattr__(sweep, "_test", (groups, test_scores))
    object.__setattr__(sweep, "_falling", tuple(m.name for m in metrics if m.sign < 0))
    return sweep
