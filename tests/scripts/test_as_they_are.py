"""Scripts in the forms that people write them give the report that plain torch bears out."""

import dataclasses
import textwrap

import pytest

from qdqlint.rules import bad_calibration
from qdqlint.session.fixing.trials import TrialRunner
from qdqlint.session.session import Session
from qdqlint.session.target import Target
from qdqlint.session.workers import RunCallbacks
from qdqlint.settings import Settings
from tests.project import report_of
from tests.scripts.flows import FLOWS, assert_right, runs_in, write
from tests.worker.scripts import text_at, told

IMPORTS = "import sys, threading, torch\nfrom quantizing import *\n"
QUICK = {"measures": ["propagated"]}
"""Where only the way in which inputs arrive is at stake, and not what our passes make of them."""
PARSERS = {
    "argparse": """
        import argparse, sys

        def main():
            parser = argparse.ArgumentParser()
            parser.add_argument("--flow", required=True)
            flow = parser.parse_args().flow
            from quantizing import check, noise
            check(flow, noise())

        if __name__ == "__main__":
            sys.exit(main() or 0)
        """,
    "click": """
        import click

        @click.command()
        @click.option("--flow", required=True)
        def main(flow):
            from quantizing import check, noise
            check(flow, noise())

        if __name__ == "__main__":
            main()
        """,
}
HYDRA = """
    import os
    import hydra

    @hydra.main(version_base="1.3", config_path="conf", config_name="config")
    def main(config):
        print("working in", os.getcwd())
        share = 1 / config.batches
        from quantizing import check, noise
        check(config.flow, noise(config.batches))

    if __name__ == "__main__":
        main()
    """


def analyze(project, body, **settings):
    write(project, IMPORTS + textwrap.dedent(body))
    return project.analyze(**settings)


@pytest.mark.parametrize("parser", PARSERS)
def test_a_script_with_arguments(project, parser):
    write(project, PARSERS[parser])
    assert_right(project, project.analyze(args=["--flow", "pt2e"], **QUICK), ["pt2e"])

    failure = report_of(project.analyze()).failure
    assert "--flow" in failure.message
    assert "the `args` setting" in failure.message
    assert text_at(failure.location) == ("main()" if parser == "click" else "flow = parser.parse_args().flow")


def test_hydra(project):
    write(project, HYDRA)
    project.write("conf/config.yaml", "flow: eager\nbatches: 2\nhydra:\n  job:\n    chdir: true\n")
    session = project.analyze(args=["flow=pt2e"], **QUICK)
    assert_right(project, session, ["pt2e"])
    assert f"working in {project.root / 'outputs'}" in project.output
    assert session.staleness() is None
    outputs = set(project.root.rglob("*"))
    assert session.obstacle_to_rerun() is None
    assert TrialRunner(session).execute({}, RunCallbacks()).conversions
    assert set(project.root.rglob("*")) == outputs
    project.write("conf/config.yaml", "flow: eager\nbatches: 0\n")
    assert session.staleness() == "config.yaml changed"

    failure = report_of(project.analyze()).failure  # Hydra catches the error, and exits.
    assert "ZeroDivisionError" in failure.message
    assert text_at(failure.location) == "share = 1 / config.batches"


@pytest.mark.parametrize(("module", "file"), [("tools.run", "run.py"), ("tools", "__main__.py")])
def test_a_module_with_relative_imports_and_paths(project, module, file):
    body = """
        import json, pathlib
        from .inner.quantizing import check, noise
        assert (__name__, __package__) == ("__main__", "tools")
        count = json.loads(pathlib.Path("data/count.json").read_text())
        check((pathlib.Path(__file__).parent / "../data/flow").read_text(), noise(count))
        """
    write(project, body, f"tools/{file}", "tools/inner/quantizing.py")
    project.write("tools/__init__.py", "")
    project.write("data/count.json", "3")
    project.write("data/flow", "eager")
    settings = dataclasses.replace(project.session(**QUICK).settings, cwd=str(project.root))
    session = Session(Target.of_module(module, str(project.root)), settings, project.workers, project.cache)
    printed = []
    session.analyze(RunCallbacks(output=printed.append))
    project.output = "".join(printed)
    (conversion,) = assert_right(project, session, ["eager"])
    assert conversion.inputs.batches == 3
    project.write("data/count.json", "2")
    assert session.staleness() == "count.json changed"


@pytest.mark.parametrize(
    ("ending", "message"),
    [("os._exit(0)", None), ("sys.exit(3)", "exited with 3"), ("os._exit(4)", "with status 4")],
)
def test_the_figures_outlast_any_exit(project, ending, message):
    session = analyze(project, f"import os\ncheck('torchao', noise())\n{ending}", **QUICK)
    report = report_of(session)
    assert [each.output.sqnr_db for each in report.conversions] == pytest.approx(
        told(project.output), abs=0.05
    )
    if message:
        assert message in report.failure.message
        assert text_at(report.failure.location) == ending
    else:
        assert report.failure is None


LOADER = """
    from torch.utils.data import DataLoader, Dataset

    class Rows(Dataset):
        def __len__(self):
            return 10

        def __getitem__(self, index):
            return torch.randn(8, generator=torch.Generator().manual_seed(index))

    if __name__ == "__main__":
        loader = DataLoader(Rows(), 4, num_workers={}, multiprocessing_context={!r}, persistent_workers=True)
        for flow in FLOWS:
            check(flow, loader)
    """


@pytest.mark.parametrize(
    ("count", "start"), [(2, "fork"), pytest.param(1, "spawn", marks=pytest.mark.system)]
)
def test_a_data_loader_with_workers_and_a_short_last_batch(project, count, start):
    conversions = assert_right(project, analyze(project, LOADER.format(count, start), **QUICK))
    assert [each.inputs.batches for each in conversions] == [3] * 4


def test_an_error_in_a_data_loaders_worker_sits_on_its_line(project):
    failure = report_of(analyze(project, LOADER.format(1, "fork").replace("(index)", "(1 // index)"))).failure
    assert failure.message.startswith("ZeroDivisionError")
    assert "1 // index" in text_at(failure.location)


def test_threads_calibrate_and_evaluate(project):
    body = """
        from concurrent.futures import ThreadPoolExecutor

        def together(model, batches):
            with ThreadPoolExecutor(4) as pool:
                return list(pool.map(model, batches))

        def main():
            for flow in FLOWS:
                check(flow, noise(8), together)

        sys.setswitchinterval(1e-5)
        threading.Thread(target=main).start()
        """
    conversions = assert_right(project, analyze(project, body, **QUICK))
    assert [each.inputs.batches for each in conversions] == [8] * 4


def test_threads_draw_the_random_numbers_that_they_would_without_us(project):
    body = """
        drawn = []

        def draw(model):
            for _ in range(15):
                drawn.append((batch := torch.randn(4, 8)).sum().item())
                model(batch)

        def together(model, batches):
            threads = [threading.Thread(target=draw, args=[model]) for _ in range(4)]
            torch.manual_seed(1)
            for act in (threading.Thread.start, threading.Thread.join):
                list(map(act, threads))

        sys.setswitchinterval(1e-5)
        quantize("eager", Net(), None, together)
        torch.manual_seed(1)
        print("oracle", json.dumps(sorted(drawn) == sorted(each.sum().item() for each in noise(60))))
        """
    (conversion,) = runs_in(project, analyze(project, body, **QUICK))
    assert told(project.output) == [True]
    assert conversion.calibration.batches == 60


def test_a_buffer_that_is_reused_in_inference_mode_for_batches_of_different_sizes(project):
    body = """
        def refill(model, batches):
            buffer = torch.empty(9, 8)
            return [model(buffer[: len(batch)].copy_(batch)).clone() for batch in batches]

        for flow in FLOWS:
            with torch.inference_mode():
                check(flow, [torch.randn(rows, 8) * rows for rows in (2, 9, 5)], refill)
        """
    conversions = assert_right(project, analyze(project, body))
    assert [each.inputs.batches for each in conversions] == [3] * 4


@pytest.mark.parametrize(
    "flow", ["torchao", *(pytest.param(each, marks=pytest.mark.system) for each in ("pt2e", "eager", "fx"))]
)
def test_torch_compile(project, flow):
    body = f"""
        check("{flow}", noise(), wrapped=lambda model: torch.compile(model, backend="eager"))
        check("{flow}", noise(), wrapped=lambda model: model.compile(backend="eager") or model)

        def compiled(model, batches):
            return feed(torch.compile(model, backend="eager"), batches)

        check("{flow}", noise(), compiled)
        """
    assert_right(project, analyze(project, body, **QUICK), [flow] * 3)


def test_calls_from_inside_compiled_code(project):
    body = """
        for flow in FLOWS[:2]:
            check(flow, noise(), wrapped=lambda model: torch.compile(lambda x: model(x) * 1, backend="eager"))
        """
    calibrated, unseen = runs_in(project, analyze(project, body, **QUICK))
    assert calibrated.output.sqnr_db == pytest.approx(told(project.output)[0], abs=0.05)
    assert unseen.output.sqnr_db is None
    assert any("`inputs = " in note for note in unseen.notes)


def test_integer_boolean_and_empty_outputs_beside_a_float_one(project):
    body = """
        class Mixed(Net):
            def finish(self, y):
                return y.argmax(1), y > 0, y[:, :0], y

        for flow in FLOWS:
            check(flow, noise(), model=Mixed())
        """
    assert_right(project, analyze(project, body))


def test_no_float_output_is_said(project):
    body = """
        class Labels(Net):
            def finish(self, y):
                return y.argmax(1), y > 0, y[:, :0]

        for flow in FLOWS:
            check(flow, noise(), model=Labels())
        """
    found = runs_in(project, analyze(project, body))
    assert [each.flow for each in found] == FLOWS
    for conversion in found:
        assert conversion.output.sqnr_db is None
        assert conversion.layers_by_name()["last"].local_sqnr_db > 20
        assert any("no floating-point output" in note for note in conversion.notes)


def test_nan_and_inf_in_a_part_of_the_float_output_are_left_out(project):
    body = """
        class Masked(Net):
            def finish(self, y):
                return torch.cat([y, y[:, :1] * torch.nan, y[:, :1].abs() - torch.inf], 1)

        def finite_part(model, batches):
            return [each[:, :8] for each in feed(model, batches)]

        for flow in FLOWS[1:]:
            check(flow, noise(), finite_part, Masked())
        """
    for conversion in assert_right(project, analyze(project, body), FLOWS[1:]):
        assert any("non-finite values of output are left out" in note for note in conversion.notes)


def test_a_float_model_with_a_weight_that_is_not_finite(project):
    body = """
        import quantizing

        model, quantizing.OBSERVER = Net(), pt2e.HistogramObserver
        for flow in reversed(FLOWS):
            for model.first.weight.data[0, 0] in (torch.inf, torch.nan):
                check(flow, noise(), model=model)
        """
    report = report_of(analyze(project, body))
    assert len(report.conversions) == 7
    for conversion in report.conversions:
        assert conversion.output.sqnr_db is None
        assert any("NaN or inf" in note for note in conversion.notes)
    assert [finding.conversion_index for finding in bad_calibration.check(report, Settings())] == list(
        range(7)
    )
    assert "an observer was given NaN or inf" in report.failure.message  # The histogram refuses NaN.
