"""Choosing the shortcuts for a job, each only after it has matched the plain run."""

import logging
import warnings
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from intervene.das.cache import Cache
from intervene.das.runner import Runner
from intervene.das.tolerance import mismatch
from intervene.engine.memo import free_memory
from intervene.engine.prefix import cache_keyword
from intervene.engine.replay import Needs, Replay
from intervene.engine.skipping import Cut, find_cuts
from intervene.errors import InputError, InterveneError
from intervene.inputs.tables import TokenTable
from intervene.readings import Ints

logger = logging.getLogger("intervene")

_SHORTCUTS = {
    "cache_sources": "each source runs once",
    "skip_upstream": "each base resumes at the site",
    "reuse_prefix": "tokens before the site are not run again",
    "trim_logits": "the last part runs only on tokens that lead to a label",
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How a job ran.

    Attributes:
        shortcuts: Those in use, of `cache_sources`, `skip_upstream`, `reuse_prefix` and
            `trim_logits`. Empty for the plain path.
        fallbacks: For each shortcut that was tried and dropped, the reason.
        inputs: The number of distinct inputs.
        cache_bytes: The size of the cache.
    """

    shortcuts: tuple[str, ...]
    fallbacks: dict[str, str]
    inputs: int
    cache_bytes: int

    def __str__(self) -> str:
        lines = ["plain path"]
        if self.shortcuts:
            lines = [f"tuned path: {self.inputs} distinct inputs, {self.cache_bytes / 1e6:.1f} MB"]
        lines += [f"  {name}: {_SHORTCUTS[name]}" for name in self.shortcuts]
        lines += [f"  no {name}: {reason}" for name, reason in self.fallbacks.items()]
        return "\n".join(lines)


@dataclass(frozen=True)
class _Choice:
    """The shortcuts beyond caching the sources."""

    cut: Cut | None = None
    prefix: bool = False
    trim: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        used = (True, self.cut is not None, self.prefix, self.trim)
        return tuple(name for name, on in zip(_SHORTCUTS, used, strict=True) if on)


class _Scramble:
    """The self-check's edit. A low-rank swap, or a source like its base, could hide a fault."""

    def encode(self, x: Tensor) -> Tensor:
        return x

    def update(self, x: Tensor, features: Tensor) -> Tensor:
        return (x + features.roll(1, -1)) / 2


def plan(
    plain: Runner, batch_size: int, *, replay: bool, progress: bool, cache: Cache | None = None
) -> tuple[Runner, Plan]:
    """The fastest runner that agrees with `plain`, with its cache filled."""
    if not isinstance(cache, Cache | None):
        raise InputError(f"cache must be an iv.Cache(), not {cache!r:.80}.")
    runner = plain
    names: tuple[str, ...] = ()
    fallbacks: dict[str, str] = {}
    with torch.no_grad():
        if batch_size > 1:
            _check_padding(plain)
        if replay:
            shared = None
            if cache is not None and isinstance(plain.data.table, TokenTable):
                shared = cache
                shared._refresh(plain.network, plain.data.table)
            runner, names = _Planner(plain, batch_size, fallbacks, shared).choose(progress)
    for name, reason in fallbacks.items():
        logger.warning("Running without the shortcut %s: %s", name, reason)
    size = runner.replay.nbytes if runner.replay else 0
    return runner, Plan(
        shortcuts=names, fallbacks=fallbacks, inputs=len(plain.data.table), cache_bytes=size
    )


def _check_padding(plain: Runner) -> None:
    """Warn if the padding that the library adds changes a row's logits."""
    lengths = plain.data.table.lengths(plain.data.bases)
    if plain.network.architecture.hides_padding or not np.ptp(lengths):
        return
    pair = np.array([lengths.argmin(), lengths.argmax()])
    alone, padded = (plain.logits(examples, swap=False) for examples in (pair[:1], pair))
    if alone.shape[1:] == padded.shape[1:] and mismatch(padded[: len(alone)], alone):
        warnings.warn(
            f"{plain.data.name(pair[0])} gives other logits beside a longer input than alone, so "
            "results will depend on the batch. Does the model ignore attention_mask? Use inputs "
            "of one length, or batch_size=1.",
            stacklevel=4,
        )


@dataclass(frozen=True)
class _Checked:
    """A choice that passed its self-check, and the extremes of the jobs on which it did."""

    choice: _Choice
    fallbacks: dict[str, str]
    extremes: Ints


class _Planner:
    def __init__(
        self, plain: Runner, batch_size: int, fallbacks: dict[str, str], shared: Cache | None
    ) -> None:
        self.plain, self.batch_size, self.fallbacks = plain, batch_size, fallbacks
        self.shared = shared
        self.probe = self._probe_examples()
        self.probe_needs = plain.data.needs(plain.alignment, self.probe)
        self.needs = plain.data.needs(plain.alignment, np.arange(len(plain.data)))
        self.expected: Tensor | None = None  # the plain run's logits, unless no check is due

    def choose(self, progress: bool) -> tuple[Runner, tuple[str, ...]]:
        """The runner, and the names of its shortcuts."""
        notes = self.shared._checked if self.shared else {}
        key, extremes = self._kind_of_job()
        earlier: _Checked | None = notes.get(key)
        if earlier and (extremes <= earlier.extremes).all():
            fits = isinstance(self._attempt(earlier.choice, self.probe_needs), Runner)
            if fits and isinstance(
                found := self._attempt(earlier.choice, self.needs, progress), Runner
            ):
                self.fallbacks.update(earlier.fallbacks)
                return found, earlier.choice.names

        # Not guarded: an error here is the user's, and no fallback would avoid it.
        self.expected = self.plain.logits(self.probe, subspace=_Scramble())
        if (best := self._best_on_probe()) is None:
            return self.plain, ()
        # Checked again from the whole cache, whose rows ran in other batches.
        if isinstance(found := self._attempt(best, self.needs, progress), str):
            self.fallbacks.update(dict.fromkeys(best.names, found))
            if self.shared:
                self.shared.clear()
            return self.plain, ()
        if earlier and earlier.choice.names == best.names:
            extremes = np.maximum(extremes, earlier.extremes)
        notes[key] = _Checked(best, dict(self.fallbacks), extremes)
        return found, best.names

    def _kind_of_job(self) -> tuple[Hashable, Ints]:
        """What decides the shortcuts, and the extremes (minima negated) that a check covers."""
        data, architecture = self.plain.data, self.plain.network.architecture
        sites = self.plain.alignment.sites
        lengths = data.table.lengths(np.arange(len(data.table)))
        measures = [lengths, data.labels.counts, data.starts * architecture.is_causal]
        key = frozenset(sites if architecture.is_causal else map(architecture.locate, sites))
        return key, np.array([end for values in measures for end in (values.max(), -values.min())])

    def _probe_examples(self) -> Ints:
        """A few examples that cover every variable and the extremes of length and position."""
        data = self.plain.data
        lengths = data.table.lengths(np.arange(len(data.table)))
        picks = [0, len(data) - 1] if len(data) < 3 or np.ptp(lengths) == 0 else []
        swaps = np.any([rows >= 0 for rows in data.sources.values()], axis=0)
        for measure in (lengths[data.bases], data.starts, data.labels.counts):
            if np.ptp(measure):
                picks += [np.lexsort((swaps, sign * measure))[-1] for sign in (1, -1)]
        for rows in data.sources.values():
            picks.append(int(np.where(rows >= 0, lengths[rows], -1).argmax()))
        return np.unique(picks)

    def _best_on_probe(self) -> _Choice | None:
        cuts = self._cuts()
        architecture = self.plain.network.architecture
        trim = architecture.language_head is not None or bool(
            isinstance(self.plain.data.table, TokenTable)
            and architecture.first_token_points(self.plain.alignment.sites)
        )
        cut = cuts[0] if cuts else None
        everything = _Choice(cut, self._can_reuse_prefix(cut), trim)
        if isinstance(self._attempt(everything, self.probe_needs), Runner):
            return everything

        # Something is wrong: build up one shortcut at a time, to keep the rest and name the cause.
        best = _Choice()
        if not self._passes(best, "cache_sources"):
            return None
        for cut in cuts:
            if self._passes(_Choice(cut), "skip_upstream"):
                best = _Choice(cut)
                break
        if self._can_reuse_prefix(best.cut) and self._passes(
            replace(best, prefix=True), "reuse_prefix"
        ):
            best = replace(best, prefix=True)
        if trim and self._passes(replace(best, trim=True), "trim_logits"):
            best = replace(best, trim=True)
        return best

    def _cuts(self) -> list[Cut]:
        network, data = self.plain.network, self.plain.data
        points = [network.architecture.locate(site) for site in self.plain.alignment.sites]
        try:
            return find_cuts(
                network.architecture, data.table.batch(data.bases[self.probe[:2]]), points
            )
        except Exception as error:
            self.fallbacks["skip_upstream"] = _describe(error)
            return []

    def _can_reuse_prefix(self, cut: Cut | None) -> bool:
        network = self.plain.network
        return bool(
            cut is not None
            and cut.blocks
            and isinstance(self.plain.data.table, TokenTable)
            and network.architecture.is_causal
            and cache_keyword(network.feeder)
            and all(network.architecture.locate(s).side != "weights" for s in self.plain.alignment)
            and self.expected is not None
            and self.expected.ndim == 2  # otherwise every token's output is wanted
            and self.probe_needs.starts.any()
        )

    def _passes(self, choice: _Choice, name: str) -> bool:
        found = self._attempt(choice, self.probe_needs)
        self.fallbacks.pop(name, None)
        if isinstance(found, str):
            self.fallbacks[name] = found
        return isinstance(found, Runner)

    def _attempt(self, choice: _Choice, needs: Needs, progress: bool = False) -> Runner | str:
        """A runner with a cache for `needs` that matches the plain run, or why there is none."""
        plain, shared = self.plain, self.shared
        # Only a choice that has passed on the probe may add to what later jobs start from.
        is_trusted = needs is self.needs or self.expected is None
        memo = shared._memo if shared and is_trusted else None
        unedited = shared._unedited if shared and plain.network.architecture.classifies else None
        try:
            cache = Replay(plain.network, plain.data.table, needs, choice.cut, choice.prefix)
            cache.fill(self.batch_size, memo=memo, progress=progress)
            runner = replace(plain, replay=cache, trim=choice.trim, unedited=unedited)
            problem = None
            if self.expected is not None:
                problem = mismatch(runner.logits(self.probe, subspace=_Scramble()), self.expected)
        except Exception as error:  # any model code may object; the plain path is known to run
            return _describe(error)
        if needs is self.probe_needs:
            wanted = cache.projected_nbytes(self.needs)
            if wanted > (free := free_memory(plain.network.feeder.device)) / 2:
                return f"its cache needs {wanted / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free"
        return problem or runner


def _describe(error: Exception) -> str:
    if isinstance(error, InterveneError):
        return str(error)
    return f"it raised {type(error).__name__}: {error}"
