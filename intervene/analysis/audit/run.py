"""One call for all of a fit's controls."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Unpack

from torch import Tensor

from intervene.analysis.audit.audit_set import AuditSet, Scores, Unavailable
from intervene.analysis.audit.controls import dormant, simple as controls
from intervene.analysis.audit.controls.contributions import contributions
from intervene.analysis.audit.controls.divergence import divergence
from intervene.analysis.audit.controls.leakage import leaked
from intervene.analysis.audit.controls.refits import Refitter, method_of
from intervene.analysis.audit.evidence import Evidence
from intervene.analysis.audit.limits import Limits
from intervene.analysis.audit.report import Audit
from intervene.analysis.audit.verdict import SWITCHED_OFF
from intervene.architectures.network import network_of
from intervene.data.encoding import rereadable
from intervene.data.examples import Example
from intervene.errors import InputError, suggest
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Coordinates
from intervene.interventions.intervention import Intervention, swaps
from intervene.metrics import MetricLike, as_metric
from intervene.model import IntervenableModel
from intervene.results.scores import Groups, is_binary
from intervene.sites import Location
from intervene.training.fit import require_alignment
from intervene.training.result import Fit
from intervene.utils.indexing import whole_number

_REFITS = (
    "shuffled_labels",
    "arbitrary_labels",
    "random_model",
    "complement",
    "other_seeds",
    "mean",
)
_UNKNOWN = "it needs the Fit that train_das or sweep_das returned"


def audit(
    model: IntervenableModel,
    fit: Fit | Alignment,
    test: Iterable[Example],
    *,
    refit: bool | Iterable[str] = True,
    metric: MetricLike | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    **options: Unpack[RunOptions],
) -> Audit:
    """Check whether a high IIA can be trusted: measure it beside its controls, and list concerns.

    DAS can reach a high IIA in ways that say little about the model, such as by memorising labels
    or by using directions that the model never uses. Each control rules out one of them.

    Args:
        model: The wrapped model.
        fit: What to audit. With an alignment alone, the refits and the check for leakage are
            skipped.
        test: Held-out examples. Give each a `base_label`, and have some whose label stays.
        refit: Whether to run the controls that fit again, or which of them: `"shuffled_labels"`,
            `"arbitrary_labels"`, `"random_model"`, `"complement"`, `"other_seeds"` and `"mean"`.
        metric: One metric, as for `evaluate`. The default is the fit's first.
        batch_size: For the test examples. The default is the fit's, and at least 32.
        seed: Fixes the random subspaces, the shuffled and arbitrary labels and the random model.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        A verdict in plain words, the flags, and the scores of the alignment and each control.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Linear(4, 2, bias=False))
        >>> net[1].weight.data = torch.tensor([[-1.0, 0, 0, 0], [1, 0, 0, 0]])  # the sign of x[0]
        >>> pairs = torch.randn(200, 2, 4, generator=torch.Generator().manual_seed(0))
        >>> examples = [iv.Example(b, {"X": s}, int(s[0] > 0)) for b, s in pairs]
        >>> model, site = iv.IntervenableModel(net), iv.Site.module("0")
        >>> first = iv.Alignment({site: iv.Neurons(4, {"X": [0]})})
        >>> report = iv.audit(model, first, examples, progress=False)
        >>> report.iia, report.controls["none"].iia < 0.6
        (1.0, True)
    """
    if not isinstance(fit, Fit | Alignment):
        raise InputError(f"fit must be an iv.Fit or an iv.Alignment, not {type(fit).__name__}.")
    alignment, run = (fit.intervention, fit._run) if isinstance(fit, Fit) else (fit, None)
    alignment = require_alignment(alignment, model)
    wanted, seed = _wanted(refit), whole_number(seed, "seed", minimum=0)
    if batch_size is None:
        batch_size = 32 if run is None else max(32, run.config.batch_size)
    config = ExecutionConfig.of(audit, options, batch_size)
    test, scorer = rereadable(test, "test"), as_metric(metric)
    if metric is None and run is not None:
        scorer = run.config.scored[1]
    found: dict[str, Scores] = {}
    skipped: dict[str, str] = {}

    @contextlib.contextmanager
    def trying(*names: str) -> Iterator[None]:
        try:
            yield
        except Unavailable as reason:
            skipped.update(dict.fromkeys(names, str(reason)))

    with AuditSet.open(network_of(model), alignment, test, scorer, config) as audited:
        if not any(own.any() for own in audited.swaps.values()):
            raise InputError("No test example has a source, so there is nothing to audit.")
        swapped = {"learned": alignment, "full": swaps(dict.fromkeys(alignment.locations))}
        learned, found["full"] = map(Scores, audited.measure(swapped, audited.test, scorer))
        found["none"] = Scores(audited.measure({"none": Intervention()}, audited.test, scorer)[0])
        simple: dict[str, Callable[[], Scores]] = {
            "majority": lambda: controls.majority(audited),
            "random": lambda: controls.random(audited, seed),
            "task": lambda: controls.task(audited),
            "cause": lambda: controls.of_kind(audited, learned, changed=True),
            "isolation": lambda: controls.of_kind(audited, learned, changed=False),
            "ablated": lambda: controls.ablated(audited),
        }
        for name, measure in simple.items():
            with trying(name):
                found[name] = measure()
        among_answers = controls.among_answers(audited, swapped)
        margins: dict[str, Tensor] = {}
        with trying("excess"):
            if "task" in skipped:
                raise Unavailable(skipped["task"])
            margins = controls.margins(audited, swapped)
        task_metric, from_itself = audited.task_metric or scorer, None
        if "task" in found and any(site.across == "mean" for site in alignment):
            from_itself = audited.executor.score([alignment], audited.task, task_metric)[0, 0]
        row_spaces: dict[Location, Coordinates] = {}
        with trying("row_space", "null_space"):
            found["row_space"], found["null_space"], row_spaces = dormant.parts(audited)
        each = list(contributions(audited, row_spaces))
        ratios, angles, arbitrary_none = {}, dict[str, list[float]](), None
        for site, basis in alignment.items():
            with trying("divergence" + f" at {site}" * (len(alignment.sites) > 1)):
                ratios[repr(site)] = divergence(audited, site, basis)

        skipped |= {name: SWITCHED_OFF for name in _REFITS if name not in wanted}
        if run is None:
            skipped |= dict.fromkeys([*wanted, "leakage"], _UNKNOWN)
        else:
            refitter, outside, starts = Refitter(audited, run, test, seed), None, {}
            for name in (own for own in _REFITS if own in wanted):
                with trying(name):
                    if name == "complement":
                        outside = refitter.outside()
                    elif name == "other_seeds":
                        starts = refitter.other_starts()
                    elif name == "arbitrary_labels":
                        found[name], arbitrary_none = refitter.arbitrary_labels()
                    else:
                        found[name] = getattr(refitter, name)()
            more, angles = refitter.elsewhere(outside, starts)  # these share their passes
            found |= more

    are_binary = is_binary(learned.values) and is_binary(found["none"].values)
    groups = Groups.of(audited.data, audited.test)
    method = method_of(run)
    evidence = Evidence(
        metric=scorer.name,
        sign=audited.sign,
        is_binary=scorer.higher_is_better and scorer.facts.may_be_share and are_binary,
        task_metric=task_metric.name,
        task_sign=task_metric.sign,
        learned=learned,
        controls=found,
        clusters=groups.clusters,
        changes=audited.changes,
        swaps=audited.swaps,
        closeness=audited.closeness,
        margins=margins,
        accuracy=audited.accuracy,
        among_answers=among_answers,
        from_itself=from_itself,
        arbitrary_none=arbitrary_none,
        contributions=each,
        divergence=ratios,
        angles=angles,
        leaked=None if run is None else leaked(run.executor.data, audited.data),
        method=method.name if method else None,
        natural=bool(run and run.start is not None and run.config.natural),
        limits=Limits(),
    )
    described = ", ".join(f"{basis!r} at {site}" for site, basis in alignment.items())
    return Audit._of(described, evidence, skipped, groups)


def _wanted(refit: bool | Iterable[str]) -> list[str]:
    if isinstance(refit, bool):
        return list(_REFITS) if refit else []
    names = list(refit) if isinstance(refit, Iterable) and not isinstance(refit, str) else [refit]
    for name in names:
        if name not in _REFITS:
            raise InputError(
                f"refit has {name!r}, which is not a refit. {suggest(str(name), _REFITS)}"
            )
    return [str(name) for name in names]
