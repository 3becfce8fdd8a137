"""The output folder of a long recipe, from which an interrupted run goes on."""

import csv
import io
import json
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import intervene as iv

Row = dict[str, Any]
COLUMNS = ("hypothesis", "method", "site", "width", "rank", "layer", "seed", "iia")


class Run:
    """Keeps the result of each finished step. A folder belongs to one choice of `settings`."""

    def __init__(self, folder: Path, settings: Mapping[str, Any]) -> None:
        self.folder = folder
        file = folder / "settings.json"
        wanted = json.loads(json.dumps(settings))  # with lists for tuples, as in the file
        if file.exists():
            saved = json.loads(file.read_text())
            for name in wanted:
                if saved.get(name) != wanted[name]:
                    raise SystemExit(
                        f"{folder} holds a run whose {name} is {saved.get(name)}, not "
                        f"{wanted[name]}. Choose another --out."
                    )
        elif folder.is_file() or (folder / "results.csv").exists():
            raise SystemExit(f"{folder} holds something else. Choose another --out.")
        (folder / "steps").mkdir(parents=True, exist_ok=True)
        write(file, json.dumps(wanted, indent=1) + "\n")

    def step(self, name: str, compute: Callable[[], Row]) -> Row:
        """The result of `compute`, with the `seconds` it took. It runs only if not yet done."""
        file = self.folder / "steps" / f"{name}.json"
        if not file.exists():
            began = time.perf_counter()
            result = compute()
            write(file, json.dumps({**result, "seconds": round(time.perf_counter() - began, 2)}))
        row: Row = json.loads(file.read_text())
        return row

    def fit(self, name: str, train: Callable[[], iv.Fit]) -> tuple[iv.Alignment, Row]:
        """A trained alignment, and a record of its `history` and `seconds`."""
        folder = self.folder / "alignments" / name

        def compute() -> Row:
            fit = train()
            fit.alignment.save_pretrained(folder)
            return {"history": fit.history}

        record = self.step(f"fit-{name}", compute)
        return iv.Alignment.from_pretrained(folder), record

    def audit(self, name: str, compute: Callable[[], iv.Audit]) -> str:
        """A section for `tables.md`, with the audit that `compute` gives."""
        file = self.folder / "audits" / f"{name}.json"

        def save() -> Row:
            compute().to_json(file)
            return {}

        self.step(f"audit-{name}", save)
        return f"## Audit of the best result\n\n`{name}`\n\n```\n{iv.Audit.from_json(file)}\n```"

    @property
    def minutes(self) -> float:
        """The time that all finished steps took, over every start of this run."""
        files = (self.folder / "steps").glob("*.json")
        return float(sum(json.loads(file.read_text())["seconds"] for file in files)) / 60

    def write_results(self, rows: Iterable[Row], extra: Sequence[str]) -> None:
        """Write `results.csv`, with the `extra` columns after the usual ones."""
        text = io.StringIO()
        writer = csv.DictWriter(
            text, [*COLUMNS, *extra], extrasaction="ignore", lineterminator="\n"
        )
        writer.writeheader()
        for row in rows:
            writer.writerow({column: rounded(value) for column, value in row.items()})
        write(self.folder / "results.csv", text.getvalue())


def write(file: Path, text: str) -> None:
    """Replace `file` at once, so that an interruption never leaves half of it."""
    partial = file.with_name(f"{file.name}.partial")
    partial.write_text(text, encoding="utf-8", newline="")
    partial.replace(file)


def rounded(value: Any) -> Any:
    """A float to four decimals, or any other value as it is."""
    return round(value, 4) if isinstance(value, float) else value


def select(rows: Iterable[Row], **wanted: Any) -> list[Row]:
    """The rows that have these values."""
    return [row for row in rows if all(row.get(name) == value for name, value in wanted.items())]
