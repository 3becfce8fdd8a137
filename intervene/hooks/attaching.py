"""Making an intervention's parameters the model's for a while, so that other trainers see them.

A `transformers.Trainer` optimises, clips, zeroes and checkpoints the parameters of its model. It
would never zero the gradients of any others, even with an optimizer that holds them.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator

import torch
from torch import nn

from intervene.architectures import Architecture

_LOCK = threading.Lock()


@contextlib.contextmanager
def as_submodule(module: nn.Module, architecture: Architecture) -> Iterator[None]:
    """Make `module` the submodule `intervention` of a Hugging Face model, if it can train."""
    core = architecture.core
    trains = torch.is_grad_enabled() and any(own.requires_grad for own in module.parameters())
    if not (trains and architecture.is_from_transformers):
        yield
        return
    names = ("intervention" + f"_{number}" * (number > 1) for number in itertools.count(1))
    architecture.identity  # noqa: B018  # taken now, from the model's own weights
    # The dict is replaced and not changed, because another thread may be going through it.
    with _LOCK:
        name = next(own for own in names if not hasattr(core, own))
        core._modules = {**core._modules, name: module}
    modes = {own: own.training for own in module.modules()}
    try:
        yield
    finally:
        for own, mode in modes.items():  # a Trainer leaves its model in training mode
            own.training = mode
        with _LOCK:
            core._modules = {key: own for key, own in core._modules.items() if key != name}
