"""Fits over many sites, ranks, methods and seeds."""
