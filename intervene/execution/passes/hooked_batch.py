"""A batch that runs with an analysis's own hooks, for what no set of edits can express.

Attribution needs gradients at activations, and edge patching gives each head an input of its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from intervene.architectures import HookPoint
from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.execution.batching.edit_rows import filled_sources
from intervene.execution.batching.label_positions import LabelPositions
from intervene.execution.batching.uploads import Uploads
from intervene.execution.passes.label_output import LabelOutput
from intervene.execution.passes.readouts import (
    Outputs,
    add_unedited,
    inner_readouts,
    metric_values,
    read_logits,
)
from intervene.execution.passes.runner import Runner
from intervene.execution.shortcuts.plan import ExecutionPlan
from intervene.hooks.containers import logits_of
from intervene.hooks.core import Hook, forward
from intervene.hooks.monkeypatch import Override, overridden
from intervene.inputs import Inputs
from intervene.inputs.tables import TokenTable
from intervene.metrics import Metric
from intervene.metrics.readouts import Readout
from intervene.utils.activations import Ints, on_device


class HookedBatch:
    """Runs some examples in full. Of `plan`, it uses the faster layers and the trimmed head.

    Attributes:
        examples: The examples of the batch.
        rows: The same, followed by the extra ones that run their other answers.
        owners: For each of `rows`, its example's place in `examples`.
        base: The model's arguments for the bases of `rows`.
        unedited: The readouts of the unedited model, for metrics that compare with it. The first
            call of `score` sets them, so that call must change nothing.
        gradient_rules: The overrides that correct its gradients, if any.
    """

    def __init__(
        self, runner: Runner, examples: ExampleBatch, gradient_rules: Mapping[nn.Module, Override]
    ) -> None:
        self.gradient_rules = gradient_rules
        self._runner = runner
        self._network = runner.network
        self._plan = runner.cache.plan if runner.cache else ExecutionPlan()
        self.examples = examples
        self.rows = examples.with_extras()
        self.owners: Ints = self.rows.positions
        self.base = examples.data.table.batch(examples.data.bases[self.rows.indices])
        self.unedited: dict[Readout, Tensor] = {}

    def source(self, variable: str, *, with_answers: bool = False) -> Inputs:
        """The arguments for the sources of `rows`. A row without one has another row's.

        Args:
            with_answers: Whether each is followed by its base's teacher-forced answer.
        """
        data, indices = self.rows.data, self.rows.indices
        table = data.table
        sources = data.sources[variable][indices]
        sources = filled_sources(sources, sources >= 0)
        if not (with_answers and isinstance(table, TokenTable)):
            return table.batch(sources)
        token_type = self._network.architecture.answer_token_type
        bases = [table.rows[row] for row in data.bases[indices]]
        rows = [
            table.rows[source].followed_by(base.fields["input_ids"][base.length :], token_type)
            for source, base in zip(sources, bases, strict=True)
        ]
        return replace(table, rows=rows).batch(np.arange(len(rows)))

    def read(self, hooks: Sequence[Hook], inputs: Inputs) -> None:
        """Run `inputs` as far as the last of `hooks`."""
        self._require_unpadded(inputs)
        with overridden(self._plan.overrides):
            forward(self._network.net, inputs, hooks, stop_early=True)

    def logits(
        self,
        hooks: Sequence[Hook] = (),
        inputs: Inputs | None = None,
        overrides: Mapping[nn.Module, Override] | None = None,
    ) -> Tensor:
        """The logits at the label tokens of `rows`, for the bases or for `inputs` in their place.

        Args:
            overrides: Other forms of some modules' `forward`.
        """
        inputs = inputs or self.base
        architecture = self._network.architecture
        labels = LabelPositions(architecture, self.rows, inputs.layout, Uploads(self.rows.device))
        trimmed_head = architecture.language_head if self._plan.trims_head else None
        at_labels = LabelOutput(labels, trimmed_head)
        self._require_unpadded(inputs)
        with (
            overridden(self._plan.overrides),
            overridden(self._runner.float32_head),
            overridden(self.gradient_rules if torch.is_grad_enabled() else {}),
            overridden(overrides or {}),
        ):
            output = forward(self._network.net, inputs, [*hooks, *at_labels.hooks()])
        return at_labels.select(logits_of(output)).squeeze(0)

    def score(self, logits: Tensor, *metrics: Metric) -> Tensor:
        """The value of each metric on those `logits`: `[metrics, examples]`."""
        outputs = self._outputs(logits, [metric.readout for metric in metrics])
        scores = torch.stack(metric_values(metrics, outputs, self.examples))
        self.examples.data.require_finite(scores.detach(), self.examples.indices)
        return scores

    def total_loss(self, logits: Tensor, loss: Metric) -> Tensor:
        """The training loss on those `logits`, as a sum of its terms and not their mean."""
        output = self._outputs(logits, [loss.readout])[loss.readout]
        return loss.loss(output, self.examples) * loss._terms_in_loss(self.examples)

    def per_example(self, values: Tensor) -> Tensor:
        """Each example's sum of `values` `[..., rows]`."""
        totals = values.new_zeros(*values.shape[:-1], len(self.examples))
        return totals.index_add_(-1, on_device(self.owners, values.device), values)

    def _outputs(self, logits: Tensor, readouts: Sequence[Readout]) -> Outputs:
        outputs = read_logits(inner_readouts(readouts), logits, self.examples)

        def unedited(readout: Readout) -> Tensor:
            return self.unedited.setdefault(readout, outputs[readout].detach())

        add_unedited([outputs], readouts, unedited)
        return outputs

    def _require_unpadded(self, inputs: Inputs) -> None:
        """Raise if padding matters, and the answers of one example differ in length.

        Batches of equal length avoid all other padding.
        """
        layout = inputs.layout
        if self._runner.sees_padding and layout.columns and layout.answers:
            pairs = zip(layout.columns, layout.answers, strict=True)
            if len({len(columns) + answer for columns, answer in pairs}) > 1:
                raise InputError(
                    "Padding changes this model's output, and this analysis runs the answers of an "
                    "example together. Give each example answers with equal numbers of tokens."
                )


class Gradients:
    """Hooks that find the gradient of a score at some activations, and change no value."""

    def __init__(self, points: Iterable[HookPoint]) -> None:
        self._zeros: dict[HookPoint, Tensor] = {}
        self.hooks = [self._hook(point) for point in dict.fromkeys(points)]

    def of(self, scores: Tensor, metric: Metric, *, keep: bool = False) -> dict[HookPoint, Tensor]:
        """The gradient of the sum of `scores`. With `keep`, another may be taken afterwards."""
        if not scores.requires_grad:
            raise InputError(
                f"The metric {metric.name} has no gradient. Compute it from the logits with "
                "differentiable torch operations, or use method='exact'."
            )
        zeros = list(self._zeros.values())
        gradients = torch.autograd.grad(
            scores.sum(), zeros, retain_graph=keep, materialize_grads=True
        )
        return dict(zip(self._zeros, gradients, strict=True))

    def _hook(self, point: HookPoint) -> Hook:
        def add_zero(activation: Tensor) -> Tensor:
            self._zeros[point] = torch.zeros_like(activation, requires_grad=True)
            return activation + self._zeros[point]

        return Hook(point, add_zero)
