"""Acyclic causal models whose mechanisms are Python functions."""

import graphlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from intervene.data.causal.columns import tensor_column
from intervene.data.causal.functions import KeywordFunction
from intervene.data.causal.plot import plot_graph
from intervene.errors import InputError, suggest

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Setting = Mapping[str, Any]


class CausalModel:
    """A hypothesis about how a network solves a task, written as a graph of variables.

    It has input variables, and a mechanism that computes each other variable from its parents. It
    gives the label that the network should output after an intervention, if the hypothesis holds.

    Args:
        inputs: The names of the inputs.
        mechanisms: For each other variable, a deterministic function whose parameters are named
            after its parents. They may come in any order.
        output: The variable that labels examples. The default is the only one with no children.
        batched: Every value is a tensor with one row an input, so that a mechanism runs once for
            all of them.

    Attributes:
        parents: The parents of each variable. Parents come before their children.
        inputs: The names of the inputs, as a tuple.
        output: The name of the variable that labels examples.

    Example:
        >>> mechanisms = {"sum": lambda a, b: a + b, "out": lambda sum, c: sum * c}
        >>> model = iv.CausalModel(["a", "b", "c"], mechanisms)
        >>> base, source = {"a": 1, "b": 2, "c": 10}, {"a": 4, "b": 4, "c": 0}
        >>> model.run(base)["out"]
        30
        >>> model.interchange(base, {"sum": source})["out"]
        80
    """

    def __init__(
        self,
        inputs: Sequence[str],
        mechanisms: Mapping[str, Callable[..., Any]],
        *,
        output: str | None = None,
        batched: bool = False,
    ) -> None:
        if isinstance(inputs, str | Mapping) or not isinstance(inputs, Iterable) or not inputs:
            raise InputError(f"inputs must be a list of names, not {inputs!r:.80}.")
        if not isinstance(mechanisms, Mapping) or not mechanisms:
            raise InputError("mechanisms must map names to functions, as {'y': lambda x: -x}.")
        names = [*inputs, *mechanisms]
        for name in names:
            if not isinstance(name, str):
                raise InputError(f"Variables are named by strings, not {name!r:.80}.")
            if names.count(name) > 1:
                raise InputError(f"The variable {name!r} is defined twice.")
        self.inputs = tuple(inputs)
        self.batched = batched
        self._mechanisms = {
            name: KeywordFunction(function, names, f"The mechanism of {name!r}")
            for name, function in mechanisms.items()
        }
        graph: dict[str, tuple[str, ...]] = dict.fromkeys(self.inputs, ())
        graph |= {name: mechanism.parameters for name, mechanism in self._mechanisms.items()}
        try:
            order = list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError as error:
            raise InputError(
                f"The mechanisms form a cycle: {' -> '.join(error.args[1])}."
            ) from None
        self.parents = {name: graph[name] for name in order}
        if output is None:
            with_children = {parent for parents in graph.values() for parent in parents}
            leaves = [name for name in mechanisms if name not in with_children]
            if len(leaves) > 1:
                raise InputError(f"{leaves} all have no children. Say which is meant with output=.")
            (output,) = leaves
        self.output = self._require(output)

    @property
    def variables(self) -> tuple[str, ...]:
        """The name of every variable, with parents before their children."""
        return tuple(self.parents)

    def run(self, inputs: Setting, interventions: Setting | None = None) -> dict[str, Any]:
        """Compute every variable from the inputs.

        Args:
            inputs: The value of each input. Entries that name no variable are ignored.
            interventions: Variables to hold at given values, in place of their mechanisms.

        Returns:
            The value of each variable, by name.
        """
        values = self._input_values(inputs, "inputs")
        size = len(values[self.inputs[0]]) if self.batched else None
        for name, value in _require_mapping(interventions or {}, "interventions").items():
            if size is not None:
                if isinstance(value, int | float) or getattr(value, "ndim", None) == 0:
                    value = torch.as_tensor(value).to(values[self.inputs[0]].device).expand(size)
                value = tensor_column(value, size, f"The value for {name!r}")
            values[self._require(name)] = value
        for name in self.parents:
            if name not in values:
                values[name] = self._compute(name, values, size)
        return {name: values[name] for name in self.parents}

    def interchange(
        self,
        base: Setting,
        sources: Mapping[Any, Setting],
        *,
        interventions: Setting | None = None,
    ) -> dict[str, Any]:
        """Run on `base`, with some variables set to the values that they take on other inputs.

        Args:
            base: The value of each input.
            sources: The inputs for each variable to swap, or for each tuple of variables.
            interventions: Further variables to hold in the base run, as in `run`.

        Returns:
            The value of each variable after the swaps, by name.
        """
        self._input_values(base, "base")
        fixed = dict(_require_mapping(interventions or {}, "interventions"))
        for names, source in _require_mapping(sources, "sources").items():
            values = self.run(self._input_values(source, f"sources[{names!r}]"))
            swapped = names if isinstance(names, tuple | frozenset) else [names]
            for name in swapped:
                if self._require(name) in fixed:
                    raise InputError(f"The interventions overlap: {name!r} is set twice.")
                fixed[name] = values[name]
        return self.run(base, fixed)

    def plot(self, values: Setting | None = None, *, ax: "Axes | None" = None) -> "Figure":
        """Draw the graph, with the inputs at the bottom.

        Args:
            values: Values to write under the variables' names, such as the result of `run`.
            ax: The axes to draw on. The default is a new figure.

        Returns:
            The matplotlib figure.
        """
        for name in _require_mapping(values or {}, "values"):
            self._require(name)
        return plot_graph(self.parents, self.inputs, self.output, values or {}, ax)

    def __repr__(self) -> str:
        rules = [f"{name}({', '.join(self.parents[name])})" for name in self._mechanisms]
        return f"CausalModel({', '.join(rules)})"

    def _require(self, name: Any) -> str:
        if not isinstance(name, str) or name not in self.parents:
            hint = suggest(str(name), self.parents)
            raise InputError(f"The causal model has no variable {name!r}. {hint}")
        return name

    def _input_values(self, setting: Setting, what: str) -> dict[str, Any]:
        for name in _require_mapping(setting, what):
            if name in self._mechanisms:
                raise InputError(
                    f"{what} gives {name!r}, which a mechanism computes. Leave it out or rename "
                    "it. To hold a variable at a value, use an intervention."
                )
        if missing := [name for name in self.inputs if name not in setting]:
            raise InputError(f"{what} has no value for the input {missing[0]!r}.")
        values = {}
        size = None
        for name in self.inputs:
            values[name] = setting[name]
            if self.batched:
                values[name] = tensor_column(setting[name], size, f"{what}[{name!r}]")
                size = len(values[name])
        return values

    def _compute(self, name: str, values: Setting, size: int | None) -> Any:
        value = self._mechanisms[name](values)
        return value if size is None else tensor_column(value, size, f"The result for {name!r}")


def _require_mapping(value: Any, what: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be a mapping keyed by variable, not {value!r:.80}.")
    return value
