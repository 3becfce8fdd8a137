"""The built-in edits. Each maps the features at a site to new ones."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from intervene.errors import Argument, InputError, SiteError
from intervene.inputs.row_keys import RowKey
from intervene.interventions.edit import Edit, as_edits
from intervene.sites import ModuleSite, Site, require_site
from intervene.utils.activations import (
    Activations,
    Ints,
    at_least_float32,
    length_mask,
    on_device,
    take_tokens,
)
from intervene.utils.indexing import whole_number


@dataclass(frozen=True)
class SourceOf:
    """As the source of a `Swap` in `train` or `evaluate`: each example's source for a variable.

    An example that has no source for it is not edited.

    Args:
        variable: A key of the examples' `sources`.
    """

    variable: str

    def __post_init__(self) -> None:
        if not isinstance(self.variable, str):
            raise InputError(f"A variable is named by a string, not {self.variable!r:.60}.")


@dataclass(frozen=True)
class InfoOf:
    """As the value of a `Set` or the vector of an `Add` on a dataset: each example's own.

    Args:
        key: A key of the examples' `info`. Each holds a number, or a tensor `[size]` or `[tokens,
            size]`, of one shape.
    """

    key: str

    def __post_init__(self) -> None:
        if not isinstance(self.key, str):
            raise InputError(f"A key of info is a string, not {self.key!r:.60}.")


@dataclass(frozen=True, eq=False)
class Swap(Edit):
    """Replace the features with those that the model computes on another input.

    This is an interchange intervention, also called activation patching. The model runs on
    `source` first, and the features that it has there are written into the run on the base.

    Args:
        site: Where to edit.
        source: An input with as many rows as the base, or with one row for all of them. On a
            dataset, `iv.SourceOf(variable)`.
        subspace: The coordinates to edit in, such as `basis[name]`. The default is the neurons.
        rows: The rows to edit: a boolean mask `[batch]` or a list of indices. The default is all.
        source_site: Where to read the source, if not at `site`.
        source_edits: Edits for the source's run, as in path patching.

    Example:
        >>> model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.ReLU()))
        >>> base, source = torch.tensor([[1.0, 2.0, 3.0]]), torch.tensor([[7.0, 8.0, 9.0]])
        >>> first = iv.Neurons(3, {"X": [0]})["X"]
        >>> model(base, [iv.Swap(iv.Site.module("0"), source, subspace=first)]).output
        tensor([[7., 2., 3.]])
    """

    source: Any
    _: KW_ONLY
    source_site: Site | None = None
    source_edits: Sequence[Edit] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "source_edits", as_edits(self.source_edits, "source_edits"))
        if self.source_site is not None:
            across = require_site(self.source_site, "source_site").across
            if across not in ("each", self.site.across):
                raise SiteError(f"Set across={across!r} on the edited site, {self.site}.")

    def forward(self, features: Tensor, source: Tensor) -> Tensor:  # type: ignore[override]
        """Compute the new features. Override it for an edit of your own that has a source.

        Args:
            features: The base's, as for `Edit.forward`.
            source: The source's, of the same shape.

        Returns:
            The new features. Here, they are the source's.
        """
        return source

    @property
    def _has_own_forward(self) -> bool:
        return type(self).forward is not Swap.forward

    def _depends_on_batch(self) -> str | None:
        if not isinstance(self.source, SourceOf):
            return "has a source for one batch, and not iv.SourceOf(variable)"
        if self.source_edits:
            return "has source_edits"
        return super()._depends_on_batch()

    def _source(self) -> tuple[Any, Site]:
        return self.source, self.source_site or self.site

    @property
    def _holds_inputs(self) -> bool:
        return not isinstance(self.source, SourceOf) or bool(self.source_site or self.source_edits)

    def _saved_values(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {"variable": self.source.variable}

    @classmethod
    def _from_values(cls, site: Site, values: dict[str, Any], **options: Any) -> Self:
        return cls(site, SourceOf(values["variable"]), **options)

    def _features(self, current: Activations, source: Activations | None) -> Tensor:
        source = source or current
        if self.site.across == "mean":
            values = source.averaged().values
        else:
            self._require_equal_counts(current.counts, source.counts)
            values = source.values[:, : current.values.shape[1]]
        if not self._has_own_forward:
            return values
        return self._by_forward(current, values.expand_as(current.values))

    @staticmethod
    def _require_equal_counts(in_base: Ints, in_source: Ints) -> None:
        """Raise unless each edited row selects as many tokens in the source as in the base."""
        unequal = (in_base > 0) & (in_base != in_source)
        if unequal.any():
            row = int(unequal.argmax())
            raise SiteError(
                f"row {row} selects {in_base[row]} tokens in the base and "
                f"{in_source[row % len(in_source)]} in the source. ",
                "Select equal counts, or use ",
                Argument("across", "mean"),
                ".",
            )


@dataclass(frozen=True, eq=False)
class Set(Edit):
    """Replace the features with a given value.

    Args:
        site: Where to edit.
        value: A number, or a tensor `[size]`, `[batch, size]` or `[batch, tokens, size]`. The batch
            and token axes may have length 1. Gradients flow to it. On a dataset, `iv.InfoOf(key)`
            gives each example its own.
        subspace: The coordinates to edit in, such as `basis[name]`. The default is the neurons.
        rows: The rows to edit: a boolean mask `[batch]` or a list of indices. The default is all.
    """

    value: Tensor | float | InfoOf

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "value", _as_tensor(self.value, "value"))

    def _features(self, current: Activations, source: Activations | None) -> Tensor:
        return _if_finite(self, _with_three_axes(self.value, current, "value"), current, "value")

    def _depends_on_batch(self) -> str | None:
        return _varies_by_row(self.value) or super()._depends_on_batch()

    def _for_part(self, token_indices: Ints) -> Self:
        return self._with(value=_at_tokens(self.value, token_indices, "value"))

    def _for_examples(self, values_of: Callable[[str], Tensor]) -> Self:
        key = self._info_key
        return self if key is None else self._with(value=_by_row(values_of(key)))

    @property
    def _info_key(self) -> str | None:
        return self.value.key if isinstance(self.value, InfoOf) else None


@dataclass(frozen=True, eq=False)
class Add(Edit):
    """Add `scale * vector` to the features, as in activation steering.

    Args:
        site: Where to edit.
        vector: A number, or a tensor `[size]`, `[batch, size]` or `[batch, tokens, size]`. The
            batch and token axes may have length 1. Gradients flow to it. On a dataset,
            `iv.InfoOf(key)` gives each example its own.
        subspace: The coordinates to edit in, such as `basis[name]`. The default is the neurons.
        rows: The rows to edit: a boolean mask `[batch]` or a list of indices. The default is all.
        scale: A number, or a tensor with no axes, that multiplies `vector`.

    Example:
        >>> model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.ReLU()))
        >>> steer = iv.Add(iv.Site.module("0"), torch.tensor([1.0, -1.0]), scale=2, rows=[1])
        >>> model(torch.ones(2, 2), [steer]).output
        tensor([[ 1.,  1.],
                [ 3., -1.]])
    """

    vector: Tensor | float | InfoOf
    _: KW_ONLY
    scale: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "vector", _as_tensor(self.vector, "vector"))
        object.__setattr__(self, "scale", _as_scalar(self.scale, "scale"))

    def _features(self, current: Activations, source: Activations | None) -> Tensor:
        vector = _with_three_axes(self.vector, current, "vector")
        scale: object = self.scale
        if isinstance(scale, Tensor):
            vector = vector.to(current.values.device)
        return current.values + _if_finite(self, self.scale * vector, current, "scale * vector")

    def _depends_on_batch(self) -> str | None:
        return _varies_by_row(self.vector) or super()._depends_on_batch()

    def _for_part(self, token_indices: Ints) -> Self:
        return self._with(vector=_at_tokens(self.vector, token_indices, "vector"))

    def _for_examples(self, values_of: Callable[[str], Tensor]) -> Self:
        key = self._info_key
        return self if key is None else self._with(vector=_by_row(values_of(key)))

    @property
    def _info_key(self) -> str | None:
        return self.vector.key if isinstance(self.vector, InfoOf) else None


@dataclass(frozen=True, eq=False)
class Zero(Edit):
    """Set the features to zero (zero ablation).

    Args:
        site: Where to edit.
        subspace: The coordinates to edit in, such as `basis[name]`. The default is the neurons.
        rows: The rows to edit: a boolean mask `[batch]` or a list of indices. The default is all.
    """

    def _features(self, current: Activations, source: Activations | None) -> Tensor:
        return torch.zeros_like(current.values)


@dataclass(frozen=True, eq=False)
class Mean(Edit):
    """Replace the features with their mean over a reference batch (mean ablation).

    Args:
        site: Where to edit.
        reference: An input with any number of rows. The mean is over all its rows and selected
            tokens. The default is the edited rows of the base, or in `evaluate` and `patch` the
            bases of all the examples.
        subspace: The coordinates to edit in, such as `basis[name]`. The default is the neurons.
        rows: The rows to edit: a boolean mask `[batch]` or a list of indices. The default is all.
    """

    reference: Any = None

    def _source(self) -> tuple[Any, Site] | None:
        return None if self.reference is None else (self.reference, self.site)

    def _depends_on_batch(self) -> str | None:
        return "takes a mean over a batch (iv.Set with a mean from iv.collect does not)"

    def _features(self, current: Activations, source: Activations | None) -> Tensor:
        if source is None and current.counts.sum() == 1:
            raise InputError(
                "the mean of one vector is that vector, so Mean would change nothing. "
                "Give it a reference batch: iv.Mean(site, reference)."
            )
        reference = source or current
        reference = reference.averaged() if self.site.across == "mean" else reference
        total = at_least_float32(reference.zero_filled()).sum((0, 1), keepdim=True)
        return total / max(1, int(reference.counts.sum()))


@dataclass(frozen=True, eq=False)
class Noise(Edit):
    """Add Gaussian noise to the features, as causal tracing does to corrupt an input.

    Args:
        site: Where to edit.
        std: The standard deviation of the noise.
        subspace: The coordinates to edit in, such as `basis[name]`. The default is the neurons.
        rows: The rows to edit: a boolean mask `[batch]` or a list of indices. The default is all.
        seed: Gives each row noise that depends on its input, and not on its batch or device. Equal
            rows of one call or dataset get different noise. Without a seed, torch's global
            generator is used.
    """

    std: float = 1.0
    _: KW_ONLY
    seed: int | None = None
    _row_keys: Sequence[RowKey] = field(default=(), init=False, repr=False)
    _token_indices: Ints | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "std", _as_scalar(self.std, "std"))
        if self.std < 0:
            raise InputError(f"std must not be negative, but is {self.std}.")
        if self.seed is not None:
            object.__setattr__(self, "seed", whole_number(self.seed, "seed"))

    def _features(self, current: Activations, source: Activations | None) -> Tensor:
        values = at_least_float32(current.values)
        if not torch.as_tensor(self.std).isfinite():  # training may have made it NaN or infinite
            raise InputError(f"std must be finite, not {self.std}.")
        if self.seed is None:
            return values + self.std * torch.randn_like(values)
        return values + self.std * self._drawn(self.seed, current).to(values)

    def _drawn(self, seed: int, current: Activations) -> Tensor:
        """Noise with a generator for each token of each row, so that padding moves none of it."""
        rows, tokens, width = current.values.shape
        # Attention weights have a block for each head, as long as the batch's longest row.
        keys = width if current.keys is None else int(current.keys.max())
        heads = width // keys if width % keys == 0 else 1
        noise = np.zeros((rows, tokens, width), dtype=np.float32)
        for row, count in enumerate(current.counts.tolist()):
            key = self._row_keys[row] if len(self._row_keys) == rows else (0, row)
            for token in range(count):
                index = token if self._token_indices is None else self._token_indices[row, token]
                generator = np.random.default_rng([seed % 2**64, int(index), *key])
                noise[row, token] = generator.standard_normal((width // heads, heads)).T.ravel()
        return torch.from_numpy(noise)

    def _for_rows(self, keys: Callable[[], Sequence[RowKey]]) -> Self:
        return self if self.seed is None or self._row_keys else self._with(_row_keys=keys())

    def _for_part(self, token_indices: Ints) -> Self:
        return self._with(_token_indices=token_indices)


@dataclass(frozen=True, eq=False)
class Apply(Edit):
    """Replace the features with `function(features)`, for an edit that the others cannot make.

    Args:
        site: Where to edit.
        function: Takes and returns `[batch, tokens, size]`, or `[batch, size]` where there is no
            token axis. It sees every row. Rows outside `rows`, and the positions past the end of a
            shorter row, hold padding, and what it returns there is dropped. It is refused if it
            mixes padding into a result, or on a dataset other rows or the answer. To check that,
            a part of such a batch runs through it again.
        subspace: The coordinates to edit in, such as `basis[name]`. The default is the neurons.
        rows: The rows to edit: a boolean mask `[batch]` or a list of indices. The default is all.
    """

    function: Callable[[Tensor], Tensor]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.function):
            raise InputError(f"function must be callable, not {type(self.function).__name__}.")

    @property
    def _runs_users_code(self) -> bool:
        return not self._is_tokenwise

    def _features(self, current: Activations, source: Activations | None) -> Tensor:
        result = self._by_function(self.function, "the function", [current.values], current)
        return _if_finite(self, result, current, "the function's result")


Edit._SAVABLE.update(
    swap=(Swap, ("variable",)),
    set=(Set, ("value",)),
    add=(Add, ("vector", "scale")),
    zero=(Zero, ()),
    mean=(Mean, ()),
    noise=(Noise, ("std", "seed")),
)


@dataclass(frozen=True)
class _NumberByRow:
    """One number for each row, `[batch]`, which fills all of that row's features."""

    numbers: Tensor


def _by_row(values: Tensor) -> Tensor | _NumberByRow:
    return _NumberByRow(values) if values.ndim == 1 else values


def _varies_by_row(value: object) -> str | None:
    """The reason for `_depends_on_batch` if `value` has an entry for each row."""
    has_rows = isinstance(value, Tensor) and value.ndim > 1 and len(value) > 1
    return "has a value for each row" if has_rows else None


def _as_tensor(value: Any, name: str) -> Tensor | InfoOf:
    if isinstance(value, Tensor | InfoOf):
        return value  # not a copy, so that a parameter trains
    try:
        return torch.tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be a tensor or a number, not {value!r:.80}.") from None


def _as_scalar(value: Any, name: str) -> Any:
    if isinstance(value, Tensor) and value.ndim == 0:
        return value  # it may be a parameter
    if isinstance(value, str | Tensor) or not hasattr(value, "__float__"):
        raise InputError(f"{name} must be a number, not {value!r:.80}.")
    if not math.isfinite(value):
        raise InputError(f"{name} must be finite, not {value}.")
    return float(value)


def _at_tokens(value: object, token_indices: Ints, name: str) -> object:
    """Select `token_indices` `[batch, tokens]` from `value`, if it has an entry for each token."""
    if not isinstance(value, Tensor) or value.ndim != 3 or value.shape[1] == 1:
        return value
    if token_indices.max() >= value.shape[1]:
        raise InputError(f"{name} has {value.shape[1]} tokens, and the site selects more.")
    if len(value) not in (1, len(token_indices)):
        raise InputError(f"{name} has {len(value)} rows, and the prompt has {len(token_indices)}.")
    return take_tokens(value, token_indices)


def _if_finite(edit: Edit, value: Tensor, current: Activations, name: str) -> Tensor:
    """Move `value` to the features' device, and raise if any entry to be written is not finite.

    Minus infinity is allowed in logits, where it masks a token. Any `Site.module` may hold logits.
    """
    dtype = current.values.dtype if edit.subspace is None else value.dtype
    written = value.detach().to(dtype)
    bad = ~written.isfinite()
    if bad.any():  # checked before the move, so that a CPU value causes no GPU sync
        site = edit.site
        if edit.subspace is None and (isinstance(site, ModuleSite) or site.component == "logits"):
            bad &= ~written.isneginf()
        unpadded = on_device(length_mask(current.counts, current.values.shape[1]), bad.device)
        if (bad & unpadded[..., None]).any():
            raise InputError(
                f"{name} holds NaN or infinite values in {dtype}. Check how it was computed. Only "
                "logits can take -inf, with no subspace."
            )
    return value.to(current.values.device)


def _with_three_axes(given: Any, current: Activations, name: str) -> Tensor:
    """A user's value as `[batch or 1, tokens or 1, size]`. A first axis is always the batch."""
    target = current.values
    if isinstance(given, InfoOf):
        raise InputError(
            f"{name} is {given.key!r} from an example's info, and a call has no examples. Use "
            "iv.evaluate, or give a tensor with a row for each input."
        )
    if isinstance(given, _NumberByRow):
        given = given.numbers[:, None].expand(-1, target.shape[2])
    value = torch.as_tensor(given).to(at_least_float32(target[:0]).dtype)
    if value.ndim == 0:
        return value.expand(1, 1, target.shape[2])
    shape = list(value.shape)
    if value.ndim < 3:
        value = value.reshape(-1, 1, shape[-1])
    batch, tokens, size = target.shape
    if value.ndim != 3 or not (
        len(value) in (1, batch) and value.shape[1] in (1, tokens) and value.shape[2] == size
    ):
        third = f" or [{batch} rows, {tokens} tokens, {size}]" if current.has_tokens else ""
        raise InputError(
            f"{name} has shape {shape}, but the features have width {size}. "
            f"Give [{size}] or [{batch} rows, {size}]{third}."
        )
    return value
