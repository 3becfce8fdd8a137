"""A model's arguments by name, whether they were passed by position or by keyword."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
# The arguments by which a model takes its tokens.
TOKEN_INPUTS = ("input_ids", "inputs_embeds")


def has_hf_config(module: nn.Module) -> bool:
    """Whether `module` has a Hugging Face config, and so follows that library's conventions."""
    return hasattr(getattr(module, "config", None), "model_type")


def parameters_of(module: nn.Module) -> Mapping[str, inspect.Parameter]:
    """The parameters of a module's `forward`."""
    try:
        return inspect.signature(module.forward).parameters
    except ValueError:  # traced and built-in modules have no signature
        return {}


def own_parameters(module: nn.Module) -> list[str]:
    """The names that its class's `forward` takes, whatever has been put in that method's place."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def by_name(
    parameters: Iterable[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """All of the arguments, by the names in `parameters`."""
    return {**dict(zip(parameters, args, strict=False)), **kwargs}


def with_changes(
    parameters: Iterable[str],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    changes: Mapping[str, Any],
) -> Arguments:
    """The arguments with other values for some names. New ones become keywords."""
    names = list(parameters)[: len(args)]
    changed = [changes.get(name, value) for name, value in zip(names, args, strict=False)]
    keywords = {name: value for name, value in changes.items() if name not in names}
    return (*changed, *args[len(names) :]), {**kwargs, **keywords}


def has_token_inputs(named: Mapping[str, Any], prefix: str = "") -> bool:
    """Whether the arguments hold token ids or their embeddings. `prefix` may be `decoder_`."""
    return any(named.get(prefix + name) is not None for name in TOKEN_INPUTS)


def is_per_token(name: str, value: object, shape: tuple[int, ...]) -> bool:
    """Whether an argument has an entry for each token of an input of `shape`, `[rows, tokens]`."""
    if not isinstance(value, Tensor) or value.shape[:2] != shape:
        return False
    if name == "labels":
        # Floating-point labels are a classifier's, with one entry for each class.
        return not value.is_floating_point()
    return not name.startswith(("decoder_", "pixel_"))
