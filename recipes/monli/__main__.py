"""Fine-tune an encoder on MoNLI, rerun Table 2 of the DAS paper, and search the other sites."""

import argparse
import itertools
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from recipes.monli import corpus, report, table
from recipes.monli.authors import cells, report as authors_report
from recipes.monli.finetune import accuracy, fine_tuned, require_model
from recipes.monli.profiles import PROFILES, PROTOCOLS
from recipes.monli.search import search
from recipes.monli.study import Study
from recipes.runs import Row, Run, select, write


def main(argv: list[str] | None = None) -> None:
    """Run what the output folder lacks, and write the tables and figures."""
    parser = argparse.ArgumentParser(prog="python -m recipes.monli", description=__doc__)
    parser.add_argument("--model", default="cross-encoder/nli-MiniLM2-L6-H768", help="any encoder")
    parser.add_argument("--out", type=Path, default=Path("runs/monli"), metavar="DIR")
    parser.add_argument("--data", type=Path, metavar="DIR", help="a local copy of MoNLI")
    parser.add_argument("--device", default="cpu")
    size = parser.add_mutually_exclusive_group()
    size.add_argument("--profile", choices=["default", "paper"], help="the default suits two cores")
    size.add_argument("--quick", action="store_true", help="every stage, too briefly to learn")
    parser.add_argument("--seeds", type=int, nargs="+", help="of the rotations (default: 0 1 2)")
    parser.add_argument(
        "--bfloat16",
        action="store_true",
        help="fine-tune under autocast, and with --authors also train the rotations under it",
    )
    parser.add_argument(
        "--authors", action="store_true", help="follow the authors' inputs, split and budgets"
    )
    parser.add_argument(
        "--stages",
        nargs="+",
        choices=cells.STAGES,
        metavar="STAGE",
        help=f"with --authors, what to run, in order, of: {' '.join(cells.STAGES)} (default: all)",
    )
    parser.add_argument(
        "--epochs",
        type=int,
        help="with --authors, end the fits at [CLS] after this many of their 5 epochs. A later "
        "command with more goes on from there",
    )
    parser.add_argument(
        "--tuning-epochs", type=int, help="with --authors, fine-tune for this many, not their 5"
    )
    args = parser.parse_args(argv)
    lengths = {"--epochs": args.epochs, "--tuning-epochs": args.tuning_epochs}
    for flag, value in {"--stages": args.stages, **lengths}.items():
        if value is not None and not args.authors:
            parser.error(f"{flag} needs --authors")
    for flag, epochs in lengths.items():
        if epochs is not None and epochs < 1:
            parser.error(f"{flag} must be at least 1")
    if args.authors and args.profile == "default":
        parser.error("--authors has the paper's sizes, so leave out --profile default")
    if min(args.seeds or [0]) < 0:
        parser.error("--seeds must not be negative")

    if args.data is None:
        args.data = args.out / "data"
        corpus.download(args.data)
    if args.authors:
        _run_authors_protocol(args)
    else:
        _run_table_and_search(args)
    print(f"The results are in {args.out}.")


def _open_run(args: argparse.Namespace, settings: dict[str, Any]) -> Run:
    if not (args.out / "settings.json").exists():
        require_model(args.model)  # so that a mistyped name does not claim the folder
    # A flag that is off is saved as null, so that it matches a `settings.json` that lacks the flag.
    flags = {"authors": args.authors or None, "bfloat16": args.bfloat16 or None}
    return Run(args.out, {"recipe": "monli", "model": args.model, **flags, **settings})


def _run_table_and_search(args: argparse.Namespace) -> None:
    name = "quick" if args.quick else args.profile or "default"
    profile = PROFILES[name]
    seeds = list(dict.fromkeys(args.seeds or profile.seeds))
    parts = corpus.split(corpus.read(args.data))
    run = _open_run(args, {"profile": name, **asdict(profile)})
    print(report.sizes(profile), end="\n\n")
    net, tokenizer, training = fine_tuned(
        args.model, parts, profile.tuning, args.out / "model", args.device, bfloat16=args.bfloat16
    )

    study = Study(run, net, tokenizer, parts)
    stages = itertools.chain(
        table.cells(study, profile, seeds),
        table.curves(study, profile),
        search(study, profile, seeds),
    )
    rows = []
    bar = tqdm(stages, unit="row")
    for row in bar:
        bar.set_description("{stage}: {hypothesis} at {site}, layer {layer}".format(**row))
        rows.append({"width": study.width, "seed": None, **row})

    screened = select(rows, stage="screen", method="das")
    singles = [row for row in screened if row["hypothesis"] != "both"]
    best = max(singles, key=lambda row: (row["iia"], row["layer"]))  # on validation examples
    epochs = training["history"]
    text = "\n\n".join(
        [
            f"# MoNLI: {args.model}",
            f"After {len(epochs)} epochs of fine-tuning, accuracy is {training['test']:.3f} on "
            f"{len(parts['test'])} test pairs.",
            report.sizes(profile),
            report.table_2(rows, study, profile),
            report.sites(rows),
            study.audit(best, profile.final, seeds[0]),
        ]
    )
    report.write_results(run, rows)
    write(args.out / "tables.md", text + "\n")
    report.draw(rows, study, training["test"], args.out)
    tuning = sum(epoch["seconds"] for epoch in epochs) / 60
    print(f"\n{text}\n\nFine-tuning took {tuning:.1f} minutes, and the rest {run.minutes:.1f}.")


def _run_authors_protocol(args: argparse.Namespace) -> None:
    name = "quick" if args.quick else "paper"
    protocol = PROTOCOLS[name]
    parts = corpus.authors_split(args.data)
    if args.tuning_epochs:
        protocol = replace(protocol, tuning=replace(protocol.tuning, epochs=args.tuning_epochs))
    run = _open_run(args, {"profile": name, **asdict(protocol)})
    net, tokenizer, training = fine_tuned(
        args.model, parts, protocol.tuning, args.out / "model", args.device, bfloat16=args.bfloat16
    )
    groups = {
        "training pairs": parts["train"],
        "held-out negated pairs": [pair for pair in parts["test"] if pair.negated],
        'held-out pairs with "not" removed': [pair for pair in parts["test"] if not pair.negated],
    }
    accuracies = run.step(
        "accuracy",
        lambda: {kind: accuracy(net, tokenizer, pairs) for kind, pairs in groups.items()},
    )
    scores = ", ".join(
        f"{accuracies[kind]:.3f} on {len(pairs):,} {kind}" for kind, pairs in groups.items()
    )
    minutes = sum(epoch["seconds"] for epoch in training["history"]) / 60
    precision = " in bfloat16" if args.bfloat16 else ""
    opening = [
        f"# MoNLI by the authors' protocol: {args.model}",
        f"Fine-tuning took {minutes:.1f} minutes{precision}: "
        f"{protocol.tuning}. Accuracy is {scores}.",
    ]
    print(opening[-1], flush=True)

    # DAS draws its bases and sources with the same balance as fine-tuning.
    pool = corpus.balanced(parts["train"], 4 * len(parts["train"]))
    study = Study(run, net, tokenizer, parts | {"train": pool}, bfloat16=args.bfloat16)
    stages = args.stages or cells.STAGES
    seeds = args.seeds or protocol.seeds
    rows: list[Row] = []
    if args.epochs:
        protocol = replace(protocol, table=replace(protocol.table, epochs=args.epochs))
    for _ in cells.run(study, protocol, list(stages), list(seeds)):
        finished = cells.finished(study)
        if finished != rows:
            rows = finished
            report.write_results(run, rows)
            authors_report.draw(rows, args.out)
        table_2 = [authors_report.table_2(rows)] if rows else []
        text = "\n\n".join(opening + table_2 + authors_report.audits(args.out))
        write(args.out / "tables.md", text + "\n")
    print(f"\n{text}\n")


if __name__ == "__main__":
    main()
