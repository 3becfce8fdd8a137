"""Replaying training passes as CUDA graphs, each of which is one launch for all of its kernels."""

import contextlib
import gc
import logging
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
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
# A capture costs several steps, so passes of very many forms would not gain.
_MOST_GRAPHS = 16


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
        self._first_passes: dict[Hashable, tuple[Uploads, Forward]] = {}
        self._graphs: dict[Hashable, Callable[..., Tensor]] = {}

    def run(
        self, form: Hashable, uploads: Uploads, forward: Forward, directions: Sequence[Tensor]
    ) -> Tensor:
        """`forward(directions)`. Its backward pass must come before the next call.

        Args:
            form: Equal for passes that differ only in `directions` and the arrays of `uploads`.
        """
        key = form, uploads.shapes, tuple(tensor.shape for tensor in directions)
        if key not in self._graphs and not self.problem and len(self._graphs) < _MOST_GRAPHS:
            if key in self._first_passes:
                self._add(key, uploads, forward, directions)
            else:
                self._first_passes[key] = uploads, forward
        if key not in self._graphs:
            return forward(directions)
        # The next replay overwrites the graph's output, so it is copied.
        return self._graphs[key](uploads.send(), *directions).clone()

    def stop(self, problem: str) -> None:
        """Run every later pass without a graph."""
        self.problem = problem
        self._first_passes.clear()
        self._graphs.clear()
        logging.getLogger("intervene").warning(
            "Running without the shortcut cuda_graphs: %s", problem
        )

    def _add(
        self, key: Hashable, uploads: Uploads, forward: Forward, directions: Sequence[Tensor]
    ) -> None:
        """Capture a graph from the first pass of this form, and keep it if it gives this pass."""

        def leaves() -> list[Tensor]:
            return [tensor.detach().clone().requires_grad_() for tensor in directions]

        # This pass runs outside the `try`, because an error in it is not the graph's fault.
        expected = _with_gradients(forward, leaves())
        try:
            graph = self._capture(*self._first_passes.pop(key), leaves())
            replayed = _with_gradients(lambda tensors: graph(uploads.send(), *tensors), leaves())
        except Exception as error:  # The model may read a value on the host, for example.
            self.stop(f"it raised {type(error).__name__}: {error}")
            return
        for name, actual, normal in zip(("outputs", "gradients"), replayed, expected, strict=True):
            if mismatch(actual.reshape(1, -1), normal.reshape(1, -1), self._net):
                self.stop(f"the {name} of a replayed pass differ from those of a normal one")
                return
        self._graphs[key] = graph

    def _capture(self, uploads: Uploads, forward: Forward, directions: list[Tensor]) -> Any:
        def of_tensors(indices: Tensor, *directions: Tensor) -> Tensor:
            uploads.read_from(indices)
            return forward(directions)

        # One pass runs at a time, so all graphs can work in the same memory.
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        device_type = uploads.device.type
        autocast = torch.autocast(
            device_type,
            dtype=torch.get_autocast_dtype(device_type),
            enabled=torch.is_autocast_enabled(device_type),
            cache_enabled=False,
        )
        indices = uploads.send()
        with torch.cuda.device(uploads.device), autocast:
            # A wait for the device would break the capture, after which torch cannot recover.
            with _refusing_waits():
                _with_gradients(lambda tensors: of_tensors(indices, *tensors), directions)
            # A capture that fails all the same would leave torch on its stream.
            with torch.cuda.stream(torch.cuda.current_stream()), _without_garbage_collection():
                return torch.cuda.make_graphed_callables(
                    of_tensors, (indices, *directions), allow_unused_input=True, pool=self._pool
                )


@contextlib.contextmanager
def _refusing_waits() -> Iterator[None]:
    """Raise if the host waits for the device within the block."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Freeing an earlier job's graph in the middle of a capture would break that capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _with_gradients(forward: Forward, directions: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The output, and the gradients of a fixed weighted sum of it, end to end."""
    output = forward(directions)
    weights = torch.arange(output.numel(), device=output.device).sin().view(output.shape)
    total = (output * weights).sum()
    gradients = torch.autograd.grad(total, directions, materialize_grads=True)
    return output.detach().clone(), torch.cat([gradient.flatten() for gradient in gradients])
