"""Finding and reading a published autoencoder's files, in a folder or on the Hub."""

import json
import os
import pickle
import zipfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np
import safetensors.torch
import torch

from intervene.errors import InputError, StorageError
from intervene.interventions.bases.autoencoders import formats, trained_sites
from intervene.interventions.bases.autoencoders.dictionary import Dictionary
from intervene.saving.hub.repository import is_hub_id, one_line
from intervene.sites import Site, is_pair

# For the name of each file of weights: that of the config beside it, and what reads the two.
_FORMATS = {
    "sae_weights.safetensors": ("cfg.json", formats.saelens),
    "sae.safetensors": ("cfg.json", formats.sparsify),
    "params.npz": ("config.json", formats.gemma_scope),
    "params.safetensors": ("config.json", formats.gemma_scope),
    "ae.pt": ("config.json", formats.dictionary_learning),
}
_LISTED = 5
_DAMAGE = (
    *(OSError, EOFError, ValueError, TypeError, AttributeError, RuntimeError),
    *(pickle.UnpicklingError, zipfile.BadZipFile, safetensors.SafetensorError),
)


def find(
    path: str | os.PathLike[str], subfolder: str | None, revision: str | None, token: str | None
) -> tuple[Path, str]:
    """The local file of weights, and the full name of the folder that it is from."""
    if revision is None and not is_hub_id(path):
        root = Path(path, subfolder or "").absolute()
        if not root.exists():
            raise StorageError(f"There is no folder {root}.")
        if root.is_file() and root.name in _FORMATS:
            return root, root.parent.as_posix()
        names = (file.relative_to(root).as_posix() for file in root.rglob("*"))
        file = root / _only_one(names, str(root), "")
        return file, file.parent.as_posix()
    from huggingface_hub import HfApi

    api, repo_id = HfApi(token=token), os.fspath(path)
    try:
        commit = api.model_info(repo_id, revision=revision).sha
        remote_files = api.list_repo_files(repo_id, revision=commit)
        weights = PurePosixPath(_only_one(remote_files, repo_id, subfolder or ""))
        config = str(weights.with_name(_FORMATS[weights.name][0]))
        if config in remote_files:
            api.hf_hub_download(repo_id, config, revision=commit)
        file = Path(api.hf_hub_download(repo_id, str(weights), revision=commit))
    except StorageError:
        raise
    except Exception as error:  # the client's errors, and those of its HTTP library
        raise StorageError(
            f"There is no folder {repo_id}, and the Hub gave no autoencoder. {one_line(error)}"
        ) from error
    return file, str(repo_id / weights.parent)


def _only_one(names: Iterable[str], place: str, subfolder: str) -> str:
    """The one file of weights among `names` that is in `subfolder`, or else below it."""
    files = [PurePosixPath(name) for name in names]
    files = sorted(x for x in files if x.name in _FORMATS and x.is_relative_to(subfolder))
    files = [file for file in files if file.parent == PurePosixPath(subfolder)] or files
    if not files:
        raise StorageError(
            f"{PurePosixPath(place, subfolder)} holds no autoencoder. Its weights must be in one "
            f"of {', '.join(_FORMATS)}. For what this library saved, use Alignment.from_pretrained."
        )
    if len(files) > 1:
        folders = ", ".join(repr(str(file.parent)) for file in files[:_LISTED])
        raise StorageError(
            f"{place} holds {len(files)} autoencoders. Give subfolder=, such as {folders}."
        )
    return str(files[0])


def read(
    file: Path, name: str, site: Site | None, scale: float | None, centred: bool | None
) -> tuple[Dictionary, Site | None]:
    """The autoencoder that `find` found, with its site. The arguments override the files."""
    config_name, describe = _FORMATS[file.name]
    config_file = file.with_name(config_name)
    try:
        is_optional = describe is formats.gemma_scope and not config_file.exists()
        config = {} if is_optional else json.loads(config_file.read_bytes())
        weights = _weights(file)
        found = describe(config, weights, name)
        if weights:
            raise StorageError(f"it has weights of no known meaning: {', '.join(weights)}")
        if site is not None and describe is formats.gemma_scope:
            standardises = trained_sites.reads_before_norm(site)
            found.form = replace(found.form, transcodes=is_pair(site), standardises=standardises)
        return found.dictionary(scale, centred), site or found.site
    except InputError:
        raise
    except KeyError as error:
        raise StorageError(f"The autoencoder in {name} cannot be read: it lacks {error}.") from None
    except (StorageError, *_DAMAGE) as error:
        raise StorageError(f"The autoencoder in {name} cannot be read: {error}.") from error


def _weights(file: Path) -> formats.Weights:
    """The tensors of `file`, in float32. No code in it is run."""
    if file.suffix == ".npz":
        with np.load(file, allow_pickle=False) as arrays:
            tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    elif file.suffix == ".pt":
        try:
            tensors = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise StorageError(f"{file.name} is not a plain dict of tensors") from None
    else:
        tensors = safetensors.torch.load_file(file)
    return {name: tensor.float() for name, tensor in tensors.items()}
