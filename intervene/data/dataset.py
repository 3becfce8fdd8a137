"""Examples as arrays of indices into a table of distinct inputs."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.data.answers import LABEL, Answers, Forms
from intervene.data.examples import Example
from intervene.data.labels import Labels
from intervene.errors import InputError
from intervene.inputs.row_keys import RowKey, row_keys
from intervene.inputs.tables import Table, TokenTable
from intervene.inputs.tokens import TokenRow
from intervene.sites import AnyLocation, Locations
from intervene.utils.activations import Ints


@dataclass(frozen=True)
class EncodedDataset:
    """Checked and encoded examples. Each array has one entry an example.

    Attributes:
        splits: The examples of each named part, such as `train`.
        bases: The table row of the base.
        sources: For each variable, the table row of its source, or -1 where it is not swapped.
        base_labels: The classes or token ids of each `base_label`, or -1 if it has none.
        changes: 1 if `base_label` differs from the label, 0 if not, and -1 if it is not given.
        ends: The last token of the base's prompt, or 0 if it is not made of tokens.
        first_tokens: For each location, the first token that is selected there: `[2, examples]`,
            for the base and the source. Where there is no edit, it is the base's last.
        origins: The `origin` of each example that has one.
        infos: The `info` of each example that has any.
        answers: All that each example compares, if that is more than one token with another. The
            arrays then also have an entry for each of its extra examples.
        mask_tokens: For a masked language model, the position that predicts each target.
        base_label_forms: As in `Answers`.
        examples: All of them as the user gave them, if a metric reads that.
    """

    splits: dict[str, Ints]
    table: Table
    bases: Ints
    sources: dict[str, Ints]
    labels: Labels
    base_labels: Labels
    changes: Ints
    ends: Ints
    first_tokens: dict[AnyLocation, Ints] = field(default_factory=dict)
    origins: dict[int, str] = field(default_factory=dict)
    infos: Mapping[int, Mapping[str, Any]] = field(default_factory=dict)
    answers: Answers | None = None
    mask_tokens: Labels | None = None
    base_label_forms: Mapping[int, Forms] = field(default_factory=dict)
    examples: Sequence[Example] = ()

    def __len__(self) -> int:
        return len(self.bases)

    @cached_property
    def lengths(self) -> Ints:
        """The number of tokens in each row of the table, or ones if it is not made of tokens."""
        return self.table.lengths(np.arange(len(self.table)))

    @cached_property
    def distinct_answers(self) -> list[Forms]:
        """The answers that are some example's label or base label. These must be classes."""
        distinct: dict[Forms, None] = {}
        examples = np.concatenate(list(self.splits.values())).tolist()
        for example in examples:
            forms: Forms = (self.labels.tokens_of(example),)
            if self.answers:
                candidates = self.answers.candidates[example]
                forms = tuple(form.tokens for form in candidates if form.answer == LABEL)
            distinct[tuple(sorted(forms))] = None
        seen = {form for forms in distinct for form in forms}
        for example in examples:
            forms = self.base_label_forms.get(example) or (self.base_labels.tokens_of(example),)
            if forms != ((-1,),) and seen.isdisjoint(forms):
                distinct[forms] = None
                seen.update(forms)
        return list(distinct)

    @cached_property
    def row_keys(self) -> list[RowKey]:
        """A key for each example's prompt, as in one batch of its whole split."""
        keys: list[RowKey] = []
        for examples in self.splits.values():
            keys += row_keys(map(self._prompt, self.bases[examples].tolist()))
        if self.answers:
            keys += [keys[parent] for parent in self.answers.parents]
        return keys

    def _prompt(self, place: int) -> list[Tensor]:
        if not isinstance(self.table, TokenTable):
            return [column[place] for column in self.table.columns.values()]
        row = self.table.rows[place]
        return [torch.tensor(row.content)]

    def rows_of(self, examples: Ints) -> Ints:
        """How many rows each of `examples` runs as: itself, and its extra examples."""
        if not (self.answers and self.answers.parents):
            return np.ones_like(examples)
        return np.array([1 + len(self.answers.extras[example]) for example in examples.tolist()])

    def not_in(self, split: str) -> Ints:
        """The examples of all other parts."""
        return np.concatenate([examples for name, examples in self.splits.items() if name != split])

    def swapping(self, variable: str, split: str) -> Ints:
        """The examples of `split` that have a source for `variable`."""
        examples: Ints = self.splits[split][self.sources[variable][self.splits[split]] >= 0]
        return examples

    def prompts(self) -> Iterator[tuple[TokenRow, Callable[[], str]]]:
        """The tokens of each base and each source, with a function that gives its name."""
        if isinstance(self.table, TokenTable):
            for variable, rows in [(None, self.bases), *self.sources.items()]:
                for example in np.flatnonzero(rows >= 0).tolist():
                    yield (
                        self.table.rows[rows[example]],
                        partial(self.name, example, "base", variable),
                    )

    def name(self, example: int, part: str = "", variable: str | None = None) -> str:
        """An example, or one of its fields, as the user knows it."""
        return example_name(self.splits, self.origins, example, part, variable)

    def require_finite(self, scores: Tensor, examples: Ints) -> Tensor:
        """`scores` `[..., examples]`, unless one of them is NaN or infinite."""
        places = (~scores.isfinite()).nonzero()
        if len(places):
            value = scores[tuple(places[0])].item()
            name = self.name(examples[int(places[0, -1])])
            if math.isnan(value):
                raise InputError(
                    f"The logits, the loss or the metric are NaN for {name}. "
                    "Check the model's dtype."
                )
            raise InputError(
                f"The score of {name} is {value}, so the scores have no mean. Check the model's "
                "dtype, and keep the loss and the metric finite: for example, use log_softmax and "
                "not the log of a softmax."
            )
        return scores

    def starts(self, locations: Locations, examples: Ints) -> Ints:
        """The first token of each base that is edited or whose output is used, or one before it."""
        tokens = [self.ends[examples]]
        if self.first_tokens:
            tokens += [self.first_tokens[location][0, examples] for location in locations]
        earliest: Ints = np.min(tokens, axis=0)
        if isinstance(self.table, TokenTable):  # a pass takes all of a row's images, or none
            earliest = earliest * (earliest >= self.table.image_ends[self.bases[examples]])
        return earliest


def example_name(
    splits: Mapping[str, Ints],
    origins: Mapping[int, str],
    example: int,
    part: str = "",
    variable: str | None = None,
) -> str:
    """An example, or one of its fields, as the user knows it."""
    origin = origins.get(example)
    if origin is not None:
        part = part if variable is None else f"source of {variable!r}"
        return f"the {part} in {origin}" if part else origin
    split, members = next(item for item in splits.items() if example <= item[1][-1])
    part = part if variable is None else f"sources[{variable!r}]"
    name = f"{split}[{example - members[0]}]"
    return f"{name}.{part}" if part else name
