"""Inputs that training and testing share."""

from collections.abc import Hashable

import numpy as np
import torch

from intervene.data.dataset import EncodedDataset
from intervene.inputs.tables import Table, TokenTable
from intervene.utils.activations import Ints


def leaked(training: EncodedDataset, test: EncodedDataset) -> int:
    """How many test examples have a base or a source that training or validation had, as either."""
    training_rows = _input_rows(training, training.not_in("test"))
    seen = set(_input_keys(training.table, training_rows).values())
    test_rows = _input_rows(test, test.splits["test"])
    leaked_rows = [row for row, key in _input_keys(test.table, test_rows).items() if key in seen]
    return int(np.isin(test_rows, leaked_rows).any(0).sum())


def _input_rows(data: EncodedDataset, examples: Ints) -> Ints:
    """`[1 + variables, examples]`: the table row of each base and source, or -1 for no source."""
    return np.stack([data.bases, *data.sources.values()])[:, examples]


def _input_keys(table: Table, rows: Ints) -> dict[int, Hashable]:
    """What the model is given for each of `rows`, apart from any teacher-forced answer."""
    distinct = np.setdiff1d(rows, [-1]).tolist()
    if isinstance(table, TokenTable):
        prompts: dict[int, Hashable] = {}
        for index in distinct:
            prompts[index] = table.rows[index].content
        return prompts
    as_bytes = [
        column[distinct].cpu().reshape(len(distinct), -1).view(torch.uint8)
        for column in table.columns.values()
    ]
    contents = torch.cat(as_bytes, dim=1).numpy()
    return {index: content.tobytes() for index, content in zip(distinct, contents, strict=True)}
