"""The table of results, and the checks that its contenders did the same work."""

import platform
from collections.abc import Iterable, Mapping, Sequence

import torch

from benchmarks import contenders, floor, jobs
from benchmarks.contenders import OURS, TITLES, Result
from benchmarks.timing import Timing
from benchmarks.worker import Failure

# What came of each contender on one job.
Results = Mapping[str, Result | Failure]
_COLUMNS = "| job | contender | seconds | ratio | peak GB | loss gap |\n|---|---|--:|--:|--:|--:|"


class Table:
    """Turns results into Markdown, a job at a time.

    Args:
        machine: The hardware and the versions, in words.
        rates: The device's peak rates in each precision that a job has.
    """

    def __init__(self, machine: str, rates: Mapping[torch.dtype, floor.Rates]) -> None:
        self.machine, self.rates = machine, rates
        self._notes: list[str] = []

    @classmethod
    def measured(cls, setting: jobs.Setting, names: Sequence[str]) -> "Table":
        """The table for those jobs on this machine."""
        hardware = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
        if torch.device(setting.device).type == "cuda":
            hardware = torch.cuda.get_device_name(setting.device)
        facts = [hardware, *contenders.versions("torch", "transformers", *contenders.installed())]
        facts += ["random weights"] * setting.random + ["tiny shapes"] * setting.tiny
        dtypes = dict.fromkeys(setting.dtype_of(name.partition("-")[0]) for name in names)
        rates = {dtype: floor.rates(setting.device, dtype, setting.tiny) for dtype in dtypes}
        return cls("; ".join(facts), rates)

    def header(self) -> list[str]:
        """The machine, the rates of the floor, and the columns."""
        lines = [
            f"The floor in {str(dtype).removeprefix('torch.')}: {rate.best / 1e9:,.0f} GFLOP/s, "
            f"the best product that torch offers (its default has {rate.default / 1e9:,.0f}), and "
            f"{rate.bandwidth / 1e9:,.0f} GB/s."
            for dtype, rate in self.rates.items()
        ]
        return [self.machine, *lines, "", _COLUMNS]

    def rows(self, name: str, results: Results) -> list[str]:
        """A row for each contender on the job `name`."""
        title = next(
            (result.title for result in results.values() if isinstance(result, Result)), name
        )
        ours, rows = _timings(results).get(OURS), list[str]()
        for who in filter(results.__contains__, TITLES):
            result = results[who]
            if isinstance(result, Failure):
                cells = [f"failed{self._mark(f'{TITLES[who]}: {_brief(result)}')}", "", "", ""]
            elif isinstance(result.timing, str):
                cells = [f"cannot run it{self._mark(f'{result.timing}.')}", "", "", ""]
            else:
                cells = self._cells(result, result.timing, ours)
            rows.append(f"| {' | '.join(['' if rows else title, TITLES[who], *cells])} |")
        return rows

    def footer(self) -> list[str]:
        """The notes of the rows so far."""
        notes = [f"[{number}] {note}" for number, note in enumerate(self._notes, start=1)]
        return ["", "* Timed on some steps or cells, and scaled.", *notes]

    def _cells(self, result: Result, timing: Timing, ours: Timing | None) -> list[str]:
        digits = (timing.seconds < 100) + (timing.seconds < 10)
        seconds = f"{timing.seconds:,.{digits}f}{'*' * timing.is_scaled}{self._mark(timing.note)}"
        ratio = gaps = ""
        if timing is ours:
            rates = self.rates[result.dtype]
            best, default = (
                timing.seconds / result.work.seconds(speed, rates.bandwidth)
                for speed in (rates.best, rates.default)
            )
            ratio = f"{best:.2f}x the floor ({default:.2f}x at the default product's rate)"
        elif ours:
            ratio, gaps = f"{timing.seconds / ours.seconds:.1f}x ours", f"{gap(ours, timing):.0e}"
            gaps += f"; log-odds {odds_gap(ours, timing):.0e}" if timing.odds else ""
        return [seconds, ratio, f"{timing.gigabytes:.2f}", gaps]

    def _mark(self, note: str) -> str:
        if note and note not in self._notes:
            self._notes.append(note)
        return f" [{self._notes.index(note) + 1}]" if note else ""


def problems(name: str, results: Results) -> list[str]:
    """Each failure on the job `name`, shortcut that was off, and disagreement in float32."""
    found, ours = [], _timings(results).get(OURS)
    for who, result in results.items():
        if isinstance(result, Failure):
            texts = [_brief(result)]
        elif isinstance(timing := result.timing, Timing):
            texts = [*timing.fallbacks]
            if ours and result.dtype == torch.float32:
                gaps = {"losses": gap(ours, timing), "log-odds": odds_gap(ours, timing)}
                texts += [
                    f"its {what} differ from ours by {size:.1e}"
                    for what, size in gaps.items()
                    if not size <= result.tolerance
                ]
        else:
            texts = []
        found += [f"{name}, {TITLES[who]}: {text}" for text in texts]
    return found


def gap(ours: Timing, other: Timing) -> float:
    """The largest difference between two contenders' losses, as far as both went."""
    return _largest(
        a - b
        for cell, losses in other.values.items()
        for a, b in zip(losses, ours.values[cell], strict=False)
    )


def odds_gap(ours: Timing, other: Timing) -> float:
    """The same for their log-odds, or 0 if the job has no test."""
    return _largest([0.0, *(odds - ours.odds[cell] for cell, odds in other.odds.items())])


def _largest(differences: Iterable[float]) -> float:
    return torch.tensor([*differences], dtype=torch.float64).abs().max().item()  # NaN if any is


def _timings(results: Results) -> dict[str, Timing]:
    found = {who: result.timing for who, result in results.items() if isinstance(result, Result)}
    return {who: timing for who, timing in found.items() if isinstance(timing, Timing)}


def _brief(failure: Failure) -> str:
    return f"{' '.join(str(failure).split()):.300}"
