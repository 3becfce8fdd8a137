"""The folder from which an interrupted search goes on."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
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

    @property
    def _writes(self) -> bool:
        return self._directory is not None and self._directory.writes

    def screen(self, screening: Screening, sites: Sequence[Site]) -> None:
        """Give `screening` its saved estimates, or else run it."""
        path = self._directory and self._directory.path / _SCREEN
        if path and (path / archive.MANIFEST).exists():
            with archive.read(path, _SCREEN) as saved:
                estimates = [Estimate(**record) for record in saved.content["estimates"]]
                screening.estimates = dict(zip(sites, estimates, strict=True))
            return
        screening.run()
        if path and self._writes:
            content = {"estimates": [asdict(screening.estimates[site]) for site in sites]}
            archive.write(path, archive.Archive(_SCREEN, content, {}, None))

    def load(self, cell: Cell, trainer: Trainer) -> bool:
        """Bring `cell` to where it was saved, if it was."""
        if self._directory is None:
            return False
        path = self._directory.cell_path(_name_of(cell, trainer.config.natural))
        if not (path / archive.MANIFEST).exists():
            return False
        with archive.read(path, "sweep cell") as saved:
            if changed := cell.load(trainer, saved):
                self._directory.refuse(changed)
        return True

    def save(self, cell: Cell) -> None:
        """Keep `cell` as it is now."""
        if self._directory and self._writes:
            name = _name_of(cell, cast(TrainState, cell.state).config.natural)
            archive.write(self._directory.cell_path(name), cell.dump())

    def audit(self, name: str, compute: Callable[[], Audit]) -> Audit:
        """The audit that is saved under `name`, or else a new one."""
        file = self._directory and self._directory.path / f"audit-{name}.json"
        if file and file.exists():
            return Audit.from_json(file)
        result = compute()
        if file and self._writes:
            result.to_json(file)
        return result


def _name_of(cell: Cell, natural: float) -> str:
    facts = [[site_to_record(site) for site in cell.sites], cell.method.name, cell.sizes]
    return hashlib.sha256(json.dumps([*facts, cell.seed, natural]).encode()).hexdigest()[:16]
