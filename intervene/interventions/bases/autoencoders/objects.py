"""Autoencoders that a user has as modules, of another library or of their own."""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from intervene.errors import InputError, StorageError
from intervene.interventions.bases.autoencoders import formats
from intervene.interventions.bases.autoencoders.dictionary import Dictionary, Form
from intervene.sites import Site

_MISFITS = (RuntimeError, TypeError, ValueError, KeyError, IndexError)


class Wrapped(nn.Module):
    """An autoencoder of no known form, with the methods of a `Dictionary`.

    Its `encode` may give the features, or the top ones with their indices, and may want an axis
    for heads.
    """

    def __init__(self, module: Any, width: int) -> None:
        super().__init__()
        self.module = module
        self.width = self.output_width = width
        probes = _probes(width)[30:34].to(tensor_like(module))
        problem = "it gives no tensor [rows, features]"
        for self._shape in (-1, width), (-1, 1, width):
            try:
                parts = self._encoded(probes)
            except _MISFITS as error:
                problem = str(error)
                continue
            if isinstance(parts[0], Tensor) and parts[0].shape[:-1] == (len(probes),):
                break
        else:
            raise InputError(f"sae.encode must take [rows, {width}] and give features: {problem}.")
        self._has_indices = len(parts) > 1 and _are_indices(parts[1], parts[0])
        self.count = _feature_count(module, parts) if self._has_indices else parts[0].shape[1]
        parameters = inspect.signature(module.decode).parameters.values()
        self._arguments = max(1, sum(each.default is each.empty for each in parameters))
        alone = torch.cat([self.encode(row[None]) for row in probes])
        if not _agree(alone.float(), self.encode(probes).float(), 0.1):
            raise InputError(
                f"This {type(module).__name__} gives a token other features in a batch than alone. "
                "A batch top-k autoencoder needs its form for inference, with a fixed threshold."
            )

    def encode(self, x: Tensor, index: Tensor | None = None) -> Tensor:
        features = self._dense(self._encoded(x))
        return features if index is None else features[:, index]

    def change(self, x: Tensor, old: Tensor, new: Tensor, index: Tensor) -> Tensor:
        return self._decoded(x, new, index) - self._decoded(x, old, index)

    def slopes(self, x: Tensor, gradient: Tensor, index: Tensor) -> Tensor:
        with torch.enable_grad():
            chosen = self.encode(x, index).requires_grad_()
            return torch.autograd.grad(self._decoded(x, chosen, index), chosen, gradient)[0]

    def reconstruct(self, x: Tensor) -> Tensor:
        no_features = torch.zeros(0, dtype=torch.long, device=x.device)
        return self._decoded(x, x[:, :0], no_features)

    def directions(self) -> Tensor:
        """`[features, width]`: what each feature writes, up to a factor."""
        like = tensor_like(self.module)
        x, parts = _probes(self.width)[32:33].to(like), []
        for index in torch.arange(self.count, device=like.device).split(256):
            one_hot = torch.eye(len(index)).to(like)
            parts.append(self.change(x.expand(len(index), -1), 0 * one_hot, one_hot, index))
        return torch.cat(parts)

    def skipped(self, x: Tensor) -> float:
        return 0.0

    def output_of(self, x: Tensor) -> Tensor:
        return x

    def _encoded(self, x: Tensor) -> list[Any]:
        encoded = self.module.encode(x.reshape(self._shape))
        if isinstance(encoded, Mapping):
            return list(encoded.values())
        return list(encoded) if isinstance(encoded, tuple | list) else [encoded]

    def _dense(self, parts: list[Any]) -> Tensor:
        values: Tensor = parts[0].to_dense()
        if not self._has_indices:
            return values
        return values.new_zeros(len(values), self.count).scatter(1, parts[1].long(), values)

    def _decoded(self, x: Tensor, chosen: Tensor, index: Tensor) -> Tensor:
        """The output for `x`, with `chosen` as the features at `index`."""
        # Each decoding has its own encoding, since one that normalises keeps the scale only once.
        parts = self._encoded(x)
        features = self._dense(parts).index_copy(1, index, chosen.to(parts[0].dtype))
        parts[0] = features
        if self._has_indices:
            is_used = (features != 0).index_fill(1, index, True)
            parts[1] = is_used.float().topk(max(1, int(is_used.sum(1).max()))).indices
            parts[0] = features.gather(1, parts[1])
        output: Tensor = self.module.decode(*parts[: self._arguments])
        return output.reshape(x.shape)


def tensor_like(module: nn.Module) -> Tensor:
    """A tensor with the device and type of `module`."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros(0))


def adopt(sae: Any, width: int | None) -> tuple[Dictionary | Wrapped, Site | None]:
    """`sae` as a `Dictionary` if one computes the same, and its site if it names one."""
    described = _described(sae)
    if described is not None:
        dictionary = described.dictionary(described.scale or 1.0, None)
        probes = _probes(dictionary.input_width).to(dictionary.encoder)
        theirs = Wrapped(sae.float(), dictionary.input_width).encode(dictionary.input_of(probes))
        if _agree(dictionary.encode(probes), theirs):
            return dictionary, described.site
        if dictionary.form.transcodes:
            raise InputError(f"This {type(sae).__name__} does not compute what its config says.")
    encoder = _find_matrix(sae, "W_enc", "encoder")
    decoder = _find_matrix(sae, "W_dec", "decoder")
    if encoder is not None and decoder is not None and encoder.shape == decoder.T.shape:
        wrapped = Wrapped(sae.float(), len(encoder))
        for guess in _usual_forms(sae, encoder.float(), decoder):
            if _is_same(guess, wrapped):
                return guess, None
    width = width or _attribute(sae, "cfg.d_in") or _attribute(sae, "d_in")
    if width is None:
        raise InputError(f"This {type(sae).__name__} is of no known form. Give width= to use it.")
    return Wrapped(sae, width), described.site if described else None


def _described(sae: Any) -> formats.Description | None:
    """What the config of an object from SAELens or sparsify says."""
    if _attribute(sae, "cfg.to_dict") is None:
        return None
    config = sae.cfg.to_dict()
    weights = {name: tensor.float() for name, tensor in sae.state_dict().items()}
    architecture = str(config.get("architecture"))
    try:
        return (formats.saelens if "d_sae" in config else formats.sparsify)(config, weights, "")
    except (StorageError, KeyError) as error:
        # As a plain autoencoder, these would be wrong.
        if config.get("transcode") or "transcoder" in architecture or architecture == "temporal":
            raise InputError(f"This {type(sae).__name__} cannot be used: {error}.") from error
        return None


def _usual_forms(sae: Any, encoder: Tensor, decoder: Tensor) -> Iterator[Dictionary]:
    """Each usual way to combine the weights of `sae`, which are found by their usual names."""
    bias = _find_tensor(sae, "b_enc", "encoder.bias", "latent_bias")
    offset = _find_tensor(sae, "b_dec", "pre_bias", "bias", "decoder.bias")
    top = _attribute(sae, "k")
    if top is None:
        top = _attribute(sae, "cfg.k")
    for shift, threshold, count in itertools.product(
        (offset, None), (_find_tensor(sae, "threshold"), None), (top, None)
    ):
        with contextlib.suppress(*_MISFITS):
            yield Dictionary(
                Form(top=None if count is None else int(count)),
                encoder=encoder,
                bias=bias,
                threshold=None if threshold is None else threshold.clamp(min=0),
                decoder=decoder,
                shift=shift,
                offset=offset,
            )


def _is_same(ours: Dictionary, theirs: Wrapped) -> bool:
    """Whether the two agree on inputs of many magnitudes."""
    probes = _probes(ours.width).to(ours.encoder)
    with contextlib.suppress(*_MISFITS):
        if _agree(ours.encode(probes), theirs.encode(probes)):
            return _agree(ours.reconstruct(probes), theirs.reconstruct(probes))
    return False


def _probes(width: int) -> Tensor:
    probes = torch.randn(64, width, generator=torch.Generator().manual_seed(0))
    return probes * torch.logspace(-2, 3, 64)[:, None]


def _agree(ours: Tensor, theirs: Tensor, tolerance: float = 1e-3) -> bool:
    is_close = (ours - theirs).norm(dim=1) <= tolerance * theirs.norm(dim=1) + 1e-5  # NaN is not
    return int((~is_close).sum()) <= 1  # rounding may put one feature past a threshold


def _are_indices(part: Any, values: Tensor) -> bool:
    is_whole = isinstance(part, Tensor) and part.dtype in (torch.int32, torch.int64)
    return is_whole and part.shape == values.shape


def _feature_count(sae: Any, parts: list[Any]) -> int:
    """The size of a dictionary whose `encode` gives only its top features."""
    decoder = _find_matrix(sae, "W_dec", "decoder")
    if decoder is not None:
        return len(decoder)
    if len(parts) > 2 and isinstance(parts[2], Tensor):
        return parts[2].shape[-1]
    raise InputError("sae.encode gives indices, so the decoder must be called W_dec or decoder.")


def _attribute(owner: Any, path: str) -> Any:
    for name in path.split("."):
        owner = getattr(owner, name, None)
    return owner


def _find_tensor(sae: Any, *paths: str) -> Tensor | None:
    """The tensor at the first of `paths` that has one."""
    for path in paths:
        value = _attribute(sae, path)
        if isinstance(value, Tensor):
            return value
    return None


def _find_matrix(sae: Any, name: str, layer: str) -> Tensor | None:
    """The matrix `name`, or else the transposed weight of the linear layer called `layer`."""
    matrix = _find_tensor(sae, name)
    if matrix is None and (weight := _find_tensor(sae, f"{layer}.weight")) is not None:
        matrix = weight.mT
    return matrix if matrix is not None and matrix.ndim == 2 else None
