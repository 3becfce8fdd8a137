"""Every public name is documented in full."""

import dataclasses
import functools
import inspect
from pathlib import Path

import griffe
import pytest

import intervene as iv
from docs import api_page

ROOT = Path(__file__).parents[1]


@functools.cache
def package():
    """The library as the API page shows it."""
    return griffe.load(
        "intervene",
        search_paths=[ROOT],
        extensions=griffe.load_extensions(api_page.CompleteDocstrings),
        docstring_parser="google",
        docstring_options={"warnings": False},
    )


def sections_of(*docstrings):
    return [
        section
        for text in docstrings
        for section in griffe.Docstring(text or "").parse("google", warnings=False)
    ]


def kinds_of(sections):
    return {section.kind.value for section in sections}


def undescribed(names, sections):
    described = {
        entry.name.lstrip("*")
        for section in sections
        if section.kind.value in ("parameters", "attributes")
        for entry in section.value
        if entry.description.strip()
    }
    public = [name for name in names if name not in ("self", "cls") and name[0] != "_"]
    return [name for name in public if name not in described]


def function_gaps(name, function, docstrings):
    if not any(docstrings):
        return [f"{name} has no docstring"]
    signature = inspect.signature(function)
    parameters = list(signature.parameters)
    sections = sections_of(*docstrings)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
        # The page replaces `**options: Unpack[...]` with the options, and each needs a description.
        expanded = package()[f"{function.__module__}.{function.__qualname__}".partition(".")[2]]
        parameters = [parameter.name for parameter in expanded.parameters]
        sections += expanded.docstring.parsed
    gaps = [f"{name} does not describe {missing}" for missing in undescribed(parameters, sections)]
    returns_something = signature.return_annotation not in (None, "None")
    if returns_something and not kinds_of(sections) & {"returns", "yields"}:
        gaps.append(f"{name} does not say what it returns")
    return gaps


def class_gaps(cls):
    name, library = cls.__name__, cls.__module__.partition(".")[0]
    parents = [parent for parent in cls.__mro__ if parent.__module__.startswith(library)]
    sections = sections_of(*(parent.__doc__ for parent in parents))
    gaps = []
    # A dataclass without a docstring gets its signature as one.
    if not cls.__doc__ or cls.__doc__.startswith(f"{name}("):
        gaps.append(f"{name} has no docstring")
    names = []
    if dataclasses.is_dataclass(cls):
        names += [field.name for field in dataclasses.fields(cls)]
    kinds = kinds_of(sections_of(cls.__doc__))
    if "parameters" in kinds or "attributes" not in kinds:  # users do not construct a result class
        constructors = [parent.__init__ for parent in parents if "__init__" in vars(parent)]
        if constructors:
            names += inspect.signature(constructors[0]).parameters
    for missing in undescribed(dict.fromkeys(names), sections):
        gaps.append(f"{name} does not describe {missing}")

    for key in sorted({key for parent in parents for key in vars(parent)}):
        if key.startswith("_") and key != "__call__":
            continue
        versions = [vars(parent)[key] for parent in parents if key in vars(parent)]
        inherited = [version.__doc__ for version in versions]
        if isinstance(versions[0], property | functools.cached_property):
            if not any(inherited) and undescribed([key], sections):
                gaps.append(f"{name}.{key} has no docstring")
        elif inspect.isroutine(versions[0]):
            overrides_foreign = any(key in vars(p) for p in cls.__mro__ if p not in parents)
            if not overrides_foreign or key in ("forward", "__call__"):
                gaps += function_gaps(f"{name}.{key}", getattr(cls, key), inherited)
    return gaps


@pytest.mark.parametrize("name", iv.__all__)
def test_a_public_name_is_documented(name):
    value = getattr(iv, name)
    is_class = inspect.isclass(value)
    gaps = class_gaps(value) if is_class else function_gaps(name, value, [value.__doc__])
    assert not gaps, "\n".join(gaps)


def test_each_kind_of_gap_is_named():
    @dataclasses.dataclass
    class Result:
        """A result.

        Attributes:
            known: Described.
        """

        known: int
        unknown: int

        @property
        def size(self):
            return 0

        def scaled(self, factor) -> int:
            """Scale it."""

    assert class_gaps(Result) == [
        "Result does not describe unknown",
        "Result.scaled does not describe factor",
        "Result.scaled does not say what it returns",
        "Result.size has no docstring",
    ]
