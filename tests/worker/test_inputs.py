"""Which batches the models are compared on."""

import pytest

from qdqlint.report import Inputs
from tests.project import report_of
from tests.worker.scripts import analyze, runs_of, text_at, told, write_script


def test_selection(project):
    few, many, repeated, example = conversions = runs_of(
        project,
        """
        model, seen, unseen = mlp(), noise(4, 8, count=20), noise(4, 8, count=20)
        compare(model, quantize(model, seen[:3]), seen[:3] + unseen[:2])
        compare(model, quantize(model, seen), unseen)
        compare(model, quantize(model, seen[:2] * 6), seen[:2])
        exported = torch.export.export(model, (seen[0],)).module()
        convert_pt2e(prepare_pt2e(exported, xnnpack(is_dynamic=True)))
        """,
    )
    assert [each.inputs for each in conversions] == [
        Inputs("script", calibrated=3, held_out=2),
        Inputs("script", calibrated=4, held_out=4, sampled=True),
        Inputs("script", calibrated=2),
        Inputs("example", held_out=1),
    ]
    oracle = told(project.output)
    assert [few.output.sqnr_db, repeated.output.sqnr_db] == pytest.approx(oracle[::2], abs=0.1)
    assert (many.calibration.batches, many.calibration.samples) == (20, 80)
    assert example.calibration.fault == "no data"  # Weight observers need a call too.


def test_batches_that_went_to_disk_count_like_the_others_and_as_no_write(project):
    session = analyze(
        project,
        """
        import os, tempfile

        tempfile.tempdir = os.getcwd()

        class Corner(nn.Sequential):
            def forward(self, x):
                return super().forward(x[:, :8])

        check(Corner(*mlp()), [torch.rand(8, 400_000) * gain for gain in (1, 2, 3, 9)])
        """,
    )
    (conversion,) = session.record.report.conversions
    assert session.obstacle_to_rerun() is None
    assert conversion.inputs == Inputs("script", calibrated=4)
    assert [conversion.output.sqnr_db] == pytest.approx(told(project.output), abs=0.01)


def test_all_batches_can_be_streamed_through_one_measure(project):
    (conversion,) = runs_of(
        project,
        """
        model, seen, unseen = mlp(), noise(4, 8, count=12), [x * 2 for x in noise(4, 8, count=30)]
        compare(model, quantize(model, seen), seen + unseen)
        """,
        batches="all",
        measures=["propagated"],
    )
    last = conversion.layers[-1]
    assert (last.local, last.weight, last.impact, last.candidates) == (None, None, None, ())
    assert last.propagated_sqnr_db == pytest.approx(told(project.output)[0], abs=0.01)
    assert conversion.notes == ("The `measures` setting leaves out: local, weight, impact.",)
    assert conversion.inputs == Inputs("script", calibrated=12, held_out=30)
    assert [conversion.output.sqnr_db] == pytest.approx(told(project.output), abs=0.01)


def test_the_inputs_and_metric_settings(project):
    project.write(
        "evaluation.py",
        """
        import torch

        def batches():
            return list(torch.linspace(-5, 5, 96).reshape(3, 4, 8))

        def peak(model):
            return model(batches()[0]).max().item()
        """,
    )
    (conversion,) = runs_of(
        project,
        """
        import evaluation

        model = mlp()
        quantized = quantize(model, noise(4, 8))
        compare(model, quantized, evaluation.batches())
        tell([evaluation.peak(model), evaluation.peak(quantized)])
        """,
        inputs="evaluation.py:batches",
        metric="evaluation.py:peak",
    )
    sqnr_db, metrics = told(project.output)
    assert conversion.inputs == Inputs("setting", held_out=3)
    assert conversion.output.sqnr_db == pytest.approx(sqnr_db, abs=0.1)
    assert [conversion.output.float_metric, conversion.output.quantized_metric] == pytest.approx(
        metrics, rel=1e-5
    )


def test_a_failing_setting_is_named_on_its_line(project):
    project.write("evaluation.py", "def batches():\n    return 1 / 0\n")
    write_script(project, "quantize(mlp(), noise(4, 8))")
    failure = report_of(project.analyze(inputs="evaluation.py:batches")).failure
    assert "`inputs` setting failed: ZeroDivisionError" in failure.message
    assert text_at(failure.location) == "return 1 / 0"


def test_a_model_with_too_many_layers_is_refused_on_its_line(project):
    write_script(
        project,
        """
        from qdqlint.worker.analysis import analysis

        analysis.MOST_LAYERS = 1
        quantize(mlp(), noise(4, 8))
        print("went on")
        """,
    )
    failure = report_of(project.analyze()).failure
    assert failure.message == "The model has 2 layers, and qdqlint takes at most 1."
    assert failure.kind != "internal"
    assert text_at(failure.location).endswith("# the conversion")
    assert "went on" in project.output
