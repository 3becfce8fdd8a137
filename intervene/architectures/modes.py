"""Putting a model in evaluation mode for a while, and leaving it as it was."""

import contextlib
from collections.abc import Iterator

from torch import nn

from intervene.architectures.quantization import differentiable
from intervene.architectures.restoring import Restorer

_MODES = Restorer[nn.Module]()


@contextlib.contextmanager
def evaluating(net: nn.Module) -> Iterator[None]:
    """Put `net` in evaluation mode within the block, then restore each module's own mode."""
    modules = list(net.modules())

    def restore(modes: dict[nn.Module, bool]) -> None:
        if len(modes) == len(modules):
            net.train(modes[net])  # a module's own `train` may do more than set the flag
        for module, mode in modes.items():
            module.training = mode

    with _MODES.saving(lambda: {module: module.training for module in modules}, restore):
        net.eval()
        with differentiable(net):
            yield
