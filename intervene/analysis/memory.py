"""Keeping what an analysis holds of one batch within the budget."""

from dataclasses import replace

from intervene.execution.executor import Executor
from intervene.execution.storage.budget import Budget, MemoryTracker


def fit_batches(executor: Executor, bytes_per_example: int) -> None:
    """Lower the batch size until a batch fits the budget, or is one example."""
    config = executor.config
    limit = MemoryTracker(config.budget or Budget()).limit(executor.network.collator.device)
    size = max(1, int(min(config.batch_size, limit / bytes_per_example)))
    executor.config = replace(config, batch_size=size)
