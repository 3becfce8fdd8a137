"""What a cell of a table becomes: missing values, numbers, token ids, and files of other kinds."""

import csv
import decimal
import gzip
import io
import json
import unicodedata
import zipfile

import datasets
import numpy as np
import pandas
import pytest
import torch
import transformers

import intervene as iv
from tests.support import helpers, zoo
from tests.support.example_files import HEADER, OBJECTS, model_that_says, read, sheet


def table(*labels):
    return [{"base": "a cat", "source": "a dog", "label": label} for label in labels]


def labels(source, **options):
    return [example.label for example in iv.read_examples(source, **options)]


def column(*cells):
    return sheet([HEADER, *(["a cat", "a dog", cell] for cell in cells)])


@pytest.mark.parametrize("make", [list, pandas.DataFrame])
@pytest.mark.parametrize(
    "gap", [None, np.nan, np.float32("nan"), pandas.NA, pandas.NaT, torch.tensor(np.nan)], ids=repr
)
def test_every_missing_value_is_an_empty_cell(make, gap):
    full = {"base": "a", "source_verb": "b", "source_noun": "c", "label": "d"}
    found = iv.read_examples(make([full, dict.fromkeys(full, gap), full | {"source_verb": gap}]))
    assert [e.sources for e in found] == [{"verb": "b", "noun": "c"}, {"noun": "c"}]
    with pytest.raises(iv.InputError, match="'label' is empty"):
        iv.read_examples(make(table("a", gap)))


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (np.uint8(3), "3"),
        (torch.tensor(3), "3"),
        (np.array(3), "3"),
        (np.True_, "True"),
        (np.str_("cat"), "cat"),
        (np.float32(0.1), "0.1"),
        (-12.0, "-12"),
        (0.00001, "0.00001"),
        (decimal.Decimal("1.50"), "1.50"),
    ],
)
def test_a_scalar_is_written_as_a_person_would(cell, text):
    assert labels(table(cell)) == [text]


@pytest.mark.parametrize(
    "dtype", ["float64", "float32", "Int64", "Float32", "int64[pyarrow]", "category", "string"]
)
def test_an_empty_row_leaves_whole_numbers_whole(dtype):
    text = io.StringIO("base,source,label\na,b,12\n,,\nc,d,40\n")
    assert labels(pandas.read_csv(text, dtype={"label": dtype})) == ["12", "40"]


def test_floats_keep_their_digits_and_get_a_note(caplog):
    frame = pandas.DataFrame(table(4.0, 0.3)).astype({"label": "float32"})
    assert labels(frame) == labels(datasets.Dataset.from_pandas(frame)) == ["4", "0.3"]
    assert "the float 4.0, and was read as '4'" in caplog.text


@pytest.mark.parametrize(
    "view",
    [
        lambda data: data.with_format("numpy"),
        lambda data: data.with_format("pandas"),
        lambda data: data.to_iterable_dataset().with_format("torch"),
    ],
)
def test_the_classes_of_a_data_set(view):
    def data(*classes):
        names = datasets.ClassLabel(names=["yes", "no"])
        return view(datasets.Dataset.from_list(table(*classes)).cast_column("label", names))

    assert labels(data(1, 0)) == ["no", "yes"]
    with pytest.raises(iv.InputError, match="row 1 .* -1 means that a row has no label"):
        labels(data(1, -1))


def test_a_data_set_s_transform_is_applied():
    data = datasets.Dataset.from_list(table("cat")).with_transform(
        lambda batch: batch | {"base": [f"Q: {text}" for text in batch["base"]]}
    )
    assert iv.read_examples(data)[0].base == "Q: a cat"


def test_token_ids_in_each_form(tmp_path, caplog):
    options = {"labels_are_ids": True, "model": helpers.wrap("gpt2")}
    found = read(tmp_path, column(0, "7.0", "[5, 6]", "[ 5 16]"), **options)
    assert [e.label for e in found] == [0, 7, [5, 6], [5, 16]]
    found = read(tmp_path, json.dumps(table(0, [7], [5, 6])), "a.json", **options)
    assert [e.label for e in found] == [0, 7, [5, 6]]
    assert labels(table(7.0, np.array([5, 6])), labels_are_ids=True) == [7, [5, 6]]
    assert caplog.text.count("is one answer of several tokens") == len(caplog.records) == 3


@pytest.mark.parametrize(
    ("family", "cell", "message"),
    [
        *(("gpt2", x, "row 0 .* not a token id") for x in ("cat", -100, 1.5, "1,000", True, [])),
        ("gpt2", [5, len(zoo.WORDS)], f"row 0 .* ids go up to {len(zoo.WORDS) - 1}"),
        ("bert", 1, "the model is a classifier"),
    ],
)
def test_what_is_not_a_token_id(family, cell, message):
    with pytest.raises(iv.InputError, match=message):
        labels(table(cell), model=helpers.wrap(family), labels_are_ids=True)


def test_lists_of_numbers_are_not_text(tmp_path):
    with pytest.raises(iv.InputError, match="list of numbers. .*labels_are_ids=True"):
        labels(table([5, 6]))
    (example,) = read(tmp_path, json.dumps([OBJECTS[0] | {"base": [5, 6]}]), "a.json")
    assert example.base.tolist() == [5, 6]


@pytest.mark.parametrize(
    ("family", "cells", "count"),
    [
        (None, [6, 7], 1),
        ("gpt2", [6, 7], 1),
        ("gpt2", [" 6", " 7"], 0),
        ("gpt2", [6, "cat"], 0),
        ("bert", [0, 1], 0),
    ],
)
def test_one_note_where_labels_may_be_ids(family, cells, count, caplog):
    labels(table(*cells), model=family and helpers.wrap(family))
    assert caplog.text.count("--labels-are-ids") == count


@pytest.mark.parametrize(
    ("cell", "told"),
    [
        *(
            (cell, f"{cell!r} were kept as written, in row 3")
            for cell in ("7.0", "2,500", "2.500", "0,5", "1E+03", "\u22127", "(7)", "#REF!", "nan")
        ),
        ("ZOË", "is another answer than 'Zoë'"),
        ("Zoë.", "is another answer than 'Zoë'"),
        (unicodedata.normalize("NFD", "é"), "NFC, was kept as written, in row 3"),
    ],
)
def test_an_answer_that_may_have_been_rewritten_stays_with_a_note(tmp_path, caplog, cell, told):
    assert read(tmp_path, column("Zoë", cell))[1].label == cell
    assert told in caplog.text


def test_plain_answers_get_no_note(tmp_path, caplog):
    read(tmp_path, column("Zoë", " Zoë", "-7", "1.25", "2500", "3:30", ".", "..."))
    assert not caplog.text


def test_spaces_after_only_some_delimiters(tmp_path, caplog):
    assert read(tmp_path, 'base, source, label\n"a, b","c, d", e\n')[0].label == " e"
    assert "Spaces at the start of a cell were kept" in caplog.text


def test_a_long_cell_is_read(tmp_path):
    limit = csv.field_size_limit()
    assert read(tmp_path, column("x" * (limit + 1)))[0].label == "x" * (limit + 1)
    with pytest.raises(iv.InputError, match="Row 2 .* must end with a quotation mark"):
        read(tmp_path, 'base,source,label\n"' + "a,b,c\n" * limit)
    assert csv.field_size_limit() == limit


def zipped():
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr("content.xml", "<sheet/>")
    return stream.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.XLSX", zipped, "cannot be opened as an Excel workbook"),
        ("a.xls", lambda: bytes.fromhex("d0cf11e0a1b11ae1") + bytes(16), "an Excel workbook"),
        ("a.ods", zipped, "an OpenDocument workbook"),
        ("a.csv", zipped, "a workbook or a zip archive"),
        ("a.parquet", lambda: pandas.DataFrame(OBJECTS).to_parquet()[:-9], "not a whole Parquet"),
        ("a.csv.gz", lambda: gzip.compress(sheet().encode()), "compressed file.* Unpack"),
        ("a.csv", lambda: column("b", "c@").replace("@", "\0"), "NUL character in line 3"),
        ("a.csv", lambda: sheet().encode("utf-16-le"), "UTF-16 with a byte-order mark"),
    ],
)
def test_a_file_of_another_kind_is_named(tmp_path, caplog, name, content, message):
    with pytest.raises(iv.InputError, match=message):
        read(tmp_path, content(), name)
    assert not caplog.text


def test_text_under_a_workbook_s_name_is_read(tmp_path):
    assert read(tmp_path, column("b"), "export.xls")[0].label == "b"


def test_a_model_with_no_head_is_not_called_a_classifier():
    net = transformers.BertModel(zoo.build("bert").config)
    with pytest.raises(iv.InputError, match="BertModel has no head"):
        labels(table("cat"), model=iv.IntervenableModel(net, tokenizer=zoo.tokenizer()))


def test_a_masked_language_model_s_answers_stand_for_the_mask(caplog):
    tokenizer = zoo.tokenizer(mask_token="[MASK]")
    net = transformers.BertForMaskedLM(zoo.build("bert", vocab_size=len(tokenizer)).config).eval()
    model = iv.IntervenableModel(net, tokenizer=tokenizer)
    rows = [{"base": "the [MASK] sat", "source": "a [MASK] ran", "label": "cat"}]
    (example,) = found = iv.read_examples(rows, model=model, choices="cat|dog")
    assert (example.label, example.choices, caplog.text) == ("cat", ["cat", "dog"], "")
    chances = net(**tokenizer(example.base, return_tensors="pt")).logits[0, 1].softmax(-1)
    result = iv.evaluate(model, None, found, metric="probability", progress=False)
    assert result.value == pytest.approx(chances[zoo.WORDS.index("cat")].item(), abs=1e-6)
    with pytest.raises(iv.InputError, match="row 0 .* has 0 mask tokens"):
        labels(table("cat"), model=model)


def test_the_mask_s_answer_gets_a_space_where_that_is_another_token():
    tokenizer = model_that_says("b").tokenizer
    tokenizer.add_special_tokens({"mask_token": "<mask>"})
    net = transformers.RobertaForMaskedLM(zoo.build("roberta").config)
    net.get_output_embeddings().bias.data[tokenizer.vocab["Ġb"]] = 50
    rows = [{"base": "a <mask>:", "source": "aa <mask>:", "label": "b"}]
    assert labels(rows, model=iv.IntervenableModel(net, tokenizer=tokenizer)) == [" b"]


class LastLogits(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, input_ids, attention_mask=None, token_type_ids=None):
        return self.net(input_ids).logits[:, -1]


def test_a_plain_module_takes_answers_or_indices():
    inner = model_that_says("Ġb")
    model = iv.IntervenableModel(LastLogits(inner.net), tokenizer=inner.tokenizer)

    def found(*cells):
        return labels([{"base": "a:", "source": "a:", "label": x} for x in cells], model=model)

    assert found("b", " b") == [" b", " b"]
    assert found("1", 4) == [1, 4]
    with pytest.raises(iv.InputError, match="row 2 .* not a class"):
        found("1", "0", "b")
    # The output has room for one token, and " a" is two.
    assert found("a") == ["a"]
