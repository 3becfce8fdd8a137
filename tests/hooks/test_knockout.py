"""`iv.Knockout` equals a mask that is written by hand."""

import pytest
import torch

import intervene as iv
from tests.support import by_hand, families, zoo
from tests.support.families import FAMILIES

PROMPTS = ["the big cat sat on the mat", "a dog ran over", "big bird flew over a tree"]
SUBJECTS = [[1, 2], [1], [0, 1]]
BATCH = iv.Batch(PROMPTS, spans={"subject": SUBJECTS})
NAMES = ["gpt2", "llama", "gpt_neox", "qwen3"]


def wrap(name, backend="sdpa", **options):
    return iv.IntervenableModel(families.build(name, backend, **options), tokenizer=zoo.tokenizer())


def reference(name, layers, **options):
    net, (stack,) = families.build(name, "eager", **options), FAMILIES[name].stacks
    return net, [net.get_submodule(f"{stack.blocks}.{n}.{stack.attention}") for n in layers]


def knockouts(layers, token=-1, keys="subject", **options):
    sites = [iv.Site("attention_weights", layer=n, token=token, **options) for n in layers]
    return [iv.Knockout(site, keys=keys) for site in sites]


def blocking(queries, keys, heads=slice(None)):
    def mask_pairs(blocked):
        for key in keys:
            blocked[heads, queries, key] = True

    return mask_pairs


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize("name", NAMES)
def test_a_padded_call(name, backend):
    read = {"logits": iv.Site("logits", token=-1)}
    model = wrap(name, backend)
    found = model(BATCH, knockouts([0, 2], head=[1, 3]), read=read).reads["logits"][:, 0]
    net, attentions = reference(name, [0, 2])
    for logits, prompt, keys in zip(found, PROMPTS, SUBJECTS, strict=True):
        with by_hand.masking(attentions, blocking(-1, keys, [1, 3])):
            torch.testing.assert_close(logits, by_hand.last_logits(net, prompt), atol=1e-4, rtol=0)
        assert (logits - by_hand.last_logits(net, prompt)).abs().max() > 0.01


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize("name", NAMES)
def test_generation(name, backend):
    model = wrap(name, backend)
    found = model.generate(BATCH, knockouts([0, 1], slice(-1, None)), max_new_tokens=6).tokens
    assert found != model.generate(BATCH, max_new_tokens=6).tokens
    net, attentions = reference(name, [0, 1])
    for tokens, prompt, keys in zip(found, PROMPTS, SUBJECTS, strict=True):
        with by_hand.masking(attentions, blocking(slice(len(prompt.split()) - 1, None), keys)):
            assert tokens == by_hand.new_ids(net, prompt, 6)


def test_generation_with_a_sliding_window():
    model = wrap("mistral", sliding_window=4)
    edits = knockouts([0, 1, 2], iv.New(), keys=[-1])
    found = model.generate(PROMPTS, edits, max_new_tokens=7).tokens
    assert found != model.generate(PROMPTS, max_new_tokens=7).tokens
    net, attentions = reference("mistral", [0, 1, 2], sliding_window=4)
    for tokens, prompt in zip(found, PROMPTS, strict=True):
        length = len(prompt.split())
        with by_hand.masking(attentions, blocking(slice(length, None), [length - 1])):
            assert tokens == by_hand.new_ids(net, prompt, 7)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_grid_of_windows_keeps_the_shortcuts(name):
    examples = [
        iv.Example(iv.Batch(prompt, spans={"subject": keys}), label=7)
        for prompt, keys in zip(PROMPTS, SUBJECTS, strict=True)
    ]
    windows = [[0, 1], [1, 2], [2]]
    cells = [[edit.site for edit in knockouts(window)] for window in windows]
    options = {"edit": lambda site: iv.Knockout(site, keys="subject"), "progress": False}
    grid = iv.patch(wrap(name), examples, cells, **options)
    assert {"reuse_prefix", "share_passes"} <= set(grid.plan.shortcuts)
    for scores, window in zip(grid.scores[:, 0], windows, strict=True):
        net, attentions = reference(name, window)
        for score, prompt, keys in zip(scores, PROMPTS, SUBJECTS, strict=True):
            with by_hand.masking(attentions, blocking(-1, keys)):
                expected = by_hand.last_logits(net, prompt).softmax(0)[7]
            torch.testing.assert_close(score, expected, atol=1e-5, rtol=1e-3)


def test_a_judge_and_an_answer_of_several_tokens():
    model, edits = wrap("llama"), knockouts([0, 1], slice(-1, None), keys=[1])
    examples = [iv.Example(prompt, label="red cat sat") for prompt in PROMPTS]
    metrics = ["cross_entropy", iv.Judge(lambda text, example: len(text), max_new_tokens=5)]
    result = iv.evaluate(model, edits, examples, metric=metrics, progress=False)
    net, attentions = reference("llama", [0, 1])
    for prompt, loss, text in zip(PROMPTS, result.scores, result.texts, strict=True):
        ids, length = by_hand.ids_of(f"{prompt} red cat sat"), len(prompt.split())
        with by_hand.masking(attentions, blocking(slice(length - 1, None), [1])):
            assert text == by_hand.written(net, prompt, 5)
            logits = net(ids).logits[0, length - 1 : -1]
        expected = torch.nn.functional.cross_entropy(logits, ids[0, length:], reduction="sum")
        torch.testing.assert_close(loss, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_a_key_that_had_all_of_the_weight(backend):
    model = wrap("llama", backend)
    model.net.model.layers[0].self_attn.q_proj.weight.data *= 1e4
    site = iv.Site("attention_weights", layer=0, token=-1, head=0)
    weights = model(PROMPTS[0], read={"w": site}).reads["w"].flatten()
    assert weights.max() == 1
    edit = iv.Knockout(site, keys=int(weights.argmax()))
    masked = model(PROMPTS[0], edit, read={"w": site}).reads["w"].flatten()
    assert masked[weights.argmax()] == 0
    assert masked.sum().item() == pytest.approx(1)


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_a_token_with_no_key_left_sees_no_later_one(backend):
    read = {"heads": iv.Site("head_output", layer=0)}
    heads = wrap("llama", backend)(PROMPTS[0], knockouts([0], None, 0), read=read).reads["heads"]
    assert not heads[0, 0].any()
    assert heads[0, 1].all()


def test_cross_attention_in_generation():
    model = wrap("bart", "eager")
    sites = [iv.Site("cross_attention_weights", layer=n, stack="decoder") for n in range(3)]
    edits = [iv.Knockout(site, keys=[0, 1]) for site in sites]
    options = {"max_new_tokens": 4, "output_attentions": True, "return_dict_in_generate": True}
    steps = model.generate(PROMPTS, edits, **options).output.cross_attentions
    weights = torch.cat([layer for step in steps for layer in step], dim=2)
    assert not weights[..., :2].any()
    assert weights[..., 2].all()


def test_it_saves(tmp_path):
    site = iv.Site("attention_weights", layer=1, token=iv.New(after="="))
    iv.Knockout(site, keys=slice(1, 3)).save_pretrained(tmp_path)
    loaded = iv.Edit.from_pretrained(tmp_path)
    assert (type(loaded), loaded.site, loaded.keys) == (iv.Knockout, site, slice(1, 3))


def test_refusals():
    with pytest.raises(iv.SiteError, match="attention_weights"):
        iv.Knockout(iv.Site("block_output", layer=0), keys=0)
    with pytest.raises(iv.InputError, match="no strength"):
        wrap("llama")(BATCH, iv.Intervention(knockouts([0])).scaled(0.5))
    with pytest.raises(iv.SiteError, match="keys: row 0 has no span 'object'"):
        wrap("llama")(BATCH, knockouts([0], keys="object"))
