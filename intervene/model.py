"""The wrapper through which a model is read and edited."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from intervene.architectures.network import Network
from intervene.architectures.sharding import drawing_alike, is_tensor_parallel
from intervene.errors import InputError, error_context
from intervene.hooks.alike import require_alike
from intervene.hooks.generation.context import editing, generate
from intervene.hooks.integrations.attaching import as_submodule
from intervene.hooks.module_sites import declared_sites, measured_sites
from intervene.hooks.run import run
from intervene.hooks.selection import joined
from intervene.inputs.text import continuation
from intervene.interventions.builtin import Swap
from intervene.interventions.edit import Edit, as_edits
from intervene.interventions.intervention import Edits, Intervention
from intervene.saving.identity import Identity
from intervene.sites import Site, require_site
from intervene.utils.activations import Activations


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """What a call of an `IntervenableModel` returns: the model's output, and the sites read.

    Attributes:
        output: Whatever the model returns.
        reads: For each name in `read=`, the activations: `[batch, tokens, width]`, or `[batch,
            width]` where there is no token axis. A row that selects fewer tokens than another ends
            in zeros.
        counts: For each name, how many of a row's tokens in `reads` are real: `[batch]`.
    """

    output: Any
    reads: dict[str, Tensor]
    counts: dict[str, Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class Generation(Result):
    """What `IntervenableModel.generate` returns: a `Result` that also has the new tokens.

    Its `output` is what the model's `generate` returns. Everything else has one row for each
    returned sequence.

    Attributes:
        tokens: The ids of the new tokens, without padding.
        texts: The text that the new tokens add to the prompt, with any leading space and without
            special tokens; `None` if there is no tokenizer.
    """

    tokens: list[list[int]]
    texts: list[str] | None


class IntervenableModel:
    """Runs any `nn.Module` while reading and editing its activations.

    A `Site` says where in the model, and an `Edit` says what to write there. The hooks that do this
    last for one call, so between calls the module is untouched.

    Args:
        net: The model. It is neither copied nor changed.
        tokenizer: A Hugging Face tokenizer. It is needed only for text inputs and text labels.
        processor: A Hugging Face processor, for images. It brings its own tokenizer. An image, an
            `(image, text)` pair or a conversation with images is then an input, as a text is.
        chat_options: Keywords for its chat template, such as `{"enable_thinking": False}`. They
            apply to every conversation.

    Example:
        Read a hidden layer, and then swap in one of its neurons from another input.

        >>> net = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Identity())
        >>> model = iv.IntervenableModel(net)
        >>> base, source = torch.tensor([[1.0, -2.0]]), torch.tensor([[3.0, 4.0]])
        >>> model(base, read={"hidden": iv.Site.module("0")}).reads["hidden"]
        tensor([[1., 0.]])
        >>> model(base, iv.Swap(iv.Site.module("0", dims=1), source)).output
        tensor([[1., 4.]])
    """

    def __init__(
        self,
        net: nn.Module,
        *,
        tokenizer: Any = None,
        processor: Any = None,
        chat_options: Mapping[str, Any] | None = None,
    ) -> None:
        if not isinstance(net, nn.Module):
            raise InputError(f"net must be a loaded torch.nn.Module, not {type(net).__name__}.")
        if tokenizer is not None and not callable(tokenizer):
            raise InputError(f"tokenizer must be a loaded one, not {type(tokenizer).__name__}.")
        if processor is not None and not callable(processor):
            raise InputError(f"processor must be a loaded one, not {type(processor).__name__}.")
        if hasattr(tokenizer, "image_processor"):
            raise InputError("tokenizer is a processor. Give it as processor=.")
        if tokenizer is None:
            tokenizer = getattr(processor, "tokenizer", None)
        self._network = Network(net, tokenizer, chat_options, processor)

    @property
    def net(self) -> nn.Module:
        """The wrapped module."""
        return self._network.given

    @property
    def tokenizer(self) -> Any:
        """The tokenizer, or `None`."""
        return self._network.collator.tokenizer

    @property
    def processor(self) -> Any:
        """The processor, or `None`."""
        return self._network.collator.processor

    def __call__(
        self,
        base: Any,
        edits: Edits = (),
        *,
        read: Mapping[str, Site] | None = None,
        forward_kwargs: Mapping[str, Any] | None = None,
    ) -> Result:
        """Run the model on `base`, in its present mode and with gradients if they are enabled.

        Args:
            base: A string, a pair of strings, a conversation, a list of those or of templated
                prompts, a mapping of keywords, a tensor `[batch, ...]`, a tuple of positional
                arguments, or an `iv.Batch` of any of these.
            edits: An edit, several, or an `iv.Intervention`. Those at one site apply in list order.
            read: Sites to read, by name. Reads see edited values.
            forward_kwargs: More keywords for the base run, such as `output_hidden_states`.

        Returns:
            The model's output, and the activations at each site in `read`.
        """
        listed = self._checked(edits)
        read = checked_reads(read)
        inputs = self._network.collator.prepare(base, forward_kwargs)
        output, activations = run(self._network, inputs, listed, list(read.values()), as_given=True)
        return Result(output=output, **_result_fields(read, activations))

    def generate(
        self,
        prompt: Any,
        edits: Edits = (),
        *,
        read: Mapping[str, Site] | None = None,
        **options: Any,
    ) -> Generation:
        """Call the model's own `generate`, with edits and reads.

        Positions are absolute, and negative ones count from the prompt's end. `None` and slices
        with no stop run on into the new tokens, so `slice(-1, None)` is the last prompt token
        onward. Each source runs once.

        Args:
            prompt: Any input that a call takes. Text is padded on the left.
            edits: An edit, several, or an `iv.Intervention`. Those at one site apply in list order.
            read: Sites to read, by name. Reads see edited values.
            options: Keywords for `generate`, such as `max_new_tokens` and `num_beams`, or for the
                chat template, such as `enable_thinking`.

        Returns:
            The output of `generate`, with the new tokens, their text and the reads.
        """
        listed = self._checked(edits)
        read = checked_reads(read)
        sites = list(read.values())
        with drawing_alike(self._network.net):  # all shards must sample the same tokens
            output, generated = generate(self._network, prompt, listed, sites, options)
        texts = None
        if self.tokenizer is not None:
            pairs = zip(generated.prompts, generated.new_tokens, strict=True)
            texts = [continuation(self.tokenizer, before, new) for before, new in pairs]
        reads = _result_fields(read, generated.activations)
        return Generation(output=output, tokens=generated.new_tokens, texts=texts, **reads)

    def editing(self, edits: Edits) -> AbstractContextManager[None]:
        """Apply `edits` to every call of the model itself, and of its `generate`, in a block.

        Use it where other code calls the model, such as a `pipeline` or a `Trainer`. The edits hold
        in the present thread alone. Within the block, a Hugging Face model counts the parameters
        of an `Intervention` or a learned edit among its own, so that a `Trainer` trains them.

        Args:
            edits: An edit, several, or an `iv.Intervention`. Each source runs once, on entry and
                without gradients.

        Returns:
            A context manager, for `with model.editing(edits):`.
        """
        is_one = isinstance(edits, Intervention) or not isinstance(edits, Iterable)
        entries: list[Any] = [edits] if is_one else list(cast(Iterable[Any], edits))
        checked = self._checked(entries)
        trainable = Intervention([entry for entry in entries if _is_to_train(entry)])
        return self._editing(checked, trainable)

    @contextlib.contextmanager
    def _editing(self, edits: tuple[Edit, ...], trainable: Intervention) -> Iterator[None]:
        with as_submodule(trainable, self._network.architecture), editing(self._network, edits):
            yield

    def tokens(self, inputs: Any, site: Site) -> list[list[str]]:
        """Show which tokens a site selects, without running the model.

        Args:
            inputs: Text or token ids, as a call takes them, or a list of templated prompts.
            site: Only its `token` and `stack` matter.

        Returns:
            For each row, the text of each selected token.
        """
        site = require_site(site, "site")
        prepared = self._network.collator.prepare(inputs)
        stream = self._network.architecture.locate(site).view.stream
        name = "decoder_input_ids" if stream == "decoder" else "input_ids"
        ids = prepared.kwargs.get(name, prepared.args[0] if prepared.args else None)
        if self.tokenizer is None or stream == "unmasked" or getattr(ids, "ndim", None) != 2:
            raise InputError(f"The tokens at {site} need a tokenizer, and text or {name} as input.")
        rows: Any = ids
        with error_context(site):
            columns, counts = prepared.layout.of(stream).select(site.token, rows.shape[1], None)
        return [
            [self.tokenizer.decode([row[column]]) for column in row_columns[:count]]
            for row, row_columns, count in zip(rows.tolist(), columns, counts, strict=True)
        ]

    def heads(self, site: Site) -> int:
        """Count the attention heads at a site, for example to loop over `head=`.

        Args:
            site: A named component that has heads, such as `"head_output"`, with its layer.

        Returns:
            The number of heads. Keys and values may have fewer than queries.
        """
        return self._network.architecture.heads(require_site(site, "site"))

    def _checked(self, edits: Edits) -> tuple[Edit, ...]:
        """`edits` as a tuple. Raises if one was saved for a model of another shape."""
        listed = as_edits(edits, "edits")
        # Edits that share one record of a model are checked once, by the first of them.
        first_edits = {id(edit._made_for): edit for edit in reversed(listed)}
        for edit in first_edits.values():
            if edit._made_for is not None:
                edit._made_for.require(self._identity, f"The edit at {edit.site}")
        for edit in listed:
            if isinstance(edit, Swap):
                self._checked(edit.source_edits)
        # Under FSDP2 alone, each process may have a batch of its own, with its own edits.
        if listed and is_tensor_parallel(self._network.net):
            require_alike(self._network.net, listed)
        return listed

    def sites(self, inputs: Any = None) -> dict[Site, int | None]:
        """List the sites at which this model can be read and edited.

        These are the named components, if the model has them. Otherwise they are the outputs of its
        submodules.

        Args:
            inputs: Any input that a call takes. The model then runs on it, and every submodule that
                is called is listed too, with its measured width.

        Returns:
            Each site with its width, which is `None` where only a run can tell.
        """
        named = self._network.architecture.named_sites()
        if inputs is None:
            return named or declared_sites(self._network.net)
        return {**named, **measured_sites(self._network, self._network.collator.prepare(inputs))}

    @property
    def _identity(self) -> Identity:
        return self._network.architecture.identity

    def __repr__(self) -> str:
        return f"IntervenableModel({type(self.net).__name__})"


def _is_to_train(entry: Edit | Intervention) -> bool:
    """Whether `editing` offers its parameters. It leaves alone those of a plain edit's basis."""
    return isinstance(entry, Intervention) or entry._has_own_forward


def checked_reads(read: Mapping[str, Site] | None) -> dict[str, Site]:
    """A user's `read=` as a dict. Raises unless it maps names to sites."""
    if read is None:
        return {}
    if not isinstance(read, Mapping):
        raise InputError("read must map names to sites, as in read={'h': site}.")
    return {name: require_site(site, f"read[{name!r}]") for name, site in read.items()}


def _result_fields(read: Mapping[str, Site], activations: list[Activations]) -> dict[str, Any]:
    reads, counts = {}, {}
    for (name, site), selected in zip(read.items(), activations, strict=True):
        reads[name], counts[name] = as_read(site, selected)
    return {"reads": reads, "counts": counts}


def as_read(site: Site, selected: Activations) -> tuple[Tensor, Tensor]:
    """What a user gets for a read of `site`: the values, and each row's number of tokens."""
    dtype = selected.values.dtype
    if site.across != "each":
        with error_context(site):
            is_mean = site.across == "mean"
            selected = selected.averaged() if is_mean else joined(selected, site.pad_to)
    values = selected.zero_filled().to(dtype)
    return values if selected.has_tokens else values[:, 0], torch.from_numpy(selected.counts)
