"""The cells of Table 1, and the run times of Table 4."""

import math
from dataclasses import dataclass
from functools import lru_cache

import safetensors.torch

import intervene as iv
from recipes.equality import task
from recipes.runs import Row, Run

RANKS = {16: (1, 2, 8), 32: (2, 4, 16)}
VALIDATION, TEST = 1920, 19_200


@dataclass(frozen=True)
class Budget:
    """How long a rotation trains."""

    examples: int
    epochs: int
    batch_size: int
    lr: float


BUDGETS = {
    "default": Budget(examples=12_800, epochs=10, batch_size=640, lr=5e-2),
    "paper": Budget(examples=640_000, epochs=10, batch_size=6400, lr=1e-3),
}


@lru_cache(maxsize=3)
def _examples(hypothesis: str, count: int, seed: int) -> tuple[iv.Counterfactuals, ...]:
    return task.examples(hypothesis, [count, VALIDATION, TEST], seed)


class TrainedNetwork:
    """One trained network. Its seed also fixes its examples and the start of its rotations."""

    def __init__(self, run: Run, training: str, width: int, seed: int, device: str) -> None:
        self.run = run
        self.training = training
        self.width = width
        self.seed = seed
        self.name = f"{training}-width{width}-seed{seed}"
        file = run.folder / "networks" / f"{self.name}.safetensors"

        def train() -> Row:
            net, accuracy = task.trained(width, task.TRAININGS[training], seed, device)
            file.parent.mkdir(exist_ok=True)
            safetensors.torch.save_file(net.state_dict(), file)
            return {"accuracy": accuracy}

        self.accuracy = run.step(f"network-{self.name}", train)["accuracy"]
        net = task.network(width)
        net.load_state_dict(safetensors.torch.load_file(file))
        self.model = iv.IntervenableModel(net.to(device))

    def cells(self, rank: int, layer: int, budget: Budget) -> list[Row]:
        """Every hypothesis and method for one size of subspace at one layer."""
        site = task.site(layer)
        rows = []
        for hypothesis, variables in task.VARIABLES.items():
            name = f"{self.name}-{hypothesis}-layer{layer}-rank{rank}"
            cell = {"hypothesis": hypothesis, "rank": rank, "layer": layer}
            start = iv.Rotation(self.width, dict.fromkeys(variables, rank), seed=self.seed)
            learned, record = self._fit(name, iv.Alignment({site: start}), hypothesis, budget)
            for method in ("das", "brute_force", "localist"):
                score = self._score(name, method, learned, hypothesis, budget)
                rows.append(cell | score | (record if method == "das" else {}))
            if (hypothesis, layer) == ("left", 1):
                name = f"{self.name}-identity_in_left-layer1-rank{rank}"
                inner = iv.Nested(learned[site], {"w": math.ceil(rank / 2)}, seed=self.seed)
                nested = iv.Alignment({site: inner})
                record = {}
                if rank > 1:  # one direction has no room to turn in
                    nested, record = self._fit(name, nested, "identity", budget)
                score = self._score(name, "das", nested, "identity", budget)
                rows.append(cell | score | record | {"hypothesis": "identity_in_left"})
        common = {"site": "hidden", "width": self.width, "seed": self.seed}
        return [
            row | common | {"training": self.training, "accuracy": self.accuracy} for row in rows
        ]

    def timings(self) -> Row:
        """The seconds for one fit of the paper's size, and for one window for each neuron."""
        site = task.site(1)
        half = self.width // 2
        budget = BUDGETS["paper"]
        start = iv.Rotation(self.width, {"left": half, "right": half}, seed=self.seed)
        name = f"{self.name}-timed"
        _examples("both", budget.examples, self.seed)  # drawn outside the timed step
        learned, record = self._fit(name, iv.Alignment({site: start}), "both", budget)
        iia = self._score(name, "das", learned, "both", budget)["iia"]

        examples = _examples("left", TEST, self.seed)[0]
        shape = iv.Alignment({site: iv.Neurons(self.width, {"left": 1})})

        def search() -> Row:
            result = iv.brute_force(self.model, shape, examples, batch_size=6400, progress=False)
            return {"tried": len(result.rows)}

        return {"das": record["seconds"], "iia": iia, **self.run.step(f"search-{name}", search)}

    def audit(self, rank: int, layer: int, budget: Budget) -> str:
        """The audit of one cell of `both`. The fit is repeated, as refits need more than a save."""
        start = iv.Rotation(self.width, dict.fromkeys(task.VARIABLES["both"], rank), seed=self.seed)

        def compute() -> iv.Audit:
            fit = self._train(iv.Alignment({task.site(layer): start}), "both", budget)
            test = _examples("both", budget.examples, self.seed)[2]
            return iv.audit(self.model, fit, test, batch_size=6400, progress=False)

        return self.run.audit(f"{self.name}-both-layer{layer}-rank{rank}", compute)

    def _train(self, start: iv.Alignment, hypothesis: str, budget: Budget) -> iv.Fit:
        train, validation, _ = _examples(hypothesis, budget.examples, self.seed)
        return iv.train_das(
            self.model,
            start,
            train,
            validation=validation,
            epochs=budget.epochs,
            batch_size=budget.batch_size,
            lr=budget.lr,
            seed=self.seed,
            progress=False,
        )

    def _fit(
        self, name: str, start: iv.Alignment, hypothesis: str, budget: Budget
    ) -> tuple[iv.Alignment, Row]:
        learned, record = self.run.fit(name, lambda: self._train(start, hypothesis, budget))
        return learned, record | {"alignment": learned}

    def _score(
        self, name: str, method: str, learned: iv.Alignment, hypothesis: str, budget: Budget
    ) -> Row:
        def score() -> Row:
            _, validation, test = _examples(hypothesis, budget.examples, self.seed)
            alignment = iv.nearest_localist(learned) if method == "localist" else learned
            if method == "brute_force":
                alignment = iv.brute_force(
                    self.model, learned, validation, batch_size=6400, progress=False
                ).alignment
            result = iv.evaluate(self.model, alignment, test, batch_size=6400, progress=False)
            return {"iia": result.iia, "no_intervention": result.no_intervention.iia}

        return self.run.step(f"{method}-{name}", score) | {"method": method}
