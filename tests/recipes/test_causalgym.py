"""The CausalGym recipe, on made-up tasks of the same form and a tiny model."""

import csv
import hashlib
import json
import random
from statistics import mean

import pytest
import torch
import transformers

import intervene as iv
from recipes.causalgym import report, tasks
from recipes.causalgym.__main__ import main
from recipes.causalgym.experiment import METHODS, overall, selectivity
from tests.support import zoo

pytestmark = pytest.mark.slow

RECORDS = {
    "number": {
        "templates": ["the {size} {subject} {clause.verb} on the {clause.place}"],
        "label": "subject",
        "result_prepend_space": True,
        "labels": {"one": ["sat", "flew"], "many": ["play"]},
        "variables": {
            "size": ["big", "small", "red", "big blue", "small red"],
            "subject": {"one": ["cat", "dog", "bird"], "many": ["cats", "cat and dog"]},
            "clause.verb": ["sat", "ran", "playing"],
            "clause.place": ["mat", "red tree", "house"],
        },
    },
    "empty": {
        "templates": ["{animal}{insert} ran"],
        "label": ["insert"],
        "result_prepend_space": False,
        "labels": {"with": [" over"], "without": ["."]},
        "variables": {"animal": ["cat", "dog"], "insert": {"with": [" not"], "without": [""]}},
    },
}
# How many tokens follow the last one of each region of "number", by the words of its clause.
AFTER = {
    "sat on the mat": {"3 subject": 4, "4 clause.verb": 3, "5 on the": 1, "6 clause.place": 0},
    "ran on the red tree": {"3 subject": 5, "4 clause.verb": 4, "5 on the": 2, "6 clause.place": 0},
    "playing on the house": {
        "3 subject": 5,
        "4 clause.verb": 3,
        "5 on the": 1,
        "6 clause.place": 0,
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the tasks, a model, and in `run` a finished quick run of "number"."""
    folder, content = tmp_path_factory.mktemp("causalgym"), json.dumps(RECORDS).encode()
    (folder / tasks.FILE).write_bytes(content)
    zoo.build("gpt2").save_pretrained(folder / "model")
    zoo.tokenizer(bos_token="[CLS]").save_pretrained(folder / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(tasks.SHA256, tasks.FILE, hashlib.sha256(content).hexdigest())
        patch.setattr(tasks, "CONTROL_LABELS", (" dog", " tree"))  # the tiny model has no "give"
        run(folder, folder / "run", "--tasks", "number")
        yield folder


def run(folder, out, *flags):
    main(["--quick", f"--model={folder / 'model'}", f"--data={folder}", f"--out={out}", *flags])


def lines(out):
    with (out / "results.csv").open() as file:
        return list(csv.DictReader(file))


def table(out, heading):
    section = (out / "tables.md").read_text().split(f"## {heading}")[1].split("##")[0]
    rows = [[x.strip() for x in line.split("|")[1:-1]] for line in section.splitlines()]
    header, _, *body = filter(None, rows)
    return {row[0]: dict(zip(header, row, strict=True)) for row in body}


class ByHand:
    """The quick run of "number", one unpadded prompt at a time, with hand-written hooks."""

    def __init__(self, labels):
        self.net, self.tokenizer = zoo.build("gpt2").requires_grad_(False), zoo.tokenizer()
        self.train, self.test = tasks.Task("number", RECORDS["number"]).split(16, 8)
        self.is_control = labels == "control_odds"

    def ids(self, prompt):
        return {"input_ids": torch.tensor([[2, *self.tokenizer(prompt.inputs)["input_ids"]]])}

    def token(self, example, region):
        (after,) = (
            counts for clause, counts in AFTER.items() if example.base.inputs.endswith(clause)
        )
        return -1 - after[region]

    def labels(self, example):
        words = example.label, example.base_label
        if self.is_control:
            words = ("dog", "tree") if example.base_label == " play" else ("tree", "dog")
        return [zoo.WORDS.index(word.strip()) for word in words]

    def logits(self, example, layer, region, q):
        where, swap = zoo.place(self.net, "block_output", layer), self.ids(example.sources["class"])
        base, token = self.ids(example.base), self.token(example, region)
        return zoo.swap_by_hand(self.net, where, base, [(swap, q)], token)[-1]

    def odds(self, layer, region, q):
        values = []
        for example in self.test:
            source, base = self.labels(example)
            before = self.net(**self.ids(example.base)).logits[0, -1].log_softmax(0)
            after = self.logits(example, layer, region, q).log_softmax(0)
            values.append(float(before[base] - before[source] + after[source] - after[base]))
        return mean(values)

    def full(self, layer, region):
        return torch.eye(zoo.WIDTH)

    def mean(self, layer, region):
        where, total = zoo.place(self.net, "block_output", layer), 0
        for example in self.train:
            hidden = zoo.activation(self.net, where, self.ids(example.base))
            sign = 1 if example.base_label == " play" else -1
            total = total + sign * hidden[0, self.token(example, region)]
        return (total / total.norm())[:, None]

    def das(self, layer, region):
        weight = iv.Rotation(zoo.WIDTH, {"class": 1}, seed=0).weight
        optimizer = torch.optim.Adam([weight], lr=5e-3)
        schedule = transformers.get_linear_schedule_with_warmup(optimizer, 1, 4)
        for start in range(0, 16, 4):
            optimizer.zero_grad()
            for example in self.train[start : start + 4]:
                logits = self.logits(example, layer, region, weight / weight.norm())
                (-logits.log_softmax(0)[self.labels(example)[0]] / 4).backward()
            optimizer.step()
            schedule.step()
            weight.data *= min(1, 0.5 / weight.data.norm())  # the limit at this rate and width
        return (weight / weight.norm()).detach()


def test_regions_begin_at_the_label_slot_and_leave_out_an_empty_one():
    assert tasks.Task("number", RECORDS["number"]).regions == list(AFTER["sat on the mat"])
    assert tasks.Task("empty", RECORDS["empty"]).regions == ["3 ran"]


def test_pairs_are_minimal_mirrored_and_new_in_the_test():
    task = tasks.Task("number", RECORDS["number"], start="<s>")
    train, test = task.split(20, 40)
    assert (len(train), len(test)) == (20, 40)
    assert not {x.base.inputs for x in train} & {x.base.inputs for x in test[::2]}
    words = RECORDS["number"]["variables"]
    for one, mirror in zip((train + test)[::2], (train + test)[1::2], strict=True):
        assert (one.base, one.label) == (mirror.sources["class"], mirror.base_label)
        assert (mirror.base, mirror.label) == (one.sources["class"], one.base_label)
        assert {one.info["class"], mirror.info["class"]} == {"one", "many"}
        assert any(
            all(
                x.base.inputs
                in [
                    f"<s>the {size} {subject} {clause}"
                    for subject in words["subject"][x.info["class"]]
                ]
                and x.base_label[1:] in RECORDS["number"]["labels"][x.info["class"]]
                for x in (one, mirror)
            )
            for size in words["size"]
            for clause in AFTER
        )


def test_examples_are_drawn_with_the_authors_seed_and_in_their_order():
    record, rng = RECORDS["number"], random.Random(42)
    words = record["variables"]
    for example in tasks.Task("number", record).split(20, 2)[0][::2]:
        base = rng.choice(["one", "many"])
        while (source := rng.choice(["one", "many"])) == base:
            pass
        size = rng.choice(words["size"])
        subjects = [rng.choice(words["subject"][kind]) for kind in (base, source)]
        clause = list(AFTER)[rng.randint(0, 2)]
        labels = [" " + rng.choice(record["labels"][kind]) for kind in (base, source)]
        prompts = [example.base.inputs, example.sources["class"].inputs]
        assert prompts == [f"the {size} {subject} {clause}" for subject in subjects]
        assert [example.base_label, example.label] == labels


@pytest.mark.parametrize("labels", ["odds", "control_odds"])
@pytest.mark.parametrize("method", ["full", "mean", "das"])
def test_odds_equal_hand_written_hooks(folder, method, labels):
    hand = ByHand(labels)
    found = [line for line in lines(folder / "run") if line["method"] == method]
    assert len(found) == 4 * (zoo.LAYERS - 1) + 1
    for line in found[::4] if method == "das" else found:
        place = int(line["layer"]), line["region"]
        expected = hand.odds(*place, getattr(hand, method)(*place))
        assert float(line[labels]) == pytest.approx(expected, abs=6e-4)  # the file has 3 decimals


def test_the_tables_equal_a_run_of_every_site_by_hand(folder):
    task, control, whole = ByHand("odds"), ByHand("control_odds"), torch.eye(zoo.WIDTH)
    places = [[(layer, region) for region in AFTER["sat on the mat"]] for layer in range(3)]
    odds = mean(max(task.odds(*x, whole) for x in layer_places) for layer_places in places)
    selective = mean(
        max(task.odds(*x, whole) - control.odds(*x, whole) for x in layer_places)
        for layer_places in places
    )
    right = [
        task.net(**task.ids(x.base)).logits[0, -1, task.labels(x)].argmax().item()
        for x in task.test
    ]
    row = table(folder / "run", "Odds")["number"]
    assert list(row) == ["task", "accuracy", *METHODS]
    assert (row["full"], row["accuracy"]) == (f"{odds:.2f}", f"{mean(right):.2f}")
    assert table(folder / "run", "Selectivity")["number"]["full"] == f"{selective:.2f}"


def test_selectivity_subtracts_at_each_site_and_counts_the_sites_that_are_not_run():
    values = {(0, "a"): (5, 4), (0, "b"): (3, 0), (1, "b"): (1, 2)}
    cells = [
        {"method": "das", "layer": layer, "region": region, "labels": labels, "odds": odds}
        for (layer, region), pair in values.items()
        for labels, odds in zip(["task", "control"], pair, strict=True)
    ]
    assert overall(selectivity(cells, "das")) == (3 + 0) / 2


def test_a_run_adds_only_what_it_lacks(folder, tmp_path, monkeypatch):
    run(folder, tmp_path, "--tasks", "empty", "--no-control")
    assert table(tmp_path, "Selectivity")["empty"]["das"] == "not run"
    assert "8 of its test examples have a base" in (tmp_path / "tables.md").read_text()
    before, calls, sweep = lines(tmp_path), [], iv.sweep_das
    monkeypatch.setattr(iv, "sweep_das", lambda *a, **k: calls.append(k["out"]) or sweep(*a, **k))
    run(folder, tmp_path, "--tasks", "empty")
    assert [out.name for out in calls] == ["empty-control"]
    assert [line["odds"] for line in lines(tmp_path)] == [line["odds"] for line in before]
    assert "not run" not in (tmp_path / "tables.md").read_text()
    assert (tmp_path / "layers.png").read_bytes().startswith(b"\x89PNG")


def test_published_figures_stand_only_beside_their_model():
    cell = {"method": "das", "layer": 0, "region": "a", "labels": "task", "odds": 1.0}
    results = [{"task": "filler_gap_obj", "accuracy": 0.5, "seen": 0, "cells": [cell]}]
    assert "| 1.00 / 9.54 " in report.text(results, "EleutherAI/pythia-70m")
    assert " / " not in report.text(results, "openai-community/gpt2")


def test_bad_input_is_named_and_does_not_claim_the_folder(folder, tmp_path):
    with pytest.raises(SystemExit, match="no task 'numbers'. The tasks are number, empty"):
        run(folder, tmp_path / "out", "--tasks", "numbers")
    with pytest.raises(SystemExit, match="Could not load .* as a causal model"):
        run(folder, tmp_path / "out", "--tasks", "all", f"--model={tmp_path}")
    (tmp_path / tasks.FILE).write_text("{}")
    with pytest.raises(SystemExit, match="not the syntaxgym.json of CausalGym"):
        run(folder, tmp_path / "out", f"--data={tmp_path}")
    assert not (tmp_path / "out").exists()
    with pytest.raises(SystemExit, match="whose seed is 0, not 1"):
        run(folder, folder / "run", "--tasks", "number", "--seed=1")
