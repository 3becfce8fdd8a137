"""Estimating every site from one backward pass, and scoring the promising ones exactly."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from intervene.analysis.locate.candidates import EMBEDDINGS, embeddings_of
from intervene.analysis.locate.columns import Column
from intervene.analysis.locate.screen import LEAST_CORRELATION, Estimate, correlation_of
from intervene.execution.distributed import DistributedContext
from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.interventions.builtin import SourceOf, Swap
from intervene.interventions.intervention import Intervention
from intervene.methods.first_order import Spectrum, spectra
from intervene.metrics.functions import LossFunction, LossOfBatch
from intervene.sites import Site
from intervene.training.trainer import Trainer
from intervene.utils.activations import Ints

_SCREENED_EXAMPLES = 64  # for each variable
_SCORED_EXAMPLES = 32
# The numbers of sites that are scored exactly: the best by their estimates, some lower ones as a
# check, and those at tokens in which the pairs differ.
_PROMISING, _OTHERS, _INPUT_TOKENS = 8, 3, 2
_WIDER = 24
_PER_TOKEN = 5  # of the promising sites, so that one token with high estimates hides no other
_MOST_OF_THE_GAIN = 0.8  # a site's rank is the lowest with this share of its highest estimate
_OF_BEST_GAIN = 1 / 3  # a site's exact score must be this share of the best, for it to be trained


class Screening:
    """The estimates and the exact scores, as they come to be known.

    Args:
        ranks: Those that each site has room for, the lowest first.
        processes: All take the first one's estimates, and replicas share out the exact scores.

    Attributes:
        sample: The training examples behind the estimates.
    """

    def __init__(
        self,
        trainer: Trainer,
        columns: Mapping[Site, Column],
        ranks: Mapping[Site, Sequence[int]],
        processes: DistributedContext,
    ) -> None:
        self._processes = processes
        self._executor, self._loss = trainer.executor, trainer.loss
        self._columns, self._ranks = columns, ranks
        loss = trainer.config.scored[0]
        self._loss_of_each = LossOfBatch(loss) if isinstance(loss, LossFunction) else loss
        self.estimates: dict[Site, Estimate] = {}
        self._spectra: dict[Site, Spectrum] = {}
        self._is_wider = False
        data = trainer.executor.data
        by_variable = [data.swapping(name, "train") for name in data.sources]
        # A pair whose label stays has nothing to gain, and so tells the gradient nothing.
        by_variable = [x[data.changes[x] != 0] if data.changes[x].any() else x for x in by_variable]
        self.sample = np.unique(np.concatenate([_some(x, _SCREENED_EXAMPLES) for x in by_variable]))
        choosers = data.splits.get("validation", data.splits["train"])
        self._scored = _some(choosers, _SCORED_EXAMPLES)
        may_change = data.changes[self._scored] != 0
        self._changes = may_change if may_change.any() else ~may_change

    def run(self) -> None:
        """Estimate every site, and score the promising ones and a few others."""
        sites = list(self._ranks)
        counts = {site: min(self._ranks[site][-1], len(self.sample)) for site in sites}
        most = sum(self._executor.widths[site] * count for site, count in counts.items())
        has_room = 4 * most * len(self._executor.data.sources) <= self._executor.memory_limit() / 8
        for site, spectrum in self._compute(sites):
            self.estimates[site] = self._estimate(site, spectrum)
            if has_room:
                self._spectra[site] = spectrum
        self.estimates = self._processes.in_first(lambda: self.estimates)
        promising, others = self._to_score()
        at_inputs = self._strongest_at_inputs()
        scored = [*promising, *others, *at_inputs]
        executor = self._executor_for([*scored, *map(embeddings_of, at_inputs)])
        self._score(scored, executor)
        (whole,) = self._gains([self._whole(promising[0])], executor)
        self.estimates[promising[0]].exact_whole = float(whole[self._changes].mean())
        # Whether an input's token can be the finding matters only if it comes near the best.
        floor = _OF_BEST_GAIN * max(self.gain(site) for site in promising)
        rivals = [site for site in at_inputs if self.gain(site) >= floor]
        if [site for site in rivals if self._clear_unless_input(site, executor)]:
            promising, others = self._to_score()
            self._score([*promising, *others])

    def widen(self) -> None:
        """Score more sites, with the whole vector too, which needs no gradient to be right."""
        self._is_wider = True
        by_estimate = self._by_estimate()
        rest = _evenly(by_estimate[_WIDER // 2 :], _WIDER // 2)
        sites = [*by_estimate[: _WIDER // 2], *rest, *self._scored_sites()]
        sites = list(dict.fromkeys(sites))
        executor = self._executor_for(sites)
        self._score(sites, executor)
        gains = self._gains(map(self._whole, sites), executor)
        for site, by_example in zip(sites, gains, strict=True):
            self.estimates[site].exact_whole = float(by_example[self._changes].mean())

    def doubt(self) -> str | None:
        """Why the estimates cannot be relied on, if the exact scores show that."""
        correlation = correlation_of(self.estimates)
        if correlation < LEAST_CORRELATION:
            return f"its correlation with the first exact scores was {correlation:.2f}"
        scored = [self.estimates[site] for site in self._scored_sites()]
        best = max(estimate.exact or 0 for estimate in scored)
        if best <= 0:
            return "none of its subspaces helped when it was swapped"
        if max(estimate.exact_whole or 0 for estimate in scored) > 2 * best:
            return "a whole vector did far better than any of its subspaces"
        return None

    def gain(self, site: Site) -> float:
        """The exact score of a site that has one. In a wider search, the whole vector's counts."""
        estimate = self.estimates[site]
        scores = [estimate.exact, estimate.exact_whole if self._is_wider else None]
        return max(score for score in scores if score is not None)

    def best_sites(self) -> list[Site]:
        """The sites that can be the finding and score near the best, the best first.

        If none has any gain, all that were scored are given.
        """
        sites = sorted(self._scored_sites(), key=lambda site: -self.gain(site))
        floor = _OF_BEST_GAIN * self.gain(sites[0])
        return [site for site in sites if self.gain(site) >= floor] if floor > 0 else sites

    def spectra(self, sites: Iterable[Site]) -> Mapping[Site, Spectrum]:
        """At least those of `sites`. Any that were not kept are computed again."""
        missing = [site for site in dict.fromkeys(sites) if site not in self._spectra]
        if missing:
            self._spectra.update(self._compute(missing))
        return self._spectra

    def _score(self, sites: Sequence[Site], executor: Executor | None = None) -> None:
        """Give each of `sites` the exact gain of its closed form."""
        sites = [site for site in dict.fromkeys(sites) if self.estimates[site].exact is None]
        if not sites:
            return
        known = self.spectra(sites)
        alignments = []
        for site in sites:
            sizes = dict.fromkeys(self._executor.data.sources, self.estimates[site].rank)
            alignments.append(Alignment({site: known[site].rotation(sizes, seed=0)}))
        gains = self._gains(alignments, executor or self._executor_for(sites))
        for site, by_example in zip(sites, gains, strict=True):
            self.estimates[site].exact = float(by_example[self._changes].mean())

    def _compute(self, sites: Sequence[Site]) -> Iterable[tuple[Site, Spectrum]]:
        rank = max(ranks[-1] for ranks in self._ranks.values())
        executor = self._executor.for_part(self.sample, [])
        return spectra(executor, sites, self.sample, self._loss, rank)

    def _estimate(self, site: Site, spectrum: Spectrum) -> Estimate:
        ranks = self._ranks[site]
        totals = [sum(sum(gains[:rank]) for gains in spectrum.gains.values()) for rank in ranks]
        enough = _MOST_OF_THE_GAIN * max(totals)
        place = next((at for at, total in enumerate(totals) if total >= enough), 0)
        value = max(0.0, totals[place])
        return Estimate(value, ranks[place], spectrum.whole, self._columns[site].differs)

    def _strongest_at_inputs(self) -> list[Site]:
        """For the few strongest tokens in which pairs differ, the best site past the embeddings."""
        by_column: dict[Column, Site] = {}
        for site in sorted(self.estimates, key=lambda site: -self.estimates[site].value):
            is_later = site.layer is not None
            if is_later and self._columns[site].differs and self.estimates[site].value > 0:
                by_column.setdefault(self._columns[site], site)
        return list(by_column.values())[:_INPUT_TOKENS]

    def _clear_unless_input(self, site: Site, executor: Executor) -> bool:
        """Let the token of `site` be the finding, if the site does more than hold it.

        There are two such cases. Replacing the token may move the answer far less than the site's
        whole vector does, as where prompts differ in wording. Or it may spoil the examples whose
        label should stay, so that a subspace has to single out one part of the token.
        """
        whole, replaced = self._gains(map(self._whole, [site, embeddings_of(site)]), executor)
        stays = ~self._changes
        moved = replaced[~stays].mean()
        is_computed = whole[~stays].mean() > 2 * abs(moved)
        must_isolate = stays.any() and -replaced[stays].mean() > abs(moved) / 4
        if not (is_computed or must_isolate):
            return False
        for other, estimate in self.estimates.items():
            if self._columns[other] == self._columns[site]:
                estimate.holds_input = other.component == EMBEDDINGS
        return True

    def _by_estimate(self) -> list[Site]:
        """The sites that can be the finding, the highest estimate first.

        Those that hold the input can only if no other site has any gradient.
        """
        sites = sorted(self.estimates, key=lambda site: -self.estimates[site].value)
        others = [site for site in sites if not self.estimates[site].holds_input]
        has_effect = any(self.estimates[site].value > 0 for site in others)
        return others if has_effect or len(others) == len(sites) else sites

    def _scored_sites(self) -> list[Site]:
        return [site for site in self._by_estimate() if self.estimates[site].exact is not None]

    def _to_score(self) -> tuple[list[Site], list[Site]]:
        """The promising sites, and a few lower ones as a check."""
        by_estimate = self._by_estimate()
        by_column: dict[Column, list[Site]] = {}
        for site in by_estimate:
            by_column.setdefault(self._columns[site], []).append(site)
        floor = 0.1 * self.estimates[by_estimate[0]].value
        spread = {site for sites in by_column.values() for site in sites[:_PER_TOKEN]}
        spread = {site for site in spread if self.estimates[site].value >= floor}
        in_order = sorted(by_estimate, key=lambda site: site not in spread)
        return in_order[:_PROMISING], _evenly(in_order[_PROMISING:], _OTHERS)

    def _whole(self, site: Site) -> Intervention:
        return Intervention(Swap(site, SourceOf(name)) for name in self._executor.data.sources)

    def _executor_for(self, sites: Iterable[Site]) -> Executor:
        groups = dict.fromkeys(self._whole(site).locations for site in sites)
        return self._executor.for_part(self._scored, list(groups))

    def _gains(self, interventions: Iterable[Intervention], executor: Executor) -> np.ndarray:
        """How far each lowers the loss: `[interventions, scored examples]`."""
        device = executor.network.collator.device
        swaps = [intervention.to(device) for intervention in interventions]
        mine, loss = self._processes.share(range(len(swaps))), self._loss_of_each
        (scores,) = executor.score(
            [Intervention(), *(swaps[at] for at in mine)], self._scored, loss
        )
        gains = (loss.sign * (scores[1:] - scores[0])).double().numpy()
        by_place = dict(self._processes.from_replicas(list(zip(mine, gains, strict=True))))
        return np.stack([by_place[place] for place in range(len(swaps))])


def _some(examples: Ints, count: int) -> Ints:
    """At most `count` of `examples`. They are drawn at random, since a file may be sorted."""
    return np.sort(np.random.default_rng(0).permutation(examples)[:count])


def _evenly(sites: Sequence[Site], count: int) -> list[Site]:
    """At most `count` of `sites`, from the first on, at steps that grow."""
    places = np.geomspace(1, len(sites), count).round().astype(int) - 1 if sites else []
    return [sites[place] for place in dict.fromkeys(places)]
