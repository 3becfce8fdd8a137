"""A linear probe."""

import torch
from torch import Tensor
from torch.nn import functional

from intervene.methods.supervised import Supervised

_INVERSE_PENALTY = 1e-3  # scikit-learn's C, as in CausalGym
_MOST_STEPS = 200


class Probe(Supervised):
    """The weights of an L2 logistic regression, with an intercept, that predicts the values."""

    name = "probe"

    def directions(self, points: Tensor, classes: Tensor) -> Tensor:
        class_count = int(classes.max()) + 1
        centred = points - points.mean(0)
        # Two values need only one weight vector, with the logit of the first value fixed at 0.
        outputs = 1 if class_count == 2 else class_count
        weight = points.new_zeros(points.shape[1], outputs).requires_grad_()
        bias = points.new_zeros(outputs).requires_grad_()
        optimizer = torch.optim.LBFGS(
            [weight, bias],
            max_iter=_MOST_STEPS,
            tolerance_change=1e-14,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            logits = centred @ weight + bias
            if class_count == 2:
                logits = functional.pad(logits, (1, 0))
            loss = _INVERSE_PENALTY * functional.cross_entropy(logits, classes, reduction="sum")
            loss = loss + weight.square().sum() / 2
            weight.grad, bias.grad = torch.autograd.grad(loss, [weight, bias])
            return loss

        optimizer.step(objective)
        return weight.detach()
