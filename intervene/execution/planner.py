"""Choosing the shortcuts: each only where its assumptions hold and it matches the plain run."""

import logging
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from intervene.architectures.sharding import from_shards
from intervene.errors import InterveneError
from intervene.execution.batching.graph_capture import NEEDS_STACKED_SWAPS, NOT_ON_CUDA
from intervene.execution.config import ExecutionConfig
from intervene.execution.passes.cache_fill import fill
from intervene.execution.passes.runner import Runner
from intervene.execution.self_check import SelfCheck
from intervene.execution.shortcuts import SHORTCUTS
from intervene.execution.shortcuts.base import Shortcut
from intervene.execution.shortcuts.plan import ExecutionPlan
from intervene.execution.shortcuts.workload import CacheRequirements, Workload
from intervene.execution.storage.budget import Budget, MemoryTracker, OverBudget, in_units
from intervene.sites import Locations
from intervene.utils.activations import Ints

# The shortcuts to use, each with the number of its variant.
_Choice = Mapping[str, int]
_FEW_INPUTS = 64
# This one serves every run, so `image_reuse.py` sets it up before any other is chosen.
IMAGES_ONCE = "encode_images_once"
_SUMMARIES = {IMAGES_ONCE: "each image passes through the vision tower once"}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a call ran: which shortcuts it used, and why it left any out. Print it to see.

    Attributes:
        shortcuts: The names of those in use. It is empty if every input runs in full.
        fallbacks: For each shortcut that is off although it could save work, the reason.
        inputs: The number of distinct inputs.
        cache_bytes: The size of the cache.
        placement: How many of those bytes are in each place: a device's name, or `"disk"`.
        memory: For training, about how many bytes this process needs on each device: for the
            weights, the cache and one step. It errs on the low side.
    """

    shortcuts: tuple[str, ...]
    fallbacks: dict[str, str]
    inputs: int
    cache_bytes: int
    placement: dict[str, int] = field(default_factory=dict)
    memory: dict[str, int] = field(default_factory=dict)

    def _without(self, name: str, reason: str) -> Self:
        """This plan, after a shortcut has been dropped on the way."""
        kept = tuple(shortcut for shortcut in self.shortcuts if shortcut != name)
        return replace(self, shortcuts=kept, fallbacks=self.fallbacks | {name: reason})

    def __str__(self) -> str:
        title = "No shortcuts"
        if self.shortcuts:
            title = f"Shortcuts on {self.inputs} distinct inputs, {self.cache_bytes / 1e6:.1f} MB"
        if len(self.placement) > 1 or "disk" in self.placement:
            sizes = [f"{place} {size / 1e6:.1f}" for place, size in self.placement.items()]
            title += f" ({', '.join(sizes)})"
        lines = [title]
        lines += [
            f"  {name}: {_SUMMARIES.get(name) or SHORTCUTS[name].summary}"
            for name in self.shortcuts
        ]
        lines += [f"  no {name}: {reason}" for name, reason in self.fallbacks.items()]
        if self.memory:
            lines.append(f"Training {self._needs}.")
        return "\n".join(lines)

    @property
    def _needs(self) -> str:
        sizes = [f"{in_units(size)} on {device}" for device, size in self.memory.items()]
        return f"needs about {', '.join(sizes)}"


def choose_runner(
    plain: Runner,
    groups: Sequence[Locations],
    examples: Ints,
    config: ExecutionConfig,
    together: bool,
) -> tuple[Runner, Plan]:
    """The fastest runner that agrees with `plain`, with its cache filled for `examples`."""
    runner = plain
    fallbacks: dict[str, str] = {}
    if config.replay:
        planner = _Planner(plain, groups, examples, config, together)
        runner = planner.choose()
        fallbacks = planner.fallbacks
    if config.cuda_graphs and not runner.graphs:
        # The user asked for graphs, so the plan says why they are off.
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
    """Why a choice of shortcuts cannot be used."""

    reason: str
    is_too_large: bool = False


class _PassedCheck(NamedTuple):
    """A choice that passed its self-check, with the extremes of the workloads on which it did."""

    choice: _Choice
    findings: dict[str, Any]
    fallbacks: dict[str, str]
    extremes: Ints


class _Planner:
    """Searches for the most shortcuts that pass the self-check.

    Attributes:
        fallbacks: For each shortcut that has been left out although it could save work, the reason.
    """

    def __init__(
        self,
        plain: Runner,
        groups: Sequence[Locations],
        examples: Ints,
        config: ExecutionConfig,
        together: bool,
    ) -> None:
        self.plain = plain
        self.config = config
        network, data = plain.network, plain.data
        sites = [site for group in groups for at in group for site in (at.site, at.source_site)]
        points = {site: network.architecture.locate(site) for site in dict.fromkeys(sites)}
        needs = CacheRequirements.of(data, groups, examples, config.reads_bases)
        self.workload = Workload(
            network, data, groups, together, points, needs, cuda_graphs=config.cuda_graphs
        )
        self.check = SelfCheck(plain, self.workload, examples)
        self.objections = {
            name: shortcut.objection(self.workload) for name, shortcut in SHORTCUTS.items()
        }
        self.fallbacks: dict[str, str] = {}

    def choose(self) -> Runner:
        """The runner with the most shortcuts that passes the self-check."""
        # All other shortcuts build on this one.
        if not self._applies(SHORTCUTS["cache_sources"], {}):
            return self.plain
        if self.config.cache is not None and self.workload.tokens:
            shared = self.config.cache._contents(self.plain.network, self.workload.tokens)
            self.workload = replace(self.workload, shared=shared)

        # An earlier call with the same `Cache` may have passed a check that covers this one.
        passed_checks = self.workload.shared.checks if self.workload.shared else {}
        kind, extremes = self._kind_of_workload()
        earlier: _PassedCheck | None = passed_checks.get(kind)
        if earlier and (extremes <= earlier.extremes).all():
            self.workload.findings.update(earlier.findings)
            result = self._attempt(earlier.choice, check=False)
            if isinstance(result, Runner):
                self.fallbacks.update(earlier.fallbacks)
                return result

        # An error in the plain run is the user's, so it must not be taken for a shortcut's fault.
        self.check.expected_logits()
        # Check the shortcuts on a sample before filling a large cache. With few inputs, check the
        # full cache directly.
        needs = self.workload.needs
        inputs = np.any([needs.bases, *needs.sources.values()], axis=0).sum()
        if not self.workload.shared and inputs <= _FEW_INPUTS:
            result = self._attempt(self._all_that_apply())
            if isinstance(result, Runner):
                return result
        choice = first_choice = self._best_on_sample()
        while choice:
            # The full cache is checked too, because its rows have run in other batches.
            result = self._attempt(choice)
            if isinstance(result, _Failure):
                choice = self._without_suspect(choice, result)
                continue
            if earlier and earlier.choice == choice:
                extremes = np.maximum(extremes, earlier.extremes)
            if choice is first_choice:
                passed_checks[kind] = _PassedCheck(
                    choice, self.workload.findings, dict(self.fallbacks), extremes
                )
            return result
        return self.plain

    def _all_that_apply(self) -> _Choice:
        """Every shortcut that saves work and has no objection, each in its first variant."""
        choice: dict[str, int] = {}
        for name, shortcut in SHORTCUTS.items():
            if self._applies(shortcut, choice):
                choice[name] = 0
        return choice

    def _best_on_sample(self) -> _Choice:
        """The most shortcuts that pass the self-check with a cache of its few examples alone."""
        everything = self._all_that_apply()
        if isinstance(self._attempt(everything, on_sample=True), Runner):
            return everything

        # Some shortcut fails. Add them one at a time, to find which and to keep the rest.
        best: _Choice = {}
        for name, shortcut in SHORTCUTS.items():
            if not self._applies(shortcut, best):
                continue
            sample = self.workload.sample(self.check.needs)
            variants = shortcut.variants(sample, _plan(sample, best))
            for variant in range(len(variants)):
                choice = {**best, name: variant}
                result = self._attempt(choice, on_sample=True)
                if isinstance(result, Runner):
                    best = choice
                    self.fallbacks.pop(name, None)
                    break
                self.fallbacks[name] = result.reason
        return best

    def _without_suspect(self, choice: _Choice, failure: _Failure) -> _Choice:
        """The next choice to try, after the full cache has failed with `choice`."""
        if failure.is_too_large:
            suspects = [name for name in choice if SHORTCUTS[name].takes_memory]
        else:
            suspects = [name for name in choice if SHORTCUTS[name].needs_all_rows]
        dropped = suspects[-1] if suspects else "cache_sources"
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
        if not all(name in earlier for name in shortcut.requires):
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
        config = self.config
        if on_sample:
            workload = self.workload.sample(self.check.needs)
        else:
            workload = replace(self.workload, memory=MemoryTracker(config.budget or Budget()))
        if workload.shared:
            workload.memory.charge(workload.network.collator.device, workload.shared.nbytes)
        try:
            shows_progress = config.progress and not on_sample
            cache = fill(workload, _plan(workload, choice), config.batch_size, shows_progress)
            runner = Runner(workload.network, workload.data, cache, batch_size=config.batch_size)
            problem = self.check.problem(runner) if check else None
        except Exception as error:  # The model runs without shortcuts, so they are the cause.
            failure: _Failure | None = _Failure(_describe(error), isinstance(error, OverBudget))
        else:
            failure = _Failure(problem) if problem else None
        # The processes of a sharded model must all take the same shortcuts.
        failures: list[_Failure] = [*filter(None, from_shards(workload.network.net, failure))]
        return failures[0] if failures else runner

    def _kind_of_workload(self) -> tuple[Hashable, Ints]:
        """What decides the shortcuts, and the extremes (minima negated) that a check covers."""
        workload, data = self.workload, self.plain.data
        starts = np.stack([data.starts(group, np.arange(len(data))) for group in self.check.groups])
        edited: list[Hashable] = []
        if workload.network.architecture.is_causal:
            edited += [
                frozenset((at.site, at.source_site) for at in group) for group in workload.groups
            ]
        else:
            # Every token runs in such a model, so it does not matter which are edited.
            edited += [workload.points_of(group) for group in workload.groups]
            starts = np.zeros_like(starts)
        objections = tuple(self.objections.values())
        kind = frozenset(edited), workload.together, workload.cuda_graphs, objections
        extremes = []
        for values in (data.lengths, data.labels.counts, starts):
            extremes += [values.max(), -values.min()]
        return kind, np.array(extremes)


def _plan(workload: Workload, choice: _Choice) -> ExecutionPlan:
    """The plan that results from adding each shortcut of `choice` in turn."""
    plan = ExecutionPlan()
    for name, variant in choice.items():
        plan = SHORTCUTS[name].variants(workload, plan)[variant]
        plan = replace(plan, shortcuts={**plan.shortcuts, name: variant})
    return plan


def _describe(error: Exception) -> str:
    if isinstance(error, InterveneError):
        return str(error)
    return f"it raised {type(error).__name__}: {error}"
