"""Every package that we redistribute comes with its licence."""

import re
import zipfile

import pytest

from qdqlint.page.render import render
from qdqlint.page.subject import Subject
from qdqlint.report import Report
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.settings import Settings
from tests.editors.tools import ROOT, extension

_BANNER = re.compile(r"/\*!\s+\* (\S+) v(\d\S+)")


def assert_has_notices(text, packages):
    for name, version in packages:
        notice = re.search(rf"^{re.escape(name)} {version}\n\n(.*?)(^---$|\Z)", text, re.M | re.S)
        assert notice, f"{name} has no notice"
        assert re.search(r"Permission is hereby|Permission to use|Apache License|PYTHON SOFTWARE", notice[1])


def test_the_report_holds_the_licence_of_each_library_in_it(tmp_path):
    report = Report(str(tmp_path / "quantize.py"))
    page = render(Subject(DiagnosisView(Diagnosis(report, Settings()), on_disk)))
    libraries = _BANNER.findall(page)
    assert {"Chart.js", "@kurkle/color", "chartjs-plugin-zoom"} <= dict(libraries).keys()
    assert_has_notices(page, libraries)


@pytest.mark.editors
def test_the_vsix_holds_our_licence_and_that_of_each_package_in_it():
    with zipfile.ZipFile(extension()) as vsix:
        files = {name.removeprefix("extension/"): vsix.read(name) for name in vsix.namelist()}
    assert files["LICENSE.txt"] == (ROOT / "LICENSE").read_bytes()

    # esbuild names the source of each part of the bundle in a comment.
    client = files["dist/extension.js"].decode()
    npm = set(re.findall(r"^// .*node_modules/((?:@[^/]+/)?[^/]+)/", client, re.M))
    python = re.findall(r"^bundled/libs/([^/]+)-([^/-]+)\.dist-info/METADATA$", "\n".join(files), re.M)
    page = [
        each for name in files if name.endswith(".min.js") for each in _BANNER.findall(files[name].decode())
    ]
    assert "vscode-languageclient" in npm
    assert "pygls" in dict(python)
    assert "Chart.js" in dict(page)
    packages = [*((name, r"\S+") for name in npm), *python, *page]
    assert_has_notices(files["THIRD-PARTY-NOTICES.txt"].decode(), packages)
