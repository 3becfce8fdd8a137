"""The tensors that a hook can reach, and how to find a site's values in one."""

from dataclasses import dataclass, field
from typing import Literal

from torch import nn

from intervene.inputs.layout import Stream
from intervene.utils.indexing import Token

# Attention weights are neither the input nor the output of a module, but arise inside one. So
# does their mask, which is true for each pair of a query and a key that is knocked out. A mixture
# of experts has its routing and its experts' outputs inside, and a recurrent layer its state.
HookSide = Literal["input", "output", "weights", "mask", "routing", "experts", "state"]


@dataclass(frozen=True)
class TensorSpec:
    """What the architecture says of the tensor at a hook point, before any pass has run.

    Attributes:
        stream: Which token sequence lies along its token axis.
        width: The size of its last axis, for a named component. For attention weights, the number
            of heads.
        columns: The indices along that axis which the site means, if not all.
        keys: For attention weights, which token sequence is attended to.
        may_be_flat: Whether `[batch * tokens, width]` is taken for `[batch, tokens, width]`.
        is_residual: Whether it is a block's residual stream, so that the block must return no other
            tensor of the same shape.
        is_logits: Whether it is the logits, wherever the model's output holds them.
        is_in_place: Whether a change must overwrite the tensor, as the block holds on to it.
        axes: The names of its axes, if hooks must get it rearranged as `[batch, tokens, width]`.
        token: For a recurrent state, the token after which it is taken.
    """

    stream: Stream = "main"
    width: int | None = None
    columns: tuple[int, ...] | None = None
    keys: Stream | None = None
    may_be_flat: bool = False
    is_residual: bool = False
    is_logits: bool = False
    is_in_place: bool = False
    axes: str | None = None
    token: Token = None


@dataclass(frozen=True)
class HookPoint:
    """One tensor that a hook can reach. `label` names it in errors.

    With `earlier`, a hook gets that point's tensor and this one's, joined on the last axis, and
    can change only this one's.
    """

    module: nn.Module
    side: HookSide
    key: int | str | None = None
    call: int | None = None
    label: object = field(default="", compare=False)
    view: TensorSpec = field(default=TensorSpec(), compare=False)
    earlier: "HookPoint | None" = None
