"""Fine-tune an encoder on MoNLI, rerun Table 2 of the DAS paper, and search the other sites."""

import argparse
import itertools
from dataclasses import asdict
from pathlib import Path

from tqdm.auto import tqdm

from recipes.monli import corpus, report, table
from recipes.monli.finetune import fine_tuned, require_model
from recipes.monli.profiles import PROFILES
from recipes.monli.search import search
from recipes.monli.study import Study
from recipes.runs import Run, select, write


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
    args = parser.parse_args(argv)

    name = "quick" if args.quick else args.profile or "default"
    profile = PROFILES[name]
    seeds = list(dict.fromkeys(args.seeds or profile.seeds))
    if args.data is None:
        corpus.download(args.out / "data")
    parts = corpus.split(corpus.read(args.data or args.out / "data"))
    model_folder = args.out / "model"
    if not (args.out / "settings.json").exists():
        require_model(args.model)  # so that a mistyped name does not claim the folder
    run = Run(
        args.out, {"recipe": "monli", "model": args.model, "profile": name, **asdict(profile)}
    )
    print(report.sizes(profile), end="\n\n")
    net, tokenizer, training = fine_tuned(
        args.model, parts, profile.tuning, model_folder, args.device
    )

    study = Study(run, net, tokenizer, parts)
    stages = itertools.chain(
        table.cells(study, profile, seeds),
        table.curves(study, profile),
        search(study, profile, seeds),
    )
    rows = []
    for row in (bar := tqdm(stages, unit="row")):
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
    run.write_results(rows, ["stage", "split", "count", "changed", "no_intervention", "deciding"])
    write(args.out / "tables.md", text + "\n")
    report.draw(rows, study, training["test"], args.out)
    tuning = sum(epoch["seconds"] for epoch in epochs) / 60
    print(f"\n{text}\n\nFine-tuning took {tuning:.1f} minutes, and the rest {run.minutes:.1f}.")
    print(f"The results are in {args.out}.")


if __name__ == "__main__":
    main()
