"""The baseline that knows nothing of the variables: the directions of most variance."""

import torch

from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Rotation
from intervene.methods.base import Method
from intervene.sites import Site


class PCA(Method):
    """The first principal components of the training bases and sources, dealt out in order."""

    name = "pca"

    def build(self, executor: Executor, site: Site, sizes: dict[str, int], seed: int) -> Alignment:
        bases_and_sources = []
        for variable in sizes:
            bases_and_sources += executor.pairs(site, variable)
        points = torch.cat(bases_and_sources)
        if bool((points == points[0]).all()):  # no swap here changes anything, in any direction
            return Alignment({site: Rotation(points.shape[1], sizes, seed=seed)})
        return Alignment({site: Rotation.from_pca(points, sizes)})
