"""Prompts that share a prefix."""

import random

import intervene as iv
from tests.support import zoo
from tests.support.helpers import (
    sentence,
)


def few_shot(count=12):
    rng = random.Random(0)
    openings = [" ".join(rng.choices(zoo.WORDS[4:24], k=k)) for k in (30, 22, 0)]

    def text():
        return f"{rng.choice(openings)} {sentence(rng)}"

    return [
        iv.Example(text(), {"X": text(), "Y": text()}, rng.choice([" cat", " a dog"]))
        for _ in range(count)
    ]
