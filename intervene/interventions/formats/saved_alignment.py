"""Alignments in the saved form."""

from collections.abc import Iterable

from torch import Tensor

from intervene.interventions.bases import Basis, records
from intervene.interventions.bases.basis import Record
from intervene.saving import archive
from intervene.saving.identity import Identity
from intervene.sites import Site, site_from_record, site_to_record


def to_content(pairs: Iterable[tuple[Site, Basis]]) -> tuple[Record, dict[str, Tensor]]:
    """The JSON data and the tensors of sites and their bases. A shared basis is saved once."""
    numbers: dict[Basis, int] = {}
    sites: list[Record] = []
    bases: list[Record] = []
    tensors: dict[str, Tensor] = {}
    for site, basis in pairs:
        if basis not in numbers:
            numbers[basis] = len(bases)
            bases.append(records.to_record(basis, f"basis.{len(bases)}", tensors))
        sites.append({"site": site_to_record(site), "basis": numbers[basis]})
    return {"sites": sites, "bases": bases}, tensors


def from_content(content: Record, tensors: dict[str, Tensor]) -> dict[Site, Basis]:
    """The inverse of `to_content`."""
    bases = records.from_records(content["bases"], tensors)
    return {site_from_record(entry["site"]): bases[entry["basis"]] for entry in content["sites"]}


def to_archive(pairs: Iterable[tuple[Site, Basis]], model: Identity | None) -> archive.Archive:
    """A whole save of sites and their bases."""
    return archive.Archive("alignment", *to_content(pairs), model)


def from_archive(saved: archive.Archive) -> dict[Site, Basis]:
    """The inverse of `to_archive`."""
    return from_content(saved.content, saved.tensors)
