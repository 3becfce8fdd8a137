"""Losses and logits from the input of a linear head, without forming all of the logits."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from intervene.kernels import onednn
from intervene.utils.activations import Ints, at_least_float32

# The head is read in chunks of rows, so that a chunk and its logits stay in the processor's cache.
_SMALLEST_CHUNK = 2048
_LARGEST_CHUNK = 4096
_LOGITS_AT_ONCE = 2**20
# Smaller exponents add nothing to a sum, and would give denormal numbers, which are slow.
_SMALLEST_EXPONENT = -60.0


def selected_logits(head: nn.Linear, hidden: Tensor, ids: Tensor) -> Tensor:
    """`head(hidden)[row, ids[row]]` for each row."""
    selected = (at_least_float32(hidden) * head.weight[ids]).sum(1)
    return selected if head.bias is None else selected + head.bias[ids]


def fused_linear_cross_entropy(head: nn.Linear, hidden: Tensor, labels: Tensor) -> Tensor:
    """`[rows, 2]`: each label's cross-entropy, and how far its logit is above every other.

    The logits are never formed whole, and the head is read once for both the loss and its gradient.
    """
    others_logsumexp, highest, gradient = _other_logits(
        head, hidden.detach(), labels.numpy(), hidden.requires_grad
    )
    if hidden.requires_grad:
        # This term is zero, and gives the sum the gradient that was computed along with it.
        others_logsumexp = others_logsumexp + ((hidden - hidden.detach()) * gradient).sum(1)
    label_logits = selected_logits(head, hidden, labels)
    return torch.stack(
        [functional.softplus(others_logsumexp - label_logits), label_logits.detach() - highest],
        dim=1,
    )


def _other_logits(
    head: nn.Linear, hidden: Tensor, labels: Ints, with_gradient: bool
) -> tuple[Tensor, ...]:
    """The log-sum-exp of the logits other than the label's, their maximum, and the sum's gradient.

    It takes one chunk of the head after another, and keeps running totals.
    """
    size = max(_SMALLEST_CHUNK, _LOGITS_AT_ONCE // len(hidden))
    size = min(size, _LARGEST_CHUNK)
    lowest = torch.finfo(hidden.dtype).min
    highest = hidden.new_full((len(hidden), 1), lowest)
    total = torch.zeros_like(highest)
    gradient = torch.zeros_like(hidden)
    for start in range(0, len(head.weight), size):
        weight = head.weight.detach()[start : start + size]
        bias = None if head.bias is None else head.bias.detach()[start : start + size]
        logits = onednn.linear(hidden, weight, bias)
        (rows,) = ((start <= labels) & (labels < start + size)).nonzero()
        logits.numpy()[rows, labels[rows] - start] = lowest
        new_highest = torch.maximum(highest, logits.amax(1, keepdim=True))
        rescale = (highest - new_highest).exp_()
        highest = new_highest
        logits.sub_(highest).clamp_(min=_SMALLEST_EXPONENT).exp_()
        total.mul_(rescale).add_(logits.sum(1, keepdim=True))
        if with_gradient:
            gradient.mul_(rescale).add_(onednn.linear(logits, weight.T))
    return (highest + total.log())[:, 0], highest[:, 0], gradient / total
