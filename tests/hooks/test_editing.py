"""Edits that hold while other code calls the model, and edits in a source's run."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch.testing import assert_close

import intervene as iv
from tests.support import families, zoo
from tests.support.generation import GREEDY, PROMPTS, VECTOR, place, site, wrap

IDS = families.inputs("llama", 0)


def test_forward_passes_of_any_shape_and_then_nothing():
    model = wrap()
    edits, before = [iv.Swap(site(-1), "a red dog")], zoo.state_of(model.net)
    padded = model.tokenizer(PROMPTS, padding=True, return_tensors="pt")
    expected = [model(x, edits).output.logits for x in (padded, IDS)]
    with model.editing(edits):
        assert torch.equal(model.net(**padded).logits, expected[0])
        assert torch.equal(model.net(IDS["input_ids"]).logits, expected[1])
        inner = model.net.model(**IDS).last_hidden_state
        assert torch.equal(model.net.lm_head(inner), expected[1])
    assert zoo.state_of(model.net) == before
    assert "generate" not in vars(model.net)


def test_nested_blocks_and_calls_apply_outer_edits_first():
    model = wrap()
    edits = [iv.Set(site(None), 1.0), iv.Apply(site(None), torch.sin), iv.Add(site(None), VECTOR)]
    expected, tokens = (
        model(IDS, edits).output.logits,
        model.generate(PROMPTS, edits, **GREEDY).tokens,
    )
    with model.editing(edits[:1]), model.editing(edits[1:2]):
        assert torch.equal(model(IDS, edits[2:]).output.logits, expected)
        assert model.generate(PROMPTS, edits[2:], **GREEDY).tokens == tokens


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failed_call_spoils_neither_the_block_nor_the_model(error):
    model, failures = wrap(), [error]
    before = zoo.state_of(model.net)

    def once(x):
        if failures:
            raise failures.pop()
        return -x

    with model.editing(iv.Apply(site(None), once)):
        with pytest.raises(error):
            model.net(**IDS)
        found = model.net(**IDS).logits
    assert torch.equal(found, model(IDS, iv.Apply(site(None), once)).output.logits)
    assert zoo.state_of(model.net) == before


def test_pipelines():
    model, edits = wrap(), [iv.Add(site(slice(-1, None)), VECTOR)]
    tokenizer = zoo.tokenizer(padding_side="left")
    write = transformers.pipeline(
        "text-generation", model=model.net, tokenizer=tokenizer, device="cpu"
    )
    with model.editing(edits):
        found = write(PROMPTS, batch_size=2, return_tensors=True, **GREEDY)
    tokens = [one["generated_token_ids"][-GREEDY["max_new_tokens"] :] for (one,) in found]
    assert tokens == model.generate(PROMPTS, edits, **GREEDY).tokens
    assert tokens != model.generate(PROMPTS, **GREEDY).tokens

    model = wrap("bert")
    classify = transformers.pipeline(
        "text-classification", model=model.net, tokenizer=model.tokenizer, device="cpu"
    )
    with model.editing(edits):
        scores = [one["score"] for one in classify(PROMPTS, batch_size=2)]
    assert scores == pytest.approx(
        model(PROMPTS, edits).output.logits.softmax(-1).amax(-1).tolist()
    )


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_trainer_learns_what_it_does_under_a_hook(checkpointing, tmp_path):
    data = [{"input_ids": ids, "labels": ids} for ids in IDS["input_ids"]]

    def trained(context, checkpointing):
        model = wrap()
        options = transformers.TrainingArguments(
            tmp_path,
            max_steps=2,
            optim="sgd",
            learning_rate=0.5,
            use_cpu=True,
            save_strategy="no",
            gradient_checkpointing=checkpointing,
        )
        trainer = transformers.Trainer(model.net, options, train_dataset=data)
        with context(model):
            trainer.train()
            return model.net.state_dict(), trainer.evaluate(data)["eval_loss"]

    def by_hand(model):
        return zoo.hooked(
            model.net.model.layers[1].mlp, "output", lambda x: x * (torch.arange(5) != 3)[:, None]
        )

    found = trained(lambda model: model.editing(iv.Zero(site(-2, "mlp_output"))), checkpointing)
    assert_close(found, trained(by_hand, checkpointing))


def test_a_cache_filled_by_hand_is_refused_where_positions_matter():
    model = wrap()
    keyword = (
        "cache"
        if "cache" in model.net.forward.__wrapped__.__code__.co_varnames
        else "past_key_values"
    )
    cache = transformers.DynamicCache()
    model.net(**IDS, **{keyword: cache}, use_cache=True)
    with model.editing(iv.Zero(site(0))), pytest.raises(iv.SiteError, match="cache holds earlier"):
        model.net(IDS["input_ids"][:, :1], **{keyword: cache})


def test_threads_with_one_wrapper_see_their_own_edits():
    model, barrier = wrap(), threading.Barrier(2, timeout=30)
    edits = [[iv.Add(site(None), sign * VECTOR)] for sign in (1, -1)]
    expected = [model.generate(PROMPTS, thread_edits, **GREEDY).tokens for thread_edits in edits]
    given = zoo.tokenizer(padding_side="left")(PROMPTS, padding=True, return_tensors="pt")
    # Every step waits for the other thread, so that the two always overlap.
    model.net.model.layers[0].register_forward_hook(lambda *_: (barrier.wait() and None) or None)

    def work(thread_edits):
        with model.editing(thread_edits):
            inside = model.net.generate(**given, **GREEDY)[:, 4:].tolist()
        return inside, model.generate(PROMPTS, thread_edits, **GREEDY).tokens

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, edits)) == [(tokens, tokens) for tokens in expected]
    assert expected[0] != expected[1]
    assert "generate" not in vars(model.net)


def test_a_call_from_another_thread_is_unedited_and_reported():
    model = wrap()
    with (
        pytest.warns(UserWarning, match="other threads, where the edits did not apply"),
        model.editing(iv.Zero(site(None))),
        ThreadPoolExecutor(1) as pool,
    ):
        found = pool.submit(lambda: model.net(**IDS).logits).result()
    assert torch.equal(found, model.net(**IDS).logits)


def test_path_patching_against_hooks():
    """One head's path to a later head's query, with the source's run edited two levels deep."""
    model, other = wrap(), families.inputs("llama", 1)
    stack = families.FAMILIES["llama"].stacks[0]
    sender, receiver = (
        families.places(model.net, stack, 0)["head_output"],
        place(model, "query_output"),
    )
    theirs = families.activation(model.net, sender, other)
    with families.hooked(sender, lambda x: x[:, :, 2].copy_(theirs[:, :, 2])):
        queries = families.activation(model.net, receiver, IDS)
    with families.hooked(receiver, lambda x: x[:, :, 3].copy_(queries[:, :, 3])):
        expected = model.net(**IDS).logits

    head, query = iv.Site("head_output", layer=0, head=2), site(None, "query_output", head=3)
    as_other = iv.Swap(iv.Site("embedding_output"), other)
    for inner in (iv.Swap(head, other), iv.Swap(head, IDS, source_edits=as_other)):
        # The second swap has the same source and no edits, so it must not share that run.
        edits = [iv.Swap(query, IDS, source_edits=[inner]), iv.Swap(site(None, "block_input"), IDS)]
        assert_close(model(IDS, edits).output.logits, expected)
    assert not torch.allclose(expected, model.net(**IDS).logits, atol=1e-3)
    with pytest.raises(iv.InputError, match="source_edits must hold edits"):
        iv.Swap(query, IDS, source_edits=[head])
