"""One cell of a sweep: what it is, how far it has come, and its saved form."""

import copy
from dataclasses import asdict, dataclass, replace
from typing import cast

from torch import Tensor

from intervene.execution.executor import Executor
from intervene.execution.planner import Plan
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases.basis import Basis
from intervene.interventions.bases.rotation import Rotation
from intervene.interventions.formats import saved_alignment
from intervene.methods import METHODS
from intervene.methods.base import Method
from intervene.methods.given import Given
from intervene.saving import archive
from intervene.sites import Location, Locations, Site
from intervene.training.saved_state import dump_state, load_state
from intervene.training.state import TrainState
from intervene.training.trainer import Trainer

_SEEDS_APART = 1_000_003  # so that the sites of a set do not all start from the same rotation


@dataclass(eq=False)
class Cell:
    """One method at one site or at a set of sites, with one rank and seed.

    Attributes:
        variables_at: The variables at each site, unless all of them are at all sites.
        state: The alignment and its training, once the cell has begun.
        start: The alignment before training, if the method trains.
        scores: Once it is finished, `[3 or more, test examples]`: the scores with the alignment,
            with a random one of the same sizes, and with no swap. Each further metric adds a row.
        among_answers: The same three rows for the accuracy among the task's answers, if that was
            added to the metrics.
        among_answers_on_choosers: Its mean on the examples that choose the best cell.
    """

    sites: tuple[Site, ...]
    method: Method
    sizes: dict[str, int]
    seed: int
    variables_at: dict[Site, list[str]] | None = None
    state: TrainState | None = None
    start: Alignment | None = None
    scores: Tensor | None = None
    among_answers: Tensor | None = None
    among_answers_on_choosers: float | None = None
    plan: Plan | None = None

    @property
    def locations(self) -> Locations:
        """Where the cell swaps."""
        return tuple(Location(site, name) for site in self.sites for name in self.sizes_at(site))

    def sizes_at(self, site: Site) -> dict[str, int]:
        """The number of dimensions for each variable that is at `site`."""
        names = self.variables_at[site] if self.variables_at else self.sizes
        return {name: size for name, size in self.sizes.items() if name in names}

    def begin(self, trainer: Trainer, alignment: Alignment) -> TrainState:
        """Give the cell its state, which starts from `alignment`."""
        network = trainer.executor.network
        alignment.to(network.collator.device)._made_for = network.architecture.identity
        self.start = copy.deepcopy(alignment) if self.method.trains else None
        self.state = TrainState(alignment, self.seed, trainer.config, trains=self.method.trains)
        return self.state

    def build(self, method: Method, executor: Executor) -> Alignment:
        """What `method` gives at this cell's sites. Each site has a basis of its own."""
        bases: dict[Site, Basis] = {}
        for number, site in enumerate(self.sites):
            seed = self.seed + _SEEDS_APART * number
            bases |= dict(method.build(executor, site, self.sizes_at(site), seed).items())
        return Alignment(bases)

    @property
    def found_sizes(self) -> list[dict[str, int]]:
        """The sizes of the subspaces at each site. A method may give others than `sizes`."""
        alignment = cast(Alignment, cast(TrainState, self.state).intervention)
        return [dict(alignment[site].sizes) for site in self.sites]

    def random_control(self, executor: Executor) -> Alignment:
        """Random subspaces of the sizes that were found."""
        alignment = cast(Alignment, cast(TrainState, self.state).intervention)
        is_given = isinstance(self.method, Given)
        bases: dict[Site, Basis] = {}
        for number, (site, basis) in enumerate(alignment.items()):
            seed = self.seed + _SEEDS_APART * number
            random = basis._random_control(seed) if basis._overlaps or is_given else None
            bases[site] = random or Rotation(executor.widths[site], basis.sizes, seed=seed)
        return Alignment(bases)

    def dump(self) -> archive.Archive:
        """All that has been done so far."""
        state = cast(TrainState, self.state)
        saved = archive.Archive("sweep cell", {}, {}, None)
        if not self.method.trains:  # so that it need not be computed again
            saved = saved_alignment.to_archive(cast(Alignment, state.intervention).items(), None)
        content = dump_state(state, self.scores, saved.tensors) | saved.content
        content["plan"] = self.plan and asdict(self.plan)
        content["control's sizes"] = self.found_sizes
        content["among answers"] = self.among_answers_on_choosers
        if self.among_answers is not None:
            saved.tensors["among answers"] = self.among_answers
        return replace(saved, kind="sweep cell", content=content)

    def load(self, trainer: Trainer, saved: archive.Archive) -> list[str]:
        """The inverse of `dump`. Gives the optimizer's options that have changed since."""
        state = self.state
        if state is None and self.method.trains:
            # The saved weights replace those of any start of the same shape.
            state = self.begin(trainer, self.build(METHODS["random"], trainer.executor))
        elif state is None:
            state = self.begin(trainer, Alignment(saved_alignment.from_archive(saved)))
        self.scores, changed = load_state(state, saved)
        # A cell that does not record them had a control of the sizes that were asked for.
        asked_sizes = [self.sizes_at(site) for site in self.sites]
        if saved.content.get("control's sizes", asked_sizes) != self.found_sizes:
            self.scores = None
        self.among_answers = saved.tensors.get("among answers")
        self.among_answers_on_choosers = saved.content.get("among answers")
        plan = saved.content["plan"]
        self.plan = plan and Plan(**plan | {"shortcuts": tuple(plan["shortcuts"])})
        return changed
