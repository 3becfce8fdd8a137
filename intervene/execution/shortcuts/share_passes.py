"""Several edited copies of a batch in one pass, each of which joins it at its own layer.

The model is called with all the copies. The residual stream holds only those that have joined, one
after another, so each block's other arguments are cut down to as many rows.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from intervene.architectures import HookPoint
from intervene.errors import error_context
from intervene.execution.shortcuts.base import Shortcut, unknown_code
from intervene.execution.shortcuts.plan import ExecutionPlan
from intervene.execution.shortcuts.workload import Workload
from intervene.execution.storage.resume import BatchCopy
from intervene.hooks.core import Hook
from intervene.hooks.monkeypatch import overridden
from intervene.inputs import Inputs, Layout


class SharePasses(Shortcut):
    """Assumes that a block treats each row apart, and gets all that it needs as arguments."""

    name, summary = "share_passes", "cells run in one pass, each joining at its own layer"
    requires = ("skip_upstream",)

    def saves_work(self, workload: Workload, plan: ExecutionPlan) -> bool:
        return bool(workload.together and workload.tokens and plan.blocks(workload.groups))

    def objection(self, workload: Workload) -> str | None:
        return unknown_code(workload)

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        return [replace(plan, join=_joined)]


@contextlib.contextmanager
def _joined(inputs: Inputs, copies: Sequence[BatchCopy]) -> Iterator[tuple[Inputs, list[Hook]]]:
    """The inputs and hooks of a pass. `copies` are in the order of their resume points."""
    first = copies[0]

    size, total = inputs.layout.size, inputs.layout.size * len(copies)
    present = 0

    def join(cached: list[Tensor], x: Tensor) -> Tensor:
        nonlocal present
        parts = [x, *(own.to(x.device) for own in cached)] if present else cached
        present += len(cached)
        return torch.cat(parts)

    def edit(hooks: list[tuple[int, Hook]], x: Tensor) -> Tensor:
        parts = list(x.chunk(present))
        for copy, hook in hooks:
            with error_context(hook.point.label):
                parts[copy] = hook.change(parts[copy]) if hook.change else parts[copy]
        return torch.cat(parts)

    def shortened(value: Any) -> Any:
        if isinstance(value, Tensor) and value.ndim > 1 and len(value) == total:
            return value[: present * size]
        if type(value) is dict:
            return {key: shortened(part) for key, part in value.items()}
        return tuple(map(shortened, value)) if type(value) is tuple else value

    def on_present_rows(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        short = shortened(kwargs)
        if isinstance(alibi := kwargs.get("alibi"), Tensor):  # it has a row for each head of each
            short["alibi"] = alibi[: len(alibi) * present // len(copies)]
        return original(*shortened(args), **short)

    joining: dict[HookPoint, list[Tensor]] = {}
    edits: dict[HookPoint, list[tuple[int, Hook]]] = {}
    for index, copy in enumerate(copies):
        joining.setdefault(copy.resume.point, []).append(copy.cached)
        for hook in copy.hooks:
            edits.setdefault(hook.point, []).append((index, hook))
    hooks = [Hook(point, partial(join, cached)) for point, cached in joining.items()]
    hooks += [
        Hook(replace(point, label="In a shared pass"), partial(edit, own))
        for point, own in edits.items()
    ]

    def repeated(value: Any) -> Any:
        return torch.cat([value] * len(copies)) if isinstance(value, Tensor) else value

    layout = Layout(total, inputs.layout.length)
    kwargs = {name: repeated(value) for name, value in inputs.kwargs.items()}
    between = first.resume.blocks[len(first.resume.skipped) : len(copies[-1].resume.skipped)]
    with (
        first.resume.skipping(layout, first.cached),
        overridden(dict.fromkeys(between, on_present_rows)),
    ):
        yield Inputs(tuple(map(repeated, inputs.args)), kwargs, layout), hooks
