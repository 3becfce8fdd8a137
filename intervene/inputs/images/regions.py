"""An image's tokens as a grid, and the part of it that a name such as `image[0:2, 4:]` means."""

import re
from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np

from intervene.errors import SiteError

IMAGE = "image"
_AXIS = r"\s*(-?\d+|(?:-?\d+)?:(?:-?\d+)?)\s*"
_REGION = re.compile(rf"({IMAGE}\d*)\[{_AXIS},{_AXIS}\]")


class Grid(tuple[int, ...]):
    """The tokens of an image. If they go row by row, `columns` says how many a row has."""

    columns: int | None

    @classmethod
    def of(cls, tokens: Iterable[int], columns: int | None) -> Self:
        """The grid of these tokens."""
        grid = cls(tokens)
        grid.columns = columns
        return grid


def names_an_image(token: object) -> bool:
    """Whether a site's `token` is an image, one end of it, or a region."""
    return isinstance(token, str) and bool(re.fullmatch(rf"{IMAGE}\d*(:first|:last|\[.*)?", token))


def region(name: str, spans: Mapping[str, object], who: str) -> tuple[int, ...] | None:
    """The tokens of the region `name`, or `None` if it is no region of an image among `spans`."""
    if not isinstance(spans.get(name.partition("[")[0]), Grid):
        return None
    match = _REGION.fullmatch(name)
    if match is None:
        raise SiteError(f"{name!r} is no region. Give rows and columns, as in 'image[0:2, 4:]'.")
    grid = spans[match[1]]
    if not isinstance(grid, Grid) or grid.columns is None:
        raise SiteError(
            f"the tokens of {match[1]!r} in {who} do not form one grid. Of several images, name "
            "one, as in 'image0[0:2, 4:]'. If the processor cuts images into tiles, turn that off."
        )
    tokens = np.array(grid).reshape(-1, grid.columns)
    shape = tokens.shape
    for axis, text in enumerate(match.groups()[1:]):
        ends = [int(end) if end else None for end in text.split(":")]
        indices = range(shape[axis])[slice(*ends)] if len(ends) == 2 else ends
        reach = shape[axis] - (len(ends) == 1)
        if not indices or any(end and not -shape[axis] <= end <= reach for end in ends):
            raise SiteError(f"{name!r} is not within the {shape[0]} x {shape[1]} grid of {who}.")
        tokens = tokens.take(indices, axis)  # type: ignore[arg-type]
    return tuple(tokens.ravel().tolist())
