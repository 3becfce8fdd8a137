"""Checking examples, and encoding them as a dataset."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from intervene.architectures.network import Network
from intervene.data.answers import Answers, encode_answers
from intervene.data.causal.columns import differ
from intervene.data.causal.data import Counterfactuals
from intervene.data.causal.infos import DrawnInfos
from intervene.data.dataset import EncodedDataset, example_name
from intervene.data.examples import AnyOf, Example
from intervene.data.labels import Labels
from intervene.errors import Argument, InputError, SiteError, error_context, suggest
from intervene.inputs.batch import Batch, as_batch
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
from intervene.inputs.text import rendered
from intervene.inputs.tokens import TokenRow
from intervene.sites import Location, ModuleSite, Site
from intervene.utils.activations import Ints
from intervene.utils.indexing import hashable


def build(
    network: Network,
    locations: Sequence[Location],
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
    placed_variables = [variable for _, variable in locations if variable is not None]
    variables = tuple(dict.fromkeys([*placed_variables, *unplaced]))
    if (quick := _from_arrays(network, variables, parts)) is not None:
        return quick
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
        if item >= len(items):
            return called(answers.parents[item - len(items)], "base")
        if item < len(examples):
            return called(item, "base")
        example, variable = swapped[item - len(examples)]
        return called(example, variable=variable)

    items = [
        with_text(network, x, who(i)) if isinstance(x.inputs, list) else x
        for i, x in enumerate(items)
    ]
    is_answer = (isinstance(e.label, str | AnyOf) or e.choices is not None for e in examples)
    at_masks = network.architecture.is_masked_lm and (not keeps_all_tokens or any(is_answer))
    prompts = [item.inputs for item in items[: len(examples)]]
    answers = encode_answers(
        network, examples, prompts, called, with_base_labels=with_base_labels, at_masks=at_masks
    )
    labels, mask_tokens = Labels.of(answers.labels), None
    # The item that is the base of each example, the extra ones included.
    base_items = [*range(len(examples)), *range(len(items), len(items) + len(answers.parents))]

    table: Table
    if (rows := token_rows(network.collator, items, who)) is not None:
        rows += [rows[parent] for parent in answers.parents]
        if at_masks:
            mask_tokens = _mask_tokens(network, rows, answers, who)
        for i in (labels.counts > 1).nonzero()[0].tolist() if not at_masks else ():
            row, given = rows[base_items[i]], answers.labels[i][:-1]
            is_decoded = network.architecture.is_encoder_decoder
            rows[base_items[i]] = (
                replace(row, answer=tuple(given)) if is_decoded else row.followed_by(given)
            )
        table, places = token_table(network.collator, rows, who)
    elif labels.counts.max() > 1:
        raise InputError("An answer of several tokens needs text or input_ids as its base.")
    else:
        table, places = tensor_table(network.collator, items, who)

    sources = {name: np.full(len(examples), -1) for name in variables}
    for (i, name), place in zip(swapped, places[len(examples) :], strict=False):
        sources[name][i] = place
    sources = {name: np.append(own, own[answers.parents]) for name, own in sources.items()}
    extras = {len(examples) + at: called(parent) for at, parent in enumerate(answers.parents)}
    bases, candidates = places[base_items], (x for own in answers.candidates for x in own)
    is_pair = all(len(x.tokens) == 1 for x in candidates) and max(map(len, answers.candidates)) <= 2
    is_simple = not answers.has_choices and (is_pair or not with_base_labels)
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
        placed: dict[Hashable, Ints] = {}  # sites that differ only in layer select the same tokens
        for site, variable in dict.fromkeys(locations):
            # Only a run can count another stream's tokens, or tell whether a path has any.
            view = network.architecture.locate(site).view
            is_known = view.stream == "main" and not (
                isinstance(site, ModuleSite) and site.token is None
            )
            keys = view.keys == "main", hashable(site.dims) if view.keys else None
            key = (variable, is_known, hashable(site.token), site.across, site.pad_to, keys)
            if key not in placed:
                with error_context(site):
                    if view.keys == "main" and variable is not None:
                        _require_equal_keys(data, table, site, variable)
                    placed[key] = _first_tokens(data, table, site if is_known else None, variable)
            data.first_tokens[Location(site, variable)] = placed[key]
    return data


def _mask_tokens(
    network: Network, rows: Sequence[TokenRow], answers: Answers, who: Callable[[int], str]
) -> Labels:
    """The positions of the masks in each base, which must be as many as its answers' tokens."""
    if (mask := getattr(network.collator.tokenizer, "mask_token_id", None)) is None:
        raise InputError(
            "A masked language model is scored at its mask token, which needs a tokenizer that has "
            "one: iv.IntervenableModel(net, tokenizer=tok)."
        )
    found = []
    for index, candidates in enumerate(answers.candidates):
        found.append([at for at, x in enumerate(rows[index].fields["input_ids"]) if x == mask])
        for count in {len(answers.labels[index]), *(len(own.tokens) for own in candidates)}:
            if count != len(found[-1]):
                raise InputError(
                    f"{who(index)} has {len(found[-1])} mask tokens, and one of its answers has "
                    f"{count} tokens. A masked language model needs a mask for each."
                )
    return Labels.of(found)


def with_text(network: Network, item: Batch, who: str = "the conversation") -> Batch:
    """`item`, with a conversation written out as text."""
    if not isinstance(item.inputs, list):
        return item
    return Batch(rendered(network.collator.tokenizer, item.inputs, who), spans=item.spans)


def _from_arrays(
    network: Network, variables: tuple[str, ...], parts: Mapping[str, Iterable[Example]]
) -> EncodedDataset | None:
    """The dataset, with no object for each example, if all parts are tensors of one form."""
    sets = [part for part in parts.values() if isinstance(part, Counterfactuals) and len(part)]
    tensors = [part._pool.tensors for part in sets if part._pool.tensors]
    if len(tensors) < len(parts) or are_token_ids(network.collator, tensors[0].keys()):
        return None
    labels = [torch.as_tensor(part._labels).cpu() for part in sets]
    forms = [
        ({name: (x.shape[1:], x.dtype) for name, x in own.items()}, targets.shape[1:])
        for own, targets in zip(tensors, labels, strict=True)
    ]
    values = torch.cat(labels) if forms.count(forms[0]) == len(forms) else None
    if values is None or (values.ndim > 1 and network.architecture.language_head is not None):
        return None

    splits: dict[str, Ints] = {}
    places, kept, size = [], [], 0
    for name, part in zip(parts, sets, strict=True):
        for variable, rows in part.sources.items():
            if (rows >= 0).any():
                _require_variable(variable, variables, name)
        splits[name] = np.arange(len(part)) + sum(len(own) for own in splits.values())
        unused = np.full(len(part), -1)
        rows = np.stack([part.bases, *(part.sources.get(v, unused) for v in variables)])
        used, found = np.unique(part._pool.first[rows[rows >= 0]], return_inverse=True)
        rows[rows >= 0] = size + found
        places.append(rows)
        kept.append(torch.from_numpy(used))
        size += len(used)
    columns = {
        name: torch.cat([own[name][rows] for own, rows in zip(tensors, kept, strict=True)])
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
            f"{who} swaps {variable!r}, which is not a variable of the alignment. "
            + suggest(variable, variables)
        )


def checked_examples(given: Iterable[Example], part: str) -> list[Example]:
    """The examples of one part, as a list."""
    examples = list(given) if isinstance(given, Iterable) else []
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
    """`examples` as a sequence of their own."""
    if isinstance(examples, Counterfactuals) and len(examples):
        return examples
    return checked_examples(examples, name)


def _gather(parts: Mapping[str, Iterable[Example]]) -> tuple[list[Example], dict[str, Ints]]:
    examples: list[Example] = []
    splits = {}
    for part, given in parts.items():
        own = checked_examples(given, part)
        splits[part] = np.arange(len(own)) + len(examples)
        examples += own
    return examples, splits


def _require_equal_keys(data: EncodedDataset, table: TokenTable, site: Site, variable: str) -> None:
    """Check that each swap of attention weights has as many keys in its source as in its base."""
    for i in (data.sources[variable] >= 0).nonzero()[0].tolist():
        own, who = data.name(i, "base"), data.name(i, variable=variable)
        here = len(positions(site.dims, table.rows[data.bases[i]].length, {}, own))
        there = len(positions(site.dims, table.rows[data.sources[variable][i]].length, {}, who))
        if here != there:
            raise SiteError(
                f"the weights are over {here} keys in {own} and {there} in {who}. "
                "Use inputs of one length, or select equal counts with dims=."
            )


def _first_tokens(
    data: EncodedDataset, table: TokenTable, site: Site | None, variable: str | None
) -> Ints:
    """Check the tokens that each example edits at `site`, and give an entry of `first_tokens`."""
    sources = data.bases if variable is None else data.sources[variable]
    examples = (sources >= 0).nonzero()[0]
    firsts = np.stack([data.ends] * 2)
    if site is None:
        firsts[:, examples] = 0
        return firsts
    for i in examples.tolist():
        base, source = table.rows[data.bases[i]], table.rows[sources[i]]
        own, who = data.name(i, "base"), data.name(i, variable=variable)
        here = positions(site.token, base.length, base.spans, own)
        there = positions(site.token, source.length, source.spans, who)
        if site.pad_to is not None:
            for name, count in ((own, len(here)), (who, len(there))):
                if count > site.pad_to:
                    raise SiteError(f"it selects {count} tokens in {name}, more than pad_to.")
        elif len(here) != len(there) and site.across != "mean":
            raise SiteError(
                f"it selects {len(here)} tokens in {own} and {len(there)} in {who}. ",
                "Select equal counts, or use ",
                Argument("across", "mean"),
                ".",
            )
        firsts[:, i] = min(here), min(there)
    return firsts
