"""Stepping the optimizers of many fits as one."""

import copy
from collections import defaultdict
from collections.abc import Sequence

from torch import optim

# These update each parameter from its own gradient and state alone.
_SEPARABLE = (optim.Adam, optim.AdamW, optim.SGD, optim.RMSprop, optim.Adagrad, optim.Adamax)


def merged(optimizers: Sequence[optim.Optimizer]) -> Sequence[optim.Optimizer]:
    """One optimizer that does what all of `optimizers` do, or else those themselves.

    It shares each parameter's state with them, so that each can still be saved on its own.
    """
    first = optimizers[0]
    if len(optimizers) == 1 or not all(_are_alike(optimizer, first) for optimizer in optimizers):
        return optimizers
    owners = {p: optimizer for optimizer in optimizers for p in optimizer.param_groups[0]["params"]}
    one = copy.copy(first)
    one.param_groups = [first.param_groups[0] | {"params": list(owners)}]
    one.state = defaultdict(dict, {p: optimizer.state[p] for p, optimizer in owners.items()})
    return [one]


def step(optimizer: optim.Optimizer, lr_factor: float) -> None:
    """Apply the gradients, if there are any, at `lr_factor` times the learning rate."""
    groups = optimizer.param_groups
    if any(parameter.grad is not None for group in groups for parameter in group["params"]):
        rates = [group["lr"] for group in groups]
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate * lr_factor
        optimizer.step()
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate  # a saved optimizer holds the user's own


def _are_alike(one: optim.Optimizer, other: optim.Optimizer) -> bool:
    if type(one) not in _SEPARABLE or type(one) is not type(other) or len(one.param_groups) > 1:
        return False
    if "step" in vars(one) or one._optimizer_step_pre_hooks or one._optimizer_step_post_hooks:
        return False  # the user has attached something to it
    return one.param_groups[0] | {"params": None} == other.param_groups[0] | {"params": None}
