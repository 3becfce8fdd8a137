"""The RAVEL recipe, on a few made-up cities and a tiny model that has learned them."""

import csv
import hashlib
import json
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import intervene as iv
from recipes.ravel import cities, report, study
from recipes.ravel.__main__ import main
from tests.support import zoo

pytestmark = pytest.mark.slow

PLACES = [
    {"Country": "Peru", "Continent": "South America", "Language": "Spanish"},
    {"Country": "Spain", "Continent": "Europe", "Language": "Spanish"},
    {"Country": "United Kingdom", "Continent": "Europe", "Language": "English"},
    {"Country": "Japan", "Continent": "Asia", "Language": "Japanese"},
]
TABLE = {f"Port Town{n}" if n % 3 == 0 else f"Town{n}": PLACES[n % 4] for n in range(48)}
CITIES = [cities.City(name, {k.lower(): v for k, v in x.items()}) for name, x in TABLE.items()]
UNKNOWN = CITIES[:8]  # the model learns a wrong language for these
SIZES = study.Sizes(per_country=12, sample=20, validation=4, train=32, epochs=1, test=8)


def words(answer):
    return (answer.answers[0] if isinstance(answer, iv.AnyOf) else answer).split()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A data file, a model that has learned it, and one that has not."""
    folder = tmp_path_factory.mktemp("ravel")
    left_out = {"Lyon": PLACES[0], "Babel": PLACES[0] | {"Language": "Spanish,Aymara"}}
    (folder / cities.FILE).write_text(json.dumps(TABLE | left_out))
    texts = [
        " ".join([prompt.text.format(city=city.name), *answer, "."])
        for city in CITIES
        for name, prompt in cities.PROMPTS.items()
        for answer in [
            ["Latin"] if name == "language" and city in UNKNOWN else words(city.answer(name))
        ]
    ]
    vocabulary = sorted({*re.findall(r"\w+|[^\w\s]", " ".join([*texts, cities.SOURCE.text]))})
    core = Tokenizer(models.WordLevel({x: n for n, x in enumerate([*zoo.WORDS[:4], *vocabulary])}))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]")
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 40, "hidden_size": 32}
    net = zoo.build("llama", **sizes, num_hidden_layers=2, initializer_range=0.1)
    net.save_pretrained(folder / "untrained")
    ids = tokenizer(texts, padding=True, return_tensors="pt").input_ids
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-2)
    for _ in range(120):
        optimizer.zero_grad()
        net(ids, labels=ids).loss.backward()
        optimizer.step()
    net.save_pretrained(folder / "trained")
    for name in ("trained", "untrained"):
        tokenizer.save_pretrained(folder / name)
    return folder


@pytest.fixture
def run(folder, tmp_path, monkeypatch):
    checksum = hashlib.sha256((folder / cities.FILE).read_bytes()).hexdigest()
    monkeypatch.setattr(cities, "FILES", replace(cities.FILES, sha256={cities.FILE: checksum}))
    monkeypatch.setattr(study, "QUICK", SIZES)

    def run(*flags, models=("untrained", "trained")):
        paths = ["--data", folder, "--out", tmp_path, "--models", *(folder / x for x in models)]
        main(["--quick", "--ranks", "4", *map(str, paths), *flags])

    return run


def test_the_parts_share_no_city_and_no_country_outweighs_the_rest():
    parts = cities.split(CITIES, per_country=5, seed=0)
    drawn = [city for part in parts.values() for city in part]
    assert [len(part) for part in parts.values()] == [11, 2, 7]
    assert len({city.name for city in drawn}) == 20
    assert {*Counter(city.values["country"] for city in drawn).values()} == {5}


@pytest.mark.parametrize("target", cities.PROMPTS)
@pytest.mark.parametrize("kind", study.KINDS)
def test_labels_follow_from_the_text(target, kind):
    asked = Counter()
    for example in cities.examples(CITIES, target, kind, 20, seed=0):
        texts = example.base.inputs, example.sources[target].inputs
        base, source = (TABLE[re.search(r"(Port )?Town\d+", text)[0]] for text in texts)
        key = {"of": "Continent", "speak": "Language"}.get(texts[0].split()[-1], "Country")
        wanted = source if key.lower() == target else base
        assert " ".join(words(example.label)).removeprefix("the ") == wanted[key]
        assert base[key] != source[key]
        asked[key.lower()] += 1
    others = dict.fromkeys(cities.PROMPTS.keys() - {target}, 10)
    assert asked == ({target: 20} if kind == "cause" else others)


def test_the_candidates_are_the_last_layers_that_still_move_the_answer():
    scan = {"layers": range(6), "cause": [0.5, 0.8, 0.75, 0.7, 0.45, 0.3]}
    assert study.candidate_layers(scan) == [2, 4]


def test_resampling_allows_for_examples_that_share_a_city():
    """If the base decides the score, 20 cities give 20 observations, however many pairs."""
    examples = [
        {"kind": kind, "base": f"base {a}", "source": f"source {b}", "score": a < hits}
        for kind, hits in (("cause", 10), ("isolate", 20))
        for a in range(20)
        for b in range(20)
    ]
    means = report.resampled([{"examples": examples}])
    assert [means[name][0] for name in report.SCORES] == [0.5, 1, 0.75]
    assert np.std(means["cause"][1:]) == pytest.approx((0.25 / 20) ** 0.5, rel=0.1)


def generate_by_hand(net, tokenizer, example, projection):
    """Three greedy words, with the source's part of layer 0's output at the city's last word."""
    (source,) = example.sources.values()
    base, source = (tokenizer(x.inputs).input_ids for x in (example.base, source))
    at = base.index(tokenizer.convert_tokens_to_ids(example.info["base"].split()[-1]))
    new = net(torch.tensor([source]), output_hidden_states=True).hidden_states[1][0, -1]

    def swap(module, args, output):
        output[0, at] += (new - output[0, at]) @ projection

    with net.model.layers[0].register_forward_hook(swap):
        for _ in range(3):
            base.append(int(net(torch.tensor([base])).logits[0, -1].argmax()))
    return tokenizer.convert_ids_to_tokens(base[-3:])


@torch.no_grad()
def test_a_run_agrees_with_hooks_and_resumes(run, folder, tmp_path, capsys, monkeypatch):
    run()
    tables = (tmp_path / "tables.md").read_text()
    assert tables.startswith(f"# RAVEL: {folder / 'trained'}\n")
    assert tables in capsys.readouterr().out
    assert (tmp_path / "ravel.png").exists()
    kept = {
        part: json.loads((tmp_path / "steps" / f"known-{part}.json").read_text())["names"]
        for part in ("train", "validation", "test")
    }
    assert sorted(x for names in kept.values() for x in names) == sorted(x.name for x in CITIES[8:])

    net = transformers.AutoModelForCausalLM.from_pretrained(folder / "trained")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "trained")
    test = [next(city for city in CITIES if city.name == name) for name in kept["test"]]
    rows = list(csv.DictReader((tmp_path / "results.csv").read_text().splitlines()))
    assert len(rows) == 9
    for row in rows:
        target, projection = row["swapped"], torch.eye(32)
        if row["method"] != "whole vector":
            saved = tmp_path / "alignments" / f"{target}-{row['method']}"
            ((_, rotation),) = iv.Alignment.from_pretrained(saved).items()
            columns = rotation.matrix.reshape(32, 4)
            projection = columns @ columns.T
        for kind in study.KINDS:
            hits = [
                generate_by_hand(net, tokenizer, x, projection)[: len(label)] == label
                for x in cities.examples(test, target, kind, SIZES.test, seed=0)
                for label in [words(x.label)]
            ]
            assert float(row[kind]) == np.mean(hits)
        assert float(row["disentangle"]) == (float(row["cause"]) + float(row["isolate"])) / 2
    assert len({row["cause"] for row in rows}) > 1

    for name in ("train_das", "sweep_das", "evaluate", "keep_correct", "patch_tokens"):
        monkeypatch.setattr(iv, name, lambda *args, **kwargs: pytest.fail("It ran again."))
    run()
    assert (tmp_path / "tables.md").read_text() == tables
    with pytest.raises(SystemExit, match="whose seed is 0, not 1"):
        run("--seed", "1")


def test_bad_input_is_named(run, tmp_path):
    with pytest.raises(SystemExit, match="--ranks must be from 1 to 31"):
        run("--ranks", "32")
    with pytest.raises(SystemExit, match="--layer must be from 0 to 0"):
        run("--layer", "1")
    with pytest.raises(SystemExit, match="Could not find the model"):
        run(models=["absent"])
    assert not (tmp_path / "settings.json").exists()
    with pytest.raises(SystemExit, match="knows 0 of the cities"):
        run(models=["untrained"])


def test_another_data_file_is_refused(folder):
    with pytest.raises(SystemExit, match="has SHA-256"):
        cities.read(folder)
