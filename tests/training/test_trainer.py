"""Values that are not finite, and ordinary PyTorch habits, in training."""

import copy
from functools import partial

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo
from tests.support.helpers import align, tensor_examples, text_examples, train, wrap

SITE = iv.Site.module("2")
ONE_STEP = {"epochs": 1, "batch_size": 99, "progress": False}


def finite_with_nan_gradient(logits, labels):
    return logits.mean() + (0 * logits).sum().sqrt()


def test_a_nan_gradient_on_the_last_step_gives_no_fit_and_no_save(tmp_path):
    model, data = iv.IntervenableModel(zoo.mlp()), tensor_examples()
    options = ONE_STEP | {"loss": finite_with_nan_gradient}
    with pytest.raises(iv.InputError, match="A gradient made a parameter nan in epoch 1"):
        iv.train_das(model, align(SITE), data, **options)
    with pytest.raises(iv.InputError, match="A gradient made a parameter nan"):
        iv.sweep_das(model, data, data, sites=[SITE], out=tmp_path, **options)
    assert not (tmp_path / "cells").exists()


def test_a_nan_gradient_never_reaches_the_users_weights():
    model = iv.IntervenableModel(net := zoo.mlp())
    with pytest.raises(iv.InputError, match="A gradient is nan at step 1"):
        iv.train_iit(
            model, align(SITE), tensor_examples(), loss=finite_with_nan_gradient, **ONE_STEP
        )
    assert_close(net.state_dict(), zoo.mlp().state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_no_epoch_is_chosen_by_a_value_that_is_not_finite(value):
    fit = partial(train, iv.IntervenableModel(zoo.mlp()), align(SITE), tensor_examples())

    def loss(logits, labels):
        return functional.cross_entropy(logits, labels) + (0 if logits.requires_grad else value)

    with pytest.raises(iv.InputError, match=r"(are NaN for|The score of) validation\[0\]"):
        fit(loss=loss, validation=tensor_examples(seed=1))
    with pytest.raises(iv.InputError, match=f"The metric is {value} in epoch 1"):
        fit(metric=lambda logits, labels: labels + value)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (torch.optim.LBFGS, "LBFGS needs a closure"),
        (partial(torch.optim.LBFGS, max_iter=2), "LBFGS needs a closure"),
        (torch.optim.SparseAdam, "sparse gradients"),
        (torch.optim.SGD(zoo.mlp().parameters()), "must be a class or a function"),
    ],
)
def test_optimizers_that_cannot_work_are_refused(optimizer, message):
    with pytest.raises(iv.InputError, match=message):
        train(iv.IntervenableModel(zoo.mlp()), align(SITE), tensor_examples(), optimizer=optimizer)


def test_a_model_loaded_in_inference_mode_evaluates_and_says_why_it_cannot_train():
    with torch.inference_mode():
        model = wrap("llama")
    start, data = align(iv.Site("block_output", layer=1, token=-1)), text_examples()
    options = {"metric": lambda logits, labels: logits[:, 0], "progress": False}
    found, expected = (iv.evaluate(m, start, data, **options) for m in (model, wrap("llama")))
    assert torch.equal(found.scores, expected.scores)
    assert found.plan == expected.plan
    assert iv.audit(model, start, data, progress=False).controls.keys() > {"none", "random"}
    for call in (iv.train_das, iv.train_iit, lambda m, _, x: iv.sweep_das(m, x, x)):
        with pytest.raises(iv.InputError, match=r"inference_mode.*copy\.deepcopy"):
            call(model, start, data)
    copied = iv.IntervenableModel(copy.deepcopy(model.net), tokenizer=model.tokenizer)
    assert train(copied, start, data).losses == train(wrap("llama"), start, data).losses


def test_training_the_model_under_autocast_sees_its_own_updates():
    def losses(**options):
        with torch.autocast("cpu", torch.bfloat16, **options):
            model, data = iv.IntervenableModel(zoo.mlp()), tensor_examples()
            return iv.train_iit(
                model, align(SITE), data, validation=data, lr=0.03, epochs=4, progress=False
            ).losses

    assert losses() == pytest.approx(losses(cache_enabled=False), abs=0.02)
    assert losses()[-1] < losses()[0] - 0.2
