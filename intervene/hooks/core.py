"""One forward pass with hooks, all of which are gone when it ends."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import einops
import torch
from torch import Tensor, nn

from intervene.architectures import HookPoint, quantization, sharding
from intervene.architectures.modifications import declare_hooks_harmless
from intervene.architectures.offloading import reloading_weights
from intervene.architectures.rope import reset_rope
from intervene.architectures.wrappers import core_of, unparallel
from intervene.errors import SiteError, error_context
from intervene.hooks.attention import attention_hook
from intervene.hooks.containers import Change, change_input, change_logits, change_output
from intervene.hooks.experts import on_experts
from intervene.hooks.integrations import checkpointing
from intervene.hooks.integrations.compilation import uncompiled
from intervene.hooks.monkeypatch import Override, overridden
from intervene.hooks.recurrence import on_recurrence
from intervene.hooks.row_groups import RowGroup, WholeActivation
from intervene.hooks.unused_edits import UnusedEdits
from intervene.inputs import Inputs, Layout
from intervene.sites import ModuleSite

declare_hooks_harmless(__name__)

_INSIDE = ("routing", "experts", "state")
Value = TypeVar("Value")
# Modules are shared, so a hook acts only if its pass is listed here: not in other threads' passes,
# nor in nested ones.
_ACTIVE: ContextVar[frozenset["HookedPass"]] = ContextVar("intervene_passes", default=frozenset())
# The model that is being called and the layout of that call, if its padding is already handled.
_PREPARED: ContextVar[tuple[nn.Module, Layout] | None] = ContextVar("intervene_call", default=None)


@dataclass(frozen=True, eq=False)
class Hook:
    """A function to apply to the tensor at a hook point. Hooks at one point run in list order.

    A hook with no `change` is a guard: it only checks that the point is not reached twice. With
    `mixes_rows`, the change of one row may depend on the others. `tokens` says which ones the
    change reads or writes, if that is known, so that a sharded model gathers no others. With
    `moves_tokens`, it only drops or repeats tokens, which each shard can do alone.
    """

    point: HookPoint
    change: Change | None
    mixes_rows: bool = False
    tokens: sharding.Tokens | None = None
    moves_tokens: bool = False


class Finished(Exception):
    """Ends a forward pass early, once all of its hooks have run."""


class HookedPass:
    """The hooks of one call of a model, and a record of which have run."""

    def __init__(self, hooks: Sequence[Hook], stop_early: bool = False) -> None:
        self.stop_early = stop_early
        self.wants_gradients = torch.is_grad_enabled()
        self._earlier_values: dict[HookPoint, Tensor] = {}
        earlier_points = dict.fromkeys(hook.point.earlier for hook in hooks if hook.change)
        self._keepers = [Hook(at, partial(self._keep, at)) for at in earlier_points if at]
        self.pending = {hook for hook in hooks if hook.change}
        self.hooks_at: dict[tuple[nn.Module, str], list[Hook]] = {}
        for hook in (*hooks, *self._keepers):
            self.hooks_at.setdefault((hook.point.module, hook.point.side), []).append(hook)
        self.calls = dict.fromkeys(self.hooks_at, 0)
        self.unused_edits = UnusedEdits()
        self.row_mixers = sum(hook.mixes_rows for hook in hooks)
        self._group: RowGroup | None = None
        self._wholes: dict[Hook, WholeActivation] = {}
        self._before_groups = dict(self.calls), set(self.pending)

    @contextlib.contextmanager
    def installed(self, net: nn.Module, *, exclusive: bool) -> Iterator[None]:
        """Register the hooks within the block. With `exclusive`, enclosing passes' hooks pause."""
        with contextlib.ExitStack() as stack:
            if exclusive:
                stack.enter_context(temporarily_set(_ACTIVE, frozenset([self])))
            else:
                _ACTIVE.set(_ACTIVE.get() | {self})
                stack.callback(lambda: _ACTIVE.set(_ACTIVE.get() - {self}))
            stack.callback(self.unused_edits.release)
            if self.hooks_at:
                stack.enter_context(uncompiled())
            hooked_modules = (module for module, _ in self.hooks_at)
            stack.enter_context(checkpointing.suspended(net, hooked_modules))
            stack.enter_context(quantization.differentiable(net))
            if self.hooks_at and sharding.is_distributed():
                self._require_gatherable(net)
                stack.enter_context(sharding.drawing_alike(net, only_if_split=not exclusive))
            # These go first, so that the user's hooks and `output_hidden_states` see edited values.
            for module, side in self.hooks_at:
                handle: contextlib.AbstractContextManager[object]
                if side == "input":
                    handle = module.register_forward_pre_hook(
                        self.before, prepend=True, with_kwargs=True
                    )
                elif side == "output":
                    # PEFT calls the `forward` of the model inside it, which skips its hooks.
                    has_logits = any(
                        hook.point.view.is_logits for hook in self.hooks_at[module, side]
                    )
                    host = unparallel(net) if has_logits and module is core_of(net) else module
                    handle = host.register_forward_hook(partial(self.after, module), prepend=True)
                elif side in _INSIDE:
                    if side == "routing" and (module, "experts") in self.hooks_at:
                        continue  # one override serves both
                    handle = overridden(
                        {module: self._inside(net, module)}, is_active=self._is_active
                    )
                else:
                    change = partial(self._visit, module, side)
                    handle = attention_hook(
                        self.hooks_at[module, side][0].point, change, self._is_active
                    )
                stack.enter_context(handle)
            yield

    @contextlib.contextmanager
    def in_groups(self) -> Iterator[None]:
        """Within the block, the batch runs as groups of rows, each after a call of `start`."""
        self._before_groups = dict(self.calls), set(self.pending)
        try:
            yield
        finally:
            self._group = None
            self._wholes = {}

    def start(self, group: RowGroup) -> None:
        """Make the hooks ready to run again, on `group`."""
        calls, pending = self._before_groups
        self._group = group
        self.calls = dict(calls)
        self.pending = set(pending)

    @property
    def is_settled(self) -> bool:
        """Whether running the groups again would change nothing."""
        return all(whole.is_settled for hook, whole in self._wholes.items() if hook.mixes_rows)

    def require_fired(self, hooks: Sequence[Hook]) -> None:
        """Raise if one of `hooks` has not run."""
        for hook in hooks:
            if hook in self.pending:
                raise never_fired(hook.point, self.calls[hook.point.module, hook.point.side])

    def _require_gatherable(self, net: nn.Module) -> None:
        parents = {child: parent for parent in net.modules() for child in parent.children()}
        for (module, side), hooks in self.hooks_at.items():
            for hook in hooks:
                if hook.point.label and module in parents:  # a shortcut's own hooks have no label
                    with error_context(hook.point.label):
                        sharding.require_gatherable(parents[module], module, side)

    def _inside(self, net: nn.Module, module: nn.Module) -> Override:
        """The `forward` for a module whose hooks are at tensors that it does not show."""
        hooks = [hook for side in _INSIDE for hook in self.hooks_at.get((module, side), ())]
        points, visit = [hook.point for hook in hooks], partial(self._visit, module)
        if sharding.shard_group(net) is not None:
            raise SiteError(f"{points[0].label}: this site is not offered in a sharded model.")
        if points[0].side != "state":
            return partial(on_experts, points, visit)
        config: Any = core_of(net).config
        return partial(
            on_recurrence, config.get_text_config(), partial(prepared_layout, net), points, visit
        )

    def _keep(self, point: HookPoint, activation: Tensor) -> Tensor:
        self._earlier_values[point] = activation.clone()
        return activation

    def _is_active(self) -> bool:
        return self in _ACTIVE.get()

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> Any:
        return self._visit(module, "input", (args, kwargs)) if self._is_active() else None

    def after(self, module: nn.Module, host: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return self._visit(module, "output", output) if self._is_active() else None

    def _visit(self, module: nn.Module, side: str, value: Any) -> Any:
        """Run the hooks at one side of `module` on `value`, and return what replaces it."""
        call = self.calls[module, side]
        self.calls[module, side] += 1
        edited: list[tuple[ModuleSite, Any, Any]] = []
        for hook in self.hooks_at[module, side]:
            point = hook.point
            with error_context(point.label):
                if point.call is None and call > 0:
                    raise SiteError(
                        "the module is called more than once in a forward pass. "
                        "Say which call is meant: iv.Site.module(path, call=0)."
                    )
                if hook.change is None or point.call not in (None, call):
                    continue
                if self.wants_gradients:
                    checkpointing.leave_open_regions()
                change = hook.change
                if self._group is not None and hook not in self._keepers:
                    whole = self._wholes.setdefault(hook, WholeActivation(change, point.view))
                    change = partial(whole.change, self._group)
                if point.earlier is not None:
                    change = partial(_beside, self._earlier_values.get(point.earlier), change)
                if sharding.is_distributed():
                    tokens = hook.tokens if self._group is None else None
                    needs_whole = not (hook.moves_tokens or change is unchanged)
                    change = sharding.on_whole(module, side, change, tokens, gathers=needs_whole)
                if point.view.axes:
                    change = partial(_rearranged, point.view.axes, change)
                if point.view.is_in_place and change is not unchanged:
                    change = partial(_in_place, change)
                if side == "input":
                    value = change_input(module, value, point.key, change)
                elif point.view.is_logits:
                    value = change_logits(value, change)
                else:
                    if point.view.is_residual:
                        _require_one_residual(value)
                    old = value
                    value = change_output(old, point.key, change)
                    if value is not old and isinstance(point.label, ModuleSite):
                        edited.append((point.label, old, value))
            self.pending.discard(hook)
        # Watching begins last, so that the reads of later hooks do not count as a use.
        for site, old, new in edited:
            self.unused_edits.watch(site, old, new)
        if self.stop_early and not self.pending:
            raise Finished
        return value


def forward(
    net: nn.Module, inputs: Inputs, hooks: Sequence[Hook], *, stop_early: bool = False
) -> Any:
    """Call `net` with `hooks`. With `stop_early`, end after the last hook and return `None`."""
    hooked_pass = HookedPass(hooks, stop_early)
    output = None
    reset_rope(net)
    with (
        prepared(net, inputs.layout),
        hooked_pass.installed(net, exclusive=True),
        reloading_weights(net),
        contextlib.suppress(Finished),
    ):
        output = net(*inputs.args, **inputs.kwargs)
        hooked_pass.unused_edits.refuse(output)
    hooked_pass.require_fired(hooks)
    return output


def active_passes() -> frozenset[HookedPass]:
    """The passes whose hooks act here."""
    return _ACTIVE.get()


@contextlib.contextmanager
def temporarily_set(variable: ContextVar[Value], value: Value) -> Iterator[None]:
    """Give a context variable another value within the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def paused() -> contextlib.AbstractContextManager[None]:
    """Let no pass's hooks act within the block."""
    return temporarily_set(_ACTIVE, frozenset())


def prepared(net: nn.Module, layout: Layout | None) -> contextlib.AbstractContextManager[None]:
    """Tell any `editing` block the layout of a call of `net`, and that its padding is handled."""
    return temporarily_set(_PREPARED, None if layout is None else (core_of(net), layout))


def prepared_layout(net: nn.Module) -> Layout | None:
    """The layout of the present call of `net`, if that is within a `prepared` block."""
    call = _PREPARED.get()
    if call is None:
        return None
    called_net, layout = call
    return layout if called_net is core_of(net) else None


def never_fired(point: HookPoint, calls: int = 0) -> SiteError:
    """The error for a point that a pass did not reach."""
    if calls:
        return SiteError(f"{point.label}: the module was called only {calls} times.")
    if point.side in ("weights", "mask"):
        return SiteError(
            f"{point.label}: this attention backend never forms its weights. Load the model with "
            "attn_implementation='eager' or 'sdpa'."
        )
    return SiteError(
        f"{point.label}: the module was never called, so the site did not fire. The model may "
        "skip it for this input, or use its weights directly. Choose a module that the forward "
        "pass calls."
    )


def _beside(earlier: Tensor | None, change: Change, activation: Tensor) -> Tensor:
    """`change`, for a point whose hooks get an `earlier` tensor in front of their own."""
    if earlier is None or earlier.shape[:-1].numel() != activation.shape[:-1].numel():
        raise SiteError("the tensor that it reads does not come first, with the same tokens.")
    both = torch.cat([earlier.reshape(*activation.shape[:-1], -1).to(activation), activation], -1)
    changed = change(both)
    return activation if changed is both else changed[..., earlier.shape[-1] :].contiguous()


def _rearranged(axes: str, change: Change, activation: Tensor) -> Tensor:
    """`change`, on `[batch, tokens, width]` with any several streams side by side."""
    if activation.ndim != len(axes.split()):  # the model has them side by side already
        return change(activation)
    usual = "batch token (stream width)" if "stream" in axes else "batch token width"
    before: Tensor = einops.rearrange(activation, f"{axes} -> {usual}")
    after = change(before)
    if after is before:
        return activation
    return einops.rearrange(after, f"{usual} -> {axes}", width=activation.shape[-1]).contiguous()


def _in_place(change: Change, activation: Tensor) -> Tensor:
    """`change`, written into `activation` itself, so that all who hold that tensor see it."""
    before = activation.clone()  # a backward pass may need the old values
    changed = change(before)
    return activation if changed is before else activation.copy_(changed)


def _require_one_residual(output: Any) -> None:
    if isinstance(output, tuple | list):
        tensors = [entry for entry in output if isinstance(entry, Tensor)]
        shapes = [tensor.shape for tensor in tensors if tensor.is_floating_point()]
        if shapes and shapes[0] in shapes[1:]:
            raise SiteError(
                "the block gives several tensors of one shape, so no one of them is the residual "
                "stream. Choose among them with iv.Site.module(path, key=...)."
            )


def unchanged(activation: Tensor) -> Tensor:
    """The `change` of a hook that only has to be reached."""
    return activation
