"""Matrix products by oneDNN, for float32 on x86 processors.

torch sends such products to MKL. Which of the two is faster depends on the processor, the number of
rows and the matrix's layout, by up to a factor of two either way, so they race. Only oneDNN has a
form for a matrix that was packed in advance. These operations are private to torch.
"""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from intervene.kernels.race import race_of

SMALLEST = 256 * 256  # a smaller matrix stays in the processor's cache, and gains nothing
FEW_ROWS = 96
# More rows are padded to a multiple of this, since oneDNN keeps about 1 MB for each shape.
_ROWS_APART = 32


def handles(x: Tensor) -> bool:
    """Whether `linear` could use oneDNN for `x`."""
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and _is_in_this_build()
    )


def linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ matrix.T + bias` with no gradient, by oneDNN or by torch's own product."""
    usual = functools.partial(functional.linear, x, matrix, bias)
    if matrix.numel() < SMALLEST or not len(x) or not handles(x):
        return usual()
    rival = functools.partial(product, x, matrix, bias)
    return race_of("oneDNN", len(x), matrix).run(usual, rival, len(x))


def product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    """The same by oneDNN. The matrix may be from `pack`."""
    rows = len(x)
    if rows <= FEW_ROWS or rows % _ROWS_APART == 0:
        return _linear(x.contiguous(), matrix, bias)
    result = _linear(functional.pad(x, (0, 0, 0, -rows % _ROWS_APART)), matrix, bias)
    # A slice would be a view, and autograd would not let the model change that in place.
    return result.resize_(rows, result.shape[1])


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
