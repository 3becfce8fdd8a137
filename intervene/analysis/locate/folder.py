"""The folder from which an interrupted search goes on."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import cast

from intervene.analysis.audit.report import Audit
from intervene.analysis.locate.screen import Estimate
from intervene.analysis.locate.screening import Screening
from intervene.analysis.sweeps.cell import Cell
from intervene.saving import archive
from intervene.sites import Site, site_to_record
from intervene.training.checkpoint import SweepDirectory
from intervene.training.state import TrainState
from intervene.training.trainer import Trainer

_SCREEN = "screen"


class SearchDirectory(SweepDirectory):
    """Holds the fingerprint of one search."""

    kind = "search"


class SearchFolder:
    """Saves the screen, each cell and each audit. With no `directory`, it saves nothing."""

    def __init__(self, directory: SearchDirectory | None) -> None:
        self._directory = directory

    def screen(self, screening: Screening, sites: Sequence[Site]) -> None:
        """Give `screening` its saved estimates, or else run it."""
        directory = self._directory
        if directory is None:
            screening.run()
            return

        def parse(saved: archive.Archive) -> dict[Site, Estimate]:
            estimates = [Estimate(**record) for record in saved.content["estimates"]]
            return dict(zip(sites, estimates, strict=True))

        def dump() -> archive.Archive:
            content = {"estimates": [asdict(screening.estimates[site]) for site in sites]}
            return archive.Archive(_SCREEN, content, {}, None)

        if estimates := directory.read(directory.path / _SCREEN, _SCREEN, parse):
            screening.estimates = estimates
        else:
            screening.run()
            directory.write(directory.path / _SCREEN, dump)

    def load(self, cell: Cell, trainer: Trainer) -> bool:
        """Bring `cell` to where it was saved, if it was."""
        if self._directory is None:
            return False
        path = self._directory.cell_path(_name_of(cell, trainer.config.natural))
        changed = self._directory.read(path, "sweep cell", partial(cell.load, trainer))
        if changed:
            self._directory.refuse(changed)
        return changed is not None

    def save(self, cell: Cell) -> None:
        """Keep `cell` as it is now."""
        if self._directory:
            name = _name_of(cell, cast(TrainState, cell.state).config.natural)
            self._directory.write(self._directory.cell_path(name), cell.dump)

    def audit(self, name: str, compute: Callable[[], Audit]) -> Audit:
        """The audit that is saved under `name`, or else a new one."""
        if self._directory is None:
            return compute()
        file, processes = self._directory.path / f"audit-{name}.json", self._directory.processes
        result = processes.in_first(lambda: Audit.from_json(file) if file.exists() else None)
        if result is None:
            result = compute()
            if processes.writes:
                result.to_json(file)
        return result


def _name_of(cell: Cell, natural: float) -> str:
    facts = [[site_to_record(site) for site in cell.sites], cell.method.name, cell.sizes]
    return hashlib.sha256(json.dumps([*facts, cell.seed, natural]).encode()).hexdigest()[:16]
