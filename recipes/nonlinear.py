"""Non-linear DAS finds a variable in an untrained network, and the audit says so.

After Sutter et al. (arXiv 2507.08802). The task is whether w = x and y = z, for four vectors. The
left relation is aligned with a network's first hidden layer, before and after it learns the task.
"""

import argparse
import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

import intervene as iv
from recipes import tables
from recipes.equality import task
from recipes.fitting import fit

CAUSAL_MODEL = iv.CausalModel(
    ["w", "x", "y", "z"],
    {
        "left": lambda w, x: (w == x).all(-1),
        "right": lambda y, z: (y == z).all(-1),
        "both": lambda left, right: left & right,
    },
    batched=True,
)
WIDTH, SIZES = 64, {"left": 8}
EXAMPLES = (25_600, 1920, 3840)  # for training, validation and the test
EPOCHS, TASK_STEPS = 8, 1000
CONTROLS = ("none", "task", "random_model")


def network(seed: int, *, is_trained: bool) -> nn.Module:
    """An MLP as PyTorch initialises it, or the same one after it has learned the task."""
    torch.manual_seed(seed)
    net = task.network(WIDTH)
    seeds = itertools.count(1_000_000 * (seed + 1))

    def loss() -> Tensor:
        objects = task.sample(512, next(seeds))
        labels = CAUSAL_MODEL.run(objects)["both"].long()
        return nn.functional.cross_entropy(net(task.joined(**objects)), labels)

    if is_trained:
        fit(net, loss, TASK_STEPS, weight_decay=1e-4)
    return net


def audited(
    net: nn.Module, basis: iv.Basis, examples: Sequence[iv.Counterfactuals], seed: int
) -> iv.Audit:
    """Train `basis` in `net`, and audit it on held-out examples."""
    model = iv.IntervenableModel(net)
    train, validation, test = examples
    trained = iv.train_das(
        model,
        iv.Alignment({task.site(1): basis}),
        train,
        validation=validation,
        epochs=EPOCHS,
        batch_size=256,
        lr=0.04,
        schedule="linear",
        warmup=0.05,
        seed=seed,
        progress=False,
    )
    return iv.audit(model, trained, test, refit=["random_model"], seed=seed, progress=False)


def main(argv: list[str] | None = None) -> None:
    """Print a row for each network and basis, and the verdict on the untrained, non-linear one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of networks, examples and bases")
    seed = parser.parse_args(argv).seed

    examples = iv.counterfactuals(
        CAUSAL_MODEL,
        task.sample,
        ["left"],
        sizes=EXAMPLES,
        to_input=task.joined,
        changed=0.5,
        seed=seed,
    )
    bases = (
        iv.Rotation(WIDTH, SIZES, seed=seed),
        iv.Invertible(WIDTH, SIZES, layers=3, hidden=128, seed=seed),
    )
    reports = {}
    for name in ("untrained", "trained"):
        net = network(seed, is_trained=name == "trained")
        for basis in bases:
            reports[name, type(basis).__name__] = audited(net, basis, examples, seed)
    rows = [
        [
            *names,
            f"{report.iia:.3f}",
            *(f"{report.controls[control].iia:.3f}" for control in CONTROLS),
            f"{max(report.divergence.values()):.1f}",
            ", ".join(getattr(flag, "name", flag) for flag in report.flags),
        ]
        for names, report in reports.items()
    ]
    print(tables.markdown(["network", "basis", "IIA", *CONTROLS, "divergence", "flags"], rows))
    print(f"\nInvertible, in the untrained network:\n{reports['untrained', 'Invertible'].verdict}")


if __name__ == "__main__":
    main()
