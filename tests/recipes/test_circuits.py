"""The circuits recipe, on a tiny model and a few words of our own, and its benchmark."""

import hashlib
import re
from dataclasses import replace

import pytest
import torch

from benchmarks import circuits as benchmark
from recipes.circuits import tasks
from recipes.circuits.__main__ import main
from recipes.mib import task as mib
from tests.support import zoo
from tests.support.mib_words import write_words

YEARS = [f"{year:02}" for year in range(100)]
ROWS = "clean,corrupted,label\n" + "".join(f"the {y} and,the 01 and,{y}\n" for y in (7, 52, 98))
ROWS = ROWS.replace("the 7", "the 07")


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = zoo.tokenizer(bos_token="[CLS]")
    tokenizer.add_tokens(YEARS[::-1])
    return tokenizer


def test_the_metric_of_greater_than(tokenizer):
    logits, ids = torch.randn(2, len(tokenizer)), tokenizer.convert_tokens_to_ids(YEARS)
    chances = logits.softmax(1)[:, ids]
    expected = [
        row[y + 1 :].sum() - row[: y + 1].sum() for row, y in zip(chances, (7, 52), strict=True)
    ]
    found = tasks.later_years(tokenizer)(logits, torch.tensor([ids[7], ids[52]]))
    torch.testing.assert_close(found, torch.stack(expected))


@pytest.mark.slow
def test_it_runs_and_resumes(tokenizer, tmp_path, monkeypatch):
    zoo.build("gpt2", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / (name := "greater_than_data.csv")).write_text(ROWS)
    sums = {name: hashlib.sha256(ROWS.encode()).hexdigest()}
    monkeypatch.setattr(tasks, "YEARS", replace(tasks.YEARS, sha256=sums))
    monkeypatch.setattr(mib, "FILES", write_words(tmp_path))
    first = tasks.greater_than(tmp_path, tokenizer)[0]
    assert (first.base, tokenizer.decode(first.label)) == ("[CLS]the 07 and", "07")
    for example in tasks.indirect_objects(tmp_path, tokenizer, (4, 4), 0)[0]:
        source = example.sources["repeated"].replace("]", " ").split()
        assert source.count(example.base_label.strip()) > source.count(example.label.strip())

    argv = ["--model", tmp_path / "model", "--out", tmp_path / "out", "--quick", "--only", "ioi"]
    argv = [*map(str, [*argv, "greater-than", "--ioi-data", tmp_path, "--years-data", tmp_path])]
    main(argv)
    text = (tmp_path / "out" / "tables.md").read_text()
    assert "The model has 262 edges" in text
    assert re.search(r"EAP-IG, 200 edges +\| -?\d\.\d{4} +\| 0\.7449", text)
    assert len([*(tmp_path / "out").glob("*.png")]) == 3
    monkeypatch.setattr("intervene.patch_edges", None)
    monkeypatch.setattr("intervene.Circuit.curve", None)
    main(argv)
    assert (tmp_path / "out" / "tables.md").read_text() == text


@pytest.mark.slow
@pytest.mark.pretrained
def test_the_direction_in_gpt2(tmp_path):
    main(["--only", "direction", "--quick", "--out", str(tmp_path)])
    assert "| S-inhibition |" in (tmp_path / "tables.md").read_text()


@pytest.mark.slow
def test_the_benchmark(capsys):
    assert benchmark.main(["--tiny", "--pairs", "4"]) == 0
    assert "edges by EAP" in capsys.readouterr().out
