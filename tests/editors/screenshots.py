"""Run by scripts/screenshots."""

import io
import re
import tempfile
from pathlib import Path

from PIL import Image

from tests.editors.code_server import TRUSTING, vscode
from tests.editors.tools import ROOT, make_users_venv
from tests.project import CASES

SETTINGS = {
    "breadcrumbs.enabled": False,
    "editor.cursorBlinking": "solid",
    "editor.lineHeight": 22,
    "editor.minimap.enabled": False,
    "editor.occurrencesHighlight": "off",
    "editor.stickyScroll.enabled": False,
    "qdqlint.runOnSave": "always",
    "window.autoDetectColorScheme": True,
    "workbench.activityBar.location": "hidden",
    "workbench.layoutControl.enabled": False,
}
THEMES = {"light": "vs", "dark": "vs-dark"}


def main():
    with tempfile.TemporaryDirectory() as temporary:
        project = Path(temporary).resolve() / "project"
        make_users_venv(project / ".venv")
        for file in (CASES / "weight_range").glob("*.py"):
            (project / file.name).write_text(re.sub(r"  # expect: .*", "", file.read_text()))

        with vscode(project, Path(temporary, "home"), TRUSTING | SETTINGS, device_scale_factor=1.5) as window:
            window.open("quantize.py")
            window.command("View: Toggle Primary Side Bar Visibility")
            window.lens("Analyze with qdqlint").click()
            window.lens("Re-run").wait_for()
            for scene in (quick_fix, editor, report):
                scene(window)


def quick_fix(window):
    window.page.set_viewport_size({"width": 1040, "height": 455})
    window.open("model.py")
    for theme in themes(window):
        window.quick_fix(window.warnings, "Keep blocks.1.expand in float (output")
        save(window, f"quick-fix-{theme}")
        window.page.keyboard.press("Escape")


def editor(window):
    window.page.set_viewport_size({"width": 1040, "height": 675})
    for theme in themes(window):
        window.hover(window.warnings, "propagated")
        save(window, f"editor-{theme}")


def report(window):
    window.page.set_viewport_size({"width": 1500, "height": 920})
    window.open("quantize.py")
    window.lens("layers quantized").click()
    for theme in themes(window):
        window.report.locator(f"body.vscode-{theme} #answer button.apply").wait_for()
        save(window, f"report-{theme}")


def themes(window):
    for theme, css_class in THEMES.items():
        window.page.emulate_media(color_scheme=theme)
        window.page.locator(f".monaco-workbench.{css_class}").wait_for()
        yield theme


def save(window, name):
    """Waits until nothing moves any more, and leaves out the title bar."""
    page, top = window.page, window.page.locator(".part.editor").bounding_box()["y"]
    clip = {
        "x": 0,
        "y": top,
        "width": page.viewport_size["width"],
        "height": page.viewport_size["height"] - top,
    }
    before, now = None, page.screenshot(clip=clip)
    while now != before:
        page.wait_for_timeout(1000)
        before, now = now, page.screenshot(clip=clip)
    picture = Image.open(io.BytesIO(now)).convert("RGB")
    picture = picture.quantize(method=Image.Quantize.FASTOCTREE, dither=Image.Dither.NONE)
    picture.save(ROOT / "docs" / "images" / f"{name}.png", optimize=True)


if __name__ == "__main__":
    main()
