"""The one way to run a dataset through a model."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from intervene.architectures.network import Network
from intervene.data import dataset, encoding
from intervene.data.example_batch import ExampleBatch
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.answers import few_answers
from intervene.execution.answers.spacing import with_spaces
from intervene.execution.attention_backend import without_cudnn
from intervene.execution.batching.length_groups import with_equal
from intervene.execution.config import BATCHES_AT_ONCE, ExecutionConfig
from intervene.execution.distributed import DistributedContext, SplitBatches
from intervene.execution.passes.generation import generate_texts
from intervene.execution.passes.hooked_batch import HookedBatch
from intervene.execution.passes.runner import Outputs, PreparedStep, Runner
from intervene.execution.passes.unedited import UneditedOutputs
from intervene.execution.planner import Plan, choose_runner
from intervene.execution.storage.budget import Budget, MemoryTracker
from intervene.execution.storage.fingerprint import ModelSnapshot
from intervene.execution.unchanged_pairs import unchanged_pairs
from intervene.hooks.core import forward
from intervene.hooks.freezing import evaluating, frozen
from intervene.hooks.monkeypatch import overridden
from intervene.hooks.run import Capture, run
from intervene.hooks.selection import joined
from intervene.interventions.bases.basis import BoundBases
from intervene.interventions.intervention import Intervention
from intervene.metrics import AMONG_ANSWERS, METRICS, Metric
from intervene.metrics.readouts import AmongAnswers, Generated, LabelScores, Readout, WithUnedited
from intervene.sites import Locations, Site
from intervene.utils.activations import Activations, Ints

# A larger cache is freed when its fit returns, since most fits are never audited.
_KEPT_SHARE_OF_BUDGET = 0.1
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
        self.network, self.data, self.config, self.splits = network, data, config, splits
        self._groups, self._together = groups, together
        self._processes = processes or DistributedContext()
        self._plain = Runner(network, data, batch_size=config.batch_size)
        # For each example, the one whose unedited output a metric compares it with.
        self._references = np.arange(len(data))
        for name, reference in (references or {}).items():
            self._references[data.splits[name]] = data.splits[reference]
        self._unedited = UneditedOutputs(len(data), is_frozen=is_frozen)
        self._chosen: tuple[Runner, Plan] | None = None
        self._snapshot: ModelSnapshot | None = None
        self._with_choices: Executor | None = None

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
            references: Maps a split to another of the same length. A metric that compares with
                the unedited model then compares each example with its counterpart there.
            processes: Those that divide each batch among them.
        """
        locations = list(dict.fromkeys(itertools.chain(*groups)))
        for site, _ in locations:
            network.architecture.locate(site)
        mode = frozen if freeze else evaluating
        with torch.inference_mode(False), torch.no_grad(), mode(network.net), without_cudnn():
            splits = {name: encoding.rereadable(part, name) for name, part in splits.items()}
            splits = with_spaces(network, splits, config.batch_size)
            data = encoding.build(
                network,
                locations,
                splits,
                with_base_labels=any(metric.readout.scores_base_labels for metric in metrics),
                keeps_all_tokens=not metrics or any(hasattr(x, "function") for x in metrics),
            )
            if not cache_activations:
                groups = [()]
            yield cls(
                network,
                data,
                groups,
                config,
                splits=splits,
                together=len(groups) > 1 if together is None else together,
                is_frozen=freeze,
                references=references,
                processes=processes,
            )

    @property
    def plan(self) -> Plan:
        """The shortcuts in use."""
        runner, plan = self._choose()
        problem = runner.graphs and runner.graphs.problem
        return plan._without("cuda_graphs", problem) if problem else plan

    def fill_cache(self) -> None:
        """Choose the shortcuts and fill the cache now, and not when the first step needs them."""
        self._choose()

    def with_data(
        self,
        data: dataset.EncodedDataset,
        config: ExecutionConfig,
        splits: Mapping[str, Iterable[Example]] | None = None,
    ) -> "Executor":
        """An executor with this one's cache, for the same inputs with perhaps other labels."""
        splits = self.splits if splits is None else splits
        other = Executor(
            self.network, data, self._groups, config, splits=splits, together=self._together
        )
        runner = Runner(self.network, data, self._runner.cache, batch_size=config.batch_size)
        other._chosen = runner, self.plan
        return other

    def limit_batches(self, bytes_per_example: int) -> None:
        """Lower the batch size until what an analysis keeps of a batch fits the budget."""
        limit = MemoryTracker(self.config.budget or Budget()).limit(self.network.collator.device)
        size = max(1, int(min(self.config.batch_size, limit / bytes_per_example)))
        self.config = replace(self.config, batch_size=size)

    def batch(self, examples: Ints) -> ExampleBatch:
        """Some examples of the dataset, as `prepare` and the metrics take them."""
        return self._plain.batch(examples)

    def pass_groups(self, interventions: Sequence[Intervention], rows: int) -> list[list[int]]:
        """The places of the interventions that can share a step, on batches of `rows` examples."""
        return self._runner.groups(interventions, rows)

    def rows_per_pass(self, intervention: Intervention) -> int:
        """About how many rows one shared pass can take with `intervention`."""
        return self._runner.capacity(intervention)

    def logits(self, examples: Ints, intervention: Intervention | None = None) -> Tensor:
        """The logits at the labels of a few examples, from one run with no shortcut."""
        return self._plain.logits(
            examples, Intervention() if intervention is None else intervention
        )

    def sum_gradients(self, parameters: Sequence[Tensor]) -> None:
        """If processes have divided a batch, give each parameter the gradient of the whole."""
        if self._split:
            self._split.sum_gradients(parameters)

    def leading(self, metrics: Sequence[Metric], *, fill_cache: bool = True) -> list[Metric]:
        """`metrics`, with the accuracy among the task's answers in front of `accuracy`.

        That is added only where the examples share a few answers, and the unedited model mostly
        gives none of them, so that `accuracy` is near 0 whatever an edit does.

        Args:
            fill_cache: Whether the few examples that decide this may run from the cache.
        """
        metrics, names = list(metrics), [metric.name for metric in metrics]
        if METRICS["accuracy"] not in metrics or AMONG_ANSWERS in names:
            return metrics
        if few_answers.has_few_answers(self.network, self.data):
            runner = self._runner if fill_cache and not self._split else self._plain
            if few_answers.mostly_gives_none(runner):
                metrics.insert(names.index("accuracy"), METRICS[AMONG_ANSWERS])
        return metrics

    def prepare(self, batch: ExampleBatch, interventions: Sequence[Intervention]) -> PreparedStep:
        """The host's half of a step: all indices and inputs, and what the cache has for them.

        Args:
            interventions: One of `pass_groups`, or a part of one in order.
        """
        if self._split:
            return self._split.prepare(self._runner, batch, interventions)
        return self._runner.prepare(batch, interventions)

    def forward(
        self, step: PreparedStep, readouts: Iterable[Readout], bound: BoundBases | None = None
    ) -> list[Outputs]:
        """The device's half of a step: each of `readouts`, for each of its interventions."""
        readouts, batch = list(dict.fromkeys(readouts)), step.batch
        inner = [own.inner if isinstance(own, WithUnedited) else own for own in readouts]
        outputs: list[Outputs] = [{} for _ in step.interventions]
        from_logits = [own for own in inner if not isinstance(own, Generated)]
        runs_choices = AmongAnswers() in readouts and AmongAnswers.needs_choices(self.data)
        if runs_choices:
            from_logits.remove(AmongAnswers())
        if from_logits:
            outputs = self._runner.forward(step, from_logits, bound)
            outputs = self._split.gather(batch, outputs) if self._split else outputs
        for readout in readouts:
            if isinstance(readout, WithUnedited):
                unedited = self._without_edits(readout.inner, step, outputs)
                for output in outputs:
                    output[readout] = torch.stack([output[readout.inner], unedited], dim=1)
            elif isinstance(readout, Generated):
                count = readout.new_tokens(batch)
                for own, output in zip(step.interventions, outputs, strict=True):
                    with overridden(self._plain.float32_head):
                        texts = generate_texts(self.network, batch, own, count, self._selected)
                    output[readout] = readout.from_texts(texts, batch)
        if runs_choices:
            for output, margins in zip(outputs, self._among_answers(step, bound), strict=True):
                output[AmongAnswers()] = margins
        return outputs

    def outputs(
        self,
        interventions: Sequence[Intervention],
        examples: Ints,
        readouts: Sequence[Readout],
        *,
        progress: bool = True,
    ) -> Iterator[tuple[int, ExampleBatch, Outputs]]:
        """Run `examples` with each intervention. Yields its place, a batch, and the readouts."""
        size, bound = self.config.batch_size, BoundBases()
        rows = self.data.rows_of(examples)
        groups = self._runner.groups(interventions, min(size, int(rows.sum())))
        size = min(size, max(1, BATCHES_AT_ONCE * size // int(rows.max())))
        steps = list(itertools.product(range(0, len(examples), size), groups))
        show = progress and self.config.progress
        for start, group in tqdm(steps, desc="evaluating", leave=False, disable=not show):
            batch = self._runner.batch(examples[start : start + size], start)
            together = [interventions[index] for index in group]
            with torch.no_grad():
                if (logits := self._remembered_logits(batch, together, readouts)) is not None:
                    outputs = [{own: own.from_logits(logits, batch) for own in readouts}]
                else:
                    outputs = self.forward(self.prepare(batch, together), readouts, bound)
            yield from zip(group, itertools.repeat(batch), outputs, strict=False)

    def score(
        self,
        interventions: Sequence[Intervention],
        examples: Ints,
        *metrics: Metric,
        progress: bool = True,
    ) -> Tensor:
        """The value of each metric: `[metrics, interventions, examples]`, on the CPU."""
        parts: list[list[Tensor]] = [[] for _ in interventions]
        readouts = [metric.readout for metric in metrics]
        for at, batch, outputs in self.outputs(
            interventions, examples, readouts, progress=progress
        ):
            values = [metric._of_each(outputs[metric.readout], batch) for metric in metrics]
            parts[at].append(torch.stack([own.float() for own in values]))
        scores = torch.stack([torch.cat(own, 1) for own in parts], 1).cpu()
        return self.data.require_finite(scores, examples)

    def score_patches(
        self, patches: Sequence[Intervention], examples: Ints, unedited: Tensor, *metrics: Metric
    ) -> Tensor:
        """The same for swaps from each example's source. Pairs that they cannot change do not run.

        Args:
            unedited: The scores with no patch, `[metrics, examples]`.
        """
        scores = unedited[:, None].repeat(1, len(patches), 1)
        cache = self._runner.cache
        is_causal = bool(cache and cache.prefixes)
        groups = self.pass_groups(patches, min(self.config.batch_size, len(examples)))
        show = self.config.progress
        with tqdm(total=len(patches), desc="patching", unit="cell", disable=not show) as bar:
            for group in groups:
                together = [patches[index] for index in group]
                is_unchanged = np.full(len(examples), is_causal)
                if is_causal:
                    # Only the choice of tokens matters, and many patches share theirs.
                    locations = itertools.chain(*(patch.locations for patch in together))
                    by_tokens = {(repr(x.site.token), x.site.across): x for x in locations}
                    for location in by_tokens.values():
                        is_unchanged &= unchanged_pairs(self.data, location, examples)
                live = np.flatnonzero(~is_unchanged)
                if len(live):
                    places = np.ix_(np.arange(len(metrics)), np.array(group), live)
                    scores[places] = self.score(together, examples[live], *metrics, progress=False)
                bar.update(len(group))
        return scores

    def hooked_batch(self, examples: Ints) -> HookedBatch:
        """`examples` as one batch that takes an analysis's own hooks."""
        return HookedBatch(self._runner, self._runner.batch(examples))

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
        lengths, rows = data.lengths[data.bases[examples]], int(data.rows_of(examples).max())
        size = min(self.config.batch_size, max(1, BATCHES_AT_ONCE * self.config.batch_size // rows))
        if per_example := bytes_per_token * int(lengths.max()) * rows:
            limit = MemoryTracker(self.config.budget or Budget()).limit(
                self.network.collator.device
            )
            if per_example > limit:
                raise InputError(
                    f"One example needs {per_example / 1e6:.4g} MB here, and the budget is "
                    f"{limit / 1e6:.4g} MB. Raise it with budget=, or use shorter inputs."
                )
            size = int(min(size, limit / per_example))
        groups = [np.argsort(-lengths, kind="stable")]
        if self._plain.sees_padding:
            sources = [data.lengths[rows[examples]] for rows in data.sources.values()]
            groups = with_equal(-lengths, *sources)
        batches = [group[at : at + size] for group in groups for at in range(0, len(group), size)]
        show = self.config.progress and len(batches) > 1
        for places in tqdm(batches, desc=title, leave=False, disable=not show):
            yield places, self.hooked_batch(examples[places])

    def activations(self, site: Site, rows: Ints) -> Activations:
        """The model's own activations at `site`, as a basis there meets them.

        They are `[rows, tokens, width]`, with a count of tokens for each row.

        Args:
            rows: Inputs of the dataset's table, such as `data.bases[examples]`.
        """
        selected = self._selected(site, rows)
        return joined(selected, site.pad_to) if site.across == "concat" else selected

    def read(
        self, sites: Sequence[Site], rows: Ints, title: str | None = None
    ) -> Iterator[tuple[Ints, list[Activations]]]:
        """Run `rows` of the table as far as the last of `sites`. Yields rows and values."""
        size, locate = self.config.batch_size, self.network.architecture.locate
        show = bool(title) and self.config.progress
        groups = [rows]
        if self._plain.sees_padding:
            groups = [rows[places] for places in with_equal(-self.data.lengths[rows])]
        batches = [group[at : at + size] for group in groups for at in range(0, len(group), size)]
        for batch in tqdm(batches, desc=title, leave=False, disable=not show):
            inputs = self.data.table.batch(batch)
            captures = [Capture(site, locate(site), inputs.layout) for site in sites]
            forward(self.network.net, inputs, [own.hook for own in captures], stop_early=True)
            yield batch, [capture.activations for capture in captures]

    def paired_activations(self, site: Site, variable: str) -> list[Activations]:
        """Those of the bases and of the sources of the training examples that swap `variable`."""
        examples = self.data.swapping(variable, "train")
        rows = self.data.bases[examples], self.data.sources[variable][examples]
        reads = [self.activations(site, own) for own in rows]
        return [read.averaged() if site.across == "mean" else read for read in reads]

    def pairs(self, site: Site, variable: str) -> list[Tensor]:
        """The same as two tensors `[points, width]`, in step. Each selected token is a point."""
        return [read.real_tokens() for read in self.paired_activations(site, variable)]

    @cached_property
    def widths(self) -> dict[Site, int]:
        """The width that a basis meets at each site."""
        sites = list(dict.fromkeys(site for group in self._groups for site, _ in group))
        first = [int((rows >= 0).argmax()) for rows in self.data.sources.values()][:1] or [0]
        _, reads = run(self.network, self.data.table.batch(self.data.bases[first]), reads=sites)
        return {
            site: read.values.shape[-1]
            * ((site.pad_to or int(read.counts[0])) if site.across == "concat" else 1)
            for site, read in zip(sites, reads, strict=True)
        }

    @contextlib.contextmanager
    def training(self, fits: Sequence[Locations] | None = None) -> Iterator[None]:
        """Fill the cache for a fit. A small one stays for an audit, until the model's next fit.

        Args:
            fits: The locations of each fit that will run, if the cache need not serve all groups.
        """
        if fits is not None:
            self._groups, self._together = list(dict.fromkeys(fits)), len(fits) > 1
            self._chosen = self._with_choices = None
        if (earlier := _LATEST_KEPT.pop(id(self.network), None)) is not None:
            earlier._chosen = earlier._snapshot = earlier._with_choices = None
        cache = None if self._split else self._runner.cache
        if cache and cache.workload.memory.uses_at_most(_KEPT_SHARE_OF_BUDGET):
            shared, table = cache.workload.shared, self.data.table
            self._snapshot = shared.snapshot if shared else ModelSnapshot(self.network, table)
            _LATEST_KEPT[id(self.network)] = self
        yield
        self._with_choices = None
        if self._snapshot is None:
            self._chosen = None

    def still_serves(self, network: Network, locations: Locations) -> bool:
        """Whether a kept cache covers `locations`, and `network` is its model, unchanged."""
        if self._snapshot is None or network is not self.network or locations not in self._groups:
            return False
        return self._snapshot.matches(network)

    @property
    def _runner(self) -> Runner:
        return self._choose()[0]

    @cached_property
    def _split(self) -> SplitBatches | None:
        """How each batch is divided among processes, if it is."""
        return SplitBatches(self._processes, self.data) if self._processes.size > 1 else None

    def _choose(self) -> tuple[Runner, Plan]:
        if self._chosen is None:
            examples = self._split.examples if self._split else np.arange(len(self.data))
            with torch.no_grad():
                self._chosen = choose_runner(
                    self._plain, self._groups, examples, self.config, self._together
                )
        return self._chosen

    def _selected(self, site: Site, rows: Ints) -> Activations:
        if (cache := self._runner.cache) and cache.holds(site, rows):
            return cache.source(site, rows)
        values: dict[int, Tensor] = {}
        counts: dict[int, int] = {}
        for batch, (read,) in self.read([site], np.unique(rows)):
            values.update(zip(batch.tolist(), read.values, strict=True))
            counts.update(zip(batch.tolist(), read.counts.tolist(), strict=True))
        padded = pad_sequence([values[row] for row in rows.tolist()], batch_first=True)
        return Activations(padded, np.array([counts[x] for x in rows.tolist()]), read.has_tokens)

    def _among_answers(self, step: PreparedStep, bound: BoundBases | None) -> list[Tensor]:
        """`AmongAnswers` for each intervention, where the answers need runs of their own."""
        if self._with_choices is None:
            locations = tuple(dict.fromkeys(itertools.chain(*self._groups)))
            data = few_answers.with_answers_as_choices(self.network, self.data, locations)
            self._with_choices = Executor(
                self.network,
                data,
                self._groups,
                self.config,
                splits=self.splits,
                together=len(self._groups) > 1,
            )
        other, readout = self._with_choices, LabelScores("metric")
        batch = replace(step.batch, data=other.data)
        with torch.no_grad():
            steps = [other.prepare(batch, [intervention]) for intervention in step.interventions]
            bound = dict(bound or {})  # a basis that is first bound here would have no gradient
            return [other.forward(one, [readout], bound)[0][readout][:, 1] for one in steps]

    def _without_edits(
        self, readout: Readout, step: PreparedStep, outputs: list[Outputs]
    ) -> Tensor:
        """`readout` with no intervention, which the step itself may have given in `outputs`."""
        batch, pairs = step.batch, zip(step.interventions, outputs, strict=True)
        known = [output[readout] for intervention, output in pairs if not intervention.locations]
        if (self._references[batch.indices] != batch.indices).any():
            batch, known = self._runner.batch(self._references[batch.indices]), []

        def run_unedited() -> Tensor:
            with torch.no_grad():
                return self.forward(self.prepare(batch, [Intervention()]), [readout])[0][readout]

        return self._unedited.get(readout, batch, lambda: known[0] if known else run_unedited())

    def _remembered_logits(
        self,
        batch: ExampleBatch,
        interventions: Sequence[Intervention],
        readouts: Sequence[Readout],
    ) -> Tensor | None:
        """A classifier's logits with no edit, which calls that share a `Cache` compute once."""
        cache, (first, *others) = self._runner.cache, interventions
        if first.locations or others or cache is None or not self.network.architecture.classifies:
            return None
        if any(isinstance(readout, WithUnedited) for readout in readouts):
            return None
        if not (shared := cache.workload.shared) or not (table := cache.workload.tokens):
            return None
        keys = [table.rows[row].tokens for row in self.data.bases[batch.indices]]
        examples = dict(zip(keys, batch.indices, strict=True))
        if new := [key for key in examples if key not in shared.logits]:
            logits = self._runner.logits(np.array([examples[key] for key in new]))
            shared.logits.update(zip(new, logits, strict=True))
        return torch.stack([shared.logits[key] for key in keys])
