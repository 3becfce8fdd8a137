"""How well a sparse autoencoder fits the user's own model, at the site where it is used."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Unpack

import torch
from torch import Tensor

from intervene.architectures import HookPoint
from intervene.architectures.network import Network, network_of
from intervene.data import encoding
from intervene.data.examples import Example
from intervene.data.unbatched import as_examples
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig, RunOptions
from intervene.execution.executor import Executor, without_labels
from intervene.hooks.core import Hook
from intervene.hooks.selection import select
from intervene.inputs import Layout
from intervene.inputs.tables import TokenTable, has_images
from intervene.interventions.bases.autoencoders.basis import LEAST_EXPLAINED, SparseAutoencoder
from intervene.metrics import METRICS
from intervene.model import IntervenableModel
from intervene.results.base import AnalysisResult
from intervene.results.calls import recorded
from intervene.results.flags import Flag, Flags
from intervene.results.tables import Table
from intervene.sites import Location, Site, require_site
from intervene.utils.warn import warn

_PROMPT = 2  # a text's tokens after these are predicted
_LOSS = METRICS["cross_entropy"]


@dataclass(frozen=True, eq=False, kw_only=True)
class AutoencoderCheck(AnalysisResult):
    """What `check_autoencoder` gives.

    Attributes:
        site: Where it was checked.
        tokens: The number of activations behind the first two figures.
        variance_explained: 1 less the squared error's share of the activations' variance.
        active: The mean number of active features.
        loss: The model's own cross-entropy, or `None` if there was nothing to predict.
        reconstructed_loss: The same, with the autoencoder's output in place of the activations.
        ablated_loss: The same, with zeros there.
    """

    metric: str = "variance_explained"
    site: Site
    tokens: int
    variance_explained: float
    active: float
    loss: float | None
    reconstructed_loss: float | None
    ablated_loss: float | None

    @property
    def loss_recovered(self) -> float | None:
        """The loss on a scale from 0 with zeros to 1 with no edit. `None` if zeros do no harm."""
        if self.loss is None or self.reconstructed_loss is None or self.ablated_loss is None:
            return None
        harm = self.ablated_loss - self.loss
        return (self.ablated_loss - self.reconstructed_loss) / harm if harm > 0 else None

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """One row, with the attributes. Its `value` is the variance explained."""
        names = "variance_explained loss_recovered active loss reconstructed_loss ablated_loss"
        row = {name: getattr(self, name) for name in names.split()}
        return [row | {"value": self.variance_explained, "low": None, "high": None}]

    @cached_property
    def flags(self) -> Flags:
        """A warning in plain words, if it explains under half of the variance."""
        if not self.variance_explained < LEAST_EXPLAINED:
            return Flags()
        text = (
            f"The autoencoder explains {self.variance_explained:.0%} of the variance at "
            f"{self.site}. Check that it is for this model and site, and its scale= and centred=."
        )
        return Flags([Flag(text, "poor_reconstruction")])

    def _summary(self) -> list[str]:
        text = (
            f"On {self.tokens:,} activations at {self.site}, the autoencoder explains "
            f"{self.variance_explained:.1%} of the variance, with {self.active:.3g} active "
            "features."
        )
        if self.loss_recovered is not None:
            text += f" It recovers {self.loss_recovered:.1%} of the loss."
        return [text]

    def _table(self) -> Table:
        if self.loss is None:
            return Table((), [])
        return Table.of(self.rows, ["loss", "reconstructed_loss", "ablated_loss"])

    def _notes(self) -> list[str]:
        return []


@recorded
def check_autoencoder(
    model: IntervenableModel,
    sae: SparseAutoencoder,
    inputs: Any,
    *,
    site: Site | None = None,
    batch_size: int = 32,
    **options: Unpack[RunOptions],
) -> AutoencoderCheck:
    """See whether an autoencoder fits your model, so that a wrong site or scale shows.

    In a causal language model, the loss is that of each next token of the inputs. The first token
    is left alone there, since it is unlike the others, and the last is only predicted. In another
    model, the loss is that of the examples' labels, if they have any.

    Args:
        model: The wrapped model.
        sae: The autoencoder or transcoder.
        inputs: A list of texts or other inputs, or of `iv.Example`.
        site: The default is `sae.site`. All of its tokens are checked.
        batch_size: The most inputs in one pass.
        **options: The run options: `replay`, `cache`, `budget` and `progress`.

    Returns:
        The variance explained and the loss recovered. A poor fit is flagged, and is a warning.
    """
    config = ExecutionConfig.of(check_autoencoder, options, batch_size)
    require_autoencoder(sae, "sae")
    if site is None and sae.site is None:
        raise InputError("This autoencoder does not say where it was trained. Give site=.")
    site = require_site(site or sae.site, "site")
    network = network_of(model)
    return check_on(network, sae, as_examples(network, inputs), site, config)


def require_autoencoder(value: object, what: str) -> None:
    """Raise unless `value`, which `what` names, is a `SparseAutoencoder`."""
    if not isinstance(value, SparseAutoencoder):
        raise InputError(
            f"{what} must be an iv.SparseAutoencoder, not a {type(value).__name__}. Wrap another "
            "library's object in iv.SparseAutoencoder(...)."
        )


def check_on(
    network: Network,
    sae: SparseAutoencoder,
    examples: list[Example],
    site: Site,
    config: ExecutionConfig,
) -> AutoencoderCheck:
    """`check_autoencoder`, for checked arguments."""
    site = replace(site, token=None, across="each", pad_to=None)
    checked, has_loss = site, all(example.label is not None for example in examples)
    if texts := _as_texts_to_predict(network, examples):
        examples, checked, has_loss = texts, replace(site, token=slice(1, None)), True
    elif not has_loss:
        examples = without_labels(example.base for example in examples)
    point, tally = network.architecture.locate(site), _Tally(sae)
    losses = torch.zeros(3, dtype=torch.float64)
    with Executor.open(
        network,
        {"inputs": examples},
        [(Location(checked),)],
        config,
        [_LOSS] if has_loss else [],
        cache_activations=False,
        with_sources=False,
    ) as executor:
        indices = executor.data.splits["inputs"]
        # The logits of every token are held, with their softmax.
        token_bytes = 12 * getattr(network.architecture.language_head, "out_features", 0)
        for _, batch in executor.hooked_batches(indices, "checking", token_bytes):
            at_site = partial(_replaced, checked, point, batch.base.layout, tally)
            reconstructed, ablated = (Hook(point, partial(at_site, x)) for x in (False, True))
            if not has_loss:
                batch.read([reconstructed], batch.base)
                continue
            for place, hooks in enumerate([[], [reconstructed], [ablated]]):
                losses[place] += batch.total_loss(batch.logits(hooks), _LOSS).item()
        means = [None] * 3
        if has_loss:
            means = (losses / _LOSS._terms_in_loss(executor.batch(indices))).tolist()
    result = AutoencoderCheck(
        site=site,
        tokens=tally.count,
        variance_explained=tally.variance_explained,
        active=tally.active / tally.count,
        loss=means[0],
        reconstructed_loss=means[1],
        ablated_loss=means[2],
    )
    for flag in result.flags:
        warn(flag)
    return result


def _as_texts_to_predict(network: Network, examples: list[Example]) -> list[Example]:
    """For a causal language model, examples whose answers are the rest of each distinct base."""
    if not network.architecture.continues_text:
        return []
    bases = without_labels(example.base for example in examples)
    table = encoding.build(network, [], {"inputs": bases}).table
    if not isinstance(table, TokenTable) or has_images(table):
        return []
    texts = [row.fields["input_ids"][: row.length] for row in table.rows]
    return [
        Example(torch.tensor(ids[:_PROMPT]), label=list(ids[_PROMPT:]))
        for ids in texts
        if len(ids) > _PROMPT
    ]


class _Tally:
    """The sums behind the variance explained."""

    def __init__(self, sae: SparseAutoencoder) -> None:
        self.sae = sae
        self.count = 0
        self.active = 0
        self._error = self._squares = 0.0
        self._total = torch.zeros((), dtype=torch.float64)

    def add(self, x: Tensor, reconstructed: Tensor) -> None:
        """Count some activations `[tokens, width]`."""
        coder = self.sae.sae
        target = coder.output_of(x).cpu().double()
        self.count += len(x)
        self.active += sum(
            int(coder.encode(rows).count_nonzero()) for rows in self.sae._in_parts(x)
        )
        self._error += float((reconstructed.cpu().double() - target).square().sum())
        self._squares += float(target.square().sum())
        self._total = self._total + target.sum(0)

    @property
    def variance_explained(self) -> float:
        variance = self._squares - float(self._total.square().sum()) / self.count
        return 1 - self._error / variance if variance > 0 else math.nan


def _replaced(
    site: Site, point: HookPoint, layout: Layout, tally: _Tally, by_zeros: bool, activation: Tensor
) -> Tensor:
    """`activation`, with the autoencoder's output or else zeros at `site`."""
    selection = select(activation, site, point.view, layout, None, with_answers=True)
    current = selection.read()
    if by_zeros:
        return selection.write(torch.zeros_like(current.values))
    output = current.with_values(tally.sae.reconstruct(current.values))
    tally.add(current.real_tokens(), output.real_tokens())
    read_only = current.values[..., : -output.values.shape[2]]  # a transcoder's input
    return selection.write(torch.cat([read_only, output.values.to(read_only)], dim=2))
