"""DAS in closed form, alone and as the start of training. `first_order.py` has the formula."""

from collections.abc import Mapping, Sequence

from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.methods.base import Method
from intervene.methods.first_order import Spectrum, spectra
from intervene.metrics import METRICS, Metric
from intervene.sites import Site


class Gradient(Method):
    """The directions whose swap lowers the loss most, to first order.

    Args:
        known: The spectra of some sites, if they have been computed.
    """

    name = "gradient"
    reads_activations = False
    uses_labels = True

    def __init__(self, known: Mapping[Site, Spectrum] | None = None) -> None:
        self._known = known or {}

    def for_sites(
        self, executor: Executor, sites: Sequence[Site], rank: int, loss: Metric
    ) -> Method:
        return Gradient(dict(spectra(executor, sites, executor.data.splits["train"], loss, rank)))

    def build(self, executor: Executor, site: Site, sizes: dict[str, int], seed: int) -> Alignment:
        if site not in self._known:
            ready = self.for_sites(executor, [site], max(sizes.values()), METRICS["cross_entropy"])
            return ready.build(executor, site, sizes, seed)
        return Alignment({site: self._known[site].rotation(sizes, seed)})


class GradientDAS(Gradient):
    """Starts from the closed form, and trains it."""

    name = "gradient_das"
    trains = True
    starts_from = "gradient"
