"""The one way to run a dataset through a model.

`Executor` is all that an analysis sees. It hands its work to three parts: `runners.py` chooses the
shortcuts and runs steps, `readout_runs.py` gives the metrics what they read, and
`activation_reader.py` reads the unedited model.
"""

import contextlib
import itertools
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from intervene.architectures.network import Network
from intervene.architectures.sharding import drawing_alike, from_shards
from intervene.data import dataset, encoding
from intervene.data.example_batch import ExampleBatch
from intervene.data.examples import Example, without_sources
from intervene.errors import InputError
from intervene.execution import image_reuse, memory
from intervene.execution.activation_reader import ActivationReader
from intervene.execution.answers import few_answers
from intervene.execution.answers.spacing import with_spaces
from intervene.execution.batching.length_groups import groups_with_equal, in_batches
from intervene.execution.config import BATCHES_AT_ONCE, ExecutionConfig
from intervene.execution.cudnn import without_cudnn
from intervene.execution.distributed import DistributedContext, agreed_config, find_processes
from intervene.execution.generation.texts import Texts
from intervene.execution.generation.writer import Writer
from intervene.execution.passes.hooked_batch import HookedBatch
from intervene.execution.passes.readouts import Outputs, metric_values, read_logits
from intervene.execution.passes.runner import PreparedStep, Runner
from intervene.execution.planner import IMAGES_ONCE, Plan
from intervene.execution.readout_runs import ReadoutRuns
from intervene.execution.runners import Runners
from intervene.execution.storage.budget import Budget, MemoryTracker
from intervene.execution.storage.fingerprint import ModelSnapshot
from intervene.execution.unchanged_pairs import unchanged_pairs
from intervene.hooks.alike import require_alike
from intervene.hooks.freezing import evaluating, frozen
from intervene.hooks.monkeypatch import Override
from intervene.hooks.relp import relp_rules
from intervene.hooks.selection import joined
from intervene.inputs.images.features import IN_USE
from intervene.interventions.bases.basis import BoundBases
from intervene.interventions.intervention import Intervention
from intervene.metrics import AMONG_ANSWERS, METRICS, Metric
from intervene.metrics.readouts import Generated, Readout, WithUnedited
from intervene.sites import Locations, Site
from intervene.utils.activations import Activations, Ints

# A larger cache is freed when its fit returns, since most fits are never audited.
_KEPT_SHARE_OF_BUDGET = 0.1
# For the id of each model, this has the one executor that still keeps the cache of a fit.
_LATEST_KEPT: "weakref.WeakValueDictionary[int, Executor]" = weakref.WeakValueDictionary()


def without_labels(inputs: Iterable[Any]) -> list[Example]:
    """Inputs as a split for an executor, for an analysis that scores no answer."""
    return [Example(item, {}, 0) for item in inputs]


class Executor:
    """An encoded dataset on a frozen model. It owns the plan, the cache and the self-check.

    The shortcuts are chosen and the cache is filled when the first step needs them. `open` makes
    one, and describes these arguments.

    Attributes:
        network: The model.
        data: The encoded examples. `data.splits` has the indices of each split's.
        splits: The examples as the user gave them.
    """

    def __init__(
        self,
        network: Network,
        data: dataset.EncodedDataset,
        groups: Sequence[Locations],
        config: ExecutionConfig,
        *,
        splits: Mapping[str, Iterable[Example]],
        together: bool,
        is_frozen: bool = True,
        references: Mapping[str, str] | None = None,
        processes: DistributedContext | None = None,
    ) -> None:
        self.network = network
        self.data = data
        self.splits = splits
        self._runners = Runners(
            network, data, groups, config, together=together, processes=processes
        )
        self._reader = ActivationReader(self._runners)
        self._texts = Texts(network, Writer(self._runners, self._reader, is_frozen=is_frozen))
        self._readouts = ReadoutRuns(
            self._runners, self._texts, references or {}, is_frozen=is_frozen
        )
        # While the cache of a fit is kept, this is the model as it was when it filled that cache.
        self._snapshot: ModelSnapshot | None = None
        self._memory: dict[str, int] = {}
        self._image_features = IN_USE.get()

    @classmethod
    @contextlib.contextmanager
    def open(
        cls,
        network: Network,
        splits: Mapping[str, Iterable[Example]],
        groups: Sequence[Locations],
        config: ExecutionConfig,
        metrics: Sequence[Metric] = (),
        *,
        together: bool | None = None,
        freeze: bool = True,
        cache_activations: bool = True,
        with_sources: bool = True,
        references: Mapping[str, str] | None = None,
        processes: DistributedContext | None = None,
    ) -> Iterator[Self]:
        """Check and encode the examples, and hold the model in evaluation mode within the block.

        Gradients are off there until a trainer turns them on. The model is as before afterwards.

        Args:
            splits: The examples of each named part, such as `"train"`.
            groups: The `locations` of each intervention that will run. An intervention may also
                use only some of a group's locations, or none.
            metrics: All that will be scored, the loss included.
            together: Whether several interventions may share a pass. By default they may if there
                are several groups.
            freeze: Whether the model's weights take no gradients.
            cache_activations: `False` is for an analysis that runs only hooks of its own. The
                examples are then checked against `groups`, but nothing is cached for those.
            with_sources: `False` leaves out the examples' sources, which no edit then reads.
            references: Maps a split to another of the same length. A metric that compares with
                the unedited model then compares each example with its counterpart there.
            processes: Those that divide each batch among them.
        """
        locations = list(dict.fromkeys(itertools.chain(*groups)))
        for location in locations:
            network.architecture.locate(location.site)
            network.architecture.locate(location.source_site)
        scores_base_labels = any(metric.readout.scores_base_labels for metric in metrics)
        has_users_function = any(hasattr(metric, "function") for metric in metrics)
        sites = [site for at in locations for site in (at.site, at.source_site)]
        reuses_images = image_reuse.may_reuse(network, sites, config)
        mode = frozen if freeze else evaluating
        net, shards = network.net, find_processes(network, wanted=False)
        with (
            (processes or shards).together(),
            torch.inference_mode(False),
            torch.no_grad(),
            mode(net),
            without_cudnn(net),
            drawing_alike(net),
            image_reuse.reusing(network, config, freeze and reuses_images),
        ):
            config = agreed_config(network, config, shards)
            splits = {name: encoding.rereadable(part, name) for name, part in splits.items()}
            given: list[Example] = []
            if any(metric.readout.reads_examples for metric in metrics):
                given = list(itertools.chain(*splits.values()))
            if given and all(metric.readout.reads_examples for metric in metrics):
                splits = encoding.with_labels_optional(splits)
            if not with_sources:
                splits = {name: without_sources(part) for name, part in splits.items()}
            splits = with_spaces(network, splits, config.batch_size)
            data = encoding.build(
                network,
                locations,
                splits,
                with_base_labels=scores_base_labels,
                keeps_all_tokens=not metrics or has_users_function,
            )
            image_reuse.check(network, data.table, config.cache)
            if not cache_activations:
                groups = [()]
            executor = cls(
                network,
                replace(data, examples=given) if given else data,
                groups,
                config,
                splits=splits,
                together=len(groups) > 1 if together is None else together,
                is_frozen=freeze,
                references=references,
                processes=processes,
            )
            if metrics and all(isinstance(metric.readout, Generated) for metric in metrics):
                executor._runners.use_no_cache()  # generation has shortcuts of its own
            yield executor

    @staticmethod
    def with_spaces(
        network: Network, examples: list[Example], config: ExecutionConfig
    ) -> list[Example]:
        """`examples` with the spaces that `open` would put before their answers."""
        with torch.no_grad(), frozen(network.net), without_cudnn(network.net):
            return list(with_spaces(network, {"": examples}, config.batch_size)[""])

    @property
    def config(self) -> ExecutionConfig:
        """The batch size and the run options."""
        return self._runners.config

    @property
    def plan(self) -> Plan:
        """The shortcuts in use."""
        plan, writer = self._runners.plan, self._texts.writer
        shortcuts = tuple(dict.fromkeys([*plan.shortcuts, *writer.shortcuts]))
        fallbacks = writer.fallbacks | plan.fallbacks
        if self._image_features and self._image_features.objection == "":
            shortcuts += (IMAGES_ONCE,)
        elif objection := self.config.images.objection:
            fallbacks[IMAGES_ONCE] = objection
        return replace(plan, shortcuts=shortcuts, fallbacks=fallbacks, memory=self._memory)

    def with_data(
        self,
        data: dataset.EncodedDataset,
        config: ExecutionConfig,
        splits: Mapping[str, Iterable[Example]] | None = None,
    ) -> "Executor":
        """An executor with this one's cache, for the same inputs with perhaps other labels."""
        executor = Executor(
            self.network,
            data,
            self._runners.groups,
            config,
            splits=self.splits if splits is None else splits,
            together=self._runners.together,
        )
        executor._runners.use_cache_of(self._runners)
        return executor

    def for_part(self, examples: Ints, groups: Sequence[Locations]) -> "Executor":
        """An executor for some of these examples and groups, which caches only what those need.

        With no groups, it serves `hooked_batches` alone.
        """
        executor = Executor(
            self.network,
            self.data,
            groups or [()],
            self.config,
            splits=self.splits,
            together=len(groups) > 0,
        )
        executor._runners.examples = self.batch(examples).with_extras().indices
        return executor

    def memory_limit(self) -> float:
        """The bytes that the budget allows on the model's device."""
        return MemoryTracker(self.config.budget or Budget()).limit(self.network.collator.device)

    def limit_batches(self, bytes_per_example: int) -> None:
        """Lower the batch size until what an analysis keeps of a batch fits the budget."""
        size = min(self.config.batch_size, self.memory_limit() / bytes_per_example)
        self._runners.config = replace(self.config, batch_size=max(1, int(size)))

    def batch(self, examples: Ints) -> ExampleBatch:
        """Some examples of the dataset, as `prepare` and the metrics take them."""
        return self._runners.plain.batch(examples)

    def pass_groups(self, interventions: Sequence[Intervention], rows: int) -> list[list[int]]:
        """The places of the interventions that can share a step, on batches of `rows` examples."""
        return self._runner.groups(interventions, rows)

    def rows_per_pass(self, intervention: Intervention) -> int:
        """About how many rows one shared pass can take with `intervention`."""
        return self._runner.capacity(intervention)

    def logits(self, examples: Ints, intervention: Intervention | None = None) -> Tensor:
        """The logits at the labels of a few examples, from one run with no shortcut."""
        if intervention is None:
            intervention = Intervention()
        return self._runners.plain.logits(examples, intervention)

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """If processes have divided a batch, give each parameter the gradient of the whole."""
        if self._runners.split:
            self._runners.split.sum_gradients(parameters)

    def leading(self, metrics: Sequence[Metric], *, fill_cache: bool = True) -> list[Metric]:
        """`metrics`, with the accuracy among the task's answers in front of `accuracy`.

        That is added only where the examples share a few answers, and the unedited model mostly
        gives none of them, so that `accuracy` is near 0 whatever an edit does.

        Args:
            fill_cache: Whether the few examples that decide this may run from the cache.
        """
        metrics = list(metrics)
        names = [metric.name for metric in metrics]
        if METRICS["accuracy"] not in metrics or AMONG_ANSWERS in names:
            return metrics
        if few_answers.has_few_answers(self.network, self.data):
            uses_cache = fill_cache and not self._runners.split
            runner = self._runner if uses_cache else self._runners.plain
            if few_answers.mostly_gives_none(runner):
                metrics.insert(names.index("accuracy"), METRICS[AMONG_ANSWERS])
        return metrics

    def prepare(self, batch: ExampleBatch, interventions: Sequence[Intervention]) -> PreparedStep:
        """The host's half of a step: all indices and inputs, and what the cache has for them.

        Args:
            interventions: One of `pass_groups`, or a part of one in order.
        """
        return self._runners.prepare(batch, interventions)

    def forward(
        self, step: PreparedStep, readouts: Iterable[Readout], bound: BoundBases | None = None
    ) -> list[Outputs]:
        """The device's half of a step: each of `readouts`, for each of its interventions."""
        return self._readouts.forward(step, readouts, bound)

    def outputs(
        self,
        interventions: Sequence[Intervention],
        examples: Ints,
        readouts: Sequence[Readout],
        *,
        progress: bool = True,
    ) -> Iterator[tuple[int, ExampleBatch, Outputs]]:
        """Run `examples` with each intervention. Yields its place, a batch, and the readouts."""
        require_alike(self.network.net, (edit for each in interventions for edit in each.edits))
        rows = self.data.rows_of(examples)
        groups = self.pass_groups(interventions, min(self.config.batch_size, int(rows.sum())))
        size = self._examples_per_batch(int(rows.max()))
        steps = list(itertools.product(range(0, len(examples), size), groups))
        bound = BoundBases()
        shows_progress = progress and self.config.progress
        for start, group in tqdm(steps, desc="evaluating", leave=False, disable=not shows_progress):
            batch = self._runner.batch(examples[start : start + size], start)
            together = [interventions[place] for place in group]
            with torch.no_grad():
                logits = self._remembered_logits(batch, together, readouts)
                if logits is not None:
                    outputs = [read_logits(readouts, logits, batch)]
                elif all(isinstance(readout, Generated) for readout in readouts):
                    step = PreparedStep(batch, batch, together, passes=[], order=None)
                    outputs = self.forward(step, readouts)
                else:
                    outputs = self.forward(self.prepare(batch, together), readouts, bound)
            for place, output in zip(group, outputs, strict=True):
                yield place, batch, output

    def score(
        self,
        interventions: Sequence[Intervention],
        examples: Ints,
        *metrics: Metric,
        progress: bool = True,
    ) -> Tensor:
        """The value of each metric: `[metrics, interventions, examples]`, on the CPU."""
        readouts = [metric.readout for metric in metrics]
        batch_scores: list[list[Tensor]] = [[] for _ in interventions]
        results = self.outputs(interventions, examples, readouts, progress=progress)
        for place, batch, outputs in results:
            by_metric = [values.float() for values in metric_values(metrics, outputs, batch)]
            batch_scores[place].append(torch.stack(by_metric))
        self._texts.warn_of_unreached()
        by_intervention = [torch.cat(batches, dim=1) for batches in batch_scores]
        scores = torch.stack(by_intervention, dim=1).cpu()
        # Unlike machines round differently, and the shards must make the same choices from these.
        scores = from_shards(self.network.net, scores)[0]
        return self.data.require_finite(scores, examples)

    def texts(self, metric: Metric, intervention: Intervention, examples: Ints) -> list[str] | None:
        """What the model wrote when `examples` were last scored so, if `metric` reads text."""
        if not isinstance(metric.readout, Generated):
            return None
        return self._texts.latest(metric.readout, intervention, examples)

    def score_patches(
        self, patches: Sequence[Intervention], examples: Ints, unedited: Tensor, *metrics: Metric
    ) -> Tensor:
        """`score`, for swaps from each example's source. Pairs that they cannot change do not run.

        Args:
            unedited: The scores with no patch, `[metrics, examples]`.
        """
        scores = unedited[:, None].repeat(1, len(patches), 1)
        cache = self._runner.cache
        # If prefixes are reused, the self-check has shown that the model is causal.
        is_causal = bool(cache and cache.prefixes)
        groups = self.pass_groups(patches, min(self.config.batch_size, len(examples)))
        is_quiet = not self.config.progress
        with tqdm(total=len(patches), desc="patching", unit="cell", disable=is_quiet) as bar:
            for group in groups:
                together = [patches[place] for place in group]
                changed = np.arange(len(examples))
                if is_causal:
                    changed = np.flatnonzero(~unchanged_pairs(self.data, together, examples))
                if len(changed):
                    cells = np.ix_(np.arange(len(metrics)), np.array(group), changed)
                    scores[cells] = self.score(
                        together, examples[changed], *metrics, progress=False
                    )
                bar.update(len(group))
        return scores

    def hooked_batch(self, examples: Ints) -> HookedBatch:
        """`examples` as one batch that takes an analysis's own hooks."""
        return HookedBatch(self._runner, self.batch(examples), self._gradient_rules)

    def hooked_batches(
        self, examples: Ints, title: str, bytes_per_token: int = 0
    ) -> Iterator[tuple[Ints, HookedBatch]]:
        """Such batches, of like length. Yields the places in `examples` that each one has.

        Args:
            title: For the progress bar.
            bytes_per_token: What the analysis keeps of a batch. Batches shrink to fit the budget.
        """
        if not len(examples):
            return
        data = self.data
        lengths = data.lengths[data.bases[examples]]
        rows_per_example = int(data.rows_of(examples).max())
        size = self._examples_per_batch(rows_per_example)
        bytes_per_example = bytes_per_token * int(lengths.max()) * rows_per_example
        if bytes_per_example:
            limit = self.memory_limit()
            if bytes_per_example > limit:
                raise InputError(
                    f"One example needs {bytes_per_example / 1e6:.4g} MB here, and the budget is "
                    f"{limit / 1e6:.4g} MB. Raise it with budget=, or use shorter inputs."
                )
            size = int(min(size, limit / bytes_per_example))
        groups = [np.argsort(-lengths, kind="stable")]
        if self._runners.plain.sees_padding:
            source_lengths = [data.lengths[rows[examples]] for rows in data.sources.values()]
            groups = groups_with_equal(-lengths, *source_lengths)
        batches = in_batches(groups, size)
        shows_progress = self.config.progress and len(batches) > 1
        for places in tqdm(batches, desc=title, leave=False, disable=not shows_progress):
            yield places, self.hooked_batch(examples[places])

    def activations(self, site: Site, rows: Ints) -> Activations:
        """The model's own activations at `site`, as a basis there meets them.

        They are `[rows, tokens, width]`, with a count of tokens for each row.

        Args:
            rows: Inputs of the dataset's table, such as `data.bases[examples]`.
        """
        selected = self._reader.selected(site, rows)
        return joined(selected, site.pad_to) if site.across == "concat" else selected

    def read(
        self, sites: Sequence[Site], rows: Ints, title: str | None = None
    ) -> Iterator[tuple[Ints, list[Activations]]]:
        """Run `rows` of the table as far as the last of `sites`. Yields rows and values."""
        return self._reader.batches(sites, rows, title)

    def read_edited(
        self, sites: Sequence[Site], intervention: Intervention, title: str | None, examples: Ints
    ) -> Iterator[tuple[Ints, list[Activations]]]:
        """The same for `examples`, under `intervention`. Yields some of them, and their values."""
        require_alike(self.network.net, intervention.edits)
        return self._reader.edited(sites, intervention, title, examples)

    def paired_activations(self, site: Site, variable: str) -> list[Activations]:
        """Those of the bases and of the sources of the training examples that swap `variable`."""
        examples = self.data.swapping(variable, "train")
        bases = self.activations(site, self.data.bases[examples])
        sources = self.activations(site, self.data.sources[variable][examples])
        if site.across == "mean":
            return [bases.averaged(), sources.averaged()]
        return [bases, sources]

    def pairs(self, site: Site, variable: str) -> list[Tensor]:
        """The same as two tensors `[points, width]`, in step. Each selected token is a point."""
        return [read.real_tokens() for read in self.paired_activations(site, variable)]

    @cached_property
    def widths(self) -> dict[Site, int]:
        """The width that a basis meets at each site."""
        return self._reader.widths()

    @contextlib.contextmanager
    def training(self, fits: Sequence[Locations] | None = None) -> Iterator[None]:
        """Fill the cache for a fit. A small one stays for an audit, until the model's next fit.

        Args:
            fits: The locations of each fit that will run, if the cache need not serve all groups.
        """
        if fits is not None:
            self._runners.groups = list(dict.fromkeys(fits))
            self._runners.together = len(fits) > 1
            self._drop_caches()
        earlier = _LATEST_KEPT.pop(id(self.network), None)
        if earlier is not None:
            earlier._drop_caches()
            earlier._snapshot = None
        self._plan_memory()
        cache = None if self._runners.split else self._runner.cache
        if cache and cache.workload.memory.uses_at_most(_KEPT_SHARE_OF_BUDGET):
            if cache.workload.shared:
                self._snapshot = cache.workload.shared.snapshot
            else:
                self._snapshot = ModelSnapshot(self.network, self.data.table)
            _LATEST_KEPT[id(self.network)] = self
        yield
        self._readouts.drop_cache()
        if self._snapshot is None:
            self._runners.drop_cache()

    def still_serves(self, network: Network, locations: Locations) -> bool:
        """Whether a kept cache covers `locations`, and `network` is its model, unchanged."""
        if self._snapshot is None or network is not self.network:
            return False
        return locations in self._runners.groups and self._snapshot.matches(network)

    @property
    def _runner(self) -> Runner:
        return self._runners.tuned

    @cached_property
    def _gradient_rules(self) -> dict[nn.Module, Override]:
        return relp_rules(self.network.net) if self.config.gradient == "relp" else {}

    def _plan_memory(self) -> None:
        """Refuse a step that cannot fit: before the cache is filled, and again beside it."""
        network, size = self.network, self.config.batch_size
        if self._runners.split:
            size = self._runners.split.rows_of(size)
        step_bytes = partial(memory.step_bytes, network, self.data, self._runners.groups, size)
        may_reuse = self.config.replay and network.architecture.is_causal
        memory.require_room(step_bytes(reuses_prefix=may_reuse), self.config.batch_size, Counter())
        plan = self._runners.plan
        cached = Counter({torch.device(at): n for at, n in plan.placement.items() if at != "disk"})
        step = step_bytes(reuses_prefix="reuse_prefix" in plan.shortcuts)
        memory.require_room(step, self.config.batch_size, cached)
        needed = memory.weight_bytes(network) + cached + step
        self._memory = {str(device): total for device, total in needed.items()}

    def _drop_caches(self) -> None:
        self._runners.drop_cache()
        self._readouts.drop_cache()

    def _examples_per_batch(self, rows_per_example: int) -> int:
        """The batch size, or fewer if each example runs as many rows, one for each answer."""
        most_rows = BATCHES_AT_ONCE * self.config.batch_size
        return min(self.config.batch_size, max(1, most_rows // rows_per_example))

    def _remembered_logits(
        self,
        batch: ExampleBatch,
        interventions: Sequence[Intervention],
        readouts: Sequence[Readout],
    ) -> Tensor | None:
        """A classifier's logits with no edit, which calls that share a `Cache` compute once."""
        cache = self._runner.cache
        is_unedited = len(interventions) == 1 and not interventions[0].locations
        if not is_unedited or cache is None or not self.network.architecture.classifies:
            return None
        if any(isinstance(readout, WithUnedited) for readout in readouts):
            return None
        shared, table = cache.workload.shared, cache.workload.tokens
        if not shared or not table:
            return None
        keys = [table.rows[row].tokens for row in self.data.bases[batch.indices]]
        example_of = dict(zip(keys, batch.indices, strict=True))
        new_keys = [key for key in example_of if key not in shared.logits]
        if new_keys:
            logits = self._runner.logits(np.array([example_of[key] for key in new_keys]))
            shared.logits.update(zip(new_keys, logits, strict=True))
        return torch.stack([shared.logits[key] for key in keys])
