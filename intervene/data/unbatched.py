"""The inputs of a dataset, from a list of them or from one batch."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from intervene.architectures.network import Network
from intervene.data.encoding import checked_examples
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.inputs.batch import Batch, as_batch, as_entry, spans_by_row
from intervene.inputs.image_batches import image_token_of, rows_with_images
from intervene.inputs.images.patches import PIXELS


def as_examples(network: Network, inputs: Any) -> list[Example]:
    """`inputs` if they are examples, and else an example with no label for each."""
    if isinstance(inputs, Sequence) and len(inputs) and isinstance(inputs[0], Example):
        return checked_examples(inputs, "inputs")
    return [Example(item) for item in _unbatched(network, inputs)]


def _unbatched(network: Network, inputs: Any) -> list[Any]:
    """Each of a list of inputs, or each row of a batch."""
    batch = Batch(inputs) if isinstance(inputs, list) else as_batch(inputs)
    items: Any = batch.inputs
    if isinstance(items, Mapping) and PIXELS in items and image_token_of(network.collator.net):
        items = rows_with_images(network.collator.net, items)
    elif isinstance(items, Mapping):
        items = [dict(zip(items, row, strict=True)) for row in zip(*items.values(), strict=True)]
    rows = [] if isinstance(items, str) or not isinstance(items, Iterable) else list(items)
    if not rows:
        raise InputError("inputs must be a non-empty list of inputs. For one text, pass [text].")
    if not batch.spans:
        return rows
    spans = spans_by_row(batch.spans, len(rows))
    by_row = [{name: as_entry(span) for name, span in row.items()} for row in spans]
    return [Batch(item, spans=row_spans) for item, row_spans in zip(rows, by_row, strict=True)]
