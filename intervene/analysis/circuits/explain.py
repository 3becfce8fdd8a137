"""From an alignment to the components that write and read its variables."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.circuits.answer_text import answer_text
from intervene.analysis.circuits.explanation import AxisEnds, Explanation
from intervene.analysis.circuits.nearest import Nearest, nearest_features, nearest_neurons
from intervene.analysis.circuits.stream import ResidualStream
from intervene.analysis.circuits.subspace_runs import SwapEntryPoint, SwappedBatch
from intervene.analysis.circuits.traces import Trace, TracedTokens
from intervene.analysis.features.check import require_autoencoder
from intervene.analysis.patching.pairs import (
    compares_labels,
    counted_pairs,
    differentiable,
    one_metric,
)
from intervene.architectures import Architecture
from intervene.architectures.network import network_of
from intervene.data import encoding
from intervene.data.examples import Example
from intervene.errors import InputError, SiteError
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.execution.executor import Executor
from intervene.hooks.core import Hook
from intervene.inputs.tables import TokenTable
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import SparseAutoencoder
from intervene.interventions.bases.basis import bind_all
from intervene.interventions.builtin import Swap
from intervene.metrics import Metric, MetricLike
from intervene.model import IntervenableModel
from intervene.results.agreement import Agreement, ExactPatchingSample, examples_to_check
from intervene.results.calls import recorded
from intervene.utils.activations import Ints

_OTHER_SEED = 7919  # so that the random subspace is not the one that a fit started from
_LISTED = 10  # tokens and examples at each end
_FOR_TOKENS = 16  # the examples over which the tokens' logits are averaged


@recorded
def explain(
    model: IntervenableModel,
    alignment: Alignment,
    examples: Iterable[Example],
    *,
    sae: SparseAutoencoder | None = None,
    metric: MetricLike | None = None,
    check: int | None = None,
    seed: int = 0,
    batch_size: int = 32,
    **options: Unpack[RunOptions],
) -> Explanation:
    """Find which heads and MLPs write each variable of an alignment, and which read it.

    It also lists the tokens that each variable's subspace promotes, and the prompts at its
    extremes, and the neurons nearest to it. The first three need a pre-norm transformer, as
    `patch_edges` does. For any other model, the result lacks them, and says why.

    Args:
        model: The wrapped model.
        alignment: The alignment, such as `fit.alignment`. A variable at several sites is swapped at
            each on its own, and the results are added.
        examples: As for `evaluate`. Each variable uses those that swap it and nothing else, less
            those whose label equals their `base_label`.
        sae: An autoencoder of the same activations, whose nearest features are listed.
        metric: One differentiable metric, for the readers. The default is `"logit_difference"` if
            every example has a `base_label`, and else `"probability"`.
        check: On how many examples the readers are compared with exact patching. The default is 8,
            and 0 is none.
        seed: Chooses those examples, and the random readers that are compared.
        batch_size: The most examples in one pass.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        The `writers`, `readers`, `tokens`, `examples`, `neurons` and `features` of each variable.
    """
    config = ExecutionConfig.of(explain, options, batch_size)
    if not isinstance(alignment, Alignment):
        raise InputError(
            f"alignment must be an iv.Alignment, such as fit.alignment, not a "
            f"{type(alignment).__name__}."
        )
    alignment._require_compatible(model)
    if sae is not None:
        require_autoencoder(sae, "sae")
    check_count = examples_to_check(check, seed)
    checked = encoding.checked_examples(examples, "examples")
    metric = differentiable(one_metric(metric, checked), at_base=False)
    swaps_one = np.array([len(example.sources) == 1 for example in checked])
    extremes: dict[str, AxisEnds] = {}
    traced: dict[str, _TracedVariable] = {}
    skipped: dict[str, str] = {}
    nearest: dict[str, dict[str, Nearest]] = {}
    with Executor.open(
        network_of(model),
        {"examples": checked},
        [alignment.locations],
        config,
        [metric],
        cache_activations=False,
    ) as executor:
        stream, stream_problem = None, ""
        try:
            stream = _checked_stream(executor)
        except SiteError as error:
            stream_problem = str(error)
        for name in alignment.variables:
            nearest[name] = _nearest_units(
                executor.network.architecture, alignment, name, sae, seed
            )
            swapping = executor.data.swapping(name, "examples")
            if not len(swapping):
                skipped[name] = "No example swaps it."
                continue
            variable = _Variable(executor, alignment, name, metric, swapping)
            extremes[name] = variable.extremes()
            if stream is None:
                skipped[name] = stream_problem
                continue
            swapping_alone = swapping[swaps_one[swapping]]
            try:
                traced[name] = variable.trace(stream, swapping_alone, check_count, seed)
            except _Untraceable as reason:
                skipped[name] = str(reason)
    return Explanation(
        metric=metric.name,
        writers={name: part.writers for name, part in traced.items()},
        readers={name: part.readers for name, part in traced.items()},
        effect={name: part.effect for name, part in traced.items()},
        count={name: part.count for name, part in traced.items()},
        left_out={name: part.left_out for name, part in traced.items()},
        agreement={name: part.agreement for name, part in traced.items() if part.agreement},
        tokens={name: part.tokens for name, part in traced.items() if part.tokens},
        examples=extremes,
        neurons={name: x["neurons"].cosines for name, x in nearest.items() if "neurons" in x},
        features={name: x["features"].cosines for name, x in nearest.items() if "features" in x},
        by_chance={
            name: {kind: units.by_chance for kind, units in by_kind.items()}
            for name, by_kind in nearest.items()
            if by_kind
        },
        skipped=skipped,
    )


def _nearest_units(
    architecture: Architecture,
    alignment: Alignment,
    name: str,
    sae: SparseAutoencoder | None,
    seed: int,
) -> dict[str, Nearest]:
    """The nearest `"neurons"` and `"features"` of a variable, at its sites with a true subspace."""
    subspaces = []
    for site, basis in alignment.items():
        columns = basis._columns(name) if basis.sizes.get(name) else None
        if columns is not None:
            subspaces.append((site, columns))
    if not subspaces:
        return {}
    nearest = {"neurons": nearest_neurons(architecture, subspaces, seed + _OTHER_SEED)}
    if sae is not None:
        nearest["features"] = nearest_features(sae, subspaces, seed + _OTHER_SEED)
    return nearest


def _checked_stream(executor: Executor) -> ResidualStream:
    batch = executor.hooked_batch(np.arange(1))
    stream = ResidualStream(executor.network, batch.base)
    base = Trace(stream, TracedTokens(), keeps_outputs=True)
    base.require_skippable(batch, batch.logits(base.hooks, overrides=base.overrides))
    return stream


class _Untraceable(Exception):
    """A variable has no writers or readers. The message says why."""


@dataclass(frozen=True, kw_only=True)
class _TracedVariable:
    """One variable's entries in the attributes of an `Explanation`."""

    writers: dict[str, float]
    readers: dict[str, float]
    effect: float
    count: int
    left_out: int
    agreement: Agreement | None
    tokens: AxisEnds | None


class _Variable:
    """One variable of the alignment, with a swap at each of its sites.

    Args:
        swapping: The examples that swap it.
    """

    def __init__(
        self, executor: Executor, alignment: Alignment, name: str, metric: Metric, swapping: Ints
    ) -> None:
        self._executor = executor
        self._data = executor.data
        self._name = name
        self._metric = metric
        self._swaps = [
            Swap(site, None, subspace=basis[name])
            for site, basis in alignment.items()
            if name in basis
        ]
        self._subspaces = bind_all(swap.subspace for swap in self._swaps)
        self._coordinates = self._coordinates_of(swapping)

    def extremes(self) -> AxisEnds:
        """The inputs at each end of the axis: their text if they have any, or else their names."""
        data, tokenizer = self._data, self._executor.network.collator.tokenizer
        example_with_base = _first_places(data.bases)
        example_with_source = _first_places(data.sources[self._name])
        by_text = {}
        for row, coordinate in self._coordinates.items():
            if tokenizer and isinstance(data.table, TokenTable):
                prompt = data.table.rows[row]
                text = tokenizer.decode(prompt.fields["input_ids"][: prompt.length])
            elif row in example_with_base:
                text = data.name(example_with_base[row], "base")
            else:
                text = data.name(example_with_source[row], variable=self._name)
            by_text[text] = coordinate
        ascending = sorted(by_text.items(), key=lambda pair: pair[1])
        count = min(_LISTED, math.ceil(len(ascending) / 2))
        return {"high": ascending[::-1][:count], "low": ascending[:count]}

    def trace(
        self, stream: ResidualStream, examples: Ints, check_count: int, seed: int
    ) -> _TracedVariable:
        """Its writers, readers and tokens, from the `examples` that swap it and nothing else."""
        data, graph = self._data, stream.graph
        if not len(examples):
            raise _Untraceable("No example swaps it alone.")
        if compares_labels(data, self._metric) and not data.changes[examples].any():
            raise _Untraceable("No example that swaps it alone has a label that changes.")
        try:
            entries = [SwapEntryPoint(stream, swap.site) for swap in self._swaps]
        except SiteError as error:
            raise _Untraceable(str(error)) from error
        counted = examples[counted_pairs(data, examples)]
        checker = ExactPatchingSample(counted, check_count, seed)

        writer_sums = torch.zeros(len(graph.writers), dtype=torch.float64)
        # The sample's sums are kept apart, for the comparison with exact patching.
        sample_sums = torch.zeros(len(graph.readers), dtype=torch.float64)
        other_sums = torch.zeros_like(sample_sums)
        effect = 0.0
        moves, weighted_changes = [], []
        for sums, part in ((sample_sums, checker.sample), (other_sums, checker.others)):
            for batch_examples, swapped in self._swapped_batches(stream, part):
                writer_sums += swapped.writers()
                sums += swapped.readers()
                effect += float((swapped.after - swapped.before).cpu().double().sum()) / len(
                    counted
                )
                moves.append(self._moves(batch_examples))
                weighted_changes.append(moves[-1] @ swapped.mean_change().float())
        if not writer_sums.sum():
            raise _Untraceable(
                "Its swap changes nothing, because each source has its base's value."
            )
        reader_sums = sample_sums + other_sums
        upstream = np.unique(
            np.concatenate([np.arange(len(graph.writers))[entry.writers] for entry in entries])
        )
        downstream = np.unique(np.concatenate([entry.readers for entry in entries]))

        agreement = None
        if len(checker.sample):
            chosen = downstream[checker.choose(reader_sums[downstream].numpy())]
            agreement = self._agreement(stream, checker, chosen, sample_sums)
        tokens = None
        typical_move = torch.cat(moves).square().mean().sqrt()
        if typical_move:
            # This is the stream's least-squares change for a typical move along the axis.
            direction = torch.stack(weighted_changes).sum(0) / len(counted) / typical_move
            tokens = self._promoted(stream, np.sort(counted)[:_FOR_TOKENS], direction)
        return _TracedVariable(
            writers=_ranked(graph.writers, upstream, writer_sums / writer_sums.sum()),
            readers=_ranked(graph.readers, downstream, reader_sums / len(counted)),
            effect=effect,
            count=len(counted),
            left_out=len(examples) - len(counted),
            agreement=agreement,
            tokens=tokens,
        )

    def _coordinates_of(self, examples: Ints) -> dict[int, float]:
        """The place along the variable's axis of each input of `examples`, by its row."""
        rows = np.union1d(self._data.bases[examples], self._data.sources[self._name][examples])
        size = self._executor.config.batch_size
        batches = (rows[start : start + size] for start in range(0, len(rows), size))
        features = torch.cat([self._features(batch) for batch in batches]).double()
        if not features.shape[1]:  # a learned mask or boundary may have kept no dimension
            return dict.fromkeys(rows.tolist(), 0.0)
        axis = torch.linalg.svd(features - features.mean(0), full_matrices=False).Vh[0]
        axis = axis * axis[axis.abs().argmax()].sign()  # so that one direction keeps its own sign
        return dict(zip(rows.tolist(), (features @ axis).tolist(), strict=True))

    def _features(self, rows: Ints) -> Tensor:
        """`[rows, features]`: those of all the variable's sites, averaged over their tokens."""
        parts = []
        for swap, subspace in zip(self._swaps, self._subspaces, strict=True):
            read = self._executor.activations(swap.site, rows)
            values = subspace.encode(read.values) if subspace else read.values
            parts.append(read.with_values(values).averaged().values[:, 0].cpu())
        return torch.cat(parts, 1)

    def _moves(self, examples: Ints) -> Tensor:
        """For each of `examples`, how far along the axis its source lies from its base."""
        bases, sources = self._data.bases[examples], self._data.sources[self._name][examples]
        return torch.tensor(
            [
                self._coordinates[source] - self._coordinates[base]
                for base, source in zip(bases, sources, strict=True)
            ]
        )

    def _swapped_batches(
        self, stream: ResidualStream, examples: Ints
    ) -> Iterator[tuple[Ints, SwappedBatch]]:
        """Yields the examples of a batch and that batch with a swap, once for each site."""
        batches = self._executor.hooked_batches(examples, "explaining", stream.bytes_per_token)
        for places, batch in batches:
            sources = batch.source(self._name)
            for swap, subspace in zip(self._swaps, self._subspaces, strict=True):
                swapped = SwappedBatch(stream, batch, self._metric, swap, subspace, sources)
                yield examples[places], swapped

    def _agreement(
        self, stream: ResidualStream, checker: ExactPatchingSample, readers: Ints, sums: Tensor
    ) -> Agreement:
        """Compare exact patching of `readers` with the `sums` of the estimates over the sample."""
        exact_sums = np.zeros(len(readers))
        for _, swapped in self._swapped_batches(stream, checker.sample):
            exact_sums += [swapped.exact(reader) for reader in readers]
        return checker.agreement(
            [stream.graph.readers[reader] for reader in readers],
            (sums[readers] / len(checker.sample)).tolist(),
            (exact_sums / len(checker.sample)).tolist(),
        )

    def _promoted(self, stream: ResidualStream, examples: Ints, direction: Tensor) -> AxisEnds:
        """The logits that gain and lose most when `direction` is added after the last block."""
        forwards = Hook(stream.end, partial(TracedTokens().add, 0.5 * direction))
        backwards = Hook(stream.end, partial(TracedTokens().add, -0.5 * direction))
        by_batch = []
        for _, batch in self._executor.hooked_batches(examples, "tokens", stream.bytes_per_token):
            difference = batch.logits([forwards]).float() - batch.logits([backwards]).float()
            by_batch.append(difference.reshape(-1, difference.shape[-1]).cpu())
        gains = torch.cat(by_batch).nan_to_num().mean(0)
        gains = gains - gains.mean()
        return {"high": self._largest_gains(gains), "low": self._largest_gains(-gains)}

    def _largest_gains(self, gains: Tensor) -> list[tuple[str, float]]:
        top = gains.topk(min(_LISTED, len(gains)))
        return [
            (answer_text(self._executor.network, [output]), gain)
            for gain, output in zip(top.values.tolist(), top.indices.tolist(), strict=True)
            if gain > 0
        ]


def _first_places(rows: Ints) -> dict[int, int]:
    """Where each distinct entry of `rows` first occurs."""
    distinct, places = np.unique(rows, return_index=True)
    return dict(zip(distinct.tolist(), places.tolist(), strict=True))


def _ranked(names: Sequence[str], places: Ints, scores: Tensor) -> dict[str, float]:
    """The `scores` at `places` by their names, the largest in size first."""
    pairs = zip((names[place] for place in places), scores[places].tolist(), strict=True)
    return dict(sorted(pairs, key=lambda pair: -abs(pair[1])))
