"""Interventions: sets of edits, perhaps with parameters, that are evaluated or trained as one."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor, nn

from intervene.architectures.network import Wrapper
from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.interventions import saved_edits
from intervene.interventions.bases.basis import Coordinates, split
from intervene.interventions.builtin import SourceOf, Swap
from intervene.interventions.edit import Edit, as_edits
from intervene.interventions.formats import pyreft
from intervene.saving.identity import Identity, identity_of
from intervene.saving.pretrained import Pretrained
from intervene.sites import AnyLocation, CrossLocation, Location, Locations, Site, require_site
from intervene.utils.activations import Ints


class Intervention(Pretrained, nn.Module):
    """Edits with their parameters, as one module that can be trained, evaluated and saved.

    It goes wherever edits do: to a call of the model, `generate`, `editing` and `evaluate`.
    `iv.train` trains it. Its parameters are those of its edits and of their bases. Modules in
    its edits start in evaluation mode.

    Args:
        edits: Edits, or other interventions, whose edits it takes. They are not copied. Those at
            one site apply in order.

    Example:
        >>> model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))
        >>> push = iv.Intervention([iv.Add(iv.Site.module("0"), torch.tensor([1.0, 2.0]))])
        >>> model(torch.zeros(2, 2), push.scaled([1, 3])).output
        tensor([[1., 2.],
                [3., 6.]])
    """

    _saved_kind = "intervention"

    def __init__(self, edits: "Edits" = ()) -> None:
        super().__init__()
        self._edits = as_edits(edits, "edits")
        bases = dict.fromkeys(split(edit.subspace)[0] for edit in self._edits)
        self._distinct_bases = [basis for basis in bases if basis is not None]
        self._bases = nn.ModuleList(self._distinct_bases)
        self._weights = _weights_of(self._edits)
        self._locations: Locations = tuple(dict.fromkeys(map(location_of, self._edits)))
        by_id = {id(edit._made_for): edit._made_for for edit in self._edits if edit._made_for}
        models = list(by_id.values())
        self._made_for: Identity | None = models[0] if models else None
        for later_model in models[1:]:
            later_model.require(models[0], "One of these edits, unlike the first,")

    @property
    def edits(self) -> tuple[Edit, ...]:
        """Its edits, in order."""
        return self._edits

    @property
    def locations(self) -> Locations:
        """Each site that it edits, with the variable whose source it reads there."""
        return self._locations

    @property
    def sites(self) -> tuple[Site, ...]:
        """The sites that it edits, in the order given."""
        return tuple(dict.fromkeys(location.site for location in self._locations))

    def scaled(self, strength: float | Sequence[float] | Tensor) -> "Intervention":
        """Make each edit change its activation more, or less.

        Args:
            strength: What multiplies each edit's change: 0 is no edit, 1 is the edit as it is, and
                a negative one reverses it. A list has one for each row of the batch.

        Returns:
            An intervention that shares this one's parameters.
        """
        try:
            factor = strength if isinstance(strength, Tensor) else torch.tensor(strength).double()
        except (TypeError, ValueError, RuntimeError):
            factor = torch.tensor(torch.nan)
        if factor.ndim > 1 or not factor.isfinite().all():
            raise InputError(f"strength must be a number, or one for each row: {strength!r:.60}")
        return Intervention(
            edit._with(_strength=factor if edit._strength is None else factor * edit._strength)
            for edit in self._for_a_call()
        )

    @staticmethod
    def per_row(interventions: "Sequence[Edits | None]") -> "Intervention":
        """Give each row of one batch an intervention of its own.

        Args:
            interventions: An entry for each row: an intervention, edits, or `None` for no edit.

        Returns:
            An intervention for a batch of that many rows, which shares their parameters.
        """
        if not isinstance(interventions, list | tuple) or not interventions:
            raise InputError("per_row takes a list, with an intervention or None for each row.")
        edits = []
        distinct = {id(entry): entry for entry in interventions if entry is not None}
        for chosen in distinct.values():
            rows = [entry is chosen for entry in interventions]
            for edit in as_edits(chosen, "Each entry of per_row"):
                if edit.rows is not None:
                    raise InputError(f"The edit at {edit.site} already has rows= of its own.")
                edits.append(edit._with(rows=rows))
        return Intervention(edits)

    @staticmethod
    def from_pyreft(
        folder: str | os.PathLike[str], *, token: Any, model: Wrapper | None = None
    ) -> "Intervention":
        """Read the LoReFT and DiReFT interventions that pyreft's `save` wrote.

        Only tensors are read from its files, so no pickled code runs. pyreft does not save an
        `act_fn`, and its default, none, is assumed.

        Args:
            folder: The folder that pyreft wrote.
            token: Where it was trained, which pyreft does not save: its `positions`, such as
                `"f7+l7"`, or anything that a site takes. If each layer has two interventions, the
                first half get the first tokens and the rest the last. A dict gives one for the
                number of each intervention.
            model: The model that it was trained on, to check it against and to record.

        Returns:
            The intervention.
        """
        identity = None if model is None else identity_of(model)
        edits = pyreft.read(folder, token, None if model is None else model._network.architecture)
        return Intervention(edits)._tied_to(identity, model)

    def _to_saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return saved_edits.to_content(edit._as_saved_edit() for edit in self._edits)

    @classmethod
    def _from_saved(cls, content: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        saved = saved_edits.from_content(content, tensors)
        return cls([Edit._from_saved_edit(edit) for edit in saved])

    def _card_lines(self) -> list[str]:
        return [edit._summary for edit in self._edits]

    def _card_example(self) -> str:
        return "model(base, loaded).output"

    def _tied_to(self, identity: Identity | None, model: Wrapper | None) -> Self:
        """Record in place which model this was made for, and check `model` if it is given."""
        self._made_for = identity
        if model is not None:
            self._require_compatible(model)
        return self

    def _require_compatible(self, model: Wrapper) -> None:
        """Raise unless `model` has the recorded shape and all of the sites."""
        actual = identity_of(model)
        if self._made_for is not None:
            self._made_for.require(actual, f"This {type(self).__name__.lower()}")
        self._require_sites(model)

    def _require_sites(self, model: Wrapper) -> None:
        for site in self.sites:
            model._network.architecture.locate(site)

    def _for_a_call(self) -> tuple[Edit, ...]:
        """The edits, each of which knows the model that this was made for."""
        if self._made_for is None:
            return self._edits
        return tuple(edit._with(_made_for=self._made_for) for edit in self._edits)

    def _for_batch(self, batch: ExampleBatch) -> Sequence[Edit]:
        """The edits for some examples of a dataset. A subclass may make others for each batch."""
        # Joined tokens are edited as one vector, which must not hold the answer that is scored.
        return [
            edit
            if variable_of(edit) or edit.site.across == "concat"
            else edit._with(_edits_answers=True)
            for edit in self._edits
        ]

    @property
    def _has_soft_form(self) -> bool:
        """Whether training uses a soft form of it, which becomes the real one only at the end."""
        return any(basis._has_soft_form for basis in self._distinct_bases)

    def _anneal(self, progress: float | None, step: int = 0) -> None:
        """Take the form for a step of training, or with no `progress` the real one."""
        for basis in self._distinct_bases:
            basis._anneal(progress, step)
        self._weights.train(progress is not None)  # for dropout in a user's edit

    def _add_penalty_gradient(self) -> None:
        """Add the gradient of any penalty to those of a step's loss."""
        for basis in self._distinct_bases:
            basis._add_penalty_gradient()

    def __repr__(self) -> str:
        return f"Intervention([{', '.join(edit._summary for edit in self._edits)}])"


Edits: TypeAlias = Edit | Intervention | Iterable[Edit | Intervention]


def _weights_of(edits: Sequence[Edit]) -> nn.Module:
    """A module with the edits' own parameters and modules, each once, named like `0_weight`."""
    holder = nn.Module()
    seen: set[int] = set()
    for edit in edits:
        # Only an edit's first intervention sets its mode, so that `scaled` leaves the user's alone.
        if not edit._is_in_intervention:
            object.__setattr__(edit, "_is_in_intervention", True)
            for part in edit._trainable_parts().values():
                if isinstance(part, nn.Module):
                    part.eval()
    for index, edit in enumerate(edits):
        for name, part in edit._trainable_parts().items():
            if id(part) not in seen:
                seen.add(id(part))
                setattr(holder, f"{index}_{name}", part)
    return holder


def for_a_dataset(edits: object, argument: str) -> Intervention:
    """A user's intervention or edits, provided that they treat every example alike."""
    if isinstance(edits, Intervention):
        intervention = edits
    else:
        intervention = Intervention(as_edits(edits, argument))
    for edit in intervention.edits:
        if reason := edit._depends_on_batch():
            raise InputError(
                f"The edit at {edit.site} {reason}, so it cannot be used on a dataset, which runs "
                "in batches of its own. Use it in a call of the model."
            )
    return intervention


class OnPrompts(Intervention):
    """Edits only the tokens that a swap at the same site would: never those of an answer."""

    def _for_batch(self, batch: ExampleBatch) -> Sequence[Edit]:
        return self._edits


class PerExample(Intervention):
    """Gives each example of one batch an intervention of its own.

    Args:
        choices: For each example, its place in `interventions`. `None` there makes no edit.
    """

    def __init__(self, interventions: Sequence[Intervention | None], choices: Ints) -> None:
        super().__init__()
        self._chosen = {
            place: intervention
            for place, intervention in enumerate(interventions)
            if intervention is not None
        }
        locations: list[AnyLocation] = []
        for intervention in self._chosen.values():
            locations += intervention.locations
        self._locations = tuple(dict.fromkeys(locations))
        self._choices = choices

    def _for_batch(self, batch: ExampleBatch) -> Sequence[Edit]:
        edits = []
        for place, intervention in self._chosen.items():
            rows = self._choices[batch.positions] == place
            if rows.any():
                edits += [edit._only_in(rows) for edit in intervention._for_batch(batch)]
        return edits


def swaps(subspaces: Mapping[Any, Coordinates | None]) -> Intervention:
    """Swaps from each example's sources, in the given subspaces. `None` is the whole site."""
    return Intervention(
        Swap(site, SourceOf(str(variable)), subspace=subspace)
        for (site, variable), subspace in subspaces.items()
    )


def location_of(edit: Edit) -> AnyLocation:
    """Where `edit` acts, and what it reads of an example."""
    variable, source_site = variable_of(edit), getattr(edit, "source_site", None)
    if variable is None or source_site in (None, edit.site):
        return Location(edit.site, variable)
    return CrossLocation(edit.site, variable, require_site(source_site, "source_site"))


def variable_of(edit: Edit) -> str | None:
    """The variable whose source `edit` reads, if it reads an example's."""
    source = getattr(edit, "source", None)
    return source.variable if isinstance(source, SourceOf) else None
