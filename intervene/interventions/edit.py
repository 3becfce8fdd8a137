"""What all edits share: a site, a subspace, rows, and saving."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Self, cast

import numpy as np
from torch import Tensor, nn

from intervene.errors import InputError, StorageError
from intervene.inputs.row_keys import RowKey
from intervene.interventions import saved_edits
from intervene.interventions.bases import Basis, Coordinates
from intervene.interventions.independence import Setting, require_independent
from intervene.interventions.saved_edits import SavedEdit
from intervene.saving.identity import Identity
from intervene.saving.pretrained import Pretrained
from intervene.sites import Site, require_site
from intervene.utils.activations import Activations, Bools, Ints
from intervene.utils.indexing import normalise, resolve, to_python

Rows = Tensor | Sequence[bool] | Sequence[int]


@dataclass(frozen=True, eq=False)
class Edit(Pretrained):
    """The base class of edits. An edit replaces features of the activations at one site.

    Pass edits to a model's call, as in `model(base, [iv.Zero(site)])`. Those at one site apply in
    list order. Use a subclass: `Swap`, `Set`, `Add`, `Zero`, `Mean`, `Noise`, `Apply`,
    `Knockout`, `LoReFT`, `DiReFT` or `SteeringVector`.

    For an edit of your own, write a subclass with a `forward`. Those of its attributes that are a
    `torch.nn.Parameter` or a `torch.nn.Module` are its parameters in an `Intervention`.

    Args:
        site: Where to edit.
        subspace: The coordinates to edit in: `basis[name]`, a whole basis, or any object with
            `encode` and `update`. The default is the site's neurons.
        rows: The rows to edit, as a boolean mask `[batch]` or a list of indices. The default is
            all. Other rows stay bit-identical.

    Example:
        >>> class Gain(iv.Edit):
        ...     def __init__(self, site, width):
        ...         super().__init__(site)
        ...         self.gain = torch.nn.Parameter(torch.full([width], 2.0))
        ...
        ...     def forward(self, features):
        ...         return features * self.gain
        >>> model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))
        >>> model(torch.ones(1, 2), Gain(iv.Site.module("0"), 2)).output.tolist()
        [[2.0, 2.0]]
    """

    site: Site
    _: KW_ONLY
    subspace: Coordinates | None = None
    rows: Rows | None = None
    _made_for: Identity | None = field(default=None, init=False, repr=False)
    # What multiplies the change that it makes: one number, or one for each row.
    _strength: Tensor | None = field(default=None, init=False, repr=False)
    _is_in_intervention: bool = field(default=False, init=False, repr=False)
    # Whether on a dataset, tokens with no end run on into the teacher-forced answer.
    _edits_answers: bool = field(default=False, init=False, repr=False)
    _setting: Setting = field(default="call", init=False, repr=False)

    _saved_kind: ClassVar[str] = "edit"
    # The edits that can be saved: for each saved name, the class and the fields to save.
    _SAVABLE: ClassVar[dict[str, tuple[type["Edit"], tuple[str, ...]]]] = {}

    def __post_init__(self) -> None:
        require_site(self.site, f"The first argument of {type(self).__name__}")
        if self.subspace is not None and not isinstance(self.subspace, Coordinates):
            raise InputError(
                f"subspace must be a basis or a part of one, such as rotation['X'], not "
                f"{type(self.subspace).__name__}. For a matrix, see iv.Rotation.from_matrix."
            )

    def forward(self, features: Tensor) -> Tensor:
        """Compute the new features. Override it for an edit of your own.

        It must treat each row and each token on its own: in `generate` it meets the prompt's tokens
        and then each new one. To mix tokens, give the site `across="concat"`. To check that, a part
        of a padded batch, or of a dataset's, runs through it again.

        Args:
            features: `[batch, tokens, size]`, or `[batch, size]` where there is no token axis. They
                have the device and dtype of the edit's parameters, if it has any. The positions
                past the end of a shorter row hold padding, and what is returned there is dropped.

        Returns:
            The new features, of the same shape.
        """
        raise InputError(
            f"{type(self).__name__} has no forward. Use an edit such as iv.Swap or iv.Add, or "
            "write a subclass of iv.Edit with forward(self, features)."
        )

    def _tied_to(self, identity: Identity | None) -> Self:
        """Record in place which model this edit was made for, so that a run can check it."""
        object.__setattr__(self, "_made_for", identity)
        return self

    def _with(self, **changes: Any) -> Self:
        """A copy with other values of some fields. It shares the parameters, and checks nothing."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    @property
    def _summary(self) -> str:
        rank = getattr(self, "rank", None)
        name = f"{type(self).__name__} of rank {rank}" if rank else type(self).__name__
        return f"{name} at {self.site}"

    @property
    def _has_own_forward(self) -> bool:
        return type(self).forward is not Edit.forward

    @property
    def _runs_users_code(self) -> bool:
        return self._has_own_forward and not self._is_tokenwise

    @property
    def _is_alike_in_all_rows(self) -> bool:
        """Whether equal tokens are known to stay equal under it, in any row and in training."""
        if self.site.across != "each" or self.subspace is not None:
            return False
        return self._is_tokenwise and (self._strength is None or not self._strength.ndim)

    @property
    def _is_tokenwise(self) -> bool:
        """Whether its new features are a fixed function of one token's. A user's may be random."""
        return False

    def _trainable_parts(self) -> dict[str, nn.Parameter | nn.Module]:
        """Its own parameters and modules, by name. Its basis is not among them."""
        parts = {
            name: value
            for name, value in vars(self).items()
            if isinstance(value, nn.Parameter | nn.Module)
        }
        if isinstance(self.subspace, Basis):
            del parts["subspace"]
        return parts

    def _depends_on_batch(self) -> str | None:
        """How its result depends on the batch that an input is in, if it does."""
        if self.rows is not None:
            return "has rows="
        if self._strength is not None and self._strength.ndim:
            return "has a strength for each row"
        return None

    def _to_saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return saved_edits.to_content([self._as_saved_edit()])

    @classmethod
    def _from_saved(cls, content: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        if "edits" not in content:
            content = saved_edits.upgrade_single_edit(content, tensors)
        (saved,) = saved_edits.from_content(content, tensors)
        edit = Edit._from_saved_edit(saved)
        if not isinstance(edit, cls):
            raise StorageError(f"The saved edit is {type(edit).__name__}, not {cls.__name__}.")
        return edit

    def _card_lines(self) -> list[str]:
        return [self._summary]

    def _card_example(self) -> str:
        return "model(base, [loaded]).output"

    def _as_saved_edit(self) -> SavedEdit:
        """All that is saved of it. It raises if it needs code or an input."""
        if self._info_key is not None:
            raise StorageError(
                f"This {type(self).__name__} cannot be saved, because it reads the examples' info. "
                "Save its basis in an iv.Alignment, and make the edit again in code."
            )
        for kind, (edit_class, names) in self._SAVABLE.items():
            if edit_class is type(self) and not self._holds_inputs:
                values = self._saved_values(names)
                if self._strength is not None:
                    values["strength"] = self._strength
                rows = None if self.rows is None else as_list(self.rows)
                return SavedEdit(kind, self.site, self.subspace, rows, values)
        if self._holds_inputs and not self._has_own_forward:
            fix = "Read the values that it writes, and save a Set of those."
        else:
            fix = "Keep the state_dict() of its iv.Intervention, and make the edit again in code."
        raise StorageError(
            f"This {type(self).__name__} cannot be saved, because it needs a source or code. {fix}"
        )

    @staticmethod
    def _from_saved_edit(saved: SavedEdit) -> "Edit":
        """The inverse of `_as_saved_edit`."""
        if saved.kind not in Edit._SAVABLE:
            raise StorageError(
                f"The kind of edit {saved.kind!r} is unknown. Upgrade intervene-torch."
            )
        edit_class, names = Edit._SAVABLE[saved.kind]
        values = {name: saved.values[name] for name in names}
        edit = edit_class._from_values(saved.site, values, subspace=saved.subspace, rows=saved.rows)
        return edit._with(_strength=saved.values.get("strength"))

    @property
    def _holds_inputs(self) -> bool:
        """Whether it runs the model on inputs of its own, which a save cannot hold."""
        return self._source() is not None

    def _saved_values(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    @classmethod
    def _from_values(cls, site: Site, values: dict[str, Any], **options: Any) -> Self:
        """The edit whose saved values those are."""
        return cls(site, **values, **options)

    def _source(self) -> tuple[Any, Site] | None:
        """The source input that this edit reads and the site to read it at, if it has one."""
        return None

    def _features(self, current: Activations, source: Activations | None) -> Tensor:
        """Compute the new features, broadcastable to `current.values`."""
        return self._by_forward(current)

    def _by_forward(self, current: Activations, *others: Tensor) -> Tensor:
        """What `forward` gives for the current features, and for any `others` of their shape."""
        weights: list[Tensor] = []
        for part in self._trainable_parts().values():
            weights += part.parameters() if isinstance(part, nn.Module) else [part]
        like = next((weight for weight in weights if weight.is_floating_point()), current.values)
        arguments = [tensor.to(like) for tensor in (current.values, *others)]
        features = self._by_function(self.forward, "forward", arguments, current)
        return features.to(current.values.device)

    def _by_function(
        self,
        function: Callable[..., object],
        name: str,
        arguments: list[Tensor],
        current: Activations,
    ) -> Tensor:
        """What a user's `function` gives for tensors like `current.values`, once it is checked."""

        def checked(*tensors: Tensor) -> Tensor:
            # They are copies, because the function may work in place.
            copies = [
                (tensor if current.has_tokens else tensor[:, 0]).clone() for tensor in tensors
            ]
            result = function(*copies)
            if not isinstance(result, Tensor) or result.shape != copies[0].shape:
                got = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
                raise InputError(f"{name} must return a tensor {list(copies[0].shape)}, not {got}.")
            return result.reshape(tensors[0].shape)

        result = checked(*arguments)
        if self._runs_users_code:
            require_independent(checked, arguments, result, current, self._setting)
        return result

    def _for_rows(self, keys: Callable[[], Sequence[RowKey]]) -> Self:
        """This edit for one batch. `keys` gives what each row's random numbers depend on."""
        return self

    def _for_examples(self, values_of: Callable[[str], Tensor]) -> Self:
        """This edit for some examples. `values_of` gives an entry of each one's `info`."""
        return self

    @property
    def _info_key(self) -> str | None:
        """The key of the examples' `info` that it reads, if any."""
        return None

    def _for_part(self, token_indices: Ints) -> Self:
        """This edit for one forward pass of `generate`: the prompt, or one new token.

        `token_indices` `[batch, tokens]` has the index of each token of this pass among all the
        tokens that the site selects.
        """
        return self

    def _only_in(self, rows: Bools) -> Self:
        """This edit in those of its rows that the mask `rows` also has."""
        asked = self._row_mask(len(rows))
        return self._with(rows=rows if asked is None else rows & asked)

    def _row_mask(self, size: int) -> Bools | None:
        """`rows` as a mask over a batch of `size` rows."""
        if self.rows is None:
            return None
        array: object = self.rows
        if isinstance(array, np.ndarray) and (array.dtype, array.shape) == (bool, (size,)):
            return array
        rows = as_list(self.rows)
        if rows and all(isinstance(row, bool) for row in rows):
            if len(rows) != size:
                raise InputError(f"rows has {len(rows)} entries, but the batch has {size} rows.")
            return np.array(rows)
        mask = np.zeros(size, dtype=bool)
        if not rows:
            return mask
        indices = normalise(rows, "rows", InputError)
        if hasattr(self.rows, "dtype") and len(rows) == size and set(rows) <= {0, 1}:
            raise InputError(
                f"rows={rows} could be a mask or indices. Use .bool() for a mask, or .tolist()."
            )
        try:
            mask[list(resolve(indices, size))] = True
        except IndexError as error:
            raise InputError(
                f"rows: {error} in a batch of {size}. For a mask, use booleans."
            ) from None
        return mask


def as_edits(value: object, argument: str) -> tuple[Edit, ...]:
    """The edits in one edit or intervention, or in several. `argument` names them in an error."""
    is_one = hasattr(value, "_for_a_call") or not isinstance(value, Iterable)
    items = [value] if is_one else cast(Iterable[Any], value)
    edits: list[Edit] = []
    for item in items:
        if hasattr(item, "_for_a_call"):  # This module cannot import `Intervention`.
            edits += item._for_a_call()
        elif isinstance(item, Edit):
            edits.append(item)
        else:
            raise InputError(
                f"{argument} must hold edits such as iv.Swap(site, source), or be an iv.Alignment "
                "or an iv.Intervention, such as fit.alignment or fit.intervention; not "
                f"{item!r:.80}."
            )
    return tuple(edits)


def as_list(rows: Any) -> list[Any]:
    """`rows` as a list of Python values."""
    items = to_python(rows)
    if not isinstance(items, list | tuple | range):
        raise InputError(f"rows must be a boolean mask or a list of row indices, not {rows!r}.")
    return [to_python(item) for item in items]
