"""Saving and loading."""

import json
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import intervene as iv
from intervene.saving import archive
from tests.support import zoo
from tests.support.helpers import align, text_examples, train, wrap

FIXTURES = Path(__file__).parents[1] / "fixtures"
LAST = iv.Site("block_output", layer=1, token=-1)


@pytest.fixture
def saved(tmp_path):
    align(LAST).save_pretrained(tmp_path / "run", model=wrap("gpt2"))
    return tmp_path / "run"


def tensor_file(folder):
    (file,) = folder.glob("*.safetensors")
    return file


@pytest.mark.slow
def test_every_option_gives_the_same_logits_in_a_new_process(tmp_path):
    shared = iv.Rotation(8, {"Y": 2, "X": 1}, seed=0)
    path = "transformer.h.1.attn"
    bases = {
        iv.Site("mlp_output", layer=0, token=[0, -1], dims=slice(1, 9, 2), across="concat"): shared,
        iv.Site.module(
            path, side="input", token=slice(1, None), dims=slice(8), across="mean"
        ): shared,
        iv.Site.module(path, key=0, call=0, token=-1): iv.Rotation(16, {"X": 3}, seed=1, full=True),
        iv.Site("block_input", layer=-1, token=1): iv.Neurons(16, {"Y": [7, 2]}),
    }
    model = wrap("gpt2")
    alignment = train(model, iv.Alignment(bases), text_examples()).alignment
    alignment.save_pretrained(tmp_path / "run")
    loaded = iv.Alignment.from_pretrained(tmp_path / "run", model=model)
    assert loaded.sites == alignment.sites
    assert loaded[loaded.sites[0]] is loaded[loaded.sites[1]]
    for site in loaded.sites[:3]:
        assert torch.equal(loaded[site].matrix, alignment[site].matrix)

    script = """if True:
        import sys, torch, intervene as iv
        from tests.support import helpers
        from tests.support import zoo
        swaps = iv.Alignment.from_pretrained(sys.argv[1]).swaps({"X": zoo.OTHERS, "Y": "a red cat"})
        torch.save(helpers.wrap("gpt2")(zoo.TEXTS, swaps).output.logits, sys.argv[2])
    """
    command = [sys.executable, "-c", script, tmp_path / "run", tmp_path / "logits"]
    subprocess.run(command, check=True, cwd=FIXTURES.parents[1])
    expected = model(zoo.TEXTS, alignment.swaps({"X": zoo.OTHERS, "Y": "a red cat"})).output.logits
    assert torch.equal(torch.load(tmp_path / "logits"), expected)


def test_a_wide_low_rank_save_is_small(tmp_path):
    iv.Alignment({LAST: iv.Rotation(4096, {"X": 4}, seed=0)}).save_pretrained(tmp_path)
    assert 4096 * 4 * 4 < sum(file.stat().st_size for file in tmp_path.iterdir()) < 68_000


@pytest.mark.parametrize(
    "make",
    [
        lambda: iv.Add(LAST, torch.nn.Parameter(torch.randn(16)), scale=2.5),
        lambda: iv.Add(LAST, torch.randn(16).bfloat16(), scale=torch.tensor(2.0), rows=[2]),
        lambda: iv.Set(LAST, torch.randn(3), subspace=align(LAST)[LAST]["Y"]),
        lambda: iv.Set(LAST, 0.3, rows=torch.tensor([True, False, True])),
        lambda: iv.Zero(LAST, subspace=align(LAST)[LAST]),
        lambda: iv.Mean(LAST, subspace=iv.Neurons(16, {"X": [3, 1]})["X"]),
        lambda: iv.Noise(LAST, 0.5, seed=3),
        lambda: iv.Intervention(iv.LoReFT(LAST, 16, seed=0)).scaled(0.5).edits[0],
    ],
)
def test_edits_without_a_source(make, tmp_path):
    model, edit = wrap("gpt2"), make()
    edit.save_pretrained(tmp_path, model=model)
    for cls in (iv.Edit, type(edit)):
        loaded = cls.from_pretrained(tmp_path)
        assert type(loaded) is type(edit)
        logits = [model(zoo.TEXTS, edits).output.logits for edits in ([loaded], [edit], [])]
        assert torch.equal(logits[0], logits[1])
        assert not torch.equal(logits[0], logits[2])
    with pytest.raises(iv.ModelMismatchError, match="family gpt2 then, llama now"):
        wrap("llama")(zoo.TEXTS, [loaded])
    with pytest.raises(iv.StorageError, match="not Swap"):
        iv.Swap.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (iv.Swap(LAST, "cat"), "needs a source or code"),
        (iv.Swap(LAST, iv.SourceOf("X"), source_site=iv.Site("logits")), "needs a source or code"),
        (iv.Mean(LAST, zoo.TEXTS), "needs a source or code"),
        (iv.Apply(LAST, torch.sin), "needs a source or code"),
        (iv.Add(LAST, torch.full((16,), torch.nan)), "holds NaN"),
    ],
)
def test_edits_that_cannot_be_saved(edit, message, tmp_path):
    for unsavable in (edit, iv.Intervention(edit)):
        with pytest.raises(iv.StorageError, match=message):
            unsavable.save_pretrained(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def rewrite(file, change):
    file.write_bytes(change(file.read_bytes()))


@pytest.mark.parametrize(
    ("target", "change", "message"),
    [
        ("tensors", lambda data: data[:-10], "is truncated: it has"),
        ("tensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "safetensors was altered"),
        ("manifest", lambda data: data[:100], "json is truncated"),
        ("manifest", lambda data: b"", "json is truncated"),
        ("manifest", lambda data: b"[]", "no format version"),
        ("manifest", lambda data: data.replace(b'"layer": 1', b'"layer": 2'), "json was altered"),
        ("manifest", lambda data: data.replace(b'version": ', b'version": 9'), "newer.*Upgrade"),
    ],
)
def test_a_damaged_save_says_how(saved, target, change, message):
    rewrite(tensor_file(saved) if target == "tensors" else saved / "intervene.json", change)
    with pytest.raises(iv.StorageError, match=message):
        iv.Alignment.from_pretrained(saved)


def test_missing_things(saved):
    with pytest.raises(iv.StorageError, match="no such folder"):
        iv.Alignment.from_pretrained(saved / "absent")
    with pytest.raises(iv.StorageError, match="holds an alignment.*iv.Alignment.from_pretrained"):
        iv.Edit.from_pretrained(saved)
    with pytest.raises(iv.StorageError, match="holds a saved alignment"):
        iv.Zero(LAST).save_pretrained(saved)
    with pytest.raises(iv.StorageError, match="it is a file"):
        align(LAST).save_pretrained(saved / "intervene.json")
    tensor_file(saved).unlink()
    with pytest.raises(iv.StorageError, match="is missing"):
        iv.Alignment.from_pretrained(saved)


def test_line_endings_and_a_byte_order_mark_are_no_damage(saved):
    rewrite(saved / "intervene.json", lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    assert iv.Alignment.from_pretrained(saved).sites == (LAST,)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"hidden_size": 32}, "width 16 then, 32 now"), ({"num_hidden_layers": 4}, "layers 3 then")],
)
def test_a_model_of_the_wrong_shape(saved, options, message):
    model, alignment = wrap("gpt2", **options), iv.Alignment.from_pretrained(saved)
    for attempt in (
        lambda: iv.Alignment.from_pretrained(saved, model=model),
        lambda: model(zoo.TEXTS, alignment.swaps({"X": zoo.OTHERS})),
        lambda: iv.evaluate(model, alignment, text_examples()),
    ):
        with pytest.raises(iv.ModelMismatchError, match=message):
            attempt()


def test_another_checkpoint_of_the_same_shape_warns(tmp_path):
    align(LAST).save_pretrained(tmp_path, model=wrap("gpt2", name_or_path="base"))
    with pytest.warns(UserWarning, match="made for base, but this model is tuned"):
        iv.Alignment.from_pretrained(tmp_path, model=wrap("gpt2", name_or_path="tuned"))


@pytest.mark.parametrize("function", ["fsync", "replace"])
@pytest.mark.parametrize("fail_at", [1, 2])
def test_a_failed_save_leaves_the_earlier_one_whole(saved, monkeypatch, function, fail_at):
    real, calls = getattr(os, function), []

    def failing(*args):
        calls.append(1)
        if len(calls) == fail_at:
            raise OSError("disk full")
        real(*args)

    monkeypatch.setattr(os, function, failing)
    with pytest.raises(OSError, match="disk full"):
        align(LAST, 32).save_pretrained(saved)
    assert torch.equal(iv.Alignment.from_pretrained(saved)[LAST].matrix, align(LAST)[LAST].matrix)
    assert not list(saved.glob(".*"))


def test_saving_again_replaces_only_its_own_files(saved):
    (saved / "notes.txt").write_text("mine")
    umask = os.umask(0o022)
    try:
        for _ in range(2):
            align(LAST, 32).save_pretrained(saved)
    finally:
        os.umask(umask)
    assert iv.Alignment.from_pretrained(saved)[LAST].width == 32
    assert len(list(saved.iterdir())) == 3
    assert (saved / "notes.txt").read_text() == "mine"
    assert stat.S_IMODE(tensor_file(saved).stat().st_mode) == 0o644


def test_a_loaded_alignment_does_not_need_its_files(saved):
    alignment = iv.Alignment.from_pretrained(saved)
    rewrite(tensor_file(saved), lambda data: bytes(len(data)))
    shutil.rmtree(saved)
    assert torch.equal(alignment[LAST].matrix, align(LAST)[LAST].matrix)


def test_there_is_a_fixture_for_the_format_that_is_written(saved):
    version = json.loads((saved / "intervene.json").read_text())["format_version"]
    assert all((FIXTURES / f"format-{v}").is_dir() for v in range(1, version + 1))


def test_format_1_opens_whole():
    """The fixture's files must never be regenerated."""
    model = wrap("gpt2")
    alignment = iv.Alignment.from_pretrained(FIXTURES / "format-1" / "alignment", model=model)
    assert alignment.sites == (
        iv.Site("block_output", layer=1, token=[0, -1], dims=slice(0, 4, 2), across="concat"),
        iv.Site.module("transformer.h.2", side="input", token="s", dims=slice(4), key=0, call=0),
        iv.Site("mlp_output", layer=0, token=slice(1, None), dims=[3, 1], across="mean"),
        iv.Site("embedding_output"),
    )
    low, shared, full, neurons = (basis for _, basis in alignment.items())
    assert low is shared
    assert list(low.sizes.items()) == [("Y", 1), ("X", 1)]
    assert torch.equal(low.matrix, torch.tensor([[0.6, 0], [0.8, 0], [0, 0], [0, -1]]))
    assert torch.equal(full.matrix, torch.tensor([[0.0, -1], [1, 0]]))
    assert (neurons.width, neurons.indices) == (16, {"Z": [7, 2]})
    with pytest.raises(iv.ModelMismatchError):
        iv.Alignment.from_pretrained(FIXTURES / "format-1" / "alignment", model=wrap("llama"))

    edit = iv.Add.from_pretrained(FIXTURES / "format-1" / "edit", model=model)
    assert (edit.vector.tolist(), edit.scale, edit.rows) == ([1.5], 2.0, [True, False])
    assert edit.site == iv.Site("block_output", layer=1, token=-1, dims=slice(4))
    assert edit.subspace.name == "X"
    assert torch.equal(edit.subspace.basis.matrix, low.matrix)


@pytest.mark.filterwarnings("error")
def test_another_revision_is_told_by_its_weights(tmp_path):
    align(LAST).save_pretrained(tmp_path, model=wrap("gpt2", name_or_path="lab/steps"))
    for dtype in (torch.float16, torch.bfloat16):
        same = wrap("gpt2", name_or_path="lab/steps", classifier=False)
        same.net.to(dtype)
        iv.Alignment.from_pretrained(tmp_path, model=same)
    later = wrap("gpt2", name_or_path="lab/steps")
    for weight in later.net.parameters():
        weight.data += 0.01
    with pytest.warns(UserWarning, match="made for lab/steps with other weights"):
        iv.Alignment.from_pretrained(tmp_path, model=later)


def test_a_model_of_several_parts_has_its_own_name(tmp_path):
    def llava(name):
        sizes = {
            "hidden_size": 16,
            "intermediate_size": 8,
            "num_attention_heads": 2,
            "num_hidden_layers": 2,
        }
        config = transformers.LlavaConfig(
            text_config=transformers.LlamaConfig(vocab_size=9, name_or_path="lab/text", **sizes),
            vision_config=transformers.CLIPVisionConfig(**sizes),
            name_or_path=name,
        )
        return iv.IntervenableModel(transformers.LlavaForConditionalGeneration(config))

    align(LAST).save_pretrained(tmp_path, model=llava("lab/one"))
    with pytest.warns(UserWarning, match="made for lab/one, but this model is lab/two"):
        iv.Alignment.from_pretrained(tmp_path, model=llava("lab/two"))


def test_format_2_opens_whole():
    """The fixture's files must never be regenerated."""
    model = wrap("gpt2", name_or_path="tiny/gpt2")
    alignment = iv.Alignment.from_pretrained(FIXTURES / "format-2" / "alignment")
    assert alignment.sites == (iv.Site("logits", token=-1, dims=slice(2)),)
    assert torch.equal(alignment[alignment.sites[0]].matrix, torch.tensor([[0.6], [0.8]]))
    for weight in model.net.parameters():
        weight.data.fill_(0.5)
    with pytest.warns(UserWarning, match="tiny/gpt2 with other weights"):
        iv.Alignment.from_pretrained(FIXTURES / "format-2" / "alignment", model=model)
    assert iv.Audit.from_json(FIXTURES / "format-2" / "audit.json").learned.count == 7


def test_an_edit_with_parameters_as_release_0_2_saved_it(tmp_path):
    content = {
        "kind": "add",
        "site": {"component": "block_output", "layer": 1, "token": -1},
        "rows": None,
        "basis": None,
        "subspace": None,
        "options": {},
        "parameters": {"vector": True},
    }
    tensors = {"vector": torch.arange(16.0), "scale": torch.tensor(2.0)}
    archive.write(tmp_path, archive.Archive("edit", content, tensors, None))
    edit = iv.Add.from_pretrained(tmp_path)
    assert (edit.site, edit.scale.item(), edit.vector.tolist()) == (LAST, 2.0, list(range(16)))
    assert edit.vector.requires_grad
    assert not edit.scale.requires_grad
