"""The benchmark of `locate` runs on a tiny model."""

from benchmarks import locate
from tests.support.helpers import text_examples, wrap


def test_the_screen_is_timed_as_a_part_of_the_search(monkeypatch):
    monkeypatch.setitem(locate._OPTIONS, "epochs", 1)
    found, whole, screen = locate.timed_search(wrap("gpt2"), text_examples(12), text_examples(4))
    assert found.screen.rows
    assert 0 < screen < whole
