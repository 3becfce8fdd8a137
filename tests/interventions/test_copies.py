"""The library's objects can be deep-copied and pickled, also after they have been used."""

import copy
import pickle

import pytest
import torch

import intervene as iv
from tests.support import zoo
from tests.support.helpers import text_examples, wrap

SITE = iv.Site("block_output", layer=1, token=-1)
QUIET = {"progress": False}
copiers = pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["deepcopy", "pickle"]
)


def negative(x):
    return -x


@copiers
def test_a_copy_of_a_model_edits_its_own_weights(clone):
    model, rotation = wrap("llama"), iv.Rotation(16, {"X": 2, "Y": 2}, seed=0)
    bases = [
        rotation,
        iv.Neurons(16, {"X": 3}),
        iv.Nested(rotation["Y"], {"X": 1}),
        iv.Mask(iv.Neurons(16, {"all": 16}), "X"),
        iv.Boundless(16, {"X": 4}),
    ]
    edits = [iv.Swap(SITE, iv.Batch(zoo.OTHERS), subspace=basis["X"]) for basis in bases]
    edits += [iv.Add(SITE, 0.5), iv.Noise(SITE, seed=0), iv.Apply(SITE, negative)]
    edits += [iv.Mean(SITE, rows=[0, 1]), iv.Set(SITE, 1, rows=[0], subspace=rotation)]
    expected = model(zoo.TEXTS, edits).output.logits
    other, same_edits = clone((model, edits))
    assert torch.equal(other(zoo.TEXTS, same_edits).output.logits, expected)
    other.net.lm_head.weight.data *= 2
    assert torch.equal(other(zoo.TEXTS, same_edits).output.logits, 2 * expected)
    assert torch.equal(model(zoo.TEXTS, edits).output.logits, expected)


@pytest.fixture(scope="module")
def results():
    model, examples, cache = wrap("gpt2"), text_examples(), iv.Cache()
    one = [iv.Example(a, {"X": b}, 5) for a, b in zip(zoo.TEXTS, zoo.OTHERS, strict=True)]
    alignment = iv.Alignment({SITE: iv.Rotation(16, {"X": 2, "Y": 2}, seed=0)})
    fit = iv.train_das(model, alignment, examples, epochs=1, cache=cache, **QUIET)
    causal = iv.CausalModel(["x"], {"y": negative})
    with torch.no_grad():
        result = model(zoo.TEXTS, read={"h": SITE})
    return [
        result,
        model.generate(zoo.TEXTS, max_new_tokens=2, do_sample=False),
        fit,
        fit.alignment,
        cache,
        iv.Budget(host=1e9),
        iv.evaluate(model, fit.alignment, examples, **QUIET),
        iv.audit(model, fit, text_examples(seed=1), refit=False, **QUIET),
        iv.sweep_das(model, one, one, layers=[1], ranks=[2], epochs=1, **QUIET),
        iv.patch_tokens(model, one, layers=1, tokens=[-1], **QUIET),
        causal.parents,
        iv.Counterfactuals(causal, [{"x": 1.0}, {"x": 2.0}], [0], {"y": [1]})[0],
    ]


@copiers
def test_results(clone, results):
    for result in results:
        assert repr(clone(result)) == repr(result)
