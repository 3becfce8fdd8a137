"""CUDA graphs for the pretend GPU, under torch's own `make_graphed_callables`.

As on a card, a replay runs no Python of the captured function: it repeats the same operations on
the same memory. And a capture fails if the host waits for the device or copies to it.
"""

import contextlib
import gc
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from benchmarks.pretend_gpu import PretendGPU


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.replays = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            self.operations.append((func, args, kwargs or {}, result))
        return result

    def replay(self):
        self.replays += 1
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.no_grad():
            for func, args, kwargs, result in self.operations:
                pairs = zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True)
                for old, new in pairs:
                    if isinstance(old, torch.Tensor):
                        old.data.copy_(new)


@contextlib.contextmanager
def gpu_with_graphs():
    """Yields the pretend GPU, and a list of the graphs that are captured."""
    graphs, waits = [], []

    @contextlib.contextmanager
    def capture(graph, pool):
        before = gpu.counts.syncs.total() + gpu.counts.copies.total()
        graph.could_collect_garbage = gc.isenabled()
        with graph:
            yield
        if gpu.counts.syncs.total() + gpu.counts.copies.total() > before:
            raise RuntimeError("operation not permitted when stream is capturing")
        graphs.append(graph)

    def set_sync_debug_mode(mode):
        waits.append(gpu.counts.syncs.total())
        if mode != "error" and waits[-1] > waits[-2]:
            raise RuntimeError("called a synchronizing CUDA operation")

    stand_ins = {"CUDAGraph": Graph, "graph": capture, "graph_pool_handle": lambda: (0, 1)}
    stand_ins |= dict.fromkeys(["stream", "device"], contextlib.nullcontext)
    stand_ins |= dict.fromkeys(["Stream", "current_stream", "synchronize"], lambda: None)
    stand_ins |= {"get_sync_debug_mode": lambda: 0, "set_sync_debug_mode": set_sync_debug_mode}
    with mock.patch.multiple(torch.cuda, **stand_ins), PretendGPU() as gpu:
        yield gpu, graphs
