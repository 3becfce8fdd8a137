"""The pairs of prompts of each task. Every prompt begins with the model's start token."""

import csv
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import intervene as iv
from recipes.downloads import Files
from recipes.mib import task as mib

COMMIT = "795f5607b25638935aec89aee3c1cb4bd9ed72f1"
YEARS = Files(
    f"EAP-IG at commit {COMMIT[:7]}",
    f"https://raw.githubusercontent.com/hannamw/EAP-IG/{COMMIT}",
    {"greater_than_data.csv": "8a7dd2764bbbda12ddc03795ac62f8f99a61c4a9deedefd61abd7d6b98c4f81d"},
)


def greater_than(folder: Path, tokenizer: Any) -> list[iv.Example]:
    """Prompts like "It lasted from the year 1732 to the year 17", whose sources have 1701.

    The label is the token of the base's two last digits.
    """
    start = tokenizer.bos_token
    (name,) = YEARS.sha256
    return [
        iv.Example(
            start + row["clean"],
            {"year": start + row["corrupted"]},
            tokenizer.convert_tokens_to_ids(f"{int(row['label']):02}"),
        )
        for row in csv.DictReader(YEARS.read(folder, name).decode().splitlines())
    ]


def later_years(tokenizer: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """The metric: the probability of the years after the label, less that of the other years."""
    years = torch.tensor(tokenizer.convert_tokens_to_ids([f"{year:02}" for year in range(100)]))

    def metric(logits: Tensor, labels: Tensor) -> Tensor:
        ids = years.to(logits.device)
        is_label = ids == labels[:, None]
        is_later = (is_label.cumsum(1) > 0) & ~is_label
        return (logits.softmax(1)[:, ids] * torch.where(is_later, 1, -1)).sum(1)

    return metric


def indirect_objects(
    folder: Path, tokenizer: Any, counts: tuple[int, int], seed: int
) -> list[list[iv.Example]]:
    """Pairs to find a circuit on, and pairs with other names to test it on.

    A source repeats the other name, so that its answer is the name that the base repeats.
    """
    start = tokenizer.bos_token

    def example(base: mib.Prompt) -> iv.Example:
        return iv.Example(
            start + base.text,
            {"repeated": start + base.source("repeat").text},
            f" {base.repeated}",
            base_label=f" {base.answer}",
        )

    splits = mib.draw(folder, tokenizer, counts, seed)
    return [[example(base) for base in bases] for bases in splits]
