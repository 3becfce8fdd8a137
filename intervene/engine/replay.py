"""Running a frozen model from a cache: each distinct input once, then only what an edit reaches."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from intervene.architectures import Point
from intervene.edits import Edit
from intervene.engine.hooks import Step, forward, unchanged
from intervene.engine.memo import Memo
from intervene.engine.network import Network
from intervene.engine.prefix import Prefixes, cache_keyword
from intervene.engine.run import Tap, run
from intervene.engine.skipping import Cut
from intervene.engine.store import Store
from intervene.inputs import Inputs, Layout
from intervene.inputs.tables import Table, TokenTable
from intervene.inputs.tokens import TokenRow
from intervene.readings import Bools, Ints, Reading
from intervene.sites import Site


@dataclass(frozen=True)
class Needs:
    """What will be asked of a table's rows. Each array has one entry for every row of the table.

    Attributes:
        bases: The rows that run as a base.
        sources: For each site, the rows that are read there.
        starts: For a base of tokens, the first position that is edited or whose output is used.
    """

    bases: Bools
    sources: Mapping[Site, Bools]
    starts: Ints


class Replay:
    """The cached activations of a table's rows.

    Sources are always cached. With `cut`, bases resume from it. With `prefix` too, they run only
    from `needs.starts` on; `cut` must then lie at one of the model's list of blocks.
    """

    def __init__(
        self, network: Network, table: Table, needs: Needs, cut: Cut | None, prefix: bool
    ) -> None:
        self._network, self._table, self._needs, self._cut = network, table, needs, cut
        self._sources = {site: Store(len(table)) for site in needs.sources}
        self._has_tokens: dict[Site, bool] = {}
        self._resumed = Store(len(table))
        self._by_token = False
        self._prefixes = None
        self._starts = np.zeros_like(needs.starts)
        if prefix and cut and (keyword := cache_keyword(network.feeder)):
            self._starts = needs.starts
            self._prefixes = Prefixes(keyword, needs.starts, len(cut.skipped))

    @property
    def nbytes(self) -> int:
        """The memory that the cache takes."""
        return sum(store.nbytes for store in self._stores())

    def projected_nbytes(self, needs: Needs) -> int:
        """About how much memory the same kind of cache would take for other `needs`."""
        lengths = self._table.lengths(np.arange(len(self._table)))

        def sizes(n: Needs) -> list[int]:
            starts = n.starts if self._prefixes else 0
            resumed = ((lengths - starts) if self._by_token else 1) * n.bases
            return [*(rows.sum() for rows in n.sources.values()), resumed.sum(), n.starts.sum()]

        ratios = [
            new / max(old, 1) for new, old in zip(sizes(needs), sizes(self._needs), strict=True)
        ]
        stores = self._stores()
        ratios += ratios[-1:] * len(stores)  # the prefixes' stores all grow alike
        return int(sum(store.nbytes * ratio for store, ratio in zip(stores, ratios, strict=False)))

    def fill(self, batch_size: int, *, memo: Memo | None = None, progress: bool = False) -> None:
        """Run each row that is needed, once. With `memo`, run only the part that it lacks."""
        bases = self._needs.bases & (self._cut is not None)
        sources = np.any([np.zeros_like(bases), *self._needs.sources.values()], axis=0) & ~bases
        total = int(bases.sum() + sources.sum())
        bar = tqdm(total=total, desc="caching", unit="input", leave=False, disable=not progress)
        with bar, torch.no_grad():
            for wanted, as_base in ((bases, True), (sources, False)):
                for rows, recall in self._batches(wanted, batch_size, memo):
                    self._fill_rows(rows, as_base, recall)
                    bar.update(len(rows))
            for store in self._stores():
                store.seal()

    def lengths(self, rows: Ints) -> Ints:
        """How many tokens of each of the bases `rows` have to run."""
        return self._table.lengths(rows) - self._starts[rows]

    def source(self, site: Site, rows: Ints, used: Bools) -> Reading:
        """The cached reading of `site` in those of `rows` that are `used`."""
        rows = np.where(used, rows, rows[used.argmax()])
        store = self._sources[site]
        return Reading(store.take(rows), store.counts[rows] * used, self._has_tokens[site])

    def inputs(self, rows: Ints) -> Inputs:
        """The part of the bases `rows` that has to run."""
        if self._prefixes is None or not isinstance(self._table, TokenTable):
            return self._table.batch(rows)
        return self._prefixes.behind(rows, self._table.batch(rows, self._starts[rows]))

    def run(self, rows: Ints, inputs: Inputs, edits: Sequence[Edit], last: Sequence[Step]) -> Any:
        """The model's output on `inputs(rows)` under `edits`."""
        with contextlib.ExitStack() as stack:
            first = []
            if self._cut is not None:
                cached = self._resumed.take(rows)
                cached = cached if self._by_token else cached[:, 0]
                first.append(stack.enter_context(self._cut.resume(inputs.layout, cached)))
            return run(self._network, inputs, edits, first=first, last=last)[0]

    def _stores(self) -> list[Store]:
        prefixes = self._prefixes.stores if self._prefixes else []
        return [*self._sources.values(), self._resumed, *prefixes]

    def _batches(
        self, wanted: Bools, batch_size: int, memo: Memo | None
    ) -> Iterator[tuple[Ints, "_Recall | None"]]:
        rows = wanted.nonzero()[0]
        # Like lengths share a batch. The longest go first, so that a lack of memory shows early.
        rows = rows[np.argsort(-self._table.lengths(rows), kind="stable")]
        groups: list[tuple[Ints, _Recall | None]] = [(rows, None)]
        if memo and self._cut and self._cut.blocks and isinstance(self._table, TokenTable):
            groups, tokens = [], self._table.rows
            for origin in memo.origins(self._cut):
                held = np.array([memo.has(origin, tokens[row]) for row in rows], dtype=bool)
                groups.append((rows[held], _Recall(memo, tokens, origin, self._cut)))
                rows = rows[~held]
            groups.append((rows, _Recall(memo, tokens, None, self._cut)))
        for members, recall in groups:
            for start in range(0, len(members), batch_size):
                yield members[start : start + batch_size], recall

    def _fill_rows(self, rows: Ints, as_base: bool, recall: "_Recall | None") -> None:
        inputs = self._table.batch(rows)
        locate = self._network.architecture.locate
        taps = [
            Tap(site, locate(site), inputs.layout, wanted[rows])
            for site, wanted in self._needs.sources.items()
            if wanted[rows].any()
        ]
        steps = [tap.step for tap in taps]
        if as_base and self._cut is not None:
            length = inputs.layout.length
            steps.append(Step(self._cut.point, lambda x: self._keep_resumed(rows, length, x)))
            if self._prefixes is not None:
                inputs = self._prefixes.recording(inputs)
                steps.append(Step(Point(self._cut.blocks[-1], "output"), unchanged))
        with contextlib.ExitStack() as stack:
            first = stack.enter_context(recall.steps(rows, inputs.layout)) if recall else []
            forward(self._network.net, inputs, [*first, *steps], stop_early=True)
        if as_base and self._prefixes is not None:
            self._prefixes.keep(rows, inputs)
        for tap in taps:
            reading = tap.reading
            self._has_tokens[tap.site] = reading.has_tokens
            self._sources[tap.site].add(rows, reading.values, np.zeros_like(rows), reading.counts)

    def _keep_resumed(self, rows: Ints, length: int | None, x: Tensor) -> Tensor:
        if len(x) != len(rows):
            raise ValueError(f"the activation {list(x.shape)} does not have one entry a row")
        self._by_token = isinstance(self._table, TokenTable) and x.shape[1:-1] == (length,)
        if self._by_token:
            self._resumed.add(rows, x, self._starts[rows], self._table.lengths(rows))
        else:
            self._resumed.add(rows, x[:, None], np.zeros_like(rows), np.ones_like(rows))
        return x


@dataclass(frozen=True)
class _Recall:
    """Starts a pass at `origin`, if there is one, and leaves what reaches `cut` in the memo."""

    memo: Memo
    tokens: Sequence[TokenRow]
    origin: Cut | None
    cut: Cut

    @contextlib.contextmanager
    def steps(self, rows: Ints, layout: Layout) -> Iterator[list[Step]]:
        batch = [self.tokens[row] for row in rows]

        def keep(x: Tensor) -> Tensor:
            if x.shape[:-1] == (layout.size, layout.length):
                self.memo.keep(self.cut, batch, x)
            return x

        if self.origin is None:
            yield [Step(self.cut.point, keep)]
        else:
            with self.origin.resume(layout, self.memo.take(self.origin, batch)) as resumed:
                yield [resumed, Step(self.cut.point, keep)]
