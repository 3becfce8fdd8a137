"""Interventions and Distributed Alignment Search for PyTorch and Hugging Face models."""

from intervene.alignment import Alignment
from intervene.bases import Basis, Neurons, Rotation, Subspace
from intervene.das import Evaluation, Example, Fit, Plan, Score, evaluate, train_das
from intervene.edits import Add, Apply, Edit, Mean, Noise, Set, Swap, Zero
from intervene.errors import InputError, InterveneError, ModelMismatchError, SiteError, StorageError
from intervene.inputs import Batch
from intervene.model import IntervenableModel, Result
from intervene.sites import Site

__version__ = "0.1.0"

__all__ = [
    "Add",
    "Alignment",
    "Apply",
    "Basis",
    "Batch",
    "Edit",
    "Evaluation",
    "Example",
    "Fit",
    "InputError",
    "IntervenableModel",
    "InterveneError",
    "Mean",
    "ModelMismatchError",
    "Neurons",
    "Noise",
    "Plan",
    "Result",
    "Rotation",
    "Score",
    "Set",
    "Site",
    "SiteError",
    "StorageError",
    "Subspace",
    "Swap",
    "Zero",
    "evaluate",
    "train_das",
]
