"""Running each distinct source once. Every other shortcut builds on this one."""

from intervene.architectures.modifications import modifications
from intervene.execution.shortcuts.base import Shortcut
from intervene.execution.shortcuts.plan import ExecutionPlan
from intervene.execution.shortcuts.workload import Workload


class CacheSources(Shortcut):
    """Assumes that an input gives the same activations in any batch and at any step."""

    name = "cache_sources"
    summary = "each source runs once"
    requires = ()

    def objection(self, workload: Workload) -> str | None:
        modification = next(modifications(workload.network.net), None)
        if modification is not None:
            return f"{modification.description}, so every input runs in full"
        limit = workload.network.architecture.static_rope_length
        if workload.data.lengths.max() > limit:
            return (
                f"past {limit} tokens, this model's rotary angles depend on the rest of the batch"
            )
        return None

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        return [plan]
