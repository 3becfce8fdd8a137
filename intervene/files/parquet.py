"""The rows of a Parquet file."""

import json

import pyarrow
import pyarrow.parquet

from intervene.errors import InputError
from intervene.files.in_memory import name_classes, narrow_floats
from intervene.files.records import Records, table_of

_NARROW_FLOATS = {pyarrow.float16(): "float16", pyarrow.float32(): "float32"}


def read_parquet(name: str, data: bytes) -> Records:
    """Read the file. Classes that the `datasets` library saved as numbers get their names."""
    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(data)).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{name} is not a whole Parquet file: {error}") from None
    values = zip(*(column.to_pylist() for column in table.columns), strict=True)
    rows = ((f"row {at} of {name}", cells) for at, cells in enumerate(values, start=1))
    records = table_of(name, table.column_names, rows)
    saved = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    features = saved.get("info", {}).get("features", {})
    for at, column in enumerate(table.schema):
        feature = features.get(column.name)
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            name_classes(records, at, feature["names"])
        elif column.type in _NARROW_FLOATS:
            narrow_floats(records, at, _NARROW_FLOATS[column.type])
    return records
