"""Steering vectors from contrast pairs, and a sweep of their effect and their damage."""

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from intervene.analysis.collect import collect
from intervene.analysis.patching.pairs import counted_pairs, metrics_for_pairs
from intervene.analysis.steering.result import SteeringCell, SteeringSweep
from intervene.architectures.grid import layers_of_one, listed
from intervene.architectures.network import Network, network_of
from intervene.data.encoding import checked_examples
from intervene.data.examples import Example
from intervene.errors import InputError, SiteError, error_context
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.execution.executor import Executor, without_labels
from intervene.inputs.layout import is_open_ended, positions
from intervene.interventions.intervention import Intervention
from intervene.interventions.learned import SteeringVector
from intervene.metrics import METRICS, MetricLike
from intervene.model import IntervenableModel
from intervene.results.calls import recorded
from intervene.results.scoring import score_examples
from intervene.sites import Locations, Site, require_site
from intervene.utils.indexing import New, whole_number

# The edited and the unedited logits, their log-probabilities, and the terms of the divergence.
_COPIES_OF_LOGITS = 12


def steer(
    model: IntervenableModel,
    pairs: Iterable[Sequence[Any]],
    site: Site,
    *,
    read_at: Any = -1,
    batch_size: int = 32,
    **options: Unpack[RunOptions],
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
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        An intervention of one `SteeringVector`. `scaled` sets its strength.

    Example:
        >>> model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))
        >>> pairs = [(torch.tensor([[2.0, 1.0]]), torch.tensor([[0.0, 1.0]]))]
        >>> iv.steer(model, pairs, iv.Site.module("0"), progress=False).edits[0].vector.tolist()
        [2.0, 0.0]
    """
    site = require_site(site, "site")
    config = ExecutionConfig.of(steer, options, batch_size)
    (vector,) = _differences(model, pairs, [site], read_at, config)
    return _adding(site, vector, model)


@recorded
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
    **options: Unpack[RunOptions],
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
            has a `base_label`, and else `"probability"`. With an `iv.Judge`, the examples need no
            labels.
        seed: Draws the random directions.
        batch_size: The number of examples in one step.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        A row for each layer and strength, and the intervention of any of them.
    """
    network, config = network_of(model), ExecutionConfig.of(sweep_steering, options, batch_size)
    examples = checked_examples(examples, "examples")
    effect, *others = metrics_for_pairs(metric, examples)
    if others:
        raise InputError("metric must be one metric here, not a list.")
    strengths = listed(strengths, "strengths")
    steered_layers = layers_of_one(network.architecture, component, layers)
    sites = [Site(component, layer=layer, token=token) for layer in steered_layers]
    if isinstance(sites[0].token, New):
        raise InputError("The damage is measured on given text, so use token=slice(-1, None).")
    texts = _continuations(network, neutral, sites[0].token)
    seed = whole_number(seed, "seed", minimum=0)

    vectors: dict[int | None, Intervention] = {}
    controls: dict[int | None, Intervention] = {}
    interventions = []  # for each cell, its vector and then its random control
    for site, vector in zip(sites, _differences(model, pairs, sites, read_at, config), strict=True):
        rng = np.random.default_rng([seed, site.layer or 0])  # the same in any sweep of this layer
        noise = torch.from_numpy(rng.standard_normal(len(vector), dtype=np.float32))
        vectors[site.layer] = _adding(site, vector, model)
        controls[site.layer] = control = _adding(site, noise * vector.norm() / noise.norm(), model)
        for strength in strengths:
            interventions += [vectors[site.layer].scaled(strength), control.scaled(strength)]

    groups = [steering.locations for steering in vectors.values()]
    splits = {"examples": examples}
    with Executor.open(
        network, splits, groups, config, [effect], together=True, with_sources=False
    ) as executor:
        indices = executor.data.splits["examples"]
        counted = indices[counted_pairs(executor.data, indices, effect)]
        metrics = executor.leading([effect])
        scores = score_examples(executor, [*interventions, Intervention()], counted, metrics)
    damages = _damages(network, texts, groups, interventions, config)

    cells = []
    for number, (layer, strength) in enumerate(itertools.product(steered_layers, strengths)):
        steered, random = 2 * number, 2 * number + 1
        cell = SteeringCell(
            layer=layer,
            strength=float(strength),
            steered={name: by_intervention[steered] for name, by_intervention in scores.items()},
            random={name: by_intervention[random] for name, by_intervention in scores.items()},
            kl=damages[steered],
            random_kl=damages[random],
            texts=executor.texts(effect, interventions[steered], counted),
            random_texts=executor.texts(effect, interventions[random], counted),
        )
        cells.append(cell)
    return SteeringSweep(
        metric=effect.name,
        vectors=vectors,
        random_vectors=controls,
        left_out=len(examples) - len(counted),
        _cells=cells,
        _unedited_texts=executor.texts(effect, Intervention(), counted),
        _unedited={name: by_intervention[-1] for name, by_intervention in scores.items()},
    )


def _damages(
    network: Network,
    neutral: Sequence[Example],
    groups: Sequence[Locations],
    interventions: Sequence[Intervention],
    config: ExecutionConfig,
) -> list[float]:
    """Each intervention's KL divergence on the neutral texts, for each token that is predicted."""
    kl, splits = METRICS["kl"], {"neutral": neutral}
    # A shared pass would hold the logits of every intervention at once.
    with Executor.open(network, splits, groups, config, [kl], together=False) as executor:
        texts = executor.data.splits["neutral"]
        tokens = executor.data.labels.counts[texts]
        classes = executor.logits(texts[[tokens.argmin()]]).shape[-1]
        bytes_of_logits = int(tokens.max()) * classes * torch.float32.itemsize
        executor.limit_batches(_COPIES_OF_LOGITS * bytes_of_logits)
        divergences = executor.score(interventions, texts, kl)[0].double()
    return (divergences / torch.from_numpy(tokens)).mean(1).tolist()


def _differences(
    model: IntervenableModel,
    pairs: Iterable[Sequence[Any]],
    sites: Sequence[Site],
    read_at: Any,
    config: ExecutionConfig,
) -> list[Tensor]:
    """At each site, the mean activation of the positive inputs less that of the negative ones."""
    given = list(pairs) if isinstance(pairs, Iterable) and not isinstance(pairs, str) else []
    if not given or not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in given):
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
        return without_labels(neutral)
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
