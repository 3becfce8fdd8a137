"""The steps: drop the model's mistakes, refit the causal model, and score each method."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

import intervene as iv
from recipes.mib import task
from recipes.mib.task import Pair, Prompt
from recipes.runs import Row, Run, select


@dataclass(frozen=True)
class Sizes:
    """How much to run.

    Attributes:
        train, test: The number of bases drawn. Each gives up to three pairs.
        search: The number of training pairs on which every subset of the heads is tried.
    """

    train: int = 160
    test: int = 80
    search: int = 60
    epochs: int = 2
    batch_size: int = 12
    lr: float = 0.05


QUICK = Sizes(train=16, test=8, search=6)


class Study:
    """The steps on one model, each kept in `run`. A head is named as in `"7.3"`."""

    def __init__(
        self, run: Run, model: iv.IntervenableModel, heads: Sequence[str], sizes: Sizes, probe: str
    ) -> None:
        self.run = run
        self.model = model
        self.sizes = sizes
        self.cache = iv.Cache()
        self.sites = {}
        for name in heads:
            layer, head = map(int, name.split("."))
            self.sites[name] = iv.Site("head_output", layer=layer, head=head)
        activations = iv.collect(model, [probe], self.sites, progress=False)
        self.width = activations[heads[0]].shape[-1]

    def pairs(self, split: str, bases: Sequence[Prompt], keep_wrong: bool) -> list[Pair]:
        """The pairs whose base and source the model both answers rightly, or else all."""

        def compute() -> Row:
            asked = task.questions(bases)
            kept = asked if keep_wrong else iv.keep_correct(self.model, asked, metric="accuracy")
            return {"texts": [example.base for example in kept]}

        pairs = task.pairs_among(bases, self.run.step(f"correct-{split}", compute)["texts"])
        if len(pairs) < 2 * len(task.KINDS):
            raise SystemExit(
                f"Only {len(pairs)} {split} pairs are left once the model's wrong answers are "
                "dropped. Draw more prompts, or pass --keep-wrong."
            )
        return pairs

    def regression(self, train: Sequence[Pair], *, spaced: bool) -> Row:
        """The causal model's coefficients, by least squares on swaps of all the heads.

        The keys `"first"` and `"second"` hold the fits to the bases that repeat that name.

        Args:
            spaced: If false, a name's logit is that of its first token with no space before it,
                as in the authors' code. Pairs whose names then share that token are left out,
                and the key `"one_token"` holds the fit to those whose names are still one token.
        """
        unswapped = [(base, "same") for base, kind in train if kind == task.KINDS[0]]
        examples = [task.example(pair, list(self.sites)) for pair in (*unswapped, *train)]
        if not spaced:
            unspaced = [self._without_spaces(example) for example in examples]
            examples = [example for example in unspaced if example is not None]

        def compute() -> Row:
            differences = self._logit_differences(examples)
            rows = [
                {**example.info, "value": difference}
                for example, difference in zip(examples, differences, strict=True)
            ]
            halves = {name: regress(select(rows, repeats=name)) for name in ("first", "second")}
            return regress(rows) | halves | {"one_token": regress(select(rows, one_token=True))}

        return self.run.step("regression" if spaced else "regression-no-space", compute)

    def best_heads(
        self, train: Sequence[Pair], variable: str, coefficients: Mapping[str, float]
    ) -> list[str]:
        """The subset of the heads that, swapped whole, has the least error on training pairs."""
        pairs = train[: self.sizes.search]
        subsets: list[tuple[str, ...]] = []
        for count in range(1, len(self.sites) + 1):
            subsets += itertools.combinations(self.sites, count)

        def compute() -> Row:
            examples = [task.example(pair, subset) for subset in subsets for pair in pairs]
            return {"differences": self._logit_differences(examples)}

        differences = np.reshape(self.run.step("subsets", compute)["differences"], (-1, len(pairs)))
        targets = np.array([task.target(coefficients, variable, kind) for _, kind in pairs])
        errors = ((differences - targets) ** 2).mean(1)
        return list(subsets[errors.argmin()])

    def whole(self, heads: Sequence[str], variable: str) -> iv.Alignment:
        """Gives the variable every dimension of these heads."""
        sizes = {variable: self.width}
        return iv.Alignment({self.sites[name]: iv.Neurons(self.width, sizes) for name in heads})

    def train(
        self, method: str, variable: str, train: list[iv.Example], rank: int, seed: int
    ) -> iv.Alignment:
        """A rotation (`"das"`) or a mask for each head, all trained together."""

        def basis(number: int) -> iv.Basis:
            if method == "mask":
                return iv.Mask(self.width, variable, penalty=0.0)
            return iv.Rotation(self.width, {variable: rank}, seed=seed * len(self.sites) + number)

        def compute() -> iv.Fit:
            bases = {site: basis(number) for number, site in enumerate(self.sites.values())}
            return iv.train_das(
                self.model,
                iv.Alignment(bases),
                train,
                epochs=self.sizes.epochs,
                batch_size=self.sizes.batch_size,
                lr=self.sizes.lr,
                schedule="linear",
                seed=seed,
                loss="squared_error",
                metric="squared_error",
                cache=self.cache,
            )

        return self.run.fit(f"{variable}-{method}", compute)[0]

    def score(
        self, method: str, variable: str, alignment: iv.Alignment, test: list[iv.Example]
    ) -> Row:
        """The squared error on `test`: its mean, for each kind of source, and for each example."""

        def compute() -> Row:
            result = iv.evaluate(
                self.model, alignment, test, metric="squared_error", cache=self.cache
            )
            return {
                "variable": variable,
                "method": method,
                "heads": " ".join(f"{site.layer}.{site.head}" for site in alignment),
                "dimensions": sum(basis.sizes[variable] for _, basis in alignment.items()),
                "squared_error": result.value,
                "low": result.interval[0],
                "high": result.interval[1],
                **{kind: score.value for kind, score in result.by("kind").items()},
                "no_intervention": result.no_intervention.value,
                "errors": result.scores.tolist(),
            }

        return self.run.step(f"test-{variable}-{method}", compute)

    def _logit_differences(self, examples: list[iv.Example]) -> list[float]:
        # Each head is a variable of its own, so that an example can swap any subset of them.
        heads = iv.Alignment(
            {site: iv.Neurons(self.width, {name: self.width}) for name, site in self.sites.items()}
        )
        result = iv.evaluate(
            self.model, heads, examples, metric="logit_difference", cache=self.cache
        )
        return result.scores.tolist()

    def _without_spaces(self, example: iv.Example) -> iv.Example | None:
        encode = self.model.tokenizer.encode
        names = example.choices or ()
        answer, repeated = (encode(name.strip(), add_special_tokens=False) for name in names)
        if answer[0] == repeated[0]:
            return None
        info = {**example.info, "one_token": len(answer) == len(repeated) == 1}
        return replace(example, choices=[answer[0], repeated[0]], info=info)


def regress(rows: Sequence[Row]) -> Row:
    """The least-squares `bias`, `position` and `token`, and the `residual` mean squared error.

    Each row has a `kind` and a `value`. The result is empty if too few kinds occur to settle it.
    """
    if len({row["kind"] for row in rows}) < 3:
        return {}
    signals = [task.SIGNALS[row["kind"]] for row in rows]
    design = np.array([[1, signal["position"], signal["token"]] for signal in signals])
    values = np.array([row["value"] for row in rows])
    solution = np.linalg.lstsq(design, values, rcond=None)[0]
    coefficients = dict(zip(("bias", "position", "token"), solution.tolist(), strict=True))
    return coefficients | {"residual": float(((design @ solution - values) ** 2).mean())}
