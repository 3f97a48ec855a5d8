"""Float weights on disk. The scripts print what plain torch measures, and what Linux says of their memory."""

import re

import pytest

from tests.flows.test_torchao import LANGUAGE, agrees_with_the_script, analyze, messages
from tests.project import report_of

HELPERS = """
import contextlib, os

def spilled_mb():
    files = {}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            status = os.stat(f"/proc/self/fd/{number}")
            files[status.st_ino] = status.st_size * (status.st_nlink == 0)
    return sum(files.values()) / 2**20

def stack(count, width):
    return nn.Sequential(*(each for _ in range(count) for each in (nn.Linear(width, width), nn.Tanh())))

def decibels(want, got):
    return 20 * torch.log10(want.double().norm() / (want.double() - got.double()).norm()).item()
"""
SMALL = """
reference, x = stack(3, 256), torch.randn(8, 256)
model = copy.deepcopy(reference)
quantize_(model, Int8WeightOnlyConfig())
show(reference(x), model(x))
print("spilled", spilled_mb())
"""


def figures(project, name):
    return [float(each) for each in re.findall(rf"^{name} (\S+)", project.output, re.MULTILINE)]


@pytest.mark.system
def test_no_step_holds_the_float_model(project):
    project.write(
        "peak.py",
        """
        def status_mb(name):
            return next(int(line.split()[1]) for line in open("/proc/self/status") if name in line) / 1024

        def loss(want, got):  # Runs for each candidate, which is the last step.
            print("peak", status_mb("VmHWM"))
            return 0
        """,
    )
    session = analyze(
        project,
        HELPERS,
        """
        from peak import status_mb
        from torch.multiprocessing.reductions import StorageWeakRef

        model = stack(36, 1024)
        storages = {name: StorageWeakRef(each.weight.untyped_storage()) for name, each in
                    list(model.named_children())[::2]}

        def chosen(module, name):
            if name == "70":
                print("freed", sum(each.expired() for each in storages.values()))
            return name in storages

        quantize_(model, Int8WeightOnlyConfig(), chosen)
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        print("start", status_mb("VmRSS"))
        with torch.no_grad():
            model(torch.randn(48, 1024))
        """,
        loss="peak.py:loss",
    )
    layers = report_of(session).conversions[0].layers
    assert len(layers) == 36
    assert all(layer.impact is not None and len(layer.candidates) > 1 for layer in layers)
    assert figures(project, "freed") == [35]
    float_mb = 36 * 4
    assert figures(project, "peak")[-1] - figures(project, "start")[0] < float_mb


def test_half_precision_and_later_casts_agree_with_plain_torch(project):
    session = analyze(
        project,
        HELPERS,
        """
        bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
        int4 = IntxWeightOnlyConfig(torch.int4, PerGroup(32))
        dynamic = Int8DynamicActivationInt8WeightConfig()
        cases = (bf16, bf16, int4), (fp16, fp16, int4), (bf16, bf16, dynamic), (fp32, bf16, int4)
        for first, later, config in cases:
            reference, x = stack(2, 256).to(first), torch.randn(48, 256).to(later)
            model = copy.deepcopy(reference)
            quantize_(model, config)
            reference.to(later), model.to(later)
            show(reference(x).double(), model(x).double())
            print("local", decibels(reference[0](x), model[0].forward(x)))
            print("weight", decibels(reference[0].weight, model[0].weight.dequantize()))
            print("alone", decibels(reference(x), reference[1:](model[0].forward(x))))
        print("spilled", spilled_mb())
        """,
    )
    assert agrees_with_the_script(project, session)
    assert figures(project, "spilled")[0] >= 1.25
    firsts = [run.layers[0] for run in report_of(session).conversions]
    assert [layer.local_sqnr_db for layer in firsts] == pytest.approx(figures(project, "local"), abs=0.01)
    assert [layer.weight_sqnr_db for layer in firsts] == pytest.approx(figures(project, "weight"), abs=0.01)
    assert [layer.alone_sqnr_db for layer in firsts] == pytest.approx(figures(project, "alone"), abs=0.7)


def test_the_quick_backward_pass_gives_torchs_gradients(project):
    analyze(
        project,
        HELPERS,
        """
        from qdqlint.worker.flows.in_place.linear_kernels import QuickLinears
        quantize_(reference, Int8WeightOnlyConfig())
        for dtype in torch.bfloat16, torch.float16:
            layers = nn.Linear(600, 500), nn.ReLU(inplace=True), nn.Linear(500, 7, bias=False)
            model, x = nn.Sequential(*layers).to(dtype), torch.randn(2, 3, 600).to(dtype).requires_grad_()
            want = model(x)
            with QuickLinears():
                got = model(x)
            assert got.equal(want) and got.grad_fn.name() != want.grad_fn.name()
            print("gradient", decibels(*(torch.autograd.grad(y, x, want)[0] for y in (want, got))))
        """,
    )
    bf16, fp16 = figures(project, "gradient")
    assert bf16 > 45
    assert fp16 > 60


def test_a_vocabulary_taken_in_blocks_agrees_with_the_whole(project):
    session = analyze(
        project,
        HELPERS,
        """
        from torchao.quantization import Float8WeightOnlyConfig, MappingType
        reference = nn.Sequential(nn.Embedding(33_000, 64), nn.Linear(64, 33_000))
        reference[0].weight.data[-1] *= 9
        reference[1].weight = reference[0].weight
        tokens = torch.arange(48)

        def quantized(config):
            model = copy.deepcopy(reference)
            quantize_(model, config)
            return model

        for config in Int8WeightOnlyConfig(), Float8WeightOnlyConfig(), IntxWeightOnlyConfig(torch.int4):
            with torch.inference_mode(not isinstance(config, Float8WeightOnlyConfig)):
                model = quantized(config)
                print("weight", decibels(reference[1].weight, model[1].weight.dequantize()))
        with torch.no_grad():
            model(tokens)
            other = quantized(IntxWeightOnlyConfig(torch.int4, mapping_type=MappingType.ASYMMETRIC))
            print("candidate", decibels(reference(tokens), other.forward(tokens)))
            print("scale", other[1].weight.scale.min().item(), end="\\nscale ")
            print(other[1].weight.scale.max().item())
        """,
    )
    runs = report_of(session).conversions
    called = next(run for run in runs if run.inputs.batches)
    assert len(runs) == 4
    weights = [run.layers[1].weight_sqnr_db for run in runs]
    assert [pytest.approx(each, abs=0.001) in weights for each in figures(project, "weight")] == [True] * 3
    assert "tied to that of 1" in called.layers[0].left_in_float
    assert messages(session, "missing-qconfig")
    candidate = next(each for each in called.layers[1].candidates if each.key == "asymmetric-weights")
    assert [candidate.local_sqnr_db] == pytest.approx(figures(project, "candidate"), abs=0.001)
    assert [candidate.weight.scale_min, candidate.weight.scale] == figures(project, "scale")
    assert (candidate.weight.symmetric, candidate.weight_bytes) == (False, 33_000 * (64 / 2 + 4 + 1 / 2))


def test_from_pretrained_spills_what_it_quantizes(project):
    session = analyze(
        project,
        HELPERS,
        LANGUAGE,
        """
        import tempfile
        sizes.update(hidden_size=256, intermediate_size=256)
        reference = LlamaForCausalLM(LlamaConfig(**sizes)).eval()
        with tempfile.TemporaryDirectory() as folder:
            reference.save_pretrained(folder)
            before = spilled_mb()
            config = TorchAoConfig(IntxWeightOnlyConfig(torch.int4))
            model = LlamaForCausalLM.from_pretrained(folder, quantization_config=config)
            print("spilled", spilled_mb() - before)
        with torch.inference_mode():
            show(reference(tokens).logits, model(tokens).logits)
        """,
    )
    assert agrees_with_the_script(project, session)
    assert figures(project, "spilled") == pytest.approx([7 / 4], abs=0.01)


def test_a_metric_can_treat_the_float_model_as_any_other(project):
    project.write(
        "metric.py",
        """
        import copy, io, torch

        def metric(model):
            x = torch.ones(2, 256)
            file = io.BytesIO()
            torch.save(model.state_dict(), file)
            file.seek(0)
            saved = torch.load(file)["0.weight"]
            with torch.inference_mode():
                total = model(x).sum() + copy.deepcopy(model)(x).sum()
            total = total + torch.nn.functional.linear(x, saved).sum()
            with torch.autocast("cpu"):
                return (total + model(x).sum()).item()
        """,
    )
    script = SMALL + "from metric import metric\nprint('metric', metric(reference))\n"
    (run,) = report_of(analyze(project, HELPERS, script, metric="metric.py:metric")).conversions
    assert [run.output.float_metric] == pytest.approx(figures(project, "metric"))


def test_the_spill_is_no_file_of_the_scripts(project):
    project.write("scratch/kept.txt", "")
    session = analyze(
        project, HELPERS, "import tempfile\ntempfile.tempdir = os.path.abspath('scratch')", SMALL
    )
    assert figures(project, "spilled")[0] >= 0.75
    assert not any("scratch" in path for path in session.record.metadata.writes.paths)
    assert not any("scratch" in path for path in session.record.metadata.files)
    assert [each.name for each in (project.root / "scratch").iterdir()] == ["kept.txt"]


def test_without_room_on_disk_the_figures_hold_and_a_note_says_why(project):
    limit = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (400 << 10, 400 << 10))  # Ends in the second weight.
        """
    session = analyze(project, HELPERS, limit, SMALL.replace("(3, 256)", "(5, 256)"))
    assert agrees_with_the_script(project, session)
    (note,) = report_of(session).conversions[0].notes
    assert "Float weights stay in memory" in note
    assert "File too large" in note
