"""Saving interventions, and reading those that pyreft saved."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import intervene as iv
from intervene.cli import main
from tests.support import helpers, zoo
from tests.support.helpers import wrap
from tests.support.learned_edits import SITE, TEXTS, Gate, made
from tests.support.reft_examples import EXAMPLES, OPTIONS

FIXTURES = Path(__file__).parents[2] / "fixtures"
PYREFT = FIXTURES / "pyreft"


def mixture():
    rotation, shared = iv.Rotation(16, {"X": 2, "Y": 3}, seed=0), torch.nn.Parameter(torch.ones(16))
    last = iv.Site("mlp_output", layer=0, token=-1)
    return iv.Intervention(
        [
            iv.Intervention([made(iv.LoReFT), made(iv.SteeringVector)]).scaled(0.5),
            iv.DiReFT(SITE, 3, rank=2, seed=0, subspace=rotation["Y"]),
            iv.Set(last, torch.ones(2), subspace=rotation["X"]),
            *(iv.Add(site, shared, scale=0.1) for site in (SITE, last)),
        ]
    )


def logits(model, edits):
    return model(TEXTS, edits).output.logits.detach()


def test_a_save_gives_the_same_outputs_and_the_same_parameters(tmp_path, capsys):
    model, start = wrap("gpt2"), mixture()
    start.edits[1].vector.requires_grad_(False)
    start.save_pretrained(tmp_path, model=model)
    loaded = iv.Intervention.from_pretrained(tmp_path)
    assert torch.equal(logits(model, loaded), logits(model, start))
    assert repr(loaded) == repr(start)
    forms = [
        [(name, x.requires_grad) for name, x in version.named_parameters()]
        for version in (start, loaded)
    ]
    assert forms[0] == forms[1]
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".safetensors"}
    assert main(["show", str(tmp_path)]) == 0
    assert (
        "LoReFT of rank 3 at Site('block_output', layer=1, token=Ends(1, 2))"
        in capsys.readouterr().out
    )


@pytest.mark.slow
def test_train_save_train_again_and_load_in_a_fresh_process(tmp_path):
    model = wrap("llama")
    first = iv.train(model, made(iv.LoReFT), EXAMPLES, **OPTIONS).intervention
    first.save_pretrained(tmp_path / "run")
    again = iv.Intervention.from_pretrained(tmp_path / "run")
    second = iv.train(model, again, EXAMPLES, **OPTIONS).intervention
    second.save_pretrained(tmp_path / "run")
    program = (
        "import sys, torch, intervene as iv; from tests.support.helpers import wrap; "
        "reft = iv.Intervention.from_pretrained(sys.argv[1]); "
        "torch.save(wrap('llama')(sys.argv[3:], reft).output.logits.detach(), sys.argv[2])"
    )
    arguments = [tmp_path / "run", tmp_path / "logits.pt", *TEXTS]
    subprocess.run([sys.executable, "-c", program, *arguments], check=True, cwd=FIXTURES.parents[1])
    assert_close(torch.load(tmp_path / "logits.pt"), logits(model, second))
    assert (logits(model, first) - logits(model, second)).abs().max() > 0.01


def test_one_learned_edit_and_swaps_from_examples_save_too(tmp_path):
    model, edit = wrap("gpt2"), made(iv.LoReFT)
    edit.save_pretrained(tmp_path / "edit")
    loaded = iv.LoReFT.from_pretrained(tmp_path / "edit")
    assert torch.equal(logits(model, loaded), logits(model, edit))
    assert len([*iv.Intervention([loaded]).parameters()]) == 3

    both = iv.Intervention([helpers.align(iv.Site("block_output", layer=0, token=-1)), edit])
    both.save_pretrained(tmp_path / "both")
    options = {"metric": "cross_entropy", "progress": False}
    scores = [
        iv.evaluate(model, version, helpers.text_examples(), **options).scores
        for version in (both, iv.Intervention.from_pretrained(tmp_path / "both"))
    ]
    assert torch.equal(*scores)


def test_what_is_refused(tmp_path):
    fit = iv.train(wrap("gpt2"), made(iv.LoReFT), EXAMPLES, **OPTIONS)
    fit.intervention.save_pretrained(tmp_path)
    loaded, other = iv.Intervention.from_pretrained(tmp_path), wrap("llama")
    for use in (
        lambda: iv.Intervention.from_pretrained(tmp_path, model=other),
        lambda: other(TEXTS, loaded),
        lambda: other.generate(TEXTS, loaded.scaled(2)),
        lambda: other.editing(iv.Intervention.per_row([loaded])),
        lambda: iv.evaluate(other, loaded, EXAMPLES),
        lambda: iv.train(other, iv.Intervention([loaded]), EXAMPLES),
    ):
        with pytest.raises(iv.ModelMismatchError, match="family gpt2 then, llama now"):
            use()
    with pytest.raises(iv.StorageError, match="state_dict"):
        iv.Intervention([Gate(SITE)]).save_pretrained(tmp_path)
    assert repr(iv.Intervention.from_pretrained(tmp_path)) == repr(loaded)
    with pytest.raises(iv.StorageError, match="iv.Intervention.from_pretrained"):
        iv.Alignment.from_pretrained(tmp_path)


def test_the_hub(hub):
    model = wrap("gpt2")
    mixture().push_to_hub("me/reft", model=model, token="secret")
    loaded = iv.Intervention.from_pretrained("me/reft", model=model)
    assert torch.equal(logits(model, loaded), logits(model, mixture()))
    assert b"iv.Intervention.from_pretrained('me/reft'" in hub.files("me/reft")["README.md"]


def test_format_2_opens_and_resumes(tmp_path):
    """The fixtures' files must never be regenerated."""
    model, saves = wrap("gpt2"), FIXTURES / "format-2"
    loaded = iv.Intervention.from_pretrained(saves / "intervention", model=model)
    assert_close(logits(model, loaded), logits(model, mixture()), atol=1e-4, rtol=1e-4)
    out = shutil.copytree(saves / "training", tmp_path / "out")  # stopped after its first epoch
    resumed, whole = (
        iv.train(model, made(iv.LoReFT), EXAMPLES, out=x, **OPTIONS) for x in (out, None)
    )
    assert resumed.losses == pytest.approx(whole.losses, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "token"),
    [("loreft", "f2+l2"), ("loreft", iv.Ends(2, 2)), ("direft", "l1"), ("direft", {0: -1})],
)
def test_a_save_of_pyreft_gives_its_logits(name, token):
    """pyreft 0.1.0 trained and saved these on this model, and gave the logits."""
    expected, model = safetensors.torch.load_file(PYREFT / "expected.safetensors"), wrap("llama")
    loaded = iv.Intervention.from_pyreft(PYREFT / name, token=token, model=model)
    assert_close(
        model(expected["input_ids"], loaded).output.logits, expected[name], atol=1e-4, rtol=0
    )
    assert (model(expected["input_ids"]).output.logits - expected[name]).abs().max() > 0.1


class Payload:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_what_is_wrong_with_a_save_of_pyreft(tmp_path):
    folder = shutil.copytree(PYREFT / "loreft", tmp_path / "save")

    def refused(cause, token="f2+l2", where=folder):
        with pytest.raises(iv.InterveneError, match=cause):
            iv.Intervention.from_pyreft(where, token=token)

    refused("several interventions at one place", token=-1)
    refused("not like pyreft's positions", token="first")
    refused("no config.json", where=tmp_path)
    file = sorted(folder.glob("*.bin"))[0]
    state = torch.load(file)
    torch.save(state | {"rotate_layer": 2 * state["rotate_layer"]}, file)
    refused("not orthonormal")
    torch.save(state | {"bias": torch.zeros(5)}, file)
    refused("do not agree")
    torch.save(state | {"more": Payload(tmp_path / "ran")}, file)
    refused("holds more than tensors")
    assert not (tmp_path / "ran").exists()
    config = json.loads((folder / "config.json").read_text())
    config["intervention_types"][0] = "<class 'mine.LoreftIntervention'>"
    (folder / "config.json").write_text(json.dumps(config))
    refused("Only pyreft's LoreftIntervention")
    narrow = iv.IntervenableModel(zoo.build("llama", hidden_size=8))
    with pytest.raises(iv.SiteError, match="has width 16"):
        narrow(torch.ones(1, 4).long(), iv.Intervention.from_pyreft(PYREFT / "direft", token=-1))
