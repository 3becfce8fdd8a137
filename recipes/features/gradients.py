"""How well each kind of gradient estimates exact patching, for each use."""

import random
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import intervene as iv
from recipes import ioi
from recipes.circuits import tasks as circuit_tasks
from recipes.locate.tasks import GPT2, SMOLLM, Task, load
from recipes.runs import Row

GRADIENTS = ("plain", "relp")
COMPONENTS = ("block_input", "attention_output", "mlp_output")
_LARGEST = 20
Files = Callable[[Any], Path]


class Pairs(NamedTuple):
    """A model, pairs of one length, and the tokens from the first in which they differ."""

    model: iv.IntervenableModel
    examples: list[iv.Example]
    tokens: range
    metric: Any = None


def indirect_objects(name: str, count: int, seed: int) -> Pairs:
    """The source repeats the other name."""
    model, rng = load(name), random.Random(seed)
    names = [x for x in ioi.TEST_NAMES if len(model.tokenizer.encode(f" {x}")) == 1]
    examples = []
    for _ in range(count):
        words = ioi.OPENINGS[0], rng.sample(names, 2)
        slot, rest = rng.randrange(2), (rng.choice(ioi.PLACES), rng.choice(ioi.THINGS))
        base, source = (ioi.make_prompt(*words, at, *rest) for at in (slot, 1 - slot))
        answer, own_answer = f" {source.names[source.slot]}", f" {base.names[base.slot]}"
        examples.append(iv.Example(base.text, {"X": source.text}, answer, base_label=own_answer))
    return Pairs(model, examples, range(-5, 0))


def short_indirect_objects(count: int, seed: int) -> Pairs:
    """The same in GPT-2, by the template of Wang et al. (2022), on which RelP was published."""
    model, rng = load(GPT2), random.Random(seed)
    text = "<|endoftext|>When {} and {} went to the {}, {} gave the {} to".format
    examples = []
    for _ in range(count):
        names, place, thing = (
            rng.sample(ioi.TEST_NAMES, 2),
            *map(rng.choice, (ioi.PLACES, ioi.THINGS)),
        )
        giver, other = rng.sample(names, 2)
        base, source = (text(*names, place, name, thing) for name in (giver, other))
        examples.append(iv.Example(base, {"X": source}, f" {giver}", base_label=f" {other}"))
    return Pairs(model, examples, range(-5, 0))


def greater_than(files: Files, count: int, seed: int) -> Pairs:
    """The source begins in the year 01."""
    model = load(GPT2)
    examples = circuit_tasks.greater_than(files(circuit_tasks.YEARS), model.tokenizer)
    metric = circuit_tasks.later_years(model.tokenizer)
    return Pairs(model, random.Random(seed).sample(examples, count), range(-5, 0), metric)


TASKS: dict[str, Callable[[Files, int, int], Pairs]] = {
    "GPT-2, Wang et al.'s template": lambda files, count, seed: short_indirect_objects(count, seed),
    "GPT-2, indirect objects": lambda files, count, seed: indirect_objects(GPT2, count, seed),
    "SmolLM2-135M, indirect objects": lambda files, count, seed: indirect_objects(
        SMOLLM, count, seed
    ),
    "GPT-2, greater-than": greater_than,
}


def nodes(pairs: Pairs, component: str) -> Row:
    """The correlation of each gradient's grid of layers and tokens with the exact one."""
    options = {"component": component, "tokens": pairs.tokens, "metric": pairs.metric}

    def changes(**method: Any) -> list[float]:
        grid = iv.patch_tokens(pairs.model, pairs.examples, **options, **method)
        return [row["change"] for row in grid.rows]

    exact = changes()
    estimates = {x: changes(method="attribution", gradient=x, check=0) for x in GRADIENTS}
    return {kind: _correlation(values, exact) for kind, values in estimates.items()}


def neurons(pairs: Pairs) -> Row:
    """The same, for the MLP neurons that either gradient ranks highest."""
    model, examples = pairs.model, pairs.examples
    sites = [site for site in model.sites() if site.component == "mlp_activation"]
    estimates = {
        kind: iv.patch_features(model, examples, sites, metric=pairs.metric, gradient=kind, check=0)
        for kind in GRADIENTS
    }
    rows = [row for units in estimates.values() for row in units.rows[:_LARGEST]]
    chosen = list(dict.fromkeys((row["layer"], row["unit"]) for row in rows))
    cells = [iv.Site("mlp_activation", layer=layer, dims=unit) for layer, unit in chosen]
    exact = [row["change"] for row in iv.patch(model, examples, cells, metric=pairs.metric).rows]
    return {
        kind: _correlation([float(units.values[sites[at]][unit]) for at, unit in chosen], exact)
        for kind, units in estimates.items()
    }


def features(pairs: Pairs, sae: iv.SparseAutoencoder, site: iv.Site) -> Row:
    """The same, for the features of `sae` at all tokens."""
    model, examples = pairs.model, pairs.examples
    estimates = {
        kind: iv.patch_features(model, examples, {site: sae}, gradient=kind, check=0).values[site]
        for kind in GRADIENTS
    }
    chosen = sorted(
        {at for x in estimates.values() for at in x.abs().topk(_LARGEST).indices.tolist()}
    )
    options: dict[str, Any] = {"metric": "logit_difference", "cache": iv.Cache()}
    exact = [
        iv.evaluate(model, iv.Alignment({site: sae.select({"X": [at]})}), examples, **options).value
        for at in chosen
    ]
    return {
        kind: _correlation(values[chosen].tolist(), exact) for kind, values in estimates.items()
    }


def edges(pairs: Pairs) -> Row:
    """The same, for the edges that EAP ranks highest with either gradient."""
    model, examples, options = pairs.model, pairs.examples, {"metric": pairs.metric, "check": 0}
    estimates = {
        kind: iv.patch_edges(model, examples, method="eap", gradient=kind, **options)
        for kind in GRADIENTS
    }
    chosen = sorted({edge for circuit in estimates.values() for edge in circuit.top(_LARGEST)})
    exact = iv.patch_edges(model, examples, method="exact", edges=chosen, **options).scores
    return {
        kind: _correlation([circuit.scores[x] for x in chosen], [exact[x] for x in chosen])
        for kind, circuit in estimates.items()
    }


def screen(task: Task, gradient: str) -> Row:
    """What `locate` finds when its screen uses `gradient`."""
    options = {"validation": task.validation, "gradient": gradient, **task.options}
    found = iv.locate(task.model, task.train, task.test, **options)
    place = {key: found.best[key] for key in ("component", "layer", "token", "rank")}
    return place | {"score": found.best[found.chosen_by], "correlation": found.screen.correlation}


def _correlation(estimates: list[float], exact: list[float]) -> float:
    return float(np.corrcoef(estimates, exact)[0, 1])
