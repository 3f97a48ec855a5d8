"""What a script means to do to its model is no damage, and the headline is still what it would measure."""

import pytest

from qdqlint.rules.history_table import history_table
from tests.history.scripts import FLOWS, analyze, changes
from tests.project import diagnostics_of, report_of
from tests.worker.scripts import told

DELIBERATE = """
    # Surgery and pruning before the first step.
    model = Net().eval()
    model.blocks[1].last = nn.Identity()
    prune.l1_unstructured(model.blocks[0].a, "weight", 0.5), prune.remove(model.blocks[0].a, "weight")
    tell(model, eager(model))

    # Fine-tuning between two steps.
    fused = tq.fuse_modules(Net().eval(), ["blocks.0.a", "blocks.0.relu"])
    learn(fused)
    tell(fused, eager(fused))

    # A rescaling that keeps the function, after the conversion.
    quantized = torchao(model := Net().eval())
    quantized.gain.data *= 2
    quantized.register_forward_hook(lambda module, args, y: y / 2)
    tell(model, quantized)

    # A copy, compiled.
    tell(model, torch.compile(copy.deepcopy(fx(model)), backend="eager"))

    # Traced in training mode, and switched in time.
    exported = torch.export.export(model.train(), (seen[0],)).module()
    quantized = convert_pt2e(calibrate(prepare_pt2e(move_exported_model_to_eval(exported), quantizer())))
    tell(model, quantized)

    # Folding in half precision.
    model = nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12), nn.Linear(12, 12)).bfloat16().eval()
    model[0].bias.data += 8
    model[1].running_mean += 8
    unseen = [x.bfloat16() for x in unseen]
    exported = prepare_pt2e(torch.export.export(model, (unseen[0],)).module(), xnnpack.XNNPACKQuantizer())
    tell(model, convert_pt2e(exported))
"""
UNMEASURED = """
    class Noisy(Net):
        def forward(self, x):
            return F.dropout(super().forward(x), 0.5, training=True)

    class Rolling(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("level", torch.arange(12.0) % 4)

        def forward(self, x):
            self.level.copy_(self.level.roll(1))
            return torch.maximum(super().forward(x), self.level)

    for flow in (eager, pt2e, torchao):
        for model in (Noisy().eval(), Rolling().eval()):
            quantized = flow(model)
            quantized(unseen[0])
            tell(model, quantized)

    # A new head on a quantized model, which is then trained.
    quantized = torchao(model := Net())
    quantized.blocks[2].b = nn.Linear(12, 12)
    learn(quantized)
    tell(model, quantized.eval())

    # A cast.
    torchao(model.eval()).to(torch.bfloat16)(unseen[0].bfloat16())

    # Training with fake quantization.
    model = Net()
    model.qconfig = tq.get_default_qat_qconfig("qnnpack")
    learn(prepared := tq.prepare_qat(tq.fuse_modules_qat(model, ["blocks.0.a", "blocks.0.relu"])))
    tell(model, tq.convert(prepared.eval()))
"""


@pytest.mark.system
def test_deliberate_changes_keep_the_scripts_own_figure(project):
    session = analyze(project, DELIBERATE)
    conversions = report_of(session).conversions
    assert changes(session) == []
    assert [each.output.sqnr_db for each in conversions] == pytest.approx(told(project.output), abs=0.1)
    assert [row[:1] + row[2:3] for row in history_table(conversions[0]).rows[:3]] == [
        ("your float model", "–"),
        ("prepare", "matches"),
        ("convert", "matches"),
    ]


def test_randomness_state_and_learning_are_no_damage(project):
    session = analyze(project, UNMEASURED)
    conversions = report_of(session).conversions
    assert changes(session) == []
    assert [note for each in conversions for note in each.notes if "not checked" in note] == []
    # Other draws of the dropout, or a state that is one call ahead, would leave under 5 dB.
    assert [round(each.output.sqnr_db) for each in conversions if each.output.sqnr_db < 15] == []


def test_a_model_that_does_not_repeat_is_not_blamed_on_its_mode(project):
    """As a kernel that reads uninitialized memory. `convert` leaves its modules in training mode."""
    session = analyze(
        project,
        """
        class Drifting(Net):
            calls = 0

            def forward(self, x):
                Drifting.calls += not isinstance(self.blocks[0].a, nn.Linear)
                return super().forward(x) * (-1.5) ** (Drifting.calls * hasattr(self.quant, "scale"))

        tell(model := Drifting().eval(), eager(model))
        """,
    )
    (conversion,) = report_of(session).conversions
    assert changes(session) == []
    assert conversion.output.sqnr_db < 0
    assert any("the same input and seed" in note for note in conversion.notes)


def test_calibration_in_training_mode_is_found(project):
    session = analyze(
        project,
        """
        model = nn.Sequential(nn.Linear(12, 12), nn.BatchNorm1d(12, momentum=0.5))
        model = nn.Sequential(model, tq.QuantWrapper(nn.Linear(12, 12)))
        model[1].qconfig = qconfig
        prepared = tq.prepare(model)
        tell(model, tq.convert(calibrate(prepared)).eval())
        """,
    )
    assert changes(session) == [("prepared = tq.prepare(model)", "statistics", "0.1")]
    assert [report_of(session).conversions[0].output.sqnr_db] == pytest.approx(told(project.output), abs=0.1)


def test_a_checkpoint_of_another_run_has_no_float_model(project):
    analyze(project, "".join(f"torch.save({x}(Net().eval()).state_dict(), '{x}.pt')\n" for x in FLOWS))
    load = "(shell := {0}(Net().eval(), nn.Module.cpu)).load_state_dict(torch.load('{0}.pt'))\n"
    flows = [each for each in FLOWS if each != "pt2e"]  # Its weights are converted only after a call.
    session = analyze(project, "".join(load.format(each) + "shell(seen[0])\n" for each in flows))
    conversions = report_of(session).conversions
    assert [each.output.sqnr_db for each in conversions] == [None] * len(flows)
    assert all("no float model" in each.notes[-1] for each in conversions)
    assert [each.code for each in diagnostics_of(session) if each.severity in ("warning", "error")] == []


def test_weights_that_are_assigned_to_a_float_model_are_followed(project):
    session = analyze(
        project,
        """
        state = saved(torchao(model := Net().eval()))
        (served := Net(1, slope=0.9).eval()).load_state_dict(state, assign=True)
        tell(model, served)
        """,
    )
    assert [each[1:] for each in changes(session)] == [("setting", "blocks.1.last")]
    assert [report_of(session).conversions[0].output.sqnr_db] == pytest.approx(told(project.output), abs=0.1)


def test_a_large_models_versions_lie_on_disk_and_the_inputs_setting_rules(project):
    project.write(
        "data.py", "import torch\n\ndef batches():\n    return [torch.linspace(-2, 2, 192).view(16, 12)]\n"
    )
    session = analyze(
        project,
        """
        import data
        from qdqlint.worker.history import versions

        versions._SMALL_BYTES = 0
        model = Net(1, reuses=True).eval()
        model.blocks[1].a, model.blocks[1].b = nn.Linear(12, 4096), nn.Linear(4096, 12)
        quantized = eager(tq.fuse_modules(model, ["blocks.1.a", "blocks.1.relu"]))
        quantized(seen[0])
        unseen = data.batches()
        tell(model, quantized)
        kept = versions.capture.state().part(versions._KeptTensors).values()
        print("oracle", json.dumps([type(each).__name__ for each in kept if each.shape == (4096, 12)]))
        """,
        inputs="data.py:batches",
    )
    sqnr_db, kept = told(project.output)
    assert [each[1:] for each in changes(session)] == [("replaced", "blocks.1.relu")]
    assert report_of(session).conversions[0].output.sqnr_db == pytest.approx(sqnr_db, abs=0.1)
    assert kept == ["SpilledTensor"]
