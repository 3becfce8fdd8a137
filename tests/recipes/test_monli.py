"""The MoNLI recipe, on a made-up corpus of the same form and a tiny encoder."""

import collections
import dataclasses
import functools
import hashlib
import http.server
import itertools
import json
import threading

import pytest
import torch
import transformers

import intervene as iv
from recipes.monli import corpus, finetune, hypotheses
from recipes.monli.__main__ import main
from recipes.monli.authors import cells, fitting
from recipes.monli.profiles import PROTOCOLS
from recipes.monli.study import Study
from recipes.runs import Run
from tests.support import zoo
from tests.support.recipe_results import results

pytestmark = pytest.mark.slow

LADDER = ["cat", "dog", "bird", "tree", "playing"]  # each word entails those after it
OPENINGS = [
    " ".join(words) for words in itertools.product(["the", "a"], zoo.WORDS[18:22], zoo.WORDS[9:12])
]


def lines(template, negated):
    for opening, (i, j) in itertools.product(OPENINGS, itertools.permutations(range(5), 2)):
        yield json.dumps(
            {
                "sentence1": template.format(opening, LADDER[i]),
                "sentence2": template.format(opening, LADDER[j]),
                "gold_label": "entailment" if (i < j) != negated else "neutral",
                "sentence1_lex": LADDER[i],
                "sentence2_lex": LADDER[j],
            }
        )


@pytest.fixture
def data(tmp_path, monkeypatch):
    folder = tmp_path / "monli"
    folder.mkdir()
    templates = ["dog and {} {} .", "{} not {} .", "{} not a {}"]
    for name, template in zip(corpus.SHA256, templates, strict=True):
        content = "\n".join(lines(template, "not" in template)).encode()
        (folder / name).write_bytes(content)
        monkeypatch.setitem(corpus.SHA256, name, hashlib.sha256(content).hexdigest())
    return folder


@pytest.fixture
def url(data, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=data)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def encoder(tmp_path):
    zoo.build("bert", max_position_embeddings=32).save_pretrained(tmp_path / "encoder")
    zoo.tokenizer(special=True).save_pretrained(tmp_path / "encoder")
    return str(tmp_path / "encoder")


def test_download(data, url, tmp_path):
    corpus.download(tmp_path / "copy", url)
    assert corpus.read(tmp_path / "copy") == corpus.read(data)
    (data / "pmonli.jsonl").unlink()
    corpus.download(tmp_path / "copy", url)  # what it has is not asked for again
    with pytest.raises(SystemExit, match="pmonli.jsonl: HTTP Error 404.*--data DIR"):
        corpus.download(tmp_path / "other", url)


def test_a_wrong_checksum_is_refused_and_not_kept(data, url, tmp_path):
    file = data / "nmonli_train.jsonl"
    file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert len(corpus.read(data)) == 3 * 24 * 20
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(SystemExit, match="nmonli_train.jsonl has SHA-256"):
        corpus.download(tmp_path / "copy", url)
    assert [path.name for path in (tmp_path / "copy").iterdir()] == ["pmonli.jsonl"]
    with pytest.raises(SystemExit, match="has SHA-256"):
        corpus.read(data)
    with pytest.raises(SystemExit, match="has no nmonli_train.jsonl"):
        corpus.read(tmp_path / "copy")


def test_a_pair_and_its_reverse_share_a_split(data):
    parts = corpus.split(corpus.read(data))
    assert [len(part) for part in parts.values()] == [1152, 144, 144]
    for first, second in itertools.combinations(parts.values(), 2):
        assert not {p.sentences[::-1] for p in first} & {p.sentences for p in second}


def test_the_authors_split_holds_out_pairs_of_both_kinds(data):
    parts = corpus.authors_split(data)
    train, test = ({pair.text: pair.label for pair in part} for part in parts.values())
    assert (len(train), len(test)) == (960, 960)
    assert train["the red sat not cat . the red sat not dog ."] == "neutral"
    assert test["the red sat not a cat. the red sat not a dog"] == "neutral"
    assert test["the red sat a cat. the red sat a dog"] == "entailment"
    assert not train.keys() & test.keys()


def test_a_pair_that_removing_not_makes_a_training_pair_is_not_held_out(data, monkeypatch):
    content = "\n".join(lines("{} a {} .", negated=False)).encode()
    (data / "pmonli.jsonl").write_bytes(content)
    monkeypatch.setitem(corpus.SHA256, "pmonli.jsonl", hashlib.sha256(content).hexdigest())
    assert [pair.negated for pair in corpus.authors_split(data)["test"]] == [True] * 480


def test_the_authors_fine_tune_on_one_balanced_draw(data):
    pairs, tuning = corpus.authors_split(data)["train"][:600], PROTOCOLS["paper"].tuning
    epochs = [tuning.batches(None, pairs, epoch) for epoch in range(1, tuning.epochs + 1)]
    assert sum(map(len, epochs)) == 1565
    first, second = (collections.Counter(itertools.chain(*epoch)) for epoch in epochs[:2])
    assert (first == second, epochs[0] == epochs[1], len(first)) == (True, False, 600)
    kinds = collections.Counter((pair.negated, pair.label) for pair in first.elements())
    assert list(kinds.values()) == [2500] * 4


@pytest.mark.parametrize("joined", [False, True])
def test_spans_and_labels(data, joined):
    pairs = [dataclasses.replace(pair, joined=joined) for pair in corpus.read(data)]
    tokenizer = zoo.tokenizer(special=True)
    causal = hypotheses.causal_model(pairs)
    records = [hypotheses.record(pair, tokenizer) for pair in pairs]
    for pair, record in zip(pairs, records, strict=True):
        assert causal.run(record)["label"] == pair.label
        tokens, spans = tokenizer([pair.text]).tokens(), record["text"].spans
        assert tokens.count("[SEP]") == 2 - joined
        words = [[tokens[i] for i in spans[n]] for n in ("premise_word", "hypothesis_word")]
        assert tuple("".join(word).replace("##", "") for word in words) == pair.words
        assert spans["premise_word"][0] > 4  # not the "dog" that opens a sentence
        assert [tokens[i] == "not" for i in spans["negation"]] == [pair.negated] * 2

    by_text = {pair.text: pair for pair in pairs}
    for example in hypotheses.examples(causal, records, "identity", 100, seed=0):
        base, source = by_text[example.base.inputs], by_text[example.sources["lexeme"].inputs]
        entails = LADDER.index(base.words[0]) < LADDER.index(source.words[1])
        assert (example.label == "entailment") == (entails != base.negated)


def test_fine_tuning_goes_on_from_its_last_epoch(data, encoder, tmp_path, monkeypatch):
    parts = corpus.split(corpus.read(data))
    tuning = finetune.Tuning(1e-3, 16, epochs=3, enough=2, train_embeddings=False, examples=48)
    whole, _, record = finetune.fine_tuned(encoder, parts, tuning, tmp_path / "whole", "cpu")
    assert (len(record["history"]), whole.config.id2label[1]) == (3, "neutral")

    calls = itertools.count()
    monkeypatch.setattr(finetune, "accuracy", failing_once(finetune.accuracy, 1, calls))
    with pytest.raises(ZeroDivisionError):
        finetune.fine_tuned(encoder, parts, tuning, tmp_path / "parts", "cpu")
    resumed, _, _ = finetune.fine_tuned(encoder, parts, tuning, tmp_path / "parts", "cpu")
    assert next(calls) == 2 + 2 + 1
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())

    early = dataclasses.replace(tuning, enough=0)
    assert (
        len(finetune.fine_tuned(encoder, parts, early, tmp_path / "early", "cpu")[2]["history"])
        == 2
    )


def test_the_authors_fine_tuning_is_plain_adam_on_padded_batches(data, tmp_path):
    options = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    classes = dict(enumerate(finetune.CLASSES))
    net = zoo.build("bert", max_position_embeddings=32, id2label=classes, **options)
    tokenizer, parts = zoo.tokenizer(special=True), corpus.authors_split(data)
    for part in (net, tokenizer):
        part.save_pretrained(tmp_path / "start")
    tuning = dataclasses.replace(PROTOCOLS["quick"].tuning, lr=1e-3, epochs=2)

    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)
    for epoch in (1, 2):
        for batch in tuning.batches(tokenizer, parts["train"], epoch):
            inputs = tokenizer([pair.text for pair in batch], padding=True, return_tensors="pt")
            labels = torch.tensor([finetune.CLASSES.index(pair.label) for pair in batch])
            optimizer.zero_grad()
            net(**inputs, labels=labels).loss.backward()
            optimizer.step()

    def gap(**options):
        name, folder = str(tmp_path / "start"), tmp_path / str(len(options))
        tuned, _, _ = finetune.fine_tuned(name, parts, tuning, folder, "cpu", **options)
        assert tuned.dtype == torch.float32
        return (tuned(**inputs).logits - net(**inputs).logits).abs().max().item()

    assert gap() < 1e-4 < gap(bfloat16=True) < 0.3


def test_fine_tuning_goes_on_from_the_middle_of_an_epoch(data, encoder, tmp_path, monkeypatch):
    monkeypatch.setattr(finetune, "STEPS_BETWEEN_SAVES", 2)
    parts = corpus.authors_split(data)
    tuning = dataclasses.replace(PROTOCOLS["quick"].tuning, lr=1e-3, epochs=2, examples=128)
    whole, _, record = finetune.fine_tuned(encoder, parts, tuning, tmp_path / "whole", "cpu")

    calls = itertools.count()
    monkeypatch.setattr(finetune, "_loss", failing_once(finetune._loss, 3, calls))
    with pytest.raises(ZeroDivisionError):
        finetune.fine_tuned(encoder, parts, tuning, tmp_path / "parts", "cpu")
    resumed, _, again = finetune.fine_tuned(encoder, parts, tuning, tmp_path / "parts", "cpu")
    assert next(calls) == 4 + 6
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert [row["loss"] for row in again["history"]] == [row["loss"] for row in record["history"]]


@pytest.fixture
def study(data, tmp_path):
    classes = dict(enumerate(finetune.CLASSES))
    net = zoo.build("bert", max_position_embeddings=32, id2label=classes)
    parts = {name: part[::7] for name, part in corpus.authors_split(data).items()}
    return Study(Run(tmp_path / "run", {}), net, zoo.tokenizer(special=True), parts)


BUDGET = dataclasses.replace(PROTOCOLS["quick"].table, examples=48)  # parts of 2, 1, 2 and 1 steps


def fit(study, name):
    start = study.random({"lexical": "cls"}, 2, 4, 0)
    train, test = (study.examples(part, "lexical", 48) for part in ("train", "test"))
    learned, curve = fitting.fit(study, PROTOCOLS["quick"], name, start, train, test, BUDGET, 0)
    return learned[learned.sites[0]].matrix, curve


def failing_once(function, failing_call, calls=None):
    calls = calls or itertools.count()

    def call(*args, **options):
        if next(calls) == failing_call:
            raise ZeroDivisionError
        return function(*args, **options)

    return call


def test_an_interrupted_fit_in_parts_is_one_fit(study, monkeypatch):
    seen = []
    train_das = iv.train_das

    def recording(model, alignment, examples, **options):
        seen.extend(examples)
        return train_das(model, alignment, examples, **options)

    with monkeypatch.context() as patch:
        patch.setattr(iv, "train_das", failing_once(recording, failing_call=2))
        with pytest.raises(ZeroDivisionError):
            fit(study, "parts")
        matrix, curve = fit(study, "parts")
    assert (len(seen), [point["steps"] for point in curve]) == (96, [0, 2, 3, 5, 6])

    start = study.random({"lexical": "cls"}, 2, 4, 0)
    options = {"epochs": 1, "batch_size": 16, "lr": BUDGET.lr, "shuffle": False, "progress": False}
    whole = iv.train_das(study.model, start, seen, **options).alignment
    torch.testing.assert_close(matrix, whole[whole.sites[0]].matrix, rtol=0, atol=1e-4)
    for part in ("train", "test"):
        examples = study.examples(part, "lexical", 48)[:16]
        assert curve[-1][part] == iv.evaluate(study.model, whole, examples, progress=False).iia


@pytest.mark.parametrize("family", ["bert", "distilbert", "albert", "electra"])
def test_any_encoder_has_sites(family, data, tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "vocab_size": 40}
    config = transformers.AutoConfig.for_model(family, **sizes)
    net = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    tokenizer = zoo.tokenizer(special=True)
    study = Study(Run(tmp_path / "run", {}), net, tokenizer, corpus.split(corpus.read(data)))
    found = study.model("a cat", read={"h": study.sites("cls", 2)[0]}).reads["h"]
    hidden = net(**tokenizer("a cat", return_tensors="pt"), output_hidden_states=True).hidden_states
    torch.testing.assert_close(found, hidden[2][:, :1])


def run_quickly(data, encoder, out, *more):
    main(["--quick", "--model", encoder, "--data", str(data), "--out", str(out), *more])
    return results(out)


def test_the_quick_run_has_every_stage_and_resumes(data, encoder, tmp_path, monkeypatch):
    rows = run_quickly(data, encoder, tmp_path / "run")
    kinds = {(row["stage"], row["hypothesis"], row["method"]) for row in rows}
    assert kinds >= {
        *itertools.product(
            ["table"], ["both", "lexical", "identity"], ["das", "brute_force", "localist"]
        ),
        *itertools.product(["screen"], ["lexical", "negation", "both"], ["das", "whole"]),
        *itertools.product(["table", "final"], ["identity_in_lexical"], ["das"]),
    }
    assert all((row["split"] == "validation") == (row["stage"] == "screen") for row in rows)
    screen = [
        r for r in rows if (r["stage"], r["hypothesis"], r["method"]) == ("screen", "both", "das")
    ]
    (final,) = (
        r for r in rows if (r["stage"], r["hypothesis"], r["method"]) == ("final", "both", "das")
    )
    assert final["site"] == max(screen, key=lambda row: float(row["iia"]))["site"]
    assert len(list((tmp_path / "run").glob("*.png"))) == 4
    fits = [row for row in rows if row["stage"] in ("table", "long") and row["method"] == "das"]
    assert [row["split"] for row in fits] == ["train", "test"] * 7
    assert {(row["stage"], row["steps"]) for row in fits} == {("table", "2"), ("long", "4")}

    # A folder whose settings do not name these two flags has them off.
    settings = json.loads((file := tmp_path / "run" / "settings.json").read_text())
    del settings["authors"], settings["bfloat16"]
    file.write_text(json.dumps(settings))
    monkeypatch.delattr("intervene.train_das")
    assert run_quickly(data, encoder, tmp_path / "run") == rows
    with pytest.raises(SystemExit, match="holds a run whose model is"):
        run_quickly(data, "other", tmp_path / "run")


def test_the_authors_protocol_has_every_stage_and_resumes(data, encoder, tmp_path, monkeypatch):
    run = functools.partial(run_quickly, data, encoder, out := tmp_path / "run", "--authors")
    with monkeypatch.context() as patch:
        patch.setattr("intervene.train_das", failing_once(iv.train_das, failing_call=3))
        with pytest.raises(ZeroDivisionError):
            run()
    first = results(out)
    assert [(row["stage"], row["split"]) for row in first] == [
        ("lexical", "train"),
        ("lexical", "test"),
    ]

    rows = run("--stages", *cells.STAGES)
    assert rows[:2] == first
    assert [(row["stage"], row["split"]) for row in rows] == [
        *itertools.product(cells.CELLS, ["train", "test"])
    ]
    assert [row["steps"] for row in rows] == ["4"] * 10 + ["2"] * 2 + ["4"] * 2
    text = (out / "tables.md").read_text()
    audits = "cls-seed0-same-negation", "cls-seed0", "natural-seed0"
    assert f"| {' | '.join(audits)} | words-seed0 |" in text
    assert (out / "curves.png").exists()

    more = run("--stages", "lexical", "--seeds", "1")
    assert [row for row in more if row["seed"] == "0"] == rows
    assert len(more) == len(rows) + 2
    monkeypatch.delattr("intervene.train_das")
    assert run("--stages", "nested", "audit") == more
    with pytest.raises(SystemExit, match="holds a run whose bfloat16 is"):
        run("--bfloat16")
    with pytest.raises(SystemExit, match="holds a run whose authors is"):
        run_quickly(data, encoder, out)


def test_a_fit_that_ended_early_goes_on_to_the_whole_one(data, encoder, tmp_path):
    def run(folder, *flags):
        rows = run_quickly(
            data, encoder, tmp_path / folder, "--authors", "--stages", "lexical", *flags
        )
        return [(row["steps"], row["iia"]) for row in rows]

    assert [steps for steps, _ in run("parts", "--epochs", "1")] == ["2", "2"]
    assert run("parts") == run("whole") == run("parts", "--epochs", "1")
    saves = (tmp_path / folder / "alignments" / "lexical-seed0" for folder in ("parts", "whole"))
    torch.testing.assert_close(*(iv.Alignment.from_pretrained(x).state_dict() for x in saves))


def test_a_folder_keeps_to_the_length_of_its_fine_tuning(data, encoder, tmp_path):
    flags = ("--authors", "--stages", "words")
    run_quickly(data, encoder, tmp_path, *flags, "--tuning-epochs", "2")
    record = json.loads((tmp_path / "model" / "training.json").read_text())
    assert [row["epoch"] for row in record["history"]] == [1, 2]
    with pytest.raises(SystemExit, match="holds a run whose tuning is"):
        run_quickly(data, encoder, tmp_path, *flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stages both", "--stages needs --authors"),
        ("--epochs 2", "--epochs needs --authors"),
        ("--tuning-epochs 2", "--tuning-epochs needs --authors"),
        ("--authors --tuning-epochs 0", "--tuning-epochs must be at least 1"),
        ("--authors --profile default", "leave out --profile default"),
        ("--authors --seeds -1", "must not be negative"),
    ],
)
def test_flags_that_cannot_apply_are_refused(flags, message, data, tmp_path, capsys):
    paths = ["--model", str(data), "--data", str(data), "--out", str(tmp_path / "run")]
    with pytest.raises(SystemExit):
        main([*flags.split(), *paths])
    assert message in capsys.readouterr().err


def test_a_model_that_does_not_load_leaves_the_folder_free(data, tmp_path):
    with pytest.raises(SystemExit, match="Could not load"):
        run_quickly(data, str(data), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_in_bfloat16_the_rotations_train_under_autocast_and_are_scored_without(
    data, encoder, tmp_path, monkeypatch
):
    seen = set()

    def recording(name, function):
        def call(*args, **options):
            seen.add((name, torch.is_autocast_enabled("cpu")))
            return function(*args, **options)

        return call

    for name in ("train_das", "evaluate"):
        monkeypatch.setattr(iv, name, recording(name, getattr(iv, name)))
    run_quickly(data, encoder, tmp_path / "run", "--authors", "--bfloat16", "--stages", "lexical")
    assert seen == {("train_das", True), ("evaluate", False)}
