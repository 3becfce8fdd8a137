"""One training step of the fits that share a pass."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from intervene.data.example_batch import ExampleBatch
from intervene.execution.executor import Executor
from intervene.interventions.intervention import Intervention, PerExample
from intervene.metrics import Metric
from intervene.training import optimizers
from intervene.training.lengths import LengthLimits
from intervene.training.state import TrainState
from intervene.utils.activations import Ints, on_device


class FitGroup:
    """Fits that take their steps together, with one backward pass and one optimizer.

    Args:
        grid: Each row is one copy of the batch. Each column is one seed's part of it, since seeds
            order the examples differently. `None` is a part that runs with no edit.
        limits_lengths: Whether to keep rotations short, as `lengths.py` describes.
    """

    def __init__(
        self,
        executor: Executor,
        loss: Metric,
        metric: Metric,
        grid: list[list[TrainState | None]],
        limits_lengths: bool,
    ) -> None:
        self._executor, self._loss, self._metric, self._grid = executor, loss, metric, grid
        self._cells = [state for row in grid for state in row]
        self.states = [state for state in self._cells if state]
        self.seeds = [
            next(state.seed for state in column if state) for column in zip(*grid, strict=True)
        ]
        self._parameters = [parameter for state in self.states for parameter in state.parameters]
        self._optimizers = optimizers.merged(
            [state.optimizer for state in self.states if state.optimizer]
        )
        self._length_limits = LengthLimits(self.states if limits_lengths else [])
        self._interventions: dict[int, list[Intervention]] = {}  # by the size of a column

    def step(self, examples: Ints, lr_factor: float, rows_at_once: int | None = None) -> None:
        """One step of each fit. `examples` has a row for each of `seeds`.

        Args:
            rows_at_once: If the group is one fit, the most examples in a backward pass.
        """
        torch.clear_autocast_cache()  # it may hold casts that were made without gradients
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        if rows_at_once and examples.shape[1] > rows_at_once:
            losses, scores = self._accumulate(examples[0], rows_at_once)
        else:
            losses, scores = self._backward(examples)
        self._executor.sum_gradients(self._parameters)

        sizes = self._gradient_sizes() if not self.states[0].history else {}
        for state, loss, fit_scores in zip(self.states, losses, scores, strict=True):
            state.record_step(loss, fit_scores, sizes)
        for optimizer in self._optimizers:
            optimizers.step(optimizer, lr_factor)
        self._length_limits.apply()
        for state in self.states:
            for rotation in state.natural:
                rotation.after_step()
        torch.clear_autocast_cache()  # its casts are of the weights before the step

    def _backward(self, examples: Ints, share: float = 1.0) -> tuple[Tensor, Sequence[Tensor]]:
        """Add `share` of each fit's loss on `examples` to the gradients. Gives its results."""
        executor, (columns, size) = self._executor, examples.shape
        batch, column_of = executor.batch(examples.ravel()), np.arange(columns).repeat(size)
        if size not in self._interventions:
            self._interventions[size] = [_side_by_side(row, column_of) for row in self._grid]
        step = executor.prepare(batch, self._interventions[size])
        outputs = executor.forward(step, [self._loss.readout, self._metric.readout])

        parts = [batch.select(column_of == column) for column in range(columns)]
        every = batch.select(np.tile(np.arange(len(batch)), len(self._grid)))
        losses = self._losses([output[self._loss.readout] for output in outputs], parts, every)
        losses = losses if share == 1 else share * losses
        scores = self._scores(
            [output[self._metric.readout].detach() for output in outputs], parts, every
        )
        if losses.requires_grad:
            losses.sum().backward(inputs=self._parameters)
        return losses.detach(), scores

    def _accumulate(self, examples: Ints, size: int) -> tuple[Tensor, Sequence[Tensor]]:
        """The same for one fit, in parts of `size` examples that add up to the whole step."""

        def terms_in(some: Ints) -> int:
            return self._loss._terms_in_loss(self._executor.batch(some))

        losses, scores = [], []
        for start in range(0, len(examples), size):
            part = examples[start : start + size]
            loss, (score,) = self._backward(part[None], terms_in(part) / terms_in(examples))
            losses.append(loss)
            scores.append(score)
        return torch.stack(losses).sum(0), [torch.cat(scores)]

    def _losses(
        self, outputs: list[Tensor], parts: Sequence[ExampleBatch], every: ExampleBatch
    ) -> Tensor:
        """The loss of each of `states`, from the output of each row of the grid."""
        loss = self._loss
        weights = [loss._weights_in_loss(part) for part in parts] if len(self._cells) > 1 else []
        if not weights or weights[0] is None:
            return torch.stack(
                [loss.loss(*of_fit) for of_fit in self._by_fit(loss, outputs, parts)]
            )
        values = loss(torch.cat(outputs), every).view(len(self._grid), len(parts), -1)
        by_part = on_device(np.array(weights, dtype=np.float32), values.device)
        return self._of_states((values * by_part).sum(2).flatten())

    def _scores(
        self, outputs: list[Tensor], parts: Sequence[ExampleBatch], every: ExampleBatch
    ) -> Sequence[Tensor]:
        """The same for the metric's value on each example."""
        metric = self._metric
        if len(self._cells) == 1 or not metric._scores_examples_apart:
            return [metric(*of_fit) for of_fit in self._by_fit(metric, outputs, parts)]
        by_cell = metric(torch.cat(outputs), every).view(len(self._cells), -1)
        return self._of_states(by_cell).unbind()

    def _by_fit(
        self, metric: Metric, outputs: list[Tensor], parts: Sequence[ExampleBatch]
    ) -> list[tuple[Tensor, ExampleBatch]]:
        """The output and the examples of each of `states`."""
        sizes = [len(metric.readout.owners(part)) for part in parts]
        return [
            (fit_output, part)
            for row, output in zip(self._grid, outputs, strict=True)
            for state, part, fit_output in zip(row, parts, output.split(sizes), strict=True)
            if state
        ]

    def _of_states(self, by_cell: Tensor) -> Tensor:
        if len(self.states) == len(self._cells):
            return by_cell
        with_fit = np.flatnonzero([state is not None for state in self._cells])
        return by_cell[on_device(with_fit, by_cell.device)]

    def _gradient_sizes(self) -> dict[Tensor, Tensor]:
        """The largest magnitude in the gradient of each parameter that has one."""
        gradients = {
            parameter: parameter.grad
            for parameter in self._parameters
            if parameter.grad is not None
        }
        sizes = torch._foreach_norm([*gradients.values()], math.inf) if gradients else ()
        return dict(zip(gradients, sizes, strict=True))


def _side_by_side(row: Sequence[TrainState | None], column_of: Ints) -> Intervention:
    """The intervention that gives each column of a batch to its own fit."""
    interventions = [state.intervention if state else None for state in row]
    only, *others = interventions
    return only if only is not None and not others else PerExample(interventions, column_of)
