"""What tables, plots and intervals need to know of a metric."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class MetricFacts:
    """A metric's description as plain data, which a result can keep and a pickle can hold.

    Attributes:
        name: Its key in results.
        higher_is_better: Which of two values is the better one.
        bounds: The lowest and the highest value that it can take, if those are known.
    """

    name: str
    higher_is_better: bool = True
    bounds: tuple[float, float] | None = None

    @property
    def is_accuracy(self) -> bool:
        """Whether its mean after a swap is the interchange intervention accuracy (IIA)."""
        return self.name == "accuracy"

    @property
    def is_any_accuracy(self) -> bool:
        """Whether it is an accuracy, over all outputs or among the task's answers."""
        return self.name in ("accuracy", "accuracy_among_answers")

    @property
    def title(self) -> str:
        """What a table or a plot calls its values after a swap."""
        return "IIA" if self.is_accuracy else self.name

    @property
    def in_words(self) -> str:
        """Its name, for use in a sentence."""
        return self.name.replace("_", " ")

    @property
    def may_be_share(self) -> bool:
        """Whether 0 and 1 may be the ends of its scale, as they may be for a user's metric."""
        return self.bounds in (None, (0.0, 1.0))
