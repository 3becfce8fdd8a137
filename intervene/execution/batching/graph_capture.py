"""Replaying training passes as CUDA graphs, each of which is one launch for all of its kernels."""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from intervene.execution.batching.uploads import Uploads
from intervene.utils.tolerance import mismatch

Forward = Callable[[Sequence[Tensor]], Tensor]
NOT_ON_CUDA = "the model is not on a CUDA device"
NEEDS_STACKED_SWAPS = (
    "it needs the shortcut stack_swaps: a Rotation at named components, with no dims= or across="
)
_MOST_GRAPHS = 16  # a capture costs several steps, so passes of very many forms would not gain


class GraphedPasses:
    """The graphs of one job: one for each form of pass that occurs more than once.

    A graph is captured from the first pass of its form. It is then replayed on the second, and must
    give the output and the gradients that the second gives without it.

    Attributes:
        problem: Why graphs are no longer used, once that is so.
    """

    def __init__(self, net: nn.Module) -> None:
        self.problem: str | None = None
        self._net = net
        self._pool: Any = None
        self._first: dict[Hashable, tuple[Uploads, Forward]] = {}
        self._graphs: dict[Hashable, Callable[..., Tensor]] = {}

    def run(
        self, form: Hashable, uploads: Uploads, forward: Forward, directions: Sequence[Tensor]
    ) -> Tensor:
        """`forward(directions)`. Its backward pass must come before the next call.

        Args:
            form: Equal for passes that differ only in `directions` and the arrays of `uploads`.
        """
        key = form, uploads.shapes, tuple(own.shape for own in directions)
        if key not in self._graphs and not self.problem and len(self._graphs) < _MOST_GRAPHS:
            if key in self._first:
                self._add(key, uploads, forward, directions)
            else:
                self._first[key] = uploads, forward
        if key not in self._graphs:
            return forward(directions)
        return self._graphs[key](uploads.send(), *directions).clone()  # the graph reuses its own

    def stop(self, problem: str) -> None:
        """Run every later pass without a graph."""
        self.problem = problem
        self._first.clear()
        self._graphs.clear()
        logging.getLogger("intervene").warning(
            "Running without the shortcut cuda_graphs: %s", problem
        )

    def _add(
        self, key: Hashable, uploads: Uploads, forward: Forward, directions: Sequence[Tensor]
    ) -> None:
        def leaves() -> list[Tensor]:
            return [own.detach().clone().requires_grad_() for own in directions]

        expected = _with_gradients(forward, leaves())  # an error here is not the graph's
        try:
            graph = self._capture(*self._first.pop(key), leaves())
            found = _with_gradients(lambda own: graph(uploads.send(), *own), leaves())
        except Exception as error:  # such as a model that reads a value on the host
            return self.stop(f"it raised {type(error).__name__}: {error}")
        for name, ours, theirs in zip(("outputs", "gradients"), found, expected, strict=True):
            if mismatch(ours.reshape(1, -1), theirs.reshape(1, -1), self._net):
                return self.stop(f"the {name} of a replayed pass differ from those of a normal one")
        self._graphs[key] = graph

    def _capture(self, uploads: Uploads, forward: Forward, directions: list[Tensor]) -> Any:
        def of_tensors(indices: Tensor, *directions: Tensor) -> Tensor:
            uploads.read_from(indices)
            return forward(directions)

        # One pass runs at a time, so all graphs can work in the same memory.
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        kind = uploads.device.type
        dtype, casts = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        with torch.cuda.device(uploads.device), torch.autocast(kind, dtype, casts, False):
            return torch.cuda.make_graphed_callables(
                of_tensors, (uploads.send(), *directions), allow_unused_input=True, pool=self._pool
            )


def _with_gradients(forward: Forward, directions: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The output, and the gradients of a fixed weighted sum of it, end to end."""
    output = forward(directions)
    weights = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
    total = (output * weights).sum()
    gradients = torch.autograd.grad(total, directions, materialize_grads=True)
    return output.detach().clone(), torch.cat([own.flatten() for own in gradients])
