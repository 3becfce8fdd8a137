"""Noticing a task with a few answers, none of which is the model's top token.

After "The keys to the cabinet", a model may rank " are" far above " is" and still put " were"
first. Accuracy over the whole vocabulary is then near 0 with any swap, however well it works.
"""

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from intervene.analysis.evaluate import evaluate
from intervene.cli.experiment import Experiment
from intervene.data import encoding
from intervene.data.examples import AnyOf, Example, forms_of
from intervene.errors import InputError

_MOST_ANSWERS, _MOST_TRIED = 10, 200


@dataclass(frozen=True)
class FewAnswers:
    """What to tell the user, and the answers, if they can be every example's choices."""

    warning: str
    choices: list[Any] | None


def find(experiment: Experiment, metrics: Sequence[str]) -> FewAnswers | None:
    """Check whether accuracy is asked for where the unedited model mostly gives no label at all."""
    model, network = experiment.model, experiment.model._network
    examples = [example for pairs in experiment.pairs.values() for example in pairs.examples]
    if "accuracy" not in metrics or examples[0].choices or network.architecture.classifies:
        return None
    labels = (x for e in examples for x in (e.label, e.base_label) if x is not None)
    answers = list({repr(label): label for label in labels}.values())
    if not 2 <= len(answers) <= _MOST_ANSWERS:
        return None
    any_answer = AnyOf(*(form for answer in answers for form in forms_of(answer)))
    step = -(-len(examples) // _MOST_TRIED) | 1  # odd, as rows often alternate
    tried = [Example(e.base, {}, any_answer) for e in examples[::step]]
    try:
        size = experiment.args.batch_size
        hits = int(evaluate(model, None, tried, batch_size=size, progress=False).scores.sum())
    except InputError:  # an answer does not fit after another row's prompt, so they are not shared
        return None
    if 2 * hits >= len(tried):
        return None

    choices: list[Any] | None = answers
    try:
        encoding.build(
            network, [], {"": [replace(e, sources={}, choices=answers) for e in examples]}
        )
    except InputError:  # as when one answer begins with another
        choices = None
    fixes = [f"--choices {_spelled(answers)}"] if choices else []
    has_both = all(example.base_label is not None for example in examples)
    if not fixes or "logit_difference" not in metrics:
        fixes += ["--metric logit_difference" + " and a column base_label" * (not has_both)]
    return FewAnswers(
        "Accuracy (IIA) can hide a real effect here. It counts only the top token of the whole "
        f"vocabulary, and with no swap the model gives none of the {len(answers)} answers "
        f"({', '.join(map(repr, answers))}) on {len(tried) - hits} of the {len(tried)} prompts "
        f"that were tried. Run again in another --out with {', or with '.join(fixes)}.",
        choices,
    )


def _spelled(answers: Sequence[Any]) -> str:
    """`answers` as the value of --choices, ready for a shell."""
    if all(isinstance(x, str) and re.fullmatch(r" \w+", x) for x in answers):
        return ",".join(answer.strip() for answer in answers)
    plain = [getattr(answer, "answers", answer) for answer in answers]
    return shlex.quote(json.dumps(plain, ensure_ascii=False, separators=(",", ":")))
