"""One intervention in training: its optimizer, and its results so far."""

import copy
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from intervene.errors import InputError
from intervene.interventions.intervention import Intervention
from intervene.metrics import AMONG_ANSWERS
from intervene.training.config import TrainConfig
from intervene.training.natural import NaturalRotation

_LITTLE = 0.02


class TrainState:
    """An intervention in training, with any `weights` of the model that train too.

    Attributes:
        seed: Fixes the order of its examples.
        optimizer: `None` if the intervention was fitted otherwise, and is only scored.
        natural: What keeps each of its rotations' swaps natural, if the user has asked for that.
        rising_steps: Those over which their penalty rises to its full weight.
        first_to_keep: The first epoch that can be the best. Earlier ones are not yet natural.
        no_swap_loss: That of the validation examples. If it is set, the fit also ends once it has
            settled: when two epochs have added little to its fall from there.
        history, losses: As in `Fit`.
        best: The parameters after `best_epoch`, if there is validation data.
        moved: Whether each of `parameters` had a gradient in the first epoch; `None` if no loss
            depended on it.
    """

    def __init__(
        self,
        intervention: Intervention,
        seed: int,
        config: TrainConfig,
        weights: Sequence[Tensor] = (),
        *,
        trains: bool = True,
    ) -> None:
        self.intervention, self.seed, self.config = intervention, seed, config
        self.trains_model = bool(weights)
        # An earlier epoch would have other weights, or a size that is not yet settled.
        self.can_go_back = not (weights or intervention._has_soft_form)
        self.parameters = [*(p for p in intervention.parameters() if p.requires_grad), *weights]
        self.optimizer = config.build_optimizer(self.parameters) if trains else None
        self.natural: list[NaturalRotation] = []
        self.rising_steps = 0.5  # under one step, so that the first has the whole penalty
        self.first_to_keep = 1
        self.no_swap_loss: float | None = None
        self.history: list[dict[str, float]] = []
        self.losses: list[float] = []
        self.best: dict[str, Tensor] = {}
        self.moved: list[bool | None] = []
        # This epoch's results. They stay on the device until it ends, so that no step waits.
        self._steps: list[tuple[Tensor, Tensor]] = []
        self._gradient_sizes: dict[Tensor, list[Tensor]] = {}

    @property
    def best_epoch(self) -> int:
        """The first with the best validation score and then the lowest loss, or else the last."""
        rows = self.history[self.first_to_keep - 1 :] or self.history[-1:]
        sign = self.config.scored[1].sign
        if rows and self.can_go_back and "val_value" in rows[0]:
            score, among = "val_value", f"val_{AMONG_ANSWERS}"
            if self.config.may_choose_among_answers and all(among in row for row in rows):
                score = among
            rows = [max(rows, key=lambda row: (sign * row[score], -row["val_loss"]))]
        return int(rows[-1]["epoch"]) if rows else 0

    @property
    def is_done(self) -> bool:
        """Whether it has had its last epoch."""
        epochs, patience = len(self.history), self.config.patience or math.inf
        return epochs >= self.config.epochs or epochs - self.best_epoch >= patience or self._settled

    @property
    def _settled(self) -> bool:
        rows = self.history[self.first_to_keep - 1 :]
        if self.no_swap_loss is None or len(rows) < 3:
            return False
        before, now = (min(row["val_loss"] for row in some) for some in (rows[:-2], rows))
        return before - now < _LITTLE * (self.no_swap_loss - now)

    def record_step(self, loss: Tensor, scores: Tensor, sizes: Mapping[Tensor, Tensor]) -> None:
        """Note a step's results, and make its gradients ready for the optimizer.

        Args:
            sizes: In the first epoch, the size of each gradient that there is.
        """
        self._steps.append((loss, scores))
        for parameter in self.parameters:
            if parameter in sizes:
                self._gradient_sizes.setdefault(parameter, []).append(sizes[parameter])
        self.intervention._add_penalty_gradient()
        step = len(self.losses) + len(self._steps)
        for rotation in self.natural:
            rotation.before_step(min(1, step / self.rising_steps) ** 2)
        if self.trains_model:  # checked before the step, which would spoil the user's model
            gradients = [p.grad for p in self.parameters if p.grad is not None]
            self._require_finite(_largest(gradients), f"A gradient is {{}} at step {step}")

    def end_epoch(self) -> None:
        """Add the epoch's steps to the history, unless one of its values is not finite."""
        (losses, scores), self._steps = zip(*self._steps, strict=True), []
        values, epoch = torch.stack(losses).tolist(), len(self.history) + 1
        for step, value in enumerate(values, start=len(self.losses) + 1):
            self._require_finite(value, f"The loss is {{}} at step {step}")
        largest = _largest(self.parameters)
        self._require_finite(largest, f"A gradient made a parameter {{}} in epoch {epoch}")
        every = torch.cat(scores).cpu().double()
        score = every.mean().item()
        self._require_finite(score, f"The metric is {{}} in epoch {epoch}")
        if not self.history:
            sizes, self._gradient_sizes = self._gradient_sizes, {}
            self.moved = [
                bool(torch.stack(sizes[p]).any()) if p in sizes else None for p in self.parameters
            ]
        self.losses += values
        loss = sum(value * len(step) for value, step in zip(values, scores, strict=True)) / len(
            every
        )
        self.history.append({"epoch": epoch, "loss": loss, "value": score})

    def record_validation(self, loss: float, score: float, others: dict[str, float]) -> None:
        """Add these to the last epoch, and keep its parameters if it is the best so far."""
        self.history[-1] |= {"val_loss": loss, "val_value": score}
        self.history[-1] |= {f"val_{name}": value for name, value in others.items()}
        if self.can_go_back and self.best_epoch == len(self.history):
            self.best = copy.deepcopy(self.intervention.state_dict())

    def finish(self) -> None:
        """Go back to the best epoch."""
        if self.best:
            self.intervention.load_state_dict(self.best)
        self.intervention.zero_grad()

    def _require_finite(self, value: float, message: str) -> None:
        if not math.isfinite(value):
            raise InputError(
                f"{message.format(value)}, at {self.intervention.sites[0]}. Check the inputs, lr "
                "and any custom loss or metric; a float16 model may need bfloat16 or float32."
            )


def _largest(tensors: Sequence[Tensor]) -> float:
    """The largest magnitude among `tensors`, or NaN if they hold one."""
    return float(torch.nn.utils.get_total_norm([x.detach() for x in tensors], math.inf))
