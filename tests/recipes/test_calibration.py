"""The zoo has the faults that it claims, and the library has the limits that the zoo chose."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

from intervene.analysis.audit.limits import Limits
from recipes.calibration import __main__ as command, report, rule, zoo
from recipes.calibration.networks import SITE
from recipes.runs import select
from tests.support.recipe_results import results

pytestmark = pytest.mark.slow

RESULTS = Path(__file__).parents[2] / "docs" / "results" / "calibration"


class ByHand:
    """A network of the calibration half, with swaps by a hook and no use of the audit."""

    def __init__(self, kind, number=0):
        self.design = zoo.design(kind, f"0-calibration-{kind}-{number}")
        self.with_fit = zoo.NetworkWithFit(self.design)
        self.net, self.size = self.with_fit.net, self.design.task.size
        self.learned = self.with_fit.fit.alignment[SITE].matrix.detach()
        self.whole = torch.eye(self.design.width)
        self.use(self.design.task.examples(500))

    def use(self, examples):
        self.base = torch.stack([e.base for e in examples])
        self.source = torch.stack([e.sources["x"] for e in examples])
        self.label = torch.tensor([e.label for e in examples])
        self.base_label = torch.tensor([e.base_label for e in examples])

    def slot(self, number):
        return self.net.slots[:, number * self.size : (number + 1) * self.size]

    @torch.no_grad()
    def swapped(self, columns, source=None):
        base = self.net.site(self.base)
        source = self.net.site(self.source if source is None else source)
        return base + (source - base) @ columns @ columns.T

    @torch.no_grad()
    def answers(self, site):
        with self.net.site.register_forward_hook(lambda *_: site):
            return self.net(self.base).argmax(1)

    def cause(self, columns):
        hits = self.answers(self.swapped(columns)) == self.label
        return hits[self.label != self.base_label].float().mean()

    def accuracy(self, site=None):
        site = self.net.site(self.base) if site is None else site
        return (self.answers(site) == self.base_label).float().mean()

    def spread_of_the_spare_slot(self):
        """After the learned swaps, as a multiple of the natural one."""
        swapped, natural = self.swapped(self.learned), self.net.site(self.base)
        return (swapped @ self.slot(2)).std() / (natural @ self.slot(2)).std()


@pytest.mark.parametrize("rule_", ["copy", "modular", "sum"])
def test_labels_follow_from_the_inputs(rule_):
    task = zoo.Task(rule_, classes=2, y_weight=0.5, noise=0, distractors=3)
    for example in task.examples(50):
        x, y = (value * task.corners[1, 0] for value in (example.sources["x"][0], example.base[1]))
        expected = {"copy": x > 0, "modular": (x > 0) ^ (y > 0), "sum": x + y / 2 > 0}
        assert example.label == expected[rule_]


def test_a_planted_swap_gives_the_activations_of_a_real_input():
    network = ByHand("planted")
    spliced = torch.cat([network.source[:, : network.size], network.base[:, network.size :]], 1)
    torch.testing.assert_close(
        network.swapped(network.slot(0)), network.net.site(spliced), atol=1e-4, rtol=0
    )
    assert network.accuracy() > 0.85


def test_a_trained_network_holds_the_variable_where_it_was_taught_to():
    network = ByHand("trained")
    assert min(network.accuracy(), network.cause(network.net.slots)) > 0.8


@pytest.mark.parametrize("kind", ["dormant", "amplified"])
def test_a_fit_moves_an_answer_that_the_whole_site_does_not(kind):
    network = ByHand(kind)
    assert network.cause(network.learned) > 0.7 > 0.4 > network.cause(network.whole)


def test_a_fit_leaves_the_distribution_although_it_need_not():
    network = ByHand("off_distribution")
    assert network.cause(network.slot(0)) > 0.85
    assert network.spread_of_the_spare_slot() > 10


def test_a_backup_does_the_task_without_the_site():
    network = ByHand("backup")
    assert network.accuracy(network.swapped(network.slot(0), 0 * network.base)) > 0.85
    assert network.cause(network.slot(0)) > 0.6


def test_either_duplicate_moves_the_answer():
    network = ByHand("duplicate")
    assert min(network.cause(network.slot(0)), network.cause(network.slot(2))) > 0.6


def test_an_absent_variable_is_not_moved_by_the_site():
    network = ByHand("absent")
    assert network.accuracy() > 0.85
    assert max(network.cause(network.slot(0)), network.cause(network.learned)) < 0.2


def test_a_merged_site_can_only_give_the_answer_of_the_source():
    network = ByHand("merged")
    agrees = network.answers(network.swapped(network.slot(0))) == network.net(
        network.source
    ).argmax(1)
    assert agrees.float().mean() > 0.85


def test_memorising_networks_do_better_on_their_own_inputs():
    gaps = []
    for number in range(3):  # a mean, since the short training fails in some, such as the first
        network = ByHand("memorising_network", number)
        on_new_inputs = network.accuracy()
        network.use(network.with_fit.train)
        gaps.append(network.accuracy() - on_new_inputs)
    assert sum(gaps) / len(gaps) > 0.2


def test_a_memorising_fit_works_only_on_its_own_examples():
    network = ByHand("memorising_fit")
    on_new_inputs = network.cause(network.learned)
    network.use(network.with_fit.train)
    assert network.cause(network.learned) > max(0.85, on_new_inputs + 0.2)


@pytest.mark.parametrize(
    ("false_alarms", "caught", "expected"),
    [
        ([0, 0, 0, 0], [9, 9, 9, 9], 3),  # no reason to move
        ([0, 0, 0, 0], [9, 9, 8, 7], 2),  # no further than catches them all
        ([3, 2, 0, 0], [9, 8, 7, 7], 2),  # 2% is allowed, and 3% is not
        ([9, 7, 5, 4], [9, 9, 9, 0], 4),  # none is allowed
    ],
)
def test_the_rule(false_alarms, caught, expected):
    trial = {"candidates": [1, 2, 3, 4], "false_alarms": false_alarms, "caught": caught}
    assert rule.choose(trial | {"sound": 100}, 3) == expected


def test_a_rate_has_wilsons_interval():
    rows = [{"flags": "dormant excess"}] * 8 + [{"flags": "no_better"}, {"flags": ""}]
    assert report.rate(rows, ["excess"]) == "8/10, 80% (49 to 94)"
    assert report.rate(rows).startswith("9/10")


def test_the_library_has_the_limits_that_the_calibration_chose():
    saved = json.loads((RESULTS / "limits.json").read_text())
    chosen = {name: rule.choose(saved["trials"][name], x) for name, x in rule.CONVENTIONS.items()}
    assert dataclasses.asdict(Limits()) == chosen | {"leakage": 0}
    assert saved["limits"] == chosen


def test_the_published_rates_are_those_of_the_committed_networks():
    rows, saved = results(RESULTS), json.loads((RESULTS / "limits.json").read_text())
    assert (RESULTS / "tables.md").read_text() == report.text(rows, saved) + "\n"
    assert len({row["seed"] for row in rows}) == len(rows)
    assert len(held_out := select(rows, half="held-out")) >= 100
    page = (RESULTS / "README.md").read_text("utf-8")
    assert report.by_kind(held_out) in page
    assert report.by_flag(held_out) in page


def test_a_run_stopped_at_its_limits_goes_on_with_them(tmp_path, monkeypatch):
    monkeypatch.setattr(command, "KINDS", [*zoo.SOUND, "dormant"])
    monkeypatch.setitem(command.COUNTS, "quick", {"calibration": (1, 1), "held-out": (1, 1)})
    arguments = ["--quick", "--seed", "99", "--out", str(tmp_path)]
    command.main([*arguments, "--limits-only"])
    first, limits = results(tmp_path), (tmp_path / "limits.json").read_text()
    assert not [*tmp_path.rglob("*held-out*")]

    built = []

    def recording(design):
        built.append(design.seed)
        return zoo.NetworkWithFit(design)

    monkeypatch.setattr(command, "NetworkWithFit", recording)
    monkeypatch.setattr(rule, "calibrate", lambda _: pytest.fail("the limits were set again"))
    command.main(arguments)
    rows = results(tmp_path)
    assert (rows[:3], (tmp_path / "limits.json").read_text()) == (first, limits)
    assert built == [row["seed"] for row in select(rows, half="held-out")]
    assert [row["kind"] for row in rows if "dormant" in row["flags"].split()] == ["dormant"] * 2
    with pytest.raises(SystemExit, match="whose seed is 99"):
        command.main(["--quick", "--out", str(tmp_path)])
