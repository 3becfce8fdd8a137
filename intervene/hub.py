"""Saves on the Hugging Face Hub."""

import contextlib
import os
import re
import tempfile
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from intervene import archive
from intervene.errors import InputError, StorageError
from intervene.identity import Identity

AUDIT, _CARD = "audit.json", "README.md"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class Evidence(Protocol):
    """An `Audit`, for code that sits below it."""

    def to_json(self, path: str | os.PathLike[str]) -> None: ...


@dataclass(frozen=True)
class Card:
    """What a model card says.

    Attributes:
        parts: What is saved, in words.
        edits: The expression that makes edits of the `loaded` save.
    """

    kind: str
    parts: list[str]
    model: Identity | None
    edits: str
    audit: Evidence | None = None

    def text(self, repo_id: str, revision: str | None) -> str:
        """The card as Markdown. Users' text stands in code blocks, where it stays text."""
        from huggingface_hub import ModelCardData

        name = self.model.name if self.model else ""
        data = ModelCardData(
            library_name="intervene",
            base_model=name if _is_hub_id(name) else None,
            tags=["interpretability", self.kind],
        )
        facts = [*self.parts, *([f"Made for {self.model}"] if self.model else [])]
        where = repr(repo_id) + ("" if revision is None else f", revision={revision!r}")
        use = (
            "import intervene as iv\n\n"
            "model = iv.IntervenableModel(net, tokenizer=tokenizer)\n"
            f"loaded = iv.{self.kind.title()}.from_pretrained({where}, model=model)\n"
            f"model(base, {self.edits}).output"
        )
        sections = {f"# An {self.kind} for intervene-torch": "\n".join(facts), "## Use": use}
        if self.kind == "alignment":
            sections["## Audit"] = repr(self.audit) if self.audit else "None was uploaded."
        body = "".join(
            f"\n{heading}\n\n{textwrap.indent(text, '    ')}\n"
            for heading, text in sections.items()
        )
        return f"---\n{data.to_yaml()}\n---\n{body}"


def _is_hub_id(name: object) -> bool:
    """Whether `name` is `owner/repository`, and no folder here has the owner's name."""
    return (
        isinstance(name, str) and bool(_HUB_ID.fullmatch(name)) and not Path(name).parent.exists()
    )


def folder_of(
    path: str | os.PathLike[str],
    revision: str | None,
    token: str | None,
    *,
    with_audit: bool = False,
) -> Path:
    """`path` if it means a folder, and otherwise the download of that repository's save."""
    if revision is None and not _is_hub_id(path):
        return Path(path)
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    name = os.fspath(path)
    try:
        file = hf_hub_download(name, archive.MANIFEST, revision=revision, token=token)
        folder = Path(file).parent  # named after its commit, which a later push cannot change
        tensors = archive.read_manifest(folder)["tensors"]["file"]
        hf_hub_download(name, tensors, revision=folder.name, token=token)
        if with_audit:
            with contextlib.suppress(EntryNotFoundError):
                hf_hub_download(name, AUDIT, revision=folder.name, token=token)
    except StorageError:
        raise
    except Exception as error:  # the client's errors, and those of its HTTP library
        what = f"Nothing is saved at {name}: there is no such folder, and the Hub gave no save"
        if revision is not None:
            what = f"The Hub gave no save for {name} at the revision {revision!r}"
        raise StorageError(f"{what}. {_cause(error)}") from error
    return folder


def push(
    repo_id: str,
    save: Callable[[Path], None],
    card: Card,
    private: bool | None,
    revision: str | None,
    token: str | None,
) -> str:
    """Replace the save and the card of a repository in one commit, and return its id."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

    if card.audit is not None and not hasattr(card.audit, "to_json"):
        raise InputError(f"audit must be an iv.Audit, not {type(card.audit).__name__}.")
    with tempfile.TemporaryDirectory() as scratch:
        save(folder := Path(scratch))
        if card.audit is not None:
            card.audit.to_json(folder / AUDIT)
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
    api = HfApi(token=token)
    try:
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        if revision not in (None, "main"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        there = api.list_repo_files(repo_id, revision=revision)
        if _CARD in there and archive.MANIFEST not in there:
            raise StorageError(
                f"{repo_id} holds something else, whose {_CARD} would be replaced. "
                "Choose another repository."
            )
        files[_CARD] = card.text(repo_id, revision).encode()
        stale = [
            name
            for name in there
            if name not in files and (name == AUDIT or archive.TENSOR_FILE.fullmatch(name))
        ]
        commit = api.create_commit(
            repo_id,
            [*map(CommitOperationDelete, stale), *map(CommitOperationAdd, files, files.values())],
            commit_message=f"Upload an {card.kind}",
            revision=revision,
        )
    except StorageError:
        raise
    except Exception as error:
        raise StorageError(f"Nothing was uploaded to {repo_id}. {_cause(error)}") from error
    return commit.oid


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
