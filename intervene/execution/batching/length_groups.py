"""How far to pad a batch: on a CPU as little as possible, and on a GPU to few distinct lengths.

A batch is not padded at all if padding would change the model's output.
"""

import math
from collections.abc import Iterable

import numpy as np

from intervene.architectures.network import Network
from intervene.data.dataset import EncodedDataset
from intervene.utils.activations import Ints


def sees_padding(network: Network, data: EncodedDataset) -> bool:
    """Whether a row of `data` could give another result beside a longer one than alone."""
    return bool(np.ptp(data.lengths)) and not network.ignores_padding(int(data.lengths.max()))


def groups_with_equal(*quantities: Ints) -> list[Ints]:
    """The places, in groups within which each of `quantities` has one value."""
    _, group_numbers = np.unique(np.stack(quantities), axis=1, return_inverse=True)
    group_numbers = group_numbers.ravel()
    group_ends = np.bincount(group_numbers).cumsum()
    return np.split(group_numbers.argsort(kind="stable"), group_ends[:-1])


def in_batches(groups: Iterable[Ints], size: int) -> list[Ints]:
    """Each of `groups`, cut into batches of at most `size`."""
    batches = []
    for group in groups:
        batches += [group[start : start + size] for start in range(0, len(group), size)]
    return batches


def pass_cost(network: Network) -> int:
    """About how many more tokens cost as much as one more pass.

    A CPU then reads the weights again, and a GPU waits while the host launches the kernels.
    Loading or gathering the weights costs more than either.
    """
    if network.fetches_weights:
        return 16_384
    return 96 if network.collator.device.type == "cpu" else 2048


def bucket(length: int) -> int:
    """The next of 0, 1, ..., 8, 10, 12, 14, 16, 20, 24, ...: under a quarter more than `length`."""
    step: int = 2 ** max(0, length.bit_length() - 3)
    return math.ceil(length / step) * step


def by_length(lengths: Ints, cost_of_pass: int) -> list[Ints]:
    """The places of `lengths`, in the groups for which padded passes cost least."""
    sizes, counts = np.unique(lengths, return_counts=True)
    rows_below = np.concatenate([[0], counts.cumsum()])
    # For the `stop` smallest sizes, `cost[stop]` is the least cost, and the last group of that
    # solution begins with the size at `last_start[stop]`.
    cost = np.zeros(len(rows_below))
    last_start = np.zeros(len(rows_below), dtype=np.int64)
    for stop in range(1, len(rows_below)):
        rows_in_last = rows_below[stop] - rows_below[:stop]
        options = cost[:stop] + rows_in_last * sizes[stop - 1] + cost_of_pass
        cost[stop] = options.min()
        last_start[stop] = options.argmin()
    groups = []
    stop = len(sizes)
    while stop:
        start = int(last_start[stop])
        is_member = (sizes[start] <= lengths) & (lengths <= sizes[stop - 1])
        groups.append(is_member.nonzero()[0])
        stop = start
    return groups
