"""Every method of a sweep has its refits, which are what that method would give."""

import pytest

import intervene as iv
from intervene.analysis.audit.controls.untrained import untrained_copy
from intervene.methods import METHODS
from tests.support.planted import SITE, audit, examples, network, reading

MODEL, TRAIN, TEST = network(lambda x: x, reading(1.0)), examples(300, 0), examples(200, 1)


def sweep(model, method, **options):
    options |= {"sites": [SITE], "methods": method, "lr": 0.05, "epochs": 4, "progress": False}
    return iv.sweep_das(model, TRAIN, TEST, metric="probability", **options)


@pytest.fixture(scope="module")
def by_means():
    return sweep(MODEL, "mean")


@pytest.mark.parametrize("method", METHODS)
def test_each_method_is_repeated(method, by_means):
    report = audit(MODEL, sweep(MODEL, method).fit(), TEST)
    untrained = iv.IntervenableModel(untrained_copy(MODEL._network, 0))
    expected = {"random_model": sweep(untrained, method), "mean": by_means}
    for name, grid in expected.items():
        assert report.controls[name].value == pytest.approx(grid.best["value"], abs=1e-4), name
    assert report.controls["shuffled_labels"].value == pytest.approx(0.5, abs=0.1)
    assert report.selectivity is not None
    assert ("complement" in report.controls) == (method != "full")
    assert ("other_seeds" in report.controls) == (method in ("das", "gradient_das", "random"))
    assert (report.flags == []) == (method not in ("pca", "random"))


def test_other_seeds_of_random_directions_are_those_of_a_sweep():
    grid = sweep(MODEL, "random", seeds=[0, 1, 2])
    report = audit(MODEL, grid.fit(seed=0), TEST, refit=["other_seeds"])
    lowest = min(row["value"] for row in grid.rows[1:])
    assert report.controls["other_seeds"].details == pytest.approx({"lowest": lowest})
