"""A model bundled with its architecture and its collator, for internal use."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import nn

from intervene.architectures import Architecture
from intervene.architectures.offloading import is_offloaded
from intervene.architectures.padding import Padding, is_harmless
from intervene.architectures.sharding import is_fsdp, require_no_pipeline
from intervene.inputs.collate import Collator
from intervene.inputs.conversations import checked_options
from intervene.saving.identity import Identity, identity_of


class Network:
    """A module, with the `Architecture` that finds its sites and the `Collator` for its inputs.

    Attributes:
        given: The module as the user gave it. Only a direct call of `IntervenableModel` runs this.
        net: The same module without torch.compile or DDP wrappers.
    """

    def __init__(
        self,
        net: nn.Module,
        tokenizer: Any,
        chat_options: Mapping[str, Any] | None = None,
        processor: Any = None,
    ) -> None:
        require_no_pipeline(net)
        architecture = Architecture(net)
        self.architecture = architecture
        self.given = net
        self.net = architecture.net
        self.collator = Collator(
            architecture.core,
            tokenizer,
            max_tokens=architecture.max_tokens,
            context=architecture.context,
            continues_text=architecture.continues_text,
            decoder_start=architecture.decoder_start,
            chat_options=checked_options(processor or tokenizer, chat_options),
            processor=processor,
        )
        self._is_harmless: dict[tuple[Padding, bool], bool] = {}

    @property
    def fetches_weights(self) -> bool:
        """Whether each pass loads or gathers the blocks' weights, so that few passes are best."""
        return is_offloaded(self.net) or is_fsdp(self.net)

    def ignores_padding(
        self, length: int = 0, padding: Padding = "right", *, with_positions: bool = False
    ) -> bool:
        """Whether a row of token ids gives what it gives alone, when it is padded and masked.

        The first such question runs the model on a tiny batch. If the answer is no, only rows of
        one length may share a pass.

        Args:
            length: The padded length. Past some length, dynamic rotary angles depend on it.
            padding: Where the padding lies.
            with_positions: Whether the model is given `position_ids` that skip the padding.
        """
        if length > self.architecture.static_rope_length:
            return False
        if (known := self._known_to_ignore(padding, with_positions)) is not None:
            return known
        key = (padding, with_positions)
        if key not in self._is_harmless:
            self._is_harmless[key] = is_harmless(self.architecture, self.collator, *key)
        return self._is_harmless[key]

    def _known_to_ignore(self, padding: Padding, with_positions: bool) -> bool | None:
        """The answer for the commonest models, which spares them the tiny batch."""
        architecture = self.architecture
        if not architecture.is_stock_padding_invariant:
            return None
        if architecture.classifies and self.collator.pad_id != self.collator._config_pad_id():
            return None  # A classifier may look for its config's pad token.
        if padding == "right" and not with_positions:
            return True
        if not architecture.continues_text or architecture.counts_positions_from_ids:
            return None
        return with_positions or architecture.max_tokens is None


class Wrapper(Protocol):
    """The type of an `IntervenableModel`, for the lower layers that cannot import it."""

    _network: Network

    @property
    def _identity(self) -> Identity: ...


def network_of(model: Wrapper) -> Network:
    """The network in `model`, which must be an `IntervenableModel`."""
    identity_of(model)
    return model._network
