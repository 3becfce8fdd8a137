"""Mean ablation on a dataset: each mean is taken once, over all of its reference."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.architectures.network import Network, network_of
from intervene.data.examples import Example
from intervene.data.unbatched import as_examples
from intervene.errors import InputError, error_context
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor, without_labels
from intervene.hooks.selection import joined
from intervene.interventions.builtin import Mean, Set
from intervene.interventions.edit import Edit, as_edits
from intervene.interventions.intervention import Edits, Intervention, for_a_dataset
from intervene.model import IntervenableModel
from intervene.sites import Location
from intervene.utils.activations import Activations


def for_examples(
    model: IntervenableModel,
    edits: Edits,
    argument: str,
    examples: Iterable[Example],
    config: ExecutionConfig,
) -> Intervention:
    """What the user's `argument` means on `examples`, once it is checked and any mean is taken."""
    given = edits if isinstance(edits, Intervention) else Intervention(as_edits(edits, argument))
    if any(isinstance(edit, Mean) for edit in given.edits):
        bases = [example.base for example in examples]
        (fixed,) = with_fixed_means(network_of(model), [given._for_a_call()], bases, config)
        given = Intervention(fixed)
    intervention = for_a_dataset(given, argument)
    intervention._require_compatible(model)
    return intervention


def with_fixed_means(
    network: Network,
    edits_by_cell: Sequence[Sequence[Edit]],
    bases: list[Any],
    config: ExecutionConfig,
) -> list[list[Edit]]:
    """The edits, with a `Set` in place of each `Mean`. Its default reference is `bases`."""
    by_reference: dict[int, list[Mean]] = {}
    for edits in edits_by_cell:
        for edit in edits:
            if isinstance(edit, Mean) and edit.rows is None:
                by_reference.setdefault(id(edit.reference), []).append(edit)
    fixed: dict[Edit, Edit] = {}
    for means in by_reference.values():
        reference = bases if means[0].reference is None else means[0].reference
        with error_context(f"The reference for the mean at {means[0].site}"):
            examples = as_examples(
                network, [reference] if isinstance(reference, str) else reference
            )
            inputs = [example.base for example in examples]
            values = mean_features(network, means, inputs, config)
        for mean, value in zip(means, values, strict=True):
            edit = Set(mean.site, value, subspace=mean.subspace)
            fixed[mean] = edit._with(_strength=mean._strength, _made_for=mean._made_for)
    return [[fixed.get(edit, edit) for edit in edits] for edits in edits_by_cell]


def mean_features(
    network: Network, edits: Sequence[Mean], inputs: list[Any], config: ExecutionConfig
) -> list[Tensor]:
    """The mean features of each edit's site, from one run of each distinct input."""
    sites = [edit.site for edit in edits]
    locations = tuple(dict.fromkeys(Location(site) for site in sites))
    splits = {"reference": without_labels(inputs)}
    totals: dict[int, Tensor] = {}
    counts = np.zeros(len(edits))
    with Executor.open(network, splits, [locations], replace(config, replay=False)) as executor:
        uses = np.bincount(executor.data.bases)
        rows_by_length = np.argsort(-executor.data.lengths, kind="stable")
        for rows, by_site in executor.read(sites, rows_by_length, title="taking means"):
            for at, (edit, activations) in enumerate(zip(edits, by_site, strict=True)):
                features = _features(edit, activations)
                by_row = features.zero_filled().sum(1, dtype=torch.float32).cpu().double()
                totals[at] = totals.get(at, 0) + torch.from_numpy(uses[rows]).double() @ by_row
                counts[at] += uses[rows] @ features.counts
    return [(totals[at] / max(1, count)).float() for at, count in enumerate(counts.tolist())]


def _features(edit: Mean, activations: Activations) -> Activations:
    if activations.keys is not None:
        raise InputError("attention weights have no mean over inputs of any length.")
    if edit.site.across == "concat":
        activations = joined(activations, edit.site.pad_to)
    if edit.subspace is not None:
        activations = activations.with_values(edit.subspace.encode(activations.values))
    return activations.averaged() if edit.site.across == "mean" else activations
