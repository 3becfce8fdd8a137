"""Inputs: from what a user passes to what the model receives."""

from intervene.inputs.batch import Batch
from intervene.inputs.layout import Inputs, Layout

__all__ = ["Batch", "Inputs", "Layout"]
