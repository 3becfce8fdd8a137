"""Short descriptions that change when a job's data, weights or functions do.

The folders of sweeps and runs hold these, so a change to one needs a new format version.
"""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from intervene.das.dataset import Dataset
from intervene.engine.network import Network
from intervene.inputs.tables import TokenTable
from intervene.inputs.tokens import spans_key

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_SUMMED_AT_ONCE = 1 << 20


def describe(
    network: Network, data: Dataset, loss: object, metric: object, optimizer: object
) -> dict[str, Any]:
    """What two jobs with the same settings must also share."""
    functions = {"loss": loss, "metric": metric, "optimizer": optimizer}
    parts = dict.fromkeys(("train", "validation", "test"))
    parts |= {split: _of_examples(data, split) for split in data.splits}
    return {
        "weights": of_weights(network.net),
        **{f"{split} examples": digest for split, digest in parts.items()},
        **{name: _name_of(function) for name, function in functions.items()},
    }


def _of_examples(data: Dataset, split: str) -> str:
    """The inputs, spans and labels of one part of `data`, in order."""
    examples, table = data.splits[split], data.table
    rows = np.stack([data.bases, *data.sources.values()])[:, examples]
    # Numbered by first use, so that the other parts do not matter.
    used, first, places = np.unique(rows, return_index=True, return_inverse=True)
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


def _name_of(function: object) -> str | None:
    """What a function or a class is called."""
    function = getattr(function, "func", function)
    return None if function is None else getattr(function, "__name__", type(function).__name__)


def _digest(parts: Iterable[object]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(part.cpu().flatten().view(torch.uint8).numpy().data)
            part = list(part.shape), part.dtype
        digest.update(repr(part).encode())
    return digest.hexdigest()
