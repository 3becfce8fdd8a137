"""Keeping edits right under a Trainer, checkpointing and compilation."""
