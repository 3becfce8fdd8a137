"""Reading the rotations that pyvene saves, without pyvene and without running pickled code."""

import os
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from intervene.architectures import Architecture
from intervene.errors import InputError, InterveneError, StorageError
from intervene.interventions.bases import Basis, Rotation
from intervene.interventions.bases.rotation import orthonormality_error, q_factor
from intervene.saving.archive import MALFORMED, read_json
from intervene.sites import Site
from intervene.utils.indexing import normalise, resolve
from intervene.utils.warn import warn

_TYPES = ("RotatedSpaceIntervention", "LowRankRotatedSpaceIntervention")
_WEIGHT = "rotate_layer.parametrizations.weight"
# Components that pyvene hooks at another place than we do, in some families. Each entry is
# (marker, hooked, side): in a block that has the module `marker`, it hooks that side of `hooked`.
_HOOKED_ELSEWHERE: dict[str, list[tuple[str, str, Literal["input", "output"]]]] = {
    # A gated MLP, before the gate's product.
    "mlp_activation": [("mlp.gate_proj", "mlp.act_fn", "output")],
    # Gemma 2, before the branch's norm. ESM, whose modules take and add the residual themselves.
    "mlp_output": [
        ("post_feedforward_layernorm", "mlp", "output"),
        ("output.dense", "output", "output"),
    ],
    "attention_output": [
        ("post_feedforward_layernorm", "self_attn", "output"),
        ("attention.output", "attention", "output"),
    ],
    "attention_input": [("attention.output", "attention", "input")],
}
# Our name for each of pyvene's components.
_COMPONENTS = {
    "block_input": "block_input",
    "block_output": "block_output",
    "attention_input": "attention_input",
    "query_output": "query_output",
    "key_output": "key_output",
    "value_output": "value_output",
    "attention_value_output": "head_output",
    "attention_output": "attention_output",
    "mlp_input": "mlp_input",
    "mlp_activation": "mlp_activation",
    "mlp_output": "mlp_output",
}


@dataclass(frozen=True)
class ConfigEntry:
    """One intervention in pyvene's config.

    Entries with an equal `rotation` share their weights, and those with an equal `source` read the
    same source input.
    """

    key: str
    kind: str
    layer: int
    component: str
    unit: str
    units: int
    partition: list[list[int]] | None
    source: int
    rotation: object


def read(
    path: str | os.PathLike[str],
    token: Any,
    head: Any,
    subspaces: Mapping[str, Any] | None,
    architecture: Architecture | None,
) -> dict[Site, Basis]:
    """The site and the rotation of each intervention in a folder."""
    folder = Path(path).expanduser()
    if not (folder / "config.json").is_file():
        raise StorageError(f"{folder} is not a pyvene save: it has no config.json.")
    if subspaces is not None and not (isinstance(subspaces, Mapping) and subspaces):
        raise InputError("subspaces must map names to columns, as in {'X': slice(0, 4)}.")
    if (folder / "pytorch_model.bin").exists():
        warn(
            f"{folder} also holds weights of the model, which are not read. If they were trained, "
            "load them into the model yourself."
        )
    bases: dict[Site, Basis] = {}
    try:
        config = read_json(folder / "config.json")
        entries = entries_of(config, "pyvene", _TYPES)
        if config.get("mode") == "serial" and len({entry.source for entry in entries}) > 1:
            warn(
                f"{folder} has mode='serial', in which pyvene swaps each source into the run of "
                "the next source. That chain is not read: swaps() puts each source straight into "
                "the base. To chain them, use iv.Swap's source_edits."
            )
        sites = [
            site_of(entry, option_for(i, token, "token"), option_for(i, head, "head"), architecture)
            for i, entry in enumerate(entries)
        ]
        entries = _split_links(entries, sites)
        first_users = {entry.rotation: entry for entry in reversed(entries)}
        several_sources = len({entry.source for entry in first_users.values()}) > 1
        rotations = {
            key: _rotation(folder, entry, subspaces, f"{entry.source}." if several_sources else "")
            for key, entry in first_users.items()
        }
        for entry, site in zip(entries, sites, strict=True):
            site = _match_width(site, rotations[entry.rotation].width, architecture)
            if isinstance(token, list | tuple) and len(token) == len(entries) > entry.units:
                warn(
                    f"Every intervention is put at all of the tokens {token}. For one each, give a "
                    "dict, as in token={0: 3, 1: 5}."
                )
            if bases.setdefault(site, rotations[entry.rotation]) is not rotations[entry.rotation]:
                raise InputError(
                    f"Two separate rotations of {folder} would both be at {site}. Give each "
                    "intervention its own token or head, as in token={0: 3, 1: 5}."
                )
    except InterveneError:
        raise
    except MALFORMED as error:
        raise StorageError(f"{folder} is not a valid pyvene save: {error!r:.300}") from error
    return bases


def _split_links(entries: list[ConfigEntry], sites: list[Site]) -> list[ConfigEntry]:
    """Give a rotation that is linked across several sites a separate copy for each source.

    A variable of an alignment has one source for all of its sites, so it cannot express that link.
    """
    places: dict[object, set[Site]] = {}
    for entry, site in zip(entries, sites, strict=True):
        places.setdefault(entry.rotation, set()).add(site)
    return [
        replace(entry, rotation=(entry.rotation, entry.source))
        if len(places[entry.rotation]) > 1
        else entry
        for entry in entries
    ]


def _match_width(site: Site, width: int, architecture: Architecture | None) -> Site:
    """`site`, with `across="concat"` if the rotation is as wide as all of its tokens together."""
    if architecture is None or site.head is not None or not isinstance(site.token, int | tuple):
        return site
    token_width = architecture.named_sites().get(Site(site.component, layer=site.layer))
    if not token_width:
        return site
    count = len(site.token) if isinstance(site.token, tuple) else 1
    if width not in (token_width, token_width * count):
        raise InputError(
            f"The rotation has width {width}, but {site} has {count} x {token_width}. Check "
            "token= and the model."
        )
    return replace(site, across="each" if width == token_width else "concat")


def option_for(index: int, option: Any, name: str) -> Any:
    """The `token=` or `head=` of one intervention. A mapping has a value for each."""
    if isinstance(option, Mapping) and index not in option:
        raise InputError(f"{name} has no entry for intervention {index}.")
    return option[index] if isinstance(option, Mapping) else option


def entries_of(config: dict[str, Any], package: str, types: tuple[str, ...]) -> list[ConfigEntry]:
    """The interventions in a config, each of which must be of one of a package's `types`."""
    entries = []
    columns = (config[name] for name in ("sorted_keys", "intervention_types", "representations"))
    for index, (key, kind, fields) in enumerate(zip(*columns, strict=True)):
        # Other packages carry a copy of this one, at a path of their own.
        match = re.fullmatch(r"<class '([\w.]*)\.(\w+)'>", kind)
        if not match or package not in match[1] or match[2] not in types:
            raise StorageError(f"{key} is a {kind}. Only {package}'s {', '.join(types)} are read.")
        if any(fields[10:13]):
            raise StorageError(f"{key} has an expert or a constant source, which is not read.")
        layer, component, unit, units, _, _, _, partition, group, link = fields[:10]
        if key.startswith("layer_") and not key.startswith(f"layer_{layer}_comp_{component}_unit_"):
            raise StorageError(
                f"{key} is listed for {component} of layer {layer}, so the keys were sorted apart "
                "from their sites. Put sorted_keys in config.json in the order of representations."
            )
        source = index if group is None else group
        rotation = key if link is None else (link,)
        entries.append(
            ConfigEntry(key, match[2], layer, component, unit, units, partition, source, rotation)
        )
    return entries


def file_of(folder: Path, entry: ConfigEntry) -> Path:
    """The file of one intervention."""
    file = folder / f"intkey_{entry.key}.bin"
    if file.parent != folder or not file.is_file():
        raise StorageError(f"{file} is missing. Copy the whole folder.")
    return file


def load_tensors(file: Path) -> dict[str, Tensor]:
    """The tensors of a file that `torch.save` wrote. Nothing else in it is unpickled."""
    size = file.stat().st_size
    too_large = StorageError(f"{file} is damaged: it claims more data than its {size} bytes.")
    try:
        if zipfile.is_zipfile(file):  # torch compresses nothing, but it would unpack anything
            with zipfile.ZipFile(file) as parts:
                if sum(part.file_size for part in parts.infolist()) > size:
                    raise too_large
        state = dict(torch.load(file, map_location="cpu", weights_only=True))
    except StorageError:
        raise
    except Exception as error:  # unpickling damaged data can raise an error of any class
        raise StorageError(f"{file} is damaged, or holds more than tensors.") from error
    for name, tensor in state.items():
        if isinstance(tensor, Tensor):
            if max((tensor.nbytes, *tensor.shape)) > size:  # a view can repeat a single number
                raise too_large
            if not tensor.isfinite().all():
                raise StorageError(f"{name} in {file} holds NaN or infinite values.")
    return state


def require_tall(matrix: Tensor, file: Path) -> None:
    """Raise unless `matrix` has a shape that orthonormal columns can have."""
    if matrix.ndim != 2 or matrix.shape[1] > matrix.shape[0]:
        raise StorageError(f"The rotation in {file} has the shape {list(matrix.shape)}.")


def _rotation(
    folder: Path, entry: ConfigEntry, subspaces: Mapping[str, Any] | None, prefix: str
) -> Rotation:
    """The rotation of one intervention. `prefix` goes before the name of each subspace."""
    file = file_of(folder, entry)
    state = load_tensors(file)
    matrix = orthogonal_weight(state, file)
    width, count = matrix.shape
    if subspaces is None:
        # pyvene saves interchange_dim for both kinds, but its low-rank kind swaps every column.
        swapped = count if "LowRank" in entry.kind else int(state.get("interchange_dim", count))
        subspaces = _saved_subspaces(entry, width, count, swapped)
    try:
        named = {
            name: resolve(normalise(selector, name, InputError), count)
            for name, selector in subspaces.items()
        }
    except IndexError as error:
        raise InputError(f"subspaces: {error} for the {count} columns of {entry.key}.") from None
    order = [column for columns in named.values() for column in columns]
    if len(set(order)) < len(order):
        raise InputError(f"The subspaces of {entry.key} overlap. Give subspaces= that do not.")
    if count == width:
        order += sorted(set(range(count)).difference(order))
    sizes = {f"{prefix}{name}": len(columns) for name, columns in named.items()}
    return Rotation.from_matrix(matrix[:, order], sizes)


def _saved_subspaces(
    entry: ConfigEntry, width: int, count: int, swapped: int
) -> dict[str, list[int]]:
    """The columns of each part of the saved partition, of a `[width, count]` rotation.

    With no partition, the first `swapped` columns are the only part.
    """
    parts: list[Sequence[int]] = [range(min(count, swapped))]
    if entry.partition:
        # pyvene takes a part of two numbers for a start and a stop.
        parts = [range(*part) if len(part) == 2 else part for part in entry.partition]
    if sum(map(len, parts)) > count:
        raise InputError(
            f"The subspaces of {entry.key} overlap, or lie past its {count} columns. Give "
            "subspaces= that do not."
        )
    subspaces = {str(index): list(part) for index, part in enumerate(parts)}
    rest = sorted(set(range(count)).difference(*parts))
    if rest and count < width:
        subspaces["rest"] = rest
    return subspaces


def orthogonal_weight(state: Mapping[str, Tensor], file: Path) -> Tensor:
    """The matrix that torch's `orthogonal` parametrisation computes from its two tensors."""
    original, base = state[f"{_WEIGHT}.original"], state[f"{_WEIGHT}.0.base"]
    require_tall(original, file)
    exact = original.double()
    lower = exact.tril(-1)
    if exact.shape[0] == exact.shape[1]:
        factor = torch.linalg.matrix_exp(lower - lower.T)
    else:
        scales = 2 / (1 + lower.square().sum(0))
        factor = torch.linalg.householder_product(lower, scales) * exact.diagonal().int()
    matrix = base.double() @ factor
    gap = orthonormality_error(matrix)
    if not gap <= max(1e-3, 16 * torch.finfo(base.dtype).eps):
        raise StorageError(
            f"The columns in {file} are not orthonormal, so pyvene did not swap a subspace with "
            "them. Weight decay does this to a low-rank rotation: train it again with none."
        )
    return q_factor(matrix).float()


def site_of(entry: ConfigEntry, token: Any, head: Any, architecture: Architecture | None) -> Site:
    """Our site for the place at which pyvene hooks an intervention."""
    name = entry.component.removeprefix("head_")
    has_heads = name != entry.component
    if has_heads != (head is not None):
        fix = "Give head=, which pyvene does not save" if has_heads else "Leave head= out"
        raise InputError(f"{entry.key} is at {entry.component}. {fix}.")
    if entry.unit not in (("h", "h.pos") if has_heads else ("pos",)):
        raise StorageError(f"{entry.key} has the unit {entry.unit!r}, which is not read.")
    options: dict[str, Any] = {"token": token}
    if entry.units > 1 and not has_heads:
        options["across"] = "concat"
    path, _, side = re.sub(r"\[(\d+)\]", r".\1", entry.component).rpartition(".")
    if path and side in ("input", "output"):
        return Site.module(path, side="input" if side == "input" else "output", **options)
    if name not in _COMPONENTS:
        raise StorageError(f"{entry.key} is at {entry.component!r}, which is not read.")
    site = Site(_COMPONENTS[name], layer=entry.layer, head=head, **options)
    if name not in _HOOKED_ELSEWHERE:
        return site
    if architecture is None:
        warn(
            f"In some families, such as Llama, Gemma and ESM, pyvene's {name} is not ours. Pass "
            "model= to be sure of the site."
        )
        return site
    block = architecture.locate(replace(site, component="block_output")).module
    parts = dict(block.named_modules())
    paths = {module: path for path, module in architecture.net.named_modules()}
    for marker, hooked, end in _HOOKED_ELSEWHERE[name]:
        if marker in parts:
            return Site.module(paths[parts[hooked]], side=end, **options)
    return site
