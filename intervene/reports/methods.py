"""What was done, in sentences for a paper's methods section."""

from collections.abc import Sized

from intervene.analysis.audit.controls import CONTROLS
from intervene.analysis.audit.report import Audit
from intervene.analysis.audit.verdict import listed
from intervene.analysis.circuits.circuit import Circuit
from intervene.analysis.locate.result import Located
from intervene.analysis.patching.result import PatchGrid
from intervene.analysis.sweeps.result import Sweep
from intervene.metrics import facts_by_name
from intervene.reports import citations
from intervene.results.agreement import Agreement
from intervene.results.base import AnalysisResult
from intervene.training.result import Fit

INTERVALS = "Intervals are at 95%, and cluster the examples that share a base or a source."
STEERING = (
    "We made a steering vector at each layer as the difference between the mean activations on "
    f"contrasting prompts {citations.STEERING}, and added it to other prompts at several "
    "strengths. The control was a random direction of the same length. We measured the damage as "
    "the KL divergence from the unedited model on neutral text."
)
EXPLANATION = (
    "We split the difference between source and base within the subspace exactly among the earlier "
    "heads and MLPs, and estimated each later one's use of it from gradients along the swap."
)
_UNTRAINED = "The first-order estimate itself did best, so the plain fit is untrained."
_ACE = (
    f"We measured average causal effects {citations.ACE}: the model's mean output with one feature "
    "held at each value, less a baseline."
)
_FAITHFULNESS = (
    "We ran the model with every edge outside the circuit replaced, and rescaled the metric from 0 "
    f"with no edges to 1 with all {citations.EAP_IG}. The control was as many random edges."
)
# By the name of the result's class.
_SIMPLE = {
    "AutoencoderCheck": "We measured the share of the activations' variance that the autoencoder "
    "explains, and the model's loss with its output in their place.",
    "CausalEffect": _ACE,
    "SequenceEffect": _ACE,
    "MediatedEffects": "We measured the model's mean output with one input held at each value, "
    "less that at a reference value.",
    "Explanation": EXPLANATION,
    "Faithfulness": _FAITHFULNESS,
    "FaithfulnessCurve": f"{_FAITHFULNESS} The two areas are those of MIB {citations.MIB}.",
    "FeatureEffects": "We estimated the effect of swapping each unit by attribution patching "
    f"{citations.EAP}.",
    "LogitLens": "We applied the model's final norm and output head to each layer's output.",
    "Overlap": "We compared the subspaces by their principal angles, beside random subspaces.",
    "Screen": "We estimated the best subspace at each site to first order, from one backward pass.",
    "Search": f"We tried windows of adjacent neurons as the variable's place {citations.DAS}.",
    "SteeringSweep": STEERING,
}
_OTHER_METHODS = {
    "full": "the whole vector",
    "mean": "a difference of means",
    "probe": "a linear probe",
    "pca": "principal components",
    "random": "random directions",
    "gradient": "a first-order closed form",
}


def of_result(result: AnalysisResult) -> str:
    """For a result that has no function of its own here."""
    text = _SIMPLE.get(type(result).__name__, "")
    if isinstance(result, Fit):
        is_reft = "ReFT" in repr(result.intervention)
        what = f"a representation edit {citations.REFT}" if is_reft else "the edits"
        if repr(result.intervention).startswith("Alignment"):
            what = f"the subspaces by distributed alignment search {citations.DAS}"
        if result._call and result._call.analysis == "train_iit":
            what = "the model's weights on interchange interventions"
        text = f"We trained {what}. {_training(result)}"
    if isinstance(result, Circuit):
        text = _of_circuit(result)
    return f"{text} {_check(getattr(result, 'agreement', None))}".strip()


def of_sweep(sweep: Sweep) -> str:
    """For a search or a sweep."""
    metric = metric_in_words(sweep.chosen_by)
    count, run = sweep._leading(sweep.best)[0].count, sweep.fit()._run
    if run and next(iter(run.test)).choices:
        metric += " among each example's choices"
    das = f"distributed alignment search {citations.DAS}"
    if isinstance(sweep, Located):
        sentences = [
            f"We screened {len(sweep.screen.rows):,} sites by a first-order estimate of the best "
            f"subspace at each, from one backward pass on {sweep.screen.examples} training "
            f"examples, and trained {len(sweep.rows)} of the most promising cells by {das}.",
            _training(sweep.fit()),
            "" if sweep.best["trained"] is not None else _UNTRAINED,
            f"We chose the site and the lowest sufficient rank by the {metric} on the "
            f"{_choosers(sweep)}, and report it on {count} test examples.",
            "We trained the chosen cell both plainly and with a penalty on swapped activations "
            f"that leave the natural distribution {citations.DIVERGENCE}, and report the "
            f"{sweep.trusted} fit.",
        ]
        return " ".join(filter(None, sentences))
    methods = dict.fromkeys(row["method"] for row in sweep.rows)
    kinds = [das if "das" in name else _OTHER_METHODS.get(name, name) for name in methods]
    trained = [fit for row, fit in zip(sweep.rows, sweep.fits, strict=True) if row["trained"]]
    sentences = [
        f"We tested interchange interventions in {len(sweep.rows)} cells, on subspaces from "
        f"{listed(list(dict.fromkeys(kinds)))}.",
        _training(trained[0]) if trained else "",
        f"We chose the best cell by the {metric} on the {_choosers(sweep)}, and report it on "
        f"{count} test examples.",
    ]
    return " ".join(filter(None, sentences))


def of_audit(audit: Audit) -> str:
    """The controls that ran."""
    names = [name for name in audit.controls if name in CONTROLS]
    comparisons = [name for name in names if CONTROLS[name].subject not in ("task", "alignment")]
    controls = [CONTROLS[name].meaning for name in comparisons]
    text = f"We compared the alignment with these controls: {'; '.join(controls)}."
    if audit.divergence:
        text += (
            " We also measured how far the swapped activations lie from natural ones "
            f"{citations.DIVERGENCE}."
        )
    return f"{text} {INTERVALS}"


def of_grid(grid: PatchGrid) -> str:
    """For a grid of patches or other edits."""
    change = f"the change in the {metric_in_words(grid.metric)}, over {grid.count} examples"
    if not grid._swaps_sources:
        return f"We edited each site in turn, and measured {change}. {INTERVALS}"
    if grid.method == "exact":
        return (
            "We replaced each activation in turn by its value on a source prompt "
            f"{citations.PATCHING}, and measured {change}. {INTERVALS}"
        )
    is_plain = grid._call is not None and grid._call.settings.get("gradient") == "plain"
    gradient = "the gradient" if is_plain else f"a corrected gradient {citations.RELP}"
    return (
        f"We estimated the effect of replacing each activation by its value on a source prompt "
        f"from {gradient}, as in attribution patching {citations.EAP}, and report {change}. "
        f"{_check(grid.agreement)}"
    )


def metric_in_words(metric: str) -> str:
    """What a sentence calls the score after a swap."""
    facts = facts_by_name(metric)
    return "interchange intervention accuracy (IIA)" if facts.is_accuracy else facts.in_words


def _choosers(sweep: Sweep) -> str:
    run = sweep.fit()._run
    examples = run.splits[sweep.chosen_on] if run else None
    return f"{len(examples)} {sweep._choosers}" if isinstance(examples, Sized) else sweep._choosers


def _training(fit: Fit) -> str:
    if fit._run is None:
        return ""
    config = fit._run.config
    optimizer = getattr(config.optimizer, "__name__", "")
    by = f" by {optimizer}" if optimizer.isidentifier() else ""
    train = fit._run.splits["train"]
    by += f" on {len(train):,} examples" if isinstance(train, Sized) else ""
    return (
        f"Training ran{by} for up to {max(config.epochs, len(fit.history))} epochs, in batches of "
        f"{config.batch_size}, at a {config.schedule} learning rate of {config.lr:g}."
    )


def _of_circuit(circuit: Circuit) -> str:
    methods = {
        "eap": f"edge attribution patching {citations.EAP}",
        "eap-ig": f"edge attribution patching with integrated gradients {citations.EAP_IG}",
        "exact": "patching it alone",
    }
    if circuit.method not in methods:
        return ""
    corrected = (
        f", with a corrected gradient {citations.RELP}" if circuit.gradient == "relp" else ""
    )
    return f"We scored each edge by {methods[circuit.method]}{corrected}."


def _check(agreement: object) -> str:
    if not isinstance(agreement, Agreement):
        return ""
    return "We checked the largest estimates, and some at random, against exact patching."
