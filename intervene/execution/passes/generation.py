"""Greedy generation from the bases of a batch, with an intervention on their prompts."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from intervene.architectures.network import Network
from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.execution.batching.edit_rows import edits_in, filled_sources
from intervene.hooks.generation.context import generate
from intervene.inputs.layout import is_open_ended, positions
from intervene.inputs.tables import TokenTable
from intervene.inputs.text import continuation
from intervene.inputs.tokens import TokenRow
from intervene.interventions.intervention import Intervention
from intervene.sites import Site
from intervene.utils.activations import Activations, Ints

# Greedy generation takes only these settings from a checkpoint's generation_config.
_KEPT_SETTINGS = (
    "bos_token_id eos_token_id pad_token_id decoder_start_token_id forced_bos_token_id use_cache "
    "cache_implementation cache_config transformers_version _from_model_config"
).split()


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
    spans = [dict(base.spans) for base in bases]
    edits = []
    for number, (edit, (site, variable), _, rows) in enumerate(edits_in(intervention, batch)):
        changes: dict[str, Any] = {"rows": rows}
        if variable is not None:
            source_rows = filled_sources(data.sources[variable][batch.indices], rows)
            changes["source"] = read_sources(site, source_rows)
        # In `generate`, a slice runs on into the new tokens. That is right for an edit that also
        # acts on a teacher-forced answer. Any other edit is given the prompt's tokens by number.
        runs_on = edit._edits_answers and is_open_ended(site.token)
        stream = network.architecture.locate(site).view.stream
        if stream == "decoder" and not runs_on:
            starts = positions(site.token, len(collator.decoder_start), {}, "the decoder's input")
            changes["site"] = replace(site, token=list(starts))
        elif stream == "main" and not runs_on:
            span_name = f"the tokens of edit {number}"
            changes["site"] = replace(site, token=span_name)
            for row in rows.nonzero()[0]:
                tokens = positions(site.token, bases[row].length, spans[row], "")
                spans[row][span_name] = tuple(tokens)
        edits.append(edit._with(**changes))
    prompts = []
    for base, base_spans in zip(bases, spans, strict=True):
        fields = {name: ids[: base.length] for name, ids in base.fields.items()}
        prompts.append(TokenRow(fields, base.length, base_spans))
    inputs = collator._padded(prompts, collator.device, left=not collator.decoder_start)
    options = _greedy(network) | {"max_new_tokens": count, "pad_token_id": collator.pad_id}
    inputs = replace(inputs, kwargs={**inputs.kwargs, **options})
    _, generated = generate(network, inputs, edits, [], {})
    pairs = zip(generated.prompts, generated.new_tokens, strict=True)
    return [continuation(collator.tokenizer, prompt, new) for prompt, new in pairs]


def _greedy(network: Network) -> dict[str, Any]:
    """Options that undo whatever else the checkpoint asks for, such as sampling or banned words."""
    config: Any = getattr(network.architecture.core, "generation_config", None)
    if config is None:
        return {}
    defaults = vars(type(config)())
    changed = config.to_diff_dict().keys() & defaults.keys()
    options = {name: defaults[name] for name in changed if name not in _KEPT_SETTINGS}
    return options | {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
