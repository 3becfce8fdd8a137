"""Distributed Alignment Search: training and evaluating alignments, and their baselines."""

from intervene.das.baselines import Search, brute_force, nearest_localist
from intervene.das.cache import Cache
from intervene.das.evaluation import Evaluation, Score, evaluate
from intervene.das.planning import Plan
from intervene.das.training import Fit, train_das

__all__ = [
    "Cache",
    "Evaluation",
    "Fit",
    "Plan",
    "Score",
    "Search",
    "brute_force",
    "evaluate",
    "nearest_localist",
    "train_das",
]
