"""Finding the pairs that a patch cannot change, so that they need not run."""

from collections.abc import Sequence

import numpy as np

from intervene.data.dataset import EncodedDataset
from intervene.inputs.layout import positions
from intervene.inputs.tables import TokenTable
from intervene.interventions.intervention import Intervention
from intervene.sites import AnyLocation
from intervene.utils.activations import Bools, Ints


def unchanged_pairs(data: EncodedDataset, patches: Sequence[Intervention], examples: Ints) -> Bools:
    """Whether, in a causal model, all of `patches` leave each example as it is."""
    # Only the choice of tokens matters, and many patches share theirs.
    by_tokens = {}
    for patch in patches:
        for location in patch.locations:
            site = location.site
            by_tokens[repr(site.token), site.across, site == location.source_site] = location
    is_unchanged = np.ones(len(examples), dtype=bool)
    for location in by_tokens.values():
        is_unchanged &= _agree_up_to(data, location, examples)
    return is_unchanged


def _agree_up_to(data: EncodedDataset, location: AnyLocation, examples: Ints) -> Bools:
    """Whether each example's base and source are the same text, up to the site's last token.

    A causal model then computes the same activations for both, and a swap there does nothing.
    """
    site, variable = location.site, location.variable
    is_unchanged = np.zeros(len(examples), dtype=bool)
    if not isinstance(data.table, TokenTable) or variable is None or location.source_site != site:
        return is_unchanged
    for place, example in enumerate(examples):
        base = data.table.rows[data.bases[example]]
        source = data.table.rows[data.sources[variable][example]]
        in_base = list(positions(site.token, base.length, base.spans, ""))
        in_source = list(positions(site.token, source.length, source.spans, ""))
        if in_base != in_source or (site.across == "mean" and len(in_base) > 1):
            continue
        stop = max(in_base) + 1
        is_unchanged[place] = all(
            values[:stop] == source.fields[name][:stop] for name, values in base.fields.items()
        )
    return is_unchanged
