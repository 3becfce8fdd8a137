"""The baseline with no subspace: swapping the whole activation."""

from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases.whole import Whole
from intervene.methods.base import Method
from intervene.sites import Site


class Full(Method):
    """The whole vector, whatever the rank."""

    name = "full"
    reads_activations = False

    def build(self, executor: Executor, site: Site, sizes: dict[str, int], seed: int) -> Alignment:
        return Alignment({site: Whole(executor.widths[site], sizes)})
