"""The executor and the trainer, with an intervention that is no alignment."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from intervene.execution.config import ExecutionConfig
from intervene.execution.executor import Executor
from intervene.interventions.intervention import Intervention
from intervene.metrics.readouts import Logits
from intervene.training.config import TrainConfig
from intervene.training.state import TrainState
from intervene.training.trainer import Trainer
from tests.support import zoo
from tests.support.helpers import MAIN_SHORTCUTS, main_shortcuts, wrap

SITE = iv.Site("block_output", layer=1, token=-1)
EXAMPLES = [iv.Example(text, {}, 5) for text in (*zoo.TEXTS, *zoo.OTHERS)]


class Steering(Intervention):
    def __init__(self):
        vector = torch.nn.Parameter(torch.ones(zoo.WIDTH))
        super().__init__([iv.Add(SITE, vector)])

    @property
    def vector(self):
        return self.edits[0].vector


def opened(model, steering, **options):
    config = ExecutionConfig(batch_size=6, **options)
    return Executor.open(model._network, {"train": EXAMPLES}, [steering.locations], config)


def by_hand(model, vector):
    def add(x):
        return torch.cat([x[:, :-1], x[:, -1:] + vector], dim=1)

    with zoo.hooked(*zoo.place(model.net, "block_output", 1), add):
        rows = [model.tokenizer(example.base, return_tensors="pt") for example in EXAMPLES]
        return torch.cat([model.net(row.input_ids).logits[:, -1] for row in rows])


def test_a_prepared_step_runs_again_with_other_parameters():
    model, steering = wrap("gpt2"), Steering()
    vectors = torch.randn(2, zoo.WIDTH, generator=torch.Generator().manual_seed(0))
    expected = [by_hand(model, vector) for vector in vectors]
    with opened(model, steering) as executor:
        step = executor.prepare(executor.batch(np.arange(6)), [steering])
        for vector, logits in zip(vectors, expected, strict=True):
            steering.vector.copy_(vector)
            (outputs,) = executor.forward(step, [Logits()])
            assert_close(outputs[Logits()], logits, atol=1e-4, rtol=1e-4)
        assert (main_shortcuts(executor.plan), executor.plan.fallbacks) == (MAIN_SHORTCUTS, {})


@pytest.mark.parametrize("replay", [True, False])
def test_the_trainer_trains_it_as_a_hand_written_loop_does(replay):
    model, steering = wrap("gpt2"), Steering()
    config = TrainConfig(epochs=3, batch_size=6, lr=0.5, optimizer=torch.optim.SGD)
    with opened(model, steering, replay=replay) as executor:
        Trainer(executor, config).train([TrainState(steering, 0, config)])

    vector = torch.ones(zoo.WIDTH, requires_grad=True)
    for _ in range(3):
        loss = -by_hand(model, vector).log_softmax(-1)[:, 5].mean()
        vector = vector - 0.5 * torch.autograd.grad(loss, vector)[0]
    assert_close(steering.vector.data, vector.data, atol=1e-4, rtol=1e-4)


def test_an_intervention_that_was_not_planned_for_is_refused():
    other = Intervention([iv.Zero(iv.Site("block_output", layer=0, token=0))])
    with opened(wrap("gpt2"), Steering()) as executor, pytest.raises(iv.InputError, match="opened"):
        executor.prepare(executor.batch(np.arange(6)), [other])
