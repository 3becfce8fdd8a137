"""Rerun Tables 1 and 4 of the DAS paper, on hierarchical equality."""

import argparse
import itertools
from dataclasses import asdict
from pathlib import Path

from tqdm.auto import tqdm

from recipes.equality import report, task
from recipes.equality.experiment import BUDGETS, RANKS, TrainedNetwork
from recipes.runs import Run, select, write


def main(argv: list[str] | None = None) -> None:
    """Run what the output folder lacks, and write the tables and figures."""
    parser = argparse.ArgumentParser(prog="python -m recipes.equality", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/equality"), metavar="DIR")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quick", action="store_true", help="only layer 1, with rank = width / 2")
    parser.add_argument(
        "--training",
        choices=[*task.TRAININGS, "both"],
        help="of the networks: with weight decay, or the paper's (default: both; quick: decay)",
    )
    parser.add_argument(
        "--profile",
        choices=BUDGETS,
        default="default",
        help="of the rotations: 12,800 examples, or the paper's 640,000",
    )
    parser.add_argument("--seeds", type=int, nargs="+", help="default: 0 1 2; quick: 0")
    args = parser.parse_args(argv)

    budget = BUDGETS[args.profile]
    chosen = args.training or ("decay" if args.quick else "both")
    trainings = list(task.TRAININGS) if chosen == "both" else [chosen]
    ranks = {16: (8,), 32: (16,)} if args.quick else RANKS
    layers = (1,) if args.quick else report.LAYERS
    seeds = list(dict.fromkeys(args.seeds or ([0] if args.quick else [0, 1, 2])))
    # The other options choose among the steps, so a full run can go on from a quick one.
    settings = {name: asdict(training) for name, training in task.TRAININGS.items()}
    run = Run(args.out, {"recipe": "equality", "budget": asdict(budget), "trainings": settings})

    rows = []
    total = len(seeds) * len(trainings) * sum(map(len, ranks.values())) * len(layers)
    with tqdm(total=total, unit="cell") as bar:
        for seed, training, width in itertools.product(seeds, trainings, ranks):
            bar.set_description(f"seed {seed}, {training} training, width {width}")
            network = TrainedNetwork(run, training, width, seed, args.device)
            for rank, layer in itertools.product(ranks[width], layers):
                rows += network.cells(rank, layer, budget)
                bar.update()

    text = report.table_1(rows)
    if not args.quick:
        timings = TrainedNetwork(run, trainings[0], 32, seeds[0], args.device).timings()
        text += "\n\n" + report.table_4(timings)
    best = max(
        select(rows, hypothesis="both", method="das"),
        key=lambda row: max(epoch["val_iia"] for epoch in row["history"]),
    )
    network = TrainedNetwork(run, best["training"], best["width"], best["seed"], args.device)
    text += "\n\n" + network.audit(best["rank"], best["layer"], budget)
    run.write_results(rows, ["training", "no_intervention", "accuracy"])
    write(args.out / "tables.md", text + "\n")
    report.draw(rows, args.out)
    print(f"\n{text}\n\nThe steps took {run.minutes:.1f} minutes. The results are in {args.out}.")


if __name__ == "__main__":
    main()
