"""A user's function of the generated text, as a metric."""

import math
import numbers
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.data.example_batch import ExampleBatch
from intervene.data.examples import Example
from intervene.errors import InputError, JudgeError
from intervene.metrics.base import Metric
from intervene.metrics.functions import takes_arguments
from intervene.metrics.readouts import Generated, Writing
from intervene.utils.indexing import to_python, whole_number

JudgeFunction = Callable[[str, Example], Any]


class Judge(Metric):
    """Scores each example by the text that the model writes after its base.

    Pass it as `metric=`. The examples then need no label, and the result keeps the `texts`.
    Generation is greedy, and ignores the checkpoint's own settings for sampling and penalties.

    Args:
        function: Takes the new text and the `iv.Example`, and returns a number or a boolean.
        max_new_tokens: The most tokens in a text.
        name: Its key in results. The default is the function's name, or `"judge"` for a lambda.
        higher_is_better: Which cell of a grid or a sweep is the best.
        seed: With `do_sample=True`, fixes each example's random draws. They are the same in any
            batch and under any edit. Equal prompts get different ones.
        out: A JSON Lines file that keeps each text as it is written. Any later call with this file
            writes only the texts that it lacks for that model, prompt, edit and these options.
        **options: Keywords for `generate`, such as `do_sample`, `temperature` and `stop_strings`.

    Example:
        >>> refuses = iv.Judge(lambda text, example: "sorry" in text, max_new_tokens=32)
        >>> refuses.name
        'judge'
    """

    is_differentiable = False

    def __init__(
        self,
        function: JudgeFunction,
        *,
        max_new_tokens: int = 32,
        name: str | None = None,
        higher_is_better: bool = True,
        seed: int = 0,
        out: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        if not callable(function) or not takes_arguments(function, 2):
            raise InputError(
                "A Judge takes a function of the text and the example, as in "
                "iv.Judge(lambda text, example: 'sorry' in text)."
            )
        own_name = getattr(function, "__name__", "")
        self.name = name or (own_name if own_name.isidentifier() else "judge")
        self.higher_is_better = higher_is_better
        count = whole_number(max_new_tokens, "max_new_tokens", minimum=1)
        writing = Writing(count, options, whole_number(seed, "seed", minimum=0))
        self.readout = _Judged(function, writing, out)

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        return output


class _Judged(Generated):
    reads_examples = True

    def __init__(
        self, function: JudgeFunction, writing: Writing, out: str | os.PathLike[str] | None
    ) -> None:
        self._function = function
        self._writing = writing
        self.out = out

    def writing(self, batch: ExampleBatch) -> Writing:
        return self._writing

    def from_texts(self, texts: list[str], batch: ExampleBatch) -> Tensor:
        scores = []
        for text, index in zip(texts, batch.indices.tolist(), strict=True):
            where = f"{batch.data.name(index)}, whose text is {text!r:.200}"
            try:
                score = to_python(self._function(text, batch.data.examples[index]))
            except Exception as error:
                raise JudgeError(f"The judge raised {error!r} for {where}.") from error
            if not isinstance(score, numbers.Real | np.bool_) or not math.isfinite(score):
                raise JudgeError(
                    f"The judge must return a number or a boolean, not {score!r:.60}, for {where}."
                )
            scores.append(float(score))
        return torch.tensor(scores, dtype=torch.float32, device=batch.device)
