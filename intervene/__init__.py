"""Interventions and Distributed Alignment Search for PyTorch and Hugging Face models."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from intervene.alignment import Alignment
    from intervene.architectures import register_family
    from intervene.bases import (
        Basis,
        Boundless,
        Mask,
        Nested,
        Neurons,
        Rotation,
        SparseAutoencoder,
        Subspace,
    )
    from intervene.causal import CausalModel, Comparison, Counterfactuals, Example, counterfactuals
    from intervene.das import (
        Audit,
        Cache,
        Control,
        Evaluation,
        Fit,
        PatchGrid,
        Plan,
        Score,
        Search,
        Sweep,
        audit,
        brute_force,
        evaluate,
        nearest_localist,
        patch_heads,
        patch_tokens,
        sweep_das,
        train_das,
        train_iit,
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
    from intervene.errors import (
        InputError,
        InterveneError,
        ModelMismatchError,
        SiteError,
        StorageError,
    )
    from intervene.inputs import Batch
    from intervene.model import Generation, IntervenableModel, Result
    from intervene.pairs.reading import read_examples
    from intervene.plots import plot_angles, plot_training
    from intervene.sites import Site
else:

    def __getattr__(name: str) -> object:
        # torch takes seconds to import, and `intervene --help` must not wait for it.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for home in _HOMES:
            found = vars(importlib.import_module(f"{__name__}.{home}"))
            globals().update({own: found[own] for own in __all__ if own in found})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


_HOMES = (
    "alignment architectures bases causal das edits effects engine.budget errors inputs model "
    "pairs.reading plots sites"
).split()

__version__ = "0.1.0"

__all__ = [
    "Add",
    "Alignment",
    "Apply",
    "Audit",
    "Basis",
    "Batch",
    "Boundless",
    "Budget",
    "Cache",
    "CausalEffect",
    "CausalModel",
    "Comparison",
    "Control",
    "Counterfactuals",
    "Edit",
    "Evaluation",
    "Example",
    "Fit",
    "Generation",
    "InputError",
    "IntervenableModel",
    "InterveneError",
    "Mask",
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
    "SparseAutoencoder",
    "StorageError",
    "Subspace",
    "Swap",
    "Sweep",
    "Zero",
    "ace",
    "audit",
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
    "read_examples",
    "register_family",
    "sequence_ace",
    "site_ace",
    "sweep_das",
    "train_das",
    "train_iit",
]
