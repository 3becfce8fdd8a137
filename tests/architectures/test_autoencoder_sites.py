"""The stream between attention and the MLP, and the sites of transcoders."""

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support import families, zoo
from tests.support.families import FAMILIES, activation, hooked, inputs, places
from tests.support.helpers import align, both_paths, text_examples, wrap
from tests.support.written_autoencoders import folder_of

pytestmark = pytest.mark.filterwarnings("ignore:This autoencoder's squared error")
SEQUENTIAL = "gpt2 opt bloom llama mistral qwen2 qwen3 gemma2 gemma3_text phi3 mixtral vit".split()
MIDDLE = iv.Site("block_middle", layer=1, token=-2)


@pytest.mark.parametrize("name", SEQUENTIAL)
@torch.no_grad()
def test_the_middle_is_the_input_plus_the_attention(name):
    net, base, source = families.build(name), inputs(name, 0), inputs(name, 1)
    model, where = iv.IntervenableModel(net), places(net, FAMILIES[name].stacks[0], 1)
    in_base, in_source = (
        sum(activation(net, where[part], x)[:, -2] for part in ("block_input", "attention_output"))
        for x in (base, source)
    )
    assert_close(model(base, read={"x": MIDDLE}).reads["x"], in_base)
    with hooked(where["attention_output"], lambda x: x[:, -2].add_(in_source - in_base)):
        expected = net(**base).logits
    assert_close(model(base, iv.Swap(MIDDLE, source)).output.logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["gpt_neox", "gptj", "bert", "distilbert"])
def test_parallel_and_post_norm_blocks_have_no_middle(name):
    with pytest.raises(iv.SiteError, match="no such component was found"):
        iv.IntervenableModel(families.build(name))(inputs(name, 0), read={"x": MIDDLE})


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_das_trains_in_the_middle_with_and_without_shortcuts(family):
    both_paths(wrap(family), align(MIDDLE), text_examples())


def transcoded_by_hand(net, sae, chosen, base, source):
    """The logits when the last token's `chosen` features in the MLP of layer 1 are the source's."""
    reads, writes = (zoo.place(net, name, 1) for name in ("mlp_input", "mlp_output"))
    weights = sae.sae

    def features(ids):
        values = zoo.activation(net, reads, ids[None])[0, -1] @ weights.encoder + weights.bias
        return values.relu()[chosen]

    change = (features(source) - features(base)) @ weights.decoder[chosen]
    is_last = torch.arange(len(base))[:, None] == len(base) - 1
    with zoo.hooked(*writes, lambda x: x + change * is_last):
        return net(base[None]).logits[0, -1]


@pytest.mark.parametrize("replay", [True, False])
@pytest.mark.parametrize(
    "site",
    [
        iv.Site("mlp_input->mlp_output", layer=1, token=-1),
        iv.Site.module("layers.1.mlp", side="input->output", token=-1),
    ],
)
@torch.no_grad()
def test_a_transcoder_reads_before_the_mlp_and_edits_after_it(site, replay):
    model, chosen = wrap("llama"), list(range(2, 14))
    sae = iv.SparseAutoencoder.from_pretrained(folder_of("saelens-transcoder"), {"X": chosen})
    rows = [torch.tensor(ids) for ids in ([4, 6, 9, 12], [5, 7, 10], [4, 8, 11, 14, 20])]
    pairs = list(zip(rows, rows[1:] + rows[:1], strict=True))
    expected = torch.stack([transcoded_by_hand(model.net, sae, chosen, *pair) for pair in pairs])
    alignment = iv.Alignment({site: sae})
    examples = [iv.Example(base, {"X": source}, 7) for base, source in pairs]
    found = iv.evaluate(
        model, alignment, examples, metric="probability", replay=replay, progress=False
    )
    assert_close(found.scores.float(), expected.softmax(1)[:, 7])
    assert not found.plan.fallbacks
    swaps = alignment.swaps({"X": rows[1][None]})
    assert_close(model(rows[0][None], swaps).output.logits[0, -1], expected[0])
    written = model.generate(rows[0][None], swaps, max_new_tokens=2).output
    assert written[0, 4] == expected[0].argmax()


def test_a_transcoder_sees_an_edit_of_its_input():
    model, pair = wrap("gpt2"), iv.Site("mlp_input->mlp_output", layer=1)
    read = model("the cat", iv.Set(iv.Site("mlp_input", layer=1), 2.0), read={"x": pair}).reads["x"]
    twos = torch.full((1, 2, zoo.WIDTH), 2.0)
    assert_close(read, torch.cat([twos, model.net.transformer.h[1].mlp(twos)], 2))


@pytest.mark.parametrize(
    ("site", "message"),
    [
        (iv.Site("mlp_input", layer=1), "Use a site that has both"),
        (iv.Site("mlp_output->mlp_input", layer=1), "in the order of a pass"),
        (iv.Site("mlp_input->mlp_output", layer=1, dims=0), "takes no dims"),
    ],
)
def test_a_transcoder_at_a_wrong_site(site, message):
    sae = iv.SparseAutoencoder.from_pretrained(folder_of("saelens-transcoder"))
    with pytest.raises(iv.SiteError, match=message):
        wrap("gpt2")("the cat", iv.Zero(site, subspace=sae))
