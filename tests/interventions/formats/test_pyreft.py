"""pyreft's saves in each of their forms, against its formulas in hand-written hooks."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import intervene as iv
from tests.support import zoo
from tests.support.helpers import wrap
from tests.support.moved_saves import moved

PYREFT = Path(__file__).parents[2] / "fixtures" / "pyreft"
KEY = "layer_1_comp_block_output_unit_pos_nunit_1#0"
IDS = torch.tensor([[5, 6, 7, 8]])


def trained(kind):
    """The state of one of pyreft's classes, and what that class adds to `h`."""
    torch.manual_seed(0)
    module, rotate = nn.Module(), nn.Linear(2, zoo.WIDTH, bias=False)
    linear, projection = nn.Linear(zoo.WIDTH, 2), nn.Linear(zoo.WIDTH, 2)
    r, b = moved(nn.utils.parametrizations.orthogonal(rotate)).weight.detach(), linear.bias
    if kind == "Loreft":
        return linear.state_dict() | {"rotate_layer": r}, lambda h: (linear(h) - h @ r) @ r.T
    module.learned_source = b if kind in ("Consreft", "Lobireft") else linear
    if kind.startswith("No"):
        module.proj_layer = projection
    else:
        module.rotate_layer = rotate
    return module.state_dict(), {
        "Direft": lambda h: linear(h) @ r.T,
        "Nodireft": lambda h: linear(h) @ projection.weight,
        "Noreft": lambda h: (linear(h) - projection(h)) @ projection.weight,
        "Consreft": lambda h: (b - h @ r) @ r.T,
        "Lobireft": lambda h: b @ r.T,
    }[kind]


def save(folder, kind="Loreft", path=None, package="pyreft.interventions"):
    key = f"comp_{path.replace('.', '_')}_output_unit_pos_nunit_1#0" if path else KEY
    state, change = trained(kind)
    torch.save(state, folder / f"intkey_{key}.bin")
    config = {
        "sorted_keys": [key],
        "intervention_types": [f"<class '{package}.{kind}Intervention'>"],
        "representations": [
            [1, f"{path}.output" if path else "block_output", "pos", 1] + [None] * 9
        ],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return change


@pytest.mark.parametrize("kind", ["Loreft", "Direft", "Nodireft", "Noreft", "Consreft", "Lobireft"])
def test_each_class_computes_its_formula(tmp_path, kind):
    change = save(tmp_path, kind, package="toolkit.pyreft.algorithms")
    iv.Intervention.from_pyreft(tmp_path, token=-1).save_pretrained(tmp_path / "ours")
    (edit,), h = iv.Intervention.from_pretrained(tmp_path / "ours").edits, torch.randn(3, zoo.WIDTH)
    assert_close(edit.forward(h), h + change(h), atol=1e-5, rtol=0)
    (tmp_path / "config.json").unlink()
    if kind in ("Loreft", "Direft"):
        (edit,) = iv.Intervention.from_pyreft(tmp_path, token=-1).edits
        assert_close(edit.forward(h), h + change(h), atol=1e-5, rtol=0)
    else:
        with pytest.raises(iv.StorageError, match="does not show its class"):
            iv.Intervention.from_pyreft(tmp_path, token=-1)


def llava():
    sizes = {"hidden_size": zoo.WIDTH, "intermediate_size": 8, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(num_hidden_layers=3, image_size=4, patch_size=4, **sizes)
    text = zoo.build("llama").config
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=6)
    inputs = {"input_ids": IDS, "pixel_values": torch.randn(1, 3, 4, 4)}
    return transformers.LlavaForConditionalGeneration(config).eval(), inputs


def bart():
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 8}
    halves = {f"{half}_{name}": x for half in ("encoder", "decoder") for name, x in sizes.items()}
    config = transformers.BartConfig(vocab_size=12, d_model=zoo.WIDTH, init_std=0.3, **halves)
    net = transformers.BartForConditionalGeneration(config).eval()
    return net, {"input_ids": IDS, "decoder_input_ids": IDS}


@pytest.mark.parametrize("form", ["with the model", "without it", "checkpoint"])
@pytest.mark.parametrize(
    ("build", "part"),
    [(llava, "vision_tower"), (llava, "language_model"), (bart, "encoder"), (bart, "decoder")],
)
def test_a_path_means_its_own_module(tmp_path, build, part, form):
    torch.manual_seed(0)
    net, inputs = build()
    blocks = {n: x for n, x in net.named_modules() if part in n and n.endswith("layers.0")}
    ((path, block),), model = blocks.items(), iv.IntervenableModel(net)
    change = save(tmp_path, path=path.replace(".0", "[0]"))
    if form == "checkpoint":
        (tmp_path / "config.json").unlink()
    given = None if form == "without it" else model
    loaded = iv.Intervention.from_pyreft(tmp_path, token="f2", model=given)
    ours = model(inputs, loaded).output.logits

    def hook(_, __, output):
        h = output[0] if isinstance(output, tuple) else output
        h[:, : min(2, h.shape[1] // 2)] += change(h[:, : min(2, h.shape[1] // 2)])

    with torch.no_grad(), block.register_forward_hook(hook):
        assert_close(ours, net(**inputs).logits, atol=1e-5, rtol=0)
    assert not torch.allclose(ours, net(**inputs).logits, atol=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "token"), [("loreft", "f2+l2"), ("direft", "l1")])
def test_a_trainer_s_checkpoint_gives_pyreft_s_logits(tmp_path, name, token):
    folder = shutil.copytree(PYREFT / name, tmp_path / "intervenable_model")
    (folder / "config.json").unlink()
    torch.save({}, folder / "pytorch_model.bin")
    expected = safetensors.torch.load_file(PYREFT / "expected.safetensors")
    loaded = iv.Intervention.from_pyreft(tmp_path, token=token)
    logits = wrap("llama")(expected["input_ids"], loaded).output.logits
    assert_close(logits, expected[name], atol=1e-4, rtol=0)


def test_a_file_that_claims_more_than_it_holds(tmp_path):
    save(tmp_path)
    state = torch.load(file := tmp_path / f"intkey_{KEY}.bin")

    def refused(cause):
        with pytest.raises(iv.StorageError, match=cause):
            iv.Intervention.from_pyreft(tmp_path, token=-1)

    for rotation, cause in [
        (torch.ones(1).expand(10**6, 10**6), "claims more data"),
        (torch.ones(1, 500), "has the shape"),
        (torch.full((zoo.WIDTH, 2), torch.nan), "NaN"),
    ]:
        torch.save(state | {"rotate_layer": rotation}, file)
        refused(cause)
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED) as parts:
        parts.writestr("padding", bytes(10**6))
    refused("claims more data")
    file.write_bytes(b"\x80\x02junk")
    refused("is damaged")
