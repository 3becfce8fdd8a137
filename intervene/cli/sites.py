"""`intervene sites`: a model's components, from its config alone."""

import argparse
import contextlib
from collections.abc import Sequence

from intervene.cli.loading import Checkpoint
from intervene.errors import SiteError
from intervene.results.tables import Table
from intervene.sites import ModuleSite


def run(args: argparse.Namespace) -> None:
    """Print a row for each component."""
    checkpoint = Checkpoint(args)
    model = checkpoint.without_weights()
    sites = model.sites()
    # The layers of a component share a row if they have the same heads and the same width.
    layers_by_row: dict[tuple[str, str, str], list[int]] = {}
    for site, width in sites.items():
        heads = ""
        with contextlib.suppress(SiteError):
            heads = str(model.heads(site))
        name = site.component if site.stack is None else f"{site.component} ({site.stack})"
        layers = layers_by_row.setdefault((name, heads, str(width or "")), [])
        if site.layer is not None:
            layers.append(site.layer)
    is_by_path = isinstance(next(iter(sites), None), ModuleSite)
    header = ["module" if is_by_path else "component", "layers", "heads", "width"]
    body = [
        [name, _ranges(layers), heads, width]
        for (name, heads, width), layers in layers_by_row.items()
    ]
    count = sum(weight.numel() for weight in model.net.parameters())
    print(f"{checkpoint.name}: {type(model.net).__name__}, {count:,} parameters\n")
    print(Table(header, body).text())
    if is_by_path:
        print("\nIt has no named components. In Python, use iv.Site.module(path).")


def _ranges(numbers: Sequence[int]) -> str:
    """Layer numbers in the form that --layers takes, such as `0-2,5`."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
