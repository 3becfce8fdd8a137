"""Time `iv.locate` beside one fit, and beside a sweep of the same sites and ranks.

The task is the demo's. The sweep would take a day, so a few steps are timed at every token of two
layers, and scaled. That leaves out its set-up and its tests. pyvene is timed as in the main table.
"""

import argparse
import itertools
from collections.abc import Sequence
from typing import Any
from unittest import mock

import intervene as iv
from benchmarks import contenders, jobs
from benchmarks.timing import now, peak_memory
from intervene.analysis.locate.run import RANKS
from intervene.analysis.locate.screening import Screening
from recipes import ioi
from recipes.locate.tasks import GPT2, load

_OPTIONS: dict[str, Any] = {"batch_size": 20, "progress": False}
_STEPS_OF_A_FIT = 100
_TRAIN_NOUNS = "guard doctor farmer author pilot teacher dancer lawyer driver painter"
_TEST_NOUNS = "singer surgeon officer student writer"


def _number_pairs(nouns: str) -> list[iv.Example]:
    """Those of the manual's page on `locate`: a singular and a plural subject, and their verbs."""
    examples, verbs = [], [" is", " are"]
    for noun, place in itertools.product(nouns.split(), ["car", "old house", "river", "gate"]):
        one, many = f"The {noun} near the {place}", f"The {noun}s near the {place}"
        examples.append(iv.Example(one, {"number": many}, " are", base_label=" is", choices=verbs))
        examples.append(iv.Example(many, {"number": one}, " is", base_label=" are", choices=verbs))
    return examples


def timed_search(
    model: iv.IntervenableModel, train: Sequence[iv.Example], test: Sequence[iv.Example]
) -> tuple[iv.Located, float, float]:
    """The result, the seconds of the whole call, and those of its screen with the exact scores."""
    run, screen_seconds = Screening.run, []

    def timed_run(screening: Screening) -> None:
        began = now()
        run(screening)
        screen_seconds.append(now() - began)

    with mock.patch.object(Screening, "run", timed_run):
        began = now()
        found = iv.locate(model, train, test, **_OPTIONS)
    return found, now() - began, screen_seconds[0]


def one_fit(model: iv.IntervenableModel, train: Sequence[iv.Example]) -> float:
    """The seconds of the demo's fit."""
    site = iv.Site("block_output", layer=8, token=-1)
    began = now()
    start = iv.Alignment({site: iv.Rotation(768, {"slot": 1}, seed=0)})
    iv.train_das(model, start, train, **_OPTIONS)
    return now() - began


def cell_of_a_sweep(
    model: iv.IntervenableModel, train: Sequence[iv.Example], tokens: Sequence[Any]
) -> float:
    """The mean seconds of one cell's steps, from the time that two more steps add to a sweep."""
    seconds = []
    for epochs in 1, 3:
        began = now()
        grid: dict[str, Any] = {"layers": [3, 8], "tokens": tokens, "epochs": epochs}
        sweep = iv.sweep_das(model, train[:20], train[:1], **grid, **_OPTIONS)
        seconds.append(now() - began)
    return (seconds[1] - seconds[0]) / 2 / len(sweep.rows) * _STEPS_OF_A_FIT


def main(argv: list[str] | None = None) -> None:
    """Print the times of one run."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.locate", description=__doc__)
    parser.add_argument("--model", default=GPT2, help="with another, only the search is timed")
    parser.add_argument("--pairs", type=int, default=200, help="the number of training pairs")
    parser.add_argument("--number", action="store_true", help="find a subject's number instead")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--map", metavar="FILE", help="where to save the search's map")
    args = parser.parse_args(argv)
    model = load(args.model, dtype=args.dtype)
    train = ioi.make_examples(ioi.TRAIN_NAMES, args.pairs, args.pairs // 2, seed=0)
    test = ioi.make_examples(ioi.TEST_NAMES, args.pairs * 3 // 4, args.pairs // 2, seed=0)
    if args.number:
        train, test = _number_pairs(_TRAIN_NOUNS), _number_pairs(_TEST_NOUNS)
    iv.evaluate(model, None, train[:4], progress=False)  # so that no time goes into first calls

    found, whole, screen = timed_search(model, train, test)
    print(f"{found}\n\nThe call took {whole:.0f} s and {peak_memory() / 1e9:.1f} GB.")
    print(f"Its screen took {screen:.0f} s.", flush=True)
    if args.map:
        found.plot().savefig(args.map, dpi=100)
    if args.model != GPT2 or args.number:
        return
    fit = one_fit(model, train)
    print(f"A fit took {fit:.1f} s: the call is {whole / fit:.1f}, the screen {screen / fit:.1f}.")
    cells = len(found.screen.rows) * len(RANKS)
    tokens = list(dict.fromkeys(row["token"] for row in found.screen.rows))
    by_cell = {"ours": cell_of_a_sweep(model, train, tokens)}
    if "pyvene" in contenders.installed():
        job = jobs.build("sweep", jobs.Setting("cpu", None, random=False))
        timing: Any = contenders.measure(job, "pyvene")
        by_cell["pyvene"] = timing.seconds / len(job.cells) / len(job.seeds)
    for name, seconds in by_cell.items():
        total = cells * seconds
        print(f"{cells:,} cells, {name}: {total / 3600:.0f} h, {total / whole:,.0f} times as long.")


if __name__ == "__main__":
    main()
