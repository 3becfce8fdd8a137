"""Interventions and Distributed Alignment Search for PyTorch and Hugging Face models."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from intervene.analysis.agreement import Agreement
    from intervene.analysis.audit.report import Audit, Control
    from intervene.analysis.audit.run import audit
    from intervene.analysis.baselines import Search, brute_force, nearest_localist
    from intervene.analysis.circuits.circuit import Circuit
    from intervene.analysis.circuits.edges import patch_edges
    from intervene.analysis.circuits.explain import explain
    from intervene.analysis.circuits.explanation import Explanation
    from intervene.analysis.circuits.faithfulness import Faithfulness, FaithfulnessCurve
    from intervene.analysis.collect import collect
    from intervene.analysis.evaluate import Evaluation, evaluate, keep_correct
    from intervene.analysis.patch_grid import PatchGrid
    from intervene.analysis.patching import patch_heads, patch_tokens
    from intervene.analysis.plots import plot_angles, plot_training
    from intervene.analysis.scores import Score
    from intervene.analysis.steering import steer, sweep_steering
    from intervene.analysis.steering_result import SteeringSweep
    from intervene.analysis.sweep import sweep_das
    from intervene.analysis.sweep_result import Sweep
    from intervene.architectures import register_family
    from intervene.data.causal.data import Comparison, Counterfactuals
    from intervene.data.causal.model import CausalModel
    from intervene.data.causal.sampling import counterfactuals
    from intervene.data.examples import AnyOf, Example
    from intervene.effects.ace import ace, individual_effect
    from intervene.effects.credo import credo_penalty
    from intervene.effects.curves import CausalEffect
    from intervene.effects.mediation import MediatedEffects, measure_effects
    from intervene.effects.mediators import fit_mediators
    from intervene.effects.priors import PriorCurve
    from intervene.effects.sequences import SequenceEffect, lookback, sequence_ace
    from intervene.effects.site_ace import site_ace
    from intervene.errors import (
        InputError,
        InterveneError,
        ModelMismatchError,
        SiteError,
        StorageError,
    )
    from intervene.execution.budget import Budget
    from intervene.execution.planner import Plan
    from intervene.execution.shared_cache import Cache
    from intervene.files.reading import read_examples
    from intervene.indexing import Ends
    from intervene.inputs.batch import Batch, Occurrence
    from intervene.inputs.template import Template
    from intervene.interventions.alignment import Alignment
    from intervene.interventions.bases import (
        Basis,
        Boundless,
        Invertible,
        Mask,
        Nested,
        Neurons,
        Rotation,
        SparseAutoencoder,
        Subspace,
    )
    from intervene.interventions.builtin import Add, Apply, Mean, Noise, Set, SourceOf, Swap, Zero
    from intervene.interventions.edit import Edit
    from intervene.interventions.intervention import Intervention
    from intervene.interventions.learned import DiReFT, LoReFT, SteeringVector
    from intervene.methods.das import train_das
    from intervene.methods.iit import train_iit
    from intervene.methods.train import train
    from intervene.metrics import Metric
    from intervene.model import Generation, IntervenableModel, Result
    from intervene.sites import Site
    from intervene.training.fit import Fit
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
    "analysis.audit.run analysis.baselines analysis.evaluate analysis.patching analysis.plots "
    "analysis.sweep architectures data.causal.data data.causal.model data.causal.sampling "
    "effects.ace effects.credo effects.mediation effects.mediators effects.priors "
    "effects.sequences effects.site_ace errors files.reading inputs.batch interventions.bases "
    "interventions.builtin methods.das methods.iit model execution.planner analysis.collect "
    "data.examples inputs.template metrics analysis.audit.report "
    "analysis.circuits.circuit analysis.circuits.edges analysis.circuits.explain "
    "analysis.steering indexing interventions.learned methods.train"
).split()

__version__ = "0.2.0"

__all__ = [
    "Add",
    "Agreement",
    "Alignment",
    "AnyOf",
    "Apply",
    "Audit",
    "Basis",
    "Batch",
    "Boundless",
    "Budget",
    "Cache",
    "CausalEffect",
    "CausalModel",
    "Circuit",
    "Comparison",
    "Control",
    "Counterfactuals",
    "DiReFT",
    "Edit",
    "Ends",
    "Evaluation",
    "Example",
    "Explanation",
    "Faithfulness",
    "FaithfulnessCurve",
    "Fit",
    "Generation",
    "InputError",
    "IntervenableModel",
    "InterveneError",
    "Intervention",
    "Invertible",
    "LoReFT",
    "Mask",
    "Mean",
    "MediatedEffects",
    "Metric",
    "ModelMismatchError",
    "Nested",
    "Neurons",
    "Noise",
    "Occurrence",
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
    "SourceOf",
    "SparseAutoencoder",
    "SteeringSweep",
    "SteeringVector",
    "StorageError",
    "Subspace",
    "Swap",
    "Sweep",
    "Template",
    "Zero",
    "ace",
    "audit",
    "brute_force",
    "collect",
    "counterfactuals",
    "credo_penalty",
    "evaluate",
    "explain",
    "fit_mediators",
    "individual_effect",
    "keep_correct",
    "lookback",
    "measure_effects",
    "nearest_localist",
    "patch_edges",
    "patch_heads",
    "patch_tokens",
    "plot_angles",
    "plot_training",
    "read_examples",
    "register_family",
    "sequence_ace",
    "site_ace",
    "steer",
    "sweep_das",
    "sweep_steering",
    "train",
    "train_das",
    "train_iit",
]
