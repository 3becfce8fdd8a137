"""Calling and differentiating a user's function."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from intervene.effects.torch_modes import CallRecorder
from intervene.errors import InputError, InterveneError
from intervene.hooks.freezing import frozen
from intervene.model import IntervenableModel
from intervene.utils.tolerance import mismatch

Function = Callable[[Tensor], Any]


def require_function(f: object) -> None:
    """Raise unless `f` can be called on rows."""
    if isinstance(f, IntervenableModel):
        raise InputError(
            "f is an IntervenableModel. Pass model.net, or use iv.site_ace for a site."
        )
    if not callable(f):
        raise InputError(f"f must be a module or a function, not {type(f).__name__}.")


@contextlib.contextmanager
def measuring(f: Function) -> Iterator[None]:
    """Turn gradients off, and put `f` in evaluation mode if it is a module."""
    require_function(f)
    freezing = frozen(f) if isinstance(f, nn.Module) else contextlib.nullcontext()
    with freezing, torch.no_grad():
        yield


def raw_outputs(f: Function, rows: Tensor) -> Tensor:
    """`f(rows)` as a floating-point tensor, with one row for each input row."""
    result = f(rows)
    result = getattr(result, "logits", result)
    if not isinstance(result, Tensor) and not hasattr(result, "__array__"):
        raise InputError(
            f"f must return a tensor or an array, not {type(result).__name__}. "
            "Wrap it in a function that picks the output."
        )
    output = torch.as_tensor(result)
    if output.shape[:1] != rows.shape[:1]:
        raise InputError(
            f"f must give a row for each of {len(rows)} rows, not {list(output.shape)}."
        )
    return output if output.is_floating_point() else output.to(torch.get_default_dtype())


def outputs(f: Function, rows: Tensor) -> Tensor:
    """`f(rows)` as `[rows, outputs]`."""
    return raw_outputs(f, rows).reshape(len(rows), -1)


@dataclass(frozen=True)
class Profile:
    """A function's output dtype, memory use for each row, and the torch operations it calls."""

    dtype: torch.dtype
    row_bytes: int
    operations: set[str]


def profile(f: Function, rows: Tensor) -> Profile:
    """Try `f` on some of `rows`, raising unless each row's output depends on that row alone."""
    sample = torch.linspace(0, len(rows) - 1, 4).long()
    # The second batch has other neighbours and another order, as a model may look only backwards.
    with CallRecorder() as small_calls:
        small = outputs(f, rows[sample[:2]])
    with CallRecorder() as large_calls:
        large = outputs(f, rows[sample.flip(0)])
    if large.isfinite().all() and mismatch(large.flip(0)[:2], small):
        raise mixed_rows_error()
    bytes_per_row = max((large_calls.nbytes - small_calls.nbytes) // 2, 0)
    return Profile(small.dtype, bytes_per_row + rows[0].nbytes + small[0].nbytes, large_calls.names)


def mixed_rows_error() -> InputError:
    """The error for a function whose output for a row is not that row's alone."""
    return InputError(
        "The function gives a row another output in another batch. It must be deterministic and "
        "treat rows apart: call net.eval(), use batch_first=True, and take no mean or softmax over "
        "the first axis."
    )


def not_differentiable(cause: str, what: str = "f") -> InputError:
    """The error for a function that autograd cannot follow."""
    return InputError(
        f"{what} cannot be differentiated: {cause}. Write it in torch, with no detach, no_grad or "
        "NumPy. Only method='exact' of the ACE functions needs no derivatives."
    )


@contextlib.contextmanager
def differentiating(what: str = "f") -> Iterator[None]:
    """Turn gradients on, and turn autograd's errors into one that names the fix."""
    # cuDNN's recurrent kernels have no derivative in evaluation mode, and no second one at all.
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        with torch.inference_mode(False), torch.enable_grad():
            yield
    except InterveneError:
        raise
    except RuntimeError as error:
        if any(hint in str(error) for hint in ("requires grad", "derivative", "differentiate")):
            raise not_differentiable(str(error).split(". ")[0].rstrip("."), what) from error
        raise
    finally:
        torch.backends.cudnn.enabled = was_enabled


def gradient(y: Tensor, x: Tensor, *, create_graph: bool = False) -> Tensor | None:
    """The gradient of `y.sum()`, or `None` if autograd sees no path from `x`."""
    if not y.requires_grad:
        return None
    return torch.autograd.grad(
        y.sum(), x, retain_graph=True, create_graph=create_graph, allow_unused=True
    )[0]


def required_gradient(y: Tensor, x: Tensor, *, create_graph: bool = False) -> Tensor:
    """The same as `gradient`, but it raises if autograd sees no path from `x`."""
    result = gradient(y, x, create_graph=create_graph)
    if result is None:
        raise not_differentiable("no gradient reaches its input")
    return result
