"""`batch_size` bounds the rows of a pass, however many choices an example has."""

import pytest
from torch.testing import assert_close

import intervene as iv
from intervene.data import answers
from tests.support import helpers

CHOICES = [[first, second, 5] for first in range(4, 12) for second in range(4, 9)]


@pytest.mark.slow
@pytest.mark.parametrize("job", ["evaluate", "train"])
@pytest.mark.parametrize("replay", [True, False])
def test_choices_of_several_tokens_run_in_small_passes(job, replay, unseen_hooks):
    model, rows = helpers.wrap("llama"), []
    examples = [
        iv.Example(example.base, example.sources, CHOICES[3 * at], choices=CHOICES)
        for at, example in enumerate(helpers.text_examples(4))
    ]
    alignment = helpers.align(iv.Site("block_output", layer=1, token=-1))

    def run(**options):
        if job == "train":
            fit = helpers.train(model, alignment, examples, epochs=1, **options)
            return fit.losses
        return iv.evaluate(model, alignment, examples, metric="probability", **options).scores

    expected = run(batch_size=2 if job == "train" else 200, replay=False)
    model.net.model.embed_tokens.register_forward_hook(lambda m, args, out: rows.append(len(out)))
    assert_close(run(batch_size=2, replay=replay), expected, atol=1e-4, rtol=1e-4)
    assert max(rows) <= (16 if replay else 2)  # the cache is filled eight batches at a time


def test_checking_choices_takes_work_in_proportion_to_their_number(monkeypatch):
    calls = []
    for name in ("_overlap", "_beginnings"):
        original = getattr(answers, name)
        monkeypatch.setattr(answers, name, lambda *x, f=original: calls.append(1) or f(*x))

    def work(choices):
        calls.clear()
        iv.evaluate(
            helpers.wrap("gpt2"), None, [iv.Example("a cat", {}, choices[0], choices=choices)]
        )
        return len(calls)

    assert work(CHOICES) <= 11 * work(CHOICES[:4])
