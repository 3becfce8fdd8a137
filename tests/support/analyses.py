"""One small call of every function that runs a dataset, for the contract tests."""

import functools

import torch

import intervene as iv
from tests.support import zoo

SITE = iv.Site("block_output", layer=1, token=-1)
FIRST_TOKEN = iv.Site("block_output", layer=1, token=0)
WORDS = "cat dog bird mat tree house".split()
EXAMPLES = [
    iv.Example(
        f"the {base} sat on",
        {"X": f"the {source} sat on"},
        source,
        base_label=base,
        info={"kind": "animal" if base in WORDS[:3] else "place"},
    )
    for base, source in zip(WORDS * 2, WORDS[1:] + WORDS[:1] + WORDS[2:] + WORDS[:2], strict=True)
]
PROMPTS = [example.base for example in EXAMPLES]
CONTRASTS = [("the red cat", "the blue cat"), ("a red dog", "a blue dog")]
METRIC = {"metric": "logit_difference"}


def new_model():
    return iv.IntervenableModel(zoo.build("llama"), tokenizer=zoo.tokenizer())


model = functools.cache(new_model)


def alignment():
    return iv.Alignment({SITE: iv.Rotation(zoo.WIDTH, {"X": 2}, seed=0)})


@functools.cache
def circuit():
    return iv.patch_edges(model(), EXAMPLES, method="eap", check=0, progress=False)


def _call(function, *arguments, **defaults):
    """`function` on the shared model. An argument that is itself a function is made afresh."""

    def call(**options):
        made = [argument() if callable(argument) else argument for argument in arguments]
        return function(model(), *made, **defaults | options)

    return call


class Signs(torch.nn.Module):
    """An autoencoder with a feature for each sign of each dimension, times `gain`."""

    def __init__(self, gain=1.0):
        super().__init__()
        self.W_enc = torch.nn.Parameter(torch.cat([torch.eye(zoo.WIDTH), -torch.eye(zoo.WIDTH)], 1))
        self.W_dec = torch.nn.Parameter(gain * self.W_enc.data.T)

    def encode(self, x):
        return (x @ self.W_enc).relu()

    def decode(self, features):
        return features @ self.W_dec


def _autoencoder():
    return iv.SparseAutoencoder(Signs(0.9))


def _steering():
    return [iv.SteeringVector(SITE, zoo.WIDTH), iv.Swap(FIRST_TOKEN, iv.SourceOf("X"))]


TRAININGS = {
    "locate": _call(iv.locate, EXAMPLES, EXAMPLES, layers=[0, 1], ranks=1, epochs=1, **METRIC),
    "sweep_das": _call(iv.sweep_das, EXAMPLES, EXAMPLES, layers=[0, 1], epochs=1, **METRIC),
    "train": _call(iv.train, _steering, EXAMPLES, epochs=1, **METRIC),
    "train_das": _call(iv.train_das, alignment, EXAMPLES, epochs=1, **METRIC),
    "train_iit": lambda **options: iv.train_iit(
        new_model(), alignment(), EXAMPLES, **{"epochs": 1} | METRIC | options
    ),
}
ANALYSES = TRAININGS | {
    "Circuit.curve": lambda **options: circuit().curve(model(), EXAMPLES, **options),
    "Circuit.evaluate": lambda **options: circuit().top(50).evaluate(model(), EXAMPLES, **options),
    "audit": _call(iv.audit, alignment, EXAMPLES, **METRIC),
    "brute_force": _call(iv.brute_force, alignment, EXAMPLES, starts=[0, 4], **METRIC),
    "check_autoencoder": _call(iv.check_autoencoder, _autoencoder, PROMPTS, site=SITE),
    "collect": _call(iv.collect, PROMPTS, {"last": SITE}),
    "evaluate": _call(iv.evaluate, alignment, EXAMPLES, **METRIC),
    "explain": _call(iv.explain, alignment, EXAMPLES, check=2),
    "keep_correct": _call(iv.keep_correct, EXAMPLES, metric=lambda logits, labels: labels < 8),
    "logit_lens": _call(iv.logit_lens, EXAMPLES),
    "patch": _call(iv.patch, EXAMPLES, [SITE, iv.Site("mlp_output", layer=0, token=1)]),
    "patch_edges": _call(iv.patch_edges, EXAMPLES, method="eap", check=2),
    "patch_features": _call(iv.patch_features, EXAMPLES, lambda: {SITE: _autoencoder()}, check=2),
    "patch_heads": _call(iv.patch_heads, EXAMPLES, layers=1, heads="all"),
    "patch_tokens": _call(iv.patch_tokens, EXAMPLES, layers=[0, 1]),
    "site_ace": _call(
        iv.site_ace, iv.Site("mlp_output", layer=1, token=-1, dims=0), PROMPTS, [0, 1]
    ),
    "steer": _call(iv.steer, CONTRASTS, SITE),
    "sweep_steering": _call(iv.sweep_steering, CONTRASTS, EXAMPLES, zoo.TEXTS, layers=1),
}
