"""Networks in which it is known where x is: by their wiring, or by their training."""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn

import intervene as iv
from recipes import fitting
from recipes.calibration.tasks import Task

SITE = iv.Site.module("site")
_HIDDEN = 32


@dataclass(frozen=True)
class Wiring:
    """What a planted site holds, and how much of the x that the later layers get is from each part.

    The site has three slots of a variable's size, and distractors in the rest. The first slot holds
    x, the second y, and the third is spare.

    Attributes:
        x_held: The correlation of the first slot with x.
        x_read: The weight on that slot.
        x_around: The weight on a path from x that goes around the site.
        y_at_site: Whether y goes through its slot, and not around the site.
        y_merged: Whether y is added to x in the first slot, and is nowhere else.
        spare_is_copy: Whether the spare slot holds x too.
        spare_scale: The standard deviation of the spare slot's own noise.
        spare_read: The weight on the spare slot.
        scale, decay: The standard deviation of the i-th distractor is `scale / i**decay`.
        leak: About the length of the random weights with which the distractors are read.
        has_null_space: Whether the layer after the site is narrow. Otherwise it is square.
    """

    x_held: float = 1.0
    x_read: float = 1.0
    x_around: float = 0.0
    y_at_site: bool = True
    y_merged: bool = False
    spare_is_copy: bool = False
    spare_scale: float = 1.0
    spare_read: float = 0.0
    scale: float = 1.0
    decay: float = 0.0
    leak: float = 0.0
    has_null_space: bool = True


class Planted(nn.Module):
    """Linear layers as `wiring` says, with the site turned at random, and then a trained MLP.

    The task must have a distractor for each dimension of the site.

    Attributes:
        slots: `[width, width]`: the directions of the site, in the order of its slots.
    """

    def __init__(self, task: Task, wiring: Wiring, depth: int) -> None:
        super().__init__()
        size = task.size
        width = task.distractors
        x, y, spare = (slice(slot * size, (slot + 1) * size) for slot in range(3))
        rest = slice(3 * size, None)
        eye = torch.eye(size)

        scales = torch.zeros(width)
        scales[x] = (1 - wiring.x_held**2) ** 0.5
        scales[spare] = wiring.spare_scale
        scales[rest] = wiring.scale / torch.arange(1, width - 3 * size + 1) ** wiring.decay
        write = torch.cat([torch.zeros(width, 2 * size), scales.diag()], 1)
        write[x, x] = wiring.x_held * eye
        if wiring.spare_is_copy:
            write[spare, x] = eye
        read = torch.zeros(2 * size, width)
        read[x, x] = wiring.x_read * eye
        read[x, spare] = wiring.spare_read * eye
        read[:, rest] = wiring.leak * torch.randn_like(read[:, rest]) / width**0.5
        around = torch.zeros(2 * size, write.shape[1])
        around[x, x] = wiring.x_around * eye
        if wiring.y_merged:
            write[x, y] = task.y_weight * eye
        elif wiring.y_at_site:
            write[y, y] = eye
            read[y, y] = eye
        else:
            around[y, y] = eye

        self.slots: Tensor = torch.linalg.qr(torch.randn(width, width)).Q
        self.site = _linear(self.slots @ write)
        self.around = _linear(around)
        layers = [read @ self.slots.T] if wiring.has_null_space else [self.slots.T, read]
        self.read = nn.Sequential(*map(_linear, layers))
        self.head = _mlp(2 * size, _HIDDEN, depth, task.classes)

        data = task.sample(512)
        inputs = self.variables(data["shown"]).detach()
        labels = task.answer(data["x"], data["y"])
        fitting.fit(self.head, lambda: nn.functional.cross_entropy(self.head(inputs), labels), 150)

    def variables(self, shown: Tensor) -> Tensor:
        """x and y, as the MLP gets them."""
        variables: Tensor = self.read(self.site(shown)) + self.around(shown)
        return variables

    def forward(self, shown: Tensor) -> Tensor:
        logits: Tensor = self.head(self.variables(shown))
        return logits


class Trained(nn.Module):
    """An MLP that interchange intervention training has taught to hold x in one subspace.

    Attributes:
        slots: `[width, rank]`: that subspace.
    """

    def __init__(
        self, task: Task, examples: iv.Counterfactuals, width: int, rank: int, depth: int
    ) -> None:
        super().__init__()
        self.site = _mlp(2 * task.size + task.distractors, width, (depth + 1) // 2)
        self.head = _mlp(width, _HIDDEN, depth // 2 + 1, task.classes)
        fit = iv.train_iit(
            iv.IntervenableModel(self),
            iv.Alignment({SITE: iv.Rotation(width, {"x": rank})}),
            examples,
            epochs=10,
            batch_size=128,
            lr=0.02,
            schedule="linear",
            progress=False,
        )
        self.slots: Tensor = cast(iv.Rotation, fit.alignment[SITE]).matrix.detach()

    def forward(self, shown: Tensor) -> Tensor:
        logits: Tensor = self.head(self.site(shown))
        return logits


@torch.no_grad()
def set_margin(net: Planted | Trained, task: Task, margin: float) -> None:
    """Scale the logits, so that the top one leads the next by `margin` on average.

    In a network that is sure of every answer, DAS has no gradient left once the answers are right,
    and stops far from the variable's subspace.
    """
    first, second = net(task.sample(512)["shown"]).topk(2).values.mean(0)
    for weight in net.head[-1].parameters():
        weight.mul_(margin / (first - second))


def _linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight.data = weight.contiguous()
    return layer


def _mlp(inputs: int, width: int, depth: int, outputs: int | None = None) -> nn.Sequential:
    layers: list[nn.Module] = []
    for size in [inputs] + [width] * (depth - 1):
        layers += [nn.Linear(size, width), nn.ReLU()]
    if outputs:
        layers.append(nn.Linear(width, outputs))
    return nn.Sequential(*layers)
