"""Saves on the Hugging Face Hub."""

from intervene.saving.hub.card import AuditLike, Card
from intervene.saving.hub.repository import AUDIT, folder_of, push

__all__ = ["AUDIT", "AuditLike", "Card", "folder_of", "push"]
