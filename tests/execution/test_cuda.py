"""The same results on a GPU."""

import accelerate
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close

import intervene as iv
from intervene.execution.shortcuts import fuse_kernels
from tests.support import families, zoo
from tests.support.gpu_jobs import circuits_and_reft
from tests.support.graph_fits import pairs, start
from tests.support.helpers import align, both_paths, tensor_examples, text_examples, train, wrap

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SITE = iv.Site("block_output", layer=1, token=-2)


@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_a_fit_matches_the_cpu(family, tmp_path):
    model, examples = wrap(family), text_examples()
    expected = train(model, align(SITE), examples)
    scores = iv.evaluate(model, expected.alignment, examples).scores
    model.net.cuda()
    fit = both_paths(model, align(SITE), examples)
    # Every family gains fuse_kernels on a GPU, for its mask.
    assert {*fit.plan.shortcuts} - {"fuse_kernels"} == {*expected.plan.shortcuts} - {"fuse_kernels"}
    assert_close(fit.losses, expected.losses, atol=1e-3, rtol=1e-3)
    assert fit.alignment[SITE].weight.is_cuda
    fit.alignment.save_pretrained(tmp_path)
    loaded = iv.Alignment.from_pretrained(tmp_path)
    assert torch.equal(loaded[SITE].matrix, fit.alignment[SITE].matrix.cpu())
    assert torch.equal(iv.evaluate(model, loaded, examples).scores, scores)


@pytest.fixture
def matmul():
    """Torch's settings for products, as they were afterwards."""
    settings = torch.backends.cuda.matmul
    before = settings.fp32_precision
    yield settings
    settings.fp32_precision = before


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "autocast", "tf32"])
@pytest.mark.parametrize("family", zoo.FAMILIES)
def test_low_precision_keeps_the_shortcuts(family, precision, matmul):
    model = wrap(family)
    model.net.to("cuda", getattr(torch, precision) if "float" in precision else torch.float32)
    if precision == "tf32":
        matmul.fp32_precision = "tf32"
    with torch.autocast("cuda", torch.bfloat16, enabled=precision == "autocast"):
        fit = both_paths(model, align(SITE), text_examples(), tolerance=0.1)
    assert fit.plan.fallbacks == {}
    assert fit.alignment[SITE].matrix.dtype == torch.float32


def test_circuits_and_reft_match_the_cpu():
    model = iv.IntervenableModel(families.build("gemma2"))
    expected = circuits_and_reft(model)
    model.net.cuda()
    assert_close(circuits_and_reft(model), expected, atol=1e-3, rtol=1e-3)


def test_edits_built_on_the_cpu():
    model = wrap("gpt2")
    edits = [
        *align(SITE).swaps({"X": zoo.OTHERS}, rows={"X": torch.tensor([True, False, True])}),
        iv.Add(SITE, torch.randn(zoo.WIDTH)),
        iv.Noise(iv.Site("mlp_output", layer=0, dims=[3, 1]), seed=0),
        iv.Mean(SITE, zoo.OTHERS, subspace=iv.Neurons(zoo.WIDTH, {"X": 4})),
    ]
    expected = model(zoo.TEXTS, edits).output.logits
    model.net.cuda()
    assert_close(model(zoo.TEXTS, edits).output.logits.cpu(), expected, atol=1e-3, rtol=1e-3)


def test_examples_on_the_cpu_train_a_module_on_the_gpu():
    site = iv.Site.module("2")
    expected = train(iv.IntervenableModel(zoo.mlp()), align(site), tensor_examples()).losses
    fit = both_paths(iv.IntervenableModel(zoo.mlp().cuda()), align(site), tensor_examples())
    assert_close(fit.losses, expected, atol=1e-4, rtol=1e-4)


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.lstm = torch.nn.Linear(4, 4), torch.nn.LSTM(4, 3, batch_first=True)

    def forward(self, x):
        return self.lstm(self.first(x))[0][:, -1]


def test_a_recurrent_layer_passes_gradients():
    torch.manual_seed(0)
    model = iv.IntervenableModel(Recurrent())
    examples = [iv.Example(base, {"X": source}, 1) for base, source in torch.randn(8, 2, 5, 4)]
    site = iv.Site.module("first", token=-1)
    alignment = iv.Alignment({site: iv.Rotation(4, {"X": 2}, seed=0)})
    expected = train(model, alignment, examples).losses
    model.net.cuda()
    assert_close(both_paths(model, alignment, examples).losses, expected, atol=1e-4, rtol=1e-4)
    assert torch.backends.cudnn.enabled


def test_convolutions_in_tf32_keep_the_shortcuts():
    torch.manual_seed(0)
    nn = torch.nn
    convolutions = [nn.Conv2d(64, 64, 3, padding=1) for _ in range(3)]
    net = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(64 * 64, 16), nn.Linear(16, 3))
    examples = [iv.Example(base, {"X": source}, 1) for base, source in torch.randn(40, 2, 64, 8, 8)]
    alignment = iv.Alignment({iv.Site.module("4"): iv.Rotation(16, {"X": 2}, seed=0)})
    fit = both_paths(iv.IntervenableModel(net.cuda()), alignment, examples, tolerance=1e-2)
    assert fit.plan.shortcuts
    assert fit.plan.fallbacks == {}


def test_layers_offloaded_to_the_host():
    model = wrap("llama")
    expected = train(model, align(SITE), text_examples())
    device_map = dict.fromkeys(
        ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], 0
    )
    device_map |= {"model.layers.0": 0, "model.layers.1": "cpu", "model.layers.2": "cpu"}
    accelerate.dispatch_model(model.net, device_map)
    fit = both_paths(model, align(SITE), text_examples())
    assert fit.plan.shortcuts == expected.plan.shortcuts
    assert_close(fit.losses, expected.losses, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("method", ["exact", "taylor", "hessian_free"])
def test_effects_match_the_cpu(method):
    torch.manual_seed(0)
    layer, data = torch.nn.LSTM(2, 3, batch_first=True).eval(), torch.randn(9, 3, 2)

    def results(x):
        def f(rows):
            return layer(rows)[0]

        return iv.sequence_ace(f, x, method=method).strength, iv.lookback(f, x)

    expected = results(data)
    layer.cuda()
    assert_close(results(data.cuda()), expected, atol=1e-3, rtol=1e-3)


def test_credo_and_hidden_curves_match_the_cpu():
    net, x = zoo.mlp(), torch.randn(30, 6)
    mediators = iv.fit_mediators(x, {1: [0]})

    def results():
        penalty = iv.credo_penalty(net, x, {(0, 0): 1.0}, effect="total", mediators=mediators)
        effects = iv.measure_effects(net, x, 0, mediators=mediators)
        curve = iv.site_ace(iv.IntervenableModel(net), iv.Site.module("2", dims=1), x)
        return penalty.cpu(), effects.total, curve.effect, iv.individual_effect(net, x[0], 0, [1])

    expected = results()
    net.cuda()
    assert_close(results(), expected, atol=1e-4, rtol=1e-4)


def test_nested_subspaces_baselines_and_a_shared_cache_match_the_cpu():
    model, cache = wrap("bert"), iv.Cache()
    site, examples = iv.Site("block_output", layer=1, token=0), text_examples()

    def results():
        outer = train(model, align(site), examples, cache=cache).alignment
        start = iv.Alignment({site: iv.Nested(outer[site], {"X": 1, "Y": 2}, seed=0)})
        fit = train(model, start, examples, cache=cache)
        search = iv.brute_force(model, outer, examples, starts=[0, 4], cache=cache)
        snapped = iv.evaluate(model, iv.nearest_localist(fit.alignment), examples, cache=cache)
        return fit.losses, [row["iia"] for row in search.rows], snapped.iia, outer[site].angles()

    expected = results()
    model.net.cuda()
    assert_close(results(), expected, atol=1e-2, rtol=1e-2)


def test_counterfactuals_from_columns_on_the_gpu():
    causal = iv.CausalModel(
        ["x"],
        {"X": lambda x: x[:, 0] > 0, "Y": lambda x: x[:, 1] > 0, "out": lambda X, Y: X ^ Y},
        batched=True,
    )
    x, model = torch.randn(200, 6), iv.IntervenableModel(zoo.mlp().cuda())
    fits = [
        train(model, align(iv.Site.module("1")), data, batch_size=20)
        for column in (x, x.cuda())
        for data in iv.counterfactuals(causal, {"x": column}, ["X", ("X", "Y")], sizes=[60])
    ]
    assert_close(fits[0].losses, fits[1].losses, atol=1e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_a_sweep_and_a_grid_match_the_cpu(family, dtype, tmp_path):
    model, examples = wrap(family), text_examples()
    flipped = [iv.Example(e.base, {"X": e.base[::-1]}, 0, base_label=1) for e in examples]

    def run(**options):
        sweep = iv.sweep_das(model, examples, examples, seeds=[0, 1], epochs=1, **options)
        grid = iv.patch_tokens(model, flipped, tokens=[-2, -1])
        assert "share_passes" in sweep.fit().plan.shortcuts
        assert "share_passes" in grid.plan.shortcuts
        return [fit.losses for fit in sweep.fits], grid.scores

    expected = run()
    model.net.to("cuda", dtype)
    tolerance = 1e-3 if dtype == torch.float32 else 0.2
    assert_close(run(out=tmp_path), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_cuda_graphs_give_what_normal_steps_give(family, dtype):
    model, options = wrap(family), {"batch_size": 4, "optimizer": torch.optim.SGD}
    model.net.to("cuda", dtype)
    found = []
    for asked in (False, True):
        sweep = iv.sweep_das(model, pairs(), pairs(), seeds=[0, 1], cuda_graphs=asked, **options)
        fits = [train(model, start(), pairs(), cuda_graphs=asked, **options), *sweep.fits]
        assert all(("cuda_graphs" in fit.plan.shortcuts) == asked for fit in fits)
        found.append([fit.losses for fit in fits])
    tolerance = 1e-4 if dtype == torch.float32 else 0.05
    assert_close(*found, atol=tolerance, rtol=tolerance)


def test_a_model_that_waits_for_the_device_trains_without_graphs(monkeypatch):
    model, options = wrap("gpt2"), {"batch_size": 4, "optimizer": torch.optim.SGD}
    model.net.cuda()
    expected = train(model, start(), pairs(), **options)
    gelu = fuse_kernels._gelu
    monkeypatch.setattr(fuse_kernels, "_gelu", lambda old, x: gelu(old, x) if x.any() else x)
    fit = train(model, start(), pairs(), cuda_graphs=True, **options)
    assert "synchronizing" in fit.plan.fallbacks["cuda_graphs"]
    assert_close(fit.losses, expected.losses, atol=1e-4, rtol=1e-4)
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.randn(3, device="cuda").isfinite().all()  # a broken capture spoils the generator


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_a_step_does_not_wait_for_the_device(family):
    model, modes = wrap(family), iter(["default", "error", "default"])
    model.net.cuda()

    def next_mode(*_):  # the third of the three steps runs in the mode "error"
        torch.cuda.set_sync_debug_mode(next(modes))

    try:
        with register_optimizer_step_post_hook(next_mode):
            fit = train(model, start(), pairs(), epochs=1, batch_size=4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(fit.losses) == 3


def test_a_cache_spills_from_the_device_to_the_host_and_the_disk():
    model, examples = wrap("gpt2"), text_examples(40)
    model.net.cuda()
    whole = train(model, align(SITE), examples)
    assert list(whole.plan.placement) == ["cuda:0"]
    part = whole.plan.cache_bytes / 3
    fit = train(model, align(SITE), examples, budget=iv.Budget(device=part, host=part))
    assert fit.plan.placement.keys() == {"cuda:0", "cpu", "disk"}
    assert_close(fit.losses, whole.losses, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bert"])
def test_a_search_matches_the_cpu(family):
    model, examples = wrap(family), text_examples(18)

    def run():
        found = iv.locate(model, examples, examples, epochs=1, metric="probability")
        assert found.fit().plan.fallbacks == {}
        return [row["value"] for row in found.screen.rows], found.best["site"]

    values, site = run()
    model.net.cuda()
    assert run() == (pytest.approx(values, abs=1e-3), site)
