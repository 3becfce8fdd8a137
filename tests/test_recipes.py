"""The recipes and benchmarks, as a user runs them."""

import re

import pytest

import intervene as iv
from benchmarks import replay
from recipes import ioi


def test_ioi_labels_follow_from_the_text():
    assert not set(ioi.TRAIN_NAMES) & set(ioi.TEST_NAMES)

    def parse(text):
        first, second, giver = (
            word for word in re.findall(r"\w+", text) if word in ioi.TRAIN_NAMES
        )
        return [first, second], int(giver == first)

    examples = ioi.make_examples(ioi.TRAIN_NAMES, count=40, flips=15, seed=0)
    for example in examples:
        (names, slot), (_, source_slot) = parse(example.base), parse(example.sources["slot"])
        assert (example.base_label, example.label) == (f" {names[slot]}", f" {names[source_slot]}")
    assert sum(example.label != example.base_label for example in examples) == 15
    assert len({len(example.base.split()) for example in examples}) == 4


@pytest.mark.pretrained
def test_ioi_finds_the_direction(tmp_path, capsys):
    ioi.main(["--out", str(tmp_path)])
    printed = capsys.readouterr().out
    iia = {name: float(value) for name, value in re.findall(r"  (\w+ \w+) +(\d\.\d+)  \[", printed)}
    assert iia["learned direction"] >= 0.65
    assert max(iia["random direction"], iia["no intervention"]) < 0.1
    before, after = re.findall(r"(?:before|after): +'(.*)'", printed)
    assert before != after
    assert iv.Alignment.from_pretrained(tmp_path).variables == ("slot",)


def test_the_benchmark_compares_both_paths(monkeypatch, capsys):
    tiny = {"model_type": "gpt2", "vocab_size": 50, "n_embd": 16, "n_head": 2, "n_layer": 4}
    monkeypatch.setitem(replay.SHAPES, "tiny", tiny)
    assert replay.main(["--random", "tiny", "--epochs", "1"]) == 0
    assert "reuse_prefix" in capsys.readouterr().out
