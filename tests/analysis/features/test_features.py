"""The effects of neurons and features, and an autoencoder's check, against hand-written hooks."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import intervene as iv
from intervene.interventions.bases.autoencoders import basis
from tests.support import zoo
from tests.support.analyses import Signs
from tests.support.helpers import wrap
from tests.support.written_autoencoders import folder_of

pytestmark = pytest.mark.filterwarnings("ignore:Th(is|e) autoencoder")
QUIET = {"progress": False}
STREAM, NEURONS = iv.Site("block_output", layer=1), iv.Site("mlp_activation", layer=0)


def pairs(count=5, seed=0):
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(4, 24, (2, 4 + n % 3), generator=generator) for n in range(count)]
    return [
        iv.Example(base, {"X": source}, 5 + n % 4, base_label=20)
        for n, (base, source) in enumerate(rows)
    ]


def autoencoder(name):
    return iv.SparseAutoencoder.from_pretrained(folder_of(name))


def slope_by_hand(model, example, edits_at):
    """The derivative of the logit difference in each entry of the weights that `edits_at` takes."""
    component, layer, count, change = edits_at
    weights = torch.zeros(count, requires_grad=True)
    with zoo.hooked(*zoo.place(model.net, component, layer), lambda x: x + change(weights)):
        logits = model.net(example.base[None]).logits[0, -1]
    return torch.autograd.grad(logits[example.label] - logits[example.base_label], weights)[0]


@pytest.mark.parametrize("tokens_at_once", [1000, 3])
@pytest.mark.parametrize(
    "name", ["saelens-topk", "saelens-standard-length", "saelens-topk_skip_transcoder"]
)
def test_each_unit_and_the_error(name, tokens_at_once, monkeypatch):
    monkeypatch.setattr(basis, "_VALUES_AT_ONCE", 24 * tokens_at_once)
    model, sae, examples = wrap("gpt2"), autoencoder(name), pairs()
    written, weights = sae.site.component.rpartition(">")[2], sae.sae
    by_feature, by_neuron, others = [], [], []
    for example in examples:
        read = {"x": sae.site, "neurons": NEURONS}
        with torch.no_grad():
            base, source = (
                model(x[None], read=read).reads for x in (example.base, example.sources["X"])
            )
        moves, neuron_moves = (
            sae.encode(source["x"]) - sae.encode(base["x"]),
            source["neurons"] - base["neurons"],
        )
        if "length" in name:
            moves = moves * base["x"].norm(dim=2, keepdim=True) / 4
        change = source["x"] - base["x"]
        skipped = change[..., :16] @ weights.skip if "skip" in name else 0 * change
        error = change[..., -16:] - moves @ weights.decoder - skipped
        for found, edit in [
            (by_feature, (written, 1, 24, lambda w, moves=moves: w * moves @ weights.decoder)),
            (by_neuron, ("mlp_activation", 0, 24, lambda w, moves=neuron_moves: w * moves)),
            (others, (written, 1, 2, lambda w, a=error, b=skipped: w[0] * a + w[1] * b)),
        ]:
            found.append(slope_by_hand(model, example, edit))
    unchanged = replace(examples[0], label=20)
    sites = {sae.site: sae, NEURONS: None}
    units = iv.patch_features(
        model, [unchanged, *examples], sites, gradient="plain", batch_size=2, **QUIET
    )
    close = {"atol": 1e-4, "rtol": 1e-3}
    assert_close(units.values[sae.site].float(), torch.stack(by_feature).mean(0), **close)
    assert_close(units.values[NEURONS].float(), torch.stack(by_neuron).mean(0), **close)
    error, skip = torch.stack(others).mean(0).tolist()
    expected = {"error": error, "skip": skip} if "skip" in name else {"error": error}
    assert units.others == {sae.site: pytest.approx(expected, abs=1e-4)}
    assert (units.count, units.left_out) == (5, 1)
    sizes = [abs(row["value"]) for row in units.rows]
    assert sizes == sorted(sizes, reverse=True)
    assert {row["kind"] for row in units.rows} == {"neuron", "feature", *expected}


def test_the_top_units_are_checked_and_make_an_alignment(tmp_path):
    model, examples = wrap("llama"), pairs()
    units = iv.patch_features(
        model, examples, {STREAM: autoencoder("saelens-topk"), NEURONS: None}, **QUIET
    )
    first = next(row for row in units.rows if row["unit"] is not None)
    name = f"{first['kind']} {first['unit']} of {first['site']}"
    alone = iv.evaluate(model, units.top(1), examples, metric="logit_difference", **QUIET)
    assert units.agreement.exact[name] == pytest.approx(alone.value - units.base, abs=1e-4)
    assert units.agreement.approximate[name] == pytest.approx(first["value"], abs=1e-5)

    top = units.top(30)
    assert sum(basis.sizes["X"] for _, basis in top.items()) == 30
    helpful = units.top(1000, signed=True)[NEURONS].indices["X"]
    assert sorted(helpful) == (units.values[NEURONS] > 0).nonzero()[:, 0].tolist()

    test, options = pairs(6, seed=1), {"metric": "logit_difference", **QUIET}
    expected = iv.evaluate(model, top, test, **options).value
    sweeping = {"sites": [STREAM], "epochs": 1, "out": tmp_path, **options}
    for _ in range(2):  # the second time, from the folder
        sweep = iv.sweep_das(model, examples, test, alignments={"units": top}, **sweeping)
        assert [row["method"] for row in sweep.rows] == ["das", "units"]
        assert sweep.rows[1]["value"] == pytest.approx(expected, abs=1e-4)
    assert iv.audit(model, sweep.fit(method="units"), test, **options).value == pytest.approx(
        expected, abs=1e-4
    )
    assert sweep.plot().axes
    assert sweep.plot_methods().axes
    with pytest.raises(iv.StorageError, match="alignments"):
        iv.sweep_das(model, examples, test, alignments={"units": units.top(3)}, **sweeping)


@torch.no_grad()
def test_the_variance_explained_and_the_loss_recovered():
    model, texts = wrap("gpt2"), [example.base for example in pairs()]
    where, net = zoo.place(model.net, "mlp_output", 1), model.net
    site = iv.Site("mlp_output", layer=1, token=-1)

    def loss(gain):
        total = 0
        for ids in texts:
            with zoo.hooked(*where, lambda x: torch.cat([x[:, :1], gain * x[:, 1:]], 1)):
                total += functional.cross_entropy(
                    net(ids[None]).logits[0, 1:-1], ids[2:], reduction="sum"
                )
        return float(total) / sum(len(ids) - 2 for ids in texts)

    seen = torch.cat([zoo.activation(net, where, ids[None])[0, 1:-1] for ids in texts])
    found = iv.check_autoencoder(
        model, iv.SparseAutoencoder(Signs(0.8)), texts, site=site, batch_size=2, **QUIET
    )
    explained = 1 - (0.2 * seen).square().sum() / (seen - seen.mean(0)).square().sum()
    assert (found.tokens, found.active, found.flags) == (len(seen), 16, [])
    assert found.variance_explained == pytest.approx(float(explained), abs=1e-5)
    losses = found.loss, found.reconstructed_loss, found.ablated_loss
    assert losses == pytest.approx((loss(1), loss(0.8), loss(0)), abs=1e-4)
    scaled = replace(found, loss=2.0, reconstructed_loss=3.0, ablated_loss=6.0)
    assert scaled.loss_recovered == 0.75


@pytest.mark.filterwarnings("default")
def test_a_poor_fit_is_never_silent():
    model, wrong = wrap("gpt2"), autoencoder("saelens-standard")
    with pytest.warns(UserWarning, match="of the variance"):
        units = iv.patch_features(model, pairs(), {STREAM: wrong}, check=0, **QUIET)
    assert "poor_reconstruction" in [flag.name for flag in units.flags]
    with pytest.warns(UserWarning, match="its site, its scale or the model may be wrong"):
        model("the cat sat", iv.Zero(STREAM, subspace=wrong.select({"X": [3]})))


def test_a_classifier_is_checked_on_its_labels_or_without():
    model, sae = wrap("bert"), iv.SparseAutoencoder(Signs())
    labelled = [iv.Example(text, label=1) for text in zoo.TEXTS]
    found = iv.check_autoencoder(model, sae, labelled, site=STREAM, **QUIET)
    assert found.loss == pytest.approx(
        iv.evaluate(model, None, labelled, metric="cross_entropy", **QUIET).value
    )
    found = iv.check_autoencoder(model, sae, zoo.TEXTS, site=STREAM, **QUIET)
    assert (found.variance_explained, found.loss_recovered) == (1, None)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_explain_names_the_nearest_units(family):
    model, sae = wrap(family), autoencoder("saelens-topk")
    weight = zoo.place(model.net, "mlp_output", 1)[0].weight.detach()
    directions = {"X": weight[7] if family == "gpt2" else weight[:, 7]}
    found = iv.explain(
        model,
        iv.Alignment({STREAM: iv.Rotation.from_vectors(directions)}),
        pairs(),
        sae=sae,
        check=0,
        **QUIET,
    )
    assert next(iter(found.neurons["X"].items())) == ("m1.n7", pytest.approx(1))
    assert found.by_chance["X"]["neurons"] < 0.9
    cosines = functional.cosine_similarity(sae.sae.decoder, directions["X"][None]).abs().topk(10)
    expected = {
        f"feature {index}": value
        for value, index in zip(*(x.tolist() for x in cosines), strict=True)
    }
    assert found.features["X"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("sites", "message"),
    [
        ({}, "must map each site"),
        ({None: None}, "does not say where"),
        ({STREAM: Signs()}, "Wrap another library's object"),
        ([replace(STREAM, across="mean")], "across='each'"),
        ({NEURONS: iv.SparseAutoencoder(Signs())}, "has width 16, but the activation has width 24"),
    ],
)
def test_bad_sites(sites, message):
    with pytest.raises(iv.InterveneError, match=message):
        iv.patch_features(wrap("gpt2"), pairs(), sites, **QUIET)
