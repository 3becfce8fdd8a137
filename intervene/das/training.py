"""Training an alignment against counterfactual labels, with the model frozen."""

import copy
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from tqdm.auto import tqdm

from intervene.alignment import Alignment
from intervene.bases import Basis, Nested, Rotation
from intervene.causal.examples import Example
from intervene.das import dataset
from intervene.das.cache import Cache
from intervene.das.evaluation import require_job
from intervene.das.planning import Plan, plan
from intervene.das.runner import Runner
from intervene.das.scoring import Judge, Scorer
from intervene.engine.network import frozen
from intervene.errors import InputError, SiteError
from intervene.indexing import whole_number
from intervene.model import IntervenableModel
from intervene.readings import Ints
from intervene.sites import Site


@dataclass(frozen=True, eq=False, kw_only=True)
class Fit:
    """What `train_das` gives.

    Attributes:
        alignment: The trained copy, on the model's device.
        history: A row for each epoch: `epoch` (from 1), `loss` and `iia`, both averaged over its
            steps, and with validation data `val_loss` and `val_iia`, measured at its end.
        losses: The loss of every step.
        epoch: The epoch that `alignment` is from: the best on validation data, or else the last.
        plan: The shortcuts that ran.
    """

    alignment: Alignment
    history: list[dict[str, float]] = field(repr=False)
    losses: list[float] = field(repr=False)
    epoch: int
    plan: Plan


def train_das(
    model: IntervenableModel,
    alignment: Alignment,
    train: Iterable[Example],
    *,
    epochs: int = 10,
    batch_size: int = 32,
    lr: float = 1e-2,
    seed: int = 0,
    validation: Iterable[Example] | None = None,
    patience: int | None = None,
    loss: Judge | None = None,
    metric: Judge | None = None,
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam,
    replay: bool = True,
    cache: Cache | None = None,
    progress: bool = True,
) -> Fit:
    """Train a copy of `alignment` so that each example's swaps give its label.

    The model runs in evaluation mode, and is as before afterwards.

    Args:
        seed: Fixes the order of the examples. The starting point is the alignment's own.
        validation: Examples to score after each epoch. The epoch with the highest IIA on them is
            returned; the lower loss breaks ties.
        patience: Stop after this many epochs in a row without a better validation result.
        loss: Maps `(logits, labels)` to a scalar. The default is cross-entropy.
        metric: Maps `(logits, labels)` to one score a label, higher being better.
        optimizer: Called as `optimizer(parameters, lr=lr)`.
        replay: Use the self-checking shortcuts. `False` runs every input in full at every step.
        cache: Shares the frozen model's work with other calls that are given the same object.
        progress: Show progress bars.
    """
    require_job(model, alignment)
    epochs = whole_number(epochs, "epochs", minimum=1)
    batch_size = whole_number(batch_size, "batch_size", minimum=1)
    order = torch.Generator().manual_seed(whole_number(seed, "seed"))
    if not isinstance(lr, int | float) or not 0 < lr < math.inf:
        raise InputError(f"lr must be a positive number, not {lr!r}.")
    if patience is not None:
        whole_number(patience, "patience", minimum=1)
        if validation is None:
            raise InputError("patience needs validation examples to judge by.")
    if not any(parameter.requires_grad for parameter in alignment.parameters()):
        raise InputError(
            "The alignment has nothing to train. Use iv.Rotation, or just evaluate it."
        )
    if all(_fills_its_space(basis) for _, basis in alignment.items()):
        raise InputError(
            "The alignment's one subspace is the whole space, so no rotation changes its swap. "
            "Make it smaller, or just evaluate it."
        )

    network = model._network
    parts = {"train": train} if validation is None else {"train": train, "validation": validation}
    with torch.inference_mode(False), torch.enable_grad(), frozen(network.net):
        data = dataset.build(network, alignment, parts)
        examples = data.splits["train"]
        _require_swaps(data, examples)
        trained = copy.deepcopy(alignment).to(network.feeder.device)
        trained._made_for = model._identity
        runner, how = plan(
            Runner(network, trained, data),
            batch_size,
            replay=replay,
            progress=progress,
            cache=cache,
        )
        scorer = Scorer(data, loss, metric)
        parameters = [parameter for parameter in trained.parameters() if parameter.requires_grad]
        stepper = _Stepper(runner, scorer, parameters, optimizer(parameters, lr=lr))

        history: list[dict[str, float]] = []
        best: tuple[tuple[float, float], int, dict[str, Tensor]] | None = None
        steps = epochs * math.ceil(len(examples) / batch_size)
        with tqdm(total=steps, desc="training", unit="step", disable=not progress) as bar:
            for epoch in range(1, epochs + 1):
                shuffled = examples[
                    torch.randperm(len(examples), generator=order, device="cpu").numpy()
                ]
                row = stepper.epoch(shuffled, batch_size, bar.update)
                if validation is not None:
                    held_out = data.splits["validation"]
                    scores, mean = scorer.measure(runner, held_out, batch_size, with_loss=True)
                    row |= {"val_loss": mean, "val_iia": scores.double().mean().item()}
                    if best is None or (row["val_iia"], -mean) > best[0]:
                        best = (row["val_iia"], -mean), epoch, copy.deepcopy(trained.state_dict())
                history.append({"epoch": epoch, **row})
                bar.set_postfix(row, refresh=False)
                if best and patience and epoch - best[1] >= patience:
                    break
    if best:
        trained.load_state_dict(best[2])
    trained.zero_grad()
    return Fit(
        alignment=trained,
        history=history,
        losses=stepper.losses,
        epoch=best[1] if best else epochs,
        plan=how,
    )


def _fills_its_space(basis: Basis) -> bool:
    turning = basis.inner if isinstance(basis, Nested) else basis
    return isinstance(turning, Rotation) and list(turning.sizes.values()) == [turning.width]


def _require_swaps(data: dataset.Dataset, examples: Ints) -> None:
    idle = [name for name, rows in data.sources.items() if (rows[examples] < 0).all()]
    if len(idle) == len(data.sources):
        raise InputError("No training example has a source, so there is nothing to learn from.")
    if idle:
        warnings.warn(f"No training example swaps {idle}, which stays untrained.", stacklevel=3)


@dataclass
class _Stepper:
    runner: Runner
    scorer: Scorer
    parameters: list[torch.nn.Parameter]
    optimizer: torch.optim.Optimizer
    losses: list[float] = field(default_factory=list)

    def epoch(
        self, examples: Ints, batch_size: int, tick: Callable[[], object]
    ) -> dict[str, float]:
        """One pass over `examples`. Results stay on the device until it ends, so no step waits."""
        losses, scores, sizes = [], [], []
        moved: dict[Tensor, Tensor] = {}
        for start in range(0, len(examples), batch_size):
            batch = examples[start : start + batch_size]
            logits = self.runner.logits(batch)
            loss = self.scorer.loss(logits, batch)
            self.optimizer.zero_grad()
            if loss.requires_grad:
                loss.backward(inputs=self.parameters)
                if not self.losses:
                    for p in self.parameters:
                        if p.grad is not None:
                            moved[p] = p.grad.any() | moved.get(p, False)
                self.optimizer.step()
            losses.append(loss.detach())
            scores.append(self.scorer.scores(logits, batch))
            sizes.append(len(batch))
            tick()
        values = torch.stack(losses).tolist()
        for step, value in enumerate(values, start=len(self.losses) + 1):
            if not math.isfinite(value):
                raise InputError(
                    f"The loss is {value} at step {step}. Check the inputs and any custom loss; a "
                    "float16 model may need bfloat16 or float32."
                )
        if not self.losses:
            self._require_gradients({p: bool(flag) for p, flag in moved.items()})
        self.losses += values
        mean = sum(value * size for value, size in zip(values, sizes, strict=True)) / len(examples)
        return {"loss": mean, "iia": torch.cat(scores).cpu().double().mean().item()}

    def _require_gradients(self, moved: dict[Tensor, bool]) -> None:
        """Raise if no parameter had a gradient in the first epoch, and warn if only some did."""
        alignment = self.runner.alignment
        if not any(moved.values()):
            raise SiteError(_no_gradient(alignment.sites))
        stuck = {parameter for parameter, has_moved in moved.items() if not has_moved}
        if sites := [site for site, basis in alignment.items() if stuck & {*basis.parameters()}]:
            warnings.warn(_no_gradient(sites), stacklevel=4)


def _no_gradient(sites: Iterable[Site]) -> str:
    return (
        f"The loss has no gradient at {', '.join(map(repr, sites))}. Either that cannot reach the "
        "labelled output, or every source equals its base there. Choose another layer or token."
    )
