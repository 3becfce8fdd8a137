"""The engine: hooks, runs and replay. All of its state is local to one call."""
