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
from intervene.inputs.images import features
from intervene.inputs.images.features import ENCODED


class SharePasses(Shortcut):
    """Assumes that a block treats each row apart, and gets all that it needs as arguments."""

    name = "share_passes"
    summary = "cells run in one pass, each joining at its own layer"
    requires = ("skip_upstream",)

    def saves_work(self, workload: Workload, plan: ExecutionPlan) -> bool:
        if any(at.site.component == "recurrent_state" for group in workload.groups for at in group):
            return False  # Every row would run again for each cell's token.
        return bool(workload.together and workload.tokens and plan.blocks(workload.groups))

    def objection(self, workload: Workload) -> str | None:
        return unknown_code(workload.network)

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        return [replace(plan, join=_joined)]


@contextlib.contextmanager
def _joined(inputs: Inputs, copies: Sequence[BatchCopy]) -> Iterator[tuple[Inputs, list[Hook]]]:
    """The inputs and hooks of a pass. `copies` are in the order of their resume points."""
    shared_pass = _SharedPass(inputs.layout.size, len(copies))
    joining: dict[HookPoint, list[Tensor]] = {}
    edits: dict[HookPoint, list[tuple[int, Hook]]] = {}
    for number, copy in enumerate(copies):
        joining.setdefault(copy.resume.point, []).append(copy.cached)
        for hook in copy.hooks:
            edits.setdefault(hook.point, []).append((number, hook))
    hooks = [Hook(point, partial(shared_pass.join, cached)) for point, cached in joining.items()]
    for point, numbered_hooks in edits.items():
        edit = partial(shared_pass.edit, numbered_hooks)
        tokens = partial(shared_pass.tokens, numbered_hooks)
        hooks.append(Hook(replace(point, label="One of the edits"), edit, tokens=tokens))

    def repeated(value: Any) -> Any:
        return torch.cat([value] * len(copies)) if isinstance(value, Tensor) else value

    layout = Layout(inputs.layout.size * len(copies), inputs.layout.length)
    args = tuple(repeated(value) for value in inputs.args)
    kwargs = {name: repeated(value) for name, value in inputs.kwargs.items()}
    if ENCODED in kwargs:
        kwargs[ENCODED] = features.repeated(kwargs[ENCODED], len(copies))
    if getattr(kwargs.get("position_ids"), "ndim", 2) == 3:  # the axes of an image come first
        kwargs["position_ids"] = inputs.kwargs["position_ids"].repeat(1, len(copies), 1)
    first, last = copies[0].resume, copies[-1].resume
    # These blocks run before the last copy has joined.
    early_blocks = first.blocks[len(first.skipped) : len(last.skipped)]
    with (
        first.skipping(layout, copies[0].cached),
        overridden(dict.fromkeys(early_blocks, shared_pass.on_joined_rows)),
    ):
        yield Inputs(args, kwargs, layout), hooks


class _SharedPass:
    """Counts the copies that have joined a pass, and applies blocks and edits to their rows."""

    def __init__(self, rows_per_copy: int, copy_count: int) -> None:
        self._rows_per_copy = rows_per_copy
        self._copy_count = copy_count
        self._joined_count = 0

    def join(self, cached: list[Tensor], hidden: Tensor) -> Tensor:
        """A hook that adds some copies' cached activations to the residual stream."""
        if self._joined_count:
            parts = [hidden, *(tensor.to(hidden.device) for tensor in cached)]
        else:
            parts = cached  # Until the first copy joins, the stream is only a placeholder.
        self._joined_count += len(cached)
        return torch.cat(parts)

    def edit(self, numbered_hooks: list[tuple[int, Hook]], hidden: Tensor) -> Tensor:
        """A hook that applies each of some hooks to the copy with its number."""
        parts = list(hidden.chunk(self._joined_count))
        for number, hook in numbered_hooks:
            if hook.change:
                with error_context(hook.point.label):
                    parts[number] = hook.change(parts[number])
        return torch.cat(parts)

    def tokens(self, numbered_hooks: list[tuple[int, Hook]], hidden: Tensor) -> Tensor:
        """The places of those that `edit` reads or writes."""
        parts, places = hidden.chunk(self._joined_count), []
        per_copy = parts[0].shape[:-1].numel()
        for number, hook in numbered_hooks:
            every = torch.arange(per_copy, device=hidden.device)
            in_copy = hook.tokens(parts[number]) if hook.tokens else every
            places.append(number * per_copy + in_copy)
        return torch.cat(places)

    def on_joined_rows(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a block with its arguments cut down to the copies that have joined."""
        short_kwargs = self._shortened(kwargs)
        alibi = kwargs.get("alibi")
        if isinstance(alibi, Tensor):
            # This argument has one entry for each head of each row.
            short_kwargs["alibi"] = alibi[: len(alibi) * self._joined_count // self._copy_count]
        return original(*self._shortened(args), **short_kwargs)

    def _shortened(self, value: Any) -> Any:
        all_rows = self._rows_per_copy * self._copy_count
        if isinstance(value, Tensor) and value.ndim > 1 and len(value) == all_rows:
            return value[: self._rows_per_copy * self._joined_count]
        if type(value) is dict:
            return {key: self._shortened(part) for key, part in value.items()}
        if type(value) is tuple:
            return tuple(self._shortened(part) for part in value)
        return value
