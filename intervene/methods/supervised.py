"""What the methods that learn from the variables' values share."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Rotation
from intervene.interventions.bases.directions import leading
from intervene.methods.base import Method
from intervene.methods.training_values import training_values
from intervene.sites import Site


class Supervised(Method):
    """Finds directions that tell a variable's values apart, in the training bases and sources.

    A variable with n values gets at most n - 1 of them, orthogonal to those of earlier variables.
    """

    def directions(self, points: Tensor, classes: Tensor) -> Tensor:
        """Columns `[width, any]` from `points` `[count, width]` and their `classes` `[count]`."""
        raise NotImplementedError

    def facts(self, executor: Executor) -> Any:
        return [
            training_values(executor, variable).classes.ravel().tolist()
            for variable in executor.data.sources
        ]

    def build(self, executor: Executor, site: Site, sizes: dict[str, int], seed: int) -> Alignment:
        subspaces: dict[str, Tensor] = {}
        for variable, rank in sizes.items():
            classes = training_values(executor, variable).classes.ravel()
            reads = executor.paired_activations(site, variable)
            points = torch.cat([read.real_tokens() for read in reads]).cpu().double()
            token_counts = np.concatenate([read.counts for read in reads])
            spanning = self.directions(points, torch.from_numpy(classes.repeat(token_counts)))
            earlier = list(subspaces.values())
            columns = _orthonormal_outside(spanning, earlier, rank)
            if not columns.numel():
                # The values do not differ here, as before the token that tells them, so any
                # direction will do.
                generator = torch.Generator().manual_seed(seed)
                any_direction = torch.randn(len(spanning), 1, generator=generator).double()
                columns = _orthonormal_outside(any_direction, earlier, rank)
            subspaces[variable] = columns
        matrix = torch.cat(list(subspaces.values()), dim=1).float()
        ranks = {variable: columns.shape[1] for variable, columns in subspaces.items()}
        return Alignment({site: Rotation.from_matrix(matrix, ranks)})


def _orthonormal_outside(spanning: Tensor, earlier: list[Tensor], rank: int) -> Tensor:
    """Up to `rank` orthonormal columns for `spanning`, outside the `earlier` subspaces."""
    threshold = 1e-6 * float(spanning.norm())
    for taken in earlier:
        spanning = spanning - taken @ (taken.T @ spanning)
    return leading(spanning, threshold)[:, :rank]
