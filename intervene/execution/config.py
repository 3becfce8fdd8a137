"""The options that say how to run a dataset, which every analysis takes."""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypedDict

from intervene.errors import Argument, InputError
from intervene.execution.storage.budget import Budget
from intervene.execution.storage.shared_cache import Cache
from intervene.inputs.images.features import ImageFeatures
from intervene.utils.indexing import whole_number

# Work that takes no gradient holds far less than a training step, so it may take this many batches.
BATCHES_AT_ONCE = 8


class RunOptions(TypedDict, total=False):
    """The keywords of every function that runs a dataset. None changes a result, beyond rounding.

    Attributes:
        replay: Whether to use the shortcuts, as by default. `False` runs every input in full at
            every step.
        cache: Shares the frozen model's work with other calls that are given the same `iv.Cache`.
        budget: Limits the room that cached activations take. Where a batch holds gradients or
            logits for many tokens, it shrinks to fit too.
        progress: Whether to show progress bars, as by default.
    """

    replay: bool
    cache: Cache | None
    budget: Budget | None
    progress: bool


class UnknownKeywordError(InputError, TypeError):
    """A function was given a keyword that it does not have."""


def require_known(
    function: Callable[..., Any], options: Mapping[str, object], known: Collection[str]
) -> None:
    """Raise unless each of `options`, which `function` took as `**options`, is `known`."""
    for keyword in options:
        if keyword in known:
            continue
        parameters = inspect.signature(function).parameters.values()
        names = [parameter.name for parameter in parameters if parameter.name != "options"]
        names += sorted(known)
        near = difflib.get_close_matches(keyword, names, n=1)
        advice = f"Did you mean {near[0]!r}?" if near else f"It takes {', '.join(names)}."
        raise UnknownKeywordError(f"{function.__name__} has no keyword {keyword!r}. {advice}")


@dataclass(kw_only=True)
class ExecutionConfig:
    """How to run a dataset: the `RunOptions`, and what the library adds to them.

    Attributes:
        batch_size: The examples in one step.
        reads_bases: Whether the cache also holds the bases at each site, for a method to read.
        cuda_graphs: Whether to replay training passes as CUDA graphs.
        gradient: The kind that a `HookedBatch` gives: `"plain"` or `"relp"`.
        images: What the vision tower has given, for all the executors of one call.
    """

    batch_size: int
    replay: bool = True
    progress: bool = False
    cache: Cache | None = None
    budget: Budget | None = None
    reads_bases: bool = False
    cuda_graphs: bool = False
    gradient: str = "plain"
    images: ImageFeatures = field(default_factory=ImageFeatures, compare=False, repr=False)

    def __post_init__(self) -> None:
        self.batch_size = whole_number(self.batch_size, "batch_size", minimum=1)
        if self.gradient not in ("plain", "relp"):
            raise InputError(Argument("gradient", self.gradient), " must be 'plain' or 'relp'.")
        if not isinstance(self.cache, Cache | None):
            raise InputError(f"cache must be an iv.Cache(), not {self.cache!r:.80}.")
        if not isinstance(self.budget, Budget | None):
            raise InputError(f"budget must be an iv.Budget(host=2e9), not {self.budget!r:.80}.")

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        options: RunOptions,
        batch_size: int,
        known: Collection[str] = RunOptions.__optional_keys__,
    ) -> Self:
        """The settings that a user means by the `**options` of the public `function`.

        Args:
            known: All keywords that `options` may have.
        """
        require_known(function, options, known)
        return cls(
            batch_size=batch_size,
            replay=options.get("replay", True),
            progress=options.get("progress", True),
            cache=options.get("cache"),
            budget=options.get("budget"),
        )
