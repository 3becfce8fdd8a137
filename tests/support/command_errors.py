"""Catching a command's error, before any weights are loaded."""

import pytest
import transformers

from intervene.cli import main


@pytest.fixture
def no_weights(monkeypatch):
    def refuse(*args, **options):
        pytest.fail("The weights were loaded.")

    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", refuse)


def error_of(argv, capsys):
    capsys.readouterr()
    assert main([*map(str, argv)]) == 1
    lines = capsys.readouterr().err.splitlines()
    (line,) = [line for line in lines if not line.startswith("note: ")]
    assert line.startswith("error: ")
    return line
