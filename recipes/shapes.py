"""Find where a vision-language model holds the colour of a shape, in pictures that this draws.

The base and the source show a shape in different colours. The swap should bring the
source's colour into the answer. The test pictures have other shapes than the training pictures.
"""

import argparse
import itertools
import json
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

import intervene as iv

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = {"red": "#e01010", "green": "#10a020", "blue": "#1030e0", "yellow": "#f0d000"}
# Each shape is a regular polygon with this many sides.
SHAPES = {"train": (3, 4, 40), "validation": (6,), "test": (5, 8)}
PAIRS = {"train": 160, "validation": 40, "test": 80}
QUESTION, OPENING = "What color is the shape?", "The shape is"
_SIDE = 512


def draw(sides: int, colour: str, rng: random.Random) -> Image.Image:
    """One shape on white, of a random size, place and angle."""
    radius = rng.randint(_SIDE // 6, _SIDE // 4)
    x, y = (rng.randint(radius, _SIDE - radius) for _ in range(2))
    image = Image.new("RGB", (_SIDE, _SIDE), "white")
    ImageDraw.Draw(image).regular_polygon(
        (x, y, radius), sides, rng.uniform(0, 360), COLOURS[colour]
    )
    return image


def prompt(image: Image.Image) -> list[dict[str, Any]]:
    """A conversation that ends just before the colour."""
    question = [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": question}, {"role": "assistant", "content": OPENING}]


def make_examples(shapes: Sequence[int], count: int, copies: int, seed: str) -> list[iv.Example]:
    """Up to `count` pairs, among `copies` pictures of each shape in each colour."""
    rng = random.Random(seed)
    kinds = itertools.product(shapes, COLOURS, range(copies))
    pictures = [(prompt(draw(sides, colour, rng)), f" {colour}") for sides, colour, _ in kinds]
    examples = [
        iv.Example(base, {"colour": source}, label, base_label=base_label)
        for (base, base_label), (source, label) in itertools.permutations(pictures, 2)
        if label != base_label
    ]
    return rng.sample(examples, min(count, len(examples)))


def load(name: str) -> iv.IntervenableModel:
    """The model, with each picture as one tile, so that its tokens form a grid."""
    processor = AutoProcessor.from_pretrained(name, do_image_splitting=False)
    net = AutoModelForImageTextToText.from_pretrained(name, dtype="float32")
    return iv.IntervenableModel(net, processor=processor)


def plain_seconds(
    model: iv.IntervenableModel, found: iv.Located, train: Sequence[iv.Example]
) -> float:
    """What training alone would take with `replay=False`, scaled from one step of four pairs."""
    began = time.perf_counter()
    iv.train_das(model, found.plain.alignment, train[:4], epochs=1, replay=False, progress=False)
    seconds_per_pair = (time.perf_counter() - began) / 4
    epochs = sum(int(fit.history[-1]["epoch"]) for fit in found.fits)
    return seconds_per_pair * len(train) * epochs


def main(argv: list[str] | None = None) -> None:
    """Print the verdict and its audit, and draw the map and a picture's patches."""
    parser = argparse.ArgumentParser(prog="python -m recipes.shapes", description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--copies", type=int, default=2, help="pictures of each shape and colour")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/shapes"), metavar="DIR")
    args = parser.parse_args(argv)

    model, cache = load(args.model), iv.Cache()
    train, validation, test = (
        make_examples(SHAPES[part], count, args.copies, f"{part} {args.seed}")
        for part, count in PAIRS.items()
    )
    began = time.perf_counter()
    found = iv.locate(model, train, test, validation=validation, seeds=args.seed, cache=cache)
    seconds = time.perf_counter() - began
    print(f"{found}\n\n{found.audits[found.trusted]}")

    args.out.mkdir(parents=True, exist_ok=True)
    found.plot().savefig(args.out / "map.png", dpi=100)
    found.trusted_fit.alignment.save_pretrained(args.out / "alignment")
    patches = iv.patch_tokens(model, test[:1], method="attribution", cache=cache)
    patches.plot().savefig(args.out / "patches.png", dpi=100)
    times = {"locate": seconds, "plain_training": plain_seconds(model, found, train)}
    (args.out / "seconds.json").write_text(json.dumps(times))
    print(
        f"\nThe search took {seconds:.0f} s. With replay=False, its training alone would take "
        f"{times['plain_training'] / seconds:.0f} times as long."
    )


if __name__ == "__main__":
    main()
