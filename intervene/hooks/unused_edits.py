"""Refusing an edit of one of a module's several outputs, when the model ignores that output."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from intervene.errors import SiteError
from intervene.hooks.containers import entries_of
from intervene.sites import Site


class _Unused(Tensor):
    """The class of a watched tensor until its first use, which makes it a plain tensor again."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            if type(leaf) is _Unused:
                leaf.__class__ = Tensor  # type: ignore[assignment]
        return Tensor.__torch_function__(func, (), args, kwargs)  # type: ignore[no-untyped-call]


class UnusedEdits:
    """Watches the edited outputs of one forward pass."""

    def __init__(self) -> None:
        self._watched: list[tuple[Site, Tensor]] = []

    def watch(self, site: Site, old: Any, new: Any) -> None:
        """Watch the tensor in which a module's edited result, `new`, differs from `old`."""
        before = {
            key: tensor for key, tensor in entries_of(old).items() if isinstance(tensor, Tensor)
        }
        if len(before) < 2:
            return
        # A router gives its logits, the chosen experts, and their weights in the same shape.
        index_shapes = [
            tensor.shape for tensor in before.values() if not tensor.is_floating_point()
        ]
        weight_keys = [
            key
            for key, tensor in before.items()
            if tensor.is_floating_point() and tensor.shape in index_shapes
        ]
        is_router = any(word in site.component.split(".")[-1] for word in ("gate", "router"))
        for key, original in before.items():
            if new[key] is original:
                continue
            if is_router and weight_keys and original.numel() > before[weight_keys[0]].numel():
                raise SiteError(
                    f"{site}: this router has already chosen its experts, so the edit does not "
                    "change the routing. Edit the chosen experts' weights with "
                    f"key={weight_keys[0]!r}, or what the router sees with side='input'."
                )
            if type(new[key]) is Tensor:
                new[key].__class__ = _Unused
                self._watched.append((site, new[key]))

    def refuse(self, output: Any) -> None:
        """Raise if the finished pass has neither used nor returned an edited tensor."""
        for site, tensor in self._watched:
            if type(tensor) is not _Unused:
                continue
            # What a Hugging Face output holds in tuples, such as `attentions`, is only a log.
            if hasattr(output, "to_tuple"):
                results = output.values()
            else:
                results = tree_leaves([output, getattr(output, "__dict__", None)])
            if not any(tensor is result for result in results):
                raise SiteError(
                    f"{site}: the model does not use this output of the module, so the edit has no "
                    "effect. Choose another output with key=, or a named component such as "
                    "attention_weights."
                )

    def release(self) -> None:
        """Make each watched tensor a plain one again."""
        for _, tensor in self._watched:
            tensor.__class__ = Tensor
        self._watched.clear()
