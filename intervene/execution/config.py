"""The arguments that say how to run a dataset, which many public functions share."""

from dataclasses import dataclass

from intervene.errors import InputError
from intervene.execution.storage.budget import Budget
from intervene.execution.storage.shared_cache import Cache
from intervene.utils.indexing import whole_number

# Work that takes no gradient holds far less than a training step, so it may take this many batches.
BATCHES_AT_ONCE = 8


@dataclass
class ExecutionConfig:
    """How to run a dataset. None of it changes a result, beyond rounding.

    Attributes:
        batch_size: The examples in one step.
        replay: Whether to use shortcuts. Without them, every input runs in full at every step.
        progress: Whether to show progress bars.
        cache: Shares the frozen model's work with other calls.
        budget: Limits the room that cached activations take.
        reads_bases: Whether the cache also holds the bases at each site, for a method to read.
        cuda_graphs: Whether to replay training passes as CUDA graphs.
    """

    batch_size: int
    replay: bool = True
    progress: bool = False
    cache: Cache | None = None
    budget: Budget | None = None
    reads_bases: bool = False
    cuda_graphs: bool = False

    def __post_init__(self) -> None:
        self.batch_size = whole_number(self.batch_size, "batch_size", minimum=1)
        if not isinstance(self.cache, Cache | None):
            raise InputError(f"cache must be an iv.Cache(), not {self.cache!r:.80}.")
        if not isinstance(self.budget, Budget | None):
            raise InputError(f"budget must be an iv.Budget(host=2e9), not {self.budget!r:.80}.")
