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
    measurements = torch.tensor(data.data, dtype=torch.float32)
    species = torch.tensor(data.target)
    train, test = split(len(measurements), seed)
    mean, scale = measurements[train].mean(0), measurements[train].std(0)
    net = mlp(4, 3, seed)

    def logits(rows: Tensor) -> Tensor:  # in centimetres, so that the curves are too
        scores: Tensor = net((rows - mean) / scale)
        return scores

    fit(
        net,
        lambda: cross_entropy(logits(measurements[train]), species[train]),
        300,
        weight_decay=1e-2,
    )
    accuracy = (logits(measurements[test]).argmax(1) == species[test]).float().mean().item()
    effects = iv.ace(lambda rows: logits(rows).softmax(1), measurements, names=data.feature_names)
    return effects, accuracy


class SequenceClassifier(nn.Module):
    """A GRU that gives the logits of two classes after every step."""

    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(1, 8, batch_first=True)
        self.head = nn.Linear(8, 2)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.gru(x)[0])
        return logits


def make_sequences(count: int, generator: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Padded noise, its lengths from 10 to 14, and labels that shift the first three steps by 1."""
    inputs = 0.2 * torch.randn(count, 14, 1, generator=generator)
    labels = torch.randint(2, (count,), generator=generator)
    inputs[:, :3] += 2 * labels[:, None, None] - 1
    return inputs, torch.randint(10, 15, (count,), generator=generator), labels


def sequences(seed: int) -> tuple[iv.SequenceEffect, float, int]:
    """Each step's effect on the probability of class 1, the test accuracy, and the look-back."""
    generator = torch.Generator().manual_seed(seed)
    train_inputs, train_lengths, train_labels = make_sequences(500, generator)
    test_inputs, test_lengths, test_labels = make_sequences(300, generator)
    torch.manual_seed(seed)
    net = SequenceClassifier()

    def last_logits(inputs: Tensor, lengths: Tensor) -> Tensor:
        logits: Tensor = net(inputs)[torch.arange(len(inputs)), lengths - 1]
        return logits

    def probability(inputs: Tensor) -> Tensor:
        logits: Tensor = net(inputs)
        return logits.softmax(2)[:, :, 1:]

    def loss() -> Tensor:
        return cross_entropy(last_logits(train_inputs, train_lengths), train_labels)

    fit(net, loss, 300, weight_decay=1e-3)
    accuracy = (
        (last_logits(test_inputs, test_lengths).argmax(1) == test_labels).float().mean().item()
    )
    rows = [padded[:length] for padded, length in zip(test_inputs, test_lengths, strict=True)]
    return (
        iv.sequence_ace(probability, rows, names=["input"]),
        accuracy,
        iv.lookback(probability, rows),
    )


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
