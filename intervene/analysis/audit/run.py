"""One call for all of a fit's controls."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Unpack

from torch import Tensor

from intervene.analysis.audit.audit_set import NEEDS_FIT, AuditSet, Unavailable
from intervene.analysis.audit.controls import CONTROLS, simple
from intervene.analysis.audit.controls.contributions import contributions
from intervene.analysis.audit.controls.divergence import divergence
from intervene.analysis.audit.controls.leakage import leaked
from intervene.analysis.audit.controls.refits import (
    angles_to_other_seeds,
    method_of,
    no_swap_on_arbitrary_labels,
)
from intervene.analysis.audit.evidence import Evidence
from intervene.analysis.audit.limits import Limits
from intervene.analysis.audit.report import Audit
from intervene.analysis.audit.scores import Scores, accuracy_of, closeness_of
from intervene.analysis.audit.verdict import SWITCHED_OFF
from intervene.architectures.network import network_of
from intervene.data.encoding import rereadable
from intervene.data.examples import Example
from intervene.errors import InputError, suggest
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.interventions.alignment import Alignment
from intervene.metrics import MetricLike, as_metric
from intervene.model import IntervenableModel
from intervene.results.calls import recorded
from intervene.results.scores import ExampleScores, Groups, is_binary
from intervene.training.fit import require_alignment
from intervene.training.result import Fit, TrainingRun
from intervene.utils.indexing import whole_number


@recorded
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
    run = fit._run if isinstance(fit, Fit) else None
    alignment = require_alignment(fit.intervention if isinstance(fit, Fit) else fit, model)
    refits = chosen_refits(refit)
    seed = whole_number(seed, "seed", minimum=0)
    if batch_size is None:
        batch_size = 32 if run is None else max(32, run.config.batch_size)
    config = ExecutionConfig.of(audit, options, batch_size)
    examples = rereadable(test, "test")
    if metric is None and run is not None:
        metric = run.config.scored[1]  # the loss comes before the fit's first metric
    scorer = as_metric(metric)

    with AuditSet.open(
        network_of(model), alignment, examples, scorer, config, run=run, seed=seed, refits=refits
    ) as audited:
        return audit_of(audited)


def audit_of(audited: AuditSet) -> Audit:
    """Run the controls of an open `AuditSet`."""
    if not audited.has_swap.any():
        raise InputError("No test example has a source, so there is nothing to audit.")
    groups = Groups.of(audited.data, audited.test)
    evidence, skipped = _measure(audited, audited._run, groups)
    return Audit._of(
        ", ".join(f"{basis!r} at {site}" for site, basis in audited.alignment.items()),
        evidence,
        skipped,
        ExampleScores(evidence.learned.values, audited.metric.facts, groups),
    )


def _measure(
    audited: AuditSet, run: TrainingRun | None, groups: Groups
) -> tuple[Evidence, dict[str, str]]:
    """Run every control and diagnostic. Gives their evidence, and why any of them was skipped."""
    skipped: dict[str, str] = {}

    @contextlib.contextmanager
    def unless_unavailable(name: str) -> Iterator[None]:
        try:
            yield
        except Unavailable as reason:
            skipped[name] = str(reason)

    learned = simple.learned(audited)
    controls: dict[str, Scores] = {}
    for name, control in CONTROLS.items():
        if not control.is_refit:
            with unless_unavailable(name):
                controls[name] = control.measure(audited)

    margins: dict[str, Tensor] = {}
    with unless_unavailable("excess"):
        margins = simple.margins(audited)
    ratios = {}
    for site, basis in audited.alignment.items():
        name = f"divergence at {site}" if len(audited.alignment.sites) > 1 else "divergence"
        with unless_unavailable(name):
            ratios[repr(site)] = divergence(audited, site, basis)

    skipped |= {name: SWITCHED_OFF for name in _refit_names() if name not in audited.refits}
    if run is None:
        skipped |= dict.fromkeys([*audited.refits, "leakage"], NEEDS_FIT)
    for name in _refit_names():
        if name not in skipped:
            with unless_unavailable(name):
                controls[name] = CONTROLS[name].measure(audited)

    every_score = {"learned": learned, **controls}
    accuracy = accuracy_of(every_score)
    if audited.has_classes:  # the flags need this even where the control `majority` is skipped
        accuracy["majority"] = simple.majority_accuracy(audited)
    arbitrary_none = None
    if "arbitrary_labels" in controls:
        arbitrary_none = no_swap_on_arbitrary_labels(audited)
    metric = audited.metric
    task_metric = audited.task_metric or metric
    has_binary_scores = is_binary(learned.values) and is_binary(controls["none"].values)
    method = None if run is None else method_of(run)
    evidence = Evidence(
        metric=metric.name,
        sign=audited.sign,
        is_binary=metric.higher_is_better and metric.facts.may_be_share and has_binary_scores,
        task_metric=task_metric.name,
        task_sign=task_metric.sign,
        learned=learned,
        controls=controls,
        clusters=groups.clusters,
        changes=audited.changes,
        swaps=audited.swaps,
        closeness=closeness_of(every_score),
        margins=margins,
        accuracy=accuracy,
        among_answers=simple.among_answers(audited),
        from_itself=simple.from_itself(audited) if "task" in controls else None,
        arbitrary_none=arbitrary_none,
        contributions=contributions(audited),
        divergence=ratios,
        angles=angles_to_other_seeds(audited) if "other_seeds" in controls else {},
        leaked=None if run is None else leaked(run.executor.data, audited.data),
        method=None if method is None else method.name,
        natural=run is not None and run.start is not None and bool(run.config.natural),
        limits=Limits(),
    )
    return evidence, skipped


def _refit_names() -> list[str]:
    return [name for name, control in CONTROLS.items() if control.is_refit]


def chosen_refits(refit: bool | Iterable[str]) -> list[str]:
    """The names that a user means by `refit=`."""
    known = _refit_names()
    if isinstance(refit, bool):
        return known if refit else []
    names = list(refit) if isinstance(refit, Iterable) and not isinstance(refit, str) else [refit]
    for name in names:
        if name not in known:
            raise InputError(
                f"refit has {name!r}, which is not a refit. {suggest(str(name), known)}"
            )
    return [str(name) for name in names]
