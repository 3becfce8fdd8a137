"""Finding a variable with no layer, token or rank given."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any, Unpack, cast

from intervene.analysis.audit.audit_set import AuditSet
from intervene.analysis.audit.report import Audit
from intervene.analysis.audit.run import audit_of, chosen_refits
from intervene.analysis.locate import candidates
from intervene.analysis.locate.columns import Pairs
from intervene.analysis.locate.folder import SearchDirectory, SearchFolder
from intervene.analysis.locate.result import Located
from intervene.analysis.locate.screen import Screen
from intervene.analysis.locate.screening import Screening
from intervene.analysis.locate.search import Search
from intervene.analysis.locate.verdict import NATURAL, PLAIN, basis_of_claim, verdict
from intervene.analysis.sweeps.result import Sweep, summarise
from intervene.analysis.sweeps.rows import require_free_names
from intervene.analysis.sweeps.run import claim, variables_of
from intervene.architectures.grid import listed
from intervene.architectures.network import Network, network_of
from intervene.data.causal.data import Counterfactuals
from intervene.data.differences import needs_differences, tokenised, with_differences
from intervene.data.encoding import rereadable
from intervene.data.examples import Example
from intervene.data.split import validation_split
from intervene.errors import Argument, InputError
from intervene.execution.config import ExecutionConfig
from intervene.execution.distributed import DistributedContext, find_processes
from intervene.execution.executor import Executor
from intervene.metrics import METRICS
from intervene.model import IntervenableModel
from intervene.results.agreement import with_gradient
from intervene.results.calls import recorded
from intervene.sites import Across, Location, Site, require_site, site_to_record
from intervene.training.config import TRAIN_KEYWORDS, TrainConfig, TrainOptions
from intervene.training.fit import training_splits
from intervene.training.result import Fit, TrainingRun
from intervene.training.trainer import Trainer
from intervene.utils.indexing import whole_number

RANKS = 1, 2, 4, 8, 16, 32, 64, 128
Splits = dict[str, Any]


@recorded
def locate(
    model: IntervenableModel,
    train: Iterable[Example],
    test: Iterable[Example],
    *,
    components: str | Iterable[str] | None = None,
    layers: int | Iterable[int] | None = None,
    tokens: Any = None,
    ranks: int | Iterable[int] = RANKS,
    seeds: int | Iterable[int] = 0,
    across: Across = "each",
    stack: str | None = None,
    sites: Iterable[Site] | None = None,
    gradient: str | None = None,
    refit: bool | Iterable[str] = False,
    batch_size: int = 32,
    lr: float = 1e-2,
    natural: bool | float = False,
    cuda_graphs: bool = False,
    **options: Unpack[TrainOptions],
) -> Located:
    """Find where a model holds a variable, and whether to believe it.

    One backward pass estimates the best subspace at every layer, token and main component. The
    promising sites are scored exactly, and a few are trained. Validation examples choose the site
    and the smallest rank that is enough. That cell is trained both plainly and with natural swaps,
    and both fits are audited on the test examples.

    Without `validation`, a part of `train` is held out. Without `patience`, a fit at a constant
    learning rate stops once two epochs add little. Several variables share one site.

    Args:
        model: The wrapped model.
        train: The examples to train on.
        test: The examples to report on. They never choose the site or the rank.
        components: The default is the residual stream, and the outputs of the attention and the
            MLP. In a model with no named components, it is the output of every module.
        layers: The default is all.
        tokens: Each entry is one site's `token`. The default is all, lined up by named spans, from
            the end, and by the place where a pair differs.
        ranks: The numbers of dimensions to choose among, for each variable.
        seeds: Each gives one random start. The first also fixes the order of the examples.
        across: That of every site.
        stack: Which list of blocks, if the model has several. The default is both.
        sites: Any sites to search, in place of `components`, `layers`, `tokens`, `across` and
            `stack`.
        gradient: That of the screen: `"plain"` (the default), or `"relp"` as for `patch`.
        refit: As for `audit`, on the fit that the verdict rests on. Each refit costs a fit.
        batch_size: The number of examples in one step.
        lr: The optimizer's learning rate.
        natural: Whether the search itself trains with natural swaps, or the weight of their
            penalty. The chosen cell is trained both ways in any case.
        cuda_graphs: On a GPU, launch each training pass as one CUDA graph.
        **options: The training options, such as `epochs` and `validation`, and the run options.

    Returns:
        A sweep of the cells that were trained, with the `screen`, the `audits` and the `verdict`.

    Example:
        >>> nn = torch.nn
        >>> net = nn.Sequential(nn.Identity(), nn.Linear(4, 2, bias=False))
        >>> net[1].weight.data = torch.tensor([[-3.0, 0, 0, 0], [3, 0, 0, 0]])  # the sign of x[0]
        >>> pairs = torch.randn(300, 2, 4, generator=torch.Generator().manual_seed(0))
        >>> examples = [iv.Example(b, {"X": s}, int(s[0] > 0)) for b, s in pairs]
        >>> model = iv.IntervenableModel(net)
        >>> found = iv.locate(model, examples[:200], examples[200:], progress=False)
        >>> found.best["site"], found.best["rank"], found.best["iia"] > 0.95
        ("Site.module('0')", 1, True)
    """
    execution = ExecutionConfig.of(locate, options, batch_size, TRAIN_KEYWORDS)
    execution = with_gradient(execution, gradient, "plain")
    config = TrainConfig.of(options, batch_size=batch_size, lr=lr, natural=natural)
    network, refits = network_of(model), chosen_refits(refit)
    seeds = [whole_number(seed, "Each of seeds") for seed in listed(seeds, "seeds")]
    ranks = sorted(whole_number(x, "Each of ranks", minimum=1) for x in listed(ranks, "ranks"))
    require_free_names(config.scored[1:])
    if config.scored[1].ignores_labels:
        raise InputError(
            f"{config.scored[1].name} ignores the labels, so it cannot choose a site. Put another ",
            Argument("metric"),
            " first.",
        )
    splits = _splits(train, options.get("validation"), test)
    variables = variables_of(splits["train"])

    marked, pairs = _with_tokens(network, splits)
    axes = components, layers, tokens, stack
    if sites is not None:
        if any(axis is not None for axis in axes) or across != "each":
            raise InputError("Give either sites, or components, layers, tokens, across and stack.")
        sites = [require_site(site, "Each of sites") for site in listed(sites, "sites")]
    elif network.architecture.named_sites() or any(axis is not None for axis in axes):
        sites = candidates.transformer_sites(network, pairs, *axes[:3], across, stack)
    else:
        sites = candidates.module_sites(network, splits["train"][0], variables)
    if needs_differences(sites):
        splits = marked

    processes = find_processes(network, options.get("distributed", True))
    execution = replace(
        execution,
        progress=execution.progress and processes.rank == 0,
        reads_bases=True,
        cuda_graphs=cuda_graphs,
    )
    out = options.get("out")
    directory = None if out is None else SearchDirectory(out, processes)
    folder = SearchFolder(directory)
    inputs = [candidates.embeddings_of(site) for site in sites if pairs and site.layer is not None]
    used = dict.fromkeys([*sites, *inputs])
    groups = [tuple(Location(site, name) for name in variables) for site in used]
    with (
        processes.together(),
        Executor.open(network, splits, groups, execution, config.scored) as executor,
    ):
        trainer = Trainer(executor, config)
        widths = {site: executor.widths[site] for site in sites}
        ranks_at = _ranks_with_room(widths, ranks, len(variables))
        columns = candidates.columns_of(network, list(ranks_at), _changing(pairs, executor))
        if directory or processes.size > 1:
            claim(directory, trainer, _facts(trainer, list(ranks_at), ranks, seeds), processes)
        screening = Screening(trainer, columns, ranks_at, processes)
        folder.screen(screening, list(ranks_at))
        search = Search(trainer, screening, ranks_at, seeds, folder, processes)
        other_config = replace(config, natural=not config.natural)
        chosen, other = search.run(Trainer(executor, other_config))

    fitted_on = {name: part for name, part in splits.items() if name != "test"}
    run = TrainingRun(fitted_on, executor, None, 0, config, test=splits["test"])
    sweep, place = summarise(search.cells, run), search.cells.index(chosen)
    fits = [sweep.fits[place], summarise([other], replace(run, config=other_config)).fit()]
    by_kind = dict(zip([NATURAL, PLAIN] if natural else [PLAIN, NATURAL], fits, strict=True))
    with processes.together():
        audits, trusted = _audits(sweep, by_kind, splits["test"], refits, folder, processes)
    (site,), rank = chosen.sites, sweep.rows[place]["rank"]
    found = Located(
        **{field.name: getattr(sweep, field.name) for field in fields(sweep)},
        verdict=verdict(
            audits,
            trusted,
            variables,
            f"{_directions(rank, variables)} of {candidates.in_words(site, columns[site])}",
            holds_input=screening.estimates[site].holds_input,
            is_output=candidates.is_output(network, site),
        ),
        screen=Screen(
            metric=trainer.loss.name,
            examples=len(screening.sample),
            widened=search.widened,
            chosen=site,
            _estimates=screening.estimates,
            _columns=columns,
        ),
        plain=by_kind[PLAIN],
        natural=by_kind[NATURAL],
        audits=audits,
        trusted=trusted,
        _chosen=place,
    )
    if directory and processes.writes:
        found.to_csv(directory.path / "results.csv")
    return found


def _splits(
    train: Iterable[Example], validation: Iterable[Example] | None, test: Iterable[Example]
) -> Splits:
    splits: Splits = training_splits(train, validation)
    if validation is None and (halves := validation_split(splits["train"])):
        splits["train"], splits["validation"] = halves
    return splits | {"test": rereadable(test, "test")}


def _with_tokens(network: Network, splits: Splits) -> tuple[Splits, dict[str, Pairs] | None]:
    """The examples with the spans of their differences, and their tokens if they have any."""
    if tokenised(network, [splits["train"][0]]) is None:
        return splits, None
    marked = {name: with_differences(network, part, name) for name, part in splits.items()}
    pairs = {name: tokenised(network, part, name) or [] for name, part in marked.items()}
    return marked, dict(pairs)


def _changing(pairs: Mapping[str, Pairs] | None, executor: Executor) -> Pairs | None:
    """The tokens of the training pairs whose label may change, or else of all with a source."""
    if pairs is None:
        return None
    changes = executor.data.changes[executor.data.splits["train"]]
    swaps = [
        (pair, change) for pair, change in zip(pairs["train"], changes, strict=True) if pair[1:]
    ]
    return [pair for pair, change in swaps if change] or [pair for pair, _ in swaps]


def _ranks_with_room(
    widths: Mapping[Site, int], ranks: Sequence[int], variables: int
) -> dict[Site, list[int]]:
    """The ranks that leave room to rotate at each site. A site with none is left out."""
    ranks_at = {
        site: [rank for rank in ranks if rank * variables <= width and rank < width]
        for site, width in widths.items()
    }
    if not any(ranks_at.values()):
        raise InputError(
            Argument("ranks"),
            f" begins at {ranks[0]}, but the widest site has width {max(widths.values())}, which "
            f"leaves no room to rotate {variables} x {ranks[0]} directions. Use lower ranks.",
        )
    return {site: its_ranks for site, its_ranks in ranks_at.items() if its_ranks}


def _facts(
    trainer: Trainer, sites: Sequence[Site], ranks: Sequence[int], seeds: Sequence[int]
) -> dict[str, Any]:
    """What tells this search from another."""
    records = json.dumps([site_to_record(site) for site in sites])
    facts = {"sites": hashlib.sha256(records.encode()).hexdigest(), "ranks": ranks, "seeds": seeds}
    facts["gradient"] = trainer.executor.config.gradient
    return dict(json.loads(json.dumps(facts | trainer.config.describe(trainer.executor.data))))


def _audits(
    sweep: Sweep,
    fits: Mapping[str, Fit],
    test: Counterfactuals | list[Example],
    refits: Sequence[str],
    folder: SearchFolder,
    processes: DistributedContext,
) -> tuple[dict[str, Audit], str]:
    """The audit of each fit, from one cache, and which of them the claim rests on."""
    run = cast(TrainingRun, fits[PLAIN]._run)
    metric = run.config.scored[1] if sweep.chosen_by == sweep.metric else METRICS[sweep.chosen_by]
    config = replace(
        run.executor.config,
        batch_size=max(32, run.config.batch_size),
        reads_bases=False,
        cuda_graphs=False,
    )
    with AuditSet.open(run.executor.network, fits[PLAIN].alignment, test, metric, config) as first:

        def audit(kind: str, refits: Sequence[str]) -> Audit:
            audited = first.of_another(fits[kind].alignment, fits[kind]._run, refits)
            result = folder.audit("-".join([kind, *refits]), lambda: audit_of(audited))
            return processes.in_first(lambda: result)  # so that all reach the same verdict

        audits = {kind: audit(kind, []) for kind in (PLAIN, NATURAL)}
        trusted = basis_of_claim(audits)
        if refits:
            audits[trusted] = audit(trusted, refits)
    return audits, trusted


def _directions(rank: int, variables: Sequence[str]) -> str:
    text = "one direction" if rank == 1 else f"{rank} directions"
    return text if len(variables) == 1 else f"{text} each"
