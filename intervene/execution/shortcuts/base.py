"""What every shortcut offers."""

from intervene.architectures.modifications import custom_classes
from intervene.architectures.network import Network
from intervene.execution.shortcuts.plan import ExecutionPlan
from intervene.execution.shortcuts.workload import Workload


class Shortcut:
    """One way to save work without changing a result.

    Attributes:
        name: What `Plan` calls it. Saved sweeps hold this.
        summary: What it does, as `Plan` prints it.
        requires: The shortcuts that it builds on.
        takes_memory: Whether dropping it makes the cache smaller.
        needs_all_rows: Whether it acts otherwise on a whole dataset than on a few examples, so that
            it is the first suspect if only the whole cache fails the self-check.
    """

    name: str
    summary: str
    requires: tuple[str, ...] = ("cache_sources",)
    takes_memory = False
    needs_all_rows = False

    def saves_work(self, workload: Workload, plan: ExecutionPlan) -> bool:
        """Whether it could save anything, after the earlier shortcuts in `plan`."""
        return True

    def objection(self, workload: Workload) -> str | None:
        """Which of its assumptions is not known to hold, if any. It is then off."""
        return None

    def variants(self, workload: Workload, plan: ExecutionPlan) -> list[ExecutionPlan]:
        """`plan` with this shortcut added. Of several, the first to pass the self-check is used."""
        raise NotImplementedError


def unknown_code(network: Network) -> str | None:
    """The objection to running modules on other tokens or rows than the model would give them."""
    classes = list(custom_classes(network.net))
    if not classes:
        return None
    return (
        f"{classes[0].__name__} has a forward of its own, which is not known to treat each token "
        "and each row alike"
    )
