"""Reading the model's activations on a dataset."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from intervene.execution.batching.length_groups import groups_with_equal, in_batches
from intervene.execution.passes.forward import PlainPass
from intervene.execution.runners import Runners
from intervene.hooks.core import forward
from intervene.hooks.run import Capture, run
from intervene.interventions.bases.basis import BoundBases
from intervene.interventions.intervention import Intervention
from intervene.sites import Site
from intervene.utils.activations import Activations, Ints


class ActivationReader:
    """Reads rows of the dataset's table, from the cache where that has them."""

    def __init__(self, runners: Runners) -> None:
        self._runners = runners
        self._network = runners.network
        self._data = runners.data

    def batches(
        self, sites: Sequence[Site], rows: Ints, title: str | None = None
    ) -> Iterator[tuple[Ints, list[Activations]]]:
        """Run `rows` as far as the last of `sites`. Yields some rows, and their values at each."""
        config = self._runners.config
        locate = self._network.architecture.locate
        groups = [rows]
        if self._runners.plain.sees_padding:
            groups = [rows[places] for places in groups_with_equal(-self._data.lengths[rows])]
        batches = in_batches(groups, config.batch_size)
        shows_progress = bool(title) and config.progress
        for batch in tqdm(batches, desc=title, leave=False, disable=not shows_progress):
            inputs = self._data.table.batch(batch)
            captures = [Capture(site, locate(site), inputs.layout) for site in sites]
            hooks = [capture.hook for capture in captures]
            forward(self._network.net, inputs, hooks, stop_early=True)
            yield batch, [capture.activations for capture in captures]

    def edited(
        self, sites: Sequence[Site], intervention: Intervention, title: str | None, examples: Ints
    ) -> Iterator[tuple[Ints, list[Activations]]]:
        """Run `examples` under `intervention`. Yields some of them, and their values."""
        data, plain, config = self._data, self._runners.plain, self._runners.config
        lengths = [-data.lengths[rows[examples]] for rows in (data.bases, *data.sources.values())]
        groups = [np.argsort(lengths[0], kind="stable")]
        if plain.sees_padding:
            groups = groups_with_equal(*lengths)
        bound = BoundBases()
        batches = in_batches(groups, config.batch_size)
        shows_progress = bool(title) and config.progress
        for places in tqdm(batches, desc=title, leave=False, disable=not shows_progress):
            one_pass = PlainPass(self._network, plain.batch(examples[places]), intervention)
            yield examples[places], one_pass.read(sites, bound)

    def selected(self, site: Site, rows: Ints) -> Activations:
        """The activations of `rows` at the tokens that `site` selects."""
        cache = self._runners.tuned.cache
        if cache and cache.holds(site, rows):
            return cache.source(site, rows)
        return self.run([site], rows)[0]

    def run(self, sites: Sequence[Site], rows: Ints) -> list[Activations]:
        """The same for each of `sites`, from one run of each distinct row."""
        places: dict[int, tuple[list[Activations], int]] = {}
        for batch, reads in self.batches(sites, np.unique(rows)):
            places |= {row: (reads, place) for place, row in enumerate(batch.tolist())}
        by_site = []
        for number in range(len(sites)):
            found = [(places[row][0][number], places[row][1]) for row in rows.tolist()]
            values = pad_sequence([read.values[place] for read, place in found], batch_first=True)
            counts = np.array([read.counts[place] for read, place in found])
            by_site.append(Activations(values, counts, found[0][0].has_tokens))
        return by_site

    def widths(self) -> dict[Site, int]:
        """The width that a basis meets at each site, as one example shows it."""
        data = self._data
        sites = list(dict.fromkeys(at.site for group in self._runners.groups for at in group))
        # Take an example that swaps something, because another may lack the sites' tokens.
        example = 0
        if data.sources:
            source_rows = next(iter(data.sources.values()))
            example = int((source_rows >= 0).argmax())
        _, reads = run(self._network, data.table.batch(data.bases[[example]]), reads=sites)
        widths = {}
        for site, read in zip(sites, reads, strict=True):
            widths[site] = read.values.shape[-1]
            if site.across == "concat":
                widths[site] *= site.pad_to or int(read.counts[0])
        return widths
