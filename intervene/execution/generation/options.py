"""The options of `generate` on a dataset, chosen so that no text depends on its batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.architectures.network import Network
from intervene.errors import InputError, suggest
from intervene.inputs.conversations import template_reads
from intervene.inputs.row_keys import RowKey
from intervene.metrics.readouts import Writing

# Generation takes only these settings from a checkpoint's generation_config.
_KEPT_SETTINGS = (
    "bos_token_id eos_token_id pad_token_id decoder_start_token_id forced_bos_token_id use_cache "
    "cache_implementation cache_config transformers_version _from_model_config"
).split()
# Each option of sampling with its class in transformers, in the order in which they apply.
_WARPERS = {
    "temperature": "TemperatureLogitsWarper",
    "top_k": "TopKLogitsWarper",
    "top_p": "TopPLogitsWarper",
    "min_p": "MinPLogitsWarper",
    "typical_p": "TypicalLogitsWarper",
    "epsilon_cutoff": "EpsilonLogitsWarper",
    "eta_cutoff": "EtaLogitsWarper",
}
# Any other option may read the prompt's ids, as repetition_penalty does, or want its own cache.
_PLAIN = {
    *_WARPERS,
    "do_sample",
    "stop_strings",
    "eos_token_id",
    "min_new_tokens",
    "suppress_tokens",
}
_OF_THE_CALL = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
_REFUSED = {
    "num_return_sequences": "Repeat each example instead: equal prompts get different samples.",
    "max_length": "Use max_new_tokens.",
    "max_time": "Use max_new_tokens.",
    "top_h": "Use top_k, top_p or min_p.",
}


def is_plain(writing: Writing) -> bool:
    """Whether the options are known to work with padding, and with a cache that is partly full."""
    return writing.options.keys() <= _PLAIN


def require_usable(network: Network, writing: Writing) -> None:
    """Raise for an option that `generate` lacks, or that would not give one text a prompt."""
    from transformers import GenerationConfig

    options = writing.options
    known = [*vars(GenerationConfig()), *_OF_THE_CALL]
    for name in options:
        if name in _REFUSED:
            raise InputError(f"A Judge does not take {name}. {_REFUSED[name]}")
        if name not in known and template_reads(network.collator.tokenizer, name):
            raise InputError(
                f"{name} is an option of the chat template. Give it to the model: "
                f"iv.IntervenableModel(net, tokenizer=tok, chat_options={{{name!r}: ...}})."
            )
        if name not in known:
            raise InputError(f"generate has no option {name!r}. {suggest(name, known)}")
        if name in _WARPERS and not options.get("do_sample"):
            raise InputError(f"{name} has no effect without do_sample=True.")
    if options.get("do_sample") and options.get("num_beams", 1) > 1:
        raise InputError("A Judge takes do_sample or num_beams, not both.")


def options_for(network: Network, writing: Writing, row_keys: Sequence[RowKey]) -> dict[str, Any]:
    """The keywords of `generate` for the rows with those keys."""
    options = _greedy(network) | {"pad_token_id": network.collator.pad_id}
    options |= {name: value for name, value in writing.options.items() if name not in _WARPERS}
    if options.get("do_sample"):
        own = writing.options.get("logits_processor") or ()
        processors = [*own, _Sampler(writing, row_keys)]
        options |= {"do_sample": False, "logits_processor": processors}
    return options | {"max_new_tokens": writing.new_tokens}


def _greedy(network: Network) -> dict[str, Any]:
    """Options that undo whatever else the checkpoint asks for, such as sampling or banned words."""
    config: Any = getattr(network.architecture.core, "generation_config", None)
    if config is None:
        return {}
    defaults = vars(type(config)())
    changed = config.to_diff_dict().keys() & defaults.keys()
    options = {name: defaults[name] for name in changed if name not in _KEPT_SETTINGS}
    return options | {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}


class _Sampler:
    """Adds Gumbel noise to the logits, so that the largest is a sample from their softmax.

    Each row has a generator of its own.
    """

    def __init__(self, writing: Writing, row_keys: Sequence[RowKey]) -> None:
        import transformers

        self._generators = [np.random.default_rng([writing.seed, *key]) for key in row_keys]
        self._warpers = []
        for name, class_name in _WARPERS.items():
            if value := writing.options.get(name):
                value = value if name == "top_k" else float(value)
                self._warpers.append(getattr(transformers, class_name)(value))
            elif name == "temperature" and value is not None:
                raise InputError("temperature must be above 0. For greedy text, drop do_sample.")

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        for warper in self._warpers:
            scores = warper(input_ids, scores)
        draws = [generator.standard_exponential(scores.shape[1]) for generator in self._generators]
        return scores - torch.from_numpy(np.stack(draws)).log().to(scores)
