"""Sending all the indices of a pass to the device in one copy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.inputs import Inputs, Layout
from intervene.inputs.images.patches import is_of_images
from intervene.utils.activations import Ints


class Uploads:
    """Collects integer arrays on the host. The first use of one sends all that are waiting."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._arrays: list[Ints] = []
        self._tensors: list[Tensor] = []

    def add(self, array: Ints) -> "Indices":
        """Queue `array`."""
        self._arrays.append(array)
        return Indices(array, self, len(self._arrays) - 1)

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        """The shape of each array, in order."""
        return tuple(array.shape for array in self._arrays)

    def send(self, start: int = 0) -> Tensor:
        """The arrays from `start` on, end to end, on the device. The host does not wait."""
        packed = torch.from_numpy(np.concatenate([array.ravel() for array in self._arrays[start:]]))
        is_cuda = self.device.type == "cuda"
        if is_cuda and torch.cuda.is_available():
            packed = packed.pin_memory()  # A large copy from other memory would block.
        return packed.to(self.device, non_blocking=is_cuda)

    def read_from(self, packed: Tensor, start: int = 0) -> None:
        """Take the arrays' values on the device from `packed`, which is laid out as by `send`."""
        arrays = self._arrays[start:]
        parts = packed.split([array.size for array in arrays])
        self._tensors[start:] = [
            part.view(array.shape) for part, array in zip(parts, arrays, strict=True)
        ]

    def tensor(self, place: int) -> Tensor:
        """The array that was added at `place`, on the device."""
        sent = len(self._tensors)
        if place >= sent:
            self.read_from(self.send(sent), sent)
        return self._tensors[place]


@dataclass(frozen=True, eq=False)
class Indices:
    """One array of an `Uploads`."""

    array: Ints
    _uploads: Uploads
    _place: int

    def on(self, device: torch.device) -> Tensor:
        """The array as a tensor on `device`."""
        if device.type == "cpu" and self._uploads.device.type != "cpu":
            return torch.from_numpy(self.array)
        return self._uploads.tensor(self._place).to(device)


@dataclass(frozen=True)
class QueuedInputs:
    """A model's arguments, whose token ids, masks and positions may still be `Indices`."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    layout: Layout

    @staticmethod
    def of(on_host: Inputs, uploads: Uploads) -> "QueuedInputs":
        """Queue the tensors of `on_host`, which are integers. Any of images are on the device."""

        def queued(value: Any) -> Any:
            return uploads.add(value.numpy()) if isinstance(value, Tensor) else value

        kwargs = {
            name: x if is_of_images(name) else queued(x) for name, x in on_host.kwargs.items()
        }
        args = tuple(queued(value) for value in on_host.args)
        return QueuedInputs(args, kwargs, on_host.layout)

    def on(self, device: torch.device) -> Inputs:
        """The arguments themselves."""

        def sent(value: Any) -> Any:
            return value.on(device) if isinstance(value, Indices) else value

        kwargs = {name: sent(value) for name, value in self.kwargs.items()}
        args = tuple(sent(value) for value in self.args)
        return Inputs(args, kwargs, self.layout)
