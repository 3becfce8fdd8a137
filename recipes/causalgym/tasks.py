"""CausalGym's tasks: reading their templates, and drawing minimal pairs from them."""

import json
import random
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import intervene as iv
from recipes.downloads import Files

COMMIT = "0f3129ff3b6c5c8264892f30a25be25150ae9179"
FILE = "syntaxgym.json"
SHA256 = {FILE: "49d557b5970b7c6bad69d63d14399d19827751c993f1318c2633df2dd3e494a4"}
FILES = Files(
    f"CausalGym at commit {COMMIT[:7]}",
    f"https://raw.githubusercontent.com/aryamanarora/causalgym/{COMMIT}/data/templates",
    SHA256,
)
CONTROL_LABELS = " dog", " give"  # for a task's first class and its second
# These three are the authors', so that the examples are those of the paper.
_TRAIN_SEED, _TEST_SEED = 42, 1
_MOST_DRAWS = 21  # in search of one test pair that training has not seen


class Task:
    """A template whose label slots put a prompt in one of two classes, each with its next words.

    A region is a slot, or the fixed text between two slots. Its name has its place in the template
    and then its slot or its words, as in "3 that the".

    Args:
        name: What CausalGym calls the task.
        record: Its entry in the file.
        start: The text that begins each prompt, such as "<|endoftext|>".

    Attributes:
        regions: Those in which a swap can change something: from the first label slot on, but for a
            slot that is empty in one class.
    """

    def __init__(self, name: str, record: Mapping[str, Any], start: str = "") -> None:
        self.name = name
        self._words = record["variables"]
        space = " " if record["result_prepend_space"] else ""
        self._labels = {
            kind: [space + word for word in words] for kind, words in record["labels"].items()
        }
        label = record["label"]
        self._label_slots = [label] if isinstance(label, str) else label
        self._slots: dict[str, str] = {}  # the slot of each region that is one
        self._fixed: dict[str, str] = {}  # the text of each other region
        self.regions: list[str] = []

        (source,) = record["templates"]
        text = start
        has_differed = False
        for piece in re.split(r"(\{.+?\})", source):
            if not piece.strip():
                text += piece
                continue
            region = f"{len(self._slots) + len(self._fixed) + 1} {piece.strip('{ }')}"
            text += "{" + region + "}"
            can_be_empty = False
            if piece.startswith("{"):
                slot = piece[1:-1]
                self._slots[region] = slot
                if slot in self._label_slots:
                    has_differed = True
                    can_be_empty = any("" in words for words in self._words[slot].values())
            else:
                self._fixed[region] = piece
            if has_differed and not can_be_empty:
                self.regions.append(region)
        self._template = iv.Template(text)

    @property
    def differing_regions(self) -> list[str]:
        """The slots in which a pair differs."""
        return [region for region, slot in self._slots.items() if slot in self._label_slots]

    def split(self, train: int, test: int) -> tuple[list[iv.Example], list[iv.Example]]:
        """That many examples for training and for testing, where each pair precedes its mirror.

        Test prompts are new wherever the task has enough of them.
        """
        rng = random.Random(_TRAIN_SEED)
        training = [example for _ in range(train // 2) for example in self._pair(rng)]
        seen = {example.base.inputs for example in training}
        rng = random.Random(_TEST_SEED)
        held_out = [example for _ in range(test // 2) for example in self._new_pair(rng, seen)]
        return training, held_out

    def control(self, example: iv.Example) -> iv.Example:
        """`example` with arbitrary labels, which the model has no reason to predict."""
        labels = dict(zip(self._labels, CONTROL_LABELS, strict=True))
        return iv.Example(
            example.base,
            example.sources,
            labels[example.info["source_class"]],
            base_label=labels[example.info["class"]],
            info=example.info,
        )

    def _new_pair(self, rng: random.Random, seen: Collection[str]) -> list[iv.Example]:
        for _ in range(_MOST_DRAWS):
            pair = self._pair(rng)
            if pair[0].base.inputs not in seen:
                break
        return pair

    def _pair(self, rng: random.Random) -> list[iv.Example]:
        """Two prompts that differ only in the label slots, each as the other's source.

        The order of the draws decides which examples a seed gives, so it must stay the authors'.
        """
        kinds: list[str] = []
        while len(kinds) < 2:
            kind = rng.choice(list(self._labels))
            if kind not in kinds:
                kinds.append(kind)
        values = {kind: dict(self._fixed) for kind in kinds}
        indices: dict[str, int] = {}
        for region, slot in self._slots.items():
            # "clause.verb" and "clause.obj" take the same index.
            group = slot.split(".")[0]
            words = self._words[slot]
            if slot not in self._label_slots and group not in indices:
                indices[group] = rng.randrange(len(words))
            for kind in kinds:
                if group in indices:
                    values[kind][region] = words[indices[group]]
                else:
                    values[kind][region] = rng.choice(words[kind])
        prompts = {kind: self._template(**values[kind]) for kind in kinds}
        labels = {kind: rng.choice(self._labels[kind]) for kind in kinds}
        return [
            iv.Example(
                prompts[base],
                {"class": prompts[source]},
                labels[source],
                base_label=labels[base],
                info={"class": base, "source_class": source},
            )
            for base, source in (kinds, kinds[::-1])
        ]


def read(folder: Path) -> dict[str, Any]:
    """The record of each task in `folder`, by its name."""
    records: dict[str, Any] = json.loads(FILES.read(folder, FILE))
    return records
