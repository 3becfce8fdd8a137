"""Published autoencoders, against what their own libraries computed or their formats describe."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import intervene as iv
from tests.support import written_autoencoders as written
from tests.support.written_autoencoders import COUNT, FOLDER, INPUTS, NAMES, WIDTH, folder_of

pytestmark = pytest.mark.filterwarnings("ignore:This autoencoder's squared error")
load = iv.SparseAutoencoder.from_pretrained
DRAW = torch.Generator().manual_seed(2)
ENCODER, DECODER, SKIP = (
    torch.randn(shape, generator=DRAW) for shape in [(WIDTH, COUNT), (COUNT, WIDTH), (WIDTH, WIDTH)]
)
BIAS, GATE, LOG_GAIN = torch.randn(3, COUNT, generator=DRAW)
BIAS, GATE, LOG_GAIN = BIAS.clone(), GATE.clone(), LOG_GAIN.clone()
OFFSET, THRESHOLD = torch.randn(WIDTH, generator=DRAW), 4 * torch.rand(COUNT, generator=DRAW)
USUAL = {"W_enc": ENCODER, "b_enc": BIAS, "W_dec": DECODER, "b_dec": OFFSET}


def require_same(sae, features, output):
    x = INPUTS if sae.width == WIDTH else torch.cat([INPUTS, torch.zeros_like(INPUTS)], 1)
    assert 0 < features.count_nonzero() < features.numel()
    assert_close(sae.encode(x), features, atol=1e-4, rtol=1e-4)
    assert_close(sae.select({"X": [5, 2]}).encode(x), features[:, [5, 2]], atol=1e-4, rtol=1e-4)
    assert_close(sae.reconstruct(x), output, atol=1e-4, rtol=1e-4)


def top(values, count=3):
    return values.relu() * (values >= values.topk(count).values[:, -1:])


@pytest.mark.parametrize("name", NAMES)
def test_files_give_what_their_library_computed_also_after_saving(name, tmp_path):
    sae, expected = load(folder_of(name)), load_file(FOLDER / f"{name}.safetensors")
    require_same(sae, **expected)
    site = iv.Site("head_output" if "heads" in name else "block_output", layer=1)
    if "transcoder" in name:
        site = iv.Site("mlp_input->mlp_output", layer=1)
        if name.startswith("sparsify"):
            site = iv.Site.module("layers.1.mlp", side="input->output")
    assert sae.site == site
    iv.Alignment({site: sae}).save_pretrained(tmp_path)
    loaded = iv.Alignment.from_pretrained(tmp_path)[site]
    require_same(loaded, **expected)
    assert loaded.site == site


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", NAMES)
def test_the_libraries_own_objects(name):
    pytest.importorskip("sae_lens" if name.startswith("saelens") else "sparsify")
    theirs = written.build(name)
    require_same(iv.SparseAutoencoder(theirs), *written.computed(name, theirs))


@pytest.mark.parametrize("name", [name for name in NAMES if "transcoder" not in name])
def test_zeroing_every_feature_leaves_the_error(name):
    sae = load(folder_of(name))
    model, site = iv.IntervenableModel(nn.Sequential(nn.Identity())), iv.Site.module("0")
    found = load_file(FOLDER / f"{name}.safetensors")
    weights = load_file(next(folder_of(name).glob("*.safetensors")))
    without_features = weights["b_dec"].expand_as(INPUTS)
    if "length" in name:
        without_features = without_features * INPUTS.norm(dim=1, keepdim=True) / WIDTH**0.5
    elif "layer_norm" in name:
        deviation, mean = torch.std_mean(INPUTS, 1, keepdim=True)
        without_features = without_features * deviation + mean
    edited = model(INPUTS, iv.Zero(site, subspace=sae)).output
    assert_close(edited, INPUTS - found["output"] + without_features, atol=1e-4, rtol=1e-4)


def saelens_folder(folder, weights=USUAL, **config):
    save_file(weights, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps({"d_in": WIDTH, "d_sae": COUNT} | config))
    return folder


def test_an_old_config_asks_whether_the_stream_was_centred(tmp_path):
    folder = saelens_folder(tmp_path, hook_point="blocks.8.hook_resid_pre", model_name="gpt2-small")
    with pytest.raises(iv.InputError, match="centred=True"):
        load(folder)
    mean = INPUTS.mean(1, keepdim=True)
    features = ((INPUTS - mean - OFFSET) @ ENCODER + BIAS).relu()
    sae = load(folder, centred=True)
    require_same(sae, features, features @ DECODER + OFFSET + mean)
    assert sae.site == iv.Site("block_input", layer=8)
    loading = {"center_writing_weights": True}
    saelens_folder(
        tmp_path, hook_name="blocks.8.hook_resid_mid", model_from_pretrained_kwargs=loading
    )
    require_same(load(folder), features, features @ DECODER + OFFSET + mean)
    assert load(folder).site == iv.Site("block_middle", layer=8)


def test_an_old_config_of_one_head_with_top_k_and_a_scale(tmp_path):
    folder = saelens_folder(
        tmp_path,
        USUAL | {"scaling_factor": torch.ones(COUNT)},
        hook_point="blocks.2.attn.hook_z",
        hook_point_head_index=3,
        activation_fn_str="topk",
        activation_fn_kwargs={"k": 3},
        normalize_activations=True,
    )
    with pytest.raises(iv.InputError, match="norm_scaling_factor"):
        load(folder)
    features = top((0.3 * INPUTS - OFFSET) @ ENCODER + BIAS)
    sae = load(folder, scale=0.3)
    require_same(sae, features, (features @ DECODER + OFFSET) / 0.3)
    assert sae.site == iv.Site("head_output", layer=2, head=3)


@pytest.mark.parametrize(
    ("path", "component"),
    [
        ("gemma-scope-2b-pt-res/layer_12/width_16k/average_l0_82", "block_output"),
        ("gemma-scope-9b-it-att/layer_12/width_16k/average_l0_82", "head_output"),
        ("gemma-scope-2b-pt-transcoders/layer_12/width_16k/l0_6", "block_middle->mlp_output"),
        ("downloads/layer_12", None),
    ],
)
def test_gemma_scope(path, component, tmp_path):
    (tmp_path / path).mkdir(parents=True)
    arrays = {name: x.numpy() for name, x in (USUAL | {"threshold": THRESHOLD}).items()}
    np.savez(tmp_path / path / "params.npz", **arrays)
    sae, x = load(tmp_path), INPUTS
    if "transcoders" in path:
        x = x / x.square().mean(1, keepdim=True).sqrt()
    values = x @ ENCODER + BIAS
    features = values * (values > THRESHOLD)
    require_same(sae, features, features @ DECODER + OFFSET)
    assert sae.site == (component and iv.Site(component, layer=12))


def test_gemma_scope_2(tmp_path):
    weights = {name.lower(): x for name, x in USUAL.items()} | {"threshold": THRESHOLD}
    save_file(weights | {"affine_skip_connection": SKIP}, tmp_path / "params.safetensors")
    config = {
        "architecture": "jump_relu",
        "hf_hook_point_in": "model.layers.4.pre_feedforward_layernorm.output",
        "hf_hook_point_out": "model.layers.4.post_feedforward_layernorm.output",
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    values = INPUTS @ ENCODER + BIAS
    features = values * (values > THRESHOLD)
    require_same(load(tmp_path), features, features @ DECODER + OFFSET + INPUTS @ SKIP)
    assert load(tmp_path).site == iv.Site("mlp_input->mlp_output", layer=4)
    save_file(
        weights | {"w_dec": DECODER[:, None].repeat(1, 2, 1)}, tmp_path / "params.safetensors"
    )
    with pytest.raises(iv.StorageError, match="cross-layer"):
        load(tmp_path)


LINEAR = {"encoder.weight": ENCODER.T, "decoder.weight": DECODER.T}
BIASED = LINEAR | {"encoder.bias": BIAS}
SCALARS = {"k": torch.tensor(3), "threshold": torch.tensor(2.0)}
PLAIN, SHIFTED = INPUTS @ ENCODER + BIAS, (INPUTS - OFFSET) @ ENCODER + BIAS
GATED = ((SHIFTED - BIAS) * LOG_GAIN.exp() + BIAS).relu() * (SHIFTED - BIAS + GATE > 0)
GATES = {"decoder_bias": OFFSET, "gate_bias": GATE, "mag_bias": BIAS, "r_mag": LOG_GAIN}


@pytest.mark.parametrize(
    ("kind", "weights", "features"),
    [
        ("AutoEncoder", BIASED | {"bias": OFFSET}, SHIFTED.relu()),
        ("AutoEncoderNew", BIASED | {"decoder.bias": OFFSET}, PLAIN.relu()),
        ("GatedAutoEncoder", LINEAR | GATES, GATED),
        ("JumpReluAutoEncoder", USUAL | {"threshold": THRESHOLD}, PLAIN * (PLAIN > THRESHOLD)),
        ("AutoEncoderTopK", BIASED | SCALARS | {"b_dec": OFFSET}, top(SHIFTED)),
        ("BatchTopKSAE", BIASED | SCALARS | {"b_dec": OFFSET}, SHIFTED * (SHIFTED > 2)),
        (
            "MatryoshkaBatchTopKSAE",
            USUAL | SCALARS | {"group_sizes": BIAS},
            SHIFTED * (SHIFTED > 2),
        ),
    ],
)
def test_dictionary_learning(kind, weights, features, tmp_path):
    torch.save(weights, tmp_path / "ae.pt")
    trainer = {"dict_class": kind, "layer": 3, "submodule_name": "resid_post_layer_3"}
    (tmp_path / "config.json").write_text(json.dumps({"trainer": trainer}))
    lengths = DECODER.norm(dim=1) if kind == "AutoEncoder" else 1
    require_same(load(tmp_path), features * lengths, features @ DECODER + OFFSET)
    assert load(tmp_path).site == iv.Site("block_output", layer=3)


def test_pickled_code_is_not_run(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    torch.save({"bias": MakesAFile()}, tmp_path / "ae.pt")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(iv.StorageError, match="not a plain dict of tensors"):
        load(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("weights", "config", "message"),
    [
        (USUAL, {"architecture": "temporal"}, "'temporal' is not supported"),
        (USUAL, {"normalize_activations": "covariance_whitening"}, "'covariance_whitening'"),
        (USUAL, {"activation_fn_str": "tanh-relu"}, "'tanh-relu'"),
        (USUAL, {"architecture": "jumprelu"}, "lacks 'threshold'"),
        (USUAL, {"architecture": "topk", "k": 99}, "k=99"),
        (USUAL | {"b_dec_out": GATE}, {}, "no known meaning: b_dec_out"),
        (USUAL | {"b_enc": OFFSET.clone()}, {}, "the bias is"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(weights, config, message, tmp_path):
    with pytest.raises(iv.StorageError, match=message):
        load(saelens_folder(tmp_path, weights, **config))


def test_finding_the_files(tmp_path):
    with pytest.raises(iv.StorageError, match="holds no autoencoder"):
        load(tmp_path)
    for layer in "layers.1", "layers.10":
        shutil.copytree(folder_of("sparsify-topk"), tmp_path / layer)
    with pytest.raises(iv.StorageError, match=r"holds 2 .* 'layers\.1', 'layers\.10'"):
        load(tmp_path)
    assert load(tmp_path, subfolder="layers.10").site.layer == 10
    file = tmp_path / "layers.1" / "sae.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(iv.StorageError, match="cannot be read"):
        load(file.parent)


def test_only_the_chosen_one_is_downloaded(hub):
    from huggingface_hub import HfApi

    api = HfApi(token="secret")
    api.create_repo("lab/saes")
    for layer in "layers.1", "layers.10":
        api.upload_folder(
            repo_id="lab/saes", folder_path=folder_of("sparsify-topk"), path_in_repo=layer
        )
    with pytest.raises(iv.StorageError, match="holds 2"):
        load("lab/saes")
    sae = load("lab/saes", subfolder="layers.1")
    require_same(sae, **load_file(FOLDER / "sparsify-topk.safetensors"))
    assert sae.site == iv.Site("block_output", layer=1)


class TopWithIndices(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.W_enc, self.W_dec = nn.Parameter(ENCODER), nn.Parameter(DECODER)
        self.k, self.function = 3, function

    def encode(self, x):
        return self.function(x @ self.W_enc).topk(3)

    def decode(self, values, indices):
        return (values[..., None] * self.W_dec[indices]).sum(-2)


class FoldsHeads(TopWithIndices):
    def encode(self, x):
        return top(self.function(x.flatten(-2) @ self.W_enc)), {"unused": None}

    def decode(self, features):
        return (features @ self.W_dec).unflatten(-1, (4, 4))


@pytest.mark.filterwarnings("ignore:.*no known form")
@pytest.mark.parametrize("function", [torch.relu, torch.square])
@pytest.mark.parametrize("kind", [TopWithIndices, FoldsHeads])
def test_any_form_of_encode(kind, function):
    sae = iv.SparseAutoencoder(kind(function), width=WIDTH)
    features = top(function(INPUTS @ ENCODER))
    require_same(sae, features, features @ DECODER)
    chosen = sae.select({"X": [7]})
    expected = INPUTS + (5 - features[:, 7:8]) * DECODER[7]
    assert_close(chosen.update(INPUTS, torch.tensor([5.0])), expected, atol=1e-3, rtol=1e-4)


def test_features_that_depend_on_the_batch_are_refused():
    with pytest.raises(iv.InputError, match="other features in a batch"):
        iv.SparseAutoencoder(TopWithIndices(lambda values: values - values.mean(0)))
