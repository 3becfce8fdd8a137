"""The benchmark's contenders do the same work, on models of a toy size."""

from dataclasses import replace

import pytest
import torch

import intervene as iv
from benchmarks import contenders, floor, jobs, ours, overhead, scale, table

SETTING = jobs.Setting("cpu", "float32", random=True, tiny=True)
OTHERS = ["hooks", "replay=False", *contenders.installed()]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fit", "sweep", "bert", "grid", "causalgym", "llama-fit"])
def test_the_contenders_agree(name):
    results = {who: contenders.contend(name, SETTING, who) for who in ["ours", *OTHERS]}
    assert table.problems(name, results) == []
    job, our_timing = jobs.build(name, SETTING), results["ours"].timing
    for who in "hooks", "replay=False":
        assert list(results[who].timing.values) == job.timed_cells
    wrong = replace(job, examples=job.examples[1:])
    assert table.gap(our_timing, contenders.measure(wrong, "hooks")) > job.tolerance


def test_causalgyms_checks_notice_another_protocol():
    job = jobs.build("causalgym", SETTING)
    our_timing = contenders.measure(job, "ours")
    assert len(our_timing.odds) == len(job.layers) * len(job.regions) == 16
    for change in {"schedule": "constant"}, {"shuffle": True}:
        assert (
            table.gap(our_timing, contenders.measure(replace(job, **change), "hooks"))
            > job.tolerance
        )
    other = contenders.measure(replace(job, test=job.test[2:]), "hooks")
    assert table.gap(our_timing, other) < job.tolerance < table.odds_gap(our_timing, other)


def test_causalgym_has_the_published_sizes():
    job = jobs.build("causalgym", replace(SETTING, tiny=False))
    assert round(job.net.num_parameters() / 1e6) == 70
    assert (len(job.cells), job.steps, job.batch_size, len(job.test)) == (24, 100, 4, 100)
    assert job.timed_cells == [(1, "gap"), (4, "verb")]


def test_the_contender_with_cuda_graphs_asks_for_them(monkeypatch):
    asked, train_das = [], iv.train_das

    def watched(*args, cuda_graphs=False, **options):
        asked.append(cuda_graphs)
        return train_das(*args, **options)

    monkeypatch.setattr(iv, "train_das", watched)
    job = jobs.build("fit", SETTING)
    contenders.measure(job, "cuda-graphs")
    contenders.measure(job, "ours")
    assert asked == [True, True, False, False]  # each has a warm-up


def test_a_long_fit_is_timed_on_its_real_first_steps():
    job = jobs.build("bert", SETTING)
    whole = ours.whole(job)
    for part, steps in (ours.tuned(job), job.our_steps + 1), (ours.first_epoch(job), 2):
        assert [len(losses) for losses in part.values.values()] == [steps]
        assert table.gap(whole, part) < 1e-5
        assert part.is_scaled
        assert part.note


def test_transformer_lens_cannot_run_two_variables():
    assert "one subspace" in contenders.measure(jobs.build("bert", SETTING), "transformer-lens")


def test_a_shortcut_that_is_off_is_reported():
    job = jobs.build("fit", SETTING)
    job.net.lm_head.register_forward_hook(lambda *_: None)
    job = replace(job, examples=job.examples[:20], epochs=1)
    assert "lm_head has a forward hook" in contenders.measure(job, "ours").fallbacks[0]


def test_the_floor_of_one_causalgym_cell():
    job = replace(jobs.build("causalgym", SETTING), layers=(0,), regions=("verb",))
    block, head = 4 * 16 * 16 + 2 * 16 * 24, 50 * 16
    # The last token goes through three blocks and the head, forward and back, for 60 examples.
    assert floor.work(job).steps == 2 * (3 * block + head) * 2 * 60


def test_the_floor_takes_the_best_rate_and_the_slower_limit():
    rates = floor.rates("cpu", torch.float32, tiny=True)
    assert rates.best >= rates.default > 0
    work = floor.Work(once=10, steps=20, reads=6)
    assert (work.seconds(10, 6), work.seconds(10, 1)) == (3, 7)


def test_the_small_measurements_run():
    assert "beside hand-written hooks" in overhead.one_swap(jobs.build("fit", SETTING), repeats=2)
    assert "log_odds" in overhead.metrics(jobs.build("fit", SETTING), repeats=1)
    assert "4096 x 8" in overhead.rotation_step("cpu", repeats=2)
    assert "disk" in scale.budget(8, "cpu", size=1000, n_embd=16, n_layer=4)
