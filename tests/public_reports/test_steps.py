"""Scripts after public bug reports, in which a step around the rounding does the damage."""

import shutil
from pathlib import Path

import pytest

from tests.history.scripts import analyze, changes
from tests.project import diagnostics_of, report_of

LOWERS = pytest.mark.system


def copied(project, name):
    shutil.copy(Path(__file__).parent / name / "quantize.py", project.root)
    return project


def errors(project):
    """The report, and each error as its code, the text of its line and its cause."""
    session = project.analyze()
    report = report_of(session)
    assert report.failure is None, report.failure
    lines = report.sources[session.target.script].split("\n")
    found = (each for each in diagnostics_of(session) if each.severity == "error")
    return report, [(x.code, lines[x.line - 1], x.cause and x.cause.kind) for x in found]


@pytest.mark.parametrize(
    ("name", "code", "call"),
    [
        ("attention_batch_first", "model-changed", "prepare("),  # pytorch/pytorch#67651
        ("reload_loses_elu_scale", "model-changed", "load_state_dict("),  # pytorch/pytorch#120708
        ("shared_conv_own_norms", "model-changed", "prepare_pt2e("),  # pytorch/ao#2795
        ("qat_fake_quant_left_off", "stage-mismatch", "convert("),  # pytorch/ao#2138
        # pytorch/executorch#6886
        pytest.param("float_program_lowered", "stage-mismatch", "to_edge_transform_and_lower(", marks=LOWERS),
    ],
)
def test_the_faulty_step_is_reported_on_its_line(project, name, code, call):
    _, found = errors(copied(project, name))
    assert [each for each in found if each[0] == code and call in each[1]], found


def test_a_buffer_that_convert_has_made_a_constant_is_found(project):
    """pytorch/ao#4138"""
    # As many calls as are compared, so that the script measures the same.
    copied(project, "state_frozen_by_convert").replace("quantize.py", "frames(32)", "frames(8)")
    report, found = errors(project)
    (conversion,) = report.conversions
    assert found == [("model-changed", "quantized = convert_pt2e(prepared)", "state")]
    assert conversion.history.change.names == ("summary",)
    assert conversion.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)

    project.replace("quantize.py", "summary.lerp_(x, 0.3)", "summary.copy_(self.summary.lerp(x, 0.3))")
    report, found = errors(project)
    assert found == []
    assert report.conversions[0].output.sqnr_db > 30


STATES = """
    class Stream(nn.Module):
        def __init__(self, update):
            super().__init__()
            self.now, self.past, self.older = (nn.Linear(12, 12) for _ in range(3))
            self.register_buffer("last", torch.zeros(16, 12))
            self.register_buffer("level", torch.zeros(16, 12))
            self.update, self.calls = update, 0

        def forward(self, x):
            y = self.now(x) + self.past(self.last) + self.older(self.level)
            self.last.copy_(x)
            self.calls += 1
            return self.update(self, x, y)

    def adding_up(self, x, y):  # It leaves the calibrated range, which is rounding's damage.
        self.level.copy_(self.level + x)
        return y

    def in_place(self, x, y):
        self.level.lerp_(x, 0.5)
        return y

    def counting(self, x, y):
        return y * self.calls

    pt2e(Stream(adding_up).eval())
    dropped = fx(Stream(adding_up).eval())
    print("repeats itself:", torch.equal(dropped(unseen[0]), dropped(unseen[0])))
    pt2e(Stream(in_place).eval())
    fx(Stream(counting).eval())
"""


def test_only_the_state_that_is_lost_is_named_on_the_step_that_loses_it(project):
    session = analyze(project, STATES)
    conversions = report_of(session).conversions
    assert [note for each in conversions for note in each.notes if "not checked" in note] == []
    assert "repeats itself: True" in project.output
    histories = [each.history for each in conversions]
    assert [x.change and (x.steps[x.change.step].call, x.change.names) for x in histories] == [
        None,
        ("convert_fx", ("last", "level")),
        ("convert_pt2e", ("level",)),
        ("prepare_fx", ("calls",)),
    ]
    assert {kind for _, kind, _ in changes(session)} == {"state"}


@pytest.mark.parametrize(
    ("old", "new", "is_noted"),
    [
        ("", "", True),
        ("quantized = build()", "quantized, spare = __import__('copy').deepcopy(model), build()", False),
        ("print(f", "quantize_(model, Int8WeightOnlyConfig())\nprint(f", False),
        ("quantized = build()", "model(batches[0]).sum().backward()\nquantized = build()", False),
    ],
    ids=["as reported", "a float copy", "quantized later", "trained"],
)
def test_a_baseline_with_other_weights_is_noted(project, old, new, is_noted):
    """pytorch/ao#1335"""
    report, found = errors(copied(project, "baseline_has_other_weights").replace("quantize.py", old, new))
    notes = [note for each in report.conversions for note in each.notes if "other weights" in note]
    assert found == []
    assert [note.split()[0] for note in notes] == ["`model`"] * is_noted


def test_a_copy_is_no_other_baseline_where_the_float_weights_lie_on_disk(project):
    copied(project, "baseline_has_other_weights").replace("quantize.py", "64", "8192")
    project.replace("quantize.py", "quantized = build()", "import copy\nquantized = copy.deepcopy(model)")
    assert project.run().notes == ()


@LOWERS
def test_an_input_that_the_runtime_misreads_is_reported_on_its_call(project):
    """pytorch/executorch#21837"""
    right = "right = method.execute([batches[0].contiguous()])[0].clone()\n"
    oracle = "want, got = right, method.execute([batches[0]])[0]\n"
    copied(project, "channels_last_at_runtime").replace("quantize.py", "with torch", f"{right}with torch")
    report, found = errors(project.replace("quantize.py", "print(f", f"{oracle}print(f"))
    ((code, line, kind),) = found
    assert (code, kind) == ("stage-mismatch", "memory-layout")
    assert "got = torch.cat([method.execute" in line
    assert report.lowerings[0].misread_input.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.05)
