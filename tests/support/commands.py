"""Models, files and arguments for tests of the command line."""

import csv
import random

import pytest
from matplotlib import pyplot

from intervene.reports import pictures
from tests.support import helpers, zoo


@pytest.fixture
def no_pictures(monkeypatch):
    """Builds each figure, but skips rendering it, which is much of the time of a tiny run."""

    def discard(figure):
        pyplot.close(figure)
        return b""

    monkeypatch.setattr(pictures, "png", discard)


def save_model(folder, family="gpt2"):
    model = helpers.wrap(family)
    model.net.save_pretrained(folder)
    model.tokenizer.save_pretrained(folder)
    return folder


def rows(count=40, labels=(" cat", " dog")):
    """Prompts of four tokens, with an animal in the second place."""
    rng = random.Random(0)

    def prompt():
        words = rng.choices(zoo.WORDS[9:22], k=3)
        return [" ".join([words[0], animal := rng.choice(zoo.WORDS[6:9]), *words[1:]]), animal]

    table = []
    for _ in range(count):
        (base, here), (source, there) = prompt(), prompt()
        table.append(
            {"base": base, "source": source, "base_who": here, "source_who": there}
            | {"label": rng.choice(labels), "base_label": rng.choice(labels)}
        )
    return table


def save_rows(file, table):
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, table[0])
        writer.writeheader()
        writer.writerows(table)
    return file


def read_rows(file):
    with file.open(newline="", encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


def das(model, train, out, *more):
    words = ["das", model, "--train", train, "--out", out, "--epochs", 2, "--device", "cpu"]
    return [*map(str, words), "--quiet", *map(str, more)]
