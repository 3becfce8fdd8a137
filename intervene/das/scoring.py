"""The loss and the metric, on the logits at the labels."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from tqdm.auto import tqdm

from intervene.das.dataset import Dataset
from intervene.das.runner import Runner
from intervene.errors import InputError
from intervene.readings import Ints, on_device, precise

Judge = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Scorer:
    """Scores logits against the labels of `data`, with a user's loss and metric or the defaults."""

    data: Dataset
    custom_loss: Judge | None
    custom_metric: Judge | None

    def loss(self, logits: Tensor, examples: Ints) -> Tensor:
        """One number for the batch."""
        logits, labels, _ = self._paired(logits, examples, self.custom_loss, "loss")
        loss: object = (self.custom_loss or functional.cross_entropy)(logits, labels)
        if not isinstance(loss, Tensor) or loss.ndim:
            raise InputError(f"loss must return a scalar tensor, not {_kind(loss)}.")
        return loss

    def scores(self, logits: Tensor, examples: Ints) -> Tensor:
        """One score for each example: for an answer of several tokens, that of its worst."""
        logits, labels, owners = self._paired(
            logits.detach(), examples, self.custom_metric, "metric"
        )
        found: object
        if self.custom_metric:
            found = self.custom_metric(logits, labels)
        else:
            found = logits.argmax(-1) == labels
        if not isinstance(found, Tensor) or found.shape != (len(labels),):
            raise InputError(
                f"metric must return one score for each label, [{len(labels)}], not {_kind(found)}."
            )
        # argmax would pick a class even among NaNs.
        broken = logits.isnan().reshape(len(logits), -1).any(1)
        scores = found.to(logits.device, torch.float32).masked_fill(broken, torch.nan)
        if len(scores) == len(examples):
            return scores
        worst = scores.new_full((len(examples),), torch.inf)
        return worst.scatter_reduce(0, on_device(owners, scores.device), scores, "amin")

    def measure(
        self,
        runner: Runner,
        examples: Ints,
        batch_size: int,
        *,
        swap: bool = True,
        with_loss: bool = False,
        progress: bool = False,
    ) -> tuple[Tensor, float]:
        """The score of each of `examples`, and their mean loss (0 unless `with_loss`)."""
        scores, losses = [], []
        starts = range(0, len(examples), batch_size)
        with torch.no_grad():
            for start in tqdm(starts, desc="evaluating", leave=False, disable=not progress):
                batch = examples[start : start + batch_size]
                logits = runner.logits(batch, swap=swap)
                scores.append(self.scores(logits, batch))
                if with_loss:
                    losses.append(self.loss(logits, batch) * len(batch))
        found = torch.cat(scores).cpu()
        if found.isnan().any():
            name = self.data.name(examples[int(found.isnan().nonzero()[0])])
            raise InputError(
                f"The logits or the metric are NaN for {name}. Check the model's dtype."
            )
        return found, float(sum(losses)) / len(examples)

    def _paired(
        self, logits: Tensor, examples: Ints, custom: Judge | None, what: str
    ) -> tuple[Tensor, Tensor, Ints]:
        labels, owners, _ = self.data.labels.take(examples)
        if custom is None:
            if not self.data.labels.are_classes:
                raise InputError(
                    f"The default {what} needs class indices, token ids or text as labels, not "
                    f"{labels.dtype} of shape {list(labels.shape[1:])}. "
                    f"Make them whole numbers, one an example, or pass {what}=."
                )
            if logits.ndim != 2 or logits.shape[1] < 2:
                raise InputError(
                    f"The default {what} needs logits [batch, classes] for two classes or more, "
                    f"but the model gave {list(logits.shape)}. Pass {what}=."
                )
            if (bad := self.data.labels.first_outside(logits.shape[1])) is not None:
                raise InputError(
                    f"{self.data.name(bad[0])}.label is {bad[1]}, but the model has "
                    f"{logits.shape[1]} classes, counted from 0."
                )
        return precise(logits), labels.to(logits.device, non_blocking=logits.is_cuda), owners


def _kind(value: object) -> str:
    return f"shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
