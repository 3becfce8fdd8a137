"""Matrix products by oneDNN, for float32 on x86 processors.

torch sends such products to MKL, which on AMD's processors reaches about 60% of oneDNN's rate, and
which has no form for a matrix that was packed in advance. These operations are private to torch.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional


def handles(x: Tensor) -> bool:
    """Whether `linear` would use oneDNN for `x`."""
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and _is_in_this_build()
    )


def linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ matrix.T + bias`, with no gradient. The matrix may be from `pack`."""
    if not (matrix.is_mkldnn or handles(x)):
        return functional.linear(x, matrix, bias)
    return _linear(x.contiguous(), matrix, bias)


def pack(matrix: Tensor, rows: int) -> Tensor:
    """A copy of `matrix` in the layout that oneDNN otherwise makes anew for each product."""
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(matrix, rows)
    return packed


def _linear(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
    return result


@functools.cache
def _is_in_this_build() -> bool:
    if not torch.backends.mkl.is_available():  # other processors have faster libraries of their own
        return False
    x = torch.arange(12, dtype=torch.float32, device="cpu").view(3, 4)
    try:
        return all(torch.equal(_linear(x, matrix, None), x @ x.T) for matrix in (x, pack(x, 3)))
    except (AttributeError, RuntimeError):
        return False
