"""The kinds of network in the zoo, and how a seed draws one."""

import math
import random
from dataclasses import dataclass, replace

import torch

import intervene as iv
from recipes.calibration.networks import SITE, Planted, Trained, Wiring, set_margin
from recipes.calibration.tasks import Task

SOUND = ("planted", "trained")
# Each fault, and the flags that are meant for it.
FAULTS = {
    "dormant": ("dormant",),
    "amplified": ("excess",),
    "off_distribution": ("divergence",),
    "backup": ("not_necessary",),
    "duplicate": ("incomplete",),
    "absent": ("no_better",),
    "merged": ("not_isolated", "weak_cause", "no_better"),
    "memorising_fit": ("memorisation",),
    "memorising_network": ("poor_task",),
}
# A sound network, but a subspace with spare dimensions. It is measured, and sets no limit.
KINDS = (*SOUND, "oversized", *FAULTS)
# The rules under which a fault can arise, if not all three.
_RULES = {
    "off_distribution": ["copy"],  # the loss must reward a swap that goes too far
    "backup": ["copy", "modular"],  # the stronger copy must be enough to change the answer
    "duplicate": ["sum"],  # the loss must punish a swap of both copies
    "merged": ["sum"],
}
_STEPS, _BATCH_SIZE = 48, 128


@dataclass(frozen=True)
class Design:
    """All that a seed chooses for one network.

    Attributes:
        strength: Where the fault lies in its range, from the mildest (0) to the worst (1).
        wiring: That of a planted network, or `None` for one trained by interchange.
        margin: The mean lead of the network's top logit over the next.
        inputs: The number of inputs that the training examples share, if they do.
    """

    kind: str
    seed: str
    strength: float
    task: Task
    wiring: Wiring | None
    width: int
    depth: int
    margin: float
    rank: int
    train: int
    test: int
    inputs: int | None = None


def design(kind: str, seed: str) -> Design:
    """A sound network of random sizes, with the fault of that `kind` then put in."""
    rng = random.Random(seed)
    strength = rng.random()
    width = rng.choice([16, 32, 64, 128])

    def between(mildest: float, worst: float) -> float:
        return mildest + strength * (worst - mildest)

    task = Task(
        rule=rng.choice(_RULES.get(kind, ["copy", "modular", "sum"])),
        classes=rng.randint(2, 4),
        y_weight=rng.uniform(0.3, 1),
        noise=rng.uniform(0, 0.15),
        distractors=width,
    )
    if task.rule != "sum":  # classes lie far apart
        task = replace(task, noise=3 * task.noise)
    wiring = Wiring(
        y_at_site=rng.random() < 0.5,
        scale=rng.uniform(0.5, 2),
        decay=rng.random(),
        leak=rng.uniform(0, 0.1),
        has_null_space=rng.random() < 0.5,
    )
    sound = Design(
        kind=kind,
        seed=seed,
        strength=strength,
        task=task,
        wiring=wiring,
        width=width,
        depth=rng.randint(1, 3),
        margin=rng.uniform(2, 5),
        rank=task.size,
        train=rng.choice([256, 512, 1024, 2048]),
        test=rng.choice([100, 200, 400]),
    )
    # A direction that the later layers weigh heavily, but that adds little, as it hardly varies.
    gain = 2 * 5 ** (strength if kind == "off_distribution" else rng.random())
    idle = replace(wiring, spare_read=gain, spare_scale=rng.uniform(0.01, 0.15) / gain)

    match kind:
        case "planted":
            return sound
        case "oversized":
            return replace(sound, rank=task.size + rng.randint(1, 2))
        case "trained":
            return replace(sound, wiring=None, task=replace(task, distractors=rng.randint(0, 16)))
        case "dormant":
            used = between(0.2, 0)
            wiring = replace(idle, x_read=used, x_around=1 - used, has_null_space=True)
        case "amplified":
            used = between(0.45, 0.15)
            wiring = replace(idle, x_read=used, x_around=1 - used, has_null_space=False)
        case "off_distribution":
            wiring = replace(idle, has_null_space=False)
        case "backup":
            around = between(0.25, 0.45)
            wiring = replace(wiring, x_read=1 - around, x_around=around)
        case "duplicate":
            second = between(0.6, 1)
            wiring = replace(
                wiring, spare_is_copy=True, spare_scale=0.05, spare_read=second, x_around=-second
            )
        case "absent":
            wiring = replace(wiring, x_held=between(0.3, 0), x_read=0, x_around=1)
        case "merged":
            sound = replace(sound, task=replace(task, y_weight=between(1, 2)))
            wiring = replace(wiring, y_merged=True)
        case "memorising_fit":
            width = rng.choice([64, 128])
            sound = replace(sound, width=width, task=replace(task, distractors=width))
            sound = replace(sound, train=round(between(24, 8)))
            wiring = replace(wiring, decay=0)
        case "memorising_network":
            task = replace(task, noise=between(1.5, 3), distractors=32)
            return replace(sound, task=task, wiring=None, train=1024, inputs=rng.randint(32, 96))
        case _:
            raise ValueError(f"{kind!r} is not one of {KINDS}.")
    return replace(sound, wiring=wiring)


class NetworkWithFit:
    """The network of a design, with its examples and a fit of DAS from a random start."""

    def __init__(self, design: Design) -> None:
        torch.manual_seed(random.Random(design.seed).getrandbits(32))
        task = design.task
        self.train = task.examples(design.train, design.inputs)
        self.test = task.examples(design.test)
        self.net: Planted | Trained
        if design.wiring:
            self.net = Planted(task, design.wiring, design.depth)
        else:
            taught = self.train if design.inputs else task.examples(2048)
            self.net = Trained(task, taught, design.width, design.rank, design.depth)
        set_margin(self.net, task, design.margin)
        self.model = iv.IntervenableModel(self.net)
        self.fit = iv.train_das(
            self.model,
            iv.Alignment({SITE: iv.Rotation(design.width, {"x": design.rank})}),
            self.train,
            epochs=math.ceil(_STEPS / math.ceil(design.train / _BATCH_SIZE)),
            batch_size=_BATCH_SIZE,
            lr=0.1,
            schedule="linear",
            progress=False,
        )

    def audit(self) -> iv.Audit:
        """The audit of the fit, with every refit on which a flag depends."""
        refit = "shuffled_labels arbitrary_labels random_model complement other_seeds".split()
        return iv.audit(self.model, self.fit, self.test, refit=refit, progress=False)
