"""Running a model with edits: each source once and only as far as needed, then the base."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from einops import rearrange
from torch import Tensor
from torch.nn import functional

from intervene.architectures import HookPoint, TensorSpec
from intervene.architectures.network import Network
from intervene.errors import InputError, SiteError, error_context
from intervene.hooks.core import Hook, forward
from intervene.hooks.knockout import knock_out, point_of
from intervene.hooks.padding import forward_unpadded
from intervene.hooks.selection import SiteSelection, copy_selected, joined, select
from intervene.inputs import Inputs, Layout
from intervene.inputs.text import is_text
from intervene.interventions.bases import Coordinates
from intervene.interventions.bases.basis import bind_all
from intervene.interventions.bases.coordinates import Projection
from intervene.interventions.builtin import Apply, Mean, SourceOf, Swap
from intervene.interventions.edit import Edit
from intervene.interventions.knockout import Knockout
from intervene.sites import Site
from intervene.utils.activations import Activations, Bools, at_least_float32


@dataclass
class Capture:
    """Copies what a site selects when a pass reaches it."""

    site: Site
    point: HookPoint
    layout: Layout
    rows: Bools | None = None
    activations: Activations = field(init=False)

    @property
    def hook(self) -> Hook:
        """The hook that copies the values."""
        return Hook(self.point, self.copy, tokens=self._tokens)

    def _tokens(self, activation: Tensor) -> Tensor:
        return select(activation, self.site, self.point.view, self.layout, self.rows).places()

    def copy(self, activation: Tensor) -> Tensor:
        """Store what the site selects in `activation`, and return `activation` unchanged."""
        self.activations = copy_selected(
            activation, self.site, self.point.view, self.layout, self.rows
        )
        return activation


def run(
    network: Network,
    base: Inputs,
    edits: Sequence[Edit] = (),
    reads: Sequence[Site] = (),
    *,
    first: Sequence[Hook] = (),
    last: Sequence[Hook] = (),
    as_given: bool = False,
    stop_early: bool = False,
) -> tuple[Any, list[Activations]]:
    """The model's output on `base` under `edits`, and the activations at each of `reads`.

    A source that is already an `Activations` is used as it is.

    Args:
        first: More hooks, which run before the edits at a shared point.
        last: More hooks, which run after the edits and reads.
        as_given: Whether the base is a user's own batch. It then runs through any torch.compile or
            DDP wrapper, and each row gives what it gives alone, however it is padded.
        stop_early: Whether to end after the last hook, with no output.
    """
    captures = [Capture(site, network.architecture.locate(site), base.layout) for site in reads]
    changes, guards = edit_hooks(network, base.layout, edits)
    hooks = [*first, *changes, *(capture.hook for capture in captures), *guards, *last]
    if as_given:
        output = forward_unpadded(network, network.given, base, hooks, stop_early=stop_early)
    else:
        output = forward(network.net, base, hooks, stop_early=stop_early)
    return output, [capture.activations for capture in captures]


def edit_hooks(
    network: Network,
    layout: Layout,
    edits: Sequence[Edit],
    sources: Sequence[Activations | None] | None = None,
) -> tuple[list[Hook], list[Hook]]:
    """A hook for each edit, and the guards from `run_sources`. Sources run unless given."""
    points = [network.architecture.locate(edit.site) for edit in edits]
    masks = row_masks(edits, layout.size)
    guards: list[Hook] = []
    if sources is None:
        sources, guards = run_sources(network, edits, layout.size, masks)
    for edit, source in zip(edits, sources, strict=True):
        if source is not None:
            require_paired(edit, len(source.counts), layout.size)
    edits = [edit._for_rows(layout.row_keys) for edit in edits]
    subspaces = bind_all(edit.subspace for edit in edits)
    changes = []
    for point, edit, subspace, source, rows in zip(
        points, edits, subspaces, sources, masks, strict=True
    ):
        changes.append(edit_hook(point, edit, subspace, source, layout, rows))
    return changes, guards


def edit_hook(
    point: HookPoint,
    edit: Edit,
    subspace: Coordinates | None,
    source: Activations | None,
    layout: Layout,
    rows: Bools | None,
) -> Hook:
    """The hook that applies `edit`, as `apply` does."""
    point = point_of(edit, point)

    def tokens(activation: Tensor) -> Tensor:
        return _selection_of(edit, point.view, layout, rows, activation).places()

    change = partial(apply, edit, subspace, source, point.view, layout, rows)
    return Hook(point, change, mixes_rows(edit), None if point.side == "mask" else tokens)


def mixes_rows(edit: Edit | None) -> bool:
    """Whether what `edit` writes in one row may depend on the other rows of the batch."""
    return isinstance(edit, Apply) or (isinstance(edit, Mean) and edit.reference is None)


def row_masks(edits: Sequence[Edit], size: int) -> list[Bools | None]:
    """For each edit, a mask of the rows that it applies to in a batch of `size`, or `None`."""
    masks = []
    for edit in edits:
        with error_context(edit.site):
            masks.append(edit._row_mask(size))
    return masks


def require_paired(edit: Edit, rows: int, size: int | None) -> None:
    """Raise unless a source of `rows` rows suits a base of `size`."""
    if isinstance(edit, Swap) and size is not None and rows not in (1, size):
        raise InputError(
            f"The source for {edit.site}: it has {rows} rows and the base has {size}. Give one "
            "row, or one for each row of the base."
        )


def run_sources(
    network: Network, edits: Sequence[Edit], size: int | None, masks: Sequence[Bools | None]
) -> tuple[list[Activations | None], list[Hook]]:
    """Each edit's source activations, and guard hooks to add to the base run.

    A source run stops at its last site, so it cannot see that a module is called twice. The guards
    check the same points in the base run, which goes to the end.
    """
    runs: dict[Hashable, tuple[Inputs, Sequence[Edit], list[Hook]]] = {}
    pending: list[Capture | Activations | None] = []
    for edit, rows in zip(edits, masks, strict=True):
        source, site = edit._source() or (None, None)
        if site is None or isinstance(source, Activations):
            pending.append(source)
            continue
        if isinstance(source, SourceOf):
            raise InputError(
                f"The edit at {edit.site} takes {source.variable!r} from an example's source, and "
                "a call has no examples. Use iv.evaluate, or alignment.swaps({variable: source})."
            )
        point = network.architecture.locate(site)
        source_edits = edit.source_edits if isinstance(edit, Swap) else ()
        key = (_source_key(source), tuple(id(source_edit) for source_edit in source_edits))
        if key not in runs:
            with error_context(f"The source for {edit.site}"):
                runs[key] = (network.collator.prepare(source), source_edits, [])
        inputs, _, hooks = runs[key]
        require_paired(edit, inputs.layout.size, size)
        paired = isinstance(edit, Swap) and inputs.layout.size == size
        capture = Capture(site, point, inputs.layout, rows if paired else None)
        hooks.append(capture.hook)
        pending.append(capture)
    nested_guards: list[Hook] = []
    for inputs, source_edits, hooks in runs.values():
        with error_context("In a source run"):
            changes, guards = edit_hooks(network, inputs.layout, source_edits)
            forward_unpadded(network, network.net, inputs, [*changes, *hooks], stop_early=True)
        nested_guards += [*guards, *(Hook(hook.point, None) for hook in changes)]
    guards = [Hook(item.point, None) for item in pending if isinstance(item, Capture)]
    sources = [item.activations if isinstance(item, Capture) else item for item in pending]
    return sources, [*guards, *nested_guards]


def _source_key(source: Any) -> Hashable:
    """Equal for sources that can share a run: equal texts, or the same object."""
    texts = source if isinstance(source, list) else [source]
    return tuple(texts) if all(map(is_text, texts)) else id(source)


def apply(
    edit: Edit,
    subspace: Coordinates | None,
    source: Activations | None,
    view: TensorSpec,
    layout: Layout,
    rows: Bools | None,
    activation: Tensor,
) -> Tensor:
    """`activation` after `edit`, which acts in `subspace` and has the source values `source`."""
    if isinstance(edit, Knockout):
        return knock_out(edit, view, layout, rows, activation)
    if not activation.is_floating_point():
        raise SiteError(
            f"the activation is {activation.dtype}, and only floating-point ones can be edited."
        )
    selection = _selection_of(edit, view, layout, rows, activation)
    base = selection.read()
    if not base.counts.any():
        return activation
    if source is not None:
        if base.keys is not None and isinstance(edit, Swap):
            source = padded_keys(source, base, may_be_cached=edit.source_site is None)
        source = _match_base(source, base, edit.site)
    unpadded = None  # the width before `pad_to` adds zeros
    if edit.site.across == "concat":
        unpadded = base.values[0].numel()
        base = joined(base, edit.site.pad_to)
    if subspace is None:
        new = edit._features(base, source).expand_as(base.values)
    elif isinstance(subspace, Projection) and type(edit) is Swap:
        new = subspace.swap(base.values, edit._features(base, source))
    else:
        encoded = base.with_values(subspace.encode(base.values))
        if source is not None:
            source = source.with_values(subspace.encode(source.values))
        features = edit._features(encoded, source).expand_as(encoded.values)
        new = subspace.update(base.values, features)
    if edit._strength is not None:
        new = _scaled(base.values, new, edit._strength)
    return selection.write(new[..., :unpadded])


def _selection_of(
    edit: Edit, view: TensorSpec, layout: Layout, rows: Bools | None, activation: Tensor
) -> SiteSelection:
    if isinstance(edit, Mean) and edit.reference is None:
        # Otherwise the mean would carry the answer into the prompt's tokens.
        layout = layout.without_answers()
    return select(activation, edit.site, view, layout, rows, edit._edits_answers)


def _scaled(old: Tensor, new: Tensor, strength: Tensor) -> Tensor:
    """`old`, changed `strength` times as much as it is in `new`."""
    if strength.ndim and len(strength) != len(old):
        raise InputError(f"there are {len(strength)} strengths for a batch of {len(old)} rows.")
    old = at_least_float32(old)
    return old + strength.to(old).view(-1, 1, 1) * (new - old)


def padded_keys(source: Activations, base: Activations, *, may_be_cached: bool) -> Activations:
    """A source's attention weights, with each head padded to as many keys as in the base's batch.

    A cache keeps no counts of keys. Its examples were checked when they were encoded.
    """
    if base.keys is None or (source.keys is None and not may_be_cached):
        return source
    key_count = int(base.keys.max())
    heads = base.values.shape[2] // key_count
    if source.keys is not None:
        unequal = (base.counts > 0) & (base.keys != source.keys)
        if unequal.any():
            row = int(unequal.argmax())
            raise SiteError(
                f"the weights of row {row} are over {base.keys[row]} keys in the base and "
                f"{source.keys[row % len(source.keys)]} in the source. Use inputs of one length, "
                "or select equal counts with dims=."
            )
        heads = source.values.shape[2] // int(source.keys.max())
    by_head = rearrange(source.values, "... (head key) -> ... head key", head=heads)
    padded = functional.pad(by_head, (0, key_count - by_head.shape[-1]))
    return source.with_values(rearrange(padded, "... head key -> ... (head key)"))


def _match_base(source: Activations, base: Activations, site: Site) -> Activations:
    """`source` on the base's device, with its tokens concatenated if the site says so."""
    _, tokens, width = base.values.shape
    _, source_tokens, source_width = source.values.shape
    if source_width != width:
        raise SiteError(
            f"the base has width {width} here and the source has width {source_width}. "
            "Use dims= to select equal widths."
        )
    source = source.with_values(source.values.to(base.values.device))
    if site.across != "concat":
        return source
    if source_tokens != tokens and site.pad_to is None:
        raise SiteError(
            f"across='concat' joins {tokens} tokens in the base and {source_tokens} in the source. "
            "Select equal counts, or set pad_to=."
        )
    return joined(source, site.pad_to)
