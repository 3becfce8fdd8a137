import pytest

import intervene as iv
from benchmarks import jobs, shortcuts
from intervene.execution.shortcuts import SHORTCUTS


def test_every_shortcut_that_is_on_by_default_is_measured():
    assert {*shortcuts.TIMED, *shortcuts.COUNTED, "cuda_graphs"} == set(SHORTCUTS)


@pytest.mark.slow
@pytest.mark.parametrize("name", shortcuts.TIMED)
def test_its_job_uses_a_shortcut_unless_that_is_turned_off(name):
    family, job = shortcuts.TIMED[name]
    net, _ = jobs.load(family, jobs.Setting("cpu", None, random=True, tiny=True))
    model = iv.IntervenableModel(net)
    assert name in job(model).shortcuts
    with shortcuts.turned_off(name):
        assert name not in job(model).shortcuts
