"""E[f(x) | do(columns = setting)], by three methods, within a memory bound."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from intervene.effects.data import checked_cast, for_float64
from intervene.effects.function import (
    Function,
    differentiating,
    gradient,
    not_differentiable,
    outputs,
    profile,
    required_gradient,
)
from intervene.effects.torch_modes import Float64Mode
from intervene.errors import InputError, suggest
from intervene.utils.indexing import whole_number
from intervene.utils.warn import warn

Method = Literal["exact", "taylor", "hessian_free"]
DEFAULT_MEMORY = 2**27

# How many times the memory of a plain forward pass each method takes for one row.
_MEMORY_FACTOR = {"exact": 2, "taylor": 16, "hessian_free": 8}
# The finite-difference step, in standard deviations. It keeps rounding and truncation errors
# below about 1e-7.
_STEP = 1e-3
_NONSMOOTH_OPS = set(
    "relu relu6 leaky_relu prelu rrelu rnn_relu hardtanh hardsigmoid hardswish threshold "
    "max_pool1d max_pool2d max_pool3d maximum minimum abs clamp clamp_min clamp_max clip "
    "round floor ceil sign argmax gt ge lt le".split()
)


class Expectation:
    """The mean output of `f` over `rows` under interventions. Use it within `measuring(f)`."""

    def __init__(
        self, f: Function, rows: Tensor, method: Method, memory: int, batch_size: int | None = None
    ) -> None:
        if method not in _MEMORY_FACTOR:
            raise InputError(f"method={method!r} is unknown. {suggest(method, _MEMORY_FACTOR)}")
        if method == "hessian_free" and rows.device.type == "mps":
            raise InputError(
                "method='hessian_free' runs f in float64, which MPS does not have. Use "
                "method='taylor', or move the model to the CPU."
            )
        measured = profile(f, rows)
        if method != "exact" and not rows.is_floating_point():
            raise not_differentiable(f"its input is {rows.dtype}")
        kinks = measured.operations & _NONSMOOTH_OPS
        if method != "exact" and kinks:
            warn(
                f"f uses {', '.join(sorted(kinks))}, whose kinks a second-order expansion cannot "
                f"see: method={method!r} can be off by more than 1 on a probability. "
                "Use method='exact'."
            )
        self.dtype = torch.promote_types(measured.dtype, torch.float32)
        self._f = f
        self._method = method
        self._shape = rows.shape[1:]
        self._rows = rows.flatten(1)
        budget = whole_number(memory, "memory", minimum=1)
        self._batch_size = max(1, budget // (_MEMORY_FACTOR[method] * measured.row_bytes))
        if batch_size:
            self._batch_size = min(self._batch_size, batch_size)
        if method == "hessian_free":
            self._require_smooth_code()

    def __call__(self, columns: Sequence[int], settings: Tensor) -> Tensor:
        """`[settings, outputs]` in float64 on the host, for `settings` `[settings, columns]`."""
        if self._method == "exact":
            return self._exact(list(columns), settings)
        return self._second_order(list(columns), settings)

    def _exact(self, columns: list[int], settings: Tensor) -> Tensor:
        """The mean over the rows, with `columns` overwritten by each setting."""
        rows = self._rows
        settings = checked_cast(settings, rows.dtype, "values").to(rows.device)

        def intervened(setting: Tensor, row: Tensor) -> Tensor:
            inputs = rows[row]
            inputs[:, columns] = settings[setting]
            return self._outputs(inputs)

        return self._batched_sum(intervened, len(settings), len(rows)) / len(rows)

    def _second_order(self, columns: list[int], settings: Tensor) -> Tensor:
        """The expansion f(mu) + tr(H Sigma) / 2 about the mean row mu, whose covariance is Sigma.

        tr(H Sigma) is the sum of v'Hv over any directions v whose outer products add up to Sigma.
        Zeroing `columns` in the directions zeroes those rows and columns of Sigma.
        """
        rows = self._rows
        by_differences = self._method == "hessian_free"
        dtype = torch.float64 if by_differences else rows.dtype
        centres = self._mean.repeat(len(settings), 1)
        centres[:, columns] = settings.to(centres)
        directions = self._directions.clone()
        directions[:, columns] = 0
        centres = checked_cast(centres, dtype, "values").to(rows.device)
        directions = directions.to(dtype).to(rows.device)
        evaluate = self._outputs64 if by_differences else self._outputs
        at_mean = self._batched_sum(lambda setting, _: evaluate(centres[setting]), len(centres), 1)

        def curvature(setting: Tensor, direction: Tensor) -> Tensor:
            points = centres[setting]
            vectors = directions[direction]
            if not by_differences:
                return self._second_derivative(points, vectors)
            middle = at_mean.to(points.device)[setting]
            ahead = evaluate(points.add(vectors, alpha=_STEP))
            behind = evaluate(points.add(vectors, alpha=-_STEP))
            return ((ahead - middle) + (behind - middle)) / _STEP**2

        return at_mean + self._batched_sum(curvature, len(centres), len(directions)) / 2

    @cached_property
    def _mean(self) -> Tensor:
        return for_float64(self._rows).mean(0, dtype=torch.float64)

    @cached_property
    def _directions(self) -> Tensor:
        """Directions whose outer products add up to the 1/N covariance of the rows.

        They are eigenvectors of the standardised data, so that a feature of small scale is not
        lost.
        """
        width = self._rows.shape[1]
        covariance = self._mean.new_zeros(width, width)
        for chunk in self._rows.split(self._batch_size):
            centred = for_float64(chunk) - self._mean
            covariance += centred.T @ centred / len(self._rows)
        scale = covariance.diagonal().sqrt()
        unit = torch.where(scale > 0, scale, 1)
        variances, vectors = torch.linalg.eigh(covariance / unit / unit[:, None])
        keep = variances > 1e-12
        keep[-1] = True
        directions: Tensor = (vectors[:, keep] * variances[keep].clamp(min=0).sqrt()).T * scale
        return directions

    def _batched_sum(
        self, term: Callable[[Tensor, Tensor], Tensor], outer: int, inner: int
    ) -> Tensor:
        """For each `i < outer`, the sum of `term(i, j)` over `j < inner`, in batches of pairs."""
        sums = []
        inner_step = min(inner, self._batch_size)
        device = self._rows.device
        for i in torch.arange(outer, device=device).split(self._batch_size // inner_step):
            total = torch.zeros((), dtype=torch.float64)
            for j in torch.arange(inner, device=device).split(inner_step):
                terms = for_float64(term(i.repeat_interleave(len(j)), j.repeat(len(i))))
                total = total + terms.reshape(len(i), len(j), -1).sum(1, dtype=torch.float64)
            sums.append(total)
        return torch.cat(sums).cpu()

    def _outputs(self, rows: Tensor) -> Tensor:
        return outputs(self._f, rows.reshape(-1, *self._shape))

    def _outputs64(self, rows: Tensor) -> Tensor:
        with Float64Mode():
            return self._outputs(rows)

    def _require_smooth_code(self) -> None:
        """Refuse step functions and code outside torch, since rounding ruins finite differences."""
        with differentiating():
            rows = self._rows[:2].clone().requires_grad_()
            required_gradient(self._outputs(rows.clone()), rows)

    def _second_derivative(self, x: Tensor, v: Tensor) -> Tensor:
        """d2/dt2 of f(x + t v) for every row and output at once.

        The derivative of the outputs weighted by `u` is linear in `u`, so a last backward pass, to
        `u`, separates the outputs again.
        """
        with differentiating():
            t = torch.zeros(len(x), 1, dtype=x.dtype, device=x.device, requires_grad=True)
            y = self._outputs(x.clone() + t * v.clone())
            u = torch.ones_like(y, requires_grad=True)
            first = required_gradient(y * u, t, create_graph=True)
            if gradient(first, u) is None:
                raise not_differentiable("its backward pass has no derivative")
            second = gradient(first, t, create_graph=True)
            per_output = None if second is None else gradient(second, u)
        return torch.zeros_like(u) if per_output is None else per_output
