"""The table of a result, as text and as HTML."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tabulate import tabulate

_NUMBER = re.compile(r"([-+]?([\d,.]+(e[-+]\d+)?%?|nan|inf))?")


@dataclass(frozen=True)
class Table:
    """Cells of text, with perhaps a header."""

    header: Sequence[str]
    body: Sequence[Sequence[str]]

    @classmethod
    def of(cls, rows: Sequence[Mapping[str, Any]], keys: Sequence[str] | None = None) -> Self:
        """The columns `keys` of `rows`. The default is every column that has a value."""
        if keys is None:
            every_key = rows[0] if rows else ()
            keys = [key for key in every_key if any(row[key] is not None for row in rows)]
        return cls(keys, [[_cell(row[key]) for key in keys] for row in rows])

    def text(self) -> str:
        """The table in aligned columns."""
        return self._in_format("plain")

    def html(self) -> str:
        """The table as HTML, with its text escaped."""
        return self._in_format("html")

    def _in_format(self, name: str) -> str:
        if not self.body:
            return ""
        alignment = [
            "right" if all(_NUMBER.fullmatch(cell) for cell in column) else "left"
            for column in zip(*self.body, strict=True)
        ]
        table = tabulate(
            self.body,
            self.header,
            tablefmt=name,
            colalign=alignment,
            disable_numparse=True,
            preserve_whitespace=True,
        )
        return str(table)


def _cell(value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, float):
        return str(value)
    return f"{value:.2e}" if 0 < abs(value) < 0.001 else f"{value:z.3f}"
