"""What a saved alignment or edit remembers of the model it was made for."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

from torch import nn

from intervene.errors import ModelMismatchError
from intervene.utils.warn import warn


@dataclass(frozen=True)
class Identity:
    """Which checkpoint a model is.

    Attributes:
        name: The Hub id or the path that it was loaded from, or empty if it has none.
        shape: Its family, layers and width, or its number of parameters if it has no config.
        weights: The first values of a few weight matrices, by name. They tell the revisions of a
            checkpoint apart, since a loaded model does not know its revision.
        is_local: Whether `name` was a path on the machine that loaded it.
    """

    name: str
    shape: Mapping[str, str | int]
    weights: Mapping[str, list[float]] = field(default_factory=dict)
    is_local: bool = False

    @classmethod
    def of(cls, net: nn.Module, config: Any) -> Self:
        """The identity of `net`. `config` describes its main list of blocks, if it has one."""
        if getattr(config, "model_type", None) is None:
            return cls("", {"parameters": sum(weight.numel() for weight in net.parameters())})
        keys = {"family": "model_type", "layers": "num_hidden_layers", "width": "hidden_size"}
        shape = {key: getattr(config, name, "unknown") for key, name in keys.items()}
        # In a model with several parts, such as LLaVA, the outer config has the checkpoint's name.
        outer, *inner = (getattr(module, "config", None) for module in net.modules())
        names = (getattr(candidate, "name_or_path", "") for candidate in (outer, config, *inner))
        name = str(next(filter(None, names), ""))
        if not name:
            return cls("", shape)
        return cls(name, shape, _sample_weights(net), os.path.exists(name))

    def __str__(self) -> str:
        shape = ", ".join(f"{key} {value}" for key, value in self.shape.items())
        return f"{self.name or 'a model'} ({shape})"

    def require(self, actual: "Identity", what: str) -> None:
        """Raise if `actual` has another shape; warn if it is only another checkpoint."""
        differences = [
            f"{key} {self.shape.get(key, 'unknown')} then, {actual.shape.get(key, 'unknown')} now"
            for key in {**self.shape, **actual.shape}
            if self.shape.get(key) != actual.shape.get(key)
        ]
        made_for = f"{what} was made for {self.name or 'a model'}"
        if differences:
            raise ModelMismatchError(
                f"{made_for}, and this model has another shape: {'; '.join(differences)}. "
                "Load the model it was made for."
            )
        if self.name and actual.name and self.name != actual.name:
            warn(
                f"{made_for}, but this model is {actual.name}. "
                "The shapes agree; the weights may not."
            )
        elif self.weights != actual.weights and not _agree(self.weights, actual.weights):
            warn(
                f"{made_for} with other weights than this model has. Check that this is the same "
                "revision, with no further training."
            )


def _sample_weights(net: nn.Module) -> dict[str, list[float]]:
    """Sample weights from the numbered blocks only: a head that a checkpoint lacks is random."""
    matrices = [
        (name, weight)
        for name, weight in getattr(net, "base_model", net).named_parameters()
        if re.search(r"\.\d+\.", name)
        and weight.ndim == 2
        # Quantised and offloaded weights do not hold their values as they are.
        and (type(weight) is nn.Parameter or _is_first_shard(weight))
        and weight.is_floating_point()
        and weight.element_size() > 1
        and not weight.is_meta
    ]
    return {
        name: getattr(weight, "_local_tensor", weight)
        .detach()[:1, :4]
        .flatten()
        .nan_to_num()
        .tolist()
        for name, weight in matrices[:: max(1, len(matrices) // 8)]
    }


def _is_first_shard(weight: Any) -> bool:
    """Whether `weight` is sharded, and this process has its first rows and columns."""
    return hasattr(weight, "device_mesh") and not any(weight.device_mesh.get_coordinate())


def _agree(first: Mapping[str, list[float]], second: Mapping[str, list[float]]) -> bool:
    """Whether the weights that both samples have are equal, up to rounding to 16 bits."""
    return all(
        math.isclose(first_value, second_value, rel_tol=2**-7, abs_tol=1e-6)
        for name in first.keys() & second.keys()
        for first_value, second_value in zip(first[name], second[name], strict=False)
    )


class Identified(Protocol):
    """The part of `IntervenableModel` that lower layers need, since they cannot import it."""

    @property
    def _identity(self) -> Identity: ...


def identity_of(model: Identified) -> Identity:
    """The identity of a wrapped model."""
    if not hasattr(model, "_identity"):
        raise ModelMismatchError(
            f"model must be an IntervenableModel, not {type(model).__name__}. "
            "Wrap it: iv.IntervenableModel(net)."
        )
    return model._identity
