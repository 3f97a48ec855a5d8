"""Joins the template, the styles, the scripts and a report's data."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources
from string import Template

from qdqlint.page.content import content_of
from qdqlint.page.subject import Subject
from qdqlint.report.gc_pause import gc_paused

_LIBRARIES = ("chart.js-4.6.3.min.js", "chartjs-plugin-zoom-3.0.2.min.js")
_STYLES = ("base", "answer", "overview", "layers")
_SCRIPTS = (
    *("wording", "elements", "editor", "view_state", "charts", "summary", "banners", "findings", "diff"),
    *("plan", "answer", "change", "curve", "plans", "impact", "blocks", "profile", "zoom", "table"),
    *("tensors", "layer", "lowerings", "main"),
)
"""They share one scope, in this order."""


@gc_paused()
def render(subject: Subject) -> str:
    """The same subject gives the same text, so an editor can tell when it need not load the page again."""
    style = "\n".join(_read(f"styles/{name}.css") for name in _STYLES)
    notices = f"/*\n{_read('vendor/THIRD-PARTY-NOTICES.txt')}*/"
    scripts = [
        "\n".join([notices, *(_read(f"vendor/{name}") for name in _LIBRARIES)]),
        "\n".join(['"use strict";', *(_read(f"scripts/{name}.js") for name in _SCRIPTS)]),
    ]
    policy = (
        "default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; "
        f"style-src {_hash(style)}; script-src {' '.join(map(_hash, scripts))}"
    )
    # The user's text enters the page here alone, and without a `<` it cannot end its element.
    data = json.dumps(content_of(subject), separators=(",", ":"), allow_nan=False)
    return Template(_read("template.html")).substitute(
        policy=policy,
        style=style,
        data=data.replace("<", "\\u003c"),
        scripts="\n".join(f"<script>{script}</script>" for script in scripts),
    )


def _read(name: str) -> str:
    return resources.files("qdqlint.page").joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
