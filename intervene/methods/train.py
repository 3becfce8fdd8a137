"""Training any intervention on a frozen model, such as a ReFT or a steering vector."""

from collections.abc import Iterable
from typing import Unpack

from intervene.architectures.network import network_of
from intervene.data.examples import Example
from intervene.errors import InputError
from intervene.execution.config import ExecutionConfig
from intervene.interventions.intervention import Edits, for_a_dataset
from intervene.model import IntervenableModel
from intervene.results.calls import recorded
from intervene.training.config import TRAIN_KEYWORDS, TrainConfig, TrainOptions
from intervene.training.fit import fit_intervention
from intervene.training.result import Fit
from intervene.utils.indexing import whole_number


@recorded
def train(
    model: IntervenableModel,
    intervention: Edits,
    examples: Iterable[Example],
    *,
    batch_size: int = 8,
    accumulation: int = 1,
    lr: float = 4e-3,
    seed: int = 0,
    **options: Unpack[TrainOptions],
) -> Fit:
    """Train an intervention's parameters, so that the edited model gives each example's label.

    The loss covers only the label's tokens. The model runs frozen and in evaluation mode, and is as
    before afterwards. Each edit acts where it will in `generate`: one at `token=None`, or at a
    slice with no stop, also edits the answer's tokens.

    Args:
        model: The wrapped model.
        intervention: An `iv.Intervention`, or its edits. It is not changed.
        examples: Those to train on, such as `iv.Example(prompt, {}, answer)`. They need sources
            only for edits that swap `iv.SourceOf` a variable.
        batch_size: The number of examples that run at once.
        accumulation: The number of such batches in one step. It gives what one large batch would.
        lr: The optimizer's learning rate.
        seed: Fixes the order of the examples, and any dropout. The start is the edits' own.
        **options: The training options, such as `epochs` and `validation`, and the run options.

    Returns:
        The fit, whose `intervention` is a trained copy.

    Example:
        >>> model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))
        >>> steer = iv.Intervention([iv.SteeringVector(iv.Site.module("0"), 3)])
        >>> examples = [iv.Example(x, {}, 2) for x in torch.eye(3)]
        >>> fit = iv.train(model, steer, examples, lr=0.2, progress=False)
        >>> model(torch.eye(3), fit.intervention).output.argmax(1)
        tensor([2, 2, 2])
    """
    execution = ExecutionConfig.of(train, options, batch_size, TRAIN_KEYWORDS)
    start = for_a_dataset(intervention, "intervention")
    start._require_compatible(model)
    if not any(parameter.requires_grad for parameter in start.parameters()):
        raise InputError(
            "The intervention has nothing to train. Use an edit such as iv.LoReFT, or give one a "
            "value that is a torch.nn.Parameter."
        )
    step = execution.batch_size * whole_number(accumulation, "accumulation", minimum=1)
    config = TrainConfig.of(options, batch_size=step, lr=lr)
    return fit_intervention(
        network_of(model), start, examples, options, seed=seed, config=config, execution=execution
    )
