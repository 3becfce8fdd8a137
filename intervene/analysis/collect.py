"""The model's own activations over a dataset."""

import math
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from intervene.analysis.mean_ablation import for_examples
from intervene.architectures.network import network_of
from intervene.data.unbatched import as_examples
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.execution.executor import Executor
from intervene.execution.storage.budget import HOST, Budget, MemoryTracker, OverBudget
from intervene.hooks.freezing import evaluating
from intervene.inputs.layout import positions
from intervene.inputs.tables import TokenTable
from intervene.interventions.intervention import Edits, Intervention
from intervene.model import IntervenableModel, as_read, checked_reads
from intervene.sites import Location, Site
from intervene.utils.activations import Activations, Ints

_BYTES_AT_ONCE = 2**24


def collect(
    model: IntervenableModel,
    inputs: Any,
    read: Mapping[str, Site],
    *,
    edits: Edits | None = None,
    batch_size: int = 32,
    **options: Unpack[RunOptions],
) -> dict[str, Tensor]:
    """Read activations over a whole dataset, as for a probe or a plot.

    Each distinct input runs once, in evaluation mode, and only as far as the last site. A result
    that does not fit the budget's main memory is backed by a temporary file.

    Args:
        model: The wrapped model.
        inputs: A list of unbatched inputs, a list of `iv.Example`, or one batch of any size.
        read: The sites to read, by name.
        edits: Edits or an intervention to run under, as for `evaluate`. Reads see edited values.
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
    sites, network = list(read.values()), network_of(model)
    blank: dict[str, Any] = {"label": 0, "base_label": None, "choices": None}
    examples = [replace(example, **blank) for example in as_examples(network, inputs)]
    intervention = (
        Intervention() if edits is None else for_examples(model, edits, "edits", examples, config)
    )
    groups = [tuple(Location(site) for site in sites), intervention.locations]
    swaps = any(location.variable for location in intervention.locations)
    memory = MemoryTracker(config.budget or Budget())
    results: dict[str, Tensor] = {}
    splits = {"inputs": examples}
    with (
        Executor.open(network, splits, groups, config, with_sources=swaps) as executor,
        evaluating(intervention),
    ):
        data = executor.data
        batches = _unedited(executor, sites)
        if intervention.locations:
            batches = executor.read_edited(sites, intervention, "collecting", np.arange(len(data)))
        for places, activations in batches:
            for (name, site), at_site in zip(read.items(), activations, strict=True):
                values = as_read(site, at_site)[0].cpu()
                if name not in results:
                    shape = [len(data), *values.shape[1:]]
                    if values.ndim == 3 and site.across == "each":
                        shape[1] = max(shape[1], _most_tokens(executor, site))
                    results[name] = _zeros(shape, values.dtype, memory, name)
                if values.shape[-1] != results[name].shape[-1]:
                    raise InputError(f"The width at {site} differs between inputs. Set pad_to=.")
                results[name][torch.from_numpy(places), : values.shape[1]] = values
    return results


def _unedited(executor: Executor, sites: list[Site]) -> Iterator[tuple[Ints, list[Activations]]]:
    """Yields some examples and their activations. Each distinct input runs once."""
    data = executor.data
    longest_first = np.argsort(-data.lengths, kind="stable")
    by_row = np.argsort(data.bases, kind="stable")
    owners = np.split(by_row, np.bincount(data.bases).cumsum())
    for rows, by_site in executor.read(sites, longest_first, title="collecting"):
        repeated = np.repeat(np.arange(len(rows)), [len(owners[row]) for row in rows])
        examples = np.concatenate([owners[row] for row in rows])
        yield (
            examples,
            [
                replace(read, values=read.values[repeated], counts=read.counts[repeated])
                for read in by_site
            ],
        )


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
