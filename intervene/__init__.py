"""Interventions and Distributed Alignment Search for PyTorch and Hugging Face models."""

from intervene.alignment import Alignment
from intervene.bases import Basis, Neurons, Rotation, Subspace
from intervene.das import Cache, Evaluation, Example, Fit, Plan, Score, evaluate, train_das
from intervene.edits import Add, Apply, Edit, Mean, Noise, Set, Swap, Zero
from intervene.effects import (
    CausalEffect,
    MediatedEffects,
    PriorCurve,
    SequenceEffect,
    ace,
    credo_penalty,
    fit_mediators,
    individual_effect,
    lookback,
    measure_effects,
    sequence_ace,
    site_ace,
)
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
    "Cache",
    "CausalEffect",
    "Edit",
    "Evaluation",
    "Example",
    "Fit",
    "InputError",
    "IntervenableModel",
    "InterveneError",
    "Mean",
    "MediatedEffects",
    "ModelMismatchError",
    "Neurons",
    "Noise",
    "Plan",
    "PriorCurve",
    "Result",
    "Rotation",
    "Score",
    "SequenceEffect",
    "Set",
    "Site",
    "SiteError",
    "StorageError",
    "Subspace",
    "Swap",
    "Zero",
    "ace",
    "credo_penalty",
    "evaluate",
    "fit_mediators",
    "individual_effect",
    "lookback",
    "measure_effects",
    "sequence_ace",
    "site_ace",
    "train_das",
]
