"""Opening a report in a real browser with no network."""

import os
import shutil

import pytest

MARKUP = "<img/src=x/onerror=document.title=1></td>&amp;$\\bad{$"
PHONE, LAPTOP, PAPER = 390, 1366, 718  # pixels; the last is A4 within margins of 1 cm


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    if (path := next(filter(None, map(shutil.which, names)), None)) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Install Chromium, or set CHROMIUM.")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


def opened(browser, file, tmp_path):
    """A copy of `file`, away from its folder."""
    page, events = browser.new_context(offline=True).new_page(), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(url := shutil.copy(file, tmp_path / "alone.html").as_uri())
    assert events == [url]
    assert page.locator("script, link, iframe, i, b, img:not([src^='data:'])").count() == 0
    return page


def assert_fits(page):
    """The page never scrolls sideways. In print no table does either, as that would cut it off."""
    for media, width in ("screen", PHONE), ("screen", LAPTOP), ("print", PAPER):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") == width, (media, width)
    edges = "[...document.querySelectorAll('table, img')].map(x => x.getBoundingClientRect().right)"
    assert max(page.evaluate(edges)) <= PAPER
    assert page.pdf(format="A4").startswith(b"%PDF")
    page.emulate_media(media="screen")
