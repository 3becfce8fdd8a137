"""Measure corrected gradients against plain ones, and set features and neurons beside DAS."""

import argparse
import functools
import re
from pathlib import Path
from statistics import mean
from typing import Any

import intervene as iv
from recipes.features import gradients, study
from recipes.features.gradients import GRADIENTS, Files
from recipes.locate import tasks as locate_tasks
from recipes.runs import Row, Run, write
from recipes.tables import markdown

PARTS = ("gradients", "screen", "features")
SCREENED = ("indirect-objects", "sentiment", "npi_any_subj-relc", "filler_gap_embed_4")
_PAIRS = 16


def main(argv: list[str] | None = None) -> None:
    """Run what the output folder lacks, and write the tables."""
    parser = argparse.ArgumentParser(prog="python -m recipes.features", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/features"), metavar="DIR")
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="features needs eai-sparsify")
    add("--data", type=Path, metavar="DIR", help="the tasks' files (default: download)")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args(argv)
    run = Run(args.out, {"recipe": "features"})

    def files(wanted: Any) -> Path:
        return Path(wanted.locate(args.data, args.out))

    sections = ["# Gradients and features"]
    if "gradients" in args.only:
        sections.append(_gradients(run, files, args.seeds))
    if "screen" in args.only:
        sections.append(_screen(run, files))
    if "features" in args.only:
        sections.append(_features(run, args.seeds))
    text = "\n\n".join(sections) + "\n"
    write(args.out / "tables.md", text)
    print(f"\n{text}\nThe steps took {run.minutes:.1f} minutes. The results are in {args.out}.")


def _gradients(run: Run, files: Files, seeds: list[int]) -> str:
    uses = {x: functools.partial(gradients.nodes, component=x) for x in gradients.COMPONENTS}
    measures: dict[str, Any] = uses | {"neurons": gradients.neurons, "edges": gradients.edges}
    body = []
    for title, make_pairs in gradients.TASKS.items():
        rows: dict[str, list[Row]] = {use: [] for use in measures}
        for seed in seeds:
            pairs = functools.cache(functools.partial(make_pairs, files, _PAIRS, seed))
            for use, measure in measures.items():
                name = re.sub(r"\W+", "-", f"{title} {use} {seed}")
                rows[use].append(run.step(name, lambda: measure(pairs())))  # noqa: B023
        for use, by_seed in rows.items():
            body.append([title, use, *(_spread([row[x] for row in by_seed]) for x in GRADIENTS)])
    return "## Correlation with exact patching\n\n" + markdown(["task", "of", *GRADIENTS], body)


def _screen(run: Run, files: Files) -> str:
    body = []
    for name in SCREENED:
        task = functools.cache(functools.partial(locate_tasks.TASKS[name], files))
        for kind in GRADIENTS:
            row = run.step(f"screen-{name}-{kind}", lambda: gradients.screen(task(), kind))  # noqa: B023
            place = "{component}, layer {layer}, token {token}, rank {rank}".format(**row)
            body.append([name, kind, f"{row['correlation']:.2f}", place, f"{row['score']:.2f}"])
    header = ["task", "gradient", "correlation", "what locate finds", "test score"]
    return "## The screen of locate\n\n" + markdown(header, body)


def _features(run: Run, seeds: list[int]) -> str:
    model = locate_tasks.load(locate_tasks.GPT2)
    values = functools.cache(functools.partial(study.activations, model))

    def of_seed(seed: int) -> Row:
        folder = run.folder / f"autoencoder-{seed}" / f"h.{study.LAYER}"
        run.step(f"autoencoder-{seed}", lambda: study.train_autoencoder(values(), folder, seed))
        sae = iv.SparseAutoencoder.from_pretrained(folder)
        pairs = gradients.indirect_objects(locate_tasks.GPT2, _PAIRS, seed)
        site = iv.Site("block_output", layer=study.LAYER)
        by_gradient = run.step(f"estimates-{seed}", lambda: gradients.features(pairs, sae, site))
        return by_gradient | run.step(f"features-{seed}", lambda: study.compare(model, sae, seed))

    rows = [of_seed(seed) for seed in seeds]
    body = [
        [str(size), *(_spread([row["scores"][kind][at] for row in rows]) for kind in study.KINDS)]
        for at, size in enumerate(study.SIZES)
    ]
    figures = {
        "IIA of the whole vector": "whole",
        "IIA with no intervention": "no_intervention",
        "the autoencoder's variance explained, on the test prompts": "variance_explained",
        "its loss recovered": "loss_recovered",
        "its error's share of the estimated effect, on the training pairs": "error_share",
        "single features' correlation with exact patching, by the plain gradient": "plain",
        "the same by RelP": "relp",
    }
    controls = [[title, _spread([row[key] for row in rows])] for title, key in figures.items()]
    tables = markdown(["size", *study.KINDS.values()], body), markdown(["", "value"], controls)
    return "\n\n".join(["## Features, neurons and DAS", *tables])


def _spread(values: list[float]) -> str:
    """The mean over the seeds, with the lowest and the highest."""
    return f"{mean(values):z.2f} ({min(values):z.2f} to {max(values):z.2f})"


if __name__ == "__main__":
    main()
