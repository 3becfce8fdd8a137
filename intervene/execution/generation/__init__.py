"""Generating text for the examples of a dataset."""
