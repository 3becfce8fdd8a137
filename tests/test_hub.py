"""Pushing and loading through huggingface_hub, against a loopback server."""

import re
import textwrap
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

import intervene as iv
from intervene.cli import main
from tests import helpers, loopback, zoo

SITE = iv.Site("block_output", layer=1, token=-1)
AUDIT = iv.Audit.from_json(Path(__file__).parent / "fixtures" / "format-1" / "audit.json")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with loopback.serving() as server:
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.chdir(tmp_path)
        yield server


def alignment(seed, name="X"):
    return iv.Alignment({SITE: iv.Rotation(zoo.WIDTH, {name: 2}, seed=seed)})


def is_same(loaded, seed):
    return torch.equal(loaded[SITE].matrix, alignment(seed)[SITE].matrix)


def test_each_revision_comes_back(hub):
    first = alignment(0).push_to_hub("slot", audit=AUDIT, token="secret")
    alignment(1).push_to_hub("me/slot", token="secret")
    alignment(2).push_to_hub("me/slot", revision="other", token="secret")
    for revision, seed in ((first, 0), (None, 1), ("other", 2)):
        assert is_same(iv.Alignment.from_pretrained("me/slot", revision=revision), seed)
    assert "audit.json" in hub.files("me/slot", first)
    assert len(hub.files("me/slot")) == 3  # the first tensors and their audit are gone


def test_the_card_s_example_runs(hub, capsys):
    model, name = helpers.wrap("gpt2"), "<b>\n# X'"
    model.net.config.name_or_path = "someone/tiny"
    alignment(0, name).push_to_hub("me/slot", model=model, audit=AUDIT, token="secret")
    card = huggingface_hub.ModelCard(hub.files("me/slot")["README.md"].decode())
    assert (card.data.base_model, card.data.library_name) == ("someone/tiny", "intervene")
    assert all(line.startswith("    ") for line in card.text.splitlines() if "<b>" in line)
    assert f"{AUDIT.iia:.3f}" in card.text
    given = {"net": model.net, "tokenizer": model.tokenizer, "base": "a cat", "source": "a dog"}
    exec(textwrap.dedent(re.search("## Use\n(.*)\n## Audit", card.text, re.S)[1]), given)
    assert given["loaded"].variables == (name,)
    assert main(["show", "me/slot"]) == 0
    assert repr(AUDIT) in capsys.readouterr().out


def test_an_edit_in_a_private_repository(hub):
    edit = iv.Add(SITE, torch.arange(16.0))
    edit.push_to_hub("me/steer", private=True, token="secret")
    with pytest.raises(iv.StorageError, match="no such folder, and the Hub gave no save"):
        iv.Edit.from_pretrained("me/steer")
    model, loaded = helpers.wrap("gpt2"), iv.Edit.from_pretrained("me/steer", token="secret")
    assert torch.equal(*(model("a cat", own).output.logits for own in (edit, loaded)))


def test_failures(hub):
    with pytest.raises(iv.StorageError, match="Nothing was uploaded.*401"):
        alignment(0).push_to_hub("me/slot", token="wrong")
    alignment(0).push_to_hub("me/slot", token="secret")
    with pytest.raises(iv.StorageError, match="at the revision 'v9'"):
        iv.Alignment.from_pretrained("me/slot", revision="v9")
    files = hub.files("me/slot")
    files[name] = files[name := max(files)][:-1] + b"x"
    with pytest.raises(iv.StorageError, match="altered"):
        iv.Alignment.from_pretrained("me/slot")


def test_another_repository_keeps_its_card(hub):
    hub.repos["me/net"], hub.commits["1" * 40] = {"main": "1" * 40}, {"README.md": b"A model"}
    with pytest.raises(iv.StorageError, match="holds something else"):
        alignment(0).push_to_hub("me/net", token="secret")
    assert hub.files("me/net") == {"README.md": b"A model"}


def test_a_folder_wins_over_the_hub(hub):
    alignment(0).push_to_hub("me/slot", token="secret")
    alignment(1).save_pretrained("me/slot")
    assert is_same(iv.Alignment.from_pretrained("me/slot"), 1)
    assert is_same(iv.Alignment.from_pretrained("me/slot", revision="main"), 0)
