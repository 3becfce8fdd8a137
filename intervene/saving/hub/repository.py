"""Downloading a save from a repository, and uploading one."""

import contextlib
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from intervene.errors import InputError, StorageError
from intervene.saving import archive
from intervene.saving.hub.card import Card
from intervene.saving.identity import Identity
from intervene.utils.warn import warn

if TYPE_CHECKING:
    from huggingface_hub import HfApi

AUDIT = "audit.json"
_CARD = "README.md"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_id(name: object) -> bool:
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
    """The local folder of a save: `path` itself, or the download if `path` is a Hub id."""
    if revision is None and not is_hub_id(path):
        return Path(path)
    from huggingface_hub import hf_hub_download

    name = os.fspath(path)
    try:
        file = hf_hub_download(name, archive.MANIFEST, revision=revision, token=token)
        folder = Path(file).parent  # named after its commit, which a later push cannot change
        tensors = archive.read_manifest(folder)["tensors"]["file"]
        hf_hub_download(name, tensors, revision=folder.name, token=token)
        if with_audit:
            _download_audit(name, folder.name, token)
    except StorageError:
        raise
    except Exception as error:  # the client's errors, and those of its HTTP library
        what = f"Nothing is saved at {name}: there is no such folder, and the Hub gave no save"
        if revision is not None:
            what = f"The Hub gave no save for {name} at the revision {revision!r}"
        raise StorageError(f"{what}. {one_line(error)}") from error
    return folder


def _download_audit(repo_id: str, commit: str, token: str | None) -> None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        hf_hub_download(repo_id, AUDIT, revision=commit, token=token)
    except LocalEntryNotFoundError:
        # The cache also remembers the files that a commit is known to lack.
        if try_to_load_from_cache(repo_id, AUDIT, revision=commit) is None:
            warn(f"The Hub cannot be reached, so {repo_id} may have an audit that is not shown.")
    except EntryNotFoundError:
        pass  # the save has no audit


def push(
    repo_id: str,
    save: Callable[[Path], None],
    card: Card,
    private: bool | None,
    revision: str | None,
    token: str | None,
) -> str:
    """Replace the save of a repository and update its card in one commit, and return its id."""
    from huggingface_hub import HfApi

    if card.audit is not None and not hasattr(card.audit, "to_json"):
        raise InputError(f"audit must be an iv.Audit, not {type(card.audit).__name__}.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        save(folder)
        with archive.read(folder, card.kind) as saved:
            card = replace(card, model=_without_path(saved.model) if saved.model else None)
            archive.write(folder, replace(saved, model=card.model))
        if card.audit is not None:
            card.audit.to_json(folder / AUDIT)
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
    api = HfApi(token=token)
    try:
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        # `create_repo` leaves the visibility of an existing repository as it is.
        if private and not api.model_info(repo_id).private:
            raise StorageError(
                f"{repo_id} is public, and private=True does not change that, so nothing was "
                "uploaded. Make it private in its settings, or choose another repository."
            )
        if revision not in (None, "main") and not str(revision).startswith("refs/pr/"):
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        return _commit(api, repo_id, revision, files, card)
    except StorageError:
        raise
    except Exception as error:
        raise StorageError(f"Nothing was uploaded to {repo_id}. {one_line(error)}") from error


def _without_path(model: Identity) -> Identity:
    """`model` without its name, unless that is a Hub id, so that no local path is published."""
    is_bare_id = bool(re.fullmatch(r"\w[\w.-]*", model.name)) and not Path(model.name).exists()
    if (is_hub_id(model.name) or is_bare_id) and not model.is_local:
        return model
    return replace(model, name="")


def _commit(
    api: "HfApi", repo_id: str, revision: str | None, files: dict[str, bytes], card: Card
) -> str:
    """Commit `files` and the card. The Hub refuses if the branch moves after it is read."""
    from huggingface_hub import CommitOperationAdd, CommitOperationDelete, RepoCard

    parent = api.model_info(repo_id, revision=revision).sha
    remote_files = api.list_repo_files(repo_id, revision=parent)
    page = RepoCard("---\n{}\n---\n")
    earlier = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in {_CARD, archive.MANIFEST}.intersection(remote_files):
            file = Path(api.hf_hub_download(repo_id, name, revision=parent, cache_dir=scratch))
            if name == _CARD:
                page = RepoCard(file.read_text(encoding="utf-8"))
            else:
                with contextlib.suppress(StorageError):  # a damaged save is simply replaced
                    earlier = archive.read_manifest(file.parent)
    if page.text.strip() and archive.MANIFEST not in remote_files:
        raise StorageError(
            f"{repo_id} holds something else, which its {_CARD} describes. "
            "Choose another repository."
        )
    if earlier and earlier["kind"] != card.kind:
        raise StorageError(
            f"{repo_id} holds a saved {earlier['kind']}. Use a repository for each save."
        )
    earlier_model = earlier.get("model") or {}
    card.write_into(page, repo_id, revision, earlier_model.get("name"))
    files = files | {_CARD: page.content.encode()}
    ours = (name for name in remote_files if name == AUDIT or archive.TENSOR_FILE.fullmatch(name))
    deletions = [CommitOperationDelete(name) for name in ours if name not in files]
    additions = [CommitOperationAdd(name, data) for name, data in files.items()]
    return api.create_commit(
        repo_id,
        [*deletions, *additions],
        commit_message=f"Upload {archive.with_article(card.kind)}",
        revision=revision,
        parent_commit=parent,
    ).oid


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
