"""Finding what has been added to a model: hooks, replaced `forward` methods and adapters.

Such code may depend on anything, such as a token's place in the batch. So the shortcuts do not run
under it, and a fingerprint records it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn

# These divide a model among processes, which changes no result.
_SHARDING = "torch.distributed", "transformers.distributed"
# Hooks from these modules leave activations alone.
_HARMLESS_HOOKS = (
    "transformers.utils.output_capturing",
    "transformers.modeling_utils",  # enable_input_require_grads
    "peft.peft_model",
    "peft.utils.other",
    "torch.nn.utils",  # weight_norm and pruning compute a weight
    "bitsandbytes.nn",
    *_SHARDING,
)
# The modules that have called `declare_hooks_harmless`.
_declared_modules: set[str] = set()
_LIBRARY = __name__.partition(".")[0]
_HOOK_KINDS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
# These wrap `forward` only to move, cast or compile it.
_HARMLESS_WRAPPERS = ("accelerate", "torch", "transformers")
# Outside attention, the modules of these packages treat each token on its own.
_KNOWN_PACKAGES = ("torch", "transformers", "kernels", "peft", "bitsandbytes")
# The kinds of PEFT adapter that amount to a fixed change of the weights.
_FIXED_ADAPTERS = frozenset(
    "ADALORA BOFT FOURIERFT HRA IA3 LN_TUNING LOHA LOKR LORA MISS OFT RANDLORA ROAD SHIRA "
    "TRAINABLE_TOKENS VBLORA VERA".split()
)


@dataclass(frozen=True)
class Modification:
    """One addition to a model: a phrase that says what and where, and its function if any."""

    description: str
    function: Any = None


def declare_hooks_harmless(module_name: str) -> None:
    """Say that the hooks of one of the library's modules act only in the pass that adds them.

    That module calls this with its `__name__`. Another thread may then meet its hooks on a shared
    model, and does not take them for a user's.
    """
    _declared_modules.add(module_name)


def modifications(net: nn.Module) -> Iterator[Modification]:
    """Everything in `net` that may compute more than its classes and weights say."""
    for kind in _HOOK_KINDS:
        for hook in getattr(nn.modules.module, f"_global_{kind}").values():
            yield Modification("every module has a global hook", hook)
    harmless_hooks = (*_HARMLESS_HOOKS, *_declared_modules)
    for path, module in net.named_modules():
        name = path or "the model"
        attributes = vars(module)
        for kind in _HOOK_KINDS:
            for hook in attributes[f"_{kind}"].values():
                if not _is_from(hook, harmless_hooks):
                    yield Modification(f"{name} has a {kind[:-1].replace('_', ' ')}", hook)
        if (hook := attributes.get("_hf_hook")) is not None:
            for part in getattr(hook, "hooks", [hook]):
                if not _is_from(part, ("accelerate",)):
                    yield Modification(f"{name} has an accelerate hook of its own", part)
        replacement = _replacement(module) if "forward" in attributes else None
        if replacement is not None:
            yield Modification(f"the forward of {name} has been replaced", replacement)
        configs = attributes.get("peft_config")
        if not isinstance(configs, dict):
            continue
        for adapter, config in configs.items():
            kind = str(getattr(config.peft_type, "value", config.peft_type))
            if kind not in _FIXED_ADAPTERS or getattr(config, "alora_invocation_tokens", None):
                yield Modification(f"the {kind} adapter {adapter!r} may depend on the whole input")


def custom_classes(net: nn.Module) -> dict[type, Any]:
    """The classes in `net` whose `forward` is not from a known package, with that function."""
    classes = {}
    for cls in dict.fromkeys(type(module) for module in net.modules()):
        for function in _wrapping_chain(cls.forward):
            if not _is_from(function, _KNOWN_PACKAGES):
                classes[cls] = function
                break
    return classes


def _replacement(module: nn.Module) -> Any:
    """The function that runs in place of the module's own `forward`, if there is one."""
    function = None
    for function in _wrapping_chain(module.forward):
        # The library's own replacements act only in the thread that made them.
        if function is type(module).forward or _is_from(function, (_LIBRARY, *_SHARDING)):
            return None
        if not _is_from(function, _HARMLESS_WRAPPERS):
            break
    return function


def _wrapping_chain(function: Any) -> Iterator[Any]:
    """`function`, and then each function that it says it wraps."""
    while function is not None:
        yield getattr(function, "__func__", function)
        function = getattr(function, "__wrapped__", None)


def _is_from(function: Any, packages: tuple[str, ...]) -> bool:
    """Whether `function` was written in one of `packages`, whatever `functools.wraps` says."""
    function = getattr(function, "func", function)
    module_name = getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
    return f"{module_name}.".startswith(tuple(f"{package}." for package in packages))
