"""A grid in which each cell makes any edit, such as an ablation."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from intervene.analysis.mean_ablation import with_fixed_means
from intervene.analysis.patching.answers import predictions_by_cell, texts_by_cell, top_answer_for
from intervene.analysis.patching.layout import GridLayout
from intervene.analysis.patching.over_image import picture_of
from intervene.analysis.patching.pairs import counted_pairs, metrics_for_pairs
from intervene.analysis.patching.result import PatchGrid, sites_of
from intervene.architectures.network import Network
from intervene.data.differences import needs_differences, with_differences
from intervene.data.encoding import checked_examples
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.interventions.edit import as_edits
from intervene.interventions.intervention import Edits, Intervention, for_a_dataset, variable_of
from intervene.metrics import MetricsLike
from intervene.results.flags import Flags
from intervene.results.scores import Groups
from intervene.sites import Site

EditAt = Callable[[Site], Edits]


def edit_grid(
    network: Network,
    examples: Iterable[Example],
    layout: GridLayout,
    edit: EditAt,
    metric: MetricsLike | None,
    config: ExecutionConfig,
) -> PatchGrid:
    """Score the examples under what `edit` makes of each cell's sites."""
    if not callable(edit) or isinstance(edit, Intervention):
        raise InputError(
            "edit must make an edit from a site, as iv.Zero and lambda site: iv.Noise(site) do. "
            f"For one {type(edit).__name__} that is already made, use iv.evaluate."
        )
    if isinstance(edit, type):
        try:
            inspect.signature(edit).bind(None)
        except TypeError as error:
            raise InputError(
                f"{edit.__name__} needs more than a site ({error}). Give a function, as in "
                f"edit=lambda site: iv.{edit.__name__}(site, ...)."
            ) from None
    examples = checked_examples(examples, "examples")
    by_cell = [
        [made for site in sites_of(cell) for made in as_edits(edit(site), "What edit= gives")]
        for cell in layout.cells
    ]
    every = [made for edits in by_cell for made in edits]
    if needs_differences(made.site for made in every):
        examples = with_differences(network, examples, "examples")
    by_cell = with_fixed_means(network, by_cell, [example.base for example in examples], config)
    cells = [for_a_dataset(edits, "edit") for edits in by_cell]
    swaps = any(map(variable_of, every))

    metrics = metrics_for_pairs(metric, examples)
    asked_first, groups = metrics[0].name, list(dict.fromkeys(cell.locations for cell in cells))
    with Executor.open(
        network, {"examples": examples}, groups, config, metrics, with_sources=swaps
    ) as executor:
        indices = executor.data.splits["examples"]
        picture = picture_of(network, executor.data, layout.token_columns)
        metrics = executor.leading(metrics)
        counted = torch.from_numpy(counted_pairs(executor.data, indices, *metrics))
        added = top_answer_for(executor, metrics)
        scores = executor.score([Intervention(), *cells], indices, *metrics, *added)
    predictions = predictions_by_cell(executor, layout, scores[len(metrics) :, 1:])

    kept, grids = Groups.of(executor.data, indices), dict[str, PatchGrid]()
    for scored, by_intervention in zip(metrics, scores[: len(metrics)], strict=True):
        grids[scored.name] = PatchGrid(
            sites=[list(row) for row in layout.rows],
            axis=layout.axis,
            columns=list(layout.columns),
            metric=scored.name,
            scores=by_intervention[1:].view(len(layout.rows), -1, len(indices)),
            plan=executor.plan,
            flags=Flags(),
            method="exact",
            agreement=None,
            counted=None if counted.all() else counted,
            texts=texts_by_cell(executor, layout, scored, cells),
            predictions=predictions,
            _picture=picture,
            _facts=scored.facts,
            _groups=kept,
            _unpatched=by_intervention[:1],
        )
    return replace(grids[asked_first], metrics=grids)
