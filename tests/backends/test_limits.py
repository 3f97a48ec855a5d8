"""The configs that are reported before any lowering, held against real ones."""

import pytest

from qdqlint.report.backend_limits import limits_of
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.workers import RunCallbacks
from tests.project import diagnostics_of
from tests.worker.scripts import analyze, runs_of, told

LOWERING = """
import dataclasses
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
from torchao.quantization import pt2e
from torchao.quantization.pt2e._affine_quantization import AffineQuantizedMinMaxObserver

def runs_on_xnnpack(quantized, x):
    try:
        program = torch.export.export(quantized, (x,))
        edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()])
        nodes = edge.exported_program().graph.nodes
        calls = [str(node.target) for node in nodes if node.op == "call_function"]
        Runtime.get().load_program(edge.to_executorch().buffer).load_method("forward").execute([x])
    except (AssertionError, RuntimeError, ValueError):
        return False
    return all("delegate" in each or "getitem" in each for each in calls)

def activations(base=config(True), **changes):
    spec = dataclasses.replace(base.input_activation, **changes)
    return dataclasses.replace(base, input_activation=spec, output_activation=spec)

def groups(size, base):
    observer = AffineQuantizedMinMaxObserver.with_args(
        target_dtype=torch.int8, mapping_type=pt2e.MappingType.SYMMETRIC, granularity=pt2e.PerGroup(size)
    )
    weight = dataclasses.replace(base.weight, observer_or_fake_quant_ctr=observer, qscheme=None)
    return dataclasses.replace(base, weight=weight)

def prepared_with(layer, shape, how):
    global x
    x = torch.randn(shape)
    return calibrated(nn.Sequential(layer), [x], XNNPACKQuantizer().set_global(how))

four = dict(weight_qmin=-8, weight_qmax=7)
image, rows = (1, 4, 8, 8), (2, 64)
"""
ATTEMPT = "tell(runs_on_xnnpack(convert_pt2e(prepared_with({})), x))\n"
CONV, LINEAR = "nn.Conv2d(4, 8, 3), image", "nn.Linear(64, 8), rows"
MAIN = {f"{CONV}, config(True, **four)": False, f"{LINEAR}, config(True, **four)": True}
OTHERS = {
    "nn.Conv2d(4, 8, 1), image, config(True, **four)": False,
    "nn.Conv1d(4, 8, 3), image[:3], config(True, **four)": False,
    "nn.ConvTranspose2d(4, 8, 3), image, config(True, **four)": False,
    f"{CONV}, config(True, is_dynamic=True, **four)": False,
    f"{CONV}, config(**four)": True,
    f"{CONV}, config(True, weight_qmin=-7, weight_qmax=7)": True,
    f"{LINEAR}, config(True, is_dynamic=True, **four)": True,
    f"{LINEAR}, config(is_dynamic=True)": False,
    f"{LINEAR}, groups(32, config(True, is_dynamic=True, **four))": True,
    f"{LINEAR}, groups(16, config(True, is_dynamic=True, **four))": False,
    f"{LINEAR}, groups(32, config(True, is_dynamic=True))": False,
    f"{LINEAR}, groups(32, config(True, **four))": False,
    f"{LINEAR}, activations(observer_or_fake_quant_ctr=pt2e.PlaceholderObserver, dtype=torch.float32)": False,
    f"{LINEAR}, activations(dtype=torch.uint8, quant_min=0, quant_max=255)": False,
    f"{LINEAR}, activations(dtype=torch.int16, quant_min=-32767, quant_max=32767, "
    "observer_or_fake_quant_ctr=pt2e.MinMaxObserver)": False,
}
MIXED = """
model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 1), nn.Flatten(), {head}).eval()
x = torch.randn(4, 3, 6, 6)
quantizer = XNNPACKQuantizer()
quantizer.set_global(config(is_per_channel=True, weight_qmin=-8, weight_qmax=7))
prepared = prepare_pt2e(torch.export.export(model, (x,)).module(), quantizer)
prepared(x)
quantized = convert_pt2e(prepared)
"""


@pytest.mark.parametrize(
    "configs", [MAIN, pytest.param(OTHERS, marks=pytest.mark.system)], ids=["main", "others"]
)
def test_a_limit_is_foreseen_exactly_where_the_real_lowering_fails(project, configs):
    runs = runs_of(project, LOWERING + "".join(map(ATTEMPT.format, configs)))
    assert dict(zip(configs, told(project.output), strict=True)) == configs
    assert dict(zip(configs, (not limits_of(run) for run in runs), strict=True)) == configs


@pytest.mark.parametrize(
    ("head", "layers", "dtypes"),
    [
        pytest.param("", "all layers", ["int8", "int8"], marks=pytest.mark.system),
        ("nn.Linear(128, 4)", "0 and 2", ["int8", "int8", "int4"]),
    ],
)
def test_the_fix_for_four_bit_convolutions_keeps_every_layer_quantized_and_lowers(
    project, head, layers, dtypes
):
    session = analyze(project, MIXED.format(head=head))
    view = DiagnosisView(Diagnosis(session.record.report, session.settings), on_disk)
    (found,) = (each for each in view.diagnostics if each.code == "not-delegated")
    assert (found.severity, found.layers) == ("warning", ["0", "2"])

    offers = Offers(session, view)
    offers.measure(offers.for_diagnostic(found), RunCallbacks())
    (offer,) = offers.for_diagnostic(found)
    assert offer.title.startswith(f"Use int8 per-channel weights for {layers} (output ")
    assert offer.title.endswith("lets XNNPACK lower the model)")

    (edit,) = offer.edits
    project.write("quantize.py", f"{edit.after}{LOWERING}tell(runs_on_xnnpack(quantized, x))\n")
    fixed = project.analyze()
    assert told(project.output) == [True]
    assert [each.weight_qparams.dtype for each in fixed.record.report.conversions[0].layers] == dtypes
    assert "not-delegated" not in [each.code for each in diagnostics_of(fixed)]
