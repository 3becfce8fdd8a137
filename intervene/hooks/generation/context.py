"""Edits that hold while other code calls the model: its own `generate`, or anything in a block."""

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from intervene.errors import InputError
from intervene.hooks.compilation import uncompiled
from intervene.hooks.core import FIRST_WITH_KWARGS, Hook, HookedPass
from intervene.hooks.generation.stopping import StopConditions
from intervene.hooks.generation.tracker import Generated, GenerationTracker
from intervene.hooks.monkeypatch import overridden
from intervene.hooks.run import edit_hooks, row_masks, run_sources
from intervene.inputs import Layout
from intervene.inputs.collate import Collator, batch_size
from intervene.inputs.layout import layout_of
from intervene.interventions.edit import Edit
from intervene.network import Network
from intervene.sites import Site

# These options of `generate` rewind the sequence, or run other passes between its steps.
_UNSUPPORTED_OPTIONS = (
    *("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp"),
    *("custom_generate", "dola_layers", "penalty_alpha", "token_healing"),
)
_CONTEXTS: ContextVar[tuple["_EditContext", ...]] = ContextVar("intervene_contexts", default=())


def generate(
    network: Network,
    prompt: Any,
    edits: Sequence[Edit],
    reads: Sequence[Site],
    options: Mapping[str, Any],
) -> tuple[Any, Generated]:
    """Call the model's `generate` with `edits`. Returns its output, and the tokens and reads."""
    net: Any = network.net
    if network.architecture.language_head is None:
        raise InputError(f"{type(network.architecture.core).__name__} cannot generate.")
    if _option(options, network.architecture.core.generation_config, "stop_strings"):
        options = {"tokenizer": network.collator.tokenizer, **options}
        if options["tokenizer"] is None:
            raise InputError("stop_strings needs iv.IntervenableModel(net, tokenizer=tok).")
    inputs = network.collator.prepare(prompt, options, generating=True)
    layout = inputs.layout
    if layout.is_padded and not network.architecture.is_encoder_decoder:
        _warn_of_left_padding(network.collator)
    context = _EditContext(network, edits, layout.size)
    with context.installed():
        return context.generate(net.generate, inputs.args, inputs.kwargs, reads, layout)


@contextlib.contextmanager
def editing(network: Network, edits: Sequence[Edit]) -> Iterator[None]:
    """Apply `edits` to each call of the model in this thread, within the block."""
    context, core = _EditContext(network, edits, None), network.architecture.core

    def generate_with_edits(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return context.generate(original, args, kwargs)[0]

    overrides = {core: generate_with_edits} if hasattr(core, "generate") else {}
    with context.installed(), overridden(overrides, "generate", lambda: context in _CONTEXTS.get()):
        yield
    if edits and context.other_thread_calls:
        warnings.warn(
            f"{context.other_thread_calls} calls of the model ran in other threads, where the "
            "edits did not apply. Enter model.editing in the thread that calls the model.",
            stacklevel=3,
        )


class _EditContext:
    """Edits that are hooked in afresh at each outermost call of the model or of an inner model.

    The sources run once, on construction. `size` is the batch size, if it is known by then.
    """

    def __init__(self, network: Network, edits: Sequence[Edit], size: int | None) -> None:
        self.network, self.edits = network, edits
        masks = [None] * len(edits) if size is None else row_masks(edits, size)
        with torch.no_grad():
            self.sources, self.guards = run_sources(network, edits, size, masks)
        self.points = [network.architecture.locate(edit.site) for edit in edits]
        self.other_thread_calls = 0
        self._tracker: GenerationTracker | None = None
        self._open_call: tuple[nn.Module, HookedPass, list[Hook]] | None = None
        self._installed = contextlib.ExitStack()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Listen for calls of the model within the block."""
        root = self.network.net
        with contextlib.ExitStack() as stack:
            stack.callback(_CONTEXTS.reset, _CONTEXTS.set((*_CONTEXTS.get(), self)))
            if self.edits:
                stack.enter_context(uncompiled())
            # PEFT and users call inner models directly, as `generate` does an encoder.
            for module in root.modules():
                if module is root or hasattr(type(module), "main_input_name"):
                    handle = module.register_forward_pre_hook(self._before, **FIRST_WITH_KWARGS)
                    stack.enter_context(handle)
                    stack.enter_context(module.register_forward_hook(self._after, always_call=True))
            stack.callback(self._remove_hooks)
            yield

    def generate(
        self,
        call: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        reads: Sequence[Site] = (),
        layout: Layout | None = None,
    ) -> tuple[Any, Generated]:
        """Run `call`, a `generate` method, while a tracker follows the token positions."""
        from transformers import LogitsProcessorList, StoppingCriteriaList

        core: Any = self.network.architecture.core
        names = ("inputs", "generation_config", "logits_processor", "stopping_criteria")
        if len(args) > len(names):
            raise InputError("Pass the options of generate by keyword.")
        named = {**dict(zip(names, args, strict=False)), **kwargs}
        option = functools.partial(_option, named, core.generation_config)
        refused = [name for name in _UNSUPPORTED_OPTIONS if option(name)]
        if refused := refused + ["guidance_scale"] * (option("guidance_scale") not in (None, 1)):
            raise InputError(f"Edits and reads cannot follow generate with {refused[0]}=.")
        stops = StopConditions.of(option)
        prompt = _prompt_layout(core, named, None if stops.pad in stops.tokens else stops.pad)
        row_ends = [row[-1] + 1 for row in prompt.columns or () if row]
        if set(row_ends) - {prompt.length} and not self.network.architecture.is_encoder_decoder:
            raise InputError(
                "A prompt is padded on the right, so its new tokens would follow the padding. Pad "
                "with padding_side='left', or pass the text itself."
            )
        if layout is not None:
            prompt = replace(prompt, spans=layout.spans)
        if prompt.problem:
            raise InputError(f"generate cannot be followed: {prompt.problem.split('. ')[0]}.")
        tracker = GenerationTracker(self.network, prompt, self.edits, self.sources, reads)
        processors = LogitsProcessorList([*(named.get("logits_processor") or ()), tracker])
        if stops.strings is not None:
            criteria = [*(named.get("stopping_criteria") or ()), stops.strings]
            named |= {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(criteria)}
        self._tracker = tracker
        try:
            output = call(**named | {"logits_processor": processors, "disable_compile": True})
        finally:
            self._tracker = None
            self._remove_hooks()
        sequences, has_beams = getattr(output, "sequences", output), (option("num_beams") or 1) > 1
        return output, tracker.finish(sequences, stops, has_beams)

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> None:
        """Install the hooks for this call, unless it is nested in a call that has them."""
        core = self.network.architecture.core
        if self not in _CONTEXTS.get():
            self.other_thread_calls += module is core and not _CONTEXTS.get()
            return
        if self._open_call is not None and self._open_call[0] is not module:
            return
        self._remove_hooks()  # a KeyboardInterrupt skips `_after`, and leaves its pass open
        is_full_model = module in (self.network.net, core)
        parameters = inspect.signature((core if is_full_model else module).forward).parameters
        named = {**dict(zip(parameters, args, strict=False)), **kwargs}
        if self._tracker is not None:
            hooks, required = self._tracker.hooks(named if is_full_model else None)
        else:
            submodules = {*module.modules()}
            kept = [i for i, point in enumerate(self.points) if point.module in submodules]
            edits, sources = [self.edits[i] for i in kept], [self.sources[i] for i in kept]
            layout = self.network.collator.layout(batch_size(named, args), named, None)
            if is_full_model and named.get("position_ids") is None:
                self.network.collator.warn_past_context(layout.longest)
            hooks = required = edit_hooks(self.network, layout, edits, sources)[0]
        hooked_pass = HookedPass([*hooks, *self.guards])
        self._installed.enter_context(hooked_pass.installed(module, exclusive=False))
        self._open_call = module, hooked_pass, required

    def _after(self, module: nn.Module, args: Any, output: Any) -> None:
        """Check that the hooks of this call fired, and remove them."""
        if self in _CONTEXTS.get() and self._open_call and self._open_call[0] is module:
            _, hooked_pass, required = self._open_call
            try:
                if output is not None and not hooked_pass.has_failed:  # `None` if the call raised
                    hooked_pass.require_fired(required)
                    hooked_pass.unused_edits.warn(output)
            finally:
                self._remove_hooks()

    def _remove_hooks(self) -> None:
        self._open_call = None
        self._installed.close()


def _option(named: Mapping[str, Any], defaults: Any, name: str) -> Any:
    """An option of `generate`: the keyword, else the passed config's, else the model's default."""
    if name in named:
        return named[name]
    value = getattr(named.get("generation_config"), name, None)
    return getattr(defaults, name, None) if value is None else value


def _prompt_layout(core: Any, named: Mapping[str, Any], pad: int | None) -> Layout:
    arguments = {**named}
    if (main_input := arguments.pop("inputs", None)) is not None:
        arguments[core.main_input_name] = main_input
    ids, embeds = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if arguments.get("attention_mask") is None:  # generate would make the same mask
        if isinstance(embeds, Tensor):
            arguments["attention_mask"] = torch.ones(embeds.shape[:2])
        elif isinstance(ids, Tensor) and pad is not None:
            arguments["attention_mask"] = ids != pad
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    return layout_of(batch_size(tensors, ()), arguments, None)


def _warn_of_left_padding(collator: Collator) -> None:
    if collator.max_tokens is not None and "position_ids" not in collator.parameters:
        warnings.warn(
            "This model's positions count the padding, so a prompt may not give what it gives "
            "alone. Use prompts of one length, or one at a time.",
            stacklevel=4,
        )
