"""An edit or a read reaches what the user meant, or says that it does not."""

from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import intervene as iv
from tests.support import families, zoo
from tests.support.helpers import wrap

IDS = torch.tensor([[4, 6, 9, 12], [5, 7, 10, 13]])
LOGITS = iv.Site("logits", token=-1)
HIDDEN = iv.Site("block_output", layer=1, token=-1)
GREEDY = {"max_new_tokens": 3, "do_sample": False}


@pytest.mark.parametrize(
    ("family", "options"),
    [("gemma2", {"final_logit_softcapping": 0.5}), ("cohere", {"logit_scale": 0.1})],
)
def test_logits_come_after_a_cap_or_a_scale(family, options):
    model = wrap(family, **options)
    read = {"logits": LOGITS, "head": iv.Site.module("lm_head", token=-1)}
    found = model(zoo.TEXTS, read=read).reads
    alone = [model.net(**model.tokenizer(x, return_tensors="pt")).logits for x in zoo.TEXTS]
    assert_close(found["logits"], torch.cat([row_logits[:, -1:] for row_logits in alone]))
    assert not torch.allclose(found["logits"], found["head"], atol=0.1)
    assert model.sites()[iv.Site("logits")] == len(zoo.WORDS)

    expected = model.net(IDS).logits
    expected[:, -1] = 7
    assert torch.equal(model(IDS, iv.Set(LOGITS, 7)).output.logits, expected)
    as_tuple = model(IDS, iv.Set(LOGITS, 7), forward_kwargs={"return_dict": False}).output
    assert torch.equal(as_tuple[0], expected)


@pytest.mark.parametrize("family", ["gemma2", "t5"])
def test_logits_in_generate(family):
    net, onward = families.build(family), iv.Site("logits", token=slice(-1, None))
    model, options = iv.IntervenableModel(net), {"min_new_tokens": 3, **GREEDY}
    step_logits = net.generate(
        IDS, output_logits=True, return_dict_in_generate=True, **options
    ).logits
    assert_close(
        model.generate(IDS, read={"z": onward}, **options).reads["z"], torch.stack(step_logits, 1)
    )
    mask = torch.full((net.config.vocab_size,), -torch.inf).index_fill(0, torch.tensor(9), 0)
    assert model.generate(IDS, iv.Add(onward, mask), **options).tokens == [[9] * 3] * 2


def test_logits_of_an_adapted_model():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    net = peft.get_peft_model(zoo.build("llama"), config).eval()
    model = iv.IntervenableModel(net)
    assert torch.equal(model(IDS, read={"z": LOGITS}).reads["z"], net(IDS).logits[:, -1:])
    force = iv.Set(iv.Site("logits", token=slice(-1, None), dims=9), 1e4)
    assert model.generate(IDS, force, **GREEDY).tokens == [[9] * 3] * 2
    with model.editing(force):
        assert net(IDS).logits[:, -1, 9].tolist() == [1e4] * 2


def test_logits_of_classifiers():
    for net, x in ((zoo.build("bert"), {"input_ids": IDS}), (zoo.mlp(), torch.randn(3, 6))):
        found = iv.IntervenableModel(net)(x, read={"z": iv.Site("logits")}).reads["z"]
        assert torch.equal(found, zoo.call(net, x))


def test_logits_that_cannot_be_reached():
    model = wrap("llama")
    with pytest.raises(iv.SiteError, match="no layer"):
        model(IDS, read={"z": iv.Site("logits", layer=0)})
    with pytest.raises(iv.SiteError, match="no tensor at key='logits'"):
        iv.IntervenableModel(model.net.model)(IDS, read={"z": LOGITS})
    for return_dict in (True, False):
        labelled = {"input_ids": IDS, "labels": IDS, "return_dict": return_dict}
        found = model(labelled, read={"z": LOGITS}).reads["z"]
        assert torch.equal(found, model.net(IDS).logits[:, -1:])
        with pytest.raises(iv.SiteError, match="already computed its loss"):
            model(labelled, iv.Zero(LOGITS))


@pytest.mark.parametrize("records", [False, True])
def test_an_edit_of_router_logits_says_what_to_edit_instead(records):
    model, path = iv.IntervenableModel(families.build("mixtral")), "model.layers.1.mlp.gate"
    clean, options = model.net(IDS).logits, {"output_router_logits": records}
    with pytest.raises(iv.SiteError, match="already chosen its experts.*key=1"):
        model(IDS, iv.Zero(iv.Site.module(path)), forward_kwargs=options)
    for site in (iv.Site.module(path, key=1), iv.Site.module(path, side="input")):
        assert not torch.allclose(model(IDS, iv.Zero(site)).output.logits, clean)


def test_an_edit_of_an_output_that_the_model_ignores_is_refused():
    model, path = iv.IntervenableModel(families.build("llama", "eager")), "model.layers.1.self_attn"
    weights = iv.Site.module(path, key=1)
    with pytest.raises(iv.SiteError, match="does not use this output"):
        model(IDS, iv.Zero(weights), read={"w": weights})
    with pytest.raises(iv.SiteError, match="does not use"), model.editing(iv.Zero(weights)):
        model.net(IDS)


def test_an_edited_output_that_is_used_or_returned_is_a_plain_tensor():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn = nn.GRU(2, 3, batch_first=True)

        def forward(self, x, double):
            states, _ = self.rnn(x)
            return torch.cat([states, states]) if double else {"all": [states]}

    model, x = iv.IntervenableModel(Reader()), torch.randn(4, 5, 2)
    vector = torch.ones(3, requires_grad=True)
    edit = iv.Set(iv.Site.module("rnn"), vector)
    used, (returned,) = model((x, True), edit).output, model((x, False), edit).output["all"]
    assert type(used) is type(returned) is torch.Tensor
    assert torch.autograd.grad(used.sum(), vector)[0].tolist() == [40] * 3


def test_a_pass_that_generate_discards_does_not_reach_a_position():
    check = getattr(transformers.generation.utils, "DeferredStopCheck", None)
    if check is None:
        pytest.skip("this version of transformers never defers its check")
    model = wrap("llama")
    options = {**GREEDY, "eos_token_id": model.generate(IDS[:1], **GREEDY).tokens[0][0]}
    with mock.patch.object(check, "is_supported", return_value=True), mock.patch("torch.Event"):
        model.generate(IDS[:1], read={"h": iv.Site("block_output", layer=0, token=3)}, **options)
        with pytest.raises(iv.SiteError, match="never ran"):
            model.generate(IDS[:1], iv.Zero(iv.Site("block_output", layer=0, token=4)), **options)


def patched_weights(model, examples, **options):
    options = {"token": -1, "layers": 1, "heads": [2], "progress": False, **options}
    return iv.patch_heads(model, examples, component="attention_weights", **options).scores


@pytest.mark.parametrize("replay", [False, True])
@pytest.mark.parametrize("batch_size", [1, 2])
def test_attention_weights_need_a_source_of_the_same_length_in_any_batch(batch_size, replay):
    model, options = wrap("llama"), {"batch_size": batch_size, "replay": replay}
    pairs = [("a cat", "the dog"), ("a big dog ran on", "the red cat sat under")]
    crossed = [
        iv.Example(a, {"X": b}, 5) for (a, _), (_, b) in zip(pairs, pairs[::-1], strict=True)
    ]
    with pytest.raises(iv.SiteError, match=r"2 keys in examples\[0\].base and 5 in"):
        patched_weights(model, crossed, **options)

    swap = iv.Site("attention_weights", layer=1, token=-1, head=2)
    alone = [model(a, iv.Swap(swap, b)).output.logits[0, -1].softmax(-1)[5] for a, b in pairs]
    found = patched_weights(model, [iv.Example(a, {"X": b}, 5) for a, b in pairs], **options)
    assert_close(found.flatten(), torch.stack(alone))


def test_a_swap_of_attention_weights_compares_each_row_with_its_own_source():
    model, site = wrap("llama"), iv.Site("attention_weights", layer=1, token=-1)
    base = ["a cat", "a big dog ran"]
    with pytest.raises(iv.SiteError, match="row 0 are over 2 keys in the base and 4 in the source"):
        model(base, iv.Swap(site, base[::-1]))
    alone = model(base[0], iv.Swap(site, "the dog"), read={"z": LOGITS}).reads["z"]
    for source in ("the dog", ["the dog", "the cat sat on the mat"]):
        found = model(base, iv.Swap(site, source, rows=[0]), read={"z": LOGITS}).reads["z"]
        assert_close(found[:1], alone)


class Standardising(nn.Module):
    """An autoencoder whose decoder undoes the normalisation of the latest encoding, once."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(16, 20), nn.Linear(20, 16)

    def encode(self, x):
        self.moments = torch.std_mean(x, -1, keepdim=True)
        return self.encoder((x - self.moments[1]) / self.moments[0]).relu()

    def decode(self, features):
        std, mean = vars(self).pop("moments")
        return self.decoder(features) * std + mean


def test_an_autoencoder_that_normalises_at_run_time():
    model, sae = wrap("llama"), Standardising()
    with pytest.warns(UserWarning, match="cannot be saved"):
        basis = iv.SparseAutoencoder(sae, width=16)
    base, source = (model(x, read={"h": HIDDEN}).reads["h"] for x in (IDS, IDS + 1))
    change = (sae.encode(source) - sae.encode(base)) @ sae.decoder.weight.T
    found = model(IDS, iv.Swap(HIDDEN, IDS + 1, subspace=basis), read={"h": HIDDEN}).reads["h"]
    assert_close(found, base + change * base.std(-1, keepdim=True))

    sae.moments, sae.decoder.weight.data[0, 0] = None, torch.nan
    with pytest.raises(iv.InputError, match="NaN in its weights"):
        iv.SparseAutoencoder(sae, width=16)


@pytest.mark.parametrize(
    "edit",
    [
        iv.Set(HIDDEN, torch.nan),
        iv.Set(HIDDEN, -torch.inf),
        iv.Set(HIDDEN, 1e6),  # too large for float16
        iv.Set(LOGITS, torch.inf),
        iv.Set(LOGITS, -torch.inf, subspace=iv.Rotation(len(zoo.WORDS), {"X": 2})),
        iv.Add(HIDDEN, torch.tensor([0.0] * 15 + [torch.nan])),
        iv.Add(HIDDEN, 1.0, scale=torch.tensor(torch.inf)),
        iv.Add(LOGITS, -torch.inf, scale=0.0),
        iv.Add(LOGITS, -torch.inf, scale=-1.0),
        iv.Noise(HIDDEN, torch.tensor(torch.nan)),
        iv.Apply(HIDDEN, lambda x: x / 0),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_no_edit_writes_a_value_that_is_not_finite(edit):
    model = iv.IntervenableModel(zoo.build("llama").half())
    for call in (model, partial(model.generate, **GREEDY)):
        with pytest.raises(iv.InputError, match="NaN or infinite|must be finite"):
            call(IDS, edit)


def test_values_are_checked_when_and_where_they_are_written():
    model, vector = wrap("llama"), torch.zeros(2, 16)
    first_row, both = iv.Add(HIDDEN, vector, rows=[0]), iv.Add(HIDDEN, vector)
    vector[1] = torch.nan
    assert torch.equal(model(IDS, first_row).output.logits, model.net(IDS).logits)
    with pytest.raises(iv.InputError, match="NaN or infinite"):
        model(IDS, both)
