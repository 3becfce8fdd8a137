"""Pairs of token ids for the tiny models."""

import torch

import intervene as iv
from tests.support.families import VOCABULARY

QUIET = {"progress": False}


def pairs(count=3, seed=0):
    """Of several lengths. Some begin with the same tokens as their sources."""
    generator = torch.Generator().manual_seed(seed)
    examples = []
    for index in range(count):
        base, source = torch.randint(4, VOCABULARY, (2, 4 + index % 3), generator=generator)
        source[: index % 3] = base[: index % 3]
        examples.append(iv.Example(base, {"X": source}, 4 + index % 9, base_label=20 + index % 5))
    return examples
