"""Find GPT-2's circuits for indirect objects and for greater-than, beside the published figures."""

import argparse
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import intervene as iv
from recipes.circuits import studies, tasks
from recipes.mib import task as mib
from recipes.runs import Run, write

STUDIES = ("ioi", "greater-than", "direction")


def main(argv: list[str] | None = None) -> None:
    """Run what the output folder lacks, and write the tables and figures."""
    parser = argparse.ArgumentParser(prog="python -m recipes.circuits", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, metavar="DIR", help="default: runs/circuits, or runs/circuits-quick")
    add("--only", nargs="+", choices=STUDIES, default=STUDIES, help="default: all three")
    add("--ioi-data", type=Path, metavar="DIR", help="MIB's four JSON files (default: download)")
    add("--years-data", type=Path, metavar="DIR", help="greater_than_data.csv (default: download)")
    add("--quick", action="store_true", help="four pairs for each study, to check that it runs")
    add("--model", default="openai-community/gpt2")
    add("--layer", type=int, default=8, help="of the DAS direction (default: 8)")
    add("--seed", type=int, default=0, help="for the prompts and the direction")
    add("--device", default="cpu")
    args = parser.parse_args(argv)
    out = args.out or Path("runs/circuits-quick" if args.quick else "runs/circuits")
    settings = {name: getattr(args, name) for name in ("model", "quick", "layer", "seed")}
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    run = Run(out, {"recipe": "circuits", **settings})
    net = AutoModelForCausalLM.from_pretrained(args.model)
    model = iv.IntervenableModel(net.to(args.device), tokenizer=tokenizer)

    sections = [f"# Circuits of {args.model}"]
    if "ioi" in args.only:
        folder = mib.FILES.locate(args.ioi_data, out)
        counts = (4, 4) if args.quick else (100, 64)
        train, test = tasks.indirect_objects(folder, tokenizer, counts, args.seed)
        sections.append(studies.indirect_objects(run, model, train, test))
    if "greater-than" in args.only:
        years = tasks.greater_than(tasks.YEARS.locate(args.years_data, out), tokenizer)
        sections.append(studies.greater_than(run, model, years[:4] if args.quick else years))
    if "direction" in args.only:
        count = 4 if args.quick else 100
        sections.append(studies.direction(run, model, args.layer, count, args.seed))
    text = "\n\n".join(sections) + "\n"
    write(out / "tables.md", text)
    print(f"\n{text}\nThe steps took {run.minutes:.1f} minutes. The results are in {out}.")


if __name__ == "__main__":
    main()
