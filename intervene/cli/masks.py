"""The span at which a masked language model gives its answer."""

import re
from dataclasses import replace
from typing import Any

from torch import Tensor

from intervene.errors import InputError
from intervene.example_files.reading import Pairs
from intervene.inputs.batch import Batch, as_batch

MASK = "mask"


def with_mask_spans(pairs: Pairs, tokenizer: Any) -> Pairs:
    """`pairs`, with the span `MASK` over the mask tokens of each prompt."""
    token = tokenizer.mask_token
    if token is None:
        raise InputError("The tokenizer of this masked language model has no mask token.")

    def marked(prompt: Any, who: str) -> Batch:
        batch = as_batch(prompt)
        span = None
        if isinstance(batch.inputs, Tensor):
            span = (batch.inputs == tokenizer.mask_token_id).nonzero()[:, 0].tolist() or None
        elif token in str(batch.inputs):
            span = re.compile(rf"{re.escape(token)}(?:\s*{re.escape(token)})*")
        if span is None:
            raise InputError(f"{who} has no {token}, which is this model's mask token.")
        return Batch(batch.inputs, spans={**batch.spans, MASK: span})

    examples = []
    for example in pairs.examples:
        base = marked(example.base, f"The base in {example.origin}")
        sources = {
            variable: marked(source, f"The source in {example.origin}")
            for variable, source in example.sources.items()
        }
        examples.append(replace(example, base=base, sources=sources))
    return replace(pairs, examples=examples)
