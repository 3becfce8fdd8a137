"""Inputs that training and testing share."""

from collections.abc import Hashable

import numpy as np
import torch

from intervene.data.dataset import EncodedDataset
from intervene.inputs.tables import Table, TokenTable
from intervene.utils.activations import Ints


def leaked(training: EncodedDataset, test: EncodedDataset) -> int:
    """How many test examples have a base or a source that training or validation had, as either."""
    seen = set(_keys(training.table, _rows(training, training.not_in("test"))).values())
    rows = _rows(test, test.splits["test"])
    known = [row for row, key in _keys(test.table, rows).items() if key in seen]
    return int(np.isin(rows, known).any(0).sum())


def _rows(data: EncodedDataset, examples: Ints) -> Ints:
    return np.stack([data.bases, *data.sources.values()])[:, examples]


def _keys(table: Table, rows: Ints) -> dict[int, Hashable]:
    """What the model is given for each of `rows`, apart from any teacher-forced answer."""
    distinct = np.setdiff1d(rows, [-1]).tolist()
    if isinstance(table, TokenTable):
        return {at: table.rows[at].fields["input_ids"][: table.rows[at].length] for at in distinct}
    columns = [own[distinct].cpu().reshape(len(distinct), -1) for own in table.columns.values()]
    raw = torch.cat([column.view(torch.uint8) for column in columns], dim=1).numpy()
    return {at: data.tobytes() for at, data in zip(distinct, raw, strict=True)}
