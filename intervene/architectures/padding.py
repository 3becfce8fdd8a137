"""Finding out, on a tiny batch, whether padding changes what a model gives for a row."""

import contextvars
import warnings
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from intervene.architectures.architecture import Architecture
from intervene.architectures.modes import evaluating
from intervene.inputs.collate import Collator
from intervene.inputs.layout import positions_from
from intervene.utils.tolerance import mismatch

# Where the padding of a row lies: after its tokens, or before them.
Padding = Literal["right", "left"]
IS_PROBING = contextvars.ContextVar("intervene_is_probing", default=False)

# The tiny batch has one full row of this many tokens, and a short row in these columns.
_WIDTH = 13
_COLUMNS = {"right": [0, 1, 2, 3], "left": [9, 10, 11, 12]}


def is_harmless(
    architecture: Architecture, collator: Collator, padding: Padding, with_positions: bool
) -> bool:
    """Whether a short row, padded beside a long one, gives the outputs that it gives alone.

    A model that cannot run these rows is not known to ignore padding, so the answer is then no.
    """
    net = architecture.net
    columns = _COLUMNS[padding]
    if any(getattr(part, "attention_type", None) == "block_sparse" for part in net.modules()):
        return False  # BigBird changes its kind of attention for good when it meets a short row
    pad_id, device = collator.pad_id, collator.device
    # The lowest ids are often special tokens, and the highest are often unused.
    count = collator.vocabulary_size or 4
    words = [token for token in range(count // 4, count)[: 2 * _WIDTH] if token != pad_id]
    ids = torch.tensor(np.resize(words, (2, _WIDTH)), device=device)
    mask = torch.ones_like(ids)
    mask[0] = 0
    mask[0, columns] = 1

    def outputs(ids: Tensor, mask: Tensor, with_positions: bool) -> list[Tensor]:
        kwargs = {"input_ids": ids, "attention_mask": mask}
        if with_positions:
            kwargs["position_ids"] = positions_from(mask)
        if architecture.answer_token_type is not None:
            kwargs["token_type_ids"] = torch.zeros_like(ids)
        if architecture.is_encoder_decoder:
            kwargs["decoder_input_ids"] = ids.new_full((len(ids), 1), words[0])
        args, kwargs = collator.as_arguments(kwargs)
        return _tensors_in(net(*args, **kwargs), len(ids))

    def compare() -> bool:
        IS_PROBING.set(True)
        alone = outputs(ids[:1, columns], mask[:1, columns], False)
        padded = outputs(ids.masked_fill(mask == 0, pad_id), mask, with_positions)
        return bool(alone) and not any(
            mismatch(_without_padding(actual[:1], expected, columns), expected, net)
            for actual, expected in zip(padded, alone, strict=True)
        )

    generators = [device] if device.type == "cuda" else []
    with evaluating(net), torch.no_grad(), torch.random.fork_rng(generators):
        try:
            with warnings.catch_warnings(action="ignore"):
                # In a fresh context, the edits of an open `editing` block do not apply.
                return contextvars.Context().run(compare)
        except Exception:
            return False


def _tensors_in(output: Any, rows: int) -> list[Tensor]:
    """The floating-point tensors of a model's output that have an entry for each row."""
    entries = list(output.values()) if isinstance(output, Mapping) else output
    entries = entries if isinstance(entries, list | tuple) else [entries]
    tensors = [
        entry for entry in entries if isinstance(entry, Tensor) and entry.is_floating_point()
    ]
    return [entry for entry in tensors if entry.shape[:1] == (rows,)]


def _without_padding(padded: Tensor, alone: Tensor, columns: list[int]) -> Tensor:
    for axis in range(1, alone.ndim):
        if (padded.shape[axis], alone.shape[axis]) == (_WIDTH, len(columns)):
            padded = padded.index_select(axis, torch.tensor(columns, device=padded.device))
    return padded
