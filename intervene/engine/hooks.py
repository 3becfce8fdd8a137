"""One forward pass with hooks, all of which are gone when it ends."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from intervene.architectures import Point
from intervene.engine import checkpointing
from intervene.engine.containers import Change, change_input, change_output
from intervene.errors import InterveneError, SiteError
from intervene.inputs import Inputs

# Hooks sit on shared modules. This keeps them out of other threads' passes and of nested ones.
_ACTIVE: ContextVar[object] = ContextVar("intervene_active_pass", default=None)


@dataclass(frozen=True, eq=False)
class Step:
    """Something to do to the tensor at a point. Steps at one point run in list order.

    Without `change`, the step only makes sure that the point is not reached twice.
    """

    point: Point
    change: Change | None


class _Finished(Exception):
    """Ends a pass whose steps have all run."""


class _Pass:
    def __init__(self, steps: Sequence[Step], stop_early: bool) -> None:
        self.stop_early = stop_early
        self.wants_gradients = torch.is_grad_enabled()
        self.pending = {step for step in steps if step.change}
        self.groups: dict[tuple[nn.Module, str], list[Step]] = {}
        for step in steps:
            self.groups.setdefault((step.point.module, step.point.side), []).append(step)
        self.calls = dict.fromkeys(self.groups, 0)

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        return self._visit(module, "input", (args, kwargs)) if _ACTIVE.get() is self else None

    def after(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return self._visit(module, "output", output) if _ACTIVE.get() is self else None

    def _visit(self, module: nn.Module, side: str, value: Any) -> Any:
        call = self.calls[module, side]
        self.calls[module, side] += 1
        for step in self.groups[module, side]:
            point = step.point
            with naming(point.label):
                if point.call is None and call > 0:
                    raise SiteError(
                        "the module is called more than once in a forward pass. "
                        "Say which call is meant: iv.Site.module(path, call=0)."
                    )
                if step.change is None or point.call not in (None, call):
                    continue
                if self.wants_gradients:
                    checkpointing.leave_open_regions()
                if side == "input":
                    value = change_input(module, value, point.key, step.change)
                else:
                    value = change_output(value, point.key, step.change)
            self.pending.remove(step)
        if self.stop_early and not self.pending:
            raise _Finished
        return value


@contextlib.contextmanager
def naming(label: object) -> Iterator[None]:
    """Put `label` in front of the library's errors from the block."""
    try:
        yield
    except InterveneError as error:
        error.args = (f"{label}: {error}",)
        raise


def forward(
    net: nn.Module, inputs: Inputs, steps: Sequence[Step], *, stop_early: bool = False
) -> Any:
    """Call `net` with `steps` in place. With `stop_early`, end after the last and return `None`."""
    state = _Pass(steps, stop_early)
    output = None
    with contextlib.ExitStack() as stack:
        stack.callback(_ACTIVE.reset, _ACTIVE.set(state))
        stack.enter_context(checkpointing.suspended(net, (step.point.module for step in steps)))
        # Ours go first, so that the user's hooks and `output_hidden_states` see edited values.
        for module, side in state.groups:
            stack.enter_context(
                module.register_forward_pre_hook(state.before, with_kwargs=True, prepend=True)
                if side == "input"
                else module.register_forward_hook(state.after, prepend=True)
            )
        with contextlib.suppress(_Finished):
            output = net(*inputs.args, **inputs.kwargs)
    for step in steps:
        if step in state.pending:
            point = step.point
            if calls := state.calls[point.module, point.side]:
                raise SiteError(f"{point.label}: the module was called only {calls} times.")
            raise SiteError(
                f"{point.label}: the module was never called, so the site did not fire. The model "
                "may skip it for this input, use its weights directly, or run compiled code. "
                "Choose a module that the forward pass calls."
            )
    return output


def unchanged(x: Tensor) -> Tensor:
    """A change for a step that only has to be reached."""
    return x
