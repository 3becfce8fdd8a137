"""Which column of a table holds which part of an example."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from intervene.data.differences import names_a_difference
from intervene.data.values import info_keys
from intervene.errors import Argument, InputError, suggest
from intervene.example_files.records import Records, column_key
from intervene.inputs.images.regions import IMAGE, names_an_image

ROLES = ("base", "source", "label", "base_label", "choices")
_DEFAULT_VARIABLE = "X"


@dataclass(frozen=True)
class PromptColumns:
    """The index of a prompt's column, of each span's text and occurrence, and of any image."""

    text: int
    spans: dict[str, int]
    occurrences: dict[str, int]
    image: int | None = None


@dataclass(frozen=True)
class Columns:
    """The index of the column that holds each part of an example.

    Attributes:
        sources: There are none in a table of prompts and answers.
        choices: One column that lists them, or a column for each.
        values: The columns of the variables' values, by their key in an example's `info`.
    """

    base: PromptColumns
    sources: dict[str, PromptColumns]
    label: int
    base_label: int | None
    choices: frozenset[int]
    values: dict[str, int]

    @property
    def used(self) -> set[int]:
        """Every column that is read."""
        indices = {self.label, *self.choices, *self.values.values()}
        if self.base_label is not None:
            indices.add(self.base_label)
        for prompt in (self.base, *self.sources.values()):
            indices |= {prompt.text, *prompt.spans.values(), *prompt.occurrences.values()}
            if prompt.image is not None:
                indices.add(prompt.image)
        return indices

    def others(self, header: Sequence[str]) -> dict[str, int]:
        """The remaining columns, by their key in an example's `info`.

        The keys for a variable's values are left out, so that no column fills them by chance.
        """
        reserved = {key for name in self.sources for key in info_keys(name)}
        names = [column.strip() for column in header]
        used = self.used
        counts = Counter(names)
        return {
            name: index
            for index, name in enumerate(names)
            if name and index not in used and name not in reserved and counts[name] == 1
        }


def checked_names(names: Mapping[str, str | None] | None) -> dict[str, str]:
    """Check the `columns` argument, which maps roles such as `base` to the user's names.

    A source of `None`, which says that there is none, becomes the empty name.
    """
    if names is None:
        return {}
    if not isinstance(names, Mapping):
        raise InputError("columns must map our names to yours, as in {'base': 'prompt'}.")
    checked = {}
    for role, name in names.items():
        if role == "source" and name is None:
            name = ""
        if not (isinstance(role, str) and isinstance(name, str)):
            raise InputError(f"columns must map text to text, not {role!r} to {name!r}.")
        if role not in ROLES and not re.fullmatch("source_.+", role):
            raise InputError(f"columns has {role!r}. {suggest(role, (*ROLES, 'source_X'))}")
        checked[role] = name
    return checked


def find_columns(
    records: Records,
    names: Mapping[str, str],
    spans: Sequence[str],
    needs_source: bool,
    with_images: bool,
) -> Columns:
    """Match the header, where `names` has the user's own names for some columns."""
    keys = [column_key(column) for column in records.header]
    counts = Counter(keys)
    index_of = {key: index for index, key in enumerate(keys)}

    def find(*candidates: str) -> int | None:
        for key in map(column_key, candidates):
            if counts[key] > 1:
                raise InputError(f"{records.name} has the column {key!r} twice.")
            if key in index_of:
                return index_of[key]
        return None

    def required(role: str, *candidates: str, fix: str = "") -> int:
        index = find(*candidates)
        if index is not None:
            return index
        listed = ", ".join(f"{column!r:.40}" for column in records.header[:12])
        rename = "Rename one, or name it with ", Argument("columns", {role: "NAME"}), "."
        raise InputError(
            f"{records.name} has no column {' or '.join(map(repr, candidates))}. "
            f"Its columns are {listed or 'none'}. ",
            *([fix] if fix else rename),
        )

    def prompt(role: str, column: str) -> PromptColumns:
        owners = (column, role, role.partition("_")[0])
        image = find(*(f"{owner}_{IMAGE}" for owner in owners), IMAGE) if with_images else None
        if role != "base" and find(f"{role}_{IMAGE}") == image is not None and find(column) is None:
            return replace(base, image=image)  # the same text, with another image
        text = required(role, column)
        span_columns, occurrences = {}, {}
        for span in spans:
            if image is not None and names_an_image(span):
                continue
            candidates = dict.fromkeys([*(f"{owner}_{span}" for owner in owners), span])
            if names_a_difference(span) and find(*candidates) is None:
                continue  # the library finds this one in each pair
            fix = f"The span {span!r} needs one, with its text in each prompt."
            span_columns[span] = required(role, *candidates, fix=fix)
            occurrence = find(*(f"{name}_occurrence" for name in candidates))
            if occurrence is not None:
                occurrences[span] = occurrence
        return PromptColumns(text, span_columns, occurrences, image)

    base = prompt("base", names.get("base", "base"))
    roles = {role: name for role, name in names.items() if role.startswith("source")}
    if not roles:
        # The column "source" of a table of translations, say, may have been named as the base.
        taken = {column_key(name) for name in names.values()}
        free = [column for column in records.header if column_key(column) not in taken]
        roles = _source_columns(free, [*spans, IMAGE] if with_images else spans)
    has_source_images = with_images and find(f"source_{IMAGE}") is not None
    if not roles and (needs_source or has_source_images):
        roles = {"source": "source"}
    sources = {
        role[len("source_") :] or _DEFAULT_VARIABLE: prompt(role, column)
        for role, column in roles.items()
        if column or needs_source
    }
    label = required("label", names.get("label", "label"))
    base_label_name = names.get("base_label")
    choices: tuple[int, ...] = ()
    # Choices are read only if the user names their column, since many tables have such a column
    # that is not meant to change accuracy.
    if choices_name := names.get("choices"):
        stem = re.escape(column_key(choices_name).removesuffix("s"))
        numbered = [
            index for index, key in enumerate(keys) if re.fullmatch(rf"{stem}(_?\d+|_[a-z])", key)
        ]
        if find(choices_name) is None and len(numbered) > 1:
            choices = tuple(numbered)
        else:
            choices = (required("choices", choices_name),)
    values: dict[str, int] = {}
    for variable in sources:
        suffixes = [f"{variable}_value"]
        if len(sources) == 1:
            suffixes.append("value")
        base_key, source_key = info_keys(variable)
        for suffix in suffixes:
            in_base, in_source = find(f"base_{suffix}"), find(f"source_{suffix}")
            if in_base is not None and in_source is not None:
                values = {base_key: in_base, source_key: in_source} | values
    return Columns(
        base,
        sources,
        label,
        required("base_label", base_label_name) if base_label_name else find("base_label"),
        frozenset(choices),
        values,
    )


def _source_columns(header: Sequence[str], spans: Sequence[str]) -> dict[str, str]:
    """The column `source`, or else each `source_X` that is not a source's label or span."""
    keys = {column_key(column): column for column in header}
    if "source" in keys:
        return {"source": "source"}
    candidates = dict.fromkeys(key for key in keys if re.fullmatch("source_.+", key))
    not_variables = {"label", *(column_key(span) for span in spans)}
    roles = {}
    for key in candidates:
        suffix = key.removeprefix("source_")
        if suffix in not_variables or f"base_{suffix}" in keys:
            continue
        # A column such as source_verb_subject belongs to the column source_verb.
        if any(key[: gap.start()] in candidates for gap in re.finditer("_", key)):
            continue
        variable = re.sub(r"^\W*source[\s_-]+", "", keys[key], flags=re.I).strip()
        roles[f"source_{variable}"] = keys[key]
    return roles
