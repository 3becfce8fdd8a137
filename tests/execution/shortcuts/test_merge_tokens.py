"""Running an edited beginning once must leave every loss and every gradient as it is."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from intervene.execution.shortcuts.merge_tokens import token_ids
from tests.support import zoo
from tests.support.helpers import wrap


class ByRow(iv.SteeringVector):
    """Differs from row to row in training, as dropout does."""

    def forward(self, features):
        spread = torch.arange(len(features)).view(-1, 1, 1) * torch.is_grad_enabled()
        return features + self.vector * (1 + spread)


def at(layer, token, component="block_output", **options):
    return iv.Site(component, layer=layer, token=token, **options)


EDITS = {
    "ends": lambda: [iv.LoReFT(at(0, iv.Ends(3, 3)), zoo.WIDTH, seed=0)],
    # The last tokens reach into the shared beginning, by another amount in each row.
    "overlap": lambda: [iv.DiReFT(at(n, iv.Ends(1, 5)), zoo.WIDTH, seed=n) for n in (0, 1)],
    # It starts at zero, so rows are equal in value where they are not in gradient.
    "zero": lambda: [iv.SteeringVector(at(0, [0, -5]), zoo.WIDTH)],
    "inside": lambda: [iv.LoReFT(at(0, iv.Ends(2, 2), "mlp_output"), zoo.WIDTH, seed=0)],
    "mean": lambda: [iv.LoReFT(at(0, [0, -1], across="mean"), zoo.WIDTH, seed=0)],
    "own": lambda: [ByRow(at(0, 0), zoo.WIDTH)],
}


@pytest.mark.parametrize("family", ["gpt2", "llama", "gpt_neox"])
@pytest.mark.parametrize("kind", EDITS)
def test_training_is_that_of_the_plain_run(family, kind):
    rng, model = np.random.default_rng(0), wrap(family)
    shared = rng.integers(3, 12, 12).tolist()
    prompts = [shared + rng.integers(3, 12, 1 + n % 3).tolist() for n in range(8)]
    examples = [iv.Example(torch.tensor(ids), {}, [4, 5][: 1 + ids[-1] % 2]) for ids in prompts]
    options = {"epochs": 2, "lr": 0.5, "optimizer": torch.optim.SGD, "progress": False}
    fast, plain = (
        iv.train(model, EDITS[kind](), examples, replay=replay, **options)
        for replay in (True, False)
    )
    assert "merge_tokens" in fast.plan.shortcuts
    assert_close(fast.losses, plain.losses, atol=1e-5, rtol=1e-5)
    assert_close(*(fit.intervention.state_dict() for fit in (fast, plain)), atol=1e-4, rtol=1e-4)


def test_tokens_share_an_id_only_while_all_before_them_agree():
    class Row:
        def __init__(self, *ids):
            self.fields = {"input_ids": ids}

    marks = np.zeros((4, 3, 1), dtype=int)
    marks[3, 1] = 1
    found = token_ids([Row(7, 8, 9), Row(7, 5, 9), Row(7, 8), Row(7, 8, 9)], marks)
    assert found.tolist() == [[0, 1, 2], [0, 3, 4], [0, 1, -1], [0, 5, 6]]
