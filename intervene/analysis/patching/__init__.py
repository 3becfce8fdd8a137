"""Activation patching over a list of sites."""
