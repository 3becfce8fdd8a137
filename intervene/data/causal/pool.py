"""A pool of inputs, as the causal model sees them and as the network does."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.data.causal import columns
from intervene.data.causal.columns import Column
from intervene.data.causal.functions import KeywordFunction
from intervene.data.causal.model import CausalModel
from intervene.data.values import same_value
from intervene.errors import InputError
from intervene.utils.activations import Ints


class Pool:
    """The value of every variable on each of some inputs.

    Args:
        inputs: Records, or a mapping of columns. Fields that are not variables may come along.
        to_input: Makes the network's input from those fields.

    Attributes:
        fields: The columns as given.
        values: The column of each variable.
    """

    def __init__(
        self, model: CausalModel, inputs: Any, to_input: Callable[..., Any] | None
    ) -> None:
        if not isinstance(model, CausalModel):
            raise InputError(f"model must be an iv.CausalModel, not {type(model).__name__}.")
        self.model = model
        self.to_input = to_input
        self.fields = _fields(inputs, model.batched)
        self.values: dict[str, Column] = model._input_values(self.fields, "inputs")
        self.size = len(self.values[model.inputs[0]])
        for name in model.parents:
            if name not in self.values:
                function = model._mechanisms[name]
                self.values[name] = self._column(function, self.values, self.size)
                self._require_repeatable(function, self.values[name])
        known = columns.defined(self.values[model.output])
        if not known.all():
            raise InputError(
                f"{model.output!r} is None for inputs[{known.argmin()}]. Leave inputs with "
                "no label out of the pool."
            )
        self.require_one_kind(self.values[model.output])

    def require_one_kind(self, labels: Column) -> None:
        """Raise if text and numbers are both labels, as one class could then count as two."""
        outputs = self.values[self.model.output]
        if not isinstance(outputs, Tensor):
            known = [label for label in (outputs[0], *labels) if label is not None]
            texts = [label for label in known if isinstance(label, str)]
            others = [label for label in known if not isinstance(label, str)]
            if texts and others:
                raise InputError(
                    f"{self.model.output!r} is sometimes text and sometimes not: {texts[-1]!r} "
                    f"and {others[-1]!r}. Use one kind of label."
                )

    def outputs(self, bases: Ints, sources: Mapping[str, Ints]) -> Column:
        """The output on each base, with each variable taken from its source unless that is -1."""
        model = self.model
        changed: dict[str, Column] = {}
        for name, parents in model.parents.items():
            if changed.keys() & parents:
                parent_values = {}
                for parent in parents:
                    if parent in changed:
                        parent_values[parent] = changed[parent]
                    else:
                        parent_values[parent] = columns.take(self.values[parent], bases)
                changed[name] = self._column(model._mechanisms[name], parent_values, len(bases))
            if name in sources:
                rows = sources[name]
                swapped: Any = columns.take(self.values[name], np.where(rows >= 0, rows, bases))
                if name in changed:
                    unswapped = (rows < 0).nonzero()[0]
                    swapped[unswapped] = columns.take(changed[name], unswapped)
                changed[name] = swapped
        if model.output in changed:
            return changed[model.output]
        return columns.take(self.values[model.output], bases)

    def derive(self, function: Callable[..., Any], what: str) -> Column:
        """Apply `function` to the fields and variables of every input, giving a column."""
        known = self.fields | self.values
        return self._column(KeywordFunction(function, known, what), known, self.size)

    @cached_property
    def _inputs(self) -> Any:
        known = self.fields | self.values
        if self.to_input is None:
            if len(self.model.inputs) > 1:
                raise InputError(
                    "The causal model has several inputs. Say how they make the network's with "
                    f"to_input=lambda {', '.join(self.model.inputs)}: ..."
                )
            return known[self.model.inputs[0]]
        if self.model.batched:
            return KeywordFunction(self.to_input, known, "to_input")(known)
        return self.derive(self.to_input, "to_input")

    @cached_property
    def tensors(self) -> dict[int | str, Tensor] | None:
        """The network's inputs, if batched: positional ones by number, and keywords by name."""
        if not self.model.batched:
            return None
        inputs = self._inputs
        if not isinstance(inputs, Mapping):
            inputs = dict(enumerate(inputs if isinstance(inputs, tuple) else (inputs,)))
        tensors = {}
        for name, value in inputs.items():
            tensors[name] = columns.tensor_column(value, self.size, "The network's input").detach()
            bad = (~tensors[name].isfinite()).nonzero()
            if len(bad):
                raise InputError(f"inputs[{int(bad[0, 0])}] holds NaN or infinite values.")
        return tensors

    def network_input(self, row: int) -> Any:
        """One unbatched input."""
        if self.tensors is None:
            return self._inputs[row]
        if isinstance(self._inputs, Mapping):
            return {name: column[row] for name, column in self.tensors.items()}
        parts = tuple(column[row] for column in self.tensors.values())
        return parts if isinstance(self._inputs, tuple) else parts[0]

    @cached_property
    def first(self) -> Ints:
        """For each row, the first row that gives the network an identical input."""
        inputs = list(self.tensors.values()) if self.tensors else [self._inputs]
        first = columns.first_equal(*inputs)
        labels = self.values[self.model.output]
        clash = columns.differ(labels, columns.take(labels, first))
        if clash.any():
            raise InputError(
                f"inputs[{first[clash.argmax()]}] and inputs[{clash.argmax()}] are one input to "
                "the network, but have different labels. Does to_input leave a variable out?"
            )
        return first

    def _column(self, function: KeywordFunction, values: Mapping[str, Column], size: int) -> Column:
        if self.model.batched:
            return columns.tensor_column(function(values), size, f"{function.what}: its result")
        rows = ({name: values[name][i] for name in function.parameters} for i in range(size))
        return np.fromiter(map(function, rows), dtype=object)

    def _require_repeatable(self, function: KeywordFunction, column: Column) -> None:
        """Raise if a mechanism gives some inputs other values when it runs on each alone."""
        sample = np.unique(np.linspace(0, self.size - 1, 16).astype(np.int64))
        for rows in np.split(sample, len(sample)):
            parents = {name: columns.take(self.values[name], rows) for name in function.parameters}
            if isinstance(column, Tensor) and not parents:
                return
            if not _close(self._column(function, parents, 1)[0], column[int(rows[0])]):
                raise InputError(
                    f"{function.what} gives inputs[{rows[0]}] another value when it runs again on "
                    "that alone. It must be deterministic, and must not mix rows."
                )


def _close(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor | float) and isinstance(second, Tensor | float):
        first, second = torch.as_tensor(first).double(), torch.as_tensor(second).double()
        if first.shape != second.shape:
            return False
        return torch.allclose(first, second, rtol=1e-4, atol=1e-5, equal_nan=True)
    try:
        return same_value(first, second)
    except InputError:  # an inner variable may be any object
        return True


def _fields(inputs: Any, batched: bool) -> dict[str, Column]:
    if hasattr(inputs, "columns") and hasattr(inputs, "to_dict"):  # a data frame
        inputs = inputs.to_dict("list")
    if not isinstance(inputs, Mapping):
        records = list(inputs) if isinstance(inputs, Iterable) else []
        for index, record in enumerate(records):
            if not isinstance(record, Mapping):
                raise InputError(
                    f"inputs[{index}] must map the causal model's inputs to values, not be "
                    f"{record!r:.60}."
                )
            if extra := record.keys() ^ records[0].keys():
                raise InputError(f"Only one of inputs[0] and inputs[{index}] has {extra.pop()!r}.")
        names = records[0] if records else ()
        inputs = {name: [record[name] for record in records] for name in names}
        if batched:
            inputs = {name: _stacked(values, name) for name, values in inputs.items()}
    fields: dict[str, Column] = {}
    for name, values in inputs.items():
        if batched:
            fields[name] = columns.tensor_column(values, None, f"inputs[{name!r}]").clone()
        elif isinstance(values, str) or not isinstance(values, Iterable):
            raise InputError(f"inputs[{name!r}] must hold one value for each input.")
        else:
            copies = (columns.defensive_copy(columns.plain(value)) for value in values)
            fields[name] = np.fromiter(copies, dtype=object)  # np.array would unpack sequences
    sizes = {name: len(column) for name, column in fields.items()}
    if not any(sizes.values()):
        raise InputError("inputs must be a non-empty list of records, or a mapping of columns.")
    if len(set(sizes.values())) > 1:
        raise InputError(f"The columns of inputs have different lengths: {sizes}.")
    return fields


def _stacked(values: list[Any], name: str) -> Tensor:
    try:
        return torch.stack([torch.as_tensor(value) for value in values])
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The values of {name!r} do not stack into one tensor: {error}") from None
