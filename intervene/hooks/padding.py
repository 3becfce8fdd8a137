"""Running a padded batch so that each row gives what it gives alone.

Most models honour a mask as it is. Some need `position_ids` that skip the padding. In the rest,
rows of each length run on their own, inside the one call that the caller and its hooks see.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from intervene.architectures.network import Network
from intervene.architectures.padding import Padding
from intervene.architectures.rope import reset_rope
from intervene.errors import InputError
from intervene.hooks.core import Finished, Hook, active_passes, forward, paused
from intervene.hooks.monkeypatch import overridden
from intervene.hooks.row_groups import ONE_LENGTH, RowGroup, groups_of, merged
from intervene.inputs import Inputs, Layout
from intervene.inputs.arguments import Arguments, by_name, parameters_of, with_changes
from intervene.inputs.layout import positions_from
from intervene.utils.activations import Bools, on_device

Remedy = Literal["positions", "groups"]


def remedy_for(network: Network, layout: Layout) -> Remedy | None:
    """What the model needs, beyond a mask, to ignore the padding of rows of tokens."""
    _refuse_shifted_decoder(network, layout.decoder)
    if not layout.is_padded:
        return None
    width = layout.length or 0
    rows = [row for row in layout.columns or () if row]
    sides: list[Padding] = []
    if any(row[-1] < width - 1 for row in rows):
        sides.append("right")
    if any(row[0] > 0 for row in rows):
        sides.append("left")
    if any(row[-1] - row[0] >= len(row) for row in rows):
        # Gaps between tokens would use up a sliding window, and relative positions count them.
        if width > network.architecture.plain_mask_length:
            return "groups"
        sides = ["right", "left"]
    elif all(network.ignores_padding(width, side) for side in sides):
        return None
    if "position_ids" in network.collator.parameters and all(
        network.ignores_padding(width, side, with_positions=True) for side in sides
    ):
        return "positions"
    if layout.images:
        raise InputError(
            f"{ONE_LENGTH} its images cannot be divided so. Give it rows of one length."
        )
    return "groups"


def _refuse_shifted_decoder(network: Network, decoder: Layout | None) -> None:
    architecture = network.architecture
    if decoder is None or not architecture.is_encoder_decoder or architecture.max_tokens is None:
        return
    if any(row and row[-1] >= len(row) for row in decoder.columns or ()):
        raise InputError(
            "This model's decoder counts padding among its positions. Pad decoder_input_ids on "
            "the right, or give them one length."
        )


def forward_unpadded(
    network: Network, net: nn.Module, inputs: Inputs, hooks: Sequence[Hook], *, stop_early: bool
) -> Any:
    """`forward` of `net`, the model or a wrapper of it, on a user's batch that may be padded."""
    remedy = remedy_for(network, inputs.layout) if inputs.are_tokens else None
    arguments = (inputs.args, dict(inputs.kwargs))
    with remedied(network, network.net, arguments, remedy, inputs.layout.mask) as (args, kwargs):
        return forward(net, Inputs(args, kwargs, inputs.layout), hooks, stop_early=stop_early)


@contextlib.contextmanager
def remedied(
    network: Network,
    module: nn.Module,
    arguments: Arguments,
    remedy: Remedy | None,
    mask: Callable[[], Bools],
) -> Iterator[Arguments]:
    """Give the arguments with which to call `module` in the block: the model, or one inside it.

    Args:
        mask: Gives the `[rows, columns]` mask of all tokens so far, those in a cache included.
    """
    if remedy is None:
        yield arguments
        return
    is_whole = module is network.net
    parameters = network.collator.parameters if is_whole else parameters_of(module)
    args, kwargs = arguments
    named = by_name(parameters, args, kwargs)
    is_token = mask()
    candidates = [named.get("input_ids"), named.get("inputs_embeds"), *args]
    tokens = next(candidate for candidate in candidates if isinstance(candidate, Tensor))
    if remedy == "positions" and "position_ids" in parameters:
        attention_mask = on_device(is_token, tokens.device).long()
        needed = {"position_ids": positions_from(attention_mask)[:, -tokens.shape[1] :]}
        needed["attention_mask"] = attention_mask  # some models' `generate` does not pass it on
        missing = {name: tensor for name, tensor in needed.items() if named.get(name) is None}
        yield with_changes(parameters, args, kwargs, missing)
        return
    if tokens.shape[:2] != is_token.shape:
        raise InputError(f"{ONE_LENGTH} they cannot share a cache. Give it rows of one length.")
    in_groups = partial(_in_groups, network, list(parameters), groups_of(is_token))
    with overridden({module: in_groups}):
        yield arguments


def _in_groups(
    network: Network,
    parameters: list[str],
    groups: list[RowGroup],
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The model's `forward`, which is `call`, run on each group with the hooks that are active."""
    architecture = network.architecture
    passes = active_passes()
    if "use_cache" in parameters:
        args, kwargs = with_changes(parameters, args, kwargs, {"use_cache": False})
    named = by_name(parameters, args, kwargs)

    def arguments_of(group: RowGroup) -> dict[str, Any]:
        part_of = partial(group.argument, has_decoder=architecture.is_encoder_decoder)
        return {name: part_of(name, value) for name, value in named.items()}

    with contextlib.ExitStack() as stack:
        for hooked_pass in passes:
            stack.enter_context(hooked_pass.in_groups())
        # An edit that mixes rows is right once all rows have reached it, which takes one round.
        for _ in range(1 + sum(hooked_pass.row_mixers for hooked_pass in passes)):
            outputs = []
            is_finished = False
            for group in groups:
                for hooked_pass in passes:
                    hooked_pass.start(group)
                reset_rope(network.net)
                some_args, some_kwargs = with_changes(parameters, args, kwargs, arguments_of(group))
                try:
                    outputs.append(call(*some_args, **some_kwargs))
                except Finished:
                    is_finished = True
            if all(hooked_pass.is_settled for hooked_pass in passes):
                break
    if is_finished:
        raise Finished
    padded = None
    if len(groups) == 1:
        with torch.no_grad(), paused():
            padded = call(*args, **kwargs)
    weights = _loss_weights(network, [arguments_of(group) for group in groups], groups)
    output = merged(outputs, groups, weights, padded)
    if output is None:
        raise InputError(
            f"{ONE_LENGTH} its output is a {type(outputs[0]).__name__}, and those cannot be "
            "joined. Return tensors, in a tuple or a dict, or give it rows of one length."
        )
    return output


def _loss_weights(
    network: Network, arguments: list[Mapping[str, Any]], groups: list[RowGroup]
) -> list[float]:
    """Each group's share of the batch's loss, which is a mean over the labels that count."""
    counts = []
    for named, group in zip(arguments, groups, strict=True):
        labels = named.get("labels")
        if not isinstance(labels, Tensor):
            counts.append(len(group.rows))
            continue
        if labels.ndim == 2 and network.architecture.continues_text:
            labels = labels[:, 1:]  # nothing predicts a row's first token
        counts.append(int((labels != -100).sum()))
    if arguments[0].get("num_items_in_batch") is not None and network.architecture.continues_text:
        return [float(count > 0) for count in counts]  # each is already divided by the total
    return [count / max(1, sum(counts)) for count in counts]
