"""Many fits for the price of a few: one cache, and passes that the cells share."""

import copy
import hashlib
import itertools
import json
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

from intervene.analysis.site_lists import listed_site_sets, site_grid
from intervene.analysis.sweeps.cell import Cell
from intervene.analysis.sweeps.result import Sweep, summarise
from intervene.analysis.sweeps.rows import rank_of, require_free_names
from intervene.analysis.sweeps.training import finish_cells
from intervene.architectures.grid import listed
from intervene.architectures.network import network_of
from intervene.data.causal.data import Counterfactuals
from intervene.data.encoding import rereadable
from intervene.data.examples import Example
from intervene.errors import Argument, InputError, suggest
from intervene.execution.config import ExecutionConfig
from intervene.execution.distributed import DistributedContext, find_processes
from intervene.execution.executor import Executor
from intervene.execution.storage.fingerprint import of_weights
from intervene.interventions.alignment import Alignment
from intervene.methods import METHODS
from intervene.methods.given import Given
from intervene.methods.supervised import Supervised
from intervene.methods.training_values import training_values
from intervene.model import IntervenableModel
from intervene.results.calls import recorded
from intervene.sites import Across, Site, site_to_record
from intervene.training.checkpoint import SweepDirectory
from intervene.training.config import TRAIN_KEYWORDS, TrainConfig, TrainOptions
from intervene.training.fit import training_splits
from intervene.training.result import TrainingRun
from intervene.training.trainer import Trainer
from intervene.utils.indexing import whole_number
from intervene.utils.warn import warn

Sites = Site | Sequence[Site]
Rank = int | Mapping[str, int]


@recorded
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
    stack: str | None = None,
    sites: Iterable[Sites | Mapping[str, Sites]] | None = None,
    methods: str | Iterable[str] = "das",
    alignments: Mapping[str, Alignment] | None = None,
    batch_size: int = 32,
    lr: float = 1e-2,
    natural: bool | float = False,
    cuda_graphs: bool = False,
    **options: Unpack[TrainOptions],
) -> Sweep:
    """Search for where a model holds its variables: train and test a rotation at many sites.

    There is one cell for every component, layer, token, head, method, rank and seed. All share one
    cache, and run in shared passes. A cell of DAS gives what `train_das(..., seed=seed)` gives from
    `iv.Rotation(width, sizes, seed=seed)`, where `sizes` has `rank` for each variable of `train`,
    in alphabetical order.

    `validation` chooses each cell's epoch, and the best cell. Without it, the training examples
    choose the best cell. Several processes share out the cells.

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
        stack: Which list of blocks, if the model has several: `"encoder"` or `"decoder"`.
        sites: Any sites, in place of `components`, `layers`, `tokens`, `heads`, `across` and
            `stack`. An entry that is a list of sites is one cell, in which they are swapped and
            trained together. One such as `{"X": site, "Y": other}` gives each variable its own.
        methods: How to get each alignment: any of `"das"`, `"gradient"` (DAS in closed form, from
            one backward pass), `"gradient_das"` (DAS from that start), `"full"` (the whole vector),
            `"mean"` (the difference of means), `"probe"`, `"pca"` and `"random"`.
        alignments: Ones that you already have, such as `{"neurons": units.top(20)}`. Each is one
            more cell, which is scored and not trained. Its name is the row's `method`.
        batch_size: The number of examples in one step.
        lr: The optimizer's learning rate.
        natural: Whether to keep swapped activations among those that the model computes by itself.
            A number is the weight of the penalty on leaving them, and `True` means 0.005.
        cuda_graphs: Experimental: on a GPU, launch each training pass as one CUDA graph.
        **options: The training options, such as `epochs` and `validation`, and the run options.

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
    execution = ExecutionConfig.of(sweep_das, options, batch_size, TRAIN_KEYWORDS)
    config = TrainConfig.of(options, batch_size=batch_size, lr=lr, natural=natural)
    network = network_of(model)
    if sites is None:
        sites = site_grid(network.architecture, components, layers, tokens, heads, across, stack)
    elif any(x is not None for x in (components, layers, tokens, heads, stack)) or across != "each":
        raise InputError(
            "Give either sites, or components, layers, tokens, heads, across and stack."
        )
    entries = listed([sites] if isinstance(sites, Mapping) else sites, "sites")
    seeds = [whole_number(seed, "Each of seeds") for seed in listed(seeds, "seeds")]
    names = _method_names(methods)
    splits = training_splits(train, options.get("validation"))
    variables = variables_of(splits["train"])
    all_sizes = _all_sizes(ranks, variables)
    places = [_place_of(entry, variables) for entry in entries]
    cells = [
        Cell(place.sites, METHODS[name], sizes, seed, place.variables_at)
        for place, name, sizes, seed in itertools.product(places, names, all_sizes, seeds)
    ]
    given = _given_cells(model, alignments or {}, variables, seeds[0])
    cells += given
    require_free_names(config.scored[1:])
    groups = list(dict.fromkeys(cell.locations for cell in cells))
    processes = find_processes(network, options.get("distributed", True))
    execution = replace(
        execution,
        progress=execution.progress and processes.rank == 0,
        reads_bases=bool(natural) or any(METHODS[name].reads_activations for name in names),
        cuda_graphs=cuda_graphs,
    )
    out = options.get("out")
    directory = None if out is None else SweepDirectory(out, processes)
    axes = {
        "sites": [place.record for place in places],
        "methods": names,
        "ranks": [rank_of(sizes) for sizes in all_sizes],
        "seeds": seeds,
    }

    test = rereadable(test, "test")
    every_split = splits | {"test": test}
    with (
        processes.together(),
        Executor.open(network, every_split, groups, execution, config.scored) as executor,
    ):
        trainer = Trainer(executor, config)
        for cell in cells:
            for site in cell.sites if cell.method.name != "full" and cell not in given else ():
                _require_room(site, executor.widths[site], cell.sizes_at(site))
        _check_values(executor, names)
        if directory or processes.size > 1:
            facts = json.loads(json.dumps(axes | config.describe(executor.data)))
            values = list(filter(None, (METHODS[name].facts(executor) for name in names)))
            if values:
                facts["variables' values"] = hashlib.sha256(repr(values).encode()).hexdigest()
            if given:
                facts["alignments"] = {x.method.name: x.method.facts(executor) for x in given}
            claim(directory, trainer, facts, processes)
        # Methods that do not train are scored as they end up, so their competitors must be too.
        rescore = "validation" not in splits and not all(cell.method.trains for cell in cells)
        finish_cells(cells, trainer, processes, directory, rescore)

    result = summarise(cells, TrainingRun(splits, executor, None, 0, config, test=test))
    for flag in result.flags:
        warn(flag)
    if directory and processes.writes:
        result.to_csv(directory.path / "results.csv")
    return result


class _Place(NamedTuple):
    """One entry of `sites`, as a `Cell` has it."""

    sites: tuple[Site, ...]
    variables_at: dict[Site, list[str]] | None = None

    @property
    def record(self) -> Any:
        """The entry as JSON data. Saved sweeps hold it."""
        if self.variables_at:
            return [[site_to_record(site), names] for site, names in self.variables_at.items()]
        records = [site_to_record(site) for site in self.sites]
        return records if len(records) > 1 else records[0]


def _place_of(entry: Sites | Mapping[str, Sites], variables: list[str]) -> _Place:
    if not isinstance(entry, Mapping):
        return _Place(listed_site_sets([entry])[0])
    if entry.keys() != set(variables):
        raise InputError(
            f"An entry of sites places {list(entry)}, but the training examples swap {variables}."
        )
    variables_at: dict[Site, list[str]] = {}
    for variable in variables:
        for site in listed_site_sets([entry[variable]])[0]:
            variables_at.setdefault(site, []).append(variable)
    return _Place(tuple(variables_at), variables_at)


def _given_cells(
    model: IntervenableModel, alignments: Mapping[str, Alignment], variables: list[str], seed: int
) -> list[Cell]:
    if not isinstance(alignments, Mapping):
        raise InputError("alignments must map names to alignments: {'neurons': units.top(20)}.")
    cells = []
    for name, alignment in alignments.items():
        if not isinstance(name, str) or not isinstance(alignment, Alignment):
            raise InputError(f"alignments must map names to iv.Alignment, and {name!r} does not.")
        if name in METHODS:
            raise InputError(f"alignments has the name {name!r}, which is a method's. Rename it.")
        if sorted(alignment.variables) != variables:
            raise InputError(
                f"alignments[{name!r}] has {list(alignment.variables)}, but the training examples "
                f"swap {variables}."
            )
        alignment._require_compatible(model)
        bases = alignment.items()
        sizes = {x: sum(basis.sizes.get(x, 0) for _, basis in bases) for x in variables}
        variables_at = {site: list(basis) for site, basis in bases}
        method = Given(name, copy.deepcopy(alignment))
        cells.append(Cell(tuple(alignment), method, sizes, seed, variables_at))
    return cells


def _check_values(executor: Executor, methods: Sequence[str]) -> None:
    """Raise before any training if a method lacks its values, and say where labels stand in."""
    if supervised := [name for name in methods if isinstance(METHODS[name], Supervised)]:
        for variable in executor.data.sources:
            if training_values(executor, variable).are_labels:
                logging.getLogger("intervene").warning(
                    f"For {' and '.join(supervised)}, the labels are taken for the values of "
                    f"{variable!r}, since the examples give no others."
                )


def claim(
    directory: SweepDirectory | None,
    trainer: Trainer,
    facts: dict[str, Any],
    processes: DistributedContext,
) -> None:
    """Raise unless all processes, and any sweep that is in `directory`, have the same job."""
    if processes.size > 1:
        processes.require_same(facts | {"weights": of_weights(trainer.executor.network.net)})
    if directory:
        directory.claim(trainer, facts)


def _method_names(methods: str | Iterable[str]) -> list[str]:
    names = listed(methods, "methods")
    for name in names:
        if not isinstance(name, str) or name not in METHODS:
            raise InputError(
                Argument("methods"), f" has {name!r}, which is unknown. {suggest(name, METHODS)}"
            )
    return names


def _all_sizes(ranks: Rank | Iterable[Rank], variables: list[str]) -> list[dict[str, int]]:
    """For each entry of `ranks`, the number of dimensions of each variable."""
    all_sizes = []
    for rank in listed([ranks] if isinstance(ranks, Mapping) else ranks, "ranks"):
        sizes = rank if isinstance(rank, Mapping) else dict.fromkeys(variables, rank)
        if sizes.keys() != set(variables):
            raise InputError(f"ranks has {rank}, but the training examples swap {variables}.")
        all_sizes.append(
            {name: whole_number(sizes[name], "Each of ranks", minimum=1) for name in variables}
        )
    return all_sizes


def variables_of(train: Iterable[Example]) -> list[str]:
    """Those that the training examples swap, in alphabetical order."""
    if isinstance(train, Counterfactuals):
        names = {name for name, rows in train.sources.items() if (rows >= 0).any()}
    else:
        names = {name for example in train for name in example.sources}
    if not names:
        raise InputError("No training example has a source, so there is nothing to learn from.")
    return sorted(names)


def _require_room(site: Site, width: int, sizes: dict[str, int]) -> None:
    if sum(sizes.values()) > width or width in sizes.values():
        subspaces = "1 subspace" if len(sizes) == 1 else f"{len(sizes)} subspaces"
        raise InputError(
            Argument("ranks"),
            f" has {rank_of(sizes)}, but {site} has width {width}, which leaves no room to rotate "
            f"{subspaces} of that size. Use lower ranks.",
        )
