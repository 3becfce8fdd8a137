"""Greedy generation from the bases of a batch, with an intervention on their prompts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from intervene.activations import Activations, Ints
from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.hooks.generation.context import generate
from intervene.inputs.layout import is_open_ended, positions
from intervene.inputs.tables import TokenTable
from intervene.inputs.text import continuation
from intervene.inputs.tokens import TokenRow
from intervene.interventions.intervention import Intervention, variable_of
from intervene.network import Network
from intervene.sites import Site

# A checkpoint's generation_config may ask for otherwise.
_GREEDY = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": None,
}


def generate_texts(
    network: Network,
    batch: ExampleBatch,
    intervention: Intervention,
    count: int,
    read_sources: Callable[[Site, Ints], Activations],
) -> list[str]:
    """The text of up to `count` new tokens after each base."""
    data, collator = batch.data, network.collator
    if collator.tokenizer is None or not isinstance(data.table, TokenTable):
        raise InputError("A metric of generated text needs prompts of tokens, and a tokenizer.")
    bases = [data.table.rows[row] for row in data.bases[batch.indices]]
    spans, edits = [dict(row.spans) for row in bases], []
    for number, edit in enumerate(intervention._for_batch(batch)):
        site, rows, variable = edit.site, edit._row_mask(len(batch)), variable_of(edit)
        rows = np.ones(len(batch), dtype=bool) if rows is None else rows
        rows = rows if variable is None else rows & batch.has_source(variable)
        if not rows.any():
            continue
        changes: dict[str, Any] = {"rows": rows}
        if variable is not None:
            sources = data.sources[variable][batch.indices]
            changes["source"] = read_sources(site, np.where(rows, sources, sources[rows.argmax()]))
        # In `generate` a slice runs on into the new tokens. A span or a list ends with the prompt.
        stream = network.architecture.locate(site).view.stream
        if edit._edits_answers and is_open_ended(site.token):
            pass  # as it does on a teacher-forced answer
        elif stream == "decoder":
            starts = positions(site.token, len(collator.decoder_start), {}, "the decoder's input")
            changes["site"] = replace(site, token=list(starts))
        elif stream == "main":
            changes["site"] = replace(site, token=(name := f"the tokens of edit {number}"))
            for at in rows.nonzero()[0]:
                spans[at][name] = tuple(positions(site.token, bases[at].length, spans[at], ""))
        edits.append(edit._with(**changes))
    prompts = [
        TokenRow({name: x[: row.length] for name, x in row.fields.items()}, row.length, own)
        for row, own in zip(bases, spans, strict=True)
    ]
    inputs = collator._padded(prompts, network.collator.device, left=not collator.decoder_start)
    options = _GREEDY | {"max_new_tokens": count, "pad_token_id": collator._pad_id()}
    _, generated = generate(
        network, replace(inputs, kwargs={**inputs.kwargs, **options}), edits, [], {}
    )
    pairs = zip(generated.prompts, generated.new_tokens, strict=True)
    return [continuation(collator.tokenizer, prompt, new) for prompt, new in pairs]
