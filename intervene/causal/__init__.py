"""High-level causal models, and the counterfactual examples that they label."""

from intervene.causal.data import Comparison, Counterfactuals
from intervene.causal.examples import Example
from intervene.causal.model import CausalModel
from intervene.causal.sampling import counterfactuals

__all__ = ["CausalModel", "Comparison", "Counterfactuals", "Example", "counterfactuals"]
