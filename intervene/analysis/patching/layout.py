"""The cells of a grid, in rows and columns."""

from collections.abc import Sequence
from dataclasses import dataclass

from intervene.analysis.patching.result import Cell, name_of, sites_of


@dataclass(frozen=True)
class GridLayout:
    """The rows of cells to patch, with what the columns are and the name of each."""

    rows: Sequence[Sequence[Cell]]
    axis: str
    columns: Sequence[str]

    @property
    def cells(self) -> list[Cell]:
        """All of them, row after row."""
        return [cell for row in self.rows for cell in row]

    def title_of(self, index: int) -> str:
        """What a message calls one of `cells`."""
        row, column = divmod(index, len(self.columns))
        cell = self.rows[row][column]
        if self.axis == "site":
            return name_of(cell)
        layer, name = sites_of(cell)[0].layer, f"{self.axis} {self.columns[column]}"
        return name if layer is None else f"layer {layer}, {name}"
