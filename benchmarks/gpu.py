"""Run the CUDA tests, the benchmark, two searches and two profiles in a time limit, offline.

Each result is written as it comes, so a failure or a time-out loses no other. `--device cpu`
rehearses all of it on tiny shapes.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import IO

import torch

from benchmarks import compare, contenders, jobs, large, profiles, table
from benchmarks.contenders import GRAPHS, OURS, PLAIN, TITLES, Result
from benchmarks.worker import Failure, Worker

JOBS = "llama-fit", "llama-sweep", "fit", "sweep", "bert", "grid"
PROFILES = {"profile-fit": "llama-fit", "profile-sweep": "llama-sweep"}
SEARCHES = large.search, large.grid_of_fits
TESTS = "tests/execution/test_cuda.py"
# Shares of the time limit. What one stage leaves unused goes to the next.
_TESTS_END, _BENCHMARK_ENDS, _SEARCHES_END, _LONGEST_CALL = 0.2, 0.65, 0.9, 0.25


class Run:
    """The stages, which share a folder, a log and a clock.

    Attributes:
        problems: All that has gone wrong so far.
    """

    def __init__(self, setting: jobs.Setting, out: Path, seconds: float, log: IO[str]) -> None:
        self.setting, self.out, self.seconds, self.log = setting, out, seconds, log
        self.problems: list[str] = []
        self._began = time.monotonic()

    def tests(self) -> None:
        """Write tests.log. The tests skip themselves where there is no GPU."""
        command = [sys.executable, "-u", "-m", "pytest", "-v", "--tb=short", "--durations=5", TESTS]
        limit, root = self._limit(_TESTS_END), Path(__file__).parents[1]
        # The tests need no plugin, and one that the machine happens to have may not load.
        env = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        with (self.out / "tests.log").open("w") as log:
            try:
                done = subprocess.run(
                    command, cwd=root, env=env, stdout=log, stderr=log, timeout=limit
                )
                error = done.returncode and f"pytest ended with status {done.returncode}"
            except subprocess.TimeoutExpired:
                error = f"stopped after {limit:.0f} s"
        if error:
            self.problems.append(f"tests: {error}; see tests.log")
        self._say(f"tests: {error or (self.out / 'tests.log').read_text().splitlines()[-1]}")

    def benchmark(self) -> None:
        """Write table.md, again after each result."""
        results: dict[str, dict[str, Result | Failure]] = {name: {} for name in JOBS}
        # Starting a process is slow, so only those that could disturb the others have their own.
        everyone = compare.lineup(JOBS[0], self.setting.device, contenders.installed())
        everyone = [*dict.fromkeys([OURS, PLAIN, *everyone])]  # so that a rehearsal has it too
        shared = [who for who in everyone if who in (OURS, PLAIN, "hooks")]
        groups = [shared, *([who] for who in everyone if who not in shared)]
        with Worker(log=self.log) as worker:
            try:
                limit = self._limit(_BENCHMARK_ENDS)
                layout = worker.call(table.Table.measured, self.setting, JOBS, limit=limit)
            except Failure as failure:
                self.problems.append(f"benchmark: {failure}")
                return
            for group in groups:
                for who, name in ((who, name) for who in group for name in JOBS):
                    if (who, name) != (GRAPHS, "grid"):
                        results[name][who] = self._contend(worker, name, who)
                        self._write_table(layout, results)
                worker.close()
        self.problems += [text for name in JOBS for text in table.problems(name, results[name])]

    def searches(self) -> None:
        """Write searches.md."""
        for search in SEARCHES:
            with Worker(log=self.log) as worker:  # its own process, for its own peak of memory
                try:
                    text = worker.call(search, self.setting, limit=self._limit(_SEARCHES_END))
                except Failure as failure:
                    self.problems.append(f"{search.__name__}: {failure}")
                    continue
            self._say(text)
            with (self.out / "searches.md").open("a") as file:
                file.write(f"- {text}\n")

    def profiles(self) -> None:
        """Write the top operations and the trace of a fit and of a sweep."""
        with Worker(log=self.log) as worker:
            for stem, name in PROFILES.items():
                path, limit = self.out / stem, self._limit(1)
                try:
                    worker.call(profiles.write, name, self.setting, path, limit=limit)
                    self._say(f"{stem}: written")
                except Failure as failure:
                    self.problems.append(f"{stem}: {failure}")

    def _contend(self, worker: Worker, name: str, who: str) -> Result | Failure:
        limit = self._limit(_BENCHMARK_ENDS)
        try:
            result = worker.call(contenders.contend, name, self.setting, who, limit=limit)
        except Failure as failure:
            self._say(f"{name}, {TITLES[who]}: {failure}")
            return failure
        timing = result.timing
        outcome = timing if isinstance(timing, str) else f"{timing.seconds:.2f} s"
        self._say(f"{name}, {TITLES[who]}: {outcome}")
        return result

    def _write_table(
        self, layout: table.Table, results: dict[str, dict[str, Result | Failure]]
    ) -> None:
        lines = layout.header()
        lines += [
            row for name, by_contender in results.items() for row in layout.rows(name, by_contender)
        ]
        lines += layout.footer()
        if torch.device(self.setting.device).type != "cuda":
            lines.append("The peak memory is that of a process that ran several jobs.")
        lines += [
            f"Problem: {x}"
            for name, by_contender in results.items()
            for x in table.problems(name, by_contender)
        ]
        (self.out / "table.md").write_text("\n".join(lines) + "\n")

    def _limit(self, end: float) -> float:
        """The seconds that one call may take, in a stage that ends at that share of the time."""
        left = self._began + end * self.seconds - time.monotonic()
        return min(left, _LONGEST_CALL * self.seconds)

    def _say(self, text: str) -> None:
        for file in sys.stdout, self.log:
            print(f"[{time.monotonic() - self._began:3.0f} s] {text}", file=file, flush=True)


def main(argv: list[str] | None = None) -> int:
    """Fill the folder. Returns 1 if anything failed or ran out of time."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), metavar="DIR")
    parser.add_argument("--seconds", type=float, default=560, help="the time limit (default: 560)")
    args = parser.parse_args(argv)
    is_rehearsal = args.device == "cpu"
    if not is_rehearsal and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device. To rehearse without one: make gpu DEVICE=cpu")
    setting = jobs.Setting(args.device, dtype=None, random=True, tiny=is_rehearsal)

    args.out.mkdir(parents=True, exist_ok=True)
    profile_files = [stem + end for stem in PROFILES for end in (".txt", ".json.gz")]
    for name in "table.md", "searches.md", *profile_files:
        (args.out / name).unlink(missing_ok=True)  # an earlier run's must not pass for this one's
    os.environ["HF_HUB_OFFLINE"] = "1"
    with (args.out / "run.log").open("w") as log:
        run = Run(setting, args.out, args.seconds, log)
        run.tests()
        run.benchmark()
        run.searches()
        run.profiles()
        for file in sys.stdout, log:
            file.writelines(f"Problem: {text}\n" for text in run.problems)
    if (written := args.out / "table.md").exists():
        print(f"\n{written.read_text()}")
    print(f"The results are in {args.out}.")
    return int(bool(run.problems))


if __name__ == "__main__":
    sys.exit(main())
