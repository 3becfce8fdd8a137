"""`iv.train`, against a hand-written loop."""

import copy
import warnings

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

import intervene as iv
from intervene.training.state import TrainState
from tests.support import families, helpers, zoo
from tests.support.helpers import wrap
from tests.support.learned_edits import GREEDY, SITE, Gate, by_hand, formula, made
from tests.support.loaded_models import adapted, quantised
from tests.support.reft_examples import ANSWERS, EXAMPLES, OPTIONS, PROMPTS


def loss_by_hand(model, function, tokens_of):
    logits, targets = [], []
    for prompt, answer in zip(PROMPTS, ANSWERS, strict=True):
        ids, more = model.tokenizer([prompt, answer])["input_ids"]
        logits.append(by_hand(model, function, ids + more, tokens_of(len(ids)))[len(ids) - 1 : -1])
        targets += more
    return cross_entropy(torch.cat(logits), torch.tensor(targets))


def ends(count):
    return [0, *range(count - min(2, count // 2), count)]


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize(
    ("kind", "token", "tokens_of"),
    [
        (iv.LoReFT, iv.Ends(1, 2), ends),
        (iv.DiReFT, -1, lambda count: [count - 1]),
        # With no end, the tokens run on into the answer, as they do in generate.
        (iv.SteeringVector, slice(-2, None), lambda count: range(count - 2, 99)),
        (iv.SteeringVector, slice(-2, None, 2), lambda count: range(count - 2, 99, 2)),
        (iv.LoReFT, None, lambda count: range(99)),
    ],
)
def test_the_losses_are_those_of_a_loop_by_hand(kind, token, tokens_of, replay):
    model, free, expected = wrap("llama"), [], []
    edit = made(kind, iv.Site("block_output", layer=1, token=token))
    start, function = iv.Intervention([edit]), formula(edit, free)
    before, state = copy.deepcopy(start.state_dict()), zoo.state_of(model.net)
    fit = iv.train(model, start, EXAMPLES, replay=replay, **OPTIONS)
    assert_close(start.state_dict(), before, atol=0, rtol=0)
    assert zoo.state_of(model.net) == state
    optimizer = torch.optim.Adam(free, 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        (loss := loss_by_hand(model, function, tokens_of)).backward(inputs=free)
        optimizer.step()
        expected.append(loss.item())
    assert fit.losses == pytest.approx(expected, abs=1e-4)
    assert_close([*fit.intervention.parameters()], free, atol=1e-4, rtol=1e-3)
    assert not fit.plan.fallbacks
    assert ("skip_upstream" in fit.plan.shortcuts) == replay


@pytest.mark.parametrize("token", [iv.Ends(1, 2), slice(-1, None)])
def test_what_it_learns_is_what_it_generates(token):
    model, example = wrap("llama"), EXAMPLES[2]
    edits = [
        iv.LoReFT(iv.Site("block_output", layer=n, token=token), 16, 8, seed=n) for n in (0, 1)
    ]
    fit = iv.train(model, edits, [example], epochs=100, lr=0.02, progress=False)
    assert (
        model.generate(example.base, fit.intervention, **GREEDY).texts[0].startswith(" a big tree")
    )
    metrics = ["accuracy", "exact_match"]
    result = iv.evaluate(model, fit.intervention, [example], metric=metrics, progress=False)
    assert [(x.value, x.no_intervention.value) for x in result.metrics.values()] == [(1, 0)] * 2
    assert str(result).startswith("accuracy")


@pytest.mark.parametrize("loss", [None, "probability", cross_entropy])
def test_accumulation_gives_one_large_batch(loss):
    model, options = wrap("gpt2"), OPTIONS | {"loss": loss, "optimizer": torch.optim.SGD, "lr": 1}
    whole = iv.train(model, made(iv.LoReFT), EXAMPLES, **options | {"batch_size": 4})
    parts = iv.train(
        model, made(iv.LoReFT), EXAMPLES, **options | {"batch_size": 2}, accumulation=2
    )
    assert parts.losses == pytest.approx(whole.losses, abs=1e-4)
    assert_close(
        parts.intervention.state_dict(), whole.intervention.state_dict(), atol=1e-4, rtol=0
    )


class Blend(iv.Swap):
    def __init__(self, site, variable):
        super().__init__(site, iv.SourceOf(variable))
        self.share = torch.nn.Parameter(torch.tensor(0.25))

    def forward(self, features, source):
        return features + self.share * (source - features)


def test_examples_with_sources():
    model, site = wrap("gpt2"), iv.Site("block_output", layer=1, token=-1)
    examples, alignment = helpers.text_examples(), helpers.align(site)
    das = helpers.train(model, alignment, examples, lr=0.01)
    same = iv.train(model, alignment, examples, **OPTIONS | {"epochs": 2, "batch_size": 3})
    assert same.losses == das.losses
    assert isinstance(same.intervention, iv.Alignment)

    mixed = iv.Intervention([alignment, made(iv.LoReFT)])
    fit = iv.train(model, mixed, examples, **OPTIONS)
    moved = zip(mixed.parameters(), fit.intervention.parameters(), strict=True)
    assert [not torch.equal(*pair) for pair in moved] == [True] * 4

    pairs = [e for e in examples if [*e.sources] == ["X"]]
    whole = iv.Intervention([iv.Swap(site, iv.SourceOf("X"))])
    options = {"metric": "cross_entropy", "progress": False}
    blended, scaled, plain = (
        iv.evaluate(model, edits, pairs, **options)
        for edits in (Blend(site, "X"), whole.scaled(0.25), whole)
    )
    assert_close(blended.scores, scaled.scores)
    assert abs(plain.value - blended.value) > 0.01
    first = iv.train(model, Blend(site, "X"), pairs, **OPTIONS).losses[0]
    assert first == pytest.approx(blended.value, abs=1e-5)


def test_dropout_is_on_only_in_steps_and_validation_chooses_the_epoch():
    model = wrap("gpt2")
    fit = iv.train(model, Gate(SITE), EXAMPLES, validation=EXAMPLES[:3], **OPTIONS)
    options = {"metric": "cross_entropy", "progress": False}
    start = iv.Intervention([Gate(SITE)])
    first, second = (iv.evaluate(model, start, EXAMPLES, **options).scores for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(*(model(PROMPTS, start).output.logits for _ in range(2)))
    assert not torch.equal(
        *(model(PROMPTS, start.train().scaled(1)).output.logits for _ in range(2))
    )
    assert fit.losses[0] != pytest.approx(first.sum().item() / 9, abs=1e-4)
    kept = iv.evaluate(model, fit.intervention, EXAMPLES[:3], **options).scores.sum().item() / 6
    assert kept == pytest.approx(fit.history[fit.epoch - 1]["val_loss"], abs=1e-5)


def test_dropout_follows_the_seed_and_counts_as_part_of_the_edit(tmp_path):
    model, first, second = wrap("gpt2"), Gate(SITE), Gate(SITE)
    state = torch.get_rng_state()
    losses = iv.train(model, first, EXAMPLES, out=tmp_path, **OPTIONS).losses
    assert torch.equal(state, torch.get_rng_state())
    torch.manual_seed(5)
    assert iv.train(model, second, EXAMPLES, **OPTIONS).losses == losses
    second.layers[1].p = 0.1
    with pytest.raises(iv.StorageError, match="in its edits"):
        iv.train(model, second, EXAMPLES, out=tmp_path, **OPTIONS)


def test_an_interrupted_call_goes_on(tmp_path, monkeypatch):
    model, ended = wrap("gpt2"), TrainState.end_epoch
    options = OPTIONS | {"batch_size": 2, "validation": EXAMPLES[:2], "schedule": "linear"}
    whole = iv.train(model, made(iv.LoReFT), EXAMPLES, **options)
    epochs = []

    def end_epoch(self):
        epochs.append(len(self.history) + 1)
        if epochs == [1, 2]:
            raise KeyboardInterrupt
        ended(self)

    monkeypatch.setattr(TrainState, "end_epoch", end_epoch)
    with pytest.raises(KeyboardInterrupt):
        iv.train(model, made(iv.LoReFT), EXAMPLES, out=tmp_path, **options)
    for _ in range(2):
        fit = iv.train(model, made(iv.LoReFT), EXAMPLES, out=tmp_path, **options)
        assert (fit.losses, fit.history, fit.epoch) == (whole.losses, whole.history, whole.epoch)
        assert_close(fit.intervention.state_dict(), whole.intervention.state_dict(), atol=0, rtol=0)
    assert epochs == [1, 2, 2, 3]
    for edit, examples, more, cause in [
        (made(iv.LoReFT, seed=1), EXAMPLES, {}, "starting parameters"),
        (made(iv.DiReFT), EXAMPLES, {}, "edits"),
        (iv.Intervention([made(iv.LoReFT)]).scaled(2), EXAMPLES, {}, "edited output"),
        (made(iv.LoReFT), EXAMPLES[1:], {}, "examples"),
        (made(iv.LoReFT), EXAMPLES, {"lr": 0.1}, "lr"),
    ]:
        with pytest.raises(iv.StorageError, match=f"training run that differs.*{cause}"):
            iv.train(model, edit, examples, out=tmp_path, **options | more)


@pytest.mark.parametrize("load", [adapted, quantised])
def test_beside_an_adapter_and_on_a_quantised_model(load, tmp_path):
    model = iv.IntervenableModel(load(families.build("llama"), tmp_path), tokenizer=zoo.tokenizer())
    edit, trains = made(iv.LoReFT), [weight.requires_grad for weight in model.net.parameters()]
    fit, plain = (iv.train(model, edit, EXAMPLES, replay=x, **OPTIONS) for x in (True, False))
    assert fit.losses == pytest.approx(plain.losses, abs=1e-3)
    assert fit.losses[-1] < fit.losses[0]
    assert trains == [weight.requires_grad for weight in model.net.parameters()]
    together = model.generate(PROMPTS[:2], fit.intervention, **GREEDY).tokens
    assert together[1] == model.generate(PROMPTS[1], fit.intervention, **GREEDY).tokens[0]


@pytest.mark.parametrize(("checkpointing", "lora"), [(False, False), (True, False), (True, True)])
def test_inside_a_transformers_trainer(checkpointing, lora, tmp_path):
    model, edit = wrap("llama"), made(iv.LoReFT)
    options = OPTIONS | {"optimizer": torch.optim.SGD, "lr": 0.5, "epochs": 1 if lora else 3}
    expected = iv.train(model, edit, EXAMPLES, **options).intervention.state_dict()
    net, reft = model.net.requires_grad_(False), iv.Intervention([edit])
    if lora:  # it starts as no change, so the first step of the edit is the same beside it
        net = peft.get_peft_model(net, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
    rows = []
    for prompt, answer in zip(PROMPTS, ANSWERS, strict=True):
        ids, more = model.tokenizer([prompt, answer])["input_ids"]
        rows.append({"input_ids": ids + more, "labels": [-100] * len(ids) + more})
    arguments = transformers.TrainingArguments(
        tmp_path,
        **{"max_steps": options["epochs"], "optim": "sgd", "learning_rate": 0.5, "use_cpu": True},
        **{"lr_scheduler_type": "constant", "max_grad_norm": 0, "save_strategy": "no"},
        gradient_checkpointing=checkpointing,
    )
    collator, names = transformers.DataCollatorForSeq2Seq(model.tokenizer), [*net.state_dict()]
    with iv.IntervenableModel(net).editing(reft):
        transformers.Trainer(net, arguments, collator, rows).train()
    assert_close(reft.state_dict(), expected, atol=1e-4, rtol=1e-3)
    assert [*net.state_dict()] == names
    assert any(x.any() for name, x in net.named_parameters() if "lora_B" in name) == lora


def test_editing_offers_a_trainer_only_what_is_meant_to_train():
    model = wrap("gpt2")
    count = len([*model.net.parameters()])
    with model.editing(iv.Zero(SITE, subspace=iv.Rotation(16, {"X": 1}))):
        assert len([*model.net.parameters()]) == count
    with model.editing([made(iv.LoReFT)]), model.editing(made(iv.SteeringVector)):
        assert len([*model.net.parameters()]) == count + 4
    assert len([*model.net.parameters()]) == count


def test_an_edit_that_cannot_reach_the_answer():
    idle = iv.LoReFT(iv.Site("block_output", layer=2, token=iv.Ends(first=1)), 16)
    with pytest.raises(iv.SiteError, match="That cannot reach the labelled output"):
        iv.train(wrap("gpt2"), idle, EXAMPLES, **OPTIONS)
    with warnings.catch_warnings(record=True, action="always") as caught:
        iv.train(wrap("gpt2"), [made(iv.LoReFT), idle], EXAMPLES, **OPTIONS)
    (warning,) = [warning for warning in caught if "no gradient" in str(warning.message)]
    assert ("layer=2" in str(warning.message), warning.filename) == (True, __file__)


@pytest.mark.parametrize(
    ("edits", "answer", "cause"),
    [
        (made(iv.LoReFT), "", r"train\[0\].label, '', has no tokens"),
        (made(iv.LoReFT), [], r"train\[0\].label is empty"),
        (iv.LoReFT(SITE, 12), " mat", "has width 12, but the features here have width 16"),
        (iv.Zero(SITE), " mat", "nothing to train"),
        (iv.LoReFT(SITE, 16, rows=[0]), " mat", "has rows="),
        (iv.Intervention([made(iv.LoReFT)]).scaled([1]), " mat", "a strength for each row"),
        (iv.Add(SITE, torch.nn.Parameter(torch.ones(2, 16))), " mat", "a value for each row"),
        ([made(iv.LoReFT), iv.Mean(SITE)], " mat", "a mean over a batch"),
        ([made(iv.LoReFT), iv.Swap(SITE, "a dog")], " mat", "iv.SourceOf"),
        ("reft", " mat", "intervention must hold edits"),
    ],
)
def test_bad_input(edits, answer, cause):
    with pytest.raises(iv.InterveneError, match=cause):
        iv.train(wrap("gpt2"), edits, [iv.Example("the cat sat", {}, answer)], **OPTIONS)
