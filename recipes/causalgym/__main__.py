"""Compare DAS with a probe, means, PCA and the whole vector on CausalGym's tasks."""

import argparse
from dataclasses import asdict
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import intervene as iv
from recipes.causalgym import report, tasks
from recipes.causalgym.experiment import Experiment, Sizes
from recipes.runs import Run, write


def main(argv: list[str] | None = None) -> None:
    """Run what the output folder lacks, and write the tables and the figure."""
    parser = argparse.ArgumentParser(prog="python -m recipes.causalgym", description=__doc__)
    parser.add_argument("--model", default=report.PUBLISHED_MODEL, help="any causal language model")
    parser.add_argument(
        "--tasks",
        nargs="+",
        metavar="TASK",
        help="names, or all (default: the nine that have published figures here)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/causalgym"),
        metavar="DIR",
        help="the folder for the results; repeat the command to resume",
    )
    parser.add_argument("--data", type=Path, metavar="DIR", help=f"a folder with {tasks.FILE}")
    parser.add_argument("--no-control", action="store_true", help="leave selectivity out")
    parser.add_argument("--quick", action="store_true", help="one task, too briefly to learn")
    parser.add_argument("--seed", type=int, default=0, help="for DAS's start and for random")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(argv)

    records = tasks.read(tasks.FILES.locate(args.data, args.out))
    names = args.tasks or (["filler_gap_obj"] if args.quick else list(report.PUBLISHED))
    names = list(records) if names == ["all"] else list(dict.fromkeys(names))
    if unknown := [name for name in names if name not in records]:
        raise SystemExit(f"There is no task {unknown[0]!r}. The tasks are {', '.join(records)}.")
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        net = AutoModelForCausalLM.from_pretrained(args.model, dtype=getattr(torch, args.dtype))
    except (OSError, ValueError) as error:
        raise SystemExit(f"Could not load {args.model} as a causal model: {error}") from None
    model = iv.IntervenableModel(net.to(args.device), tokenizer=tokenizer)
    depth = net.config.get_text_config().num_hidden_layers
    start = tokenizer.bos_token or tokenizer.eos_token or ""

    sizes = Sizes(train=16, test=8) if args.quick else Sizes()
    settings = {name: getattr(args, name) for name in ("model", "dtype", "seed")}
    run = Run(args.out, {"recipe": "causalgym", **settings, **asdict(sizes)})
    experiments = [
        Experiment(run, model, depth, tasks.Task(name, records[name], start), sizes, args.seed)
        for name in names
    ]
    # The controls come last, so that an interrupted run has the main table.
    for labels in ["task"] if args.no_control else ["task", "control"]:
        for experiment in experiments:
            print(f"{experiment.task.name}, with the {labels}'s labels", flush=True)
            experiment.finish(labels)

    results = [experiment.results() for experiment in experiments]
    text = report.text(results, args.model)
    if args.quick:
        text += f"\n\nThis was a quick run, on {sizes.train} training examples of {Sizes().train}."
    write(args.out / "tables.md", text + "\n")
    report.write_cells(results, args.out / "results.csv")
    report.draw(results, args.out / "layers.png")
    print(f"\n{text}\n\nThe results are in {args.out}.")


if __name__ == "__main__":
    main()
