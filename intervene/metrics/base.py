"""What every metric offers."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from intervene.data.example_batch import ExampleBatch
from intervene.errors import InputError
from intervene.metrics.facts import MetricFacts
from intervene.metrics.readouts import Logits, Readout


class Metric:
    """Gives one number for each example. A metric that is differentiable can be the loss.

    Subclass it where a `(logits, labels)` function is not enough: for a metric that needs more of
    an example than its label, or for which lower is better. Pass an instance as `metric=`.

    Attributes:
        name: Its key in results. The default is the name of its class.
        higher_is_better: Which way training pushes it, and which epoch or cell is the best.
        is_differentiable: Whether it can be the loss.
        bounds: The lowest and the highest value that it can take. Intervals stay within them.
        ignores_labels: Whether it measures only how far an edit moves the output, as KL does.
        readout: What it needs of the model's output. The default is all of the logits.

    Example:
        >>> class Entropy(iv.Metric):
        ...     higher_is_better = False
        ...
        ...     def __call__(self, output, batch):
        ...         return batch.per_example(-(output.softmax(-1) * output.log_softmax(-1)).sum(-1))
        >>> model = iv.IntervenableModel(torch.nn.Identity())
        >>> examples = [iv.Example(torch.zeros(2), {}, 0)]
        >>> round(iv.evaluate(model, None, examples, metric=Entropy(), progress=False).value, 3)
        0.693
    """

    name = "Metric"
    higher_is_better = True
    is_differentiable = True
    bounds: tuple[float, float] | None = None
    ignores_labels = False
    readout: Readout = Logits()
    # Whether an example's value is the same in any batch, so that one call can score many fits.
    _scores_examples_apart = False
    # These two let an audit score a constant answer without the model. The first says that the
    # value is 1 if the model's answer is the label, and otherwise 0.
    _is_right_or_wrong = False
    _is_squared_error = False

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def __call__(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        """Score a batch.

        Args:
            output: What `readout` gives, with a row for each label token. For the default, that is
                `[label tokens, classes]`.
            batch: The examples. It has their `labels` (one for each row of `output`), `base_labels`
                and `info`. `batch.per_example(values)` sums a value for each row over each answer.

        Returns:
            The value of each example: `[examples]`.
        """
        raise NotImplementedError

    def loss(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        """Reduce a batch for training.

        Args:
            output: As for a call.
            batch: As for a call.

        Returns:
            The one number that training lowers. The default is the mean value, negated if higher
            is better.
        """
        return -self.sign * self(output, batch).mean()

    def _of_each(self, output: Tensor, batch: ExampleBatch) -> Tensor:
        """A call's result, once it is known to have a value for each example."""
        values = self(output, batch)
        if values.shape != (len(batch),):
            raise InputError(
                f"The metric {self.name} must give one value for each of {len(batch)} examples, "
                f"not {list(values.shape)}."
            )
        return values

    def _weights_in_loss(self, batch: ExampleBatch) -> NDArray[np.float64] | None:
        """Each example's weight, if `loss` is a weighted sum of values that are scored apart."""
        if not self._scores_examples_apart or type(self).loss is not Metric.loss:
            return None
        return np.full(len(batch), -self.sign / len(batch))

    def _terms_in_loss(self, batch: ExampleBatch) -> int:
        """How many terms `loss` is the mean of."""
        return len(batch)

    @property
    def sign(self) -> int:
        """What to multiply its values by, so that higher is better."""
        return 1 if self.higher_is_better else -1

    @property
    def facts(self) -> MetricFacts:
        """Its name, direction and bounds, as plain data for a result to keep."""
        return MetricFacts(
            name=self.name, higher_is_better=self.higher_is_better, bounds=self.bounds
        )
