"""Trainable orthonormal bases."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from intervene.errors import InputError
from intervene.interventions.bases import directions
from intervene.interventions.bases.basis import Basis, Coordinates, Record, seeded_generator
from intervene.interventions.bases.coordinates import Projection, no_autocast, project
from intervene.utils.activations import at_least_float32

_MOST_BY_CHOLESKY_ON_CPU = 128  # columns. With more, the products in float64 would slow a step


class Rotation(Basis):
    """Trainable orthogonal subspaces, as in Distributed Alignment Search (DAS).

    A model may hold a variable along directions that are not its neurons. A rotation gives each
    variable a few orthonormal columns, and its features are the projections on those columns.

    The parameter is an unconstrained `[width, rank]` matrix, and `matrix` is its QR factor. So any
    optimiser keeps it orthonormal, and time and memory are linear in the width.

    Args:
        width: The width of the site.
        subspaces: The size of each named subspace, such as `{"X": 8, "Y": 8}`. Their sum is the
            rank.
        seed: The seed of the random start. Without it, torch's global generator is used.
        full: Whether to hold a square matrix, whose unnamed columns complete the basis. Edits and
            training give the same results either way.

    Example:
        >>> rotation = iv.Rotation(8, {"X": 2, "Y": 1}, seed=0)
        >>> rotation.matrix.shape
        torch.Size([8, 3])
        >>> x = torch.ones(5, 8)
        >>> edited = rotation["X"].update(x, torch.zeros(5, 2))
        >>> torch.allclose(rotation["Y"].encode(edited), rotation["Y"].encode(x), atol=1e-5)
        True
    """

    _saved_name = "rotation"
    _is_kept_short = True  # in training, which keeps Adam's steps on `weight` from dying away

    def __init__(
        self,
        width: int,
        subspaces: Mapping[str, int],
        *,
        seed: int | None = None,
        full: bool = False,
    ) -> None:
        super().__init__(width, subspaces)
        self._blocks = self._consecutive_slices(subspaces)
        self._sizes = {name: block.stop - block.start for name, block in self._blocks.items()}
        self._rank = sum(self.sizes.values())
        generator = seeded_generator(seed)
        # The named columns are drawn first, so that a seed means the same with and without `full`.
        draws = [
            torch.randn(self.width, columns, generator=generator, dtype=torch.float32, device="cpu")
            for columns in (self._rank, self.width - self._rank if full else 0)
        ]
        start = self._orthonormal(torch.cat(draws, dim=1))
        if start.shape[1] == self.width and torch.linalg.slogdet(start).sign < 0:
            start[:, -1] *= -1  # a rotation, not a reflection
        self.weight = nn.Parameter(start.contiguous())

    @classmethod
    def from_matrix(cls, matrix: Tensor, subspaces: Mapping[str, int]) -> Self:
        """Make a rotation from known directions.

        Args:
            matrix: Orthonormal columns, `[width, rank]` or `[width, width]`, first subspace first.
            subspaces: The size of each named subspace. Their sum is the rank.

        Returns:
            A trainable rotation that starts at a copy of `matrix`.
        """
        matrix = torch.as_tensor(matrix).detach()
        if matrix.ndim != 2:
            raise InputError(f"matrix must be [width, columns], not {list(matrix.shape)}.")
        # The sizes are checked first, since a rotation of those sizes may be far larger.
        blocks = Basis(len(matrix), subspaces)._consecutive_slices(subspaces)
        rank = max(block.stop for block in blocks.values())
        if matrix.shape[1] not in (rank, len(matrix)):
            raise InputError(
                f"matrix has {matrix.shape[1]} columns, but the sizes add up to {rank}. "
                "Pass that many columns, or a square matrix."
            )
        gap = orthonormality_error(matrix)
        if not gap <= 1e-3:
            raise InputError(
                f"The columns of matrix are not orthonormal (off by {gap:.2g}). "
                "torch.linalg.qr(matrix).Q spans the same space and is."
            )
        rotation = cls(len(matrix), subspaces, seed=0)
        rotation.weight = nn.Parameter(at_least_float32(matrix).contiguous().clone())
        return rotation

    @classmethod
    def from_vectors(cls, vectors: Mapping[str, Tensor]) -> Self:
        """Make a rotation from directions of any length, such as a steering vector or a probe's.

        Args:
            vectors: For each variable, one direction `[width]` or several `[count, width]`.

        Returns:
            A trainable rotation. Each variable's directions are made orthogonal to all before
            them, so the first keeps its span exactly.
        """
        if not isinstance(vectors, Mapping) or not vectors:
            raise InputError("vectors must map each variable to a direction, as in {'X': vector}.")
        rows = {name: torch.atleast_2d(torch.as_tensor(x).detach()) for name, x in vectors.items()}
        shapes = [list(part.shape) for part in rows.values()]
        if any(len(shape) != 2 or shape[1] != shapes[0][1] for shape in shapes):
            raise InputError(f"vectors must be [width] or [count, width] of one width: {shapes}.")
        given = torch.cat([part.cpu().double() for part in rows.values()])
        columns, lengths = torch.linalg.qr((given / given.norm(dim=1, keepdim=True)).T)
        if len(given) > len(columns) or not (lengths.diagonal().abs() > 1e-4).all():
            raise InputError("One of vectors is zero, not finite, or in the span of the others.")
        sizes = {name: len(part) for name, part in rows.items()}
        return cls.from_matrix((columns * lengths.diagonal().sign()).float(), sizes)

    @classmethod
    def from_pca(cls, activations: Tensor, subspaces: Mapping[str, int]) -> Self:
        """Make a rotation from the principal components of activations.

        Args:
            activations: `[rows, width]` or `[rows, 1, width]`.
            subspaces: The size of each named subspace. The first gets the components of most
                variance, the second the next ones, and so on.

        Returns:
            A trainable rotation that starts at those components.
        """
        rows = directions.as_rows(activations)
        rank = cls(rows.shape[1], subspaces, seed=0)._rank
        return cls.from_matrix(directions.principal_components(rows, rank).float(), subspaces)

    @classmethod
    def from_means(cls, activations: Tensor, values: Mapping[str, Any]) -> Self:
        """Make a rotation from the differences between the mean activations of classes.

        Args:
            activations: `[rows, width]` or `[rows, 1, width]`.
            values: For each variable, its value in every row, `[rows]`.

        Returns:
            A trainable rotation. A variable with n values gets up to n - 1 dimensions, orthogonal
            to those of the variables before it. With two values, its direction points to the
            larger one.
        """
        if not isinstance(values, Mapping) or not values:
            raise InputError("values must map each variable to its value in every row.")
        spans = directions.between_means(directions.as_rows(activations), values)
        sizes = {name: columns.shape[1] for name, columns in spans.items()}
        return cls.from_matrix(torch.cat(list(spans.values()), dim=1).float(), sizes)

    @property
    def matrix(self) -> Tensor:
        """The orthonormal columns, `[width, rank]` or square, in order. Gradients flow through."""
        return self._orthonormal(self.weight).contiguous()

    def angles(self) -> Tensor:
        """Measure how far the rotation is from the neuron basis.

        A low-rank matrix is first completed by the columns that keep it nearest to the identity.

        Returns:
            The angle by which it turns each eigenvector, `[width]`, in degrees from 0 to 180 and
            sorted.
        """
        matrix = self.matrix.detach().cpu().double()
        rank = matrix.shape[1]
        # That completion moves nothing outside the span of the columns and the first neurons, so
        # the other neurons can be replaced by `rank` combinations of them.
        if self.width > 2 * rank:
            matrix = torch.cat([matrix[:rank], torch.linalg.qr(matrix[rank:]).R])
        if rank < len(matrix):
            rest = torch.linalg.qr(matrix, mode="complete").Q[:, rank:]
            u, _, vh = torch.linalg.svd(rest[rank:].T)
            matrix = torch.cat([matrix, rest @ u @ vh], dim=1)
        turned = torch.linalg.eigvals(matrix).angle().abs().rad2deg().clamp(max=180)
        return torch.cat([turned.new_zeros(self.width - len(matrix)), turned.sort().values])

    def _orthonormal(self, weight: Tensor) -> Tensor:
        named = q_factor(weight[:, : self._rank])
        if weight.shape[1] == self._rank:
            return named
        return torch.cat([named, q_factor(weight)[:, self._rank :]], dim=1)

    def _bind(self) -> Mapping[str | None, Coordinates]:
        return project(q_factor(self.weight[:, : self._rank]), self._blocks)

    @classmethod
    def _bind_many(cls, bases: Sequence[Self]) -> list[Mapping[str | None, Coordinates]]:
        if cls._bind is not Rotation._bind:
            return super()._bind_many(bases)
        alike: dict[Hashable, list[Self]] = {}
        for basis in bases:
            weight = basis.weight
            form = weight.shape, weight.dtype, weight.device, tuple(basis.sizes.items())
            alike.setdefault(form, []).append(basis)
        bound: dict[Self, Mapping[str | None, Coordinates]] = {}
        for group in alike.values():
            first = group[0]
            if len(group) == 1:
                bound[first] = first._bind()
                continue
            weights = torch.stack([basis.weight for basis in group])
            if weights.requires_grad:
                # With a contiguous gradient, each parameter takes its part without a copy.
                weights.register_hook(Tensor.contiguous)
            columns = q_factor(weights[..., : first._rank])
            blocks = [(None, slice(None)), *first._blocks.items()]
            parts = {name: columns[..., block].unbind() for name, block in blocks}
            for place, basis in enumerate(group):
                bound[basis] = {name: Projection(part[place]) for name, part in parts.items()}
        return [bound[basis] for basis in bases]

    def _reinitialised(self, seed: int) -> Basis:
        return Rotation(self.width, self.sizes, seed=seed)

    def _to_record(self, key: str, tensors: dict[str, Tensor]) -> Record:
        tensors[key] = self.matrix
        return {"matrix": key, "subspaces": list(self.sizes.items())}

    @classmethod
    def _from_record(cls, record: Record, tensors: dict[str, Tensor]) -> Self:
        return cls.from_matrix(tensors.pop(record["matrix"]), dict(record["subspaces"]))


def orthonormality_error(matrix: Tensor) -> float:
    """The largest entry by which `matrix.T @ matrix` differs from the identity, or NaN."""
    exact = matrix.cpu().double()
    return (exact.T @ exact - torch.eye(exact.shape[1])).abs().max().item()


def q_factor(weight: Tensor) -> Tensor:
    """The Q of a QR factorisation, with signs fixed so that it is continuous in `weight`.

    `weight` is `[width, rank]`, or a batch of such.
    """
    weight = at_least_float32(weight)
    with no_autocast(weight.device):
        if weight.shape[-1] == 1:
            q = weight / torch.linalg.vector_norm(weight, dim=-2, keepdim=True)
        elif weight.device.type == "cpu" and weight.shape[-1] > _MOST_BY_CHOLESKY_ON_CPU:
            q, r = torch.linalg.qr(weight)
            diagonal = r.detach().diagonal(dim1=-2, dim2=-1).unsqueeze(-2)
            q = q * (diagonal / diagonal.abs())
        else:
            q = _by_cholesky(weight)
    # A weight that is orthonormal up to rounding is returned as it is, so that a loaded matrix is
    # bit-identical to the saved one. The gradient is still that of `q`.
    with torch.no_grad():
        gap = (q - weight).abs().amax((-2, -1), keepdim=True)
        is_orthonormal = gap <= 16 * torch.finfo(q.dtype).eps
        # Each column is contiguous in memory, which makes products with a few of them faster.
        value = torch.where(is_orthonormal, weight.mT.contiguous(), q.mT).mT
    return value + (q - q.detach()) if q.requires_grad else value


def _by_cholesky(weight: Tensor) -> Tensor:
    """`weight` times the inverse of its R, which is the Cholesky factor of its Gram matrix.

    A GPU does this for a whole batch at once, where it would call its QR solver for each matrix.
    Dependent columns give NaN.
    """
    # The Gram matrix squares the rounding error. Without float64, a second round removes that.
    has_float64 = weight.device.type != "mps"
    q = weight.double() if has_float64 else weight
    for _ in range(1 if has_float64 else 2):
        r, failures = torch.linalg.cholesky_ex(q.mT @ q, upper=True)
        r = r.masked_fill(failures[..., None, None] != 0, torch.nan)
        identity = torch.eye(r.shape[-1], dtype=r.dtype, device=r.device)
        q = q @ torch.linalg.solve_triangular(r, identity, upper=True)
    return q.to(weight.dtype)
