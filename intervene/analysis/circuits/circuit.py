"""Circuits: sets of edges, with their scores."""

import contextlib
import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict
from numbers import Real
from typing import TYPE_CHECKING, Any, Self, Unpack

import torch
from torch import Tensor

from intervene.analysis.circuits import diagram, faithfulness
from intervene.analysis.circuits.edge_runs import EdgeRuns, examples_for
from intervene.analysis.circuits.faithfulness import Faithfulness, FaithfulnessCurve
from intervene.analysis.circuits.graph import Edge
from intervene.analysis.patching.pairs import one_metric, pairs_in_words
from intervene.architectures.network import network_of
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.metrics import METRICS, Metric, MetricLike
from intervene.model import IntervenableModel
from intervene.results.agreement import Agreement
from intervene.results.base import AnalysisResult
from intervene.results.calls import recorded
from intervene.results.flags import Flag, Flags
from intervene.results.tables import Table
from intervene.saving.identity import Identity, identity_of
from intervene.saving.pretrained import Pretrained
from intervene.utils.indexing import whole_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PRINTED = 10


class Circuit(AnalysisResult, Pretrained):
    """A set of a model's edges: the hypothesis that they alone produce a behaviour.

    `patch_edges` gives the circuit of all edges with their scores, `top` cuts that down, and
    `evaluate` tests the result. Iterating gives the edges' names, the largest score first. A
    circuit from `patch_edges` refuses a model of another shape, also after it is saved and loaded.

    Args:
        edges: Their names, or a mapping from names to scores. The nodes are `input`, heads such as
            `a9.h6`, MLPs such as `m0`, and `logits`. An edge into a head ends in `<q>`, `<k>` or
            `<v>`.
        ablation: For examples with no sources, what the other edges get: `"mean"` or `"zero"`.

    Attributes:
        scores: The score of each edge, the largest in size first. Empty if they have none.
        method: How `patch_edges` got the scores. This and the next five are otherwise `None`.
        metric: The name of what it measured.
        base: That metric's mean on the bases, with no patch.
        source: Its mean on the sources.
        count: The number of pairs behind those means and the scores.
        agreement: For EAP and EAP-IG, how well some scores agree with exact patching.
        gradient: For those two, `"plain"` or `"relp"`.
        ablation: `"mean"` or `"zero"`, if the edges were ablated and not patched from sources.
            `source` is then the metric with every edge ablated. `evaluate` and `curve` follow it.
        left_out: The number of pairs that do not count, because their label stays.
        flags: Reasons to doubt the scores, in plain words.

    Example:
        >>> circuit = iv.Circuit({"input->m0": 0.5, "m0->logits": -2.0, "a0.h1->a1.h0<k>": 0.1})
        >>> list(circuit.top(2)), circuit.pruned().nodes
        (['m0->logits', 'input->m0'], ['input', 'm0', 'logits'])
    """

    _saved_kind = "circuit"
    flags: Flags

    def __init__(
        self, edges: Iterable[str] | Mapping[str, float], *, ablation: str | None = None
    ) -> None:
        if isinstance(edges, str) or not isinstance(edges, Iterable):
            raise InputError(f"edges must be a list of names, as in ['m0->logits']: {edges!r:.60}")
        names = list(edges)
        for name in names:
            Edge.named(name)  # this raises for a malformed name
        self.scores: dict[str, float] = {}
        if isinstance(edges, Mapping):
            for name, score in edges.items():
                if not isinstance(score, float | Real) or not math.isfinite(score):
                    raise InputError(f"The score of {name} must be a number, not {score!r:.60}.")
            names.sort(key=lambda name: -abs(edges[name]))
            self.scores = {name: float(edges[name]) for name in names}
        self._edges = dict.fromkeys(names)
        self.method: str | None = None
        self.gradient: str | None = None
        self.ablation = ablation
        self.metric = None
        self.base: float | None = None
        self.source: float | None = None
        self.count: int | None = None
        self.left_out = 0
        self.agreement: Agreement | None = None
        self.flags = Flags()
        self._metric: Metric | None = None
        self._made_for: Identity | None = None

    def __len__(self) -> int:
        return len(self._edges)

    def __iter__(self) -> Iterator[str]:
        return iter(self._edges)

    def __contains__(self, name: object) -> bool:
        return name in self._edges

    @property
    def nodes(self) -> list[str]:
        """The nodes that its edges join, in the order of a forward pass."""
        return diagram.nodes_in_order(Edge.named(name) for name in self)

    def top(self, count: int, *, signed: bool = False) -> Self:
        """Keep the edges with the largest scores.

        Args:
            count: How many.
            signed: Whether to rank by how far an edge's patch moves the metric from `base` towards
                `source`, so that edges that work against the behaviour come last. By default, only
                the size counts. For scores from elsewhere, first set `base` and `source`.

        Returns:
            A circuit of those edges.
        """
        count = whole_number(count, "count", minimum=0)
        self._require_scores()
        direction = self._direction() if signed else 0
        if direction is None:
            raise InputError(
                "These scores did not come from patch_edges, so it is not known which sign helps "
                "the behaviour. Set the circuit's base and source to the metric's means on the "
                "bases and on the sources, or leave out signed=True."
            )
        return self._only(self._ranked(direction)[:count])

    def pruned(self) -> Self:
        """Drop the edges that lie on no path from the input to the logits. They change nothing.

        Returns:
            A circuit of the others.
        """
        edges = {name: Edge.named(name) for name in self}
        in_order = sorted(edges.values(), key=lambda edge: diagram.position(edge.node))
        fed_by_input = {"input"}
        for edge in in_order:
            if edge.writer in fed_by_input:
                fed_by_input.add(edge.node)
        feeding_logits = {"logits"}
        for edge in reversed(in_order):
            if edge.node in feeding_logits:
                feeding_logits.add(edge.writer)
        return self._only(
            name
            for name, edge in edges.items()
            if edge.writer in fed_by_input and edge.node in feeding_logits
        )

    @recorded
    def evaluate(
        self,
        model: IntervenableModel,
        examples: Iterable[Example],
        *,
        metric: MetricLike | None = None,
        seed: int = 0,
        batch_size: int = 32,
        **options: Unpack[RunOptions],
    ) -> Faithfulness:
        """Run the model on the bases, with every edge outside the circuit patched or ablated.

        Args:
            model: The wrapped model.
            examples: As for `patch_edges`. Use other ones than the circuit was found on.
            metric: One metric. The default is the one that scored the edges.
            seed: Chooses the random edges of the control.
            batch_size: The most examples in one pass.
            **options: The run options: `replay`, `cache`, `budget` and `progress`.

        Returns:
            The circuit's faithfulness, beside that of as many random edges.
        """
        seed = whole_number(seed, "seed", minimum=0)
        config = ExecutionConfig.of(self.evaluate, options, batch_size)
        with self._runs(model, examples, metric, config) as runs:
            return faithfulness.of_circuit(runs, runs.graph.places(self), seed)

    @recorded
    def curve(
        self,
        model: IntervenableModel,
        examples: Iterable[Example],
        *,
        metric: MetricLike | None = None,
        seed: int = 0,
        batch_size: int = 32,
        **options: Unpack[RunOptions],
    ) -> FaithfulnessCurve:
        """Evaluate the top 0.1% to 100% of the edges, as MIB does. Every edge needs a score.

        For scores from elsewhere, exact patching of the largest shows which sign helps.

        Args:
            model: The wrapped model.
            examples: As for `evaluate`.
            metric: One metric. The default is the one that scored the edges.
            seed: Chooses the random edges of the control.
            batch_size: The most examples in one pass.
            **options: The run options: `replay`, `cache`, `budget` and `progress`.

        Returns:
            The faithfulness at each size, with the areas `cpr` and `cmd`.
        """
        self._require_scores()
        seed = whole_number(seed, "seed", minimum=0)
        config = ExecutionConfig.of(self.curve, options, batch_size)
        with self._runs(model, examples, metric, config) as runs:
            by_size = runs.graph.places(self)
            total = runs.graph.exists.sum()
            if len(self) != total:
                raise InputError(
                    f"The curve ranks all {total:,} edges of the model, and this circuit has "
                    f"{len(self):,}. Call it on what patch_edges gives, before top()."
                )
            direction = self._direction()
            if direction is None:
                direction = faithfulness.helpful_sign(runs, by_size, list(self.scores.values()))
            signed = runs.graph.places(self._ranked(direction))
            return faithfulness.curve(runs, by_size, signed, seed)

    def plot(self, *, edges: int = 50, ax: "Axes | None" = None) -> "Figure":
        """Draw the circuit, with the input at the bottom and the logits at the top.

        Args:
            edges: The most edges to draw. Those with the largest scores are chosen.
            ax: Axes to draw on. The default is a new figure.

        Returns:
            The figure.
        """
        shown = list(self)[: whole_number(edges, "edges", minimum=1)]
        if not shown:
            raise InputError("The circuit has no edges to draw.")
        title = f"{len(self):,} edges"
        if len(shown) < len(self):
            title = f"{len(shown)} of {title}"
        if self.method:
            title += f", by {self.method}"
        scores = {name: self.scores.get(name) for name in shown}
        return diagram.draw(scores, title, (self.metric or "score").replace("_", " "), ax)

    @property
    def rows(self) -> list[dict[str, Any]]:
        """For each `edge`, the nodes `from` and `to`, a head's `input`, and `score` or `value`."""
        rows = []
        for name in self:
            writer, node, head_input = Edge.named(name)
            score = self.scores.get(name)
            row = {"edge": name, "from": writer, "to": node, "input": head_input, "score": score}
            rows.append(row | {"value": score, "low": None, "high": None})
        return rows

    def _to_saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        content = {
            "method": self.method,
            "gradient": self.gradient,
            "ablation": self.ablation,
            "base": self.base,
            "source": self.source,
            "edges": list(self),
            "agreement": asdict(self.agreement) if self.agreement else None,
            "count": self.count,
            "left_out": self.left_out,
            "flags": list(self.flags),
            "flag_names": [flag.name for flag in self.flags],
            # The saved form calls the metric a measure.
            "measure": self.metric,
            "is_built_in_measure": METRICS.get(self.metric or "") is self._metric,
        }
        return content, {"scores": torch.tensor(list(self.scores.values()), dtype=torch.float64)}

    @classmethod
    def _from_saved(cls, content: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        names, scores = content["edges"], tensors["scores"].tolist()
        circuit = cls(dict(zip(names, scores, strict=True)) if scores else names)
        circuit.method = content["method"]
        # In formats 1 and 2, every estimate is from the plain gradient and from sources.
        is_estimate = circuit.method in ("eap", "eap-ig")
        circuit.gradient = content.get("gradient", "plain" if is_estimate else None)
        circuit.ablation = content.get("ablation")
        circuit.base, circuit.source = content["base"], content["source"]
        circuit.metric = content["measure"]
        if content["is_built_in_measure"]:
            circuit._metric = METRICS.get(content["measure"])
        if content["agreement"]:
            circuit.agreement = Agreement(**content["agreement"])
        # Some saves of format 2 lack the counts of pairs and the names of the flags.
        circuit.count = content.get("count")
        circuit.left_out = content.get("left_out", 0)
        flag_names = content.get("flag_names", ["" for _ in content["flags"]])
        circuit.flags = Flags(map(Flag, content["flags"], flag_names))
        return circuit

    def _card_lines(self) -> list[str]:
        return repr(self).splitlines()

    def _card_example(self) -> str:
        if self._needs_metric:
            return "print(loaded.evaluate(model, examples, metric=metric))"
        return "print(loaded.evaluate(model, examples))"

    @property
    def _needs_metric(self) -> bool:
        """Whether a user's own metric scored the edges. A save cannot hold such a metric."""
        if not self.metric:
            return False
        return self._metric is None or self._metric is not METRICS.get(self.metric)

    def _require_scores(self) -> None:
        if len(self.scores) < len(self):
            raise InputError("These edges have no scores to rank. iv.patch_edges gives them some.")

    def _direction(self) -> int | None:
        """The sign of the scores that help. It is 0 if only size counts, and `None` if unknown."""
        if self.base is not None and self.source is not None:
            return -1 if self.source < self.base else 1
        scores = self.scores.values()
        has_both_signs = min(scores, default=0) < 0 < max(scores, default=0)
        return None if has_both_signs else 0

    def _ranked(self, direction: int) -> list[str]:
        """The edges by score times `direction`, the highest first. With 0 they stay by size."""
        return sorted(self, key=lambda name: -direction * self.scores[name])

    def _only(self, names: Iterable[str]) -> Self:
        """A copy with only the edges `names`, which keep their order here."""
        kept = set(names)
        smaller = copy.copy(self)
        smaller._edges = {name: None for name in self if name in kept}
        smaller.scores = {name: score for name, score in self.scores.items() if name in kept}
        return smaller

    def _runs(
        self,
        model: IntervenableModel,
        examples: Iterable[Example],
        metric: MetricLike | None,
        config: ExecutionConfig,
    ) -> contextlib.AbstractContextManager[EdgeRuns]:
        if self._made_for is not None:
            self._made_for.require(identity_of(model), "This circuit")
        if metric is None and self.metric and self._metric is None:
            raise InputError(
                f"These edges were scored by {self.metric}, a metric of your own, which a save "
                "does not hold. Pass it again as metric=."
            )
        pairs = examples_for(examples, self.ablation)
        metric = one_metric(self._metric if metric is None else metric, pairs)
        return EdgeRuns.open(network_of(model), pairs, self.ablation, metric, config)

    def _summary(self) -> list[str]:
        summary = f"A circuit of {len(self):,} edges."
        if self.metric:
            start = f"On {pairs_in_words(self.count, self.left_out)}, the" if self.count else "The"
            without, edited = "on the sources", "patched"
            if self.ablation:
                without, edited = "with no edges", f"{self.ablation}-ablated"
            method = f"{self.method} with RelP" if self.gradient == "relp" else self.method
            summary += (
                f" {start} {self.metric.replace('_', ' ')} is {self.base:.4g} on the bases and "
                f"{self.source:.4g} {without}. Its change when an edge is {edited}, by {method}:"
            )
        return [summary]

    def _table(self) -> Table:
        shown = list(self)[:_PRINTED]
        if not self.scores:
            return Table(["edge"], [[name] for name in shown])
        return Table(["edge", "score"], [[name, f"{self.scores[name]:+.4g}"] for name in shown])

    def _notes(self) -> list[str]:
        notes = [f"{len(self) - _PRINTED:,} more are in .rows."] if len(self) > _PRINTED else []
        if self.agreement:
            notes.append(str(self.agreement))
        return notes
