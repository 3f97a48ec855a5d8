"""A library that qdqlint does not know, added as docs/adding-a-flow.md says."""

import subprocess
import sys
from pathlib import Path

import pytest

from qdqlint.fixes.dialects.registry import DIALECTS
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.workers import RunCallbacks
from tests.project import diagnostics_of, printed_sqnr, report_of


def test_a_new_library_is_measured_diagnosed_and_fixed(project, monkeypatch):
    for name in ("squeeze.py", "adapter.py", "quantize.py"):
        project.write(name, Path(__file__).with_name(name).read_text(encoding="utf-8"))
    monkeypatch.setitem(DIALECTS, "squeeze", "tests.toy_library.dialect")
    session = project.analyze()
    report, before = report_of(session), project.printed_sqnr()
    assert report.conversions[0].output.sqnr_db == pytest.approx(before, abs=0.1)
    project.check_markers(session)

    offers = Offers(session, DiagnosisView(Diagnosis(report, session.settings), on_disk))
    findings = {each.code: each.findings[0] for each in diagnostics_of(session)}
    (rename,) = offers.for_finding(findings["unused-override"])
    script = (project.root / "quantize.py").read_text(encoding="utf-8")
    assert rename.edits[0].after == script.replace('"steem"', '"stem"')

    offers.measure(offers.for_finding(findings["low-sqnr"]), RunCallbacks())
    best = offers.for_finding(findings["low-sqnr"])[0]
    assert best.edits[0].after == script.replace('{"body_*"', '{"body_out": "int8-row", "body_*"')
    project.write("quantize.py", best.edits[0].after)
    project.replace("quantize.py", "import adapter", "")
    after = printed_sqnr(
        subprocess.check_output([sys.executable, "quantize.py"], cwd=project.root, text=True)
    )
    assert best.measured.sqnr_db == pytest.approx(after, abs=0.1)
    assert after > before + 10
