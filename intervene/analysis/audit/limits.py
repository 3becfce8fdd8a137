"""The limit of every flag. docs/results/calibration/README.md says how often each is right."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Where each flag begins. `Audit.with_limits` tries other values on a finished audit.

    A *gain* is a score less that of no swap. *Clearly* means with a paired 95% interval above zero.
    """

    lead: float = 0.05
    """`no_better`, `no_effect` and all others: the least gap between 0/1 scores that counts."""

    leakage: float = 0.0
    """`leakage`: the largest share of test examples that may have an input from training."""

    task: float = 0.8
    """`poor_task`: the least share of its own task that the unedited model must get right."""

    cause: float = 0.5
    """`weak_cause`: the least share of the swaps that should change the answer that must do so."""

    isolation: float = 0.1
    """`not_isolated`: the largest share of answers that swaps may spoil where they should stay."""

    random_model: float = 0.5
    """`random_model`: the largest share of the way from chance to the learned accuracy that a refit
    in an untrained model may go."""

    arbitrary_labels: float = 0.5
    """`not_selective`: the largest share of the learned gain that arbitrary labels may gain."""

    memorisation: float = 0.5
    """`memorisation`: the largest share of the way from the test score on shuffled labels to the
    learned score that the training score on shuffled labels may go."""

    complement: float = 0.3
    """`incomplete`: the share of the learned gain at which a refit outside the subspace counts as a
    second copy."""

    row_space: float = 0.5
    """`dormant`: the least share of the learned gain that the part which is read must give."""

    other_seeds: float = 0.5
    """`unstable_score`: the least share of the learned gain that every other seed must reach."""

    angle: float = 45.0
    """`unstable_direction`: the largest smallest principal angle to another seed, in degrees."""

    ablated_accuracy: float = 0.9
    """`not_necessary`: the share of the task's accuracy that survives the ablation of a variable
    which the model does not need."""

    ablated_probability: float = 0.5
    """`not_necessary`: the same for the probability of the right answer. Both must survive."""

    divergence: float = 30.0
    """`divergence`: the most times as far from the natural mean that swaps may lie."""

    divergence_with_overshoot: float = 2.0
    """`divergence`: the same, for swaps that overshoot."""

    overshoot: float = 1.1
    """`divergence`: swaps overshoot if they clearly move the answer over this many times as far as
    the whole vector does, and as an input with the other label would."""

    excess: float = 2.5
    """`excess`: the most times the whole vector's effect that the subspace's may clearly be. A true
    variable gives about 2 where the site holds another that decides the answer with it."""
