"""How much memory training needs on each device, worked out from shapes before it begins."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from intervene.architectures.network import Network
from intervene.architectures.sharding import is_tensor_parallel, own_part, whole_bytes
from intervene.data.dataset import EncodedDataset
from intervene.errors import Argument, InputError, PythonOnly
from intervene.execution.storage.budget import free_bytes, in_units
from intervene.inputs.tables import TokenTable
from intervene.sites import Locations

ByDevice = Counter[torch.device]
# A shared pass has at most this many tokens. More would take memory, and gain no speed.
SHARED_TOKENS = 2048


def weight_bytes(network: Network) -> ByDevice:
    """Those that this process holds, with one block's if each is fetched when it runs."""
    held: ByDevice = Counter()
    for weight in map(own_part, network.net.parameters()):
        if not weight.is_meta:
            held[weight.device] += weight.nbytes
    blocks = network.architecture.blocks
    if network.fetches_weights and blocks:
        held[network.collator.device] += max(whole_bytes(block) for block in blocks)
    return held


def bytes_per_token(network: Network, first_layer: int = 0) -> ByDevice:
    """About what autograd keeps of one token, in the blocks from `first_layer` on.

    That is the output of each linear layer, which is a little less than the truth. The experts of
    a mixture are left out, as a token meets only a few.
    """
    kept: ByDevice = Counter()
    is_divided = is_tensor_parallel(network.net)
    for block in network.architecture.blocks[first_layer:]:
        for path, module in block.named_modules():
            layer: Any = module
            outputs = getattr(layer, "out_features", getattr(layer, "nf", 0))
            weight = getattr(layer, "weight", None)
            if "experts." in path or not (outputs and isinstance(weight, Tensor)):
                continue
            if is_divided and isinstance(layer, nn.Linear):
                outputs = len(own_part(weight))
            device = network.collator.device if weight.is_meta else weight.device
            kept[device] += outputs * max(2, weight.element_size())
    return kept


def step_bytes(
    network: Network,
    data: EncodedDataset,
    groups: Sequence[Locations],
    batch_size: int,
    *,
    reuses_prefix: bool,
) -> ByDevice:
    """What the largest step keeps for its backward pass, when each of `groups` is trained."""
    examples = data.splits.get("train", np.arange(len(data)))
    if not isinstance(data.table, TokenTable):
        return Counter()
    rows = min(batch_size, len(examples))
    by_layer: dict[int, ByDevice] = {}
    largest: ByDevice = Counter()
    together: ByDevice = Counter()
    for group in filter(None, groups):
        layer = min(_first_layer_after(network, group))
        if layer not in by_layer:
            by_layer[layer] = bytes_per_token(network, layer)
        lengths = data.lengths[data.bases[examples]]
        if reuses_prefix:
            lengths = lengths - data.starts(group, examples)
        # A batch is padded to its longest row, and most batches have one of about this length.
        tokens = rows * int(np.quantile(lengths, 1 - 1 / rows, method="lower"))
        alone = Counter({device: tokens * size for device, size in by_layer[layer].items()})
        largest |= alone
        together += alone
    if by_layer:
        earliest = by_layer[min(by_layer)]
        together &= Counter({device: SHARED_TOKENS * size for device, size in earliest.items()})
    return largest | together


def require_room(step: ByDevice, batch_size: int, cached: ByDevice) -> None:
    """Raise if a step cannot fit in what is free, and say what would."""
    for device, size in step.items():
        free = free_bytes(device)
        if size <= free:
            continue
        advice: list[object] = []
        if rows := int(batch_size * free / size):
            advice += ["Use ", Argument("batch_size", rows), " or less. "]
        if size <= free + cached[device]:
            advice.append(PythonOnly("A lower budget= would leave room too. "))
        raise InputError(
            f"A training step needs {in_units(size)} on {device} beside the model, and "
            f"{in_units(free)} is free. ",
            *advice,
            "A later layer or token needs less, as does a model in 16 bits or in more shards.",
        )


def _first_layer_after(network: Network, group: Locations) -> Iterable[int]:
    """For each site, the first block that lies wholly after it. A site in no block has none."""
    blocks = network.architecture.blocks
    for site in (location.site for location in group):
        if site.component == "embedding_output":
            yield 0
        else:
            block = network.architecture.last_block_of([network.architecture.locate(site)])
            yield len(blocks) if block is None else blocks.index(block) + 1
