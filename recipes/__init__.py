"""Experiments, written against the public API. Run one with `python -m recipes.NAME`."""
