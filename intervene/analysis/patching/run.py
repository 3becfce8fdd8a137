"""Activation patching: the effect of each whole site of a grid, taken from a source."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from intervene.analysis.patching.attribution import attribute
from intervene.analysis.patching.pairs import (
    as_pairs,
    counted_pairs,
    differentiable,
    metrics_for_pairs,
    nothing_to_restore,
    require_method,
)
from intervene.analysis.patching.result import PatchGrid
from intervene.architectures.grid import label_of, layers_of_one, listed
from intervene.architectures.network import network_of
from intervene.data import dataset, encoding
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.execution.storage.budget import Budget
from intervene.inputs.layout import positions
from intervene.inputs.tables import TokenTable
from intervene.interventions.intervention import Intervention, swaps
from intervene.metrics import AMONG_ANSWERS, MetricsLike
from intervene.model import IntervenableModel
from intervene.results.agreement import Agreement, Check, examples_to_check
from intervene.results.scores import Groups
from intervene.sites import Across, Location, Site
from intervene.utils.activations import Bools, Ints


def patch_tokens(
    model: IntervenableModel,
    examples: Iterable[Example],
    *,
    component: str = "block_output",
    layers: int | Iterable[int] | None = None,
    tokens: Any = None,
    across: Across = "each",
    stack: str | None = None,
    metric: MetricsLike | None = None,
    method: str = "exact",
    check: int | None = None,
    seed: int = 0,
    batch_size: int = 32,
    replay: bool = True,
    budget: Budget | None = None,
    progress: bool = True,
) -> PatchGrid:
    """Find which layers and tokens carry the answer, by activation patching.

    Each cell of the grid swaps one layer's whole activation at one token from the source into the
    base, and measures how far that moves the answer.

    Args:
        model: The wrapped model.
        examples: Each has one source, under any name. Its `label` is the answer to watch, usually
            the source's, and its `base_label` is the one to compare that with. The means leave out
            the pairs in which those two are equal.
        component: What to patch in each layer.
        layers: The default is all that have the component.
        tokens: Each entry is one column's `token`. The default is every position, for which all
            inputs must have one length.
        across: That of every site.
        stack: Which list of blocks, if the model has several: `"encoder"` or `"decoder"`.
        metric: A metric or a list of them, as for `evaluate`. The default is `"logit_difference"`
            if every example has a `base_label`, and else `"probability"`.
        method: `"exact"` runs each patch. `"attribution"` estimates all of them from the gradient
            at the base, in two forward passes and one backward pass.
        check: On how many examples attribution compares itself with exact patching. The default is
            8, and 0 is none.
        seed: Chooses those examples, and the random cells that are compared.
        batch_size: The number of examples in one step.
        replay: Whether to use the shortcuts. `False` runs every input in full at every step.
        budget: Limits the room that cached activations take, and attribution's batches.
        progress: Whether to show progress bars.

    Returns:
        The metric for each layer, token and example, beside its value with no patch.
    """
    config = ExecutionConfig(batch_size, replay, progress, None, budget)
    job = _Patching(model, examples, metric, method, check, seed, config)
    every = layers_of_one(job.network.architecture, component, layers, stack)
    if tokens is None:
        first = Site(component, layer=every[0], stack=stack)
        tokens, names = zip(*enumerate(job.token_names(first)), strict=True)
    else:
        tokens = [Site(component, token=token).token for token in listed(tokens, "tokens")]
        names = tuple(map(label_of, tokens))
    site = Site(component, across=across, stack=stack)
    return job.run(
        [[replace(site, layer=n, token=t) for t in tokens] for n in every], "token", names
    )


def patch_heads(
    model: IntervenableModel,
    examples: Iterable[Example],
    *,
    component: str = "head_output",
    layers: int | Iterable[int] | None = None,
    heads: Any = None,
    token: Any = None,
    across: Across = "each",
    stack: str | None = None,
    metric: MetricsLike | None = None,
    method: str = "exact",
    check: int | None = None,
    seed: int = 0,
    batch_size: int = 32,
    replay: bool = True,
    budget: Budget | None = None,
    progress: bool = True,
) -> PatchGrid:
    """Find which attention heads carry the answer, by activation patching.

    Each cell of the grid swaps one head's activation from the source into the base, and measures
    how far that moves the answer.

    Args:
        model: The wrapped model.
        examples: Each has one source, under any name. Its `label` is the answer to watch, usually
            the source's, and its `base_label` is the one to compare that with. The means leave out
            the pairs in which those two are equal.
        component: What to patch in each layer.
        layers: The default is all that have the component.
        heads: Each entry is one column's `head`. The default is every head.
        token: The tokens to patch in every cell. The default is all.
        across: That of every site.
        stack: Which list of blocks, if the model has several: `"encoder"` or `"decoder"`.
        metric: A metric or a list of them, as for `evaluate`. The default is `"logit_difference"`
            if every example has a `base_label`, and else `"probability"`.
        method: `"exact"` runs each patch. `"attribution"` estimates all of them from the gradient
            at the base, in two forward passes and one backward pass.
        check: On how many examples attribution compares itself with exact patching. The default is
            8, and 0 is none.
        seed: Chooses those examples, and the random cells that are compared.
        batch_size: The number of examples in one step.
        replay: Whether to use the shortcuts. `False` runs every input in full at every step.
        budget: Limits the room that cached activations take, and attribution's batches.
        progress: Whether to show progress bars.

    Returns:
        The metric for each layer, head and example, beside its value with no patch.
    """
    config = ExecutionConfig(batch_size, replay, progress, None, budget)
    job = _Patching(model, examples, metric, method, check, seed, config)
    every = layers_of_one(job.network.architecture, component, layers, stack)
    site = Site(component, layer=every[0], token=token, across=across, stack=stack)
    heads = listed(range(model.heads(site)) if heads is None else heads, "heads")
    sites = [[replace(site, layer=n, head=head) for head in heads] for n in every]
    return job.run(sites, "head", [label_of(site.head) for site in sites[0]])


class _Patching:
    """The checked arguments of one grid."""

    def __init__(
        self,
        model: IntervenableModel,
        examples: Iterable[Example],
        metric: MetricsLike | None,
        method: str,
        check: int | None,
        seed: int,
        config: ExecutionConfig,
    ) -> None:
        require_method(method, ("exact", "attribution"))
        self.network, self.config, self.method = network_of(model), config, method
        self.examples, self.variable = as_pairs(examples)
        self.metrics = metrics_for_pairs(metric, self.examples)
        self.checked = examples_to_check(check, seed, is_exact=method == "exact")
        self.seed = seed
        if method == "attribution":
            self.metrics = [differentiable(metric, at_base=True) for metric in self.metrics]

    def token_names(self, site: Site) -> list[str]:
        """A name for each position, provided that every input has the same positions."""
        data = encoding.build(
            self.network,
            [Location(replace(site, across="mean"), self.variable)],
            {"examples": self.examples},
        )
        table = data.table
        if (
            not isinstance(table, TokenTable)
            or self.network.architecture.locate(site).view.stream != "main"
        ):
            raise InputError("This component's tokens are not those of a text. Give tokens=.")
        counts = np.array([row.length for row in table.rows])
        lengths = counts[np.stack([data.bases, data.sources[self.variable]])]
        if len(other := (lengths != lengths[0, 0]).any(0).nonzero()[0]):
            raise InputError(
                f"examples[0].base has {lengths[0, 0]} tokens, but examples[{other[0]}] has "
                f"{lengths[0, other[0]]} and {lengths[1, other[0]]} in its base and source, so "
                "positions do not line up. Use inputs of one length, or give tokens= as span "
                "names or as positions from the end, such as [-3, -2, -1]."
            )
        ids, tokenizer = (
            table.rows[data.bases[0]].fields["input_ids"],
            self.network.collator.tokenizer,
        )
        names = [
            repr(tokenizer.decode([token]))[1:-1].strip() if tokenizer else "" for token in ids
        ]
        return [f"{at} {name}".strip() for at, name in enumerate(names[: lengths[0, 0]])]

    def run(self, sites: list[list[Site]], axis: str, names: Sequence[str]) -> PatchGrid:
        """Patch each of `sites`, which has a row for each layer."""
        cells, agreements = [site for row in sites for site in row], dict[str, Agreement]()
        with self._executor(cells, self.examples, self.config) as executor:
            data, (pairs, sources) = executor.data, executor.data.splits.values()
            asked_first, self.metrics = self.metrics[0], executor.leading(self.metrics)
            counted = counted_pairs(data, pairs, *self.metrics)
            if self.method == "exact":
                scores, unpatched = self._exact(executor, cells)
            else:
                executor.restrict([()], together=False)  # nothing is swapped, so nothing is cached
                effects, unpatched = attribute(executor, cells, pairs, sources, self.metrics)
                scores = unpatched[:, :1] + effects
                agreements = self._agreements(cells, effects, pairs[counted], axis, names)
        flags = list(self._misleading(data, pairs, sites[0]))
        for flag in flags:
            warnings.warn(flag, stacklevel=3)
        examples, grids = Groups.of(data, pairs), {}
        for metric, own, before in zip(self.metrics, scores, unpatched, strict=True):
            agreement = agreements.get(metric.name)
            own_flags = nothing_to_restore(metric, *before[:, counted].double().mean(1).tolist())
            if metric.name == "accuracy" and AMONG_ANSWERS in grids:
                own_flags = iter(())  # the score among the answers tells what the model knows
            grids[metric.name] = PatchGrid(
                sites=sites,
                axis=axis,
                columns=list(names),
                metric=metric.name,
                scores=own.view(len(sites), -1, len(pairs)),
                base=0.0,
                source=0.0,
                plan=executor.plan,
                flags=[*flags, *own_flags, *(agreement.flags if agreement else ())],
                method=self.method,
                agreement=agreement,
                counted=None if counted.all() else torch.from_numpy(counted),
            )._on(examples, before)
        first = unpatched[self.metrics.index(asked_first)]
        return replace(grids[asked_first.name], metrics=grids)._on(examples, first)

    def _executor(
        self, cells: Sequence[Site], examples: Sequence[Example], config: ExecutionConfig
    ) -> AbstractContextManager[Executor]:
        """One whose second split has each example's source as a base."""
        alone = [replace(e, base=e.sources[self.variable], sources={}) for e in examples]
        splits = {"examples": examples, "the source of examples": alone}
        groups = [(Location(site, self.variable),) for site in cells]
        return Executor.open(self.network, splits, groups, config, self.metrics)

    def _exact(self, executor: Executor, cells: Sequence[Site]) -> tuple[Tensor, Tensor]:
        """The scores `[metrics, cells, examples]`, and those of the bases and of the sources."""
        patches = [swaps({Location(site, self.variable): None}) for site in cells]
        (pairs, sources), config = executor.data.splits.values(), executor.config
        # A metric that compares with the unedited model compares each source with its base.
        executor.references = np.arange(len(executor.data))
        executor.references[sources] = pairs

        def score(interventions: Sequence[Intervention], examples: Ints) -> Tensor:
            return executor.score(interventions, examples, *self.metrics, progress=False)

        unpatched = torch.cat([score([Intervention()], own) for own in (pairs, sources)], 1)
        scores = unpatched[:, :1].repeat(1, len(patches), 1)
        with tqdm(
            total=len(cells), desc="patching", unit="cell", disable=not config.progress
        ) as bar:
            for group in executor.runner.groups(patches, min(config.batch_size, len(pairs))):
                together = [patches[index] for index in group]
                by_token = {label_of(own.sites[0].token): own.sites[0] for own in together}
                idle = [_changes_nothing(executor, site, pairs) for site in by_token.values()]
                if len(live := pairs[~np.all(idle, 0)]):
                    scores[np.ix_(range(len(scores)), group, live)] = score(together, live)
                bar.update(len(group))
        return scores, unpatched

    def _agreements(
        self, cells: Sequence[Site], effects: Tensor, counted: Ints, axis: str, names: Sequence[str]
    ) -> dict[str, Agreement]:
        """For each metric, the check of `effects`. The first metric chooses the cells."""
        check = Check(counted, self.checked, self.seed)
        if not len(sample := check.sample):
            return {}
        places = check.choose(effects[0][:, counted].double().mean(1).numpy())
        chosen, examples = [cells[at] for at in places], [self.examples[at] for at in sample]
        with self._executor(chosen, examples, replace(self.config, progress=False)) as executor:
            scores, unpatched = self._exact(executor, chosen)
        titles = [
            f"layer {site.layer}, " * (site.layer is not None) + f"{axis} {names[at % len(names)]}"
            for at, site in zip(places, chosen, strict=True)
        ]
        approximate, exact = effects[:, places][..., sample], scores - unpatched[:, :1]
        return {
            metric.name: check.agreement(titles, own.mean(1).tolist(), true.mean(1).tolist())
            for metric, own, true in zip(self.metrics, approximate, exact, strict=True)
        }

    def _misleading(
        self, data: dataset.EncodedDataset, pairs: Ints, sites: list[Site]
    ) -> Iterator[str]:
        """What in the sites makes the grid's figures other than they seem."""
        if any(self._averages(data, pairs, site) for site in sites):
            yield (
                "Patching across='mean' gives every selected token the same value, which changes "
                "the output even where the source is the base. To see how much of each effect is "
                "due to that, patch each base from itself. To avoid it, patch single tokens."
            )

    def _averages(self, data: dataset.EncodedDataset, pairs: Ints, site: Site) -> bool:
        """Whether `site` may write one mean over several tokens of a base."""
        if site.across != "mean" or isinstance(site.token, int):
            return False
        stream = self.network.architecture.locate(site).view.stream
        if stream != "main" or not isinstance(data.table, TokenTable):
            return True
        rows = [data.table.rows[row] for row in data.bases[pairs]]
        return any(len(positions(site.token, row.length, row.spans, "")) > 1 for row in rows)


def _changes_nothing(executor: Executor, site: Site, examples: Ints) -> Bools:
    """Where a causal model's base and source are the same text, up to the site's last token."""
    data, cache, idle = executor.data, executor.runner.cache, np.zeros(len(examples), dtype=bool)
    if not (cache and cache.prefixes and isinstance(data.table, TokenTable)):
        return idle
    for at, example in enumerate(examples):
        rows = [data.table.rows[own[example]] for own in (data.bases, *data.sources.values())]
        here, there = (list(positions(site.token, r.length, r.spans, "")) for r in rows)
        stop, (base, source) = max(here) + 1, (row.fields for row in rows)
        is_same = all(base[name][:stop] == source[name][:stop] for name in base)
        idle[at] = here == there and is_same and (site.across != "mean" or len(here) == 1)
    return idle
