"""Faster forms of a few tensor operations."""
