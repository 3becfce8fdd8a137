"""Reading the interventions that pyreft saves, without pyreft and without running pickled code."""

import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from intervene.architectures import Architecture
from intervene.errors import InputError, InterveneError, SiteError, StorageError
from intervene.interventions.bases.rotation import orthonormality_error
from intervene.interventions.edit import Edit
from intervene.interventions.formats import pyvene
from intervene.interventions.learned import DiReFT, LoReFT
from intervene.saving.archive import MALFORMED, read_json
from intervene.sites import ModuleSite, Site
from intervene.utils.indexing import Ends
from intervene.utils.warn import warn

# Each of pyreft's classes computes what one of these two does, with some choice of weights.
_TYPES = {
    "LoreftIntervention": LoReFT,
    "ConsreftIntervention": LoReFT,
    "DireftIntervention": DiReFT,
    "NodireftIntervention": DiReFT,
    "NoreftIntervention": DiReFT,
    "LobireftIntervention": DiReFT,
}
_CHECKPOINT = "intervenable_model"  # the folder that pyreft's trainer makes in a checkpoint
# Later releases of pyvene write an underscore for each dot of a file's name.
_FILE_NAME = re.compile(
    r"intkey_(?P<key>(?:layer[._](?P<layer>\d+)[._])?comp[._](?P<component>.+)"
    r"[._]unit[._](?P<unit>.+)[._]nunit[._]\d+#(?P<copy>\d+))\.bin"
)
# The paths that can only mean a block of a language model, as a tower's or an encoder's cannot.
_LANGUAGE_BLOCK = re.compile(
    r"(?:(?:base_model|model|language_model|transformer|gpt_neox)[._])*"
    r"(?:layers|h)\[(\d+)\][._]output"
)
_LARGEST_EMPTY_FILE = 10_000


def read(path: str | os.PathLike[str], token: Any, architecture: Architecture | None) -> list[Edit]:
    """The edits in a folder, at the tokens that `token` gives."""
    folder = Path(path).expanduser()
    if (folder / _CHECKPOINT).is_dir() and not any(folder.glob("intkey_*.bin")):
        folder /= _CHECKPOINT
    try:
        if (folder / "config.json").is_file():
            config = read_json(folder / "config.json")
            entries = pyvene.entries_of(config, "pyreft", tuple(_TYPES))
        else:
            entries = _entries_of_checkpoint(folder, architecture)
        tokens = _tokens(token, [(entry.layer, entry.component) for entry in entries], folder)
        values: dict[object, dict[str, Tensor]] = {}  # linked interventions share their weights
        edits: list[Edit] = []
        for entry, entry_token in zip(entries, tokens, strict=True):
            if entry.partition:
                raise StorageError(f"{entry.key} has a subspace partition, which is not read.")
            if entry.rotation not in values:
                values[entry.rotation] = _values(folder, entry)
            site = _site(entry, entry_token, architecture)
            edits.append(_TYPES[entry.kind]._from_values(site, values[entry.rotation]))
    except InterveneError:
        raise
    except MALFORMED as error:
        raise StorageError(f"{folder} is not a valid pyreft save: {error!r:.300}") from error
    # A trainer writes this file even if no weight of the model trains.
    weights = folder / "pytorch_model.bin"
    if weights.is_file() and (
        weights.stat().st_size > _LARGEST_EMPTY_FILE or pyvene.load_tensors(weights)
    ):
        warn(f"{folder} also holds weights of the model, such as a LoRA's, which are not read.")
    return edits


def _entries_of_checkpoint(
    folder: Path, architecture: Architecture | None
) -> list[pyvene.ConfigEntry]:
    """The interventions of a trainer's checkpoint, which has no config, from their files.

    They are in pyreft's usual order: by layer, and then by layer again for the other end.
    """
    matches = (_FILE_NAME.fullmatch(file.name) for file in folder.glob("intkey_*.bin"))
    names = [match for match in matches if match]
    if not names:
        raise StorageError(
            f"{folder} is not a pyreft save: it has no config.json, and no files intkey_*.bin."
        )

    def order(name: re.Match[str]) -> tuple[int, list[int], str]:
        numbers = [int(digits) for digits in re.findall(r"\d+", name["key"])]
        return int(name["copy"]), numbers, name["key"]

    entries = []
    for index, name in enumerate(sorted(names, key=order)):
        key, layer, component = name["key"], int(name["layer"] or 0), name["component"]
        if name["layer"] is None and "." not in component:
            component = _with_dots(component, architecture)
        kind = _kind_of(folder / name.string)
        entry = pyvene.ConfigEntry(
            key=key,
            kind=kind,
            layer=layer,
            component=component,
            unit=name["unit"],
            units=1,
            partition=None,
            source=index,
            rotation=key,
        )
        entries.append(entry)
    return entries


def _with_dots(component: str, architecture: Architecture | None) -> str:
    """The dotted path that a file's name has with underscores."""
    path, _, side = re.sub(r"\[(\d+)\]", r"_\1", component).rpartition("_")
    modules = architecture.core.named_modules() if architecture else ()
    wanted = (path, path.removeprefix("base_model_model_"))
    paths = [name for name, _ in modules if name.replace(".", "_") in wanted]
    if len(paths) == 1:
        return f"{paths[0]}.{side}"
    if _LANGUAGE_BLOCK.fullmatch(component):
        return component
    raise InputError(
        f"The checkpoint is at {component!r}, which is a module's path with its dots lost. Pass "
        "the model that it was trained on as model=, to find that module."
    )


def _kind_of(file: Path) -> str:
    """The class that saves the tensors of `file`, if only one does."""
    state = pyvene.load_tensors(file)
    if "rotate_layer" in state:
        return "LoreftIntervention"
    if "learned_source.weight" in state and "proj_layer.weight" not in state:
        return "DireftIntervention"
    raise StorageError(
        f"{file} does not show its class: NoReFT and NoDiReFT save the same tensors, as do "
        "ConsReFT and LobiReFT. Copy the config.json that the model's save() writes beside it."
    )


def _tokens(token: Any, places: list[tuple[int, str]], folder: Path) -> list[Any]:
    """The tokens of each intervention. With weights for each end, every place occurs twice."""
    if isinstance(token, str):
        match = re.fullmatch(r"(?:f(\d+))?\+?(?:l(\d+))?", token)
        if not token or not match:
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


def _site(entry: pyvene.ConfigEntry, token: Any, architecture: Architecture | None) -> Site:
    """The site, which is named if pyreft gave the path of a block's output."""
    if entry.unit != "pos":
        raise StorageError(f"{entry.key} has the unit {entry.unit!r}, which is not read.")
    block = _LANGUAGE_BLOCK.fullmatch(entry.component)
    named = Site("block_output", layer=int(block[1]), token=token) if block else None
    if named and (architecture is None or "." not in entry.component):
        return named
    # The path may be that of a model inside peft's wrapper.
    path = re.sub(r"^base_model\.model\.(?=.*\.)", "", entry.component)
    site = pyvene.site_of(replace(entry, units=1, component=path), token, None, architecture)
    if architecture is None or not isinstance(site, ModuleSite) or site.side != "output":
        return site
    try:
        module = architecture.locate(site).module
    except SiteError:
        if named is None:
            raise
        return named  # releases of transformers give a language model different paths
    for candidate in architecture.named_sites():
        if (
            candidate.component == "block_output"
            and architecture.locate(candidate).module is module
        ):
            return replace(candidate, token=token)
    return site


def _values(folder: Path, entry: pyvene.ConfigEntry) -> dict[str, Tensor]:
    """The rotation, weight and bias with which our class computes what the entry's does."""
    file = pyvene.file_of(folder, entry)
    state = pyvene.load_tensors(file)
    if entry.kind == "LoreftIntervention":
        rotation, weight, bias = (state[name] for name in ("rotate_layer", "weight", "bias"))
        pyvene.require_tall(rotation, file)
        gap = orthonormality_error(rotation)
        if not gap <= 1e-3 + 2 * torch.finfo(rotation.dtype).eps:
            raise StorageError(f"The rotation in {file} is not orthonormal (off by {gap:.2g}).")
    elif entry.kind in ("NodireftIntervention", "NoreftIntervention"):
        projection = state["proj_layer.weight"].double()
        weight, bias = (state[f"learned_source.{name}"].double() for name in ("weight", "bias"))
        if weight.shape != projection.shape or bias.shape != weight.shape[:1]:
            raise StorageError(f"The shapes of the tensors in {file} do not agree.")
        if entry.kind == "NoreftIntervention":
            offset = state.get("proj_layer.bias", torch.zeros_like(bias)).view_as(bias)
            weight, bias = weight - projection, bias - offset
        # The projection is not orthonormal. Its triangular factor moves into the linear function.
        rotation, triangle = torch.linalg.qr(projection.T)
        weight, bias = triangle @ weight, triangle @ bias
    elif entry.kind == "DireftIntervention":
        rotation = pyvene.orthogonal_weight(state, file)
        weight, bias = state["learned_source.weight"], state["learned_source.bias"]
    else:  # ConsReFT and LobiReFT have a constant in place of the linear function
        rotation = pyvene.orthogonal_weight(state, file)
        weight, bias = torch.zeros_like(rotation.T), state["learned_source"]
    values = {"rotation": rotation, "weight": weight, "bias": bias}
    return {name: nn.Parameter(tensor.float().contiguous()) for name, tensor in values.items()}
