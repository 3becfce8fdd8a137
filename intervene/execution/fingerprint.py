"""What a result depends on, in a short form. Every cache and every resume compares one of these.

The folders of sweeps and runs hold the digests, so a change to one needs a new format version.
"""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from intervene.architectures.modifications import custom_classes, modifications
from intervene.data.dataset import EncodedDataset
from intervene.execution.model_settings import settings_of
from intervene.hooks.containers import logits_of
from intervene.hooks.core import forward
from intervene.inputs.tables import Table, TokenTable
from intervene.inputs.tokens import spans_key
from intervene.network import Network
from intervene.tolerance import mismatch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUMMED_AT_ONCE = 1 << 20
_OUTPUT = "model's output"


@dataclass(frozen=True)
class Fingerprint:
    """A model, and perhaps a job on it.

    Attributes:
        facts: JSON data, such as the digests of the weights and the examples.
        settings: The digest of each config entry, buffer and attribute.
        outputs: What the model and the user's functions give for fixed inputs. They show changes
            that nothing else can see, such as a patched function.
    """

    facts: dict[str, Any]
    settings: dict[str, str]
    outputs: dict[str, Tensor]

    @classmethod
    def of_model(cls, network: Network, run: Callable[[], Tensor]) -> Self:
        """The fingerprint of a model. `run` gives its logits for one fixed input."""
        net, device = network.net, network.collator.device.type
        before = settings_of(net)
        with torch.no_grad():
            logits = run()
        # What a forward pass itself changes, such as a counter, is not a setting.
        settings = dict(sorted(before.items() & settings_of(net).items()))
        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        facts = {
            "weights": of_weights(net),
            "hooks and adapters": [own.description for own in modifications(net)],
            "custom modules": [kind.__name__ for kind in custom_classes(net)],
            "autocast": str(torch.get_autocast_dtype(device)) if casts else "off",
            "decoder's first tokens": list(network.collator.decoder_start),
        }
        return cls(facts, settings, {_OUTPUT: logits.cpu().nan_to_num(0, 0, 0)})

    def extended(self, facts: dict[str, Any], outputs: dict[str, Tensor]) -> Self:
        """This fingerprint, with what a job adds to it."""
        return replace(self, facts=facts | self.facts, outputs=self.outputs | outputs)

    def changes_since(self, then: "Fingerprint", net: nn.Module | None = None) -> list[str]:
        """The names of what differs. An entry that only one of the two has does not count.

        With `net`, outputs may differ by its rounding, as they do from one machine to another.
        """
        changed = [
            f"{name} (then {then.facts[name]}, now {value})"
            if isinstance(value, int | float)
            else name
            for name, value in self.facts.items()
            if then.facts.get(name, value) != value
        ]
        if changed:  # the rest would only repeat it
            return changed
        changed = [name for name, x in self.settings.items() if then.settings.get(name, x) != x]

        def differs(name: str, now: Tensor, earlier: Tensor) -> bool:
            if net is None:
                return not torch.equal(now, earlier)
            return mismatch(now, earlier, net if name.endswith("output") else None) is not None

        outputs = self.outputs.items()
        return changed or [name for name, x in outputs if differs(name, x, then.outputs[name])]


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
        return Fingerprint.of_model(
            network, lambda: logits_of(forward(self._net, self._inputs, []))
        )


def describe_examples(
    data: EncodedDataset, *, with_changes: bool, with_base_labels: bool, with_info: bool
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
        "info": _digest([data.infos]) if with_info and data.infos else None,
    }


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
        if not weight.is_meta and weight.numel():
            bits = weight.data.flatten().view(_INTEGERS.get(weight.element_size(), torch.int8))
            rows = bits.view(len(weight) if weight.ndim else 1, -1)  # so that their order counts
            blocks = rows.split(max(1, _SUMMED_AT_ONCE // rows.shape[1]))
            parts.append(torch.cat([block.sum(1) for block in blocks]))
    return _digest(parts)


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(part.cpu().flatten().view(torch.uint8).numpy().data)
            part = list(part.shape), part.dtype
        digest.update(repr(part).encode())
    return digest.hexdigest()
