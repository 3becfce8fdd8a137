"""Small jobs for the tests."""

import random

import torch

import intervene as iv
from tests.support import zoo

MAIN_SHORTCUTS = ("cache_sources", "skip_upstream", "reuse_prefix", "trim_logits")


def main_shortcuts(plan):
    return tuple(name for name in plan.shortcuts if name in MAIN_SHORTCUTS)


def wrap(family, **options):
    tokenizer = zoo.tokenizer(special=family in ("bert", "roberta"))
    return iv.IntervenableModel(zoo.build(family, **options), tokenizer=tokenizer)


def sentence(rng):
    return " ".join(rng.choices(zoo.WORDS[4:24], k=rng.randint(3, 7)))


def text_examples(count=7, seed=0):
    """Rows of several lengths that swap X, Y or both."""
    rng = random.Random(seed)
    return [
        iv.Example(
            sentence(rng),
            {name: sentence(rng) for name in ("X", "Y", "XY")[index % 3]},
            rng.randrange(zoo.CLASSES),
        )
        for index in range(count)
    ]


def tensor_examples(count=7, shape=(6,), seed=0):
    generator = torch.Generator().manual_seed(seed)

    def draw():
        return torch.randn(shape, generator=generator)

    return [
        iv.Example(draw(), {name: draw() for name in ("X", "Y", "XY")[i % 3]}, i % zoo.CLASSES)
        for i in range(count)
    ]


def align(site, width=zoo.WIDTH, **options):
    return iv.Alignment({site: iv.Rotation(width, {"X": 2, "Y": 3}, seed=1, **options)})


def train(model, alignment, examples, **options):
    options = {"epochs": 2, "batch_size": 3, "progress": False, **options}
    return iv.train_das(model, alignment, examples, **options)


def both_paths(model, alignment, examples, tolerance=1e-4, **options):
    """Train with and without shortcuts, check that they agree, and return the tuned fit."""
    tuned = train(model, alignment, examples, **options)
    plain = train(model, alignment, examples, replay=False, **options)
    assert plain.plan.shortcuts == ()
    torch.testing.assert_close(tuned.losses, plain.losses, atol=tolerance, rtol=tolerance)
    return tuned


def first_step(model, alignment, examples, **options):
    """The logits (in shuffled order), gradient and plan of one whole-batch step."""
    seen = {}

    class Recorder(torch.optim.SGD):
        def step(self):
            seen["gradient"] = self.param_groups[0]["params"][0].grad.clone()

    def loss(logits, labels):
        seen["logits"] = logits.detach()
        return torch.nn.functional.cross_entropy(logits, labels)

    size = len(examples)
    fit = train(
        model,
        alignment,
        examples,
        epochs=1,
        batch_size=size,
        loss=loss,
        optimizer=Recorder,
        **options,
    )
    return seen["logits"], seen["gradient"], fit.plan
