"""Running each distinct source once. Every other shortcut builds on this one."""

from intervene.architectures.modifications import modifications
from intervene.execution.shortcuts.base import Shortcut
from intervene.execution.shortcuts.plan import ExecutionPlan
from intervene.execution.shortcuts.workload import Workload


class CacheSources(Shortcut):
    """Assumes that an input gives the same activations in any batch and at any step."""

    name, summary, requires = "cache_sources", "each source runs once", ()

    def objection(self, workload: Workload) -> str | None:
        for modification in modifications(workload.network.net):
            return f"{modification.description}, so every input runs in full"
        if workload.data.lengths.max() > (
            limit := workload.network.architecture.static_rope_length
        ):
            return (
                f"past {limit} tokens, this model's rotary angles depend on the rest of the batch"
            )
        return None

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        return [plan]
