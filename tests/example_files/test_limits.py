"""A small file costs little, or is refused, however much it unpacks to."""

import io
import random
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

import intervene as iv
from intervene.example_files import records
from intervene.example_files.formats import read_records
from tests.support.example_files import HEADER, OBJECTS, ROWS, lines, plain, read, sheet
from tests.support.workbooks import TABLE, workbook

LONG = "word " * 2000


@pytest.fixture
def one_megabyte(monkeypatch):
    monkeypatch.setattr(records, "MOST_BYTES", 1_000_000)


def rewritten(content, old, new):
    """A workbook after a replacement in its XML."""
    stream = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(content)) as before,
        zipfile.ZipFile(stream, "w", zipfile.ZIP_DEFLATED) as after,
    ):
        parts = {name: before.read(name) for name in before.namelist()}
        assert any(old in part for part in parts.values())
        for name, part in parts.items():
            after.writestr(name, part.replace(old, new))
    return stream.getvalue()


def merged(content, area):
    tag = f'</sheetData><mergeCells><mergeCell ref="{area}"/></mergeCells>'
    return rewritten(content, b"</sheetData>", tag.encode())


def parquet(column, **options):
    table = pyarrow.table(dict.fromkeys(HEADER, ["a"] * len(column)) | {"more": column})
    pyarrow.parquet.write_table(table, stream := io.BytesIO(), compression="zstd", **options)
    return stream.getvalue()


TEXT_MAP = pyarrow.map_(pyarrow.string(), pyarrow.string())
DELTA = {"use_dictionary": False, "column_encoding": {"more": "DELTA_BYTE_ARRAY"}}
PARQUET = {
    "dictionary": lambda n: parquet([LONG] * n),
    "plain": lambda n: parquet([LONG] * n, use_dictionary=False),
    "delta": lambda n: parquet([LONG] * n, **DELTA),
    "fixed": lambda n: parquet(pyarrow.array([LONG.encode()] * n, pyarrow.binary(len(LONG)))),
    "row groups": lambda n: parquet([[LONG]] * n, row_group_size=2),
    "one long list": lambda n: parquet([[{"role": "user", "content": LONG}] * n]),
    "map": lambda n: parquet(pyarrow.array([[("k", LONG)]] * n, TEXT_MAP)),
    "numbers": lambda n: parquet([[0] * 1000] * n),
}
WORKBOOKS = {
    "one cell": lambda n: rewritten(workbook(a=TABLE), b"Mary", LONG.encode() * n),
    "repeated text": lambda n: workbook(a=[HEADER, *[["a", "b", LONG]] * n]),
    "merged": lambda n: merged(
        workbook(a=[HEADER, ["a", "b", LONG], *[["a", "b"]] * n]), "C2:C999"
    ),
}


@pytest.mark.usefixtures("one_megabyte")
@pytest.mark.parametrize("form", [*PARQUET, *WORKBOOKS])
def test_the_limit_holds_for_what_a_file_unpacks_to(tmp_path, form):
    make, name = (PARQUET | WORKBOOKS)[form], "a.parquet" if form in PARQUET else "a.xlsx"
    assert read(tmp_path, make(5), name)
    content = make(200)
    assert len(content) < 200_000
    with pytest.raises(iv.InputError, match="over the limit of 1 MB"):
        read(tmp_path, content, name)


def test_empty_cells_of_a_workbook_are_not_built(tmp_path):
    def format_far_cell(book):
        book["a"]["XFD1048576"].number_format = "0%"

    content = merged(workbook(format_far_cell, a=TABLE), "E1:XFD1048576")
    assert plain(read(tmp_path, content, "a.xlsx")) == ROWS


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_rows_times_columns_are_not_built(tmp_path, name):
    names = [f"k{n}" for n in range(2000)]
    if name == "a.csv":
        content = sheet([HEADER + names, *[[*ROWS[0], "a"]] * len(names)])
    else:
        content = lines([OBJECTS[0] | {key: "a"} for key in names])
    assert [len(example.info) for example in read(tmp_path, content, name)] == [1] * len(names)
    assert {len(cells) for _, cells in read_records(tmp_path / name, HEADER).rows} == {4}


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.jsonl"])
def test_a_damaged_file_is_read_or_gets_our_own_error(tmp_path, name):
    whole = {"a.xlsx": workbook(a=TABLE), "a.parquet": parquet(["b"]), "a.jsonl": lines().encode()}
    draw, refused = random.Random(0), 0
    for _ in range(60):
        content = bytearray(whole[name])
        content[draw.randrange(len(content))] = draw.randrange(256)
        try:
            read(tmp_path, bytes(content), name)
        except iv.InputError:
            refused += 1
    assert refused > 10
