"""Alignments: which subspace of which site stands for each variable of a causal model."""

import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

from torch import Tensor

from intervene.architectures.network import Wrapper
from intervene.errors import InputError, suggest
from intervene.interventions.bases import Basis
from intervene.interventions.builtin import SourceOf, Swap
from intervene.interventions.edit import Rows
from intervene.interventions.formats import pyvene, saved_alignment
from intervene.interventions.intervention import Intervention
from intervene.saving import hub
from intervene.saving.identity import Identified, identity_of
from intervene.sites import Site, require_site


class Alignment(Intervention):
    """A hypothesis about where a network holds each variable of a causal model.

    It maps sites to bases, and the names of the bases' subspaces are the variables. `train_das`
    trains the bases, `evaluate` scores the hypothesis, and `swaps` gives its edits for any inputs.

    Several sites may share a basis or a name. Swapping a variable swaps it at all of its sites.
    `alignment[site]` is the basis at a site, and iterating gives the sites.

    Args:
        bases: The basis at each site. They are not copied.

    Example:
        >>> model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.ReLU()))
        >>> alignment = iv.Alignment({iv.Site.module("0"): iv.Neurons(3, {"X": 1, "Y": 2})})
        >>> alignment.variables
        ('X', 'Y')
        >>> base, source = torch.tensor([[1.0, 2.0, 3.0]]), torch.tensor([[7.0, 8.0, 9.0]])
        >>> model(base, alignment.swaps({"Y": source})).output
        tensor([[1., 8., 9.]])
    """

    _saved_kind = "alignment"

    def __init__(self, bases: Mapping[Site, Basis]) -> None:
        if not isinstance(bases, Mapping) or not bases:
            raise InputError("An alignment maps sites to bases: iv.Alignment({site: rotation}).")
        for site, basis in bases.items():
            require_site(site, "Each key of an alignment")
            if not isinstance(basis, Basis):
                raise InputError(
                    f"{site} must map to a whole basis, such as iv.Rotation(width, {{'X': 1}}), "
                    f"not to a {type(basis).__name__}."
                )
        super().__init__(
            Swap(site, SourceOf(name), subspace=basis[name])
            for site, basis in bases.items()
            for name in basis
        )
        self._by_site = dict(bases)

    @property
    def variables(self) -> tuple[str, ...]:
        """The names of the subspaces, each once, in order."""
        return tuple(dict.fromkeys(name for basis in self._by_site.values() for name in basis))

    def items(self) -> list[tuple[Site, Basis]]:
        """List the sites with their bases.

        Returns:
            A `(site, basis)` pair for each site, in the order given.
        """
        return list(self._by_site.items())

    def __iter__(self) -> Iterator[Site]:
        return iter(self._by_site)

    def __getitem__(self, site: Site) -> Basis:
        if site not in self._by_site:
            raise InputError(f"{site} is not in this alignment, whose sites are {self.sites}.")
        return self._by_site[site]

    def swaps(
        self, sources: Mapping[str, Any], *, rows: Mapping[str, Rows] | None = None
    ) -> list[Swap]:
        """Make the edits that take each named variable from its source.

        Args:
            sources: The source input for each variable to swap.
            rows: For any of those variables, the rows in which to swap it, as a boolean mask
                `[batch]` or a list of indices. The default is all rows.

        Returns:
            A `Swap` for each of those variables at each of its sites, to pass to the model.
        """
        rows = {} if rows is None else rows
        if not isinstance(sources, Mapping) or not isinstance(rows, Mapping):
            raise InputError("sources and rows are keyed by variable: swaps({'X': source}).")
        for name in (*sources, *rows):
            if name not in self.variables:
                raise InputError(f"There is no variable {name!r}. {suggest(name, self.variables)}")
            if name not in sources:
                raise InputError(f"rows names {name!r}, which has no source.")
        swaps = []
        for site, basis in self.items():
            for name in basis:
                if name in sources:
                    swap = Swap(site, sources[name], subspace=basis[name], rows=rows.get(name))
                    swaps.append(swap._tied_to(self._made_for))
        return swaps

    def push_to_hub(
        self,
        repo_id: str,
        *,
        model: Identified | None = None,
        audit: hub.AuditLike | None = None,
        private: bool | None = None,
        revision: str | None = None,
        token: str | None = None,
    ) -> str:
        """Upload what `save_pretrained` writes to the Hugging Face Hub, with a model card.

        Args:
            repo_id: The repository, such as `"name/gpt2-slot"`. It is made if it does not exist.
            model: As for `save_pretrained`.
            audit: An `iv.Audit`, for the card and for `audit.json`.
            private: Whether a new repository is private; the default is the account's setting.
                `True` refuses a repository that is already public.
            revision: The branch, which is made if it does not exist, or a pull request such as
                `"refs/pr/1"`.
            token: A Hub access token. The default is that of `hf auth login`.

        Returns:
            The id of the new commit.
        """
        return self._push(repo_id, model, private, revision, token, audit)

    @classmethod
    def from_pyvene(
        cls,
        folder: str | os.PathLike[str],
        *,
        token: Any,
        head: Any = None,
        subspaces: Mapping[str, Any] | None = None,
        model: Wrapper | None = None,
    ) -> Self:
        """Read the rotated and low-rank interventions that pyvene's `save` wrote.

        Each part of a subspace partition becomes a variable: `"0"`, `"1"` and so on. Where the
        interventions have separate sources, the number of the source comes first, as in `"1.0"`.

        Args:
            folder: The folder that pyvene wrote.
            token: As for a site, since pyvene does not save it. A dict gives one for the number
                of each intervention.
            head: The same, for the components whose names begin with `head_`.
            subspaces: The columns of each variable, in place of the saved partition: a slice or a
                list.
            model: The model that it was trained on. Some components need it to be found exactly.

        Returns:
            An alignment with a `Rotation` at each site.
        """
        identity = None if model is None else identity_of(model)
        architecture = None if model is None else model._network.architecture
        bases = pyvene.read(folder, token, head, subspaces, architecture)
        return cls(bases)._tied_to(identity, model)

    def _to_saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return saved_alignment.to_content(self.items())

    @classmethod
    def _from_saved(cls, content: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        return cls(saved_alignment.from_content(content, tensors))

    def _card_lines(self) -> list[str]:
        return [f"{basis!r} at {site}" for site, basis in self.items()]

    def _card_example(self) -> str:
        return f"model(base, loaded.swaps({{{self.variables[0]!r}: source}})).output"

    def __repr__(self) -> str:
        return f"Alignment({self._by_site})"
