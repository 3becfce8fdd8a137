"""`intervene das` with no layers."""

import json

import pytest

import intervene as iv
from intervene.cli import main
from tests.support.commands import das, read_rows, rows, save_model, save_rows


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return save_rows(tmp_path_factory.mktemp("data") / "pairs.csv", rows())


def test_it_locates_and_ends_with_a_map_and_a_verdict(model, pairs, tmp_path, capsys):
    out = tmp_path / "run"
    assert main(das(model, pairs, out, "--no-refit", "--traceback")) == 0
    printed = capsys.readouterr().out
    *_, files, verdict = printed.strip().split("\n\n")
    assert files.startswith(f"The map is {out / 'heatmap.png'}")
    assert verdict.startswith("Verdict: ")
    assert "Train again" not in printed
    screen = read_rows(out / "screen.csv")
    assert {row["component"] for row in screen} >= {"block_output", "mlp_output"}
    (best,) = [row for row in read_rows(out / "results.csv") if row["best"] == "True"]
    for folder in out / "best", out / "natural":
        assert repr(iv.Alignment.from_pretrained(folder).sites[0]) == best["site"]
        assert iv.Audit.from_json(folder / "audit.json").learned.count
    page = (out / "report.html").read_text("utf-8")
    assert '<img class="map"' in page

    assert main(das(model, pairs, out, "--no-refit")) == 0
    assert capsys.readouterr().out == printed
    assert main(das(model, pairs, out, "--layers", "all")) == 1
    assert "one run searches" in capsys.readouterr().err


def test_its_flags_narrow_the_search(model, pairs, tmp_path):
    flags = "--components mlp_output --tokens last,after_difference --ranks 2 --seeds 3,4 --natural"
    assert main(das(model, pairs, tmp_path, *flags.split(), "--no-refit", "--traceback")) == 0
    screen, cells = read_rows(tmp_path / "screen.csv"), read_rows(tmp_path / "results.csv")
    assert {(row["component"], row["token"]) for row in screen} == {
        ("mlp_output", "-1"),
        ("mlp_output", "after_difference"),
    }
    assert {(row["rank"], row["seed"]) for row in cells} == {("2", "3"), ("2", "4")}
    assert (tmp_path / "plain" / "audit.json").exists()


@pytest.mark.parametrize("flags", [["--layers", "all"], ["--methods", "das"]])
def test_a_sweeps_folder_stays_a_sweep(flags, model, pairs, tmp_path):
    assert main(das(model, pairs, tmp_path, *flags, "--no-refit")) == 0
    results = (tmp_path / "results.csv").read_bytes()
    assert "locate" not in json.loads((tmp_path / "run.json").read_text())["settings"]
    assert main(das(model, pairs, tmp_path, "--no-refit")) == 0
    assert (tmp_path / "results.csv").read_bytes() == results
