"""What a result depends on, in a short form. Every cache and every resume compares one of these.

The folders of sweeps and runs hold the digests. An entry can be added, but a change to one needs a
new format version.
"""

import hashlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import metadata
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from intervene.architectures.modifications import custom_classes, modifications
from intervene.architectures.network import Network
from intervene.architectures.offloading import all_weights, is_offloaded
from intervene.architectures.sharding import combined_sums, own_part
from intervene.data.dataset import EncodedDataset
from intervene.execution.storage.contents import Contents, are_close, contents_of
from intervene.execution.storage.model_settings import code_and_state, settings_of
from intervene.hooks.containers import logits_of
from intervene.hooks.core import forward
from intervene.inputs.tables import Table, TokenTable
from intervene.inputs.tokens import spans_key
from intervene.utils.tolerance import mismatch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUMMED_AT_ONCE = 1 << 20
OUTPUT = "model's output"
_VARIES = "varies"


@dataclass(frozen=True)
class Fingerprint:
    """A model, and perhaps a job on it.

    Attributes:
        facts: JSON data, such as the digests of the weights and the examples.
        settings: The digest of each config entry, buffer and attribute.
        outputs: What the model and the user's functions give for fixed inputs. They show changes
            that nothing else can see, such as a patched function.
        contents: All that the user's functions, edits and modules hold and refer to.
        versions: Those of the libraries, which decide what entries there are.
        in_format_2: The facts as that format has them, where it saw no offloaded weight.
    """

    facts: dict[str, Any]
    settings: dict[str, str]
    outputs: dict[str, Tensor]
    contents: Contents
    versions: list[str]
    in_format_2: dict[str, str] = field(default_factory=dict)

    @classmethod
    def take(
        cls,
        network: Network,
        run: Callable[[], dict[str, Tensor]],
        objects: Mapping[str, object] | None = None,
        parameters: Iterable[Tensor] = (),
    ) -> Self:
        """The fingerprint of a model, and of any other `objects` that a job uses.

        Args:
            run: Uses them all on fixed inputs, and gives the `outputs`.
            parameters: Those in `objects` that train, whose values are not read.
        """
        net = network.net
        device = network.collator.device.type
        known = names_by_id(network, parameters)

        def read_contents() -> Contents:
            return contents_of({**(objects or {}), **code_and_state(net)}, known)

        settings_before, contents_before = settings_of(net), read_contents()
        with torch.no_grad():
            outputs = {name: output.cpu().nan_to_num(0, 0, 0) for name, output in run().items()}
        settings = _mark_changes(settings_before, settings_of(net))
        contents = _mark_changes(contents_before, read_contents())
        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        facts = {
            "weights": of_weights(net),
            "weights' columns": _of_columns(all_weights(net)),
            "hooks and adapters": [change.description for change in modifications(net)],
            "custom modules": [kind.__name__ for kind in custom_classes(net)],
            "autocast": str(torch.get_autocast_dtype(device)) if casts else "off",
            "decoder's first tokens": list(network.collator.decoder_start),
        }
        in_format_2 = {}
        if is_offloaded(net):
            in_format_2["weights"] = _of_rows(net.parameters())
            in_format_2["weights' columns"] = _of_columns(net.parameters())
        return cls(facts, settings, outputs, contents, _versions(), in_format_2)

    @classmethod
    def from_record(cls, record: Mapping[str, Any], outputs: dict[str, Tensor]) -> Self:
        """The inverse of `to_record`. Earlier releases recorded only some of it."""
        facts = dict(record)
        settings = facts.pop("settings", {})
        contents = facts.pop("contents", {})
        versions = facts.pop("versions", [])
        return cls(facts, settings, outputs, contents, versions)

    def to_record(self) -> dict[str, Any]:
        """All but the outputs, as JSON data."""
        parts = {"settings": self.settings, "contents": self.contents, "versions": self.versions}
        return self.facts | parts

    def extended(self, facts: dict[str, Any]) -> Self:
        """This fingerprint, with the facts that a job adds to it."""
        return replace(self, facts=facts | self.facts)

    def changes_since(self, then: "Fingerprint", net: nn.Module | None = None) -> list[str]:
        """The names of what differs.

        With `net`, numbers may differ by rounding, as they do from one machine to another.
        """
        same_versions = self.versions == then.versions
        contents_agree = operator.eq if net is None else are_close
        # Only the first kind of change is named, because the later kinds would repeat it.
        return (
            self._changed_facts(then)
            or _changed_entries(self.settings, then.settings, operator.eq, same_versions)
            or self._changed_outputs(then, net)
            or _changed_entries(self.contents, then.contents, contents_agree, same_versions)
        )

    def _changed_facts(self, then: "Fingerprint") -> list[str]:
        names = []
        for name, value in self.facts.items():
            if then.facts.get(name, value) in (value, self.in_format_2.get(name, value)):
                continue
            if isinstance(value, int | float):
                names.append(f"{name} (then {then.facts[name]}, now {value})")
            else:
                names.append(name)
        return names

    def _changed_outputs(self, then: "Fingerprint", net: nn.Module | None) -> list[str]:
        names = []
        for name, output in self.outputs.items():
            earlier = then.outputs.get(name, output)
            if net is None:
                agrees = torch.equal(output, earlier)
            else:
                agrees = mismatch(output, earlier, net if name.endswith("output") else None) is None
            if not agrees:
                names.append(name)
        return names


def names_by_id(network: Network, parameters: Iterable[Tensor]) -> dict[int, str]:
    """A name for each object that `contents_of` must not read, since it is checked otherwise."""
    net = network.net
    parts = [*net.named_modules(), *net.named_parameters(), ("", network), ("", network.given)]
    for module in net.modules():
        if hasattr(module, "config_class"):
            parts.append(("config", module.config))
    names = {id(part): f"the model's {name}" for name, part in parts}
    for number, parameter in enumerate(parameters):
        names[id(parameter)] = f"parameter {number}"
    return names


def _changed_entries(
    now: dict[str, Any],
    earlier: dict[str, Any],
    agree: Callable[[Any, Any], bool],
    same_versions: bool,
) -> list[str]:
    """The names of the entries that differ, apart from those that a run itself changes."""
    names = []
    for name in now | earlier:
        entry, earlier_entry = now.get(name), earlier.get(name)
        if _VARIES in (entry, earlier_entry):
            continue
        if entry is None or earlier_entry is None:
            # An entry that only one side has may come from another version of a library.
            has_changed = same_versions
        else:
            has_changed = not agree(entry, earlier_entry)
        if has_changed:
            names.append(name)
    return names


def _mark_changes(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """The entries, with those marked that a run itself changes, such as a counter or a log."""
    return {
        name: before[name] if before.get(name) == after.get(name) else _VARIES
        for name in before | after
    }


@cache
def _versions() -> list[str]:
    names = ("intervene-torch", "torch", "transformers", "peft", "accelerate")
    packages = [package for name in names for package in metadata.distributions(name=name)]
    return sorted({f"{package.name} {package.version}" for package in packages})


class ModelSnapshot:
    """A model as it is now, by which a cache in memory tells that it is out of date."""

    def __init__(self, network: Network, table: Table) -> None:
        self._net = network.net
        self._device = network.collator.device
        lengths = table.lengths(np.arange(len(table)))
        self._inputs = table.batch(lengths.argmin(0, keepdims=True))
        self._fingerprint = self._take(network)

    def matches(self, network: Network) -> bool:
        """Whether `network` is the same model, and unchanged."""
        if network.net is not self._net or network.collator.device != self._device:
            return False
        return not self._take(network).changes_since(self._fingerprint)

    def _take(self, network: Network) -> Fingerprint:
        return Fingerprint.take(
            network, lambda: {OUTPUT: logits_of(forward(self._net, self._inputs, []))}
        )


def describe_examples(
    data: EncodedDataset, *, with_changes: bool, with_base_labels: bool
) -> dict[str, Any]:
    """The digest of each part of `data`, and of what else the loss and the metrics use."""
    parts = dict.fromkeys(("train", "validation", "test"))
    parts |= {split: _of_examples(data, split) for split in data.splits}
    changes = torch.from_numpy(data.changes[data.not_in("test")])
    answers: list[object] = []
    if with_base_labels:
        answers.append(data.base_labels.values)
    if data.answers:
        answers += [data.answers.candidates, data.answers.label_forms]
    return {f"{split} examples": digest for split, digest in parts.items()} | {
        "base labels": _digest([changes]) if with_changes else None,
        "base labels or choices": _digest(answers) if answers else None,
    }


def of_info_in_format_2(data: EncodedDataset) -> str:
    """The digest of the examples' `info`, as a folder with no `contents` has it."""
    return _digest([dict(data.infos)])


def _of_examples(data: EncodedDataset, split: str) -> str:
    """The inputs, spans and labels of one part of `data`, in order."""
    examples = data.splits[split]
    rows = np.stack([data.bases, *data.sources.values()])[:, examples]
    # The inputs are numbered by their first use in this part, so that other parts do not matter.
    distinct_rows, first_uses, places = np.unique(rows, return_index=True, return_inverse=True)
    places = places.reshape(rows.shape)  # NumPy 1 gives them flat.
    order = first_uses.argsort()
    numbers = np.where(rows < 0, -1, order.argsort()[places])
    used_rows = distinct_rows[order]
    used_rows = used_rows[used_rows >= 0]
    parts: list[object] = [list(data.sources), torch.from_numpy(numbers)]
    parts += [data.labels.take(examples)[0], torch.from_numpy(data.labels.counts[examples])]
    table = data.table
    if isinstance(table, TokenTable):
        parts += [table.rows[row].key() for row in used_rows]
    else:
        for key, column in table.columns.items():
            parts += [key, column[used_rows.tolist()]]
        if table.spans:
            parts += [spans_key(table.spans[row]) for row in used_rows]
    return _digest(parts)


def of_weights(net: nn.Module) -> str:
    """Each weight's shape and type, and sums of its bits, which are the same wherever it is."""
    return _of_rows(all_weights(net))


def _of_rows(weights: Iterable[Tensor]) -> str:
    parts: list[object] = []
    for weight in weights:
        parts += [list(weight.shape), weight.dtype]
        row_sums = [block.sum(1) for block in _bits(weight)]
        if row_sums:
            parts.append(combined_sums(weight, torch.cat(row_sums), range(1)))
    return _digest(parts)


def _of_columns(weights: Iterable[Tensor]) -> str:
    """The same along the other axis, which shows a row that was reordered or negated."""
    column_sums = []
    for weight in weights:
        sums: Any = sum(block.sum(0, dtype=block.dtype) for block in _bits(weight))
        column_sums.append(combined_sums(weight, sums, range(1, weight.ndim)))
    return _digest(column_sums)


def _bits(weight: Tensor) -> Iterator[Tensor]:
    """The rows of this process's part of a weight as integers, in blocks."""
    if not weight.is_meta and weight.numel():
        part = own_part(weight.data)
        bits = part.flatten().view(_INTEGERS.get(weight.element_size(), torch.int8))
        count = len(part) if part.ndim else 1
        rows = bits.view(count, len(bits) // count if count else part.shape[1:].numel())
        yield from rows.split(max(1, _SUMMED_AT_ONCE // max(1, rows.shape[1])))


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(part.cpu().flatten().view(torch.uint8).numpy().data)
            part = list(part.shape), part.dtype
        digest.update(repr(part).encode())
    return digest.hexdigest()
