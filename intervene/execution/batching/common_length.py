"""Finding the first token at which two rows differ."""

from collections.abc import Sequence


def common_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the beginning that two sequences share."""
    for place, (first_token, second_token) in enumerate(zip(first, second, strict=False)):
        if first_token != second_token:
            return place
    return min(len(first), len(second))
