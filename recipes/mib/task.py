"""The prompts, their sources, and the causal model that predicts a logit difference."""

import json
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import intervene as iv
from recipes.downloads import Files

COMMIT = "cc2a160ef6da5508bd670e8c0ba696168a57fca3"
FILES = Files(
    f"MIB at commit {COMMIT[:7]}",
    f"https://raw.githubusercontent.com/aaronmueller/MIB/{COMMIT}"
    "/MIB-causal-variable-track/tasks/IOI_task",
    {
        "names.json": "d1b6093c3f5e9c2a9e3fcb1723ba6966cc5873727b0e247529c141e65cb22d96",
        "objects.json": "169a6909f1046ce692e3371d5ff7e354278f892c7d2d285a14fef36790dc0ef5",
        "places.json": "3cdbddb752cb3c01ca0526df7994306edea56bb8cd50e3373879bcb59de5bd57",
        "templates.json": "c3f28c5082822119677725c46858ceec1a328104721fa67ad9ce3ffb4f2b4420",
    },
)
VARIABLES = ("position", "token")
# For each kind of source: +1 if its answer has the same position, or is the same token, as the
# base's, and -1 if not.
SIGNALS = {
    "same": {"position": 1, "token": 1},
    "order": {"position": -1, "token": 1},
    "repeat": {"position": -1, "token": -1},
    "both": {"position": 1, "token": -1},
}
KINDS = ("order", "repeat", "both")  # those that training and testing use


@dataclass(frozen=True)
class Prompt:
    """A text that names two people and then repeats one. The answer is the other."""

    template: str
    first: str
    second: str
    repeated: str
    place: str
    thing: str

    @property
    def text(self) -> str:
        """The filled template."""
        names = {"name_A": self.first, "name_B": self.second, "name_C": self.repeated}
        return self.template.format(**names, place=self.place, object=self.thing)

    @property
    def answer(self) -> str:
        """The name that is not repeated."""
        return self.second if self.repeated == self.first else self.first

    def source(self, kind: str) -> "Prompt":
        """This prompt with the names in the other order, the other name repeated, or both."""
        source = self
        if kind in ("order", "both"):
            source = replace(source, first=self.second, second=self.first)
        if kind in ("repeat", "both"):
            source = replace(source, repeated=self.answer)
        return source


Pair = tuple[Prompt, str]  # a base, and the kind of its source


def draw(folder: Path, tokenizer: Any, counts: Sequence[int], seed: int) -> list[list[Prompt]]:
    """Distinct bases for training and for testing. A third of the names are kept for testing."""
    names, things, places, templates = (
        json.loads(FILES.read(folder, file)) for file in FILES.sha256
    )

    def length(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False))

    rng = random.Random(seed)
    names = [name for name in names if length(f" {name}") == 1]
    if len(names) < 6:
        raise SystemExit(f"Only {len(names)} of the names are one token each, and 6 are needed.")
    rng.shuffle(names)
    cut = len(names) // 3
    splits = []
    for split_names, count in zip((names[cut:], names[:cut]), counts, strict=True):
        bases: dict[str, Prompt] = {}
        for _ in range(100 * count):
            first, second = rng.sample(split_names, 2)
            repeated = first if len(bases) % 2 == 0 else second
            place, thing = rng.choice(places), rng.choice(things)
            base = Prompt(rng.choice(templates), first, second, repeated, place, thing)
            wrong_article = " a {object}" if thing[0] in "aeiou" else " an {object}"
            # Every token is swapped, and a name that opens a text may be several tokens.
            lengths = {length(base.source(kind).text) for kind in SIGNALS}
            if wrong_article not in base.template and len(lengths) == 1:
                bases[base.text] = base
            if len(bases) == count:
                break
        else:
            raise SystemExit(f"The templates and words gave {len(bases)} prompts, not {count}.")
        splits.append(list(bases.values()))
    return splits


def questions(bases: Sequence[Prompt]) -> list[iv.Example]:
    """Each base and each of its sources, with its answer."""
    prompts = dict.fromkeys(base.source(kind) for base in bases for kind in SIGNALS)
    return [iv.Example(prompt.text, {}, f" {prompt.answer}") for prompt in prompts]


def pairs_among(bases: Sequence[Prompt], texts: Sequence[str]) -> list[Pair]:
    """The pairs whose two prompts are in `texts`: equally many of each kind, taken in turn."""
    known = set(texts)
    by_kind = [
        [(base, kind) for base in bases if {base.text, base.source(kind).text} <= known]
        for kind in KINDS
    ]
    return [pair for turn in zip(*by_kind, strict=False) for pair in turn]


def target(coefficients: Mapping[str, float], variable: str, kind: str) -> float:
    """The causal model's logit difference when `variable` alone comes from such a source."""
    signals = SIGNALS["same"] | {variable: SIGNALS[kind][variable]}
    return coefficients["bias"] + sum(coefficients[name] * signals[name] for name in VARIABLES)


def example(pair: Pair, variables: Sequence[str], label: float = 0.0) -> iv.Example:
    """A swap of `variables`. Its label is the logit of the answer less that of the other name."""
    base, kind = pair
    sources = dict.fromkeys(variables, base.source(kind).text)
    choices = [f" {base.answer}", f" {base.repeated}"]
    info = {"kind": kind, "repeats": "first" if base.repeated == base.first else "second"}
    return iv.Example(base.text, sources, label, choices=choices, info=info)


def examples(
    pairs: Sequence[Pair], variable: str, coefficients: Mapping[str, float]
) -> list[iv.Example]:
    """Swaps of one variable, labelled by the causal model."""
    return [example(pair, [variable], target(coefficients, variable, pair[1])) for pair in pairs]
