"""Whether two runs agree up to rounding."""

import torch
from torch import Tensor, nn

_REDUCED = {"tf32": torch.float16, "bf16": torch.bfloat16}  # types with as many digits


def rounding(net: nn.Module | None, logits: Tensor) -> float:
    """The relative rounding error of the coarsest type in which `net` has computed `logits`."""
    device, net = logits.device.type, nn.Identity() if net is None else net
    dtypes = [logits.dtype, next((weight.dtype for weight in net.parameters()), logits.dtype)]
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        dtypes.append(torch.get_autocast_dtype(device))
    if any("_original_forward" in vars(module) for module in net.modules()):
        from accelerate.state import AcceleratorState  # it casts inside forward, and back after it

        is_half = AcceleratorState._shared_state.get("_mixed_precision") == "fp16"
        dtypes.append(torch.float16 if is_half else torch.bfloat16)
    backend = {"cuda": torch.backends.cuda, "cpu": torch.backends.mkldnn}.get(device)
    if backend is not None and backend.matmul.fp32_precision in _REDUCED:
        dtypes.append(_REDUCED[backend.matmul.fp32_precision])
    return max((torch.finfo(own).eps for own in dtypes if own.is_floating_point), default=0.0)


def mismatch(found: Tensor, expected: Tensor, net: nn.Module | None = None) -> str | None:
    """How `found` differs from `expected` by more than the rounding in `net`, if it does.

    Rounding in the last layer grows with the logits' size, and that in earlier layers with their
    spread. The two are allowed for apart, or GPT-2's offset of about -100 would hide real faults.
    """
    if found.shape != expected.shape:
        return f"it gave logits {list(found.shape)}, and the plain run {list(expected.shape)}"
    eps = rounding(net, expected)
    # Entries that both runs mask with the same infinity agree.
    masked = expected.isinf() & (found == expected)
    a, b = (x.masked_fill(masked, 0).cpu().double().reshape(len(x), -1) for x in (found, expected))
    error = (a - b).square().mean(1).sqrt().max().item()
    size, spread = b.square().mean().sqrt().item(), (b - b.mean(1, keepdim=True)).std(correction=0)
    allowed = max(2 * eps, 1e-5) * size + max(8 * eps, 1e-4) * spread.item()
    if error <= allowed:
        return None
    return f"its logits differ from the plain run's by {error:.2g}, where {allowed:.2g} is allowed"
