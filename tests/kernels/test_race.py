"""Choosing a kernel by its time, on a clock that the test sets."""

import pytest
import torch

from intervene.kernels import race


def run(monkeypatch, usual_times, rival_times):
    """Which kernel makes each of ten calls."""
    clock, ran = [0.0], []
    monkeypatch.setattr(race.time, "perf_counter", lambda: clock[0])

    def kernel(name, times):
        def call():
            clock[0] += times[min(ran.count(name), len(times) - 1)]
            ran.append(name)

        return call

    contest = race.Race()
    for _ in range(10):
        contest.run(kernel("u", usual_times), kernel("r", rival_times), rows=4)
    return "".join(ran)


@pytest.mark.parametrize(
    ("usual", "rival", "winner"),
    [([2], [1], "r"), ([1], [2], "u"), ([1.05], [1], "u"), ([2], [50, 1], "r"), ([9, 1], [2], "u")],
)
def test_the_kernels_take_turns_and_the_faster_stays(usual, rival, winner, monkeypatch):
    assert run(monkeypatch, usual, rival) == "ururur" + 4 * winner


def test_deterministic_algorithms_leave_nothing_to_the_clock(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert run(monkeypatch, [2], [1]) == "u" * 10
