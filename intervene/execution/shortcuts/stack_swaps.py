"""Making all the swaps at one activation in one operation. `stacked_swaps.py` carries it out."""

from dataclasses import replace

from intervene.architectures import HookPoint
from intervene.execution.shortcuts.base import Shortcut
from intervene.execution.shortcuts.plan import ActivationSlice, ExecutionPlan
from intervene.execution.shortcuts.workload import Workload
from intervene.sites import Site


class StackSwaps(Shortcut):
    """Assumes that a named component has a vector for each token, which every pass checks."""

    name = "stack_swaps"
    summary = "the swaps at an activation are one batched operation"

    def saves_work(self, workload: Workload, plan: ExecutionPlan) -> bool:
        (stacked,) = self.variants(workload, plan)
        return bool(workload.tokens and stacked.slices)

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        slices = {}
        for site in workload.needs.sources:
            part = _slice_of(site, workload.points[site])
            if part is not None:
                slices[site] = part
        return [replace(plan, slices=slices)]


def _slice_of(site: Site, point: HookPoint) -> ActivationSlice | None:
    """The slice that `site` swaps token by token, if it is of that kind."""
    view = point.view
    if view.width is None or view.keys or view.stream != "main":
        return None
    if site.dims is not None or site.across != "each":
        return None
    if view.columns is None:
        return ActivationSlice(place=0, count=1, size=view.width)
    first, size = view.columns[0], len(view.columns)
    if first % size or view.width % size or view.columns != tuple(range(first, first + size)):
        return None
    return ActivationSlice(place=first // size, count=view.width // size, size=size)
