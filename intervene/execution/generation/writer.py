"""Generating from the bases of a batch, under an intervention."""

from collections import Counter
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from intervene.architectures.modifications import modifications
from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError, SiteError
from intervene.execution.activation_reader import ActivationReader
from intervene.execution.batching.edit_rows import edits_in, filled_sources
from intervene.execution.batching.length_groups import groups_with_equal
from intervene.execution.generation import options, prompt_cache
from intervene.execution.generation.prompt_cache import PromptCache
from intervene.execution.generation.text_file import Job
from intervene.execution.runners import Runners
from intervene.execution.shortcuts.frozen_linear import frozen_layers
from intervene.execution.storage.budget import Budget, MemoryTracker
from intervene.hooks.generation.context import Prefilled, generate
from intervene.hooks.monkeypatch import Override, overridden
from intervene.inputs import Inputs
from intervene.inputs.images.features import IN_USE
from intervene.inputs.layout import is_open_ended, positions
from intervene.inputs.tables import TokenTable, has_images
from intervene.inputs.text import continuation
from intervene.inputs.tokens import TokenRow
from intervene.interventions.edit import Edit
from intervene.metrics.readouts import Writing
from intervene.sites import Locations, Site
from intervene.utils.activations import Activations, Ints
from intervene.utils.indexing import New

_PLAIN_STEP = Writing(1)


class Writer:
    """Makes the model write. Interventions that follow one another on a batch share some work.

    Args:
        is_frozen: Whether the model stays as it is between steps, so that work can be kept.

    Attributes:
        unreached: For each `iv.New`, how many texts ended before that token.
        shortcuts: The names of those that have been used.
        fallbacks: Why any other was left out.
    """

    def __init__(self, runners: Runners, reader: ActivationReader, *, is_frozen: bool) -> None:
        self.unreached = Counter[New]()
        self.shortcuts: dict[str, None] = {}
        self.fallbacks: dict[str, str] = {}
        self._runners = runners
        self._reader = reader
        self._network = runners.network
        self._data = runners.data
        self._reuses = runners.config.replay and is_frozen
        # These are for the latest batch alone.
        self._examples: Ints = np.empty(0, dtype=np.int64)
        self._prompt_cache: PromptCache | None = None
        self._sources: dict[tuple[Site, bytes], Activations] = {}

    def write(self, job: Job) -> list[str]:
        """The text that follows each base."""
        writing, batch, intervention = job
        if self._network.collator.tokenizer is None or not isinstance(self._data.table, TokenTable):
            raise InputError("A metric of generated text needs prompts of tokens, and a tokenizer.")
        options.require_usable(self._network, writing)
        if options.is_plain(writing) and self._may_pad:
            return self._write_together(job)
        texts: dict[int, str] = {}
        for places in groups_with_equal(self._data.ends[batch.indices]):
            written = self._write_together(Job(writing, batch.select(places), intervention))
            texts.update(zip(places.tolist(), written, strict=True))
        return [texts[place] for place in range(len(batch))]

    def prompt_of(self, example: int) -> TokenRow:
        """The base of an example, without any answer."""
        table: Any = self._data.table
        base: TokenRow = table.rows[self._data.bases[example]]
        return base.prompt()

    def _write_together(self, job: Job) -> list[str]:
        writing, batch, intervention = job
        if not (self._reuses and np.array_equal(batch.indices, self._examples)):
            self._examples, self._prompt_cache, self._sources = batch.indices, None, {}
        edits, rows = self._edits_and_prompts(job)
        prompts = self._padded(rows)
        keywords = options.options_for(self._network, writing, batch.row_keys())
        inputs = replace(prompts, kwargs={**prompts.kwargs, **keywords})
        with overridden(self._overrides):
            prefilled = None
            if options.is_plain(writing):
                prefilled = self._prefilled(batch, prompts, intervention.locations)
            _, generated = generate(
                self._network, inputs, edits, [], {}, prefilled=prefilled, may_end_early=True
            )
        self.unreached.update(generated.unreached)
        pairs = zip(generated.prompts, generated.new_tokens, strict=True)
        return [continuation(self._network.collator.tokenizer, *pair) for pair in pairs]

    def _edits_and_prompts(self, job: Job) -> tuple[list[Edit], list[TokenRow]]:
        """The edits as `generate` takes them, and the prompts with any spans that those name."""
        writing, batch, intervention = job
        prompts = [self.prompt_of(example) for example in batch.indices]
        spans = [dict(prompt.spans) for prompt in prompts]
        edits = []
        for number, (edit, location, _, rows) in enumerate(edits_in(intervention, batch)):
            site, changes = edit.site, dict[str, Any](rows=rows)
            if location.variable is not None:
                changes["source"] = self._source(location.variable, location.source_site, batch)
            # In `generate`, a slice runs on into the new tokens. That is right for an edit that
            # also acts on a teacher-forced answer. Any other gets the prompt's tokens by number.
            runs_on = edit._edits_answers and is_open_ended(site.token)
            stream = self._network.architecture.locate(site).view.stream
            if isinstance(site.token, New):
                _require_run(site, site.token, writing)
            elif stream == "decoder" and not runs_on:
                length = len(self._network.collator.decoder_start)
                starts = positions(site.token, length, {}, "the decoder's input")
                changes["site"] = replace(site, token=list(starts))
            elif stream == "main" and not runs_on:
                span_name = f"the tokens of edit {number}"
                changes["site"] = replace(site, token=span_name)
                for row in rows.nonzero()[0]:
                    tokens = positions(site.token, prompts[row].length, spans[row], "")
                    spans[row][span_name] = tuple(tokens)
            edits.append(edit._with(**changes))
        return edits, [replace(row, spans=own) for row, own in zip(prompts, spans, strict=True)]

    def _source(self, variable: str, site: Site, batch: ExampleBatch) -> Activations:
        """The batch's sources at `site`. One run reads them for all interventions."""
        rows = filled_sources(
            self._data.sources[variable][batch.indices], batch.has_source(variable)
        )
        if (site, rows.tobytes()) not in self._sources:
            sites = [site]
            if self._reuses:
                self.shortcuts["cache_sources"] = None
                locations = [at for group in self._runners.groups for at in group]
                sites += [at.source_site for at in locations if at.variable == variable]
            sites = list(dict.fromkeys(sites))
            for each, read in zip(sites, self._reader.run(sites, rows), strict=True):
                self._sources[each, rows.tobytes()] = read
        return self._sources[site, rows.tobytes()]

    def _padded(self, rows: list[TokenRow]) -> Inputs:
        collator = self._network.collator
        return collator._padded(
            rows, collator.device, IN_USE.get(), left=not collator.decoder_start
        )

    def _prefilled(
        self, batch: ExampleBatch, prompts: Inputs, locations: Locations
    ) -> Prefilled | None:
        """The keys and values of the columns before the first edit, if they are worth keeping."""
        columns = self._unedited_columns(batch.indices, locations)
        if not (self._reuses and columns and self._can_reuse_prompts):
            return None
        if self._prompt_cache is None:
            self.shortcuts["reuse_prefix"] = None
            self._prompt_cache = PromptCache(self._network, prompts)
        return self._prompt_cache.first(columns)

    def _unedited_columns(self, examples: Ints, locations: Locations) -> int:
        in_prompt = tuple(at for at in locations if not isinstance(at.site.token, New))
        ends = self._data.ends[examples]
        padding = ends.max() - ends
        return int((padding + self._data.starts(in_prompt, examples)).min())

    @cached_property
    def _may_pad(self) -> bool:
        """Where padding matters, `generate` runs each length alone, which it cannot with images."""
        if not has_images(self._data.table):
            return True
        return self._network.ignores_padding(0, "left", with_positions=True)

    @cached_property
    def _can_reuse_prompts(self) -> bool:
        """Whether some edit starts after the first token, and the self-check passes."""
        examples = np.concatenate(list(self._data.splits.values()))
        groups = [group for group in self._runners.groups if group]
        if not self._network.architecture.continues_text:
            return False
        if has_images(self._data.table):
            return False
        if not any(self._unedited_columns(examples, group) for group in groups):
            return False
        ends = self._data.ends[examples]
        sample = self._padded(
            [self.prompt_of(examples[at]) for at in (ends.argmin(), ends.argmax())]
        )
        keywords = options.options_for(self._network, _PLAIN_STEP, [])
        if reason := prompt_cache.objection(self._network, sample, keywords):
            self.fallbacks["reuse_prefix"] = reason
        return not reason

    @cached_property
    def _overrides(self) -> dict[nn.Module, Override]:
        """Faster products with the frozen weights, and a head that gives float32."""
        net, faster = self._network.net, {}
        if self._reuses and next(modifications(net), None) is None:
            faster = frozen_layers(net, MemoryTracker(self._runners.config.budget or Budget()))
        if faster:
            self.shortcuts["fuse_kernels"] = None
        return faster | self._runners.plain.float32_head


def _require_run(site: Site, token: New, writing: Writing) -> None:
    needed = (token.index or 0) + 2
    if writing.new_tokens < needed:
        raise SiteError(f"{site}: the last new token is never run, so generate at least {needed}.")
