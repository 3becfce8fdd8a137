"""docs/api.md is made from the docstrings. Run this module to write it again."""

import inspect
import re
from pathlib import Path

import griffe

import intervene as iv

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "api.md"
INTRODUCTION = """# API reference

Made from the docstrings by `python -m tests.test_reference`.
Every name is an attribute of `intervene`. A class also has the members of those in brackets.
"""


def prose(found):
    for section in found.docstring.parse("google", warnings=False) if found.docstring else ():
        if isinstance(section.value, str):
            yield section.value
        else:
            items = [
                f"- `{own.name}`: {' '.join(own.description.split())}" for own in section.value
            ]
            yield "\n".join(items)


def call(name, function):
    parts, kinds = [], griffe.ParameterKind
    for own in function.parameters:
        if own.kind is kinds.keyword_only and not any(part[0] == "*" for part in parts):
            parts.append("*")
        stars = {kinds.var_positional: "*", kinds.var_keyword: "**"}.get(own.kind, "")
        default = f"={own.default}" * (own.default is not None and not stars)
        parts += [f"{stars}{own.name}{default}"] * (own.name not in ("self", "cls"))
    result = str(function.returns).strip("'\"")
    return f"`{name}({', '.join(parts)})`" + f" gives `{result}`" * (result != "None")


def entry(package, name):
    value = getattr(iv, name)
    found = package[f"{value.__module__.removeprefix('intervene.')}.{name}"]
    if found.is_function:
        return [f"## {name}", call(name, found), *prose(found)]
    parents = [c.__name__ for c in value.__mro__[1:] if c.__name__ in iv.__all__]
    parts = [f"## {name}", *prose(found)]
    if (
        not re.search("^Attributes:", inspect.getdoc(value), re.M)
        and "__init__" in found.all_members
    ):
        parts.insert(1, call(name, found["__init__"]))
    if parents:
        parts.insert(1, f"({', '.join(f'[{own}](#{own.lower()})' for own in parents)})")
    for key, member in found.members.items():
        if member.docstring and (key == "__call__" or not key.startswith("_")):
            head = call(f"{name}.{key}", member) if member.is_function else f"`{name}.{key}`"
            parts += [f"**{head}**", *prose(member)]
    return parts


def reference():
    package = griffe.load("intervene", search_paths=[ROOT])
    # Of two headings that differ only in case, the second gets a numbered anchor.
    anchors = [n.lower() + "-1" * (n != n.title() in iv.__all__) for n in iv.__all__]
    index = ", ".join(map("[{}](#{})".format, iv.__all__, anchors))
    entries = [part for name in iv.__all__ for part in entry(package, name)]
    return "\n\n".join([INTRODUCTION.rstrip(), index, *entries]) + "\n"


def test_the_reference_is_current():
    assert PAGE.read_text("utf-8") == reference()


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
