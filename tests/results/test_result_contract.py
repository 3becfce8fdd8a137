"""Every analysis gives a result that prints, tabulates, flags and breaks down in one way."""

import csv
import functools
import pickle
from dataclasses import dataclass

import pytest
import torch
from bs4 import BeautifulSoup

import intervene as iv
from intervene.results.base import AnalysisResult
from intervene.results.flags import Flag
from tests.support.analyses import ANALYSES, EXAMPLES

ROWS = torch.rand(20, 2, generator=torch.Generator().manual_seed(0))
EFFECTS = {
    "site_ace": ANALYSES["site_ace"],
    "measure_effects": lambda **_: iv.measure_effects(lambda x: x.sum(1, keepdim=True), ROWS, 0),
    "sequence_ace": lambda **_: iv.sequence_ace(lambda x: x.sum(1), ROWS.view(10, 2, 2)),
}
PARTS = {"screen": lambda **_: result_of("locate").screen}
PARTS["overlap"] = lambda **_: iv.overlap(*(iv.Rotation(8, {"X": 2}, seed=n) for n in (0, 1)))
# The three that are left out give tensors, examples and an intervention.
NAMES = (ANALYSES | EFFECTS | PARTS).keys() - {"collect", "keep_correct", "steer"}
WITHOUT_EXAMPLES = {"Circuit.curve", "explain", "patch_edges", "train", "train_das", "train_iit"}
WITHOUT_EXAMPLES |= {"screen", "overlap", "patch_features", "check_autoencoder"}
every_result = pytest.mark.parametrize("name", sorted(NAMES))


@functools.cache
def result_of(name):
    return (ANALYSES | EFFECTS | PARTS)[name](progress=False)


def test_every_public_result_class_is_covered():
    public = [getattr(iv, name) for name in iv.__all__]
    classes = {x for x in public if isinstance(x, type) and issubclass(x, AnalysisResult)}
    assert classes == {type(result_of(name)) for name in NAMES}


@every_result
def test_it_prints_one_text_and_shows_a_table(name):
    result = result_of(name)
    assert str(result) == repr(result)
    assert 2 < len(str(result).splitlines()) < 60
    page = BeautifulSoup(result._repr_html_(), "html.parser")
    cells = [cell.get_text().strip() for cell in page.select("table td")]
    assert cells
    assert all(cell in str(result) for cell in cells)


@every_result
def test_its_rows_have_values_within_their_intervals(name, tmp_path):
    result = result_of(name)
    assert name in [*EFFECTS, *PARTS, "check_autoencoder"] or result.metric == "logit_difference"
    for row in result.rows:
        assert row.keys() == result.rows[0].keys()
        assert not any("iia" in key for key in row)
        if row["low"] is not None:
            assert row["low"] - 1e-6 <= row["value"] <= row["high"] + 1e-6
    result.to_csv(tmp_path / "rows.csv")
    written = csv.DictReader((tmp_path / "rows.csv").read_text().splitlines())
    assert [float(row["value"]) for row in written] == [row["value"] for row in result.rows]


@every_result
def test_its_flags_have_names_and_survive_a_pickle(name):
    result = result_of(name)
    copied = pickle.loads(pickle.dumps(result))
    assert str(copied) == str(result)
    for flag, copied_flag in zip(result.flags, copied.flags, strict=True):
        assert flag.name.isidentifier()
        assert flag.name == copied_flag.name
        assert flag.name in result.flags
        assert f"! {flag}"[:40] in str(result)


@every_result
def test_it_breaks_down_by_the_examples_info(name):
    result = result_of(name)
    if name in WITHOUT_EXAMPLES or name in EFFECTS:
        with pytest.raises(iv.InputError, match="no score for each example"):
            result.by("kind")
        return

    def first_value(part):
        return part.rows[0]["value"] if isinstance(part, AnalysisResult) else part.value

    whole = first_value(result)
    if name in ("sweep_das", "brute_force"):
        whole = max(row["value"] for row in result.rows)
    if name == "locate":
        whole = result.best["value"]
    groups = result.by("kind")
    assert groups.keys() == {"animal", "place"}  # each has half of the examples
    assert sum(map(first_value, groups.values())) / 2 == pytest.approx(whole, abs=1e-5)
    with pytest.raises(iv.InputError, match="Did you mean 'kind'"):
        result.by("kinds")


@pytest.mark.parametrize("name", ["audit", "evaluate"])
def test_iia_is_an_accuracy_alone(name):
    by_accuracy = ANALYSES[name](metric="accuracy", progress=False)
    assert by_accuracy.iia == by_accuracy.value
    with pytest.raises(AttributeError, match=r"by logit_difference\. Use \.value"):
        _ = result_of(name).iia


def test_rows_have_iia_beside_value_for_accuracy():
    sweep = ANALYSES["sweep_das"](metric="accuracy", validation=EXAMPLES, progress=False)
    for key in ("{}", "val_{}", "train_{}", "random_{}", "{}_X"):
        assert sweep.best[key.format("iia")] == sweep.best[key.format("value")]
    (epoch,) = sweep.fit().history
    assert (epoch["iia"], epoch["val_iia"]) == (epoch["value"], epoch["val_value"])


def test_a_subclass_needs_only_its_rows():
    @dataclass(frozen=True)
    class Toy(AnalysisResult):
        rows: list
        metric: str
        flags: list

    rows = [{"word": "<b>$x$", "value": number / 4} for number in range(25)]
    toy = Toy(rows, "size", [Flag("Too <i>few.", "few")])
    assert "<b>$x$    0.250" in str(toy)
    assert str(toy).endswith("5 more are in .rows.\n\n! Too <i>few.")
    page = BeautifulSoup(toy._repr_html_(), "html.parser")
    assert page.td.get_text().strip() == "<b>$x$"
    assert page.li.get_text() == "Too <i>few."
