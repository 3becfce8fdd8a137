"""RAVEL's cities, our prompts about them, and the examples that swap one city into another."""

import itertools
import json
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import intervene as iv
from recipes.downloads import Files

COMMIT = "cc2a160ef6da5508bd670e8c0ba696168a57fca3"
FILE = "ravel_city_entity.json"
FILES = Files(
    f"RAVEL in MIB at commit {COMMIT[:7]}",
    f"https://raw.githubusercontent.com/aaronmueller/MIB/{COMMIT}"
    "/MIB-causal-variable-track/tasks/RAVEL",
    {FILE: "9e9ebed3107e58cbfef3b47db41737717f9cb9099116637459e9336c2c15f8ff"},
)

PROMPTS = {
    "country": iv.Template("Lyon, France. {city},"),
    "continent": iv.Template("Lyon is in Europe. {city} is on the continent of"),
    "language": iv.Template("In Lyon they speak French. In {city} they speak"),
}
SOURCE = iv.Template("The city of {city}")  # it asks for no attribute
_TAKE_AN_ARTICLE = ("United ", "Netherlands", "Philippines")


@dataclass(frozen=True)
class City:
    """A city's name, and its value for each attribute of `PROMPTS`."""

    name: str
    values: dict[str, str]

    def answer(self, attribute: str) -> str | iv.AnyOf:
        """The right continuation of the prompt about `attribute`."""
        value = self.values[attribute]
        if value.startswith(_TAKE_AN_ARTICLE):
            return iv.AnyOf(f" the {value}", f" {value}")
        return f" {value}"

    def question(self, attribute: str) -> iv.Example:
        """The prompt about `attribute` with its answer, and no swap."""
        prompt = PROMPTS[attribute](city=self.name)
        return iv.Example(prompt, {}, self.answer(attribute), info={"city": self.name})


def read(folder: Path) -> list[City]:
    """The cities that have one language, and that no prompt gives as its worked example."""
    cities = []
    for name, values in json.loads(FILES.read(folder, FILE)).items():
        is_in_a_prompt = any(name in prompt.text for prompt in PROMPTS.values())
        if "," not in values["Language"] and not is_in_a_prompt:
            cities.append(
                City(name, {attribute: values[attribute.title()] for attribute in PROMPTS})
            )
    return cities


def split(cities: Sequence[City], per_country: int, seed: int) -> dict[str, list[City]]:
    """Draw up to `per_country` cities from each country, and split them 55 : 10 : 35."""
    rng = random.Random(seed)
    seen: Counter[str] = Counter()
    drawn = []
    for city in rng.sample(cities, len(cities)):
        seen[city.values["country"]] += 1
        if seen[city.values["country"]] <= per_country:
            drawn.append(city)
    rng.shuffle(drawn)  # or else the large countries would all come first
    first, second = round(0.55 * len(drawn)), round(0.65 * len(drawn))
    return {"train": drawn[:first], "validation": drawn[first:second], "test": drawn[second:]}


def known(model: iv.IntervenableModel, cities: Sequence[City], metric: str) -> list[City]:
    """The cities for which the model answers every prompt rightly."""
    for attribute in PROMPTS:
        if cities:
            questions = [city.question(attribute) for city in cities]
            answered = iv.keep_correct(model, questions, metric=metric)
            names = {question.info["city"] for question in answered}
            cities = [city for city in cities if city.name in names]
    return list(cities)


def examples(
    cities: Sequence[City], target: str, kind: str, count: int, seed: int
) -> list[iv.Example]:
    """`count` examples that swap the attribute `target` from one city into another.

    Those of the kind "cause" ask for `target`, and expect the source's value. Those of the kind
    "isolate" ask for each other attribute in turn, and expect the base's. The two cities always
    differ in what is asked, so that no example is right both with and without a swap.
    """
    rng = random.Random(f"{seed} {target} {kind}")
    attributes = [target] if kind == "cause" else [name for name in PROMPTS if name != target]
    pairs = {name: itertools.cycle(_pairs(cities, name, rng)) for name in attributes}
    made = []
    for asked in itertools.islice(itertools.cycle(attributes), count):
        base, source = next(pairs[asked])
        answering = source if kind == "cause" else base
        made.append(
            iv.Example(
                PROMPTS[asked](city=base.name),
                {target: SOURCE(city=source.name)},
                answering.answer(asked),
                base_label=base.answer(asked),
                info={"kind": kind, "asked": asked, "base": base.name, "source": source.name},
            )
        )
    return made


def _pairs(cities: Sequence[City], attribute: str, rng: random.Random) -> list[tuple[City, City]]:
    pairs = [
        (base, source)
        for base, source in itertools.permutations(cities, 2)
        if base.values[attribute] != source.values[attribute]
    ]
    if not pairs:
        raise SystemExit(
            f"The model knows {len(cities)} of the cities in one part of the split, and no two of "
            f"them differ in {attribute}. Choose a model that knows more, with --models."
        )
    rng.shuffle(pairs)
    return pairs
