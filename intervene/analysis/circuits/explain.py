"""From an alignment to the components that write and read its variables."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.circuits.explanation import Ends, Explanation
from intervene.analysis.circuits.stream import ResidualStream
from intervene.analysis.circuits.subspace_runs import Entry, SwappedBatch
from intervene.analysis.circuits.traces import Tokens, Trace
from intervene.analysis.patching.pairs import (
    compares_labels,
    counted_pairs,
    differentiable,
    one_metric,
)
from intervene.architectures.network import network_of
from intervene.data import encoding
from intervene.data.examples import Example
from intervene.data.labels import class_names
from intervene.errors import InputError, SiteError
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.execution.executor import Executor
from intervene.hooks.core import Hook
from intervene.inputs.tables import TokenTable
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases.basis import bind_all
from intervene.interventions.builtin import Swap
from intervene.metrics import Metric, MetricLike
from intervene.model import IntervenableModel
from intervene.results.agreement import ExactPatchingSample, examples_to_check
from intervene.utils.activations import Ints

_LISTED = 10  # tokens and examples at each end
_FOR_TOKENS = 16  # the examples over which the tokens' logits are averaged


def explain(
    model: IntervenableModel,
    alignment: Alignment,
    examples: Iterable[Example],
    *,
    metric: MetricLike | None = None,
    check: int | None = None,
    seed: int = 0,
    batch_size: int = 32,
    **options: Unpack[RunOptions],
) -> Explanation:
    """Find which heads and MLPs write each variable of an alignment, and which read it.

    It also lists the tokens that each variable's subspace promotes, and the prompts at its
    extremes. The first three need a pre-norm transformer, as `patch_edges` does. For any other
    model, the result has only the prompts, and says why.

    Args:
        model: The wrapped model.
        alignment: The alignment, such as `fit.alignment`. A variable at several sites is swapped at
            each on its own, and the results are added.
        examples: As for `evaluate`. Each variable uses those that swap it and nothing else, less
            those whose label equals their `base_label`.
        metric: One differentiable metric, for the readers. The default is `"logit_difference"` if
            every example has a `base_label`, and else `"probability"`.
        check: On how many examples the readers are compared with exact patching. The default is 8,
            and 0 is none.
        seed: Chooses those examples, and the random readers that are compared.
        batch_size: The most examples in one pass.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        The `writers`, `readers`, `tokens` and `examples` of each variable.
    """
    config = ExecutionConfig.of(explain, options, batch_size)
    if not isinstance(alignment, Alignment):
        raise InputError(
            f"alignment must be an iv.Alignment, such as fit.alignment, not a "
            f"{type(alignment).__name__}."
        )
    alignment._require_compatible(model)
    checked = examples_to_check(check, seed)
    given = encoding.checked_examples(examples, "examples")
    metric = differentiable(one_metric(metric, given), at_base=False)
    result = Explanation(metric=metric.name)
    splits, groups = {"examples": given}, [alignment.locations]
    with Executor.open(
        network_of(model), splits, groups, config, [metric], cache_activations=False
    ) as executor:
        stream, problem = None, ""
        try:
            stream = _checked_stream(executor)
        except SiteError as error:
            problem = str(error)
        for name in alignment.variables:
            variable = _Variable(executor, alignment, name, metric)
            if not len(swapping := executor.data.swapping(name, "examples")):
                result.skipped[name] = "No example swaps it."
                continue
            coordinates = variable.coordinates(swapping)
            result.examples[name] = variable.extremes(coordinates)
            alone = np.array([at for at in swapping if len(given[at].sources) == 1], dtype=np.int64)
            if stream is None or not len(alone):
                result.skipped[name] = problem or "No example swaps it alone."
                continue
            if compares_labels(executor.data, metric) and not executor.data.changes[alone].any():
                result.skipped[name] = "No example that swaps it alone has a label that changes."
                continue
            counted = alone[counted_pairs(executor.data, alone)]
            if reason := variable.trace(
                stream, ExactPatchingSample(counted, checked, seed), coordinates, result
            ):
                result.skipped[name] = reason
            else:
                result.count[name], result.left_out[name] = len(counted), len(alone) - len(counted)
    return result


def _checked_stream(executor: Executor) -> ResidualStream:
    batch = executor.hooked_batch(np.arange(1))
    stream = ResidualStream(executor.network, batch.base)
    base = Trace(stream, Tokens(), keeps_outputs=True)
    base.require_skippable(batch, batch.logits(base.hooks, overrides=base.overrides))
    return stream


class _Variable:
    """One variable of the alignment, with a swap at each of its sites."""

    def __init__(self, executor: Executor, alignment: Alignment, name: str, metric: Metric) -> None:
        self._executor, self._data, self._name, self._metric = executor, executor.data, name, metric
        self._swaps = [
            Swap(site, None, subspace=own[name]) for site, own in alignment.items() if name in own
        ]
        self._subspaces = bind_all(swap.subspace for swap in self._swaps)

    def coordinates(self, examples: Ints) -> dict[int, float]:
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

    def extremes(self, coordinates: dict[int, float]) -> Ends:
        """The inputs at each end of the axis, as text where they are."""
        data, tokenizer, found = self._data, self._executor.network.collator.tokenizer, {}
        as_base, as_source = _first_places(data.bases), _first_places(data.sources[self._name])
        for row, value in coordinates.items():
            if tokenizer and isinstance(data.table, TokenTable):
                own = data.table.rows[row]
                found[tokenizer.decode(own.fields["input_ids"][: own.length])] = value
            elif row in as_base:
                found[data.name(as_base[row], "base")] = value
            else:
                found[data.name(as_source[row], variable=self._name)] = value
        ranked, count = sorted(found.items(), key=lambda x: x[1]), min(_LISTED, -(-len(found) // 2))
        return {"high": ranked[::-1][:count], "low": ranked[:count]}

    def trace(
        self,
        stream: ResidualStream,
        check: ExactPatchingSample,
        coordinates: dict[int, float],
        result: Explanation,
    ) -> str | None:
        """Add the writers, readers and tokens to `result`, or say why there are none."""
        try:
            entries = [Entry(stream, swap.site) for swap in self._swaps]
        except SiteError as error:
            return str(error)
        data, graph, name = self._data, stream.graph, self._name
        count, effect = len(check.sample) + len(check.others), 0.0
        writers = torch.zeros(len(graph.writers), dtype=torch.float64)
        readers = torch.zeros(
            2, len(graph.readers), dtype=torch.float64
        )  # the sample's, the rest's
        along, moves = [], []
        for totals, examples in zip(readers, (check.sample, check.others), strict=True):
            for own, swapped in self._swapped(stream, examples):
                writers += swapped.writers()
                totals += swapped.readers()
                effect += float((swapped.after - swapped.before).double().sum()) / count
                pairs = zip(data.bases[own], data.sources[name][own], strict=True)
                moves.append(torch.tensor([coordinates[s] - coordinates[b] for b, s in pairs]))
                along.append(moves[-1] @ swapped.mean_change().float())
        if not writers.sum():
            return "Its swap changes nothing, because each source has its base's value."
        upstream = np.unique(np.concatenate([np.arange(len(writers))[x.writers] for x in entries]))
        downstream = np.unique(np.concatenate([entry.readers for entry in entries]))
        result.writers[name] = _ranked(graph.writers, upstream, writers / writers.sum())
        result.readers[name] = _ranked(graph.readers, downstream, readers.sum(0) / count)
        result.effect[name] = effect
        if len(check.sample):
            chosen = downstream[check.choose(readers.sum(0)[downstream].numpy())]
            sums = [
                [own.exact(at) for at in chosen] for _, own in self._swapped(stream, check.sample)
            ]
            result.agreement[name] = check.agreement(
                [graph.readers[at] for at in chosen],
                (readers[0, chosen] / len(check.sample)).tolist(),
                (np.sum(sums, axis=0) / len(check.sample)).tolist(),
            )
        # The least-squares change in the stream for a move along the axis, times the typical move.
        if typical := torch.cat(moves).square().mean().sqrt():
            direction = torch.stack(along).sum(0) / count / typical
            examples = np.append(check.sample, check.others)
            result.tokens[name] = self._promoted(stream, np.sort(examples)[:_FOR_TOKENS], direction)
        return None

    def _swapped(
        self, stream: ResidualStream, examples: Ints
    ) -> Iterator[tuple[Ints, SwappedBatch]]:
        batches = self._executor.hooked_batches(examples, "explaining", stream.bytes_per_token)
        for places, batch in batches:
            sources = batch.source(self._name)
            for swap, subspace in zip(self._swaps, self._subspaces, strict=True):
                yield (
                    examples[places],
                    SwappedBatch(stream, batch, self._metric, swap, subspace, sources),
                )

    def _promoted(self, stream: ResidualStream, examples: Ints, direction: Tensor) -> Ends:
        """The logits that gain and lose most when `direction` is added after the last block."""
        network, end = self._executor.network, stream.blocks[-1].points["block_output"]
        parts = []
        for _, batch in self._executor.hooked_batches(examples, "tokens", stream.bytes_per_token):
            up, down = (
                batch.logits([Hook(end, partial(Tokens().add, sign * direction))])
                for sign in (0.5, -0.5)
            )
            parts.append((up.float() - down.float()).reshape(-1, up.shape[-1]).cpu())
        gains = torch.cat(parts).nan_to_num().mean(0)
        gains, classes = gains - gains.mean(), class_names(network)
        architecture, tokenizer = network.architecture, network.collator.tokenizer

        def spelled(at: int) -> str:
            if architecture.language_head is None and not architecture.is_masked_lm:
                return classes.get(at, str(at))
            return str(tokenizer.decode([at]) if tokenizer else at)

        def largest(values: Tensor) -> list[tuple[str, float]]:
            top = values.topk(min(_LISTED, len(values)))
            return [
                (spelled(at), gain)
                for gain, at in zip(top.values.tolist(), top.indices.tolist(), strict=True)
                if gain > 0
            ]

        return {"high": largest(gains), "low": largest(-gains)}


def _first_places(rows: Ints) -> dict[int, int]:
    distinct, places = np.unique(rows, return_index=True)
    return dict(zip(distinct.tolist(), places.tolist(), strict=True))


def _ranked(names: Sequence[str], places: Ints, scores: Tensor) -> dict[str, float]:
    pairs = zip((names[at] for at in places), scores[places].tolist(), strict=True)
    return dict(sorted(pairs, key=lambda pair: -abs(pair[1])))
