"""Encoders that find their features in several steps."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def features(dictionary: Any, inputs: Tensor, *, name: str, **options: Any) -> Tensor:
    """The features `[rows, count]` of `inputs` by the search called `name`."""
    return _SEARCHES[name](dictionary, inputs, **options)


def _pursuit(
    dictionary: Any, inputs: Tensor, *, steps: int, enough: float, stops_on_repeat: bool
) -> Tensor:
    """Matching pursuit: take the direction that best fits what is left, again and again.

    A row ends once what is left is shorter than `enough`, or perhaps once no new feature is added.
    """
    found = inputs.new_zeros(len(inputs), dictionary.count)
    left, goes_on = inputs, torch.ones_like(inputs[:, :1], dtype=torch.bool)
    for _ in range(steps):
        amounts, best = (left @ dictionary.encoder).relu().max(1, keepdim=True)
        amounts = amounts * goes_on
        is_new = (found.gather(1, best) == 0) & (amounts > 0)
        found = found.scatter_add(1, best, amounts)
        left = left - amounts * dictionary.decoder[best[:, 0]]
        goes_on = goes_on & (left.norm(dim=1, keepdim=True) >= enough)
        if stops_on_repeat:
            goes_on = goes_on & is_new
        if not goes_on.any():
            break
    return found


def _beliefs(
    dictionary: Any, inputs: Tensor, *, steps: int, step_size: float, retention: float, beta: float
) -> Tensor:
    """BeFOND: refine the log odds that each feature is on, and keep those that likely are.

    The dictionary's `bias` has the prior log odds, and its `encoder` weighs an error by the noise.
    """
    prior, directions = dictionary.bias, dictionary.scales[:, None] * dictionary.decoder
    own_overlap = (directions * dictionary.encoder.T).sum(1)
    rate = (1 - math.exp(-beta * step_size)) / beta
    log_odds = prior.expand(len(inputs), -1)
    for _ in range(steps):
        chances = log_odds.sigmoid()
        evidence = (inputs - chances @ directions) @ dictionary.encoder
        pull_to_prior = beta * (1 - retention) * (prior - log_odds)
        log_odds = log_odds + rate * (evidence + pull_to_prior + own_overlap * (chances - 0.5))
    found: Tensor = log_odds.sigmoid() * (log_odds > 0) * dictionary.scales
    return found


_SEARCHES: dict[str, Callable[..., Tensor]] = {"matching_pursuit": _pursuit, "befond": _beliefs}
