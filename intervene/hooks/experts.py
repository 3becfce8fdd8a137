"""The routing and the single outputs of a mixture of experts, whose experts may be fused.

Neither is the input or the output of a module. Both are made from the arguments of the module that
holds the experts: the tokens, each one's chosen experts, and their weights.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from intervene.architectures import HookPoint
from intervene.errors import SiteError
from intervene.hooks.monkeypatch import Override
from intervene.inputs.arguments import by_name, own_parameters

# Runs the hooks of one side on a value, and gives what replaces it.
Visit = Callable[[str, Any], Any]


def on_experts(
    points: Sequence[HookPoint], visit: Visit, original: Override, /, *args: Any, **kwargs: Any
) -> Any:
    """The experts' `forward`, with the hooks at `points`."""
    module: Any = points[0].module
    names = own_parameters(module)
    hidden, chosen, weights = map(by_name(names, args, kwargs).__getitem__, names)
    if hidden.ndim != 2 or chosen.shape != weights.shape or chosen.max() >= module.num_experts:
        raise SiteError(f"{points[0].label}: these experts are routed in an unknown way.")
    if any(point.side == "routing" for point in points):
        dense = weights.new_zeros(len(weights), module.num_experts).scatter(1, chosen, weights)
        edited = visit("routing", dense)
        if edited is not dense:
            # A gradient for an expert's weight needs that expert to run.
            count = module.num_experts if edited.requires_grad else edited.count_nonzero(1).max()
            chosen = edited.abs().topk(max(int(count), 1)).indices
            weights = edited.gather(1, chosen)
    output = original(hidden, chosen, weights)
    keys = dict.fromkeys(str(point.key) for point in points if point.side == "experts")
    if not keys:
        return output

    def output_of(expert: int) -> Tensor:
        tokens, slots = (chosen == expert).nonzero().T
        total = torch.zeros_like(output)
        if not len(tokens):
            return total
        routed = (values[tokens, slots][:, None] for values in (chosen, weights))
        return total.index_add(0, tokens, original(hidden[tokens], *routed))

    experts = {key: [int(number) for number in key.split(",")] for key in keys}
    before = {key: torch.cat([*map(output_of, own)], dim=1) for key, own in experts.items()}
    uses = Counter(expert for own in experts.values() for expert in own)
    for key, after in visit("experts", before).items():
        if after is not before[key]:
            if any(uses[expert] > 1 for expert in experts[key]):
                raise SiteError("An expert is edited at one site and is also in another. Use one.")
            output = output + (after - before[key]).unflatten(1, (len(experts[key]), -1)).sum(1)
    return output
