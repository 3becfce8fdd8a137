"""Reading tables of pairs: every form gives what the clean one does, or says why not."""

import csv
import io
import json
import re

import datasets
import pandas
import pytest
from hypothesis import given, settings, strategies as st

import intervene as iv
from intervene.data.split import Splitter
from intervene.example_files import records
from tests.support import helpers
from tests.support.example_files import (
    HEADER,
    OBJECTS,
    ROWS,
    lines,
    model_that_says,
    plain,
    read,
    sheet,
)

FORMS = {
    "clean.csv": sheet(),
    "tabs.tsv": sheet(delimiter="\t"),
    "semicolons.csv": sheet(delimiter=";"),
    "sep line.csv": "sep=;\n" + sheet(delimiter=";"),
    "byte-order mark.csv": sheet().encode("utf-8-sig"),
    "utf-16.txt": sheet(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "utf-16 big-endian.csv": ("\ufeff" + sheet()).encode("utf-16-be"),
    "windows-1252.csv": sheet(delimiter=";").encode("cp1252"),
    "crlf.csv": sheet().replace("\n", "\r\n"),
    "cr.csv": sheet().replace("\n", "\r"),
    "all quoted.CSV": sheet(quoting=csv.QUOTE_ALL),
    "no last newline.csv": sheet().rstrip("\n"),
    "headers.csv": sheet([[" Base", "SOURCE ", "Label"], *ROWS]),
    "empty rows.csv": sheet([[], HEADER, ["", "", ""], *ROWS[:2], [], *ROWS[2:], ["", "", ""]]),
    "title.csv": sheet([["Pairs, second try; final", "", ""], [], HEADER, *ROWS]),
    "empty columns.csv": sheet([[*row, "", ""] for row in (HEADER, *ROWS)]),
    "unfilled column.csv": sheet([[*HEADER, "base_label"], *([*row, ""] for row in ROWS)]),
    "index.csv": pandas.DataFrame(OBJECTS).to_csv(),
    "reordered.csv": sheet([row[::-1] for row in (HEADER, *ROWS)]),
    "joined.csv": sheet([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "lines.jsonl": lines(),
    "lines in a.json": "\n" + lines().replace("\n", "\r\n\r\n"),
    "list.json": json.dumps(OBJECTS, indent=2).encode("utf-8-sig"),
    "utf-16.json": json.dumps(OBJECTS, ensure_ascii=False).encode("utf-16"),
    "keys.jsonl": lines([{k.title(): v for k, v in record.items()} for record in OBJECTS]),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "code fence.csv": f"```csv\n{sheet()}```\n",
    "code fence.jsonl": f"```json\n{lines()}```",
    "columns.json": pandas.DataFrame(OBJECTS).to_json(),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_reads_as_the_clean_one(name, tmp_path):
    assert plain(read(tmp_path, FORMS[name], name)) == ROWS


@pytest.mark.parametrize("make", [list, pandas.DataFrame, datasets.Dataset.from_list])
def test_tables_in_memory(make):
    assert plain(iv.read_examples(make(OBJECTS))) == ROWS


cells = st.text(st.sampled_from("ab0 ,;|\t\n\"'é€"), min_size=1, max_size=8).filter(str.strip)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(st.lists(cells, min_size=3, max_size=3), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, delimiter, encoding):
    content = sheet([HEADER, *rows], delimiter=delimiter, lineterminator="\r\n").encode(encoding)
    assert plain(read(tmp_path_factory.getbasetemp(), content)) == rows


def test_numbers_in_json_stay_as_written(tmp_path):
    (example,) = read(tmp_path, '{"base": 1.50, "source": 1e3, "label": true}', "a.jsonl")
    assert plain([example]) == [["1.50", "1e3", "true"]]


def test_several_variables_and_other_names(tmp_path):
    text = "prompt,source_Verb,source_noun,answer,was\na,b,,c,d\ne,f,g,h,i\n"
    names = {"base": "prompt", "label": "Answer", "base_label": "was"}
    assert read(tmp_path, text, columns=names) == [
        iv.Example("a", {"Verb": "b"}, "c", base_label="d"),
        iv.Example("e", {"Verb": "f", "noun": "g"}, "h", base_label="i"),
    ]


def test_span_columns(tmp_path):
    text = "base,source,label,base_who,source_who,verb\na cat sat,the big dog sat,no,cat,dog,sat\n"
    (example,) = read(tmp_path, text, spans=["who", "verb"])
    assert example.base.spans == {"who": "cat", "verb": "sat"}
    assert example.sources["X"].spans == {"who": "dog", "verb": "sat"}


def test_what_is_left_out_or_guessed_is_logged(tmp_path, caplog):
    read(tmp_path, "base,source,label,note\né ,b,c,d\nbase,source,label,note\n".encode("cp1252"))
    for told in ("Windows-1252", "or answers: 'note'", "Row 3 .* repeats", "Spaces .* in row 2"):
        assert re.search(told, caplog.text)


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (sheet([HEADER, [["a", "b"], "c", "d"]]), "a sentence pair, in row 2"),
        (sheet([HEADER, ["a", "b", ["c", "d"]]]), "several right answers, in row 2"),
        ("base,source_a,source_id,label\na,b,0,c\n", "variables .* are 'a', 'id'"),
    ],
)
def test_a_likely_slip_is_pointed_out(tmp_path, caplog, content, told):
    read(tmp_path, content)
    assert re.search(told, caplog.text)


def test_answer_space_is_not_any_true_value():
    with pytest.raises(iv.InputError, match="True, False or None"):
        iv.read_examples(OBJECTS, model=helpers.wrap("gpt2"), answer_space="no")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "base,source,label\n", "a header, but no rows"),
        ("a.csv", "base,source,answer\na,b,c\n", "no column 'label'. Its columns are .*'answer'"),
        ("a.csv", "base,source,label,Label\na,b,c,d\n", "'label' twice"),
        ("a.csv", 'title\n\nbase,source,label\n"a\nb",c,d\ne, ,f\n', "'source' is empty in row 5"),
        ("a.csv", "base,source,label\na,b\n", "'label' is empty in row 2"),
        ("a.csv", "base,source,label\na,b,c\nwell, then,b,c\n", "Row 3 .* more cells"),
        ("a.csv", 'base,source,label\na,b,c\n"open,b,c\nd,e,f\n', "Row 3 .* cannot be read"),
        ("a.csv", "base,source_a,source_b,label\nx,,,y\n", "'source_a' is empty in row 2"),
        ("a.tsv", 'base\tsource\tlabel\n"Hi\tb\tc\n5"\tg\th\n', "Row 2 .* a stray quotation"),
        ("a.xlsx", b"PK\x03\x04\x14\0\0\0\x08\0", "cannot be opened as an Excel workbook"),
        ("a.jsonl", lines() + '{"base": "a", "sou', "from line 5 on"),
        ("a.jsonl", lines() + '{"base": "a", "label": "b"}', "'source' is empty in line 5"),
        ("a.json", '[{"base": {"a": 1}, "source": "b", "label": "c"}]', "entry 1 .* not text"),
        ("a.json", "[1]", "entry 1 .* must map columns"),
    ],
)
def test_a_bad_file_names_the_row_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(iv.InputError, match=message):
        read(tmp_path, content, name)


def test_a_missing_or_huge_file(tmp_path, monkeypatch):
    with pytest.raises(iv.InputError, match="cannot be read: No such file"):
        iv.read_examples(tmp_path / "none.csv")
    monkeypatch.setattr(records, "MOST_BYTES", 50)
    with pytest.raises(iv.InputError, match="over the limit"):
        read(tmp_path, sheet())


def test_what_pandas_lost_is_an_error():
    with pytest.raises(iv.InputError, match="index 1.*keep_default_na"):
        iv.read_examples(pandas.read_csv(io.StringIO(sheet())).assign(label="a"))


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["a cat", "cat " * 30, "no", "cat"], "the source of 'X' in row 3 .* has 3\\d tokens"),
        (["a dog", "a cat", "no", "cat"], "the base in row 3 .*'cat' is not in"),
    ],
)
def test_rows_are_checked_against_the_model(tmp_path, family, row, message):
    text = sheet([[*HEADER, "who"], ["a cat", "the cat", "no", "cat"], row])
    spans = ["who"] if row[0] == "a dog" else []
    with pytest.raises(iv.InterveneError, match=message):
        read(tmp_path, text, model=helpers.wrap(family), spans=spans)


def test_classes_by_name_or_number(tmp_path):
    model, rows = helpers.wrap("bert"), [["a", "a", x] for x in ("yes", "NEVER ", "2", "4.0")]
    assert [e.label for e in read(tmp_path, sheet([HEADER, *rows]), model=model)] == [1, 3, 2, 4]
    with pytest.raises(iv.InputError, match="label in row 6 .* '5', which is not a class"):
        read(tmp_path, sheet([HEADER, *rows, ["a", "a", "5"]]), model=model)


def test_a_data_set_s_classes_go_by_name():
    data = datasets.Dataset.from_list([{"base": "a", "source": "a", "label": 0}])
    data = data.cast_column("label", datasets.ClassLabel(names=["maybe", "no"]))
    assert iv.read_examples(data.with_format("torch"), model=helpers.wrap("bert"))[0].label == 2


@pytest.mark.parametrize(
    ("token", "forced", "label", "told"),
    [
        ("Ġb", None, " b", "A space was put before 2 answers .* the model prefers in 2 of the 2"),
        ("b", None, "b", "No space was put .* the model prefers"),
        ("b", True, " b", "A space was put .* as asked"),
        ("Ġb", False, "b", "No space was put .* as asked"),
    ],
)
def test_the_model_settles_the_leading_space(tmp_path, caplog, token, forced, label, told):
    text = "base,source,label,base_label\na:,aa:,b,b\n"
    (example,) = read(tmp_path, text, model=model_that_says(token), answer_space=forced)
    assert example.label == example.base_label == label
    assert re.search(told, caplog.text)


@pytest.mark.parametrize("has_model", [False, True])
def test_an_answer_that_is_to_have_no_space_is_scored_with_none(tmp_path, has_model):
    model = model_that_says("Ġb")
    found = read(
        tmp_path, "base,label\na:,b\n", model=model if has_model else None, answer_space=False
    )
    assert iv.evaluate(model, None, found, progress=False).value == 0
    assert iv.evaluate(model, None, read(tmp_path, "base,label\na:,b\n"), progress=False).value == 1


def test_a_space_that_is_there_stays(tmp_path, caplog):
    (example,) = read(tmp_path, "base,source,label\na:,aa:, b\n", model=model_that_says("b"))
    assert example.label == " b"
    assert not caplog.text


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), min_size=1, max_size=60))
def test_a_split_shares_no_input(links):
    examples = [iv.Example(f"p{a}", {"X": f"P{b} "}, at) for at, (a, b) in enumerate(links)]
    splitter = Splitter(examples)
    whole = splitter.by_component(0.2)
    assert whole is None or sorted(e.label for e in (*whole[0], *whole[1])) == [*range(len(links))]
    for sides in filter(None, (whole, splitter.by_input(0.2))):
        rest, held = ({n for e in side for n in links[e.label]} for side in sides)
        assert rest
        assert held
        assert not rest & held


def test_linked_rows_are_cut_with_little_loss():
    chain = Splitter([iv.Example(f"p{n}", {"X": f"p{n + 1}"}, 0) for n in range(101)])
    assert chain.by_component(0.2) is None
    assert [*map(len, chain.by_input(0.2))] == [80, 20]
