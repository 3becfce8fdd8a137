"""Test examples, with the model's answer before and after the swap."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.audit.report import Audit
from intervene.analysis.circuits.answer_text import answer_text
from intervene.architectures.network import Network
from intervene.data.examples import Example, forms_of
from intervene.data.values import value_key
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.inputs.batch import as_batch
from intervene.interventions.alignment import Alignment
from intervene.interventions.intervention import Intervention
from intervene.metrics import AMONG_ANSWERS, METRICS
from intervene.metrics.readouts import Logits
from intervene.reports.results import score_alignments
from intervene.results.calls import prompt_text
from intervene.results.scoring import score_examples

_SHOWN = 5
_BATCH_SIZE = 32
# The keys say whether the answer is the label before the swap, and whether it is after it.
_OUTCOMES = {
    (False, True): "Flipped to the label",
    (False, False): "Did not flip to the label",
    (True, True): "Was the label, and stayed",
    (True, False): "Was the label, and was lost",
}


@dataclass(frozen=True)
class Answer:
    """The model's top answer or choice, and the probability that it gives to the label."""

    text: str
    probability: float


@dataclass(frozen=True)
class Case:
    """One example, as text. `label` has each of its forms."""

    origin: str
    base: str
    sources: dict[str, str]
    label: list[str]
    before: Answer
    after: Answer


@dataclass(frozen=True)
class Outcome:
    """The first `cases` of the `count` examples that had one outcome."""

    title: str
    count: int
    cases: list[Case]


def can_show(network: Network, example: Example) -> bool:
    """Whether an example's prompts and answers can be written as text."""
    is_ids = isinstance(as_batch(example.base).inputs, Tensor) and network.collator.takes_token_ids
    has_text = is_ids or bool(prompt_text(example.base))
    has_answer = example.label is not None and not isinstance(example.label, float)
    return network.collator.tokenizer is not None and has_text and has_answer


def outcomes_of(
    network: Network, alignment: Alignment, test: Sequence[Example], audit: Audit
) -> list[Outcome]:
    """The examples by what the swap did to their answers."""
    if audit.metric == AMONG_ANSWERS:
        choices = _distinct_labels(test)
        test = [replace(example, choices=choices) for example in test]
    (right_before, right_after), probabilities = _test_scores(network, alignment, test, audit)
    outcomes = []
    for (was_right, is_right), title in _OUTCOMES.items():
        has_outcome = (right_before == was_right) & (right_after == is_right)
        members = has_outcome.nonzero()[:, 0].tolist()
        if was_right and not members:
            continue
        shown = [
            _case(network, alignment, test[index], index, probabilities[:, index].tolist())
            for index in members[:_SHOWN]
        ]
        outcomes.append(Outcome(title, len(members), shown))
    return outcomes


def _distinct_labels(examples: Sequence[Example]) -> list[Any]:
    """Each answer that is some example's label or base label."""
    labels = {}
    for example in examples:
        for label in (example.label, example.base_label):
            if label is not None:
                labels[value_key(forms_of(label))] = label
    return list(labels.values())


def _test_scores(
    network: Network, alignment: Alignment, test: Sequence[Example], audit: Audit
) -> tuple[Tensor, Tensor]:
    """The accuracy and the label's probability, each `[2, examples]`: before the swap and after."""
    evidence = audit._evidence
    if evidence is None or not evidence.accuracy:  # an older audit.json has only the means
        metrics = ["accuracy", "probability"]
        by_metric = score_alignments(network, [alignment], test, metrics, _BATCH_SIZE)
        accuracy = torch.stack([scores.values for scores in by_metric["accuracy"]])
        return accuracy, torch.stack([scores.values for scores in by_metric["probability"]])
    if evidence.metric == AMONG_ANSWERS:
        accuracy = torch.stack([evidence.controls["none"].values, evidence.learned.values])
    else:
        accuracy = torch.stack([evidence.accuracy["none"], evidence.accuracy["learned"]])
    log_probabilities = torch.stack([evidence.closeness["none"], evidence.closeness["learned"]])
    return accuracy, log_probabilities.exp()


def _case(
    network: Network, alignment: Alignment, example: Example, index: int, probabilities: list[float]
) -> Case:
    """One test example. `probabilities` are its label's, before the swap and after it."""
    label_forms = forms_of(example.label)
    answers = [label_forms]
    for choice in example.choices or ():
        if not any(form in label_forms for form in forms_of(choice)):
            answers.append(forms_of(choice))
    # Each form of the label, and then of each other choice, becomes an example of its own.
    form_examples = [
        Example(example.base, example.sources, form) for forms in answers for form in forms
    ]
    answer_of_form = torch.tensor([number for number, forms in enumerate(answers) for _ in forms])
    config = ExecutionConfig(batch_size=_BATCH_SIZE, replay=False)
    metrics = [METRICS["accuracy"], METRICS["cross_entropy"]]
    splits = {"forms": form_examples}
    with Executor.open(network, splits, [alignment.locations], config, metrics) as executor:
        indices = executor.data.splits["forms"]
        texts = [answer_text(network, executor.data.labels.tokens_of(form)) for form in indices]

        def top_answer(intervention: Intervention) -> str:
            if len(form_examples) == 1:
                return _top_tokens(executor, intervention)
            by_metric = score_examples(executor, [intervention], indices, metrics)
            if len(answers) > 1:
                losses = by_metric["cross_entropy"][0].values
                return texts[_likeliest_form(losses, answer_of_form)]
            is_top = by_metric["accuracy"][0].values
            if is_top.any():
                return texts[int(is_top.argmax())]
            return _top_tokens(executor, intervention)

        before = Answer(top_answer(Intervention()), probabilities[0])
        after = Answer(top_answer(alignment), probabilities[1])
    return Case(
        origin=example.origin or f"example {index}",
        base=_prompt_text(network, example.base),
        sources={name: _prompt_text(network, source) for name, source in example.sources.items()},
        label=texts[: len(label_forms)],
        before=before,
        after=after,
    )


def _likeliest_form(losses: Tensor, answer_of_form: Tensor) -> int:
    """The likeliest form of the answer whose forms have the most probability together."""
    answers = answer_of_form.unique()
    totals = torch.stack([(-losses[answer_of_form == answer]).logsumexp(0) for answer in answers])
    return int(losses.masked_fill(answer_of_form != totals.argmax(), torch.inf).argmin())


def _top_tokens(executor: Executor, intervention: Intervention) -> str:
    """The model's own answer to the first example, as far as it follows the label."""
    ((_, batch, outputs),) = executor.outputs([intervention], np.arange(1), [Logits()])
    top = outputs[Logits()].argmax(-1).cpu()
    # The label is teacher-forced, so what follows the first wrong token is not the model's answer.
    count = int((top == batch.labels.cpu()).cumprod(0).sum()) + 1
    return answer_text(executor.network, top[:count].tolist())


def _prompt_text(network: Network, prompt: object) -> str:
    inputs = as_batch(prompt).inputs
    if isinstance(inputs, Tensor):
        return str(network.collator.tokenizer.decode(inputs))
    return prompt_text(prompt)
