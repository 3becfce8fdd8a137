"""Many fits for the price of a few: one cache, and passes that the cells share."""

import hashlib
import itertools
import json
import logging
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from intervene.analysis.sweeps.cell import Cell
from intervene.analysis.sweeps.result import Sweep, rank_of, require_free_names, summarise
from intervene.architectures.grid import layers_of, listed
from intervene.architectures.network import Network, network_of
from intervene.data.causal.data import Counterfactuals
from intervene.data.examples import Example
from intervene.data.values import value_key
from intervene.errors import Argument, InputError, suggest
from intervene.execution.config import ExecutionConfig
from intervene.execution.distributed import DistributedContext, find_processes
from intervene.execution.executor import Executor
from intervene.execution.storage.budget import Budget
from intervene.execution.storage.fingerprint import of_weights
from intervene.interventions.intervention import Intervention
from intervene.methods import METHODS
from intervene.methods.supervised import Supervised
from intervene.methods.training_values import training_values
from intervene.metrics import MetricLike, MetricsLike
from intervene.model import IntervenableModel
from intervene.saving import archive
from intervene.sites import Across, Site, require_site, site_to_record
from intervene.training.checkpoint import SweepDirectory
from intervene.training.config import Optimizer, TrainConfig
from intervene.training.fit import TrainingRun, training_splits
from intervene.training.state import TrainState
from intervene.training.trainer import Trainer
from intervene.utils.indexing import whole_number

Rank = int | Mapping[str, int]


def sweep_das(
    model: IntervenableModel,
    train: Iterable[Example],
    test: Iterable[Example],
    *,
    components: str | Iterable[str] | None = None,
    layers: int | Iterable[int] | None = None,
    tokens: Any = None,
    heads: Any = None,
    ranks: Rank | Iterable[Rank] = 1,
    seeds: int | Iterable[int] = 0,
    across: Across = "each",
    sites: Iterable[Site | Sequence[Site]] | None = None,
    methods: str | Iterable[str] = "das",
    epochs: int = 10,
    batch_size: int = 32,
    lr: float = 1e-2,
    schedule: str = "constant",
    warmup: float = 0.0,
    shuffle: bool = True,
    validation: Iterable[Example] | None = None,
    patience: int | None = None,
    loss: MetricLike | None = None,
    metric: MetricsLike | None = None,
    isolation: float | None = None,
    natural: bool | float = False,
    optimizer: Optimizer = torch.optim.Adam,
    out: str | os.PathLike[str] | None = None,
    replay: bool = True,
    budget: Budget | None = None,
    cuda_graphs: bool = False,
    distributed: bool = True,
    progress: bool = True,
) -> Sweep:
    """Search for where a model holds its variables: train and test a rotation at many sites.

    There is one cell for every component, layer, token, head, method, rank and seed. All share one
    cache, and run in shared passes. A cell of DAS gives what `train_das(..., seed=seed)` gives from
    `iv.Rotation(width, sizes, seed=seed)`, where `sizes` has `rank` for each variable of `train`,
    in alphabetical order.

    Args:
        model: The wrapped model.
        train: The examples to train on.
        test: The examples to score each cell on. They never choose anything.
        components: The default is `"block_output"`.
        layers: The default is all that have the component.
        tokens: Each entry is one site's `token`. The default is the last token, or the first for a
            classifier that is not causal.
        heads: Each entry is one site's `head`, and `"all"` takes every head in turn. The default
            component is then `"head_output"`.
        ranks: The numbers of dimensions to give each variable. An entry such as `{"X": 1, "Y": 4}`
            gives each its own. `"mean"` and `"probe"` may find fewer, and `"full"` takes all.
        seeds: Each fixes a cell's random start and the order of its examples.
        across: That of every site.
        sites: Any sites, in place of `components`, `layers`, `tokens`, `heads` and `across`. An
            entry that is a list of sites is one cell, in which they are swapped and trained
            together.
        methods: How to get each alignment: any of `"das"`, `"full"` (the whole vector), `"mean"`
            (the difference of means), `"probe"`, `"pca"` and `"random"`.
        epochs: How many times to go through `train`.
        batch_size: The number of examples in one step.
        lr: The optimizer's learning rate.
        schedule: How the learning rate falls after the warm-up: `"constant"`, or to 0 by `"linear"`
            or `"cosine"`.
        warmup: The share of all steps over which the learning rate first rises from 0.
        shuffle: Whether each epoch takes the examples in a random order, and not as given.
        validation: Chooses each cell's epoch, and the best cell. Without it, the training examples
            choose the best cell.
        patience: Stop after this many epochs in a row without a better validation result.
        loss: A differentiable metric by name, an `iv.Metric`, or a function from `(logits, labels)`
            to a scalar. The default is cross-entropy.
        metric: What to score: a name such as `"accuracy"` (the default) or `"log_odds"`, an
            `iv.Metric`, or a function from `(logits, labels)` to one score for each label. In a
            list, the first chooses what is best, and the others are scored on the held-out
            examples.
        isolation: Use the multi-task loss, with this share of its weight on the examples whose
            label stays and the rest on those whose label changes, however many there are of each.
        natural: Whether to keep swapped activations among those that the model computes by itself.
            A number is the weight of the penalty on leaving them, and `True` means 0.005.
        optimizer: Called as `optimizer(parameters, lr=lr)`.
        out: A folder in which to save after every epoch. Repeat the call to resume.
        replay: Whether to use the shortcuts. `False` runs every input in full at every step.
        budget: Limits the room that cached activations take.
        cuda_graphs: Experimental: on a GPU, launch each training pass as one CUDA graph.
        distributed: Under `accelerate launch`, split the cells among the processes.
        progress: Whether to show progress bars.

    Returns:
        A row of results and a fit for each cell, and the best of them.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(4, 2, bias=False))
        >>> net[1].weight.data = torch.tensor([[-1.0, 0, 0, 0], [1, 0, 0, 0]])  # the sign of x[0]
        >>> pairs = torch.randn(200, 2, 4, generator=torch.Generator().manual_seed(0))
        >>> examples = [iv.Example(b, {"X": s}, int(s[0] > 0)) for b, s in pairs]
        >>> model, site = iv.IntervenableModel(net), iv.Site.module("0")
        >>> train, test = examples[:150], examples[150:]
        >>> grid = iv.sweep_das(model, train, test, sites=[site], ranks=[1, 2], progress=False)
        >>> [row["rank"] for row in grid.rows]
        [1, 2]
    """
    network = network_of(model)
    config = TrainConfig(
        epochs,
        batch_size,
        lr,
        patience,
        loss,
        metric,
        optimizer,
        isolation,
        schedule,
        warmup,
        shuffle,
        natural,
    )
    if sites is None:
        sites = _grid(network, components, layers, tokens, heads, across)
    elif any(x is not None for x in (components, layers, tokens, heads)) or across != "each":
        raise InputError("Give either sites, or components, layers, tokens, heads and across.")
    site_sets = [
        tuple(require_site(site, "Each of sites") for site in listed(entry, "A set of sites"))
        for entry in listed(sites, "sites")
    ]
    seeds = [whole_number(seed, "Each of seeds") for seed in listed(seeds, "seeds")]
    for name in (names := listed(methods, "methods")):
        if not isinstance(name, str) or name not in METHODS:
            raise InputError(
                Argument("methods"), f" has {name!r}, which is unknown. {suggest(name, METHODS)}"
            )
    splits = training_splits(train, validation)
    variables, processes = _variables(splits["train"]), find_processes(network, distributed)
    listed_ranks = listed([ranks] if isinstance(ranks, Mapping) else ranks, "ranks")
    all_sizes = [_sizes(rank, variables) for rank in listed_ranks]
    cells = [
        Cell(own, METHODS[name], sizes, seed)
        for own, name, sizes, seed in itertools.product(site_sets, names, all_sizes, seeds)
    ]
    require_free_names(config.scored[1:])
    groups = list(dict.fromkeys(cell.locations for cell in cells))
    progress = progress and processes.rank == 0
    execution = ExecutionConfig(batch_size, replay, progress, None, budget, cuda_graphs=cuda_graphs)
    execution.reads_bases = bool(natural) or any(METHODS[name].reads_activations for name in names)
    directory = None if out is None else SweepDirectory(out)
    records = [[*map(site_to_record, own)] for own in site_sets]
    axes = {
        "sites": [own if own[1:] else own[0] for own in records],
        "methods": names,
        "ranks": [*map(rank_of, all_sizes)],
        "seeds": seeds,
    }

    with Executor.open(
        network, splits | {"test": test}, groups, execution, config.scored
    ) as executor:
        trainer = Trainer(executor, config)
        for site, sizes in itertools.product(executor.widths, all_sizes):
            if names != ["full"]:
                _require_room(site, executor.widths[site], sizes)
        _check_values(executor, names)
        if directory or processes.size > 1:
            facts = json.loads(json.dumps(axes | config.describe(executor.data)))
            if values := [own for name in names if (own := METHODS[name].facts(executor))]:
                facts["variables' values"] = hashlib.sha256(repr(values).encode()).hexdigest()
            _claim(directory, trainer, facts, processes)
        mine = {index: cells[index] for index in _share(len(cells), len(seeds), processes)}
        # Methods that do not train are scored as they end up, so their competitors must be too.
        rescore = "validation" not in splits and not all(cell.method.trains for cell in cells)
        _finish(mine, trainer, directory, rescore)
        if processes.size > 1:
            for done in processes.gather({index: cell.dump() for index, cell in mine.items()}):
                for index, saved in done.items():
                    cells[index].load(trainer, saved)

    result = summarise(cells, TrainingRun(splits, executor, None, 0, config))
    if all(row["trained"] is False for row in result.rows):
        warnings.warn(
            "No cell was trained, because no swap at these sites changes the labelled output. "
            "Choose other tokens, or earlier layers.",
            stacklevel=2,
        )
    if directory and processes.rank == 0:
        result.to_csv(directory.path / "results.csv")
    return result


def _check_values(executor: Executor, methods: Sequence[str]) -> None:
    """Raise before any training if a method lacks its values, and say where labels stand in."""
    if supervised := [name for name in methods if isinstance(METHODS[name], Supervised)]:
        for variable in executor.data.sources:
            if training_values(executor, variable).are_labels:
                logging.getLogger("intervene").warning(
                    f"For {' and '.join(supervised)}, the labels are taken for the values of "
                    f"{variable!r}, since the examples give no others."
                )


def _claim(
    directory: SweepDirectory | None,
    trainer: Trainer,
    facts: dict[str, Any],
    processes: DistributedContext,
) -> None:
    """Raise unless all processes, and any sweep that is in `directory`, have the same job."""
    if processes.size > 1:
        processes.require_same(facts | {"weights": of_weights(trainer.executor.network.net)})
    if directory:
        directory.claim_in_turn(trainer, facts, processes)


def _finish(
    cells: dict[int, Cell], trainer: Trainer, directory: SweepDirectory | None, rescore: bool
) -> None:
    """Train each of `cells` from where `directory` has it, and test it."""
    unchecked = []  # those from a release that never scored among a task's answers
    for index, cell in cells.items():
        if directory and (directory.cell_path(index) / archive.MANIFEST).exists():
            with archive.read(directory.cell_path(index), "sweep cell") as saved:
                if changed := cell.load(trainer, saved):
                    directory.refuse(changed)
                if "among answers" not in saved.content:
                    unchecked.append(cell)
    if unchecked and trainer.executor.leading(trainer.metrics, fill_cache=False) != trainer.metrics:
        for cell in unchecked:
            cell.scores = None
    if waiting := {index: cell for index, cell in cells.items() if cell.scores is None}:
        groups = list(dict.fromkeys(cell.locations for cell in waiting.values()))
        trainer.executor.restrict(groups, together=len(waiting) > 1)
        with trainer.executor.training():
            _train_and_test(waiting, trainer, directory, rescore)


def _train_and_test(
    cells: dict[int, Cell], trainer: Trainer, directory: SweepDirectory | None, rescore: bool
) -> None:
    executor = trainer.executor
    states = {cell.begin(trainer): index for index, cell in cells.items()}

    def save(state: TrainState) -> None:
        if directory:
            archive.write(directory.cell_path(states[state]), cells[states[state]].dump())

    trainer.train(list(states), f"training {len(cells)} cells", save)
    if rescore:
        trainer.score_as_kept([state for state, at in states.items() if cells[at].method.trains])
    # Cells that found subspaces of the same sizes have the same random control.
    keys = [(cell.sites, value_key(cell.found_sizes), cell.seed) for cell in cells.values()]
    distinct = dict(zip(keys, cells.values(), strict=True))
    controls = [cell.random_control(executor) for cell in distinct.values()]
    control_at = {key: at for at, key in enumerate(distinct, start=1 + len(cells))}
    interventions = [Intervention(), *(state.intervention for state in states), *controls]
    splits, count = executor.data.splits, len(trainer.metrics)
    scores = executor.score(interventions, splits["test"], *trainer.metrics, *trainer.added_metrics)
    if trainer.added_metrics:
        choosers = splits.get("validation", splits["train"])
        fitted = [state.intervention for state in states]
        on_choosers = executor.score(fitted, choosers, *trainer.added_metrics)[0].double().mean(1)
    for at, (key, (state, index)) in enumerate(zip(keys, states.items(), strict=True), start=1):
        cell, with_controls = cells[index], [at, control_at[key], 0]
        cell.scores = torch.cat([scores[0, with_controls], scores[1:count, at]])
        if trainer.added_metrics:
            cell.among_answers = scores[count, with_controls]
            cell.among_answers_on_choosers = on_choosers[at - 1].item()
        cell.plan = executor.plan
        save(state)


def _grid(
    network: Network, components: Any, layers: Any, tokens: Any, heads: Any, across: Across
) -> list[Site]:
    architecture = network.architecture
    if tokens is None:
        tokens = 0 if architecture.classifies and not architecture.is_causal else -1
    default = "block_output" if heads is None else "head_output"
    sites = [
        Site(component, layer=layer, token=token, across=across)
        for component in listed(default if components is None else components, "components")
        for layer in layers_of(architecture, component, layers)
        for token in listed(tokens, "tokens")
    ]
    if heads is None:
        return sites
    is_all = isinstance(heads, str) and heads == "all"
    return [
        replace(site, head=head)
        for site in sites
        for head in listed(range(architecture.heads(site)) if is_all else heads, "heads")
    ]


def _sizes(rank: Rank, variables: list[str]) -> dict[str, int]:
    by_variable = rank if isinstance(rank, Mapping) else dict.fromkeys(variables, rank)
    if by_variable.keys() != {*variables}:
        raise InputError(f"ranks has {rank}, but the training examples swap {variables}.")
    return {name: whole_number(by_variable[name], "Each of ranks", minimum=1) for name in variables}


def _variables(train: Iterable[Example]) -> list[str]:
    if isinstance(train, Counterfactuals):
        names = {name for name, rows in train.sources.items() if (rows >= 0).any()}
    else:
        names = {name for example in train for name in example.sources}
    if not names:
        raise InputError("No training example has a source, so there is nothing to learn from.")
    return sorted(names)


def _require_room(site: Site, width: int, sizes: dict[str, int]) -> None:
    if sum(sizes.values()) > width or width in sizes.values():
        raise InputError(
            Argument("ranks"),
            f" has {rank_of(sizes)}, but {site} has width {width}, which leaves no room to rotate "
            f"{len(sizes)} subspace{'s' * (len(sizes) > 1)} of that size. Use lower ranks.",
        )


def _share(cells: int, seeds: int, processes: DistributedContext) -> list[int]:
    """This process's cells. They go to ranks in snake order, as earlier layers cost more."""
    unit = seeds if cells // seeds >= processes.size else 1
    turns = [*range(processes.size), *reversed(range(processes.size))]
    return [index for index in range(cells) if turns[index // unit % len(turns)] == processes.rank]
