"""`intervene steer`: from contrasting prompts to a steering vector, with its effect and damage."""

import argparse
import hashlib
import random
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import matplotlib

from intervene.analysis.evaluate import evaluate
from intervene.analysis.steering.result import SteeringSweep
from intervene.analysis.steering.run import sweep_steering
from intervene.architectures.grid import layers_of
from intervene.cli.experiment import provenance_of
from intervene.cli.loading import Checkpoint
from intervene.cli.messages import say
from intervene.cli.placement import Placement
from intervene.cli.run_folder import (
    BEST,
    REPORT,
    RESULTS,
    WEIGHTS,
    RunFolder,
    fingerprint_of,
    flags_of,
)
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.example_files.texts import read_texts
from intervene.execution.distributed import launched_processes
from intervene.inputs.images.reading import is_image_prompt, with_digests
from intervene.metrics import MetricLike
from intervene.metrics.judge import Judge
from intervene.model import IntervenableModel
from intervene.reports.pages import page_of
from intervene.reports.steering import Steered, of_test
from intervene.results.calls import prompt_text
from intervene.results.flags import wrapped

_PLOT, _TEXTS = "steering.png", "texts.jsonl"
_LEAST_PAIRS = 10
_HELD_OUT = 0.2  # this share of the pairs chooses the layer and strength, and as many test them
_DEFAULT_LAYERS = 5
_COMPARED_TOKENS = 8
_NEUTRAL = [
    "The train leaves the station at nine in the morning and reaches the coast shortly after noon.",
    "To make the dough, mix the flour with the salt, add the water slowly and knead it well.",
    "Most of the water on the planet is in the oceans, which cover seven tenths of its surface.",
    "The committee met on Tuesday to go through the budget, and agreed to meet again in two weeks.",
    "A prime number is a whole number greater than one that has no divisors but itself and one.",
    "She parked behind the library, took her bag from the back seat and walked to the door.",
    "The function opens the file, reads it line by line and returns a list of its words.",
    "In the second half of the century, the town grew along the river and a new bridge was built.",
]
_LETTER = r"[^\W\u0e00-\u0eff\u3040-\u9fff]"  # but for scripts that put no spaces between words
Pair = tuple[Any, Any]


def run(args: argparse.Namespace) -> None:
    """Sweep the layers and strengths, test the best, and save it with a report."""
    matplotlib.use("Agg")
    placement, checkpoint = Placement(args, launched_processes()), Checkpoint(args)
    pairs, notes = _read_pairs(args, checkpoint.takes_images)
    checkpoint.uses_images = any(map(is_image_prompt, pairs[0]))
    neutral = _NEUTRAL
    if args.neutral:
        rows, neutral_notes = read_texts(args.neutral, ["text"], args.encoding, args.sheet)
        neutral, notes = [text for (text,) in rows], notes + neutral_notes
    unloaded = _for_chat(checkpoint.with_tokenizer(), args)
    layers = _layers(unloaded, args)
    settings = flags_of(args) | {"model": checkpoint.name, "layers": layers}
    settings["neutral"] = args.neutral and str(args.neutral)
    folder = RunFolder(args.out, args.command, settings, [_PLOT, _TEXTS])

    model = _for_chat(checkpoint.load(unloaded, placement, args.dtype), args)
    fingerprint = fingerprint_of(model._network, [])
    digests = {
        "prompts": hashlib.sha256(ascii([with_digests(pairs), neutral]).encode()).hexdigest(),
        WEIGHTS: fingerprint.facts["weights"],
    }
    held_out = round(_HELD_OUT * len(pairs))
    notes.append(
        f"Of the {len(pairs)} pairs, {len(pairs) - 2 * held_out} make the vectors, {held_out} "
        f"choose the layer and the strength, and {held_out} test that choice."
    )
    for note in notes:
        say(f"note: {note}")
    with folder.locked(digests, fingerprint):
        steered = _Study(model, args, folder).run(pairs, held_out, layers, neutral)
        folder.write_rows(RESULTS, steered.sweep.rows)
        folder.write(_PLOT, steered.picture)
        folder.save(BEST, steered.vector.save_pretrained)
        settings["pairs"] = f"{args.pairs}: {len(pairs)} pairs, digest {digests['prompts'][:16]}"
        provenance = provenance_of(args, settings, model, checkpoint, placement, notes)
        folder.write(REPORT, page_of([of_test(steered, provenance)]))
    print(f"{steered.sweep}\n\n{wrapped(steered.verdict)}\n")
    print(f"The vector is in {folder.path / BEST}, and the report is {folder.path / REPORT}")


class _Study:
    """Steers the held-out negative prompts, and measures how far they turn like the positive."""

    def __init__(
        self, model: IntervenableModel, args: argparse.Namespace, folder: RunFolder
    ) -> None:
        self.model = model
        self.args = args
        self.texts_file = (
            folder.path / _TEXTS if folder.processes.writes or args.placement else None
        )
        self.options: dict[str, Any] = {"batch_size": args.batch_size, "progress": not args.quiet}
        self.judge = self._judge(args.max_new_tokens)

    def run(
        self, pairs: Sequence[Pair], held_out: int, layers: list[int], neutral: Sequence[str]
    ) -> Steered:
        """The sweep on the pairs that choose, and its best cell on the test pairs."""
        args, model = self.args, self.model
        test, choosing = pairs[:held_out], pairs[held_out : 2 * held_out]
        metric: MetricLike = self.judge if args.look_for else "logit_difference"
        sweep = sweep_steering(
            model,
            pairs[2 * held_out :],
            self._examples(choosing),
            neutral,
            layers=layers,
            strengths=args.strengths,
            metric=metric,
            seed=args.seed,
            **self.options,
        )
        best = _best(sweep, args.max_damage)
        vector = sweep.vectors[best["layer"]].scaled(best["strength"])
        control = sweep.random_vectors[best["layer"]].scaled(best["strength"])
        examples = self._examples(test)
        metrics = [metric] if args.look_for else [metric, self.judge]
        return Steered(
            sweep=sweep,
            best=best,
            vector=vector,
            prompts=[_text_of(example.base) for example in examples],
            effect=evaluate(model, vector, examples, metric=metrics, **self.options),
            control=evaluate(model, control, examples, metric=metrics, **self.options),
            words=args.look_for,
            max_damage=args.max_damage,
        )

    def _judge(self, new_tokens: int) -> Judge:
        def share_of_texts(text: str, example: Example) -> bool:
            return any(has_word(text, word) for word in self.args.look_for or ())

        return Judge(share_of_texts, max_new_tokens=new_tokens, out=self.texts_file)

    def _examples(self, pairs: Sequence[Pair]) -> list[Example]:
        """The negative prompts. With no words to look for, the labels are the model's own texts."""
        negatives = [Example(negative) for _, negative in pairs]
        if self.args.look_for:
            return negatives
        prompts = [Example(positive) for positive, _ in pairs] + negatives
        judge = self._judge(_COMPARED_TOKENS)
        texts = evaluate(self.model, None, prompts, metric=judge, **self.options).texts or []
        ids = [self.model.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        examples = [
            replace(example, label=wanted, base_label=own)
            for example, wanted, own in zip(negatives, ids, ids[len(pairs) :], strict=False)
            if wanted and own and wanted != own
        ]
        if not examples:
            raise InputError(
                "The model writes the same after both prompts of each held-out pair, so there is "
                "no difference to steer towards. Use a sharper contrast, or give --look-for."
            )
        return examples


def has_word(text: str, word: str) -> bool:
    """Whether `text` has `word`, in any case, and not just as a part of a longer one."""
    before = f"(?<!{_LETTER})" if re.match(_LETTER, word[:1]) else ""
    after = f"(?!{_LETTER})" if re.match(_LETTER, word[-1:]) else ""
    return bool(re.search(before + re.escape(word.casefold()) + after, text.casefold()))


def _best(sweep: SteeringSweep, max_damage: float) -> dict[str, Any]:
    """The row with the most effect among those within the damage, or else with the least damage."""
    harmless = [row for row in sweep.rows if row["kl"] <= max_damage]
    if not harmless:
        return min(sweep.rows, key=lambda row: row["kl"])
    return max(harmless, key=lambda row: (row["effect"], -row["kl"]))


def _read_pairs(args: argparse.Namespace, with_images: bool) -> tuple[list[Pair], list[str]]:
    """The distinct pairs in a random order, and notes on how they were read."""
    columns = [args.positive_column, args.negative_column]
    rows, notes = read_texts(
        args.pairs, columns, args.encoding, args.sheet, with_images=with_images
    )
    # A negative prompt that made the vector must not also test it.
    by_negative = {negative: (positive, negative) for positive, negative in reversed(rows)}
    pairs: list[Pair] = sorted(by_negative.values())
    if len(pairs) < len(rows):
        notes.append(f"{len(rows) - len(pairs)} rows repeat a negative prompt, and are left out.")
    if len(pairs) < _LEAST_PAIRS:
        raise InputError(
            f"{args.pairs} has {len(pairs)} distinct negative prompts, and at least {_LEAST_PAIRS} "
            "are needed to hold some out."
        )
    random.Random(args.seed).shuffle(pairs)
    if args.chat:
        pairs = [(_as_turn(positive), _as_turn(negative)) for positive, negative in pairs]
    return pairs, notes


def _as_turn(prompt: Any) -> Any:
    """An image with its text is a user's turn already."""
    return prompt if is_image_prompt(prompt) else [{"role": "user", "content": prompt}]


def _text_of(prompt: Any) -> str:
    return prompt_text(prompt[0]["content"] if isinstance(prompt, list) else prompt)


def _for_chat(model: IntervenableModel, args: argparse.Namespace) -> IntervenableModel:
    if not model._network.architecture.continues_text:
        raise InputError(f"Steering needs a causal language model, which {args.model} is not.")
    if args.chat and not (model.processor or model.tokenizer).chat_template:
        raise InputError(f"{args.model} has no chat template. Leave --chat out.")
    if args.chat_options and not args.chat:
        raise InputError("--chat-options needs --chat.")
    return IntervenableModel(
        model.net,
        tokenizer=model.tokenizer,
        processor=model.processor,
        chat_options=args.chat_options,
    )


def _layers(model: IntervenableModel, args: argparse.Namespace) -> list[int]:
    """Those of --layers, or else a few from a quarter to three quarters of the depth."""
    layers = [at or 0 for at in layers_of(model._network.architecture, "block_output", args.layers)]
    if args.has_layers:
        return layers
    shares = [0.25 + 0.5 * number / (_DEFAULT_LAYERS - 1) for number in range(_DEFAULT_LAYERS)]
    return sorted({layers[int(share * len(layers))] for share in shares})
