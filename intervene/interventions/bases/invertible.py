"""Subspaces behind a trainable invertible map, as in non-linear DAS (Sutter et al., 2025)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from intervene.errors import InputError
from intervene.interventions.bases.basis import Basis, Coordinates, Record, seeded_generator
from intervene.interventions.bases.coordinates import no_autocast, require_width
from intervene.interventions.bases.records import take_tensor, to_record
from intervene.interventions.bases.rotation import Rotation
from intervene.utils.activations import at_least_float32
from intervene.utils.indexing import whole_number

# The size of a coupling layer's output weights at the start. It is small, so that training begins
# close to linear DAS, and not zero, so that every weight has a gradient in the first step.
_FIRST_OUTPUT_SCALE = 0.1


class Invertible(Basis):
    """Trainable non-linear subspaces: those of a rotation, behind an invertible neural network.

    The network is a stack of additive coupling layers, as in a RevNet. Each adds an MLP of one half
    of the vector to the other half, so subtracting undoes it. An edit maps the activation forward,
    replaces the features along a subspace's directions, and maps the result back. The map computes
    in at least float32, and starts close to the `Rotation` of the same seed.

    The map can learn to compute a variable that the model does not have, and so reach a high IIA
    even in an untrained model. Always read its IIA beside the `random_model` control of `audit`.

    Args:
        width: The width of the site.
        subspaces: The size of each named subspace, such as `{"X": 2, "Y": 2}`.
        layers: The number of coupling layers. They change the two halves in turn.
        hidden: The number of ReLU units in each layer's MLP.
        seed: The seed of the random start. Without it, torch's global generator is used.

    Attributes:
        couplings: The coupling layers, in order.
        rotation: The subspaces' directions in the mapped space. They are not directions of the
            site.

    Example:
        >>> basis = iv.Invertible(8, {"X": 2, "Y": 1}, seed=0)
        >>> x = torch.ones(5, 8)
        >>> edited = basis["X"].update(x, torch.zeros(5, 2))
        >>> torch.allclose(basis["X"].encode(edited), torch.zeros(5, 2), atol=1e-5)
        True
        >>> torch.allclose(basis["Y"].encode(edited), basis["Y"].encode(x), atol=1e-5)
        True
    """

    _saved_name = "invertible"
    _is_nonlinear = True

    def __init__(
        self,
        width: int,
        subspaces: Mapping[str, int],
        *,
        layers: int = 4,
        hidden: int = 64,
        seed: int | None = None,
    ) -> None:
        super().__init__(width, subspaces)
        self.layers = whole_number(layers, "layers", minimum=1)
        self.hidden = whole_number(hidden, "hidden", minimum=1)
        self.rotation = Rotation(width, subspaces, seed=seed)
        self._sizes = self.rotation.sizes
        if list(self.sizes.values()) == [self.width]:
            raise InputError(
                f"A subspace of size {self.width} is the whole space, so no map changes its swap. "
                "Make it smaller, or use iv.Neurons."
            )
        generator = seeded_generator(seed)
        if generator is not None:
            _draw(self.rotation.weight.shape, generator)  # Skip the numbers that the rotation took.
        sizes = _half_sizes(self.width)
        couplings = []
        for layer in range(self.layers):
            read, changed = _halves_of_layer(layer)
            couplings.append(_Coupling(sizes[read], self.hidden, sizes[changed], generator))
        self.couplings = nn.ModuleList(couplings)

    def __repr__(self) -> str:
        options = f"layers={self.layers}, hidden={self.hidden}"
        return f"{type(self).__name__}({self.width}, {self.sizes}, {options})"

    def _bind(self) -> Mapping[str | None, Coordinates]:
        mlps = [coupling() for coupling in self.couplings]
        columns = self.rotation.matrix
        parts: dict[str | None, Coordinates] = {None: _Mapped(mlps, columns)}
        blocks = self._consecutive_slices(self.sizes)
        return parts | {name: _Mapped(mlps, columns[:, block]) for name, block in blocks.items()}

    def _reinitialised(self, seed: int) -> Basis:
        return Invertible(self.width, self.sizes, layers=self.layers, hidden=self.hidden, seed=seed)

    def _random_control(self, seed: int) -> Basis:
        return self._reinitialised(seed)

    def _to_record(self, key: str, tensors: dict[str, Tensor]) -> Record:
        prefix = f"{key}.couplings"
        tensors |= dict(self.couplings.named_parameters(prefix))
        inner = to_record(self.rotation, key, tensors)
        return {"inner": inner, "couplings": prefix, "layers": self.layers, "hidden": self.hidden}

    @classmethod
    def _from_record(cls, record: Record, tensors: dict[str, Tensor]) -> Self:
        rotation = Rotation._from_record(record["inner"], tensors)
        prefix, layers, hidden = record["couplings"], record["layers"], record["hidden"]
        sizes = _half_sizes(rotation.width)
        saved = {}
        for layer in range(layers):
            read, changed = _halves_of_layer(layer)
            shapes = {
                "weight_in": (hidden, sizes[read]),
                "bias": (hidden,),
                "weight_out": (sizes[changed], hidden),
            }
            for name, shape in shapes.items():
                saved[f"{layer}.{name}"] = take_tensor(tensors, f"{prefix}.{layer}.{name}", shape)
        if extra := [key for key in tensors if key.startswith(f"{prefix}.")]:
            raise ValueError(f"{min(extra)} is saved, but by the manifest it is absent.")
        basis = cls(rotation.width, rotation.sizes, layers=layers, hidden=hidden, seed=0)
        basis.rotation = rotation
        for name, weight in basis.couplings.named_parameters():
            weight.data = at_least_float32(saved[name])
        return basis


@dataclass(frozen=True)
class _Mlp:
    """What one coupling layer adds to one half of the vector, as a function of the other half."""

    weight_in: Tensor
    bias: Tensor
    weight_out: Tensor

    def __call__(self, half: Tensor) -> Tensor:
        hidden = functional.linear(half, self.weight_in.to(half), self.bias.to(half))
        return functional.linear(hidden.relu(), self.weight_out.to(half))


class _Coupling(nn.Module):
    """The parameters of an `_Mlp`. It has no output bias, which would cancel in a swap."""

    def __init__(
        self, inputs: int, hidden: int, outputs: int, generator: torch.Generator | None
    ) -> None:
        super().__init__()
        self.weight_in = nn.Parameter(_draw((hidden, inputs), generator))
        self.bias = nn.Parameter(torch.zeros(hidden, dtype=torch.float32, device="cpu"))
        self.weight_out = nn.Parameter(_FIRST_OUTPUT_SCALE * _draw((outputs, hidden), generator))

    def forward(self) -> _Mlp:
        # Dividing by the root of the fan-in here, and not in the start, lets the learning rates
        # that suit a rotation suit these weights too.
        hidden, inputs = self.weight_in.shape
        return _Mlp(
            at_least_float32(self.weight_in) * inputs**-0.5,
            at_least_float32(self.bias) * inputs**-0.5,
            at_least_float32(self.weight_out) * hidden**-0.5,
        )


@dataclass(frozen=True)
class _Mapped:
    """The coordinates along orthonormal `columns`, after the coupling layers of `mlps`."""

    mlps: Sequence[_Mlp]
    columns: Tensor

    def encode(self, x: Tensor) -> Tensor:
        with no_autocast(x.device):
            return self._forward(x)[0]

    def update(self, x: Tensor, features: Tensor) -> Tensor:
        # The inverse is applied to the change, and not to the mapped vector. So the rounding of a
        # round trip never reaches `x`, and unchanged features give `x` back bit for bit.
        with no_autocast(x.device):
            current, steps = self._forward(x)
            changes = _halves((features.to(current) - current) @ self.columns.to(current).T)
            for layer, (half, added) in reversed(list(enumerate(steps))):
                read, changed = _halves_of_layer(layer)
                now_added = self.mlps[layer](half + changes[read])
                changes[changed] = changes[changed] - (now_added - added)
            return (x + torch.cat(changes, -1)).to(x.dtype)

    def _forward(self, x: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """The features, and for each layer the half that it read and what it added to the other."""
        require_width(x, len(self.columns))
        halves = _halves(x.to(torch.promote_types(x.dtype, self.columns.dtype)))
        steps = []
        for layer, mlp in enumerate(self.mlps):
            read, changed = _halves_of_layer(layer)
            added = mlp(halves[read])
            steps.append((halves[read], added))
            halves[changed] = halves[changed] + added
        mapped = torch.cat(halves, -1)
        return mapped @ self.columns.to(mapped), steps


def _half_sizes(width: int) -> tuple[int, int]:
    return (width + 1) // 2, width // 2


def _halves_of_layer(layer: int) -> tuple[int, int]:
    """The index of the half that a coupling layer reads, and of the half that it changes."""
    return (0, 1) if layer % 2 == 0 else (1, 0)


def _halves(x: Tensor) -> list[Tensor]:
    # A product may round differently on a strided tensor, and `update` needs equal roundings.
    return [half.contiguous() for half in x.chunk(2, -1)]


def _draw(shape: Sequence[int], generator: torch.Generator | None) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
