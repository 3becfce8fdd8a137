"""Choices, labels with several forms and the values of variables, as people write them."""

import json

import numpy as np
import pandas
import pytest

import intervene as iv
from tests.support import helpers
from tests.support.example_files import HEADER, model_that_says, read, sheet

NAMED = {"columns": {"choices": "choices"}}


def row(label=" is", **more):
    return {"base": "a cat", "source": "a dog", "label": label} | more


@pytest.mark.parametrize(
    "cell",
    [
        "is|are",
        " is| are",
        "is | are",
        "is, are",
        "is,are,",
        " is, are",
        "is;are",
        "is / are",
        "is are",
        "is\nare",
        "[is, are]",
        "{is,are}",
        '" is", " are"',
        json.dumps(["is", "are"]),
        json.dumps([" is", " are"]),
        str([" is", " are"]),
        str((" is", " are")),
        str(np.array([" is", " are"])),
    ],
)
def test_each_way_to_write_a_list(tmp_path, cell):
    text = sheet([[*HEADER, "Choices"], ["a", "b", " is", cell]])
    assert read(tmp_path, text, **NAMED)[0].choices == [" is", " are"]
    assert iv.read_examples([row()], choices=cell)[0].choices == [" is", " are"]


@pytest.mark.parametrize(
    ("cell", "choices"),
    [
        ("1,000|2,000", ["1,000", "2,000"]),
        ("1/2, 1/3", ["1/2", "1/3"]),
        ("New York, Rome", ["New York", "Rome"]),
        ("[1.50, 2]", ["1.50", "2"]),
        ("isn't|aren't", ["isn't", "aren't"]),
        (str([" a, b", "n't"]), [" a, b", "n't"]),
    ],
)
def test_a_separator_inside_a_choice_stays(cell, choices):
    assert iv.read_examples([row(choices[0], choices=cell)], **NAMED)[0].choices == choices


def test_real_lists_and_a_column_for_each_choice(tmp_path):
    rows = [row(choices=[" is", " are"])]
    for found in (
        read(tmp_path, json.dumps(rows), "a.json", **NAMED),
        iv.read_examples(pandas.DataFrame([row(choices=np.array([" is", " are"]))]), **NAMED),
        iv.read_examples([row(choice_a="is", choice_b="are", choice_c="")], **NAMED),
        iv.read_examples([row(option1="is", option2="are")], columns={"choices": "option"}),
        iv.read_examples([row(verbs="is|are")], columns={"choices": "verbs"}),
        iv.read_examples([row(choices="is|was")], choices=["is", "are"]),
    ):
        assert found[0].choices == [" is", " are"]


@pytest.mark.parametrize(("token", "space"), [("Ġb", " "), ("b", "")])
def test_choices_get_the_space_that_labels_do(token, space):
    rows = [{"base": "a:", "source": "aa:", "label": ["b", "bb"], "choices": "b|a"}]
    (example,) = iv.read_examples(rows, model=model_that_says(token), **NAMED)
    assert example.label == iv.AnyOf(f"{space}b", f"{space}bb")
    assert example.choices == [f"{space}b", f"{space}a"]


def test_a_label_gets_the_space_that_its_choice_has():
    (example,) = iv.read_examples([row("is", base_label="are")], choices=[" is", " are"])
    assert (example.label, example.base_label) == (" is", " are")


def test_classes_and_token_ids():
    (example,) = iv.read_examples(
        [row("yes", choices="No|yes")], model=helpers.wrap("bert"), **NAMED
    )
    assert (example.label, example.choices) == (1, [0, 1])
    options = {"model": helpers.wrap("gpt2"), "labels_are_ids": True}
    assert iv.read_examples([row(6, choices="[6, [5, 7]]")], **options, **NAMED)[0].choices == [
        6,
        [5, 7],
    ]
    with pytest.raises(iv.InputError, match="token id 99"):
        iv.read_examples([row(6)], choices="6,99", **options)


def test_a_list_of_texts_is_any_of_them(tmp_path):
    rows = [row([" USA", " US"], choices=[["USA", "US"], "Peru"])]
    (example,) = read(tmp_path, json.dumps(rows), "a.json", **NAMED)
    assert example.label == iv.AnyOf(" USA", " US")
    assert example.choices == [example.label, " Peru"]


def test_a_column_that_is_not_named_stays_unused(caplog):
    assert iv.read_examples([row(choices="is|are")])[0].choices is None
    assert "or answers: 'choices'" in caplog.text


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        (row(" was", choices="is|are"), {}, "label in row 1 .* ' was', which is not among"),
        (row(choices=""), {}, "'choices' is empty in row 1"),
        (row(choices="is"), {}, "'choices' in row 1 .* two answers or more"),
        (row(choices="is|is"), {}, "has 'is' twice"),
        (row(choices=["is", None]), {}, "has None, which is not an answer"),
        (row(), {"columns": {"choices": "verbs"}}, "no column 'verbs'"),
        (row(), {"columns": {"choices": "choices"}, "choices": "is|are"}, "Give either choices"),
    ],
)
def test_bad_choices_name_the_row(second, options, message):
    with pytest.raises(iv.InputError, match=message):
        iv.read_examples([row(choices="is|are"), second], **NAMED | options)


def test_the_values_of_variables():
    (example,) = iv.read_examples([row(base_value="one", source_value="many ")])
    assert (example.sources, example.info) == ({"X": "a dog"}, {"X": "one", "source_X": "many"})
    cells = {"source_a": "p", "source_b": "q", "base_b_value": 1, "source_b_value": 2}
    (example,) = iv.read_examples([{"base": "o", "label": "l"} | cells])
    assert (example.sources, example.info) == ({"a": "p", "b": "q"}, {"b": "1", "source_b": "2"})
