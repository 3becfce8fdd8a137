"""Prompts, a model and sites for tests of `generate`."""

import torch

import intervene as iv
from tests.support import families, zoo
from tests.support.families import FAMILIES, places

PROMPTS, NEW = ["the cat sat on", "a dog"], 5
VECTOR = torch.linspace(-4, 4, 16)
GREEDY = {"max_new_tokens": NEW, "do_sample": False, "eos_token_id": 30, "suppress_tokens": [30, 1]}


def wrap(name="llama"):
    return iv.IntervenableModel(families.build(name), tokenizer=zoo.tokenizer())


def site(token, component="block_output", **options):
    return iv.Site(component, layer=1, token=token, **options)


def place(model, component="block_output", stack=-1):
    return places(model.net, FAMILIES[model.net.config.model_type].stacks[stack], 1)[component]
