"""A candidate of a layer that shares its scale must give what its edit gives under plain torch."""

import pytest

from qdqlint.fixes.builder import EditBuilder
from qdqlint.fixes.writing import edits_for
from tests.fixes.test_measured_fixes import view_of
from tests.flows import fx_scripts

PRINT_PART = """
want, got = want[:, {part}], got[:, {part}]
print(f"output SQNR {{20 * torch.log10(want.norm() / (want - got).norm()):.2f}} dB")
"""
CALLED_TWICE = """
class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 6, 1, bias=False)

    def forward(self, x):
        return self.conv(x * 50), self.conv(x)

model = Twice().eval()
quantized = convert_fx(calibrated(model, QConfigMapping().set_global(MIN_MAX)))
want, got = (torch.cat([y for x in images for y in each(x)]) for each in (model, quantized))
"""


def assert_as_edited(project, view, name, key, part, tolerance_db):
    layer = view.diagnosis.layer(0, name)
    fix = view.diagnosis.estimators[0].swap(layer, layer.candidate(key)).fix
    (edit,) = edits_for(fix, view.report, EditBuilder(view.source, view.move), None)
    project.write(edit.path, edit.after + PRINT_PART.format(part=part))
    project.analyze(measures=["propagated"])  # The script prints the figure, so no more is needed.
    project.write(edit.path, edit.before)
    assert layer.candidate(key).local_sqnr_db == pytest.approx(project.printed_sqnr(), abs=tolerance_db)


def test_the_inputs_of_a_cat(project):
    view = view_of(project.copy("boxes_and_scores").analyze())
    assert_as_edited(project, view, "scores", "min-max", "4:", 0.1)
    assert_as_edited(project, view, "boxes", "percentile", ":4", 0.1)
    # An edit of the cat alone would change nothing: the observer is that of its first input.
    cat = view.diagnosis.layer(0, "cat")
    swap = view.diagnosis.estimators[0].swap(cat, cat.candidate("percentile"))
    assert set(swap.fix.layers) == {"boxes", "scores", "cat"}
    assert swap.sqnr_db(view.report.conversions[0]) == pytest.approx(project.printed_sqnr(), abs=1)


def test_a_module_that_fx_converts_once_for_two_calls(project):
    view = view_of(fx_scripts.analyze(project, CALLED_TWICE))
    assert_as_edited(project, view, "conv", "histogram", ":", 0.5)
    assert view.diagnosis.layer(0, "conv").candidate("per-channel").local_sqnr_db < 1
