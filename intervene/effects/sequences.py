"""Causal effects in recurrent models: of each step and feature, and how far back they reach."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from intervene.effects import plots
from intervene.effects.curves import CausalEffect
from intervene.effects.data import as_numbers, as_rows, feature_names, for_float64
from intervene.effects.expectation import DEFAULT_MEMORY, Expectation, Method
from intervene.effects.function import (
    Function,
    differentiating,
    measuring,
    profile,
    raw_outputs,
    required_gradient,
)
from intervene.effects.value_grids import plan_grid
from intervene.errors import InputError
from intervene.results.base import AnalysisResult
from intervene.results.calls import recorded
from intervene.utils.indexing import whole_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Feedback = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class SequenceEffect(AnalysisResult):
    """The effect of every step and feature on a sequence's last output.

    Attributes:
        steps: For each step from the first, the result for all its features.
        counts: For each step, the number of sequences that have it.
    """

    steps: list[CausalEffect]
    counts: list[int]
    metric = CausalEffect.metric

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """Those of each `step`'s result."""
        return [
            {"step": step, **row} for step, result in enumerate(self.steps) for row in result.rows
        ]

    def _summary(self) -> list[str]:
        return [f"The average causal effects at each of {len(self.steps)} steps."]

    @property
    def strength(self) -> Tensor:
        """`[steps, features, outputs]`: the highest expectation less the lowest."""
        return torch.stack([step.strength for step in self.steps])

    def plot(self, *, output: int | None = None) -> "Figure":
        """Draw a heatmap of `strength`, with steps across and features down.

        Args:
            output: The index of the output to draw. The default is the largest over all outputs.

        Returns:
            The matplotlib figure.
        """
        return plots.step_heatmap(self.strength, self.steps[0].names, output)


@recorded
def sequence_ace(
    f: Function,
    data: Any,
    values: Any = None,
    *,
    feedback: Feedback | None = None,
    method: Method = "exact",
    bounds: tuple[float, float] | None = None,
    names: Sequence[str] | None = None,
    memory: int = DEFAULT_MEMORY,
) -> SequenceEffect:
    """The average causal effect (see `ace`) of each step and feature on a sequence's last output.

    Args:
        f: Maps `[rows, steps, features]` to `[rows, outputs]` or `[rows, steps, outputs]`.
        data: `[rows, steps, features]`, or a list of `[steps, features]` of any lengths. A step's
            effect is averaged over the sequences that have it.
        values: What to set each feature to. The default is an even grid over its range.
        feedback: Where outputs feed back, maps a step's outputs `[rows, outputs]` and the next
            step's recorded inputs `[rows, features]` to that step's new inputs. Every input after
            the intervention is then recomputed.
        method: `"exact"`, `"taylor"` or `"hessian_free"`, as in `ace`.
        bounds: The range over which the baseline averages, as in `ace`.
        names: A name for each feature.
        memory: About how many bytes one batch may take.

    Returns:
        The effects at each step, and how many sequences have that step.
    """
    with measuring(f):
        groups = _by_length(data, f)
        width = groups[0].shape[2]
        labels = feature_names(None, names, width)
        all_steps = torch.cat([group.flatten(0, 1) for group in groups])
        steps, counts = [], []
        by_length: dict[int, Expectation] = {}
        for step in range(groups[-1].shape[1]):
            eligible = [group for group in groups if group.shape[1] > step]
            observed = torch.cat([group[:, step] for group in eligible])
            counts.append(len(observed))
            # A step that only the longest sequence has borrows its range from all the steps.
            ranges = observed if len(observed) > 1 else all_steps
            grids = [
                plan_grid(f"{label} at step {step}", ranges[:, index], values, bounds)
                for index, label in enumerate(labels)
            ]
            if step == 0 or feedback is not None:  # otherwise every step has the same function
                unrolled = partial(_unroll, f, feedback, step)
                by_length = {
                    group.shape[1]: Expectation(unrolled, group, method, memory)
                    for group in eligible
                }
            parts = [(len(group) / len(observed), by_length[group.shape[1]]) for group in eligible]
            dtype = by_length[eligible[0].shape[1]].dtype
            curves = []
            for index, (label, grid) in enumerate(zip(labels, grids, strict=True)):
                column = step * width + index
                curve = grid.curve(partial(_pooled_mean, parts, column), dtype)
                curves.append(replace(curve, name=label))
            steps.append(CausalEffect(curves))
    return SequenceEffect(steps=steps, counts=counts)


def lookback(
    f: Function,
    data: Any,
    *,
    feedback: Feedback | None = None,
    threshold: float = 0.01,
    batch_size: int = 256,
) -> int:
    """How many steps before the last an input still moves the last output.

    Args:
        f: Maps `[rows, steps, features]` to `[rows, outputs]` or `[rows, steps, outputs]`.
        data: `[rows, steps, features]`, or a list of `[steps, features]` of any lengths.
        feedback: Where outputs feed back, makes each step's inputs, as in `sequence_ace`.
        threshold: The share of the strongest step's influence below which a step does not count.
        batch_size: How many sequences are differentiated at once.

    Returns:
        The largest `k` at which the mean norm of `dy_t / dx_(t-k)` is at least `threshold` times
        its largest value.
    """
    if not 0 < threshold <= 1:
        raise InputError(f"threshold must be above 0 and at most 1, not {threshold}.")
    batch_size = whole_number(batch_size, "batch_size", minimum=1)
    with measuring(f):
        groups = _by_length(data, f)
        profile(partial(_unroll, f, feedback, 0), groups[-1])
        totals, counts = torch.zeros(2, groups[-1].shape[1], dtype=torch.float64)
        batches = [batch for group in groups for batch in group.split(batch_size)]
        for batch in batches:
            length = batch.shape[1]
            if feedback is None:
                norms = _jacobian_norms(partial(_unroll, f, None, 0), batch)
            else:  # the inputs that are recomputed differ from step to step
                by_step = [
                    _jacobian_norms(partial(_unroll, f, feedback, step), batch)
                    for step in range(length)
                ]
                norms = torch.stack(by_step).diagonal()
            totals[:length] += norms.flip(0)
            counts[:length] += len(batch)
    influence = totals / counts
    if not influence.isfinite().all():
        raise InputError("The output's derivative is NaN or infinite at some steps of this data.")
    if not influence.max() > 0:
        raise InputError("The output's derivative is zero at every step of this data.")
    return int((influence >= threshold * influence.max()).nonzero().max())


def _by_length(data: Any, f: Function) -> list[Tensor]:
    """The sequences as one `[rows, steps, features]` for each length, shortest first."""
    if isinstance(data, list | tuple) and data:
        by_length: dict[int, list[Tensor]] = {}
        width = as_numbers(data[0], "data[0]").shape[1:]
        for index, item in enumerate(data):
            sequence = as_rows(item, f, f"data[{index}]")
            if sequence.shape[1:] != width:
                raise InputError(f"data[{index}] has other features than data[0].")
            by_length.setdefault(len(sequence), []).append(sequence)
        groups = [torch.stack(by_length[length]) for length in sorted(by_length)]
    else:
        groups = [as_rows(data, f)]
    if groups[0].ndim != 3:
        raise InputError(f"data must be [rows, steps, features], not {list(groups[0].shape)}.")
    return groups


def _last_output(f: Function, sequences: Tensor) -> Tensor:
    output = raw_outputs(f, sequences)
    return output[:, -1] if output.ndim == 3 else output.reshape(len(sequences), -1)


def _unroll(f: Function, feedback: Feedback | None, step: int, sequences: Tensor) -> Tensor:
    """The last output, with the inputs after `step` recomputed if outputs feed back."""
    if feedback is None:
        return _last_output(f, sequences)
    inputs = sequences[:, : step + 1]
    for observed in sequences.unbind(1)[step + 1 :]:
        new: object = feedback(_last_output(f, inputs), observed.clone())
        if not isinstance(new, Tensor) or new.shape != observed.shape:
            raise InputError(f"feedback must return the next inputs, {list(observed.shape)}.")
        inputs = torch.cat([inputs, new[:, None]], dim=1)
    if not inputs.isfinite().all():
        raise InputError("feedback gives NaN or infinite inputs for some sequences.")
    return _last_output(f, inputs)


def _pooled_mean(parts: list[tuple[float, Expectation]], column: int, values: Tensor) -> Tensor:
    means = [share * expectation([column], values[:, None]) for share, expectation in parts]
    if len({part.shape for part in means}) > 1:
        raise InputError("f's outputs depend on the length. Return [rows, steps, outputs].")
    return torch.stack(means).sum(0)


def _jacobian_norms(f: Function, batch: Tensor) -> Tensor:
    """For each step, the norm of the outputs' Jacobian there, summed over the rows."""
    with differentiating():
        inputs = batch.clone().requires_grad_()
        output = f(inputs.clone())
        if not output.isfinite().all():
            raise InputError("The output is NaN or infinite for some sequences of this data.")
        slopes = (for_float64(required_gradient(part, inputs)) for part in output.unbind(1))
        squares = [part.double().square().sum(2) for part in slopes]
    return torch.stack(squares).sum(0).sqrt().sum(0).cpu()
