"""Choosing the few examples on which to ask the model."""

import math


def odd_stride(total: int, most: int) -> int:
    """A stride that takes at most `most` of `total` items.

    It is odd, so that the sample has both kinds where two alternate, as labels and base labels do.
    """
    stride = math.ceil(total / most)
    return stride + 1 if stride % 2 == 0 else stride
