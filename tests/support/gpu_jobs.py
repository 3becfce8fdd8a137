"""Jobs that run on a real GPU and on the pretend one."""

import torch

import intervene as iv
from tests.support import zoo
from tests.support.pairs import pairs


def site(token):
    return iv.Site("block_output", layer=0, token=token)


def circuits_and_reft(model):
    """Numbers from each analysis that has passes of its own, and from a ReFT."""
    some, quiet = pairs(), {"progress": False}
    edges = iv.patch_edges(model, some, steps=2, check=1, **quiet)
    alignment = iv.Alignment({site(-1): iv.Rotation(zoo.WIDTH, {"X": 2}, seed=0)})
    explained = iv.explain(model, alignment, some, check=1, **quiet)
    answers = [iv.Example(example.base, {}, [5, 6]) for example in some]
    edits = [
        iv.LoReFT(site(iv.Ends(1, 1)), zoo.WIDTH, seed=0),
        iv.SteeringVector(site(None), zoo.WIDTH),
    ]
    return [
        edges.scores,
        edges.top(40).evaluate(model, some, **quiet).value,
        iv.patch_heads(model, some, method="attribution", check=0, **quiet).values,
        explained.writers,
        explained.readers,
        iv.train(model, edits, answers, epochs=2, optimizer=torch.optim.SGD, **quiet).losses,
    ]
