"""Benchmarks, written against the public API. Run one with `python -m benchmarks.NAME`."""
