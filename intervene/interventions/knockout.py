"""Attention knockout."""

from dataclasses import dataclass
from typing import Any, Self

from intervene.errors import InputError, SiteError
from intervene.interventions.edit import Edit
from intervene.sites import Site, selector_from_record, selector_to_record
from intervene.utils.indexing import Token, as_token


@dataclass(frozen=True, eq=False)
class Knockout(Edit):
    """Stop some tokens from attending to others, as if those keys were masked.

    If the answer suffers, information was flowing along those edges. The keys are masked before the
    softmax, so the other weights still add up to 1, and any edit or read of the weights sees that.
    A token that has no key left gets nothing from the head.

    Args:
        site: An `"attention_weights"` site. Its `token` and `head` say who may not attend.
        keys: The tokens that they may not attend to, in any form that `token` takes.
        rows: The rows to edit: a boolean mask `[batch]` or a list of indices. The default is all.
    """

    keys: Token

    def __post_init__(self) -> None:
        super().__post_init__()
        site = self.site
        if not site.component.endswith("attention_weights"):
            raise SiteError(f"A Knockout needs a site of 'attention_weights', not {site}.")
        if site.dims is not None or site.across != "each" or self.subspace is not None:
            raise InputError("A Knockout takes no dims, across or subspace. Choose with keys=.")
        object.__setattr__(self, "keys", as_token(self.keys, "keys"))

    @property
    def _summary(self) -> str:
        return f"Knockout of the keys {self.keys!r} at {self.site}"

    def _saved_values(self, names: tuple[str, ...]) -> dict[str, Any]:
        return {"keys": selector_to_record(self.keys)}

    @classmethod
    def _from_values(cls, site: Site, values: dict[str, Any], **options: Any) -> Self:
        return cls(site, selector_from_record(values["keys"]), **options)


Edit._SAVABLE["knockout"] = Knockout, ("keys",)
