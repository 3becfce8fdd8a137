"""A user's `iv.Metric` or function sees the logits at each label token, and all of an example."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support.metrics_by_hand import setup
from tests.support.scored_examples import CLOSE, examples_of, expected_of


class Weighted(iv.Metric):
    def __call__(self, output, batch):
        log_p = batch.per_example(output.log_softmax(1)[range(len(output)), batch.labels])
        return log_p * torch.tensor([info["weight"] for info in batch.info])


def is_top(logits, labels):
    return logits.argmax(1) == labels


@pytest.mark.parametrize("replay", [True, False], ids=["tuned", "plain"])
def test_beside_a_metric_that_runs_the_base_labels_too(replay):
    case = "gpt2", "several tokens"
    examples = [replace(x, info={"weight": at}) for at, x in enumerate(examples_of(*case))]
    result = setup("gpt2").evaluate(examples, [Weighted(), is_top, "log_odds"], replay=replay)
    expected = expected_of(*case)
    assert list(result.metrics) == ["Weighted", "is_top", "log_odds"]
    assert_close(result.scores, -expected["cross_entropy"] * torch.arange(7), **CLOSE)
    assert_close(result.metrics["is_top"].scores, expected["accuracy"])


def test_it_must_give_one_value_for_each_example():
    class ByToken(iv.Metric):
        def __call__(self, output, batch):
            return output[:, 0]

    with pytest.raises(iv.InputError, match="ByToken must give one value for each of 4 examples"):
        setup("gpt2").evaluate(examples_of("gpt2", "several tokens"), ByToken(), replay=False)
