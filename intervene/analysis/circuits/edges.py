"""Edge patching: the effect of each edge, exactly or by attribution."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.circuits.circuit import Circuit
from intervene.analysis.circuits.edge_runs import EdgeRuns, examples_for
from intervene.analysis.circuits.faithfulness import metric_flags
from intervene.analysis.circuits.graph import Graph
from intervene.analysis.patching.pairs import differentiable, one_metric, require_method
from intervene.architectures.network import network_of
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.metrics import MetricLike
from intervene.model import IntervenableModel
from intervene.results.agreement import (
    Agreement,
    ExactPatchingSample,
    examples_to_check,
    with_gradient,
    with_sums,
)
from intervene.results.calls import recorded
from intervene.utils.activations import Bools, Ints
from intervene.utils.indexing import whole_number
from intervene.utils.warn import warn

_DEFAULT_STEPS = 5
_DEFAULT_GRADIENTS = {"eap-ig": "plain", "eap": "relp", "exact": None}


@recorded
def patch_edges(
    model: IntervenableModel,
    examples: Iterable[Example],
    *,
    method: str | None = None,
    gradient: str | None = None,
    ablation: str | None = None,
    edges: Iterable[str] | None = None,
    metric: MetricLike | None = None,
    steps: int | None = None,
    check: int | None = None,
    seed: int = 0,
    batch_size: int = 32,
    **options: Unpack[RunOptions],
) -> Circuit:
    """Find which connections between heads and MLPs carry the answer.

    In a pre-norm transformer, each head and MLP reads the sum of all earlier outputs. An edge is
    one term of one such sum: `"m0->a5.h5<k>"` is the output of the first MLP, as the keys of head 5
    in layer 5 see it. Its score is the change in the metric when that term alone takes its value
    on the source, at every token.

    Args:
        model: The wrapped model.
        examples: Each has one source, with as many tokens as its base. Labels are as for
            `patch_heads`, and a pair whose two labels are equal is left out.
        method: `"exact"` runs the model once for each edge (path patching). `"eap"` estimates all
            edges from the gradient at the base. `"eap-ig"` averages that gradient over `steps`
            inputs between the source and the base, which gives more faithful circuits. It is the
            default, but `"eap"` is for an ablation.
        gradient: `"relp"` or `"plain"`, as for `patch`. The default is `"relp"` for `"eap"`, and
            `"plain"` for `"eap-ig"`.
        ablation: With `"zero"` or `"mean"`, an edge takes that value in place of the source's, so
            the examples need no source. The mean is over every token of the bases.
        edges: The names of the edges to score, or a `Circuit`. The default is all.
        metric: One metric, as for `evaluate`. The default is `"logit_difference"` if every example
            has a `base_label`, and else `"probability"`.
        steps: For `"eap-ig"`, the number of gradients. The default is 5.
        check: On how many examples an estimate compares itself with exact patching. The default is
            8, and 0 is none.
        seed: Chooses those examples, and the random edges that are compared.
        batch_size: The most examples in one pass.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        The edges with their scores, largest first. `.top(200)` is a circuit to test.
    """
    config = ExecutionConfig.of(patch_edges, options, batch_size)
    if method is None:
        method = "eap-ig" if ablation is None else "eap"
    require_method(method, list(_DEFAULT_GRADIENTS))
    if ablation is not None and method == "eap-ig":
        raise InputError("EAP-IG starts from a source's embeddings. Use method='eap' to ablate.")
    config = with_gradient(config, gradient, _DEFAULT_GRADIENTS[method])
    step_count = _DEFAULT_STEPS if steps is None else whole_number(steps, "steps", minimum=1)
    if steps is not None and method != "eap-ig":
        warn(f"steps={steps} has no effect: only method='eap-ig' has steps.")
    check_count = examples_to_check(check, seed, is_exact=method == "exact")
    network = network_of(model)
    names = None if edges is None else list(Circuit(edges))
    if names == []:
        raise InputError("edges is empty. Leave it out to score every edge.")
    pairs = examples_for(examples, ablation)
    metric = one_metric(metric, pairs)
    if method != "exact":
        metric = differentiable(metric, at_base=method == "eap")
    agreement = None
    with EdgeRuns.open(network, pairs, ablation, metric, config) as runs:
        graph = runs.graph
        counted = runs.examples[runs.counted]
        readers, writers = graph.exists.nonzero() if names is None else graph.places(names)
        if method == "exact":
            scores, unpatched = _exact(runs, list(readers), list(writers), counted)
        else:
            checker = ExactPatchingSample(counted, check_count, seed)
            scores, unpatched, agreement = _estimated(
                runs, readers, writers, checker, step_count if method == "eap-ig" else None
            )
    circuit = Circuit(dict(zip(graph.names(readers, writers), scores.tolist(), strict=True)))
    circuit.base, circuit.source = unpatched.mean(1).tolist()
    circuit.count = len(counted)
    circuit.left_out = len(pairs) - len(counted)
    circuit.method = method
    circuit.gradient = None if method == "exact" else config.gradient
    circuit.ablation = ablation
    circuit.metric = metric.name
    circuit.agreement = agreement
    circuit.flags = metric_flags(runs, unpatched)
    if agreement:
        circuit.flags += agreement.flags
    circuit._metric = metric
    circuit._made_for = network.architecture.identity
    return circuit


@dataclass(frozen=True)
class _Masks:
    """A mask for each set of edges, made only when it is needed."""

    graph: Graph
    readers: Sequence[Ints]
    writers: Sequence[Ints]

    def __iter__(self) -> Iterator[Bools]:
        return map(self.graph.mask, self.readers, self.writers)


def _exact(
    runs: EdgeRuns, readers: Sequence[Ints], writers: Sequence[Ints], examples: Ints
) -> tuple[Tensor, Tensor]:
    """Each set's mean effect, and the metric `[2, examples]` on the bases and the sources."""
    scores = runs.exact(_Masks(runs.graph, readers, writers), examples, len(readers))
    unpatched, patched = scores[:2], scores[2:]
    return (patched - unpatched[0]).mean(1), unpatched


def _estimated(
    runs: EdgeRuns, readers: Ints, writers: Ints, checker: ExactPatchingSample, steps: int | None
) -> tuple[Tensor, Tensor, Agreement | None]:
    """The same by EAP-IG with `steps`, or else by EAP, and the check against exact patching."""
    sample_sums, sample_unpatched = runs.estimated(checker.sample, steps)
    other_sums, other_unpatched = runs.estimated(checker.others, steps)
    unpatched = torch.cat([sample_unpatched, other_unpatched], 1)
    scores = (sample_sums + other_sums)[readers, writers] / unpatched.shape[1]
    if not len(checker.sample):
        return scores, unpatched, None
    estimates = (sample_sums[readers, writers] / len(checker.sample)).numpy()

    def exact(sets: Sequence[Ints]) -> list[float]:
        ends = [readers[edges] for edges in sets], [writers[edges] for edges in sets]
        return _exact(runs, *ends, checker.sample)[0].tolist()

    def name_of(edge: int) -> str:
        return runs.graph.names(readers[[edge]], writers[[edge]])[0]

    chosen = checker.choose(scores.numpy())
    names = [name_of(edge) for edge in chosen]
    agreement = checker.agreement(names, estimates[chosen].tolist(), exact(list(chosen[:, None])))
    by_node = {
        f"every edge from {node}": np.flatnonzero(writers == writer)
        for writer, node in enumerate(runs.graph.writers)
    }
    return scores, unpatched, with_sums(agreement, by_node, estimates, exact, name_of)
