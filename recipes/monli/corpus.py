"""MoNLI (Geiger, Richardson and Potts, 2020): fetching, reading and splitting it."""

import itertools
import json
import random
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from recipes.downloads import Files

COMMIT = "5bf388ad669a28500c1d46dba3b7d665d62b0536"
URL = f"https://raw.githubusercontent.com/atticusg/MoNLI/{COMMIT}"
SHA256 = {
    "pmonli.jsonl": "a5b5d8e1c683c874ed3d68c0fffb74ba37010db4f2bcf0983f0d1a60e2faf72f",
    "nmonli_train.jsonl": "c6fd6766fd21d6fb89337ddd821bd39f0c7a6004b141f89aca4f8c2bf9d27fe5",
    "nmonli_test.jsonl": "f7bdb98d2e16b19aaa436b4d2165afab2420a776ed6f19f6ed12f14448be8ff3",
}
FILES = Files(f"MoNLI at commit {COMMIT[:7]}", URL, SHA256)


@dataclass(frozen=True)
class Pair:
    """Two sentences that differ in one word.

    Attributes:
        words: That word in each sentence, in lower case.
        starts: The character at which it starts in each.
        joined: Whether the model reads the two as one string, with no separator token.
    """

    sentences: tuple[str, str]
    words: tuple[str, str]
    starts: tuple[int, int]
    label: str
    joined: bool = False

    @property
    def text(self) -> str | tuple[str, str]:
        """What the tokenizer is given. In one string, a full stop ends the premise."""
        first, second = self.sentences
        return f"{first.removesuffix('.')}. {second}" if self.joined else self.sentences

    def locate(self, side: int, character: int) -> tuple[int, int]:
        """Where a character of one sentence is in `text`: which string, and where in that."""
        if not self.joined:
            return side, character
        if side == 0:
            return 0, character
        return 0, len(self.text) - len(self.sentences[1]) + character

    @property
    def negated(self) -> bool:
        """Whether the sentences say "not"."""
        return re.search(r"\bnot\b", self.sentences[0]) is not None

    @property
    def entails(self) -> bool:
        """Whether the premise's word entails the hypothesis's."""
        return (self.label == "entailment") != self.negated


def download(folder: Path, url: str = URL) -> None:
    """Fetch the files that `folder` lacks. Each is kept only once its checksum is right."""
    replace(FILES, url=url).download(folder)


def read(folder: Path, names: Iterable[str] = SHA256) -> list[Pair]:
    """The distinct pairs in the three files of `folder`, or in some of them."""
    pairs = {}
    for name in names:
        for line in FILES.read(folder, name).splitlines():
            pair = _parse(json.loads(line))
            pairs[pair.sentences] = pair
    return list(pairs.values())


def split(pairs: list[Pair]) -> dict[str, list[Pair]]:
    """80% for training, 10% for validation and 10% for testing, the same in every run.

    Nearly every pair also appears reversed, so the two orders stay together.
    """
    groups: dict[frozenset[str], list[Pair]] = {}
    for pair in pairs:
        groups.setdefault(frozenset(pair.sentences), []).append(pair)
    order = random.Random(0).sample(list(groups.values()), len(groups))
    tenth = len(order) // 10
    parts = {
        "train": order[2 * tenth :],
        "validation": order[:tenth],
        "test": order[tenth : 2 * tenth],
    }
    return {name: [pair for group in part for pair in group] for name, part in parts.items()}


def authors_split(folder: Path) -> dict[str, list[Pair]]:
    """The authors' training pairs, and test pairs that are not among them, each as one string.

    The authors train on every un-negated pair, so all that they hold out is negated. Among negated
    pairs alone, a swap of lexical entailment is a copy of the source's answer, and a swap of
    negation does nothing. So the test part also has each of those pairs without its "not".
    """
    train = read(folder, ["pmonli.jsonl", "nmonli_train.jsonl"])
    negated = read(folder, ["nmonli_test.jsonl"])
    seen = {_wording(pair) for pair in train}
    candidates = negated + [_without_not(pair) for pair in negated]
    test = [pair for pair in candidates if _wording(pair) not in seen]
    parts = {"train": train, "test": test}
    return {name: [replace(pair, joined=True) for pair in part] for name, part in parts.items()}


def balanced(pairs: list[Pair], count: int) -> list[Pair]:
    """`count` pairs, a quarter for each label with and without negation, repeated evenly."""
    groups: dict[tuple[bool, str], list[Pair]] = {}
    for pair in random.Random(0).sample(pairs, len(pairs)):
        groups.setdefault((pair.negated, pair.label), []).append(pair)
    in_turn = zip(*map(itertools.cycle, groups.values()), strict=True)
    return list(itertools.islice(itertools.chain.from_iterable(in_turn), count))


def _wording(pair: Pair) -> frozenset[tuple[str, ...]]:
    """The same for a pair and its reverse, whatever their capitals and punctuation."""
    return frozenset(tuple(re.findall(r"\w+", sentence.lower())) for sentence in pair.sentences)


def _without_not(pair: Pair) -> Pair:
    first, second = (re.sub(r"\bnot\s+", "", sentence, count=1) for sentence in pair.sentences)
    label = "entailment" if pair.entails else "neutral"
    words = {"sentence1_lex": pair.words[0], "sentence2_lex": pair.words[1]}
    return _parse({"sentence1": first, "sentence2": second, "gold_label": label, **words})


def _parse(record: dict[str, Any]) -> Pair:
    sentences = record["sentence1"], record["sentence2"]
    words = record["sentence1_lex"], record["sentence2_lex"]
    # A word may occur twice. The replaced one is that after which the sentences are the same.
    first = _starts_by_rest(sentences[0], words[0])
    second = _starts_by_rest(sentences[1], words[1])
    rest = max(first.keys() & second.keys(), key=len)
    return Pair(sentences, words, (first[rest], second[rest]), record["gold_label"])


def _starts_by_rest(sentence: str, word: str) -> dict[str, int]:
    """Where each occurrence of `word` starts, by the text that follows it."""
    matches = re.finditer(rf"\b{re.escape(word)}\b", sentence, re.IGNORECASE)
    return {sentence[match.end() :]: match.start() for match in matches}
