"""`save_pretrained`, `from_pretrained` and `push_to_hub`, for everything that a user can save."""

import os
from functools import partial
from typing import Any, ClassVar, Self

from torch import Tensor

from intervene.saving import archive, hub
from intervene.saving.identity import Identified, Identity, identity_of


class Pretrained:
    """A mixin that saves an object to a folder or to the Hugging Face Hub, and loads it again.

    It has no constructor, so it suits a plain class, a frozen dataclass and an `nn.Module` alike.
    A subclass gives:

    - `_saved_kind`: its name in the manifest and in messages, such as `"circuit"`. The generated
      card loads it with the class of that name, as in `iv.Circuit.from_pretrained`.
    - `_made_for`: an attribute with the `Identity` of the model that it was made for, or `None`.
    - `_to_saved` and `_from_saved`: the object as JSON data and tensors, and back.
    - `_card_lines` and `_card_example`: what its model card says, and how the card uses it.

    It may also override `_require_sites`, to check more of a model than its shape.
    """

    _saved_kind: ClassVar[str]
    _made_for: Identity | None

    def save_pretrained(
        self, path: str | os.PathLike[str], *, model: Identified | None = None
    ) -> None:
        """Save it to a folder, as JSON and safetensors.

        A save holds no code and no inputs, so an edit or a basis that needs either is refused.

        Args:
            path: The folder. An earlier save in it is replaced atomically.
            model: The `IntervenableModel` to record, so that the loaded copy refuses a model of
                another shape. Whatever was trained or found on a model already knows that model.
        """
        identity = self._made_for if model is None else identity_of(model)
        content, tensors = self._to_saved()
        archive.write(path, archive.Archive(self._saved_kind, content, tensors, identity))

    def push_to_hub(
        self,
        repo_id: str,
        *,
        model: Identified | None = None,
        private: bool | None = None,
        revision: str | None = None,
        token: str | None = None,
    ) -> str:
        """Upload what `save_pretrained` writes to the Hugging Face Hub, with a model card.

        Args:
            repo_id: The repository, such as `"name/gpt2-slot"`. It is made if it does not exist.
            model: As for `save_pretrained`.
            private: Whether a new repository is private; the default is the account's setting.
                `True` refuses a repository that is already public.
            revision: The branch, which is made if it does not exist, or a pull request such as
                `"refs/pr/1"`.
            token: A Hub access token. The default is that of `hf auth login`.

        Returns:
            The id of the new commit.
        """
        return self._push(repo_id, model, private, revision, token)

    @classmethod
    def from_pretrained(
        cls,
        path: str | os.PathLike[str],
        *,
        model: Identified | None = None,
        revision: str | None = None,
        token: str | None = None,
    ) -> Self:
        """Load what `save_pretrained` or `push_to_hub` wrote.

        Args:
            path: A folder, or a repository id on the Hugging Face Hub.
            model: An `IntervenableModel` to check at once against the model that the save records.
                Without it, that check happens on use.
            revision: A branch, tag or commit on the Hub.
            token: A Hub token for a private repository. The default is that of `hf auth login`.

        Returns:
            The saved object, on the CPU. `Edit.from_pretrained` loads an edit of any class.
        """
        with archive.read(hub.folder_of(path, revision, token), cls._saved_kind) as saved:
            loaded = cls._from_saved(saved.content, saved.tensors)
        if model is not None:
            actual = identity_of(model)
            if saved.model is not None:
                saved.model.require(actual, f"This {cls._saved_kind}")
            loaded._require_sites(model)
        object.__setattr__(loaded, "_made_for", saved.model)  # an edit is a frozen dataclass
        return loaded

    def _push(
        self,
        repo_id: str,
        model: Identified | None,
        private: bool | None,
        revision: str | None,
        token: str | None,
        audit: hub.AuditLike | None = None,
    ) -> str:
        card = hub.Card(self._saved_kind, self._card_lines(), self._card_example(), audit)
        save = partial(self.save_pretrained, model=model)
        return hub.push(repo_id, save, card, private, revision, token)

    def _to_saved(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The JSON data and the tensors to save."""
        raise NotImplementedError

    @classmethod
    def _from_saved(cls, content: dict[str, Any], tensors: dict[str, Tensor]) -> Self:
        """The inverse of `_to_saved`. An error such as a `KeyError` is reported as a bad save."""
        raise NotImplementedError

    def _card_lines(self) -> list[str]:
        """The lines of plain text that describe it on its model card."""
        raise NotImplementedError

    def _card_example(self) -> str:
        """The last line of the card's example, which has the variables `model` and `loaded`."""
        raise NotImplementedError

    def _require_sites(self, model: Any) -> None:
        """Raise if the `IntervenableModel` lacks a site that it needs. The default checks none."""
