"""The keys and values of a batch's prompts, which all edits share up to their first token."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from intervene.architectures import HookPoint
from intervene.architectures.modifications import modifications
from intervene.architectures.network import Network
from intervene.architectures.sharding import from_shards
from intervene.execution.shortcuts.reuse_prefix import why_no_reuse
from intervene.execution.storage.prefix_kv import cache_keyword
from intervene.hooks.core import Hook, forward, unchanged
from intervene.hooks.generation.context import Prefilled, generate
from intervene.inputs import Inputs
from intervene.inputs.layout import Layout, positions_from
from intervene.utils.tolerance import mismatch


class PromptCache:
    """The unedited run of some left-padded prompts, but for their last token."""

    def __init__(self, network: Network, prompts: Inputs) -> None:
        from transformers import DynamicCache

        self._keyword = cache_keyword(network.collator) or ""
        self._cache = DynamicCache()
        kwargs: dict[str, Any] = {name: ids[:, :-1] for name, ids in prompts.kwargs.items()}
        if "position_ids" in network.collator.parameters:
            kwargs.setdefault("position_ids", positions_from(kwargs["attention_mask"]))
        kwargs |= {self._keyword: self._cache, "use_cache": True}
        end = Hook(HookPoint(network.architecture.blocks[-1], "output"), unchanged)
        forward(
            network.net, Inputs((), kwargs, Layout(prompts.layout.size)), [end], stop_early=True
        )

    def first(self, columns: int) -> Prefilled:
        """A copy of that many columns, for one call of `generate` to go on from."""
        from transformers import DynamicCache

        copy = DynamicCache()
        layers: list[Any] = self._cache.layers
        for number, layer in enumerate(layers):
            copy.update(layer.keys[:, :, :columns], layer.values[:, :, :columns], number)
        return Prefilled(self._keyword, copy, columns)


def objection(network: Network, sample: Inputs, options: dict[str, Any]) -> str | None:
    """Why `generate` cannot go on from a `PromptCache`, if so. It is tried on `sample`."""
    architecture = network.architecture
    if not (architecture.is_causal and architecture.blocks and cache_keyword(network.collator)):
        return "the model is not a causal transformer with a cache of keys and values"
    if modification := next(modifications(network.net), None):
        return modification.description
    if architecture.static_rope_length < np.inf:
        return "this model's rotary angles depend on the length of the text"
    if reason := why_no_reuse(network):
        return reason
    options = options | {
        "max_new_tokens": 1,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    inputs = replace(sample, kwargs={**sample.kwargs, **options})

    def logits(prefilled: Prefilled | None) -> Tensor:
        output, _ = generate(network, inputs, [], [], {}, prefilled=prefilled)
        first_step: Tensor = output.logits[0]
        return first_step

    expected = logits(None)
    try:
        prefilled = PromptCache(network, sample).first((sample.layout.length or 0) - 1)
        problem = mismatch(logits(prefilled), expected, network.net)
    except Exception as error:  # The model generates without this cache, so that is the cause.
        problem = f"it raised {type(error).__name__}: {error}"
    return next(filter(None, from_shards(network.net, problem)), None)
