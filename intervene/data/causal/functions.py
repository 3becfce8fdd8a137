"""A user's functions, whose parameters are named after the values that they take."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from intervene.data.causal.columns import defensive_copy
from intervene.errors import InputError, suggest


class KeywordFunction:
    """Calls `function` with the values that its parameters name, out of a larger mapping.

    The function gets copies, so that changing one in place affects nothing else.

    Args:
        names: The names that a parameter may have. Any other parameter must have a default.
        what: What errors call the function.
    """

    def __init__(self, function: Callable[..., Any], names: Collection[str], what: str) -> None:
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            raise InputError(
                f"{what} must be a Python function that names its parameters, not "
                f"{function!r:.80}. Wrap it in a lambda."
            ) from None
        for parameter in parameters:
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise InputError(
                    f"{what} must name each value that it takes, as `lambda x, y: x == y` does."
                )
            if parameter.name not in names and parameter.default is parameter.empty:
                raise InputError(
                    f"{what} takes {parameter.name!r}, which is unknown. "
                    + suggest(parameter.name, names)
                )
        self.function = function
        self.what = what
        self.parameters = tuple(
            parameter.name for parameter in parameters if parameter.name in names
        )

    def __call__(self, values: Mapping[str, Any]) -> Any:
        try:
            return self.function(**{name: defensive_copy(values[name]) for name in self.parameters})
        except Exception as error:
            arguments = ", ".join(f"{name}={values[name]!r:.60}" for name in self.parameters)
            error.add_note(f"{self.what} raised this on {arguments}")
            raise
