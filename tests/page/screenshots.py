"""Takes the pictures of docs/report.md: `python -m tests.page.screenshots report.html`."""

import io
import sys
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from tests.editors.tools import ROOT, program
from tests.page.browser import EDITOR

SCENES = {"answer": ("header", "#plans-section"), "blocks": ("#blocks-section", "#blocks-section")}
"""The first and the last part of each picture."""
_WIDTH, _MARGIN = 1140, 8


def main(report):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium"))
        for theme in ("light", "dark"):
            viewport = {"width": _WIDTH, "height": 2400}
            page = browser.new_page(viewport=viewport, color_scheme=theme, device_scale_factor=1.5)
            page.add_init_script(EDITOR)
            page.goto(report.resolve().as_uri())
            for name, parts in SCENES.items():
                save(page, *parts, ROOT / "docs" / "images" / f"page-{name}-{theme}.png")


def save(page, first, last, file):
    top, box = page.locator(first).bounding_box()["y"] - _MARGIN, page.locator(last).bounding_box()
    clip = {"x": 0, "y": top, "width": _WIDTH, "height": box["y"] + box["height"] + _MARGIN - top}
    picture = Image.open(io.BytesIO(page.screenshot(clip=clip))).convert("RGB")
    picture.quantize(method=Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(file, optimize=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
