"""Every registered method must pass these."""

import dataclasses

import pytest
from torch.testing import assert_close

import intervene as iv
from intervene.methods import METHODS
from tests.support.helpers import text_examples, wrap

pytestmark = pytest.mark.parametrize("name", METHODS)
VALUES = [{"X": at % 2, "source_X": 1 - at % 2, "Y": at % 2, "source_Y": 1} for at in range(18)]
TRAIN = [dataclasses.replace(e, info=x) for e, x in zip(text_examples(18), VALUES, strict=True)]
TEST = text_examples(6, seed=1)


def sweep(name, test=TEST, **options):
    options |= {"layers": [0, 1], "epochs": 2, "metric": "probability", "progress": False}
    return iv.sweep_das(wrap("gpt2"), TRAIN, test, methods=name, **options)


@pytest.mark.parametrize("where", [{}, {"tokens": [None], "across": "mean"}])
def test_its_rows_are_the_scores_of_its_alignments_on_the_plain_path(name, where):
    result = sweep(name, **where)
    assert not result.fit().plan.fallbacks
    for row, fit in zip(result.rows, result.fits, strict=True):
        plain = iv.evaluate(wrap("gpt2"), fit.alignment, TEST, metric="probability", replay=False)
        assert (row["method"], row["value"]) == (name, pytest.approx(plain.value, abs=1e-5))


def test_it_learns_nothing_from_the_test_examples(name):
    first, second = (sweep(name, test).fit(layer=1) for test in (TEST, text_examples(9, seed=2)))
    assert_close(first.alignment.state_dict(), second.alignment.state_dict(), atol=1e-3, rtol=0)


def test_a_finished_sweep_opens_again_and_no_other_method_takes_its_folder(name, tmp_path):
    first, again = sweep(name, out=tmp_path), sweep(name, out=tmp_path)
    assert again.rows == first.rows
    assert_close(again.fit().alignment.state_dict(), first.fit().alignment.state_dict())
    with pytest.raises(iv.StorageError, match="methods"):
        sweep(next(other for other in METHODS if other != name), out=tmp_path)
