"""Teach a small chat model a behaviour by ReFT, beside LoRA and no tuning."""
