"""Sets up the examples in the docstrings, which pytest runs as doctests."""

import pytest


@pytest.fixture(autouse=True)
def names_for_doctests(request):
    """Give an example `iv` and `torch`, and none of its module's names, which a user would lack."""
    if isinstance(request.node, pytest.DoctestItem):
        import torch

        import intervene

        request.node.dtest.globs.clear()
        request.getfixturevalue("doctest_namespace").update(iv=intervene, torch=torch)
