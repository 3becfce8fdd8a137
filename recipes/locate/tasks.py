"""The tasks: a model, its examples, how to train, and the grid of an exhaustive sweep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import intervene as iv
from recipes import ioi
from recipes.causalgym import experiment as gym, report as gym_report, tasks as gym_tasks
from recipes.circuits import tasks as circuit_tasks
from recipes.equality import task as equality
from recipes.natural.weights import VALIDATION_NAMES
from recipes.ravel import cities

GPT2, PYTHIA = "openai-community/gpt2", gym_report.PUBLISHED_MODEL
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
Files = Callable[[Any], Path]  # from a recipe's `Files` to the folder that has them


@dataclass(frozen=True)
class Task:
    """What both `locate` and the sweep are given.

    Attributes:
        options: Those of training, which are the same for both.
        grid: The sweep's sites and ranks. It leaves out the tokens in which the pairs differ,
            unless their labels ask for more than the token.
    """

    model: iv.IntervenableModel
    train: Sequence[iv.Example]
    validation: Sequence[iv.Example]
    test: Sequence[iv.Example]
    options: dict[str, Any]
    grid: dict[str, Any] = field(default_factory=dict)


def load(
    name: str, kind: Any = AutoModelForCausalLM, dtype: str = "float32"
) -> iv.IntervenableModel:
    """A model of the Hub."""
    net = kind.from_pretrained(name, dtype=dtype)
    return iv.IntervenableModel(net, tokenizer=AutoTokenizer.from_pretrained(name))


def indirect_objects(files: Files, model: str = GPT2) -> Task:
    """The demo's task: which slot the answer is in."""
    return Task(
        load(model),
        ioi.make_examples(ioi.TRAIN_NAMES, count=200, flips=100, seed=0),
        ioi.make_examples(VALIDATION_NAMES, count=60, flips=30, seed=0),
        ioi.make_examples(ioi.TEST_NAMES, count=150, flips=100, seed=0),
        {"batch_size": 20, "epochs": 5},
        {"tokens": range(-6, 0)},
    )


def greater_than(files: Files) -> Task:
    """A base that begins in the year 01 should end after its source's year."""
    model = load(GPT2)
    pairs = circuit_tasks.greater_than(files(circuit_tasks.YEARS), model.tokenizer)
    examples = [iv.Example(x.sources["year"], {"year": x.base}, x.label) for x in pairs]
    later_years = circuit_tasks.later_years(model.tokenizer)

    def loss(logits: Tensor, labels: Tensor) -> Tensor:
        return -later_years(logits, labels).mean()

    options = {"batch_size": 20, "epochs": 5, "loss": loss, "metric": later_years}
    grid = {"tokens": range(-4, 0), "ranks": 4}
    return Task(model, examples[:200], examples[200:260], examples[260:410], options, grid)


def sentiment(files: Files) -> Task:
    """The sentiment of a review, in a classifier."""
    model = load(SENTIMENT, AutoModelForSequenceClassification)
    examples = iv.read_examples(Path(__file__).parents[2] / "examples/sentiment.csv", model=model)
    options = {"batch_size": 20, "epochs": 5}
    grid = {"tokens": [0, -2, -1], "ranks": [1, 4]}
    return Task(model, examples[:110], examples[110:140], examples[140:], options, grid)


def hierarchical_equality(files: Files, hypothesis: str) -> Task:
    """The DAS paper's network of width 16, which reads its variables through kinks."""
    net, _ = equality.trained(16, equality.TRAININGS["decay"], seed=0, device="cpu")
    train, validation, test = equality.examples(hypothesis, [12_800, 1920, 1920], seed=0)
    grid = {"sites": [iv.Site.module(str(index)) for index in range(6)], "ranks": [1, 2, 4, 8]}
    options = {"batch_size": 640, "lr": 5e-2}
    return Task(iv.IntervenableModel(net), train, validation, test, options, grid)


def country(files: Files) -> Task:
    """RAVEL: move a city's country, and leave its continent and language."""
    model = load(SMOLLM)
    parts = cities.split(cities.read(files(cities.FILES)), per_country=12, seed=0)
    splits = []
    for part, count in ("train", 200), ("validation", 40), ("test", 75):
        known = cities.known(model, parts[part], "accuracy")
        by_kind = [cities.examples(known, "country", x, count, 0) for x in ("cause", "isolate")]
        splits.append(by_kind[0] + by_kind[1])
    grid = {"layers": range(2, 29, 2), "tokens": ["city:last"], "ranks": 128}
    train, validation, test = splits
    return Task(model, train, validation, test, {"batch_size": 16, "epochs": 2}, grid)


def causalgym(files: Files, name: str) -> Task:
    """One of CausalGym's tasks, by its protocol."""
    model = load(PYTHIA)
    records = gym_tasks.read(files(gym_tasks.FILES))
    task = gym_tasks.Task(name, records[name], model.tokenizer.eos_token)
    train, held_out = task.split(gym.Sizes.train, gym.Sizes.test + 60)
    test = held_out[: gym.Sizes.test]
    tested = {example.base.inputs for example in test}
    validation = [x for x in held_out[gym.Sizes.test :] if x.base.inputs not in tested]
    regions = [region for region in task.regions if region not in task.differing_regions]
    net: Any = model.net
    sites = gym.sites_of(task, net.config.num_hidden_layers)
    grid = {"sites": [site for site in sites if str(site.token).removesuffix(":last") in regions]}
    return Task(model, train, validation, test, gym.PROTOCOL, grid)


TASKS: dict[str, Callable[[Files], Task]] = {
    "indirect-objects": indirect_objects,
    "equality-both": partial(hierarchical_equality, hypothesis="both"),
    "sentiment": sentiment,
    "greater-than": greater_than,
    "equality-left": partial(hierarchical_equality, hypothesis="left"),
    "ravel-country": country,
    **{name: partial(causalgym, name=name) for name in gym_report.PUBLISHED},
}
# The search's rules were settled on these. The others ran once, afterwards.
DEVELOPED_ON = (
    "indirect-objects equality-both sentiment npi_any_subj-relc filler_gap_embed_4 filler_gap_obj "
    "ravel-country"
).split()
