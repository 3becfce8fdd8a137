"""CREDO on a synthetic graph with a mediator, and on the diabetes data that scikit-learn ships."""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from matplotlib import pyplot
from sklearn.datasets import load_diabetes
from torch import Tensor, nn

import intervene as iv
from recipes.fitting import fit, mlp, split

Table = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Study:
    """Data, priors on output 0 by feature, and a way to say how far a model is from them."""

    train: Table
    test: Table
    names: list[str]
    priors: dict[int, Any]
    effect: Any
    mediators: dict[int, Callable[[Tensor], Tensor]]
    error: Callable[[iv.MediatedEffects], float]
    steps: int
    weight_decay: float


def synthetic(effect: str, seed: int) -> Study:
    """t -> z -> y, t -> y and w -> y, where z = 2t + noise and y = sin(2t) + z + w + noise.

    z follows t so closely that the data barely say which of the two y depends on.
    """
    generator = torch.Generator().manual_seed(seed)

    def draw(count: int) -> Table:
        t = 3 * torch.rand(count, generator=generator) - 1.5
        z_noise, w, y_noise = torch.randn(3, count, generator=generator)
        z = 2 * t + 0.2 * z_noise
        return torch.stack([t, z, w], dim=1), torch.sin(2 * t) + z + w + 0.3 * y_noise

    def truth(t: Tensor) -> Tensor:
        return torch.sin(2 * t) + (2 * t if effect == "total" else 0)

    def error(effects: iv.MediatedEffects) -> float:
        gap: Tensor = getattr(effects, effect)[:, 0] - truth(effects.values)
        return gap.square().mean().sqrt().item()

    train, test = draw(300), draw(2000)
    mediators = iv.fit_mediators(train[0], {1: [0]})
    return Study(
        train=train,
        test=test,
        names=["t", "z", "w"],
        priors={0: iv.PriorCurve(truth)},
        effect=effect,
        mediators=mediators,
        error=error,
        steps=1000,
        weight_decay=1e-4,
    )


def diabetes(seed: int) -> Study:
    """Progression is taken to rise with body mass index, blood pressure and blood sugar (s6)."""
    data = load_diabetes()
    inputs, targets = (torch.tensor(part, dtype=torch.float32) for part in (data.data, data.target))
    train, test = split(len(inputs), seed)
    inputs, targets = (
        (part - part[train].mean(0)) / part[train].std(0) for part in (inputs, targets)
    )
    names = list(data.feature_names)
    priors = {names.index(name): "increasing" for name in ("bmi", "bp", "s6")}

    def error(effects: iv.MediatedEffects) -> float:
        return (effects.slopes["controlled"] < 0).float().mean().item()

    return Study(
        train=(inputs[train], targets[train]),
        test=(inputs[test], targets[test]),
        names=names,
        priors=priors,
        effect="controlled",
        mediators={},
        error=error,
        steps=300,
        weight_decay=2e-2,
    )


@dataclass(frozen=True)
class Outcome:
    """One trained model: its effects and their error on the test rows, R2, and training seconds."""

    effects: dict[int, iv.MediatedEffects]
    error: float
    score: float
    seconds: float


def run(study: Study, weight: float, seed: int, shuffle: bool = False) -> Outcome:
    """Train with the penalty times `weight`, and measure on the test rows.

    The controlled effect pairs every t with every row's z, which the data never do, and the penalty
    shapes slopes only where it is taken. `shuffle` takes it at such pairs.
    """
    inputs, targets = study.train
    net = mlp(inputs.shape[1], 1, seed)
    priors = {(0, feature): prior for feature, prior in study.priors.items()}

    def loss() -> Tensor:
        total = nn.functional.mse_loss(net(inputs)[:, 0], targets)
        if weight:
            rows = inputs
            if shuffle:
                shuffled_t = inputs[torch.randperm(len(inputs)), :1]
                rows = torch.cat([shuffled_t, inputs[:, 1:]], dim=1)
            total += weight * iv.credo_penalty(
                net,
                rows,
                priors,
                effect=study.effect,
                mediators=None if study.effect == "controlled" else study.mediators,
            )
        return total

    began = time.perf_counter()
    fit(net, loss, study.steps, study.weight_decay)
    seconds = time.perf_counter() - began
    rows, labels = study.test
    effects = {
        feature: iv.measure_effects(
            net, rows, feature, mediators=study.mediators, names=study.names
        )
        for feature in study.priors
    }
    unexplained = (net(rows)[:, 0] - labels).square().mean() / labels.var(correction=0)
    error = statistics.mean(map(study.error, effects.values()))
    return Outcome(effects, error, 100 * (1 - unexplained.item()), seconds)


def compare(
    title: str, make: Callable[[int], Study], seeds: list[int], weight: float, axes: Any
) -> None:
    """Print each arm over all seeds, and draw the first seed's curves."""
    studies = [make(seed) for seed in seeds]
    arms = [("no prior", 0.0, False), ("CREDO", weight, False)]
    if studies[0].effect == "controlled" and studies[0].mediators:
        arms.append(("CREDO, t shuffled", weight, True))
    last_arm = arms[-1][0]
    for arm, strength, shuffle in arms:
        outcomes = [
            run(study, strength, seed, shuffle) for study, seed in zip(studies, seeds, strict=True)
        ]
        cells = []
        for name, digits in (("error", 3), ("score", 1), ("seconds", 1)):
            values = [getattr(outcome, name) for outcome in outcomes]
            mean, low, high = statistics.mean(values), min(values), max(values)
            cells.append(f"{mean:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})")
        print(f"| {title} | {arm} | {' | '.join(cells)} |", flush=True)
        for ax, (feature, prior) in zip(axes, studies[0].priors.items(), strict=True):
            effects = outcomes[0].effects[feature]
            shown_prior = prior if arm == last_arm else None
            effects.plot(shown_prior, effect=studies[0].effect, label=arm, ax=ax)


def main(argv: list[str] | None = None) -> None:
    """Print a table of means and ranges over the seeds, and save the curves."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--weight", type=float, default=1.0, help="of the penalty (default: 1)")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/credo"), help="folder for the figure"
    )
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)

    figure, (top, bottom) = pyplot.subplots(2, 3, figsize=(10, 6), layout="constrained")
    top[0].set_title("synthetic graph", loc="left")
    bottom[0].set_title("diabetes, in standard deviations", loc="left")
    # torch's first step is slow, so take it before anything is timed.
    net = mlp(1, 1, 0)
    fit(net, lambda: net(torch.ones(1)).sum(), 1)
    print("| data | training | error | test R², % | seconds |\n|---|---|---|---|---|")
    for ax, effect in zip(top, ("controlled", "natural", "total"), strict=True):
        compare(f"synthetic, {effect}", partial(synthetic, effect), args.seeds, args.weight, [ax])
    compare("diabetes", diabetes, args.seeds, args.weight, bottom)
    figure.savefig(args.out / "credo.png")
    print(f"\nThe figure is in {args.out}.")


if __name__ == "__main__":
    main()
