"""Compare DAS, learned masks and whole heads on MIB's causal variables for indirect objects."""

import argparse
import re
from dataclasses import asdict, replace
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import intervene as iv
from recipes.mib import report, task
from recipes.mib.study import QUICK, Sizes, Study
from recipes.runs import Run, write


def parse(argv: list[str] | None) -> argparse.Namespace:
    """The command line's options."""
    parser = argparse.ArgumentParser(prog="python -m recipes.mib", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="default: runs/mib, or runs/mib-quick")
    add("--data", type=Path, metavar="DIR", help="MIB's four JSON files (default: download them)")
    add("--quick", action="store_true", help="a tenth of the prompts, to check that it runs")
    add("--model", default="openai-community/gpt2")
    add("--heads", nargs="+", default=["7.3", "7.9", "8.6", "8.10"], metavar="LAYER.HEAD")
    add("--rank", type=int, default=32, help="of DAS, in each head (default: 32)")
    add("--train", type=int, metavar="N", help=f"bases to draw (default: {Sizes.train})")
    add("--test", type=int, metavar="N", help=f"bases to draw (default: {Sizes.test})")
    add("--epochs", type=int, help=f"default: {Sizes.epochs}")
    add("--keep-wrong", action="store_true", help="keep the prompts that the model gets wrong")
    add("--seed", type=int, default=0, help="for the data, start and order")
    add("--device", default="cpu")
    args = parser.parse_args(argv)
    for name in args.heads:
        if not re.fullmatch(r"(0|[1-9]\d*)\.(0|[1-9]\d*)", name) or args.heads.count(name) > 1:
            parser.error(f"--heads takes distinct heads such as 7.3 8.10, not {name!r}")
    for name in ("rank", "train", "test", "epochs"):
        value = getattr(args, name)
        if value is not None and value < 1:
            parser.error(f"--{name} must be at least 1")
    args.out = args.out or Path("runs/mib-quick" if args.quick else "runs/mib")
    return args


def main(argv: list[str] | None = None) -> None:
    """Run what the output folder lacks, and write the tables and the figure."""
    args = parse(argv)
    overrides = {
        name: getattr(args, name) for name in ("train", "test", "epochs") if getattr(args, name)
    }
    sizes = replace(QUICK if args.quick else Sizes(), **overrides)
    settings = {
        name: getattr(args, name) for name in ("model", "heads", "rank", "keep_wrong", "seed")
    }
    run = Run(args.out, {"recipe": "mib", **settings, **asdict(sizes)})

    folder = task.FILES.locate(args.data, args.out)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    train_bases, test_bases = task.draw(folder, tokenizer, (sizes.train, sizes.test), args.seed)
    net = AutoModelForCausalLM.from_pretrained(args.model)
    model = iv.IntervenableModel(net.to(args.device), tokenizer=tokenizer)
    study = Study(run, model, args.heads, sizes, train_bases[0].text)
    if args.rank >= study.width:
        raise SystemExit(f"--rank must be below {study.width}, the width of a head.")
    train = study.pairs("train", train_bases, args.keep_wrong)
    test = study.pairs("test", test_bases, args.keep_wrong)
    coefficients = study.regression(train, spaced=True)
    unspaced = study.regression(train, spaced=False)

    rows = []
    for variable in task.VARIABLES:
        alignments = {
            "all_heads": study.whole(args.heads, variable),
            "best_heads": study.whole(study.best_heads(train, variable, coefficients), variable),
        }
        examples = task.examples(train, variable, coefficients)
        for method in ("mask", "das"):
            alignments[method] = study.train(method, variable, examples, args.rank, args.seed)
        held_out = task.examples(test, variable, coefficients)
        for method, alignment in alignments.items():
            rows.append(study.score(method, variable, alignment, held_out))

    sections = [
        f"{args.model}, seed {args.seed}: {len(train)} of {3 * sizes.train} training pairs and "
        f"{len(test)} of {3 * sizes.test} test pairs were kept. Intervals are 95%.",
        report.coefficients(coefficients, unspaced),
        *(report.errors(rows, variable, test) for variable in task.VARIABLES),
    ]
    text = "\n\n".join(sections) + "\n"
    write(args.out / "tables.md", text)
    report.write_results(rows, args.out / "results.csv")
    report.draw(rows, args.out / "mib.png")
    print(f"\n{text}\nThe steps took {run.minutes:.1f} minutes. The results are in {args.out}.")


if __name__ == "__main__":
    main()
