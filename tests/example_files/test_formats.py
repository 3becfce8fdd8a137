"""Workbooks, Parquet files, encodings, token ids, repeated spans and further columns."""

import datetime
import re

import datasets
import pandas
import pytest
import torch

import intervene as iv
from tests.support import helpers, zoo
from tests.support.example_files import HEADER, OBJECTS, ROWS, plain, read, sheet
from tests.support.workbooks import TABLE, workbook

FORMS = {
    "clean.xlsx": lambda: workbook(pairs=TABLE),
    "title.XLSX": lambda: workbook(pairs=[["My pairs"], [], *([None, *row] for row in TABLE)]),
    "notes first.xlsx": lambda: workbook(notes=[["label", "means the answer"]], pairs=TABLE),
    "joined.xlsx": lambda: workbook(pairs=[*TABLE[:3], [], HEADER, *TABLE[3:]]),
    "hidden sheet.xlsx": lambda: workbook(
        lambda book: setattr(book["old"], "sheet_state", "hidden"), pairs=TABLE, old=TABLE[:2]
    ),
    "pandas.parquet": pandas.DataFrame(OBJECTS, index=[5, 3, 9, 1]).to_parquet,
    "no suffix": pandas.DataFrame(OBJECTS).to_parquet,
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_reads_as_the_clean_one(name, tmp_path):
    assert plain(read(tmp_path, FORMS[name](), name)) == ROWS


def test_several_sheets_of_examples_need_a_choice(tmp_path):
    content = workbook(train=TABLE, test=TABLE[:2])
    with pytest.raises(iv.InputError, match="'train' and 'test' .* sheet='train'"):
        read(tmp_path, content, "a.xlsx")
    (example,) = read(tmp_path, content, "a.xlsx", sheet="test")
    assert re.match("row 2 of sheet 'test' of", example.origin)
    with pytest.raises(iv.InputError, match="no sheet 'tset'.*'test'"):
        read(tmp_path, content, "a.xlsx", sheet="tset")


def test_what_a_spreadsheet_made_of_a_cell(tmp_path):
    def as_percent(book):
        book["a"]["C4"].number_format = "0%"

    rows = [HEADER, ["a", "b", 7], ["a_x000D_\nb", "b", True], ["a", "b", 0.5]]
    examples = read(tmp_path, workbook(as_percent, a=rows), "a.xlsx")
    assert plain(examples) == [["a", "b", "7"], ["a\nb", "b", "TRUE"], ["a", "b", "50%"]]
    for value, message in [
        (datetime.date(2024, 3, 4), "row 2 .* is a date"),
        ("=A1", "empty in row 2 .* formula"),
        ("#NAME?", "empty in row 2 .* formula"),
    ]:
        with pytest.raises(iv.InputError, match=message):
            read(tmp_path, workbook(a=[HEADER, ["a", "b", value]]), "a.xlsx")


@pytest.mark.parametrize(
    ("number", "number_format", "shown"),
    [
        (5, "00", "05"),
        (-5, "000", "-005"),
        (1462, "0", "1462"),
        (2500, "#,##0_);(#,##0)", "2,500"),
        (0.125, "0.00", "0.13"),
        (0.07, "0.0%", "7.0%"),
        (5, '"$"0', None),
    ],
)
def test_a_number_is_read_as_its_cell_shows_it(tmp_path, number, number_format, shown):
    def formatted(book):
        book["a"]["C2"].number_format = number_format

    content = workbook(formatted, a=[HEADER, ["a", "b", number]])
    if shown is None:
        with pytest.raises(iv.InputError, match="'label' in row 2 .* Format the column as text"):
            read(tmp_path, content, "a.xlsx")
    else:
        assert read(tmp_path, content, "a.xlsx")[0].label == shown
    if number >= 1:
        assert read(tmp_path, content, "a.xlsx", labels_are_ids=True)[0].label == number


def test_a_merged_cell_counts_in_each_cell_that_it_covers(tmp_path):
    def merge(book):
        for area in ("A1:E1", "A3:E3", "C4:C5", "B6:C6", "E4:E5", *(f"{x}7:{x}8" for x in "ABCD")):
            book["a"].merge_cells(area)

    rows = [
        ["My pairs"],
        ["base", "source_x", "source_y", "label", "kind"],
        ["Some nouns"],
        ["a", "b", "c", "d", "noun"],
        ["e", "f", None, "g"],
        ["h", "i", None, "j"],
        ["k", "l", "m", "n"],  # this example is two rows high
    ]
    assert read(tmp_path, workbook(merge, a=rows), "a.xlsx") == [
        iv.Example("a", {"x": "b", "y": "c"}, "d", info={"kind": "noun"}),
        iv.Example("e", {"x": "f", "y": "c"}, "g", info={"kind": "noun"}),
        iv.Example("h", {"x": "i", "y": "i"}, "j"),
        iv.Example("k", {"x": "l", "y": "m"}, "n"),
    ]


def test_two_sheets_with_no_source_need_a_choice_too(tmp_path):
    rows = [["base", "label"], ["a", "b"]]
    with pytest.raises(iv.InputError, match="each hold examples"):
        read(tmp_path, workbook(train=rows, test=rows), "a.xlsx")


def test_parquet_keeps_class_names_lists_and_narrow_floats(tmp_path):
    columns = {"base": [["a", "b"]], "source": [["c", "d"]], "label": [0], "weight": [0.1]}
    data = datasets.Dataset.from_dict(columns).cast_column("weight", datasets.Value("float32"))
    data.cast_column("label", datasets.ClassLabel(names=["yes", "no"])).to_parquet(tmp_path / "a")
    (example,) = iv.read_examples(tmp_path / "a")
    assert (example.base, example.label, example.info) == (("a", "b"), "yes", {"weight": "0.1"})


@pytest.mark.parametrize("encoding", ["shift-jis", "utf-16-le", "utf-16", "utf-8-sig", "gb18030"])
def test_a_named_encoding(tmp_path, caplog, encoding):
    rows = [["日本の首都は", "中国の首都は", "北京"]]
    content = sheet([HEADER, *rows]).encode(encoding)
    assert plain(read(tmp_path, content, encoding=encoding.removesuffix("-sig"))) == rows
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["ascii", "klingon"])
def test_an_encoding_that_does_not_fit(tmp_path, encoding):
    with pytest.raises(iv.InputError, match=f"cannot be read with encoding='{encoding}'"):
        read(tmp_path, sheet(), encoding=encoding)


def test_a_class_may_have_a_full_stop_or_wide_letters():
    model = helpers.wrap("bert")
    labels = ["yes", "Yes.", "\uff59\uff45\uff53"]
    rows = [{"base": "a cat", "source": "a dog", "label": label} for label in labels]
    assert [example.label for example in iv.read_examples(rows, model=model)] == [1, 1, 1]


def test_prompts_as_token_ids_score_as_their_text(tmp_path, caplog):
    model, texts = helpers.wrap("gpt2"), ["the cat sat", "a big dog sat"]
    base, source = zoo.tokenizer()(texts)["input_ids"]
    header, spans = [*HEADER, "base_who", "source_who"], {"model": model, "spans": ["who"]}
    as_ids = [base, source, "cat", 1, 2]
    readings = [
        read(tmp_path, sheet([header, [*texts, "cat", "cat", "dog"]]), **spans),
        read(tmp_path, sheet([header, as_ids]), prompts_are_ids=True, **spans),
        iv.read_examples([dict(zip(header, as_ids, strict=True))], **spans),
    ]
    site = iv.Site("block_output", layer=0, token="who")
    swap = iv.Alignment({site: iv.Rotation(zoo.WIDTH, {"X": 8}, seed=0)})
    first, *others = (iv.evaluate(model, swap, x, metric="probability").value for x in readings)
    assert others == [first, first]
    assert read(tmp_path, sheet([header, as_ids]))[0].base == str(base)
    assert "--prompts-are-ids" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"base": [4, 9999]}, "the base in row 0 .* has the id 9999"),
        ({"base": [4, -1]}, "'base' in row 0 .* not token ids"),
        ({"base": [4, 1.5]}, "'base' in row 0 .* not token ids"),
        ({"base": "a cat"}, "is token ids, and one in row 0 .* is text"),
    ],
)
def test_bad_token_ids(row, message):
    rows = [{"base": [4, 5], "source": [5, 6], "label": " cat"} | row]
    with pytest.raises(iv.InputError, match=message):
        iv.read_examples(rows, model=helpers.wrap("gpt2"))


@pytest.mark.parametrize(("number", "position"), [(1, 0), (2, 2), (-1, 4), (-3, 0)])
def test_an_occurrence_selects_its_position(number, position):
    model, text = helpers.wrap("gpt2"), "cat sat cat dog cat"
    batch = iv.Batch(text, spans={"who": iv.Occurrence("cat", number)})
    read = {at: iv.Site("block_output", layer=0, token=at) for at in ("who", position)}
    assert torch.equal(*model(batch, read={str(k): x for k, x in read.items()}).reads.values())


def test_occurrences_in_a_file():
    model = helpers.wrap("gpt2")
    row = {"base": "cat sat cat", "source": "cat dog cat", "label": " dog", "who": "cat"}
    rows = [row, row | {"source_who_occurrence": "First"}]
    first, second = iv.read_examples(rows, model=model, spans="who", occurrence="last")
    assert first.sources["X"].spans == second.base.spans == {"who": iv.Occurrence("cat", -1)}
    assert second.sources["X"].spans == {"who": iv.Occurrence("cat", 1)}
    for occurrence, message in [
        (None, "occurs 2 times .* occurrence='last'"),
        (3, "occurs 2 times .* no occurrence 3"),
        (0, "not an occurrence"),
    ]:
        with pytest.raises(iv.InputError, match=message):
            iv.read_examples([row], model=model, spans="who", occurrence=occurrence)


def test_other_columns_go_to_info_unless_they_would_pass_for_a_variable_s_value():
    row = {
        "base": "a",
        "source": "b",
        "label": "c",
        "Kind ": " pp",
        "depth": 2,
        "X": "",
        "no": None,
    }
    assert iv.read_examples([row | {"X": "1"}])[0].info == {"Kind": "pp", "depth": "2"}
