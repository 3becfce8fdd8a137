"""`intervene patch` with --heads and --method."""

import pytest

import intervene as iv
from intervene.cli import main
from tests.support import helpers
from tests.support.command_errors import error_of
from tests.support.commands import read_rows, rows, save_model, save_rows


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    save_model(folder / "model")
    found = [row | {"label": " cat", "base_label": " dog"} for row in rows(4)]
    found[0] |= {name: f"the {found[0][name]}" for name in ("base", "source")}  # another length
    save_rows(folder / "pairs.csv", found)
    return folder


def patch(folder, out, *more):
    words = ["patch", folder / "model", "--pairs", folder / "pairs.csv", "--out", out]
    return [*map(str, words), "--quiet", "--device=cpu", *more]


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        (["--heads=all"], {}),
        (["--heads=all", "--method=attribution"], {"method": "attribution"}),
        (
            ["--heads=1,3", "--tokens=-2,last", "--component=value_output"],
            {"heads": [1, 3], "token": [-2, -1], "component": "value_output"},
        ),
    ],
)
def test_it_gives_what_the_library_does(folder, tmp_path, capsys, flags, options):
    assert main(patch(folder, tmp_path, *flags)) == 0
    examples = iv.read_examples(folder / "pairs.csv")
    grid = iv.patch_heads(helpers.wrap("gpt2"), examples, progress=False, **options)
    found = read_rows(tmp_path / "results.csv")
    assert [row["head"] for row in found] == grid.columns * 3
    values = [float(row["value"]) for row in found]
    assert values == pytest.approx(grid.values.flatten().tolist(), abs=1e-4)
    assert ("Against exact patching" in capsys.readouterr().out) == ("method" in options)


def test_a_folder_refuses_another_method(folder, tmp_path, capsys):
    assert main(patch(folder, tmp_path, "--tokens=last", "--method=attribution")) == 0
    error = error_of(patch(folder, tmp_path, "--tokens=last"), capsys)
    assert "method (then attribution, now the default)" in error


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--heads=4"], "out of range for 4 heads"),
        (["--heads=all", "--component=mlp_output"], "has no heads"),
        (["--heads=all", "--tokens=who,last"], "or else a single span"),
        (["--heads=all", "--method=attribution", "--metric=accuracy"], "or use --method exact"),
    ],
)
def test_bad_flags_fail_before_the_weights_load(folder, tmp_path, capsys, flags, cause):
    assert cause in error_of(patch(folder, tmp_path, *flags), capsys)


def test_a_folder_keeps_its_gradient(folder, tmp_path):
    results = {}
    for name, flags in ("relp", []), ("plain", ["--gradient=plain"]), ("plain", []):
        argv = patch(folder, tmp_path / name, "--tokens=last", "--method=attribution", *flags)
        assert main(argv) == 0
        written = (tmp_path / name / "results.csv").read_text()
        assert results.setdefault(name, written) == written
    assert results["relp"] != results["plain"]
