"""Steering vectors from contrast pairs, and a sweep of their effect and their damage."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from intervene.analysis.collect import collect
from intervene.analysis.grid import layers_of, listed
from intervene.analysis.intervals import Clusters
from intervene.analysis.pairs import measures
from intervene.analysis.scores import Score, score_of
from intervene.analysis.steering_result import SteeringSweep
from intervene.data.encoding import checked_examples
from intervene.data.examples import Example
from intervene.errors import InputError, error_context
from intervene.execution.budget import Budget
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.indexing import whole_number
from intervene.interventions.intervention import Intervention
from intervene.interventions.learned import SteeringVector
from intervene.metrics import METRICS, Metric, MetricLike
from intervene.model import IntervenableModel
from intervene.network import Network, network_of
from intervene.sites import Site, require_site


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
    (vector,) = _differences(model, pairs, [site], read_at, batch_size, progress)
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
            `base_label`, if they have one, is an answer that does not. They need no sources.
        neutral: Texts that steering should leave alone. The first half of each is the prompt, and
            the damage is the KL divergence from the unedited model, per token of the second half.
        component: What to steer in each layer.
        layers: The default is all that have the component.
        strengths: What the vector is multiplied by.
        token: Where it is added. The default is from the prompt's last token on.
        read_at: The token at which each input of `pairs` is read.
        metric: The effect, as for `evaluate`. The default is `"logit_difference"` if every example
            has a `base_label`, and else `"probability"`.
        seed: Draws the random directions.
        batch_size: The number of examples in one step.
        budget: Limits the room that cached activations take.
        progress: Whether to show progress bars.

    Returns:
        A row for each layer and strength, and the intervention of any of them.
    """
    network, config = network_of(model), ExecutionConfig(batch_size, True, progress, None, budget)
    examples = [replace(e, sources={}) for e in checked_examples(examples, "examples")]
    measure, *others = measures(metric, examples)
    if others:
        raise InputError("metric must be one metric here, not a list.")
    texts, strengths = _continuations(network, neutral), listed(strengths, "strengths")
    every = layers_of(network.architecture, component, layers)
    sites = [Site(component, layer=layer, token=token) for layer in every]
    seed = whole_number(seed, "seed", minimum=0)
    vectors = _differences(model, pairs, sites, read_at, batch_size, progress)
    steering, cells = {}, [Intervention()]
    for site, vector in zip(sites, vectors, strict=True):
        rng = np.random.default_rng([seed, site.layer or 0])  # the same in any sweep of this layer
        noise = torch.from_numpy(rng.standard_normal(len(vector), dtype=np.float32))
        steering[site.layer] = own = _adding(site, vector, model)
        control = _adding(site, noise * vector.norm() / noise.norm(), model)
        cells += [kind.scaled(strength) for strength in strengths for kind in (own, control)]

    def scores(name: str, given: list[Example], metric: Metric, *, per_token: bool) -> list[Score]:
        groups = [own.locations for own in steering.values()]
        with Executor.open(network, {name: given}, groups, config, [metric], together=True) as run:
            indices = run.data.splits[name]
            values = run.score(cells, indices, metric)[0]
        values = values / torch.from_numpy(run.data.labels.counts[indices]) if per_token else values
        clusters = Clusters.in_dataset(run.data, indices)
        return [score_of(own, metric.name, clusters) for own in values]

    unedited, *effects = scores("examples", examples, measure, per_token=False)
    _, *damages = scores("neutral", texts, METRICS["kl"], per_token=True)
    places = [(layer, float(strength)) for layer in every for strength in strengths]
    rows = [
        {
            **{"layer": layer, "strength": strength, "effect": effects[2 * at].value},
            **dict(zip(("low", "high"), effects[2 * at].interval, strict=True)),
            **{"kl": damages[2 * at].value, "no_intervention": unedited.value},
            **{"random_effect": effects[2 * at + 1].value, "random_kl": damages[2 * at + 1].value},
        }
        for at, (layer, strength) in enumerate(places)
    ]
    return SteeringSweep(rows=rows, metric=measure.name, vectors=steering)


def _differences(
    model: IntervenableModel,
    pairs: Iterable[Sequence[Any]],
    sites: Sequence[Site],
    read_at: Any,
    batch_size: int,
    progress: bool,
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
        found = collect(model, inputs, read, batch_size=batch_size, progress=progress)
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


def _continuations(network: Network, neutral: Sequence[Any]) -> list[Example]:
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
        examples.append(Example(ids[: len(ids) // 2], {}, ids[len(ids) // 2 :].tolist()))
    return examples
