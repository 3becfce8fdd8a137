"""A long fit, which goes on from its last save and records its curve."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import intervene as iv
from recipes.monli.finetune import save
from recipes.monli.profiles import Budget, Protocol
from recipes.monli.study import Study
from recipes.runs import Row


def fit(
    study: Study,
    protocol: Protocol,
    name: str,
    start: iv.Alignment,
    examples: tuple[iv.Counterfactuals, iv.Counterfactuals],
    budget: Budget,
    seed: int,
    *,
    train: Callable[..., iv.Fit] | None = None,
    weights: Sequence[nn.Parameter] = (),
) -> tuple[iv.Alignment, list[Row]]:
    """Train in parts that hand on Adam's state, and so add up to one fit. The last step is kept.

    Args:
        examples: Those to train on, and those for the held-out curve.
        train: Takes the place of `iv.train_das`.
        weights: Those of the model that `train` changes.

    Returns:
        The alignment, and a row for the start and for each part: `steps`, `seconds`, and the IIA
        on some `train` and `test` examples.
    """
    (folder := study.run.folder / "checkpoints").mkdir(exist_ok=True)
    file, alignment, adam, (training, test) = folder / f"{name}.pt", start, _Adam(), examples
    watched = {
        "train": training[: protocol.curve_examples],
        "test": test[: protocol.curve_examples],
    }

    def scores() -> Row:
        return {
            split: iv.evaluate(study.model, alignment, own, **study.options).iia
            for split, own in watched.items()
        }

    if file.exists():
        saved = torch.load(file, map_location="cpu", weights_only=True)
        alignment.load_state_dict(saved["alignment"])
        for weight, value in zip(weights, saved["weights"], strict=True):
            weight.data.copy_(value)
        adam.state, curve = saved["optimizer"], saved["curve"]
    else:
        curve = [{"steps": 0, "seconds": 0.0, **scores()}]

    parts = _parts(len(training), budget, protocol.steps_between_saves, seed)
    for part in parts[len(curve) - 1 :]:
        began, last = time.perf_counter(), curve[-1]
        torch.manual_seed(1_000_000 * seed + last["steps"])  # for any dropout
        device = next(study.model.net.parameters()).device
        with torch.autocast(device.type, torch.bfloat16, enabled=study.bfloat16):
            found = (train or iv.train_das)(
                study.model,
                alignment,
                training[part],
                epochs=1,
                shuffle=False,
                batch_size=budget.batch_size,
                lr=budget.lr,
                optimizer=adam,
                **study.training_options,
            )
        alignment, adam.state = found.alignment, adam.latest.state_dict()
        point = {"steps": last["steps"] + len(found.losses), **scores()}
        curve.append(point | {"seconds": last["seconds"] + time.perf_counter() - began})
        state = {"alignment": alignment.state_dict(), "weights": [own.data for own in weights]}
        save(state | {"optimizer": adam.state, "curve": curve}, file)
        line = "{}, step {steps}: IIA {train:.2f} on training examples, {test:.2f} held out"
        print(line.format(name, **point), flush=True)
    alignment.save_pretrained(study.run.folder / "alignments" / name, model=study.model)
    return alignment, curve


class _Adam:
    """Builds an optimizer that starts from `state`, and keeps the latest one."""

    state: dict[str, Any] | None = None
    latest: torch.optim.Adam

    def __call__(self, parameters: Iterable[Tensor], lr: float) -> torch.optim.Adam:
        self.latest = torch.optim.Adam(parameters, lr=lr)
        if self.state:
            self.latest.load_state_dict(self.state)
        return self.latest


def _parts(count: int, budget: Budget, steps: int, seed: int) -> list[list[int]]:
    """Each epoch's order of the examples, cut after every `steps` batches."""
    rng, size = np.random.default_rng(seed), steps * budget.batch_size
    orders = [rng.permutation(count).tolist() for _ in range(budget.epochs)]
    return [order[at : at + size] for order in orders for at in range(0, count, size)]
