"""Finding the labels that a `transformers.Trainer` keeps back from the model.

With label smoothing or a loss of the user's own, `compute_loss` takes `labels` out of the batch
before it calls the model. They alone say where each prompt ends, and the Trainer has no callback
that sees a batch, so they are looked up among that method's variables.
"""

import inspect

from torch import Tensor


def labels_kept_back() -> Tensor | None:
    """The labels of the `compute_loss` that is calling the model, if one is."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "compute_loss":
            variables = frame.f_locals
            named = variables.get("labels")
            for value in (named, *variables.values()):
                if not isinstance(value, Tensor) or value.ndim != 2:
                    continue
                if value is named or (value == -100).any():
                    return value
        frame = frame.f_back
    return None
