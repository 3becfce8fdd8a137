"""Finding the positions of a model's output that predict the labels."""

from torch import Tensor

from intervene.architectures import Architecture
from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError, error_context
from intervene.execution.batching.uploads import Indices, Uploads
from intervene.inputs import Layout
from intervene.inputs.tables import TokenTable
from intervene.utils.activations import length_mask, on_device


class LabelPositions:
    """Where each label token of `batch` is predicted, in a pass whose tokens lie as in `layout`."""

    def __init__(
        self, architecture: Architecture, batch: ExampleBatch, layout: Layout, uploads: Uploads
    ) -> None:
        self._uploads = uploads
        self._batch = batch
        self._layout = layout.of(architecture.output_stream)
        self._indices: dict[int, Indices] = {}
        # A module that is not from transformers and gives class scores for each token is taken to
        # be a language model too.
        is_plain = not architecture.is_from_transformers and batch.data.labels.are_classes
        self._predicts_tokens = (
            is_plain or architecture.language_head is not None or batch.data.mask_tokens is not None
        )
        if self._predicts_tokens and self._layout.length and not self._layout.problem:
            # Queue the positions now, so that they are sent with the pass's other indices.
            self._index(self._layout.length)

    def index(self, hidden: Tensor) -> Tensor:
        """The positions in `hidden` `[rows, tokens, ...]`, with its first two axes flattened."""
        return self._index(hidden.shape[1]).on(hidden.device)

    def select(self, logits: Tensor) -> Tensor:
        """The model's `logits`, with one row for each label token."""
        batch, layout = self._batch, self._layout
        data = batch.data
        if logits.shape[:1] != (len(batch),):
            raise InputError(
                f"The model gave logits {list(logits.shape)} for {len(batch)} inputs. Each "
                "example's input must be unbatched, and the output must have the batch first."
            )
        if logits.ndim == 3 and self._predicts_tokens:
            return logits.flatten(0, 1).index_select(0, self.index(logits))
        if len(batch.owners) > len(batch):
            raise InputError(
                "An answer of several tokens needs logits [batch, tokens, vocabulary], but the "
                f"model gave {list(logits.shape)}."
            )
        is_by_token = logits.ndim == 3 and logits.shape[1] == layout.length
        if is_by_token and isinstance(data.table, TokenTable) and layout.is_padded:
            # What a model gives at padding means nothing, and differs from path to path.
            is_real = length_mask(data.lengths[data.bases[batch.indices]], logits.shape[1])
            return logits.masked_fill(~on_device(is_real, logits.device)[..., None], 0)
        return logits

    def _index(self, length: int) -> Indices:
        if length not in self._indices:
            _, owners, steps = self._batch.data.labels.take(self._batch.indices)
            with error_context("The logits"):
                columns, _ = self._layout.select(-1, length, None)
            masks = self._batch.data.mask_tokens
            if masks is None:
                last_tokens = columns[:, 0]
                tokens = last_tokens[owners] + steps
            else:
                tokens = masks.take(self._batch.indices)[0].numpy()
            positions = owners * length + tokens
            self._indices[length] = self._uploads.add(positions)
        return self._indices[length]
