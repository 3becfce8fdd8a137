"""From a batch of examples to the logits at their labels, plainly or from a cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from intervene.alignment import Alignment
from intervene.architectures import Point
from intervene.bases import Coordinates
from intervene.das.dataset import Dataset
from intervene.edits import Swap
from intervene.engine.containers import change_output
from intervene.engine.hooks import Step, naming
from intervene.engine.network import Network
from intervene.engine.replay import Replay
from intervene.engine.run import run
from intervene.engine.unknown import require_known
from intervene.errors import InputError
from intervene.inputs import Inputs, Layout
from intervene.readings import Ints, on_device


@dataclass(frozen=True)
class Runner:
    """Runs examples.

    Attributes:
        replay: The cache to run from, or `None` for the plain path.
        trim: Whether the language head sees only the positions that have a label.
    """

    network: Network
    alignment: Alignment
    data: Dataset
    replay: Replay | None = None
    trim: bool = False

    def logits(
        self, examples: Ints, *, swap: bool = True, subspace: Coordinates | None = None
    ) -> Tensor:
        """The logits for each target of `examples`. `subspace` replaces the alignment's own."""
        rows = self.data.bases[examples]
        edits = self._swaps(examples, subspace) if swap else []
        inputs = self.replay.inputs(rows) if self.replay else self.data.table.batch(rows)
        head = self.network.architecture.language_head

        def at_labels(x: Tensor) -> Tensor:
            return x.flatten(0, 1).index_select(0, self._places(examples, inputs.layout, x))

        last = []
        if self.trim and head is not None:
            # The head's input is cut down, not the model's, so that a soft cap after it still runs.
            last.append(Step(Point(head, "input"), lambda hidden: at_labels(hidden)[None]))
        if self.replay:
            logits = require_known(_logits(self.replay.run(rows, inputs, edits, last)))
        else:
            logits = _logits(run(self.network, inputs, edits)[0])
        if last:
            return logits[0]
        if logits.shape[:1] != (len(rows),):
            raise InputError(
                f"The model gave logits {list(logits.shape)} for {len(rows)} inputs. Each "
                "example's input must be unbatched, and the output must have the batch first."
            )
        # A module that is not from transformers and gives class scores for each token is taken to
        # be a language model too.
        is_plain = (
            not self.network.architecture.is_from_transformers and self.data.labels.are_classes
        )
        if logits.ndim == 3 and (head is not None or is_plain):
            return at_labels(logits)
        if self.data.labels.counts[examples].max() > 1:
            raise InputError(
                "An answer of several tokens needs logits [batch, tokens, vocabulary], but the "
                f"model gave {list(logits.shape)}."
            )
        return logits

    def _swaps(self, examples: Ints, subspace: Coordinates | None) -> list[Swap]:
        edits = []
        batches: dict[bytes, Inputs] = {}
        for site, basis in self.alignment.items():
            for name in basis.sizes:
                rows = self.data.sources[name][examples]
                if not (used := rows >= 0).any():
                    continue
                source: object
                if self.replay:
                    source = self.replay.source(site, rows, used)
                elif (source := batches.get(rows.tobytes())) is None:
                    filled = np.where(used, rows, rows[used.argmax()])
                    source = batches[rows.tobytes()] = self.data.table.batch(filled)
                mask: Any = None if used.all() else used
                edits.append(Swap(site, source, subspace=subspace or basis[name], rows=mask))
        return edits

    def _places(self, examples: Ints, layout: Layout, x: Tensor) -> Tensor:
        """Where each target is predicted in `x`, counting over its flattened rows and tokens."""
        _, owners, steps = self.data.labels.take(examples)
        with naming("The logits"):
            last = layout.select(-1, x.shape[1], None)[0][:, 0]
        return on_device(owners * x.shape[1] + last[owners] + steps, x.device)


def _logits(output: Any) -> Tensor:
    if isinstance(logits := getattr(output, "logits", None), Tensor):
        return logits
    found: list[Tensor] = []

    def keep(x: Tensor) -> Tensor:
        found.append(x)
        return x

    with naming("The logits"):
        key = "logits" if isinstance(output, Mapping) and "logits" in output else None
        change_output(output, key, keep)
    return found[0]
