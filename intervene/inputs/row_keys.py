"""A key for each row that is the same in any batch, for an edit that draws random numbers."""

import hashlib
from collections import Counter
from collections.abc import Iterable

import torch
from torch import Tensor

# A digest of the row's input, and how many equal rows come before it.
RowKey = tuple[int, int]


def row_keys(rows: Iterable[Iterable[Tensor]]) -> list[RowKey]:
    """The key of each row, from the tensors that the model is given for it, in any order."""
    seen = Counter[int]()
    keys = []
    for tensors in rows:
        digest = sum(map(_digest, tensors))
        keys.append((digest, seen[digest]))
        seen[digest] += 1
    return keys


def _digest(tensor: Tensor) -> int:
    if tensor.is_floating_point():
        tensor = tensor.bfloat16()  # so that inputs which differ by rounding have one key
    values = tensor.detach().to("cpu", torch.float64).numpy()
    return int.from_bytes(hashlib.sha256(values.tobytes()).digest()[:8])
