"""The rows of a Parquet file."""

import json
from typing import Any

import pyarrow
import pyarrow.compute
from pyarrow.parquet import ParquetFile

from intervene.errors import InputError
from intervene.example_files.in_memory import name_classes, narrow_floats
from intervene.example_files.records import BYTES_PER_VALUE, Records, SizeLimit, table_of

_NARROW_FLOATS = {pyarrow.float16(): "float16", pyarrow.float32(): "float32"}
_ROWS_MEASURED_AT_ONCE = 64


def read_parquet(name: str, data: bytes) -> Records:
    """Read the file. Classes that the `datasets` library saved as numbers get their names."""
    try:
        _check_size(name, data)
        return _records(name, ParquetFile(pyarrow.BufferReader(data)).read())
    except InputError:
        raise
    except Exception as error:  # Arrow's errors, and Python's own for a damaged text or date
        raise InputError(f"{name} is not a whole Parquet file: {error}") from None


def _records(name: str, table: Any) -> Records:
    values = zip(*(column.to_pylist() for column in table.columns), strict=True)
    rows = ((f"row {number} of {name}", enumerate(cells)) for number, cells in enumerate(values, 1))
    records = table_of(name, table.column_names, rows)
    records.can_hold_lists = True
    saved = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = saved.get("info", {}).get("features", {})
    for index, column in enumerate(table.schema):
        feature = features.get(column.name)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            name_classes(records, index, feature["names"])
        elif column.type in _NARROW_FLOATS:
            narrow_floats(records, index, _NARROW_FLOATS[column.type])
    return records


def _check_size(name: str, data: bytes) -> None:
    """Raise if the file would unpack past the limit, without unpacking it that far."""
    plain = ParquetFile(pyarrow.BufferReader(data))
    metadata = plain.metadata
    pages, values = SizeLimit(name), SizeLimit(name)
    chunks = {
        (group, column): metadata.row_group(group).column(column)
        for group in range(metadata.num_row_groups)
        for column in range(metadata.num_columns)
    }
    for (_, column), chunk in chunks.items():
        pages.add(chunk.total_uncompressed_size)
        values.add(chunk.num_values * max(BYTES_PER_VALUE, plain.schema.column(column).length))
    # A text that is repeated is stored once, so the metadata do not tell the size of texts.
    texts = {key: chunk for key, chunk in chunks.items() if chunk.physical_type == "BYTE_ARRAY"}
    columns = sorted({column for _, column in texts})
    coded = ParquetFile(pyarrow.BufferReader(data), metadata=metadata, read_dictionary=columns)
    for (group, column), chunk in texts.items():
        if any(encoding.startswith("DELTA") for encoding in chunk.encodings):
            # Arrow cannot read these as a dictionary.
            parts = plain.reader.iter_batches(_ROWS_MEASURED_AT_ONCE, [group], [column], False)
        else:
            parts = coded.reader.read_row_group(group, [column], False).to_batches()
        for part in parts:
            values.add(_text_bytes(part.column(0)))


def _text_bytes(array: Any) -> int:
    """The size of the texts in `array`, with each counted as often as it occurs."""
    if isinstance(array, pyarrow.ExtensionArray):
        return _text_bytes(array.storage)
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_text_bytes, array.flatten()))
    if isinstance(array, pyarrow.DictionaryArray):
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return pyarrow.compute.sum(lengths).as_py() or 0
    return _text_bytes(array.values) if hasattr(array, "values") else int(array.nbytes)
