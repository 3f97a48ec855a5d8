"""Eager mode. The scripts print figures from plain torch, and the report is held against those."""

import re
import textwrap

import pytest

from qdqlint.fixes import writing
from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.effects import unmet_promise
from qdqlint.rules.fix_types import SetConfig
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.workers import RunCallbacks
from tests.project import diagnostics_of, report_of
from tests.worker.scripts import text_at, told

PRELUDE = """\
import copy, json, torch
import torch.ao.quantization as tq
from torch import nn
from torch.ao.nn.quantized import FloatFunctional

torch.manual_seed(0)

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.quant = tq.QuantStub()
        self.conv = nn.Conv2d(3, 8, 3, padding=1)
        self.bn = nn.BatchNorm2d(8)
        self.relu = nn.ReLU(inplace=True)
        self.mix = nn.Conv2d(8, 8, 1)
        self.skip = FloatFunctional()
        self.head = nn.Linear(8 * 16, 8)
        self.dequant = tq.DeQuantStub()

    def forward(self, x):
        x = self.relu(self.bn(self.conv(self.quant(x))))
        x = self.skip.add(x, self.mix(x))
        return self.dequant(self.head(x.flatten(1)))

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(4, 16)
        self.lstm = nn.LSTM(16, 16, num_layers=2, batch_first=True)
        self.out = nn.Linear(16, 8)

    def forward(self, x):
        return self.out(self.lstm(self.embed(x.flatten(1, 2)).relu())[1][0][-1])

batches = [torch.randn(8, 3, 4, 4) for _ in range(2)]

def fused():
    return tq.fuse_modules(Net().eval(), ["conv", "bn", "relu"])

def calibrate(model):
    return torch.cat([model(batch) for batch in batches]).detach()

def sqnr(want, got):
    return (20 * torch.log10(want.norm() / (want - got).norm())).item()

def tell(value):
    print("oracle", json.dumps(value))

def show(model, quantized):
    print(f"output SQNR {sqnr(calibrate(model), calibrate(quantized)):.2f} dB")

"""
STATIC = """
prepared = tq.prepare(model)
calibrate(prepared)
quantized = tq.convert(prepared)
show(model, quantized)
"""
DEAD_FILTER = """
model = fused()
model.conv[0].weight.data[0] *= 60
model.conv[0].bias.data[0] = -1e3
model.qconfig = tq.default_qconfig
"""
DEAD_ROW = """
model = Tagger().eval()
model.embed.weight.data[0] *= 200
model.embed.bias.data[0] = -1e4
model.lstm.weight_ih_l0.data *= 4
"""


def analyze(project, *parts, **settings):
    project.write("quantize.py", PRELUDE + "".join(map(textwrap.dedent, parts)))
    return project.analyze(**settings)


def runs_of(session):
    report = report_of(session)
    assert report.failure is None, f"{report.failure.message}\n{report.failure.traceback}"
    return report.conversions


def serious(session):
    return [each for each in diagnostics_of(session) if each.severity in ("warning", "error")]


def apply(project, edits):
    for edit in edits:
        project.write(edit.path, edit.after)
    return project.analyze()


def spelled(session, fix):
    return writing.edits_for(fix, report_of(session), EditBuilder(on_disk, lambda location: location), None)


def test_a_healthy_model_has_the_figures_of_its_kernels(project):
    oracle = """
        x, q = torch.cat(batches), quantized
        on = lambda value, made: torch.quantize_per_tensor(value, made.scale, made.zero_point, torch.quint8)
        a = model.conv(x)
        b = model.mix(a)
        tell(sqnr(b, q.mix(on(a, q.conv)).dequantize()))
        tell(sqnr(a + b, q.skip.add(on(a, q.conv), on(b, q.mix)).dequantize()))
        tell(sqnr(b, q.mix(q.conv(q.quant(x))).dequantize()))
        tell(sqnr(model.conv[0].weight, q.conv.weight().dequantize()))
    """
    session = analyze(project, "model = fused()\nmodel.qconfig = tq.get_default_qconfig()", STATIC, oracle)
    (run,) = runs_of(session)
    layers = run.layers_by_name()
    conv, mix, skip = layers["conv"], layers["mix"], layers["skip"]

    assert serious(session) == []
    assert list(layers) == ["quant", "conv", "mix", "skip", "head"]
    assert run.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.01)
    figures = [mix.local_sqnr_db, skip.local_sqnr_db, mix.propagated_sqnr_db, conv.weight_sqnr_db]
    assert figures == pytest.approx(told(project.output), abs=0.01)
    assert sum(layer.impact for layer in run.layers) == pytest.approx(1)
    assert (conv.fused, skip.op) == (("batch_norm", "relu"), "add")
    assert text_at(conv.definition).startswith("self.conv = ")
    assert [text_at(each) for each in skip.calls] == ["x = self.skip.add(x, self.mix(x))"]


@pytest.mark.parametrize(
    ("script", "culprit"),
    [
        (DEAD_FILTER + STATIC, "conv"),
        (DEAD_ROW + "show(model, torch.quantization.quantize_dynamic(model, {nn.Linear, nn.LSTM}))", "embed"),
    ],
    ids=["static", "dynamic"],
)
def test_each_action_for_a_planted_fault_keeps_its_promise(project, script, culprit):
    session = analyze(project, script)
    before, diagnostic = project.printed_sqnr(), serious(session)[0]
    assert (diagnostic.code, diagnostic.layers[0]) == ("low-sqnr", culprit)

    offers = Offers(session, DiagnosisView(Diagnosis(report_of(session), session.settings), on_disk))
    offers.measure(offers.for_finding(diagnostic.findings[0]), RunCallbacks())
    measured = offers.for_finding(diagnostic.findings[0])
    assert any("in float" in offer.title for offer in measured)
    for offer in measured:
        runs_of(apply(project, offer.edits))
        promised = float(re.search(r"→ (-?[\d.]+) dB", offer.title)[1])
        assert project.printed_sqnr() == pytest.approx(promised, abs=0.1), offer.title
    assert measured[0].measured.sqnr_db > before + 6


def test_swaps_add_up_and_a_second_one_replaces_the_first(project):
    session = analyze(project, DEAD_FILTER, STATIC)
    assert serious(session)[0].cause.kind == "weight-range"
    (first,) = runs_of(session)
    for key in ("histogram", "per-channel", "percentile"):
        session = apply(project, spelled(session, SetConfig(0, {"conv": (key,)})))
    conv = runs_of(session)[0].layers_by_name()["conv"]
    text = (project.root / "quantize.py").read_text()

    assert text.count('get_submodule("conv").qconfig') == text.count("activation=") == 1
    assert (conv.weight_qparams.granularity, conv.output_qparams.observer) == ("per-channel", "percentile")
    both = SetConfig(0, {"conv": ("percentile",)}, everywhere=("per-channel",))
    assert unmet_promise(both, first, runs_of(session)[0]) is None


def test_an_lstm_is_charged_through_its_last_state(project):
    session = analyze(
        project,
        """
        model = Tagger().eval()
        quantized = tq.quantize_dynamic(model)
        show(model, quantized)
        alone = copy.deepcopy(model)
        alone.lstm = quantized.lstm
        tell(sqnr(calibrate(model), calibrate(alone)))
        """,
    )
    (run,) = runs_of(session)
    lstm = run.layers_by_name()["lstm"]
    assert run.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.01)
    assert lstm.alone_sqnr_db == pytest.approx(told(project.output)[0], abs=1.5)
    assert text_at(lstm.calls[0]).startswith("return self.out(self.lstm(")
    assert lstm.candidate("float16").local_sqnr_db > lstm.local_sqnr_db + 10

    fix = SetConfig(0, {"lstm": ("float16",)}, everywhere=("per-channel",))
    assert unmet_promise(fix, run, runs_of(apply(project, spelled(session, fix)))[0]) is None


def test_calibration_that_we_did_not_see_gives_the_same_figures(project):
    script = """
        model = fused()
        model.spare = nn.Linear(2, 2)
        model.qconfig = tq.default_qconfig
        for call in (nn.Module.__call__, Net.forward):
            quantized = tq.quantize(model, lambda prepared: call(prepared, batches[0]), ())
            quantized(batches[0])
    """
    session = analyze(project, script)
    seen, unseen = runs_of(session)
    assert serious(session) == []
    assert (seen.calibration.batches, unseen.calibration.batches) == (1, 0)
    assert unseen.layers == seen.layers


def test_dead_rules_and_skipped_layers(project):
    session = analyze(
        project,
        """
        class Fancy(nn.Linear):
            pass

        model = Tagger().eval()
        model.out = Fancy(16, 8)  # expect: missing-qconfig out
        show(model, tq.quantize_dynamic(model, {nn.Linear, "lstn"}))  # expect: unused-override

        model = fused()
        model.qconfig = tq.default_qconfig
        model.bn.qconfig = tq.default_per_channel_qconfig  # expect: unused-override
        model.mix.qconfig = tq.default_qconfig  # expect: unused-override
        model.mix.qconfig = tq.default_per_channel_qconfig
        model.dequant.qconfig = tq.default_qconfig
        tq.quantize(model, calibrate, ())

        model = fused()
        for module in model.modules():
            module.qconfig = tq.default_qconfig
        tq.convert(tq.prepare(model))  # expect: bad-calibration
        """,
    )
    project.check_markers(session)
    messages = "\n".join(each.message for each in serious(session))
    assert 'did you mean "lstm"?' in messages
    assert 'the rule for "mix" is overridden' in messages


@pytest.mark.parametrize(
    ("right", "wrong", "words", "is_called"),
    [
        ("self.skip.add(x, self.mix(x))", "x + self.mix(x)", "`+` does not work on quantized", True),
        ("self.skip.add(x, self.mix(x))", "torch.add(x, self.mix(x))", "call its `add`", False),
        ("self.conv(self.quant(x))", "self.conv(x)", "conv is quantized, but gets a float tensor", False),
        ("self.head = nn.Linear(8 * 16, 8)", None, "head runs in float, but gets a quantized", True),
    ],
)
def test_a_missing_stub_or_functional_is_explained_on_its_line(project, right, wrong, words, is_called):
    script = PRELUDE.replace(right, wrong or f"{right}; self.head.qconfig = None") + DEAD_FILTER + STATIC
    project.write("quantize.py", script if is_called else script.replace("\nshow(model, quantized)", ""))
    failure = report_of(project.analyze()).failure
    assert words in failure.message
    assert (wrong or "self.head(") in text_at(failure.location)


QAT = """
model = tq.fuse_modules_qat(Net().train(), ["conv", "bn", "relu"])
model.qconfig = tq.get_default_qat_qconfig(version=0)._replace(weight=tq.default_weight_fake_quant)
tq.prepare_qat(model, inplace=True)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
for batch in batches * 3:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
quantized = tq.convert(model.eval())
assert all(torch.equal(value, state[0][name]) for name, value in model.state_dict().items())
assert torch.equal(state[1], torch.get_rng_state())
model.apply(tq.disable_observer)
tell(sqnr(calibrate(model), calibrate(quantized)))
show(model.apply(tq.disable_fake_quant), quantized)
"""


def test_qat_compares_the_converted_model_with_both_others(project):
    session = analyze(project, QAT)
    (run,) = runs_of(session)
    assert run.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.05)
    assert run.output.converted_against_fake.sqnr_db == pytest.approx(told(project.output)[0], abs=0.05)

    fix = SetConfig(0, {"conv": ("per-channel",), "mix": ("float",)})
    assert unmet_promise(fix, run, runs_of(apply(project, spelled(session, fix)))[0]) is None


BROAD_RULES = {
    "by type": """
        model = Tagger().eval()
        spec = tq.default_dynamic_qconfig
        small = tq.quantize_dynamic(model, {nn.Linear: spec, nn.LSTM: tq.float16_dynamic_qconfig})
        show(model, small)
        tell([str(each.weight().qscheme()) for each in (small.embed, small.out)])
        assert small.lstm.dtype == torch.float16
        """,
    "by type, in a variable": """
        model = Tagger().eval()
        spec = {nn.Linear: tq.default_dynamic_qconfig, nn.LSTM: tq.float16_dynamic_qconfig}
        small = tq.quantize_dynamic(model, spec)
        show(model, small)
        tell([str(each.weight().qscheme()) for each in (small.embed, small.out)])
        assert small.lstm.dtype == torch.float16
        """,
    "on a part": """
        model = nn.Sequential(fused(), nn.Linear(8, 8))
        model[0].qconfig = tq.default_qconfig
        small = tq.quantize(model, calibrate, ())
        show(model, small)
        tell([str(each.weight().qscheme()) for each in (small[0].conv, small[0].head)])
        """,
}


@pytest.mark.parametrize("name", BROAD_RULES)
def test_without_a_global_qconfig_a_new_default_changes_the_rules_that_can_take_it(project, name):
    session = analyze(project, BROAD_RULES[name])
    apply(project, spelled(session, SetConfig(0, everywhere=("per-channel",))))
    assert told(project.output)[0] == ["torch.per_channel_affine"] * 2


@pytest.mark.parametrize(
    "spec",
    [
        '{nn.Linear: tq.default_dynamic_qconfig, "out": None}',
        '{nn.Linear: tq.default_dynamic_qconfig} | {"out": None}',
    ],
)
def test_a_new_default_keeps_what_a_spec_in_a_variable_leaves_in_float(project, spec):
    script = f"""
        model = Tagger().eval()
        spec = {spec}
        small = tq.quantize_dynamic(model, spec)
        show(model, small)
        tell([str(small.embed.weight().qscheme()), type(small.out) is nn.Linear])
        """
    apply(project, spelled(analyze(project, script), SetConfig(0, everywhere=("per-channel",))))
    assert told(project.output)[0] == ["torch.per_channel_affine", True]


def test_a_model_without_a_name_gets_a_snippet(project):
    session = analyze(project, DEAD_FILTER, "tq.quantize((lambda: model)(), calibrate, ())")
    with pytest.raises(NotEditableError, match="no name") as caught:
        spelled(session, SetConfig(0, {"conv": ("per-channel",)}))
    assert 'model.get_submodule("conv").qconfig = ' in caught.value.snippet


def test_a_bag_whose_kernel_ignores_its_mode_is_not_blamed_on_rounding(project):
    session = analyze(
        project,
        """
        ids = torch.randint(50, (16, 8))
        for mode in ("mean", "sum"):
            model = nn.Sequential(nn.EmbeddingBag(50, 16, mode=mode))
            quantized = tq.quantize_dynamic(model, {nn.EmbeddingBag: tq.float_qparams_weight_only_qconfig})
            with torch.no_grad():
                tell(sqnr(model[0].weight[ids].sum(1), quantized(ids)))
        """,
    )
    assert min(told(project.output)) > 40
    assert [each.cause.kind for each in serious(session)] == ["ignored-mode"]


def test_an_observers_own_error_is_not_taken_for_a_missing_stub(project):
    observer = "tq.MinMaxObserver(qscheme=torch.per_tensor_symmetric, reduce_range=True)\n"
    project.write("quantize.py", PRELUDE + observer)
    assert "Cannot reduce range for symmetric" in report_of(project.analyze()).failure.message
