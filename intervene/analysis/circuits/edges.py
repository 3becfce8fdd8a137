"""Edge patching: the effect of each edge, exactly or by attribution."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Unpack

import torch
from torch import Tensor

from intervene.analysis.circuits.circuit import Circuit
from intervene.analysis.circuits.edge_runs import EdgeRuns
from intervene.analysis.circuits.faithfulness import metric_flags
from intervene.analysis.circuits.graph import Graph
from intervene.analysis.patching.pairs import as_pairs, differentiable, one_metric, require_method
from intervene.architectures.network import network_of
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.metrics import MetricLike
from intervene.model import IntervenableModel
from intervene.results.agreement import Agreement, ExactPatchingSample, examples_to_check
from intervene.utils.activations import Bools, Ints
from intervene.utils.indexing import whole_number
from intervene.utils.warn import warn

_DEFAULT_STEPS = 5


def patch_edges(
    model: IntervenableModel,
    examples: Iterable[Example],
    *,
    method: str = "eap-ig",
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
            inputs between the source and the base, which gives more faithful circuits.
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
    require_method(method, ("eap-ig", "eap", "exact"))
    step_count = _DEFAULT_STEPS if steps is None else whole_number(steps, "steps", minimum=1)
    if steps is not None and method != "eap-ig":
        warn(f"steps={steps} has no effect: only method='eap-ig' has steps.")
    check_count = examples_to_check(check, seed, is_exact=method == "exact")
    network = network_of(model)
    names = None if edges is None else list(Circuit(edges))
    if names == []:
        raise InputError("edges is empty. Leave it out to score every edge.")
    pairs, variable = as_pairs(examples)
    metric = one_metric(metric, pairs)
    if method != "exact":
        metric = differentiable(metric, at_base=method == "eap")
    agreement = None
    with EdgeRuns.open(network, pairs, variable, metric, config) as runs:
        graph = runs.graph
        counted = runs.examples[runs.counted]
        readers, writers = graph.exists.nonzero() if names is None else graph.places(names)
        if method == "exact":
            scores, unpatched = _exact(runs, readers, writers, counted)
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
    circuit.metric = metric.name
    circuit.agreement = agreement
    circuit.flags = metric_flags(metric, unpatched)
    if agreement:
        circuit.flags += agreement.flags
    circuit._metric = metric
    circuit._made_for = network.architecture.identity
    return circuit


@dataclass(frozen=True)
class _SingleEdgeMasks:
    """A mask for each edge, made only when it is needed."""

    graph: Graph
    readers: Ints
    writers: Ints

    def __iter__(self) -> Iterator[Bools]:
        return map(self.graph.mask, self.readers, self.writers)


def _exact(runs: EdgeRuns, readers: Ints, writers: Ints, examples: Ints) -> tuple[Tensor, Tensor]:
    """Each edge's mean effect, and the metric `[2, examples]` on the bases and the sources."""
    masks = _SingleEdgeMasks(runs.graph, readers, writers)
    scores = runs.exact(masks, examples, len(readers))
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
    chosen = checker.choose(scores.numpy())
    readers, writers = readers[chosen], writers[chosen]
    exact, _ = _exact(runs, readers, writers, checker.sample)
    estimates = sample_sums[readers, writers] / len(checker.sample)
    names = runs.graph.names(readers, writers)
    return scores, unpatched, checker.agreement(names, estimates.tolist(), exact.tolist())
