"""The features of a user's sparse autoencoder, as a basis."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from intervene.errors import InputError
from intervene.interventions.bases.basis import Basis, Coordinates, Record
from intervene.interventions.bases.coordinates import require_width
from intervene.interventions.bases.dictionary import Dictionary, as_dictionary, tensor_like
from intervene.interventions.bases.neurons import Neurons
from intervene.interventions.bases.records import cannot_save
from intervene.utils.warn import warn


class SparseAutoencoder(Basis):
    """Named groups of the features of a trained sparse autoencoder (SAE).

    An edit adds the decoded change to the activation, so the reconstruction error is kept. This
    basis has nothing to train. To learn which features to use, wrap it in a `Mask`.

    Args:
        sae: A module whose `encode` maps `[rows, width]` to `[rows, features]`, and whose `decode`
            maps back. It is copied. To be saved, it must be a ReLU, JumpReLU or top-k autoencoder
            with the usual names for its weights.
        subspaces: As for `Neurons`, over the features. The default is `{"features": all}`.
        width: The width of the site. It is needed only if the weights do not show it.
    """

    _saved_name = "autoencoder"
    _is_nonlinear = True

    def __init__(
        self,
        sae: nn.Module,
        subspaces: Mapping[str, int | slice | Sequence[int]] | None = None,
        *,
        width: int | None = None,
    ) -> None:
        if not isinstance(sae, nn.Module) or not all(
            hasattr(sae, name) for name in ("encode", "decode")
        ):
            raise InputError(f"sae must be a module with encode and decode, not {sae!r:.80}.")
        frozen: Any = copy.deepcopy(sae).eval().requires_grad_(False)
        if any(weight.isnan().any() for weight in (*frozen.parameters(), *frozen.buffers())):
            raise InputError(f"This {type(sae).__name__} has NaN in its weights. Load it again.")
        if not isinstance(frozen, Dictionary):
            frozen = as_dictionary(frozen) or frozen
        if isinstance(frozen, Dictionary):
            if width not in (None, len(frozen.encoder)):
                raise InputError(f"width is {width}, but the weights have {len(frozen.encoder)}.")
            width = len(frozen.encoder)
        elif width is None:
            raise InputError(
                f"This {type(sae).__name__} is of no known form. Give width= to use it."
            )
        else:
            warn(f"This {type(sae).__name__} is of no known form, so it works but cannot be saved.")
        subspaces = {"features": slice(None)} if subspaces is None else subspaces
        super().__init__(width, subspaces)
        self.sae = frozen
        with torch.no_grad():
            features = frozen.encode(tensor_like(frozen).new_zeros(1, self.width))
        if not isinstance(features, Tensor) or features.ndim != 2:
            raise InputError("sae.encode must map [rows, width] to a tensor [rows, features].")
        self.groups = Neurons(features.shape[1], subspaces)
        self._sizes = self.groups.sizes

    def _bind(self) -> Mapping[str | None, Coordinates]:
        return self.groups._select_from(_SaeFeatures(self.sae, self.width))

    def _random_control(self, seed: int) -> Basis:
        control = copy.copy(self)  # a shallow copy shares the autoencoder's weights
        control._modules = dict(self._modules)
        control.groups = self.groups._random_control(seed)
        return control

    def _to_record(self, key: str, tensors: dict[str, Tensor]) -> Record:
        sae = self.sae
        if not isinstance(sae, Dictionary):
            raise cannot_save(sae)
        tensors |= {f"{key}.{name}": getattr(sae, name) for name in sae.TENSORS}
        return {"weights": key, "top": sae.top, "subspaces": list(self.groups.indices.items())}

    @classmethod
    def _from_record(cls, record: Record, tensors: dict[str, Tensor]) -> Self:
        weights = {name: tensors.pop(f"{record['weights']}.{name}") for name in Dictionary.TENSORS}
        width, count = weights["encoder"].shape
        are_rows = all(weights[name].shape[:-1].numel() == 1 for name in ("bias", "threshold"))
        if weights["decoder"].shape != (count, width) or not are_rows:
            raise ValueError("the shapes of the autoencoder's weights do not agree")
        return cls(Dictionary(record["top"], **weights), dict(record["subspaces"]))


@dataclass(frozen=True)
class _SaeFeatures:
    """The coordinates that are all of an autoencoder's features."""

    sae: Any
    width: int

    def encode(self, x: Tensor) -> Tensor:
        require_width(x, self.width)
        features: Tensor = self.sae.encode(x.reshape(-1, self.width).to(tensor_like(self.sae)))
        return features.view(*x.shape[:-1], -1).to(x.device)

    def update(self, x: Tensor, features: Tensor) -> Tensor:
        current = self.encode(x)
        like = tensor_like(self.sae)
        old = self.sae.decode(current.reshape(-1, current.shape[-1]).to(like))
        if not isinstance(self.sae, Dictionary):
            self.encode(x)  # an SAE that normalises its input keeps the scale for one decode only
        new = self.sae.decode(features.reshape(-1, current.shape[-1]).to(like))
        change: Tensor = (new - old).view(x.shape).to(x.device)
        return (x + change).to(x.dtype)
