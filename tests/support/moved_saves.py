"""Copies of other libraries' saves."""

import torch


def moved(layer):
    """Take a rotation away from its start, as training would."""
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (layer.weight * torch.randn_like(layer.weight)).sum().backward()
        optimizer.step()
    return layer
