"""Compare `iv.locate` with an exhaustive sweep on each task, and fits from ten seeds."""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from recipes.locate import study
from recipes.locate.tasks import DEVELOPED_ON, TASKS, Task
from recipes.runs import Row, Run, write
from recipes.tables import markdown

STAGES = "locate", "sweep", "seeds"
_WITH_SEEDS = "indirect-objects", "sentiment", "equality-both"
_NEAR_IN_ACCURACY, _NEAR_AS_SHARE = 0.03, 0.05


def main(argv: list[str] | None = None) -> None:
    """Run what the output folder lacks, and write the tables of all that it holds."""
    parser = argparse.ArgumentParser(prog="python -m recipes.locate", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), default=list(TASKS))
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--out", type=Path, default=Path("runs/locate"), metavar="DIR")
    parser.add_argument("--data", type=Path, metavar="DIR", help="a folder with the tasks' files")
    args = parser.parse_args(argv)
    run = Run(args.out, {"recipe": "locate"})

    def files(wanted: Any) -> Path:
        return Path(wanted.locate(args.data, args.out))

    for name in args.tasks:
        _run_task(run, name, functools.cache(functools.partial(TASKS[name], files)), args.stages)
    text = f"{_comparison(run)}\n\n{_seeds(run)}"
    write(args.out / "tables.md", text + "\n")
    print(text)


def _run_task(run: Run, name: str, task: Callable[[], Task], stages: list[str]) -> None:
    if "locate" in stages or "seeds" in stages:
        found = run.step(f"locate-{name}", lambda: study.located(task()))
    if "sweep" in stages:
        run.step(f"sweep-{name}", lambda: study.swept(task()))
    if "seeds" in stages and name in _WITH_SEEDS:
        run.step(f"plain-{name}", lambda: study.by_seed(task(), found, natural=False))
        run.step(f"natural-{name}", lambda: study.by_seed(task(), found, natural=True))


def _saved(run: Run, step: str) -> Row | None:
    return run.step(step, dict) if (run.folder / "steps" / f"{step}.json").exists() else None


def _comparison(run: Run) -> str:
    body = []
    for name in TASKS:
        found, sweep = _saved(run, f"locate-{name}"), _saved(run, f"sweep-{name}")
        if not found:
            continue
        row = [name, "yes" if name in DEVELOPED_ON else "no", _cell(found)]
        row.append(f"{found['correlation']:.2f}" + (", widened" if found["widened"] else ""))
        if sweep:
            best = max(sweep["cells"], key=lambda cell: cell["score"])
            is_accuracy = found["metric"].startswith("accuracy")
            slack = _NEAR_IN_ACCURACY if is_accuracy else _NEAR_AS_SHARE * abs(best["score"])
            is_near = found["score"] >= best["score"] - slack
            row += [str(len(sweep["cells"])), _cell(best), "yes" if is_near else "**no**"]
        body.append(row + ["not run"] * (7 - len(row)))
    header = ["task", "developed on", "`locate`", "screen's correlation", "cells swept"]
    return markdown([*header, "the best of them", "as good"], body)


def _cell(cell: Row) -> str:
    place = f"module {cell['component']}"
    if cell["layer"] is not None:
        place = f"{cell['component'].removesuffix('_output')} {cell['layer']} at `{cell['token']}`"
    return f"{cell['score']:.2f}: {place}, rank {cell['rank']}"


def _seeds(run: Run) -> str:
    body = []
    for name in _WITH_SEEDS:
        row = [name]
        for kind in "plain", "natural":
            saved = _saved(run, f"{kind}-{name}")
            row.append(f"{min(saved['scores']):.3f} to {max(saved['scores']):.3f}" if saved else "")
        body.append(row)
    return markdown([f"test IIA of {study.SEEDS} seeds", "plain", "natural"], body)


if __name__ == "__main__":
    main()
