"""When a control or a diagnostic is a concern."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from intervene.analysis.audit import effects
from intervene.analysis.audit.controls.contributions import Contribution
from intervene.analysis.audit.evidence import Evidence
from intervene.analysis.audit.scores import Scores, by_variable, swaps_only
from intervene.metrics import facts_by_name
from intervene.results.flags import Flag

_BASELINES = ("none", "majority", "random", "shuffled_labels", "random_model")


def concerns(evidence: Evidence) -> Iterator[Flag]:
    """Each concern. Nothing but `evidence`, which holds the limits, decides them."""
    yield from _flags_from(evidence, _leakage, _poor_task, _averaging, _untested)
    by_itself = _evidence_by_variable(evidence)
    for check in (_no_better, _random_model, _excess, _not_selective, _incomplete, _not_isolated):
        if flag := check(evidence):
            yield flag
            continue
        # The mean over all examples can hide one variable's fault.
        for variable, of_variable in by_itself.items():
            if flag := check(of_variable):
                text = f"On the examples that swap only {variable}: {flag}"
                yield Flag(text, flag.name, variable)
    if not evidence.has_effect:  # the remaining flags are about what explains an effect
        return
    for part in evidence.contributions:
        if part.variable not in by_itself or by_itself[part.variable].has_effect:
            yield from _about_one_subspace(evidence, part)
    yield from _flags_from(evidence, _dormant, _memorisation, _not_necessary, _weak_cause)
    yield from _divergence(evidence)
    yield from _unstable(evidence)


def _flags_from(evidence: Evidence, *checks: Callable[[Evidence], Flag | None]) -> Iterator[Flag]:
    for check in checks:
        if flag := check(evidence):
            yield flag


def _is_tested(evidence: Evidence, variable: str) -> bool:
    """Whether some swap of `variable` may change the answer."""
    return bool((evidence.swaps[variable] & (evidence.changes != 0)).any())


def _evidence_by_variable(evidence: Evidence) -> dict[str, Evidence]:
    """If there are several variables, the scores on the examples that swap each one alone."""
    if len(evidence.swaps) < 2:
        return {}
    by_itself = {}
    for variable in evidence.swaps:
        examples = swaps_only(evidence.swaps, variable)
        if _is_tested(evidence, variable) and examples.any():
            by_itself[variable] = evidence.within(examples)
    return by_itself


def _title(evidence: Evidence) -> str:
    return facts_by_name(evidence.metric).title


def _leakage(evidence: Evidence) -> Flag | None:
    count = len(evidence.changes)
    if not evidence.leaked or evidence.leaked / count <= evidence.limits.leakage:
        return None
    return Flag(
        f"Leakage: {evidence.leaked} of the {count} test examples have an input that training or "
        f"validation also had, so the {_title(evidence)} is not wholly held out.",
        "leakage",
    )


def _untested(evidence: Evidence) -> Flag | None:
    untested = untested_variables(evidence)
    if not untested:
        return None
    return Flag(
        f"Untested: no test example has a swap of {' or '.join(untested)} that should change the "
        f"answer, so the {_title(evidence)} does not show that it is aligned. Add such examples.",
        "untested",
    )


def _poor_task(evidence: Evidence) -> Flag | None:
    least = evidence.limits.task
    preference = evidence.preference
    task = evidence.controls.get("task")
    if task is None or not evidence.is_binary or evidence.task_metric != evidence.metric:
        if preference is None or preference >= least:
            return None
        return Flag(
            f"With no swap, the model is closer to base_label than to label in only "
            f"{preference:.2f} of the examples where they differ, so it may not compute the causal "
            "model at all.",
            "poor_task",
        )
    if task.mean >= least:
        return None
    text = f"The model's own accuracy is only {task.mean:.2f}"
    if preference is None or not evidence.has_classes:
        text += ", so the IIA mixes its mistakes with those of the alignment."
    elif preference < least:
        text += (
            f", and it ranks base_label above label in only {preference:.2f} of the examples where "
            "they differ, so it may not compute the causal model at all."
        )
    else:
        text += (
            f", although it ranks base_label above label in {preference:.2f} of the examples where "
            "they differ. Its top answer is often neither of the two. IIA counts only the top "
            "answer, so it can miss a swap that moves the model from one label to the other."
        )
    return Flag(text, "poor_task")


def _averaging(evidence: Evidence) -> Flag | None:
    if evidence.from_itself is None:
        return None
    task = evidence.controls["task"]
    itself = Scores(evidence.from_itself, task.among)
    if not replace(evidence, sign=evidence.task_sign).leads(task, itself):
        return None
    return Flag(
        "Averaging has an effect of its own: across='mean' gives every selected token the same "
        "value, so even a swap from the base itself worsens the task's score from "
        f"{task.mean:.2f} to {itself.mean:.2f}.",
        "averaging",
    )


def _lacks_only_examples(evidence: Evidence) -> bool:
    """Whether the learned score would beat every control, if the intervals were narrower."""
    baselines = (evidence.controls[name] for name in _BASELINES if name in evidence.controls)
    return all(evidence.is_ahead(evidence.learned, control) for control in baselines)


def untested_variables(evidence: Evidence) -> list[str]:
    """Those that no test example swaps so that its answer should change."""
    return [variable for variable in evidence.swaps if not _is_tested(evidence, variable)]


def needs_more_examples(evidence: Evidence, flag: Flag) -> bool:
    """Whether `flag` says that a lead is not clear, where a larger test could make it so."""
    if flag.name == "no_effect":
        parts = [part for part in evidence.contributions if flag.startswith(_no_effect_of(part))]
        return all(evidence.is_ahead(part.alone, evidence.controls["none"]) for part in parts)
    if flag.name != "no_better":
        return False
    if flag.variable is not None:
        evidence = evidence.within(swaps_only(evidence.swaps, flag.variable))
    return _lacks_only_examples(evidence)


def _no_better(evidence: Evidence) -> Flag | None:
    learned, controls = evidence.learned, evidence.controls
    baselines = [name for name in _BASELINES if name in controls]
    unbeaten = [name for name in baselines if not evidence.leads(learned, controls[name])]
    if not unbeaten:
        return None
    judgement = "not clearly better than the controls"
    if _lacks_only_examples(evidence):
        inputs = evidence.clusters.among(learned.among).inputs
        bases, sources = inputs[:1], inputs[1:]
        base_count = len(set(bases[bases >= 0]))
        source_count = len(set(sources[sources >= 0]))
        count = min(base_count, source_count)
        role = "base" if base_count <= source_count else "source"
        roles = f"{role}s" if count > 1 else role
        judgement = (
            f"not clearly above the controls, with only {count} distinct {roles} in the test"
        )
    scores = ", ".join(f"{name} {controls[name].mean:.2f}" for name in unbeaten)
    text = f"The {_title(evidence)} of {learned.mean:.2f} is {judgement}: {scores}."
    return Flag(text, "no_better")


def _random_model(evidence: Evidence) -> Flag | None:
    # This goes by accuracy, since the logits of an untrained model are on a scale of their own.
    accuracies = evidence.by_accuracy()
    if accuracies is None:
        return None
    controls = accuracies.controls
    untrained = controls.get("random_model")
    if untrained is None or not accuracies.has_effect:
        return None
    guesses = [controls[name] for name in ("none", "majority") if name in controls]
    chance = max(guesses, key=lambda scores: scores.mean)
    if accuracies.falls_short(untrained.mean, evidence.limits.random_model, chance.mean):
        return None
    if not accuracies.leads(untrained, chance):
        return None
    return Flag(
        f"Untrained model: the same fit reaches an accuracy of {untrained.mean:.2f} in a model "
        f"with random weights, against {accuracies.learned.mean:.2f} in this one and "
        f"{chance.mean:.2f} by chance. The basis may compute the variable itself.",
        "random_model",
    )


def _excess(evidence: Evidence) -> Flag | None:
    movements = effects.movements(evidence)
    if movements is None or not evidence.has_effect:
        return None
    subspace, whole = movements
    beyond = Scores(subspace.values - evidence.limits.excess * whole.values, subspace.among)
    if min(evidence.interval(subspace)[0], evidence.interval(beyond)[0]) <= 0:
        return None
    unit = " in log odds" if evidence.has_classes else ""
    return Flag(
        f"Excess: the subspace moves the answer by {subspace.mean:.2f}{unit}, and the whole vector "
        f"by only {whole.mean:z.2f}. The swap may build a mechanism that the model lacks, unless "
        "the sources also differ in something at this site that works against the variable.",
        "excess",
    )


def _not_selective(evidence: Evidence) -> Flag | None:
    gains = effects.gains(evidence)
    if gains is None or not evidence.has_effect:
        return None
    real, arbitrary = gains
    beyond = Scores(arbitrary.values - evidence.limits.arbitrary_labels * real.values, real.among)
    if evidence.interval(beyond)[0] <= 0:
        return None
    return Flag(
        f"Not selective: the same fit gains {arbitrary.mean:.2f} over no swap on arbitrary labels, "
        f"against {real.mean:.2f} on the real ones, so it can make the model give answers that it "
        "has no reason to give.",
        "not_selective",
    )


def _dormant(evidence: Evidence) -> Flag | None:
    learned = evidence.learned
    row_space = evidence.controls.get("row_space")
    if row_space is None or not evidence.falls_short(row_space.mean, evidence.limits.row_space):
        return None
    if not (evidence.has_effect and evidence.leads(learned, row_space)):
        return None
    return Flag(
        "Possible dormant pathway: the part of the subspace that the next layer reads "
        f"scores only {row_space.mean:.2f}, against {learned.mean:.2f} for the whole. The swap may "
        "work by a path that the model does not use. This test is disputed.",
        "dormant",
    )


def _incomplete(evidence: Evidence) -> Flag | None:
    outside = evidence.controls.get("complement")
    if outside is None or evidence.falls_short(outside.mean, evidence.limits.complement):
        return None
    if not (evidence.has_effect and evidence.leads(outside, evidence.controls["none"])):
        return None
    return Flag(
        f"Not complete: a refit outside the subspace reaches {outside.mean:.2f}, so the variable "
        "may be duplicated at this site.",
        "incomplete",
    )


def _not_isolated(evidence: Evidence) -> Flag | None:
    after = evidence.controls.get("isolation")
    if after is None or not evidence.has_effect:
        return None
    if evidence.is_binary:
        before = Scores(evidence.controls["none"].values, after.among)
        if before.mean - after.mean <= evidence.limits.isolation or not evidence.leads(
            before, after
        ):
            return None
        harm = f"lowers accuracy from {before.mean:.2f} to {after.mean:.2f}"
    else:
        # The metric itself may be blind here, as a logit difference of equal labels is.
        cost = evidence.cost_of_a_miss
        if cost <= 0:
            return None
        lost_closeness = evidence.closeness["none"] - evidence.closeness["learned"]
        lost = Scores(lost_closeness / cost, after.among)
        if lost.mean <= evidence.limits.isolation or evidence.interval(lost)[0] <= 0:
            return None
        harm = f"does {lost.mean:.0%} of the harm of a wrong answer"
    return Flag(
        f"Poor isolation: where the answer should stay, the swap {harm}. It moves more than the "
        "variable.",
        "not_isolated",
    )


def _no_effect_of(part: Contribution) -> str:
    return f"No clear effect of {part.variable} at {part.site}:"


def _about_one_subspace(evidence: Evidence, part: Contribution) -> Iterator[Flag]:
    learned = Scores(evidence.learned.values, part.alone.among)
    none = Scores(evidence.controls["none"].values, part.alone.among)
    # Both tests are needed. Either of two copies of a variable can be left out at no loss, and
    # neither of two halves of one works alone.
    if not evidence.leads(part.alone, none) and not evidence.leads(learned, part.without):
        yield Flag(
            f"{_no_effect_of(part)} on its swaps that should change "
            f"the answer, it scores {part.alone.mean:.2f} alone, against {none.mean:.2f} with no "
            f"swap. The alignment scores {learned.mean:.2f} with it and {part.without.mean:.2f} "
            "without it.",
            "no_effect",
            part.variable,
        )
    elif part.row_space is not None and not _dormant(evidence):
        controls = {"none": none, "row_space": part.row_space}
        if flag := _dormant(replace(evidence, learned=part.alone, controls=controls)):
            yield Flag(
                f"For {part.variable} at {part.site} alone: {flag}", flag.name, part.variable
            )


def _memorisation(evidence: Evidence) -> Flag | None:
    shuffled = evidence.controls.get("shuffled_labels")
    if shuffled is None or not evidence.leads(evidence.learned, shuffled):
        return None
    fitted = shuffled.details.get("train_value", shuffled.details.get("train_iia"))
    if fitted is None:
        return None
    if evidence.falls_short(fitted, evidence.limits.memorisation, shuffled.mean):
        return None
    return Flag(
        f"Memorisation: a refit reaches {fitted:.2f} on shuffled training labels, so this fit has "
        "the freedom to learn almost anything. Trust only held-out scores.",
        "memorisation",
    )


def _not_necessary(evidence: Evidence) -> Flag | None:
    ablated = evidence.controls.get("ablated")
    if ablated is None or ablated.among is None:
        return None
    limits = evidence.limits
    before, after = evidence.closeness["task"], evidence.closeness["ablated"]
    # Each surplus is what survives the ablation, less what must survive for this flag.
    if evidence.has_classes:
        # Accuracy alone would mislead: a faint remainder of the variable can still tip the answer.
        surpluses = [
            evidence.accuracy["ablated"] - limits.ablated_accuracy * evidence.accuracy["task"],
            after.double().exp() - limits.ablated_probability * before.double().exp(),
        ]
    elif evidence.cost_of_a_miss > 0:
        surpluses = [(after - before) / evidence.cost_of_a_miss + (1 - limits.ablated_accuracy)]
    else:
        return None
    mean_surpluses = [by_variable(evidence.swaps, surplus, ablated.among) for surplus in surpluses]
    spare = []
    for variable in mean_surpluses[0]:
        if all(means[variable] >= 0 for means in mean_surpluses):
            spare.append(variable)
    if not spare:
        return None
    return Flag(
        f"Not necessary: the model does its task about as well with {', '.join(spare)} ablated, so "
        "it has another copy or does not use this one.",
        "not_necessary",
        spare[0] if len(spare) == 1 < len(evidence.swaps) else None,
    )


def _weak_cause(evidence: Evidence) -> Flag | None:
    if evidence.is_binary and "cause" in evidence.controls:
        shares = evidence.controls["cause"].details
        failure = "do not"
    elif evidence.margins:
        shares = by_variable(evidence.swaps, evidence.margins["learned"] > 0, evidence.changing)
        failure = "leave it closer to base_label than to label"
    else:
        return None
    weak = [
        f"{name} {share:.2f}" for name, share in shares.items() if share < evidence.limits.cause
    ]
    if not weak:
        return None
    return Flag(
        f"Weak cause: too many swaps that should change the answer {failure} (the share that "
        f"works: {', '.join(weak)}).",
        "weak_cause",
    )


def _overshoots(evidence: Evidence) -> bool:
    """Whether the swaps clearly go further than both the whole vector and a real input would."""
    movements = effects.movements(evidence)
    if movements is None or evidence.cost_of_a_miss <= 0:
        return False
    subspace, whole = movements
    # An input with the other label would have about the base's own margin, the other way round.
    real_input = -2 * evidence.margins["none"].double()
    for movement in (whole.values, real_input):
        beyond = Scores(subspace.values - evidence.limits.overshoot * movement, subspace.among)
        if evidence.interval(beyond)[0] <= 0:
            return False
    return True


def _divergence(evidence: Evidence) -> Iterator[Flag]:
    limits = evidence.limits
    for site, ratio in evidence.divergence.items():
        # A sound subspace can diverge too, in directions that make no difference to the answer.
        overshoots = ratio > limits.divergence_with_overshoot and _overshoots(evidence)
        if overshoots or ratio > limits.divergence:
            text = (
                f"Divergence: at {site}, the swaps move in directions that rarely vary. There, the "
                f"Mahalanobis distance from the natural mean is {ratio:.0f} times the usual one, "
                "so the model may never meet such activations."
            )
            if overshoots:
                text += " They also make it surer of the answer than real inputs do."
            yield Flag(text, "divergence")


def _unstable(evidence: Evidence) -> Iterator[Flag]:
    other_seeds = evidence.controls.get("other_seeds")
    if other_seeds is not None:
        (worst,) = other_seeds.details.values()
        if evidence.falls_short(worst, evidence.limits.other_seeds):
            yield Flag(f"Unstable: another seed reaches only {worst:.2f}.", "unstable_score")
    for name, angles in evidence.angles.items():
        if angles[0] > evidence.limits.angle:
            yield Flag(
                f"Unstable: for {name}, another seed finds no direction within {angles[0]:.0f} "
                "degrees of this subspace, so these directions are not the only ones.",
                "unstable_direction",
            )
