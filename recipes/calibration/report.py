"""The rates of the flags, as tables and a figure."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib import pyplot
from scipy import stats

from recipes.calibration.rule import LIMITS
from recipes.calibration.zoo import FAULTS, KINDS, SOUND
from recipes.runs import Row, select
from recipes.tables import markdown

_AXES = {"divergence": (0.5, 100), "excess": (0.5, 100)}


def rate(rows: Sequence[Row], flags: Iterable[str] | None = None, column: str = "flags") -> str:
    """How many of `rows` have one of `flags`, or any flag, with Wilson's 95% interval."""
    if not rows:
        return ""
    count = _count(rows, flags, column)
    low, high = stats.binomtest(count, len(rows)).proportion_ci(method="wilson")
    return f"{count}/{len(rows)}, {count / len(rows):.0%} ({100 * low:.0f} to {100 * high:.0f})"


def _count(rows: Sequence[Row], flags: Iterable[str] | None, column: str = "flags") -> int:
    raised_by_row = [set(row[column].split()) for row in rows]
    if flags is not None:
        raised_by_row = [raised.intersection(flags) for raised in raised_by_row]
    return sum(1 for raised in raised_by_row if raised)


def text(rows: Sequence[Row], chosen: Row) -> str:
    """All tables, with the held-out half first."""
    parts = ["# Calibration of the audit", "A rate has its 95% interval in brackets."]
    for half in ("held-out", "calibration"):
        if half_rows := select(rows, half=half):
            parts += [
                f"## The {half} half",
                by_kind(half_rows),
                by_flag(half_rows),
                _counts(half_rows),
            ]
    parts += [
        "## The limits",
        "A trial is `value: false alarms, faults caught`, on the calibration half.",
        _trials(chosen),
    ]
    return "\n\n".join(parts)


def by_kind(rows: Sequence[Row]) -> str:
    """How often each kind of network is flagged."""
    groups = {"all sound": [row for row in rows if row["kind"] in SOUND]}
    groups |= {kind: select(rows, kind=kind) for kind in KINDS}
    body = [
        [
            kind,
            rate(kind_rows, FAULTS[kind]) if kind in FAULTS else "",
            rate(kind_rows),
            rate(kind_rows, column="flags_by_convention"),
        ]
        for kind, kind_rows in groups.items()
    ]
    return markdown(["network", "a flag meant for it", "any flag", "any, by convention"], body)


def by_flag(rows: Sequence[Row]) -> str:
    """Each flag's detection rate and false-alarm rate."""
    sound = [row for row in rows if row["kind"] in SOUND]
    body = []
    for flag in _flags(rows):
        kinds = [kind for kind, meant in FAULTS.items() if flag in meant]
        detected = rate([row for row in rows if row["kind"] in kinds], [flag])
        body.append([flag, ", ".join(kinds), detected, rate(sound, [flag])])
    return markdown(["flag", "meant for", "detection", "false alarms"], body)


def _flags(rows: Sequence[Row]) -> list[str]:
    raised = sorted({flag for row in rows for flag in row["flags"].split()})
    with_limits = [limit.flag for limit in LIMITS.values()]
    return list(dict.fromkeys(with_limits + raised))


def _counts(rows: Sequence[Row]) -> str:
    body = [
        [flag, *(str(_count(select(rows, kind=kind), [flag])) for kind in KINDS)]
        for flag in _flags(rows)
    ]
    return markdown(["networks with", *KINDS], body)


def _trials(chosen: Row) -> str:
    body = []
    for name, trial in chosen["trials"].items():
        tried = zip(trial["candidates"], trial["false_alarms"], trial["caught"], strict=True)
        listed = "; ".join(f"{value:g}: {alarms}, {caught}" for value, alarms, caught in tried)
        convention, limit = LIMITS[name].convention, chosen["limits"][name]
        body.append([name, f"{convention:g}", f"{limit:g}", str(trial["faulty"]), listed])
    return markdown(["limit", "convention", "chosen", "faults", "trials"], body)


def draw(rows: Sequence[Row], limits: Mapping[str, float], file: Path) -> None:
    """The divergence and the excess of each network in the last half, beside their limits."""
    half = rows[-1]["half"]
    rows = select(rows, half=half)
    figure, panels = pyplot.subplots(1, 2, figsize=(10, 4.2), sharey=True, layout="constrained")
    jitter = np.random.default_rng(0)
    for ax, (name, ends) in zip(panels, _AXES.items(), strict=True):
        measured = [row for row in rows if row[name] is not None]
        for is_flagged, color, label in ((False, "0.55", "not raised"), (True, "C3", "raised")):
            shown = [row for row in measured if (name in row["flags"].split()) == is_flagged]
            places = [KINDS.index(row["kind"]) + jitter.uniform(-0.25, 0.25) for row in shown]
            values = np.clip([row[name] for row in shown], *ends)
            ax.scatter(values, places, s=12, color=color, alpha=0.7, linewidths=0, label=label)
        ax.axvline(limits[name], color="0.15", linestyle=":", label="limit")
        ax.axhline(len(SOUND) - 0.5, color="0.8", linewidth=1)
        ax.set(xscale="log", xlabel=f"{name} (cut off at {ends[0]} and {ends[1]})")
        ax.xaxis.set_major_formatter("{x:g}")
    titles = [f"{kind} (sound)" if kind in SOUND else kind for kind in KINDS]
    panels[0].set_yticks(range(len(KINDS)), titles)
    panels[0].set_ylim(len(KINDS) - 0.5, -0.5)
    panels[0].legend(title="the flag", loc="lower right")
    figure.suptitle(f"Each network of the {half} half")
    figure.savefig(file, dpi=90)
    pyplot.close(figure)
