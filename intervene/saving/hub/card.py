"""The model card of a save on the Hub. A push rewrites one marked part and keeps the rest."""

import os
import re
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from intervene.saving.archive import with_article
from intervene.saving.identity import Identity

if TYPE_CHECKING:
    from huggingface_hub import RepoCard

_BEGIN = "<!-- Each push replaces what follows, up to the closing comment. Write outside it. -->"
_END = "<!-- The generated part ends here. -->"
_GENERATED = re.compile(rf"^{re.escape(_BEGIN)}$.*?^{re.escape(_END)}$\n?", re.M | re.S)
# Version 0.1.0 wrote no comments. Each of its sections is a heading and an indented block.
_TITLE = "# An (?:alignment|edit) for intervene-torch"
_BLOCK = r"\n(?:\n*    .*\n)+"


class AuditLike(Protocol):
    """The part of `Audit` that this layer needs, since it cannot import that class."""

    def to_json(self, path: str | os.PathLike[str]) -> None: ...


@dataclass(frozen=True)
class Card:
    """The contents of the generated part of a model card.

    Attributes:
        kind: The kind of save, such as `"alignment"` or `"circuit"`.
        lines: The lines of plain text that describe what is saved.
        example: The line of Python that ends the example. It uses `model` and `loaded`.
        model: The model that the save was made for. `push` fills it in from the save.
    """

    kind: str
    lines: list[str]
    example: str
    audit: AuditLike | None = None
    model: Identity | None = None

    def write_into(
        self, page: "RepoCard", repo_id: str, revision: str | None, earlier_model: str | None
    ) -> None:
        """Update a repository's card. `earlier_model` is the model of the save being replaced."""
        data = page.data
        name = self.model.name if self.model else ""
        data["library_name"] = data.get("library_name") or "intervene"
        if data.get("base_model") in (None, earlier_model):  # otherwise the owner chose it
            data["base_model"] = name if "/" in name else None
        tags = data.get("tags") or []
        tags = [tags] if isinstance(tags, str) else tags
        data["tags"] = list(dict.fromkeys([*tags, "interpretability", self.kind]))
        before, after = _surrounding_text(page.text)
        page.text = f"{before}{_BEGIN}\n{self._sections(repo_id, revision)}\n{_END}\n{after}"

    def _sections(self, repo_id: str, revision: str | None) -> str:
        """The generated Markdown. Users' text goes in code blocks, so that it is never markup."""
        facts = list(self.lines)
        if self.model:
            facts.append(f"Made for {self.model}")
        where = repr(repo_id)
        if revision is not None:
            where += f", revision={revision!r}"
        use = (
            "import intervene as iv\n\n"
            "model = iv.IntervenableModel(net, tokenizer=tokenizer)\n"
            f"loaded = iv.{self.kind.title()}.from_pretrained({where}, model=model)\n"
            f"{self.example}"
        )
        title = f"# {with_article(self.kind).capitalize()} for intervene-torch"
        sections = {title: "\n".join(facts), "## Use": use}
        if self.kind == "alignment":
            sections["## Audit"] = repr(self.audit) if self.audit else "None was uploaded."
        return "".join(
            f"\n{heading}\n\n{textwrap.indent(text, '    ')}\n"
            for heading, text in sections.items()
        )


def _surrounding_text(text: str) -> tuple[str, str]:
    """What comes before the generated part of a card, and what comes after it."""
    if match := _GENERATED.search(text):
        return text[: match.start()], text[match.end() :]
    if match := re.search(f"^{_TITLE}{_BLOCK}", text, re.M):
        after = text[match.end() :]
        for heading in ("## Use", "## Audit"):
            after = re.sub(f"\n{heading}{_BLOCK}", "", after, count=1)
        return text[: match.start()], after
    return f"{text}\n", ""
