"""No edit makes a result depend on the batch, or sees the answer that is being scored."""

import pytest
import torch
from torch.testing import assert_close

import intervene as iv
from tests.support import helpers, zoo

EVERY_TOKEN = iv.Site("block_output", layer=0)
RAGGED = [iv.Example(text, label=5) for text in zoo.TEXTS]
EVEN = [iv.Example(text, label=5) for text in ("a dog ran", "the cat sat")]
ANSWERED = [iv.Example("a dog ran", label=" on the mat")]


def push_last_column(features):
    features[:, -1] += 1
    return features


def add_mean_token(features):
    return features + features.mean(1, keepdim=True)


def as_forward(function):
    class Custom(iv.Edit):
        def forward(self, features):
            return function(features)

    return Custom(EVERY_TOKEN)


def scores(edit, examples, **options):
    model = helpers.wrap("gpt2")
    return iv.evaluate(model, [edit], examples, metric="cross_entropy", **options).scores


@pytest.mark.parametrize("make", [as_forward, lambda function: iv.Apply(EVERY_TOKEN, function)])
@pytest.mark.parametrize(
    ("function", "examples", "cause"),
    [
        (add_mean_token, RAGGED, "another result in a batch"),
        (push_last_column, RAGGED, "another result in a batch"),
        (lambda x: x - x.mean(0), EVEN, "another result in a batch"),
        (add_mean_token, ANSWERED, "would see the answer"),
        (lambda x: x.roll(-1, 1), ANSWERED, "would see the answer"),
    ],
)
def test_an_edit_that_mixes_in_what_it_should_not_is_refused(make, function, examples, cause):
    with pytest.raises(iv.InputError, match=cause):
        scores(make(function), examples)


@pytest.mark.parametrize(
    ("function", "examples"),
    [
        (add_mean_token, EVEN),
        (lambda x: x.cumsum(1), RAGGED + ANSWERED),
        (lambda x: x * (x > x.median(-1, keepdim=True).values), RAGGED + ANSWERED),
    ],
)
def test_an_edit_that_is_right_in_any_batch_runs(function, examples):
    edit = iv.Apply(EVERY_TOKEN, function)
    alone = scores(edit, examples, batch_size=1)
    assert_close(scores(edit, examples), alone, atol=1e-4, rtol=1e-4)


def test_the_check_draws_nothing_from_the_random_generator():
    model = helpers.wrap("gpt2")
    dropout = iv.Apply(EVERY_TOKEN, lambda x: torch.nn.functional.dropout(x, 0.1))
    torch.manual_seed(0)
    found = model(zoo.TEXTS, [dropout], read={"h": EVERY_TOKEN}).reads["h"]
    clean = model(zoo.TEXTS, read={"h": EVERY_TOKEN}).reads["h"]
    after = torch.get_rng_state()
    torch.manual_seed(0)
    assert_close(found, torch.nn.functional.dropout(clean, 0.1))
    assert torch.equal(after, torch.get_rng_state())


def test_a_call_may_mix_its_rows_but_not_its_padding():
    model = helpers.wrap("gpt2")
    by_row = torch.arange(3.0)[:, None, None]
    found = model(zoo.TEXTS, [iv.Apply(EVERY_TOKEN, lambda x: x + by_row)]).output.logits
    expected = model(zoo.TEXTS, [iv.Add(EVERY_TOKEN, by_row.expand(3, 1, 16))]).output.logits
    assert_close(found, expected)
    with pytest.raises(iv.InputError, match="mixes tokens with padding"):
        model(zoo.TEXTS, [iv.Apply(EVERY_TOKEN, add_mean_token)])


def test_joined_tokens_end_with_the_prompt():
    def edit(token):
        site = iv.Site("block_output", layer=0, token=token, across="concat", pad_to=4)
        return iv.Apply(site, lambda x: x + x.roll(-16, -1))

    assert_close(scores(edit(slice(-2, None)), ANSWERED), scores(edit([-2, -1]), ANSWERED))
