"""What the result of every analysis offers."""

import html
import inspect
import os
from typing import TYPE_CHECKING, Any

from intervene.errors import InputError
from intervene.results.calls import Call
from intervene.results.flags import Flags, printed_flag, wrapped
from intervene.results.scores import ExampleScores, Score
from intervene.results.tables import Table
from intervene.saving.csv_writer import write_csv

PRINTED_ROWS = 20


def _no_flags(result: object) -> Flags:
    """Empty, since this analysis has no check that could cast doubt on its result."""
    return Flags()


class AnalysisResult:
    """A result that prints, tabulates and flags in the same way as every other.

    A subclass gives `rows` and `metric`, and perhaps `flags`, as fields or cached properties. It
    may also override `_summary`, `_table`, `_notes` and `_example_scores`.

    Attributes:
        rows: The result as a table: a dict for each row, all with the same keys. A row with a
            score has its `value`, and a 95% interval from `low` to `high`. Those two are `None`
            where the scores of single examples are not kept.
        metric: The name of the metric that the values are of.
        flags: Reasons to doubt the result, in plain words. Each is a string that also has a
            `.name`.
    """

    metric: str | None
    _call: Call | None = None  # what `recorded` leaves
    if TYPE_CHECKING:  # at run time, a dataclass would take these for its fields' defaults

        @property
        def rows(self) -> list[dict[str, Any]]: ...

        @property
        def flags(self) -> Flags: ...

    def __init_subclass__(cls) -> None:
        # A dataclass writes a `__repr__` unless the class itself has one.
        for name in ("__repr__", "__str__"):
            setattr(cls, name, AnalysisResult.__repr__)
        has_flags_field = any("flags" in inspect.get_annotations(base) for base in cls.__mro__)
        if not has_flags_field and not hasattr(cls, "flags"):
            cls.flags = property(_no_flags)  # type: ignore[method-assign, assignment]

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the rows as a table.

        Args:
            path: The file.
        """
        if not self.rows:
            raise InputError(f"This {type(self).__name__} has no rows to write.")
        write_csv(path, self.rows)

    def by(self, key: str) -> dict[Any, Any]:
        """Break the score down by what the examples say of themselves.

        Args:
            key: A key of the examples' `info`.

        Returns:
            For each of its values, the `Score` of the examples that have it.
        """
        scores = self._example_scores()
        if scores is None:
            raise InputError(
                f"This {type(self).__name__} keeps no score for each example, so it cannot be "
                "broken down. Run the analysis on each group of examples."
            )
        return scores.by(key)

    def minus(self, other: "AnalysisResult") -> Score:
        """Compare with another result on the same examples, such as that of a control.

        Each example is paired with itself. So the interval can exclude 0 where the two results'
        own intervals overlap.

        Args:
            other: A result by the same metric, with the same bases in the same order.

        Returns:
            The mean of this one's scores less the other's, with its 95% interval.
        """
        own_scores = self._example_scores()
        other_scores = other._example_scores() if isinstance(other, AnalysisResult) else None
        if own_scores is None or other_scores is None:
            lacking = self if own_scores is None else other
            raise InputError(
                f"This {type(lacking).__name__} has no single score for each example. Compare two "
                "results of iv.evaluate."
            )
        return own_scores.minus(other_scores)

    def _summary(self) -> list[str]:
        """The paragraphs above the table."""
        return [f"{type(self).__name__}, by {self.metric}."]

    def _table(self) -> Table:
        """The table that is shown."""
        return Table.of(self.rows[:PRINTED_ROWS])

    def _notes(self) -> list[str]:
        """The paragraphs below the table."""
        hidden = len(self.rows) - len(self._table().body)
        return [f"{hidden:,} more are in .rows."] if hidden > 0 else []

    def _example_scores(self) -> ExampleScores | None:
        """The scores that `by` breaks down, if there are any."""
        return None

    def __repr__(self) -> str:
        sections = [
            "\n".join(map(wrapped, self._summary())),
            self._table().text(),
            "\n".join(map(wrapped, self._notes())),
            "\n".join(map(printed_flag, self.flags)),
        ]
        return "\n\n".join(section for section in sections if section)

    def _repr_html_(self) -> str:
        def tagged(tag: str, texts: list[Any]) -> str:
            return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)

        flags = f"<strong><ul>{tagged('li', self.flags)}</ul></strong>" if self.flags else ""
        # The classes keep a notebook from reading dollar signs as mathematics.
        return (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f"{tagged('p', self._summary())}{self._table().html()}{tagged('p', self._notes())}"
            f"{flags}</div>"
        )
