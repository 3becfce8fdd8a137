"""Making an intervention's parameters the model's for a while, so that other trainers see them.

A `transformers.Trainer` optimises, clips, zeroes and checkpoints the parameters of its model. It
would never zero the gradients of any others, even with an optimizer that holds them. Of a PEFT
model it checkpoints the adapter alone, so there the intervention is saved in a file beside that.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from intervene.architectures import Architecture
from intervene.errors import StorageError
from intervene.hooks.monkeypatch import overridden

_LOCK = threading.Lock()


@contextlib.contextmanager
def as_submodule(module: nn.Module, architecture: Architecture) -> Iterator[None]:
    """Make `module` the submodule `intervention` of a Hugging Face model, if it can train."""
    core = architecture.core
    has_trainable = any(parameter.requires_grad for parameter in module.parameters())
    trains = torch.is_grad_enabled() and has_trainable
    if not (trains and architecture.is_from_transformers):
        yield
        return
    # The identity is cached now, while the model has only its own weights.
    architecture.identity  # noqa: B018
    # The dict is replaced and not changed, because another thread may be going through it.
    with _LOCK:
        name = _free_name(core)
        core._modules = {**core._modules, name: module}
    modes = {part: part.training for part in module.modules()}
    try:
        with (
            overridden({core: partial(_state_without, name)}, "__getstate__", lambda: True),
            _beside_adapter(architecture.net, module, f"{name}.safetensors"),
        ):
            yield
    finally:
        for part, mode in modes.items():  # A Trainer leaves its model in training mode.
            part.training = mode
        with _LOCK:
            core._modules = _without(core._modules, name)


def _free_name(net: nn.Module) -> str:
    """`intervention`, with a number after it if an outer block has taken that name."""
    name = "intervention"
    number = 1
    while hasattr(net, name):
        number += 1
        name = f"intervention_{number}"
    return name


def _without(modules: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: module for key, module in modules.items() if key != name}


def _state_without(name: str, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """What a copy or a pickle of the model holds: not the submodule `name`."""
    state = original()
    return {**state, "_modules": _without(state["_modules"], name)}


@contextlib.contextmanager
def _beside_adapter(net: nn.Module, module: nn.Module, file_name: str) -> Iterator[None]:
    """Save and load `module` along with the adapter of `net`, if that is a PEFT model."""
    if not (hasattr(net, "peft_config") and hasattr(net, "load_adapter")):
        yield
        return

    def save(original: Callable[..., Any], save_directory: Any, *args: Any, **options: Any) -> Any:
        result = original(save_directory, *args, **options)
        if options.get("is_main_process", True):
            state = {
                key: tensor.contiguous().clone() for key, tensor in module.state_dict().items()
            }
            save_file(state, Path(save_directory, file_name))
        return result

    def load(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        folder = Path(os.fspath(args[0] if args else options.get("model_id", "")))
        if (folder / file_name).exists():
            module.load_state_dict(load_file(folder / file_name))
        elif (folder / "trainer_state.json").exists():
            raise StorageError(
                f"The checkpoint in {folder} holds an adapter and no {file_name}, so the "
                "intervention cannot resume from it. To start a new intervention beside that "
                "adapter, load the adapter before entering editing."
            )
        return original(*args, **options)

    with overridden({net: save}, "save_pretrained"), overridden({net: load}, "load_adapter"):
        yield
