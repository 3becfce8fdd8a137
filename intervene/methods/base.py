"""What every method offers."""

from typing import Any

from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.sites import Site


class Method:
    """A way to get an alignment at a site.

    Attributes:
        name: What `methods=` calls it.
        trains: Whether `build` gives only a start, which the trainer then takes on.
        reads_activations: Whether `build` reads the bases, which the cache then holds too.
        draws_at_random: Whether another seed gives another alignment, with no training.
    """

    name: str
    trains = False
    reads_activations = True
    draws_at_random = False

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
