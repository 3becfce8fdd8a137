"""The host's half of a step: which rows run together, and their indices."""
