"""Giving a step its readouts, including the three kinds that need runs of their own.

`Generated` needs the model to write text. `WithUnedited` needs a run with no intervention. And
`AmongAnswers` needs a run for each answer, if some answer has several tokens or forms.
"""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from intervene.data.example_batch import ExampleBatch
from intervene.execution.answers import few_answers
from intervene.execution.generation.texts import Texts
from intervene.execution.passes.readouts import Outputs, add_unedited, inner_readouts
from intervene.execution.passes.runner import PreparedStep
from intervene.execution.passes.unedited import UneditedOutputs
from intervene.execution.runners import Runners
from intervene.interventions.bases.basis import BoundBases
from intervene.interventions.intervention import Intervention
from intervene.metrics.readouts import AmongAnswers, Generated, LabelScores, Readout


class ReadoutRuns:
    """Runs a step, and whatever else its readouts need.

    Args:
        references: Maps a split to the one whose unedited outputs its examples are compared with.
        is_frozen: Whether the model stays as it is, so that its unedited outputs can be remembered.
    """

    def __init__(
        self, runners: Runners, texts: Texts, references: Mapping[str, str], *, is_frozen: bool
    ) -> None:
        data = runners.data
        self._runners = runners
        self._texts = texts
        self._unedited = UneditedOutputs(len(data), is_frozen=is_frozen)
        self._runners_with_choices: Runners | None = None
        # For each example, this is the one whose unedited output a metric compares it with.
        self._references = np.arange(len(data))
        for split, reference in references.items():
            self._references[data.splits[split]] = data.splits[reference]

    def forward(
        self, step: PreparedStep, readouts: Iterable[Readout], bound: BoundBases | None = None
    ) -> list[Outputs]:
        """Each of `readouts`, for each of the step's interventions."""
        readouts = list(readouts)
        from_logits: list[Readout] = []
        generated: list[Generated] = []
        runs_choices = False
        for readout in inner_readouts(readouts):
            if isinstance(readout, Generated):
                generated.append(readout)
            elif isinstance(readout, AmongAnswers) and readout.needs_choices(self._runners.data):
                runs_choices = True
            else:
                from_logits.append(readout)

        outputs: list[Outputs] = [{} for _ in step.interventions]
        if from_logits:
            outputs = self._runners.forward(step, from_logits, bound)
        for intervention, output in zip(step.interventions, outputs, strict=True):
            if generated:
                output |= self._texts.readouts(generated, step.batch, intervention)
            if runs_choices:
                output[AmongAnswers()] = self._among_answers(step.batch, intervention, bound)
        add_unedited(outputs, readouts, partial(self._without_edits, step, outputs))
        return outputs

    def drop_cache(self) -> None:
        """Free the cache from which the answers run as choices."""
        self._runners_with_choices = None

    def _among_answers(
        self, batch: ExampleBatch, intervention: Intervention, bound: BoundBases | None
    ) -> Tensor:
        """`AmongAnswers`, from a copy of the dataset in which the answers are choices."""
        runners = self._with_choices()
        readout = LabelScores("metric")
        # A basis that is first bound here has no gradient, so the caller must not reuse it.
        bound = dict(bound or {})
        with torch.no_grad():
            step = runners.prepare(replace(batch, data=runners.data), [intervention])
            (output,) = runners.forward(step, [readout], bound)
        return output[readout][:, 1]

    def _with_choices(self) -> Runners:
        if self._runners_with_choices is None:
            runners = self._runners
            network, groups = runners.network, runners.groups
            locations = tuple(dict.fromkeys(itertools.chain(*groups)))
            data = few_answers.with_answers_as_choices(network, runners.data, locations)
            self._runners_with_choices = Runners(
                network, data, groups, runners.config, together=len(groups) > 1
            )
        return self._runners_with_choices

    def _without_edits(
        self, step: PreparedStep, outputs: list[Outputs], readout: Readout
    ) -> Tensor:
        """`readout` with no intervention, which the step itself may have given in `outputs`."""
        references = self._references[step.batch.indices]
        is_same_batch = np.array_equal(references, step.batch.indices)
        batch = step.batch if is_same_batch else self._runners.plain.batch(references)

        def compute() -> Tensor:
            for intervention, output in zip(step.interventions, outputs, strict=True):
                if is_same_batch and not intervention.locations:
                    return output[readout]
            with torch.no_grad():
                unedited_step = self._runners.prepare(batch, [Intervention()])
                return self.forward(unedited_step, [readout])[0][readout]

        return self._unedited.get(readout, batch, compute)
