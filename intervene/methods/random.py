"""The control for every other method: directions drawn at random."""

from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Rotation
from intervene.methods.base import Method
from intervene.sites import Site


class Random(Method):
    """A random rotation, which is also where DAS starts."""

    name = "random"
    reads_activations = False
    draws_at_random = True

    def build(self, executor: Executor, site: Site, sizes: dict[str, int], seed: int) -> Alignment:
        return Alignment({site: Rotation(executor.widths[site], sizes, seed=seed)})
