"""One app and one Chromium for all browser tests."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from benchmarks.serving import PATIENCE, serving

SLOW = {"timeout": PATIENCE * 1000}
PLOTS = "[...document.querySelectorAll('#charts .plot')]"
POINTS = f"{PLOTS}.map(plot => plot.data?.[0].x.length ?? 0)"


@pytest.fixture(scope="session")
def address(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("app")) as address:
        yield address


@pytest.fixture(scope="session")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, address):
    """A fresh visit, which must raise no script error or dialog, and ask nothing of another host."""
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.set_default_timeout(60_000)
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    ours = (address, "blob:", "data:")
    page.on("request", lambda request: request.url.startswith(ours) or faults.append(request.url))
    page.goto(address)
    ready(page)
    page.wait_for_function(f"{POINTS}.filter(Boolean).length === 3")
    yield page
    page.close()
    assert faults == []


def ready(page):
    """Until a page that was just loaded has its settings and results back."""
    page.wait_for_selector("html[data-ready]")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def choose(page, menu, choice):
    page.get_by_label(menu, exact=True).click()
    page.get_by_role("option", name=choice, exact=True).click()
