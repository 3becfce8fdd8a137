"""Whether two runs agree up to rounding."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

# For each reduced precision of float32 products, a type that has as many digits.
_REDUCED = {"tf32": torch.float16, "bf16": torch.bfloat16}


def rounding(net: nn.Module | None, logits: Tensor) -> float:
    """The relative rounding error of the coarsest type in which `net` has computed `logits`."""
    device = logits.device.type
    if net is None:
        net = nn.Identity()
    dtypes = [logits.dtype, next((weight.dtype for weight in net.parameters()), logits.dtype)]
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        dtypes.append(torch.get_autocast_dtype(device))
    if any("_original_forward" in vars(module) for module in net.modules()):
        # Accelerate casts inside `forward` and back after it, so the logits do not show its type.
        from accelerate.state import AcceleratorState

        is_half = AcceleratorState._shared_state.get("_mixed_precision") == "fp16"
        dtypes.append(torch.float16 if is_half else torch.bfloat16)
    dtypes += [_REDUCED[name] for name in _float32_precisions(net, device) if name in _REDUCED]
    return max((torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), default=0.0)


def _float32_precisions(net: nn.Module, device: str) -> list[str]:
    """Torch's settings for the kinds of layer in `net`. cuDNN's are TF32 by default."""
    if device not in ("cuda", "cpu"):
        return []
    products: Any = torch.backends.cuda if device == "cuda" else torch.backends.mkldnn
    layers: Any = torch.backends.cudnn if device == "cuda" else torch.backends.mkldnn
    settings = [products.matmul]
    if layers.enabled:
        if any(isinstance(module, _ConvNd) for module in net.modules()):
            settings.append(layers.conv)
        if any(isinstance(module, nn.RNNBase) for module in net.modules()):
            settings.append(layers.rnn)
    return [setting.fp32_precision for setting in settings]


def mismatch(actual: Tensor, expected: Tensor, net: nn.Module | None = None) -> str | None:
    """How `actual` differs from `expected` by more than the rounding in `net`, if it does.

    Rounding in the last layer grows with the logits' size, and that in earlier layers with their
    spread. Each gets its own allowance, or GPT-2's offset of about -100 would hide real faults.
    """
    if actual.shape != expected.shape:
        return f"it gave logits {list(actual.shape)}, and the plain run {list(expected.shape)}"
    eps = rounding(net, expected)
    # Entries that both runs mask with the same infinity agree.
    masked = expected.isinf() & (actual == expected)
    actual_rows = actual.masked_fill(masked, 0).cpu().double().reshape(len(actual), -1)
    expected_rows = expected.masked_fill(masked, 0).cpu().double().reshape(len(expected), -1)
    error = (actual_rows - expected_rows).square().mean(1).sqrt().max().item()
    size = expected_rows.square().mean().sqrt().item()
    spread = (expected_rows - expected_rows.mean(1, keepdim=True)).std(correction=0).item()
    allowed = max(2 * eps, 1e-5) * size + max(8 * eps, 1e-4) * spread
    if error <= allowed:
        return None
    return f"its logits differ from the plain run's by {error:.2g}, where {allowed:.2g} is allowed"
