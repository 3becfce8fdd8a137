"""Edits that hold while other code calls the model: its own `generate`, or anything in a block."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from intervene.architectures.network import Network
from intervene.architectures.padding import IS_PROBING
from intervene.architectures.rope import reset_rope
from intervene.errors import InputError
from intervene.hooks.core import Hook, HookedPass, prepared, prepared_layout, temporarily_set
from intervene.hooks.generation.prompts import padded_prompts
from intervene.hooks.generation.stopping import StopConditions
from intervene.hooks.generation.tracker import GenerationRecord, GenerationTracker
from intervene.hooks.integrations.compilation import uncompiled
from intervene.hooks.integrations.trainer_labels import labels_kept_back
from intervene.hooks.monkeypatch import overridden, without_overrides
from intervene.hooks.padding import Remedy, remedied, remedy_for
from intervene.hooks.run import edit_hooks, row_masks, run_sources
from intervene.inputs import Inputs, Layout
from intervene.inputs.arguments import by_name, has_token_inputs, parameters_of
from intervene.inputs.collate import batch_size
from intervene.interventions.edit import Edit
from intervene.sites import Site
from intervene.utils.warn import warn

# These options of `generate` rewind the sequence, or run other passes between its steps.
_UNSUPPORTED_OPTIONS = (
    "assistant_model",
    "assistant_early_exit",
    "prompt_lookup_num_tokens",
    "use_mtp",
    "custom_generate",
    "dola_layers",
    "penalty_alpha",
    "token_healing",
)
_NO_CACHE = {"use_cache": False, "cache_implementation": None, "prefill_chunk_size": None}
_CONTEXTS: ContextVar[tuple["_EditContext", ...]] = ContextVar("intervene_contexts", default=())
# Those contexts whose hooks are in place for a call that is under way.
_CALLING: ContextVar[tuple["_EditContext", ...]] = ContextVar("intervene_calling", default=())


class Prefilled(NamedTuple):
    """A `cache` for the first `columns` of left-padded prompts, and what the model calls it."""

    keyword: str
    cache: Any
    columns: int


def generate(
    network: Network,
    prompt: Any,
    edits: Sequence[Edit],
    reads: Sequence[Site],
    options: Mapping[str, Any],
    *,
    prefilled: Prefilled | None = None,
    may_end_early: bool = False,
) -> tuple[Any, GenerationRecord]:
    """Call the model's `generate` with `edits`. Returns its output, and the tokens and reads.

    Args:
        prefilled: What has been run already. No edit or read may lie there.
        may_end_early: Whether to count the rows that end before an `iv.New`, and not raise.
    """
    net: Any = network.net
    if network.architecture.language_head is None:
        raise InputError(f"{type(network.architecture.core).__name__} cannot generate.")
    if _option(options, network.architecture.core.generation_config, "stop_strings"):
        options = {"tokenizer": network.collator.tokenizer, **options}
        if options["tokenizer"] is None:
            raise InputError("stop_strings needs iv.IntervenableModel(net, tokenizer=tok).")
    inputs = network.collator.prepare(prompt, options, generating=True)
    layout = inputs.layout
    context = _EditContext(network, edits, layout.size)
    with context.installed():
        return context.generate(
            net.generate, inputs.args, inputs.kwargs, reads, layout, prefilled, may_end_early
        )


@contextlib.contextmanager
def editing(network: Network, edits: Sequence[Edit]) -> Iterator[None]:
    """Apply `edits` to each call of the model in this thread, within the block."""
    context = _EditContext(network, edits, None)
    core = network.architecture.core

    def generate_with_edits(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return context.generate(original, args, kwargs)[0]

    overrides = {core: generate_with_edits} if hasattr(core, "generate") else {}
    with (
        context.installed(),
        overridden(overrides, "generate", context.is_active),
        overridden({core: _refuse_replicas}, "_replicate_for_data_parallel", context.is_active),
    ):
        yield
    if edits and context.other_thread_calls:
        warn(
            f"{context.other_thread_calls} calls of the model ran in other threads, where the "
            "edits did not apply. Enter model.editing in the thread that calls the model."
        )


def _refuse_replicas(original: Callable[[], nn.Module]) -> nn.Module:
    raise InputError(
        "nn.DataParallel runs copies of the model in other threads, which the edits do not reach. "
        "A Trainer uses it when one process sees several GPUs. Start a process for each GPU with "
        "torchrun, or set CUDA_VISIBLE_DEVICES to one."
    )


class _EditContext:
    """Edits that are hooked in afresh at each outermost call of the model or of an inner model.

    The sources run once, on construction. `size` is the batch size, if it is known by then.
    """

    def __init__(self, network: Network, edits: Sequence[Edit], size: int | None) -> None:
        self.network = network
        self.edits = edits
        masks = [None] * len(edits) if size is None else row_masks(edits, size)
        with torch.no_grad():
            self.sources, self.guards = run_sources(network, edits, size, masks)
        self.points = [network.architecture.locate(edit.site) for edit in edits]
        self.other_thread_calls = 0
        self._tracker: GenerationTracker | None = None
        self._remedy: Remedy | None = None  # for the padding of the prompts in `generate`

    def is_active(self) -> bool:
        """Whether the edits hold here."""
        return self in _CONTEXTS.get()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Listen for calls of the model within the block."""
        root = self.network.net
        core = self.network.architecture.core
        # PEFT and users call inner models directly, as `generate` does an encoder.
        models = [
            module
            for module in root.modules()
            if module is root or hasattr(type(module), "main_input_name")
        ]
        with contextlib.ExitStack() as stack:
            stack.enter_context(temporarily_set(_CONTEXTS, (*_CONTEXTS.get(), self)))
            if self.edits:
                stack.enter_context(uncompiled())
            # This hook also shows the shortcuts and fingerprints that the model has been changed.
            handle = stack.enter_context(core.register_forward_pre_hook(self._count_other_threads))
            for model in models:
                # A hook could not choose how `forward` runs, and `forward` itself is what other
                # libraries wrap and inspect. So the method that calls both is replaced.
                is_compiled = model._compiled_call_impl is not None
                method = "_compiled_call_impl" if is_compiled else "_call_impl"
                call = functools.partial(self._call, model)
                stack.enter_context(overridden({model: call}, method, self._is_listening))
                state = functools.partial(_state_without_edits, model, handle.id)
                stack.enter_context(overridden({model: state}, "__getstate__", lambda: True))
            yield

    def generate(
        self,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        reads: Sequence[Site] = (),
        layout: Layout | None = None,
        prefilled: Prefilled | None = None,
        may_end_early: bool = False,
    ) -> tuple[Any, GenerationRecord]:
        """Run `call`, a `generate` method, while a tracker follows the token positions."""
        from transformers import LogitsProcessorList, StoppingCriteriaList

        network = self.network
        core: Any = network.architecture.core
        names = ("inputs", "generation_config", "logits_processor", "stopping_criteria")
        if len(args) > len(names):
            raise InputError("Pass the options of generate by keyword.")
        named = {**dict(zip(names, args, strict=False)), **kwargs}
        option = functools.partial(_option, named, core.generation_config)
        refused = [name for name in _UNSUPPORTED_OPTIONS if option(name)]
        if option("guidance_scale") not in (None, 1):
            refused.append("guidance_scale")
        if refused:
            raise InputError(f"Edits and reads cannot follow generate with {refused[0]}=.")
        stops = StopConditions.of(option)
        masked = None if stops.pad in stops.tokens else stops.pad
        named, prompt = padded_prompts(network, named, masked, layout)
        if stops.pad is not None and stops.pad >= (network.collator.vocabulary_size or math.inf):
            stops = replace(stops, pad=network.collator.pad_id)  # a finished row runs on with it
            named["pad_token_id"] = stops.pad
        tracker = GenerationTracker(network, prompt, self.edits, self.sources, reads)
        remedy = remedy_for(network, prompt) if has_token_inputs(named) else None
        if prompt.is_padded and not network.architecture.is_encoder_decoder:
            if option("use_cache") is not False:
                tracker.most_tokens = network.architecture.static_rope_length
            elif network.architecture.static_rope_length < math.inf:
                remedy = "groups"
            if remedy == "groups":
                named |= {name: value for name, value in _NO_CACHE.items() if option(name)}
                named["use_cache"] = False
        if "state" in network.collator.parameters and prompt.size > 1:
            named["use_cache"] = False  # a step from RWKV's cached state mixes the rows of a batch
        if prefilled is not None:
            named |= {prefilled.keyword: prefilled.cache, "use_cache": True}
            named["cache_implementation"] = None
            tracker.cached = prefilled.columns
        reset_rope(network.net)
        processors = LogitsProcessorList([*(named.get("logits_processor") or ()), tracker])
        if stops.strings is not None:
            criteria = [*(named.get("stopping_criteria") or ()), stops.strings]
            named |= {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(criteria)}
        named |= {"logits_processor": processors, "disable_compile": True}
        self._tracker = tracker
        self._remedy = remedy
        try:
            # `generate` runs a vision tower and its connector before its first pass.
            inner = core.base_model
            encodes_images = hasattr(inner, "get_image_features")
            encoders = {inner: functools.partial(self._call, inner)} if encodes_images else {}
            with (
                prepared(core, None),
                overridden(encoders, "get_image_features", self._is_listening),
            ):
                output = call(**named)
        finally:
            self._tracker = None
        sequences = getattr(output, "sequences", output)
        has_beams = (option("num_beams") or 1) > 1
        return output, tracker.finish(sequences, stops, has_beams, may_end_early)

    def _count_other_threads(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        is_library_call = IS_PROBING.get() or prepared_layout(module) is not None
        if not _CONTEXTS.get() and not is_library_call:
            self.other_thread_calls += 1

    def _is_listening(self) -> bool:
        return self.is_active() and self not in _CALLING.get()

    def _call(
        self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run an outermost call of `module`, the model or one inside it, with the edits."""
        network = self.network
        tracker = self._tracker
        is_whole = module in (network.net, network.architecture.core)
        parameters = network.collator.parameters if is_whole else parameters_of(module)
        named = by_name(parameters, args, kwargs)
        # The library's own call, or an inner block, has handled the padding already.
        layout = prepared_layout(module)
        is_prepared = layout is not None
        remedy = None
        if tracker is None:
            if layout is None:
                inputs = self._inputs(None if is_whole else module, args, kwargs, named)
                args, kwargs, layout = inputs.args, dict(inputs.kwargs), inputs.layout
                remedy = remedy_for(network, layout) if inputs.are_tokens else None
            hooks = self._hooks(module, layout)
            required = hooks
            mask = layout.mask
        else:
            hooks, required = tracker.hooks(named if is_whole else None)
            layout = tracker.prompt
            if network.architecture.is_encoder_decoder:  # The prompts go to the encoder alone.
                mask = layout.mask
                takes_prompts = not is_whole
            else:
                mask = tracker.mask
                takes_prompts = is_whole
            remedy = self._remedy if takes_prompts and not is_prepared else None
            if hooks and remedy != "groups":
                kwargs = _with_every_token(network, kwargs)
        hooked_pass = HookedPass([*hooks, *self.guards])
        with contextlib.ExitStack() as stack:
            stack.enter_context(temporarily_set(_CALLING, (*_CALLING.get(), self)))
            stack.enter_context(prepared(module, layout))
            args, kwargs = stack.enter_context(
                remedied(network, module, (args, kwargs), remedy, mask)
            )
            stack.enter_context(hooked_pass.installed(module, exclusive=False))
            output = original(*args, **kwargs)
            hooked_pass.require_fired(required)
            hooked_pass.unused_edits.refuse(output)
        return output

    def _inputs(
        self,
        inner: nn.Module | None,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        named: Mapping[str, Any],
    ) -> Inputs:
        """The arguments and layout for a call that other code makes, outside `generate`."""
        collator = self.network.collator
        labels = labels_kept_back() if named.get("labels") is None else None
        size = batch_size(named, args)
        inputs = collator.from_tensors(args, kwargs, size, None, inner=inner, labels=labels)
        if inner is None and named.get("position_ids") is None:
            collator.warn_past_context(inputs.layout.longest)
        # With a problem, a cache may hold keys that have the present angles, which must stay.
        if inputs.layout.problem is None:
            reset_rope(self.network.net)
        return inputs

    def _hooks(self, module: nn.Module, layout: Layout) -> list[Hook]:
        """A hook for each edit whose site is within `module`."""
        submodules = set(module.modules())
        kept = [i for i, point in enumerate(self.points) if point.module in submodules]
        edits = [self.edits[i]._with(_edits_answers=True) for i in kept]
        return edit_hooks(self.network, layout, edits, [self.sources[i] for i in kept])[0]


def _state_without_edits(
    module: nn.Module, hook_id: int, original: Callable[[], dict[str, Any]]
) -> dict[str, Any]:
    """What a copy or a pickle of `module` holds: nothing that a block has put there."""
    state = without_overrides(module, original())
    hooks = state["_forward_pre_hooks"].copy()
    hooks.pop(hook_id, None)
    state["_forward_pre_hooks"] = hooks
    return state


def _with_every_token(network: Network, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords of a step of `generate`, such that every layer runs on every token.

    Gemma 4's layers that share keys run only on the tokens whose logits are kept, unless a tensor
    says which those are.
    """
    core: Any = network.architecture.core
    ids = kwargs.get("input_ids")
    count = kwargs.get("logits_to_keep")
    shares_keys = getattr(core.config.get_text_config(), "num_kv_shared_layers", 0)
    if not (shares_keys and isinstance(ids, Tensor) and isinstance(count, int) and count):
        return kwargs
    return {**kwargs, "logits_to_keep": torch.arange(ids.shape[1], device=ids.device)[-count:]}


def _option(named: Mapping[str, Any], defaults: Any, name: str) -> Any:
    """An option of `generate`: the keyword, else the passed config's, else the model's default."""
    if name in named:
        return named[name]
    value = getattr(named.get("generation_config"), name, None)
    return getattr(defaults, name, None) if value is None else value
