"""The commands, against the library and hand-written hooks."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import intervene as iv
from intervene.cli import arguments, main
from tests.support import helpers, zoo
from tests.support.command_errors import error_of
from tests.support.commands import (
    das,
    no_pictures,  # noqa: F401
    read_rows,
    rows,
    save_model,
    save_rows,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def train(tmp_path):
    return save_rows(tmp_path / "pairs.csv", rows())


@pytest.mark.parametrize("command", [[], ["das"], ["patch"], ["sites"], ["show"]])
def test_help_imports_nothing_heavy(command):
    argv = [sys.executable, "-X", "importtime", "-m", "intervene", *command, "--help"]
    done = subprocess.run(argv, capture_output=True, text=True, check=True, cwd=ROOT)
    assert done.stdout.startswith("usage: intervene")
    imported = set(re.findall(r"\| +(\w+)$", done.stderr, re.M))
    assert "argparse" in imported
    assert not imported & {"torch", "numpy", "transformers", "matplotlib", "tqdm"}


def test_lists():
    args = arguments.parse(
        das("m", "f", "o", "--layers", "-2,6-8", "--tokens", "-3..-2,last,who,0")
    )
    assert (args.layers, args.tokens) == ([-2, 6, 7, 8], [-3, -2, -1, "who", 0])


@pytest.mark.parametrize(
    "bad",
    [
        "--layers=5-2",
        "--layers=a",
        "--ranks=0",
        "--tokens=1,,2",
        "--lr=nan",
        "--epoch=1",
        "--seeds=1 --seeds=2",
    ],
)
def test_a_bad_flag_is_one_message(bad, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(das("m", "f", "o", *bad.split()))
    (line,) = capsys.readouterr().err.splitlines()
    assert bad.partition("=")[0] in line


@pytest.mark.usefixtures("no_weights")
def test_sites(tmp_path, capsys):
    zoo.build("llama").config.save_pretrained(tmp_path)
    assert main(["sites", str(tmp_path)]) == 0
    table = {row[0]: row[1:] for row in map(str.split, capsys.readouterr().out.splitlines()) if row}
    assert table["mlp_activation"] == ["0-2", "24"]
    assert table["key_output"] == ["0-2", "2", "16"]
    assert table["head_output"] == ["0-2", "4", "32"]


@pytest.mark.parametrize(
    ("family", "labels", "first"), [("gpt2", (" cat", " a dog"), -1), ("bert", ("no", "yes"), 0)]
)
def test_das_gives_what_the_library_does(family, labels, first, tmp_path, capsys):
    train, out = save_rows(tmp_path / "pairs.csv", rows(labels=labels)), tmp_path / "out"
    folder = save_model(tmp_path / "model", family)
    assert main(das(folder, train, out, "--layers", "0-1", "--ranks", "1,3")) == 0

    model = helpers.wrap(family)
    parts = {"train": [], "validation": [], "test": []}
    for row, example in zip(read_rows(out / "split.csv"), iv.read_examples(train), strict=True):
        parts[row["part"]].append(example)
    assert [*map(len, parts.values())] == [27, 5, 8]
    grid = iv.sweep_das(
        model, **parts, layers=[0, 1], ranks=[1, 3], epochs=2, batch_size=20, progress=False
    )
    for ours, theirs in zip(read_rows(out / "results.csv"), grid.rows, strict=True):
        for name in ("layer", "token", "rank", "seed", "iia", "loss", "val_loss"):
            assert float(ours[name]) == pytest.approx(theirs[name], abs=1e-5)
        assert (ours["token"], ours["best"]) == (str(first), str(theirs is grid.best))
    ((site, best),) = iv.Alignment.from_pretrained(out / "best").items()
    torch.testing.assert_close(best.matrix, grid.fit().alignment[site].matrix)
    report = iv.Audit.from_json(out / "best" / "audit.json")
    assert (report.learned.value, report.leakage) == (grid.best[grid.chosen_by], 0)
    assert "random_model" in report.controls

    capsys.readouterr()
    assert main(["show", str(out)]) == 0
    shown = capsys.readouterr().out
    for part in ("report.html", "ranks: 1,3", repr(site), f"family {family}", "random_model"):
        assert part in shown


@pytest.mark.usefixtures("no_pictures")
def test_spans_and_other_names(model, tmp_path):
    names = {"base": "Prompt", "source": "Other", "label": "want", "base_label": "was"}
    train = save_rows(tmp_path / "a.csv", [{names.get(k, k): x[k] for k in x} for x in rows()])
    flags = ["--base-column=prompt", "--source-column=pet=other", "--label-column=want"]
    flags += ["--base-label-column=was", "--test", train, "--tokens=who,1", "--layers=0"]
    assert main(das(model, train, tmp_path / "out", *flags, "--no-refit")) == 0
    span, position = read_rows(tmp_path / "out" / "results.csv")
    assert (span["token"], json.loads(span["token_text"])) == ("who", rows()[0]["base_who"])
    assert float(span["loss"]) == pytest.approx(float(position["loss"]), abs=1e-5)
    assert iv.Alignment.from_pretrained(tmp_path / "out" / "best").variables == ("pet",)
    assert iv.Audit.from_json(tmp_path / "out" / "best" / "audit.json").leakage == 1


def test_patch_against_hooks(model, tmp_path):
    (row,) = [rows(1)[0] | {"label": " cat", "base_label": " dog"}]
    file, out = save_rows(tmp_path / "a.csv", [row]), tmp_path / "out"
    assert main(["patch", str(model), "--pairs", str(file), "--out", str(out), "--device=cpu"]) == 0
    net, tokenizer = zoo.build("gpt2"), zoo.tokenizer()
    base, source = (tokenizer(row[name], return_tensors="pt") for name in ("base", "source"))
    found = read_rows(out / "results.csv")
    assert len(found) == zoo.LAYERS * 4
    for cell in found:
        where, at = zoo.place(net, "block_output", int(cell["layer"])), int(cell["token"])
        logits = zoo.swap_by_hand(net, where, base, [(source, torch.eye(zoo.WIDTH))], at)[-1]
        assert float(cell["value"]) == pytest.approx((logits[6] - logits[7]).item(), abs=1e-4)
        assert json.loads(cell["token_text"]) == row["base"].split()[at]


@pytest.mark.slow
@pytest.mark.parametrize("command", ["das", "patch"])
@pytest.mark.usefixtures("no_pictures")
def test_token_ids_give_what_their_text_does(command, model, tmp_path, capsys):
    def argv(labels, out, *flags):
        file, out = save_rows(tmp_path / "a.csv", rows(12, labels)), tmp_path / out
        if command == "das":
            return das(model, file, out, "--test", file, "--layers=0", "--no-refit", *flags)
        return [*map(str, ["patch", model, "--pairs", file, "--out", out, "--layers=0", *flags])]

    ids = [zoo.WORDS.index("cat"), zoo.WORDS.index("dog")]
    assert main(argv([" cat", " dog"], "text")) == 0
    assert main(argv(ids, "ids", "--labels-are-ids")) == 0
    assert "token ids" not in capsys.readouterr().err
    text, numbers = (read_rows(tmp_path / out / "results.csv") for out in ("text", "ids"))
    name = "loss" if command == "das" else "value"
    assert [row[name] for row in numbers] == [row[name] for row in text]
    assert "differs in its labels-are-ids" in error_of(argv(ids, "ids"), capsys)
    assert "its labels-are-ids" in error_of(argv(ids, "text", "--labels-are-ids"), capsys)
    # This tokenizer has one id for all numbers, which leaves patching no two labels to compare.
    assert main(argv(ids, "digits")) == {"das": 0, "patch": 1}[command]
    assert capsys.readouterr().err.count("If they are token ids") == 1


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"label": ""}, [], "'label' is empty in row 9"),
        ({"base": "cat " * 21}, [], "base in row 9 .* 21 tokens"),
        ({"source_who": "house cat"}, ["--tokens=who"], "row 9 .*'house cat' is not in"),
        (
            {"base": "a cat"},
            ["--tokens=all", "--layers=0"],
            "base in row 9 .* has 2. .*--tokens -2..-1",
        ),
        ({"base": "a cat"}, ["--tokens=3"], "out of range for the base in row 9"),
        ({"base": "a red cat", "base_who": "red cat"}, ["--tokens=who"], "use --across mean"),
        ({}, ["--tokens=lsat"], "The span 'lsat' needs one"),
        ({}, ["--label-column=answer"], "no column 'answer'.*--label-column"),
        ({}, ["--layers=3"], "--layers must be from 0 to 2"),
        ({}, ["--components=mlp_activations"], "Did you mean 'mlp_activation'"),
        ({}, ["--components=attention_weights"], "cannot be swapped here"),
        ({"base": "cat cat", "base_who": "cat"}, ["--tokens=who"], "2 times .* --occurrence"),
        ({}, ["--device=cuda:99"], "--device cuda:99 cannot be used"),
        ({}, ["--labels-are-ids"], "'label' in row 2 .* not a token id"),
        ({}, ["--test=none.csv"], "none.csv cannot be read"),
    ],
)
def test_bad_input_fails_before_the_weights_load(model, tmp_path, capsys, change, flags, message):
    (found := rows())[7].update(change)
    argv = das(model, save_rows(tmp_path / "a.csv", found), tmp_path / "out", *flags)
    assert re.search(message, error_of(argv, capsys))
    assert not (tmp_path / "out").exists()


@pytest.mark.usefixtures("no_weights")
def test_rows_that_cannot_be_split(model, tmp_path, capsys):
    train = save_rows(tmp_path / "a.csv", [row | {"source": "a cat"} for row in rows()])
    assert "or give --test" in error_of(das(model, train, tmp_path / "out"), capsys)


def test_models_that_do_not_suit(train, tmp_path, capsys):
    def error(name):
        return error_of(das(tmp_path / name, train, tmp_path / "out"), capsys)

    assert "no config.json" in error("none")
    tagger = transformers.BertForTokenClassification(zoo.build("bert").config)
    tagger.save_pretrained(tmp_path / "tagger")
    assert "is a BertForTokenClassification" in error("tagger")
    zoo.build("gpt2").save_pretrained(tmp_path / "bare")
    assert "has no tokenizer" in error("bare")
    zoo.build("llama").model.save_pretrained(tmp_path / "headless")
    zoo.tokenizer().save_pretrained(tmp_path / "headless")
    assert "no weights for lm_head.weight" in error("headless")


@pytest.mark.usefixtures("hub")  # it keeps the modules of downloaded code apart
def test_a_model_s_own_code_runs_only_on_request(tmp_path, capsys):
    (tmp_path / "custom.py").write_text(
        "import pathlib, transformers\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.GPT2Config):\n    model_type = 'custom'\n"
        "class Net(transformers.GPT2LMHeadModel):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Net"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": classes}))
    assert "--trust-remote-code" in error_of(["sites", tmp_path], capsys)
    assert not (tmp_path / "ran").exists()
    assert main(["sites", str(tmp_path), "--trust-remote-code"]) == 0
    assert "block_output" in capsys.readouterr().out
    assert (tmp_path / "ran").exists()


def test_show(tmp_path, capsys):
    assert main(["show", str(ROOT / "tests/fixtures/format-2/circuit")]) == 0
    assert "A circuit, in format version 2\n  A circuit of 12 edges" in capsys.readouterr().out
    assert main(["show", str(ROOT / "tests/fixtures/format-1/edit")]) == 0
    assert "An edit, in format version 1" in capsys.readouterr().out
    assert "Nothing is saved" in error_of(["show", tmp_path], capsys)
    with pytest.raises(iv.StorageError):
        main(["show", str(tmp_path), "--traceback"])


@pytest.mark.pretrained
def test_gpt2_peaks_at_layer_8(tmp_path):
    train = save_rows(tmp_path / "ioi.csv", read_rows(ROOT / "examples" / "ioi.csv")[:120])
    flags = ["--layers=7,8,10", "--epochs=10", "--no-refit"]
    assert main(das("openai-community/gpt2", train, tmp_path / "out", *flags)) == 0
    iia = {row["layer"]: float(row["iia"]) for row in read_rows(tmp_path / "out" / "results.csv")}
    assert iia["8"] > 0.6 > max(iia["7"], iia["10"])
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    assert "A space was put before 240 answers" in page
    assert re.search("commit</th><td>[0-9a-f]{40}<", page)
