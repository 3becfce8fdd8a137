"""What the authors' code did during DAS that the paper does not describe."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

import intervene as iv
from recipes.monli.study import Study


def with_extra_dimensions(study: Study, layer: int, rank: int, seed: int) -> iv.Alignment:
    """A random subspace of the first token and the start of the second: 786 dimensions in BERT."""
    (site,), width = study.sites("cls", layer), study.width
    columns = width + max(1, width * 18 // 768)
    span = iv.Rotation.from_matrix(torch.eye(2 * width, columns), {"span": columns})
    two_tokens = replace(site, token=[0, 1], across="concat")
    return iv.Alignment({two_tokens: iv.Nested(span, {"lexical": rank}, seed=100 * seed)})


def train_with_dropout(model: iv.IntervenableModel, *args: Any, **options: Any) -> iv.Fit:
    """`train_das`, with the model in training mode for every base and source."""

    def to_training_mode(net: nn.Module, inputs: Any) -> None:
        net.train()  # `train_das` has set evaluation mode, and restores the mode afterwards

    with model.net.register_forward_pre_hook(to_training_mode):
        return iv.train_das(model, *args, **options, replay=False)


def train_with_weights(*args: Any, cache: iv.Cache, **options: Any) -> iv.Fit:
    """`train_iit`, which takes no cache."""
    return iv.train_iit(*args, **options)


def unfrozen(study: Study, *, embeddings: bool) -> tuple[Study, list[nn.Parameter]]:
    """`study` with a copy of the model, and the weights of that copy that are to train.

    They are the classifier and any pooler, and perhaps all that comes before the first block.
    """
    net: Any = copy.deepcopy(study.model.net)
    net.requires_grad_(True).base_model.requires_grad_(False)
    for name in ("pooler", "embeddings") if embeddings else ("pooler",):
        if (module := getattr(net.base_model, name, None)) is not None:
            module.requires_grad_(True)
    other = copy.copy(study)
    other.model = iv.IntervenableModel(net, tokenizer=study.model.tokenizer)
    other.options = other.training_options = study.options | {"cache": iv.Cache()}
    return other, [weight for weight in net.parameters() if weight.requires_grad]
