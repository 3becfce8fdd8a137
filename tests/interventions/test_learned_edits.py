"""LoReFT, DiReFT, steering vectors and a user's own edits, against hand-written hooks."""

import copy
import pickle

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support.helpers import wrap
from tests.support.learned_edits import GREEDY, SITE, TEXTS, Gate, by_hand, formula, made

# Each end has at most half of a prompt.
ENDS = [[0, 4, 5], [0, 2], [0, 2, 3], [0]]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("kind", [iv.LoReFT, iv.DiReFT, iv.SteeringVector])
def test_outputs_and_gradients_equal_the_formula(family, kind):
    model, edit, free = wrap(family), made(kind), []
    intervention, function = iv.Intervention([edit]), formula(edit, free)
    logits = model(TEXTS, intervention).output.logits
    ids = model.tokenizer(TEXTS)["input_ids"]
    found = torch.cat([row_logits[: len(row)] for row_logits, row in zip(logits, ids, strict=True)])
    expected = torch.cat([by_hand(model, function, *pair) for pair in zip(ids, ENDS, strict=True)])
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    ours = torch.autograd.grad(found.sin().sum(), [*intervention.parameters()])
    assert_close(ours, torch.autograd.grad(expected.sin().sum(), free), atol=1e-3, rtol=1e-3)
    assert all(gradient.abs().max() > 0.01 for gradient in ours)


def test_the_shapes_of_loreft():
    edit = made(iv.LoReFT)
    assert [x.shape for x in (edit.rotation, edit.weight, edit.bias)] == [(16, 3), (3, 16), (3,)]
    assert_close(edit.rotation.T @ edit.rotation, torch.eye(3))
    assert_close(vars(made(iv.LoReFT))["weight"], edit.weight)


@pytest.mark.parametrize("length", range(1, 12))
def test_the_two_ends_share_no_token(length):
    model = iv.IntervenableModel(torch.nn.Sequential(torch.nn.Identity()))

    def selected(first, last):
        site = iv.Site.module("0", token=iv.Ends(first, last))
        return (
            model(torch.arange(float(length)).view(1, -1, 1), read={"h": site})
            .reads["h"]
            .flatten()
            .tolist()
        )

    both = selected(4, 3)
    assert both == [
        *range(min(4, length // 2)),
        *range(length - min(3, max(1, length // 2)), length),
    ]
    if length > 1:
        assert selected(4, 0) + selected(0, 3) == both
    else:
        with pytest.raises(iv.SiteError, match="selects nothing"):
            selected(4, 0)


def test_an_edit_of_your_own_has_its_modules_as_parameters():
    model, intervention = wrap("llama"), iv.Intervention([gate := Gate(SITE)]).eval()
    assert [*intervention.parameters()] == [*gate.layers.parameters()]
    ids = model.tokenizer(TEXTS[0])["input_ids"]
    expected = by_hand(model, lambda h: 2 * h + gate.layers(2 * h).tanh(), ids, ENDS[0])
    for variant in (
        intervention,
        copy.deepcopy(intervention),
        pickle.loads(pickle.dumps(intervention)),
    ):
        assert_close(model(TEXTS[0], variant).output.logits[0], expected)
    model.net.bfloat16()
    for variant in (intervention, iv.Intervention([made(iv.LoReFT)]).bfloat16()):
        assert model(TEXTS, variant).output.logits.dtype == torch.bfloat16


def test_a_strength_multiplies_the_change():
    model, edit = wrap("gpt2"), made(iv.LoReFT)
    function, strengths = formula(edit, []), [0, -1.5, 2, 1]
    logits = model(TEXTS, iv.Intervention([edit]).scaled(strengths).scaled(0.5)).output.logits
    for text, tokens, strength, row_logits in zip(TEXTS, ENDS, strengths, logits, strict=True):
        ids = model.tokenizer(text)["input_ids"]
        expected = by_hand(model, lambda h, s=strength: h + s / 2 * (function(h) - h), ids, tokens)
        assert_close(row_logits[: len(ids)], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}])
def test_each_row_generates_as_it_would_alone_with_its_own_intervention(family, options):
    model, onward = wrap(family), iv.Site("mlp_output", layer=0, token=slice(-1, None))
    reft = iv.Intervention([made(iv.LoReFT), made(iv.DiReFT, seed=1)]).scaled(4)
    chosen = [reft, None, iv.Intervention([made(iv.SteeringVector, onward)]).scaled(9), reft]
    together = model.generate(TEXTS, iv.Intervention.per_row(chosen), **GREEDY, **options).tokens
    alone = [
        model.generate(text, row_edits or [], **GREEDY, **options).tokens[0]
        for text, row_edits in zip(TEXTS, chosen, strict=True)
    ]
    assert together == alone != model.generate(TEXTS, **GREEDY, **options).tokens
    strengths = [0, 1, -1, 2]
    together = model.generate(TEXTS, reft.scaled(strengths), **GREEDY, **options).tokens
    assert together == [
        model.generate(text, reft.scaled(strength), **GREEDY, **options).tokens[0]
        for text, strength in zip(TEXTS, strengths, strict=True)
    ]


def test_generation_edits_only_the_ends_of_the_prompt():
    model, edit = wrap("llama"), made(iv.LoReFT)
    options = {"output_logits": True, "return_dict_in_generate": True, **GREEDY}
    result = model.generate(TEXTS, iv.Intervention([edit]), **options)
    for at, (text, tokens) in enumerate(zip(TEXTS, ENDS, strict=True)):
        ids = model.tokenizer(text)["input_ids"] + result.tokens[at][:-1]
        expected = by_hand(model, formula(edit, []), ids, tokens)[-4:]
        assert_close(torch.stack(result.output.logits)[:, at], expected, atol=1e-4, rtol=1e-4)
    with model.editing(iv.Intervention([edit])):
        output = model.net.generate(**model.tokenizer(TEXTS[0], return_tensors="pt"), **GREEDY)
    assert output[0, -4:].tolist() == result.tokens[0]


def test_a_list_of_templated_prompts_is_an_input():
    model, template = wrap("gpt2"), iv.Template("the {who} sat {how}")
    prompts = [template(who="big cat", how="on"), template(who=["dog", "bird"], how="over a mat")]
    whole = template(who=["big cat", "dog", "bird"], how=["on", "over a mat", "over a mat"])
    edit = made(iv.SteeringVector, iv.Site("block_output", layer=0, token="who"))
    assert_close(model(prompts, edit).output.logits, model(whole, edit).output.logits)
    assert (
        model.generate(prompts, edit, **GREEDY).tokens
        == model.generate(whole, edit, **GREEDY).tokens
    )
    assert model.tokens(prompts, edit.site) == [["big", "cat"], ["dog"], ["bird"]]
    swaps = [
        iv.Swap(iv.Site("block_output", layer=0, token="how:last"), x) for x in (prompts, whole)
    ]
    assert_close(*(model(whole, swap).output.logits for swap in swaps))
    with pytest.raises(iv.SiteError, match="row 1 has no span 'who'"):
        model([prompts[0], "a dog"], edit)


class Short(iv.Edit):
    def forward(self, features):
        return features[..., 1:]


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        (lambda: iv.LoReFT(SITE, 12), "has width 12, but the features here have width 16"),
        (lambda: iv.SteeringVector(SITE, 1), "has width 1, but"),
        (lambda: iv.LoReFT(SITE, 16, rank=17), "more than the width"),
        (lambda: iv.LoReFT("block_output", 16), "must be a Site"),
        (lambda: iv.Ends(), "selects nothing"),
        (lambda: iv.Ends(-1, 2), "first must be at least 0"),
        (lambda: iv.Site("head_output", head=iv.Ends(1, 1)), "head must be an int"),
        (lambda: Short(SITE), "forward must return a tensor"),
        (lambda: iv.Edit(SITE), "has no forward"),
        (lambda: iv.Intervention([made(iv.LoReFT)]).scaled([1, 2]), "2 strengths for a batch of 4"),
        (lambda: iv.Intervention([made(iv.LoReFT)]).scaled("much"), "strength must be a number"),
        (lambda: iv.Intervention.per_row([made(iv.LoReFT), None]), "the batch has 4 rows"),
        (lambda: iv.Intervention([SITE]), "must hold edits"),
        (lambda: iv.Alignment({SITE: iv.Rotation(16, {"X": 1})}), "alignment.swaps"),
    ],
)
def test_bad_input(edits, cause):
    with pytest.raises(iv.InterveneError, match=cause):
        wrap("gpt2")(TEXTS, edits())
