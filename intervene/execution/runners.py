"""The two runners of a dataset: the plain one, and the one with the shortcuts that hold."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch

from intervene.architectures.network import Network
from intervene.data.dataset import EncodedDataset
from intervene.data.example_batch import ExampleBatch
from intervene.execution.config import ExecutionConfig
from intervene.execution.distributed import DistributedContext
from intervene.execution.passes.readouts import Outputs
from intervene.execution.passes.runner import PreparedStep, Runner
from intervene.execution.planner import Plan, choose_runner
from intervene.execution.split_batches import SplitBatches
from intervene.interventions.bases.basis import BoundBases
from intervene.interventions.intervention import Intervention
from intervene.metrics.readouts import Readout
from intervene.sites import Locations


class Runners:
    """Holds both runners, and makes the tuned one when it is first needed.

    Attributes:
        plain: Runs every input in full.
        groups: The locations of each intervention that the tuned runner must serve.
        examples: Those that it must serve.
        together: Whether several interventions may share a pass.
    """

    def __init__(
        self,
        network: Network,
        data: EncodedDataset,
        groups: Sequence[Locations],
        config: ExecutionConfig,
        *,
        together: bool,
        processes: DistributedContext | None = None,
    ) -> None:
        self.network = network
        self.data = data
        self.groups = groups
        self.config = config
        self.together = together
        self.examples = np.arange(len(data))
        self.plain = Runner(network, data, batch_size=config.batch_size)
        self._processes = processes or DistributedContext()
        self._chosen: tuple[Runner, Plan] | None = None

    def choose(self) -> tuple[Runner, Plan]:
        """The tuned runner and its plan. The first call picks the shortcuts and fills the cache."""
        if self._chosen is None:
            examples = self.split.examples if self.split else self.examples
            with torch.no_grad():
                self._chosen = choose_runner(
                    self.plain, self.groups, examples, self.config, self.together
                )
        return self._chosen

    @property
    def tuned(self) -> Runner:
        """The runner with the shortcuts. It is `plain` if there are none."""
        runner, _ = self.choose()
        return runner

    @property
    def plan(self) -> Plan:
        """The shortcuts in use. CUDA graphs can drop out after they have been chosen."""
        runner, plan = self.choose()
        if runner.graphs and runner.graphs.problem:
            return plan._without("cuda_graphs", runner.graphs.problem)
        return plan

    @cached_property
    def split(self) -> SplitBatches | None:
        """How each batch is divided among processes, if it is."""
        if self._processes.replicas == 1:
            return None
        return SplitBatches(self._processes, self.data)

    def use_cache_of(self, original: "Runners") -> None:
        """Take the plan and the cache of runners whose dataset has the same inputs."""
        cache = original.tuned.cache
        runner = Runner(self.network, self.data, cache, batch_size=self.config.batch_size)
        self._chosen = runner, original.plan

    def use_no_cache(self) -> None:
        """Take the plain runner for every step."""
        plan = Plan(shortcuts=(), fallbacks={}, inputs=len(self.data.table), cache_bytes=0)
        self._chosen = self.plain, plan

    def drop_cache(self) -> None:
        """Free the cache. It is filled again if a later step needs it."""
        self._chosen = None

    def prepare(self, batch: ExampleBatch, interventions: Sequence[Intervention]) -> PreparedStep:
        """The host's half of a step, for this process's part of `batch`."""
        if self.split:
            return self.split.prepare(self.tuned, batch, interventions)
        return self.tuned.prepare(batch, interventions)

    def forward(
        self, step: PreparedStep, readouts: Sequence[Readout], bound: BoundBases | None
    ) -> list[Outputs]:
        """The device's half: readouts that come from the logits, for the whole batch."""
        outputs = self.tuned.forward(step, readouts, bound)
        return self.split.gather(step.batch, outputs) if self.split else outputs
