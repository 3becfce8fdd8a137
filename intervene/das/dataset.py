"""Examples as arrays of indices into a table of distinct inputs."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from intervene.alignment import Alignment
from intervene.causal.columns import differ
from intervene.causal.data import Counterfactuals
from intervene.causal.examples import Example
from intervene.das.labels import Labels, encode
from intervene.engine.hooks import naming
from intervene.engine.network import Network
from intervene.engine.replay import Needs
from intervene.errors import InputError, SiteError, suggest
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
from intervene.readings import Ints
from intervene.sites import ModuleSite, Site


@dataclass(frozen=True)
class Dataset:
    """Checked and encoded examples. Each array has one entry an example.

    Attributes:
        splits: The examples of each named part, such as `train`.
        bases: The table row of the base.
        sources: For each variable, the table row of its source, or -1 where it is not swapped.
        starts: The first token of the base that is edited or whose output is used.
        changes: 1 if `base_label` differs from the label, 0 if not, and -1 if it is not given.
    """

    splits: dict[str, Ints]
    table: Table
    bases: Ints
    sources: dict[str, Ints]
    starts: Ints
    labels: Labels
    changes: Ints

    def __len__(self) -> int:
        return len(self.bases)

    def name(self, example: int) -> str:
        """An example as the user would index it."""
        split, members = next(item for item in self.splits.items() if example <= item[1][-1])
        return f"{split}[{example - members[0]}]"

    def needs(self, alignment: Alignment, examples: Ints) -> Needs:
        """What a cache must hold to serve `examples`."""
        size = len(self.table)
        bases = np.zeros(size, dtype=bool)
        bases[self.bases[examples]] = True
        starts = np.where(bases, self.starts.max(), 0)
        np.minimum.at(starts, self.bases[examples], self.starts[examples])
        sources = {site: np.zeros(size, dtype=bool) for site in alignment.sites}
        for site, basis in alignment.items():
            for name in basis.sizes:
                rows = self.sources[name][examples]
                sources[site][rows[rows >= 0]] = True
        return Needs(bases, sources, starts)


def build(
    network: Network, alignment: Alignment, parts: Mapping[str, Iterable[Example]]
) -> Dataset:
    """Encode the examples of each part, raising for a bad one before anything has run."""
    if (quick := _from_arrays(network, alignment, parts)) is not None:
        return quick
    examples, names, splits = _gather(parts, alignment.variables)
    # Inputs are listed as all the bases, then each (example, variable) that has a source.
    swapped = [(i, name) for i, example in enumerate(examples) for name in example.sources]
    items = [as_batch(example.base) for example in examples]
    items += [as_batch(examples[i].sources[name]) for i, name in swapped]
    items = [_with_text(network, item) for item in items]

    def who(item: int) -> str:
        if item < len(examples):
            return f"{names[item]}.base"
        example, variable = swapped[item - len(examples)]
        return f"{names[example]}.sources[{variable!r}]"

    targets, changes = [], np.full(len(examples), -1)
    for i, example in enumerate(examples):
        targets.append(encode(network, example.label, items[i].inputs, f"{names[i]}.label"))
        if example.base_label is not None:
            own = encode(network, example.base_label, items[i].inputs, f"{names[i]}.base_label")
            changes[i] = len(own) != len(targets[i]) or not all(
                map(np.array_equal, own, targets[i])
            )
    labels = Labels.of(targets)

    table: Table
    if (rows := token_rows(network.feeder, items, who)) is not None:
        for i in (labels.counts > 1).nonzero()[0].tolist():
            if network.architecture.is_encoder_decoder:
                rows[i] = replace(rows[i], answer=tuple(targets[i][:-1]))
            else:
                rows[i] = rows[i].followed_by(targets[i][:-1])
        table, places = token_table(network.feeder, rows, who)
    elif labels.counts.max() > 1:
        raise InputError("An answer of several tokens needs text or input_ids as its base.")
    else:
        table, places = tensor_table(network.feeder, items, who)

    sources = {name: np.full(len(examples), -1) for name in alignment.variables}
    for (i, name), place in zip(swapped, places[len(examples) :], strict=True):
        sources[name][i] = place
    bases = places[: len(examples)]
    data = Dataset(splits, table, bases, sources, np.zeros_like(bases), labels, changes)
    if isinstance(table, TokenTable):
        data.starts[:] = [table.rows[row].length - 1 for row in bases]
        for site, basis in alignment.items():
            if network.architecture.locate(site).view.stream != "main":
                continue  # only a run can count those tokens
            with naming(site):
                for name in basis.sizes:
                    _place_tokens(data, table, names, site, name)
    return data


def _with_text(network: Network, item: Batch) -> Batch:
    if not isinstance(item.inputs, list):
        return item
    return Batch(rendered(network.feeder.tokenizer, item.inputs), spans=item.spans)


def _from_arrays(
    network: Network, alignment: Alignment, parts: Mapping[str, Iterable[Example]]
) -> Dataset | None:
    """The dataset, with no object for each example, if all parts are tensors of one form."""
    sets = [part for part in parts.values() if isinstance(part, Counterfactuals) and len(part)]
    tensors = [part._pool.tensors for part in sets if part._pool.tensors]
    if len(tensors) < len(parts) or are_token_ids(network.feeder, tensors[0].keys()):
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
                _require_variable(variable, alignment.variables, name)
        splits[name] = np.arange(len(part)) + sum(len(own) for own in splits.values())
        unused = np.full(len(part), -1)
        rows = np.stack([part.bases, *(part.sources.get(v, unused) for v in alignment.variables)])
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
    return Dataset(
        splits,
        TensorTable(network.feeder, columns, None),
        bases,
        dict(zip(alignment.variables, sources, strict=True)),
        np.zeros_like(bases),
        Labels(values, np.ones_like(bases), np.arange(len(bases))),
        changes.astype(np.int64),
    )


def _require_variable(variable: str, variables: tuple[str, ...], who: str) -> None:
    if variable not in variables:
        raise InputError(
            f"{who} swaps {variable!r}, which is not a variable of the alignment. "
            + suggest(variable, variables)
        )


def _gather(
    parts: Mapping[str, Iterable[Example]], variables: tuple[str, ...]
) -> tuple[list[Example], list[str], dict[str, Ints]]:
    examples: list[Example] = []
    names, splits = [], {}
    for part, given in parts.items():
        own = list(given) if isinstance(given, Iterable) else []
        if not own:
            raise InputError(f"{part} must be a non-empty list of iv.Example.")
        splits[part] = np.arange(len(own)) + len(examples)
        examples += own
        names += [f"{part}[{index}]" for index in range(len(own))]
    for name, example in zip(names, examples, strict=True):
        if not isinstance(example, Example):
            raise InputError(f"{name} must be an iv.Example, not {type(example).__name__}.")
        for variable in example.sources:
            _require_variable(variable, variables, name)
    return examples, names, splits


def _place_tokens(
    data: Dataset, table: TokenTable, names: list[str], site: Site, variable: str
) -> None:
    """Check the tokens of each swap of `variable` at `site`, and lower `data.starts` to them."""
    examples = (data.sources[variable] >= 0).nonzero()[0]
    if isinstance(site, ModuleSite) and site.token is None:
        data.starts[examples] = 0  # only a run can tell whether it has a token axis
        return
    for i in examples:
        base, source = table.rows[data.bases[i]], table.rows[data.sources[variable][i]]
        here = positions(site.token, base.length, base.spans, f"{names[i]}.base")
        who = f"{names[i]}.sources[{variable!r}]"
        there = positions(site.token, source.length, source.spans, who)
        if site.pad_to is not None:
            for name, count in ((f"{names[i]}.base", len(here)), (who, len(there))):
                if count > site.pad_to:
                    raise SiteError(f"it selects {count} tokens in {name}, more than pad_to.")
        elif len(here) != len(there) and site.across != "mean":
            raise SiteError(
                f"it selects {len(here)} tokens in {names[i]}.base and {len(there)} in {who}. "
                "Select equal counts, or use across='mean'."
            )
        data.starts[i] = min(data.starts[i], *here)
