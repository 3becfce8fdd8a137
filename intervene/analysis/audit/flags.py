"""When a control or a diagnostic is a concern."""

from collections.abc import Iterator
from dataclasses import replace

from intervene.analysis.audit import effects
from intervene.analysis.audit.audit_set import Scores, by_variable, swaps_only
from intervene.analysis.audit.controls.contributions import Contribution
from intervene.analysis.audit.evidence import Evidence
from intervene.metrics import facts_by_name
from intervene.results.flags import Flag

_BASELINES = ("none", "majority", "random", "shuffled_labels", "random_model")


def concerns(found: Evidence) -> Iterator[Flag]:
    """Each concern. Nothing but `found`, which holds the limits, decides them."""
    count, title = len(found.changes), facts_by_name(found.metric).title
    if found.leaked and found.leaked / count > found.limits.leakage:
        yield Flag(
            f"Leakage: {found.leaked} of the {count} test examples have an input that training or "
            f"validation also had, so the {title} is not wholly held out.",
            "leakage",
        )
    yield from filter(None, (_poor_task(found), _averaging(found)))
    several = list(found.swaps) if len(found.swaps) > 1 else []
    if untested := [x for x in found.swaps if not (found.swaps[x] & (found.changes != 0)).any()]:
        yield Flag(
            f"Untested: no test example has a swap of {' or '.join(untested)} that should change "
            f"the answer, so the {title} does not show that it is aligned. Add such examples.",
            "untested",
        )
    variables = {
        name: found.within(examples)
        for name in several
        if name not in untested and (examples := swaps_only(found.swaps, name)).any()
    }
    for check in (_no_better, _random_model, _excess, _not_selective, _incomplete, _not_isolated):
        if flag := check(found):
            yield flag
        else:  # the mean over all examples can hide one variable's fault
            for name, own in variables.items():
                if flag := check(own):
                    yield Flag(f"On the examples that swap only {name}: {flag}", flag.name, name)
    if found.has_effect:  # otherwise there is no effect to explain
        for part in found.contributions:
            if part.variable not in variables or variables[part.variable].has_effect:
                yield from _about_one_subspace(found, part)
        checks = (_dormant, _memorisation, _not_necessary, _weak_cause)
        yield from filter(None, (check(found) for check in checks))
        yield from _about_the_directions(found)


def _poor_task(found: Evidence) -> Flag | None:
    least, preference, task = found.limits.task, found.preference, found.controls.get("task")
    if not (task and found.is_binary and found.task_metric == found.metric):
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
    if preference is None or not found.accuracy:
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


def _averaging(found: Evidence) -> Flag | None:
    if found.from_itself is None:
        return None
    task = found.controls["task"]
    itself = Scores(found.from_itself, task.among)
    if not replace(found, sign=found.task_sign).leads(task, itself):
        return None
    return Flag(
        "Averaging has an effect of its own: across='mean' gives every selected token the same "
        "value, so even a swap from the base itself worsens the task's score from "
        f"{task.mean:.2f} to {itself.mean:.2f}.",
        "averaging",
    )


def lacks_only_examples(found: Evidence) -> bool:
    """Whether the learned score would beat every control, if the intervals were narrower."""
    baselines = (found.controls[name] for name in _BASELINES if name in found.controls)
    return all(found.is_ahead(found.learned, control) for control in baselines)


def needs_more_examples(found: Evidence, flag: Flag) -> bool:
    """Whether `flag` says that a lead is not clear, where a larger test could make it so."""
    if flag.name == "no_effect":
        parts = [part for part in found.contributions if flag.startswith(_no_effect_of(part))]
        return all(found.is_ahead(part.alone, found.controls["none"]) for part in parts)
    if flag.name != "no_better":
        return False
    if flag.variable is not None:
        found = found.within(swaps_only(found.swaps, flag.variable))
    return lacks_only_examples(found)


def _no_better(found: Evidence) -> Flag | None:
    learned, controls = found.learned, found.controls
    unbeaten = [n for n in _BASELINES if n in controls and not found.leads(learned, controls[n])]
    if not unbeaten:
        return None
    judgement = "not clearly better than the controls"
    if lacks_only_examples(found):
        inputs = found.clusters.among(learned.among).inputs
        bases, sources = (len(set(own[own >= 0])) for own in (inputs[:1], inputs[1:]))
        count, what = min((bases, "base"), (sources, "source"))
        judgement = (
            f"not clearly above the controls, with only {count} distinct "
            f"{what}{'s' * (count > 1)} in the test"
        )
    scores = ", ".join(f"{name} {controls[name].mean:.2f}" for name in unbeaten)
    title = facts_by_name(found.metric).title
    return Flag(f"The {title} of {learned.mean:.2f} is {judgement}: {scores}.", "no_better")


def _random_model(found: Evidence) -> Flag | None:
    # By accuracy, since the logits of an untrained model are on a scale of their own.
    own = found.by_accuracy()
    if not (own and (untrained := own.controls.get("random_model")) and own.has_effect):
        return None
    guesses = [own.controls[name] for name in ("none", "majority") if name in own.controls]
    chance = max(guesses, key=lambda scores: scores.mean)
    if own.falls_short(untrained.mean, own.limits.random_model, chance.mean):
        return None
    if not own.leads(untrained, chance):
        return None
    return Flag(
        f"Untrained model: the same fit reaches an IIA of {untrained.mean:.2f} in a model with "
        f"random weights, against {own.learned.mean:.2f} in this one and {chance.mean:.2f} by "
        "chance. The basis may compute the variable itself.",
        "random_model",
    )


def _excess(found: Evidence) -> Flag | None:
    if not (found.has_effect and (moved := effects.movements(found))):
        return None
    ours, whole = moved
    beyond = Scores(ours.values - found.limits.excess * whole.values, ours.among)
    if min(found.interval(ours)[0], found.interval(beyond)[0]) <= 0:
        return None
    unit = " in log odds" * bool(found.accuracy)
    return Flag(
        f"Excess: the subspace moves the answer by {ours.mean:.2f}{unit}, and the whole vector by "
        f"only {whole.mean:z.2f}. The swap may build a mechanism that the model lacks, unless the "
        "sources also differ in something at this site that works against the variable.",
        "excess",
    )


def _not_selective(found: Evidence) -> Flag | None:
    if not (found.has_effect and (gains := effects.gains(found))):
        return None
    ours, arbitrary = gains
    beyond = Scores(arbitrary.values - found.limits.arbitrary_labels * ours.values, ours.among)
    if found.interval(beyond)[0] <= 0:
        return None
    return Flag(
        f"Not selective: the same fit gains {arbitrary.mean:.2f} over no swap on arbitrary labels, "
        f"against {ours.mean:.2f} on the real ones, so it can make the model give answers that it "
        "has no reason to give.",
        "not_selective",
    )


def _dormant(found: Evidence) -> Flag | None:
    learned, row = found.learned, found.controls.get("row_space")
    if not (
        row
        and found.falls_short(row.mean, found.limits.row_space)
        and found.has_effect
        and found.leads(learned, row)
    ):
        return None
    return Flag(
        "Possible dormant pathway: the part of the subspace that the next layer reads "
        f"scores only {row.mean:.2f}, against {learned.mean:.2f} for the whole. The swap may "
        "work by a path that the model does not use. This test is disputed.",
        "dormant",
    )


def _incomplete(found: Evidence) -> Flag | None:
    other = found.controls.get("complement")
    if not other or found.falls_short(other.mean, found.limits.complement):
        return None
    if not (found.has_effect and found.leads(other, found.controls["none"])):
        return None
    return Flag(
        f"Not complete: a refit outside the subspace reaches {other.mean:.2f}, so the variable "
        "may be duplicated at this site.",
        "incomplete",
    )


def _not_isolated(found: Evidence) -> Flag | None:
    if not ((kept := found.controls.get("isolation")) and found.has_effect):
        return None
    if found.is_binary:
        before = Scores(found.controls["none"].values, kept.among)
        if before.mean - kept.mean <= found.limits.isolation or not found.leads(before, kept):
            return None
        harm = f"lowers accuracy from {before.mean:.2f} to {kept.mean:.2f}"
    else:  # the metric itself may be blind here, as a logit difference of equal labels is
        if (cost := found.cost_of_a_miss) <= 0:
            return None
        lost = Scores((found.closeness["none"] - found.closeness["learned"]) / cost, kept.among)
        if lost.mean <= found.limits.isolation or found.interval(lost)[0] <= 0:
            return None
        harm = f"does {lost.mean:.0%} of the harm of a wrong answer"
    return Flag(
        f"Poor isolation: where the answer should stay, the swap {harm}. It moves more than the "
        "variable.",
        "not_isolated",
    )


def _no_effect_of(part: Contribution) -> str:
    return f"No clear effect of {part.variable} at {part.site}:"


def _about_one_subspace(found: Evidence, part: Contribution) -> Iterator[Flag]:
    learned, none = (
        Scores(own.values, part.alone.among) for own in (found.learned, found.controls["none"])
    )
    # One test would not do: either of two copies is spare, and neither of two halves works alone.
    if not found.leads(part.alone, none) and not found.leads(learned, part.without):
        yield Flag(
            f"{_no_effect_of(part)} on its swaps that should change "
            f"the answer, it scores {part.alone.mean:.2f} alone, against {none.mean:.2f} with no "
            f"swap. The alignment scores {learned.mean:.2f} with it and {part.without.mean:.2f} "
            "without it.",
            "no_effect",
            part.variable,
        )
    elif part.row_space and not _dormant(found):
        controls = {"none": none, "row_space": part.row_space}
        if flag := _dormant(replace(found, learned=part.alone, controls=controls)):
            yield Flag(
                f"For {part.variable} at {part.site} alone: {flag}", flag.name, part.variable
            )


def _memorisation(found: Evidence) -> Flag | None:
    shuffled = found.controls.get("shuffled_labels")
    if not (shuffled and found.leads(found.learned, shuffled)):
        return None
    fitted = shuffled.details.get("train_value", shuffled.details.get("train_iia"))
    if fitted is None:
        return None
    if found.falls_short(fitted, found.limits.memorisation, shuffled.mean):
        return None
    return Flag(
        f"Memorisation: a refit reaches {fitted:.2f} on shuffled training labels, so this fit has "
        "the freedom to learn almost anything. Trust only held-out scores.",
        "memorisation",
    )


def _not_necessary(found: Evidence) -> Flag | None:
    if (ablated := found.controls.get("ablated")) is None or ablated.among is None:
        return None
    limits, among = found.limits, ablated.among
    before, after = found.closeness["task"], found.closeness["ablated"]
    if found.accuracy:
        # Accuracy alone would mislead: a faint remainder of the variable can still tip the answer.
        spare_by = [
            found.accuracy["ablated"] - limits.ablated_accuracy * found.accuracy["task"],
            after.double().exp() - limits.ablated_probability * before.double().exp(),
        ]
    elif (cost := found.cost_of_a_miss) > 0:
        spare_by = [(after - before) / cost + (1 - limits.ablated_accuracy)]
    else:
        return None
    means = [by_variable(found.swaps, own, among) for own in spare_by]
    if not (spare := [name for name in means[0] if all(own[name] >= 0 for own in means)]):
        return None
    return Flag(
        f"Not necessary: the model does its task about as well with {', '.join(spare)} ablated, so "
        "it has another copy or does not use this one.",
        "not_necessary",
    )


def _weak_cause(found: Evidence) -> Flag | None:
    if found.is_binary and "cause" in found.controls:
        causes, fail = found.controls["cause"].details, "do not"
    elif found.margins:
        causes = by_variable(found.swaps, found.margins["learned"] > 0, found.changing)
        fail = "leave it closer to base_label than to label"
    else:
        return None
    if not (weak := [f"{name} {x:.2f}" for name, x in causes.items() if x < found.limits.cause]):
        return None
    return Flag(
        f"Weak cause: too many swaps that should change the answer {fail} (the share that works: "
        f"{', '.join(weak)}).",
        "weak_cause",
    )


def _overshoots(found: Evidence) -> bool:
    """Whether the swaps clearly go further than both the whole vector and a real input would."""
    if not (found.cost_of_a_miss > 0 and (moved := effects.movements(found))):
        return False
    ours, whole = moved
    # An input with the other label would have about the base's own margin, the other way round.
    real = -2 * found.margins["none"].double()
    beyond = (ours.values - found.limits.overshoot * other for other in (whole.values, real))
    return all(found.interval(Scores(own, ours.among))[0] > 0 for own in beyond)


def _about_the_directions(found: Evidence) -> Iterator[Flag]:
    limits = found.limits
    for site, ratio in found.divergence.items():
        # A sound subspace can diverge too, in directions that make no difference to the answer.
        overshoots = ratio > limits.divergence_with_overshoot and _overshoots(found)
        if overshoots or ratio > limits.divergence:
            text = (
                f"Divergence: at {site}, the swaps move in directions that rarely vary. There, the "
                f"Mahalanobis distance from the natural mean is {ratio:.0f} times the usual one, "
                "so the model may never meet such activations."
            )
            if overshoots:
                text += " They also make it surer of the answer than real inputs do."
            yield Flag(text, "divergence")
    others = found.controls.get("other_seeds")
    for worst in others.details.values() if others else ():
        if found.falls_short(worst, found.limits.other_seeds):
            yield Flag(f"Unstable: another seed reaches only {worst:.2f}.", "unstable_score")
    for name, angles in found.angles.items():
        if angles[0] > found.limits.angle:
            yield Flag(
                f"Unstable: for {name}, another seed finds no direction within {angles[0]:.0f} "
                "degrees of this subspace, so these directions are not the only ones.",
                "unstable_direction",
            )
