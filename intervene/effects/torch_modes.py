"""Torch function modes, which watch or alter the torch calls inside any function of a user's."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from intervene.errors import InputError


class CallRecorder(TorchFunctionMode):
    """Records which functions run, and the bytes of all their results."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.nbytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and kwargs["training"]:  # raise before it updates them
            raise InputError("f normalises by the batch's statistics. Call net.eval() first.")
        result = func(*args, **(kwargs or {}))
        self.names.add(getattr(func, "__name__", "").strip("_"))
        self.nbytes += sum(leaf.nbytes for leaf in tree_leaves(result) if isinstance(leaf, Tensor))
        return result


class Float64Mode(TorchFunctionMode):
    """Runs every floating-point operation in float64, leaving the model's weights as they are."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.float, Tensor.half, Tensor.bfloat16):
            func = Tensor.double
        args, kwargs = tree_map(_to_float64, (args, kwargs or {}))
        if func in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu):
            # cuDNN would warn that the widened weights are not in one block.
            with torch.backends.cudnn.flags(enabled=False):
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        # Convert a new tensor at once, or a later in-place write would go to a copy and be lost.
        return _to_float64(result) if isinstance(result, Tensor) else result


def _to_float64(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.double()
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    return value


class RunningStatsMode(TorchFunctionMode):
    """Makes batch normalisation use its running statistics.

    With the batch's own, the sum of the outputs hardly depends on any input, and the slopes taken
    from that sum would all be near zero.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.batch_norm and kwargs["training"]:
            inputs, mean, variance = args
            if mean is None:
                raise InputError(
                    "f has batch normalisation without running statistics, so a row has no slope "
                    "of its own. Use track_running_stats=True, or layer normalisation."
                )
            args = (inputs, mean.clone(), variance.clone())
            kwargs = kwargs | {"training": False}
        return func(*args, **(kwargs or {}))
