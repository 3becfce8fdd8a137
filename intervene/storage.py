"""Alignments in the saved form."""

import os
from collections.abc import Iterable

from torch import Tensor

from intervene import archive
from intervene.bases import Basis
from intervene.bases.records import basis_from_record, basis_to_record
from intervene.identity import Identity
from intervene.sites import Site, site_from_record, site_to_record


def save_alignment(
    path: str | os.PathLike[str], pairs: Iterable[tuple[Site, Basis]], model: Identity | None
) -> None:
    """Save sites and their bases. A basis that several sites share is saved once."""
    numbers: dict[Basis, int] = {}
    sites = [
        {"site": site_to_record(site), "basis": numbers.setdefault(basis, len(numbers))}
        for site, basis in pairs
    ]
    tensors: dict[str, Tensor] = {}
    bases = [basis_to_record(basis, f"basis.{n}", tensors) for basis, n in numbers.items()]
    archive.write(
        path, archive.Archive("alignment", {"sites": sites, "bases": bases}, tensors, model)
    )


def load_alignment(path: str | os.PathLike[str]) -> tuple[dict[Site, Basis], Identity | None]:
    """The inverse of `save_alignment`."""
    with archive.read(path, "alignment") as saved:
        bases = [basis_from_record(record, saved.tensors) for record in saved.content["bases"]]
        sites = saved.content["sites"]
        return {site_from_record(e["site"]): bases[e["basis"]] for e in sites}, saved.model
