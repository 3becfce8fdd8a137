"""What the vision tower and its connector make of each image, kept so that they run once."""

import inspect
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from intervene.inputs.images.rows import Pixels

# By this keyword, a model of transformers takes the tower's output in place of the pixels.
ENCODED = "mm_encoder_outputs"
# The features to use for the batches of a dataset, while an executor has some.
IN_USE: ContextVar["ImageFeatures | None"] = ContextVar("intervene_images", default=None)
_NOT_NEEDED = ("last_hidden_state", "hidden_states", "attentions")


class ImageFeatures:
    """The output of a frozen model's `get_image_features`, by image.

    Attributes:
        limit: The most bytes to keep. Further images run each time that they are needed.
        objection: Why these may not be used, which is empty if they may and `None` if not known.
    """

    def __init__(self) -> None:
        self.limit = 0.0
        self.nbytes = 0
        self.objection: str | None = None
        self._by_digest: dict[str, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageFeatures, ()  # a copy starts empty

    def of(self, net: nn.Module, images: Sequence[Pixels], device: torch.device) -> dict[str, Any]:
        """The value of the keyword `ENCODED` for a batch with these `images`."""
        return {"image": _joined([self._of_one(net, image, device) for image in images])}

    def _of_one(self, net: Any, image: Pixels, device: torch.device) -> Any:
        if image.digest in self._by_digest:
            return self._by_digest[image.digest]
        encode = net.base_model.get_image_features
        names = inspect.signature(encode).parameters
        tensors = {name: x.to(device) for name, x in image.load().items() if name in names}
        with torch.no_grad():
            output = encode(**tensors, return_dict=True)
        output = type(output)(**{name: x for name, x in output.items() if name not in _NOT_NEEDED})
        size = sum(x.nbytes for x in tree_leaves(list(output.values())) if isinstance(x, Tensor))
        if self.nbytes + size <= self.limit:
            self._by_digest[image.digest] = output
            self.nbytes += size
        return output


def repeated(encoded: dict[str, Any], copies: int) -> dict[str, Any]:
    """The value of the keyword `ENCODED`, for several copies of its batch."""
    return {"image": _joined([encoded["image"]] * copies)}


def _joined(outputs: Sequence[Any]) -> Any:
    """Several outputs of the tower as one."""

    def end_to_end(parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], Tensor):
            return torch.cat(list(parts))
        return [tensor for part in parts for tensor in part]

    fields = {}
    for name in outputs[0]:
        parts = [output[name] for output in outputs]
        if name == "deepstack_features":  # an entry for each layer that they are added to
            fields[name] = [end_to_end(layer) for layer in zip(*parts, strict=True)]
        else:
            fields[name] = end_to_end(parts)
    return type(outputs[0])(**fields)
