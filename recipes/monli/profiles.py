"""The sizes of a run: the paper's, those that suit two cores, and those of a smoke test."""

import math
from dataclasses import dataclass, replace

from recipes.monli.finetune import AuthorsTuning, Tuning


@dataclass(frozen=True)
class Budget:
    """How long a rotation trains, and on how many examples it is scored.

    Attributes:
        both: The factor by which the hypothesis with two variables has more training examples.
        shared: Divide the examples by the number of blocks after the site, so that a fit costs
            about the same at every layer.
    """

    examples: int
    epochs: int
    batch_size: int
    lr: float
    held_out: int
    both: float = 1
    shared: bool = False

    def __str__(self) -> str:
        count = f"{self.examples:,}"
        if self.shared:
            count += " / (blocks after the site)"
        more = "" if self.both == 1 else f" ({self.both:g} times as many for `both`)"
        return (
            f"{self.epochs} x {count} examples{more}, batches of {self.batch_size}, rate "
            f"{self.lr:g}; scored on {self.held_out:,}"
        )


@dataclass(frozen=True)
class Profile:
    """What a run does. Layers and ranks are in twelfths of the model's depth and width.

    Attributes:
        table: For the cells of Table 2.
        curves: For one longer fit of each hypothesis, at the paper's best cell.
        screen: For each fit of the site search.
        final: For the fits at the sites that the search chooses.
    """

    tuning: Tuning
    table: Budget
    curves: Budget
    screen: Budget
    final: Budget
    ranks: tuple[int, ...] = (1, 2, 4)
    table_layers: tuple[int, ...] = (7, 9, 11)
    search_layers: tuple[int, ...] = (4, 6)
    seeds: tuple[int, ...] = (0, 1, 2)


@dataclass(frozen=True)
class Protocol:
    """The sizes of a run of the authors' protocol.

    Attributes:
        table: For the fits at the first token.
        words: For the fit at the two words. Both audits take its number of test examples.
        steps_between_saves: A fit also adds a point to its curve this often.
        curve_examples: The number of training examples, and of test examples, behind each point.
    """

    tuning: AuthorsTuning
    table: Budget
    words: Budget
    steps_between_saves: int
    curve_examples: int
    seeds: tuple[int, ...] = (0, 1, 2)


_PAPER = Budget(examples=10_000, epochs=5, batch_size=64, lr=2e-3, held_out=1920, both=2.4)
_TINY = Budget(examples=32, epochs=1, batch_size=16, lr=1e-2, held_out=16)
PROFILES = {
    "default": Profile(
        Tuning(lr=5e-5, batch_size=16, epochs=6, enough=0.95, train_embeddings=False),
        table=Budget(examples=960, epochs=1, batch_size=16, lr=1e-2, held_out=128, shared=True),
        curves=Budget(examples=480, epochs=5, batch_size=16, lr=1e-2, held_out=128),
        screen=Budget(examples=320, epochs=1, batch_size=8, lr=1e-2, held_out=96),
        final=Budget(examples=640, epochs=1, batch_size=8, lr=1e-2, held_out=400, both=2),
    ),
    "paper": Profile(
        Tuning(2e-5, 32, epochs=5, enough=math.inf, train_embeddings=True, examples=10_000),
        table=_PAPER,
        curves=_PAPER,
        screen=replace(_PAPER, epochs=1),
        final=_PAPER,
        search_layers=(2, 4, 6, 8, 10),
    ),
    "quick": Profile(
        Tuning(5e-5, 16, epochs=1, enough=0.95, train_embeddings=False, examples=320),
        table=_TINY,
        curves=replace(_TINY, epochs=2),
        screen=_TINY,
        final=_TINY,
        ranks=(1,),
        table_layers=(9,),
        search_layers=(8,),
        seeds=(0,),
    ),
}
PROTOCOLS = {
    "paper": Protocol(
        AuthorsTuning(2e-5, 32, epochs=5, enough=math.inf, train_embeddings=True, examples=10_000),
        table=_PAPER,
        words=PROFILES["default"].final,
        steps_between_saves=80,
        curve_examples=256,
    ),
    "quick": Protocol(
        AuthorsTuning(2e-5, 32, epochs=1, enough=math.inf, train_embeddings=True, examples=64),
        table=replace(_TINY, epochs=2),
        words=_TINY,
        steps_between_saves=2,
        curve_examples=16,
        seeds=(0,),
    ),
}
