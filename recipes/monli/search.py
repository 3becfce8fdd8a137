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
    rank = study.rank(1)
    budget = profile.screen
    learned: dict[tuple[str, str, int], iv.Alignment] = {}
    singles: dict[str, dict[tuple[str, int], float]] = {variable: {} for variable in VARIABLES}
    for layer, place, variable in itertools.product(
        study.layers(profile.search_layers), PLACES, VARIABLES
    ):
        name = f"screen-{variable}-{place}{layer}"
        places = {variable: place}
        start = study.random(places, layer, rank, 0)
        alignment, _ = study.fit(name, start, variable, layer, budget, 0)
        learned[variable, place, layer] = alignment
        rows = _screened(study, name, alignment, places, layer, budget.held_out)
        singles[variable][place, layer] = rows[0]["iia"]
        yield from rows

    best = {variable: _best_site(scores) for variable, scores in singles.items()}
    _, layer = best["lexical"]
    pairs = {}
    for pair in itertools.product(PLACES, repeat=2):
        places = dict(zip(VARIABLES, pair, strict=True))
        joined = _joined([learned[variable, place, layer] for variable, place in places.items()])
        name = f"screen-both-{'+'.join(pair)}{layer}"
        rows = _screened(study, name, joined, places, layer, budget.held_out)
        pairs[pair] = rows[0]["iia"]
        yield from rows

    alone = {}
    for variable, (place, best_layer) in best.items():
        alone[variable] = yield from _final(study, profile, {variable: place}, best_layer, seeds)
    best_pair = max(pairs, key=lambda pair: pairs[pair])
    places = dict(zip(VARIABLES, best_pair, strict=True))
    yield from _final(study, profile, places, layer, seeds)

    # The two may be best at different layers, so their own fits are also tried together.
    cell = _cell(study, "final", {variable: place for variable, (place, _) in best.items()}, layer)
    cell |= {"site": f"{cell['site']}@{best['negation'][1]}", "method": "das_apart"}
    for seed, lexical, negation in zip(seeds, alone["lexical"], alone["negation"], strict=True):
        joined = _joined([lexical, negation])
        score = study.score(f"apart-seed{seed}", joined, "both", profile.final.held_out)
        yield cell | score | {"seed": seed}


def _best_site(scores: Mapping[tuple[str, int], float]) -> tuple[str, int]:
    """The best place and layer. A tie goes to the later layer, which is further from the words."""
    return max(scores, key=lambda site: (scores[site], site[1]))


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
    cell = _cell(study, "final", places, layer)
    budget = profile.final
    hypothesis = cell["hypothesis"]
    stem = f"final-{hypothesis}-{cell['site']}{layer}"
    yield from _whole(study, stem, cell, places, budget.held_out, "test")
    for seed in seeds:
        name = f"{stem}-seed{seed}"
        start = study.random(places, layer, cell["rank"], seed)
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
    if len(set(places.values())) < len(places):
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
    for site, site_bases in bases.items():
        columns = torch.cat(
            [basis.matrix for basis in site_bases if isinstance(basis, iv.Rotation)], 1
        )
        sizes = {name: size for basis in site_bases for name, size in basis.sizes.items()}
        joined[site] = iv.Rotation.from_matrix(torch.linalg.qr(columns.detach()).Q, sizes)
    return ordered(joined)
