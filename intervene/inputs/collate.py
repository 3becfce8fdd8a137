"""Turning any accepted form of input into the arguments of one model."""

import inspect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from intervene.errors import InputError, error_context
from intervene.inputs.arguments import (
    TOKEN_INPUTS,
    by_name,
    has_hf_config,
    has_token_inputs,
    parameters_of,
    with_changes,
)
from intervene.inputs.batch import as_batch, is_search, spans_by_row
from intervene.inputs.conversations import Chat, rendered, template_reads
from intervene.inputs.image_batches import add_images, image_token_of, with_image_spans
from intervene.inputs.images.features import ImageFeatures
from intervene.inputs.images.reading import GivenImage, is_image, opened_for
from intervene.inputs.layout import Inputs, Layout, Spans, is_packed, layout_of, with_prompts
from intervene.inputs.processing import ChatProcessor
from intervene.inputs.text import Text, is_text, tokenise
from intervene.inputs.tokens import TokenRow, pad, with_common_fields
from intervene.inputs.unmasked import inferred_masks
from intervene.utils.activations import Bools, Ints, on_device
from intervene.utils.warn import warn


@dataclass(eq=False, repr=False)
class Collator:
    """Tokenises and pads inputs into the arguments of `net`.

    Attributes:
        max_tokens: The longest row that the model can take, if it has a limit.
        context: The longest row that the model was made for. It may run on longer ones.
        continues_text: Whether the model predicts what follows its input.
        decoder_start: The tokens that an encoder-decoder's decoder starts from, for a text input.
        chat_options: Keywords for the tokenizer's chat template.
        processor: What makes tensors of images, if there is one.
    """

    net: nn.Module
    tokenizer: Any
    max_tokens: int | None
    context: int | None
    continues_text: bool
    decoder_start: tuple[int, ...]
    chat_options: Mapping[str, Any]
    processor: Any = None

    def __getstate__(self) -> dict[str, Any]:
        # A signature's parameters cannot be pickled. A copy looks them up again.
        remade = "parameters", "_chat_processor"
        return {name: value for name, value in vars(self).items() if name not in remade}

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        """The parameters of the model's `forward`."""
        return parameters_of(self.net)

    @cached_property
    def _chat_processor(self) -> ChatProcessor | None:
        image_token = image_token_of(self.net)
        if image_token is None or not hasattr(self.processor, "image_processor"):
            return None
        return ChatProcessor(self.processor, image_token)

    @property
    def takes_token_ids(self) -> bool:
        """Whether the model's first argument is `input_ids`."""
        return next(iter(self.parameters), None) == "input_ids"

    @property
    def device(self) -> torch.device:
        """Where the inputs that the library builds belong."""
        for module in self.net.modules():
            # Offloaded weights report `meta`; accelerate's hook knows where they run.
            hook = getattr(module, "_hf_hook", None)
            if (device := getattr(hook, "execution_device", None)) is not None:
                return torch.device(device)
            for parameter in module.parameters(recurse=False):
                if not parameter.is_meta:
                    return parameter.device
        return next((buffer.device for buffer in self.net.buffers()), torch.device("cpu"))

    def accepts(self, keyword: str) -> bool:
        """Whether `forward` can be called with `keyword`."""
        return keyword in self.parameters or any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values()
        )

    def prepare(
        self, inputs: Any, extra: Mapping[str, Any] | None = None, *, generating: bool = False
    ) -> Inputs:
        """The arguments for a user's input. `extra` adds keywords."""
        if isinstance(inputs, Inputs):
            return inputs
        batch = as_batch(inputs)
        extra, chat_options = dict(extra or {}), dict(self.chat_options)
        if generating:
            for name in filter(self._is_chat_option, list(extra)):
                chat_options[name] = extra.pop(name)
        value = batch.inputs
        if images := self._images_alone(value):
            value = self._pixels(images)
        value = rendered(self._writer, chat_options, value)
        if chat_options != self.chat_options and not _is_chat(value):
            raise InputError(f"{', '.join(chat_options)} is for conversations, and not for text.")
        texts = [value] if is_text(value) else value
        if isinstance(texts, list) and texts and all(map(is_text, texts)):
            spans = spans_by_row(batch.spans, len(texts))
            rows = self.rows_of(texts, spans, _row_name)
            self.require_fit(rows, _row_name)
            self.warn_past_context(max(map(len, rows)))
            decoder = layout_of(len(rows), extra, None).decoder
            if generating or decoder is not None:
                padded = self._padded(rows, self.device, left=generating and not self.decoder_start)
                layout = replace(padded.layout, decoder=decoder)
                padded = replace(padded, layout=self._with_prompts(layout, extra))
            else:
                padded = self.from_tokens(rows)
            return replace(padded, kwargs=_merge(padded.kwargs, extra))

        args: tuple[Any, ...] = ()
        if isinstance(value, Mapping):
            extra = _merge(value, extra)
        elif isinstance(value, Tensor | tuple):
            args = value if isinstance(value, tuple) else (value,)
        else:
            raise InputError(
                "An input is a string, a (first, second) pair of strings, an image, a non-empty "
                "list of those, a conversation, a mapping, a tensor, a tuple or an iv.Batch, "
                f"not {value!r:.80}."
            )
        named = by_name(self.parameters, args, extra)
        self._require_batch_axis(named)
        size = batch_size(named, args)
        by_row = index_spans(spans_by_row(batch.spans, size)) if batch.spans else None
        if generating:  # `generate` takes other arguments than `forward`, and sees to its own mask
            layout = with_image_spans(self.net, layout_of(size, named, by_row), named)
            prepared = Inputs(args, extra, layout)
        else:
            prepared = self.from_tensors(args, extra, size, by_row)
        if named.get("position_ids") is None:  # with them, a row may pack several texts
            self.warn_past_context(prepared.layout.longest)
        return prepared

    def with_text(self, value: Any, who: str = "the conversation") -> Any:
        """One input, with a conversation written out, and an image alone as tensors."""
        if images := self._images_alone(value):
            return {name: tensor[0] for name, tensor in self._pixels(images).items()}
        return rendered(self._writer, self.chat_options, value, who)

    def rows_of(
        self, texts: Sequence[Text], spans: Sequence[Mapping[str, Any]], who: Callable[[int], str]
    ) -> list[TokenRow]:
        """The tokens of each text or rendered conversation, with any images."""
        by_processor = self._chat_processor
        if by_processor is None or not isinstance(texts[0], Chat):
            return tokenise(self.tokenizer, texts, spans, who, is_prompt=self.continues_text)
        searches = [{name: x for name, x in row.items() if is_search(x)} for row in spans]
        as_texts = tokenise(self.tokenizer, texts, searches, who, is_prompt=True)
        rows = []
        for index, (chat, as_text) in enumerate(zip(texts, as_texts, strict=True)):
            with error_context(who(index)):
                row = by_processor.row(cast(Chat, chat), as_text)
            indices = {name: x for name, x in spans[index].items() if not is_search(x)}
            rows.append(replace(row, spans={**row.spans, **indices}))
        return with_common_fields(rows)

    @property
    def _writer(self) -> Any:
        """Whose chat template writes a conversation out."""
        return self.processor if self._chat_processor else self.tokenizer

    def _images_alone(self, value: Any) -> list[GivenImage]:
        """The images that `value` is, for a model that takes no text with them."""
        images = value if isinstance(value, list) else [value]
        takes_no_text = self.processor is not None and self._chat_processor is None
        return images if takes_no_text and all(map(is_image, images)) else []

    def _pixels(self, images: Sequence[GivenImage]) -> dict[str, Tensor]:
        pictures = [opened_for(self.processor, image) for image in images]
        output = self.processor(images=pictures, return_tensors="pt")
        return {name: x.to(self.device) for name, x in output.items() if isinstance(x, Tensor)}

    def _is_chat_option(self, name: str) -> bool:
        """Whether a keyword of `generate` is meant for the chat template."""
        config = getattr(self.net, "generation_config", None)
        is_the_models = name in self.parameters or hasattr(config, name) or name == "tokenizer"
        return not is_the_models and template_reads(self._writer, name)

    def from_tensors(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        size: int,
        spans: Sequence[Spans] | None,
        *,
        inner: nn.Module | None = None,
        labels: Tensor | None = None,
    ) -> Inputs:
        """Arguments that reach the model as they are, but for what it needs to find their padding.

        Args:
            inner: The model inside `net` that the arguments are for, if they are not for `net`.
            labels: Labels that belong to the input, but are not among the arguments.
        """
        if inner is None:
            self._require_pad_token(size)
        parameters = self.parameters if inner is None else parameters_of(inner)
        named = by_name(parameters, args, kwargs)
        # An inner decoder is given no mask, because its start token is often the pad token.
        changes = {} if inner and self.decoder_start else self.padding_arguments(named)
        named |= changes
        if labels is not None:
            named["labels"] = labels
        args, kwargs = with_changes(parameters, args, kwargs, changes)
        are_tokens = has_token_inputs(named)
        if are_tokens and self.parameters and not self.accepts("attention_mask"):
            kwargs.pop("attention_mask", None)
        layout = with_image_spans(self.net, layout_of(size, named, spans), named)
        layout = self._with_prompts(layout, named)
        return Inputs(args, kwargs, layout, are_tokens)

    def padding_arguments(self, named: Mapping[str, Any]) -> dict[str, Tensor]:
        """A mask for padded ids that lack one, and ids with the pad token that the model needs."""
        ids, mask = named.get("input_ids"), named.get("attention_mask")
        if not isinstance(ids, Tensor) or ids.ndim != 2:
            return {}
        changes = {}
        if mask is None and self._declared_pad_ids() and named.get("position_ids") is None:
            has_no_cache = layout_of(len(ids), named, None).problem is None
            masks = self.inferred_masks(list(ids.cpu().numpy())) if has_no_cache else None
            if masks:
                mask = on_device(np.array(masks), ids.device).long()
                changes["attention_mask"] = mask
        if isinstance(mask, Tensor) and mask.shape == ids.shape:
            if not self.continues_text and self._config_pad_id() is not None:
                # RoBERTa and GPT-2's classifier look for this id, whatever the mask says.
                cannot_pad = ids != self.pad_id
            else:
                cannot_pad = ids >= (self.vocabulary_size or math.inf)
            to_replace = cannot_pad & (mask.to(ids.device) == 0)
            if to_replace.any():
                changes["input_ids"] = ids.masked_fill(to_replace, self.pad_id)
        return changes

    def inferred_masks(self, rows: Sequence[Ints]) -> list[Bools] | None:
        """A mask for each row of ids that have none, or `None` if none of them is padded."""
        config = getattr(self.net, "config", None)
        owners = (self.tokenizer, config, getattr(config, "text_config", None))
        real_ids: set[int] = set()
        for owner, role in itertools.product(owners, ("bos", "eos", "unk", "sep", "cls", "mask")):
            if (ids := getattr(owner, f"{role}_token_id", None)) is not None:
                real_ids.update(np.ravel(ids).tolist())
        pad_ids = set(self._declared_pad_ids())
        if self.tokenizer is not None:  # the config's pad id may be an ordinary word of it
            real_ids |= pad_ids - {getattr(self.tokenizer, "pad_token_id", None)}
        return inferred_masks(rows, pad_ids, real_ids)

    def _with_prompts(self, layout: Layout, named: Mapping[str, Any]) -> Layout:
        """`layout`, with the prompts that labels among the arguments mark."""
        if (labels := named.get("labels")) is None:
            return layout
        if self.decoder_start and layout.decoder is not None:
            decoder = with_prompts(layout.decoder, labels, len(self.decoder_start))
            return replace(layout, decoder=decoder)
        if not self.continues_text:
            return layout
        if is_packed(layout, named.get("position_ids")):
            problem = "a row packs several texts, each with its own prompt. Give each text a row"
            return replace(layout, problem=problem)
        return with_prompts(layout, labels)

    def from_tokens(
        self,
        rows: Sequence[TokenRow],
        starts: Ints | None = None,
        *,
        length: int | None = None,
        device: torch.device | None = None,
        features: ImageFeatures | None = None,
    ) -> Inputs:
        """A right-padded batch of `rows`, each from its entry of `starts` onward.

        By default it is as long as the longest row, and on the model's device. With `features`,
        those stand for the pixels of any images.
        """
        device = device or self.device
        inputs = self._padded(rows, device, features, starts=starts, length=length)
        start = self.decoder_start
        if not start:
            return inputs
        answers = [TokenRow({"input_ids": start + row.answer}, len(start), {}) for row in rows]
        tensors, decoder = pad(answers, self.pad_id, device)
        decoder_kwargs = {f"decoder_{name}": tensor for name, tensor in tensors.items()}
        kwargs = {**inputs.kwargs, **decoder_kwargs}
        return Inputs(inputs.args, kwargs, replace(inputs.layout, decoder=decoder))

    def _padded(
        self,
        rows: Sequence[TokenRow],
        device: torch.device,
        features: ImageFeatures | None = None,
        **padding: Any,
    ) -> Inputs:
        self._require_pad_token(len(rows))
        kwargs, layout = pad(rows, self.pad_id, device, **padding)
        inputs = Inputs(*self.as_arguments(kwargs), layout)
        if not any(row.images for row in rows):
            return inputs
        return add_images(self.net, inputs, rows, padding.get("starts"), self.device, features)

    def as_arguments(
        self, tensors: Mapping[str, Tensor]
    ) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        """The tensors of some rows of tokens, in the form that the model's `forward` takes."""
        unused = [name for name in ("attention_mask", "token_type_ids") if not self.accepts(name)]
        kwargs = {name: tensor for name, tensor in tensors.items() if name not in unused}
        args = () if self.accepts("input_ids") else (kwargs.pop("input_ids"),)
        return args, kwargs

    def require_fit(self, rows: Sequence[TokenRow], who: Callable[[int], str]) -> None:
        """Raise if a row is too long for the model to run."""
        for index, row in enumerate(rows):
            if self.max_tokens is not None and len(row) > self.max_tokens:
                raise InputError(
                    f"{who(index)} has {len(row)} tokens, and the model takes at most "
                    f"{self.max_tokens}. Shorten it."
                )

    def warn_past_context(self, length: int) -> None:
        """Warn if a row of `length` tokens is longer than the model was made for."""
        if self.context is not None and length > self.context:
            warn(
                f"A sequence is longer than the model's context of {self.context} tokens "
                "(max_position_embeddings). Shorten it, unless the model's RoPE scaling is meant "
                "for such lengths."
            )

    def _require_batch_axis(self, named: Mapping[str, Any]) -> None:
        if not has_hf_config(self.net):
            return  # a user's own module may take one token a row
        for name, axes in (("input_ids", 2), ("decoder_input_ids", 2), ("inputs_embeds", 3)):
            value = named.get(name)
            if isinstance(value, Tensor) and value.ndim < axes:
                raise InputError(
                    f"{name} has shape {list(value.shape)}, with no batch axis. For one prompt, "
                    f"pass {name}[None], and likewise for its attention_mask."
                )

    def _require_pad_token(self, rows: int) -> None:
        """Raise if the model needs its config's pad token to find each row's end, and has none."""
        net: Any = self.net
        if (
            rows > 1
            and type(net).__name__.endswith("ForSequenceClassification")
            and hasattr(net, "score")
            and self._config_pad_id() is None
        ):
            raise InputError(
                f"{type(net).__name__} needs a pad token to find the end of each row in a batch, "
                "and its config has none. Set net.config.get_text_config().pad_token_id to the id "
                "that it was trained with, which is often tokenizer.eos_token_id."
            )

    def _config_pad_id(self) -> int | None:
        config = getattr(self.net, "config", None)
        text_config = getattr(config, "text_config", None)
        ids = (getattr(owner, "pad_token_id", None) for owner in (text_config, config))
        return next((pad_id for pad_id in ids if isinstance(pad_id, int)), None)

    def _declared_pad_ids(self) -> list[int]:
        # The config's id comes first: RoBERTa's positions and GPT-2's classifier look for it.
        ids = (self._config_pad_id(), getattr(self.tokenizer, "pad_token_id", None))
        return [pad_id for pad_id in ids if isinstance(pad_id, int) and pad_id >= 0]

    @property
    def vocabulary_size(self) -> int | None:
        """How many token ids the model has embeddings for, if that can be told."""
        net: Any = self.net
        try:
            tables = [net.get_input_embeddings()]
        except (AttributeError, NotImplementedError):
            tables = [module for module in net.modules() if isinstance(module, nn.Embedding)]
        return max((getattr(table, "num_embeddings", 0) for table in tables), default=0) or None

    @property
    def pad_id(self) -> int:
        """The id to pad with. A pad token that was added to the tokenizer alone will not do."""
        ids = [*self._declared_pad_ids(), getattr(self.tokenizer, "eos_token_id", None)]
        size = self.vocabulary_size or math.inf
        return next((token for token in ids if isinstance(token, int) and token < size), 0)


def _is_chat(value: Any) -> bool:
    return isinstance(value[0] if isinstance(value, list) else value, Chat)


def _row_name(row: int) -> str:
    return f"row {row}"


def index_spans(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """`rows` of spans, which must all be token indices, because there is no text to search."""
    for row in rows:
        for name, entry in row.items():
            if is_search(entry):
                raise InputError(
                    f"Span {name!r} is a substring, but the input is not text. Give token indices."
                )
    return rows


def _merge(kwargs: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    if repeated := kwargs.keys() & extra.keys():
        raise InputError(f"{min(repeated)!r} is both in the input and in forward_kwargs.")
    return {**kwargs, **extra}


def batch_size(named: Mapping[str, Any], args: tuple[Any, ...]) -> int:
    """The number of rows in a model's arguments: that of the token ids, or of the first tensor."""
    token_inputs = [named.get(name) for name in TOKEN_INPUTS]
    for leaf in tree_leaves([*token_inputs, *named.values(), *args]):
        if isinstance(leaf, Tensor) and leaf.ndim:
            if not len(leaf):
                raise InputError("The input has no rows.")
            return len(leaf)
    raise InputError(
        "The input holds no tensor with a batch axis. Give several texts as a list, a "
        "tokenizer's output with return_tensors='pt', and an image with a text as (image, text), "
        "where the image is Pillow's or a Path."
    )
