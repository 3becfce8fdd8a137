"""Interventions and Distributed Alignment Search for PyTorch and Hugging Face models."""

from intervene.alignment import Alignment
from intervene.architectures import register_family
from intervene.bases import Basis, Nested, Neurons, Rotation, Subspace
from intervene.causal import CausalModel, Comparison, Counterfactuals, Example, counterfactuals
from intervene.das import (
    Cache,
    Evaluation,
    Fit,
    PatchGrid,
    Plan,
    Score,
    Search,
    Sweep,
    brute_force,
    evaluate,
    nearest_localist,
    patch_heads,
    patch_tokens,
    sweep_das,
    train_das,
)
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
from intervene.engine.budget import Budget
from intervene.errors import InputError, InterveneError, ModelMismatchError, SiteError, StorageError
from intervene.inputs import Batch
from intervene.model import Generation, IntervenableModel, Result
from intervene.plots import plot_angles, plot_training
from intervene.sites import Site

__version__ = "0.1.0"

__all__ = [
    "Add",
    "Alignment",
    "Apply",
    "Basis",
    "Batch",
    "Budget",
    "Cache",
    "CausalEffect",
    "CausalModel",
    "Comparison",
    "Counterfactuals",
    "Edit",
    "Evaluation",
    "Example",
    "Fit",
    "Generation",
    "InputError",
    "IntervenableModel",
    "InterveneError",
    "Mean",
    "MediatedEffects",
    "ModelMismatchError",
    "Nested",
    "Neurons",
    "Noise",
    "PatchGrid",
    "Plan",
    "PriorCurve",
    "Result",
    "Rotation",
    "Score",
    "Search",
    "SequenceEffect",
    "Set",
    "Site",
    "SiteError",
    "StorageError",
    "Subspace",
    "Swap",
    "Sweep",
    "Zero",
    "ace",
    "brute_force",
    "counterfactuals",
    "credo_penalty",
    "evaluate",
    "fit_mediators",
    "individual_effect",
    "lookback",
    "measure_effects",
    "nearest_localist",
    "patch_heads",
    "patch_tokens",
    "plot_angles",
    "plot_training",
    "register_family",
    "sequence_ace",
    "site_ace",
    "sweep_das",
    "train_das",
]
