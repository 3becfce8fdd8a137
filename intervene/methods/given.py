"""An alignment that the user already has, to set beside those of the other methods."""

import hashlib
from typing import Any

import torch

from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.methods.base import Method
from intervene.sites import Site


class Given(Method):
    """Gives `alignment` as it is, under the user's `name`."""

    reads_activations = False

    def __init__(self, name: str, alignment: Alignment) -> None:
        self.name = name
        self.alignment = alignment

    def build(self, executor: Executor, site: Site, sizes: dict[str, int], seed: int) -> Alignment:
        return Alignment({site: self.alignment[site]})

    def facts(self, executor: Executor) -> Any:
        content, tensors = self.alignment._to_saved()
        digest = hashlib.sha256(repr(content).encode())
        for tensor in tensors.values():
            digest.update(tensor.detach().to("cpu", torch.float32).numpy().tobytes())
        return digest.hexdigest()
