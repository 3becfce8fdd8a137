"""`intervene steer`, from a file to a vector and a report."""

import itertools
import json

import pytest
import torch

import intervene as iv
from intervene import cli
from intervene.cli.steer import has_word
from tests.support import by_hand, commands, helpers

pytestmark = pytest.mark.filterwarnings("ignore")
PLACES = list(itertools.product(["cat", "dog", "bird", "tree"], ["sat", "ran", "flew"]))


@pytest.fixture
def steer(tmp_path):
    model = commands.save_model(tmp_path / "model", "llama")
    neutral = commands.save_rows(tmp_path / "neutral.csv", [{"text": "the cat sat on the mat"}])

    def run(*flags, places=PLACES):
        rows = [{"Positive": f"{a} {b} red", "Negative": f"{a} {b} blue"} for a, b in places]
        pairs = commands.save_rows(tmp_path / "pairs.csv", rows)
        words = ["steer", model, "--pairs", pairs, "--neutral", neutral, "--out", tmp_path / "out"]
        return cli.main([*map(str, words), "--max-new-tokens", "4", "--quiet", *flags])

    return run


@pytest.mark.parametrize("flags", [[], ["--look-for", "<b>cat,dog"]])
def test_a_run(steer, flags, tmp_path, capsys):
    assert steer("--layers", "1", "--strengths", "-1,1", "--max-damage", "99", *flags) == 0
    out, net = tmp_path / "out", helpers.wrap("llama").net
    rows = commands.read_rows(out / "results.csv")
    best = max(rows, key=lambda row: (float(row["effect"]), -float(row["kl"])))
    assert f"strength {float(best['strength']):g}," in " ".join(capsys.readouterr().out.split())

    # The vector comes from the pairs whose negative prompt was never steered.
    lines = (out / "texts.jsonl").read_text().splitlines()
    steered = {json.loads(line)["prompt"] for line in lines}
    differences = [
        by_hand.read(net, "block_output", 1, f"{a} {b} red")[-1]
        - by_hand.read(net, "block_output", 1, f"{a} {b} blue")[-1]
        for a, b in PLACES
        if f"{a} {b} blue" not in steered
    ]
    assert len(differences) == 8
    (edit,) = iv.Intervention.from_pretrained(out / "best").edits
    torch.testing.assert_close(
        edit.vector.data, torch.stack(differences).mean(0), atol=1e-4, rtol=0
    )
    page = (out / "report.html").read_text()
    assert "a random direction" in page
    assert "<b>" not in page


def test_another_run_is_refused_and_the_same_one_resumes(steer, tmp_path, capsys):
    assert steer("--layers", "1") == 0
    texts = (tmp_path / "out" / "texts.jsonl").read_text()
    assert steer("--layers", "1") == 0
    assert (tmp_path / "out" / "texts.jsonl").read_text() == texts
    assert steer("--layers", "1", places=PLACES[1:]) == 1
    assert "differs in its prompts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "places", "message"),
    [
        ([], PLACES[:5] * 3, "5 distinct negative prompts"),
        (["--chat"], PLACES, "no chat template"),
        (["--positive-column", "good"], PLACES, "no column 'good'"),
    ],
)
def test_bad_input(steer, flags, places, message, capsys):
    assert steer(*flags, places=places) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "word", "is_found"),
    [
        ("made from the leaves", "le", False),
        ("Le thé est chaud", "le", True),
        ("été", "t", False),
        ("tips:\n1.Sleep", "1.", True),
        ("in 2021.", "1.", False),
        ("我很抱歉地说", "抱歉", True),
    ],
)
def test_a_word_is_not_found_inside_another(text, word, is_found):
    assert has_word(text, word) is is_found
