"""A long fit, which goes on from its last save and records its curve."""

import time
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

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
    train: iv.Counterfactuals,
    test: iv.Counterfactuals,
    budget: Budget,
    seed: int,
    *,
    natural: bool = False,
) -> tuple[iv.Alignment, list[Row]]:
    """Train in parts that hand on Adam's state, and so add up to one fit. The last step is kept.

    Returns:
        The alignment, and a row for the start and for each part: `steps`, `seconds`, and the IIA
        on some `train` and `test` examples.
    """
    file = study.run.folder / "checkpoints" / f"{name}.pt"
    file.parent.mkdir(exist_ok=True)
    device = next(study.model.net.parameters()).device
    alignment = start
    adam = _ResumedAdam()
    curve_examples = {
        "train": train[: protocol.curve_examples],
        "test": test[: protocol.curve_examples],
    }

    def scores() -> Row:
        return {
            split: iv.evaluate(study.model, alignment, examples, **study.options).iia
            for split, examples in curve_examples.items()
        }

    if file.exists():
        saved = torch.load(file, map_location="cpu", weights_only=True)
        alignment.load_state_dict(saved["alignment"])
        adam.state = saved["optimizer"]
        curve = saved["curve"]
    else:
        curve = [{"steps": 0, "seconds": 0.0, **scores()}]

    parts = _parts(len(train), budget, protocol.steps_between_saves, seed)
    for part in parts[len(curve) - 1 :]:
        began = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=study.bfloat16):
            part_fit = iv.train_das(
                study.model,
                alignment,
                train[part],
                epochs=1,
                shuffle=False,
                batch_size=budget.batch_size,
                lr=budget.lr,
                optimizer=adam,
                natural=natural,
                **study.training_options,
            )
        alignment = part_fit.alignment
        adam.state = adam.latest.state_dict()
        point = {"steps": curve[-1]["steps"] + len(part_fit.losses), **scores()}
        point["seconds"] = curve[-1]["seconds"] + time.perf_counter() - began
        curve.append(point)
        save({"alignment": alignment.state_dict(), "optimizer": adam.state, "curve": curve}, file)
        print(
            f"{name}, step {point['steps']}: IIA {point['train']:.2f} on training examples, "
            f"{point['test']:.2f} held out",
            flush=True,
        )
    alignment.save_pretrained(study.run.folder / "alignments" / name, model=study.model)
    return alignment, curve


class _ResumedAdam:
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
    rng = np.random.default_rng(seed)
    size = steps * budget.batch_size
    orders = [rng.permutation(count).tolist() for _ in range(budget.epochs)]
    return [order[start : start + size] for order in orders for start in range(0, count, size)]
