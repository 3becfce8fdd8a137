"""Fitting and scoring alignments in one fine-tuned encoder, each as a step of a run."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

import intervene as iv
from recipes.monli import hypotheses
from recipes.monli.corpus import Pair
from recipes.monli.profiles import Budget
from recipes.runs import Row, Run

# The tokens of each named place. Where there are several, the source's mean goes to each.
PLACES: dict[str, tuple[int | str | None, ...]] = {
    "cls": (0,),
    "words": ("premise_word", "hypothesis_word"),
    "negation": ("negation",),
    "last": (-1,),
    "all": (None,),
}


def ordered(bases: Mapping[iv.Site, iv.Basis]) -> iv.Alignment:
    """An alignment whose swaps of every token come first, and so do not undo narrower ones."""
    return iv.Alignment(dict(sorted(bases.items(), key=lambda item: item[0].token is not None)))


class Study:
    """An encoder with its data. Layers count from 1, as in the paper."""

    def __init__(
        self,
        run: Run,
        net: Any,
        tokenizer: Any,
        parts: dict[str, list[Pair]],
        *,
        bfloat16: bool = False,
    ) -> None:
        self.run = run
        self._parts = parts
        self.bfloat16 = bfloat16  # for the training steps of the authors' long fits
        self.model = iv.IntervenableModel(net, tokenizer=tokenizer)
        self.depth: int = net.config.num_hidden_layers
        self.width: int = net.config.hidden_size
        self.causal = hypotheses.causal_model([pair for part in parts.values() for pair in part])
        self.records = {
            name: [hypotheses.record(pair, tokenizer) for pair in part]
            for name, part in parts.items()
        }
        self.options: dict[str, Any] = {"cache": iv.Cache(), "progress": False}
        # A cache empties itself when autocast changes, so the steps under it get a separate one.
        self.training_options = self.options.copy()
        if bfloat16:
            self.training_options["cache"] = iv.Cache()
        self._drawn: dict[tuple[str, str, int, int], iv.Counterfactuals] = {}
        self._steps: dict[str, int] = {}  # of each fit, by its name

    def layer(self, twelfths: int) -> int:
        """The layer at that fraction of the depth, rounded down."""
        return max(1, self.depth * twelfths // 12)

    def layers(self, twelfths: tuple[int, ...]) -> list[int]:
        """The distinct layers at these fractions of the depth."""
        return sorted({self.layer(fraction) for fraction in twelfths})

    def rank(self, twelfths: int) -> int:
        """That fraction of the width, and at least enough to nest a subspace in."""
        return max(2, self.width * twelfths // 12)

    def sites(self, place: str, layer: int) -> list[iv.Site]:
        """The output of a block at the tokens of `place`."""
        if iv.Site("block_output", layer=0) in self.model.sites():
            return [
                iv.Site("block_output", layer=layer - 1, token=token, across="mean")
                for token in PLACES[place]
            ]
        for path, blocks in self.model.net.named_modules():
            if not isinstance(blocks, nn.ModuleList) or len(blocks) not in (self.depth, 1):
                continue
            index, call = layer - 1, None
            if len(blocks) == 1:  # ALBERT calls one block again and again
                index, call = 0, layer - 1
            return [
                iv.Site.module(f"{path}.{index}", token=token, across="mean", call=call)
                for token in PLACES[place]
            ]
        raise SystemExit(f"{type(self.model.net).__name__} has no list of {self.depth} blocks.")

    def random(self, places: Mapping[str, str], layer: int, rank: int, seed: int) -> iv.Alignment:
        """A random subspace for each variable, at each site of its place."""
        sizes: dict[iv.Site, dict[str, int]] = {}
        for variable, place in places.items():
            for site in self.sites(place, layer):
                sizes.setdefault(site, {})[variable] = rank
        return ordered(
            {
                site: iv.Rotation(self.width, site_sizes, seed=100 * seed + index)
                for index, (site, site_sizes) in enumerate(sizes.items())
            }
        )

    def whole(self, places: Mapping[str, str], layer: int) -> iv.Alignment:
        """The whole vector at each variable's place."""
        return ordered(
            {
                site: iv.Neurons(self.width, {variable: self.width})
                for variable, place in places.items()
                for site in self.sites(place, layer)
            }
        )

    def examples(self, part: str, hypothesis: str, count: int, seed: int = 0) -> iv.Counterfactuals:
        """Examples whose bases and sources are all from one part of the corpus."""
        key = (part, hypothesis, count, seed)
        if key not in self._drawn:
            records = self.records[part]
            self._drawn[key] = hypotheses.examples(self.causal, records, hypothesis, count, seed)
        return self._drawn[key]

    def answered(self, part: str, examples: iv.Counterfactuals) -> iv.Counterfactuals:
        """Those of a part's `examples` whose base and sources the unedited model all gets right."""
        alone = [
            iv.Example(record["text"], {}, pair.label)
            for record, pair in zip(self.records[part], self._parts[part], strict=True)
        ]
        is_right = iv.evaluate(self.model, None, alone, **self.options).scores.numpy() > 0
        inputs = np.stack([examples.bases, *examples.sources.values()])
        kept: np.ndarray = (is_right[inputs] | (inputs < 0)).all(0)
        return examples[kept]

    def deciding(self, part: str, count: int, seed: int = 0) -> iv.Counterfactuals:
        """Up to `count` examples of `identity` whose label a swap of `lexical` would not give."""
        many = self.examples(part, "identity", 24 * count, seed)
        return many.compare({"lexeme": "lexical"}).differing[:count]

    def fit(
        self,
        name: str,
        start: iv.Alignment,
        hypothesis: str,
        layer: int,
        budget: Budget,
        seed: int,
        *,
        validate: bool = False,
        decide: bool = False,
    ) -> tuple[iv.Alignment, Row]:
        """Train `start`. With `decide`, half of the examples are deciding ones."""
        self._steps[name] = self.steps(hypothesis, layer, budget)

        def train() -> iv.Fit:
            return self.train(
                start, hypothesis, layer, budget, seed, validate=validate, decide=decide
            )

        return self.run.fit(name, train)

    def steps(self, hypothesis: str, layer: int, budget: Budget) -> int:
        """The number of steps in a fit."""
        return budget.epochs * math.ceil(self.count(hypothesis, layer, budget) / budget.batch_size)

    def count(self, hypothesis: str, layer: int, budget: Budget) -> int:
        """The number of training examples of a fit."""
        count = budget.examples * (budget.both if hypothesis == "both" else 1)
        if budget.shared:
            count /= max(1, self.depth - layer)
        return round(count)

    def training_examples(
        self, hypothesis: str, layer: int, budget: Budget, seed: int
    ) -> iv.Counterfactuals:
        """Those of a fit, in a random order."""
        return self.examples("train", hypothesis, self.count(hypothesis, layer, budget), seed)

    def audit(self, cell: Row, budget: Budget, seed: int) -> str:
        """The audit of one variable. The fit is repeated, as refits need more than a save."""
        variable, place, layer = cell["hypothesis"], cell["site"], cell["layer"]

        def compute() -> iv.Audit:
            start = self.random({variable: place}, layer, cell["rank"], seed)
            fit = self.train(start, variable, layer, budget, seed)
            test = self.examples("test", variable, budget.held_out)
            return iv.audit(self.model, fit, test, **self.options)

        return self.run.audit(f"{variable}-{place}{layer}-seed{seed}", compute)

    def train(
        self,
        start: iv.Alignment,
        hypothesis: str,
        layer: int,
        budget: Budget,
        seed: int,
        *,
        validate: bool = False,
        decide: bool = False,
    ) -> iv.Fit:
        """One call of `train_das`, of which the run keeps nothing."""
        examples = list(self.training_examples(hypothesis, layer, budget, seed))
        if decide:
            count = len(examples)
            examples = [*self.deciding("train", count // 2, seed), *examples][:count]
        held_out = self.examples("validation", hypothesis, budget.held_out) if validate else None
        return iv.train_das(
            self.model,
            start,
            examples,
            validation=held_out,
            epochs=budget.epochs,
            batch_size=budget.batch_size,
            lr=budget.lr,
            seed=seed,
            **self.options,
        )

    def score(
        self, name: str, alignment: iv.Alignment, hypothesis: str, count: int, part: str = "test"
    ) -> Row:
        """The IIA on held-out examples, which are the same for every seed, and its controls."""

        def compute() -> Row:
            deciding = self.deciding(part, count // 2) if hypothesis == "identity" else ()
            return self._evaluate(alignment, self.examples(part, hypothesis, count), deciding)

        row = self.run.step(f"score-{name}", compute)
        return row | {"split": part, "count": count, "steps": self._steps.get(name)}

    def score_fit(
        self,
        name: str,
        learned: iv.Alignment,
        hypothesis: str,
        layer: int,
        budget: Budget,
        seed: int,
    ) -> Row:
        """The test score, with that on as many of the fit's training examples under `train`."""

        def compute() -> Row:
            examples = self.training_examples(hypothesis, layer, budget, seed)
            deciding: Sequence[iv.Example] = ()
            if hypothesis == "identity":
                with warnings.catch_warnings():  # a few examples may have none that decide
                    warnings.filterwarnings("ignore", "The two hypotheses give the same labels")
                    deciding = examples.compare({"lexeme": "lexical"}).differing
            scored = examples[: budget.held_out]
            row = self._evaluate(learned, scored, deciding[: budget.held_out // 2])
            return {"deciding": None, **row, "split": "train", "count": len(scored)}

        train = self.run.step(f"score-train-{name}", compute)
        return self.score(name, learned, hypothesis, budget.held_out) | {"train": train}

    def _evaluate(
        self, alignment: iv.Alignment, examples: iv.Counterfactuals, deciding: Sequence[iv.Example]
    ) -> Row:
        result = iv.evaluate(self.model, alignment, examples, **self.options)
        row = {
            "iia": result.iia,
            "interval": result.interval,
            "changed": result.changed.iia if result.changed else None,
            "no_intervention": result.no_intervention.iia,
        }
        if deciding:
            row["deciding"] = iv.evaluate(self.model, alignment, deciding, **self.options).iia
        return row

    def describe_identity(self, count: int) -> str:
        """What the test examples of `identity` can and cannot show."""
        data = self.examples("test", "identity", count)
        distinct = len(np.unique([data.bases, data.sources["lexeme"]], axis=1)[0])
        agreement = data.compare({"lexeme": "lexical"}).agreement
        deciding = self.deciding("test", count // 2)
        kept = (deciding.labels == deciding.base_labels).mean()
        return (
            f"Of the {count} test examples of `identity`, {distinct} are distinct, and swapping "
            f"`lexical` gives the same label to {agreement:.0%}. So a subspace that holds only "
            "lexical entailment scores about that. `deciding` is the IIA on examples where the two "
            f"differ. Doing nothing gets {kept:.0%} of those right, so only a high `deciding` "
            "together with a high `changed` points to the lexeme."
        )
