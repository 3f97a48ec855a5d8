"""The rules other than `low-sqnr`, on real scripts."""

import pytest

from tests.project import diagnostics_of, report_of
from tests.worker.scripts import analyze, text_at, told


def findings(session, code):
    return [finding for each in diagnostics_of(session) if each.code == code for finding in each.findings]


def test_missing_qconfig_says_why(project):
    session = analyze(
        project,
        """
        convs, images = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 1)), noise(2, 3, 4, 4)
        quantize(mlp(), noise(4, 8), XNNPACKQuantizer().set_module_name("0", config()))
        quantize(convs, images, xnnpack().set_module_name("2", config(is_per_channel=True)))
        quantize(convs, images, xnnpack(is_dynamic=True, is_per_channel=True))
        quantize(mlp(), noise(4, 8), inductor().set_module_name_qconfig("2", None))
        quantize(mlp(), noise(4, 8), xnnpack().set_filter_function(lambda node: node.name != "linear_1"))
        """,
    )
    reasons = {
        (each.conversion_index, each.layer): each.cause.text for each in findings(session, "missing-qconfig")
    }
    assert sorted(reasons) == [(0, "2"), (1, "2"), (2, "0")]
    assert "no global config" in reasons[0, "2"]
    assert "rules by name" in reasons[1, "2"]
    assert "dynamically" in reasons[2, "0"]


def test_unused_override_kinds_and_no_false_ones(project):
    session = analyze(
        project,
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.encoder, self.head, self.gate = mlp(), nn.Linear(8, 8), nn.Tanh()

            def forward(self, x):
                return self.head(self.gate(self.encoder(x)))

        fine, default = config(is_per_channel=True), x86.get_default_x86_inductor_quantization_config
        first = xnnpack()
        first.set_module_name("encoder", fine)
        first.set_module_name("encoder.2", config())  # expect: unused-override
        first.set_module_name("haed", fine)  # expect: unused-override
        first.set_module_name("gate", fine)  # expect: unused-override
        first.set_module_type(nn.Conv2d, fine)  # expect: unused-override
        first.set_module_name("head", config())  # expect: unused-override
        first.set_module_name("head", fine)
        second = inductor()
        second.set_module_name_qconfig("encoder.0", None)
        second.set_module_name_qconfig("gate", None)
        second.set_module_name_qconfig("head", default(is_dynamic=True))  # expect: unused-override
        third = xnnpack().set_module_type(nn.Linear, fine)
        fourth = xnnpack().set_operator_type(torch.ops.aten.linear.default, fine)
        fifth = inductor().set_function_type_qconfig(F.linear, default(reduce_range=True))
        for quantizer in (first, second, third, fourth, fifth):
            quantize(Net(), noise(4, 8), quantizer)
        """,
    )
    project.check_markers(session)
    found = {(each.conversion_index, each.quoted): each for each in findings(session, "unused-override")}
    assert 'overridden by the one for "encoder"' in found[0, "encoder.2"].message
    assert found[0, "haed"].suggestion == "head"
    assert "no layer that can be quantized" in found[0, "gate"].message
    assert 'overridden by the one for "head"' in found[0, "head"].message
    assert "mixes dynamic and static" in found[1, "head"].cause.text


def test_calibration_faults_and_weaknesses(project):
    session = analyze(
        project,
        """
        from torchao.quantization.pt2e import MinMaxObserver
        import dataclasses

        batch, ramp = torch.randn(8, 8), torch.linspace(0, 1, 64).reshape(8, 8) ** 3
        convert_pt2e(prepare_pt2e(torch.export.export(mlp(), (batch,)).module(), xnnpack()))
        quantize(mlp(), [torch.zeros(8, 8), torch.ones(8, 8)])
        spec = dataclasses.replace(config().input_activation, observer_or_fake_quant_ctr=MinMaxObserver)
        min_max = dataclasses.replace(config(), input_activation=spec, output_activation=spec)
        infinite = batch.index_fill(0, torch.tensor(0), torch.inf)
        quantize(nn.Sequential(nn.Linear(8, 8)).requires_grad_(False).apply(
            lambda each: [weight.abs_() for weight in each.parameters()]
        ), [infinite], XNNPACKQuantizer().set_global(min_max))
        quantize(mlp(), noise(8, 8))
        quantize(mlp(), [torch.rand(8, 8)])
        quantize(mlp(), [ramp[:1]])
        quantize(mlp(), [ramp])
        """,
    )
    bad = {each.conversion_index: each.cause.kind for each in findings(session, "bad-calibration")}
    assert bad == {0: "no-data", 1: "constant", 2: "not-finite"}
    weak = {
        each.conversion_index: each.message.partition(",")[0]
        for each in findings(session, "weak-calibration")
    }
    noise = "calibration used random noise"
    assert weak == {3: noise, 4: noise, 5: "calibration used a single sample"}


def test_unshadowable_kinds(project):
    session = analyze(
        project,
        """
        @torch.library.custom_op("own::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return 2 * x

        double.register_fake(lambda x: torch.empty_like(x))

        class Net(nn.Module):
            def __init__(self, middle):
                super().__init__()
                self.a, self.b, self.middle = nn.Linear(8, 8), nn.Linear(8, 8), middle
                self.register_buffer("seen", torch.zeros(8))

            def forward(self, x):
                return self.b(self.middle(self, self.a(x)))

        def remember(net, y):
            net.seen.copy_(y.detach().amax(0))
            return torch.maximum(y, net.seen - 1)

        with torch.no_grad():
            check(Net(lambda net, y: torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))), noise(4, 8))
            check(Net(lambda net, y: double(y)), noise(4, 8))
            check(Net(remember), noise(4, 8))
            quantize(Net(lambda net, y: F.dropout(y, training=True)), noise(4, 8))
            quantize(Net(lambda net, y: y[y[:, 0] > -0.5]), noise(16, 8))
            quantize(Net(lambda net, y: torch.cat([y + y, y * y])), noise(4, 8))
        """,
    )
    kinds = sorted((each.conversion_index, each.cause.kind) for each in findings(session, "unshadowable-op"))
    assert kinds == list(enumerate(["control-flow", "opaque", "stateful", "random", "data-dependent-shape"]))
    conversions = session.record.report.conversions
    assert [each.output.sqnr_db for each in conversions[:3]] == pytest.approx(told(project.output), abs=0.1)
    assert all(each.layers_by_name()[name].local_sqnr_db > 20 for each in conversions for name in "ab")
    project.check_markers(session)


@pytest.mark.parametrize(
    ("script", "helper", "line", "words"),
    [
        (
            "import helper\nhelper.f()",
            "import json\ndef f():\n  json.loads('')",
            "json.loads('')",
            "JSONDecode",
        ),
        ("import helper", "x = 1\ndef f(:\n  pass", "def f(:", "SyntaxError"),
        ("import sys\nsys.exit(3)", "", "sys.exit(3)", "exited with 3"),
        ("x = 1\ninput()", "", "input()", "no keyboard input"),
    ],
)
@pytest.mark.no_torch
def test_a_script_error_sits_on_the_deepest_user_line(project, script, helper, line, words):
    project.write("quantize.py", script)
    project.write("helper.py", helper)
    session = project.analyze()
    (diagnostic,) = diagnostics_of(session)
    assert diagnostic.code == "script-error"
    assert words in diagnostic.message
    assert text_at(report_of(session).failure.location) == line


@pytest.mark.no_torch
def test_a_script_that_never_quantizes_is_pointed_to_compare(project):
    project.write("quantize.py", "x = 1\ny = 2")
    (diagnostic,) = diagnostics_of(project.analyze())
    assert (diagnostic.code, diagnostic.line) == ("script-error", 1)
    assert "qdqlint.compare" in diagnostic.message
