"""The stages of the study: choosing a model, its cities and a site; then training and testing."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import intervene as iv
from recipes.ravel import cities
from recipes.ravel.cities import City
from recipes.runs import Row, Run

METHODS = ("whole vector", "DAS", "MDAS")
KINDS = ("cause", "isolate")
TOKEN = "city:last"
BATCH_SIZE, LR = 16, 1e-2


@dataclass(frozen=True)
class Sizes:
    """How much work a run does.

    Attributes:
        per_country: The most cities to draw from one country.
        sample: The training cities on which models are compared.
        validation: The examples for each attribute that scan the layers. Three times as many of
            each kind choose the layer and the rank.
        train: The training examples of each kind, for each attribute.
        test: The same for the test.
    """

    per_country: int
    sample: int
    validation: int
    train: int
    epochs: int
    test: int


FULL = Sizes(per_country=12, sample=60, validation=16, train=480, epochs=2, test=60)
QUICK = Sizes(per_country=2, sample=8, validation=4, train=16, epochs=1, test=4)


def check(names: Sequence[str], layer: int | None, ranks: Sequence[int]) -> None:
    """Exit unless every model exists, and has room for this layer and these ranks."""
    for name in names:
        try:
            config = AutoConfig.from_pretrained(name).get_text_config()
        except (OSError, ValueError) as error:
            raise SystemExit(f"Could not find the model {name}: {error}") from None
        if not all(0 < rank < config.hidden_size for rank in ranks):
            raise SystemExit(f"--ranks must be from 1 to {config.hidden_size - 1} for {name}.")
        # No later token reads what the last layer writes at the city.
        if layer is not None and not 0 <= layer <= config.num_hidden_layers - 2:
            raise SystemExit(
                f"--layer must be from 0 to {config.num_hidden_layers - 2} for {name}."
            )


def load(name: str, device: str) -> iv.IntervenableModel:
    """A causal language model in float32."""
    try:
        net = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        tokenizer = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Could not load {name} as a causal language model: {error}") from None
    return iv.IntervenableModel(net.to(device), tokenizer=tokenizer)


def knowledge(name: str, device: str, sample: Sequence[City]) -> Row:
    """The share of `sample` for which a model gives each attribute, and all of them."""
    model = load(name, device)
    scores = {
        attribute: iv.evaluate(model, None, [city.question(attribute) for city in sample]).scores
        for attribute in cities.PROMPTS
    }
    shares = {attribute: hits.mean().item() for attribute, hits in scores.items()}
    all_right = sum(all(city_hits) for city_hits in zip(*scores.values(), strict=True))
    return {"model": name, **shares, "all": all_right / len(sample)}


def keep_known(
    run: Run, model: iv.IntervenableModel, parts: dict[str, list[City]]
) -> dict[str, list[City]]:
    """Drop from each part the cities about which the model gets anything wrong."""

    def names(part: str) -> Row:
        # Accuracy asks whether each token of the answer is the likeliest, and needs no generation.
        kept = cities.known(model, parts[part], "accuracy")
        if part == "test":
            kept = cities.known(model, kept, "exact_match")
        return {"names": [city.name for city in kept]}

    known_names = {part: run.step(f"known-{part}", partial(names, part))["names"] for part in parts}
    return {
        part: [city for city in drawn if city.name in known_names[part]]
        for part, drawn in parts.items()
    }


def scan_layers(
    model: iv.IntervenableModel, validation: Sequence[City], count: int, seed: int
) -> Row:
    """The cause score of swapping the whole vector, at every layer."""
    examples = [
        example
        for target in cities.PROMPTS
        for example in cities.examples(validation, target, "cause", count, seed)
    ]
    grid = iv.patch_tokens(model, examples, tokens=[TOKEN], metric="accuracy")
    return {"layers": [site.layer for (site,) in grid.sites], "cause": grid.values[:, 0].tolist()}


def candidate_layers(scan: Row) -> list[int]:
    """The last layer at which the whole vector has 90% of its best cause score, and that for 50%.

    By then the city's token holds its attributes, and later tokens have yet to read them.
    """
    causes = dict(zip(scan["layers"], scan["cause"], strict=True))
    best = max(causes.values())

    def last_layer_with(share: float) -> int:
        return int(max(layer for layer, cause in causes.items() if cause >= share * best))

    return sorted({last_layer_with(0.9), last_layer_with(0.5)})


def compare_sites(
    model: iv.IntervenableModel,
    parts: dict[str, list[City]],
    layers: Sequence[int],
    ranks: Sequence[int],
    sizes: Sizes,
    seed: int,
) -> Row:
    """The validation disentangle score of one epoch of MDAS for country, by layer and rank."""
    train, validation = [], []
    for kind in KINDS:
        train += cities.examples(parts["train"], "country", kind, sizes.train, seed)
        validation += cities.examples(
            parts["validation"], "country", kind, 3 * sizes.validation, seed
        )
    sweep = iv.sweep_das(
        model,
        train,
        validation,
        layers=layers,
        tokens=[TOKEN],
        ranks=ranks,
        seeds=seed,
        epochs=1,
        batch_size=BATCH_SIZE,
        lr=LR,
        schedule="linear",
    )
    keys = ("layer", "rank", "iia", "low", "high", "train_iia", "loss")
    return {"rows": [{key: row[key] for key in keys} for row in sweep.rows]}


@dataclass(frozen=True)
class Study:
    """Trains and tests each method at one site, on cities that the model knows."""

    run: Run
    model: iv.IntervenableModel
    parts: dict[str, list[City]]
    site: iv.Site
    rank: int
    sizes: Sizes
    seed: int

    def examples(self, part: str, target: str, kinds: Sequence[str]) -> list[iv.Example]:
        """The examples of "train" or "test", with equally many of each of `kinds`."""
        count = getattr(self.sizes, part)
        examples = []
        for kind in kinds:
            examples += cities.examples(self.parts[part], target, kind, count, self.seed)
        return examples

    def alignment(self, target: str, method: str) -> iv.Alignment:
        """What `method` swaps for `target`. DAS and MDAS differ only in their examples."""
        prompt = cities.SOURCE(city=self.parts["train"][0].name)
        activations = iv.collect(self.model, [prompt], {"site": self.site}, progress=False)
        width = activations["site"].shape[-1]
        if method == "whole vector":
            return iv.Alignment({self.site: iv.Neurons(width, {target: list(range(width))})})
        start = iv.Alignment({self.site: iv.Rotation(width, {target: self.rank}, seed=self.seed)})
        train = partial(
            iv.train_das,
            self.model,
            start,
            self.examples("train", target, KINDS if method == "MDAS" else ["cause"]),
            epochs=self.sizes.epochs,
            batch_size=BATCH_SIZE,
            lr=LR,
            schedule="linear",
            seed=self.seed,
        )
        return self.run.fit(f"{target}-{method}", train)[0]

    def result(self, target: str, method: str) -> Row:
        """The test scores, each as `[value, low, high]`, and each example's score."""
        alignment = self.alignment(target, method)

        def test() -> Row:
            examples = self.examples("test", target, KINDS)
            result = iv.evaluate(self.model, alignment, examples, metric="exact_match")
            # The two kinds are equally many, so the mean of all examples is that of the two scores.
            scores = {**result.by("kind"), "disentangle": result, **result.by("asked")}
            pairs = zip(examples, result.scores.tolist(), strict=True)
            return {
                **{name: [score.value, *score.interval] for name, score in scores.items()},
                "examples": [{**example.info, "score": score} for example, score in pairs],
            }

        name = f"test-{target}-{method.replace(' ', '-')}"
        return {"target": target, "method": method, **self.run.step(name, test)}
