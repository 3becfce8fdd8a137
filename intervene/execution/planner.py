"""Choosing the shortcuts: each only where its assumptions hold and it matches the plain run."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from intervene.errors import InterveneError
from intervene.execution.batching.graph_capture import NEEDS_STACKED_SWAPS, NOT_ON_CUDA
from intervene.execution.config import ExecutionConfig
from intervene.execution.passes.cache_fill import fill
from intervene.execution.passes.runner import Runner
from intervene.execution.self_check import SelfCheck
from intervene.execution.shortcuts import SHORTCUTS
from intervene.execution.shortcuts.base import Shortcut
from intervene.execution.shortcuts.plan import ExecutionPlan
from intervene.execution.shortcuts.workload import Needs, Workload
from intervene.execution.storage.budget import Budget, MemoryTracker, OverBudget
from intervene.sites import Locations
from intervene.utils.activations import Ints

# The shortcuts to use, each with the number of its variant.
_Choice = Mapping[str, int]
_FEW_INPUTS = 32


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a call ran: which shortcuts it used, and why it left any out. Print it to see.

    Attributes:
        shortcuts: The names of those in use. It is empty if every input runs in full.
        fallbacks: For each shortcut that is off although it could save work, the reason.
        inputs: The number of distinct inputs.
        cache_bytes: The size of the cache.
        placement: How many of those bytes are in each place: a device's name, or `"disk"`.
    """

    shortcuts: tuple[str, ...]
    fallbacks: dict[str, str]
    inputs: int
    cache_bytes: int
    placement: dict[str, int] = field(default_factory=dict)

    def _without(self, name: str, reason: str) -> Self:
        """This plan, after a shortcut has been dropped on the way."""
        kept = tuple(own for own in self.shortcuts if own != name)
        return replace(self, shortcuts=kept, fallbacks=self.fallbacks | {name: reason})

    def __str__(self) -> str:
        lines = ["No shortcuts"]
        if self.shortcuts:
            lines = [f"Shortcuts on {self.inputs} distinct inputs, {self.cache_bytes / 1e6:.1f} MB"]
        if len(self.placement) > 1 or "disk" in self.placement:
            lines[0] += f" ({', '.join(f'{k} {n / 1e6:.1f}' for k, n in self.placement.items())})"
        lines += [f"  {name}: {SHORTCUTS[name].summary}" for name in self.shortcuts]
        lines += [f"  no {name}: {reason}" for name, reason in self.fallbacks.items()]
        return "\n".join(lines)


def choose_runner(
    plain: Runner,
    groups: Sequence[Locations],
    examples: Ints,
    config: ExecutionConfig,
    together: bool,
) -> tuple[Runner, Plan]:
    """The fastest runner that agrees with `plain`, with its cache filled for `examples`."""
    runner, fallbacks = plain, {}
    if config.replay:
        planner = _Planner(plain, groups, examples, config, together)
        runner, fallbacks = planner.choose(), planner.fallbacks
    if config.cuda_graphs and not runner.graphs:  # the user asked for it, so say why it is off
        is_on_gpu = plain.network.collator.device.type == "cuda"
        fallbacks.setdefault("cuda_graphs", NEEDS_STACKED_SWAPS if is_on_gpu else NOT_ON_CUDA)
    for name, reason in fallbacks.items():
        logging.getLogger("intervene").warning("Running without the shortcut %s: %s", name, reason)
    placement = runner.cache.placement if runner.cache else {}
    if runner.graphs and placement.keys() != {str(plain.network.collator.device)}:
        runner.graphs.stop("part of the cache is not on the GPU")
    return runner, Plan(
        shortcuts=tuple(runner.cache.plan.shortcuts if runner.cache else ()),
        fallbacks=fallbacks,
        inputs=len(plain.data.table),
        cache_bytes=sum(placement.values()),
        placement=placement,
    )


class _Failure(NamedTuple):
    reason: str
    is_too_large: bool = False


class _PassedCheck(NamedTuple):
    """A choice that passed its self-check, with the extremes of the workloads on which it did."""

    choice: _Choice
    findings: dict[str, Any]
    fallbacks: dict[str, str]
    extremes: Ints


class _Planner:
    def __init__(
        self,
        plain: Runner,
        groups: Sequence[Locations],
        examples: Ints,
        config: ExecutionConfig,
        together: bool,
    ) -> None:
        self.plain, self.config = plain, config
        network, data, locate = plain.network, plain.data, plain.network.architecture.locate
        points = {location.site: locate(location.site) for group in groups for location in group}
        needs = Needs.of(data, groups, examples, config.reads_bases)
        self.workload = Workload(
            network, data, groups, together, points, needs, cuda_graphs=config.cuda_graphs
        )
        self.check = SelfCheck(plain, self.workload, examples)
        self.objections = {name: own.objection(self.workload) for name, own in SHORTCUTS.items()}
        self.fallbacks: dict[str, str] = {}

    def choose(self) -> Runner:
        """The runner with the most shortcuts that passes the self-check."""
        if not self._applies(next(iter(SHORTCUTS.values())), {}):  # all others build on the first
            return self.plain
        if self.config.cache is not None and (table := self.workload.tokens):
            shared = self.config.cache._contents(self.plain.network, table)
            self.workload = replace(self.workload, shared=shared)
        passed = self.workload.shared.checks if self.workload.shared else {}
        kind, extremes = self._kind_of_workload()
        earlier: _PassedCheck | None = passed.get(kind)
        if earlier and (extremes <= earlier.extremes).all():
            self.workload.findings.update(earlier.findings)
            if isinstance(runner := self._attempt(earlier.choice, check=False), Runner):
                self.fallbacks.update(earlier.fallbacks)
                return runner

        self.check.expected  # noqa: B018  # an error here is the user's, and no fallback avoids it
        # A trial on a sample spares a large cache that would fail. A small one is its own trial.
        is_small = not self.workload.shared and len(self.plain.data.table) <= _FEW_INPUTS
        if is_small and isinstance(result := self._attempt(self._everything()), Runner):
            return result
        choice = first_choice = self._best_on_sample()
        while choice:
            # Checked again from the whole cache, whose rows ran in other batches.
            if not isinstance(result := self._attempt(choice), Runner):
                choice = self._retreat(choice, result)
                continue
            if earlier and earlier.choice == choice:
                extremes = np.maximum(extremes, earlier.extremes)
            if choice is first_choice:
                findings, fallbacks = self.workload.findings, dict(self.fallbacks)
                passed[kind] = _PassedCheck(choice, findings, fallbacks, extremes)
            return result
        return self.plain

    def _everything(self) -> _Choice:
        everything: _Choice = {}
        for name, shortcut in SHORTCUTS.items():
            if self._applies(shortcut, everything):
                everything = {**everything, name: 0}
        return everything

    def _best_on_sample(self) -> _Choice:
        if isinstance(self._attempt(everything := self._everything(), on_sample=True), Runner):
            return everything

        # Something is wrong: build up one shortcut at a time, to keep the rest and name the cause.
        best: _Choice = {}
        for name, shortcut in SHORTCUTS.items():
            if not self._applies(shortcut, best):
                continue
            sample = self.workload.sample(self.check.needs)
            for variant, _ in enumerate(shortcut.variants(sample, _plan(sample, best))):
                choice = {**best, name: variant}
                if isinstance(result := self._attempt(choice, on_sample=True), Runner):
                    best = choice
                    self.fallbacks.pop(name, None)
                    break
                self.fallbacks[name] = result.reason
        return best

    def _retreat(self, choice: _Choice, failure: _Failure) -> _Choice:
        """The next choice to try, after the whole cache has failed with `choice`."""
        suspects = [
            name
            for name, own in SHORTCUTS.items()
            if name in choice and (own.takes_memory if failure.is_too_large else own.needs_all_rows)
        ]
        dropped = suspects[-1] if suspects else next(iter(choice))
        self.fallbacks[dropped] = failure.reason
        if self.workload.shared and not failure.is_too_large:
            self.workload.shared.clear()
        kept: dict[str, int] = {}
        for name, variant in choice.items():
            if name != dropped and self._applies(SHORTCUTS[name], kept):
                kept[name] = variant
        return kept

    def _applies(self, shortcut: Shortcut, earlier: _Choice) -> bool:
        """Whether to try `shortcut` after the `earlier` ones. Notes why not, if it saves work."""
        if not {*shortcut.requires} <= earlier.keys():
            return False
        try:
            plan = _plan(self.workload.sample(self.check.needs), earlier)
            if not shortcut.saves_work(self.workload, plan):
                return False
            reason = self.objections[shortcut.name]
        except Exception as error:
            reason = _describe(error)
        if reason:
            self.fallbacks[shortcut.name] = reason
        return not reason

    def _attempt(
        self, choice: _Choice, *, on_sample: bool = False, check: bool = True
    ) -> Runner | _Failure:
        """A runner with `choice` that matches the plain run, or why there is none."""
        workload, config = self.workload.sample(self.check.needs), self.config
        if not on_sample:
            workload = replace(self.workload, memory=MemoryTracker(config.budget or Budget()))
        if workload.shared:
            workload.memory.charge(workload.network.collator.device, workload.shared.nbytes)
        try:
            show = config.progress and not on_sample
            cache = fill(workload, _plan(workload, choice), config.batch_size, show)
            runner = Runner(workload.network, workload.data, cache, batch_size=config.batch_size)
            problem = self.check.problem(runner) if check else None
        except Exception as error:  # the model runs without shortcuts, so they are the cause
            return _Failure(_describe(error), isinstance(error, OverBudget))
        return _Failure(problem) if problem else runner

    def _kind_of_workload(self) -> tuple[Hashable, Ints]:
        """What decides the shortcuts, and the extremes (minima negated) that a check covers."""
        workload, data = self.workload, self.plain.data
        is_causal, every = workload.network.architecture.is_causal, np.arange(len(data))
        starts = np.stack([data.starts(group, every) * is_causal for group in self.check.groups])
        sites = frozenset(
            frozenset(x.site for x in group) if is_causal else workload.points_of(group)
            for group in workload.groups
        )
        kind = sites, workload.together, workload.cuda_graphs, tuple(self.objections.values())
        measures = data.lengths, data.labels.counts, starts
        return kind, np.array([end for values in measures for end in (values.max(), -values.min())])


def _plan(workload: Workload, choice: _Choice) -> ExecutionPlan:
    plan = ExecutionPlan()
    for name, variant in choice.items():
        plan = SHORTCUTS[name].variants(workload, plan)[variant]
        plan = replace(plan, shortcuts={**plan.shortcuts, name: variant})
    return plan


def _describe(error: Exception) -> str:
    if isinstance(error, InterveneError):
        return str(error)
    return f"it raised {type(error).__name__}: {error}"
