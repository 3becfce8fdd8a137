"""What the methods that learn from the variables' values share."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from intervene.execution.executor import Executor
from intervene.interventions.alignment import Alignment
from intervene.interventions.bases import Rotation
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
            training_values(executor, x).classes.ravel().tolist() for x in executor.data.sources
        ]

    def build(self, executor: Executor, site: Site, sizes: dict[str, int], seed: int) -> Alignment:
        found: dict[str, Tensor] = {}
        for variable, rank in sizes.items():
            classes = training_values(executor, variable).classes.ravel()
            reads = executor.paired_activations(site, variable)
            points = torch.cat([read.real_tokens() for read in reads]).cpu().double()
            counts = np.concatenate([read.counts for read in reads])
            spanning = self.directions(points, torch.from_numpy(classes.repeat(counts)))
            found[variable] = _leading(spanning, [*found.values()], rank, seed)
        matrix = torch.cat([*found.values()], dim=1).float()
        widths = {variable: columns.shape[1] for variable, columns in found.items()}
        return Alignment({site: Rotation.from_matrix(matrix, widths)})


def _leading(spanning: Tensor, earlier: list[Tensor], rank: int, seed: int) -> Tensor:
    """Up to `rank` orthonormal columns for `spanning`, outside the `earlier` subspaces."""
    # Where the values do not differ at all, as before the token that tells them, any one will do.
    spare = torch.randn(len(spanning), 1, generator=torch.Generator().manual_seed(seed)).double()
    for candidate in (spanning, spare):
        least = 1e-6 * float(candidate.norm())
        for taken in earlier:
            candidate = candidate - taken @ (taken.T @ candidate)
        directions, lengths, _ = torch.linalg.svd(candidate, full_matrices=False)
        if (kept := directions[:, lengths > least][:, :rank]).numel():
            break
    result: Tensor = kept
    return result
