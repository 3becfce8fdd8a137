"""ReLU, JumpReLU and top-k autoencoders as plain weights, so that they can be saved."""

import contextlib
import itertools
from typing import Any

import torch
from torch import Tensor, nn


class Dictionary(nn.Module):
    """A sparse autoencoder in a standard form.

    Its features are `x @ encoder + bias`. One that is not above `threshold`, or (if `top` is given)
    not among the `top` largest of its row, is zero.
    """

    TENSORS = ("encoder", "bias", "threshold", "decoder")
    encoder: Tensor
    bias: Tensor
    threshold: Tensor
    decoder: Tensor

    def __init__(self, top: int | None, **tensors: Tensor) -> None:
        super().__init__()
        self.top = top
        for name in self.TENSORS:
            self.register_buffer(name, tensors[name].detach().float().contiguous())

    def encode(self, x: Tensor) -> Tensor:
        """`[rows, width]` to `[rows, features]`."""
        values = x @ self.encoder + self.bias
        values = values * (values > self.threshold)
        if self.top is None:
            return values
        best = values.topk(self.top, dim=1)
        return torch.zeros_like(values).scatter(1, best.indices, best.values)

    def decode(self, features: Tensor) -> Tensor:
        """`[rows, features]` to `[rows, width]`, with no bias, since that cancels in an edit."""
        return features @ self.decoder


def tensor_like(module: nn.Module) -> Tensor:
    """A tensor with the device and type of `module`."""
    tensors = itertools.chain(module.parameters(), module.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros(0))


def as_dictionary(sae: Any) -> Dictionary | None:
    """A `Dictionary` that computes what `sae` computes, if there is one.

    The weights are found by their usual names, and each way of combining them is compared with
    `sae` on inputs of many magnitudes. An `sae` of lower precision is converted to float32.
    """
    encoder = _find_matrix(sae, "W_enc", "encoder")
    decoder = _find_matrix(sae, "W_dec", "decoder")
    if encoder is None or decoder is None or encoder.ndim != 2 or encoder.shape != decoder.T.shape:
        return None
    sae.float()
    encoder = encoder.float()
    zero = torch.zeros((), device=encoder.device)
    bias = _find_tensor(sae, "b_enc", "encoder.bias", "latent_bias")
    bias = zero if bias is None else bias
    centre = _find_tensor(sae, "b_dec", "pre_bias", "bias", "decoder.bias")
    top = _attribute(sae, "k")
    if top is None:
        top = _attribute(sae, "cfg.k")

    probes = torch.randn(64, len(encoder), generator=torch.Generator().manual_seed(0))
    probes = (probes * torch.logspace(-2, 3, 64)[:, None]).to(encoder.device)
    for shift, threshold, kept_count in itertools.product(
        (centre, None), (_find_tensor(sae, "threshold"), None), (top, None)
    ):
        with torch.no_grad(), contextlib.suppress(RuntimeError, TypeError, ValueError):
            ours = Dictionary(
                None if kept_count is None else int(kept_count),
                encoder=encoder,
                bias=bias - (zero if shift is None else shift @ encoder),
                threshold=zero if threshold is None else threshold.clamp(min=0),
                decoder=decoder,
            )
            features = sae.encode(probes)
            decoded = sae.decode(features)
            # Encode again, because an SAE that normalises keeps its scale for one decode only.
            decoded = decoded - sae.decode(torch.zeros_like(sae.encode(probes)))
            if _agree(ours.encode(probes), features) and _agree(ours.decode(features), decoded):
                return ours
    return None


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    errors = ~((ours - theirs).norm(dim=1) <= 1e-3 * theirs.norm(dim=1) + 1e-5)  # NaN is an error
    return int(errors.sum()) <= 1  # rounding may put one feature on the other side of a threshold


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
    """The tensor `name`, or else the transposed weight of the linear layer called `layer`."""
    matrix = _find_tensor(sae, name)
    if matrix is not None:
        return matrix
    weight = _find_tensor(sae, f"{layer}.weight")
    return None if weight is None else weight.T
