"""A run: the sources first, each once and only as far as needed, then the edited base."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from intervene.architectures import Point
from intervene.bases import Coordinates
from intervene.bases.basis import bind_all
from intervene.edits import Edit, Swap
from intervene.engine.hooks import Step, forward, naming
from intervene.engine.network import Network
from intervene.engine.window import Window, joined
from intervene.errors import InputError, SiteError
from intervene.inputs import Inputs, Layout
from intervene.inputs.text import is_text
from intervene.readings import Bools, Reading
from intervene.sites import Site


@dataclass
class Tap:
    """Copies what a site selects when a pass reaches it."""

    site: Site
    point: Point
    layout: Layout
    rows: Bools | None = None
    reading: Reading = field(init=False)

    @property
    def step(self) -> Step:
        """The step that fills `reading`."""
        return Step(self.point, self._copy)

    def _copy(self, x: Tensor) -> Tensor:
        found = Window(x, self.site, self.layout, self.rows).read()
        self.reading = found.holding(found.values.clone())  # the model may go on to work in place
        return x


def run(
    network: Network,
    base: Inputs,
    edits: Sequence[Edit] = (),
    reads: Sequence[Site] = (),
    *,
    first: Sequence[Step] = (),
    last: Sequence[Step] = (),
) -> tuple[Any, list[Reading]]:
    """The model's output on `base` under `edits`, and a reading for each of `reads`.

    A source that is already a `Reading` is used as it is. `first` and `last` are further steps.
    """
    locate = network.architecture.locate
    points = [locate(edit.site) for edit in edits]
    taps = [Tap(site, locate(site), base.layout) for site in reads]
    masks = []
    for edit in edits:
        with naming(edit.site):
            masks.append(edit._row_mask(base.layout.size))
    sources, watches = _run_sources(network, base.layout, edits, masks)
    subspaces = bind_all(edit.subspace for edit in edits)
    changes = [
        Step(point, partial(_apply, edit, subspace, source, base.layout, rows))
        for point, edit, subspace, source, rows in zip(
            points, edits, subspaces, sources, masks, strict=True
        )
    ]
    steps = [*first, *changes, *(tap.step for tap in taps), *watches, *last]
    return forward(network.net, base, steps), [tap.reading for tap in taps]


def _run_sources(
    network: Network, base: Layout, edits: Sequence[Edit], masks: Sequence[Bools | None]
) -> tuple[list[Reading | None], list[Step]]:
    """Each edit's source reading, and steps for the base run that watch the sources' points.

    A source run ends at its last site, so only the base run can see that one fires twice.
    """
    runs: dict[Hashable, tuple[Inputs, list[Step]]] = {}
    found: list[Tap | Reading | None] = []
    for edit, rows in zip(edits, masks, strict=True):
        source, site = edit._source() or (None, None)
        if site is None or isinstance(source, Reading):
            found.append(source)
            continue
        point = network.architecture.locate(site)
        with naming(f"The source for {edit.site}"):
            if (key := _source_key(source)) not in runs:
                runs[key] = (network.feeder.prepare(source), [])
            inputs, steps = runs[key]
            size = inputs.layout.size
            if isinstance(edit, Swap) and size not in (1, base.size):
                raise InputError(
                    f"it has {size} rows and the base has {base.size}. Give one row, or one for "
                    "each row of the base."
                )
        paired = isinstance(edit, Swap) and size == base.size
        tap = Tap(site, point, inputs.layout, rows if paired else None)
        steps.append(tap.step)
        found.append(tap)
    for inputs, steps in runs.values():
        with naming("In a source run"):
            forward(network.net, inputs, steps, stop_early=True)
    watches = [Step(item.point, None) for item in found if isinstance(item, Tap)]
    return [item.reading if isinstance(item, Tap) else item for item in found], watches


def _source_key(source: Any) -> Hashable:
    texts = source if isinstance(source, list) else [source]
    return tuple(texts) if all(map(is_text, texts)) else id(source)


def _apply(
    edit: Edit,
    subspace: Coordinates | None,
    source: Reading | None,
    layout: Layout,
    rows: Bools | None,
    x: Tensor,
) -> Tensor:
    if not x.is_floating_point():
        raise SiteError(f"the activation is {x.dtype}, and only floating-point ones can be edited.")
    window = Window(x, edit.site, layout, rows)
    here = window.read()
    if not here.counts.any():
        return x
    if source is not None:
        source = _like(source, here, edit.site)
    real = None
    if edit.site.across == "concat":
        real, here = here.values[0].numel(), joined(here, edit.site.pad_to)
    if subspace is None:
        return window.write(edit._features(here, source).expand_as(here.values)[..., :real])
    current = here.holding(subspace.encode(here.values))
    if source is not None:
        source = source.holding(subspace.encode(source.values))
    features = edit._features(current, source).expand_as(current.values)
    return window.write(subspace.update(here.values, features)[..., :real])


def _like(source: Reading, here: Reading, site: Site) -> Reading:
    """`source` on the base's device and in its form."""
    (_, tokens, width), (_, source_tokens, source_width) = here.values.shape, source.values.shape
    if source_width != width:
        raise SiteError(
            f"the base has width {width} here and the source has width {source_width}. "
            "Use dims= to select equal widths."
        )
    source = source.holding(source.values.to(here.values.device))
    if site.across != "concat":
        return source
    if source_tokens != tokens and site.pad_to is None:
        raise SiteError(
            f"across='concat' joins {tokens} tokens in the base and {source_tokens} in the source. "
            "Select equal counts, or set pad_to=."
        )
    return joined(source, site.pad_to)
