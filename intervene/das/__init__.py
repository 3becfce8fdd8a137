"""Distributed Alignment Search: training and evaluating alignments, and their baselines."""

from intervene.das.auditing import Audit, Control, audit
from intervene.das.baselines import Search, brute_force, nearest_localist
from intervene.das.cache import Cache
from intervene.das.evaluation import Evaluation, Score, evaluate
from intervene.das.interchange import train_iit
from intervene.das.patches import PatchGrid
from intervene.das.patching import patch_heads, patch_tokens
from intervene.das.planning import Plan
from intervene.das.sweep import Sweep
from intervene.das.sweeping import sweep_das
from intervene.das.training import Fit, train_das

__all__ = [
    "Audit",
    "Cache",
    "Control",
    "Evaluation",
    "Fit",
    "PatchGrid",
    "Plan",
    "Score",
    "Search",
    "Sweep",
    "audit",
    "brute_force",
    "evaluate",
    "nearest_localist",
    "patch_heads",
    "patch_tokens",
    "sweep_das",
    "train_das",
    "train_iit",
]
