"""A copy of a model as it was before training."""

import copy
from typing import Any

import torch
from torch import nn

from intervene.analysis.audit.audit_set import Unavailable
from intervene.analysis.audit.controls.simple import SEED_OFFSET
from intervene.architectures.network import Network
from intervene.architectures.sharding import is_shard


def untrained_copy(network: Network, seed: int) -> nn.Module:
    """The model of `network`, with every parameter drawn again."""
    net: Any = network.net
    weights = list(net.parameters())
    if not weights:
        raise Unavailable("the model has no parameters to draw again")
    if any(weight.is_meta or not weight.is_floating_point() for weight in weights):
        raise Unavailable("an offloaded or quantised model cannot be copied")
    if any(map(is_shard, weights)):
        raise Unavailable("a sharded model cannot be copied")
    cards = sorted({weight.device.index for weight in weights if weight.is_cuda})
    with torch.random.fork_rng(cards), torch.no_grad():
        torch.default_generator.manual_seed(SEED_OFFSET + seed)
        for card in cards:
            torch.cuda.default_generators[card].manual_seed(SEED_OFFSET + seed)
        try:
            untrained: nn.Module = copy.deepcopy(net)
        except (RuntimeError, TypeError) as error:
            raise Unavailable(f"the model could not be copied: {error}") from None
        _initialise(untrained)
    return untrained


def _initialise(net: nn.Module) -> None:
    """Draw every parameter as the model does when it is built."""
    from transformers import PreTrainedModel

    for module in net.modules():
        reset = getattr(module, "reset_parameters", None)
        if callable(reset):
            reset()
            continue
        # No trained value may survive, even in a module that does not say how to draw it.
        for weight in module.parameters(recurse=False):
            if weight.ndim > 1:
                weight.normal_(std=weight.shape[-1] ** -0.5)
            elif weight is getattr(module, "weight", None):  # a scale, as in a norm
                weight.fill_(1.0)
            else:
                weight.zero_()
    # Hugging Face passes over whatever it has marked as loaded or drawn.
    for part in (*net.modules(), *net.parameters()):
        vars(part).pop("_is_hf_initialized", None)
    for module in net.modules():
        if isinstance(module, PreTrainedModel):
            module.initialize_weights()
