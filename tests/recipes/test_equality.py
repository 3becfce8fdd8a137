"""The hierarchical equality recipe."""

import json

import pytest
import torch

from recipes import tables
from recipes.equality import experiment, task
from recipes.equality.__main__ import main
from recipes.runs import COLUMNS, Run
from tests.support.recipe_results import results


@pytest.mark.parametrize("hypothesis", task.VARIABLES)
def test_labels_follow_from_the_objects(hypothesis):
    train, test = task.examples(hypothesis, [2000, 1000], seed=0)
    kinds = []
    for example in test:
        w, x, y, z = example.base.split(4)
        sources = {name: source.split(4) for name, source in example.sources.items()}
        w = sources["w"][0] if "w" in sources else w
        left = torch.equal(*sources.get("left", (w, x))[:2])
        right = torch.equal(*sources.get("right", (y, z))[-2:])
        assert example.label == (left == right)
        kinds.append([example.label, example.label != example.base_label, left])
    assert torch.tensor(kinds).float().mean(0).tolist() == pytest.approx([0.5] * 3, abs=0.05)
    seen, new = (
        {tuple(x[8:12].tolist()) for e in data for x in (e.base, *e.sources.values())}
        for data in (train, test)
    )
    assert not seen & new


@pytest.mark.slow
def test_the_quick_run_meets_the_paper(tmp_path, capsys):
    main(["--quick", "--out", str(tmp_path)])
    rows = results(tmp_path)
    assert tuple(rows[0])[:8] == COLUMNS
    for width in ("16", "32"):
        iia = {(r["hypothesis"], r["method"]): float(r["iia"]) for r in rows if r["width"] == width}
        assert iia["both", "das"] >= 0.99
        assert iia["both", "das"] > iia["both", "brute_force"]
        assert max(iia["identity", "das"], iia["identity_in_left", "das"]) <= 0.6
    assert "/ 0.73" in capsys.readouterr().out  # the paper's localist figure
    assert {path.name for path in tmp_path.glob("*.png")} == {
        "graph.png",
        "curves.png",
        "angles.png",
    }


@pytest.mark.slow
def test_an_interrupted_run_goes_on_to_the_same_table(tmp_path, monkeypatch):
    monkeypatch.setattr(task, "TASK_INPUTS", 640)
    monkeypatch.setitem(task.TRAININGS, "decay", task.Training(1e-2, 0.1, 64, 20))
    monkeypatch.setattr(experiment, "TEST", 600)
    monkeypatch.setitem(experiment.RANKS, 16, (1,))
    monkeypatch.delitem(experiment.RANKS, 32)
    for name in experiment.BUDGETS:
        monkeypatch.setitem(experiment.BUDGETS, name, experiment.Budget(60, 1, 60, 1e-2))
    options = ["--training", "decay", "--seeds", "5", "--out"]
    main([*options, str(tmp_path / "whole")])

    fits, train = [], experiment.iv.train_das

    def interrupted(*args, **kwargs):
        fits.append(args)
        if len(fits) == 5:
            raise KeyboardInterrupt
        return train(*args, **kwargs)

    monkeypatch.setattr(experiment.iv, "train_das", interrupted)
    with pytest.raises(KeyboardInterrupt):
        main([*options, str(tmp_path / "parts")])
    main([*options, str(tmp_path / "parts")])
    assert len(fits) == 9 + 3  # the table; the timed fit, the audited one and the one that was lost
    assert len(results(tmp_path / "whole")) == 3 * 3 * 3 + 1
    assert results(tmp_path / "parts") == results(tmp_path / "whole")
    assert "Run times" in (tmp_path / "parts" / "tables.md").read_text()
    experiment._examples.cache_clear()


def test_a_folder_belongs_to_one_run(tmp_path):
    Run(tmp_path / "a", {"rate": 1}).step("x", lambda: {"iia": 0.5})
    with pytest.raises(SystemExit, match="whose rate is 1, not 2"):
        Run(tmp_path / "a", {"rate": 2})
    assert json.loads((tmp_path / "a" / "settings.json").read_text()) == {"rate": 1}
    assert Run(tmp_path / "a", {"rate": 1}).step("x", dict)["iia"] == 0.5
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(SystemExit, match="holds something else"):
        Run(tmp_path, {})


def test_a_cell_shows_the_spread_of_seeds():
    rows = [{"seed": s, "iia": iia} for s, iia in [(0, 0.5), (0, 0.7), (1, 0.9), (2, 0.8)]]
    assert tables.cell(rows, 1.0) == "0.90 (0.70 to 0.90) / 1.00"
    assert tables.cell(rows[:1], None) == "0.50"
