"""Scripts with one planted fault each, which print their own output SQNR."""

import pytest

from tests.project import CASES, diagnostics_of, report_of

CAUSES = {
    "weight_range": "weight-range",
    "decoy": "weight-range",
    "dead_row": "weight-range",
    "boxes_and_scores": "mixed-ranges",
}


@pytest.mark.recorded
@pytest.mark.parametrize("case", sorted(path.name for path in CASES.iterdir()))
def test_a_case_gets_its_diagnostics_and_its_own_sqnr(project, case):
    session = project.copy(case).analyze()
    project.check_markers(session)

    (run,) = report_of(session).conversions
    tolerance_db = 1.0 if case == "unshadowable" else 0.1  # That script draws its own noise.
    assert run.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=tolerance_db)

    diagnostics = diagnostics_of(session)
    assert ("weak-calibration" in [each.code for each in diagnostics]) == (case != "uncalibrated")
    if case in CAUSES:
        assert diagnostics[0].cause.kind == CAUSES[case]
