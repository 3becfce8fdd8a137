"""What is written into a site: edits, the bases that they act in, and sets of edits."""

# These register their edits as kinds of save, which any class can then load.
from intervene.interventions import builtin, knockout, learned  # noqa: F401
