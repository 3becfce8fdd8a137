"""The paper's Table 2: every hypothesis at the first token, with its baselines."""

from collections.abc import Iterator

import intervene as iv
from recipes.monli.profiles import Budget, Profile
from recipes.monli.study import Study
from recipes.runs import Row

VARIABLES = {"both": ("negation", "lexical"), "lexical": ("lexical",), "identity": ("lexeme",)}
WINDOW_STARTS = (0, 1, 2, 4, 8)  # in twelfths of the width: 0, 64, 128, 256 and 512 for BERT


def cells(study: Study, profile: Profile, seeds: list[int]) -> Iterator[Row]:
    """The rows of Table 2, and a swap of the whole vector at each of its layers."""
    budget = profile.table
    nested_layer = study.layer(9)
    for layer in study.layers(profile.table_layers):
        common = {"stage": "table", "site": "cls", "layer": layer}
        for variable in ("lexical", "negation"):
            whole = study.whole({variable: "cls"}, layer)
            score = study.score(f"whole-{variable}-cls{layer}", whole, variable, budget.held_out)
            yield common | score | {"hypothesis": variable, "method": "whole", "rank": study.width}
        for hypothesis in VARIABLES:
            for seed in seeds:
                for rank in map(study.rank, profile.ranks):
                    cell = common | {"hypothesis": hypothesis, "rank": rank, "seed": seed}
                    name = f"{hypothesis}-cls{layer}-rank{rank}-seed{seed}"
                    start = _start(study, hypothesis, layer, rank, seed)
                    learned, _ = study.fit(name, start, hypothesis, layer, budget, seed)
                    score = study.score_fit(name, learned, hypothesis, layer, budget, seed)
                    yield cell | score | {"method": "das"}
                    if (hypothesis, layer) == ("lexical", nested_layer):
                        yield cell | nested(study, name, learned, layer, budget, seed)
                # The baselines take the largest rank, at which the paper's results are best.
                snapped = iv.nearest_localist(learned)
                score = study.score(f"localist-{name}", snapped, hypothesis, budget.held_out)
                yield cell | score | {"method": "localist"}
            yield cell | _windows(study, learned, hypothesis, layer, budget) | {"seed": None}


def curves(study: Study, profile: Profile) -> Iterator[Row]:
    """A longer fit of each hypothesis at the paper's best cell, validated after each epoch."""
    layer = study.layer(9)
    rank = study.rank(profile.ranks[-1])
    budget = profile.curves
    for hypothesis in VARIABLES:
        name = f"long-{hypothesis}-cls{layer}"
        start = _start(study, hypothesis, layer, rank, 0)
        learned, record = study.fit(name, start, hypothesis, layer, budget, 0, validate=True)
        score = study.score_fit(name, learned, hypothesis, layer, budget, 0)
        yield {
            **score,
            **record,
            "stage": "long",
            "hypothesis": hypothesis,
            "method": "das",
            "site": "cls",
            "rank": rank,
            "layer": layer,
            "seed": 0,
            "alignment": learned,
        }


def nested(
    study: Study,
    name: str,
    parent: iv.Alignment,
    layer: int,
    budget: Budget,
    seed: int,
    *,
    decide: bool = False,
) -> Row:
    """Look for the lexeme within half of each subspace of `parent`, which holds `lexical`."""
    name = f"nested-{name}"
    start = nested_start(parent, seed)
    learned, _ = study.fit(name, start, "identity", layer, budget, seed, decide=decide)
    if decide:  # as in the site search, whose fits are not cells of Table 2
        score = study.score(name, learned, "identity", budget.held_out)
    else:
        score = study.score_fit(name, learned, "identity", layer, budget, seed)
    return score | {"hypothesis": "identity_in_lexical", "method": "das"}


def nested_start(parent: iv.Alignment, seed: int) -> iv.Alignment:
    """A random half of each subspace of `parent`, for the lexeme."""
    rank = (parent[parent.sites[0]].sizes["lexical"] + 1) // 2
    return iv.Alignment(
        {site: iv.Nested(basis, {"lexeme": rank}, seed=seed) for site, basis in parent.items()}
    )


def _start(study: Study, hypothesis: str, layer: int, rank: int, seed: int) -> iv.Alignment:
    return study.random(dict.fromkeys(VARIABLES[hypothesis], "cls"), layer, rank, seed)


def _windows(study: Study, shape: iv.Alignment, hypothesis: str, layer: int, budget: Budget) -> Row:
    name = f"windows-{hypothesis}-cls{layer}"

    def search() -> Row:
        examples = study.examples("validation", hypothesis, budget.held_out // 2)
        starts = [study.width * part // 12 for part in WINDOW_STARTS]
        result = iv.brute_force(study.model, shape, examples, starts=starts, **study.options)
        result.alignment.save_pretrained(study.run.folder / "alignments" / name)
        return {"tried": len(result.rows)}

    study.run.step(name, search)
    best = iv.Alignment.from_pretrained(study.run.folder / "alignments" / name)
    return study.score(name, best, hypothesis, budget.held_out) | {"method": "brute_force"}
