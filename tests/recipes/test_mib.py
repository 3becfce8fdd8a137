"""MIB's causal-variable task, on a tiny model and a few words of our own."""

import csv
import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import intervene as iv
from recipes.mib import report, study, task
from recipes.mib.__main__ import main
from recipes.runs import Run
from tests.support import zoo
from tests.support.helpers import wrap
from tests.support.mib_words import WORDS, write_words

pytestmark = pytest.mark.slow

HEADS = ["0.1", "0.3", "1.2"]
HEAD_WIDTH = 4
SIZES = study.Sizes(train=12, test=6, search=9, epochs=4)
MARY = task.Prompt("{name_A} and {name_B} left. {name_C} met", "Mary", "John", "John", "", "")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the words and a tiny model, and stands in for MIB's files."""
    folder = tmp_path_factory.mktemp("mib")
    zoo.build("gpt2").save_pretrained(folder / "model")
    zoo.tokenizer().save_pretrained(folder / "model")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(task, "FILES", write_words(folder))
        patch.setattr("recipes.mib.__main__.QUICK", SIZES)
        yield folder


def command(folder, out, *more):
    options = ["--model", folder / "model", "--data", folder, "--out", out, "--heads", *HEADS]
    return [*map(str, options), "--quick", "--rank", "2", *more]


@pytest.fixture(scope="module")
def finished(folder):
    main(command(folder, folder / "out", "--keep-wrong"))
    return folder / "out"


def step(out, name):
    return json.loads((out / "steps" / f"{name}.json").read_text())


def all_pairs(folder):
    splits = task.draw(folder, zoo.tokenizer(), (SIZES.train, SIZES.test), 0)
    return [list(itertools.product(bases, task.KINDS)) for bases in splits]


def by_hand(pairs, projections):
    """Logit differences from plain hooks. `projections` has a matrix for each swapped head."""
    net, tokenizer, differences = zoo.build("gpt2"), zoo.tokenizer(), []

    def run(prompt, source=None):
        seen, handles = {}, []
        for name, projection in projections.items():
            layer, head = map(int, name.split("."))
            dims = slice(HEAD_WIDTH * head, HEAD_WIDTH * (head + 1))

            def hook(_, args, name=name, dims=dims, projection=projection):
                x = args[0].clone()
                seen[name] = args[0][..., dims]
                if source:
                    x[..., dims] += (source[name] - seen[name]) @ projection
                return (x,)

            handles.append(net.transformer.h[layer].attn.c_proj.register_forward_pre_hook(hook))
        with torch.no_grad():
            logits = net(torch.tensor([tokenizer.encode(prompt.text)])).logits[0, -1]
        for handle in handles:
            handle.remove()
        return logits, seen

    for base, kind in pairs:
        logits, _ = run(base, run(base.source(kind))[1])
        answer, repeated = map(zoo.WORDS.index, (base.answer, base.repeated))
        differences.append(float(logits[answer] - logits[repeated]))
    return np.array(differences)


def whole(heads):
    return dict.fromkeys(heads, torch.eye(HEAD_WIDTH))


def errors_by_hand(pairs, projections, variable, coefficients):
    targets = [task.target(coefficients, variable, kind) for _, kind in pairs]
    return (by_hand(pairs, projections) - targets) ** 2


def test_signals_follow_from_the_text():
    def answer(text):
        first, _, second, _, repeated, _ = text.split()
        return {"position": repeated == first, "token": ({first, second} - {repeated}).pop()}

    assert len({MARY.source(kind).text for kind in task.SIGNALS}) == 4
    for base in (MARY, replace(MARY, repeated="Mary")):
        for kind, signals in task.SIGNALS.items():
            ours, theirs = answer(base.text), answer(base.source(kind).text)
            assert signals == {name: 1 if ours[name] == theirs[name] else -1 for name in ours}


def test_a_label_changes_only_the_swapped_variable():
    pairs = [(MARY, kind) for kind in ("order", "repeat", "both")]
    coefficients = {"bias": 100.0, "position": 10.0, "token": 1.0}
    position, token = (task.examples(pairs, name, coefficients) for name in ("position", "token"))
    assert [example.label for example in position] == [91, 91, 111]
    assert [example.label for example in token] == [111, 109, 109]
    assert token[2].sources == {"token": "John and Mary left. Mary met"}
    assert token[2].choices == [" Mary", " John"]


def test_splits_share_no_name(folder):
    train, test = task.draw(folder, zoo.tokenizer(), (40, 10), 0)
    names = [{name for x in bases for name in (x.first, x.second)} for bases in (train, test)]
    assert not names[0] & names[1]
    assert names[0] | names[1] == set(WORDS["names"]) - {"playing"}  # which is two tokens
    assert len({base.text for base in train}) == 40
    assert sum(base.repeated == base.first for base in train) == 20
    assert not any(" an mat" in base.text for base in train)


def test_a_pair_needs_both_of_its_prompts_right():
    bases = [replace(MARY, first=name) for name in ("Ann", "Eve", "Sue")]
    wrong = {bases[0].text, bases[1].source("repeat").text}
    texts = [example.base for example in task.questions(bases) if example.base not in wrong]
    kept = [(base.first, kind) for base, kind in task.pairs_among(bases, texts)]
    assert kept == [("Eve", "order"), ("Sue", "repeat"), ("Eve", "both")]


@pytest.mark.parametrize("repeats", [None, "first", "second"])
def test_coefficients_are_those_of_plain_hooks(folder, finished, repeats):
    bases = dict.fromkeys(base for base, _ in all_pairs(folder)[0])
    bases = [base for base in bases if not repeats or getattr(base, repeats) == base.repeated]
    same, order, repeat, both = (
        by_hand([(base, kind) for base in bases], whole(HEADS)).mean()
        for kind in ("same", "order", "repeat", "both")
    )
    # With equally many of each kind, least squares gives differences of means.
    expected = {
        "bias": (same + order + repeat + both) / 4,
        "position": (same - order - repeat + both) / 4,
        "token": (same + order - repeat - both) / 4,
    }
    for name in ("regression", "regression-no-space"):  # this tokenizer ignores spaces
        fit = step(finished, name)[repeats] if repeats else step(finished, name)
        assert {key: fit[key] for key in expected} == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("variable", task.VARIABLES)
def test_errors_are_those_of_plain_hooks(folder, finished, variable):
    (train, test), coefficients = all_pairs(folder), step(finished, "regression")
    subsets = [heads for count in (1, 2, 3) for heads in itertools.combinations(HEADS, count)]
    best = min(
        subsets,
        key=lambda x: errors_by_hand(train[: SIZES.search], whole(x), variable, coefficients).sum(),
    )
    masks, rotations = (
        iv.Alignment.from_pretrained(finished / "alignments" / f"{variable}-{method}").items()
        for method in ("mask", "das")
    )
    chosen = {f"{x.layer}.{x.head}": torch.eye(4)[:, mask.units[variable]] for x, mask in masks}
    turned = {f"{x.layer}.{x.head}": basis.matrix.detach() for x, basis in rotations}
    swaps = {"all_heads": whole(HEADS), "best_heads": whole(best), "mask": chosen, "das": turned}
    with (finished / "results.csv").open() as file:
        rows = {row["method"]: row for row in csv.DictReader(file) if row["variable"] == variable}
    assert rows.keys() == swaps.keys()
    for method, columns in swaps.items():
        projections = {name: matrix @ matrix.T for name, matrix in columns.items()}
        errors, row = errors_by_hand(test, projections, variable, coefficients), rows[method]
        assert row["heads"].split() == list(columns)
        assert int(row["dimensions"]) == sum(matrix.shape[1] for matrix in columns.values())
        assert float(row["squared_error"]) == pytest.approx(errors.mean(), abs=1e-3)
        assert float(row["repeat"]) == pytest.approx(errors[1::3].mean(), abs=1e-3)
        assert f"{errors.mean():.2f} (" in (finished / "tables.md").read_text()
    history = step(finished, f"fit-{variable}-das")["history"]
    assert history[-1]["loss"] < history[0]["loss"]


def test_names_with_no_space_are_scored_by_their_first_token(tmp_path, monkeypatch):
    model = wrap("gpt2")
    steps = study.Study(Run(tmp_path, {}), model, HEADS, SIZES, "the cat")
    template = WORDS["templates"][2]
    bases = [
        task.Prompt(template, first, second, first, "", "")
        for first, second in [("cat", "dog"), ("playing", "played"), ("red", "playing")]
    ]
    seen = []
    monkeypatch.setattr(steps, "_logit_differences", lambda x: seen.extend(x) or [1, 5] * 4)
    fit = steps.regression([(base, kind) for kind in task.KINDS for base in bases], spaced=False)
    choices = [[zoo.WORDS[token] for token in example.choices] for example in seen]
    assert choices == [["dog", "cat"], ["play", "red"]] * 4
    assert (fit["bias"], fit["one_token"]["bias"]) == pytest.approx((3, 1))


def test_a_repeated_pair_does_not_narrow_the_interval():
    gaps = np.array([1.0, 2.0, 6.0])
    half = 1.96 * gaps.std(ddof=1) / 3**0.5
    assert report.paired(gaps.repeat(3), [*"aaabbbccc"]) == pytest.approx((3, 3 - half, 3 + half))


def test_a_second_start_runs_only_what_is_missing(folder, finished, monkeypatch, capsys):
    before = (finished / "tables.md").read_text()
    (finished / "steps" / "test-token-das.json").unlink()
    monkeypatch.setattr(iv, "train_das", None)
    main(command(folder, finished, "--keep-wrong"))
    assert before in capsys.readouterr().out
    assert (finished / "mib.png").stat().st_size
    with pytest.raises(SystemExit, match="whose seed is 0, not 1"):
        main(command(folder, finished, "--keep-wrong", "--seed", "1"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "wrong answers are dropped"),
        (["--rank", "4"], "--rank must be below 4"),
        (["--test", "50"], "gave 36 prompts, not 50"),
        (["--heads", "7"], "distinct heads such as"),
        (["--heads", "0.1", "0.1"], "distinct heads such as"),
        (["--epochs", "0"], "--epochs must be at least 1"),
    ],
)
def test_bad_options_name_their_cause(folder, tmp_path, capsys, options, message):
    with pytest.raises(SystemExit) as caught:
        main(command(folder, tmp_path, *options))
    assert message in str(caught.value) + capsys.readouterr().err


def test_other_words_are_refused(folder, tmp_path):
    write_words(tmp_path)
    (tmp_path / "places.json").write_text('["mat"]')
    with pytest.raises(SystemExit, match=r"not the places\.json of MIB"):
        main(command(folder, tmp_path / "out", "--data", str(tmp_path)))
