"""The API and command references are made from the code. Run this module to write the latter."""

import argparse
from pathlib import Path

import griffe
import pytest

from docs import api_page
from intervene.cli import arguments

COMMANDS_PAGE = Path(__file__).parents[1] / "docs" / "reference" / "commands.md"
PACKAGE = '''
from dataclasses import dataclass
from typing import TypedDict, Unpack


def fit(model, *, seed=0, **options: Unpack[TrainOptions]):
    """Fit a model.

    Args:
        model: The model.
        seed: The seed.
        **options: The shared options.
        epochs: The epochs of this fit.
    """


class RunOptions(TypedDict, total=False):
    """Options of a run.

    Attributes:
        cache: The cache.
    """

    cache: bool


class TrainOptions(RunOptions, total=False):
    """Options of a fit.

    Attributes:
        epochs: The epochs.
        warmup: The warm-up.
    """

    epochs: int
    warmup: float


class _Result:
    """A result.

    Attributes:
        flags: The flags.
    """

    def rows(self):
        """The rows."""

    def to_csv(self):
        """Write the rows."""


@dataclass
class Score(_Result):
    """A score.

    Attributes:
        value: The value.
    """

    value: float

    def rows(self): ...
'''


@pytest.fixture
def package(tmp_path):
    (tmp_path / "toy.py").write_text(PACKAGE)
    return griffe.load(
        "toy",
        search_paths=[tmp_path],
        extensions=griffe.load_extensions(api_page.CompleteDocstrings),
        docstring_parser="google",
    )


def descriptions(definition):
    return [(entry.name, entry.description) for entry in definition.docstring.parsed[1].value]


def test_shared_options_become_documented_parameters(package):
    names = [parameter.name for parameter in package["fit"].parameters]
    assert names == ["model", "seed", "epochs", "warmup", "cache"]
    assert descriptions(package["fit"])[2:] == [
        ("epochs", "The epochs of this fit."),
        ("warmup", "The warm-up."),
        ("cache", "The cache."),
    ]


def test_a_result_has_the_members_of_its_private_base_and_no_constructor(package):
    score = package["Score"]
    assert descriptions(score) == [("value", "The value."), ("flags", "The flags.")]
    assert score["rows"].docstring.value == "The rows."
    assert score["to_csv"].docstring.value == "Write the rows."
    assert "__init__" not in score.all_members


def test_each_public_name_has_an_anchor_of_its_own():
    anchors = api_page.anchors()
    assert len(set(anchors.values())) == len(anchors)
    assert (anchors["Audit"], anchors["audit"]) == ("audit", "audit-function")


def commands_reference():
    parts = [
        "# Commands",
        "This page is generated from `--help`. [Use the command line](../how-to/commands.md) has "
        "examples.",
    ]
    actions = arguments.parser()._actions
    (commands,) = (action for action in actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        rows = ["| argument | meaning |", "|---|---|"]
        for action in parser._actions[1:]:
            value = action.metavar or ",".join(action.choices or ()) or action.dest.upper()
            words = action.option_strings if action.nargs == 0 else [*action.option_strings, value]
            usage = " ".join(words)
            rows.append(f"| `{usage}` | {action.help % {}} |")
        parts += [f"## intervene {name}", parser.description.strip(), "\n".join(rows)]
    return "\n\n".join(parts) + "\n"


def test_the_commands_page_is_current():
    assert COMMANDS_PAGE.read_text("utf-8") == commands_reference()


if __name__ == "__main__":
    COMMANDS_PAGE.write_text(commands_reference(), "utf-8")
