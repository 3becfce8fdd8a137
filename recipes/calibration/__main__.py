"""Set the audit's limits on one half of a zoo of networks, and measure its errors on the other."""

import argparse
import json
from pathlib import Path

from tqdm.auto import tqdm

import intervene as iv
from recipes.calibration import report, rule
from recipes.calibration.zoo import KINDS, SOUND, Design, NetworkWithFit, design
from recipes.runs import COLUMNS, Row, Run, write

# In each half: the networks of each sound kind, and those of each other kind.
COUNTS = {
    "full": {"calibration": (20, 12), "held-out": (50, 20)},
    "quick": {"calibration": (2, 1), "held-out": (2, 1)},
}
_DESIGN = ("kind", "seed", "strength", "width", "depth", "rank", "train", "test")


def main(argv: list[str] | None = None) -> None:
    """Run what the output folder lacks, and write the limits, the tables and the figure."""
    parser = argparse.ArgumentParser(prog="python -m recipes.calibration", description=__doc__)
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: runs/calibration[-quick]")
    parser.add_argument("--quick", action="store_true", help="too few networks for useful rates")
    parser.add_argument("--seed", type=int, default=0, help="another gives other networks")
    parser.add_argument(
        "--limits-only", action="store_true", help="stop before the held-out half is built"
    )
    args = parser.parse_args(argv)

    counts = COUNTS["quick" if args.quick else "full"]
    folder = args.out or Path("runs/calibration-quick" if args.quick else "runs/calibration")
    run = Run(folder, {"recipe": "calibration", "counts": counts, "seed": args.seed})

    halves = {"calibration": audited(run, f"{args.seed}-calibration", *counts["calibration"])}
    kinds_and_audits = [(network.kind, audit) for network, audit in halves["calibration"]]
    # The limits are kept as a finished step, so they cannot change once held-out networks exist.
    chosen = run.step("limits", lambda: rule.calibrate(kinds_and_audits))
    lines = [f" {json.dumps(key)}: {json.dumps(chosen[key])}" for key in ("limits", "trials")]
    write(folder / "limits.json", "{\n" + ",\n".join(lines) + "\n}\n")
    if not args.limits_only:
        halves["held-out"] = audited(run, f"{args.seed}-held-out", *counts["held-out"])

    rows = [
        row(half, network, audit, chosen["limits"])
        for half, audits in halves.items()
        for network, audit in audits
    ]
    run.write_results(rows, [name for name in rows[0] if name not in COLUMNS])
    text = report.text(rows, chosen)
    write(folder / "tables.md", text + "\n")
    report.draw(rows, chosen["limits"], folder / "limits.png")
    print(f"\n{text}\n\nThe steps took {run.minutes:.1f} minutes. The results are in {folder}.")


def audited(
    run: Run, half: str, sound_count: int, other_count: int
) -> list[tuple[Design, iv.Audit]]:
    """Each network of one half, with its audit. The audits are saved in the run's folder."""
    counts = {kind: sound_count if kind in SOUND else other_count for kind in KINDS}
    # The kinds take turns, in proportion to their counts.
    order = sorted(
        (number / count, kind, number) for kind, count in counts.items() for number in range(count)
    )
    designs = [design(kind, f"{half}-{kind}-{number}") for _, kind, number in order]
    return [(network, _audit(run, network)) for network in tqdm(designs, half, unit="network")]


def _audit(run: Run, network: Design) -> iv.Audit:
    file = run.folder / "audits" / f"{network.seed}.json"

    def save() -> Row:
        NetworkWithFit(network).audit().to_json(file)
        return {}

    run.step(network.seed, save)
    return iv.Audit.from_json(file)


def row(half: str, network: Design, audit: iv.Audit, limits: dict[str, float]) -> Row:
    """A line of `results.csv`."""
    (divergence,) = audit.divergence.values()
    return {
        "hypothesis": network.task.rule,
        "method": "das",
        "iia": audit.iia,
        "half": half,
        **{name: getattr(network, name) for name in _DESIGN},
        "classes": network.task.classes,
        "noise": network.task.noise,
        **{name: audit.controls[name].iia for name in ("none", "task", "full")},
        "divergence": divergence,
        "excess": audit.excess.value if audit.excess else None,
        "flags": " ".join(sorted(rule.flags_of(audit, limits))),
        "flags_by_convention": " ".join(sorted(rule.flags_of(audit, rule.CONVENTIONS))),
    }


if __name__ == "__main__":
    main()
