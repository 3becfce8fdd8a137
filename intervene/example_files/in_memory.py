"""The rows of a data frame, a data set or a list of dicts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from intervene.errors import InputError
from intervene.example_files.records import Records, python_value, read_objects, table_of


def read_table(source: Any) -> Records:
    """Read a table that is not a file."""
    if hasattr(source, "itertuples"):
        return _read_frame(source)
    if isinstance(source, Mapping) or not isinstance(source, Iterable):
        raise InputError(
            "source must be a path, a data frame, one split of a data set or a list of dicts, "
            f"not {type(source).__name__}."
        )
    if hasattr(source, "with_format"):
        return _read_dataset(source)
    return _read_rows(source)


def _read_frame(frame: Any) -> Records:
    # A column's array keeps its dtype, which itertuples would widen from float32.
    values = zip(frame.index, *(column.array for _, column in frame.items()), strict=True)
    rows = [
        (f"the row of the frame with index {index!r}", enumerate(cells)) for index, *cells in values
    ]
    records = table_of("the frame", [str(column) for column in frame.columns], rows)
    records.why_empty = "pandas reads text such as 'NA' as missing unless keep_default_na=False."
    return records


def _read_dataset(data: Any) -> Records:
    # A format only turns values into tensors or frames, but a user's transform changes them.
    has_transform = getattr(data, "format", {}).get("type") == "custom"
    table = _read_rows(data if has_transform else data.with_format(None))
    for index, column in enumerate(table.header):
        feature: Any = (data.features or {}).get(column)
        if hasattr(feature, "int2str"):
            name_classes(table, index, feature.names)
        elif getattr(feature, "dtype", None) in ("float16", "float32"):
            narrow_floats(table, index, feature.dtype)
    return table


def name_classes(table: Records, column: int, names: Sequence[str]) -> None:
    """Replace a data set's class numbers by their names, as a model may number them otherwise."""
    name_of = {-1: None, **dict(enumerate(names))}
    table.why_empty = "A class of -1 means that a row has no label, as in many test splits."
    for _, cells in table.rows:
        value = name_of.get(cells[column], cells[column])
        if value is None:
            cells.pop(column, None)
        else:
            cells[column] = value


def narrow_floats(table: Records, column: int, dtype: str) -> None:
    """Give a column's floats the digits that they had as `dtype`, such as 0.1 for 0.100000001."""
    for _, cells in table.rows:
        if isinstance(cells[column], float):
            cells[column] = python_value(np.dtype(dtype).type(cells[column]))


def _read_rows(rows: Iterable[Any]) -> Records:
    return read_objects(
        "the data", ((f"row {index} of the data", row) for index, row in enumerate(rows))
    )
