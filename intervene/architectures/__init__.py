"""Architectures: which module of a model a site means."""

from intervene.architectures.architecture import Architecture, Point

__all__ = ["Architecture", "Point"]
