"""The examples in the README and the docs run, and their links lead somewhere.

Run this module to draw the tutorials' figures again.
"""

import contextlib
import re
import shlex
import shutil
import tempfile
from pathlib import Path

import pytest

import intervene as iv
from docs import api_page
from intervene.cli import arguments

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIALS = [ROOT / "docs" / "tutorials" / f"{name}.md" for name in ("find", "believe", "circuit")]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def own_code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), flags=re.DOTALL))


def code_of(page):
    """The tutorials are one script, which runs with the last. Two guides go on from another."""
    if page in TUTORIALS:
        return "\n".join(map(own_code, TUTORIALS)) if page == TUTORIALS[-1] else ""
    if "goes on from the patching guide" in page.read_text("utf-8"):
        start = own_code(page.with_name("patching.md")).split("\nby_token")[0]
        return f"{start}\n{own_code(page)}"
    return own_code(page)


def marks_of(page):
    return [pytest.mark.pretrained] if re.search("gpt2|HuggingFaceTB", code_of(page)) else []


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=name_of(page), marks=marks_of(page)) for page in PAGES if code_of(page)],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code_of(page), page.name, "exec"), {})
    if page.parent.name == "tutorials":  # they show the figures that their code draws
        text = "".join(tutorial.read_text("utf-8") for tutorial in TUTORIALS)
        shown = re.findall(r"figures/([\w-]+\.png)", text)
        assert sorted(shown) == sorted(file.name for file in tmp_path.glob("*.png"))


def test_commands_name_real_flags_and_files():
    text = "\n".join(page.read_text("utf-8") for page in PAGES)
    lines = re.findall("^intervene .*", text, re.M)
    commands = [arguments.parse(shlex.split(line)[1:]) for line in lines]
    files = {vars(args).get("train") or vars(args).get("pairs") for args in commands} - {None}
    assert {ROOT / file for file in files} == {*(ROOT / "examples").iterdir()}
    for file in files - {Path("examples/lists.csv")}:
        assert all(example.base_label for example in iv.read_examples(ROOT / file))


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        target = page.parent / path if path else page
        assert target.is_file()
        assert not anchor or anchor in anchors_of(target)


def anchors_of(page):
    if page.samefile(ROOT / "docs" / "api.md"):
        return list(api_page.anchors().values())
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), flags=re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exec(code_of(TUTORIALS[-1]), {})
        for figure in Path().glob("*.png"):
            shutil.copy(figure, ROOT / "docs" / "figures")
