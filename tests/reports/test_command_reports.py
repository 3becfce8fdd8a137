"""The reports, in a real browser with no network."""

import json
import shlex
import shutil
import statistics

import pytest
import torch

import intervene as iv
from intervene.cli import main
from intervene.execution.executor import Executor
from intervene.reports.wording import node_in_words, plain
from tests.support import zoo
from tests.support.browser import MARKUP, assert_fits, opened
from tests.support.commands import (
    das,
    no_pictures,  # noqa: F401
    read_rows,
    rows,
    save_rows,
)

FORMULA = "=1+1"


@pytest.fixture(scope="module")
def model():
    """Two of its tokens are text that a page, a plot or a spreadsheet could take for code."""
    tokenizer = zoo.tokenizer()
    tokenizer.add_tokens(["$\\bad{$<i>", FORMULA, MARKUP])
    net = zoo.build("gpt2", vocab_size=len(tokenizer))
    return iv.IntervenableModel(net, tokenizer=tokenizer)


def swapped(model, alignment, row):
    with torch.no_grad():
        edits = alignment.swaps({MARKUP: row[f"source_{MARKUP}"]}) if alignment else []
        return model(row["base"], edits).output.logits[0, -1].softmax(-1)


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    model.net.save_pretrained(folder / "model")
    model.tokenizer.save_pretrained(folder / "model")
    start, found = f"$\\bad{{$<i> {FORMULA} {MARKUP} ", []
    for row in rows(60):
        # The source's own answer, which a swap of nearly everything at the end will often give.
        top = swapped(model, None, {"base": start + row["source"]}).argmax()
        if top > 3 and "#" not in (label := model.tokenizer.decode(top)):
            found.append(
                {"base": start + row["base"], f"source_{MARKUP}": start + row["source"]}
                | {"label": f" {label}"}
            )
    file = save_rows(folder / "<b>pairs.csv", found)
    flags = ["--tokens=0,1,last", "--ranks=10", "--seeds=0,1", "--layers=1,2", "--test", file]
    argv = das(folder / "model", file, folder / "out", *flags)
    assert main(argv) == 0
    return folder, argv, found


@pytest.mark.slow
def test_the_report_of_a_sweep(browser, model, run, tmp_path):
    folder, argv, found = run
    page = opened(browser, folder / "out" / "report.html", tmp_path)
    assert page.title().startswith("Distributed Alignment Search (DAS) on ")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 2
    assert shlex.split(page.inner_text(".command")) == ["intervene", *argv]
    assert f"torch {torch.__version__}" in page.inner_text(".versions")

    results = read_rows(folder / "out" / "results.csv")
    tokens = ["$\\bad{$<i>", FORMULA, found[0]["base"].split()[-1]]
    assert page.locator(".heatmap .token").all_inner_texts() == tokens
    assert [row["token_text"] for row in results[2:4]] == [f'"{FORMULA}"'] * 2
    means = [
        statistics.mean(float(r["iia"]) for r in results[at : at + 2]) for at in range(0, 12, 2)
    ]
    stars = ["*", "*", ""] * 2  # every prompt begins alike
    shown = page.locator(".heatmap td").all_inner_texts()
    assert shown == [f"{mean:.2f}{star}" for mean, star in zip(means, stars, strict=True)]
    best = [row["best"] for row in results].index("True") // 2
    assert page.locator(".heatmap td").nth(best).get_attribute("class") == "best"

    audit = iv.Audit.from_json(folder / "out" / "best" / "audit.json")
    assert page.locator(".flags li").all_inner_texts() == [*map(plain, audit.flags)] != []
    assert audit.verdict.splitlines()[1].removeprefix("Trust: ") in page.inner_text(".finding")
    assert page.locator(".audit td:nth-child(2)").all_inner_texts() == [
        f"{row['value']:.3f}" for row in audit.rows
    ]
    assert_fits(page)


@pytest.mark.slow
def test_its_examples_are_what_the_model_answers(browser, model, run, tmp_path):
    folder, _, found = run
    page = opened(browser, folder / "out" / "report.html", tmp_path)
    alignment = iv.Alignment(dict(iv.Alignment.from_pretrained(folder / "out" / "best").items()))
    for table, flips in zip(page.locator(".cases").all(), (True, False), strict=False):
        for line in table.locator("tbody tr").all():
            row = found[int(line.locator("small").first.inner_text().split()[1]) - 2]
            base, _, label, before, after = line.locator(".text").all_inner_texts()
            assert (base, label) == (row["base"], row["label"].strip())
            assert f"source of {MARKUP}" in line.inner_text()
            chances = [swapped(model, edits, row) for edits in (None, alignment)]
            assert [before, after] == [
                model.tokenizer.decode(chance.argmax()) for chance in chances
            ]
            assert (after == label) == flips
            assert line.inner_text().endswith(f"{chances[1][model.tokenizer.vocab[label]]:.2f}")
    assert page.locator(".cases").count() >= 2


@pytest.mark.slow
def test_its_writers_and_readers_are_those_of_explain(browser, model, run, tmp_path):
    folder, _, found = run
    section = opened(browser, folder / "out" / "report.html", tmp_path).locator(".explanation")
    alignment = iv.Alignment(dict(iv.Alignment.from_pretrained(folder / "out" / "best").items()))
    test = [iv.Example(x["base"], {MARKUP: x[f"source_{MARKUP}"]}, x["label"]) for x in found]
    expected = iv.explain(model, alignment, test, check=0, progress=False)
    assert MARKUP in section.locator("h2").inner_text()
    for part in ("writers", "readers"):
        names = [*map(node_in_words, getattr(expected, part)[MARKUP])][:8]
        assert section.locator(f".{part} tbody th").all_inner_texts() == names
    highest = section.locator(".extremes .text").first.inner_text()
    assert highest == expected.examples[MARKUP]["high"][0][0]
    assert MARKUP in highest


@pytest.mark.slow
def test_the_report_of_heads_by_attribution(browser, run, tmp_path):
    folder, out = run[0], tmp_path / "out"
    argv = ["patch", folder / "model", "--pairs", folder / "<b>pairs.csv", "--out", out, "--quiet"]
    assert main([*map(str, argv), "--heads=1,3", "--method=attribution"]) == 0
    page = opened(browser, out / "report.html", tmp_path)
    assert page.title().startswith("Attribution patching")
    assert page.locator(".heatmap thead th").all_inner_texts() == ["layer", "head\n1", "head\n3"]
    changes = [float(row["change"]) for row in read_rows(out / "results.csv")]
    shown = [*map(float, page.locator(".heatmap td").all_inner_texts())]
    assert shown == pytest.approx(changes, abs=0.0051)
    assert "Against exact patching, on 8 examples" in page.inner_text(".agreement")


@pytest.mark.slow
def test_the_report_of_patching(browser, run, tmp_path):
    folder, out = run[0], tmp_path / "out"
    argv = ["patch", folder / "model", "--pairs", folder / "<b>pairs.csv", "--out", out, "--quiet"]
    assert main([*map(str, argv)]) == 0
    page = opened(browser, out / "report.html", tmp_path)
    assert_fits(page)
    changes = [float(row["value"]) - float(row["base"]) for row in read_rows(out / "results.csv")]
    shown = [*map(float, page.locator(".heatmap td").all_inner_texts())]
    assert shown == pytest.approx(changes, abs=0.0051)
    assert page.locator(".heatmap .varies").count() == 4


@pytest.mark.slow
@pytest.mark.parametrize("has_choices", [True, False])
def test_the_report_of_several_methods(browser, model, run, tmp_path, has_choices):
    found = [
        {"base": row["base"], f"source_{MARKUP}": row["source"], "label": [" cat", " a bird"]}
        | {"choices": [" cat", " dog", " mat"] if has_choices else None}
        for row in rows(12)
    ]
    (file := tmp_path / "pairs.json").write_text(json.dumps(found))
    flags = ["--methods=pca,das", "--metric=probability,accuracy", "--layers=1,2", "--no-refit"]
    if has_choices:
        flags.append("--choices-column=choices")
    assert main(das(run[0] / "model", file, tmp_path / "out", "--test", file, *flags)) == 0
    page = opened(browser, tmp_path / "out" / "report.html", tmp_path)
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
    assert page.locator(".scores tbody th").all_inner_texts() == ["pca", "das", "no swap"]
    results = read_rows(tmp_path / "out" / "results.csv")
    expected = [
        float(row[name])
        for name in ("probability", "accuracy")
        for row in sorted(results, key=lambda row: row["method"] == "das")
    ]
    shown = [*map(float, page.locator(".heatmap td").all_inner_texts())]
    assert shown == pytest.approx(expected, abs=0.0051)

    for line in page.locator(".cases tbody tr").all():
        row = found[int(line.locator("small").first.inner_text().split()[1]) - 1]
        _, _, *label, before, _ = line.locator(".text").all_inner_texts()
        assert label == ["cat", "a bird"]
        first, second = (swapped(model, None, {"base": row["base"] + x}) for x in ("", " a"))
        chance = {word: first[zoo.WORDS.index(word)] for word in ("cat", "dog", "mat", "a")}
        total = chance["cat"] + chance["a"] * second[zoo.WORDS.index("bird")]
        assert f"label: {total:.2f}" in line.locator("td").nth(3).inner_text()
        if not has_choices:
            assert before.split()[0] == model.tokenizer.decode(first.argmax())
        elif total > max(chance["dog"], chance["mat"]):
            assert before in label
        else:
            assert before == max(("dog", "mat"), key=chance.get)
    assert_fits(page)


def test_patching_prints_each_flag_of_its_page_once(run, tmp_path, capsys):
    rows = ["base,source,label,base_label", "the cat,a dog, sat, ran", "the dog,a cat, ran, ran"]
    (tmp_path / "pairs.csv").write_text("\n".join(rows))
    argv = ["patch", run[0] / "model", "--pairs", tmp_path / "pairs.csv", "--out", tmp_path / "out"]
    assert main([*map(str, argv), "--metric", "probability", "--quiet"]) == 0
    printed = " ".join("".join(capsys.readouterr()).split())
    page = (tmp_path / "out" / "report.html").read_text()
    for words in ("the 1 of 2 pairs whose label changes", "little to restore"):
        assert printed.count(words) == page.count(words) == 1


@pytest.mark.usefixtures("no_pictures")
def test_the_page_scores_the_test_again_only_for_an_older_audit(run, tmp_path, monkeypatch):
    folder, argv, found = run
    out, counts, score = shutil.copytree(folder / "out", tmp_path / "out"), [], Executor.score

    def counting(self, interventions, examples, *metrics, **options):
        counts.append(len(examples))
        return score(self, interventions, examples, *metrics, **options)

    def examples_shown():
        assert main([str(out) if word == str(folder / "out") else word for word in argv]) == 0
        return (out / "report.html").read_text().split("<h2>Test examples")[1]

    monkeypatch.setattr(Executor, "score", counting)
    from_the_audit = examples_shown()
    assert len(found) not in counts
    record = json.loads((file := out / "best" / "audit.json").read_text())
    for key in ("evidence", "flag_names", "flag_variables", "excess", "selectivity"):
        record.pop(key, None)
    file.write_text(json.dumps(record))
    assert examples_shown() == from_the_audit
    assert len(found) in counts
