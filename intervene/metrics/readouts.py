"""What a metric needs of the model's output. Less than all of the logits is often faster."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from intervene.data.answers import BASE_LABEL, LABEL
from intervene.data.dataset import EncodedDataset
from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.kernels.fused_head import fused_linear_cross_entropy, selected_logits
from intervene.metrics.answer_scores import require_known, score_answers
from intervene.utils.activations import Ints, at_least_float32, on_device


class Readout:
    """Reduces the model's output. Metrics with equal readouts share the result.

    Attributes:
        by_token: Whether the result has a row for each label token, and not for each example.
        scores_base_labels: Whether it needs the probability of each `base_label`.
        reads_examples: Whether it reads the examples as the user gave them, and not their labels.
    """

    reads_examples = False
    by_token = False
    scores_base_labels = False

    def from_logits(self, logits: Tensor, batch: ExampleBatch) -> Tensor:
        """The result, from the logits at each label token of `batch.with_extras()`."""
        raise NotImplementedError

    def fuses_with(self, head: nn.Linear, batch: ExampleBatch) -> bool:
        """Whether `from_hidden` can stand in for the output head."""
        return False

    def from_hidden(self, head: nn.Linear, hidden: Tensor, batch: ExampleBatch) -> Tensor:
        """The same result from the head's input, without forming the logits."""
        raise NotImplementedError

    def owners(self, batch: ExampleBatch) -> Ints:
        """For each row of the result, its example's place in `batch`."""
        return batch.owners if self.by_token else np.arange(len(batch))


@dataclass(frozen=True)
class Logits(Readout):
    """`[label tokens, classes]`: all of the logits, in float32 or better."""

    by_token = True

    def from_logits(self, logits: Tensor, batch: ExampleBatch) -> Tensor:
        return at_least_float32(logits[: len(batch.owners)])


@dataclass(frozen=True)
class LabelScores(Readout):
    """`[examples, 2]`: the label's cross-entropy, and a number that is positive if it is the top.

    Attributes:
        argument: The argument by which a user would replace the metric that asks for it.
    """

    argument: str = field(compare=False)

    def from_logits(self, logits: Tensor, batch: ExampleBatch) -> Tensor:
        _require_classes(batch, logits.shape, self.argument)
        answers = batch.data.answers
        if answers and answers.has_choices:
            scores, is_top = score_answers(logits, batch, answers)
            losses = -scores[:, LABEL]
            is_top = is_top.to(losses).masked_fill(losses.isnan(), torch.nan)
            return torch.stack([losses, is_top], dim=1)
        logits = Logits().from_logits(logits, batch)
        labels = batch.labels.to(logits.device)
        losses = functional.cross_entropy(logits, labels, reduction="none")
        top = logits.detach().max(1)  # among NaNs, its value is NaN and its index means nothing
        is_top = (top.indices == labels).to(losses).masked_fill(top.values.isnan(), torch.nan)
        return self._per_example(torch.stack([losses, is_top], dim=1), batch)

    def fuses_with(self, head: nn.Linear, batch: ExampleBatch) -> bool:
        answers = batch.data.answers
        return is_cpu_float32(head) and not (answers and answers.has_choices)

    def from_hidden(self, head: nn.Linear, hidden: Tensor, batch: ExampleBatch) -> Tensor:
        _require_classes(batch, (len(hidden), len(head.weight)), self.argument)
        by_token = fused_linear_cross_entropy(head, hidden[: len(batch.owners)], batch.labels.cpu())
        return self._per_example(by_token, batch)

    def _per_example(self, by_token: Tensor, batch: ExampleBatch) -> Tensor:
        if len(by_token) == len(batch):
            return by_token
        losses, margins = by_token[:, 0], by_token[:, 1].detach()
        return torch.stack([batch.per_example(losses), batch.per_example(margins, "amin")], dim=1)


@dataclass(frozen=True)
class LabelPair(Readout):
    """`[examples, 2]`: the log-probabilities of `label` and of `base_label`.

    Where the label is a number, they are those of its two choices.

    Attributes:
        normalised: If false, both may be off by one constant, which spares the softmax.
    """

    normalised: bool
    scores_base_labels = True

    def from_logits(self, logits: Tensor, batch: ExampleBatch) -> Tensor:
        if logits.ndim != 2:
            raise InputError(
                f"A logit difference needs logits [batch, classes], not {list(logits.shape)}."
            )
        answers = batch.data.answers
        if answers and answers.pairs is None:
            for example in batch.indices.tolist():
                if all(form.answer != BASE_LABEL for form in answers.candidates[example]):
                    raise _no_base_label(batch, example)
            scores, _ = score_answers(logits, batch, answers)
            return scores[:, : BASE_LABEL + 1]
        pairs = self._pairs(batch, logits.shape[1]).to(logits.device)
        logits = logits[: len(batch)]
        pair = at_least_float32(logits.gather(1, pairs))
        if not self.normalised:
            return pair
        return pair - at_least_float32(logits).logsumexp(1, keepdim=True)

    def fuses_with(self, head: nn.Linear, batch: ExampleBatch) -> bool:
        answers = batch.data.answers
        if answers and answers.pairs is None:
            return False
        return is_cpu_float32(head) or not self.normalised

    def from_hidden(self, head: nn.Linear, hidden: Tensor, batch: ExampleBatch) -> Tensor:
        pairs = self._pairs(batch, len(head.weight)).to(hidden.device)
        hidden = hidden[: len(batch)]
        pair = torch.stack([selected_logits(head, hidden, ids) for ids in pairs.T], dim=1)
        if not self.normalised:
            return pair
        # The label's cross-entropy gives its log-probability, and the other differs as logits do.
        label_loss = fused_linear_cross_entropy(head, hidden, pairs[:, 0])[:, :1]
        return pair - pair[:, :1] - label_loss

    def _pairs(self, batch: ExampleBatch, classes: int) -> Tensor:
        data = batch.data
        if data.answers and data.answers.pairs is not None:
            pairs = data.answers.pairs[batch.indices]
            require_known(pairs.ravel(), batch.indices.repeat(2), batch, classes)
            return on_device(pairs, batch.device)
        if not data.labels.are_classes:
            raise _no_base_label(batch, 0)
        lacks_base_label = data.changes < 0
        if lacks_base_label.any():
            raise _no_base_label(batch, int(lacks_base_label.argmax()))
        for labels in (data.labels, data.base_labels):
            outside = labels.first_outside(classes)
            if outside is not None:
                example, label = outside
                raise InputError(
                    f"{data.name(example)} has the label {label}, but the model has {classes} "
                    "classes, counted from 0."
                )
        return torch.stack([batch.labels, batch.base_labels], dim=1)


@dataclass(frozen=True)
class AmongAnswers(Readout):
    """`[examples]`: positive if the label is the likeliest of the dataset's distinct answers.

    Where some answer has several tokens or forms, the executor runs the answers as choices instead.
    """

    @staticmethod
    def needs_choices(data: EncodedDataset) -> bool:
        """Whether the logits at one position are too little to compare the answers."""
        if not data.labels.are_classes or len(data.distinct_answers) < 2:
            raise InputError(
                "accuracy_among_answers needs labels and base labels that are two different "
                "answers or more. Give the examples choices, and use accuracy."
            )
        return any(len(forms) > 1 or len(forms[0]) > 1 for forms in data.distinct_answers)

    def from_logits(self, logits: Tensor, batch: ExampleBatch) -> Tensor:
        _require_classes(batch, logits.shape, "metric")
        tokens = self._tokens(batch, logits.shape[1]).to(logits.device)
        return self._margins(at_least_float32(logits[: len(batch), tokens]), tokens, batch)

    def fuses_with(self, head: nn.Linear, batch: ExampleBatch) -> bool:
        return True

    def from_hidden(self, head: nn.Linear, hidden: Tensor, batch: ExampleBatch) -> Tensor:
        tokens = self._tokens(batch, len(head.weight)).to(hidden.device)
        hidden = hidden[: len(batch)]
        logits = [selected_logits(head, hidden, token[None]) for token in tokens]
        return self._margins(torch.stack(logits, 1), tokens, batch)

    def _tokens(self, batch: ExampleBatch, classes: int) -> Tensor:
        if self.needs_choices(batch.data):
            raise InputError(
                "Here accuracy_among_answers needs answers of one token. Give the examples "
                "choices, and use accuracy."
            )
        tokens = np.array([forms[0][0] for forms in batch.data.distinct_answers])
        require_known(tokens, batch.indices[:1].repeat(len(tokens)), batch, classes)
        return on_device(tokens, batch.device)

    def _margins(self, logits: Tensor, tokens: Tensor, batch: ExampleBatch) -> Tensor:
        is_label = batch.labels.to(tokens.device)[:, None] == tokens
        best_other = logits.detach().masked_fill(is_label, -torch.inf).amax(1)
        return logits.detach().masked_fill(~is_label, -torch.inf).amax(1) - best_other


@dataclass(frozen=True)
class Prediction(Readout):
    """The number that the model predicts: its output, or the logit difference of two choices."""

    def from_logits(self, logits: Tensor, batch: ExampleBatch) -> Tensor:
        if not self._compares_choices(batch):
            return at_least_float32(logits)
        pair = LabelPair(normalised=False).from_logits(logits, batch)
        return pair[:, 0] - pair[:, 1]

    def fuses_with(self, head: nn.Linear, batch: ExampleBatch) -> bool:
        return self._compares_choices(batch) and LabelPair(normalised=False).fuses_with(head, batch)

    def from_hidden(self, head: nn.Linear, hidden: Tensor, batch: ExampleBatch) -> Tensor:
        pair = LabelPair(normalised=False).from_hidden(head, hidden, batch)
        return pair[:, 0] - pair[:, 1]

    def _compares_choices(self, batch: ExampleBatch) -> bool:
        return bool(batch.data.answers) and not batch.data.labels.are_classes


@dataclass(frozen=True)
class WithUnedited(Readout):
    """`[rows, 2, ...]`: `inner` with the intervention, and with none. The executor adds that."""

    inner: Readout

    def __post_init__(self) -> None:
        for name in ("by_token", "scores_base_labels"):
            object.__setattr__(self, name, getattr(self.inner, name))


@dataclass(frozen=True)
class Writing:
    """How to generate: the most new tokens, other keywords of `generate`, and a seed to sample."""

    new_tokens: int
    options: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0


class Generated(Readout):
    """A result that the executor gets from generated text, and not from the logits.

    Attributes:
        out: A file that keeps the texts.
    """

    out: str | os.PathLike[str] | None = None

    def from_logits(self, logits: Tensor, batch: ExampleBatch) -> Tensor:
        raise InputError("A metric of generated text needs a model that can generate.")

    def writing(self, batch: ExampleBatch) -> Writing:
        """How to generate."""
        raise NotImplementedError

    def from_texts(self, texts: list[str], batch: ExampleBatch) -> Tensor:
        """The result, from the text that follows each prompt."""
        raise NotImplementedError


def is_cpu_float32(head: nn.Linear) -> bool:
    """Whether the fused kernels can read `head`."""
    return (head.weight.device.type, head.weight.dtype) == ("cpu", torch.float32)


def _no_base_label(batch: ExampleBatch, example: int) -> InputError:
    return InputError(
        f"{batch.data.name(example, 'base_label')} is None or is no class, and this metric "
        "compares it with the label. Give every example one, or with a numeric label give two "
        "choices."
    )


def _require_classes(batch: ExampleBatch, shape: tuple[int, ...], argument: str) -> None:
    labels = batch.data.labels
    if not labels.are_classes:
        raise InputError(
            f"The default {argument} needs class indices, token ids or text as labels, not "
            f"{labels.values.dtype} of shape {list(labels.values.shape[1:])}. "
            f"Make them whole numbers, one an example, or pass {argument}='squared_error' or a "
            "function."
        )
    if len(shape) != 2 or shape[1] < 2:
        raise InputError(
            f"The default {argument} needs logits [batch, classes] for two classes or more, "
            f"but the model gave {list(shape)}. Pass {argument}=."
        )
    outside = labels.first_outside(shape[1])
    if outside is not None:
        example, label = outside
        raise InputError(
            f"{batch.data.name(example, 'label')} is {label}, but the model has "
            f"{shape[1]} classes, counted from 0."
        )
