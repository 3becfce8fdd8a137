"""Sparse autoencoders and transcoders as plain weights, so that one code serves every library's."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from intervene.interventions.bases.autoencoders import iterative

_ALWAYS = ("encoder", "bias", "threshold", "decoder")
_OPTIONAL = ("shift", "offset", "skip", "scales")


@dataclass(frozen=True, kw_only=True)
class Form:
    """What a dictionary does beside its two matrix products.

    Attributes:
        top: If given, only this many features (or blocks) of a row are active.
        in_groups: Whether those are the largest of each of `top` consecutive groups.
        block: If given, this many adjacent features are kept or dropped together, by their length,
            and keep their signs.
        centres: Whether it was trained on activations whose mean over the width is 0.
        standardises: Whether it reads them as a norm gives them before its gain.
        normalisation: What it does to each input, and undoes in an autoencoder's output.
        transcodes: Whether it reads one tensor and writes another. They come side by side.
        search: The `"name"` and the options of a rule that finds features in several steps.
    """

    top: int | None = None
    in_groups: bool = False
    block: int | None = None
    centres: bool = False
    standardises: bool = False
    normalisation: Literal["length", "layer_norm"] | None = None
    transcodes: bool = False
    search: dict[str, Any] | None = None


class Dictionary(nn.Module):
    """A sparse autoencoder or transcoder in a standard form. Activations are `[rows, width]`.

    Its features are `(x - shift) @ encoder + bias`, where those are above `threshold` and `form`
    keeps them. Its output is `features @ decoder + offset + x @ skip`.
    """

    TENSORS = (*_ALWAYS, *_OPTIONAL)
    encoder: Tensor
    bias: Tensor
    threshold: Tensor
    decoder: Tensor
    shift: Tensor | None
    offset: Tensor | None
    skip: Tensor | None
    scales: Tensor | None  # each feature's size when it is active, for a search that needs one

    def __init__(self, form: Form, **tensors: Tensor | None) -> None:
        super().__init__()
        self.form = form
        for name in self.TENSORS:
            tensor = tensors.get(name)
            if tensor is None and name in ("bias", "threshold"):
                tensor = torch.zeros(())
            self.register_buffer(name, None if tensor is None else tensor.detach().float())
        self.input_width, self.count = self.encoder.shape
        self.output_width = self.decoder.shape[-1]
        self.width = self.input_width + (self.output_width if form.transcodes else 0)
        self._require_shapes()
        self.encoder, self.decoder = self.encoder.contiguous(), self.decoder.contiguous()
        self.to(self.encoder.device)

    def _require_shapes(self) -> None:
        form, count, width = self.form, self.count, self.input_width
        output_width = self.output_width if form.transcodes else width
        blocks = count // (form.block or 1)
        allowed: dict[str, list[tuple[int, ...]]] = {
            "bias": [(), (count,), (1, count)],
            "threshold": [(), (1,), (blocks,), (1, blocks)],
            "decoder": [(count, output_width)],
            "shift": [(width,)],
            "offset": [(output_width,)],
            "skip": [(width, output_width)],
            "scales": [(count,)],
        }
        for name, shapes in allowed.items():
            tensor = getattr(self, name)
            if tensor is not None and tensor.shape not in shapes:
                raise ValueError(
                    f"the shapes of the weights do not agree: the encoder is {[width, count]}, and "
                    f"the {name} is {list(tensor.shape)}"
                )
        fits = count % (form.block or 1) == 0 and (form.top is None or 1 <= form.top <= blocks)
        if not fits or (form.in_groups and count % (form.top or 1)):
            raise ValueError(
                f"{count} features do not allow k={form.top} and blocks of {form.block}"
            )

    def encode(self, x: Tensor, index: Tensor | None = None) -> Tensor:
        """The features of `x`: all of them, or those at `index`."""
        inputs = self._normalised(self.input_of(x))
        if self.shift is not None:
            inputs = inputs - self.shift
        form = self.form
        if index is not None and not (form.top or form.block or form.search):
            bias, threshold = (
                v.expand(1, self.count)[0, index] for v in (self.bias, self.threshold)
            )
            values = inputs @ self.encoder[:, index] + bias
            return values * (values > threshold)
        if form.search:
            features = iterative.features(self, inputs, **form.search)
        else:
            features = self._sparse(inputs @ self.encoder + self.bias)
        return features if index is None else features[:, index]

    def change(self, x: Tensor, old: Tensor, new: Tensor, index: Tensor) -> Tensor:
        """What is added to `x` when its features at `index` go from `old` to `new`."""
        return self._as_change((new - old) @ self.decoder[index] * self._gain(x))

    def slopes(self, x: Tensor, gradient: Tensor, index: Tensor) -> Tensor:
        """The gradient at the features at `index`, from the `gradient` at `x`."""
        return self.output_of(gradient) @ self.decoder[index].T * self._gain(x)

    def reconstruct(self, x: Tensor) -> Tensor:
        """What the dictionary predicts for `output_of(x)`."""
        output = self.encode(x) @ self.decoder
        if self.offset is not None:
            output = output + self.offset
        output = output * self._gain(x) + self.skipped(x)
        is_layer_norm = self.form.normalisation == "layer_norm" and not self.form.transcodes
        if self.form.centres or is_layer_norm:
            output = output + self.output_of(x).mean(1, keepdim=True)
        return output

    def directions(self) -> Tensor:
        """`[features, output width]`: what each feature writes."""
        return self.decoder

    def skipped(self, x: Tensor) -> Tensor | float:
        """The part of the output that does not go through the features."""
        return 0.0 if self.skip is None else self.input_of(x) @ self.skip

    def input_of(self, x: Tensor) -> Tensor:
        """What the dictionary reads, as it met that in training."""
        x = x[:, : self.input_width]
        if self.form.centres:
            x = x - x.mean(1, keepdim=True)
        return functional.rms_norm(x, x.shape[1:], eps=1e-6) if self.form.standardises else x

    def output_of(self, x: Tensor) -> Tensor:
        """The part of `x` that the dictionary predicts and edits."""
        return x[:, -self.output_width :]

    def _as_change(self, output: Tensor) -> Tensor:
        return functional.pad(output, (self.width - self.output_width, 0))

    def _normalised(self, inputs: Tensor) -> Tensor:
        if self.form.normalisation == "length":
            return functional.normalize(inputs, dim=1) * math.sqrt(self.input_width)
        if self.form.normalisation == "layer_norm":
            deviation, mean = torch.std_mean(inputs, 1, keepdim=True)
            return (inputs - mean) / (deviation + 1e-5)
        return inputs

    def _gain(self, x: Tensor) -> Tensor | float:
        """The factor that undoes the normalisation of each row."""
        if self.form.transcodes or self.form.normalisation is None:
            return 1.0
        if self.form.normalisation == "length":
            return self.input_of(x).square().mean(1, keepdim=True).sqrt()
        return x.std(1, keepdim=True)

    def _sparse(self, values: Tensor) -> Tensor:
        """`values`, with zeros at the features that are not active."""
        form, sizes = self.form, values.detach()
        if form.block:
            sizes = sizes.unflatten(1, (-1, form.block)).norm(dim=2)
        is_active = sizes > self.threshold
        if form.top:
            groups, count = (form.top, 1) if form.in_groups else (1, form.top)
            grouped = sizes.masked_fill(~is_active, 0).unflatten(1, (groups, -1))
            is_top = torch.zeros_like(grouped, dtype=torch.bool)
            is_active &= is_top.scatter_(
                2, grouped.topk(count, sorted=False).indices, True
            ).flatten(1)
        if form.block:
            is_active = is_active.repeat_interleave(form.block, 1)
        return values * is_active
