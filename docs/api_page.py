"""Sets up `api.md` for mkdocstrings. `mkdocs.yml` loads this as a hook and a griffe extension."""

import re
from collections.abc import Iterator
from typing import Any

import griffe

import intervene


def anchors() -> dict[str, str]:
    """The anchor of each public name, such as `boundless` or `train_das`."""
    classes = {name.lower() for name in intervene.__all__ if name[0].isupper()}
    return {
        name: f"{name}-function" if name in classes else name.lower() for name in intervene.__all__
    }


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Add an entry for each public name to `api.md`."""
    if page.file.src_uri != "api.md":
        return markdown
    entries = [
        f'<div id="{anchor}"></div>\n\n::: intervene.{name}' for name, anchor in anchors().items()
    ]
    return "\n\n".join([markdown, *entries])


class CompleteDocstrings(griffe.Extension):
    """Gives each class and function the parts of its documentation that are written elsewhere."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        """Rename a section called "Example", since griffe finds doctests only under "Examples"."""
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^Example:$", "Examples:", obj.docstring.value)

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        """Inherit the descriptions of members, and hide a constructor that users do not call."""
        for parent in cls.mro():
            for name, member in cls.members.items():
                if not member.is_alias and not member.docstring and name in parent.members:
                    member.docstring = parent.members[name].docstring

        attributes = _entries(cls, griffe.DocstringSectionAttributes)
        is_result = bool(attributes) and not _entries(cls, griffe.DocstringSectionParameters)
        if is_result and "__init__" in cls.members:
            cls.del_member("__init__")

        described = {attribute.name for attribute in attributes}
        inherited = [entry for name, entry in _attributes(cls).items() if name not in described]
        if inherited and cls.docstring:
            _section(cls.docstring, griffe.DocstringSectionAttributes).value.extend(inherited)

    def on_function(self, *, func: griffe.Function, **_: Any) -> None:
        """Replace `**options: Unpack[Options]` with a parameter for each key of `Options`.

        griffe's `unpack_typeddict` extension misses inherited keys, and ignores "Attributes".
        """
        last = func.parameters[-1] if len(func.parameters) else None
        if last is None or not isinstance(last.annotation, griffe.ExprSubscript):
            return
        if last.annotation.canonical_name != "Unpack" or not func.docstring:
            return
        options = func.modules_collection[last.annotation.slice.canonical_path]
        descriptions = _attributes(options)
        section = _section(func.docstring, griffe.DocstringSectionParameters)
        section.value = [entry for entry in section.value if entry.name.lstrip("*") != last.name]
        described = {entry.name for entry in section.value}

        del func.parameters[last.name]
        for key in _keys(options):
            if key.name in func.parameters:
                continue
            kind = griffe.ParameterKind.keyword_only
            func.parameters.add(
                griffe.Parameter(key.name, annotation=key.annotation, kind=kind, default="...")
            )
            if key.name in descriptions and key.name not in described:
                description = descriptions[key.name].description
                section.value.append(
                    griffe.DocstringParameter(
                        key.name, description=description, annotation=key.annotation, value="..."
                    )
                )


def _keys(typed_dict: griffe.Class) -> Iterator[griffe.Attribute]:
    """The keys of a typed dictionary, followed by those that it inherits."""
    for cls in [typed_dict, *typed_dict.mro()]:
        yield from (member for member in cls.members.values() if member.is_attribute)


def _attributes(cls: griffe.Class) -> dict[str, griffe.DocstringAttribute]:
    """The entries under "Attributes" in a class and its parents. The nearest class wins."""
    entries: dict[str, griffe.DocstringAttribute] = {}
    for owner in [cls, *cls.mro()]:
        for entry in _entries(owner, griffe.DocstringSectionAttributes):
            entries.setdefault(entry.name, entry)
    return entries


def _entries(cls: griffe.Class, kind: type[griffe.DocstringSection]) -> list[Any]:
    """The entries in one kind of section of a class's docstring."""
    sections = cls.docstring.parsed if cls.docstring else []
    return [entry for section in sections if isinstance(section, kind) for entry in section.value]


def _section(docstring: griffe.Docstring, kind: type[Any]) -> Any:
    """The docstring's section of that kind. If it has none, one is added after the first text."""
    for section in docstring.parsed:
        if isinstance(section, kind):
            return section
    docstring.parsed.insert(1, kind([]))
    return docstring.parsed[1]
