"""What a user does in VS Code's window. The only file that knows its DOM."""

import re
import time
from pathlib import PurePosixPath

from playwright.sync_api import TimeoutError as PlaywrightTimeoutError

from tests.editors.tools import PATIENCE_S

_ATTEMPT_MS = 5000


class Workbench:
    def __init__(self, page):
        self.page = page
        self.editor = page.locator(".editor-group-container.active .editor-instance > .monaco-editor")
        self.warnings = self.editor.locator(".squiggly-warning")
        self.errors = self.editor.locator(".squiggly-error")
        self.tab = page.locator(".editor-group-container.active .tab.active")
        self.status = page.locator('[id="qdqlint.qdqlint.status"]')
        self.position = page.locator('[id="status.editor.selection"]')
        self.output = page.locator(".part.panel .view-lines")
        self.report = page.frame_locator("iframe.webview[src*='extensionId=qdqlint']").frame_locator(
            "#active-frame"
        )
        self.report_tab = page.locator(".tab", has_text="Report: ")
        self.choices = page.locator(".quick-input-list .monaco-list-row:visible")
        self._input = page.locator(".quick-input-widget input[type=text]")
        page.locator(".part.statusbar").wait_for()

    def open(self, name):
        """`name` may start with folders."""
        opened = self.editor.and_(self.page.locator(f'[data-uri$="/{name}"]'))

        def attempt():
            self._pick("Control+P", name, self._matches(*PurePosixPath(name).parts))
            opened.wait_for(timeout=_ATTEMPT_MS)

        self._retry(attempt)
        self.editor.locator(".view-line").first.wait_for()

    def command(self, title):
        self._pick("F1", f">{title}", self._matches(title))

    def choose(self, label):
        self.choices.filter(has_text=label).first.click()

    def answer(self, text):
        self._input.fill(text)
        self._input.press("Enter")

    def go_to_line(self, number):
        self._pick("Control+P", f":{number}", self.choices.filter(has_text=f"line {number}"))

    def replace_line(self, number, text):
        self.go_to_line(number)
        self.page.keyboard.press("Shift+End")
        self.page.keyboard.insert_text(text)

    def save(self):
        self.command("File: Save All")
        self.page.locator(".tab.dirty").first.wait_for(state="detached")

    def reload(self):
        with self.page.expect_event("load"):
            self.command("Developer: Reload Window")
        self.page.locator(".part.statusbar").wait_for()

    def message(self, text):
        return self.page.locator(".notifications-toasts .notification-list-item", has_text=text).first

    def step(self, title, button, until=None):
        """Opens a step of the walkthrough, and clicks its button, until the element `until` shows."""
        step = self.page.locator(".getting-started-step", has_text=title).first

        def attempt():
            step.locator(".step-title").click(timeout=_ATTEMPT_MS)
            step.get_by_role("button", name=button).click(timeout=_ATTEMPT_MS)
            if until:
                until.wait_for(timeout=_ATTEMPT_MS)

        self._retry(attempt)
        return step

    def trust_folder(self):
        self.command("Workspaces: Manage Workspace Trust")
        dialog = self.page.locator(".monaco-modal-editor-block")
        dialog.get_by_role("button", name=re.compile(r"^Trust\b")).first.click()
        dialog.get_by_text("You trust this folder").wait_for()
        dialog.locator(".codicon-close:visible").first.click()

    def line(self, text):
        # Spaces are drawn as no-break spaces.
        pattern = re.compile(r"\s".join(map(re.escape, text.split(" "))))
        return self.editor.locator(".view-line", has_text=pattern).first

    def lens(self, text):
        return self.editor.locator(".codelens-decoration a", has_text=text).first

    def click_lens(self, text, until):
        """Clicks until the element `until` shows: a lens that is drawn anew loses the click."""

        def attempt():
            # During a run, a second click would start it again.
            if not (until.is_visible() or self.status.locator(".codicon-sync").is_visible()):
                self.lens(text).click(timeout=_ATTEMPT_MS)
            until.wait_for(timeout=_ATTEMPT_MS)

        self._retry(attempt)

    def hover(self, target, text):
        """Rests the mouse on `target`, until a hover shows `text`."""
        hover = self.editor.locator(".monaco-hover:visible", has_text=text)

        def attempt():
            self.page.mouse.move(0, 0)
            target.hover(force=True, timeout=_ATTEMPT_MS)
            hover.wait_for(timeout=_ATTEMPT_MS)

        self._retry(attempt)
        return hover

    def quick_fix(self, target, title):
        """Opens the menu at `target`, until it offers `title` as a fix that can be applied."""
        menu = self.page.locator(".action-widget")
        row = menu.locator(".monaco-list-row.action:not(.option-disabled)", has_text=title).first

        def attempt():
            self.page.keyboard.press("Escape")
            self.click(target)
            self.page.keyboard.press("Control+.")
            row.wait_for(timeout=_ATTEMPT_MS)

        self._retry(attempt)
        return row

    def click(self, target):
        """Also reaches what lies under a transparent layer: a squiggle, or a menu that just opened."""
        target.hover(force=True, position={"x": 4, "y": 4})
        target.click(force=True)

    def _matches(self, *labels):
        """For a moment after the typing, the list still has its earlier rows. Those have no highlight."""
        rows = self.choices.filter(has=self.page.locator(".highlight"))
        for label in labels:
            rows = rows.filter(has_text=label)
        return rows

    def _pick(self, key, text, rows):
        row = rows.first

        def attempt():
            if self._input.is_visible():
                # An open list keeps its rows: it would never show a command or a file that came later.
                self.page.keyboard.press("Escape")
            # A click takes the keys back from a webview.
            self.page.locator(".part.titlebar").click(position={"x": 100, "y": 10}, timeout=_ATTEMPT_MS)
            self.page.keyboard.press(key)
            self._input.fill(text, timeout=_ATTEMPT_MS)
            row.wait_for(timeout=_ATTEMPT_MS)
            row.click(timeout=4 * _ATTEMPT_MS)  # A webview that loads may take the focus, and close the list.

        self._retry(attempt)

    def _retry(self, attempt):
        """VS Code drops input that comes before it is ready, and closes a popup when its content changes."""
        deadline = time.monotonic() + PATIENCE_S
        while True:
            try:
                return attempt()
            except PlaywrightTimeoutError:
                if time.monotonic() > deadline:
                    raise
