"""Hierarchical equality: its causal model, its data, and networks that solve it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import intervene as iv

MODEL = iv.CausalModel(
    ["w", "x", "y", "z"],
    {
        "left": lambda w, x: (w == x).all(-1),
        "right": lambda y, z: (y == z).all(-1),
        "same": lambda left, right: left == right,
    },
    batched=True,
)
VARIABLES = {"both": ("left", "right"), "left": ("left",), "identity": ("w",)}
SWAPS: dict[str, list[Any]] = {"both": ["left", "right", ("left", "right")], "left": ["left"]}


@dataclass(frozen=True)
class Training:
    """How a network learns the task, with AdamW, from 1.92 million inputs."""

    lr: float
    weight_decay: float
    batch_size: int
    steps: int


TRAININGS = {
    "decay": Training(lr=5e-3, weight_decay=0.1, batch_size=1024, steps=6000),
    "paper": Training(lr=1e-3, weight_decay=0.0, batch_size=6400, steps=3000),
}
TASK_INPUTS = 1_920_000


def sample(count: int, seed: int) -> dict[str, Tensor]:
    """Objects are 4-vectors, uniform on [-0.5, 0.5]. Each pair is equal half of the time."""
    generator = torch.Generator().manual_seed(seed)
    w, x, y, z = torch.rand(4, count, 4, generator=generator) - 0.5
    left, right = torch.rand(2, count, 1, generator=generator) < 0.5
    return {"w": w, "x": torch.where(left, w, x), "y": y, "z": torch.where(right, y, z)}


def joined(w: Tensor, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    """The network's input."""
    return torch.cat([w, x, y, z], dim=-1)


def examples(hypothesis: str, sizes: Sequence[int], seed: int) -> tuple[iv.Counterfactuals, ...]:
    """Sets that share no input, with balanced labels of which the swaps change half."""
    if hypothesis in SWAPS:
        return iv.counterfactuals(
            MODEL, sample, SWAPS[hypothesis], sizes=sizes, to_input=joined, changed=0.5, seed=seed
        )
    # A fresh object never equals the base's x, so its swap could only ever make `left` false, and
    # noise would pass for identity. So half of the sources start with their base's x.
    count = sum(sizes)
    objects = sample(2 * count, seed)
    bases, sources = torch.arange(count), torch.arange(count, 2 * count)
    chosen = sources[::2]
    equal = chosen[(objects["w"] == objects["x"]).all(-1)[chosen]]
    objects["w"][chosen] = objects["x"][chosen - count]
    objects["x"][equal] = objects["w"][equal]  # a source keeps its own relation
    data = iv.Counterfactuals(MODEL, objects, bases, {"w": sources}, to_input=joined)
    return tuple(data[part] for part in bases.split(list(sizes)))


def network(width: int) -> nn.Sequential:
    """Three hidden layers with ReLU."""
    hidden: list[nn.Module] = []
    for size in (16, width, width):
        hidden += [nn.Linear(size, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, 2))


def site(layer: int) -> iv.Site:
    """The output of a hidden layer, counted from 1."""
    return iv.Site.module(str(2 * layer - 1))


def trained(width: int, training: Training, seed: int, device: str) -> tuple[nn.Module, float]:
    """A network that has learned the task, and its accuracy on new objects."""
    torch.manual_seed(seed)
    net = network(width).to(device)
    # The examples for DAS are drawn with the seed itself, and so are new to the network.
    objects = sample(TASK_INPUTS + 19_200, seed + 1_000_000)
    inputs = joined(**objects).to(device)
    labels = MODEL.run(objects)["same"].long().to(device)
    optimizer = torch.optim.AdamW(
        net.parameters(), lr=training.lr, weight_decay=training.weight_decay, fused=True
    )
    for step in range(training.steps):
        start = step * training.batch_size % TASK_INPUTS
        batch = slice(start, start + training.batch_size)
        optimizer.zero_grad()
        torch.autograd.backward(nn.functional.cross_entropy(net(inputs[batch]), labels[batch]))
        optimizer.step()
    with torch.no_grad():
        is_right = net(inputs[TASK_INPUTS:]).argmax(-1) == labels[TASK_INPUTS:]
    return net, float(is_right.double().mean())
