"""Numbering the neurons and features of several sites in one list."""

from collections.abc import Mapping

import numpy as np

from intervene.analysis.patching.result import name_of
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Basis, Neurons, SparseAutoencoder
from intervene.sites import Site
from intervene.utils.activations import Ints


class Units:
    """Every unit has a place: those of the first site come first.

    Args:
        autoencoders: That of each site, or `None` for its neurons.
        counts: The number of units at each site.
        variable: What the examples swap.
    """

    def __init__(
        self,
        autoencoders: Mapping[Site, SparseAutoencoder | None],
        counts: list[int],
        variable: str,
    ) -> None:
        self.autoencoders = dict(autoencoders)
        self.sites = list(autoencoders)
        self.variable = variable
        self._starts = np.cumsum([0, *counts])

    def places_at(self, site: Site) -> Ints:
        """Those of all units of `site`."""
        number = self.sites.index(site)
        return np.arange(self._starts[number], self._starts[number + 1])

    def at(self, places: Ints) -> list[tuple[Site, int]]:
        """The site of each, and its index there."""
        numbers = np.searchsorted(self._starts, places, side="right") - 1
        indices = places - self._starts[numbers]
        return [(self.sites[n], i) for n, i in zip(numbers.tolist(), indices.tolist(), strict=True)]

    def kind_at(self, site: Site) -> str:
        """What a unit of `site` is called."""
        return "neuron" if self.autoencoders[site] is None else "feature"

    def names(self, places: Ints) -> list[str]:
        """What a message calls each."""
        return [f"{self.kind_at(site)} {at} of {name_of(site)}" for site, at in self.at(places)]

    def alignment(self, places: Ints) -> Alignment:
        """The hypothesis that these units hold the variable."""
        chosen: dict[Site, list[int]] = {site: [] for site in self.sites}
        for site, index in self.at(places):
            chosen[site].append(index)
        bases: dict[Site, Basis] = {}
        for site, sae in self.autoencoders.items():
            if chosen[site]:
                groups = {self.variable: chosen[site]}
                width = len(self.places_at(site))
                bases[site] = Neurons(width, groups) if sae is None else sae.select(groups)
        return Alignment(bases)
