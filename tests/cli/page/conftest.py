import functools
import os
import shutil

import pytest

from sekisho.cli.page import render


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if not (program := os.environ.get("SEKISHO_CHROMIUM") or shutil.which("chromium")):
        pytest.skip("chromium is not on PATH, and SEKISHO_CHROMIUM is not set")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="module")
def open_tab(browser):
    """Tabs are slow to start, so one is kept for each set of options. None may raise an error or ask for anything."""

    @functools.cache
    def opened(**options):
        tab, troubles = browser.new_page(offline=True, **options), []
        tab.set_default_timeout(120_000)  # The machine may be busy.
        tab.on("pageerror", troubles.append)
        tab.on("console", troubles.append)
        tab.on("request", lambda asked: asked.url.endswith("/run.html") or troubles.append(asked))
        return tab, troubles

    return opened


@pytest.fixture
def show(open_tab, tmp_path):
    """Opens a transcript's page from a file."""
    logs = []

    def shown(transcript, width=1280, **options):
        (path := tmp_path / "run.html").write_text(render(transcript), "utf-8")
        tab, troubles = open_tab(**options)
        logs.append(troubles)
        tab.set_viewport_size({"width": width, "height": 700})
        tab.goto(path.as_uri())
        return tab

    yield shown
    assert not any(logs)
