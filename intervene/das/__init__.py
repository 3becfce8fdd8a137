"""Distributed Alignment Search: training and evaluating alignments."""

from intervene.das.cache import Cache
from intervene.das.evaluation import Evaluation, Score, evaluate
from intervene.das.examples import Example
from intervene.das.planning import Plan
from intervene.das.training import Fit, train_das

__all__ = ["Cache", "Evaluation", "Example", "Fit", "Plan", "Score", "evaluate", "train_das"]
