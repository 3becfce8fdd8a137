"""Where the model holds each variable, if not at the first token.

Sites are compared on validation examples. Only those chosen meet the test examples.
"""

import itertools
from collections.abc import Generator, Iterator, Mapping

import torch

import intervene as iv
from recipes.monli.profiles import Profile
from recipes.monli.study import Study, ordered
from recipes.monli.table import nested
from recipes.runs import Row

PLACES = ("words", "negation", "last", "all")
VARIABLES = ("lexical", "negation")


def search(study: Study, profile: Profile, seeds: list[int]) -> Iterator[Row]:
    """Each variable at each site, then both at each pair of sites, then the best again."""
    rank, budget = study.rank(1), profile.screen
    learned: dict[tuple[str, str, int], iv.Alignment] = {}
    singles: dict[str, dict[tuple[str, int], float]] = {variable: {} for variable in VARIABLES}
    for layer, place, variable in itertools.product(
        study.layers(profile.search_layers), PLACES, VARIABLES
    ):
        name, start = f"screen-{variable}-{place}{layer}", {variable: place}
        found, _ = study.fit(name, study.random(start, layer, rank, 0), variable, layer, budget, 0)
        learned[variable, place, layer] = found
        rows = _screened(study, name, found, start, layer, budget.held_out)
        singles[variable][place, layer] = rows[0]["iia"]
        yield from rows

    # A tie goes to the later layer, which is further from the words themselves.
    best = {v: max(own, key=lambda site: (own[site], site[1])) for v, own in singles.items()}
    layer, pairs = best["lexical"][1], {}
    for pair in itertools.product(PLACES, repeat=2):
        places = dict(zip(VARIABLES, pair, strict=True))
        joined = _joined([learned[variable, place, layer] for variable, place in places.items()])
        name = f"screen-both-{'+'.join(pair)}{layer}"
        rows = _screened(study, name, joined, places, layer, budget.held_out)
        pairs[pair] = rows[0]["iia"]
        yield from rows

    alone = []
    for variable, (place, at) in best.items():
        alone.append((yield from _final(study, profile, {variable: place}, at, seeds)))
    places = dict(zip(VARIABLES, max(pairs, key=pairs.__getitem__), strict=True))
    yield from _final(study, profile, places, layer, seeds)

    # The two may be best at different layers, so their own fits are also tried together.
    cell = _cell(study, "final", {variable: place for variable, (place, _) in best.items()}, layer)
    cell |= {"site": f"{cell['site']}@{best['negation'][1]}", "method": "das_apart"}
    for seed, *own in zip(seeds, *alone, strict=True):
        score = study.score(f"apart-seed{seed}", _joined(own), "both", profile.final.held_out)
        yield cell | score | {"seed": seed}


def _screened(
    study: Study,
    name: str,
    alignment: iv.Alignment,
    places: Mapping[str, str],
    layer: int,
    count: int,
) -> list[Row]:
    cell = _cell(study, "screen", places, layer)
    score = study.score(name, alignment, cell["hypothesis"], count, "validation")
    return [cell | score | {"seed": 0}, *_whole(study, name, cell, places, count, "validation")]


def _final(
    study: Study, profile: Profile, places: Mapping[str, str], layer: int, seeds: list[int]
) -> Generator[Row, None, list[iv.Alignment]]:
    """Fit and test each seed at one choice of sites. Returns the alignments."""
    alignments = []
    cell, budget = _cell(study, "final", places, layer), profile.final
    hypothesis = cell["hypothesis"]
    stem = f"final-{hypothesis}-{cell['site']}{layer}"
    yield from _whole(study, stem, cell, places, budget.held_out, "test")
    for seed in seeds:
        name, start = f"{stem}-seed{seed}", study.random(places, layer, cell["rank"], seed)
        if seed == 0:
            score = study.score(f"random-{name}", start, hypothesis, budget.held_out)
            yield cell | score | {"method": "random", "seed": seed}
        learned, _ = study.fit(name, start, hypothesis, layer, budget, seed)
        yield cell | study.score(name, learned, hypothesis, budget.held_out) | {"seed": seed}
        if hypothesis == "lexical":
            inside = nested(study, name, learned, layer, budget, seed, decide=True)
            yield cell | inside | {"seed": seed}
        alignments.append(learned)
    return alignments


def _cell(study: Study, stage: str, places: Mapping[str, str], layer: int) -> Row:
    hypothesis = "both" if len(places) > 1 else next(iter(places))
    row = {"stage": stage, "hypothesis": hypothesis, "method": "das", "layer": layer}
    return row | {"site": "+".join(places.values()), "rank": study.rank(1)}


def _whole(
    study: Study, name: str, cell: Row, places: Mapping[str, str], count: int, part: str
) -> list[Row]:
    if len({*places.values()}) < len(places):
        return []  # two variables cannot each have the whole of one vector
    whole = study.whole(places, cell["layer"])
    score = study.score(f"whole-{name}", whole, cell["hypothesis"], count, part)
    return [cell | score | {"method": "whole", "rank": study.width}]


def _joined(alignments: list[iv.Alignment]) -> iv.Alignment:
    """All their subspaces, with no more training. Those that share a site are made orthogonal."""
    bases: dict[iv.Site, list[iv.Basis]] = {}
    for alignment in alignments:
        for site, basis in alignment.items():
            bases.setdefault(site, []).append(basis)
    joined = {}
    for site, own in bases.items():
        columns = torch.cat([basis.matrix for basis in own if isinstance(basis, iv.Rotation)], 1)
        sizes = {name: size for basis in own for name, size in basis.sizes.items()}
        joined[site] = iv.Rotation.from_matrix(torch.linalg.qr(columns.detach()).Q, sizes)
    return ordered(joined)
