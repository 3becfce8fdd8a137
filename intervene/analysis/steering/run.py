"""Steering vectors from contrast pairs, and a sweep of their effect and their damage."""

import contextlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from intervene.analysis.collect import collect
from intervene.analysis.memory import fit_batches
from intervene.analysis.patching.pairs import counted_pairs, metrics_for_pairs
from intervene.analysis.steering.result import SteeringSweep
from intervene.architectures.grid import layers_of_one, listed
from intervene.architectures.network import Network, network_of
from intervene.data.encoding import checked_examples
from intervene.data.examples import Example
from intervene.errors import InputError, SiteError, error_context
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.execution.storage.budget import Budget
from intervene.inputs.layout import is_open_ended, positions
from intervene.interventions.intervention import Intervention
from intervene.interventions.learned import SteeringVector
from intervene.metrics import AMONG_ANSWERS, METRICS, MetricLike
from intervene.model import IntervenableModel
from intervene.results.intervals import Clusters
from intervene.results.scores import score_of
from intervene.sites import Site, require_site
from intervene.utils.indexing import whole_number

# The edited and the unedited logits, their log-probabilities, and the terms of the divergence.
_COPIES_OF_LOGITS = 12


def steer(
    model: IntervenableModel,
    pairs: Iterable[Sequence[Any]],
    site: Site,
    *,
    read_at: Any = -1,
    batch_size: int = 32,
    progress: bool = True,
) -> Intervention:
    """Make a steering vector from contrast pairs: the mean difference of their activations.

    Args:
        model: The wrapped model.
        pairs: Each is `(positive, negative)`: an input that shows the behaviour, and a like one
            that does not.
        site: Where the vector is read and added. Its `token` says only where it is added:
            `slice(-1, None)` is from the prompt's last token on, through all new ones.
        read_at: The token at which each input is read. Several are averaged.
        batch_size: The number of inputs in one pass.
        progress: Whether to show a progress bar.

    Returns:
        An intervention of one `SteeringVector`. `scaled` sets its strength.

    Example:
        >>> model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))
        >>> pairs = [(torch.tensor([[2.0, 1.0]]), torch.tensor([[0.0, 1.0]]))]
        >>> iv.steer(model, pairs, iv.Site.module("0"), progress=False).edits[0].vector.tolist()
        [2.0, 0.0]
    """
    site = require_site(site, "site")
    config = ExecutionConfig(batch_size, progress=progress)
    (vector,) = _differences(model, pairs, [site], read_at, config)
    return _adding(site, vector, model)


def sweep_steering(
    model: IntervenableModel,
    pairs: Iterable[Sequence[Any]],
    examples: Iterable[Example],
    neutral: Sequence[Any],
    *,
    component: str = "block_output",
    layers: int | Iterable[int] | None = None,
    strengths: float | Iterable[float] = (0.5, 1.0, 2.0),
    token: Any = slice(-1, None),
    read_at: Any = -1,
    metric: MetricLike | None = None,
    seed: int = 0,
    batch_size: int = 32,
    budget: Budget | None = None,
    progress: bool = True,
) -> SteeringSweep:
    """Try a steering vector at each layer and strength, and measure both its effect and its damage.

    A random direction of the same length runs beside each, as a control.

    Args:
        model: The wrapped model.
        pairs: As for `steer`.
        examples: Prompts whose `label` is an answer that shows the behaviour, and whose
            `base_label`, if they have one, is an answer that does not. They need no sources. One
            whose two labels are equal is left out.
        neutral: Texts that steering should leave alone. The first half of each is the prompt, and
            the damage is the KL divergence from the unedited model, per token of the second half.
            If `token` ends within the prompt, it is that of the next token alone.
        component: What to steer in each layer.
        layers: The default is all that have the component.
        strengths: What the vector is multiplied by.
        token: Where it is added. The default is from the prompt's last token on.
        read_at: The token at which each input of `pairs` is read.
        metric: The effect, as for `evaluate`. The default is `"logit_difference"` if every example
            has a `base_label`, and else `"probability"`.
        seed: Draws the random directions.
        batch_size: The number of examples in one step.
        budget: Limits the room that cached activations take, and the logits of a batch of texts.
        progress: Whether to show progress bars.

    Returns:
        A row for each layer and strength, and the intervention of any of them.
    """
    network, config = network_of(model), ExecutionConfig(batch_size, True, progress, None, budget)
    examples = [replace(e, sources={}) for e in checked_examples(examples, "examples")]
    measure, *others = metrics_for_pairs(metric, examples)
    if others:
        raise InputError("metric must be one metric here, not a list.")
    strengths = listed(strengths, "strengths")
    every = layers_of_one(network.architecture, component, layers)
    sites = [Site(component, layer=layer, token=token) for layer in every]
    texts = _continuations(network, neutral, sites[0].token)
    seed = whole_number(seed, "seed", minimum=0)
    vectors = _differences(model, pairs, sites, read_at, config)
    steering, cells = {}, [Intervention()]
    for site, vector in zip(sites, vectors, strict=True):
        rng = np.random.default_rng([seed, site.layer or 0])  # the same in any sweep of this layer
        noise = torch.from_numpy(rng.standard_normal(len(vector), dtype=np.float32))
        steering[site.layer] = own = _adding(site, vector, model)
        control = _adding(site, noise * vector.norm() / noise.norm(), model)
        cells += [kind.scaled(strength) for strength in strengths for kind in (own, control)]

    groups = [own.locations for own in steering.values()]
    splits = {"examples": examples}
    with Executor.open(network, splits, groups, config, [measure], together=True) as run:
        indices = run.data.splits["examples"]
        counted = indices[counted_pairs(run.data, indices, measure)]
        clusters = Clusters.in_dataset(run.data, counted)
        *among_answers, values = run.score(cells, counted, *run.leading([measure]))
        unedited, *effects = (score_of(scores, measure.name, clusters) for scores in values)
    with Executor.open(network, {"neutral": texts}, groups, config, [METRICS["kl"]]) as run:
        damages = _damages(run, cells[1:])
    places = [(layer, float(strength)) for layer in every for strength in strengths]
    rows = [
        {
            **{"layer": layer, "strength": strength, "effect": effects[2 * at].value},
            **dict(zip(("low", "high"), effects[2 * at].interval, strict=True)),
            **{"kl": damages[2 * at], "no_intervention": unedited.value},
            **{"random_effect": effects[2 * at + 1].value, "random_kl": damages[2 * at + 1]},
        }
        for at, (layer, strength) in enumerate(places)
    ]
    for scores in among_answers:
        means = scores.double().mean(1).tolist()
        for at, row in enumerate(rows):
            row[AMONG_ANSWERS], row["random_among_answers"] = means[1 + 2 * at : 3 + 2 * at]
            row["no_intervention_among_answers"] = means[0]
    left_out = len(examples) - len(counted)
    return SteeringSweep(rows=rows, metric=measure.name, vectors=steering, left_out=left_out)


def _damages(run: Executor, cells: Sequence[Intervention]) -> list[float]:
    """Each cell's KL divergence on the neutral texts, for each token that is predicted."""
    texts = run.data.splits["neutral"]
    tokens = run.data.labels.counts[texts]
    run.restrict(run.groups, together=False)  # a shared pass would hold every cell's logits
    classes = run.runner.logits(texts[[tokens.argmin()]]).shape[-1]
    fit_batches(run, _COPIES_OF_LOGITS * int(tokens.max()) * classes * torch.float32.itemsize)
    per_token = run.score(cells, texts, METRICS["kl"])[0].double() / torch.from_numpy(tokens)
    return per_token.mean(1).tolist()


def _differences(
    model: IntervenableModel,
    pairs: Iterable[Sequence[Any]],
    sites: Sequence[Site],
    read_at: Any,
    config: ExecutionConfig,
) -> list[Tensor]:
    """At each site, the mean activation of the positive inputs less that of the negative ones."""
    given = list(pairs) if isinstance(pairs, Iterable) and not isinstance(pairs, str) else []
    if not given or not all(isinstance(own, tuple | list) and len(own) == 2 for own in given):
        raise InputError("pairs must be a non-empty list of (positive, negative) inputs.")
    if any(site.across != "each" for site in sites):
        raise InputError("A steering vector is added to each token. Leave across= out of its site.")
    read = {str(site): replace(site, token=read_at, across="mean") for site in sites}
    inputs = [item for pair in given for item in pair]
    with error_context("The pairs, whose inputs count from 0 in turn"):
        found = collect(
            model,
            inputs,
            read,
            batch_size=config.batch_size,
            budget=config.budget,
            progress=config.progress,
        )
    vectors = [
        (x[0::2].double() - x[1::2].double()).mean(0).flatten().float() for x in found.values()
    ]
    for site, vector in zip(sites, vectors, strict=True):
        if not vector.any():
            raise InputError(
                f"The pairs have the same mean at {site}, read at token {read_at!r}, so the vector "
                "is zero. They must differ at or before that token."
            )
    return vectors


def _adding(site: Site, vector: Tensor, model: IntervenableModel) -> Intervention:
    edit = SteeringVector._from_values(site, {"vector": nn.Parameter(vector)})
    return Intervention([edit]).to(model._network.collator.device)._tied_to(model._identity, None)


def _continuations(network: Network, neutral: Sequence[Any], token: Any) -> list[Example]:
    """Each text as a prompt with its continuation. Another kind of model takes the text whole."""
    if not isinstance(neutral, list | tuple) or not neutral:
        raise InputError("neutral must be a non-empty list of texts.")
    if not network.architecture.continues_text:
        return [Example(text, {}, 0) for text in neutral]
    examples = []
    for index, text in enumerate(neutral):
        with error_context(f"neutral[{index}]"):
            ids = (
                text
                if isinstance(text, Tensor)
                else network.collator.prepare(text).kwargs["input_ids"][0]
            )
        if len(ids) < 2:
            raise InputError(f"neutral[{index}] has one token, which leaves none to predict.")
        start, stop = len(ids) // 2, len(ids)
        if not is_open_ended(token):
            # Later tokens are not steered, and would make the damage shrink with the text's length.
            start = _prompt_length(token, start, f"The first half of neutral[{index}]")
            stop = start + 1
        examples.append(Example(ids[:start], {}, ids[start:stop].tolist()))
    return examples


def _prompt_length(token: Any, length: int, name: str) -> int:
    """The length of a prompt that is cut after its last steered token, unless that moves them."""
    steered = list(positions(token, length, {}, name))
    with contextlib.suppress(SiteError):
        if list(positions(token, max(steered) + 1, {}, name)) == steered:
            return max(steered) + 1
    return length
