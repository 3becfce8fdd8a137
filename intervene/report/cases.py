"""Test examples, with the model's answer before and after the swap."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.audit.report import Audit
from intervene.architectures.network import Network
from intervene.data import encoding
from intervene.data.examples import Example, forms_of
from intervene.data.labels import class_names
from intervene.data.values import value_key
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.inputs.batch import as_batch
from intervene.interventions.alignment import Alignment
from intervene.interventions.intervention import Intervention
from intervene.metrics import AMONG_ANSWERS, METRICS
from intervene.metrics.readouts import Logits

_SHOWN = 5
# By whether the answer is the label before the swap, and after it.
_KINDS = {
    (False, True): "Flipped to the label",
    (False, False): "Did not flip to the label",
    (True, True): "Was the label, and stayed",
    (True, False): "Was the label, and was lost",
}


@dataclass(frozen=True)
class Answer:
    """The model's top answer or choice, and the probability that it gives to the label."""

    text: str
    chance: float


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
class Group:
    """The first `cases` of the `count` examples that had one outcome."""

    title: str
    count: int
    cases: list[Case]


def groups_of(
    network: Network, alignment: Alignment, test: Sequence[Example], audit: Audit
) -> list[Group]:
    """The examples by what the swap did to their answers."""
    if audit.metric == AMONG_ANSWERS:
        labels = (x for e in test for x in (e.label, e.base_label) if x is not None)
        choices = list({value_key(forms_of(label)): label for label in labels}.values())
        test = [replace(example, choices=choices) for example in test]
    (before, after), chances = _outcomes(network, alignment, test, audit)
    groups = []
    for (was, now), title in _KINDS.items():
        members = ((before == was) & (after == now)).nonzero()[:, 0].tolist()
        if members or not was:
            shown = [
                _case(network, alignment, test, at, chances[:, at].tolist())
                for at in members[:_SHOWN]
            ]
            groups.append(Group(title, len(members), shown))
    return groups


def _outcomes(
    network: Network, alignment: Alignment, test: Sequence[Example], audit: Audit
) -> Tensor:
    """`[2, 2, examples]`: accuracy and the label's probability, before the swap and after it."""
    if (found := audit._evidence) is not None and found.accuracy:
        accuracy, logs = (
            torch.stack([own["none"], own["learned"]]) for own in (found.accuracy, found.closeness)
        )
        if found.metric == AMONG_ANSWERS:
            accuracy = torch.stack([found.controls["none"].values, found.learned.values])
        return torch.stack([accuracy, logs.exp()])
    # An older audit.json has only the means.
    config, metrics = ExecutionConfig(batch_size=32), [METRICS["accuracy"], METRICS["probability"]]
    with Executor.open(network, {"test": test}, [alignment.locations], config, metrics) as executor:
        return executor.score([Intervention(), alignment], executor.data.splits["test"], *metrics)


def _case(
    network: Network, alignment: Alignment, test: Sequence[Example], at: int, chances: list[float]
) -> Case:
    example, config = test[at], ExecutionConfig(batch_size=32, replay=False)
    # Each form of the label, and then of each other choice, becomes an example of its own.
    forms = forms_of(example.label)
    others = [x for x in example.choices or () if not any(own in forms for own in forms_of(x))]
    answers = [forms, *map(forms_of, others)]
    owners = torch.tensor([number for number, own in enumerate(answers) for _ in own])
    plain = [Example(example.base, example.sources, form) for own in answers for form in own]
    metrics = [METRICS["accuracy"], METRICS["cross_entropy"]]
    with Executor.open(
        network, {"forms": plain}, [alignment.locations], config, metrics
    ) as executor:
        every = executor.data.splits["forms"]
        texts = [
            _spelled(network, executor.data.labels.take(x)[0].tolist()) for x in every[:, None]
        ]

        def answer(intervention: Intervention) -> str:
            if len(plain) == 1:
                return _top_tokens(executor, intervention)
            is_top, losses = executor.score([intervention], every, *metrics)[:, 0]
            if not others:
                return (
                    texts[int(is_top.argmax())]
                    if is_top.any()
                    else _top_tokens(executor, intervention)
                )
            totals = torch.stack([(-losses[owners == n]).logsumexp(0) for n in range(len(answers))])
            return texts[int(losses.masked_fill(owners != totals.argmax(), torch.inf).argmin())]

        return Case(
            example.origin or f"example {at}",
            _text(network, example.base),
            {name: _text(network, own) for name, own in example.sources.items()},
            texts[: len(forms)],
            Answer(answer(Intervention()), chances[0]),
            Answer(answer(alignment), chances[1]),
        )


def _top_tokens(executor: Executor, intervention: Intervention) -> str:
    """The model's own answer to the first example, as far as it follows the label."""
    ((_, batch, outputs),) = executor.outputs([intervention], np.arange(1), [Logits()])
    top, label = outputs[Logits()].argmax(-1).cpu(), batch.labels.cpu()
    # The label is teacher-forced, so what follows the first wrong token is not the model's answer.
    count = int((top == label).cumprod(0).sum()) + 1
    return _spelled(executor.network, top[:count].tolist())


def _spelled(network: Network, ids: list[int]) -> str:
    if network.architecture.language_head is None and not network.architecture.is_masked_lm:
        return class_names(network).get(ids[0], str(ids[0]))
    return str(network.collator.tokenizer.decode(ids))


def _text(network: Network, given: object) -> str:
    inputs = encoding.with_text(network, as_batch(given)).inputs
    if isinstance(inputs, Tensor):
        return str(network.collator.tokenizer.decode(inputs))
    return str(inputs) if isinstance(inputs, str) else "\n".join(inputs)
