"""From a batch of examples to the logits at their labels, plainly or from a cache."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.alignment import Alignment
from intervene.architectures import Point
from intervene.bases import Coordinates
from intervene.bases.basis import bind_all
from intervene.das.dataset import Dataset
from intervene.das.grouping import by_length
from intervene.edits import Swap
from intervene.engine.containers import logits_of
from intervene.engine.hooks import Step, naming
from intervene.engine.network import Network
from intervene.engine.replay import Replay
from intervene.engine.run import run
from intervene.engine.unknown import require_known
from intervene.errors import InputError
from intervene.inputs import Inputs, Layout
from intervene.inputs.tables import TokenTable
from intervene.readings import Ints, on_device
from intervene.sites import Site

# A variable at one of its sites, with its coordinates there.
_Slot = tuple[Site, str, Coordinates | None]


@dataclass(frozen=True)
class Runner:
    """Runs examples.

    Attributes:
        replay: The cache to run from, or `None` for the plain path.
        trim: Whether the model's last part sees only the positions that lead to a label.
        unedited: Where to keep a classifier's logits with no swap, by their input's tokens.
    """

    network: Network
    alignment: Alignment
    data: Dataset
    replay: Replay | None = None
    trim: bool = False
    unedited: dict[Hashable, Tensor] | None = None

    def logits(
        self, examples: Ints, *, swap: bool = True, subspace: Coordinates | None = None
    ) -> Tensor:
        """The logits for each target of `examples`. `subspace` replaces the alignment's own."""
        if swap:
            parts = [
                (site, name, basis[name])
                for site, basis in self.alignment.items()
                for name in basis.sizes
            ]
            bound = bind_all(subspace or own for _, _, own in parts)
            return self._grouped(examples, [(*p[:2], b) for p, b in zip(parts, bound, strict=True)])
        known, table = self.unedited, self.data.table
        if known is None or not isinstance(table, TokenTable):
            return self._grouped(examples, [])
        keys = [table.rows[row].tokens for row in self.data.bases[examples]]
        if new := {key: i for key, i in zip(keys, examples, strict=True) if key not in known}:
            known.update(zip(new, self._grouped(np.array([*new.values()]), []), strict=True))
        return torch.stack([known[key] for key in keys])

    def _grouped(self, examples: Ints, slots: Sequence[_Slot]) -> Tensor:
        """Run examples of like length together, where padding would cost more than that does."""
        architecture = self.network.architecture
        if not (
            self.replay
            and architecture.hides_padding
            and (architecture.classifies or architecture.language_head is not None)
            and self.network.feeder.device.type == "cpu"
        ):
            return self._pass(examples, slots)
        groups = by_length(self.replay.lengths(self.data.bases[examples]))
        if len(groups) == 1:
            return self._pass(examples, slots)
        logits = torch.cat([self._pass(examples[group], slots) for group in groups])
        order = np.concatenate(groups)
        owners = np.repeat(order, self.data.labels.counts[examples[order]])
        return logits[on_device(owners.argsort(kind="stable"), logits.device)]

    def _pass(self, examples: Ints, slots: Sequence[_Slot]) -> Tensor:
        rows = self.data.bases[examples]
        edits = self._swaps(examples, slots)
        inputs = self.replay.inputs(rows) if self.replay else self.data.table.batch(rows)
        head = self.network.architecture.language_head

        def at_labels(x: Tensor) -> Tensor:
            return x.flatten(0, 1).index_select(0, self._places(examples, inputs.layout, x))

        last = []
        if self.trim and head is not None:
            # The head's input is cut down, not the model's, so that a soft cap after it still runs.
            last.append(Step(Point(head, "input"), lambda hidden: at_labels(hidden)[None]))
        elif self.trim:
            points = self.network.architecture.first_token_points(self.alignment.sites)
            last += [Step(point, lambda hidden: hidden[:, :1]) for point in points]
        if self.replay:
            logits = require_known(logits_of(self.replay.run(rows, inputs, edits, last)))
        else:
            logits = logits_of(run(self.network, inputs, edits)[0])
        if last and head is not None:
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

    def _swaps(self, examples: Ints, slots: Sequence[_Slot]) -> list[Swap]:
        edits = []
        batches: dict[bytes, Inputs] = {}
        for site, name, subspace in slots:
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
            edits.append(Swap(site, source, subspace=subspace, rows=mask))
        return edits

    def _places(self, examples: Ints, layout: Layout, x: Tensor) -> Tensor:
        """Where each target is predicted in `x`, counting over its flattened rows and tokens."""
        _, owners, steps = self.data.labels.take(examples)
        with naming("The logits"):
            last = layout.of(self.network.architecture.output_stream).select(-1, x.shape[1], None)[
                0
            ][:, 0]
        return on_device(owners * x.shape[1] + last[owners] + steps, x.device)
