"""What every method offers."""

from collections.abc import Sequence
from typing import Any

from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.metrics import Metric
from intervene.sites import Site


class Method:
    """A way to get an alignment at a site.

    Attributes:
        name: What `methods=` calls it.
        trains: Whether `build` gives only a start, which the trainer then takes on.
        reads_activations: Whether `build` reads the bases, which the cache then holds too.
        draws_at_random: Whether another seed gives another alignment, with no training.
        uses_labels: Whether `build` reads the labels, so that a control on others builds again.
        starts_from: The name of a method that builds the same, so that the two share that work.
    """

    name: str
    trains = False
    reads_activations = True
    draws_at_random = False
    uses_labels = False
    starts_from: str | None = None

    def for_sites(
        self, executor: Executor, sites: Sequence[Site], rank: int, loss: Metric
    ) -> "Method":
        """This method, once it has done any work that `sites` share, for sizes up to `rank`."""
        return self

    def build(self, executor: Executor, site: Site, sizes: dict[str, int], seed: int) -> Alignment:
        """The alignment at `site`.

        Args:
            executor: Holds the model and the examples. `executor.widths[site]` is the site's width,
                and `executor.pairs` gives its values. Use only the `"train"` split.
            sizes: The number of dimensions that the user asked for, for each variable.
            seed: Fixes whatever is random.
        """
        raise NotImplementedError

    def facts(self, executor: Executor) -> Any:
        """What else `build` depends on, as JSON data, so that a sweep notices when it changes."""
        return None
