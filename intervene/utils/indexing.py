"""Selectors: the ints, slices and lists that pick tokens and dimensions."""

import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

from intervene.errors import InputError, InterveneError, SiteError


@dataclass(frozen=True)
class Ends:
    """The first and the last tokens of a prompt, as the `token` of a site. ReFT edits these.

    Each end takes at most half of the prompt, rounded down, so no token is selected twice, even by
    `Ends(3, 0)` and `Ends(0, 3)` together. The last end takes a prompt's only token. Neither runs
    on into an answer. If the model is given `labels`, the prompt is what their leading -100 cover.

    Args:
        first: How many tokens from the start.
        last: How many from the end.

    Example:
        >>> model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))
        >>> site = iv.Site.module("0", token=iv.Ends(1, 3))
        >>> model(torch.arange(5.0).view(1, 5, 1), read={"h": site}).reads["h"].flatten()
        tensor([0., 3., 4.])
    """

    first: int = 0
    last: int = 0

    def __post_init__(self) -> None:
        for name in ("first", "last"):
            count = whole_number(getattr(self, name), name, minimum=0, error=SiteError)
            object.__setattr__(self, name, count)
        if not (self.first or self.last):
            raise SiteError("Ends(0, 0) selects nothing. Give first= or last=.")

    def __repr__(self) -> str:
        return f"Ends({self.first}, {self.last})"


@dataclass(frozen=True)
class New:
    """Tokens that the model generates, as the `token` of a site. `New()` is all of them.

    It works in `generate`, and on a dataset with a metric of generated text. An edit at a token
    changes the tokens after it, so the first new token stays as it is, and the last is never run.

    Args:
        index: Only the new token at this index, from 0.
        after: Only the one that follows the first occurrence of this text in what is generated.
    """

    index: int | None = None
    _: KW_ONLY
    after: str | None = None

    def __post_init__(self) -> None:
        if self.index is not None:
            index = whole_number(self.index, "The index of iv.New", minimum=0, error=SiteError)
            object.__setattr__(self, "index", index)
        if self.after is not None and not (isinstance(self.after, str) and self.after):
            raise SiteError(f"after must be some text, not {self.after!r:.60}.")
        if self.index is not None and self.after is not None:
            raise SiteError("Give iv.New an index or after=, not both.")

    def __repr__(self) -> str:
        if self.after is not None:
            return f"New(after={self.after!r})"
        return "New()" if self.index is None else f"New({self.index})"


Selector: TypeAlias = int | slice | Sequence[int]
Token: TypeAlias = Selector | Ends | New | str | None  # what a site takes as `token`


def to_python(value: Any) -> Any:
    """A tensor or a NumPy value as Python lists and numbers. Anything else is left as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def whole_number(
    value: Any, what: str, *, minimum: int | None = None, error: type[InterveneError] = InputError
) -> int:
    """`value` as a Python int. Booleans and floats are refused."""
    value = to_python(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise error(f"{what} must be an int, not {value!r}.")
    number = operator.index(value)
    if minimum is not None and number < minimum:
        raise error(f"{what} must be at least {minimum}, not {number}.")
    return number


def normalise(value: Any, what: str, error: type[InterveneError] = SiteError) -> Selector:
    """Check a selector, and return it as an int, a slice of ints or a tuple of ints."""
    value = to_python(value)
    if isinstance(value, slice):
        start, stop, step = (
            None if part is None else whole_number(part, f"Each part of {what}", error=error)
            for part in (value.start, value.stop, value.step)
        )
        if step is not None and step < 1:
            raise error(f"The step of {what} must be positive. Use a list for another order.")
        return slice(start, stop, step)
    if isinstance(value, list | tuple | range):
        items = tuple(whole_number(item, f"Each entry of {what}", error=error) for item in value)
        if not items:
            raise error(f"{what} is empty, so it selects nothing.")
        return items
    if isinstance(value, bool) or not isinstance(value, int):
        raise error(f"{what} must be an int, a slice or a list of ints, not {value!r}.")
    return value


def as_token(value: Any, what: str) -> Token:
    """Check anything that selects tokens."""
    is_named = value is None or isinstance(value, str | Ends | New)
    token: Token = value if is_named else normalise(value, what)
    return token


def resolve(selector: Selector | Ends | None, size: int) -> Sequence[int]:
    """The indices that `selector` picks among `size`.

    Unlike Python's slices, nothing is clipped. Raises `IndexError` with a phrase that the caller
    completes with what it knows of the context.
    """
    if selector is None:
        selector = slice(None)
    if isinstance(selector, Ends):
        first = min(selector.first, size // 2)
        last = min(selector.last, max(1, size // 2), size)
        if first + last == 0:
            raise IndexError(f"{selector} selects nothing")
        return [*range(first), *range(size - last, size)]
    if isinstance(selector, slice):
        if any(abs(bound or 0) > size for bound in (selector.start, selector.stop)):
            raise IndexError(f"{selector} is out of range")
        span = range(size)[selector]
        if not span:
            raise IndexError(f"{selector} selects nothing")
        return span
    picked = []
    indices = [selector] if isinstance(selector, int) else selector
    for index in indices:
        if not -size <= index < size:
            raise IndexError(f"index {index} is out of range")
        picked.append(index % size)
    if len(set(picked)) < len(picked):
        raise IndexError(f"{selector} selects the same index twice")
    return picked


def from_start(position: int, length: int) -> int:
    """`position` counted from the start, where a negative one counts back from `length`.

    A position that is not negative may lie past `length`, as a generated token does.
    """
    if position < -length:
        raise IndexError(f"index {position} is out of range")
    return position + length if position < 0 else position


def hashable(value: Any) -> Any:
    """`value`, or a tuple in place of a slice, which Python 3.11 cannot hash."""
    return ("slice", value.start, value.stop, value.step) if isinstance(value, slice) else value
