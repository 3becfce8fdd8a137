"""The cells of a grid, in rows and columns."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from intervene.analysis.patching.result import Cell, name_of, sites_of
from intervene.sites import Site
from intervene.utils.activations import Ints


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

    @property
    def token_columns(self) -> list[Site]:
        """The sites of the first row, if the columns are tokens."""
        return [sites_of(cell)[0] for cell in self.rows[0]] if self.axis == "token" else []

    @property
    def rows_by_title(self) -> dict[str, Ints]:
        """The places in `cells` of each layer's."""
        places = np.arange(len(self.cells)).reshape(len(self.rows), -1)
        layers = [sites_of(row[0])[0].layer for row in self.rows]
        return {
            f"every {self.axis}" + ("" if layer is None else f" of layer {layer}"): members
            for layer, members in zip(layers, places, strict=True)
        }

    def title_of(self, index: int) -> str:
        """What a message calls one of `cells`."""
        row, column = divmod(index, len(self.columns))
        cell = self.rows[row][column]
        if self.axis == "site":
            return name_of(cell)
        layer, name = sites_of(cell)[0].layer, f"{self.axis} {self.columns[column]}"
        return name if layer is None else f"layer {layer}, {name}"
