"""Each row's slope of an output in a feature, for the three kinds of effect."""

from collections.abc import Iterable, Mapping
from typing import Literal, get_args

import torch
from torch import Tensor

from intervene.effects.data import as_values, column_index
from intervene.effects.function import (
    Function,
    differentiating,
    mixed_rows_error,
    outputs,
    required_gradient,
)
from intervene.effects.mediators import Equation, Mediators, with_column
from intervene.effects.torch_modes import RunningStatsMode
from intervene.errors import InputError, suggest

EffectKind = Literal["controlled", "natural", "total"]
EFFECT_KINDS = get_args(EffectKind)
Reference = float | Mapping[int, float]


def require_kind(effect: str, *, has_mediators: bool) -> None:
    """Raise unless `effect` is one of `EFFECT_KINDS`, and can be known."""
    if effect not in EFFECT_KINDS:
        raise InputError(f"effect={effect!r} is unknown. {suggest(effect, EFFECT_KINDS)}")
    if effect != "controlled" and not has_mediators:
        raise InputError(
            f"The {effect} effect needs mediators=; without any it is the controlled effect. "
            "Pass mediators={} if there truly are none."
        )


def reference_of(reference: Reference, feature: int) -> float:
    """The untreated value of `feature`."""
    if isinstance(reference, Mapping):
        if feature not in reference:
            raise InputError(f"reference has no value for feature {feature}.")
        reference = reference[feature]
    values = as_values(reference)
    if len(values) != 1:
        raise InputError("reference must be a number, or map features to numbers.")
    return values.item()


def row_slopes(
    f: Function,
    rows: Tensor,
    pairs: Iterable[tuple[int, int]],
    effect: EffectKind,
    mediators: Mapping[int, Equation] | None,
    reference: Reference,
) -> list[Tensor]:
    """`[rows]` for each (output, feature) of `pairs`, differentiable if gradients are enabled."""
    create_graph = torch.is_grad_enabled()
    results = []
    with differentiating():
        rows = rows.clone()
        graph = Mediators(
            None if effect == "controlled" else mediators, rows, smooth=effect == "total"
        )
        # Controlled effects share one forward pass, and the others one for each feature.
        passes: dict[int | None, tuple[Tensor, Tensor]] = {}
        gradients: dict[tuple[int | None, int], Tensor] = {}
        for output, feature in pairs:
            key = None if effect == "controlled" else feature
            if key not in passes:
                leaf = rows
                if effect == "natural":
                    untreated = graph.do(feature, reference_of(reference, feature)).detach()
                    leaf = with_column(untreated, feature, rows[:, feature])
                leaf = leaf.clone().requires_grad_()
                inputs = graph.do(feature, leaf[:, feature]) if effect == "total" else leaf.clone()
                with RunningStatsMode():
                    passes[key] = leaf, outputs(f, inputs)
                if len(passes) == 1:
                    _require_independent_rows(*passes[key])
            leaf, predictions = passes[key]
            output = column_index(output, predictions.shape[1], what="output")
            if (key, output) not in gradients:
                gradients[key, output] = required_gradient(
                    predictions[:, output], leaf, create_graph=create_graph
                )
            slopes = gradients[key, output][:, feature]
            results.append(slopes)
            is_finite = slopes.isfinite() & predictions[:, output].isfinite()
            if not is_finite.all():
                raise InputError(
                    f"Output {output} or its slope in feature {feature} is NaN or infinite in "
                    f"{int((~is_finite).sum())} of {len(rows)} rows. Check the model's weights, "
                    "and that f has a derivative at those rows."
                )
    return results


def _require_independent_rows(rows: Tensor, predictions: Tensor) -> None:
    """Raise if an output depends on other rows, since slopes come from the sum over rows."""
    # The even rows' outputs must not depend on the odd rows. They are squared because the plain
    # sum of a softmax over outputs has no gradient at all.
    gradient = required_gradient(predictions[::2].square(), rows)
    if (gradient[1::2].abs() > 0).any():
        raise mixed_rows_error()
