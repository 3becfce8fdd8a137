"""The study that compares `locate` with exhaustive sweeps."""

import json

import pytest
import torch

import intervene as iv
from recipes.locate import __main__ as recipe, study
from recipes.locate.tasks import Task


def sign_of_the_first_input(files):
    net = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(4, 2, bias=False))
    net[1].weight.data = torch.tensor([[-3.0, 0, 0, 0], [3, 0, 0, 0]])
    pairs = torch.randn(300, 2, 4, generator=torch.Generator().manual_seed(0))
    examples = [iv.Example(base, {"X": source}, int(source[0] > 0)) for base, source in pairs]
    splits = examples[:200], examples[200:240], examples[240:]
    grid = {"sites": [iv.Site.module("0")], "ranks": [1, 2]}
    return Task(iv.IntervenableModel(net), *splits, {"lr": 0.1, "progress": False}, grid)


@pytest.mark.parametrize(("lead", "word"), [(0.02, "yes"), (0.04, "**no**")])
def test_the_table_says_whether_the_search_came_near_the_sweep(lead, word, tmp_path, monkeypatch):
    monkeypatch.setattr(recipe, "TASKS", {"sentiment": sign_of_the_first_input})
    monkeypatch.setattr(study, "SEEDS", 2)
    recipe.main(["--out", str(tmp_path)])
    steps = {file.stem: json.loads(file.read_text()) for file in (tmp_path / "steps").iterdir()}
    found, sweep = steps["locate-sentiment"], steps["sweep-sentiment"]
    assert (found["component"], found["rank"]) == ("0", 1)
    assert found["score"] > 0.9
    assert len(steps["natural-sentiment"]["scores"]) == 2

    for cell in sweep["cells"]:
        cell["score"] = found["score"] + lead
    (tmp_path / "steps/sweep-sentiment.json").write_text(json.dumps(sweep))
    recipe.main(["--out", str(tmp_path)])
    row = (tmp_path / "tables.md").read_text().splitlines()[2]
    assert row.split("|")[-2].strip() == word
