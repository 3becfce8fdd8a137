"""Following token positions over the forward passes of one call of `generate`.

Positions come from the number of tokens that each pass is given, and from the sequences that a
logits processor receives. A pass that fits neither raises an error. A column is an index along the
padded token axis. Step 0 runs the prompt, and step n runs the n-th new token.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from intervene.architectures import HookPoint
from intervene.architectures.network import Network
from intervene.errors import InputError, SiteError, error_context
from intervene.hooks.core import Hook, never_fired
from intervene.hooks.generation import step_edits
from intervene.hooks.generation.positions import SelectedPositions
from intervene.hooks.generation.stopping import StopConditions
from intervene.hooks.knockout import point_of, selected, with_pairs
from intervene.hooks.run import apply, mixes_rows, require_paired, row_masks
from intervene.hooks.selection import copy_selected, with_tokens
from intervene.inputs import Layout
from intervene.inputs.images.patches import have_one_tile_each
from intervene.inputs.text import continuation
from intervene.interventions.bases import Coordinates
from intervene.interventions.bases.basis import bind_all
from intervene.interventions.edit import Edit
from intervene.interventions.knockout import Knockout
from intervene.sites import Site
from intervene.utils.activations import Activations, Bools
from intervene.utils.indexing import New
from intervene.utils.warn import warn


@dataclass
class _TrackedSite:
    """A site that is edited or read, with the columns and values seen there so far."""

    site: Site
    point: HookPoint
    rows: Bools | None = None
    edit: Edit | None = None
    subspace: Coordinates | None = None
    source: Activations | None = None
    selection: SelectedPositions | None = None  # `None` for an encoder's or an image's
    keys: SelectedPositions | None = None  # those of a `Knockout`, if they grow too
    seen: set[int] = field(default_factory=set)  # the columns that reached the hook
    values: dict[int, Tensor] = field(default_factory=dict)  # by column: `[running rows, width]`
    activations: Activations | None = None


@dataclass(frozen=True)
class GenerationRecord:
    """The reads of one call of `generate`, and the prompt and new tokens of each sequence.

    Attributes:
        unreached: For each `iv.New` of a site, how many rows ended before that token.
    """

    activations: list[Activations]
    prompts: list[list[int]]
    new_tokens: list[list[int]]
    unreached: dict[New, int]


class GenerationTracker:
    """Makes the hooks for each pass of one call of `generate`, and gathers the reads.

    It is also a logits processor of that call, which is how it learns where each step ends.

    Attributes:
        prompt: The layout of the prompts.
        most_tokens: The longest row that the call can run without a wrong result.
        cached: How many columns of the prompts are in the cache that the call is given.
    """

    def __init__(
        self,
        network: Network,
        prompt: Layout,
        edits: Sequence[Edit],
        sources: Sequence[Activations | None],
        reads: Sequence[Site],
    ) -> None:
        self.prompt = prompt
        self.most_tokens = math.inf
        self.cached = 0
        self._architecture = network.architecture
        self._collator = network.collator
        locate = self._architecture.locate
        self._reads = [_TrackedSite(site, locate(site)) for site in reads]
        edits = [edit._for_rows(prompt.row_keys) for edit in edits]
        masks = row_masks(edits, prompt.size)
        subspaces = bind_all(edit.subspace for edit in edits)
        self._targets = [
            _TrackedSite(edit.site, point_of(edit, locate(edit.site)), rows, edit, subspace, source)
            for edit, rows, subspace, source in zip(edits, masks, subspaces, sources, strict=True)
        ] + self._reads
        for target in self._targets:
            if target.point.side == "weights":
                raise SiteError(
                    f"{target.site}: attention weights are not offered in generate, where a cache "
                    "may drop or pad their keys. Use iv.Knockout, or a forward pass on the "
                    "finished text."
                )
            if target.edit and target.source:
                require_paired(target.edit, len(target.source.counts), prompt.size)
        self._prompt_width = 0  # the padded length of the prompt (the decoder's, if there is one)
        self._rows = prompt.size  # how many are running: more than that, with beams
        self._columns_run = 0  # how many columns the model has been given
        self._history: list[Tensor] = []  # the running sequences at each step

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Record the sequences that the last pass ran, and leave the scores as they are."""
        if self._columns_run != self._prompt_width + len(self._history):
            raise _cannot_follow()
        is_needed = self._reads or not self._history  # edits need only the prompt and the step
        self._history.append(input_ids.clone() if is_needed else input_ids[:0])
        texts = cache(partial(self._texts, input_ids))
        for target in self._targets:
            for selection in filter(None, (target.selection, target.keys)):
                with error_context(target.site):
                    selection.await_text(texts, len(self._history) - 1)
        return scores

    def _texts(self, input_ids: Tensor) -> list[str]:
        """What each running row has written so far."""
        tokenizer, start = self._collator.tokenizer, self._history[0].shape[1]
        if tokenizer is None:
            raise InputError("after= needs iv.IntervenableModel(net, tokenizer=tok).")
        return [continuation(tokenizer, ids[:start], ids[start:]) for ids in input_ids.tolist()]

    def hooks(self, named: Mapping[str, Any] | None) -> tuple[list[Hook], list[Hook]]:
        """The hooks for a pass with the arguments `named`, and those of them that must fire.

        `named` is `None` for a pass of an inner model, such as an encoder.
        """
        growing_stream = self._architecture.output_stream
        first_new = self._columns_run
        shape = None if named is None else self._advance(named)
        hooks, required = [], []
        for target in self._targets:
            if target.point.view.stream != growing_stream:
                change = partial(self._on_fixed_tokens, target)
                hooks.append(Hook(target.point, change, mixes_rows(target.edit)))
            elif shape is not None and not self._is_past(target, shape[1]):
                change = partial(self._on_growing_tokens, target, *shape, first_new)
                if isinstance(target.edit, Knockout):
                    change = partial(self._on_growing_mask, target, target.edit)
                hooks.append(Hook(target.point, change, mixes_rows(target.edit)))
                required.append(hooks[-1])
        return hooks, required

    def mask(self) -> Bools:
        """Which of the columns that have been run are tokens, in each of the running rows."""
        mask = np.ones((self.prompt.size, max(self._prompt_width, self._columns_run)), dtype=bool)
        mask[:, : self._prompt_width] = self.prompt.mask()
        return mask[:, : self._columns_run].repeat(self._rows // self.prompt.size, axis=0)

    def finish(
        self, sequences: Tensor, stops: StopConditions, has_beams: bool, may_end_early: bool
    ) -> GenerationRecord:
        """The reads and the tokens of the finished call. Raises if a site was never reached.

        Args:
            may_end_early: Whether to count the rows that end before an `iv.New`, and not raise.
        """
        if not self._history or self._columns_run > self._prompt_width + len(self._history):
            raise _cannot_follow()
        size = self.prompt.size
        prompts = self._history[0][:: len(self._history[0]) // size]
        prompts = prompts.repeat_interleave(len(sequences) // size, 0)
        stop = self._columns_run
        if not torch.equal(sequences[:, : prompts.shape[1]], prompts):  # Whisper leaves them out
            sequences = torch.cat([prompts, sequences], dim=1)
        elif not has_beams:  # on some devices generate runs one pass too many, and discards it
            stop = self._prompt_width + sequences.shape[1] - prompts.shape[1] - 1
        new_tokens = stops.new_tokens(sequences, prompts.shape[1])
        unreached = {}
        for target in self._targets:
            if target.selection is None:
                if not target.seen:
                    raise never_fired(target.point)
                continue
            token, seen = target.site.token, {column for column in target.seen if column < stop}
            if isinstance(token, New) and may_end_early:
                if rows := target.selection.unreached(seen, [len(new) for new in new_tokens]):
                    unreached[token] = len(rows)
            elif rows := target.selection.unreached(seen):
                _report_unreached(target.site, rows, size)
        activations = [self._gather_read(target, sequences, new_tokens) for target in self._reads]
        return GenerationRecord(activations, prompts.tolist(), new_tokens, unreached)

    def _is_past(self, target: _TrackedSite, count: int) -> bool:
        """Whether the site selects only prompt tokens, and this pass of `count` tokens has none."""
        is_in_prompt = target.selection is not None and not target.selection.extends_past_prompt
        return is_in_prompt and self._columns_run - count >= self._prompt_width

    def _advance(self, named: Mapping[str, Any]) -> tuple[int, int]:
        """Move on to the pass that is starting, and return its numbers of rows and tokens."""
        prefix = "decoder_" if self._architecture.is_encoder_decoder else ""
        candidates = [named.get(f"{prefix}{name}") for name in ("inputs_embeds", "input_ids")]
        tokens = next(candidate for candidate in candidates if candidate is not None)
        rows, count = tokens.shape[:2]
        self._rows = rows
        if not self._columns_run:
            self._resolve_positions(count)
            self._columns_run = self.cached
        total = self._prompt_width + len(self._history)
        if self._columns_run >= total or rows % self.prompt.size:
            raise _cannot_follow()
        # A pass takes a chunk of the prompt, the newest token, or (with no cache) everything.
        self._columns_run = total if self._history else self._columns_run + count
        if self._columns_run > total or (self._history and count not in (1, total)):
            raise _cannot_follow()
        length = self.prompt.longest + len(self._history)
        if self._history and not prefix and length - 1 == self._collator.context:
            self._collator.warn_past_context(length)
        if self._history and length > self.most_tokens:
            raise InputError(
                f"Past {self.most_tokens} tokens this model's rotary angles depend on the longest "
                "row, so padded prompts cannot share a cache. Use prompts of one length, or "
                "use_cache=False."
            )
        return rows, count

    def _resolve_positions(self, count: int) -> None:
        """Work out what each site selects, at the first pass, which has `count` tokens."""
        prompt = self.prompt
        if self._architecture.is_encoder_decoder:  # a decoder's prompt is what it is given first
            columns = None
            if prompt.decoder and prompt.decoder.length == count:
                columns = prompt.decoder.columns
            prompt = Layout(prompt.size, count, columns)
        self._prompt_width = prompt.length or count
        prompt = replace(prompt, length=self._prompt_width)
        for target in self._targets:
            if target.point.view.stream == self._architecture.output_stream:
                with error_context(target.site):
                    target.selection = SelectedPositions(target.site.token, prompt, target.rows)
                    edit, view = target.edit, target.point.view
                    if edit is not None:
                        step_edits.require_stepwise(edit, target.source, target.selection)
                    if isinstance(edit, Knockout) and view.keys == view.stream:
                        target.keys = SelectedPositions(edit.keys, prompt, target.rows)

    def _on_fixed_tokens(self, target: _TrackedSite, activation: Tensor) -> Tensor:
        """Edit or read tokens that do not grow (an encoder's, an image's), as in a plain pass."""
        target.seen.add(0)
        view = target.point.view
        layout = self.prompt

        def act(activation: Tensor) -> Tensor:
            edit = target.edit
            if edit is not None:
                return apply(
                    edit, target.subspace, target.source, view, layout, target.rows, activation
                )
            target.activations = copy_selected(activation, target.site, view, layout, None)
            return activation

        if layout.images and view.stream == "unmasked":
            if self._rows == layout.size:  # recent versions run the tower before they make beams
                return act(activation)
            if not have_one_tile_each(layout.images):
                raise SiteError(
                    "this model runs its tower again for each beam or sample, so they need one "
                    "image of one tile in each row. Ask for one sequence at a time."
                )
        if activation.ndim > 2:
            return step_edits.for_each_beam(activation, layout.size, act)
        return act(activation)

    def _on_growing_tokens(
        self, target: _TrackedSite, rows: int, count: int, first_new: int, raw: Tensor
    ) -> Tensor:
        """Edit or read those columns of the growing sequence that this pass holds, in `raw`.

        The columns before `first_new` have been read in an earlier pass.
        """
        site, view, selection = target.site, target.point.view, target.selection
        activation = with_tokens(raw, view, rows, count, replace(site, token=-1))
        # generate asks the head for the last position alone.
        is_head = view.is_logits or target.point.module is self._architecture.language_head
        counts = (count, 1) if is_head else (count,)
        if (
            selection is None
            or activation.ndim != 3
            or len(activation) != rows
            or activation.shape[1] not in counts
        ):
            raise SiteError(
                f"the activation has shape {list(raw.shape)}, but generate needs [{rows} rows, "
                f"{count} tokens, width] to tell the positions apart."
            )
        start, stop = self._columns_run - activation.shape[1], self._columns_run
        target.seen.update(range(start, stop))
        if target.edit is None:
            unread = range(max(start, first_new), stop)
            for column in selection.columns_of_any_row(stop).intersection(unread):
                token = activation[:, column - start, None]
                read = copy_selected(token, replace(site, token=None), view, Layout(rows), None)
                target.values[column] = read.values[:, 0]
            return raw
        edit, subspace, source = target.edit, target.subspace, target.source
        edit_step = partial(step_edits.apply_at_step, edit, subspace, source, view, selection)
        pieces = []
        end = min(stop, self._prompt_width)
        if end > start:
            # A chunk of the prompt is zero-padded to the whole prompt, so that its positions hold.
            padding = (0, 0, start, self._prompt_width - end)
            if any(padding):
                step_edits.require_one_chunk(edit, selection, range(start, end), self._prompt_width)
            whole_prompt = functional.pad(activation[:, : end - start], padding)
            pieces.append(edit_step(0, whole_prompt)[:, start:end])
        for column in range(max(start, self._prompt_width), stop):
            step = column - self._prompt_width + 1
            pieces.append(edit_step(step, activation[:, column - start, None]))
        return torch.cat(pieces, dim=1).reshape(raw.shape)

    def _on_growing_mask(self, target: _TrackedSite, edit: Knockout, blocked: Tensor) -> Tensor:
        """Mask the keys for the queries of this pass. A sliding window has only the latest keys."""
        (query_count, key_count), stop = blocked.shape[-2:], self._columns_run
        if target.selection is None or (target.keys is not None and key_count > stop):
            raise SiteError(
                f"the {key_count} keys of these weights are not the {stop} tokens so far. Use a "
                "cache that grows, and not a static one."
            )
        target.seen.update(range(stop - query_count, stop))
        queries = target.selection.mask(stop - query_count, stop)
        if target.keys is None:
            keys = selected(self.prompt, edit.keys, key_count, target.rows, edit)
        else:
            keys = target.keys.mask(stop - key_count, stop)
        return with_pairs(blocked, target.point.view, queries, keys)

    def _gather_read(
        self, target: _TrackedSite, sequences: Tensor, new_tokens: list[list[int]]
    ) -> Activations:
        """The activations read at a site, with one row for each returned sequence."""
        copies = len(sequences) // self.prompt.size
        read = target.activations
        if read is not None:
            values = read.values.repeat_interleave(copies, 0)
            return replace(read, values=values, counts=read.counts.repeat(copies))
        rows = []
        empty = next(iter(target.values.values()))[:0]
        for index, tokens in enumerate(new_tokens):
            stop = self._prompt_width + max(0, len(tokens) - 1)
            pieces = [empty]
            columns = target.selection.columns(index // copies, stop) if target.selection else ()
            for column in columns:
                if column not in target.values:
                    raise SiteError(f"{target.site}: generate runs it on the newest token alone.")
                row = self._row_at_step(sequences, index, max(0, column - self._prompt_width + 1))
                pieces.append(target.values[column][row, None])
            rows.append(torch.cat(pieces))
        counts = np.array([len(row) for row in rows])
        return Activations(pad_sequence(rows, batch_first=True), counts, True)

    def _row_at_step(self, sequences: Tensor, index: int, step: int) -> int:
        """The row that held returned sequence `index` at `step`. Beam search reorders rows."""
        running = self._history[step]
        size = self.prompt.size
        group, copy = divmod(index, len(sequences) // size)
        copies = len(running) // size
        first = group * copies
        same = (running[first : first + copies] == sequences[index, : running.shape[1]]).all(1)
        matches = same.nonzero()[:, 0].tolist()
        if not matches:
            raise _cannot_follow()
        return int(first + (copy if copy in matches else matches[0]))


def _report_unreached(site: Site, rows: list[int], size: int) -> None:
    """Raise, unless the site waits for some text, and other rows have written it."""
    token = site.token
    if not isinstance(token, New) or token.after is None:
        raise SiteError(
            f"{site}: generation never ran that position of row {rows[0]}. It may have ended "
            "sooner, and the last new token is never run."
        )
    if len(rows) == size:
        raise SiteError(f"{site}: no row wrote {token.after!r} and at least two more tokens.")
    warn(f"{site}: the rows {rows} did not write {token.after!r} and at least two more tokens.")


def _cannot_follow() -> InputError:
    return InputError(
        "This call of generate does not run one prompt and then one token a step, so its positions "
        "cannot be followed. Use greedy search, sampling or beam search, with no filled cache and "
        "no virtual tokens. Whisper needs language=, and audio of one segment."
    )
