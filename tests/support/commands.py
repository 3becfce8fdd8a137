"""Models, files and arguments for tests of the command line."""

import csv
import random

from tests.support import helpers, zoo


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

    found = []
    for _ in range(count):
        (base, here), (source, there) = prompt(), prompt()
        found.append(
            {"base": base, "source": source, "base_who": here, "source_who": there}
            | {"label": rng.choice(labels), "base_label": rng.choice(labels)}
        )
    return found


def save_rows(file, found):
    with file.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, found[0])
        writer.writeheader()
        writer.writerows(found)
    return file


def read_rows(file):
    with file.open(newline="", encoding="utf-8-sig") as stream:
        return list(csv.DictReader(stream))


def das(model, train, out, *more):
    words = ["das", model, "--train", train, "--out", out, "--epochs", 2, "--device", "cpu"]
    return [*map(str, words), "--quiet", *map(str, more)]
