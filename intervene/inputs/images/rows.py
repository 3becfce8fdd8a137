"""The images of one row of tokens."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import torch
from torch import Tensor

from intervene.inputs.images.patches import Tensors, Units
from intervene.inputs.images.reading import GivenImage


class Pixels(NamedTuple):
    """Some images. `load` gives their tensors, which are large, and may be made anew each time."""

    digest: str
    load: Callable[[], Tensors]
    given: GivenImage | None = None  # the image itself, if it is one and a user gave it so

    @classmethod
    def of(cls, tensors: Tensors) -> Self:
        """Those that a user has as tensors."""
        digest = hashlib.sha256()
        for name, tensor in sorted(tensors.items()):
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(
                tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data
            )
        return cls(digest.hexdigest(), partial(dict, tensors))

    @property
    def mark(self) -> int:
        """A positive number that stands for the images in a comparison of tokens."""
        return 1 + int(self.digest[:15], 16)


@dataclass(frozen=True, eq=False)
class RowImages:
    """All that a row has beside its tokens.

    Attributes:
        whole: All of its images, as the model takes them.
        parts: The same one by one, where they can be told apart.
        sizes: The small ones of the tensors, such as each image's grid.
        end: The position after the last image token.
    """

    whole: Pixels
    parts: Sequence[Pixels]
    sizes: dict[str, Tensor]
    units: Units
    end: int
