import platform

import pytest

from qdqlint.fixes.builder import EditBuilder, NotEditableError
from qdqlint.fixes.effects import unmet_promise
from qdqlint.fixes.writing import edits_for
from qdqlint.rules.fix_types import SetConfig
from qdqlint.session.diagnostics.diagnosis import Diagnosis
from qdqlint.session.diagnostics.view import DiagnosisView
from qdqlint.session.disk import on_disk
from qdqlint.session.fixing.offers import Offers
from qdqlint.session.workers import RunCallbacks
from tests.flows.fx_scripts import analyze
from tests.project import report_of

FAULTY = """
class Faulty(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 16, 1)  # expect: low-sqnr first
        self.act = nn.ReLU()
        self.last = nn.Conv2d(16, 16, 1, bias=False)

    def forward(self, x):
        return self.last(self.act(self.first(x)))

model, batches = Faulty().eval(), [x.abs() for x in images]
model.first.weight.data[0] = -60
mapping = QConfigMapping().set_global(MIN_MAX)
quantized = convert_fx(calibrated(model, mapping, batches))
print(f"output SQNR {sqnr(model, quantized, batches):.2f} dB")
"""


def view_of(session):
    return DiagnosisView(Diagnosis(report_of(session), session.settings), on_disk)


def edited(session, fix):
    view = view_of(session)
    (edit,) = edits_for(fix, view.report, EditBuilder(view.source, view.move), None)
    return edit.after


def apply(project, session, fix):
    project.write("quantize.py", text := edited(session, fix))
    session = project.analyze()
    assert report_of(session).failure is None, project.output
    return session, text


@pytest.mark.parametrize(
    "rules",
    [
        "QConfigMapping().set_object_type(nn.Conv2d, MIN_MAX).set_object_type(nn.ReLU, MIN_MAX)",
        '{"object_type": [(nn.Conv2d, MIN_MAX), (nn.ReLU, MIN_MAX)]}',
    ],
)
def test_without_a_global_qconfig_a_new_default_changes_every_rule_by_type(project, rules):
    script = FAULTY.replace("mapping = QConfigMapping().set_global(MIN_MAX)", f"rules = {rules}")
    direct = "prepared = prepare_fx(copy.deepcopy(model), rules, (batches[0],))\n[*map(prepared, batches)]\n"
    script = script.replace("calibrated(model, mapping, batches)", "prepared")
    session = analyze(project, script.replace("quantized = ", f"{direct}quantized = "))
    before = project.printed_sqnr()

    session, text = apply(project, session, SetConfig(0, {"last": ("histogram",)}, ("per-channel",)))

    first, last = report_of(session).conversions[0].layers[-2:]
    assert "set_global" not in text
    assert (first.fused, last.output_qparams.observer) == (("relu",), "histogram")
    assert [each.weight_qparams.granularity for each in (first, last)] == ["per-channel"] * 2
    assert project.printed_sqnr() > before + 10


def test_a_new_default_leaves_the_rule_for_embeddings(project):
    session = analyze(
        project,
        """
        model, batches = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32)), torch.randint(50, (2, 8))
        model[1].weight.data[0] *= 40
        mapping = QConfigMapping().set_object_type(nn.Embedding, tq.float_qparams_weight_only_qconfig)
        mapping.set_object_type(nn.Linear, tq.default_dynamic_qconfig)
        quantized = convert_fx(calibrated(model, mapping, batches))
        print(f"output SQNR {sqnr(model, quantized, batches):.2f} dB, {quantized.get_submodule('0')}")
        """,
    )
    before = project.printed_sqnr()

    apply(project, session, SetConfig(0, {}, ("per-channel",)))

    assert "QuantizedEmbedding" in project.output.splitlines()[-1]
    assert project.printed_sqnr() > before + 3


DYNAMIC = """
model, batches = nn.Sequential(nn.Linear(32, 32)), torch.randn(2, 8, 32)
mapping = QConfigMapping().set_global(tq.default_dynamic_qconfig)
quantized = convert_fx(calibrated(model, mapping, batches))
print(f"output SQNR {sqnr(model, quantized, batches):.2f} dB")
"""


def test_qnnpack_is_offered_no_fp16_weights(project):
    (layer,) = report_of(analyze(project, DYNAMIC)).conversions[0].layers
    assert [each.key for each in layer.candidates] == ["per-channel", "float"]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only FBGEMM has fp16 kernels")
def test_fp16_weights_count_as_what_was_promised(project):
    session = analyze(project, f'torch.backends.quantized.engine = "x86"{DYNAMIC}')
    (before,), fix = report_of(session).conversions, SetConfig(0, {"0": ("float16",)})

    (after,) = report_of(apply(project, session, fix)[0]).conversions

    assert project.printed_sqnr() > 65
    assert unmet_promise(fix, before, after) is None
    assert unmet_promise(fix, before, before) == "0 does not get fp16 weights"


def test_an_action_on_a_planted_fault_keeps_its_promise(project):
    session = analyze(project, FAULTY)
    project.check_markers(session)
    before, offers = project.printed_sqnr(), Offers(session, view_of(session))
    layer = report_of(session).conversions[0].layers_by_name()["first"]
    own = [each for each in offers.for_layer(0, layer) if list(each.fix.layers) == ["first"]]
    offers.measure([each for each in own if not each.fix.everywhere][:1], RunCallbacks())
    best = next(offer for offer in offers.for_layer(0, layer) if offer.measured)
    assert best.fix.layers == {"first": ("per-channel",)}

    session, text = apply(project, session, best.fix)
    assert 'mapping.set_module_name("first", MIN_MAX._replace(weight=default_per_channel_weight' in text
    assert project.printed_sqnr() == pytest.approx(best.measured.sqnr_db, abs=0.05)
    assert project.printed_sqnr() > before + 15

    again = edited(session, SetConfig(0, {"first": ("float",)}))
    assert again.count("set_module_name(") == 1
    assert 'mapping.set_module_name("first", None)' in again


@pytest.mark.parametrize(
    "mapping",
    ['get_default_qconfig_mapping("qnnpack").set_global(MIN_MAX)', '{"": MIN_MAX}'],
    ids=["inline", "dict"],
)
def test_each_swap_reaches_its_layer_and_no_other(project, mapping):
    session = analyze(
        project,
        f"""
        prepared = prepare_fx(Net().eval(), {mapping}, (images[0],))
        prepared(images[0])
        convert_fx(prepared)
        from torch.ao.ns.fx.qconfig_multi_mapping import QConfigMultiMapping
        QConfigMultiMapping().set_global([tq.get_default_qconfig("x86")])
        """,
    )
    swaps = {
        "stem": ("percentile", "symmetric"),
        "add": ("float",),
        "mix": ("multi:1",),
        "head": ("dynamic",),
    }
    session, _ = apply(project, session, SetConfig(0, swaps))
    project.check_markers(session)
    layers = report_of(session).conversions[0].layers_by_name()
    assert (layers["stem"].output_qparams.observer, layers["stem"].output_qparams.symmetric) == (
        "percentile",
        True,
    )
    assert not layers["add"].quantized
    assert layers["mix"].weight_qparams.label == "int8 per-channel"
    assert layers["mix"].output_qparams.observer == "histogram"
    assert layers["head"].input_qparams[0].dynamic
    assert (layers["body"].weight_qparams.label, layers["body"].output_qparams.observer) == (
        "int8",
        "min-max",
    )


def test_a_mapping_out_of_reach_gets_a_snippet(project):
    session = analyze(
        project,
        """
        import functools
        prepared = functools.partial(prepare_fx, Net().eval(), {"": MIN_MAX})((images[0],))
        prepared(images[0])
        convert_fx(prepared)
        """,
    )
    with pytest.raises(NotEditableError) as raised:
        edited(session, SetConfig(0, {"head": ("float",)}))
    assert raised.value.snippet == 'qconfig_mapping.set_module_name("head", None)'
