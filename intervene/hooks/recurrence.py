"""The state of a recurrent layer after one token, which the model shows only in its cache.

Each row's mixer is run as far as that token with a cache of its own, and goes on from the edit.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from intervene.architectures import HookPoint
from intervene.errors import SiteError, error_context
from intervene.hooks.containers import change_output, tensor_in
from intervene.hooks.experts import Visit
from intervene.hooks.monkeypatch import Override
from intervene.inputs import Layout
from intervene.inputs.arguments import by_name, own_parameters


def on_recurrence(
    config: Any,
    current_layout: Callable[[], Layout | None],
    points: Sequence[HookPoint],
    visit: Visit,
    original: Override,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """A mixer's `forward`, with the hooks at `points`."""
    module: Any = points[0].module
    named = by_name(own_parameters(module), args, kwargs)
    hidden, cache, layout = named["hidden_states"], named.get("cache"), current_layout()
    is_later_step = cache is not None and cache.has_previous_state(module.layer_idx)
    output = original(*args, **kwargs)
    if is_later_step:
        return output
    if layout is None or layout.size != len(hidden):
        raise SiteError(f"{points[0].label}: a state needs the rows of the input, and no beams.")

    runs: dict[Any, list[_Row]] = {}
    for point in {point.key: point for point in points}.values():
        with error_context(point.label):
            columns, counts = layout.select(
                point.view.token, layout.length or hidden.shape[1], None
            )
            if (counts != 1).any():
                raise SiteError("a recurrent state is that after one token. Select just one.")
        starts = [row[0] for row in layout.columns] if layout.columns else [0] * len(hidden)
        runs[point.key] = [
            _Row(config, module.layer_idx, original, hidden[row, None], starts[row], int(column))
            for row, (column,) in enumerate(columns)
        ]
    before = {key: torch.cat([row.state.flatten(1) for row in rows]) for key, rows in runs.items()}
    after = visit("state", before)
    if all(after[key] is before[key] for key in runs):
        return output
    keys = _edited_keys(before, after)
    rows = [runs[key][row] for row, key in enumerate(keys)]
    states = torch.stack([after[key][row] for row, key in enumerate(keys)])
    output = change_output(output, None, partial(_finished, rows, states))
    if cache is not None:  # generation goes on from here
        last_states = torch.cat([row.state for row in rows]).detach()
        cache.layers[module.layer_idx].recurrent_states[0].copy_(last_states)
    return output


def _edited_keys(before: Mapping[Any, Tensor], after: Mapping[Any, Tensor]) -> list[Any]:
    """For each row, the key of the one token at which its state was edited."""
    keys = list(before)
    differs = torch.stack([(after[key] != before[key]).any(1) for key in keys])
    # A read or a gradient at one token would miss an edit at an earlier one.
    is_clear = all(after[key] is not before[key] and not after[key].requires_grad for key in keys)
    if len(keys) > 1 and not (is_clear and differs.sum(0).max() <= 1):
        raise SiteError("A layer's recurrent state can be edited at only one token in a pass.")
    return [keys[place] for place in differs.int().argmax(0).tolist()]


def _finished(rows: Sequence["_Row"], states: Tensor, unedited: Tensor) -> Tensor:
    return torch.cat([row.finish(states[at], unedited[at, None]) for at, row in enumerate(rows)])


class _Row:
    """One row `[1, tokens, width]` of a mixer, which has run from `start` up to `column`."""

    def __init__(
        self, config: Any, layer: int, mixer: Override, hidden: Tensor, start: int, column: int
    ) -> None:
        from transformers import DynamicCache

        self._cache = DynamicCache(config=config)
        self._layer: Any = self._cache.layers[layer]
        self._mixer, self._hidden, self._column = mixer, hidden, column
        mixer(hidden[:, start : column + 1], cache=self._cache)

    @property
    def state(self) -> Tensor:
        """`[1, ...]`."""
        state: Tensor | None = self._layer.recurrent_states[0]
        if state is None:
            raise SiteError("This layer keeps no recurrent state in the model's cache.")
        return state

    def finish(self, state: Tensor, unedited: Tensor) -> Tensor:
        """The mixer's output for the row, if its later tokens go on from `state`."""
        outputs = [unedited[:, : self._column + 1]]
        self._layer.recurrent_states[0] = state.view_as(self.state).clone()
        # The cache would overwrite a state in place, which a backward pass may still need.
        self._layer.update_recurrent_state = self._replace_state
        for column in range(self._column + 1, self._hidden.shape[1]):
            step = self._mixer(self._hidden[:, column : column + 1], cache=self._cache)
            outputs.append(tensor_in(step))
        return torch.cat(outputs, dim=1)

    def _replace_state(self, state: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self._layer.recurrent_states[0] = state.clone()
        return state
