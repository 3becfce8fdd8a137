"""`iv.report`, for every kind of result."""

import html
import pickle
import re
from dataclasses import replace

import pytest
import torch

import intervene as iv
from intervene.analysis.audit import verdict
from intervene.reports.wording import node_in_words, plain
from tests.support import analyses, zoo
from tests.support.analyses import ANALYSES, EXAMPLES, SITE
from tests.support.browser import MARKUP, assert_fits, opened
from tests.support.commands import no_pictures  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QUIET = {"progress": False}
PYTHON = re.compile(r"\w\(|\w=|\biv\.|[a-z]_[a-z]|\{'| \.rows")
POINTS = torch.randn(20, 2, generator=torch.Generator().manual_seed(0))
WITH_NO_RESULT = ("collect", "keep_correct", "steer")
CALLS = {name: call for name, call in ANALYSES.items() if name not in WITH_NO_RESULT} | {
    "ace": lambda **_: iv.ace(lambda x: x.sum(1), POINTS),
    "measure_effects": lambda **_: iv.measure_effects(lambda x: x.sum(1), POINTS, 0),
    "sequence_ace": lambda **_: iv.sequence_ace(lambda x: x.sum(1), POINTS[..., None], [0, 1]),
    "overlap": lambda **_: iv.overlap(*[analyses.alignment()[SITE]["X"]] * 2),
}


def text_of(file):
    body = file.read_text("utf-8").split("<body>")[1]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("name", CALLS)
def test_every_result_has_a_page_with_no_python(name, tmp_path):
    text = text_of(iv.report(CALLS[name](**QUIET), tmp_path / "new" / "page.html"))
    assert not PYTHON.findall(text), text
    before, rerun = text.split("To run it again")
    assert f"analysis {name.split('.')[-1].replace('_', ' ')}" in rerun
    assert len(before) > 100
    assert re.search(r"version \S+ We ", rerun)


def test_no_advice_has_python_in_it():
    texts = [text for words in verdict._WORDS.values() for text in words]
    texts += [verdict._NATURAL, verdict._CHOICES, "train_iia 0.03", "from info={'X': the base's}"]
    assert not [text for text in map(plain, texts) if PYTHON.search(text)]


@pytest.mark.parametrize(
    ("site", "words"),
    [
        (iv.Site("block_output", layer=8, token=-1), "the output of layer 8 at the last token"),
        (
            iv.Site("head_output", layer=2, head=3, token="a (b':last"),
            "the heads' output in layer 2, head 3 at the last token of a (b'",
        ),
        (
            iv.Site("mlp_output", layer=0, token=iv.New(after=")")),
            'the MLP\'s output in layer 0 at the new token after ")"',
        ),
        (
            iv.Site.module("0", side="input", dims=slice(0, 4)),
            "the input of the module 0, dimension 0:4",
        ),
    ],
)
def test_a_site_in_words(site, words):
    assert plain(f"Swap ({site!r}).") == f"Swap ({words})."


def test_an_edge_in_words():
    assert node_in_words("m0->a5.h15<k>") == "the MLP of layer 0 → the keys of head 15 of layer 5"


@pytest.mark.usefixtures("no_pictures")
def test_a_search_opens_with_its_verdict_and_ends_with_what_was_done(tmp_path):
    found = ANALYSES["locate"](lr=0.03, **QUIET)
    text = text_of(iv.report(found, tmp_path / "page.html"))
    order = [found.verdict, "Each square", "The controls", "The first of each", "To run it again"]
    order += ["lr 0.03", "methods section", "(Geiger et al., 2023)", "rate of 0.03", "2303.02536"]
    places = [text.index(part) for part in order]
    assert places == sorted(places)
    assert "Hanna" not in text

    # A copy has lost the model, and with it only the examples and the settings of training.
    again = text_of(iv.report(pickle.loads(pickle.dumps(found)), tmp_path / "page.html"))
    assert again.split(" Training ")[0] == text.split(" Test examples The first")[0]


def test_named_results_and_their_difference(tmp_path):
    swapped = ANALYSES["evaluate"](**QUIET)
    unedited = iv.evaluate(analyses.model(), None, EXAMPLES, **analyses.METRIC, **QUIET)
    gain = swapped.minus(unedited)
    text = text_of(iv.report({"Learned": swapped, "The gain": gain}, tmp_path / "page.html"))
    assert "1. Learned On 12 examples" in text
    assert f"2. The gain The result is {gain.value:.3f} [{gain.interval[0]:.3f}," in text


def test_a_part_that_fails_its_check_is_left_out(tmp_path):
    explained = ANALYSES["explain"](**QUIET)

    def page(readers, exact):
        agreement = explained.agreement["X"]
        agreement = replace(
            agreement, exact={x: exact * y for x, y in agreement.approximate.items()}
        )
        changed = replace(explained, readers={"X": readers}, agreement={"X": agreement})
        return text_of(iv.report(changed, tmp_path / "page.html"))

    direct, indirect = {"logits": 0.9, "m2": 0.1}, {"m2": 0.9, "logits": 0.1}
    assert "tokens that it promotes" in page(direct, exact=1)
    assert "tokens that it promotes" not in page(indirect, exact=1)
    assert "the answer 0.9" in page(direct, exact=1)
    assert "the answer 0.9" not in page(direct, exact=-1)
    assert "tokens that it promotes" not in page(direct, exact=-1)


@pytest.mark.parametrize(
    ("result", "name", "message"),
    [([], "a.html", "empty"), ({"h": 1}, "a.html", "not int"), (3, "a.csv", r"ends in \.html")],
)
def test_refusals(result, name, message, tmp_path):
    with pytest.raises(iv.InputError, match=message):
        iv.report(result, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_list_of_results_in_a_browser(browser, tmp_path):
    tokenizer = zoo.tokenizer()
    tokenizer.add_tokens([MARKUP])
    net = zoo.build("llama", vocab_size=len(tokenizer), max_position_embeddings=64)
    model, start = iv.IntervenableModel(net, tokenizer=tokenizer), f"{MARKUP} " + "big " * 30
    examples = [
        replace(x, base=start + x.base, sources={MARKUP: start + x.sources["X"]}) for x in EXAMPLES
    ]
    found = iv.locate(model, examples, examples, layers=1, ranks=1, epochs=1, **QUIET)
    judge = iv.Judge(lambda text, example: len(text), max_new_tokens=3)
    judged = iv.evaluate(model, found.fit().alignment, examples, metric=judge, **QUIET)
    results = [found, iv.patch_tokens(model, examples, **QUIET), judged]
    results += [iv.logit_lens(model, examples, **QUIET)]
    page = opened(browser, iv.report(results, tmp_path / "page.html", title=MARKUP), tmp_path)
    assert page.title() == page.inner_text("h1") == MARKUP
    assert page.locator(".finding").count() == 4
    assert page.locator(".finding").first.inner_text() == found.verdict
    assert all(page.evaluate("[...document.images].map(image => image.naturalWidth > 0)"))
    row = page.locator("article").nth(2).locator(".cases tbody tr").first
    base, _, _, unedited, edited = row.locator(".text").all_inner_texts()
    assert (base, unedited, edited) == (examples[0].base, judged.unedited_texts[0], judged.texts[0])
    assert_fits(page)
