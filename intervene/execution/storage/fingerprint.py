"""What a result depends on, in a short form. Every cache and every resume compares one of these.

The folders of sweeps and runs hold the digests. An entry can be added, but a change to one needs a
new format version.
"""

import hashlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from intervene.architectures.modifications import custom_classes, modifications
from intervene.architectures.network import Network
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
    """

    facts: dict[str, Any]
    settings: dict[str, str]
    outputs: dict[str, Tensor]
    contents: Contents
    versions: list[str]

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
        net, device = network.net, network.collator.device.type
        named = [*net.named_modules(), *net.named_parameters(), ("", network), ("", network.given)]
        named += [("config", x.config) for x in net.modules() if hasattr(x, "config_class")]
        known = {id(part): f"the model's {name}" for name, part in named}
        known |= {id(parameter): f"parameter {at}" for at, parameter in enumerate(parameters)}

        def look() -> tuple[dict[str, str], Contents]:
            return settings_of(net), contents_of({**(objects or {}), **code_and_state(net)}, known)

        before = look()
        with torch.no_grad():
            outputs = {name: x.cpu().nan_to_num(0, 0, 0) for name, x in run().items()}
        after = look()
        settings, contents = _steady(before[0], after[0]), _steady(before[1], after[1])
        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        facts = {
            "weights": of_weights(net),
            "weights' columns": _of_columns(net),
            "hooks and adapters": [change.description for change in modifications(net)],
            "custom modules": [kind.__name__ for kind in custom_classes(net)],
            "autocast": str(torch.get_autocast_dtype(device)) if casts else "off",
            "decoder's first tokens": list(network.collator.decoder_start),
        }
        return cls(facts, settings, outputs, contents, _versions())

    @classmethod
    def from_record(cls, record: Mapping[str, Any], outputs: dict[str, Tensor]) -> Self:
        """The inverse of `to_record`. Earlier releases recorded only some of it."""
        facts = dict(record)
        settings, contents = facts.pop("settings", {}), facts.pop("contents", {})
        return cls(facts, settings, outputs, contents, facts.pop("versions", []))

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
        changed = [
            f"{name} (then {then.facts[name]}, now {value})"
            if isinstance(value, int | float)
            else name
            for name, value in self.facts.items()
            if then.facts.get(name, value) != value
        ]

        def entries(now: dict[str, Any], earlier: dict[str, Any], agree: Any) -> list[str]:
            names = []
            for name in now | earlier:
                pair = now.get(name), earlier.get(name)
                # An entry that only one has may come from another version of a library.
                if _VARIES not in pair and (
                    self.versions == then.versions if None in pair else not agree(*pair)
                ):
                    names.append(name)
            return names

        def differs(name: str, now: Tensor, earlier: Tensor) -> bool:
            if net is None:
                return not torch.equal(now, earlier)
            return mismatch(now, earlier, net if name.endswith("output") else None) is not None

        # After the first of these that differs, the rest would only repeat it.
        return (
            changed
            or entries(self.settings, then.settings, operator.eq)
            or [k for k, x in self.outputs.items() if differs(k, x, then.outputs.get(k, x))]
            or entries(self.contents, then.contents, operator.eq if net is None else are_close)
        )


def _steady(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any]:
    """The entries, with those marked that a run itself changes, such as a counter or a log."""
    return {k: before[k] if before.get(k) == after.get(k) else _VARIES for k in before | after}


@cache
def _versions() -> list[str]:
    names = ("intervene-torch", "torch", "transformers", "peft", "accelerate")
    found = [package for name in names for package in metadata.distributions(name=name)]
    return sorted({f"{package.name} {package.version}" for package in found})


class ModelSnapshot:
    """A model as it is now, by which a cache in memory tells that it is out of date."""

    def __init__(self, network: Network, table: Table) -> None:
        self._net, self._device = network.net, network.collator.device
        self._inputs = table.batch(table.lengths(np.arange(len(table))).argmin(0, keepdims=True))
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
    answers: list[object] = [data.base_labels.values] * with_base_labels
    answers += [data.answers.candidates, data.answers.label_forms] if data.answers else []
    return {f"{split} examples": digest for split, digest in parts.items()} | {
        "base labels": _digest([changes]) if with_changes else None,
        "base labels or choices": _digest(answers) if answers else None,
    }


def of_info_in_format_2(data: EncodedDataset) -> str:
    """The digest of the examples' `info`, as a folder with no `contents` has it."""
    return _digest([dict(data.infos)])


def _of_examples(data: EncodedDataset, split: str) -> str:
    """The inputs, spans and labels of one part of `data`, in order."""
    examples, table = data.splits[split], data.table
    rows = np.stack([data.bases, *data.sources.values()])[:, examples]
    # Numbered by first use, so that the other parts do not matter.
    used, first, places = np.unique(rows, return_index=True, return_inverse=True)
    places = places.reshape(rows.shape)  # NumPy 1 gives them flat
    order = first.argsort()
    numbers, used = np.where(rows < 0, -1, order.argsort()[places]), used[order][used[order] >= 0]
    parts: list[object] = [list(data.sources), torch.from_numpy(numbers)]
    parts += [data.labels.take(examples)[0], torch.from_numpy(data.labels.counts[examples])]
    if isinstance(table, TokenTable):
        parts += [table.rows[row].key() for row in used]
    else:
        parts += [x for key, own in table.columns.items() for x in (key, own[used.tolist()])]
        parts += [spans_key(table.spans[row]) for row in used] if table.spans else []
    return _digest(parts)


def of_weights(net: nn.Module) -> str:
    """Each weight's shape and type, and sums of its bits, which are the same on any device."""
    parts: list[object] = []
    for weight in net.parameters():
        parts += [list(weight.shape), weight.dtype]
        if blocks := [block.sum(1) for block in _bits(weight)]:
            parts.append(torch.cat(blocks))
    return _digest(parts)


def _of_columns(net: nn.Module) -> str:
    """The same along the other axis, which shows a row that was reordered or negated."""
    sums = (sum(x.sum(0, dtype=x.dtype) for x in _bits(weight)) for weight in net.parameters())
    return _digest(sums)


def _bits(weight: Tensor) -> Iterator[Tensor]:
    """The rows of a weight as integers, in blocks."""
    if not weight.is_meta and weight.numel():
        bits = weight.data.flatten().view(_INTEGERS.get(weight.element_size(), torch.int8))
        rows = bits.view(len(weight) if weight.ndim else 1, -1)
        yield from rows.split(max(1, _SUMMED_AT_ONCE // rows.shape[1]))


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(part.cpu().flatten().view(torch.uint8).numpy().data)
            part = list(part.shape), part.dtype
        digest.update(repr(part).encode())
    return digest.hexdigest()
