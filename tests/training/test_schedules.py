"""Learning-rate schedules, against those of transformers."""

import pytest
import torch
import transformers

import intervene as iv
from tests.support import zoo
from tests.support.helpers import align, text_examples, train, wrap

SITE = iv.Site("block_output", layer=1, token=-1)


@pytest.mark.parametrize("warmup", [0, 0.25])
@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_each_step_has_the_rate_that_transformers_gives(schedule, warmup):
    rates, expected, steps = [], [], 8

    class Recorder(torch.optim.SGD):
        def step(self):
            rates.append(self.param_groups[0]["lr"])

    options = {"schedule": schedule, "warmup": warmup, "lr": 0.5, "optimizer": Recorder}
    train(wrap("gpt2"), align(SITE), text_examples(12), **options)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    name = schedule.replace("constant", "constant_with_warmup")
    scheduler = transformers.get_scheduler(name, optimizer, int(warmup * steps), steps)
    for _ in range(steps):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert rates == pytest.approx(expected)


def test_a_stopped_sweep_goes_on_along_its_schedule(tmp_path):
    class Stopping(torch.optim.SGD):
        steps_left = float("inf")

        def step(self):
            Stopping.steps_left -= len(self.param_groups[0]["params"][0]) == zoo.WIDTH
            if Stopping.steps_left < 0:
                raise KeyboardInterrupt
            super().step()

    def sweep(**more):
        options = {"schedule": "linear", "warmup": 0.25, "epochs": 3, "batch_size": 3, "lr": 0.5}
        options |= {"sites": [SITE], "optimizer": Stopping, "progress": False}
        return iv.sweep_das(wrap("gpt2"), text_examples(12), text_examples(), **options | more)

    whole, Stopping.steps_left = sweep(), 6
    with pytest.raises(KeyboardInterrupt):
        sweep(out=tmp_path)
    Stopping.steps_left = 8
    assert sweep(out=tmp_path).fit().losses == pytest.approx(whole.fit().losses)
    with pytest.raises(iv.StorageError, match="schedule"):
        sweep(out=tmp_path, schedule="cosine")


def test_without_shuffling_the_examples_come_as_given():
    seen, examples = [], text_examples(9)

    def loss(logits, labels):
        seen.extend(labels.tolist() if logits.requires_grad else [])
        return torch.nn.functional.cross_entropy(logits, labels)

    train(wrap("gpt2"), align(SITE), examples, loss=loss, shuffle=False)
    assert seen == [example.label for example in examples] * 2
