"""Whether two runs agree up to rounding."""

import torch
from torch import Tensor


def mismatch(found: Tensor, expected: Tensor) -> str | None:
    """How `found` differs from `expected` by more than rounding, if it does.

    Rounding in the last layer grows with the logits' size, and that in earlier layers with their
    spread. The two are allowed for apart, or GPT-2's offset of about -100 would hide real faults.
    """
    if found.shape != expected.shape:
        return f"it gave logits {list(found.shape)}, and the plain run {list(expected.shape)}"
    eps = torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0.0
    device = expected.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        eps = max(eps, torch.finfo(torch.get_autocast_dtype(device)).eps)
    if device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        eps = max(eps, torch.finfo(torch.float16).eps)
    # Entries that both runs mask with the same infinity agree.
    masked = expected.isinf() & (found == expected)
    a, b = (x.masked_fill(masked, 0).cpu().double().reshape(len(x), -1) for x in (found, expected))
    error = (a - b).square().mean(1).sqrt().max().item()
    size, spread = b.square().mean().sqrt().item(), (b - b.mean(1, keepdim=True)).std(correction=0)
    allowed = max(2 * eps, 1e-5) * size + max(8 * eps, 1e-4) * spread.item()
    if error <= allowed:
        return None
    return f"its logits differ from the plain run's by {error:.2g}, where {allowed:.2g} is allowed"
