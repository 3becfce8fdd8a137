"""Score DAS, MDAS and the whole vector on RAVEL's cities: cause, isolate and disentangle."""

import argparse
from dataclasses import asdict
from functools import partial
from pathlib import Path

import intervene as iv
from recipes.ravel import cities, report, study
from recipes.runs import Run, write

MODELS = [
    "HuggingFaceTB/SmolLM2-135M",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "distilbert/distilgpt2",
    "EleutherAI/pythia-70m",
]


def main(argv: list[str] | None = None) -> None:
    """Run what the output folder lacks, and write the tables and the figure."""
    parser = argparse.ArgumentParser(prog="python -m recipes.ravel", description=__doc__)
    parser.add_argument(
        "--models",
        nargs="+",
        metavar="NAME",
        help="causal language models, of which the one that knows most training cities is studied "
        "(default: five small ones, or with --quick the first of them)",
    )
    parser.add_argument("--layer", type=int, help="from 0 (default: chosen on validation cities)")
    parser.add_argument(
        "--ranks", type=int, nargs="+", default=[32, 128], help="to choose among (default: 32 128)"
    )
    parser.add_argument("--seed", type=int, default=0, help="for the split, pairs, start and order")
    parser.add_argument("--quick", action="store_true", help="every stage, too briefly to learn")
    parser.add_argument("--data", type=Path, metavar="DIR", help=f"a folder with {cities.FILE}")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/ravel"),
        metavar="DIR",
        help="the folder for the results; repeat the command to resume",
    )
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)

    sizes = study.QUICK if args.quick else study.FULL
    names = args.models or (MODELS[:1] if args.quick else MODELS)
    all_cities = cities.read(cities.FILES.locate(args.data, args.out))
    drawn = cities.split(all_cities, sizes.per_country, args.seed)
    if not (args.out / "settings.json").exists():
        study.check(names, args.layer, args.ranks)  # so that a slip does not claim the folder
    settings = {"recipe": "ravel", "models": names, "layer": args.layer, "ranks": args.ranks}
    run = Run(args.out, {**settings, "seed": args.seed, **asdict(sizes)})

    sample = drawn["train"][: sizes.sample]
    compared = [
        run.step(f"model-{number}", partial(study.knowledge, name, args.device, sample))
        for number, name in enumerate(names)
    ]
    name = max(compared, key=lambda row: row["all"])["model"]
    model = study.load(name, args.device)
    parts = study.keep_known(run, model, drawn)
    scan = run.step(
        "layers", lambda: study.scan_layers(model, parts["validation"], sizes.validation, args.seed)
    )
    layers = study.candidate_layers(scan) if args.layer is None else [args.layer]
    compare = partial(study.compare_sites, model, parts, layers, args.ranks, sizes, args.seed)
    cells = run.step("sites", compare)["rows"]
    best = max(cells, key=lambda row: row["iia"])

    site = iv.Site("block_output", layer=best["layer"], token=study.TOKEN)
    at_best_site = study.Study(run, model, parts, site, best["rank"], sizes, args.seed)
    rows = [
        at_best_site.result(target, method) for target in cities.PROMPTS for method in study.METHODS
    ]

    text = "\n\n".join(
        [
            f"# RAVEL: {name}",
            report.models(compared, len(sample)),
            report.sites(cells),
            report.setting(at_best_site, drawn),
            report.scores(rows),
            report.gains(rows),
            report.by_question(rows),
        ]
    )
    write(args.out / "tables.md", text + "\n")
    write(args.out / "results.csv", report.as_csv(rows))
    report.draw(rows, scan, best["layer"], args.out / "ravel.png")
    print(f"\n{text}\n\nThe run took {run.minutes:.1f} minutes. The results are in {args.out}.")


if __name__ == "__main__":
    main()
