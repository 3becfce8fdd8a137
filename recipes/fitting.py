"""The small training loop that the ACE and CREDO recipes share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


def mlp(inputs: int, outputs: int, seed: int, width: int = 32) -> nn.Sequential:
    """Two smooth hidden layers, so that second-order methods apply."""
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.Tanh(),
        nn.Linear(width, width),
        nn.Tanh(),
        nn.Linear(width, outputs),
    )


def fit(net: nn.Module, loss: Callable[[], Tensor], steps: int, weight_decay: float = 0.0) -> None:
    """Minimise `loss` with Adam, from a rate of 0.01 down to none."""
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01, weight_decay=weight_decay)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        schedule.step()
    net.eval()


def split(count: int, seed: int) -> tuple[Tensor, Tensor]:
    """The indices of 70% of the rows for training, and of the rest for testing."""
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    return order[: count * 7 // 10], order[count * 7 // 10 :]
