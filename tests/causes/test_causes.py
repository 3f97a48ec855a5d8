"""Each finding and cause on a real script, and its fix against what the edited script prints."""

import platform
import re
from pathlib import Path

import pytest

from qdqlint.page.verdict import verdict_of
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.workers import RunCallbacks
from tests.project import diagnostics_of, report_of
from tests.worker.scripts import text_at

SCRIPTS = Path(__file__).with_name("scripts")
on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86 kernels saturate")

EAGER = """
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as tq

torch.manual_seed(0)
images = lambda: F.interpolate(torch.rand(8, 3, 4, 4), size=16, mode="bilinear")
batches = used = [images() for _ in range(4)]
model = nn.Sequential(tq.QuantStub(), nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 4, 3), tq.DeQuantStub())
{setup}
model.eval()
model.qconfig = tq.get_default_qconfig(torch.backends.quantized.engine)
prepared = tq.prepare(model)
for batch in batches:
    prepared(batch)
quantized = tq.convert(prepared)
want, got = (torch.cat([each(batch) for batch in used]) for each in (model, quantized))
print(f"output SQNR {{20 * torch.log10(want.norm() / (want - got).norm()):.2f}} dB")
"""


def script(name):
    return (SCRIPTS / f"{name}.py").read_text(encoding="utf-8")


def eager_on_avx2(setup):
    limit = script("kernel_saturation").partition("import torch")[0]
    return limit + EAGER.format(setup=setup)


def analyze(project, text):
    project.write("quantize.py", text)
    session = project.analyze()
    failure = report_of(session).failure
    assert failure is None, f"{failure.message}\n{failure.traceback}"
    return session


def serious(session):
    return [each.findings[0] for each in diagnostics_of(session) if each.severity in ("warning", "error")]


def has_its_own_headline(project, session):
    return report_of(session).conversions[0].output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)


def mended(project, session, finding, action=""):
    """Applies the first such offer and checks its promise. Returns its action and what the script prints."""
    offers = Offers(session, DiagnosisView(Diagnosis(report_of(session), session.settings), on_disk))
    offers.measure(
        [x for x in offers.for_finding(finding) if x.action.startswith(action)][:1], RunCallbacks()
    )
    best = next(each for each in offers.for_finding(finding) if each.measured)
    after = analyze(project, best.edits[0].after)
    assert best.measured.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    assert finding.code not in [each.code for each in serious(after)]
    return best.action, project.printed_sqnr()


def test_unnormalized_calibration(project):
    session = analyze(project, script("unnormalized_calibration"))
    finding = serious(session)[0]
    assert has_its_own_headline(project, session)
    mismatch = report_of(session).conversions[0].calibration.mismatch
    assert mismatch.used_sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    assert finding.code == "calibration-mismatch"
    assert "# expect" in text_at(finding.location)
    assert mended(project, session, finding)[1] == pytest.approx(33.91, abs=1.5)


@pytest.mark.parametrize(
    ("used", "is_reported"),
    [
        ("images() * 255", True),
        ("images() - 0.5", True),
        ("images()", False),
        ("images() / 2 + 0.25", False),  # It differs, but does no harm.
        ("torch.randn(8, 3, 16, 16)", False),  # As for timing the model.
    ],
)
def test_only_data_that_is_unlike_and_does_harm_is_a_mismatch(project, used, is_reported):
    session = analyze(project, EAGER.format(setup=f"used = [{used} for _ in range(2)]"))
    assert ("calibration-mismatch" in [each.code for each in serious(session)]) == is_reported


def test_an_overflow_is_reported_alone_on_its_layer(project):
    session = analyze(project, script("half_overflow"))
    project.check_markers(session)
    (finding,) = serious(session)
    assert (finding.severity, finding.cause.kind) == ("error", "overflow")
    assert report_of(session).conversions[0].output.sqnr_db < 0
    action, decibels = mended(project, session, finding)
    assert action.startswith("Keep a")
    assert decibels > 0  # The outliers of `b` remain.


def test_an_unfused_norm_is_fused(project):
    session = analyze(project, script("unfused_batch_norm"))
    finding = serious(session)[0]
    assert has_its_own_headline(project, session)
    assert (finding.layer, finding.cause.kind) == ("1", "unfused-norm")
    assert mended(project, session, finding) == ("Fuse the batch norm into 1", pytest.approx(30.69, abs=0.5))


@on_x86
@pytest.mark.system
def test_saturation_under_fx(project):
    session = analyze(project, script("kernel_saturation"))
    finding = serious(session)[0]
    assert has_its_own_headline(project, session)
    assert finding.cause.kind == "kernel-saturation"
    assert mended(project, session, finding)[1] == pytest.approx(38.70, abs=0.5)


@on_x86
@pytest.mark.system
def test_saturation_in_eager_mode(project):
    setup = "torch.backends.quantized.engine = 'onednn'\n"
    setup += "for i in (1, 3): model[i].weight.data.uniform_(0.045, 0.05)"
    session = analyze(project, eager_on_avx2(setup))
    before, finding = project.printed_sqnr(), serious(session)[0]
    assert finding.cause.kind == "kernel-saturation"
    assert mended(project, session, finding)[1] > before + 10


@on_x86
@pytest.mark.system
def test_a_kernel_that_is_as_wrong_on_seven_bits_does_not_saturate(project):
    """x86's transposed convolution is wrong where it changes the number of channels."""
    setup = "torch.backends.quantized.engine = 'x86'\nmodel[3] = nn.ConvTranspose2d(16, 8, 2, 2)\n"
    setup += "model[3].qconfig = model[2].qconfig = model[1].qconfig = tq.default_qconfig._replace("
    setup += "activation=tq.MinMaxObserver)"
    session = analyze(project, eager_on_avx2(setup))
    assert project.printed_sqnr() < 5
    assert (serious(session)[0].layer, serious(session)[0].cause.kind) == ("3", "kernel-mismatch")
    # The weight that torch unpacks is garbled too, and says nothing of what rounding costs.
    assert report_of(session).conversions[0].layers[-1].simulated_sqnr_db > 25


WRONG_KERNEL = """
import copy
import torch
from torch import nn
from torch.ao import quantization as tq
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function

torch.manual_seed(0)
usual_engine, torch.backends.quantized.engine = torch.backends.quantized.engine, "qnnpack"
x = nn.functional.interpolate(torch.randn(16, 8, 3, 3), size=8, mode="bilinear") * 2 + 1
model = nn.Sequential(tq.QuantStub(), nn.Conv2d(8, 8, 3), nn.{layer}, nn.Conv2d(8, 8, 1), tq.DeQuantStub())
want = model.eval()(x)
{prepare}
prepared(x)
quantized = {convert}(prepared)
print(f"output SQNR {{20 * torch.log10(want.norm() / (want - quantized(x)).norm()):.2f}} dB")
torch.backends.quantized.engine = usual_engine
"""
FLOWS = {
    "tq.convert": "model.qconfig = tq.default_qconfig\nprepared = tq.prepare(model)",
    "convert_fx": 'mapping = tq.get_default_qconfig_mapping("qnnpack")\n'
    "prepared = prepare_fx(model, mapping, (x,))",
}


@pytest.mark.parametrize("convert", FLOWS)
@pytest.mark.parametrize(
    "layer",
    [
        "AvgPool2d(3, 2, 1, count_include_pad=False)",
        pytest.param("PReLU()", marks=pytest.mark.system),
        pytest.param("InstanceNorm2d(8, affine=True, track_running_stats=True)", marks=pytest.mark.system),
    ],
)
def test_a_wrong_kernel_is_named_and_kept_in_float(project, convert, layer):
    """The pool is right on the engine that the script goes on to."""
    session = analyze(project, WRONG_KERNEL.format(layer=layer, prepare=FLOWS[convert], convert=convert))
    (finding,), before = serious(session), project.printed_sqnr()
    assert has_its_own_headline(project, session)
    assert (finding.layer, finding.cause.kind) == ("2", "kernel-mismatch")
    action = "Keep 2 and 3 in float" if convert == "convert_fx" else "Keep 2 in float"
    assert before < 16 < 26 < mended(project, session, finding, action)[1]


@pytest.mark.parametrize(
    ("convert", "layer", "found"),
    [
        ("tq.convert", "ReLU6(inplace=True)", ("2", "kernel-mismatch")),
        ("convert_fx", "ReLU6()", ("2", "kernel-mismatch")),
        ("convert_fx", "Calling(lambda x: torch.add(x, x.sigmoid(), alpha=9))", ("2.add", "kernel-mismatch")),
        ("tq.convert", "Calling(nn.functional.relu6)", (None, "unexplained-error")),
    ],
)
def test_an_op_that_is_wrong_only_in_the_quantized_model_is_found(project, convert, layer, found):
    """QNNPACK's clamp ignores that a convolution puts channels last, and lowering drops `alpha`."""
    text = WRONG_KERNEL.format(layer=layer, prepare=FLOWS[convert], convert=convert)
    session = analyze(project, text.replace("nn.Calling", "Calling"))
    assert has_its_own_headline(project, session)
    assert project.printed_sqnr() < 15
    assert [(each.layer, each.cause.kind) for each in serious(session)] == [found]
    verdict = verdict_of(report_of(session).conversions[0], serious(session), 20)
    assert (found[0] or "at 3 or just ahead of it") in verdict.heading


TWO_HEADS = """
import torch
from torch import nn
from torch.ao.quantization import get_default_qconfig_mapping
from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.large, self.first, self.last = (nn.Conv2d(8, 8, 1, bias=False) for _ in range(3))
        self.slope = nn.PReLU()
        self.last.weight.data /= 100

    def forward(self, x):
        return self.large(x), self.last(self.slope(self.first(x)))

torch.manual_seed(0)
x = nn.functional.interpolate(torch.randn(16, 8, 3, 3), size=8, mode="bilinear")
prepared = prepare_fx(Net().eval(), get_default_qconfig_mapping(torch.backends.quantized.engine), (x,))
prepared(x)
convert_fx(prepared)
"""


def test_a_wrong_kernel_is_blamed_for_the_output_that_it_wipes_out(project):
    (conversion,) = report_of(analyze(project, TWO_HEADS)).conversions
    assert conversion.output.sqnr_db > 25
    assert [layer.fqn for layer in conversion.layers if layer.wipes] == ["slope"]


@pytest.mark.parametrize("receiver", ["prepared", "model"])
def test_a_late_qconfig_is_moved(project, receiver):
    session = analyze(
        project, script("qconfig_after_prepare").replace("prepared.qconfig", f"{receiver}.qconfig")
    )
    project.check_markers(session)
    assert mended(project, session, serious(session)[0])[1] == pytest.approx(29.56, abs=0.1)


def test_a_late_entry_of_a_mapping_is_moved(project):
    text = re.sub(r".*(ONEDNN|quantized\.engine).*\n", "", script("kernel_saturation"))
    text = text.replace('get_default_qconfig_mapping("onednn")', "mapping")
    text = text.replace("prepared = ", "mapping = get_default_qconfig_mapping()\nprepared = ")
    late = 'mapping.set_module_name("4", None)  # expect: unused-override\n'
    session = analyze(project, text.replace("quantized = ", f"{late}quantized = "))
    project.check_markers(session)
    before = project.printed_sqnr()
    assert mended(project, session, serious(session)[0])[1] > before


def test_an_add_whose_inputs_have_their_own_scales(project):
    (finding,) = serious(analyze(project, script("add_with_own_scales")))
    assert finding.cause.kind == "activation-channels"
    assert finding.cause.text.startswith("index 0 along dimension 1")


def test_a_module_that_is_called_twice_shares_its_observer(project):
    setup = """
class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant, self.dequant = tq.QuantStub(), tq.DeQuantStub()

    def forward(self, x):
        return self.dequant(self.quant(x * 50)) / 50 + self.dequant(self.quant(x))

model = Twice()
"""
    finding = serious(analyze(project, EAGER.format(setup=setup)))[0]
    assert (finding.layer, finding.cause.kind) == ("quant", "shared-observer")
    assert "called 2 times" in finding.cause.text


def test_quantizing_one_of_two_tied_layers_changes_both(project):
    text = """
        import torch
        from torch import nn
        from torchao.quantization import IntxWeightOnlyConfig, quantize_

        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
        model[1].weight = model[0].weight
        x = torch.randn(16, 32)
        want = model(x)
        quantize_(model, IntxWeightOnlyConfig(torch.int3), filter_fn=lambda _, name: name == "0")
        model[1].weight = model[0].weight
        print(f"output SQNR {20 * torch.log10(want.norm() / (want - model(x)).norm()):.2f} dB")
    """
    session = analyze(project, text)
    assert has_its_own_headline(project, session)
    findings = [each for diagnostic in diagnostics_of(session) for each in diagnostic.findings]
    assert [each.layer for each in findings if each.cause and each.cause.kind == "tied-weight"] == ["1"]


def test_a_quantizer_that_is_configured_too_late(project):
    text = script("unnormalized_calibration").replace("normalize(images(8))", "images(8)")
    text = text.replace("  # expect: calibration-mismatch", "")
    late = 'quantizer.set_module_name("5", get_symmetric_quantization_config())  # expect: unused-override\n'
    project.check_markers(analyze(project, text.replace("quantized = ", f"{late}quantized = ")))
