"""Which rows of a batch each edit of an intervention acts on."""

from typing import NamedTuple

import numpy as np

from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.inputs.layout import is_open_ended
from intervene.interventions.edit import Edit
from intervene.interventions.intervention import Intervention, location_of, variable_of
from intervene.sites import AnyLocation
from intervene.utils.activations import Bools, Ints


class EditRows(NamedTuple):
    """An edit in one batch.

    Attributes:
        asked: The rows that the edit names.
        rows: Those of them that have the source it needs.
    """

    edit: Edit
    location: AnyLocation
    asked: Bools
    rows: Bools


def edits_in(intervention: Intervention, batch: ExampleBatch) -> list[EditRows]:
    """The edits of `intervention` that act on some row of `batch`, in order."""
    acting = []
    for edit in intervention._for_batch(batch):
        edit = edit._for_rows(batch.row_keys)._for_examples(batch.values_of)
        asked = edit._row_mask(len(batch))
        if asked is None:
            asked = np.ones(len(batch), dtype=bool)
        rows = asked
        variable = variable_of(edit)
        if variable is not None:
            rows = asked & batch.has_source(variable)
        elif edit._source() is not None:
            raise InputError(f"The edit at {edit.site} must take its source from the examples.")
        if edit._runs_users_code:
            has_answers = len(batch.owners) > len(batch)
            meets_answers = has_answers and edit._edits_answers and is_open_ended(edit.site.token)
            edit = edit._with(_setting="answers" if meets_answers else "dataset")
        if rows.any():
            acting.append(EditRows(edit, location_of(edit), asked, rows))
    return acting


def filled_sources(source_rows: Ints, is_used: Bools) -> Ints:
    """`source_rows`, with the first used one in place of each unused one, which may be missing."""
    return np.where(is_used, source_rows, source_rows[is_used.argmax()])
