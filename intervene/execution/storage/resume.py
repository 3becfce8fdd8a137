"""Resuming a forward pass from a cached activation, with the modules before it skipped.

The model's own `forward` still runs, so its masks, positions and head are untouched. Skipped
modules return `PoisonTensor`s, so a model that needs more of them than the cached activation
raises, however small the effect.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from intervene.architectures import HookPoint
from intervene.execution.storage.poison import poison
from intervene.hooks.core import Hook
from intervene.hooks.monkeypatch import overridden
from intervene.inputs import Layout


class _TensorForm(NamedTuple):
    """All that a placeholder needs to know of a tensor."""

    shape: tuple[int | str, ...]
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class OutputShape:
    """The shapes of one call's output. In a shape, "rows" and "tokens" follow the batch."""

    spec: TreeSpec
    leaves: list[_TensorForm | None]

    @staticmethod
    def of(output: Any, layout: Layout) -> "OutputShape":
        """That of `output`, which a module gave for a batch with `layout`."""

        def form_of(leaf: Any) -> _TensorForm | None:
            if not (isinstance(leaf, Tensor) and leaf.is_floating_point()):
                return None
            shape: list[int | str] = list(leaf.shape)
            if leaf.ndim >= 1 and shape[0] == layout.size:
                shape[0] = "rows"
            if leaf.ndim >= 3 and shape[1] == layout.length:
                shape[1] = "tokens"
            return _TensorForm(tuple(shape), leaf.dtype, leaf.device)

        leaves, spec = tree_flatten(output)
        return OutputShape(spec, [form_of(leaf) for leaf in leaves])

    def placeholder(self, layout: Layout, made: dict[Any, Tensor]) -> Any:
        """An output of this shape for another batch. Tensors in `made` are used again."""
        sizes: dict[Any, Any] = {"rows": layout.size, "tokens": layout.length}
        for form in self.leaves:
            if form is not None and form not in made:
                shape = [sizes.get(size, size) for size in form.shape]
                made[form] = poison(shape, form.dtype, form.device)
        return tree_unflatten([made.get(form) for form in self.leaves], self.spec)


@dataclass(frozen=True)
class ResumePoint:
    """Where to resume a pass.

    Attributes:
        point: Where the cached tensor goes in.
        skipped: The output shapes of each module before it, one for each call.
        blocks: The list of blocks that holds the point and all of `skipped`, if there is one.
    """

    point: HookPoint
    skipped: dict[nn.Module, list[OutputShape]]
    blocks: Sequence[nn.Module]

    @property
    def depth(self) -> tuple[int, bool]:
        """Orders the resume points in one list of blocks."""
        # A block's input comes after the output of the one before it: the model may act in between.
        return len(self.skipped), self.point.side == "input"

    @contextlib.contextmanager
    def skipping(self, layout: Layout, cached: Tensor) -> Iterator[Hook]:
        """Skip the earlier modules within the block. Yields the hook that puts `cached` in."""
        made: dict[Any, Tensor] = {}

        def skip(shapes: Iterator[OutputShape], original: Any, /, *args: Any, **kwargs: Any) -> Any:
            shape = next(shapes, None)
            return original(*args, **kwargs) if shape is None else shape.placeholder(layout, made)

        overrides = {module: partial(skip, iter(shapes)) for module, shapes in self.skipped.items()}
        with overridden(overrides):
            yield Hook(self.point, lambda _: cached)


class BatchCopy(NamedTuple):
    """One copy of a batch in a shared pass: where it joins, its activation there, and its edits."""

    resume: ResumePoint
    cached: Tensor
    hooks: Sequence[Hook]
