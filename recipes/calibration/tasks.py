"""The tasks of the zoo. Each has two variables, x and y, and the audit is about x."""

from dataclasses import dataclass

import torch
from torch import Tensor

import intervene as iv


@dataclass(frozen=True)
class Task:
    """A task, and what a network is shown of it.

    Attributes:
        rule: `"copy"`: x is a class, and is the answer. `"modular"`: x and y are classes, and the
            answer is their sum. `"sum"`: they are Gaussian vectors, and the answer is the class
            nearest to `x + y_weight * y`.
        classes: The number of answers. Each variable takes one dimension fewer.
        noise: The standard deviation of what is added to x and y, whose own is 1.
        distractors: The number of further inputs, on which the answer does not depend.
    """

    rule: str
    classes: int
    y_weight: float
    noise: float
    distractors: int

    @property
    def size(self) -> int:
        """The dimensions of one variable."""
        return self.classes - 1

    @property
    def corners(self) -> Tensor:
        """`[classes, size]`: the vector of each class, at the corners of a regular simplex."""
        centred = torch.eye(self.classes) - 1 / self.classes
        corners: Tensor = torch.linalg.qr(centred[:, :-1]).Q * self.classes**0.5
        return corners

    def answer(self, x: Tensor, y: Tensor) -> Tensor:
        """The label of each row."""
        x_scores, y_scores = x @ self.corners.T, y @ self.corners.T
        if self.rule == "modular":
            return (x_scores.argmax(1) + y_scores.argmax(1)) % self.classes
        if self.rule == "sum":
            return (x_scores + self.y_weight * y_scores).argmax(1)
        return x_scores.argmax(1)

    def sample(self, count: int) -> dict[str, Tensor]:
        """`x`, `y`, and the network's input `shown`: both with noise, then the distractors."""
        if self.rule == "sum":
            x, y = torch.randn(2, count, self.size)
        else:
            x, y = self.corners[torch.randint(self.classes, (2, count))]
        noisy = torch.cat([x, y], 1) + self.noise * torch.randn(count, 2 * self.size)
        return {
            "x": x,
            "y": y,
            "shown": torch.cat([noisy, torch.randn(count, self.distractors)], 1),
        }

    def examples(self, count: int, inputs: int | None = None) -> iv.Counterfactuals:
        """Swaps of x. Each has two new inputs, or else two from a pool of that many `inputs`."""
        model = iv.CausalModel(["x", "y"], {"answer": self.answer}, batched=True)
        rows = torch.arange(2 * count) if inputs is None else torch.randint(inputs, (2 * count,))
        pool = self.sample(inputs or 2 * count)
        return iv.Counterfactuals(
            model, pool, rows[:count], {"x": rows[count:]}, to_input=lambda shown: shown
        )
