"""Checking examples, and encoding them as a dataset."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from intervene.architectures.network import Network
from intervene.data.answers import Answers, encode_answers
from intervene.data.causal.columns import differ
from intervene.data.causal.data import Counterfactuals
from intervene.data.causal.infos import DrawnInfos
from intervene.data.dataset import EncodedDataset, example_name
from intervene.data.differences import needs_differences, with_differences
from intervene.data.examples import AnyOf, Example
from intervene.data.labels import Labels
from intervene.errors import Argument, InputError, SiteError, error_context, suggest
from intervene.inputs.batch import Batch, as_batch, needs_text
from intervene.inputs.layout import positions
from intervene.inputs.tables import (
    Table,
    TensorTable,
    TokenTable,
    are_token_ids,
    tensor_table,
    token_rows,
    token_table,
)
from intervene.inputs.tokens import TokenRow
from intervene.sites import AnyLocation, ModuleSite, Site
from intervene.utils.activations import Ints
from intervene.utils.indexing import New, hashable


def build(
    network: Network,
    locations: Sequence[AnyLocation],
    parts: Mapping[str, Iterable[Example]],
    unplaced: Sequence[str] = (),
    *,
    with_base_labels: bool = False,
    keeps_all_tokens: bool = True,
) -> EncodedDataset:
    """Encode the examples of each part, raising for a bad one before anything has run.

    They may swap the variables of `locations`, and the `unplaced` ones.

    Args:
        with_base_labels: Whether a metric scores the base labels.
        keeps_all_tokens: Whether a masked language model gives the logits of all tokens, provided
            that no label is text. Otherwise it is scored at the masks.
    """
    placed_variables = [at.variable for at in locations if at.variable is not None]
    variables = tuple(dict.fromkeys([*placed_variables, *unplaced]))
    from_arrays = _from_arrays(network, variables, parts)
    if from_arrays is not None:
        return from_arrays
    if needs_differences(site for at in locations for site in (at.site, at.source_site)):
        parts = {
            name: with_differences(network, checked_examples(part, name), name)
            for name, part in parts.items()
        }
    examples, splits = _gather(parts)
    origins = {i: example.origin for i, example in enumerate(examples) if example.origin}
    called = partial(example_name, splits, origins)
    # Inputs are listed as all the bases, then each (example, variable) that has a source.
    swapped = [(i, name) for i, example in enumerate(examples) for name in example.sources]
    for i, name in swapped:
        _require_variable(name, variables, called(i))
    items = [as_batch(example.base) for example in examples]
    items += [as_batch(examples[i].sources[name]) for i, name in swapped]

    def who(item: int) -> str:
        """What errors call an input. The bases of extra examples are numbered after `items`."""
        if item >= len(items):
            return called(answers.parents[item - len(items)], "base")
        if item < len(examples):
            return called(item, "base")
        example, variable = swapped[item - len(examples)]
        return called(example, variable=variable)

    items = [
        with_text(network, item, who(i)) if needs_text(item) else item
        for i, item in enumerate(items)
    ]
    is_answer = (
        isinstance(example.label, str | AnyOf) or example.choices is not None
        for example in examples
    )
    at_masks = network.architecture.is_masked_lm and (not keeps_all_tokens or any(is_answer))
    prompts = [item.inputs for item in items[: len(examples)]]
    answers = encode_answers(
        network, examples, prompts, called, with_base_labels=with_base_labels, at_masks=at_masks
    )
    labels = Labels.of(answers.labels)
    mask_tokens = None
    # The item that is the base of each example, the extra ones included.
    base_items = [*range(len(examples)), *range(len(items), len(items) + len(answers.parents))]

    table: Table
    rows = token_rows(network.collator, items, who)
    if rows is not None:
        rows += [rows[parent] for parent in answers.parents]
        if at_masks:
            mask_tokens = _mask_tokens(network, rows, answers, who)
        else:
            for i in np.flatnonzero(labels.counts > 1).tolist():
                item = base_items[i]
                rows[item] = _teacher_forced(network, rows[item], answers.labels[i])
        table, places = token_table(network.collator, rows, who)
    elif labels.counts.max() > 1:
        raise InputError("An answer of several tokens needs text or input_ids as its base.")
    else:
        table, places = tensor_table(network.collator, items, who)

    sources = {name: np.full(len(examples), -1) for name in variables}
    for (i, name), place in zip(swapped, places[len(examples) :], strict=False):
        sources[name][i] = place
    for name, source_rows in sources.items():
        sources[name] = np.append(source_rows, source_rows[answers.parents])
    extras = {i: called(parent) for i, parent in enumerate(answers.parents, start=len(examples))}
    bases = places[base_items]
    is_simple = not answers.has_choices and (_are_token_pairs(answers) or not with_base_labels)
    data = EncodedDataset(
        splits,
        table,
        bases,
        sources,
        labels,
        Labels.of(answers.base_labels),
        np.array(answers.changes),
        np.zeros_like(bases),
        origins=origins | extras,
        infos={i: example.info for i, example in enumerate(examples) if example.info},
        answers=None if is_simple else answers,
        mask_tokens=mask_tokens,
        base_label_forms=answers.base_label_forms,
    )
    if isinstance(table, TokenTable):
        data.ends[:] = [table.rows[row].length - 1 for row in bases]
        _locate_tokens(network, data, table, locations)
    return data


def _teacher_forced(network: Network, row: TokenRow, answer: Sequence[int]) -> TokenRow:
    """`row` with all but the last token of `answer`, so that one run predicts all of them."""
    if network.architecture.is_encoder_decoder:
        return replace(row, answer=tuple(answer[:-1]))
    return row.followed_by(answer[:-1], network.architecture.answer_token_type)


def _are_token_pairs(answers: Answers) -> bool:
    """Whether each example compares at most two forms, each of one token."""
    return all(
        len(candidates) <= 2 and all(len(form.tokens) == 1 for form in candidates)
        for candidates in answers.candidates
    )


def _locate_tokens(
    network: Network, data: EncodedDataset, table: TokenTable, locations: Sequence[AnyLocation]
) -> None:
    """Check the tokens that each location selects, and fill `data.first_tokens`."""
    # Sites that differ only in their layer select the same tokens, and share an entry.
    known: dict[Hashable, Ints] = {}
    for location in dict.fromkeys(locations):
        site, variable, source_site = location.site, location.variable, location.source_site
        if isinstance(site.token, New):
            continue
        view = network.architecture.locate(site).view
        can_count = all(_has_input_tokens(network, end) for end in {site, source_site})
        keys = (view.keys == "main", hashable(site.dims) if view.keys else None)
        tokens = hashable(site.token), hashable(source_site.token)
        key = (variable, can_count, tokens, site.across, site.pad_to, keys)
        if key not in known:
            with error_context(site):
                if view.keys == "main" and variable is not None:
                    _require_equal_keys(data, table, site, variable)
                known[key] = _first_tokens(data, table, location, can_count)
        data.first_tokens[location] = known[key]


def _has_input_tokens(network: Network, site: Site) -> bool:
    """Only a run can count another stream's tokens, or tell whether a path has any."""
    may_lack_tokens = isinstance(site, ModuleSite) and site.token is None
    return network.architecture.locate(site).view.stream == "main" and not may_lack_tokens


def _mask_tokens(
    network: Network, rows: Sequence[TokenRow], answers: Answers, who: Callable[[int], str]
) -> Labels:
    """The positions of the masks in each base, which must be as many as its answers' tokens."""
    mask = getattr(network.collator.tokenizer, "mask_token_id", None)
    if mask is None:
        raise InputError(
            "A masked language model is scored at its mask token, which needs a tokenizer that has "
            "one: iv.IntervenableModel(net, tokenizer=tok)."
        )
    positions_by_example = []
    for index, candidates in enumerate(answers.candidates):
        ids = rows[index].fields["input_ids"]
        mask_positions = [position for position, token in enumerate(ids) if token == mask]
        for count in {len(answers.labels[index]), *(len(form.tokens) for form in candidates)}:
            if count != len(mask_positions):
                raise InputError(
                    f"{who(index)} has {len(mask_positions)} mask tokens, and one of its answers "
                    f"has {count} tokens. A masked language model needs a mask for each."
                )
        positions_by_example.append(mask_positions)
    return Labels.of(positions_by_example)


def with_text(network: Network, item: Batch, who: str = "the conversation") -> Batch:
    """`item`, with a conversation written out as text."""
    if not needs_text(item):
        return item
    return Batch(network.collator.with_text(item.inputs, who), spans=item.spans)


def _from_arrays(
    network: Network, variables: tuple[str, ...], parts: Mapping[str, Iterable[Example]]
) -> EncodedDataset | None:
    """The dataset, with no object for each example, if all parts are tensors of one form."""
    sets = [part for part in parts.values() if isinstance(part, Counterfactuals) and len(part)]
    tensors = [part._pool.tensors for part in sets if part._pool.tensors]
    if len(tensors) < len(parts) or are_token_ids(network.collator, tensors[0].keys()):
        return None
    labels = [torch.as_tensor(part._labels).cpu() for part in sets]
    forms = []
    for inputs, targets in zip(tensors, labels, strict=True):
        input_forms = {name: (column.shape[1:], column.dtype) for name, column in inputs.items()}
        forms.append((input_forms, targets.shape[1:]))
    if any(form != forms[0] for form in forms):
        return None
    values = torch.cat(labels)
    if values.ndim > 1 and network.architecture.language_head is not None:
        return None

    splits: dict[str, Ints] = {}
    places, kept = [], []
    size = 0
    for name, part in zip(parts, sets, strict=True):
        for variable, rows in part.sources.items():
            if (rows >= 0).any():
                _require_variable(variable, variables, name)
        splits[name] = np.arange(len(part)) + sum(len(split) for split in splits.values())
        unused = np.full(len(part), -1)
        rows = np.stack(
            [part.bases, *(part.sources.get(variable, unused) for variable in variables)]
        )
        used, place_among_used = np.unique(part._pool.first[rows[rows >= 0]], return_inverse=True)
        rows[rows >= 0] = size + place_among_used
        places.append(rows)
        kept.append(torch.from_numpy(used))
        size += len(used)
    columns = {
        name: torch.cat([inputs[name][rows] for inputs, rows in zip(tensors, kept, strict=True)])
        for name in tensors[0]
    }
    bases, *sources = np.concatenate(places, axis=1)
    changes = np.concatenate([differ(part._labels, part._base_labels) for part in sets])
    if values.ndim == 1 and not values.is_floating_point():
        values = values.long()
    base_values = torch.full((len(values),), -1)
    if values.dtype == torch.int64 and values.ndim == 1:
        base_values = torch.cat([torch.as_tensor(part._base_labels).cpu() for part in sets]).long()
    return EncodedDataset(
        splits,
        TensorTable(network.collator, columns, None),
        bases,
        dict(zip(variables, sources, strict=True)),
        Labels.one_each(values),
        Labels.one_each(base_values),
        changes.astype(np.int64),
        np.zeros_like(bases),
        infos=DrawnInfos([part._info for part in sets]),
    )


def _require_variable(variable: str, variables: tuple[str, ...], who: str) -> None:
    if variable not in variables:
        raise InputError(
            f"{who} swaps {variable!r}, which is not a variable of the alignment or of any edit. "
            + suggest(variable, variables)
        )


def checked_examples(entries: Iterable[Example], part: str) -> list[Example]:
    """The examples of one part, as a list."""
    examples = list(entries) if isinstance(entries, Iterable) else []
    if not examples:
        raise InputError(f"{part} must be a non-empty list of iv.Example.")
    for index, example in enumerate(examples):
        if not isinstance(example, Example):
            raise InputError(
                f"{part}[{index}] must be an iv.Example, not {type(example).__name__}. Write "
                "iv.Example(base, {'X': source}, label), with {} if there is no source."
            )
    return examples


def rereadable(examples: Iterable[Example], name: str) -> Counterfactuals | list[Example]:
    """`examples` as a sequence that can be read several times, as a generator cannot."""
    if isinstance(examples, Counterfactuals) and len(examples):
        return examples
    return checked_examples(examples, name)


def with_labels_optional(parts: Mapping[str, Iterable[Example]]) -> Mapping[str, Iterable[Example]]:
    """`parts`, for a metric that reads no encoded label. Unless all have answers, none has."""
    labels = [example.label for part in parts.values() for example in part]
    if all(
        isinstance(label, int | AnyOf) or (isinstance(label, str) and label) for label in labels
    ):
        return parts
    blank: dict[str, Any] = {"label": 0.0, "base_label": None, "choices": None}
    return {name: [replace(example, **blank) for example in part] for name, part in parts.items()}


def _gather(parts: Mapping[str, Iterable[Example]]) -> tuple[list[Example], dict[str, Ints]]:
    examples: list[Example] = []
    splits = {}
    for part, entries in parts.items():
        checked = checked_examples(entries, part)
        splits[part] = np.arange(len(checked)) + len(examples)
        examples += checked
    return examples, splits


def _require_equal_keys(data: EncodedDataset, table: TokenTable, site: Site, variable: str) -> None:
    """Check that each swap of attention weights has as many keys in its source as in its base."""
    for i in (data.sources[variable] >= 0).nonzero()[0].tolist():
        base_name, source_name = data.name(i, "base"), data.name(i, variable=variable)
        in_base = len(positions(site.dims, table.rows[data.bases[i]].length, {}, base_name))
        source = table.rows[data.sources[variable][i]]
        in_source = len(positions(site.dims, source.length, {}, source_name))
        if in_base != in_source:
            raise SiteError(
                f"the weights are over {in_base} keys in {base_name} and {in_source} in "
                f"{source_name}. Use inputs of one length, or select equal counts with dims=."
            )


def _first_tokens(
    data: EncodedDataset, table: TokenTable, location: AnyLocation, can_count: bool
) -> Ints:
    """Check the tokens that each example edits, and give an entry of `first_tokens`."""
    site, variable = location.site, location.variable
    sources = data.bases if variable is None else data.sources[variable]
    examples = (sources >= 0).nonzero()[0]
    firsts = np.stack([data.ends] * 2)
    if not can_count:
        firsts[:, examples] = 0
        return firsts
    for i in examples.tolist():
        base, source = table.rows[data.bases[i]], table.rows[sources[i]]
        base_name, source_name = data.name(i, "base"), data.name(i, variable=variable)
        in_base = positions(site.token, base.length, base.spans, base_name)
        in_source = positions(location.source_site.token, source.length, source.spans, source_name)
        if site.pad_to is not None:
            for name, count in ((base_name, len(in_base)), (source_name, len(in_source))):
                if count > site.pad_to:
                    raise SiteError(f"it selects {count} tokens in {name}, more than pad_to.")
        elif len(in_base) != len(in_source) and site.across != "mean":
            raise SiteError(
                f"it selects {len(in_base)} tokens in {base_name} "
                f"and {len(in_source)} in {source_name}. ",
                "Select equal counts, or use ",
                Argument("across", "mean"),
                ".",
            )
        firsts[:, i] = min(in_base), min(in_source)
    return firsts
