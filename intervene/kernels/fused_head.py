"""Losses and logits from the input of a linear head, without forming all of the logits."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from intervene.kernels import onednn
from intervene.utils.activations import Ints, at_least_float32

# The rows of the head in one chunk. They and their logits stay in the processor's cache.
_SMALLEST_CHUNK, _LARGEST_CHUNK, _LOGITS_AT_ONCE = 2048, 4096, 2**20
_SMALLEST_EXPONENT = -60.0  # what lies below adds nothing, and denormal numbers are slow


def selected_logits(head: nn.Linear, hidden: Tensor, ids: Tensor) -> Tensor:
    """`head(hidden)[row, ids[row]]` for each row."""
    selected = (at_least_float32(hidden) * head.weight[ids]).sum(1)
    return selected if head.bias is None else selected + head.bias[ids]


def fused_linear_cross_entropy(head: nn.Linear, hidden: Tensor, labels: Tensor) -> Tensor:
    """`[rows, 2]`: each label's cross-entropy, and how far its logit is above every other.

    The logits are never formed whole, and the head is read once for both the loss and its gradient.
    """
    others, highest, gradient = _other_logits(
        head, hidden.detach(), labels.numpy(), hidden.requires_grad
    )
    if hidden.requires_grad:
        others = others + ((hidden - hidden.detach()) * gradient).sum(1)
    label_logits = selected_logits(head, hidden, labels)
    return torch.stack(
        [functional.softplus(others - label_logits), label_logits.detach() - highest], dim=1
    )


def _other_logits(
    head: nn.Linear, hidden: Tensor, labels: Ints, with_gradient: bool
) -> tuple[Tensor, ...]:
    """Of the logits other than the label's: the log-sum-exp, the maximum, and its gradient.

    It takes one chunk of the head after another, and keeps running totals.
    """
    size = max(_SMALLEST_CHUNK, _LOGITS_AT_ONCE // len(hidden))
    size, lowest = min(size, _LARGEST_CHUNK), torch.finfo(hidden.dtype).min
    highest = hidden.new_full((len(hidden), 1), lowest)
    total, gradient = torch.zeros_like(highest), torch.zeros_like(hidden)
    for start in range(0, len(head.weight), size):
        weight = head.weight.detach()[start : start + size]
        bias = None if head.bias is None else head.bias.detach()[start : start + size]
        logits = onednn.linear(hidden, weight, bias)
        (rows,) = ((start <= labels) & (labels < start + size)).nonzero()
        logits.numpy()[rows, labels[rows] - start] = lowest
        new = torch.maximum(highest, logits.amax(1, keepdim=True))
        rescale, highest = (highest - new).exp_(), new
        logits.sub_(new).clamp_(min=_SMALLEST_EXPONENT).exp_()
        total.mul_(rescale).add_(logits.sum(1, keepdim=True))
        if with_gradient:
            gradient.mul_(rescale).add_(onednn.linear(logits, weight.T))
    return (highest + total.log())[:, 0], highest[:, 0], gradient / total
