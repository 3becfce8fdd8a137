"""Checking that a user's own edit treats each row, and where it must each token, on its own.

An edit sees a padded batch, and on a dataset also the answer that is being scored. If it mixed
those in, a result would depend on the batch, or would have seen its own label. So a small corner of
each batch runs again alone, and must give what it gave in the batch.
"""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from intervene.errors import InputError
from intervene.utils.activations import Activations

# What an edit meets: the user's own batch, a dataset's, or a dataset's with answers after prompts.
Setting = Literal["call", "dataset", "answers"]
Function = Callable[..., Tensor]
# A threshold or a top-k can tip over by rounding, so a difference must show at all these scales.
_SCALES = (1.0, 1.07, 0.93)


def require_independent(
    function: Function,
    arguments: list[Tensor],
    result: Tensor,
    current: Activations,
    setting: Setting,
) -> None:
    """Raise if `result`, which is `function(*arguments)`, depends on what is batched with a row.

    All the tensors are `[rows, tokens, width]`.
    """
    counts = current.counts
    size, slots = result.shape[:2]
    edited = counts.nonzero()[0]
    row = int(edited[counts[edited].argmin()])
    count = int(counts[row])
    alone = setting != "call"  # the rows of a call are the user's own to mix
    has_company = count < slots or (alone and size > 1)
    if has_company and _differs(function, arguments, result, row, count, alone=alone):
        raise InputError(
            "the edit gives a row another result in a batch than alone, so it mixes rows, or mixes "
            "tokens with padding. Treat each row and each token on its own. To mix a row's tokens, "
            "give the site across='concat'."
        )
    row = int(counts.argmax())
    if setting != "answers" or counts[row] == 1:
        return
    for count in {1, int(counts[row]) - 1}:
        if _differs(function, arguments, result, row, count, alone=True):
            raise InputError(
                "the edit's result at a token depends on later tokens, so it would see the answer "
                "that is being scored. Treat each token on its own, or give the site "
                "across='concat', which mixes the prompt's tokens alone."
            )


def _differs(
    function: Function,
    arguments: list[Tensor],
    result: Tensor,
    row: int,
    count: int,
    *,
    alone: bool,
) -> bool:
    """Whether the first `count` tokens of `row` change without the later ones, or `alone`."""
    rows = slice(row, row + 1) if alone else slice(None)
    place = 0 if alone else row
    device = result.device
    cards = [device.index or 0] if device.type == "cuda" and torch.cuda.is_initialized() else []

    def on_corner(scale: float) -> Tensor:
        return function(*(scale * tensor[rows, :count] for tensor in arguments))[place]

    def random_state() -> Tensor:
        card_states = [torch.cuda.get_rng_state(card) for card in cards]
        return torch.cat([torch.get_rng_state(), *card_states])

    with torch.no_grad(), torch.random.fork_rng(cards):
        before = random_state()
        for scale in _SCALES:
            try:
                corner = on_corner(scale)
            except Exception:
                # The function takes one shape only. That is fine in a call, but not on a dataset.
                return alone
            whole = result if scale == 1 else function(*(scale * tensor for tensor in arguments))
            is_random = not torch.equal(before, random_state())
            if is_random or _agree(corner, whole[row, :count], arguments[0].dtype):
                return False
        # A function with a generator of its own differs from run to run, and is not refused.
        return torch.equal(corner, on_corner(_SCALES[-1]))


def _agree(first: Tensor, second: Tensor, dtype: torch.dtype) -> bool:
    """Whether two results are equal up to rounding."""
    eps = max(torch.finfo(kind).eps for kind in (dtype, first.dtype) if kind.is_floating_point)
    if torch.backends.cuda.matmul.fp32_precision == "tf32" and first.is_cuda:
        eps = max(eps, torch.finfo(torch.float16).eps)
    first, second = first.float().nan_to_num(), second.float().nan_to_num()
    return bool((first - second).norm() <= max(4 * eps, 1e-4) * second.norm())
