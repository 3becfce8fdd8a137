"""Reading the LoReFT and DiReFT that pyreft saves, without pyreft and without running a pickle."""

import json
import os
import re
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from intervene.architectures import Architecture
from intervene.errors import InputError, InterveneError, StorageError
from intervene.indexing import Ends
from intervene.interventions import pyvene
from intervene.interventions.edit import Edit
from intervene.interventions.learned import DiReFT, LoReFT
from intervene.sites import Site

_TYPES = {"LoreftIntervention": LoReFT, "DireftIntervention": DiReFT}


def read(path: str | os.PathLike[str], token: Any, architecture: Architecture | None) -> list[Edit]:
    """The edits in a folder, at the tokens that `token` gives."""
    folder = Path(path).expanduser()
    if not (folder / "config.json").is_file():
        raise StorageError(f"{folder} is not a pyreft save: it has no config.json.")
    if (folder / "pytorch_model.bin").exists():
        warnings.warn(
            f"{folder} also holds weights of the model, such as a LoRA's, which are not read.",
            stacklevel=3,
        )
    try:
        config = json.loads((folder / "config.json").read_bytes())
        entries = pyvene.entries_of(config, "pyreft", tuple(_TYPES))
        tokens = _tokens(token, [(entry.layer, entry.component) for entry in entries], folder)
        values: dict[object, dict[str, Tensor]] = {}  # linked interventions share their weights
        edits: list[Edit] = []
        for entry, own in zip(entries, tokens, strict=True):
            if entry.partition:
                raise StorageError(f"{entry.key} has a subspace partition, which is not read.")
            if entry.rotation not in values:
                values[entry.rotation] = _values(folder, entry)
            site = _site(entry, own, architecture)
            edits.append(_TYPES[entry.kind]._from_values(site, values[entry.rotation]))
    except InterveneError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError) as error:
        raise StorageError(f"{folder} is not a valid pyreft save: {error!r}") from error
    return edits


def _tokens(token: Any, places: list[tuple[int, str]], folder: Path) -> list[Any]:
    """The tokens of each intervention. With weights for each end, every place occurs twice."""
    if isinstance(token, str):
        if not token or not (match := re.fullmatch(r"(?:f(\d+))?\+?(?:l(\d+))?", token)):
            raise InputError(f"token={token!r} is not like pyreft's positions, such as 'f7+l7'.")
        token = Ends(*(int(count or 0) for count in match.groups()))
    if isinstance(token, dict) or max(Counter(places).values()) == 1:
        return [pyvene.option_for(index, token, "token") for index in range(len(places))]
    half = len(places) // 2
    if isinstance(token, Ends) and token.first and token.last and places[:half] == places[half:]:
        return [Ends(token.first, 0)] * half + [Ends(0, token.last)] * half
    raise InputError(
        f"{folder} has several interventions at one place. If it has one for each end of the "
        "prompt, give both, as in token='f7+l7'. Otherwise give each its own, as in "
        "token={0: 0, 1: -1}."
    )


def _site(entry: pyvene.Entry, token: Any, architecture: Architecture | None) -> Site:
    """The site, which is named if pyreft gave the path of a block's output."""
    block = re.fullmatch(r"[\w.]*\b(?:layers?|h)\[(\d+)\]\.output", entry.component)
    if block and entry.unit == "pos":
        return Site("block_output", layer=int(block[1]), token=token)
    return pyvene.site_of(replace(entry, units=1), token, None, architecture)


def _values(folder: Path, entry: pyvene.Entry) -> dict[str, Tensor]:
    file, state = pyvene.load_tensors(folder, entry)
    if entry.kind == "LoreftIntervention":
        rotation, prefix = state["rotate_layer"], ""
    else:
        rotation, prefix = pyvene.orthogonal_weight(state, file), "learned_source."
    exact = rotation.double()
    gap = (exact.T @ exact - torch.eye(exact.shape[1])).abs().max().item()
    if not gap <= 1e-3 + 2 * torch.finfo(rotation.dtype).eps:
        raise StorageError(f"The rotation in {file} is not orthonormal (off by {gap:.2g}).")
    found = {"rotation": rotation} | {name: state[prefix + name] for name in ("weight", "bias")}
    return {name: nn.Parameter(x.float().contiguous()) for name, x in found.items()}
