"""Boundless DAS, masks, computed directions, autoencoders, and training the model itself."""

import dataclasses
from functools import partial
from pathlib import Path

import pytest
import torch
from sklearn.decomposition import PCA
from torch import nn
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo
from tests.support.helpers import both_paths, text_examples, wrap
from tests.support.planted import (
    MIX,
    SITE,
    WIDTH,
    degrees,
    examples,
    fitted,
    linear,
    network,
    reading,
)

FIXTURE = Path(__file__).parents[2] / "fixtures" / "format-1" / "learned"
IDENTITY = iv.IntervenableModel(nn.Sequential(nn.Identity()))
evaluate = partial(iv.evaluate, progress=False)


def signs(x, first, count):
    return ((x[..., first : first + count] > 0) * 2 ** torch.arange(count)).sum(-1)


def planted(rank, mix=MIX):
    """The class is the signs of `rank` features that X stands for, and of one that must stay."""
    corners = (torch.arange(2 ** (rank + 1))[:, None] >> torch.arange(rank + 1)) % 2 * 2.0 - 1
    model = network(lambda x: x, linear(4 * corners @ mix.T[: rank + 1]), mix=mix)
    return model, partial(
        examples,
        rule=lambda x: signs(x, 0, rank + 1),
        after=lambda b, s: signs(s, 0, rank) + 2**rank * signs(b, rank, 1),
    )


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("rank", [1, 3, 5])
@pytest.mark.slow
def test_boundless_das_recovers_a_planted_rank(rank, seed):
    model, data = planted(rank)
    fit = fitted(model, iv.Boundless(WIDTH, {"X": WIDTH}, seed=seed), data, epochs=30, lr=0.01)
    basis, test = fit.alignment[SITE], data(300, 1)
    assert abs(basis.sizes["X"] - rank) <= 1
    assert degrees(basis.matrix, MIX[:, :rank]) < 5
    hard = iv.Alignment({SITE: iv.Rotation.from_matrix(basis.matrix, basis.sizes)})
    scores = evaluate(model, fit.alignment, test).scores
    assert scores.mean() > 0.9
    assert torch.equal(scores, evaluate(model, hard, test).scores)


@pytest.mark.slow
@pytest.mark.parametrize(("schedule", "epochs"), [("constant", 43), ("cosine", 86)])
def test_boundless_das_trains_until_it_settles_by_default(schedule, epochs):
    model, data = planted(1)
    start = iv.Alignment({SITE: iv.Boundless(WIDTH, {"X": WIDTH}, seed=0)})
    fit = iv.train_das(model, start, data(200, 0), schedule=schedule, progress=False)
    assert len(fit.history) == epochs  # of 7 steps, at a mean rate of 0.01 or half of that
    assert fit.alignment[SITE].sizes == {"X": 1}


def test_boundless_das_warns_when_it_cannot_settle():
    model, data = planted(1)
    with pytest.warns(UserWarning, match="only upper bounds: they need 7 epochs"):
        fitted(model, iv.Boundless(WIDTH, {"X": WIDTH}, seed=0), data, epochs=1)


def test_interchange_training_refuses_float16():
    model, data = planted(1)
    model.net.half()
    with pytest.raises(iv.InputError, match="float16"):
        iv.train_iit(model, iv.Alignment({SITE: iv.Neurons(WIDTH, {"X": 1})}), data(10, 0))


@pytest.mark.slow
def test_a_mask_finds_planted_neurons_heads_and_features():
    order = torch.tensor([4, 5, 9, 0, 1, 2, 3, 6, 7, 8, 10, 11])
    model, data = planted(2, mix=torch.eye(WIDTH)[:, order])
    for mask, units in ((iv.Mask(WIDTH, "X"), [4, 5]), (iv.Mask(WIDTH, ["X"], group=2), [2])):
        fit = fitted(model, mask, data, validation=data(50, 2))
        assert (fit.alignment[SITE].units, fit.alignment[SITE].sizes) == ({"X": units}, {"X": 2})
        assert (mask.units, fit.epoch) == ({"X": []}, 10)
        report = iv.audit(model, fit, data(300, 1), progress=False)
        assert (report.iia, report.flags, [*report.skipped]) == (1, [], ["mean"])
    model, data = planted(2)
    parent = iv.Rotation.from_matrix(MIX.flip(1), {"all": WIDTH})
    learned = fitted(model, iv.Mask(parent, "X"), data).alignment[SITE]
    assert learned.units == {"X": [10, 11]}
    assert torch.equal(learned.parent.matrix, parent.matrix)


def test_a_mask_gives_each_unit_to_one_variable():
    model, _ = planted(1, mix=torch.eye(WIDTH))

    def data(count, seed):
        pairs = torch.randn(count, 2, WIDTH, generator=torch.Generator().manual_seed(seed))
        return [
            iv.Example(
                b,
                {"XY"[i % 2]: s},
                signs(torch.stack([b[0], s[1]] if i % 2 else [s[0], b[1]]), 0, 2),
            )
            for i, (b, s) in enumerate(pairs)
        ]

    assert fitted(model, iv.Mask(WIDTH, ["X", "Y"]), data).alignment[SITE].units == {
        "X": [0],
        "Y": [1],
    }


def test_principal_components_match_scikit_learn():
    x = (
        torch.randn(200, WIDTH, generator=torch.Generator().manual_seed(0))
        * torch.arange(WIDTH)
        @ MIX
        + 5
    )
    basis = iv.Rotation.from_pca(x[:, None], {"X": 2, "Y": 3})
    assert_close(basis.matrix, torch.tensor(PCA(5).fit(x.double().numpy()).components_.T).float())
    with pytest.raises(iv.InputError, match="vary in only 3 directions"):
        iv.Rotation.from_pca(x[:4], {"X": 4})


def test_differences_of_means():
    x = torch.randn(300, WIDTH, generator=torch.Generator().manual_seed(0))
    binary, names = x[:, 0] > 0, ["abc"[int(v > 0) + int(v > 1)] for v in x[:, 1]]
    basis = iv.Rotation.from_means(x, {"X": binary, "Y": names})
    assert basis.sizes == {"X": 1, "Y": 2}
    difference = x[binary].mean(0) - x[~binary].mean(0)
    assert_close(basis.matrix[:, 0], difference / difference.norm())
    a, c = (x[[name == wanted for name in names]].mean(0) for wanted in "ac")
    assert_close(basis.update(a, basis.encode(c)), c)
    with pytest.raises(iv.InputError, match="'Y' has no direction"):
        iv.Rotation.from_means(x, {"X": binary, "Y": ~binary})
    with pytest.raises(iv.InputError, match="its own value"):
        iv.Rotation.from_means(x, {"X": x[:, 0]})


class Sae(nn.Module):
    def __init__(self, form="relu", width=WIDTH):
        super().__init__()
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
        self.W_enc, self.W_dec = (
            nn.Parameter(draw(width, 30) / 3),
            nn.Parameter(draw(30, width) / 3),
        )
        self.b_enc, self.b_dec = nn.Parameter(draw(30) / 3), nn.Parameter(draw(width))
        self.form, self.k, self.threshold = form, 4, draw(30).abs()

    def encode(self, x):
        values = (x if self.form == "jump" else x - self.b_dec) @ self.W_enc + self.b_enc
        if self.form == "top":
            return values.relu() * (values >= values.topk(self.k).values[..., -1:])
        if self.form == "jump":
            return values * (values > self.threshold)
        return values.relu() if self.form == "relu" else values.sigmoid()

    def decode(self, features):
        return features @ self.W_dec + self.b_dec


@pytest.mark.parametrize("form", ["relu", "jump", "top", "other"])
def test_an_autoencoder_keeps_its_error(form, tmp_path):
    sae, chosen = Sae(form), list(range(3, 20))
    if form == "other":
        with pytest.warns(UserWarning, match="cannot be saved"):
            basis = iv.SparseAutoencoder(sae, {"X": chosen}, width=WIDTH)
    else:
        basis = iv.SparseAutoencoder(sae, {"X": chosen})
    base, source = torch.randn(2, 5, 3, WIDTH, generator=torch.Generator().manual_seed(1))
    features = sae.encode(base)
    error = base - sae.decode(features)
    features[..., chosen] = sae.encode(source)[..., chosen]
    alignment = iv.Alignment({SITE: basis})
    assert_close(
        IDENTITY(base, alignment.swaps({"X": source})).output, sae.decode(features) + error
    )
    assert torch.equal(IDENTITY(base, alignment.swaps({"X": base})).output, base)
    assert all(weight.requires_grad for weight in sae.parameters())
    if form == "other":
        with pytest.raises(iv.StorageError, match="A Sae cannot be saved"):
            alignment.save_pretrained(tmp_path)


@pytest.mark.slow
def test_a_mask_finds_the_features_of_an_autoencoder():
    sae = Sae()
    sae.W_enc.data, sae.b_enc.data = torch.cat([MIX, -MIX], dim=1), torch.zeros(2 * WIDTH)
    sae.W_dec.data, sae.b_dec.data, sae.threshold = sae.W_enc.data.T, torch.zeros(WIDTH), None
    model = network(lambda x: x, reading(1.0))
    fit = fitted(model, iv.Mask(iv.SparseAutoencoder(sae), "X"))
    assert fit.alignment[SITE].units == {"X": [0, WIDTH]}
    report = iv.audit(model, fit, examples(200, 1), progress=False)
    assert (report.iia, report.flags) == (1, [])
    assert report.skipped.keys() == {"row_space", "null_space"}


def bases(width):
    """One of each kind, as after some training."""
    draw = torch.Generator().manual_seed(0)
    boundless = iv.Boundless(width, {"X": 4, "Y": 6}, seed=0)
    boundless.shares.data = torch.tensor([0.5, 0.7])
    found = {
        "boundless": boundless,
        "mask": iv.Mask(width, ["X", "Y"], group=2),
        "masked rotation": iv.Mask(iv.Rotation(width, {"A": 2, "B": 8}, seed=0)["B"], ["X", "Y"]),
        "masked features": iv.Mask(
            iv.SparseAutoencoder(Sae("top", width)), ["X", "Y"], penalty=0.1
        ),
    }
    for mask in list(found.values())[1:]:
        mask.logits.data = torch.randn(mask.logits.shape, generator=draw) / 10
    return found


@pytest.mark.parametrize("kind", [*bases(WIDTH), "features"])
def test_every_edit_works_in_every_basis_and_after_saving(kind, tmp_path):
    basis = bases(WIDTH).get(kind) or iv.SparseAutoencoder(Sae("jump"), {"X": 9, "Y": 9})
    base, source = torch.randn(2, 5, 3, WIDTH, generator=torch.Generator().manual_seed(1))
    iv.Alignment({SITE: basis}).save_pretrained(tmp_path)
    loaded = iv.Alignment.from_pretrained(tmp_path)[SITE]
    assert (type(loaded), loaded.sizes) == (type(basis), basis.sizes)
    in_base, other = basis["Y"].encode(base), basis["Y"].encode(source)
    assert in_base.shape == (5, 3, basis.sizes["Y"])
    noise = (IDENTITY(base, iv.Noise(SITE, seed=0)).output - base)[..., : basis.sizes["Y"]]
    for edit, features in (
        (partial(iv.Swap, SITE, source), other),
        (partial(iv.Set, SITE, other), other),
        (partial(iv.Add, SITE, 2.0), in_base + 2),
        (partial(iv.Zero, SITE), in_base * 0),
        (partial(iv.Mean, SITE), in_base.mean((0, 1)).expand_as(in_base)),
        (partial(iv.Apply, SITE, torch.neg), -in_base),
        (partial(iv.Noise, SITE, seed=0), in_base + noise),
    ):
        before, after = (IDENTITY(base, edit(subspace=b["Y"])).output for b in (basis, loaded))
        assert torch.equal(before, after)
        assert_close(before, basis["Y"].update(base, features), atol=1e-5, rtol=1e-5)
        assert not torch.equal(before, base)


@pytest.mark.filterwarnings("ignore:.*the sizes of a Boundless")
@pytest.mark.parametrize("kind", bases(WIDTH))
def test_each_trains_and_is_audited_in_a_transformer(kind):
    model, site = wrap("llama"), iv.Site("block_output", layer=1, token=None, across="mean")
    start = iv.Alignment({site: bases(zoo.WIDTH)[kind]})
    fit = both_paths(model, start, text_examples(), tolerance=1e-3)
    assert not torch.equal(*(next(compared.parameters()) for compared in (fit.alignment, start)))
    assert "random_model" in iv.audit(model, fit, text_examples(9, 1), progress=False).controls
    with pytest.raises(iv.InputError, match="Leave patience out"):
        iv.train_das(model, start, text_examples(), validation=text_examples(), patience=1)


def test_bases_saved_in_format_1_open():
    loaded, x = iv.Alignment.from_pretrained(FIXTURE), torch.linspace(-2, 3, WIDTH)
    for (_, basis), expected in zip(loaded.items(), bases(WIDTH).values(), strict=True):
        assert basis.sizes == expected.sizes
        assert_close(basis.update(x, -basis.encode(x)), expected.update(x, -expected.encode(x)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: iv.Mask(12, ["X", "X"]), "distinct names"),
        (lambda: iv.Mask(12, {"X": 3}), "distinct names"),
        (lambda: iv.Mask(12, "X", group=5), "groups of 5"),
        (lambda: iv.Mask(Sae(), "X"), "parent"),
        (lambda: iv.Boundless(12, {"X": 13}), "more than the width"),
        (lambda: iv.Boundless(12, {"X": 4}, penalty=-1), "penalty"),
        (lambda: iv.SparseAutoencoder(nn.Linear(2, 2)), "encode and decode"),
        (lambda: iv.SparseAutoencoder(Sae("other")), "Give width"),
        (lambda: iv.SparseAutoencoder(Sae(), {"X": [30]}), "Subspace 'X'"),
        (lambda: iv.Nested(iv.SparseAutoencoder(Sae()), {"X": 1}), "not a space"),
        (lambda: iv.Rotation.from_pca(torch.zeros(4, 3, 2), {"X": 1}), "several tokens"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(iv.InputError, match=message):
        make()


@pytest.mark.parametrize("custom", [None, nn.functional.cross_entropy])
def test_the_multi_task_loss_weighs_the_two_kinds_of_example(custom):
    model, data = network(lambda x: x, reading(1.0)), examples(50, 0)
    start = iv.Alignment({SITE: iv.Rotation(WIDTH, {"X": 3}, seed=0)})
    options = {"epochs": 1, "batch_size": 50, "loss": custom, "progress": False}
    cause, stay = (
        iv.train_das(
            model, start, [e for e in data if (e.label == e.base_label) == same], **options
        ).losses[0]
        for same in (False, True)
    )
    both = iv.train_das(model, start, data, isolation=0.2, **options)
    assert both.losses[0] == pytest.approx(0.8 * cause + 0.2 * stay, rel=1e-5)
    with pytest.raises(iv.InputError, match=r"train\[0\] has none"):
        iv.train_das(model, start, [dataclasses.replace(data[0], base_label=None)], isolation=0.5)


@pytest.mark.slow
def test_interchange_training_gives_a_network_the_causal_structure():
    def data(count, seed):
        bits = torch.randint(2, (count, 2, 4), generator=torch.Generator().manual_seed(seed))
        x = (
            2.0 * bits
            - 1
            + 0.1 * torch.randn(bits.shape, generator=torch.Generator().manual_seed(seed))
        )
        left, right = bits[..., 0] ^ bits[..., 1], bits[..., 2] ^ bits[..., 3]
        return [
            iv.Example(
                x[i, 0],
                {"left": x[i, 1]},
                left[i, 1] ^ right[i, 0],
                base_label=left[i, 0] ^ right[i, 0],
            )
            for i in range(count)
        ]

    torch.manual_seed(0)
    net = nn.Sequential(
        *(m for n in (4, 32, 32) for m in (nn.Linear(n, 32), nn.ReLU())), nn.Linear(32, 2)
    )
    model, test = iv.IntervenableModel(net), data(500, 1)
    alignment = iv.Alignment({iv.Site.module("3"): iv.Neurons(32, {"left": 8})})
    task = [iv.Example(e.base, {}, e.base_label) for e in data(600, 2)]
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    x, y = torch.stack([e.base for e in task]), torch.stack([e.label for e in task])
    for _ in range(150):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    before = iv.audit(model, alignment, test, progress=False)
    assert before.controls["task"].iia > 0.99 > 0.6 > before.iia

    net[6].bias.requires_grad_(False)
    bias, gradient = net[6].bias.clone(), net[0].weight.grad
    fit = iv.train_iit(model, alignment, data(1200, 0) + task, epochs=12, lr=0.01, progress=False)
    after = iv.audit(model, fit, test, progress=False)
    assert min(after.iia, after.controls["task"].iia) >= 0.99
    assert fit.plan.shortcuts == ()
    assert net.training
    assert net[0].weight.grad is gradient
    assert torch.equal(net[6].bias, bias)
    with pytest.raises(iv.InputError, match="No weight"):
        iv.train_iit(iv.IntervenableModel(net.requires_grad_(False)), alignment, test)


def test_interchange_training_takes_the_gradient_through_the_source():
    model, twin, example = (
        wrap("gpt2"),
        zoo.build("gpt2"),
        iv.Example("a cat sat", {"X": "the dog ran"}, 5),
    )
    rotation = iv.Rotation(zoo.WIDTH, {"X": 3}, seed=0)
    alignment = iv.Alignment({iv.Site("block_output", layer=1, token=-1): rotation})
    iv.train_iit(
        model, alignment, [example], epochs=1, lr=0.1, optimizer=torch.optim.SGD, progress=False
    )
    base, source = (model.tokenizer(x, return_tensors="pt") for x in (example.base, "the dog ran"))
    logits = zoo.swap_by_hand(
        twin, zoo.place(twin, "block_output", 1), base, [(source, rotation.matrix)], -1
    )
    nn.functional.cross_entropy(logits[-1], torch.tensor(5)).backward()
    for trained, initial in zip(model.net.parameters(), twin.parameters(), strict=True):
        assert_close(trained, initial - 0.1 * initial.grad)
