"""The set-up that `das` and `patch` share: read the files, load the model, check both."""

import argparse
import hashlib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib

from intervene.architectures import Architecture
from intervene.architectures.grid import layers_of
from intervene.cli import requirements
from intervene.cli.loading import Checkpoint, hide_transformers_warnings
from intervene.cli.masks import MASK, with_mask_spans
from intervene.cli.messages import counted, say
from intervene.cli.placement import Placement
from intervene.cli.run_folder import (
    BREAKDOWN,
    WEIGHTS,
    RunFolder,
    fingerprint_of,
    flags_of,
    heatmap_of,
)
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.example_files.reading import Pairs, read_pairs
from intervene.execution.distributed import launched_processes
from intervene.inputs.batch import as_batch
from intervene.inputs.images.reading import with_digests
from intervene.model import IntervenableModel
from intervene.reports.pages import Provenance
from intervene.reports.tokens import TokenColumns, tokens_of
from intervene.sites import Site

_ALL_TOKENS = "all"
_ON_THE_PROMPT = ("cross_key_output", "cross_value_output")


class Experiment:
    """The examples, model, sites and output folder of one command.

    The constructor checks all that needs no weights, so that mistakes show before `load` runs.

    Attributes:
        pairs: The examples of each file, keyed by the file's flag.
        tokens: The token positions or span names to intervene at.
        stack: The half of an encoder-decoder that the sites are in.
        decoder_tokens: The ids that `tokens` count, if they are the decoder's.
        sites: A site for each component, layer and token.
        metrics: The names of the metrics that were asked for, if any were.
        by: The keys of the examples' `info` to break the results down by.
        notes: The notes that were shown to the user, which the report repeats.
    """

    def __init__(
        self,
        args: argparse.Namespace,
        files: Mapping[str, Path | None],
        components: Sequence[str],
        settings: Mapping[str, Any],
        other_files: Sequence[str] = (),
    ) -> None:
        matplotlib.use("Agg")
        self.args = args
        self.notes: list[str] = []
        self.files = {flag: file for flag, file in files.items() if file is not None}
        self._heads = getattr(args, "heads", None)
        if "attention_weights" in components:
            raise InputError("attention_weights cannot be swapped here. Try head_output.")
        self.placement = Placement(args, launched_processes())
        self.checkpoint = Checkpoint(args)

        tokens = args.tokens
        if tokens is None and args.command == "das" and self.checkpoint.is_masked:
            tokens = [MASK]
        spans = _span_names(tokens or ())
        uses_masks = self.checkpoint.is_masked and MASK in spans
        if uses_masks:
            spans.remove(MASK)  # this span is found in the prompts, and needs no column
        takes_images = self.checkpoint.takes_images
        self.pairs = {
            flag: _read(file, args, spans, takes_images) for flag, file in self.files.items()
        }
        self.checkpoint.uses_images = any(pairs.has_images for pairs in self.pairs.values())
        scored = next(self.pairs[flag] for flag in ("test", "train", "pairs") if flag in self.pairs)
        self.by = requirements.breakdown_columns(args.by or [], scored)
        self.metrics: list[str] = args.metric or []
        requirements.check_metrics(self.metrics, self.pairs.values())
        requirements.check_methods(getattr(args, "methods", None) or [], self.pairs.get("train"))

        self.model = self.checkpoint.with_tokenizer()
        requirements.check_generation(self.metrics, self._architecture)
        if uses_masks:
            for flag, pairs in self.pairs.items():
                self.pairs[flag] = with_mask_spans(pairs, self.model.tokenizer)
        self.stack = self._stack()
        self.decoder_tokens = self._decoder_tokens(components)
        with hide_transformers_warnings():
            self.tokens = self._tokens(tokens)
            self.sites = self._checked_sites(components)

        self.settings = self._settings(components, settings)
        other_files = [*other_files, *(heatmap_of(metric) for metric in self.metrics[1:])]
        if args.by:
            other_files.append(BREAKDOWN)
        self.folder = RunFolder(args.out, args.command, self.settings, other_files)

    def load(self) -> IntervenableModel:
        """Load the weights, and convert the labels to the form that the model expects."""
        self.model = self.checkpoint.load(self.model, self.placement, self.args.dtype)
        space = {"auto": None, "yes": True, "no": False}[self.args.answer_space]
        for flag, pairs in self.pairs.items():
            self.pairs[flag] = pairs.with_model_labels(self.model._network, space)
            for text in self.pairs[flag].notes:
                self.note(text)
        return self.model

    def note(self, text: str) -> None:
        """Show a note once, and keep it for the report."""
        if text not in self.notes:
            self.notes.append(text)
            say(f"note: {text}")

    def locked(self, splits: Mapping[str, Iterable[Example]]) -> AbstractContextManager[None]:
        """Lock the output folder. Raises if its run had other examples or other weights."""
        digests = {f"{name} examples": _digest(examples) for name, examples in splits.items()}
        choices = [example.choices for examples in splits.values() for example in examples]
        fingerprint = fingerprint_of(self.model._network, itertools.chain(*splits.values()))
        model_and_choices = {
            "choices": _hash(choices) if any(choices) else None,
            WEIGHTS: fingerprint.facts["weights"],
        }
        return self.folder.locked({**digests, **model_and_choices}, fingerprint)

    def provenance(self) -> Provenance:
        """What a reader needs to repeat the run."""
        settings = dict(self.settings)
        for flag, file in self.files.items():
            examples = self.pairs[flag].examples
            settings[flag] = f"{file}: {len(examples)} rows, digest {_digest(examples)[:16]}"
        return provenance_of(
            self.args, settings, self.model, self.checkpoint, self.placement, self.notes
        )

    def column_tokens(self, examples: Sequence[Example]) -> TokenColumns:
        """The text at each of `tokens`, for the columns of a heatmap."""
        return tokens_of(self.model, examples, self.tokens, self.decoder_tokens)

    @property
    def _architecture(self) -> Architecture:
        return self.model._network.architecture

    def _stack(self) -> str | None:
        stack: str | None = self.args.stack
        if self._architecture.is_encoder_decoder and stack is None:
            self.note("The sites are in the encoder. For the other half, give --stack decoder.")
            return "encoder"
        if stack and not self._architecture.is_encoder_decoder:
            raise InputError(f"--stack is for an encoder-decoder, which {self.args.model} is not.")
        return stack

    def _checked_sites(self, components: Sequence[str]) -> list[Site]:
        """A site for each component, layer and token. Raises unless every prompt has them."""
        selections = [self._tokens_of_heads()] if self._heads else self.tokens
        sites = [
            Site(component, layer=layer, token=token, across=self.args.across, stack=self.stack)
            for component in components
            for layer in layers_of(self._architecture, component, self.args.layers, self.stack)
            for token in selections
        ]
        if self._heads:
            heads = slice(None) if self._heads == "all" else self._heads
            self._architecture.locate(replace(sites[0], head=heads))
        for pairs in self.pairs.values():
            pairs.check(self.model._network, sites)
        return sites

    def _settings(
        self, components: Sequence[str], command_settings: Mapping[str, Any]
    ) -> dict[str, Any]:
        """What the output folder records of this run. A command's own entries replace its flags."""
        layers = [site.layer for site in self.sites if site.layer is not None]
        settings: dict[str, Any] = {
            "model": self.checkpoint.name,
            "components": list(components),
            "layers": list(dict.fromkeys(layers)),
            "tokens": self.tokens,
            "stack": self.stack,
        }
        for name, value in command_settings.items():
            settings[name.replace("_", "-")] = value
        for name, value in flags_of(self.args).items():
            settings.setdefault(name, value)
        return settings

    def _decoder_tokens(self, components: Sequence[str]) -> tuple[int, ...]:
        """The tokens that a decoder starts from, if the sites count those and not the prompt's."""
        if self.stack != "decoder":
            return ()
        are_on_prompt = [component in _ON_THE_PROMPT for component in components]
        if all(are_on_prompt):
            return ()
        if any(are_on_prompt):
            raise InputError(
                f"{' and '.join(_ON_THE_PROMPT)} count the encoder's tokens, and other components "
                "the decoder's. Give them in separate runs."
            )
        start = self._architecture.decoder_start
        for token in self.args.tokens or ():
            is_in_start = isinstance(token, int) and -len(start) <= token < len(start)
            if not is_in_start and token != _ALL_TOKENS:
                raise InputError(
                    f"--tokens {token} is not in the decoder, which has only its "
                    f"{counted(len(start), 'start token')} before the answer. Use --tokens last, "
                    "or --stack encoder for the prompt's tokens."
                )
        return start

    def _tokens(self, tokens: Sequence[int | str] | None) -> list[int | str]:
        """The positions and spans that --tokens means, or else the command's default."""
        if tokens is None and self.args.command == "das":
            reads_first = self._architecture.classifies and not self._architecture.is_causal
            return [0 if reads_first else -1]
        tokens = tokens or [_ALL_TOKENS]
        if self._heads and _ALL_TOKENS in tokens:
            return [_ALL_TOKENS]  # heads are patched at all of a row's tokens, however many it has
        expanded: list[int | str] = []
        for entry in tokens:
            expanded += self._positions() if entry == _ALL_TOKENS else [entry]
        return list(dict.fromkeys(expanded))

    def _tokens_of_heads(self) -> Any:
        """The one selection of tokens at which every head is patched."""
        if self.tokens == [_ALL_TOKENS]:
            return None
        if len(self.tokens) == 1:
            return self.tokens[0]
        if any(isinstance(token, str) for token in self.tokens):
            raise InputError("With --heads, --tokens takes positions, or else a single span.")
        return self.tokens

    def _positions(self) -> range:
        """Every position, provided that all prompts have the same ones."""
        if self.decoder_tokens:
            return range(len(self.decoder_tokens))
        prompt_with_length: dict[int, str] = {}
        for pairs in self.pairs.values():
            for row, name in pairs.check(self.model._network, []).prompts():
                prompt_with_length.setdefault(row.length, name())
        length, *other_lengths = prompt_with_length
        if other_lengths:
            other_length = other_lengths[0]
            raise InputError(
                f"Positions do not line up: {prompt_with_length[length]} has {length} tokens, and "
                f"{prompt_with_length[other_length]} has {other_length}. Count from the end, as in "
                f"--tokens -{min(5, *prompt_with_length)}..-1, or name spans."
            )
        return range(length)


def provenance_of(
    args: argparse.Namespace,
    settings: Mapping[str, Any],
    model: IntervenableModel,
    checkpoint: Checkpoint,
    placement: Placement,
    notes: Sequence[str],
) -> Provenance:
    """A command's `settings`, with the model and the machine."""
    net: Any = model.net
    of_model = {
        "model's commit": checkpoint.commit,
        "device": placement.device,
        "placement": placement.kind,
        "dtype": str(net.dtype).removeprefix("torch."),
    }
    return Provenance({**settings, **of_model}, args.typed, notes)


def _span_names(tokens: Iterable[int | str]) -> list[str]:
    """The spans that entries of --tokens name, each whole or by one of its ends."""
    named = [token for token in tokens if isinstance(token, str) and token != _ALL_TOKENS]
    return list(dict.fromkeys(re.sub(r"(?<=.):(first|last)$", "", token) for token in named))


def _read(file: Path, args: argparse.Namespace, spans: Sequence[str], with_images: bool) -> Pairs:
    return read_pairs(
        file,
        _column_names(args),
        spans,
        labels_are_ids=bool(args.labels_are_ids),
        label_lists=args.label_lists,
        prompts_are_ids=bool(args.prompts_are_ids),
        with_images=with_images,
        choices=args.choices,
        occurrence=args.occurrence,
        encoding=args.encoding,
        sheet=args.sheet,
    )


def _column_names(args: argparse.Namespace) -> dict[str, str]:
    roles = ("base", "label", "base_label", "choices")
    names = {role: getattr(args, f"{role}_column") for role in roles}
    for entry in args.source_column or ():
        variable, has_variable, column = entry.partition("=")
        role = f"source_{variable}" if has_variable else "source"
        if role in names:
            raise InputError("Give each --source-column a variable of its own, as in X=NAME.")
        names[role] = column if has_variable else entry
    return {role: name for role, name in names.items() if name is not None}


def _digest(examples: Iterable[Example]) -> str:
    """A hash of the examples. run.json stores it, so changing it needs a new format version."""

    def prompt(inputs: object) -> object:
        batch = as_batch(inputs)
        content = batch.inputs.tolist() if hasattr(batch.inputs, "tolist") else batch.inputs
        return with_digests(content), sorted((batch.spans or {}).items())

    rows = []
    for example in examples:
        sources = sorted((name, prompt(source)) for name, source in example.sources.items())
        rows.append((prompt(example.base), sources, example.label, example.base_label))
    return _hash(rows)


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
