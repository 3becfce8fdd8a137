"""Letting each image pass through the vision tower once, in all the runs of one call."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from intervene.architectures.network import Network
from intervene.architectures.sharding import shard_group
from intervene.execution.config import ExecutionConfig
from intervene.execution.planner import IMAGES_ONCE
from intervene.execution.storage.budget import Budget, MemoryTracker
from intervene.execution.storage.shared_cache import Cache
from intervene.hooks.containers import logits_of
from intervene.hooks.core import forward, temporarily_set
from intervene.inputs.images.features import ENCODED, IN_USE
from intervene.inputs.tables import Table, TokenTable, has_images
from intervene.sites import Site
from intervene.utils.tolerance import mismatch

_SHARE_OF_BUDGET = 0.25


def may_reuse(network: Network, sites: Iterable[Site], config: ExecutionConfig) -> bool:
    """Whether the tower's output is the same in every run of a frozen model."""
    locate = network.architecture.locate
    return (
        config.replay
        and ENCODED in network.collator.parameters
        and all(locate(site).view.stream != "unmasked" for site in sites)
    )


@contextlib.contextmanager
def reusing(network: Network, config: ExecutionConfig, wanted: bool) -> Iterator[None]:
    """Within the block, a dataset's batches have the tower's output in place of their pixels."""
    features = config.images
    if wanted:
        limit = MemoryTracker(config.budget or Budget()).limit(network.collator.device)
        # Shards must all run the tower equally often, whatever memory each has.
        features.limit = np.inf if shard_group(network.net) else _SHARE_OF_BUDGET * limit
    is_usable = wanted and not features.objection
    with temporarily_set(IN_USE, features if is_usable else None):
        yield


def check(network: Network, table: Table, cache: Cache | None) -> None:
    """Stop the reuse, unless it gives one row the logits that its pixels give.

    With a `cache`, the features that earlier calls left there are used from here on.
    """
    features = IN_USE.get()
    if features is None or not (isinstance(table, TokenTable) and has_images(table)):
        return
    if cache is not None:
        limit, features = features.limit, cache._contents(network, table).images
        features.limit = limit
        IN_USE.set(None if features.objection else features)
    if features.objection is not None:
        return
    rows = [row for row in table.rows if row.images]
    one = replace(table, rows=[min(rows, key=len)])
    with temporarily_set(IN_USE, None):
        expected = logits_of(forward(network.net, one.batch(np.zeros(1, int)), []))[:, -1]
    features.objection = _objection(network, one, expected)
    if features.objection:
        logging.getLogger("intervene").warning(
            "Running without the shortcut %s: %s", IMAGES_ONCE, features.objection
        )
        IN_USE.set(None)


def _objection(network: Network, one: TokenTable, expected: Tensor) -> str:
    try:
        twice = logits_of(forward(network.net, one.batch(np.zeros(2, int)), []))[:, -1]
    except Exception as error:  # the model runs on the pixels, so the reuse is the cause
        return f"it raised {type(error).__name__}: {error}"
    return "it changes the logits" if mismatch(twice[1:], expected, network.net) else ""
