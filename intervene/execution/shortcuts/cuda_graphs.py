"""Launching a training pass as one CUDA graph. `graph_capture.py` carries it out."""

from dataclasses import replace

from intervene.execution.batching.graph_capture import NOT_ON_CUDA, GraphedPasses
from intervene.execution.shortcuts.base import Shortcut, unknown_code
from intervene.execution.shortcuts.plan import ExecutionPlan
from intervene.execution.shortcuts.workload import Workload


class CudaGraphs(Shortcut):
    """Assumes that the model runs the same kernels on any inputs of one shape, on one GPU."""

    name = "cuda_graphs"
    summary = "a training pass is launched as one CUDA graph"
    requires = ("stack_swaps",)

    def saves_work(self, workload: Workload, plan: ExecutionPlan) -> bool:
        return workload.cuda_graphs

    def objection(self, workload: Workload) -> str | None:
        network = workload.network
        if not workload.cuda_graphs:
            return None
        if network.collator.device.type != "cuda":
            return NOT_ON_CUDA
        if {weight.device for weight in network.net.parameters()} != {network.collator.device}:
            return "the model's weights are not all on one GPU"
        if not (workload.tokens and workload.pads_freely):
            return "it needs a language model or a classifier of a named family"
        return unknown_code(workload.network)

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        return [replace(plan, graphs=GraphedPasses(workload.network.net))]
