"""What `locate` gives: the cells that were trained, the screen, two audits and a verdict."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from intervene.analysis.audit.report import Audit
from intervene.analysis.locate.screen import Screen
from intervene.analysis.locate.verdict import NATURAL
from intervene.analysis.sweeps.result import Sweep
from intervene.results.flags import Flag, Flags
from intervene.results.tables import Table
from intervene.training.result import Fit

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, kw_only=True)
class Located(Sweep):
    """What `locate` gives: a `Sweep` of the cells that were trained, and what to make of it.

    Cells that fell behind were stopped early, so only those at the chosen site compare fairly.

    Attributes:
        verdict: What can be claimed, in one sentence.
        screen: Every site that was screened.
        plain: The chosen cell, trained as plain DAS.
        natural: The same, trained with natural swaps.
        audits: Those of the two, under `"plain"` and `"natural"`.
        trusted: Which of the two the verdict rests on.
    """

    verdict: str
    screen: Screen
    plain: Fit
    natural: Fit
    audits: dict[str, Audit]
    trusted: str
    _chosen: int

    @cached_property
    def best(self) -> dict[str, Any]:
        """The row of the best site on `chosen_on`, at the smallest rank that does about as well."""
        return self.rows[self._chosen]

    @property
    def trusted_fit(self) -> Fit:
        """The fit that the verdict rests on: `plain` or `natural`."""
        return self.natural if self.trusted == NATURAL else self.plain

    @cached_property
    def flags(self) -> Flags:
        """Those of the screen, and of the audit that the verdict rests on."""
        flags = Flags([*self.screen.flags, *self.audits[self.trusted].flags])
        if self.screen._estimates[self.screen.chosen].holds_input:
            text = (
                "Only the token in which the pairs differ moves the answer, and that is no "
                "finding. Add text after it, or add pairs that differ in it and whose label stays."
            )
            flags.append(Flag(text, "input_token"))
        return Flags([*flags, *self._doubts_of_the_choice()])

    def _doubts_of_the_choice(self) -> list[Flag]:
        """One, if the test shows clearly under half of the gain for which the site was chosen."""
        test, _, unedited = self._leading(self.best)
        chosen_for, sign = self.best[self._chooser], 1 if self.higher_is_better else -1
        gain = sign * (chosen_for - unedited)
        most_gain_in_test = max(sign * (end - unedited) for end in test.interval)
        if gain <= 0 or most_gain_in_test >= gain / 2:
            return []
        text = (
            f"The choice of site did not hold: it scored {chosen_for:.2f} on the {self._choosers}, "
            f"and {test.value:.2f} on the test. Another site may do better. Give more validation "
            "examples, which differ from the training ones as the test's do."
        )
        return [Flag(text, "poor_choice")]

    def plot(self, *, column: str | None = None) -> "Figure":
        """Draw the map of the screen, or else a heatmap of the cells that were trained.

        Args:
            column: For that heatmap, a key of the rows that holds a score.

        Returns:
            The figure.
        """
        return super().plot(column=column) if column else self.screen.plot()

    def _summary(self) -> list[str]:
        return [self.verdict, self.screen._agreement]

    def _table(self) -> Table:
        """The chosen cell, and then the best others."""
        others = [row for row in self._ranked() if row is not self.best]
        return self._table_of([self.best, *others])

    def _notes(self) -> list[str]:
        return [f"Cells trained: {len(self.rows)}. The first is chosen, on the {self._choosers}."]
