"""Causal effects: measuring them (ACE) and training a model to have them (CREDO)."""

from intervene.effects.attribution import ace, individual_effect
from intervene.effects.credo import credo_penalty
from intervene.effects.curves import CausalEffect
from intervene.effects.hidden import site_ace
from intervene.effects.mediation import MediatedEffects, measure_effects
from intervene.effects.mediators import fit_mediators
from intervene.effects.priors import PriorCurve
from intervene.effects.sequences import SequenceEffect, lookback, sequence_ace

__all__ = [
    "CausalEffect",
    "MediatedEffects",
    "PriorCurve",
    "SequenceEffect",
    "ace",
    "credo_penalty",
    "fit_mediators",
    "individual_effect",
    "lookback",
    "measure_effects",
    "sequence_ace",
    "site_ace",
]
