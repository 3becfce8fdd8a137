"""Trade IIA against distance from natural activations, and try the default on other tasks."""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import intervene as iv
from recipes import ioi
from recipes.causalgym import tasks
from recipes.natural import elsewhere, weights
from recipes.runs import Row, Run, write
from recipes.tables import markdown

PARTS = "demo", "equality", "causalgym"


def main(argv: list[str] | None = None) -> None:
    """Run what the output folder lacks, and write the tables and the figure."""
    parser = argparse.ArgumentParser(prog="python -m recipes.natural", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS)
    add("--validation", action="store_true", help="score the demo on names other than the test's")
    add("--quick", action="store_true", help="the demo on a tenth of its examples, at one weight")
    add("--seed", type=int, default=0, help="for the data, the starts and the order")
    add("--data", type=Path, metavar="DIR", help=f"a folder with CausalGym's {tasks.FILE}")
    text = "the folder for the results; repeat the command to resume"
    add("--out", type=Path, default=Path("runs/natural"), metavar="DIR", help=text)
    args = parser.parse_args(argv)
    settings = {name: getattr(args, name) for name in ("validation", "quick", "seed")}
    run = Run(args.out, {"recipe": "natural", **settings})
    tables = []

    if "demo" in args.only:
        name = "openai-community/gpt2"
        net = AutoModelForCausalLM.from_pretrained(name)
        model = iv.IntervenableModel(net, tokenizer=AutoTokenizer.from_pretrained(name))
        names = weights.VALIDATION_NAMES if args.validation else ioi.TEST_NAMES
        curve = weights.Curve(run, model, names, args.seed, scale=0.1 if args.quick else 1)
        rows = curve.rows(weights.WEIGHTS[3:4] if args.quick else weights.WEIGHTS)
        weights.draw(rows, args.out / "weights.png")
        nearest = [f"nearest_{layer}" for layer in weights.LAYERS]
        tables.append(
            _table(rows, "method", "weight", "cause", "isolation", "divergence", *nearest)
        )
    if "equality" in args.only and not args.quick:
        rows = elsewhere.on_equality(run, args.seed)
        tables.append(_table(rows, "width", "natural", "iia", "divergence"))
    if "causalgym" in args.only and not args.quick:
        rows = elsewhere.on_causalgym(run, tasks.FILES.locate(args.data, args.out), args.seed)
        tables.append(_table(rows, "task", "full", "das", "natural"))
    write(args.out / "tables.md", "\n\n".join(tables) + "\n")
    print("", *tables, f"The results are in {args.out}.", sep="\n\n")


def _table(rows: list[Row], *columns: str) -> str:
    def cell(value: object) -> str:
        return f"{value:.3g}" if isinstance(value, float) else str(value)

    return markdown(columns, [[cell(row.get(key, "")) for key in columns] for row in rows])


if __name__ == "__main__":
    main()
