"""The tables and the figure, beside MIB's."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from recipes import tables
from recipes.mib import task
from recipes.mib.task import Pair
from recipes.runs import Row, rounded, select, write

# MIB's figures for GPT-2. The errors are from a second-hand transcription of the paper's table.
COEFFICIENTS = {"bias": 0.048, "position": 2.005, "token": 0.768}
ERRORS = {
    "best_heads": {"position": 2.45, "token": 2.82},
    "mask": {"position": 2.22, "token": 2.35},
    "das": {"position": 2.20, "token": 2.08},
}
TITLES = {
    "all_heads": "whole heads, all",
    "best_heads": "whole heads, best subset",
    "mask": "masks",
    "das": "DAS",
}


def coefficients(refitted: Row, unspaced: Row) -> str:
    """A table of the causal model that gives the labels, and of other fits to compare with it."""
    fits = {
        "refitted, and used for the labels": refitted,
        "only bases that repeat the first name": refitted["first"],
        "only bases that repeat the second name": refitted["second"],
        "names scored with no leading space": unspaced,
        "the same, if both are then one token": unspaced["one_token"],
    }
    body = [
        [title, *(f"{fit[name]:.3f}" for name in COEFFICIENTS), f"{fit['residual']:.2f}"]
        for title, fit in fits.items()
        if "bias" in fit
    ]
    body.append(["MIB, on GPT-2", *(f"{value:.3f}" for value in COEFFICIENTS.values()), ""])
    return "## Coefficients\n\n" + tables.markdown(["", *COEFFICIENTS, "residual error"], body)


def errors(rows: Sequence[Row], variable: str, test: Sequence[Pair]) -> str:
    """A table of each method's squared error on one variable."""
    rows = select(rows, variable=variable)
    (das,) = select(rows, method="das")
    body = [["no swap", "", "0", f"{das['no_intervention']:.2f}", "", ""]]
    for row in rows:
        published = ERRORS.get(row["method"], {}).get(variable)
        gaps = np.subtract(row["errors"], das["errors"])
        gap = _with_interval(*paired(gaps, [base.text for base, _ in test]))
        body.append(
            [
                TITLES[row["method"]],
                row["heads"],
                str(row["dimensions"]),
                _with_interval(row["squared_error"], row["low"], row["high"]),
                "" if row is das else gap,
                "" if published is None else f"{published:.2f}",
            ]
        )
    header = ["method", "heads", "dimensions", "error", "minus that of DAS", "MIB (second-hand)"]
    return f"## Squared error for {variable}\n\n{tables.markdown(header, body)}"


def paired(gaps: np.ndarray, bases: Sequence[str]) -> tuple[float, float, float]:
    """The mean of `gaps`, and a normal 95% interval that allows for pairs that share a base."""
    mean = float(gaps.mean())
    _, base_numbers = np.unique(bases, return_inverse=True)
    sums = np.bincount(base_numbers, gaps - mean)
    half = 1.96 * float(np.sqrt(len(sums) * sums.var(ddof=1))) / len(gaps)
    return mean, mean - half, mean + half


def _with_interval(value: float, low: float, high: float) -> str:
    return f"{value:.2f} ({low:.2f} to {high:.2f})"


def write_results(rows: Sequence[Row], file: Path) -> None:
    """Write a line for each variable and method, with the error for each kind of source."""
    columns = ["variable", "method", "heads", "dimensions", "squared_error", "low", "high"]
    columns += [*task.KINDS, "no_intervention"]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    for row in rows:
        writer.writerow(rounded(row.get(column)) for column in columns)
    write(file, text.getvalue())


def draw(rows: Sequence[Row], file: Path) -> None:
    """Plot each method's error with its interval, a panel for each variable."""
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for number, variable in enumerate(task.VARIABLES):
        ax = figure.add_subplot(1, 2, number + 1)
        variable_rows = select(rows, variable=variable)
        means = np.array([row["squared_error"] for row in variable_rows])
        lows = np.array([row["low"] for row in variable_rows])
        highs = np.array([row["high"] for row in variable_rows])
        titles = [TITLES[row["method"]] for row in variable_rows]
        spans = [means - lows, highs - means]
        ax.barh(titles, means, xerr=spans, color="#9ecae1", label="here, with 95% interval")
        published = [ERRORS.get(row["method"], {}).get(variable, np.nan) for row in variable_rows]
        ax.plot(published, titles, "D", color="#d95f02", label="MIB, on GPT-2")
        ax.set(title=variable, xlabel="squared error (lower is better)")
        ax.tick_params(labelleft=number == 0)
        ax.invert_yaxis()
    ax.legend(loc="lower right")
    figure.savefig(file, dpi=100)
