"""RelP's corrected gradients (Rezaei Jafari et al., 2025), as overrides of some modules' `forward`.

A plain gradient holds only for a tiny change, and a patch is a large one. These rules give each
module the slope of a line through the origin, which suits a large change better. No value in the
forward pass changes.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from intervene.hooks.monkeypatch import Override
from intervene.utils.activations import at_least_float32

_ACTIVATION = re.compile("gelu|silu|swish|mish|relusquared", re.IGNORECASE)
_GATES = {"gate_proj", "gate_up_proj", "w3", "wi_0", "Wi"}
_LAST_LAYERS = {"down_proj", "w2", "wo", "Wo"}


def relp_rules(net: nn.Module) -> dict[nn.Module, Override]:
    """An override for each norm, activation function and gated MLP of `net`."""
    rules: dict[nn.Module, Override] = {}
    for module in net.modules():
        name, parts = type(module).__name__, {*module._modules, *module._parameters}
        if re.search("(Layer|RMS)Norm", name) and not module._modules:
            rules[module] = _ConstantDivisor(module)
        elif _ACTIVATION.search(name) and not module._modules and "Gated" not in name:
            rules[module] = partial(_secant, module)
        elif parts & _GATES and parts & _LAST_LAYERS:
            rules[module] = _halved
    return rules


def _has_gradient(args: tuple[Any, ...]) -> bool:
    return bool(args) and isinstance(args[0], Tensor) and args[0].requires_grad


def _secant(module: nn.Module, original: Override, /, *args: Any, **kwargs: Any) -> Any:
    """An activation function f, with the slope f(x) / x."""
    if len(args) != 1 or kwargs or not _has_gradient(args):
        return original(*args, **kwargs)
    x = args[0].detach()
    y = original(x.clone() if getattr(module, "inplace", False) else x)
    if y.shape != x.shape:  # it gates one half of its input by the other
        return original(*args)
    return _WithSlope.apply(args[0], y, (y / x).nan_to_num_(0.5))  # type: ignore[no-untyped-call]


class _WithSlope(torch.autograd.Function):
    """Gives `y`, as if that were `slope * x`."""

    @staticmethod
    def forward(context: Any, x: Tensor, y: Tensor, slope: Tensor) -> Tensor:
        context.save_for_backward(slope)
        return y.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0] * context.saved_tensors[0], None, None


def _halved(original: Override, /, *args: Any, **kwargs: Any) -> Any:
    """A gated MLP. Each factor of its product gets half of the gradient, so its input does too."""
    if _has_gradient(args):
        fixed = args[0].detach()
        args = (fixed + (args[0] - fixed) / 2, *args[1:])
    return original(*args, **kwargs)


class _NormFacts(NamedTuple):
    """Whether a norm subtracts the mean, and what it adds at the end."""

    centres: bool
    bias: Tensor


class _ConstantDivisor:
    """A norm over the last axis, whose divisor takes no gradient.

    What the module computes is found by trying it, since families order its steps differently.
    """

    def __init__(self, module: nn.Module) -> None:
        values = (getattr(module, name, None) for name in ("eps", "variance_epsilon", "epsilon"))
        self._epsilon = next((value for value in values if isinstance(value, float)), 1e-7)
        self._facts: dict[int, _NormFacts | None] = {}

    def __call__(self, original: Override, /, *args: Any, **kwargs: Any) -> Any:
        y = original(*args, **kwargs)
        if len(args) != 1 or kwargs or not _has_gradient(args):
            return y
        x = args[0]
        if x.shape[-1] not in self._facts:
            self._facts[x.shape[-1]] = _try_norm(original, x)
        facts = self._facts[x.shape[-1]]
        if facts is None:
            return y
        x = at_least_float32(x)
        if facts.centres:
            x = x - x.mean(-1, keepdim=True)
        log_divisor = (x.square().mean(-1, keepdim=True) + self._epsilon).log() / 2
        # This term is 0, and its gradient cancels the one through the norm's own divisor.
        zero = (log_divisor - log_divisor.detach()).to(y)
        return torch.addcmul(y, y.detach() - facts.bias, zero)


@torch.no_grad()
def _try_norm(norm: Callable[[Tensor], Tensor], like: Tensor) -> _NormFacts | None:
    """The facts of `norm`, or `None` if it does not normalise each vector of the last axis."""
    draw = partial(torch.rand, generator=torch.Generator().manual_seed(0))
    shape = like[:1].shape
    x, scales = (20 * draw(shape) - 10).to(like), (1 + 3 * draw(*shape[:-1], 1)).to(like)
    y = norm(x)
    if not isinstance(y, Tensor) or y.shape != x.shape:
        return None
    at_zero = norm(torch.zeros_like(x))

    def gives_the_same(other: Tensor) -> bool:
        return bool((norm(other) - y).float().norm() < 0.05 * (y - at_zero).float().norm())

    bias = at_zero.flatten(0, -2)[0]
    if not gives_the_same(x * scales) or not (at_zero == bias).all():
        return None
    return _NormFacts(gives_the_same(x + 10), bias)
