"""The features of a sparse autoencoder or a transcoder, as a basis."""

import copy
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Self

import torch
from torch import Tensor, nn

from intervene.errors import InputError, SiteError
from intervene.interventions.bases.autoencoders import files
from intervene.interventions.bases.autoencoders.dictionary import Dictionary, Form
from intervene.interventions.bases.autoencoders.objects import Wrapped, adopt, tensor_like
from intervene.interventions.bases.basis import Basis, Coordinates, Record
from intervene.interventions.bases.coordinates import no_autocast, require_width
from intervene.interventions.bases.neurons import Neurons
from intervene.interventions.bases.records import cannot_save
from intervene.sites import Site, require_site, site_from_record, site_to_record
from intervene.utils.warn import warn

Groups = Mapping[str, int | slice | Sequence[int]]
LEAST_EXPLAINED = 0.5  # an autoencoder that explains less of the variance is likely misplaced
_VALUES_AT_ONCE = 2**23  # of all the features of some tokens


class SparseAutoencoder(Basis):
    """Named groups of the features of a trained sparse autoencoder (SAE) or transcoder.

    An edit adds the decoded change to the activation, so the reconstruction error is kept. This
    basis has nothing to train. `patch_features` ranks its features, and a `Mask` learns a choice.

    Args:
        sae: An object from SAELens or sparsify, or any module with `encode` and `decode`. It is
            copied. To be saved, one of your own must be a ReLU, JumpReLU or top-k autoencoder with
            the usual names for its weights.
        subspaces: As for `Neurons`, over the features. The default is `{"features": all}`.
        width: The width of the site. It is needed only if the weights do not show it.

    Attributes:
        site: Where it was trained, or `None` if that is not known.
    """

    _saved_name = "autoencoder"
    _is_nonlinear = True

    def __init__(
        self, sae: nn.Module, subspaces: Groups | None = None, *, width: int | None = None
    ) -> None:
        site = None
        if not isinstance(sae, Dictionary):
            sae, site = _frozen_copy(sae, width)
        if any(weight.isnan().any() for weight in sae.buffers()):
            raise InputError("This autoencoder has NaN in its weights. Load it again.")
        subspaces = {"features": slice(None)} if subspaces is None else subspaces
        super().__init__(sae.width, subspaces)
        self.sae: Dictionary | Wrapped = sae
        self.site: Site | None = site
        self.groups = Neurons(sae.count, subspaces)
        self._sizes = self.groups.sizes
        self._checks_next_edit = False

    @classmethod
    def from_pretrained(
        cls,
        path: str | os.PathLike[str],
        subspaces: Groups | None = None,
        *,
        subfolder: str | None = None,
        site: Site | None = None,
        scale: float | None = None,
        centred: bool | None = None,
        revision: str | None = None,
        token: str | None = None,
    ) -> Self:
        """Read what SAELens, sparsify, Gemma Scope or dictionary_learning published.

        None of those packages is needed, and no code from the files is run. If `scale` or `centred`
        is needed and is not in the files, an error asks for it.

        Args:
            path: A folder, or a repository on the Hub.
            subspaces: As for `Neurons`, over the features. The default is `{"features": all}`.
            subfolder: Which one, if there are several. Only that one is downloaded.
            site: Where it was trained, in place of what the files say.
            scale: The factor by which the activations were multiplied in training.
            centred: Whether each activation's mean over the width was removed in training.
            revision: A branch, tag or commit on the Hub.
            token: A Hub access token. The default is that of `hf auth login`.

        Returns:
            The autoencoder. `iv.check_autoencoder` says how well it fits your model.
        """
        if site is not None:
            require_site(site, "site")
        if scale is not None and not (isinstance(scale, int | float) and 0 < scale < math.inf):
            raise InputError(f"scale must be a positive number, not {scale!r:.60}.")
        if not isinstance(centred, bool | None):
            raise InputError(f"centred must be True or False, not {centred!r:.60}.")
        file, name = files.find(path, subfolder, revision, token)
        dictionary, site = files.read(file, name, site, scale, centred)
        basis = cls(dictionary, subspaces)
        basis.site, basis._checks_next_edit = site, True
        return basis

    def select(self, subspaces: Groups) -> Self:
        """Name other groups of the features.

        Args:
            subspaces: As for `Neurons`, such as `{"X": [12, 407]}`.

        Returns:
            A basis that shares this one's weights.
        """
        return self._with_groups(Neurons(self.sae.count, subspaces))

    def reconstruct(self, x: Tensor) -> Tensor:
        """Compute the autoencoder's own output, from all of its features.

        Args:
            x: Activations at its site, `[..., width]`.

        Returns:
            Its estimate of them. A transcoder gives its estimate of the output alone.
        """
        output = torch.cat([self.sae.reconstruct(rows) for rows in self._in_parts(x)])
        return output.view(*x.shape[:-1], self.sae.output_width).to(x.device)

    def _in_parts(self, x: Tensor) -> Sequence[Tensor]:
        """The rows of `x`, in parts that are small enough for all their features to be held."""
        sae = self.sae
        if isinstance(sae, Dictionary) and sae.form.transcodes and x.shape[-1] != sae.width:
            raise SiteError(
                f"This transcoder reads {sae.input_width} values and writes {sae.output_width}, "
                f"but the site has {x.shape[-1]} in all. Use a site that has both, such as "
                "iv.Site('mlp_input->mlp_output', layer=...)."
            )
        require_width(x, self.width)
        return self._split(x)

    def _split(self, values: Tensor) -> Sequence[Tensor]:
        rows = values.flatten(0, -2) if values.ndim > 1 else values[None]
        return torch.split(
            rows.to(tensor_like(self.sae)), max(1, _VALUES_AT_ONCE // self.sae.count)
        )

    def _check_once(self, x: Tensor) -> None:
        """At the first edit, warn if the activations are not those that it was trained on."""
        self._checks_next_edit = False
        rows = self._in_parts(x.detach())[0]
        target = self.sae.output_of(rows)
        errors = (self.sae.reconstruct(rows) - target).square().sum(1)
        # The median passes over first tokens and padding, which many autoencoders never saw.
        missed = float((errors / target.square().sum(1)).nanmedian())
        if missed > 1 - LEAST_EXPLAINED:
            warn(
                f"This autoencoder's squared error is {missed:.0%} of the activations that it is "
                "editing, so its site, its scale or the model may be wrong. See "
                "iv.check_autoencoder."
            )

    def _with_groups(self, groups: Neurons) -> Self:
        other = copy.copy(self)  # a shallow copy shares the autoencoder's weights
        other._modules = dict(self._modules)
        other.groups, other._sizes = groups, groups.sizes
        return other

    def _bind(self) -> Mapping[str | None, Coordinates]:
        indices = self.groups.indices
        together = [index for group in indices.values() for index in group]
        device = tensor_like(self.sae).device
        return {
            name: _Features(self, torch.tensor(group, dtype=torch.long, device=device))
            for name, group in [*indices.items(), (None, together)]
        }

    def _random_control(self, seed: int) -> Basis:
        return self._with_groups(self.groups._random_control(seed))

    def _to_record(self, key: str, tensors: dict[str, Tensor]) -> Record:
        if not isinstance(self.sae, Dictionary):
            raise cannot_save(self.sae.module)
        weights = self.sae.named_buffers(remove_duplicate=False)
        tensors |= {f"{key}.{name}": weight for name, weight in weights}
        form = asdict(self.sae.form)
        return {
            "weights": key,
            "top": form.pop("top"),
            "form": form,
            "site": self.site and site_to_record(self.site),
            "subspaces": list(self.groups.indices.items()),
        }

    @classmethod
    def _from_record(cls, record: Record, tensors: dict[str, Tensor]) -> Self:
        keys = {name: f"{record['weights']}.{name}" for name in Dictionary.TENSORS}
        weights = {name: tensors.pop(key) for name, key in keys.items() if key in tensors}
        # Formats 1 and 2 have no form and no site.
        form = Form(top=record["top"], **record.get("form", {}))
        basis = cls(Dictionary(form, **weights), dict(record["subspaces"]))
        basis.site = record.get("site") and site_from_record(record["site"])
        return basis


def _frozen_copy(sae: nn.Module, width: int | None) -> tuple[Dictionary | Wrapped, Site | None]:
    """A user's module in the form that the basis uses, and its site if it names one."""
    if not isinstance(sae, nn.Module) or not (hasattr(sae, "encode") and hasattr(sae, "decode")):
        raise InputError(
            f"sae must be a module with encode and decode, not {sae!r:.80}. For files, use "
            "iv.SparseAutoencoder.from_pretrained."
        )
    frozen, name = copy.deepcopy(sae).eval().requires_grad_(False), type(sae).__name__
    if any(weight.isnan().any() for weight in (*frozen.parameters(), *frozen.buffers())):
        raise InputError(f"This {name} has NaN in its weights. Load it again.")
    with torch.no_grad():
        adopted, site = adopt(frozen, width)
    if isinstance(adopted, Wrapped):
        warn(f"This {name} is of no known form, so it works but cannot be saved.")
    elif width not in (None, adopted.width, adopted.input_width):
        raise InputError(f"width is {width}, but the weights have {adopted.input_width}.")
    return adopted, site


@dataclass(frozen=True)
class _Features:
    """The coordinates that are an autoencoder's features at `index`."""

    basis: SparseAutoencoder
    index: Tensor

    def encode(self, x: Tensor) -> Tensor:
        with no_autocast(x.device):
            parts = [self.basis.sae.encode(rows, self.index) for rows in self.basis._in_parts(x)]
        return torch.cat(parts).view(*x.shape[:-1], len(self.index)).to(x.device)

    def update(self, x: Tensor, features: Tensor) -> Tensor:
        basis, index = self.basis, self.index
        if basis._checks_next_edit:
            basis._check_once(x)
        wanted = basis._split(features.expand(*x.shape[:-1], len(index)))
        with no_autocast(x.device):
            changes = [
                basis.sae.change(rows, basis.sae.encode(rows, index), new, index)
                for rows, new in zip(basis._in_parts(x), wanted, strict=True)
            ]
        return (x + torch.cat(changes).view(x.shape).to(x.device)).to(x.dtype)
