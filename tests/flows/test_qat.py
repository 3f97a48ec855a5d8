import subprocess
import sys

import pytest

from tests.flows.fx_scripts import analyze
from tests.project import diagnostics_of, report_of
from tests.worker.scripts import told

FLOWS = {
    "fx": """
def prepare(model):
    return prepare_qat_fx(model, tq.get_default_qat_qconfig_mapping("qnnpack"), (images[0],))

convert, evaluating = convert_fx, nn.Module.eval
""",
    "pt2e": """
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
from torchao.quantization.pt2e import move_exported_model_to_eval as evaluating
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e as convert, prepare_qat_pt2e

def prepare(model):
    model.norm = nn.Identity()  # To fold a batch norm, torchao exports dozens of patterns.
    config = xnnpack.get_symmetric_quantization_config(is_qat=True)
    exported = torch.export.export(model, (images[0],)).module()
    return prepare_qat_pt2e(exported, xnnpack.XNNPACKQuantizer().set_global(config))
""",
}
TRAINING = """
def switched(model, *methods):
    for module in model.modules():
        for method in methods if hasattr(module, "fake_quant_enabled") else ():
            getattr(module, method)()
    return model

def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x in images * 3:
        optimizer.zero_grad()
        model(x).sub(1).square().mean().backward()
        optimizer.step()

def at_rest(model, *methods):
    return switched(evaluating(copy.deepcopy(model)), "disable_observer", *methods)

prepared = prepare(Net().train())
train(prepared)
fake, plain = at_rest(prepared), at_rest(prepared, "disable_fake_quant")
converted = evaluating(convert(copy.deepcopy(prepared)))
tell([sqnr(plain, converted), sqnr(plain, fake), sqnr(fake, converted)])

train(prepared)
tell([torch.rand(1).item(), sum(value.double().sum().item() for value in prepared.state_dict().values())])

switched(prepared, "disable_observer", "disable_fake_quant")
dict(prepared.named_parameters())["head.weight"].data *= 8
convert(prepared)  # the stale conversion
"""


@pytest.mark.parametrize("flow", FLOWS)
def test_the_three_stages_of_qat(project, flow):
    session = analyze(project, FLOWS[flow] + TRAINING)
    healthy, stale = report_of(session).conversions
    (converted, fake, mismatch), _ = told(project.output)
    assert healthy.output.sqnr_db == pytest.approx(converted, abs=0.1)
    assert healthy.output.fake_against_float.sqnr_db == pytest.approx(fake, abs=0.1)
    assert min(healthy.output.converted_against_fake.sqnr_db, 60) == pytest.approx(min(mismatch, 60), abs=0.1)
    assert not any(layer.obstacle for layer in healthy.layers)
    # A plain observer in the place of a fake quantizer would train the model without quantization.
    keys = {each.key for layer in healthy.layers for each in layer.candidates}
    assert keys & {"per-channel", "min-max", "histogram", "percentile"} == {"per-channel"}

    (found,) = (each for each in diagnostics_of(session) if each.code == "stage-mismatch")
    assert (found.line, found.severity) == (stale.location.line, "error")
    assert found.cause.kind == "fake-quantization-off"


def test_analysis_does_not_change_what_training_sees(project):
    analyze(project, FLOWS["fx"] + TRAINING)
    plain = subprocess.run(
        [sys.executable, "quantize.py"], cwd=project.root, capture_output=True, text=True, check=True
    )
    assert told(project.output)[1] == pytest.approx(told(plain.stdout)[1], rel=1e-6)
