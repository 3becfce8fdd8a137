"""The spans that every pair has: where its inputs differ, and the token after that."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from intervene.architectures.network import Network
from intervene.data.examples import Example
from intervene.inputs.batch import Batch, as_batch, needs_text
from intervene.inputs.tables import token_rows
from intervene.inputs.tokens import TokenRow
from intervene.sites import Site

DIFFERENCE, AFTER_DIFFERENCE = "difference", "after_difference"


def names_a_difference(token: object) -> bool:
    """Whether a site's `token` is one of these spans, or an end of one."""
    return isinstance(token, str) and token.partition(":")[0] in (DIFFERENCE, AFTER_DIFFERENCE)


def needs_differences(sites: Iterable[Site]) -> bool:
    """Whether any of `sites` selects its tokens by these spans."""
    return any(names_a_difference(site.token) for site in sites)


def tokenised(
    network: Network, examples: Sequence[Example], part: str = "train"
) -> list[list[TokenRow]] | None:
    """For each example, its base and then its sources, or `None` if they are not tokens."""
    items, names = [], []
    for index, example in enumerate(examples):
        for inputs in (example.base, *example.sources.values()):
            item = as_batch(inputs)
            names.append(f"an input of {example.origin or f'{part}[{index}]'}")
            if needs_text(item):
                text = network.collator.with_text(item.inputs, names[-1])
                item = Batch(text, spans=item.spans)
            items.append(item)
    rows = token_rows(network.collator, items, names.__getitem__)
    if rows is None:
        return None
    remaining = iter(rows)
    return [[next(remaining) for _ in range(1 + len(example.sources))] for example in examples]


def with_differences(network: Network, examples: Iterable[Example], part: str) -> list[Example]:
    """`examples`, with these spans in each input. A user's own span of such a name stays."""
    examples = list(examples)
    by_example = tokenised(network, examples, part)
    if by_example is None:
        return examples
    marked = []
    for example, rows in zip(examples, by_example, strict=True):
        inputs = [example.base, *example.sources.values()]
        base, *sources = map(_with_spans, inputs, _spans(rows))
        named = dict(zip(example.sources, sources, strict=True))
        marked.append(replace(example, base=base, sources=named))
    return marked


def common_start(rows: Sequence[TokenRow]) -> int:
    """How many tokens all of `rows` begin with."""
    return _common_length([row.content for row in rows])


def _spans(rows: Sequence[TokenRow]) -> list[dict[str, Any]]:
    """For each row, what is left without the beginning and the end that all of them share.

    Where that is nothing in some row, as beside an insertion, every span takes one token more.
    """
    start = min(common_start(rows), min(row.length for row in rows) - 1)
    rests = [row.content[start + 1 :][::-1] for row in rows]
    shared_end = _common_length(rests)
    stops = [row.length - shared_end for row in rows]
    return [
        {DIFFERENCE: slice(start, stop), AFTER_DIFFERENCE: min(stop, row.length - 1)}
        for row, stop in zip(rows, stops, strict=True)
    ]


def _common_length(sequences: Sequence[Sequence[int]]) -> int:
    differs = [len(set(ids)) > 1 for ids in zip(*sequences, strict=False)]
    return differs.index(True) if any(differs) else len(differs)


def _with_spans(inputs: Any, spans: dict[str, Any]) -> Batch:
    item = as_batch(inputs)
    return Batch(item.inputs, spans={**spans, **item.spans})
