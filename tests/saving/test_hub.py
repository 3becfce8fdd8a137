"""Pushing and loading through huggingface_hub, against a loopback server."""

import json
import re
import textwrap
import warnings
from pathlib import Path

import huggingface_hub
import huggingface_hub.utils
import pytest
import torch
import transformers
from huggingface_hub import constants

import intervene as iv
from intervene.cli import main
from intervene.saving.pretrained import Pretrained
from tests.support import helpers, zoo

SITE = iv.Site("block_output", layer=1, token=-1)
AUDIT = iv.Audit.from_json(Path(__file__).parents[1] / "fixtures" / "format-1" / "audit.json")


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
    assert torch.equal(*(model("a cat", version).output.logits for version in (edit, loaded)))


def test_a_plain_class_goes_to_the_hub(hub):
    class Edges(Pretrained):
        _saved_kind, _made_for = "circuit", None

        def __init__(self, names):
            self.names = names

        def _to_saved(self):
            return {"names": self.names}, {}

        @classmethod
        def _from_saved(cls, content, tensors):
            return cls(content["names"])

        def _card_lines(self):
            return self.names

        def _card_example(self):
            return "loaded.evaluate(model, examples)"

    Edges(["m0->logits"]).push_to_hub("me/slot", model=helpers.wrap("gpt2"), token="secret")
    assert Edges.from_pretrained("me/slot").names == ["m0->logits"]
    text = card_of(hub).text
    assert "# A circuit for intervene-torch\n\n    m0->logits\n" in text
    assert "iv.Circuit.from_pretrained('me/slot', model=model)\n    loaded.evaluate(" in text
    with pytest.raises(iv.ModelMismatchError, match="This circuit"):
        Edges.from_pretrained("me/slot", model=helpers.wrap("llama"))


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


def push(seed=0, **options):
    return alignment(seed).push_to_hub("me/slot", token="secret", **options)


def card_of(hub):
    return huggingface_hub.RepoCard(hub.files("me/slot")["README.md"].decode())


def test_a_private_push_sends_nothing_to_a_public_repository(hub):
    first = push()
    hub.requests.clear()
    with pytest.raises(iv.StorageError, match="is public"):
        push(1, private=True, revision="draft")
    assert hub.repos["me/slot"] == {"main": first}
    assert {action for _, action, *_ in hub.requests} == {"revision"}


def test_the_owner_s_card_outlives_each_push(hub):
    hub.publish("me/slot", {"README.md": "---\nlicense: mit\ntags: [syntax]\n---\n"})
    model = helpers.wrap("gpt2", name_or_path="lab/first")
    push(model=model, audit=AUDIT)
    card = card_of(hub)
    card.text = f"Read me first.\n{card.text}\n    @misc{{ours}}\n"
    hub.publish("me/slot", hub.files("me/slot") | {"README.md": card.content})
    push(1, model=helpers.wrap("gpt2", name_or_path="lab/second"))
    card = card_of(hub)
    assert card.data.to_dict() == {
        "license": "mit",
        "tags": ["syntax", "interpretability", "alignment"],
        "library_name": "intervene",
        "base_model": "lab/second",
    }
    assert card.text.startswith("Read me first.\n")
    assert card.text.endswith("\n    @misc{ours}\n")
    assert card.text.count("## Audit") == 1
    assert "lab/first" not in card.text
    assert f"{AUDIT.iia:.3f}" not in card.text


def test_a_card_from_the_first_release_loses_only_what_was_generated(hub):
    push()
    old = (
        "---\nbase_model: lab/chosen\n---\n\n# An alignment for intervene-torch\n\n    stale site\n"
        "\nOur note.\n\n## Use\n\n    stale\n\n    code\n"
        "\n## Audit\n\n    stale score\n\n## Thanks\n"
    )
    hub.publish("me/slot", hub.files("me/slot") | {"README.md": old})
    push(1)
    card = card_of(hub)
    assert card.data["base_model"] == "lab/chosen"
    assert "stale" not in card.text
    assert card.text.endswith("-->\n\nOur note.\n\n## Thanks\n")


def test_one_kind_does_not_replace_another(hub):
    first = push()
    with pytest.raises(iv.StorageError, match="holds a saved alignment"):
        iv.Zero(SITE).push_to_hub("me/slot", token="secret")
    assert hub.repos["me/slot"]["main"] == first


@pytest.mark.parametrize("path", ["{}/embargoed", "runs/embargoed", "embargoed"])
def test_no_upload_names_the_model_s_folder(hub, tmp_path, path):
    zoo.build("gpt2").save_pretrained(path := path.format(tmp_path))
    net = transformers.AutoModelForCausalLM.from_pretrained(path)
    iv.Zero(SITE).save_pretrained("edit", model=iv.IntervenableModel(net))
    Path(path.removeprefix(f"{tmp_path}/").split("/")[0]).rename("gone")  # as on another machine
    iv.Edit.from_pretrained("edit").push_to_hub("me/slot", token="secret")
    assert not [name for name, data in hub.files("me/slot").items() if b"embargoed" in data]
    with pytest.raises(iv.ModelMismatchError):
        iv.Edit.from_pretrained("me/slot", model=helpers.wrap("llama"))


def test_a_push_to_a_pull_request(hub):
    first = push()
    hub.publish("me/slot", hub.files("me/slot"), "refs/pr/3")
    second = push(1, revision="refs/pr/3")
    assert hub.repos["me/slot"] == {"main": first, "refs/pr/3": second}
    assert "branch" not in {action for _, action, *_ in hub.requests}


def test_of_two_pushes_at_once_the_slower_is_refused(hub, monkeypatch):
    push()
    create_commit = huggingface_hub.HfApi.create_commit

    def overtaken(*args, **options):
        hub.publish("me/slot", hub.files("me/slot") | {"audit.json": "of the other push"})
        return create_commit(*args, **options)

    monkeypatch.setattr(huggingface_hub.HfApi, "create_commit", overtaken)
    with pytest.raises(iv.StorageError, match="Nothing was uploaded.*412"):
        push(1)
    assert is_same(iv.Alignment.from_pretrained("me/slot"), 0)


@pytest.mark.parametrize("audit", [AUDIT, None])
def test_show_offline_says_when_it_cannot_know_of_an_audit(hub, monkeypatch, capsys, audit):
    # Before version 1, the client reads the setting only when it opens a session.
    reconnect = getattr(huggingface_hub.utils, "reset_sessions", lambda: None)

    def warns_offline():
        with monkeypatch.context() as patch, warnings.catch_warnings(action="always"):
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            reconnect()
            assert main(["show", "me/slot"]) == 0
        reconnect()
        return "may have an audit" in capsys.readouterr().err

    push(audit=audit)
    iv.Alignment.from_pretrained("me/slot")
    assert warns_offline()
    assert main(["show", "me/slot"]) == 0
    assert not warns_offline()


def checkpoint(net, **config):
    """The files of a model and its tokenizer, which are also left in the folder `net`."""
    net.save_pretrained("net")
    zoo.tokenizer().save_pretrained("net")
    file = Path("net/config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return {file.name: file.read_bytes() for file in Path("net").iterdir()}


def run(command, *words):
    Path("pairs.csv").write_text("base,source,label,base_label\na cat,a dog,ran,sat\n")
    more = (
        "--pairs pairs.csv --out out --layers 0 --tokens -1 --quiet" if command == "patch" else ""
    )
    return main([command, *words, *more.split()])


@pytest.mark.parametrize("command", ["sites", "patch"])
def test_only_the_trusted_revision_s_code_is_fetched_or_run(hub, capsys, command):
    code = (
        "import transformers\nprint('code of {}')\n"
        "class Net(transformers.GPT2LMHeadModel):\n    pass\n"
    )
    files = checkpoint(zoo.build("gpt2"), auto_map={"AutoModelForCausalLM": "net.Net"})
    hub.publish("lab/own", files | {"net.py": code.format("main")})
    trusted = hub.publish("lab/own", files | {"net.py": code.format("v1")}, "v1")
    assert run(command, "lab/own", "--revision", "v1", "--trust-remote-code") == 0
    assert {*re.findall(r"code of (\w+)", capsys.readouterr().out)} == {"v1"}
    assert {at for *_, at, name in hub.requests if name.endswith(".py")} == {trusted}


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_code_that_a_revision_cannot_pin_is_refused(hub, capsys, file):
    files = checkpoint(zoo.build("gpt2"))
    classes = {"AutoConfig": "other/code--a.B", "AutoTokenizer": ["other/code--a.C", None]}
    files[file] = json.dumps(json.loads(files[file]) | {"auto_map": classes})
    commit = hub.publish("lab/own", files)
    for name, cause in (("lab/own", "takes code from other/code"), ("net", "is a folder")):
        assert run("patch", name, "--revision", commit, "--trust-remote-code") == 1
        assert cause in capsys.readouterr().err
    assert "other/code" not in {repo for repo, *_ in hub.requests}


@pytest.mark.parametrize("task", ["TokenClassification", "QuestionAnswering"])
def test_a_head_for_another_task_is_not_dropped(hub, capsys, task):
    checkpoint(getattr(transformers, f"GPT2For{task}")(zoo.build("gpt2").config))
    assert run("patch", "net") == 1
    assert f"is a GPT2For{task}" in capsys.readouterr().err
    assert run("sites", "net") == 0
    assert f"GPT2For{task}" in capsys.readouterr().out


def test_a_second_head_is_dropped_with_a_warning(hub, capsys):
    checkpoint(transformers.GPT2DoubleHeadsModel(zoo.build("gpt2").config))
    with warnings.catch_warnings(action="always"):
        assert run("patch", "net") == 0
    assert "weights for multiple_choice_head" in capsys.readouterr().err
