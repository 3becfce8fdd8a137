"""Alignments in the saved form."""

from collections.abc import Iterable

from torch import Tensor

from intervene.interventions.bases import Basis, records
from intervene.saving import archive
from intervene.saving.identity import Identity
from intervene.sites import Site, site_from_record, site_to_record


def to_archive(pairs: Iterable[tuple[Site, Basis]], model: Identity | None) -> archive.Archive:
    """The saved form of sites and their bases. A basis that several sites share is saved once."""
    numbers: dict[Basis, int] = {}
    sites = [
        {"site": site_to_record(site), "basis": numbers.setdefault(basis, len(numbers))}
        for site, basis in pairs
    ]
    tensors: dict[str, Tensor] = {}
    bases = [records.to_record(basis, f"basis.{n}", tensors) for basis, n in numbers.items()]
    return archive.Archive("alignment", {"sites": sites, "bases": bases}, tensors, model)


def from_archive(saved: archive.Archive) -> dict[Site, Basis]:
    """The inverse of `to_archive`."""
    bases = records.from_records(saved.content["bases"], saved.tensors)
    return {site_from_record(e["site"]): bases[e["basis"]] for e in saved.content["sites"]}
