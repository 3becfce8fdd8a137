"""Running each distinct base once, and resuming it at the first edit."""

import contextlib
import threading
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from intervene.architectures import Architecture, HookPoint
from intervene.architectures.modifications import declare_hooks_harmless
from intervene.execution.shortcuts.base import Shortcut
from intervene.execution.shortcuts.plan import ExecutionPlan
from intervene.execution.shortcuts.workload import Workload
from intervene.execution.storage.resume import OutputShape, ResumePoint
from intervene.hooks.core import Hook, forward
from intervene.inputs import Inputs

declare_hooks_harmless(__name__)


class SkipUpstream(Shortcut):
    """Assumes that later modules need only the cached activation. Placeholders enforce that."""

    name = "skip_upstream"
    summary = "each base resumes at the site"
    takes_memory = True

    def saves_work(self, workload: Workload, plan: ExecutionPlan) -> bool:
        return all(workload.groups) and bool(self.variants(workload, plan))

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        by_points = workload.once("resume points", partial(_candidates, workload))
        by_group = {group: by_points[workload.points_of(group)] for group in workload.groups}
        variants = []
        # Each variant takes every group's next candidate, or its last if it has no more.
        for number in range(max(len(candidates) for candidates in by_group.values())):
            resume_points = {
                group: candidates[min(number, len(candidates) - 1)]
                for group, candidates in by_group.items()
                if candidates
            }
            variants.append(replace(plan, resume_points=resume_points))
        return variants


@dataclass(frozen=True)
class _CallState:
    """The calls under way at a point, and those that have ended.

    Each of `running` comes with the number of calls that had ended when it began.
    """

    running: list[tuple[HookPoint, int]]
    finished: list[tuple[nn.Module, OutputShape]]


def _candidates(workload: Workload) -> dict[frozenset[HookPoint], list[ResumePoint]]:
    """For each set of edited tensors, the resume points before all of them, the latest first.

    None is known to be right: the self-check compares each with the plain run.
    """
    architecture, net = workload.network.architecture, workload.network.net
    groups = {workload.points_of(group) for group in workload.groups}
    points = {point.earlier or point for point in workload.points.values()}
    states = _trace(net, workload.shortest_base(copies=2), points)
    siblings = {
        child: list(module.children())
        for module in net.modules()
        if isinstance(module, nn.ModuleList | nn.Sequential)
        for child in module.children()
    }
    by_first_point: dict[HookPoint, list[ResumePoint]] = {}
    by_group = {}
    for group in groups:
        starts = {point.earlier or point for point in group}
        first = next(point for point in states if point in starts)
        if first not in by_first_point:
            state = states[first]
            by_first_point[first] = _resume_points_before(architecture, first, state, siblings)
        by_group[group] = by_first_point[first]
    return by_group


def _resume_points_before(
    architecture: Architecture,
    first: HookPoint,
    state: _CallState,
    siblings: Mapping[nn.Module, Sequence[nn.Module]],
) -> list[ResumePoint]:
    """The points from which a pass could resume on its way to `first`, the latest first.

    Args:
        siblings: For each module in a list of modules, all members of that list.
    """
    running, finished = state.running, state.finished
    first = replace(first, call=first.call or 0)

    def resume_at(point: HookPoint, done: int, blocks: Sequence[nn.Module] = ()) -> ResumePoint:
        skipped: dict[nn.Module, list[OutputShape]] = {}
        for module, shape in finished[:done]:
            if not blocks or module in blocks:
                skipped.setdefault(module, []).append(shape)
        # Skipping a module also skips all modules inside it.
        inner: set[nn.Module] = set()
        for module in skipped:
            inner.update(part for part in module.modules() if part is not module)
        outer = {module: shapes for module, shapes in skipped.items() if module not in inner}
        return ResumePoint(point, outer, blocks)

    # Each place comes with the number of calls that have returned by then.
    places = [(first, len(finished))] if first.side != "weights" else []
    for entry, done in reversed(running):
        if entry.module is not architecture.net:
            places.append((entry, done))
    candidates = []
    # A model from transformers can skip only blocks, as it needs its embeddings and rotary tables.
    if not architecture.is_from_transformers:
        candidates += [resume_at(point, done) for point, done in places]
    # The outermost module that is a member of a list is taken to be the block.
    block = next((point.module for point, _ in reversed(places) if point.module in siblings), None)
    for point, done in places:
        if point.module is block:
            candidates.append(resume_at(point, done, siblings[point.module]))
    return [
        candidate
        for candidate in candidates
        if (candidate.skipped or candidate.blocks)
        and architecture.stream_of(candidate.point.module) == "main"
    ]


def _trace(
    net: nn.Module, inputs: Inputs, points: Collection[HookPoint]
) -> dict[HookPoint, _CallState]:
    """The state of a pass at each of `points`, in the order in which it reaches them."""
    calls: Counter[nn.Module] = Counter()
    running: list[tuple[HookPoint, int]] = []
    finished: list[tuple[nn.Module, OutputShape]] = []
    reached: list[tuple[HookPoint, list[tuple[HookPoint, int]], int]] = []
    thread = threading.get_ident()

    def enter(module: nn.Module, args: Any) -> None:
        if threading.get_ident() == thread:
            running.append((HookPoint(module, "input", None, calls[module]), len(finished)))
            calls[module] += 1

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            running.pop()
            finished.append((module, OutputShape.of(output, inputs.layout)))

    def mark(point: HookPoint, activation: Tensor) -> Tensor:
        reached.append((point, list(running), len(finished)))
        return activation

    with contextlib.ExitStack() as stack:
        for module in net.modules():
            stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(leave))
        # The marks run before these hooks, so a marked module has neither started nor ended yet.
        marks = [Hook(point, partial(mark, point)) for point in points]
        forward(net, inputs, marks)
    states = {}
    for point, under_way, done in reached:
        if point.side == "output":
            done += 1  # The marked module itself counts as finished.
        states[point] = _CallState(under_way, finished[:done])
    return states
