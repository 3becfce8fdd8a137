"""The training loop, for one intervention or for many that share their passes."""

import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import cast

import numpy as np
import torch
from tqdm.auto import tqdm

from intervene.errors import InputError
from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.metrics import Metric
from intervene.metrics.functions import LossOfBatch
from intervene.training.config import TrainConfig
from intervene.training.fit_group import FitGroup
from intervene.training.natural import Covariances, rising_steps
from intervene.training.state import TrainState
from intervene.utils.activations import Ints
from intervene.utils.warn import warn


class Trainer:
    """Trains on the `train` part of an executor's data, and validates on `validation`.

    Args:
        rows_at_once: For one fit alone, the most examples in a backward pass. Gradients accumulate
            over the rest of a step.

    Attributes:
        avoids_stalls: Whether rotations keep their steps up, and a natural fit's penalty comes in
            gradually. It is false only for a saved job that began without these.
    """

    def __init__(
        self, executor: Executor, config: TrainConfig, rows_at_once: int | None = None
    ) -> None:
        if any(weight.is_inference() for weight in executor.network.net.parameters()):
            raise InputError(
                "The model was loaded under torch.inference_mode(), so no gradient can pass "
                "through it. Load it outside that mode, or use copy.deepcopy(net) there."
            )
        self.executor, self.config, self._rows_at_once = executor, config, rows_at_once
        self.loss, self.metrics = config.checked_loss(executor.data), config.scored[1:]
        self.metric = self.metrics[0]
        self.examples = executor.data.splits["train"]
        self.steps = math.ceil(len(self.examples) / config.batch_size)
        self.avoids_stalls = True
        self._orders: dict[int, tuple[torch.Generator, int, Ints]] = {}

    @cached_property
    def added_metrics(self) -> list[Metric]:
        """The accuracy among the task's answers, if that is needed and was not asked for."""
        with_added = self.executor.leading(self.metrics)
        return [metric for metric in with_added if metric not in self.metrics]

    def require_sources(self) -> None:
        """Raise if no training example has a source, and warn if some variable has none."""
        sources = self.executor.data.sources
        idle = [name for name, rows in sources.items() if (rows[self.examples] < 0).all()]
        if idle and len(idle) == len(sources):
            raise InputError("No training example has a source, so there is nothing to learn from.")
        if idle:
            warn(f"No training example swaps {idle}, which stays untrained.")

    def train(
        self,
        states: Sequence[TrainState],
        title: str = "training",
        after_epoch: Callable[[TrainState], object] = lambda state: None,
        pause_after: int | None = None,
        after_round: Callable[[], object] = lambda: None,
    ) -> None:
        """Train each of `states` from where it is to its end, and leave it at its best epoch.

        Args:
            pause_after: An epoch at which to leave them as they are, for a later call to go on.
            after_round: Is called once for each epoch, however many of `states` take part in it.
        """
        last = min(pause_after or self.config.epochs, self.config.epochs)
        self._score_only([state for state in states if not (state.optimizer or state.history)])
        states = [state for state in states if state.optimizer]
        plan = self.executor.plan  # which fills the cache, before the progress bar appears
        if self.config.natural:
            self._keep_natural(states)
        with tqdm(
            total=len(states) * last * self.steps,
            initial=sum(min(len(state.losses), last * self.steps) for state in states),
            desc=title,
            unit="step",
            postfix=plan._needs if plan.memory else None,
            disable=not (self.executor.config.progress and states),
        ) as bar:
            for done in range(last):
                hindmost = [x for x in states if len(x.history) == done and not x.is_done]
                for group in self._groups(hindmost):
                    for state in self._epoch(group, done + 1, bar.update):
                        after_epoch(state)
                        if state.is_done:  # patience may have saved some epochs
                            bar.update((last - len(state.history)) * self.steps)
                if len(states) == 1 and hindmost:
                    bar.set_postfix(states[0].history[-1], refresh=False)
                after_round()
        for state in states:
            if state.is_done:
                state.finish()

    def score_as_kept(self, states: Sequence[TrainState]) -> None:
        """Score finished fits on the training examples. An epoch's running means lag behind."""
        means = self._means(states, self.examples, [self.metric])
        for state, (loss, score) in zip(states, means, strict=True):
            state.history[-1] |= {"final_loss": loss, "final_value": score}

    def _keep_natural(self, states: Sequence[TrainState]) -> None:
        covariances = Covariances(self.executor)
        for state in states:
            alignment = cast(Alignment, state.intervention)
            state.natural = covariances.rotations_of(alignment, self.config.natural)
            if self.avoids_stalls:
                state.rising_steps = rising_steps(self.config.epochs * self.steps)
            if not state.history:  # a resumed fit has begun already
                state.first_to_keep = math.ceil(2 * state.rising_steps / self.steps)
                for rotation in state.natural:
                    rotation.begin()

    def _groups(self, states: Sequence[TrainState]) -> Iterator[FitGroup]:
        """`states` in groups that fit in one pass."""
        if not states:
            return
        # A row holds fits at the same locations, and at most one for each seed.
        rows_by_place: dict[Hashable, dict[int, TrainState]] = {}
        for state in states:
            locations, copy = state.intervention.locations, 0
            while state.seed in rows_by_place.setdefault((locations, copy), {}):
                copy += 1
            rows_by_place[locations, copy][state.seed] = state
        rows, executor = list(rows_by_place.values()), self.executor
        one_of_each = [next(iter(row.values())).intervention for row in rows]
        seeds = list(dict.fromkeys(state.seed for state in states))
        size = min(self.config.batch_size, len(self.examples))
        seeds_per_pass = max(1, min(map(executor.rows_per_pass, one_of_each)) // size)
        for start in range(0, len(seeds), seeds_per_pass):
            some_seeds = seeds[start : start + seeds_per_pass]
            for places in executor.pass_groups(one_of_each, size * len(some_seeds)):
                some_rows = [rows[place] for place in places]
                used = [seed for seed in some_seeds if any(seed in row for row in some_rows)]
                grid = [[row.get(seed) for seed in used] for row in some_rows]
                if used:
                    grid = [row for row in grid if any(row)]
                    yield FitGroup(executor, self.loss, self.metric, grid, self.avoids_stalls)

    def _order(self, seed: int, epoch: int) -> Ints:
        """The training examples in their order for `epoch`: the seed's `epoch`-th permutation."""
        examples = self.examples
        if not self.config.shuffle:
            return examples
        generator, drawn, order = self._orders.get(seed, (torch.Generator(), epoch + 1, examples))
        if drawn > epoch:
            generator, drawn = generator.manual_seed(seed), 0
        for _ in range(drawn, epoch):
            order = examples[
                torch.randperm(len(examples), generator=generator, device="cpu").numpy()
            ]
        self._orders[seed] = generator, epoch, order
        return order

    def _epoch(
        self, group: FitGroup, epoch: int, tick: Callable[[int], object]
    ) -> list[TrainState]:
        orders = np.stack([self._order(seed, epoch) for seed in group.seeds])
        states, size = group.states, self.config.batch_size
        random_state = contextlib.ExitStack()
        try:
            if any(edit._has_own_forward for edit in states[0].intervention.edits):
                device = self.executor.network.collator.device
                random_state.enter_context(_seeded(1_000_003 * states[0].seed + epoch, device))
            starts = range(0, len(self.examples), size)
            for step, start in enumerate(starts, start=(epoch - 1) * self.steps):
                for state in states:
                    state.intervention._anneal(step / (self.steps * self.config.epochs), step)
                with torch.enable_grad():
                    lr_factor = self.config.lr_factor(step, self.steps * self.config.epochs)
                    group.step(orders[:, start : start + size], lr_factor, self._rows_at_once)
                tick(len(states))
        finally:
            random_state.close()
            for state in states:
                state.intervention._anneal(None)
        for state in states:
            state.end_epoch()
        self._validate(states)
        return states

    def _score_only(self, states: Sequence[TrainState]) -> None:
        """Give each of `states`, which do not train, an epoch 0 with its loss and score."""
        means = self._means(states, self.examples, [self.metric])
        for state, (loss, score) in zip(states, means, strict=True):
            state.history.append({"epoch": 0, "loss": loss, "value": score})
        self._validate(states)

    def _validate(self, states: Sequence[TrainState]) -> None:
        examples = self.executor.data.splits.get("validation")
        if states and examples is not None:
            metrics = [*self.metrics, *self.added_metrics]
            means = self._means(states, examples, metrics)
            names = [metric.name for metric in metrics] if len(metrics) > 1 else []
            for state, (loss, *scores) in zip(states, means, strict=True):
                state.record_validation(loss, scores[0], dict(zip(names, scores, strict=False)))

    def _means(
        self, states: Sequence[TrainState], examples: Ints, metrics: Sequence[Metric]
    ) -> list[list[float]]:
        """The loss and each metric of each of `states` on `examples`."""
        if not states:
            return []
        interventions, loss = [state.intervention for state in states], LossOfBatch(self.loss)
        scores = self.executor.score(interventions, examples, loss, *metrics, progress=False)
        return scores.double().mean(2).T.tolist()


@contextlib.contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Make an edit's dropout depend on `seed` alone, and then restore the user's random state."""
    cards = [device.index or 0] if device.type == "cuda" and torch.cuda.is_initialized() else []
    with torch.random.fork_rng(cards):
        on_cards = [torch.cuda.default_generators[card] for card in cards]
        for generator in (torch.default_generator, *on_cards):
            generator.manual_seed(seed % 2**63)
        yield
