"""In `editing`, labels say where each prompt ends, and a `Trainer` keeps the intervention."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo

IDS = torch.randint(4, 24, (4, 8), generator=torch.Generator().manual_seed(0))
PROMPT_LENGTHS = torch.tensor([5, 3, 6, 4])
LABELS = IDS.masked_fill(torch.arange(8) < PROMPT_LENGTHS[:, None], -100)
ROWS = [{"input_ids": ids, "labels": labels} for ids, labels in zip(IDS, LABELS, strict=True)]
VECTOR = torch.linspace(-4, 4, zoo.WIDTH)


def site(token):
    return iv.Site("block_output", layer=0, token=token)


def adding_by_hand(net, vector, from_end=1):
    chosen = torch.arange(8) == PROMPT_LENGTHS[:, None] - from_end
    return zoo.hooked(net.model.layers[0], "output", lambda x: x + chosen[..., None] * vector)


def trainer_for(net, folder, **options):
    options = {"save_strategy": "no", "per_device_train_batch_size": 4, **options}
    arguments = transformers.TrainingArguments(
        folder, max_steps=4, learning_rate=0.02, use_cpu=True, disable_tqdm=True, **options
    )
    return transformers.Trainer(net, arguments, train_dataset=ROWS)


@pytest.mark.parametrize(("token", "from_end"), [(-1, 1), (-2, 2), (iv.Ends(0, 1), 1)])
def test_negative_tokens_count_from_the_end_of_the_prompt(token, from_end):
    net = zoo.build("llama")
    ours, by_hand = (VECTOR.clone().requires_grad_() for _ in range(2))
    with iv.IntervenableModel(net).editing(iv.Add(site(token), ours)):
        net(input_ids=IDS, labels=LABELS).loss.backward()
    with adding_by_hand(net, by_hand, from_end):
        net(input_ids=IDS, labels=LABELS).loss.backward()
    assert by_hand.grad.any()
    assert_close(ours.grad, by_hand.grad)


def test_a_trainer_that_keeps_the_labels_back_still_edits_the_prompt(tmp_path):
    net = zoo.build("llama")
    trainer = trainer_for(net, tmp_path, label_smoothing_factor=0.1)
    with iv.IntervenableModel(net).editing(iv.Add(site(-1), VECTOR)):
        found = trainer.evaluate(ROWS)["eval_loss"]
    with adding_by_hand(net, VECTOR):
        expected = trainer.evaluate(ROWS)["eval_loss"]
    assert found == pytest.approx(expected)
    assert found != pytest.approx(trainer.evaluate(ROWS)["eval_loss"], abs=1e-3)


def test_an_intervention_resumes_beside_an_adapter(tmp_path):
    def new_intervention():
        return iv.Intervention([iv.LoReFT(site(-1), zoo.WIDTH, 2, seed=0)])

    def trained(resume=None, **options):
        adapter = peft.LoraConfig(target_modules=["q_proj"], r=2, task_type="CAUSAL_LM")
        net, intervention = peft.get_peft_model(zoo.build("llama"), adapter), new_intervention()
        with iv.IntervenableModel(net).editing(intervention):
            trainer_for(net, tmp_path, **options).train(resume_from_checkpoint=resume)
        return torch.nn.utils.parameters_to_vector(intervention.parameters())

    whole = trained(save_strategy="steps", save_steps=3)
    start = torch.nn.utils.parameters_to_vector(new_intervention().parameters())
    assert (whole - start).abs().max() > 0.01
    assert_close(trained(resume=str(tmp_path / "checkpoint-3")), whole)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)
def test_a_copy_made_inside_the_block_has_no_edits(clone):
    net = zoo.build("llama")
    before, unedited = zoo.state_of(net), net(IDS).logits
    with iv.IntervenableModel(net).editing(iv.Add(site(-1), VECTOR)):
        copied = clone(net)
        assert not torch.equal(net(IDS).logits, unedited)
    assert torch.equal(copied(IDS).logits, unedited)
    assert zoo.state_of(copied) == before
    assert "generate" not in vars(copied)
