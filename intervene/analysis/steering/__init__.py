"""Steering vectors from contrasting texts."""
