"""Sparse autoencoders and transcoders: their one standard form, and reading them into it."""
