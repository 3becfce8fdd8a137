"""The saved form of a fit in training."""

from typing import Any

from torch import Tensor

from intervene.errors import StorageError
from intervene.results.rows import renamed, value_keys_as
from intervene.saving import archive
from intervene.training.state import TrainState

# A saved history says "iia" for the value of any metric.
_SAVED_KEYS = value_keys_as("iia")
_LOADED_KEYS = {saved: key for key, saved in _SAVED_KEYS.items()}


def dump_state(state: TrainState, scores: Tensor | None, tensors: dict[str, Tensor]) -> Any:
    """All that `state` has done, with any test `scores`, as JSON data. Its tensors go apart."""
    packed = {
        "weights": state.intervention.state_dict(),
        "best": state.best,
        "optimizer": state.optimizer and state.optimizer.state_dict(),
        "scores": scores,
    }
    return {
        "state": _packed(packed, tensors),
        "history": [renamed(row, _SAVED_KEYS) for row in state.history],
        "losses": state.losses,
        "moved": state.moved,
        "first to keep": state.first_to_keep,
    }


def load_state(state: TrainState, saved: archive.Archive) -> tuple[Tensor | None, list[str]]:
    """The inverse of `dump_state`. Gives the scores, and the optimizer's options that differ."""
    packed, changed = _unpacked(saved.content["state"], saved.tensors), []
    state.intervention.load_state_dict(packed["weights"])
    state.best = packed["best"]
    state.history = [renamed(row, _LOADED_KEYS) for row in saved.content["history"]]
    state.losses, state.moved = saved.content["losses"], saved.content["moved"]
    state.first_to_keep = saved.content.get("first to keep", 1)
    if state.optimizer:
        now = dict(state.optimizer.param_groups[0])
        state.optimizer.load_state_dict(packed["optimizer"])
        then = state.optimizer.param_groups[0]
        changed = [
            f"optimizer's {name} (then {then[name]}, now {value})"
            for name, value in now.items()
            if isinstance(value, float | tuple) and then.get(name, value) != value
        ]
    return packed["scores"], changed


def _packed(value: Any, tensors: dict[str, Tensor]) -> Any:
    """`value` as JSON data, with its tensors moved to `tensors`."""
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().cpu()
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [[key, _packed(part, tensors)] for key, part in value.items()]}
    if isinstance(value, list | tuple):
        kind = "tuple" if isinstance(value, tuple) else "list"
        return {kind: [_packed(part, tensors) for part in value]}
    if not isinstance(value, str | int | float | None):
        raise StorageError(f"The optimizer holds a {type(value).__name__}, which cannot be saved.")
    return value


def _unpacked(value: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: _unpacked(part, tensors) for key, part in content}
    parts = [_unpacked(part, tensors) for part in content]
    return tuple(parts) if kind == "tuple" else parts
