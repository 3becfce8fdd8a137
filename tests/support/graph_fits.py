"""A fit that can run as CUDA graphs."""

import torch

import intervene as iv
from tests.support import zoo

SITE = iv.Site("block_output", layer=0, token=-2)


def pairs(count=12):
    """Prompts of 9 and 10 tokens, which fall into one bucket."""
    ids = torch.randint(4, 24, (count, 2, 10), generator=torch.Generator().manual_seed(0))
    return [
        iv.Example(base[i % 2 :], {"X": source}, i % zoo.CLASSES)
        for i, (base, source) in enumerate(ids)
    ]


def start(site=SITE):
    return iv.Alignment({site: iv.Rotation(zoo.WIDTH, {"X": 2}, seed=0)})
