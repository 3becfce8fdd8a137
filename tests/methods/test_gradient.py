"""DAS in closed form, against the eigenvectors of a matrix that hand-written hooks give."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import intervene as iv
from tests.support import planted, zoo
from tests.support.helpers import wrap

OPTIONS = {"methods": "gradient", "progress": False}


def token_examples(count):
    draw = torch.Generator().manual_seed(0)
    lengths = [5 + index % 3 for index in range(count)]
    pairs = [torch.randint(4, 24, (2, length), generator=draw) for length in lengths]
    return [
        iv.Example(base, {"X": source}, 4 + index % 5, base_label=11)
        for index, (base, source) in enumerate(pairs)
    ]


def by_hooks(net, module, examples, tokens, score):
    """The symmetric part of the mean of g d', one example at a time."""
    total = 0
    for example in examples:
        seen = []

        def keep(module, args, output, seen=seen):
            seen.append(output.detach().requires_grad_())
            return seen[-1]

        with module.register_forward_hook(keep):
            logits = net(example.base[None]).logits[0, -1]
            net(example.sources["X"][None])
        (slope,) = torch.autograd.grad(score(logits, example), seen[0])
        total += slope[0, tokens].T @ (seen[1] - seen[0])[0, tokens].detach()
    return (total + total.T) / 2 / len(examples)


SCORES = {
    "cross_entropy": lambda logits, example: logits.log_softmax(0)[example.label],
    "log_odds": lambda logits, example: logits[example.label] - logits[example.base_label],
}


@pytest.mark.parametrize("count", [5, 40])  # fewer points than the width, and more
@pytest.mark.parametrize(("token", "loss"), [([-2], "cross_entropy"), ([-3, -1], "log_odds")])
def test_it_gives_the_top_eigenvectors(count, token, loss):
    model, examples = wrap("llama"), token_examples(count)
    site = iv.Site("mlp_output", layer=0, token=token)
    sweep = iv.sweep_das(
        model, examples, examples, sites=[site], ranks=2, loss=loss, batch_size=3, **OPTIONS
    )
    matrix = by_hooks(model.net, model.net.model.layers[0].mlp, examples, token, SCORES[loss])
    expected = torch.linalg.eigh(matrix).eigenvectors.flip(1)[:, :2]
    cosines = (sweep.fit().alignment[site].matrix * expected).sum(0).abs()
    assert_close(cosines, torch.ones(2), atol=1e-3, rtol=0)


def test_a_small_budget_takes_more_passes_and_changes_nothing():
    model, examples = wrap("gpt2"), token_examples(12)
    grid = {"components": ["block_output", "mlp_output"], "layers": [0, 1], "tokens": [-2, -1]}
    passes, found = [], []
    for budget in None, iv.Budget(host=8 * zoo.WIDTH * 12 * 6):
        calls = []
        with model.net.register_forward_pre_hook(
            lambda *_, c=calls: c.append(torch.is_grad_enabled())
        ):
            sweep = iv.sweep_das(
                model, examples, examples, budget=budget, batch_size=1, **grid, **OPTIONS
            )
        passes.append(sum(calls))
        found.append([fit.alignment.state_dict() for fit in sweep.fits])
    assert passes == [12, 36]
    assert_close(*found, atol=1e-3, rtol=0)


def test_it_builds_no_matrix_of_a_wide_sites_width():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.size = max(self.size, result.numel())
            return result

    torch.manual_seed(0)
    model = iv.IntervenableModel(nn.Sequential(nn.Linear(planted.WIDTH, 3000), nn.Linear(3000, 2)))
    examples = planted.examples(20, 0)
    with Largest() as largest:
        iv.sweep_das(model, examples, examples, sites=[planted.SITE], **OPTIONS)
    assert 3000 * 20 <= largest.size <= 3000 * 100


def test_several_variables_get_their_own_directions():
    def examples(count, seed):
        made = []
        for index, (base, *sources) in enumerate(torch.randn(count, 3, planted.WIDTH)):
            names = ("X", "Y", "XY")[index % 3]
            given = {name: sources["XY".index(name)] for name in names}
            x, y = given.get("X", base)[0] > 0, given.get("Y", base)[1] > 0
            made.append(iv.Example(base, given, int(2 * x + y)))
        return made

    torch.manual_seed(0)
    signs = torch.tensor([[-1.0, -1], [-1, 1], [1, -1], [1, 1]])
    model = planted.network(lambda x: x, planted.linear(2 * signs @ planted.MIX[:, :2].T))
    sweep = iv.sweep_das(model, examples(3000, 0), examples(30, 1), sites=[planted.SITE], **OPTIONS)
    matrix = sweep.fit().alignment[planted.SITE].matrix
    assert planted.degrees(matrix[:, :1], planted.MIX[:, :1]) < 8
    assert planted.degrees(matrix[:, 1:], planted.MIX[:, 1:2]) < 8


@pytest.mark.parametrize("method", ["gradient", "gradient_das"])
def test_an_audits_refit_does_not_start_from_the_true_labels(method):
    model = planted.network(lambda x: x, planted.reading(1.0))
    train, test = planted.examples(200, 0), planted.examples(100, 1)
    options = {"sites": [planted.SITE], "methods": method, "epochs": 1, "lr": 1e-6}
    fit = iv.sweep_das(model, train, test, progress=False, **options).fit()
    built = []
    with pytest.MonkeyPatch.context() as patch:
        from_matrix = iv.Rotation.from_matrix
        patch.setattr(iv.Rotation, "from_matrix", lambda *x: built.append(x[0]) or from_matrix(*x))
        planted.audit(model, fit, test, refit=["shuffled_labels"])
    (start,) = built
    assert planted.degrees(start, fit.alignment[planted.SITE].matrix.detach()) > 5
