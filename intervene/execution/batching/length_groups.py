"""How far to pad a batch: on a CPU as little as possible, and on a GPU to few distinct lengths.

For a model whose output padding would change, there is none.
"""

import numpy as np
import torch

from intervene.architectures.network import Network
from intervene.data.dataset import EncodedDataset
from intervene.utils.activations import Ints


def sees_padding(network: Network, data: EncodedDataset) -> bool:
    """Whether a row of `data` could give another result beside a longer one than alone."""
    return bool(np.ptp(data.lengths)) and not network.ignores_padding(int(data.lengths.max()))


def with_equal(*measures: Ints) -> list[Ints]:
    """The places, in groups within which each of `measures` has one value."""
    _, groups = np.unique(np.stack(measures), axis=1, return_inverse=True)
    groups = groups.ravel()
    return np.split(groups.argsort(kind="stable"), np.bincount(groups).cumsum()[:-1])


def pass_cost(device: torch.device) -> int:
    """About how many more tokens cost as much as one more pass.

    A CPU then reads the weights again, and a GPU waits while the host launches the kernels.
    """
    return 96 if device.type == "cpu" else 2048


def bucket(length: int) -> int:
    """The next of 0, 1, ..., 8, 10, 12, 14, 16, 20, 24, ...: under a quarter more than `length`."""
    step = 1 << max(0, length.bit_length() - 3)
    return -(-length // step) * step


def by_length(lengths: Ints, cost_of_pass: int) -> list[Ints]:
    """The places of `lengths`, in the groups for which padded passes cost least."""
    sizes, counts = np.unique(lengths, return_counts=True)
    below = np.concatenate([[0], counts.cumsum()])
    # cost[j] is the least for the j smallest sizes, with a last group that starts at first[j].
    cost, first = np.zeros(len(below)), np.zeros(len(below), dtype=np.int64)
    for j in range(1, len(below)):
        options = cost[:j] + (below[j] - below[:j]) * sizes[j - 1] + cost_of_pass
        cost[j], first[j] = options.min(), options.argmin()
    groups, j = [], len(sizes)
    while j:
        groups.append(((sizes[first[j]] <= lengths) & (lengths <= sizes[j - 1])).nonzero()[0])
        j = int(first[j])
    return groups
