"""The model's own activations over a dataset."""

import math
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from intervene.architectures.network import network_of
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.execution.executor import Executor, without_labels
from intervene.execution.storage.budget import HOST, Budget, MemoryTracker, OverBudget
from intervene.inputs.batch import Batch, as_batch, as_entry, spans_by_row
from intervene.inputs.layout import positions
from intervene.inputs.tables import TokenTable
from intervene.model import IntervenableModel, as_read, checked_reads
from intervene.sites import Location, Site

_BYTES_AT_ONCE = 2**24


def collect(
    model: IntervenableModel,
    inputs: Any,
    read: Mapping[str, Site],
    *,
    batch_size: int = 32,
    **options: Unpack[RunOptions],
) -> dict[str, Tensor]:
    """Read activations over a whole dataset, as for a probe or a plot.

    Each distinct input runs once, in evaluation mode, and only as far as the last site. A result
    that does not fit the budget's main memory is backed by a temporary file.

    Args:
        model: The wrapped model.
        inputs: A list of unbatched inputs, as in an `Example`, or one batch of any size.
        read: The sites to read, by name.
        batch_size: The number of inputs in one pass.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        For each name, `[inputs, tokens, width]` on the CPU, or `[inputs, width]` where there is no
        token axis. An input that selects fewer tokens than another ends in zeros.

    Example:
        >>> model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.ReLU()))
        >>> inputs = torch.tensor([[1.0], [-2.0]])
        >>> iv.collect(model, inputs, {"h": iv.Site.module("0")}, progress=False)
        {'h': tensor([[1.],
                [0.]])}
    """
    # One run of each input leaves nothing for a shortcut to save.
    config = replace(ExecutionConfig.of(collect, options, batch_size), replay=False)
    read = checked_reads(read)
    if not read:
        raise InputError("read must name at least one site, as in {'h': site}.")
    sites, splits = list(read.values()), {"inputs": without_labels(unbatched(inputs))}
    locations = tuple(Location(site) for site in sites)
    memory = MemoryTracker(config.budget or Budget())
    results: dict[str, Tensor] = {}
    with Executor.open(network_of(model), splits, [locations], config) as executor:
        data = executor.data
        longest_first = np.argsort(-data.lengths, kind="stable")
        by_row = np.argsort(data.bases, kind="stable")
        owners = np.split(by_row, np.bincount(data.bases).cumsum())
        for rows, activations in executor.read(sites, longest_first, title="collecting"):
            places = torch.from_numpy(np.concatenate([owners[row] for row in rows]))
            repeats = torch.tensor([len(owners[row]) for row in rows])
            for (name, site), at_site in zip(read.items(), activations, strict=True):
                values = as_read(site, at_site)[0].cpu().repeat_interleave(repeats, 0)
                if name not in results:
                    shape = [len(data), *values.shape[1:]]
                    if values.ndim == 3 and site.across == "each":
                        shape[1] = max(shape[1], _most_tokens(executor, site))
                    results[name] = _zeros(shape, values.dtype, memory, name)
                if values.shape[-1] != results[name].shape[-1]:
                    raise InputError(f"The width at {site} differs between inputs. Set pad_to=.")
                results[name][places, : values.shape[1]] = values
    return results


def unbatched(inputs: Any) -> list[Any]:
    """Each of a list of inputs, or each row of a batch."""
    batch = Batch(inputs) if isinstance(inputs, list) else as_batch(inputs)
    items: Any = batch.inputs
    if isinstance(items, Mapping):
        items = [dict(zip(items, row, strict=True)) for row in zip(*items.values(), strict=True)]
    rows = [] if isinstance(items, str) or not isinstance(items, Iterable) else list(items)
    if not rows:
        raise InputError("inputs must be a non-empty list of inputs. For one text, pass [text].")
    if isinstance(rows[0], Example):
        raise InputError("inputs holds examples. Pass [example.base for example in examples].")
    if not batch.spans:
        return rows
    spans = spans_by_row(batch.spans, len(rows))
    by_row = [{name: as_entry(span) for name, span in row.items()} for row in spans]
    return [Batch(item, spans=row_spans) for item, row_spans in zip(rows, by_row, strict=True)]


def _most_tokens(executor: Executor, site: Site) -> int:
    """The most that a span selects. Other selections are longest in the longest input."""
    table = executor.data.table
    if not isinstance(site.token, str) or not isinstance(table, TokenTable):
        return 0
    return max(len(positions(site.token, row.length, row.spans, "")) for row in table.rows)


def _zeros(shape: list[int], dtype: torch.dtype, memory: MemoryTracker, name: str) -> Tensor:
    count = math.prod(shape)
    try:
        if memory.reserve(HOST, count * dtype.itemsize) is not None:
            return torch.zeros(shape, dtype=dtype)
    except OverBudget:
        raise InputError(
            f"{name!r} would take {count * dtype.itemsize / 1e6:.4g} MB, which is over the budget "
            "in memory and on disk. Select fewer tokens or inputs, or raise the budget."
        ) from None
    size = count * dtype.itemsize
    try:
        with tempfile.TemporaryFile(dir=memory.folder) as file:  # the mapping outlives it
            # Writing takes the room now. In a sparse file, a full disk would kill the process.
            for start in range(0, size, _BYTES_AT_ONCE):
                file.write(bytes(min(_BYTES_AT_ONCE, size - start)))
            file.flush()
            raw = np.memmap(file, dtype=np.uint8, mode="r+", shape=size)
    except OSError as error:
        raise InputError(
            f"{name!r} needs {size / 1e6:.4g} MB in {memory.folder}: {error}. Free some room, or "
            "choose another folder with budget=iv.Budget(folder=...)."
        ) from None
    return torch.from_numpy(raw).view(dtype).view(shape)
