"""What a sweep gives: rows, fits and a heatmap."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from intervene.analysis.sweeps import plots
from intervene.analysis.sweeps.cell import Cell
from intervene.analysis.sweeps.rows import AXES, OTHER_KEYS, Row, best_row, row_of, size_of
from intervene.errors import InputError, suggest
from intervene.metrics import AMONG_ANSWERS, METRICS, MetricFacts
from intervene.results.base import AnalysisResult
from intervene.results.flags import Flag, Flags
from intervene.results.rows import value_keys_as
from intervene.results.scores import ExampleScores, Groups, Score
from intervene.results.tables import Table
from intervene.training.result import Fit, TrainingRun

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LABELS = {
    "value": "test {}",
    "val_value": "validation {}",
    "train_value": "training {}",
    "random_value": "test {} of the random start",
}
_PRINTED = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class Sweep(AnalysisResult):
    """What `sweep_das` gives: a row of results and a fit for each cell of the grid.

    Attributes:
        rows: One for each cell, with its `component`, `layer`, `token`, `head`, `method`, `rank`
            and `seed`; where the sites of a set differ, that is a tuple. `site` spells them out.
            `rank` is what the method found, and `asked_rank` the entry of `ranks`.
            On the test examples: `value` (the first metric), its 95% interval from `low` to `high`,
            `value_X` for the swaps of each variable `X`, each metric by its name, and the controls
            `random_value` (as many random directions) and `no_intervention`. From the `epoch` that
            was kept: `train_value`, `loss`, `val_value` and `val_loss`. For accuracy, each key with
            `value` has a twin with `iia`. `trained` is false if the loss had no gradient there, and
            `None` for a method that does not train.
            Where `accuracy_among_answers` is added, a row has it with `val_` or `train_` too, and
            with its controls `random_among_answers` and `no_intervention_among_answers`.
        fits: The fit of each row.
        chosen_on: `"validation"`, or `"train"` if there were no validation examples.
        metric: The name of the first metric.
        chosen_by: That of the metric that chose the best: the first, or `accuracy_among_answers`
            where that is added in front of it.
    """

    rows: list[dict[str, Any]]
    fits: list[Fit]
    chosen_on: str
    metric: str
    chosen_by: str
    _test_scores: list[dict[str, ExampleScores]]  # for each row, those by each metric

    @cached_property
    def best(self) -> dict[str, Any]:
        """The row with the best score on `chosen_on`, and then the lowest loss."""
        return self._best_of(self.rows)

    @property
    def higher_is_better(self) -> bool:
        """Whether the best has the first metric's highest value, or its lowest."""
        return self._facts_of(self.metric).higher_is_better

    @cached_property
    def flags(self) -> Flags:
        """Reasons to doubt the sweep, in plain words. Each is a string that also has a `.name`."""
        if not all(row["trained"] is False for row in self.rows):
            return Flags()
        text = (
            "No cell was trained, because no swap at these sites changes the labelled output. "
            "Choose other tokens, or earlier layers."
        )
        return Flags([Flag(text, "untrained")])

    def fit(self, row: Mapping[str, Any] | None = None, **wanted: Any) -> Fit:
        """Get the fit of one cell. With no arguments, it is the best one.

        Args:
            row: One of `rows`.
            wanted: Values that single out a row, such as `layer=8`.

        Returns:
            The fit of the one row that has the given values.
        """
        return self.fits[self._index({**(row or {}), **wanted} or self.best)]

    def by(self, key: str, *, metric: str | None = None, **wanted: Any) -> dict[Any, Score]:
        """Break one cell's test score down by what the examples say of themselves.

        Args:
            key: A key of the examples' `info`.
            metric: The name of one of the sweep's metrics. The default is the first.
            wanted: Values that single out a row, as for `fit`. The default is the best.

        Returns:
            For each value of the key, the score of the examples that have it.
        """
        scores, metric = self._test_scores[self._index(wanted or self.best)], metric or self.metric
        if not isinstance(metric, str) or metric not in scores:
            raise InputError(
                f"metric must be one of this sweep's, {list(scores)}, not {metric!r:.60}."
            )
        return scores[metric].by(key)

    def _index(self, wanted: Mapping[str, Any]) -> int:
        for name in wanted:
            if name not in self.best:
                raise InputError(f"A row has no {name!r}. {suggest(name, self.best)}")
        wanted = {k: tuple(v) if isinstance(v, list) else v for k, v in wanted.items()}

        def having(values: Mapping[str, Any]) -> list[int]:
            rows = enumerate(self.rows)
            return [at for at, row in rows if all(row[k] == v for k, v in values.items())]

        found = []
        if "asked_rank" not in wanted:
            # Several entries of `ranks` can give one rank, so a rank first means such an entry.
            found = having({"asked_rank" if k == "rank" else k: v for k, v in wanted.items()})
        found = found or having(wanted)
        if len(found) == 1:
            return found[0]
        rows = [self.rows[index] | {"rank": self.rows[index]["asked_rank"]} for index in found]
        differing = [key for key in AXES if any(row[key] != rows[0][key] for row in rows)]
        hint = ""
        if differing:
            hint = f" They differ in {', '.join(differing)}."
        elif str(wanted.get("layer")).startswith("-"):
            hint = " Rows count layers from 0."
        raise InputError(f"{len(found)} cells have {wanted}, and there must be one.{hint}")

    def plot(self, *, column: str | None = None) -> "Figure":
        """Draw a heatmap of layers and tokens for each component, method and rank.

        Seeds are averaged.

        Args:
            column: A key of the rows that holds a score, such as `"val_value"` or a metric's name.
                The default is the test score of `chosen_by`.

        Returns:
            The figure.
        """
        column = column or self._key_of(self.chosen_by)
        title = self._facts_of(self.metric).title
        labels = {key: text.format(title) for key, text in _LABELS.items()}
        labels |= {value_keys_as("iia")[key]: label for key, label in labels.items()}
        known = [
            key
            for key, value in self.best.items()
            if value is not None and key not in (*AXES, *OTHER_KEYS)
        ]
        if column not in known:
            raise InputError(f"column must be one of {known}, not {column!r}.")
        return plots.plot_heatmaps(
            self.rows,
            [fit.alignment.sites for fit in self.fits],
            column,
            metric=self._facts_of(column),
            label=labels.get(column, f"test {column}"),
            best=self.best,
            choosers=self._choosers,
        )

    def plot_methods(self, *, ax: "Axes | None" = None) -> "Figure":
        """Compare the methods: a line for each, through its test score in each layer.

        That is the score of the layer's best cell, which is chosen as `best` is.

        Args:
            ax: Axes to draw on. The default is a new figure.

        Returns:
            The figure.
        """
        layers = plots.layer_names([fit.alignment.sites for fit in self.fits])
        rows: dict[str, dict[str, list[Row]]] = {}
        for row, layer in zip(self.rows, layers, strict=True):
            rows.setdefault(row["method"], {}).setdefault(layer, []).append(row)
        scores = {
            method: {layer: self._leading(self._best_of(x))[0] for layer, x in by_layer.items()}
            for method, by_layer in rows.items()
        }
        label = f"test {self._facts_of(self.chosen_by).title}"
        _, _, unedited = self._leading(self.best)
        return plots.plot_methods(scores, unedited, label, self._choosers, ax)

    def _key_of(self, metric: str) -> str:
        """The key of the rows that has the test score of `metric`."""
        return "value" if metric == self.metric else metric

    def _facts_of(self, column: str) -> MetricFacts:
        """Those of the metric whose scores a key of the rows holds."""
        scores = self._test_scores[0]
        if column not in scores:
            column = AMONG_ANSWERS if column.endswith("among_answers") else self.metric
        return scores[column].metric

    def _leading(self, row: Row) -> tuple[Score, float, float]:
        """A row's test score by `chosen_by`, and those of its random start and of no swap."""
        score = self._test_scores[self.rows.index(row)][self.chosen_by].mean()
        if self.chosen_by == self.metric:
            return score, row["random_value"], row["no_intervention"]
        return score, row["random_among_answers"], row["no_intervention_among_answers"]

    @property
    def _chooser(self) -> str:
        """The key of the rows that chooses the best."""
        return ("train_" if self.chosen_on == "train" else "val_") + self._key_of(self.chosen_by)

    def _best_of(self, rows: Sequence[Row]) -> Row:
        return best_row(rows, self._chooser, higher_is_better=self.higher_is_better)

    @property
    def _choosers(self) -> str:
        return f"{'training' if self.chosen_on == 'train' else 'validation'} examples"

    def _summary(self) -> list[str]:
        best = self.best

        def scored(title: str, score: Score, random: float, unedited: float) -> str:
            low, high = score.interval
            control = "" if best["method"] == "full" else f"random start {random:.3f}; "
            return (
                f"  test {title} {score.value:.3f}  [{low:.3f}, {high:.3f}]; "
                f"{control}no intervention {unedited:.3f}"
            )

        cells = "1 cell" if len(self.rows) == 1 else f"{len(self.rows)} cells"
        place = f"  {best['site']}, {size_of(best)}, seed {best['seed']}"
        if any(row["method"] != "das" for row in self.rows):
            place += f", method {best['method']}"
        lines = [f"Sweep of {cells}. The best on the {self._choosers}:", place]
        if self.chosen_by != self.metric:
            lines.append(scored(self.chosen_by, *self._leading(best)))
        title = self._facts_of(self.metric).title
        if not self.higher_is_better:
            title += " (lower is better)"
        first = self._test_scores[self.rows.index(best)][self.metric].mean()
        return [*lines, scored(title, first, best["random_value"], best["no_intervention"])]

    def _table(self) -> Table:
        return self._table_of(self._ranked())

    def _ranked(self) -> list[Row]:
        """The best few rows."""
        remaining = list(self.rows)
        ranked: list[Row] = []
        while remaining and len(ranked) < _PRINTED:
            ranked.append(self._best_of(remaining))
            remaining.remove(ranked[-1])
        return ranked

    def _table_of(self, ranked: Sequence[Row]) -> Table:
        """Some rows, in the columns that tell cells apart."""
        axes = [key for key in AXES if any(row[key] != self.best[key] for row in self.rows)]
        leading = [self.chosen_by] if self.chosen_by != self.metric else []
        return Table.of(
            ranked, [*(axes or ["site"]), self._chooser, *leading, "value", "low", "high"]
        )


def summarise(cells: Sequence[Cell], common: TrainingRun) -> Sweep:
    """The result of finished cells. `common` is the run of each, but for its start and seed."""
    data, architecture = common.executor.data, common.executor.network.architecture
    test, metrics = data.splits["test"], common.config.scored[1:]
    groups = Groups.of(data, test)
    swapped = {name: sources[test] >= 0 for name, sources in data.sources.items()}
    rows, fits, test_scores = [], [], []
    for cell in cells:
        if cell.state is None or cell.scores is None or cell.plan is None:
            raise ValueError(f"The cell at {cell.sites} is not finished.")
        run = replace(common, start=cell.start, seed=cell.seed, method=cell.method.name)
        fit = Fit._of(cell.state, cell.plan, run)
        first, _, _, *further = data.require_finite(cell.scores, test).double()
        scores = {
            metric.name: ExampleScores(values, metric.facts, groups)
            for metric, values in zip(metrics, [first, *further], strict=True)
        }
        if cell.among_answers is not None:
            values = cell.among_answers[0].double()
            scores[AMONG_ANSWERS] = ExampleScores(values, METRICS[AMONG_ANSWERS].facts, groups)
        rows.append(row_of(cell, fit, scores, swapped, architecture))
        fits.append(fit)
        test_scores.append(scores)
    has_among = all(cell.among_answers is not None for cell in cells)
    chooses_among = has_among and common.config.may_choose_among_answers
    sweep = Sweep(
        rows=rows,
        fits=fits,
        chosen_on="validation" if "validation" in data.splits else "train",
        metric=metrics[0].name,
        chosen_by=AMONG_ANSWERS if chooses_among else metrics[0].name,
        _test_scores=test_scores,
    )
    sweep._best_of(rows)  # this raises now if no cell can be chosen
    return sweep
