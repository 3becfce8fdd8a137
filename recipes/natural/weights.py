"""The demo's direction at each weight of the penalty, and how far from natural its swaps lie."""

from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

import intervene as iv
from recipes import ioi
from recipes.runs import Row, Run

# Settings are chosen on these names. They are in neither of the demo's lists.
VALIDATION_NAMES = (
    "Martin Oliver Sophie Grace Jack Lucy Simon Victoria Adam Rose Carl Jane Luke Ruth Ryan Maria"
).split()
WEIGHTS = (0.0, 0.0005, 0.002, 0.005, 0.02)
LAYERS = 8, 10  # the swap's, and a later one at which to look at what it has led to
SITES = {str(layer): iv.Site("block_output", layer=layer, token=-1) for layer in LAYERS}


class Curve:
    """Trains on the demo's examples, and scores on those of `names`. `scale` shrinks both."""

    def __init__(
        self, run: Run, model: iv.IntervenableModel, names: list[str], seed: int, scale: float
    ) -> None:
        self.run = run
        self.model = model
        self.seed = seed
        self.site = SITES[str(LAYERS[0])]
        train, test, self.flips = (int(count * scale) for count in (200, 150, 100))
        self.train = ioi.make_examples(ioi.TRAIN_NAMES, train, self.flips, seed)
        self.test = ioi.make_examples(names, test, self.flips, seed)
        self.others = ioi.make_examples(names, 2 * test, 0, seed + 1000)
        self.cache = iv.Cache()

    def rows(self, weights: Sequence[float]) -> list[Row]:
        """A row for each weight, where 0 is plain DAS, and one for the difference of means."""
        rows = [self.run.step(f"weight-{weight}", partial(self._das, weight)) for weight in weights]
        return [*rows, self.run.step("means", self._means)]

    def _das(self, weight: float) -> Row:
        width = self._natural[str(LAYERS[0])].shape[-1]
        start = iv.Alignment({self.site: iv.Rotation(width, {"slot": 1}, seed=self.seed)})
        fit = iv.train_das(
            self.model,
            start,
            self.train,
            batch_size=20,
            natural=weight,
            seed=self.seed,
            cache=self.cache,
        )
        return {"method": "das", "weight": weight} | self._scores(fit.alignment)

    def _means(self) -> Row:
        return {"method": "mean"} | self._scores(
            ioi.between_means(self.model, self.site, self.train)
        )

    def _scores(self, alignment: iv.Alignment) -> Row:
        report = iv.audit(self.model, alignment, self.test, refit=False, cache=self.cache)
        bases, sources = (reads[str(LAYERS[0])] for reads in self._unswapped)
        subspace = alignment[self.site]["slot"]
        with torch.no_grad():
            edit = iv.Set(self.site, subspace.encode(sources), subspace=subspace)
            prompts = [example.base for example in self.test[: len(bases)]]
            swapped = self.model(prompts, [edit], read=SITES).reads
        nearest = {
            f"nearest_{name}": distance(swapped[name][:, 0], natural)
            / distance(self._unswapped[0][name], natural)
            for name, natural in self._natural.items()
        }
        controls = {name: report.controls[name].iia for name in ("cause", "isolation")}
        return controls | {"divergence": max(report.divergence.values())} | nearest

    @cached_property
    def _unswapped(self) -> list[dict[str, Tensor]]:
        """The activations of the flips' bases and of their sources."""
        flips = self.test[: self.flips]
        bases = [example.base for example in flips]
        sources = [example.sources["slot"] for example in flips]
        return [self._read(bases), self._read(sources)]

    @cached_property
    def _natural(self) -> dict[str, Tensor]:
        """The activations of other prompts with the same names."""
        used = {
            prompt for example in self.test for prompt in (example.base, example.sources["slot"])
        }
        return self._read([example.base for example in self.others if example.base not in used])

    def _read(self, prompts: list[str]) -> dict[str, Tensor]:
        return {
            name: values[:, 0] for name, values in iv.collect(self.model, prompts, SITES).items()
        }


def distance(points: Tensor, natural: Tensor) -> float:
    """The mean Euclidean distance from each of `points` to the nearest of `natural`."""
    return float(torch.cdist(points.cpu(), natural.cpu()).amin(1).mean())


def draw(rows: Sequence[Row], file: Path) -> None:
    """Plot the IIA on flips against the divergence, and against the distance to a natural input."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    later = f"nearest_{LAYERS[1]}"
    titles = {
        "divergence": "divergence at the site",
        later: f"distance to the nearest natural activation\nat layer {LAYERS[1]} (unswapped = 1)",
    }
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), titles.items(), strict=True):
        natural = [row for row in rows if row.get("weight")]
        distances = [row[key] for row in natural]
        axes.plot(distances, [row["cause"] for row in natural], "o-", label="natural=")
        for row in natural:
            point = row[key], row["cause"]
            axes.annotate(f"{row['weight']:g}", point, (6, -3), textcoords="offset points", size=8)
        for row in rows:
            if row.get("weight"):
                continue
            label = "plain DAS" if row["method"] == "das" else "difference of means"
            axes.plot(row[key], row["cause"], "s", label=label)
        axes.set_xlabel(title)
        axes.margins(0.08)
        axes.locator_params("x", nbins=5)
    figure.axes[0].set(xscale="log", ylabel="held-out IIA on flips")
    ticks = [3, 5, 10, 20, 50]
    figure.axes[0].set_xticks(ticks, [str(tick) for tick in ticks])
    figure.axes[0].minorticks_off()
    figure.axes[0].legend(frameon=False)
    figure.savefig(file, dpi=130)
