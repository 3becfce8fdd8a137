"""The ReFT recipe and its benchmark, on tiny models."""

import re

import intervene as iv
from benchmarks import reft as benchmark
from recipes.reft import task
from recipes.reft.__main__ import main
from tests.support import zoo


def test_the_parts_share_nothing_and_the_rule_is_strict():
    for table in ({k: x.split(", ") for k, x in task.TOPICS.items()}, task.WORDINGS):
        every = [item for items in table.values() for item in items]
        assert len(every) == len(set(every))
    assert len(task.requests("train")) < 100
    request = task.Request("Tell me about ancient Rome.", "ancient Rome")
    assert request.is_answered_by(request.answer)
    assert request.is_answered_by(' {"topic":"Ancient Rome"}\n')
    for reply in ("ancient Rome", '{"topic": "Rome"}', request.answer + " is", "[]", ""):
        assert not request.is_answered_by(reply)


def test_it_runs(tmp_path):
    tokenizer = zoo.tokenizer(eos_token="[SEP]")
    tokenizer.chat_template = "{{ messages[0].content }} and "
    zoo.build("llama", max_position_embeddings=64).save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    flags = "--layers 0 1 --epochs 1 --lora-epochs 1 --score-on validation".split()
    main(["--model", str(tmp_path / "model"), "--out", str(tmp_path), *flags])
    rows = re.findall(
        r"^\| ([A-Za-z ]+?) +\| ([\d,]+) ", (tmp_path / "tables.md").read_text(), re.M
    )
    assert rows == [("no tuning", "0"), ("LoReFT", str(2 * 4 * 33)), ("LoRA", str(3 * 4 * 80))]
    assert len(iv.Intervention.from_pretrained(tmp_path / "intervention").edits) == 2


def test_the_benchmark(capsys):
    assert benchmark.main(["--tiny"]) == 0
    assert "LoReFT at 4 of 4 layers" in capsys.readouterr().out
