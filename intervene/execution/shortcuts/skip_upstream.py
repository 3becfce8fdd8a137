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
from intervene.execution.shortcuts.base import Shortcut
from intervene.execution.shortcuts.plan import ExecutionPlan
from intervene.execution.shortcuts.workload import Workload
from intervene.execution.storage.resume import OutputShape, ResumePoint
from intervene.hooks.core import Hook, forward
from intervene.inputs import Inputs


class SkipUpstream(Shortcut):
    """Assumes that later modules need only the cached activation. Placeholders enforce that."""

    name, summary, takes_memory = "skip_upstream", "each base resumes at the site", True

    def saves_work(self, workload: Workload, plan: ExecutionPlan) -> bool:
        return all(workload.groups) and bool(self.variants(workload, plan))

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        by_points = workload.once("resume points", partial(_candidates, workload))
        by_group = {group: by_points[workload.points_of(group)] for group in workload.groups}
        return [
            replace(plan, resume_points={g: own[: n + 1][-1] for g, own in by_group.items() if own})
            for n in range(max(map(len, by_group.values())))
        ]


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
    groups = {*map(workload.points_of, workload.groups)}
    states = _trace(net, workload.shortest_base(copies=2), {*workload.points.values()})
    siblings = {
        child: list(module.children())
        for module in net.modules()
        if isinstance(module, nn.ModuleList | nn.Sequential)
        for child in module.children()
    }
    firsts = {group: next(point for point in states if point in group) for group in groups}
    candidates = {
        p: _resume_points_before(architecture, p, states[p], siblings) for p in {*firsts.values()}
    }
    return {group: candidates[first] for group, first in firsts.items()}


def _resume_points_before(
    architecture: Architecture,
    first: HookPoint,
    state: _CallState,
    siblings: Mapping[nn.Module, Sequence[nn.Module]],
) -> list[ResumePoint]:
    net, running, finished = architecture.net, state.running, state.finished
    first = replace(first, call=first.call or 0)

    def resume_at(point: HookPoint, done: int, blocks: Sequence[nn.Module] = ()) -> ResumePoint:
        skipped: dict[nn.Module, list[OutputShape]] = {}
        for module, shape in finished[:done]:
            if not blocks or module in blocks:
                skipped.setdefault(module, []).append(shape)
        inner = {part for module in skipped for part in module.modules() if part is not module}
        outer = {module: shapes for module, shapes in skipped.items() if module not in inner}
        return ResumePoint(point, outer, blocks)

    # Each place comes with the number of calls that have returned by then.
    places = [(first, len(finished))] if first.side != "weights" else []
    places += [(entry, done) for entry, done in reversed(running) if entry.module is not net]
    candidates = []
    if not architecture.is_from_transformers:  # those need their embeddings and rotary tables
        candidates += [resume_at(point, done) for point, done in places]
    block = next((point.module for point, _ in reversed(places) if point.module in siblings), None)
    if block is not None:
        candidates += [
            resume_at(p, done, siblings[block]) for p, done in places if p.module is block
        ]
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

    def mark(point: HookPoint, x: Tensor) -> Tensor:
        reached.append((point, list(running), len(finished)))
        return x

    with contextlib.ExitStack() as stack:
        for module in net.modules():
            stack.enter_context(module.register_forward_pre_hook(enter))
            stack.enter_context(module.register_forward_hook(leave))
        # The marks run before these hooks, so a marked module has neither started nor ended yet.
        marks = [Hook(point, partial(mark, point)) for point in points]
        forward(net, inputs, marks)
    return {
        point: _CallState(under_way, finished[: done + (point.side == "output")])
        for point, under_way, done in reached
    }
