import shutil

import pytest
from playwright.sync_api import sync_playwright

from qdqlint.cli.main import main
from tests.page.browser import EDITOR


# Playwright runs an event loop while it is open, so it must be closed before any asyncio test starts.
@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "these tests need `chromium` on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])


@pytest.fixture(scope="module")
def context(browser):
    return browser.new_context(
        viewport={"width": 1400, "height": 1300}, permissions=["clipboard-read", "clipboard-write"]
    )


@pytest.fixture
def show(context, tmp_path):
    """Opens a page, which must not log an error, break its own policy or ask for any other file."""
    page, file, faults = context.new_page(), tmp_path / "report.html", []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda request: request.url == file.as_uri() or faults.append(request.url))

    def opened(html, in_editor=False):
        if in_editor:
            page.add_init_script(EDITOR)
        file.write_text(html, encoding="utf-8")
        page.goto(file.as_uri())
        return page

    yield opened
    page.close()
    assert faults == []


@pytest.fixture
def report(project, monkeypatch):
    """Runs `qdqlint report` in the project, and returns the page."""
    monkeypatch.setenv("QDQLINT_CACHE_DIR", str(project.cache.folder))
    monkeypatch.chdir(project.root)

    def written(*flags):
        assert main(["report", "quantize.py", "-o", "../out.html", *flags]) == 0
        return (project.root.parent / "out.html").read_text(encoding="utf-8")

    return written
