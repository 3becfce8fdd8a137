"""Metrics, methods and choices on the command line, against hand-written hooks."""

import json
import re
import shutil
import statistics

import pytest
import torch

import intervene as iv
from intervene.cli import main
from tests.support import zoo
from tests.support.command_errors import error_of
from tests.support.commands import (
    das,
    no_pictures,  # noqa: F401
    read_rows,
    rows,
    save_model,
    save_rows,
)

CAT, DOG = (zoo.WORDS.index(word) for word in ("cat", "dog"))
SMALL = ("--layers=1", "--no-refit")
WARNING = "top token is mostly none of the task"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    other = {" cat": " dog", " dog": " cat"}
    found = [row | {"base_label": other[row["label"]]} for row in rows(16)]
    return save_rows(tmp_path_factory.mktemp("pairs") / "pairs.csv", found)


def patch(model, pairs, out, *more):
    words = ["patch", model, "--pairs", pairs, "--out", out, "--layers=1", "--tokens=last"]
    return [*map(str, words), "--quiet", "--device=cpu", *more]


def differences(pairs, matrix):
    """Each row's logit difference by hand, with `matrix` swapped at the last token of layer 1."""
    net, tokenizer, found = zoo.build("gpt2"), zoo.tokenizer(), []
    for row in read_rows(pairs):
        base, source = (tokenizer(row[name], return_tensors="pt") for name in ("base", "source"))
        where = zoo.place(net, "block_output", 1)
        logits = zoo.swap_by_hand(net, where, base, [(source, matrix)], 3)[-1]
        found.append((logits[CAT] - logits[DOG]).item() * (1 if row["label"] == " cat" else -1))
    return found


def share_above_zero(values):
    return statistics.mean(value > 0 for value in values)


def printed(capsys):
    return " ".join(capsys.readouterr().out.split())


@pytest.fixture(scope="module")
def compared(model, pairs, tmp_path_factory):
    out = tmp_path_factory.mktemp("compared")
    flags = ["--methods=das,full,mean", "--metric=logit_difference,accuracy", "--choices=cat,dog"]
    argv = das(model, pairs, out, "--test", pairs, *SMALL, *flags)
    assert main(argv) == 0
    return out, argv


@pytest.mark.slow
def test_methods_and_metrics_against_hooks(compared, pairs, capsys):
    out, argv = compared
    found = {row["method"]: row for row in read_rows(out / "results.csv")}
    assert list(found) == ["das", "full", "mean"]
    whole, none = (differences(pairs, scale * torch.eye(zoo.WIDTH)) for scale in (1, 0))
    full = found["full"]
    assert float(full["logit_difference"]) == pytest.approx(statistics.mean(whole), abs=1e-4)
    assert float(full["no_intervention"]) == pytest.approx(statistics.mean(none), abs=1e-4)
    assert float(full["accuracy"]) == share_above_zero(whole)
    best = max(found.values(), key=lambda row: float(row["val_logit_difference"]))
    assert [row["best"] for row in found.values()] == [str(x is best) for x in found.values()]
    assert not [name for name in full if "iia" in name]

    capsys.readouterr()
    assert main(argv) == 0
    text, page = printed(capsys), (out / "report.html").read_text("utf-8")
    assert f"(whole vector) {statistics.mean(whole):.3f} [" in text
    assert re.search(
        rf"no swap {statistics.mean(none):.3f} \S+ \S+ {share_above_zero(none):.3f}", text
    )
    assert "logit_difference of the alignment" in text
    assert WARNING not in text + page
    assert {"methods.png", "heatmap-accuracy.png"} < {file.name for file in out.iterdir()}


@pytest.mark.parametrize(
    ("flag", "new", "cause"),
    [
        ("--methods", "--methods=das,full", "methods (then das,full,mean, now das,full)"),
        ("--metric", "--metric=accuracy", "metric (then logit_difference,accuracy, now the def"),
        ("--choices", "--choices=cat,dog,bird", "choices (then cat,dog, now cat,dog,bird)"),
        ("--choices", "--quiet", "choices (then cat,dog, now the default)"),
    ],
)
def test_a_folder_refuses_other_flags(compared, flag, new, cause, capsys):
    argv = [new if word.startswith(flag) else word for word in compared[1]]
    assert cause in error_of(argv, capsys)


@pytest.mark.usefixtures("no_pictures")
def test_a_folder_refuses_another_column_of_choices(model, pairs, tmp_path, capsys):
    def argv(**column):
        file = save_rows(tmp_path / "a.csv", [row | column for row in read_rows(pairs)])
        flags = [f"--choices-column={name}" for name in column]
        return patch(model, file, tmp_path / "out", "--metric=accuracy", *flags)

    assert main(argv(choices="cat|dog")) == main(argv(choices='[" cat", " dog"]')) == 0
    for column in ({"choices": "cat|dog|bird"}, {}):
        assert "differs in its choices" in error_of(argv(**column), capsys)


@pytest.mark.slow
@pytest.mark.usefixtures("no_pictures")
def test_two_answers_that_the_model_does_not_give(model, pairs, tmp_path, capsys):
    argv = das(model, pairs, tmp_path / "out", "--test", pairs, *SMALL)
    assert main(argv) == 0
    text, page = printed(capsys), (tmp_path / "out" / "report.html").read_text("utf-8")
    ((_, basis),) = iv.Alignment.from_pretrained(tmp_path / "out" / "best").items()
    share = share_above_zero(differences(pairs, basis.matrix.detach()))
    (row,) = read_rows(tmp_path / "out" / "results.csv")
    assert float(row["accuracy_among_answers"]) == share > float(row["iia"])
    for shown in (text, page):
        assert WARNING in shown
    assert f"test accuracy_among_answers of {share:.2f}" in text
    assert f"test accuracy among answers is {share:.2f}" in page
    assert text.index("accuracy among answers") < text.index("IIA")
    audit = iv.Audit.from_json(tmp_path / "out" / "best" / "audit.json")
    assert (audit.metric, audit.learned.value) == ("accuracy_among_answers", share)

    # The defaults by name are the same run, and the folder is as an earlier release wrote it.
    record = json.loads((file := tmp_path / "out" / "run.json").read_text())
    assert [record["settings"].pop(name) for name in ("methods", "metric", "choices")] == [None] * 3
    assert "choices" not in record["digests"]
    file.write_text(json.dumps(record))
    assert main([*argv, "--methods=das", "--metric=accuracy"]) == 0

    shutil.rmtree(tmp_path / "out")
    capsys.readouterr()
    assert main([*argv, "--choices=cat,dog"]) == 0
    assert WARNING not in "".join(capsys.readouterr())


def test_no_warning_where_the_model_gives_the_answers(model, pairs, tmp_path, capsys):
    net, tokenizer, found = zoo.build("gpt2"), zoo.tokenizer(), []
    for row in read_rows(pairs):
        top = net(**tokenizer(row["base"], return_tensors="pt")).logits[0, -1].argmax()
        found.append(row | {"label": int(top), "base_label": CAT})
    file = save_rows(tmp_path / "a.csv", found[:6])
    assert main(patch(model, file, tmp_path / "out", "--metric=accuracy", "--labels-are-ids")) == 0
    assert WARNING not in printed(capsys)


def test_patching_with_several_metrics(model, pairs, tmp_path, capsys):
    assert main(patch(model, pairs, tmp_path, "--metric=log_odds,accuracy,kl")) == 0
    found = {row["metric"]: float(row["value"]) for row in read_rows(tmp_path / "results.csv")}
    whole, none = (differences(pairs, scale * torch.eye(zoo.WIDTH)) for scale in (1, 0))
    assert list(found) == ["log_odds", "accuracy_among_answers", "accuracy", "kl"]
    gain = statistics.mean(whole) - statistics.mean(none)
    assert found["log_odds"] == pytest.approx(gain, abs=1e-4)
    assert found["accuracy_among_answers"] == share_above_zero(whole)
    assert printed(capsys).count(WARNING) == 1
    assert (tmp_path / "heatmap-kl.png").exists()
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count("Blue moves the answer towards the label") == 3
    assert page.count("away from the unpatched one, in any direction") == 1
    assert "metric (then log_odds,accuracy,kl" in error_of(patch(model, pairs, tmp_path), capsys)


def test_lower_is_better_with_no_das(model, pairs, tmp_path, capsys):
    flags = ["--methods=full", "--metric=cross_entropy", "--layers=0-2", "--test", pairs]
    assert main(das(model, pairs, tmp_path, *flags)) == 0
    found = read_rows(tmp_path / "results.csv")
    assert min(found, key=lambda row: float(row["val_cross_entropy"]))["best"] == "True"
    text, page = printed(capsys), (tmp_path / "report.html").read_text("utf-8")
    page = re.sub(r'base64,[^"]*', "", page)
    assert "lower is better" in text
    assert "singles out no variable" in text
    assert "IIA" not in text + page
    assert "<h2>Training" not in page
    assert "Darker is lower." in page
    squares = re.findall(r"background: #(\w+); color: [^>]*>([\d.]+)<", page)
    darkest = min(squares, key=lambda square: sum(bytes.fromhex(square[0])))
    assert float(darkest[1]) == min(float(value) for _, value in squares)
    assert "random" not in iv.Audit.from_json(tmp_path / "best" / "audit.json").controls
    assert main(["show", str(tmp_path)]) == 0


@pytest.mark.usefixtures("no_pictures")
def test_exact_match_of_one_token_is_accuracy(model, pairs, tmp_path):
    flags = ["--methods=full", "--metric=exact_match,accuracy", "--test", pairs]
    assert main(das(model, pairs, tmp_path, *SMALL, *flags)) == 0
    (row,) = read_rows(tmp_path / "results.csv")
    assert row["exact_match"] == row["accuracy"]


def test_the_ends_of_a_span(model, tmp_path):
    found = [
        row | {f"{side}_who": " ".join(row[side].split()[1:3]) for side in ("base", "source")}
        for row in rows(4)
    ]
    argv = patch(model, save_rows(tmp_path / "a.csv", found), tmp_path / "out")
    argv[argv.index("--tokens=last")] = "--tokens=who:first,who:last,1,2"
    assert main(argv) == 0
    cells = read_rows(tmp_path / "out" / "results.csv")
    for end, position in zip(cells[:2], cells[2:], strict=True):
        assert float(end["value"]) == pytest.approx(float(position["value"]), abs=1e-5)
        assert end["token_text"] == position["token_text"]


@pytest.mark.usefixtures("no_pictures")
def test_mean_learns_from_the_columns_of_values(model, tmp_path, capsys):
    found = rows(16, labels=(" cat", " dog", " bird"))
    flags = ["--methods=mean", "--tokens=who", "--components=embedding_output", "--no-refit"]
    file = save_rows(tmp_path / "a.csv", found)
    assert main(das(model, file, tmp_path / "labels", "--test", file, *flags)) == 0
    told = capsys.readouterr().err
    assert "add the columns base_value and source_value" in told
    assert "info=" not in told

    found = [row for row in rows(40) if "bird" not in (row["base_who"], row["source_who"])]
    file = save_rows(
        file, [x | {"base_value": x["base_who"], "source_value": x["source_who"]} for x in found]
    )
    assert main(das(model, file, tmp_path / "values", "--test", file, *flags)) == 0
    ((_, basis),) = iv.Alignment.from_pretrained(tmp_path / "values" / "best").items()
    table = zoo.build("gpt2").transformer.wte.weight
    cosine = torch.cosine_similarity(basis.matrix[:, 0], table[CAT] - table[DOG], 0)
    assert abs(cosine.item()) == pytest.approx(1, abs=1e-5)


@pytest.mark.usefixtures("no_weights")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metric=log_odd"], "Did you mean 'log_odds'"),
        (["--metric=accuracy,log_odds"], "log_odds needs a column base_label"),
        (["--metric=squared_error"], "Use the Python library"),
        (["--methods=das,prob"], "Did you mean 'probe'"),
        (["--methods=probe"], "row 2 .* base_value and source_value, or .* base_label"),
        (["--choices=cat"], "two answers or more"),
        (["--choices=cat,bird"], "label in row .* not among its choices"),
        (["--choices=cat,dog", "--choices-column=a"], "either --choices or --choices-column"),
        (["--tokens=what:last"], "The span 'what' needs one"),
    ],
)
def test_bad_flags_fail_before_the_weights_load(model, tmp_path, capsys, flags, message):
    file = save_rows(tmp_path / "a.csv", [row | {"base_label": ""} for row in rows()])
    assert re.search(message, error_of(das(model, file, tmp_path / "out", *flags), capsys))


@pytest.mark.usefixtures("no_weights")
def test_a_row_that_lacks_the_values_of_the_others_is_named(model, tmp_path, capsys):
    table = [row | {"base_value": "a", "source_value": "b"} for row in rows()]
    table[3] |= {"base_value": "", "source_value": ""}
    argv = das(model, save_rows(tmp_path / "a.csv", table), tmp_path / "out", "--methods=mean")
    assert re.search(r"row 5 .* base_value and source_value\.$", error_of(argv, capsys))


@pytest.mark.usefixtures("no_weights")
def test_choices_in_only_one_file(model, pairs, tmp_path, capsys):
    test = save_rows(tmp_path / "a.csv", [row | {"choices": "cat|dog"} for row in rows()])
    argv = das(model, pairs, tmp_path / "out", "--test", test, "--choices-column=choices")
    assert "no column 'choices'" in error_of(argv, capsys)
