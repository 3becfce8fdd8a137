"""Freezing a model for a while, and leaving it as it was."""

import contextlib
from collections.abc import Iterator

from torch import nn

from intervene.architectures.modes import evaluating
from intervene.architectures.restoring import Restorer
from intervene.architectures.sharding import reshard

__all__ = ["evaluating", "frozen"]

# Parameters are kept by name, as accelerate makes new objects whenever it loads offloaded ones.
_Name = tuple[nn.Module, str]
_TRAINABLE = Restorer[_Name]()


@contextlib.contextmanager
def frozen(net: nn.Module) -> Iterator[None]:
    """Put `net` in evaluation mode with no trainable weights, within the block."""
    reshard(net)
    parameters = {
        (module, name): parameter
        for module in net.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if not parameter.is_inference()  # The flag of such a tensor could not be set back.
    }

    def read() -> dict[_Name, bool]:
        return {name: parameter.requires_grad for name, parameter in parameters.items()}

    def restore(trainable: dict[_Name, bool]) -> None:
        reshard(net)
        for (module, name), was_trainable in trainable.items():
            if was_trainable:
                module.get_parameter(name).requires_grad_(True)

    with _TRAINABLE.saving(read, restore):
        for parameter in parameters.values():
            parameter.requires_grad_(False)
        with evaluating(net):
            yield
