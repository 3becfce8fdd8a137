"""A snapshot of the public signatures. Lines may be added to it, but not changed or removed."""

import dataclasses
import inspect
from pathlib import Path

import intervene as iv
from intervene.cli import arguments

SNAPSHOT = Path(__file__).parent / "fixtures" / "api.txt"


def signature(function):
    """Names, kinds and defaults. Annotations print differently from one Python to the next."""
    found = inspect.signature(function)
    parameters = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def describe():
    lines = []
    for name in iv.__all__:
        value = getattr(iv, name)
        if not inspect.isclass(value):
            lines.append(name + signature(value))
            continue
        parents = [cls for cls in value.__mro__ if cls.__module__.startswith("intervene")]
        lines += [f"{name} is a {cls.__name__}" for cls in parents[1:]]
        if issubclass(value, Exception):
            lines.append(f"{name} is a {value.__mro__[len(parents)].__name__}")
            continue
        lines.append(name + signature(value))
        members = {member for cls in parents for member in vars(cls)}
        if dataclasses.is_dataclass(value):
            members |= {field.name for field in dataclasses.fields(value)}
        for member in sorted(members):
            if not member.startswith("_") or member in ("__call__", "__getitem__", "__iter__"):
                found = getattr(value, member, None)
                lines.append(f"{name}.{member}{signature(found) if callable(found) else ''}")
    return "\n".join([*lines, *flags(arguments.parser())]) + "\n"


def flags(parser):
    for action in parser._actions:
        if isinstance(action.choices, dict):
            yield from (line for command in action.choices.values() for line in flags(command))
        else:
            name = f"{parser.prog} {' '.join(action.option_strings) or action.dest}"
            yield f"{name} {'is required' if action.required else f'= {action.default}'}"
            yield from (f"{name} takes {choice}" for choice in action.choices or ())


def test_public_signatures():
    assert describe() == SNAPSHOT.read_text()


if __name__ == "__main__":
    SNAPSHOT.write_text(describe())
