"""Running the last part of a model only on the tokens that lead to a label."""

import functools
from dataclasses import replace

from intervene.execution.shortcuts.base import Shortcut, unknown_code
from intervene.execution.shortcuts.plan import ExecutionPlan, PassInfo
from intervene.execution.shortcuts.workload import Workload
from intervene.hooks.core import Hook


class TrimLogits(Shortcut):
    """Assumes that a language head treats each token apart, and a classifier reads its first."""

    name = "trim_logits"
    summary = "the last part runs only on tokens that lead to a label"

    def saves_work(self, workload: Workload, plan: ExecutionPlan) -> bool:
        architecture = workload.network.architecture
        gives_logits = architecture.language_head, architecture.core, architecture.net
        for point in workload.points.values():
            if point.module in gives_logits and point.side == "output":
                return False  # An edit of the logits needs all of them.
        if architecture.language_head is not None:
            return True
        if not workload.tokens:
            return False
        return any(
            architecture.first_token_points(workload.points_of(group)) for group in workload.groups
        )

    def objection(self, workload: Workload) -> str | None:
        return unknown_code(workload.network)

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        architecture = workload.network.architecture
        if architecture.language_head is not None:
            return [replace(plan, trims_head=True)]
        first_token_points = functools.cache(architecture.first_token_points)

        def hooks(info: PassInfo) -> list[Hook]:
            points = first_token_points(info.points) if info.gives_output else []
            return [
                Hook(point, lambda hidden: hidden[:, :1], moves_tokens=True) for point in points
            ]

        return [replace(plan, hooks=(*plan.hooks, hooks))]
