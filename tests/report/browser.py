"""One Chromium for all tests, and helpers that use the page as a reader does."""

import atexit
import functools
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

BROWSER_NAMES = "chromium", "chromium-browser", "google-chrome"


def launch_chromium(playwright):
    executable = next(filter(None, map(shutil.which, BROWSER_NAMES)), None)
    if not executable:
        return None
    arguments = ["--disable-background-networking", "--disable-gpu"]
    return playwright.chromium.launch(executable_path=executable, args=arguments)


@functools.cache
def get_browser():
    playwright = sync_playwright().start()
    atexit.register(playwright.stop)
    expect.set_options(timeout=30_000)
    return launch_chromium(playwright)


@contextmanager
def open_page(width=1280, height=720, **options):
    """A page in a context of its own. An uncaught exception in a script fails the test."""
    if not get_browser():
        pytest.skip(f"none of {', '.join(BROWSER_NAMES)} is on PATH")
    context = get_browser().new_context(viewport={"width": width, "height": height}, **options)
    errors = []
    context.on("weberror", lambda error: errors.append(error.error))
    try:
        yield context.new_page()
    finally:
        context.close()
    assert not errors, errors


def wait_for_view(page, name=None):
    if name:
        expect(page.locator("#name")).to_have_text(name)
    page.wait_for_selector("#frame[aria-busy=false]")


def to_screen(page, x, y):
    """The viewport position of an image pixel."""
    return page.evaluate(
        """([x, y]) => {
            const matrix = document.getElementById("overlay").getScreenCTM();
            const point = new DOMPoint(x, y).matrixTransform(matrix);
            return [point.x, point.y];
        }""",
        [x, y],
    )


def get_view_box(page):
    return [float(value) for value in page.get_attribute("#overlay", "viewBox").split()]


def get_path_box(page, selector):
    """The left, top, width and height of an SVG path, in image pixels."""
    return page.locator(selector).evaluate(
        "path => { const { x, y, width, height } = path.getBBox(); return [x, y, width, height]; }"
    )


def get_listed_names(page):
    return page.locator("#list .name").all_inner_texts()
