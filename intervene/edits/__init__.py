"""Edits: what goes into a site for the length of one call."""

from intervene.edits.edit import Edit
from intervene.edits.kinds import Add, Apply, Mean, Noise, Set, Swap, Zero

__all__ = ["Add", "Apply", "Edit", "Mean", "Noise", "Set", "Swap", "Zero"]
