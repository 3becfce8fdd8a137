"""Edits and reads in `generate`, against a hand-written loop over one unpadded row at a time."""

import contextlib
import functools

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support import families, zoo
from tests.support.families import FAMILIES, hooked
from tests.support.generation import GREEDY, NEW, PROMPTS, VECTOR, place, site, wrap

SCORED = {"return_dict_in_generate": True, "output_logits": True}
close = functools.partial(assert_close, atol=2e-4, rtol=2e-4)


def ids_of(model, text):
    return model.tokenizer(text, return_tensors="pt")["input_ids"]


def by_hand(model, text, where, change):
    """The new tokens and logits. `change(x, length)` edits `[tokens, heads, size]` in place."""
    ids, steps = ids_of(model, text), []
    fixed, key = {}, "input_ids"
    if model.net.config.is_encoder_decoder:
        fixed, key, ids = {"input_ids": ids}, "decoder_input_ids", torch.tensor([[2]])
    length = ids.shape[1]
    for _ in range(NEW):
        with torch.no_grad(), hooked(where, lambda x: change(x[0], length), rows=1):
            steps.append(model.net(**fixed, **{key: ids}, use_cache=False).logits[0, -1])
        allowed = steps[-1].index_fill(0, torch.tensor([30, 1]), -torch.inf)
        ids = torch.cat([ids, allowed.argmax().view(1, 1)], dim=1)
    return ids[0, length:].tolist(), torch.stack(steps)


def check(model, edits, where, change, prompts=PROMPTS, **options):
    result = model.generate(prompts, edits, **GREEDY | SCORED | options)
    logits = torch.stack(result.output.logits, dim=1)
    for row, text in enumerate(prompts):
        tokens, expected = by_hand(model, text, where, functools.partial(change, row))
        close(logits[row], expected)
        assert result.tokens[row] == tokens
    plain = model.generate(prompts, **GREEDY | SCORED)
    assert not torch.allclose(torch.stack(plain.output.logits, dim=1), logits, atol=1e-3)


def add_at(select):
    def change(row, x, length):
        for position in range(len(x)):
            x[position] += VECTOR * select(position, length)

    return change


@pytest.mark.parametrize("name", [*families.DECODERS, "t5", "bart"])
def test_each_family_from_the_last_prompt_token_onward(name):
    model = wrap(name)
    edit = iv.Add(site(slice(-1, None), stack=FAMILIES[name].stacks[-1].name), VECTOR)
    check(model, [edit], place(model), add_at(lambda p, n: p >= n - 1))


CHUNKS = pytest.mark.skipif(families.VERSION == (5, 0), reason="its own generate fails on chunks")


@pytest.mark.parametrize(
    "options",
    [{}, {"use_cache": False}, pytest.param({"prefill_chunk_size": 3}, marks=CHUNKS)],
    ids=str,
)
@pytest.mark.parametrize(
    ("token", "select"),
    [
        (5, lambda p, n: p == 5),
        (-2, lambda p, n: p == n - 2),
        (None, lambda p, n: True),
        ([4, 0], lambda p, n: p in (0, 4)),
        (slice(1, 6, 2), lambda p, n: p in (1, 3, 5)),
    ],
    ids=["5", "-2", "all", "list", "slice"],
)
def test_positions(token, select, options):
    model, outcome = wrap("gpt2"), contextlib.nullcontext()
    if "prefill_chunk_size" in options and families.VERSION < (5,):
        outcome = pytest.raises(iv.InputError, match="positions cannot be followed")
    with outcome:
        check(model, [iv.Add(site(token), VECTOR)], place(model), add_at(select), **options)


@pytest.mark.parametrize(
    "options", [{}, {"use_cache": False}, {"cache_implementation": "static"}], ids=str
)
@pytest.mark.parametrize(
    "kind", ["one token", "aligned", "mean", "set", "rows", "zero", "reference", "apply"]
)
def test_each_edit(kind, options):
    model, onward = wrap(), site(slice(-1, None))
    where, sources = (
        place(model),
        ["a red bird flew over the big blue house and a tree", zoo.OTHERS[1] + " and a cat"],
    )
    theirs = [activation_of(model, where, text) for text in sources]
    q = iv.Rotation(16, {"X": 6}, seed=0)
    table = 3 * torch.randn(2, NEW, 16)

    def tail(function):
        def change(row, x, length):
            x[length - 1 :, 0] = function(row, x[length - 1 :, 0])

        return change

    def aligned(row, x, length):
        x[1:, 0] += (theirs[row][1 : len(x)] - x[1:, 0]) @ q.matrix @ q.matrix.T

    edit, change = {
        "one token": (iv.Swap(onward, sources), tail(lambda row, x: theirs[row][-1])),
        "aligned": (iv.Swap(site(slice(1, None)), sources, subspace=q), aligned),
        "mean": (
            iv.Swap(site(slice(-1, None), across="mean"), sources[0], source_site=site(None)),
            tail(lambda row, x: theirs[0].mean(0)),
        ),
        "set": (iv.Set(onward, table), tail(lambda row, x: table[row, : len(x)])),
        "rows": (iv.Add(onward, table[:, 0], rows=[1]), tail(lambda row, x: x + row * table[1, 0])),
        "zero": (iv.Zero(onward, subspace=q), tail(lambda row, x: x - x @ q.matrix @ q.matrix.T)),
        "reference": (
            iv.Mean(onward, sources),
            tail(lambda row, x: (theirs[0][-1] + theirs[1][-1]) / 2),
        ),
        "apply": (iv.Apply(onward, torch.sin), tail(lambda row, x: x.sin())),
    }[kind]
    check(model, [edit], where, change, **options)


def activation_of(model, where, text):
    seen = []
    with torch.no_grad(), hooked(where, seen.append, rows=1):
        model.net(ids_of(model, text))
    return seen[0][0, :, 0]


def test_seeded_noise_is_the_same_with_any_cache_and_new_at_each_step():
    model, read = wrap(), {"x": site(None)}
    edits = [iv.Zero(site(None)), iv.Noise(site(None), seed=0)]
    cached, plain = (
        model.generate(PROMPTS, edits, read=read, use_cache=on, **GREEDY) for on in (True, False)
    )
    assert cached.tokens == plain.tokens
    assert torch.equal(cached.reads["x"], plain.reads["x"])
    assert len(cached.reads["x"][0, :, 0].unique()) == 4 + NEW - 1


@pytest.mark.parametrize(
    ("name", "component", "head"),
    [("opt", "mlp_output", None), ("qwen3", "value_output", 1), ("gpt_neox", "key_output", 2)],
)
def test_flattened_activations_heads_and_spans(name, component, head):
    model = wrap(name)
    prompts = iv.Batch(PROMPTS, spans={"animal": ["cat", "dog"]})
    edit = iv.Set(site("animal", component, head=head), 3.0)
    result = model.generate(prompts, [edit], **GREEDY | SCORED)
    for row, text in enumerate(PROMPTS):
        _, expected = by_hand(
            model, text, place(model, component), lambda x, _: x[1, head or 0].fill_(3)
        )
        close(torch.stack(result.output.logits)[:, row], expected)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"num_beams": 3, "use_cache": False},
        {"do_sample": True, "num_return_sequences": 3},
        {"do_sample": True, "num_return_sequences": 3, "eos_token_id": [3, 5, 6, 7, 8, 9]},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_beams_and_samples_read_what_a_forward_pass_does(name, options):
    model, stack = wrap(name), FAMILIES[name].stacks[-1].name
    vectors, later = torch.stack([VECTOR, -VECTOR]), iv.Site("block_output", layer=2, stack=stack)
    torch.manual_seed(0)
    edits = [iv.Add(site(None, stack=stack), vectors)]
    if stack:
        edits += [
            iv.Add(site(-1, c, stack=s, dims=slice(16)), vectors)
            for c, s in [("block_output", "encoder"), ("cross_value_output", stack)]
        ]
    result = model.generate(PROMPTS, edits, read={"x": later}, **GREEDY | options)
    copies = options.get("num_return_sequences", 1)
    assert len(result.tokens) == len(result.texts) == 2 * copies
    assert ("eos_token_id" in options) == (len({*map(len, result.tokens)}) > 1)
    for index, tokens in enumerate(result.tokens):
        row = index // copies
        ids, fed = ids_of(model, PROMPTS[row]), torch.tensor([tokens[:-1]], dtype=torch.long)
        given = {"input_ids": torch.cat([ids, fed], dim=1)}
        if stack:
            given = {
                "input_ids": ids,
                "decoder_input_ids": torch.cat([torch.tensor([[2]]), fed], 1),
            }
        row_edits = [iv.Add(edit.site, vectors[row]) for edit in edits]
        expected = model(given, row_edits, read={"x": later}).reads["x"][0]
        assert result.counts["x"][index] == len(expected)
        close(result.reads["x"][index, : len(expected)], expected, atol=2e-3, rtol=2e-3)


def test_without_edits_it_is_the_models_own_generate():
    model = wrap()
    given = zoo.tokenizer(padding_side="left")(PROMPTS, padding=True, return_tensors="pt")
    before = zoo.state_of(model.net)
    outputs = []
    for call in (
        model.net.generate,
        lambda **x: (
            model.generate(
                given, read={"x": site(0)}, **{k: x[k] for k in x if k not in given}
            ).output
        ),
    ):
        torch.manual_seed(0)
        outputs.append(call(**given, max_new_tokens=NEW, do_sample=True))
    assert torch.equal(*outputs)
    assert zoo.state_of(model.net) == before


def test_a_source_runs_once_and_the_head_gives_each_steps_logits():
    model, calls = wrap(), []
    model.net.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    head = iv.Site.module("lm_head", token=slice(-1, None))
    swap = iv.Swap(site(slice(-1, None)), "a cat")
    result = model.generate(PROMPTS, [swap], read={"logits": head}, **GREEDY | SCORED)
    assert len(calls) == 1 + NEW
    assert torch.equal(result.reads["logits"], torch.stack(result.output.logits, dim=1))


def test_an_image_and_its_prompt():
    model, given = iv.IntervenableModel(families.build("llava")), families.inputs("llava", 0)
    read = {"x": iv.Site("block_output", layer=2, token=slice(0, 9))}
    edits = [
        iv.Add(site(-2), VECTOR),
        iv.Zero(iv.Site("mlp_output", layer=0, token=1, stack="vision")),
    ]
    result = model.generate(given, edits, read=read, num_beams=2, **GREEDY)
    close(result.reads["x"], model(given, edits, read=read).reads["x"])
    assert result.texts is None


def test_a_conversation_gets_its_template_and_no_second_start_token():
    tokenizer = zoo.tokenizer(special=True)
    tokenizer.chat_template = (
        "[SEP]{% for m in messages %} {{ m.content }} .{% endfor %}"
        "{% if add_generation_prompt %} and{% endif %}"
    )
    model = iv.IntervenableModel(families.build("llama"), tokenizer=tokenizer)
    chats = [[{"role": "user", "content": text}] for text in PROMPTS]
    result = model.generate(chats, **GREEDY)
    assert tokenizer.decode(result.output[1, :-NEW]) == "[PAD] [PAD] [SEP] a dog . and"
    assert model.generate(chats[1], **GREEDY).tokens == result.tokens[1:]
    example = iv.Example(chats[0], {"X": chats[1]}, result.tokens[1][0])
    alignment = iv.Alignment(
        {iv.Site("block_output", layer=2, token=-1): iv.Neurons(16, {"X": 16})}
    )
    assert iv.evaluate(model, alignment, [example], progress=False).iia == 1
    with pytest.raises(iv.InputError, match="has a chat template"):
        wrap().generate(chats)


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (iv.Zero(site(8)), {}, "never ran that position of row 0"),
        (iv.Zero(site(-3)), {}, "token -3 is out of range for row 1"),
        (iv.Swap(site(None), "a red cat sat on"), {}, "source of row 0 has only 5 tokens"),
        (
            iv.Swap(site([4, 5]), "a cat ran", source_site=site(None)),
            {},
            "2 tokens in the base and 3",
        ),
        (iv.Set(site(None), torch.ones(1, 4, 16)), {}, "has 4 tokens, and the site selects more"),
        (iv.Mean(site(None)), {}, "needs all of its tokens at once"),
        pytest.param(
            iv.Mean(site([0, 1])), {"prefill_chunk_size": 3}, "run in separate passes", marks=CHUNKS
        ),
        (iv.Zero(site(0, "attention_weights")), {}, "not offered in generate"),
        (iv.Zero(iv.Site.module("lm_head", token=0)), {}, "never ran that position"),
        (iv.Zero(site(0)), {"prompt_lookup_num_tokens": 2}, "prompt_lookup_num_tokens="),
        (iv.Zero(site(0)), {"guidance_scale": 2.0}, "guidance_scale="),
    ],
)
def test_errors_leave_the_model_clean(edit, options, message):
    model = wrap()
    before = zoo.state_of(model.net)
    with pytest.raises(iv.InterveneError, match=message):
        model.generate(PROMPTS, [edit], **GREEDY | options)
    assert zoo.state_of(model.net) == before


def test_rows_end_where_they_do_alone():
    model, read = wrap(), {"x": site(slice(-1, None))}
    model.tokenizer.add_tokens(["abcdef"])  # transformers probes a tokenizer with this word
    tokens = model.generate(PROMPTS, **GREEDY).tokens
    assert model.generate(PROMPTS, **GREEDY, pad_token_id=tokens[0][-1]).tokens == tokens
    options = GREEDY | {"stop_strings": [zoo.WORDS[tokens[0][1]]], "pad_token_id": 30}
    together = model.generate(PROMPTS, read=read, **options)
    assert together.tokens == [model.generate(text, **options).tokens[0] for text in PROMPTS]
    assert together.counts["x"].tolist() == [len(row_tokens) for row_tokens in together.tokens]
    assert len(together.tokens[0]) < len(together.tokens[1])
    on_the_right = model.tokenizer(PROMPTS, padding=True, return_tensors="pt")
    assert model.generate(on_the_right, **GREEDY).tokens == tokens


def test_whisper_whose_output_has_no_prompt():
    model = iv.IntervenableModel(families.build("whisper", begin_suppress_tokens=None))
    audio = {"input_features": families.inputs("whisper", 0)["input_features"]}
    edit, read = (
        iv.Add(site(None, stack="decoder"), VECTOR),
        {"x": iv.Site("block_output", layer=2, stack="decoder")},
    )
    result = model.generate(audio, edit, read=read, **GREEDY | {"suppress_tokens": [1, 2, 30]})
    assert result.tokens == result.output.tolist()
    ids = torch.tensor([[2, *row_tokens[:-1]] for row_tokens in result.tokens])
    close(result.reads["x"], model(audio | {"decoder_input_ids": ids}, edit, read=read).reads["x"])


def test_a_classifier_cannot_generate():
    with pytest.raises(iv.InputError, match="BertForSequenceClassification cannot generate"):
        wrap("bert").generate("a cat")
