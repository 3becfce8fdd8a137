"""The logit lens: what the model would predict if it stopped after each layer."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.patching.pairs import metrics_for_pairs
from intervene.architectures.grid import label_of, layers_of, listed
from intervene.architectures.network import Network, network_of
from intervene.data.example_batch import ExampleBatch
from intervene.data.examples import AnyOf, Example, forms_of
from intervene.data.labels import encode
from intervene.data.unbatched import as_examples
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.execution.executor import Executor
from intervene.inputs.batch import as_batch
from intervene.inputs.text import token_text
from intervene.interventions.builtin import SourceOf, Swap
from intervene.interventions.intervention import Intervention
from intervene.metrics import Metric, MetricFacts, MetricLike
from intervene.metrics.readouts import Generated, Logits, Readout
from intervene.model import IntervenableModel
from intervene.results.base import AnalysisResult
from intervene.results.calls import recorded
from intervene.results.scores import ExampleScores, Groups
from intervene.results.tables import Table
from intervene.sites import Site
from intervene.utils.indexing import Token, as_token, whole_number
from intervene.utils.plotting import ink_on, name_columns, panel, visible

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_ITSELF = "the prompt itself"
_WITHOUT_LABELS = MetricFacts(name="top_probability", bounds=(0.0, 1.0))


@dataclass(frozen=True, eq=False, kw_only=True)
class LogitLens(AnalysisResult):
    """What `logit_lens` gives: the likeliest next tokens at each layer.

    Attributes:
        layers: The layers whose outputs were read.
        tokens: The positions at which they were read.
        ids: The likeliest tokens, the top one first: `[layers, tokens, prompts, top]`.
        probabilities: Theirs, in the same shape.
        scores: The metric for each prompt: `[layers, tokens, prompts]`. With no labels, it is the
            probability of the top token.
    """

    metric: str
    layers: list[int]
    tokens: list[Token]
    ids: Tensor
    probabilities: Tensor
    scores: Tensor
    _texts: dict[int, str]
    _facts: MetricFacts
    _groups: Groups

    def top(self, layer: int, *, prompt: int = 0, token: Any = None) -> list[tuple[str, float]]:
        """Show what one layer predicts for one prompt.

        Args:
            layer: One of `layers`.
            prompt: Its index.
            token: One of `tokens`. The default is the last of them.

        Returns:
            The text and the probability of each of the likeliest tokens, the top one first.
        """
        token = self.tokens[-1] if token is None else token
        if layer not in self.layers or token not in self.tokens:
            raise InputError(f"The lens has the layers {self.layers} and tokens {self.tokens}.")
        place = self.layers.index(layer), self.tokens.index(token), prompt
        texts = [self._texts[token_id] for token_id in self.ids[place].tolist()]
        return list(zip(texts, self.probabilities[place].tolist(), strict=True))

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """One for each `layer` and `token`: the commonest `top_token`, and the metric's mean."""
        rows = []
        for row, column in np.ndindex(*self.scores.shape[:2]):
            ((commonest, _),) = Counter(self.ids[row, column, :, 0].tolist()).most_common(1)
            score = ExampleScores(self.scores[row, column], self._facts, self._groups).mean()
            place = {"layer": self.layers[row], "token": self.tokens[column]}
            rows.append(place | {"top_token": self._texts[commonest]} | score.columns)
        return rows

    def by(self, key: str) -> dict[Any, "LogitLens"]:
        """Break the result down by what the examples say of themselves.

        Args:
            key: A key of the examples' `info`.

        Returns:
            For each of its values, the lens of the examples that have it.
        """
        return {
            value: replace(
                self,
                ids=self.ids[:, :, members],
                probabilities=self.probabilities[:, :, members],
                scores=self.scores[:, :, members],
                _groups=self._groups.among(members),
            )
            for value, members in self._groups.members(key).items()
        }

    def plot(self, *, ax: "Axes | None" = None) -> "Figure":
        """Draw the commonest top token at each layer and position, coloured by the metric.

        Args:
            ax: Axes to draw on. The default is a new figure.

        Returns:
            The figure.
        """
        values = self.scores.mean(2).numpy()
        figure, ax = panel(ax, (3 + 0.9 * len(self.tokens), 1.4 + 0.24 * len(self.layers)))
        image = ax.imshow(values, aspect="auto", cmap="Blues")
        for (place, value), row in zip(np.ndenumerate(values), self.rows, strict=True):
            style: Any = {"color": ink_on(image.cmap(image.norm(value))), "parse_math": False}
            text = visible(row["top_token"])
            ax.text(place[1], place[0], text, ha="center", va="center", size=8, **style)
        name_columns(ax, [label_of(token) for token in self.tokens])
        ax.set_yticks(range(len(self.layers)), map(str, self.layers))
        ax.set(xlabel="position", ylabel="layer")
        ax.set_title(self._shown_token, size=9)
        figure.colorbar(image).set_label(self._shown_value, parse_math=False)
        return figure

    @property
    def _shown_token(self) -> str:
        if self.scores.shape[2] == 1:
            return "the top token"
        return "the commonest top token (in a tie, the first prompt's)"

    @property
    def _shown_value(self) -> str:
        value = self._facts.in_words
        if self.metric == _WITHOUT_LABELS.name:
            value = "probability of the prompt's own top token"
        elif self.metric == "probability":
            value = "probability of the label"
        return value if self.scores.shape[2] == 1 else f"mean {value}"

    def _summary(self) -> list[str]:
        count = self.scores.shape[2]
        prompts = "1 prompt" if count == 1 else f"{count} prompts"
        return [
            f"The logit lens on {prompts}. Each row has {self._shown_token}, and the "
            f"{self._shown_value}."
        ]

    def _table(self) -> Table:
        rows = [row | {"top_token": repr(row["top_token"])} for row in self.rows]
        interval = ["low", "high"] if self.scores.shape[2] > 1 else []
        at_last_token = rows[len(self.tokens) - 1 :: len(self.tokens)]
        return Table.of(at_last_token, ["layer", "token", "top_token", "value", *interval])


@recorded
def logit_lens(
    model: IntervenableModel,
    prompts: Any,
    *,
    token: Any = -1,
    layers: int | Iterable[int] | None = None,
    top: int = 5,
    metric: MetricLike | None = None,
    batch_size: int = 32,
    **options: Unpack[RunOptions],
) -> LogitLens:
    """See what the model would predict from each layer's output, if the later layers did nothing.

    The activation takes the place of the last layer's. So the model's own code applies its final
    norm, its head, and any scale or soft cap. An early layer may hold more than this can read.

    Args:
        model: A wrapped causal language model.
        prompts: One text, a list of inputs, or a list of `iv.Example`. Labels are scored by their
            first token.
        token: The position to read, or a list of them. Each must select one token.
        layers: The default is all.
        top: How many of the likeliest tokens to keep.
        metric: For examples with labels. The default is `"logit_difference"` if all of them have a
            `base_label`, and else `"probability"`.
        batch_size: The number of prompts in one pass.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        Each layer's top tokens, and the metric.
    """
    network, config = network_of(model), ExecutionConfig.of(logit_lens, options, batch_size)
    if not network.architecture.continues_text:
        raise InputError("The logit lens needs a causal language model.")
    examples = as_examples(network, [prompts] if isinstance(prompts, str) else prompts)
    metrics: list[Metric] = []
    if metric is not None or any(example.label is not None for example in examples):
        metrics = metrics_for_pairs(metric, examples)
        if len(metrics) > 1 or isinstance(metrics[0].readout, Generated):
            raise InputError("metric must be one metric of the logits here.")
        examples = Executor.with_spaces(network, examples, config)
    examples = [_for_lens(network, example, bool(metrics)) for example in examples]

    read_layers = [layer or 0 for layer in layers_of(network.architecture, "block_output", layers)]
    tokens = [as_token(entry, "token") for entry in listed(token, "token")]
    if not all(isinstance(entry, int | str) for entry in tokens):
        raise InputError(
            "Each entry of token must be one position. For several, give a list, such as "
            "token=[-3, -2, -1]."
        )
    last = Site("block_output", layer=len(network.architecture.blocks) - 1, token=-1)
    swaps = [
        Intervention([Swap(last, SourceOf(_ITSELF), source_site=replace(last, layer=at, token=t))])
        for at in read_layers
        for t in tokens
    ]
    likeliest = _Likeliest(whole_number(top, "top", minimum=1))
    readouts = [likeliest, *(scorer.readout for scorer in metrics)]
    found: list[list[Tensor]] = [[] for _ in swaps]
    values: list[list[Tensor]] = [[] for _ in swaps]
    groups = [swap.locations for swap in swaps]
    with Executor.open(network, {"prompts": examples}, groups, config, metrics) as executor:
        indices = executor.data.splits["prompts"]
        for place, batch, outputs in executor.outputs(swaps, indices, readouts):
            found[place].append(outputs[likeliest].cpu())
            by_metric = [scorer._of_each(outputs[scorer.readout], batch) for scorer in metrics]
            values[place].append((by_metric or [outputs[likeliest][:, 1, 0]])[0].float().cpu())

    def as_grid(by_cell: list[list[Tensor]]) -> Tensor:
        stacked = torch.stack([torch.cat(cell) for cell in by_cell])
        return stacked.view(-1, len(tokens), *stacked.shape[1:])

    ids, probabilities = as_grid(found).unbind(3)
    tokenizer, facts = network.collator.tokenizer, metrics[0].facts if metrics else _WITHOUT_LABELS
    distinct = ids.long().unique().tolist()
    return LogitLens(
        metric=facts.name,
        layers=read_layers,
        tokens=tokens,
        ids=ids.long(),
        probabilities=probabilities,
        scores=executor.data.require_finite(as_grid(values), indices),
        _texts={at: token_text(tokenizer, at) if tokenizer else str(at) for at in distinct},
        _facts=facts,
        _groups=Groups.of(executor.data, indices),
    )


@dataclass(frozen=True)
class _Likeliest(Readout):
    """`[examples, 2, count]`: the ids of the likeliest tokens, and their probabilities."""

    count: int

    def from_logits(self, logits: Tensor, batch: ExampleBatch) -> Tensor:
        probabilities = Logits().from_logits(logits, batch).float().softmax(1)
        top = probabilities.topk(min(self.count, probabilities.shape[1]))
        return torch.stack([top.indices.float(), top.values], dim=1)


def _for_lens(network: Network, example: Example, has_labels: bool) -> Example:
    """`example` with itself as its source, and each of its answers cut to the first token."""
    prompt = network.collator.with_text(as_batch(example.base).inputs)

    def cut(answer: Any) -> Any:
        name = f"The answer after {prompt!r:.40}"
        firsts = {encode(network, form, prompt, name)[0] for form in forms_of(answer)}
        return AnyOf(*sorted(firsts)) if len(firsts) > 1 else firsts.pop()

    example = replace(example, sources={_ITSELF: example.base})
    if not has_labels:
        return replace(example, label=0, base_label=None, choices=None)
    return replace(
        example,
        label=cut(example.label),
        base_label=None if example.base_label is None else cut(example.base_label),
        choices=example.choices and [cut(choice) for choice in example.choices],
    )
