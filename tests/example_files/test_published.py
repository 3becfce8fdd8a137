"""Files as other projects publish them: with no source, and with lists of answers."""

import json

import pandas
import pytest

import intervene as iv
from intervene.cli import main
from tests.support import helpers
from tests.support.example_files import HEADER, read, sheet


@pytest.mark.parametrize(
    ("row", "columns", "info"),
    [
        ({"base": "a", "label": "b"}, None, {}),
        ({"q": "a", "note": "", "answer": "b"}, {"base": "q", "label": "answer"}, {}),
        ({"source": "a", "target": "b"}, {"base": "source", "label": "target"}, {}),
        ({"base": "a", "label": "b", "source": "web"}, {"source": None}, {"source": "web"}),
    ],
)
@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_prompts_and_answers_with_no_source(tmp_path, name, row, columns, info):
    content = json.dumps([row]) if name == "a.json" else sheet([[*row], row.values()])
    assert read(tmp_path, content, name, columns=columns) == [iv.Example("a", {}, "b", info=info)]


def test_examples_with_no_source_are_scored_but_not_swapped():
    model = helpers.wrap("gpt2")
    found = iv.read_examples([{"base": "the cat", "label": " sat"}], model=model)
    scores = [
        iv.evaluate(model, None, examples, metric="probability", progress=False).value
        for examples in (found, [iv.Example("the cat", {}, " sat")])
    ]
    assert scores[0] == scores[1]
    alignment = helpers.align(iv.Site("block_output", layer=0, token=-1))
    with pytest.raises(iv.InputError, match="source|swap"):
        iv.train_das(model, alignment, found, progress=False)
    with pytest.raises(iv.InputError, match="no column 'other'"):
        iv.read_examples([{"base": "a", "label": "b"}], columns={"source": "other"})


def test_a_command_needs_a_source(tmp_path, capsys):
    helpers.wrap("gpt2").net.config.save_pretrained(tmp_path)
    (file := tmp_path / "a.csv").write_text("base,label\na,b\n")
    assert main(["patch", str(tmp_path), "--pairs", str(file), "--out", str(tmp_path / "o")]) == 1
    assert "no column 'source'" in capsys.readouterr().err


@pytest.mark.parametrize("cell", ['["01", " b"]', "['01', ' b']", "['01' ' b']", "('01', ' b')"])
def test_a_list_of_answers_in_a_format_with_no_lists(tmp_path, cell):
    rows = [dict(zip(HEADER, ["a", "b", cell], strict=True))]
    content = sheet([HEADER, rows[0].values()])
    assert read(tmp_path, content)[0].label == iv.AnyOf("01", " b")
    assert iv.read_examples(pandas.DataFrame(rows))[0].label == iv.AnyOf("01", " b")
    assert read(tmp_path, content, label_lists="text")[0].label == cell
    assert read(tmp_path, json.dumps(rows), "a.json")[0].label == cell


@pytest.mark.parametrize("cell", ["(A)", "[MASK]", "(1, 2)", "()", "[]", '[{"a": 1}]', "[a, b]"])
def test_other_answers_in_brackets_are_text(tmp_path, cell):
    assert read(tmp_path, sheet([HEADER, ["a", "b", cell]]))[0].label == cell


def test_pairs_and_conversations_survive_a_csv_file(tmp_path):
    chat = [{"role": "user", "content": "It's me"}]
    rows = [{"base": ["a", "b"], "source": chat, "label": "c"}]
    assert read(tmp_path, pandas.DataFrame(rows).to_csv(index=False)) == iv.read_examples(rows)


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_a_list_of_numbers_is_not_guessed_at(tmp_path, name):
    def label(cell, column="good", **options):
        row = {"base": "a", column: cell}
        content = json.dumps([row]) if name == "a.json" else sheet([[*row], row.values()])
        return read(tmp_path, content, name, columns={"label": column}, **options)[0].label

    for are_ids in (False, True):
        with pytest.raises(iv.InputError, match="'good' in .* label_lists='alternatives'"):
            label([62, 63], labels_are_ids=are_ids)
    assert label([62, 63], label_lists="alternatives") == iv.AnyOf("62", "63")
    assert label([62, 63], labels_are_ids=True, label_lists="alternatives") == iv.AnyOf(62, 63)
    assert label([62, 63], labels_are_ids=True, label_lists="sequence") == [62, 63]
    assert label([[62], [63, 7]], labels_are_ids=True) == iv.AnyOf(62, [63, 7])
    assert label([62, 63], "answers_idx", labels_are_ids=True) == iv.AnyOf(62, 63)
    assert label([62, 63], "answer_ids", labels_are_ids=True) == [62, 63]
    assert label([62], labels_are_ids=True) == 62
    for wrong in ("sequence", "any"):
        with pytest.raises(iv.InputError, match="label_lists"):
            label([62, 63], label_lists=wrong)


def test_a_command_takes_label_lists(tmp_path, capsys):
    helpers.wrap("gpt2").net.config.save_pretrained(tmp_path)
    (file := tmp_path / "a.csv").write_text("base,source,label\na,b,c\n")
    flags = ["--pairs", str(file), "--out", str(tmp_path / "o"), "--label-lists", "sequence"]
    assert main(["patch", str(tmp_path), *flags]) == 1
    assert "--label-lists sequence needs --labels-are-ids" in capsys.readouterr().err


def test_the_probabilities_of_alternative_ids_add_up():
    model = helpers.wrap("gpt2")
    rows = [{"base": [4, 5], "label": [6, 7]}]
    found = iv.read_examples(rows, model=model, labels_are_ids=True, label_lists="alternatives")
    expected = model.net(found[0].base[None]).logits[0, -1].softmax(0)[6:8].sum().item()
    result = iv.evaluate(model, None, found, metric="probability", progress=False)
    assert result.value == pytest.approx(expected, abs=1e-6)
