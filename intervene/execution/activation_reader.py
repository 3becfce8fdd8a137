"""Reading the unedited model's activations, for the distinct inputs of a dataset."""

from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from intervene.execution.batching.length_groups import groups_with_equal, in_batches
from intervene.execution.runners import Runners
from intervene.hooks.core import forward
from intervene.hooks.run import Capture, run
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

    def selected(self, site: Site, rows: Ints) -> Activations:
        """The activations of `rows` at the tokens that `site` selects."""
        cache = self._runners.tuned.cache
        if cache and cache.holds(site, rows):
            return cache.source(site, rows)
        values_by_row: dict[int, Tensor] = {}
        counts_by_row: dict[int, int] = {}
        for batch, (read,) in self.batches([site], np.unique(rows)):
            values_by_row.update(zip(batch.tolist(), read.values, strict=True))
            counts_by_row.update(zip(batch.tolist(), read.counts.tolist(), strict=True))
        values = pad_sequence([values_by_row[row] for row in rows.tolist()], batch_first=True)
        counts = np.array([counts_by_row[row] for row in rows.tolist()])
        return Activations(values, counts, read.has_tokens)

    def widths(self) -> dict[Site, int]:
        """The width that a basis meets at each site, as one example shows it."""
        data = self._data
        sites = list(dict.fromkeys(site for group in self._runners.groups for site, _ in group))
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
