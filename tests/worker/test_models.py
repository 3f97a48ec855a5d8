"""Whatever the quantizer and the model, the output SQNR is what plain torch gives."""

import shutil
from pathlib import Path

import pytest

from tests.project import diagnostics_of
from tests.worker.scripts import analyze, told

SCRIPTS = {
    "quantizers": """
        model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 8))
        for quantizer in (xnnpack(), xnnpack(is_per_channel=True), inductor()):
            check(model, noise(4, 3, 8, 8), quantizer)
        for quantizer in (xnnpack(is_dynamic=True, is_per_channel=True), inductor(is_dynamic=True)):
            check(mlp(), noise(4, 8), quantizer)
        dynamic = XNNPACKQuantizer().set_module_name("4", config(is_dynamic=True, is_per_channel=True))
        check(model, noise(4, 3, 8, 8), ComposableQuantizer([dynamic, xnnpack()]))
        """,
    "own quantizer": """
        from torchao.quantization.pt2e import MinMaxObserver
        from torchao.quantization.pt2e.quantizer import QuantizationAnnotation, QuantizationSpec, Quantizer

        class Own(Quantizer):
            def __init__(self, bits):
                grid = (0, 2**bits - 1, torch.per_tensor_affine)
                self.spec = QuantizationSpec(torch.uint8, MinMaxObserver, *grid)

            def annotate(self, model):
                for node in model.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default):
                    specs = dict.fromkeys(node.args[:2], self.spec)
                    annotation = QuantizationAnnotation(specs, self.spec, _annotated=True)
                    node.meta["quantization_annotation"] = annotation
                return model

            def validate(self, model):
                pass

        check(mlp(), noise(4, 8), Own(8))
        check(mlp(), noise(4, 8), copy.deepcopy(Own(7)))
        """,
    "keyword and nested": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = mlp(), mlp()

            def forward(self, pair, *, extra, gain=1):
                y = self.a(pair[0]) + self.b(pair[1])
                return {"sum": y, "more": (self.b(extra["x"]) * gain, [y.relu()])}

        batches = [{"extra": {"x": torch.randn(4, 8)}, "pair": noise(4, 8), "gain": 2} for _ in range(2)]
        check(Net(), batches)
        """,
    "dynamic shapes": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = mlp(), mlp()

            def forward(self, x):
                return self.b(self.a(x).reshape(x.shape[0] * x.shape[1], 8) + x.flatten(0, 1))

        batches = [torch.randn(rows, length, 8) for rows, length in ((2, 5), (3, 7), (6, 2))]
        check(Net(), batches, dynamic_shapes=({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},))
        """,
    "shared and called twice": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.twice, self.tied = nn.Linear(8, 8), nn.Linear(8, 8)
                self.alias, self.tied.weight = self.twice, self.twice.weight

            def forward(self, x):
                return self.tied(self.alias(self.twice(self.twice(x).tanh())))

        check(Net(), noise(4, 8))
        check(Net(), noise(4, 8), inductor())
        """,
    "in place": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.a, self.b = nn.Linear(8, 8), nn.Linear(8, 8)  # expect: low-sqnr

            def forward(self, x):
                x.clamp_(-2, 2)
                y = self.a(x).tanh()
                y[:, :4].sigmoid_()
                y.view(-1)[::3].neg_()
                z = self.b(y)
                z += y
                return z.relu_()

        check(Net(), noise(4, 8))
        check(Net(), noise(4, 8), inductor())
        """,
    "copies and modes": """
        model, batches = mlp(), noise(4, 8)
        prepared = calibrated(model, batches)
        compare(model, convert_pt2e(copy.deepcopy(prepared)), batches)
        compare(model, convert_pt2e(prepared, fold_quantize=False), batches)
        for mode in (torch.no_grad, torch.inference_mode):
            prepared = calibrated(model, batches)
            with mode():
                prepared(batches[0].clone())
                compare(model, convert_pt2e(prepared), batches)
        with torch.inference_mode():
            check(mlp(), noise(4, 8))
        """,
}


def check_outputs(project, session):
    conversions = session.record.report.conversions
    assert [each.output.sqnr_db for each in conversions] == pytest.approx(told(project.output), abs=0.1)
    for conversion in conversions:
        assert sum(layer.impact or 0 for layer in conversion.layers) == pytest.approx(1)
        weighted = [layer for layer in conversion.layers if layer.weight]
        assert {bool(layer.local and layer.propagated) for layer in weighted} == {True}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_output_sqnr_is_that_of_plain_torch(project, name):
    session = analyze(project, SCRIPTS[name])
    check_outputs(project, session)
    project.check_markers(session)


def test_attention_that_a_quantizer_skips_is_reported(project):
    session = analyze(
        project,
        """
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        check(layer, noise(2, 5, 16), inductor())
        check(layer, noise(2, 5, 16), xnnpack(is_dynamic=True, is_per_channel=True))
        """,
    )
    check_outputs(project, session)
    found = (finding for each in diagnostics_of(session) for finding in each.findings)
    assert [
        (each.conversion_index, each.code, each.layer) for each in found if each.severity == "warning"
    ] == [
        (0, "missing-qconfig", "self_attn.in_proj_weight"),
        (0, "missing-qconfig", "self_attn.out_proj"),
    ]


@pytest.mark.system
def test_distilbert_on_real_text(project):
    session = analyze(
        project,
        """
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
        model = AutoModelForSequenceClassification.from_pretrained(name)
        tokenize = AutoTokenizer.from_pretrained(name)
        texts = [
            "A warm and clever film that earns every one of its tears.",
            "The plot drags, and nobody on screen seems to care.",
            "I would gladly sit through it a second time.",
            "Two hours of noise in search of an idea.",
        ]
        batch = dict(tokenize(texts, padding=True, return_tensors="pt"))
        quantized = quantize(model, [batch], inductor())
        activations = []
        for layer in model.distilbert.transformer.layer:
            layer.ffn.activation.register_forward_hook(lambda module, args, y: activations.append(y))
        compare(model, quantized, [batch])
        gelus = quantized.graph.find_nodes(op="call_function", target=torch.ops.aten.gelu.default)
        readers = [next(iter(node.users)).args[1:5] for node in gelus]
        rounded = [torch.fake_quantize_per_tensor_affine(y, *grid) for y, grid in zip(activations, readers)]
        tell(list(map(sqnr, activations, rounded)))
        """,
    )
    (conversion,), (output_db, gelu_db) = session.record.report.conversions, told(project.output)
    assert conversion.output.sqnr_db == pytest.approx(output_db, abs=0.1)
    # One static scale really does hurt some of the GELUs' outputs.
    gelu = "distilbert.transformer.layer.{}.ffn.activation.gelu"
    hurt = {gelu.format(index) for index, decibels in enumerate(gelu_db) if decibels < 20}
    assert hurt
    assert {finding.layer for each in diagnostics_of(session) for finding in each.findings} == hurt


@pytest.mark.system
def test_mobilenet_v3(project):
    session = analyze(
        project,
        """
        from skimage import data
        from torchvision.models import mobilenet_v3_small

        photographs = (data.astronaut(), data.chelsea(), data.coffee(), data.rocket())
        images = [torch.tensor(each).permute(2, 0, 1)[None] / 64 - 2 for each in photographs]
        images = torch.cat([F.adaptive_avg_pool2d(image, 64) for image in images])
        model = mobilenet_v3_small()
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm2d):
                norm.momentum = 1.0
                # With the default scale and shift, a random network is chaotic and amplifies any noise.
                nn.init.constant_(norm.weight, 0.5), nn.init.constant_(norm.bias, 1.0)
        model(images)
        check(model, [images], xnnpack(is_per_channel=True))
        """,
    )
    check_outputs(project, session)
    (conversion,) = session.record.report.conversions
    assert sum(layer.op == "conv2d" and layer.quantized for layer in conversion.layers) == 52
    assert [each for each in diagnostics_of(session) if each.severity != "hint"] == []


def test_the_resnet_example(project):
    shutil.copy(Path(__file__).parents[2] / "examples" / "resnet18" / "quantize.py", project.root)
    conversion = project.run()
    assert conversion.output.sqnr_db == pytest.approx(project.printed_sqnr(), abs=0.1)
    assert sum(layer.weight is not None for layer in conversion.layers) == 21
    assert not conversion.calibration.noise
