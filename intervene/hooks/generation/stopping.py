"""Where each sequence from `generate` ends and its padding begins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class StopConditions:
    """The ways in which one call can end a row early.

    Attributes:
        tokens: The end tokens.
        strings: Says of each row whether it ends in a stop string.
        is_custom: Whether the user has stopping criteria. Those cannot be replayed afterwards.
    """

    tokens: frozenset[int]
    pad: int | None
    strings: Callable[[Tensor, Any], Tensor] | None
    is_custom: bool

    @staticmethod
    def of(option: Callable[[str], Any]) -> "StopConditions":
        """The conditions of one call, where `option(name)` gives an option of `generate`."""
        ends = option("eos_token_id")
        strings = option("stop_strings")
        tokenizer = option("tokenizer")
        return StopConditions(
            frozenset(torch.as_tensor([] if ends is None else ends).flatten().tolist()),
            option("pad_token_id"),
            _stop_criterion(tokenizer, strings) if strings and tokenizer else None,
            bool(option("stopping_criteria")),
        )

    def new_tokens(self, sequences: Tensor, start: int) -> list[list[int]]:
        """Each row from column `start`, up to and including the token that ended it."""
        ended = torch.isin(sequences, sequences.new_tensor(list(self.tokens)))
        if self.strings is not None:
            for column in range(start, sequences.shape[1]):
                ended[:, column] |= self.strings(sequences[:, : column + 1], None)
        rows = []
        for ids, flags in zip(
            sequences[:, start:].tolist(), ended[:, start:].tolist(), strict=True
        ):
            if True in flags:
                ids = ids[: flags.index(True) + 1]
            else:
                while self.is_custom and ids and ids[-1] == self.pad:
                    ids = ids[:-1]
            rows.append(ids)
        return rows


def _stop_criterion(tokenizer: Any, strings: Any) -> Callable[[Tensor, Any], Tensor]:
    """The `StopStringCriteria` of transformers, made to work on any vocabulary.

    The stock class fails on a vocabulary that cannot spell its probe text, "abcdef".
    """
    from transformers import StopStringCriteria

    prefix = tokenizer.decode(tokenizer.encode("abcdef", add_special_tokens=False))

    class Criterion(StopStringCriteria):
        @staticmethod
        def clean_tokenizer_vocab(tokenizer: Any, *_: Any, **options: Any) -> Any:
            return StopStringCriteria.clean_tokenizer_vocab(tokenizer, prefix, **options)

    return Criterion(tokenizer, strings)
