"""The set-up that `das` and `patch` share: read the files, load the model, check both."""

import argparse
import hashlib
import importlib.metadata
import itertools
import platform
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib

from intervene import __version__
from intervene.architectures.grid import layers_of
from intervene.cli import requirements
from intervene.cli.loading import Checkpoint, checked_device, hide_transformers_warnings
from intervene.cli.masks import MASK, with_mask_spans
from intervene.cli.messages import say
from intervene.cli.run_folder import BREAKDOWN, RunFolder, fingerprint_of, flags_of, heatmap_of
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.example_files.reading import Pairs, read_pairs
from intervene.execution.storage.fingerprint import of_weights
from intervene.inputs.batch import as_batch
from intervene.model import IntervenableModel
from intervene.report import Provenance
from intervene.report.tokens import Tokens, tokens_of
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
        self.args, self.notes = args, list[str]()
        self.files = {flag: file for flag, file in files.items() if file is not None}
        if "attention_weights" in components:
            raise InputError("attention_weights cannot be swapped here. Try head_output.")
        self.device, self.checkpoint = checked_device(args.device), Checkpoint(args)
        tokens = args.tokens
        if tokens is None and args.command == "das" and self.checkpoint.is_masked:
            tokens = [MASK]
        named = [t for t in tokens or () if isinstance(t, str) and t != _ALL_TOKENS]
        spans = list(dict.fromkeys(re.sub(r"(?<=.):(first|last)$", "", t) for t in named))
        at_masks = self.checkpoint.is_masked and MASK in spans
        spans = [name for name in spans if not (at_masks and name == MASK)]
        self.pairs = {flag: _read(file, args, spans) for flag, file in self.files.items()}
        scored = next(self.pairs[flag] for flag in ("test", "train", "pairs") if flag in self.pairs)
        self.by = requirements.breakdown_columns(args.by or [], scored)
        self.metrics: list[str] = args.metric or []
        requirements.check_metrics(self.metrics, self.pairs.values())
        requirements.check_methods(vars(args).get("methods") or [], self.pairs.get("train"))
        self.model = self.checkpoint.with_tokenizer()
        architecture = self.model._network.architecture
        if "exact_match" in self.metrics and architecture.language_head is None:
            kind = "masked language model" if architecture.is_masked_lm else "classifier"
            raise InputError(f"exact_match generates text, which a {kind} cannot. Use accuracy.")
        if at_masks:
            tokenizer = self.model.tokenizer
            self.pairs = {flag: with_mask_spans(x, tokenizer) for flag, x in self.pairs.items()}
        self.stack: str | None = args.stack
        if architecture.is_encoder_decoder and self.stack is None:
            self.stack = "encoder"
            self.note("The sites are in the encoder. For the other half, give --stack decoder.")
        elif self.stack and not architecture.is_encoder_decoder:
            raise InputError(f"--stack is for an encoder-decoder, which {args.model} is not.")
        self.decoder_tokens = self._decoder_tokens(components, named)
        with hide_transformers_warnings():
            self.tokens = self._tokens(tokens)
            selections = self._together() if vars(args).get("heads") else self.tokens
            self.sites = [
                Site(component, layer=layer, token=token, across=args.across, stack=self.stack)
                for component in components
                for layer in layers_of(architecture, component, args.layers, self.stack)
                for token in selections
            ]
            if (heads := vars(args).get("heads")) is not None:
                architecture.locate(
                    replace(self.sites[0], head=slice(None) if heads == "all" else heads)
                )
            for pairs in self.pairs.values():
                pairs.check(self.model._network, self.sites)
        self.settings: dict[str, Any] = {
            "model": self.checkpoint.name,
            "components": list(components),
            "layers": [n for n in dict.fromkeys(s.layer for s in self.sites) if n is not None],
            "tokens": self.tokens,
            "stack": self.stack,
            **{name.replace("_", "-"): value for name, value in settings.items()},
        }
        self.settings |= {k: x for k, x in flags_of(args).items() if k not in self.settings}
        other_files = [*other_files, *map(heatmap_of, self.metrics[1:])]
        other_files += [BREAKDOWN] * bool(args.by)
        self.folder = RunFolder(args.out, args.command, self.settings, other_files)

    def load(self) -> IntervenableModel:
        """Load the weights, and convert the labels to the form that the model expects."""
        self.model = self.checkpoint.load(self.model.tokenizer, self.device, self.args.dtype)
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
        return self.folder.locked(
            {
                **digests,
                "choices": _hash(choices) if any(choices) else None,
                "weights or dtype": of_weights(self.model.net),
            },
            fingerprint_of(self.model._network, itertools.chain(*splits.values())),
        )

    def provenance(self) -> Provenance:
        """What a reader needs to repeat the run."""
        net: Any = self.model.net
        settings = self.settings | {
            "model's commit": self.checkpoint.commit,
            "device": self.device,
            "dtype": str(net.dtype).removeprefix("torch."),
        }
        for flag, file in self.files.items():
            examples = self.pairs[flag].examples
            settings[flag] = f"{file}: {len(examples)} rows, digest {_digest(examples)[:16]}"
        versions = {"intervene": __version__, "Python": platform.python_version()}
        versions |= {n: importlib.metadata.version(n) for n in ("torch", "transformers", "numpy")}
        return Provenance(self.args.typed, settings, versions, self.notes)

    def column_tokens(self, examples: Sequence[Example]) -> Tokens:
        """The text at each of `tokens`, for the columns of a heatmap."""
        return tokens_of(self.model, examples, self.tokens, self.decoder_tokens)

    def _decoder_tokens(self, components: Sequence[str], spans: Sequence[str]) -> tuple[int, ...]:
        """The tokens that a decoder starts from, if the sites count those and not the prompt's."""
        if self.stack != "decoder":
            return ()
        if len(on_prompt := {name in _ON_THE_PROMPT for name in components}) > 1:
            raise InputError(
                f"{' and '.join(_ON_THE_PROMPT)} count the encoder's tokens, and other components "
                "the decoder's. Give them in separate runs."
            )
        if True in on_prompt:
            return ()
        start = self.model._network.architecture.decoder_start
        for token in self.args.tokens or ():
            if token in spans or (isinstance(token, int) and not -len(start) <= token < len(start)):
                raise InputError(
                    f"--tokens {token} is not in the decoder, which has only its "
                    f"{len(start)} start token{'s' * (len(start) > 1)} before the answer. Use "
                    "--tokens last, or --stack encoder for the prompt's tokens."
                )
        return start

    def _tokens(self, tokens: Sequence[int | str] | None) -> list[int | str]:
        architecture = self.model._network.architecture
        if tokens is None and self.args.command == "das":
            return [0 if architecture.classifies and not architecture.is_causal else -1]
        if vars(self.args).get("heads") and _ALL_TOKENS in (tokens or [_ALL_TOKENS]):
            return [_ALL_TOKENS]  # each row's own, however many it has
        expanded: list[int | str] = []
        for entry in tokens or [_ALL_TOKENS]:
            expanded += self._positions() if entry == _ALL_TOKENS else [entry]
        return list(dict.fromkeys(expanded))

    def _together(self) -> list[Any]:
        """The one selection of tokens at which every head is patched."""
        if len(self.tokens) == 1:
            return [None if self.tokens == [_ALL_TOKENS] else self.tokens[0]]
        if any(isinstance(token, str) for token in self.tokens):
            raise InputError("With --heads, --tokens takes positions, or else a single span.")
        return [self.tokens]

    def _positions(self) -> range:
        """Every position, provided that all prompts have the same ones."""
        if self.decoder_tokens:
            return range(len(self.decoder_tokens))
        lengths: dict[int, str] = {}
        for pairs in self.pairs.values():
            for row, name in pairs.check(self.model._network, []).prompts():
                lengths.setdefault(row.length, name())
        if len(lengths) > 1:
            (a, first), (b, second), *_ = lengths.items()
            raise InputError(
                f"Positions do not line up: {first} has {a} tokens, and {second} has {b}. Count "
                f"from the end, as in --tokens -{min(5, *lengths)}..-1, or name spans."
            )
        return range(*lengths)


def _read(file: Path, args: argparse.Namespace, spans: Sequence[str]) -> Pairs:
    return read_pairs(
        file,
        _column_names(args),
        spans,
        labels_are_ids=bool(args.labels_are_ids),
        label_lists=args.label_lists,
        prompts_are_ids=bool(args.prompts_are_ids),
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
        if (role := f"source_{variable}" if has_variable else "source") in names:
            raise InputError("Give each --source-column a variable of its own, as in X=NAME.")
        names[role] = column if has_variable else entry
    return {role: name for role, name in names.items() if name is not None}


def _digest(examples: Iterable[Example]) -> str:
    """A hash of the examples. run.json stores it, so changing it needs a new format version."""

    def prompt(inputs: object) -> object:
        batch = as_batch(inputs)
        given = batch.inputs.tolist() if hasattr(batch.inputs, "tolist") else batch.inputs
        return given, sorted((batch.spans or {}).items())

    rows = [
        (
            prompt(e.base),
            sorted((n, prompt(x)) for n, x in e.sources.items()),
            e.label,
            e.base_label,
        )
        for e in examples
    ]
    return _hash(rows)


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
