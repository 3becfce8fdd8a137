"""Average causal effects on Fisher's Iris data, and on sequences whose first three steps matter."""

import argparse
from pathlib import Path

import torch
from sklearn.datasets import load_iris
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import intervene as iv
from recipes.fitting import fit, mlp, split


def iris(seed: int) -> tuple[iv.CausalEffect, float]:
    """Each measurement's effect on each species' probability, and the test accuracy."""
    data = load_iris()
    x, y = torch.tensor(data.data, dtype=torch.float32), torch.tensor(data.target)
    train, test = split(len(x), seed)
    mean, scale = x[train].mean(0), x[train].std(0)
    net = mlp(4, 3, seed)

    def logits(rows: Tensor) -> Tensor:  # in centimetres, so that the curves are too
        scores: Tensor = net((rows - mean) / scale)
        return scores

    fit(net, lambda: cross_entropy(logits(x[train]), y[train]), 300, weight_decay=1e-2)
    accuracy = (logits(x[test]).argmax(1) == y[test]).float().mean().item()
    return iv.ace(lambda rows: logits(rows).softmax(1), x, names=data.feature_names), accuracy


class Reader(nn.Module):
    """A GRU that gives the logits of two classes after every step."""

    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(1, 8, batch_first=True), nn.Linear(8, 2)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.gru(x)[0])
        return logits


def make_sequences(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Padded noise, its lengths from 10 to 14, and labels that shift the first three steps by 1."""
    x = 0.2 * torch.randn(count, 14, 1, generator=generator)
    labels = torch.randint(2, (count,), generator=generator)
    x[:, :3] += 2 * labels[:, None, None] - 1
    return x, torch.randint(10, 15, (count,), generator=generator), labels


def sequences(seed: int) -> tuple[iv.SequenceEffect, float, int]:
    """Each step's effect on the probability of class 1, the test accuracy, and the look-back."""
    generator = torch.Generator().manual_seed(seed)
    train, test = make_sequences(500, generator), make_sequences(300, generator)
    torch.manual_seed(seed)
    net = Reader()

    def at_end(x: Tensor, lengths: Tensor) -> Tensor:
        logits: Tensor = net(x)[torch.arange(len(x)), lengths - 1]
        return logits

    def chance(x: Tensor) -> Tensor:
        logits: Tensor = net(x)
        return logits.softmax(2)[:, :, 1:]

    fit(net, lambda: cross_entropy(at_end(*train[:2]), train[2]), 300, weight_decay=1e-3)
    accuracy = (at_end(*test[:2]).argmax(1) == test[2]).float().mean().item()
    rows = [x[:length] for x, length in zip(*test[:2], strict=True)]
    return iv.sequence_ace(chance, rows, names=["input"]), accuracy, iv.lookback(chance, rows)


def main(argv: list[str] | None = None) -> None:
    """Print each seed's effects, and draw the first seed's."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--out", type=Path, default=Path("runs/ace"), help="folder for the figures")
    args = parser.parse_args(argv)
    args.out.mkdir(parents=True, exist_ok=True)

    print("Iris: the range of each measurement's effect on a probability, the largest of 3 species")
    for seed in args.seeds:
        effects, accuracy = iris(seed)
        ranges = zip(effects.names, effects.strength.amax(1).tolist(), strict=True)
        shown = ", ".join(f"{name.removesuffix(' (cm)')} {size:.2f}" for name, size in ranges)
        print(f"  seed {seed}: test accuracy {accuracy:.2f}; {shown}")
        if seed == args.seeds[0]:
            effects.plot(labels=load_iris().target_names).savefig(args.out / "iris.png")

    print("Sequences: the range of each step's effect on the probability of class 1")
    for seed in args.seeds:
        steps, accuracy, reach = sequences(seed)
        sizes = steps.strength.flatten().tolist()
        print(
            f"  seed {seed}: test accuracy {accuracy:.2f}; steps 0 to 2 "
            f"{', '.join(f'{size:.3f}' for size in sizes[:3])}; later steps at most "
            f"{max(sizes[3:]):.3f}; look-back {reach}"
        )
        if seed == args.seeds[0]:
            steps.plot().savefig(args.out / "sequences.png")
    print(f"The figures are in {args.out}.")


if __name__ == "__main__":
    main()
