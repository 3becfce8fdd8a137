"""The API and command references are made from the code. Run this module to write them again."""

import argparse
from pathlib import Path

import griffe

import intervene as iv
from intervene.cli import arguments
from tests.test_docstrings import items, sections

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
COMMANDS_PAGE = ROOT / "docs" / "reference" / "commands.md"
INTRODUCTION = """# Python API

This page is generated from the docstrings. Every name is an attribute of `intervene`, which the
examples import as `iv`. A class also has the members of the classes that are named in brackets.
"""


def prose(definition):
    for title, text in sections(definition.docstring and definition.docstring.value):
        if title in ("Args", "Attributes", "Raises"):
            yield f"{title}:"
            yield "\n".join(f"- `{name}`: {words}" for name, words in items(text).items())
        elif title.startswith("Example"):
            yield f"{title}:"
            for part in text.split("\n\n"):
                yield f"```pycon\n{part}\n```" if ">>> " in part else part
        else:
            yield f"{title}: {' '.join(text.split())}" if title else text


def call(name, function):
    parts, kinds = [], griffe.ParameterKind
    for parameter in function.parameters:
        if parameter.kind is kinds.keyword_only and not any(part[0] == "*" for part in parts):
            parts.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(parameter.kind, "")
        default = f"={parameter.default}" * (parameter.default is not None and not stars)
        parts += [f"{stars}{parameter.name}{default}"] * (parameter.name not in ("self", "cls"))
    result = str(function.returns).strip("'\"")
    return f"`{name}({', '.join(parts)})`" + f" gives `{result}`" * (result != "None")


def entry(package, name):
    value = getattr(iv, name)
    definition = package[f"{value.__module__.removeprefix('intervene.')}.{name}"]
    if definition.is_function:
        return [f"## {name}", call(name, definition), *prose(definition)]
    parents = [c.__name__ for c in value.__mro__[1:] if c.__name__ in iv.__all__]
    parts = [f"## {name}", *prose(definition)]
    titles = dict(sections(value.__doc__))
    if ("Args" in titles or "Attributes" not in titles) and "__init__" in definition.all_members:
        parts.insert(1, call(name, definition["__init__"]))
    if parents:
        parts.insert(1, f"({', '.join(f'[{parent}](#{parent.lower()})' for parent in parents)})")
    for key, member in definition.members.items():
        if member.docstring and (key == "__call__" or not key.startswith("_")):
            head = call(f"{name}.{key}", member) if member.is_function else f"`{name}.{key}`"
            parts += [f"**{head}**", *prose(member)]
    return parts


def reference():
    package = griffe.load("intervene", search_paths=[ROOT])
    # Two headings that differ only in case would have one anchor.
    anchors = [n.lower() + "-function" * (n != n.title() in iv.__all__) for n in iv.__all__]
    index = ", ".join(map("[{}](#{})".format, iv.__all__, anchors))
    entries = []
    for name, anchor in zip(iv.__all__, anchors, strict=True):
        heading, *rest = entry(package, name)
        entries += [heading + " (function)" * anchor.endswith("-function"), *rest]
    return "\n\n".join([INTRODUCTION.rstrip(), index, *entries]) + "\n"


def commands_reference():
    parts = [
        "# Commands",
        "This page is generated from `--help`. [Use the command line](../how-to/commands.md) has "
        "examples.",
    ]
    actions = arguments.parser()._actions
    (commands,) = (own for own in actions if isinstance(own, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        rows = ["| argument | meaning |", "|---|---|"]
        for action in parser._actions[1:]:
            value = action.metavar or ",".join(action.choices or ()) or action.dest.upper()
            usage = " ".join([*action.option_strings, *[value] * (action.nargs != 0)])
            rows.append(f"| `{usage}` | {action.help % {}} |")
        parts += [f"## intervene {name}", parser.description.strip(), "\n".join(rows)]
    return "\n\n".join(parts) + "\n"


def test_the_references_are_current():
    assert PAGE.read_text("utf-8") == reference()
    assert COMMANDS_PAGE.read_text("utf-8") == commands_reference()


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
    COMMANDS_PAGE.write_text(commands_reference(), "utf-8")
